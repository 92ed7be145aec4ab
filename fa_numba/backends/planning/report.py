"""What a back end says about one pass over a problem, for `explain`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """The main kernel's tile, and the whole pass's bytes to and from global memory; None where not predicted."""

    query_tile: int
    key_tile: int
    bytes_read: int | None = None
    bytes_written: int | None = None

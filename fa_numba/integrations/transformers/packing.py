"""Finds the sequences that are packed into a row of the batch, and keeps them apart."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fa_numba.integrations.transformers.mask_options import is_readable, offsets_of


class Packing(NamedTuple):
    of_q: torch.Tensor  # (batch, queries): the number of each query's sequence
    of_k: torch.Tensor  # (batch, keys)
    offsets: torch.Tensor | None = None  # the same as `cu_seqlens`, where the host could find them


def sequence_ids(positions: Any, real: torch.Tensor | None = None) -> torch.Tensor | None:
    """Numbers each token's sequence, from `position_ids`. Returns None if every row is known to hold just one.

    A sequence starts where the position falls, or stays at the row's lowest. Padding, where `real` is 0, starts none.
    """
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return None
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real.to(positions.device, torch.bool)
    positions, real = torch.broadcast_tensors(positions, real)
    last_real = torch.where(real, torch.arange(real.shape[1], device=real.device), -1).cummax(1).values[:, :-1]
    previous, own = positions.gather(1, last_real.clamp(0)), positions[:, 1:]
    lowest = torch.where(real, positions, positions.amax()).amin(1, keepdim=True)
    starts = real[:, 1:] & (last_real >= 0) & ((own < previous) | (own == lowest))
    if is_readable(starts) and not starts.any():
        return None
    return torch.nn.functional.pad(starts.cumsum(1, dtype=torch.int32), (1, 0))


def packing_of(ids: torch.Tensor, batch: int, n_k: int, first_query: Any = 0) -> Packing:
    """Places the new tokens' sequences among `n_k` keys. The keys that a cache held before belong to the first."""
    ids = ids.expand(batch, -1)
    if n_k == ids.shape[1]:
        return Packing(ids, ids, offsets_of(ids) if is_readable(ids) else None)
    return Packing(ids, ids[:, (torch.arange(n_k, device=ids.device) - first_query).clamp(0, ids.shape[1] - 1)])


def ids_from_offsets(offsets: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    """Returns the number of each token's sequence, as (batch, tokens)."""
    tokens = torch.arange(packed.shape[0] * packed.shape[1], device=packed.device)
    return torch.bucketize(tokens, offsets.to(tokens), right=True, out_int32=True).view(packed.shape[:2])


def keep_apart(options: dict[str, Any], of_q: torch.Tensor, of_k: torch.Tensor, *, restart_positions: bool) -> None:
    """Adds a `mask_mod` that hides other sequences' keys.

    With `restart_positions`, the present `mask_mod` counts from the start of each sequence, as Llama 4's chunks must.
    """
    other = options.get("mask_mod")
    first_query = 0 if options.get("align") == "top_left" else of_k.shape[1] - of_q.shape[1]
    starts = torch.searchsorted(of_k.contiguous(), of_k.contiguous(), out_int32=True) if restart_positions else None

    def mask_mod(b: Any, h: Any, p: Any, j: Any, q_offset: Any = 0, kv_offset: Any = 0) -> Any:
        together = of_q[b, p - first_query] == of_k[b, j]
        if starts is not None:
            p, j = p - starts[b, j], j - starts[b, j]
        return together if other is None else together & other(b, h, p, j, q_offset, kv_offset)

    options["mask_mod"] = mask_mod

"""The result of a backward pass."""

from __future__ import annotations

from typing import Any


class Gradients(tuple[Any, Any, Any]):
    """Unpacks as `dq, dk, dv`. `dbias` is None without `bias_grad=True`, and `dsinks` is None without sinks.

    `dmod_args` has a gradient for each name in `mod_grads`.
    """

    dbias: Any
    dsinks: Any
    dmod_args: dict[str, Any]

    def __new__(
        cls, dq: Any, dk: Any, dv: Any, dbias: Any = None, dsinks: Any = None, dmod_args: dict[str, Any] | None = None
    ) -> Gradients:
        gradients = super().__new__(cls, (dq, dk, dv))
        gradients.dbias, gradients.dsinks, gradients.dmod_args = dbias, dsinks, dmod_args or {}
        return gradients

    def __getnewargs__(self) -> tuple[Any, ...]:  # for pickle and copy
        return tuple(self)

    @property
    def dq(self) -> Any:
        return self[0]

    @property
    def dk(self) -> Any:
        return self[1]

    @property
    def dv(self) -> Any:
        return self[2]

"""Rearranges and converts tensors without copying out what they broadcast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fa_numba.frontend.layouts import Layout, layout_of
from fa_numba.runtime.tensor import Tensor


def layout_of_tensor(name: str, tensor: torch.Tensor, layout: str | None, *, packed: bool = False) -> Layout:
    unplaced: Any = None  # a layout depends on the shape alone
    return layout_of(Tensor(name, unplaced, tuple(tensor.shape), unplaced), layout, packed=packed)


def rearranged(tensor: torch.Tensor, axes: str, wanted: str) -> torch.Tensor:
    """A view with the `wanted` axes. Those that it gains or loses have an extent of one."""
    if axes == wanted:
        return tensor
    gained, lost = ([axis for axis in one if axis not in other] for one, other in ((wanted, axes), (axes, wanted)))
    order = [[*gained, *axes].index(axis) for axis in (*lost, *wanted)]
    return tensor[(None,) * len(gained)].permute(order).squeeze(tuple(range(len(lost))))


def converted(tensor: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Applies an elementwise function. An expanded axis stays expanded, unless it needs a gradient of its own."""
    if tensor.requires_grad or 0 not in tensor.stride():
        return convert(tensor)
    return convert(tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]).expand(tensor.shape)

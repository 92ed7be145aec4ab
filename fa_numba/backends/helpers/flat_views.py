"""Views with fewer axes or wider elements, which a kernel that fills or copies gets through faster."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fa_numba.backends.helpers.configs import COPY_BITS
from fa_numba.backends.planning.kernel_params import ceil_div
from fa_numba.runtime.tensor import Tensor

_WORD = 8  # bytes: the widest integer that Numba loads
_LEAST_SIDE_BITS, _LEAST_ROW_BITS = 4, 2  # of a tile of the tiled copy, and of its rows if it is not transposed


class Tiles(NamedTuple):
    """The arguments of the tiled copy."""

    target: Tensor
    source: Tensor
    grid: tuple[int, ...]
    column_bits: int
    is_transposed: int


def flattened(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one shape, with their axes in the memory order of the first, and joined wherever all allow it.

    The results have one axis, or at least four, so that two compiled kernels serve nearly every shape.
    """
    shape: list[int] = []
    steps: list[list[int]] = []  # for each axis, the stride of each tensor
    for axis in sorted(range(tensors[0].ndim), key=lambda axis: -abs(tensors[0].strides[axis])):
        extent, strides = tensors[0].shape[axis], [tensor.strides[axis] for tensor in tensors]
        if extent == 1:
            continue
        if steps and steps[-1] == [extent * stride for stride in strides]:
            shape[-1], steps[-1] = shape[-1] * extent, strides
        else:
            shape.append(extent)
            steps.append(strides)
    while len(shape) in (0, 2, 3):
        shape.insert(0, 1)
        steps.insert(0, [0] * len(tensors))
    return [
        replace(tensor, shape=tuple(shape), strides=strides)
        for tensor, strides in zip(tensors, zip(*steps, strict=True), strict=True)
    ]


def in_tiles(target: Tensor, source: Tensor) -> Tiles:
    """Tiles of two flattened tensors. Their rows run along the source's fastest axis, or else the longest one."""
    steps = [abs(step) or 2**62 for step in source.strides]
    is_transposed = min(steps[:3]) < steps[3]
    rows = min(range(3), key=lambda axis: steps[axis] if is_transposed else -source.shape[axis])
    axes = *(axis for axis in range(3) if axis != rows), rows, 3
    target, source = target.transpose(*axes), source.transpose(*axes)
    row_bits, column_bits = ((extent - 1).bit_length() for extent in target.shape[2:])
    column_bits = min(column_bits, max(COPY_BITS // 2, COPY_BITS - row_bits))  # square, unless one side is short
    least = _LEAST_SIDE_BITS if is_transposed else _LEAST_ROW_BITS
    column_bits = min(max(column_bits, least), COPY_BITS - _LEAST_SIDE_BITS)
    grid = *target.shape[:2], *map(ceil_div, target.shape[2:], (1 << COPY_BITS - column_bits, 1 << column_bits))
    return Tiles(
        target, source.transpose(0, 1, 3, 2) if is_transposed else source, grid, column_bits, int(is_transposed)
    )


def in_words(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one shape and dtype, as unsigned integers: of 64 bits if their rows allow, else one an element."""
    width = tensors[0].dtype.itemsize
    if not all(map(_has_whole_words, tensors)):
        return [tensor.view(np.dtype(f"u{width}")) for tensor in tensors]
    shape = (*tensors[0].shape[:-1], tensors[0].shape[-1] * width // _WORD)
    word = np.dtype(f"u{_WORD}")
    return [replace(tensor, dtype=word, shape=shape, strides=(*tensor.strides[:-1], _WORD)) for tensor in tensors]


def _has_whole_words(tensor: Tensor) -> bool:
    width = tensor.dtype.itemsize
    boundaries = (tensor.misalignment + tensor.offset, tensor.shape[-1] * width, *tensor.strides[:-1])
    return tensor.strides[-1] == width and all(boundary % _WORD == 0 for boundary in boundaries)

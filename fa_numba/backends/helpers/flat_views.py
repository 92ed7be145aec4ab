"""Views with fewer axes or wider elements, which an elementwise kernel gets through faster."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fa_numba.runtime.tensor import Tensor

_WORD = 8  # bytes: the widest integer that Numba loads


def flattened(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one shape, with their axes in the memory order of the first, and joined wherever all allow it.

    The results have one axis or four, so that two compiled kernels serve every shape.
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

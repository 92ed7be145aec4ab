"""The interpreter's own 128-byte tensor map, and the part of a tensor that one of its boxes covers."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fa_numba.runtime.tensor import TensorMap
from tools.ptx_interpreter.fault import Fault

MAGIC, ROW_BYTES, MAX_RANK = b"tmap", 128, 5
FORMAT = struct.Struct(f"<4sBBQ{MAX_RANK}Q{MAX_RANK}Q{MAX_RANK}H24x")


def encode(tensor_map: TensorMap, address: int) -> bytes:
    """Refuses what cuTensorMapEncodeTiled refuses."""
    tensor, box = tensor_map.tensor, tensor_map.box
    width, outer = tensor.dtype.itemsize, tensor.strides[:-1]
    rules = {
        f"1 to {MAX_RANK} axes, in the box too": 1 <= tensor.ndim <= MAX_RANK and len(box) == tensor.ndim,
        "an address that is a multiple of 16": address % 16 == 0,
        "extents from 1 to 2**32": all(1 <= extent <= 2**32 for extent in tensor.shape),
        "a contiguous last axis": tensor.shape[-1] == 1 or tensor.strides[-1] == width,
        "strides that are multiples of 16, from 0 to under 2**40": all(0 <= s < 2**40 and s % 16 == 0 for s in outer),
        "box extents from 1 to 256": all(1 <= extent <= 256 for extent in box),
        f"box rows of a multiple of 16 bytes, up to {ROW_BYTES}": box[-1] * width in range(16, ROW_BYTES + 1, 16),
    }
    if broken := [rule for rule, kept in rules.items() if not kept]:
        raise ValueError(f"a tensor map needs {' and '.join(broken)}: {tensor_map} at {address:#x}")
    if box[-1] * width != ROW_BYTES:
        raise NotImplementedError("box rows that are narrower than the swizzle")
    padding = (0,) * (MAX_RANK - tensor.ndim)
    fields = (*tensor.shape, *padding, *outer, width, *padding, *box, *padding)
    return FORMAT.pack(MAGIC, tensor.ndim, width, address % 2**64, *fields)


class Box(NamedTuple):
    """In shared memory a box is `rows` rows of 128 bytes, of which `inside` and `columns` lie within the tensor."""

    rows: int
    inside: np.ndarray
    columns: slice  # of bytes
    addresses: np.ndarray  # of those columns in each of those rows


@functools.lru_cache(maxsize=4096)
def locate(encoded: bytes, corner: Sequence[int]) -> Box:
    """`corner` is outermost first."""
    magic, rank, width, address, *fields = FORMAT.unpack(encoded)
    if magic != MAGIC:
        raise Fault("the operand is not the address of a tensor map")
    if rank != len(corner):
        raise Fault(f"{len(corner)} coordinates for a tensor map of {rank} axes")
    if corner[-1] * width % 16:
        raise Fault("misaligned access: a box must start on a multiple of 16 bytes")
    shape, strides, box = (fields[start : start + rank] for start in range(0, 3 * MAX_RANK, MAX_RANK))
    first, last = (min(max(edge - corner[-1], 0), box[-1]) for edge in (0, shape[-1]))
    addresses = np.array([(address + (corner[-1] + first) * width) % 2**64], np.uint64).view(np.int64)
    inside = np.array([first < last])
    for start, extent, stride, length in zip(corner[:-1], shape, strides, box, strict=False):
        indices = np.arange(start, start + length)
        addresses = (addresses[:, None] + indices * stride).ravel()  # wraps at 64 bits, as the hardware does
        inside = (inside[:, None] & (indices >= 0) & (indices < extent)).ravel()
    return Box(len(inside), np.flatnonzero(inside), slice(first * width, last * width), addresses[inside])

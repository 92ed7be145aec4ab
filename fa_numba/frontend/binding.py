"""Splits a call into what a plan depends on, and what changes from call to call. This is most of a warm call's work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_numba.block_mask import BlockMask
from fa_numba.frontend.options import SETTINGS, is_integer, seed_bits
from fa_numba.runtime.foreign_arrays import adopt

LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k")
CACHE_INDICES = ("cache_seqlens", "page_table", "cache_batch_idx", "cache_leftpad")
INDICES = (*LENGTHS, *CACHE_INDICES)
_PER_HEAD = ("alibi_slopes", "sinks")
MAY_STAY_ON_HOST = frozenset((*INDICES, *_PER_HEAD, "block_mask", "seed"))  # beside GPU arrays

# Each argument's name, with a setting's value, an array's description, or None for an integer seed or fill level.
Signature = tuple[tuple[str, Any], ...]


class _Host:
    """Stands where a `Device` does, for NumPy arrays. An array serves as its own address."""

    card = None

    def describe(self, array: np.ndarray) -> tuple[np.ndarray, Any]:
        return array, (array.shape, array.strides, array.dtype, 0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        array = np.empty(shape, dtype)
        return array, array


HOST: Any = _Host()


@dataclass(slots=True)
class Call:
    device: Any  # a Device, or HOST
    signature: Signature
    values: list[Any]  # each array's address and each such integer, in the signature's order
    arrays: dict[str, Any]  # on the device. This keeps uploads and DLPack views alive until the launch
    on_host: dict[str, np.ndarray]

    def read(self, name: str) -> np.ndarray:
        """An argument's values. This synchronises if they came on a GPU."""
        return self.on_host[name] if name in self.on_host else self.device.download(self.arrays[name])


def bind(required: Mapping[str, Any], options: Mapping[str, Any]) -> Call:
    """The first array decides the device."""
    device: Any = None
    signature: list[tuple[str, Any]] = []
    values: list[Any] = []
    arrays: dict[str, Any] = {}
    on_host: dict[str, np.ndarray] = {}
    for name, value in {**required, **options}.items():
        if name not in required:
            if value is None:
                continue
            if check := SETTINGS.get(name):
                signature.append((name, check(name, value)))
                continue
            if name == "seed" and is_integer(value):
                signature.append((name, None))
                values.append(seed_bits(int(value)))
                continue
            if name == "cache_seqlens" and is_integer(value):  # one plan serves every step
                signature.append((name, None))
                values.append(int(value) % 2**64)
                on_host[name] = np.asarray(value)
                continue
            if name == "block_mask":
                if not isinstance(value, BlockMask):
                    raise TypeError(f"block_mask must be a BlockMask(blocks, block_size), not {type(value).__name__}")
                signature.append(("block_size", value.block_size))
                value = value.blocks
        owner, array = adopt(value) or (HOST, _host_array(name, value))
        if owner is HOST:
            on_host[name] = array
        if device is None:
            device = owner
        elif owner != device:
            if owner is not HOST or name not in MAY_STAY_ON_HOST:
                raise _misplaced(name, owner, next(iter(arrays)), device)
            array = device.upload(_as_int32(array) if name in INDICES and array.dtype.kind in "iu" else array)
        address, description = device.describe(array)
        signature.append((name, description))
        values.append(address)
        arrays[name] = array
    return Call(HOST if device is None else device, tuple(signature), values, arrays, on_host)


def _host_array(name: str, value: Any) -> np.ndarray:
    expected = f"{name} must be {'an integer or ' * (name in ('seed', 'cache_seqlens'))}an array of numbers"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{expected}, but NumPy cannot read this {type(value).__name__}: {error}") from error
    if array.dtype.kind in "OSU":
        raise TypeError(f"{expected}, not {value!r:.60}")
    if isinstance(value, list | tuple):  # which have no dtype of their own
        if name in _PER_HEAD and array.dtype.kind == "i":
            return array.astype(np.float64)
        if name in INDICES and not array.size:
            return array.astype(np.int32)
    return array


def _as_int32(indices: np.ndarray) -> np.ndarray:
    """One type means one kernel. An index that does not fit must not wrap around to one that looks right."""
    narrow = indices.astype(np.int32, copy=False)
    return narrow if narrow is indices else np.where(narrow == indices, narrow, np.int32(-1))


def _misplaced(name: str, owner: Any, first: str, device: Any) -> Exception:
    if device is HOST:
        return TypeError(f"{name} is on a GPU but {first} is on the host; move one with cupy.asarray or cupy.asnumpy")
    if owner is HOST:
        return TypeError(f"{name} is on the host but {first} is on a GPU; move {name} there with cupy.asarray")
    return ValueError(f"{name} and {first} are on different GPUs or belong to different array libraries; move {name}")

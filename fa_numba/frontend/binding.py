"""Splits a call into its signature, which a plan depends on, and its addresses and run-time scalars."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_numba.block_mask import BlockMask
from fa_numba.frontend import mods
from fa_numba.frontend.options import INDICES, MAY_BE_INTEGER, MAY_STAY_ON_HOST, MODS, SETTINGS
from fa_numba.frontend.setting_checks import is_integer, seed_bits
from fa_numba.runtime import foreign_arrays
from fa_numba.runtime.device import Description
from fa_numba.runtime.tensor import RuntimeScalar, Tensor

# The settings by name, which may be anything hashable; then the arrays' descriptions, with None for a run-time scalar.
Signature = tuple[tuple[tuple[str, Any], ...], tuple[tuple[str, Description | None], ...]]
# A call as planning sees it. Each array is a `Tensor`, and each run-time scalar a `RuntimeScalar`.
Arguments = dict[str, Any]


class _Host:
    """The `Device` of NumPy arrays. An array serves as its own address."""

    card = None
    strides_in_bytes = True

    def describe(self, array: np.ndarray) -> tuple[np.ndarray, Description]:
        return array, (array.shape, array.strides, array.dtype, 0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] = ()) -> tuple[Any, Any]:
        array = np.empty(shape, dtype)
        if strides:
            array = np.ndarray(shape, dtype, array.view(np.uint8), 0, [step * dtype.itemsize for step in strides])
        return array, array

    def current_stream(self) -> int:
        return 0


HOST: Any = _Host()


@dataclass(slots=True)
class Call:
    device: Any  # a Device, or HOST
    signature: Signature
    values: list[Any]  # each array's address and each run-time scalar, in the signature's order
    arrays: dict[str, Any]  # on the device. This keeps uploads and DLPack views alive until the launch
    on_host: dict[str, np.ndarray]  # the arguments that came from the host

    def read(self, name: str) -> np.ndarray:
        """An argument's values. This synchronises if they came on a GPU."""
        return self.on_host[name] if name in self.on_host else self.device.download(self.arrays[name])


def bind(
    arrays: dict[str, Any],
    options: Mapping[str, Any],
    adopt: Callable[[str, Any], Any] = foreign_arrays.adopt,
    *,
    has_flat_mods: bool = False,
) -> Call:
    """Checks the settings, finds the device of the first array, and uploads what may come from the host.

    `arrays` are the required ones, and the call takes that dict over. `adopt` finds each array's device.
    `has_flat_mods` says that the functions are already graphs, with their arguments among `arrays`.
    """
    settings: list[tuple[str, Any]] = []
    descriptions: list[tuple[str, Description | None]] = []
    values: list[Any] = []
    on_host: dict[str, Any] = {}
    if not (has_flat_mods or MODS.isdisjoint(options)):
        options = mods.flattened(options)
    for name, value in options.items():
        if value is None:
            continue
        if check := SETTINGS.get(name):
            settings.append((name, check(name, value)))
        elif name in MODS:
            settings.append((name, value))
        elif (name in MAY_BE_INTEGER and is_integer(value)) or type(value) is mods.NumberBits:
            descriptions.append((name, None))
            values.append(seed_bits(int(value)) if name == "seed" else int(value) % 2**64)
            if name in INDICES:
                on_host[name] = np.asarray(value)
        elif name == "block_mask":
            if not isinstance(value, BlockMask):
                raise TypeError(f"block_mask must be a BlockMask(blocks, block_size), not {type(value).__name__}")
            settings.append(("block_size", value.block_size))
            arrays[name] = value.blocks
        else:
            arrays[name] = value
    device: Any = None
    for name, value in arrays.items():
        owner, array = adopt(name, value) or (HOST, _host_array(name, value))
        if owner is HOST:
            on_host[name] = array
            if name in INDICES and array.dtype.kind in "iu":
                array = _as_int32(array)
        if device is None:
            device = owner
        elif owner is not device:
            if owner is not HOST or name not in MAY_STAY_ON_HOST:
                raise _misplaced(name, owner, next(iter(arrays)), device)
            array = device.upload(array)
        address, description = device.describe(array)
        descriptions.append((name, description))
        values.append(address)
        arrays[name] = array
    return Call(device or HOST, (tuple(settings), tuple(descriptions)), values, arrays, on_host)


def arguments_of(signature: Signature, device: Any) -> Arguments:
    settings, descriptions = signature
    arguments = dict(settings)
    for name, description in descriptions:
        if description is None:
            arguments[name] = RuntimeScalar(name)
        else:
            shape, strides, dtype, misalignment = description
            unit = 1 if device.strides_in_bytes else dtype.itemsize
            arguments[name] = Tensor(name, dtype, tuple(shape), tuple(unit * step for step in strides), misalignment)
    return arguments


def check_writable(call: Call, name: str, given: Any) -> None:
    """Checks that an argument can be written in place. On the host, a write to a copy of it would be lost."""
    if (array := call.on_host.get(name)) is None:
        return
    if array is not given and array.flags.owndata:
        raise TypeError(f"{name} is a {type(given).__name__}, which cannot be written in place; pass an array")
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only, but the call writes to it in place; pass a writable array")


def _host_array(name: str, value: Any) -> np.ndarray:
    expected = f"{name} must be {'an integer or ' * (name in MAY_BE_INTEGER)}an array of numbers"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        foreign_arrays.refuse_torch_tensor(name, value)
        raise TypeError(f"{expected}, but NumPy cannot read this {type(value).__name__}: {error}") from error
    if array.dtype.kind in "OSU":
        raise TypeError(f"{expected}, not {value!r:.60}")
    if isinstance(value, list | tuple):  # which have no dtype of their own
        if name in ("alibi_slopes", "sinks") and array.dtype.kind == "i":
            return array.astype(np.float64)
        if name in INDICES and not array.size:
            return array.astype(np.int32)
    return array


def _as_int32(indices: np.ndarray) -> np.ndarray:
    """Narrows indices, so that one kernel serves all their dtypes. One that does not fit becomes -1."""
    narrow = indices.astype(np.int32, copy=False)
    return narrow if narrow is indices else np.where(narrow == indices, narrow, np.int32(-1))


def _misplaced(name: str, owner: Any, first: str, device: Any) -> Exception:
    if device is HOST:
        return TypeError(f"{name} is on a GPU but {first} is on the host; move one with cupy.asarray or cupy.asnumpy")
    if owner is HOST:
        return TypeError(f"{name} is on the host but {first} is on a GPU; move {name} there with cupy.asarray")
    return ValueError(f"{name} and {first} are on different GPUs or belong to different array libraries; move {name}")

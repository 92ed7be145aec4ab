"""The arguments of a simulation, checked once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from simulator.errors import TooLarge
from simulator.model.blocks import count_blocks
from simulator.model.masks import BlockGrid, Mask

MAX_SIZE = 2**40

Window = tuple[int | None, int | None]


@dataclass(frozen=True)
class Problem:
    n: int
    n_k: int
    d: int
    d_v: int
    sram: int
    splits: int
    mask: Mask


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if number > MAX_SIZE:
        raise TooLarge(f"{name} is {number:,}, and the limit is {MAX_SIZE:,}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def pair(name: str, value: Any, form: str) -> tuple[Any, Any]:
    if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != 2:
        raise TypeError(f"{name} must be {form}, got {value!r}")
    return value[0], value[1]


def check_inputs(inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict of q, k, v and optionally dout, got a {type(inputs).__name__}")
    if not {"q", "k", "v"} <= set(inputs) <= {"q", "k", "v", "dout"}:
        raise ValueError(f"inputs must hold q, k, v and optionally dout, got {list(inputs)}")
    arrays = {}
    for name, value in inputs.items():
        array = np.asarray(value)
        if not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise TypeError(f"inputs[{name!r}] must hold real numbers, got {array.dtype}")
        if array.ndim != 2 or array.size == 0:
            raise ValueError(f"inputs[{name!r}] must be 2-D (one head) and not empty, got shape {array.shape}")
        arrays[name] = array.astype(np.float64)
    (n, d), (n_k, d_v) = arrays["q"].shape, arrays["v"].shape
    for name, shape in (("k", (n_k, d)), ("dout", (n, d_v))):
        if name in arrays and arrays[name].shape != shape:
            raise ValueError(f"inputs[{name!r}] must have shape {shape} to match q and v, got {arrays[name].shape}")
    return arrays


def check_sizes(given: dict[str, Any], inputs: dict[str, np.ndarray] | None) -> tuple[int, int, int, int]:
    """n, n_k, d and d_v, from the arguments or the inputs."""
    sizes = {name: whole_number(name, value) for name, value in given.items() if value is not None}
    if inputs is not None:
        for name, size in zip(("n", "d", "n_k", "d_v"), inputs["q"].shape + inputs["v"].shape, strict=True):
            if sizes.setdefault(name, size) != size:
                raise ValueError(f"{name} is {sizes[name]}, but the inputs have {name} = {size}")
    if not {"n", "d"} <= set(sizes):
        raise TypeError("give n and d, or inputs to take them from")
    return sizes["n"], sizes.get("n_k", sizes["n"]), sizes["d"], sizes.get("d_v", sizes["d"])


def check_window(window: Any) -> Window:
    sides = (None, None) if window is None else pair("window", window, "(left, right), with None for an open side")
    left, right = (None if side is None else whole_number("a side of window", side, least=0) for side in sides)
    return left, right


def check_mask(n: int, n_k: int, causal: Any, window: Any, block_mask: Any, density: Any) -> Mask:
    flag("causal", causal)
    if isinstance(density, bool) or not isinstance(density, Real):
        raise TypeError(f"density must be a number, got {density!r}")
    if not 0 < float(density) <= 1:
        raise ValueError(f"density must be above 0 and at most 1, got {density}")
    if density != 1 and block_mask is not None:
        raise ValueError("give block_mask or density, not both")
    left, right = check_window(window)
    right = 0 if causal else right
    diagonal = n_k - n  # bottom-right alignment
    return Mask(
        (n, n_k),
        lowest=None if left is None else diagonal - left,
        highest=None if right is None else diagonal + right,
        grid=None if block_mask is None else _check_block_mask(block_mask, n, n_k),
        density=float(density),
    )


def _check_block_mask(block_mask: Any, n: int, n_k: int) -> BlockGrid:
    if hasattr(block_mask, "blocks") and hasattr(block_mask, "block_size"):
        blocks, size = block_mask.blocks, block_mask.block_size
    elif isinstance(block_mask, np.ndarray):
        raise TypeError("block_mask needs its block size too: pass (blocks, block_size)")
    else:
        blocks, size = pair("block_mask", block_mask, "(blocks, block_size) or a fa_numba.BlockMask")
    sides = (size, size) if isinstance(size, Integral) else pair("block_size", size, "a whole number or a pair")
    height, width = (whole_number("block_size", side) for side in sides)
    live = np.array(blocks)
    if live.dtype != bool:
        raise TypeError(f"block_mask's blocks must be boolean, got {live.dtype}")
    shape = count_blocks(n, height), count_blocks(n_k, width)
    if live.shape[-2:] != shape or live.size != shape[0] * shape[1]:
        raise ValueError(
            f"block_mask must have shape {shape} to cover {n} x {n_k} in blocks of {height} x {width}, got {live.shape}"
        )
    return BlockGrid(live.reshape(shape), (height, width))

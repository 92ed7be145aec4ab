"""Converts sizes such as "228KiB" or "H100" to words."""

import re
from decimal import Decimal
from types import MappingProxyType

from simulator.gpu.cards import PRESETS

GPUS = MappingProxyType({name: gpu.shared_bytes for name, gpu in PRESETS.items()})

_WORD_BYTES = {"float8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_UNIT_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def word_bytes(dtype: str) -> int:
    if not isinstance(dtype, str) or dtype not in _WORD_BYTES:
        raise ValueError(f"dtype must be one of {', '.join(_WORD_BYTES)}, got {dtype!r}")
    return _WORD_BYTES[dtype]


def words(size: str, dtype: str = "float16") -> int:
    """How many words of `dtype` fit in "228KiB" or in an "H100"'s shared memory. A bare number is already words."""
    if not isinstance(size, str):
        raise TypeError(f"size must be text such as '228KiB' or 'H100', got {size!r}")
    width = word_bytes(dtype)
    text = re.sub(r"[\s_]", "", size)
    if text.isdecimal():
        return int(text)
    if text.upper() in GPUS:
        return GPUS[text.upper()] // width
    if (size_in_bytes := bytes_in(size)) is None:
        raise ValueError(
            f"cannot read {size!r} as a size of SRAM: give words (50000), bytes (228KiB, 1.5MB) "
            f"or a GPU ({', '.join(GPUS)})"
        )
    return size_in_bytes // width


def bytes_in(size: str) -> int | None:
    """The bytes in a size such as "228KiB" or "1.5 MB", or None if it has another form."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([a-z]+)", re.sub(r"[\s_]", "", size).lower())
    return int(Decimal(match[1]) * _UNIT_BYTES[match[2]]) if match and match[2] in _UNIT_BYTES else None

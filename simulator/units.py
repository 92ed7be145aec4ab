"""Sizes of SRAM as people write them."""

import re
from decimal import Decimal
from types import MappingProxyType

# Shared memory per multiprocessor in KiB, which follows from each GPU's compute capability.
_SHARED_KIB = {
    "V100": 96,
    "T4": 64,
    "A100": 164,
    "A10": 100,
    "RTX3090": 100,
    "L4": 100,
    "L40S": 100,
    "RTX4090": 100,
    "H100": 228,
    "H200": 228,
    "B200": 228,
}
GPUS = MappingProxyType({name: kib * 1024 for name, kib in _SHARED_KIB.items()})

_WORD_BYTES = {"float8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_UNIT_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def words(size: str, dtype: str = "float16") -> int:
    """How many words of `dtype` fit in "228KiB" or in an "H100"'s shared memory. A bare number is already words."""
    if not isinstance(size, str):
        raise TypeError(f"size must be text such as '228KiB' or 'H100', got {size!r}")
    if dtype not in _WORD_BYTES:
        raise ValueError(f"dtype must be one of {', '.join(_WORD_BYTES)}, got {dtype!r}")
    text = re.sub(r"[\s_]", "", size)
    if text.isdecimal():
        return int(text)
    if text.upper() in GPUS:
        return GPUS[text.upper()] // _WORD_BYTES[dtype]
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([a-z]+)", text.lower())
    if not match or match[2] not in _UNIT_BYTES:
        raise ValueError(
            f"cannot read {size!r} as a size of SRAM: give words (50000), bytes (228KiB, 1.5MB) "
            f"or a GPU ({', '.join(GPUS)})"
        )
    return int(Decimal(match[1]) * _UNIT_BYTES[match[2]]) // _WORD_BYTES[dtype]

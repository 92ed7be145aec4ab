"""Says whether this process compiles kernels for a GPU or for a CPU. It never does both."""

from __future__ import annotations

from typing import Any

cpu: Any = None  # the `Processor`, which runtime/cpu/compiler.py sets before it imports any kernel

# A CPU kernel knows an array's dtype by its index here. It writes only the first four.
DTYPES = ("float16", "bfloat16", "float32", "float64", "bool", "float8_e4m3fn")

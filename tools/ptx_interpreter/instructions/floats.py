"""Rounding, flushing and fusing, as the floating-point instructions share them."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numba import vectorize
from numba.extending import intrinsic

SMALLEST_NORMAL = {
    t: ml_dtypes.finfo(t).smallest_normal for t in (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)
}


@intrinsic
def _fma(typing_context, a, b, c):
    return a(a, a, a), lambda context, builder, signature, arguments: builder.fma(*arguments)


@vectorize(["float32(float32, float32, float32)", "float64(float64, float64, float64)"], cache=True)
def _fused(a, b, c):
    return _fma(a, b, c)


fused = _fused.ufunc


def multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """With one rounding, which NumPy lacks and libdevice's exp and log rely on."""
    return a * b + c if a.dtype == np.longdouble else fused(a, b, c)


def flush(x: np.ndarray) -> np.ndarray:
    """Subnormal numbers become zero of the same sign."""
    return x * (np.abs(x) >= SMALLEST_NORMAL[x.dtype.type])


def saturate(x: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(x, 0), 1).astype(x.dtype)


def rounded(exact: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """`mode` is rn, rz, rm or rp."""
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    back = nearest.astype(np.float64).astype(exact.dtype)
    wrong = {"rz": np.abs(back) > np.abs(exact), "rm": back > exact, "rp": back < exact}[mode]
    goal = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], dtype)
    return np.where(wrong, np.nextafter(nearest, goal), nearest)

"""The call on the GPU for each shape. Run as a module, it makes every call once, for the profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
import torch

import fa_numba
from analysis.bench.runner import free_memory
from analysis.estimates.shapes import STANDARD, Shape, shapes

SEPARATOR = "spin_kernel"  # of torch.cuda._sleep: it marks the start of each call in the profiler's log


def call_for(shape: Shape, *, random: bool) -> Callable[[], Any]:
    """Time depends on the values, through the power that the GPU draws. Traffic does not."""

    def tensor(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return (torch.randn if random else torch.empty)(shape.batch, *sizes, dtype=dtype, device="cuda")

    if shape.purpose == STANDARD:
        queries, keys, values = (tensor(shape.heads, shape.n, shape.d) for _ in "qkv")
        return lambda: torch.softmax(queries @ keys.mT, -1) @ values

    q, out, dout = (cupy.from_dlpack(tensor(shape.n, shape.heads, shape.d)) for _ in range(3))
    k, v = (cupy.from_dlpack(tensor(shape.n_k, shape.kv_heads, shape.d)) for _ in range(2))
    if not shape.backward:
        return lambda: fa_numba.attention(q, k, v, return_lse=True, **shape.options)
    lse = cupy.from_dlpack(tensor(shape.heads, shape.n, dtype=torch.float32))
    if random:
        out, lse = fa_numba.attention(q, k, v, return_lse=True, **shape.options)
    return lambda: fa_numba.attention_backward(dout, q, k, v, out, lse, **shape.options)


if __name__ == "__main__":
    for each in shapes():
        torch.cuda._sleep(1)
        call_for(each, random=False)()
        free_memory()  # the profiler saves all memory before it replays a kernel

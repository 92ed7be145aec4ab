"""What a call costs besides its kernels: `python -m analysis.overheads`. Needs a GPU and PyTorch."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import cupy
import ml_dtypes

import fa_numba

_SHAPE = (1, 128, 8, 128)


def first_calls() -> None:
    """Run in a new process. The clock starts once the arrays are on the GPU."""
    q = cupy.zeros(_SHAPE, "float16")
    start = time.perf_counter()
    out, lse = fa_numba.attention(q, q, q, return_lse=True)
    middle = time.perf_counter()
    fa_numba.attention_backward(q, q, q, q, out, lse)
    print(f"forward (one kernel) {middle - start:.2f} s, backward (four kernels) {time.perf_counter() - middle:.2f} s")


def main() -> None:
    import torch  # here, so that the processes that time a first call do without it

    from analysis.timing import host_microseconds

    with tempfile.TemporaryDirectory() as cache:
        for state in ("First call", "From the disk cache"):
            print(end=f"{state}: ", flush=True)
            command = [sys.executable, "-c", "from analysis.overheads import first_calls; first_calls()"]
            subprocess.run(command, env=os.environ | {"FA_NUMBA_CACHE_DIR": cache}, check=True)

    tensor = torch.randn(_SHAPE, device="cuda", dtype=torch.bfloat16)
    q, heads_first = cupy.from_dlpack(tensor), tensor.transpose(1, 2)
    assert q.dtype == ml_dtypes.bfloat16
    many = cupy.zeros((20, *_SHAPE[1:]), q.dtype)  # a second launch then zeroes the counter that hands them out
    calls = {
        "attention": partial(fa_numba.attention, q, q, q),
        "attention, causal": partial(fa_numba.attention, q, q, q, causal=True),
        "attention, causal, with more jobs than multiprocessors": partial(fa_numba.attention, *[many] * 3, causal=True),
        "attention, with the LSE": partial(fa_numba.attention, q, q, q, return_lse=True),
        "PyTorch": partial(torch.nn.functional.scaled_dot_product_attention, heads_first, heads_first, heads_first),
    }
    for name, call in calls.items():
        call()
        print(f"Host time of a warm call, {name}: {host_microseconds(call):.1f} µs")


if __name__ == "__main__":
    main()

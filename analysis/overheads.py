"""What a call costs besides its kernels: `python -m analysis.overheads`. Needs a GPU and PyTorch."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

import fa_numba

_HEADS, _D = 8, 128
_CALLS, _ROUNDS = 100, 9
_SHORTEST = 600  # tokens; from 512 keys on, one query is decoded
_LONGEST = _SHORTEST + _CALLS * _ROUNDS

Maker = Callable[[int], Callable[[], Any]]  # given a number, the call with that size, ready to run


def first_call(kind: str) -> None:
    """Prints the seconds of a new process's first forward call or training step, once its arrays are on the GPU."""
    q = cupy.zeros((4, 2048, 16, _D), "float16")
    start = time.perf_counter()
    if kind == "forward":
        fa_numba.attention(q, q, q, causal=True)
    else:
        out, backward = fa_numba.attention_vjp(q, q, q, causal=True)
        backward(out)
    print(f"{time.perf_counter() - start:.2f}")


def report_first_calls() -> None:
    print("| First call, s | Empty kernel cache | From the disk cache |\n|---|---|---|")
    for kind in ("forward", "training step"):
        command = [sys.executable, "-c", f"from analysis.overheads import first_call; first_call({kind!r})"]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"FA_NUMBA_CACHE_DIR": cache}
            seconds = [subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)]
        print(f"| {kind.capitalize()} | {' | '.join(seconds)} |", flush=True)


def workloads() -> dict[str, tuple[Maker, Maker]]:
    """For each kind of call, ours and PyTorch's. Tensors lie tokens first, as a model's do."""
    import torch  # here, so that the processes that time a first call do without it

    from fa_numba.integrations import torch as ours

    memory = torch.randn(3, _LONGEST * 64 * _D, device="cuda", dtype=torch.bfloat16)

    def inputs(tokens: int, batch: int = 1, gap: int = 0, grad: bool = False) -> list[torch.Tensor]:
        step = _HEADS * _D + 8 * gap
        views = (row.as_strided((batch, _HEADS, tokens, _D), (tokens * step, _D, step, 1)) for row in memory)
        return [view.detach().requires_grad_(grad) for view in views]

    def backward(sdpa: Any, n: int) -> Callable[[], Any]:
        out = sdpa(*(leaves := inputs(n, grad=True)), is_causal=True)
        return partial(torch.autograd.grad, out, leaves, out.detach())

    def growing(sdpa: Any, n: int) -> Callable[[], Any]:
        return partial(sdpa, inputs(1)[0], *inputs(n)[1:])

    def tokens_first(n: int) -> list[torch.Tensor]:
        return [tensor.transpose(1, 2) for tensor in inputs(n)]

    def on_cupy(n: int) -> Callable[[], Any]:
        return partial(fa_numba.attention, *map(cupy.from_dlpack, tokens_first(n)), causal=True)

    def filled(n: int) -> Callable[[], Any]:
        return partial(ours.attention_with_kvcache, tokens_first(1)[0], *tokens_first(_LONGEST)[1:], cache_seqlens=n)

    def sliced(n: int) -> Callable[[], Any]:
        return partial(ours.attention_with_kvcache, tokens_first(1)[0], *tokens_first(n)[1:])

    theirs = torch.nn.functional.scaled_dot_product_attention
    kinds: dict[str, Callable[[Any, int], Callable[[], Any]]] = {
        "Causal, by length": lambda sdpa, n: partial(sdpa, *inputs(n), is_causal=True),
        "Causal, by batch size": lambda sdpa, n: partial(sdpa, *inputs(8, n - _SHORTEST + 20), is_causal=True),
        "Causal, by stride": lambda sdpa, n: partial(sdpa, *inputs(128, gap=n), is_causal=True),
        "Causal, recording for autograd": lambda sdpa, n: partial(sdpa, *inputs(n, grad=True), is_causal=True),
        "Its backward pass, with autograd's own work": backward,
        "One query on a growing cache": growing,
    }
    pairs: dict[str, tuple[Maker, Maker]] = {
        name: (partial(kind, ours.scaled_dot_product_attention), partial(kind, theirs)) for name, kind in kinds.items()
    }
    return pairs | {
        "`attention_with_kvcache` on a growing slice": (sliced, partial(growing, theirs)),
        "`attention_with_kvcache` with a growing `cache_seqlens`": (filled, partial(growing, theirs)),
        "`fa_numba.attention` on CuPy arrays, causal, by length": (on_cupy, pairs["Causal, by length"][1]),
    }


def report_host_times() -> None:
    """No new size is timed twice. Kernels are compiled beforehand. A call's time includes freeing its input views."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from analysis.timing import host_microseconds

    def timed(make: Maker, sizes: list[int]) -> float:
        make(_LONGEST)()
        calls = [*map(make, sizes)]
        return host_microseconds(lambda: calls.pop()(), _CALLS, _ROUNDS)

    new = random.Random(0).sample(range(_SHORTEST, _LONGEST), _CALLS * _ROUNDS)
    print(
        "| µs on the host | Repeated | PyTorch | New size | PyTorch | Ratio at a new size |\n|---|---|---|---|---|---|"
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for name, makers in workloads().items():
            times = [timed(make, sizes) for sizes in ([new[0]] * len(new), new) for make in makers]
            print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} | {times[2] / times[3]:.2f} |", flush=True)


if __name__ == "__main__":
    report_first_calls()
    print()
    report_host_times()

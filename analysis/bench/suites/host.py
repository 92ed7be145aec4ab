"""What a call costs the host: a process's first, and later ones at a size that it has seen and at a new one."""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fa_numba
from analysis.bench.cases import Case, Record, rehearsed
from analysis.bench.timing import Call, host_microseconds
from analysis.bench.workloads import OURS
from fa_numba.integrations import torch as ours
from fa_numba.integrations.flash_attn import flash_attn_func

_HEADS, _D = 8, 128
_CALLS, _ROUNDS = 100, 9
_SHORTEST = 600  # tokens; from 512 keys on, one query is decoded
_LONGEST = _SHORTEST + _CALLS * _ROUNDS
_FIRST_CALLS = {
    "Forward": "fa_numba.attention(q, q, q, causal=True)",
    "Training step": "out, backward = fa_numba.attention_vjp(q, q, q, causal=True); backward(out)",
}
_PROGRAM = """import time, cupy, fa_numba
q = cupy.zeros((4, 2048, 16, 128), "float16")
start = time.perf_counter()
{}
print(time.perf_counter() - start)"""

Maker = Callable[[int], Call]  # given a number, the call with that size, ready to run


@cache
def _memory() -> torch.Tensor:
    return torch.randn(3, _LONGEST * 64 * _D, device="cuda", dtype=torch.bfloat16)


def _inputs(tokens: int, batch: int = 1, gap: int = 0, grad: bool = False) -> list[torch.Tensor]:
    """They lie tokens first, as a model's do."""
    step = _HEADS * _D + 8 * gap
    views = (row.as_strided((batch, _HEADS, tokens, _D), (tokens * step, _D, step, 1)) for row in _memory())
    return [view.detach().requires_grad_(grad) for view in views]


def _tokens_first(n: int, grad: bool = False) -> list[torch.Tensor]:
    return [tensor.transpose(1, 2) for tensor in _inputs(n, grad=grad)]


def _backward(sdpa: Any, n: int) -> Call:
    out = sdpa(*(leaves := _inputs(n, grad=True)), is_causal=True)
    return partial(torch.autograd.grad, out, leaves, out.detach())


def _cached(keys: int, **options: Any) -> Call:
    return partial(ours.attention_with_kvcache, _tokens_first(1)[0], *_tokens_first(keys)[1:], **options)


def _causal(function: Any, n: int, grad: bool = False, convert: Any = lambda tensor: tensor) -> Call:
    return partial(function, *map(convert, _tokens_first(n, grad)), causal=True)


_CAUSAL, _RECORDING, _GROWING = "Causal, by length", "Causal, recording for autograd", "One query on a growing cache"
_SDPA_CALLS: dict[str, Callable[[Any, int], Call]] = {
    _CAUSAL: lambda sdpa, n: partial(sdpa, *_inputs(n), is_causal=True),
    "Causal, by batch size": lambda sdpa, n: partial(sdpa, *_inputs(8, n - _SHORTEST + 20), is_causal=True),
    "Causal, by stride": lambda sdpa, n: partial(sdpa, *_inputs(128, gap=n), is_causal=True),
    _RECORDING: lambda sdpa, n: partial(sdpa, *_inputs(n, grad=True), is_causal=True),
    "Its backward pass, with autograd's own work": _backward,
    _GROWING: lambda sdpa, n: partial(sdpa, _inputs(1)[0], *_inputs(n)[1:]),
}
# Each row's call of ours, and which of those above is PyTorch's
_ROWS: dict[str, tuple[Maker, str]] = {
    **{name: (partial(make, ours.scaled_dot_product_attention), name) for name, make in _SDPA_CALLS.items()},
    "`attention_with_kvcache` on a growing slice": (_cached, _GROWING),
    "`attention_with_kvcache` with a growing `cache_seqlens`": (lambda n: _cached(_LONGEST, cache_seqlens=n), _GROWING),
    "`fa_numba.attention` on CuPy arrays": (partial(_causal, fa_numba.attention, convert=cupy.from_dlpack), _CAUSAL),
    "`attention`": (partial(_causal, ours.attention), _CAUSAL),
    "`flash_attn_func`": (partial(_causal, flash_attn_func), _CAUSAL),
    "The operator": (partial(_causal, torch.ops.fa_numba.attention.default), _CAUSAL),
    "The operator, recording": (partial(_causal, torch.ops.fa_numba.attention.default, grad=True), _RECORDING),
}


def _measure(name: str, record: Record) -> None:
    """No new size is timed twice. Kernels are compiled beforehand. A call's time includes freeing its input views."""

    def timed(make: Maker, sizes: list[int]) -> float:
        make(_LONGEST)()
        calls = [*map(make, sizes)]
        return host_microseconds(lambda: calls.pop()(), _CALLS, _ROUNDS)

    new = random.Random(0).sample(range(_SHORTEST, _LONGEST), _CALLS * _ROUNDS)
    own, kind = _ROWS[name]
    theirs = partial(_SDPA_CALLS[kind], torch.nn.functional.scaled_dot_product_attention)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for table, sizes in (("A repeated size", [new[0]] * len(new)), ("A new size", new)):
            record.add(f"{table}, µs", {OURS: timed(own, sizes), "PyTorch": timed(theirs, sizes)}, ["PyTorch"])


def _first_call(call: str, record: Record) -> None:
    """In a new process, once its arrays are on the GPU."""
    command = [sys.executable, "-c", _PROGRAM.format(call)]
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.check_output, command, env=os.environ | {"FA_NUMBA_CACHE_DIR": folder}, text=True)
        record.add("First call, s", {"Empty kernel cache": float(run()), "From the disk cache": float(run())})


SUITES = {
    "host": [rehearsed(name, _measure, name) for name in _ROWS],
    "first-call": [Case(name, partial(_first_call, call)) for name, call in _FIRST_CALLS.items()],
}

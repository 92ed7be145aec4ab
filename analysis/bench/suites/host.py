"""What a call costs the host, at a size that it has seen and at a new one."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fa_numba
from analysis.bench.cases import Record, rehearsed
from analysis.bench.timing import host_microseconds
from analysis.bench.workloads import OURS
from fa_numba.integrations import torch as ours

_HEADS, _D = 8, 128
_CALLS, _ROUNDS = 100, 9
_SHORTEST = 600  # tokens; from 512 keys on, one query is decoded
_LONGEST = _SHORTEST + _CALLS * _ROUNDS

Maker = Callable[[int], Callable[[], Any]]  # given a number, the call with that size, ready to run


@cache
def _memory() -> torch.Tensor:
    return torch.randn(3, _LONGEST * 64 * _D, device="cuda", dtype=torch.bfloat16)


def workloads() -> dict[str, tuple[Maker, Maker]]:
    """For each kind of call, ours and PyTorch's. Tensors lie tokens first, as a model's do."""

    def inputs(tokens: int, batch: int = 1, gap: int = 0, grad: bool = False) -> list[torch.Tensor]:
        step = _HEADS * _D + 8 * gap
        views = (row.as_strided((batch, _HEADS, tokens, _D), (tokens * step, _D, step, 1)) for row in _memory())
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


def _measure(name: str, record: Record) -> None:
    """No new size is timed twice. Kernels are compiled beforehand. A call's time includes freeing its input views."""

    def timed(make: Maker, sizes: list[int]) -> float:
        make(_LONGEST)()
        calls = [*map(make, sizes)]
        return host_microseconds(lambda: calls.pop()(), _CALLS, _ROUNDS)

    new = random.Random(0).sample(range(_SHORTEST, _LONGEST), _CALLS * _ROUNDS)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for table, sizes in (("A repeated size", [new[0]] * len(new)), ("A new size", new)):
            own, theirs = (timed(make, sizes) for make in workloads()[name])
            record.add(f"{table}, µs on the host", {OURS: own, "PyTorch": theirs}, ["PyTorch"])


SUITES = {"host": [rehearsed(name, partial(_measure, name)) for name in workloads()]}

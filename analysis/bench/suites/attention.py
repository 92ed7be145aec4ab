"""Both passes of the public calls beside PyTorch's, on sets of shapes and options."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from analysis.bench.cases import Case, Record
from analysis.bench.contenders import Contender, checked_contenders, contender, rehearse
from analysis.bench.timing import GPU, Clock, sustained_milliseconds
from analysis.bench.workloads import (
    CUDNN,
    DEFAULT_BACKWARD,
    EFFICIENT,
    FLASH2,
    FLEX,
    PLAIN,
    PLAIN_KEYS,
    Blocks,
    Dense,
    Workload,
    grid,
)

_BIAS = Dense("hqk")
_HEAD_SIZES = 16, 32, 48, 64, 64, 80, 96, 128, 128, 192, 256, 512


def measure(
    work: Workload, record: Record, *, fastest: bool = False, make: Any = contender, clock: Clock = GPU
) -> None:
    """Records speeds beside the first peer's, or times beside the `fastest` one's."""
    runners = checked_contenders(work, record, make)
    for direction in Contender._fields[work.deterministic :]:
        calls = {name: getattr(runner, direction) for name, runner in runners.items()}
        times = sustained_milliseconds(calls) if work.sustained else record.time(calls, clock=clock)
        microseconds = {name: 1000 * ms for name, ms in times.items()}
        if fastest:
            record.add(f"{direction.title()}, µs", microseconds, work.peers, fastest=True)
        else:
            flops = work.flops(backward=direction == "backward")
            record.add(f"{direction.title()}, TFLOP/s", microseconds, work.peers, work=flops / 1e6)


def _cases(workloads: Iterable[Workload], *, fastest: bool = False) -> list[Case]:
    return [Case(work.name, partial(measure, work, fastest=fastest), partial(rehearse, work)) for work in workloads]


def _of_shape(batch: int, n_q: int, n_k: int, heads: int, kv_heads: int, d: int, causal: bool = False) -> Workload:
    """Named for its shape, with all of PyTorch's back ends as peers."""
    name = f"{batch}, {n_q}, {n_k}, {heads} on {kv_heads}, {d}{', causal' * causal}"
    return Workload(name, batch, heads, n_q, d, causal, (CUDNN, FLASH2, EFFICIENT), kv_heads=kv_heads, n_k=n_k)


def random_shapes(seed: int, count: int, head_sizes: tuple[int, ...] = _HEAD_SIZES) -> list[Workload]:
    """Sizes are drawn on log scales. Causal shapes are square, since PyTorch aligns others differently."""
    rng, shapes = np.random.default_rng(seed), list[Workload]()

    def drawn(least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    while len(shapes) < count:
        batch, n_q, n_k, causal = drawn(1, 4096), drawn(1, 16384), drawn(16, 65536), rng.random() < 0.4
        kv_heads, group = drawn(1, 32), int(rng.choice([1, 1, 2, 4, 8]))
        d = int(rng.choice(head_sizes))
        heads, n_k = kv_heads * group, max(n_q, 16) if causal else n_k
        n_q = n_k if causal else n_q
        work = _of_shape(batch, n_q, n_k, heads, kv_heads, d, causal)
        elements = batch * heads * (n_q + n_k) * d
        if (
            heads <= 128 and 2**20 <= elements <= 2**28 and work.flops(backward=False) <= 2e12
        ):  # neither trivial nor huge
            shapes.append(work)
    return shapes


def _random_float32(seed: int) -> list[Workload]:
    """Neither peer takes grouped heads, and plain CuPy must have room for its scores."""
    drawn = random_shapes(seed, 200, (3, 8, 16, 32, 48, 64, 64, 80, 96, 128, 128, 256, 512))
    shapes = [work for work in drawn if work.heads == work.kv_heads and work.elements() <= 2**28]
    return [replace(work, dtype="float32", peers=(EFFICIENT, PLAIN)) for work in shapes[:30]]


def _variants() -> list[Workload]:
    full = Workload("dense", 4, 16, 4096, 128)
    causal, flex = replace(full, name="causal", causal=True), (FLEX,)
    lengths = (8000, 100, 3100, 450, 1200, 5200, 230, 760, 2400, 150, 6100, 1700, 320, 980, 1900, 178)
    packed = replace(full, batch=1, n=sum(lengths), lengths=lengths, peers=(FLASH2,))
    return [
        full,
        replace(causal, name="causal, dropout 0.1", dropout_p=0.1),
        replace(full, name="bias", bias=_BIAS, peers=(CUDNN, EFFICIENT)),
        replace(full, name="bias with gradient", bias=_BIAS, bias_grad=True, peers=(EFFICIENT,)),
        replace(causal, name="causal window of 1024", window=1024, peers=(FLEX, FLASH2)),
        replace(causal, name="causal ALiBi", alibi=True, peers=flex),
        replace(causal, name="causal softcap", softcap=50.0, peers=flex),
        replace(packed, name="packed"),
        replace(packed, name="packed, causal", causal=True),
        replace(full, name="block mask, a quarter full", blocks=Blocks(128, 0.25), peers=flex),
    ]


def _models() -> list[Workload]:
    return [
        *grid((128,), (512, 32768)),
        *(replace(work, name=f"{work.name} float16", dtype="float16") for work in grid((64, 128), (2048,))),
        Workload("32 heads on 8, N=8192 causal", 2, 32, 8192, 128, True, kv_heads=8),
        Workload("one sequence, 32 heads on 8, N=2048 causal", 1, 32, 2048, 128, True, kv_heads=8),
        Workload("one sequence, 16 heads on 1, N=4096 causal", 1, 16, 4096, 128, True, kv_heads=1),
        Workload("28 heads on 4, N=3000 causal", 3, 28, 3000, 128, True, kv_heads=4),
        Workload("d=128 N=3000 causal", 5, 16, 3000, 128, True),
        Workload("d=64 N=1500", 16, 20, 1500, 64),
        Workload("vision, d=64 N=197", 128, 12, 197, 64),
        Workload("vision, d=64 N=577", 64, 16, 577, 64),
        Workload("d=96 N=4096 causal", 4, 32, 4096, 96, True),
        Workload("d=192, d_v=128, N=4096 causal", 4, 16, 4096, 192, True, d_v=128),
        Workload("cross, d=64, 4096 x 77", 16, 10, 4096, 64, n_k=77),
        Workload("cross, d=128, 4096 x 512", 4, 24, 4096, 128, n_k=512),
    ]


def _wide() -> list[Workload]:
    """Head sizes over 256."""
    full = Workload("4 heads, d=512", 1, 4, 4096, 512, peers=(EFFICIENT,))
    return [
        full,
        replace(full, name="4 heads, d=512 causal", causal=True),
        replace(full, name="4 heads, d=384", d=384),
        replace(full, name="4 heads, d=512 on mma", backend="mma"),
    ]


def _short() -> list[Workload]:
    plain = [
        Workload(f"{batch}, {n}, {n}, {heads}, {d}", batch, heads, n, d, peers=(CUDNN, FLASH2, EFFICIENT))
        for batch, n, heads, d in ((16384, 16, 4, 16), (4096, 49, 6, 32), (1024, 64, 8, 64), (512, 64, 8, 128))
    ]
    swin = replace(
        plain[1], name=f"{plain[1].name}, bias with gradient", bias=_BIAS, bias_grad=True, peers=(EFFICIENT,)
    )
    wide = replace(plain[0], name="1024, 16, 16, 4, 512", batch=1024, d=512)
    return [*plain, wide, swin]


def _few_queries() -> list[Workload]:
    shapes = (1, 1, 32768, 32, 8, 128), (16, 32, 4096, 8, 8, 64), (8, 16, 4096, 8, 8, 256), (256, 4, 197, 12, 12, 64)
    return [_of_shape(*shape) for shape in shapes]


def _on_backend(backend: str | None, dtype: str, peer: str, batch: int = 4) -> list[Workload]:
    chosen = partial(replace, batch=batch, dtype=dtype, backend=backend, peers=(peer,))
    return [chosen(work, name=f"{work.name} {dtype}") for work in grid((64, 128), (4096,))]


SUITES = {
    "grid": _cases(replace(work, peers=(CUDNN, FLASH2, PLAIN)) for work in grid()),
    "offset-keys": _cases(replace(work, key_offset=8.0, peers=(CUDNN, PLAIN_KEYS)) for work in grid()),
    "sustained": _cases(replace(work, sustained=True, peers=(CUDNN,)) for work in grid(lengths=(4096,))),
    "models": _cases(_models()),
    "random": lambda seed: _cases(random_shapes(seed, 60), fastest=True),
    "variants": _cases(_variants()),
    "wide": _cases(_wide()),
    "deterministic": _cases(
        replace(work, deterministic=True, peers=(CUDNN, DEFAULT_BACKWARD)) for work in grid((64, 128))
    ),
    "short": _cases(_short(), fastest=True),
    "few-queries": _cases(_few_queries(), fastest=True),
    "mma": _cases(_on_backend("mma", "bfloat16", FLASH2)),
    "float32": _cases(_on_backend(None, "float32", EFFICIENT)),
    "float32-mma": _cases(_on_backend("mma", "float32", EFFICIENT)),
    "float32-random": lambda seed: _cases(_random_float32(seed), fastest=True),
    # The peer keeps 4 GB of weights for each batch entry.
    "float64": _cases(_on_backend("mma", "float64", PLAIN, batch=1)),
}

"""What the benchmark runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

OURS = "fa-numba"
CUDNN, FLASH2, EFFICIENT, FLEX, PLAIN = "cuDNN", "FlashAttention-2", "memory-efficient", "FlexAttention", "plain CuPy"
BLOCK = 128  # of the block mask


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    n: int
    d: int
    causal: bool = False
    peers: tuple[str, ...] = (CUDNN, FLASH2)  # ratios are to the first
    dtype: str = "bfloat16"
    kv_heads: int | None = None
    n_k: int | None = None
    d_v: int | None = None
    window: int | None = None  # keys that a causal query sees
    softcap: float | None = None
    alibi: bool = False
    bias: bool = False  # of shape (1, heads, n, n)
    bias_grad: bool = False
    dropout_p: float = 0.0
    density: float | None = None  # of a block mask
    lengths: tuple[int, ...] | None = None  # of packed sequences, which add up to n
    deterministic: bool = False
    backend: str | None = None
    sustained: bool = False  # timed with no rests

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """As (batch, token, head, feature)."""
        queries, keys = (self.batch, self.n, self.heads), (self.batch, self.n_k or self.n, self.kv_heads or self.heads)
        d_v = self.d_v or self.d
        return {"q": (*queries, self.d), "k": (*keys, self.d), "v": (*keys, d_v), "dout": (*queries, d_v)}

    def blocks(self) -> np.ndarray:
        """The diagonal, and random blocks up to the density in every row."""
        assert self.density is not None
        count = self.n // BLOCK
        rank = (np.random.default_rng(0).random((count, count)) - np.eye(count)).argsort(1).argsort(1)
        return rank < round(self.density * count)

    def slopes(self) -> np.ndarray:
        return 2 ** (-8 * np.arange(1, self.heads + 1, dtype=np.float32) / self.heads)

    def flops(self, *, backward: bool) -> float:
        """Of the visible scores alone. The backward pass has five matmuls to the forward's two."""
        scores = float(sum(n * (self.n_k or n) for n in self.lengths or (self.n,))) * (self.density or 1)
        if self.window:
            scores = self.window * (self.n - self.window / 2)
        elif self.causal:
            scores /= 2
        d_v = self.d_v or self.d
        return 2 * self.batch * self.heads * scores * (3 * self.d + 2 * d_v if backward else self.d + d_v)


def grid(sizes: tuple[int, ...] = (64, 128, 256), lengths: tuple[int, ...] = (1024, 4096, 16384)) -> list[Workload]:
    """16,384 tokens a batch, and heads x d = 2048."""
    return [
        Workload(f"d={d} N={n}{' causal' * causal}", max(1, 16384 // n), 2048 // d, n, d, causal)
        for d in sizes
        for causal in (False, True)
        for n in lengths
    ]


def _of_shape(batch: int, n_q: int, n_k: int, heads: int, kv_heads: int, d: int, causal: bool = False) -> Workload:
    """Named for its shape, with all of PyTorch's back ends as peers."""
    name = f"{batch}, {n_q}, {n_k}, {heads} on {kv_heads}, {d}{', causal' * causal}"
    return Workload(name, batch, heads, n_q, d, causal, (CUDNN, FLASH2, EFFICIENT), kv_heads=kv_heads, n_k=n_k)


def random_shapes(seed: int, count: int) -> list[Workload]:
    """Sizes are drawn on log scales. Causal shapes are square, since PyTorch aligns others differently."""
    rng, shapes = np.random.default_rng(seed), list[Workload]()

    def drawn(least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    while len(shapes) < count:
        batch, n_q, n_k, causal = drawn(1, 4096), drawn(1, 16384), drawn(16, 65536), rng.random() < 0.4
        kv_heads, group = drawn(1, 32), int(rng.choice([1, 1, 2, 4, 8]))
        d = int(rng.choice([16, 32, 48, 64, 64, 80, 96, 128, 128, 192, 256, 512]))
        heads, n_k = kv_heads * group, max(n_q, 16) if causal else n_k
        n_q = n_k if causal else n_q
        work = _of_shape(batch, n_q, n_k, heads, kv_heads, d, causal)
        elements = batch * heads * (n_q + n_k) * d
        if (
            heads <= 128 and 2**20 <= elements <= 2**28 and work.flops(backward=False) <= 2e12
        ):  # neither trivial nor huge
            shapes.append(work)
    return shapes


def _variants() -> list[Workload]:
    full = Workload("dense", 4, 16, 4096, 128)
    causal, flex = replace(full, name="causal", causal=True), (FLEX,)
    lengths = (8000, 100, 3100, 450, 1200, 5200, 230, 760, 2400, 150, 6100, 1700, 320, 980, 1900, 178)
    packed = replace(full, batch=1, n=sum(lengths), lengths=lengths, peers=(FLASH2,))
    return [
        full,
        replace(causal, name="causal, dropout 0.1", dropout_p=0.1),
        replace(full, name="bias", bias=True, peers=(CUDNN, EFFICIENT)),
        replace(full, name="bias with gradient", bias=True, bias_grad=True, peers=(EFFICIENT,)),
        replace(causal, name="causal window of 1024", window=1024, peers=(FLEX, FLASH2)),
        replace(causal, name="causal ALiBi", alibi=True, peers=flex),
        replace(causal, name="causal softcap", softcap=50.0, peers=flex),
        replace(packed, name="packed"),
        replace(packed, name="packed, causal", causal=True),
        replace(full, name="block mask, a quarter full", density=0.25, peers=flex),
    ]


def _models() -> list[Workload]:
    return [
        *grid((128,), (512, 32768)),
        *(replace(work, name=f"{work.name} float16", dtype="float16") for work in grid((64, 128), (2048,))),
        Workload("32 heads on 8, N=8192 causal", 2, 32, 8192, 128, True, kv_heads=8),
        Workload("one sequence, 32 heads on 8, N=2048 causal", 1, 32, 2048, 128, True, kv_heads=8),
        Workload("one sequence, 16 heads on 1, N=4096 causal", 1, 16, 4096, 128, True, kv_heads=1),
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
    swin = replace(plain[1], name=f"{plain[1].name}, bias with gradient", bias=True, bias_grad=True, peers=(EFFICIENT,))
    wide = replace(plain[0], name="1024, 16, 16, 4, 512", batch=1024, d=512)
    return [*plain, wide, swin]


def _few_queries() -> list[Workload]:
    shapes = (1, 1, 32768, 32, 8, 128), (16, 32, 4096, 8, 8, 64), (8, 16, 4096, 8, 8, 256), (256, 4, 197, 12, 12, 64)
    return [_of_shape(*shape) for shape in shapes]


def _on_mma(dtype: str, peer: str, batch: int = 4) -> list[Workload]:
    return [replace(work, batch=batch, dtype=dtype, backend="mma", peers=(peer,)) for work in grid((64, 128), (4096,))]


DEFAULT_BACKWARD = "our default"
SUITES = {
    "grid": [replace(work, peers=(CUDNN, FLASH2, PLAIN)) for work in grid()],
    "variants": _variants(),
    "models": _models(),
    "short": _short(),
    "few-queries": _few_queries(),
    "wide": _wide(),
    "sustained": [replace(work, sustained=True, peers=(CUDNN,)) for work in grid(lengths=(4096,))],
    "deterministic": [replace(work, deterministic=True, peers=(CUDNN, DEFAULT_BACKWARD)) for work in grid((64, 128))],
    "mma": _on_mma("bfloat16", FLASH2),
    "float32": _on_mma("float32", EFFICIENT),
    "float64": _on_mma("float64", PLAIN, batch=1),  # the peer keeps 4 GB of weights for each batch entry
}

"""The shape and the options of an attention call, and the names of those who run it."""

from dataclasses import dataclass

import numpy as np

OURS = "fa-numba"
CUDNN, FLASH2, EFFICIENT, FLEX, PLAIN = "cuDNN", "FlashAttention-2", "memory-efficient", "FlexAttention", "plain CuPy"
DEFAULT_BACKWARD, PLAIN_KEYS = "our default", "ours, with no offset"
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
    key_offset: float = 0.0  # added to every element of k, whose standard deviation is 1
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

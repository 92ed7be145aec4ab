"""The calls that are measured. Constants are fitted to the calibration set alone."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

CALIBRATION, HELD_OUT, L2_SWEEP, STANDARD = "calibration", "held out", "L2 sweep", "standard"
LONG_BATCHES = "long batches"
_MOST_FLOPS = 2.5e13  # some 40 ms, which keeps the whole measurement near a minute


class Shape(NamedTuple):
    purpose: str
    batch: int
    heads: int
    kv_heads: int
    n: int
    n_k: int
    d: int
    causal: bool = False
    window: int = 0  # how many earlier keys a query sees; 0 for no limit
    backward: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that give a call this mask."""
        return {"causal": self.causal, "window": (self.window, 0) if self.window else None}


def shapes() -> list[Shape]:
    return [*_calibration(), *_held_out(), *_l2_sweep(), *_standard(), *_long_batches()]


def _calibration() -> Iterator[Shape]:
    for d, backward in product((64, 128, 256), (False, True)):
        for n, causal in ((512, False), (1024, True), (8192, False)):
            yield Shape(CALIBRATION, 16384 // n, 2048 // d, 2048 // d, n, n, d, causal, backward=backward)
    yield Shape(CALIBRATION, 1, 2, 2, 256, 256, 128)
    yield Shape(CALIBRATION, 1, 2, 2, 256, 256, 128, backward=True)
    for mib in (16, 22, 26, 30, 34, 40, 48, 72):  # of K and V, for one head
        yield Shape(CALIBRATION, 1, 2, 2, 1024 * mib, 1024 * mib, 256)
    for mib in (12, 24, 36, 56, 96):
        yield Shape(CALIBRATION, 1, 2, 2, 1024 * mib, 1024 * mib, 256, causal=True)
    for n, causal in product((16384, 28672, 40960, 73728), (False, True)):
        yield Shape(CALIBRATION, 1, 2, 2, n, n, 128, causal, backward=True)


def _held_out() -> Iterator[Shape]:
    """Drawn at random: 24 at the sizes of training, and 24 whose K and V take 56 to 160 MiB for one head."""
    rng = random.Random(0)
    for beyond_l2, backward in product((False, True), (False, True)):
        found: set[Shape] = set()
        while len(found) < 12:
            shape = _draw(rng, beyond_l2, backward)
            scores = shape.batch * shape.heads * shape.n * (shape.window or shape.n_k / (1 + shape.causal))
            if scores * shape.d * (10 if backward else 4) <= _MOST_FLOPS and shape not in found:
                found.add(shape)
                yield shape


def _draw(rng: random.Random, beyond_l2: bool, backward: bool) -> Shape:
    d, causal = rng.choice((64, 128, 128, 256)), rng.random() < 0.5
    if beyond_l2:
        n_k = rng.randrange(56 * 2**20 // (4 * d), 160 * 2**20 // (4 * d), 1000)
        n = n_k if causal or rng.random() < 0.5 else n_k // rng.choice((2, 4))
        batch, (heads, kv_heads) = 1, rng.choice(((1, 1), (2, 1), (2, 2), (4, 1), (3, 3)))
    else:
        n = n_k = rng.choice((768, 1500, 2048, 3000, 4096, 6000, 12288, 20000, 32768))
        batch, (heads, kv_heads) = rng.choice((1, 2, 4, 8)), rng.choice(((8, 8), (12, 12), (32, 8), (16, 2), (24, 24)))
    window = rng.choice((1024, 4096)) if causal and n > 8192 and rng.random() < 0.2 else 0
    return Shape(HELD_OUT, batch, heads, kv_heads, n, n_k, d, causal, window, backward)


def _l2_sweep() -> Iterator[Shape]:
    for thousands in (4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 128, 192, 256):
        yield Shape(L2_SWEEP, 1, 1, 1, 1024 * thousands, 1024 * thousands, 128)


def _standard() -> Iterator[Shape]:
    for batch, n, d in ((16, 1024, 64), (4, 4096, 128), (1, 8192, 64)):
        yield Shape(STANDARD, batch, 16, 16, n, n, d)


def _long_batches() -> Iterator[Shape]:
    """Many long causal heads, whose multiprocessors are spread over more than the L2 cache holds."""
    yield Shape(LONG_BATCHES, 1, 8, 2, 131_072, 131_072, 128, causal=True)
    yield Shape(LONG_BATCHES, 1, 8, 8, 65_536, 65_536, 128, causal=True, backward=True)
    yield Shape(LONG_BATCHES, 1, 8, 2, 131_072, 131_072, 128, causal=True, backward=True)

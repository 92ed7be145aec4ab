"""Merging, dropout masks and seeds on the host."""

from __future__ import annotations

import numpy as np

from fa_numba.backends.cpu.steps import Memory
from fa_numba.backends.planning.kernel_params import dropout_threshold
from fa_numba.runtime.tensor import RuntimeScalar, Tensor

_DRAWS_AT_ONCE = 2**16  # so that the generator's temporaries stay in the cache


def subtractable(maximum: np.ndarray) -> np.ndarray:
    """A row that has seen nothing subtracts 0, since -inf - -inf is NaN."""
    return np.where(maximum == -np.inf, 0, maximum)


def merge(outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor, memory: Memory) -> None:
    parts = np.stack([memory.view(part) for part in lses])[..., None]
    maximum = parts.max(0)
    weights = np.exp(parts - subtractable(maximum))
    total = weights.sum(0)
    merged = np.zeros(out.shape, lse.dtype)
    for part, part_lse, weight in zip(outs, parts, weights, strict=True):
        merged += np.where(part_lse == -np.inf, 0, weight / total * memory.view(part).astype(lse.dtype))
    memory.view(out)[...] = merged
    memory.view(lse)[...] = (maximum + np.log(total))[..., 0]


def kept(seed: int, dropout_p: float, sequences: range, heads: range, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Whether dropout keeps each (sequence, head, query, key). `i` is a column and `j` a row."""
    from fa_numba.algorithm import dropout  # imports Numba, which nothing else on the host needs

    stream = dropout.philox_state(seed, np.array(sequences)[:, None, None, None], np.array(heads)[:, None, None])
    return dropout.keeps(stream, dropout_threshold(dropout_p), i, j)


def write_dropout_mask(mask: Tensor, dropout_p: float, seed: RuntimeScalar | Tensor, memory: Memory) -> None:
    if not mask.size:
        return
    sequences, heads, n_q, n_k = mask.shape
    step = max(1, _DRAWS_AT_ONCE // (sequences * heads * n_k))
    for row in range(0, n_q, step):
        i = np.arange(row, min(row + step, n_q))[:, None]
        keep = kept(memory.seed(seed), dropout_p, range(sequences), range(heads), i, np.arange(n_k))
        memory.view(mask)[:, :, row : row + step] = keep


def draw_seed(seed: Tensor, entropy: RuntimeScalar, memory: Memory) -> None:
    memory.view(seed)[0] = memory.seed(entropy)


def copy(source: Tensor, target: Tensor, memory: Memory) -> None:
    memory.view(target)[...] = memory.view(source)


def clear(result: Tensor, memory: Memory) -> None:
    memory[result.buffer].fill(0)

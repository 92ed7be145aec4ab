"""The forward pass: an online softmax over tiles of keys."""

from __future__ import annotations

import numpy as np

from fa_numba.backends.cpu.heads import Heads, heads_of
from fa_numba.backends.cpu.memory import Memory
from fa_numba.backends.cpu.support import subtractable
from fa_numba.problem import Forward, Problem


def run_forward(problem: Problem, forward: Forward, memory: Memory) -> None:
    sinks = np.full((problem.heads, 1), -np.inf, problem.sum_dtype)
    if problem.sinks is not None:
        sinks[:, 0] = memory.view(problem.sinks)
    memory.view(forward.out)[...] = 0  # padding keeps these values
    if forward.lse is not None:
        memory.view(forward.lse)[...] = sinks
    for heads in heads_of(problem, memory):
        for rows in heads.query_tiles():
            out, lse = _attend(heads, rows, sinks[heads.heads, None])
            heads.of_queries(forward.out)[:, :, rows] = out
            if forward.lse is not None:
                heads.of_queries(forward.lse)[:, :, rows] = lse[..., 0]


def _attend(heads: Heads, rows: slice, sinks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    q = heads.load(heads.q, rows)
    maximum = np.broadcast_to(sinks, (*q.shape[:3], 1))
    total = np.exp(maximum - subtractable(maximum), dtype=np.float64)  # so that the LSE is rounded only once
    out = np.zeros((*q.shape[:3], heads.problem.d_v), heads.real)
    for tile in heads.key_tiles(q, rows):
        old_maximum, maximum = maximum, np.maximum(maximum, tile.logits.max(3, keepdims=True))
        shift = subtractable(maximum)
        p = np.exp(np.subtract(tile.logits, shift, out=tile.logits), out=tile.logits)
        rescale = np.exp(old_maximum.astype(np.float64) - shift)
        total = total * rescale + p.sum(3, keepdims=True)
        if tile.dropout is not None:
            p *= tile.dropout
        out = out * rescale + heads.times(p, heads.load(heads.v, tile.columns))
    return np.where(total == 0, 0, out / total), maximum + np.log(total)

"""The backward pass, which recomputes each tile of probabilities from the LSE."""

from __future__ import annotations

import numpy as np

from fa_numba.backends.cpu.heads import Heads, heads_of, scores_part
from fa_numba.backends.cpu.memory import Memory
from fa_numba.backends.cpu.support import subtractable
from fa_numba.problem import Backward, Problem


def run_backward(problem: Problem, backward: Backward, memory: Memory) -> None:
    for gradient in (backward.dq, backward.dk, backward.dv):
        memory.view(gradient)[...] = 0  # padding keeps these values
    dbias = None if backward.dbias is None else np.zeros(backward.dbias.shape, _roomy(problem))
    dsinks = np.zeros(problem.heads)
    for heads in heads_of(problem, memory):
        _differentiate(heads, backward, None if dbias is None else heads.of_pairs(dbias), dsinks[heads.heads])
    for result, total in ((backward.dbias, dbias), (backward.dsinks, dsinks)):
        if result is not None:
            memory.view(result)[...] = total


def _roomy(problem: Problem) -> np.dtype:
    """dP - D cancels, so it needs more bits than the input has. Scores stay as the forward pass made them."""
    return np.dtype(np.float32 if problem.dtype.itemsize == 2 else np.float64)


def _differentiate(heads: Heads, backward: Backward, dbias: np.ndarray | None, dsinks: np.ndarray) -> None:
    """Writes these heads' dq, dk and dv, and adds to dbias and dsinks."""
    problem, real = heads.problem, _roomy(heads.problem)
    dk, dv = np.zeros(heads.k.shape, real), np.zeros(heads.v.shape, real)
    for rows in heads.query_tiles():
        q, saved = heads.load(heads.q, rows), (backward.dout, backward.out, backward.lse)
        dout, out, lse = (heads.load(heads.of_queries(tensor), rows).astype(real, copy=False) for tensor in saved)
        lse = subtractable(lse)[..., None]
        delta = (dout * out).sum(3, keepdims=True)
        if backward.dlse is not None:
            delta -= heads.of_queries(backward.dlse)[:, :, rows, None]
        if problem.sinks is not None:
            sinks = heads.memory.view(problem.sinks)[heads.heads, None, None].astype(heads.real)
            dsinks -= (_probability(sinks, lse) * delta).sum((0, 2, 3), np.float64)

        dq = np.zeros(q.shape, real)
        for tile in heads.key_tiles(q, rows):
            p = kept_p = _probability(tile.logits, lse)
            dp = heads.times(dout, heads.load(heads.v, tile.columns).mT)
            if tile.dropout is not None:
                kept_p, dp = p * tile.dropout, dp * tile.dropout
            dv[:, :, tile.columns] += heads.summed_over_queries(kept_p, dout)
            ds = p * (dp - delta)
            if dbias is not None:
                shared_axes = tuple(axis for axis, extent in enumerate(dbias.shape) if extent == 1)
                scores_part(dbias, rows, tile.columns)[...] += ds.sum(shared_axes, keepdims=True)
            if tile.cap_slope is not None:
                ds *= tile.cap_slope
            dq += heads.times(ds, tile.k)
            dk[:, :, tile.columns] += heads.summed_over_queries(ds, q)
        heads.of_queries(backward.dq)[:, :, rows] = dq * problem.scale
    heads.of_keys(backward.dk)[...] = dk * problem.scale
    heads.of_keys(backward.dv)[...] = dv


def _probability(logits: np.ndarray, lse: np.ndarray) -> np.ndarray:
    """Finite, even where rounding has left a huge LSE far below its row's largest logit."""
    return np.exp(np.minimum(logits - lse, 1))

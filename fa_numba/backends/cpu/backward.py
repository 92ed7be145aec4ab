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
    dbias = None if backward.dbias is None else np.zeros(backward.dbias.shape, problem.sum_dtype)
    dsinks = np.zeros(problem.heads)
    for heads in heads_of(problem, memory):
        _differentiate(heads, backward, None if dbias is None else heads.of_pairs(dbias), dsinks[heads.heads])
    for result, total in ((backward.dbias, dbias), (backward.dsinks, dsinks)):
        if result is not None:
            memory.view(result)[...] = total


def _differentiate(heads: Heads, backward: Backward, dbias: np.ndarray | None, dsinks: np.ndarray) -> None:
    """Writes these heads' dq, dk and dv, and adds to dbias and dsinks."""
    problem = heads.problem
    dk, dv = np.zeros(heads.k.shape, heads.real), np.zeros(heads.v.shape, heads.real)
    for rows in heads.query_tiles():
        q, dout, out, lse = (
            heads.load(heads.of_queries(tensor), rows)
            for tensor in (problem.q, backward.dout, backward.out, backward.lse)
        )
        lse = subtractable(lse)[..., None]
        delta = (dout * out).sum(3, keepdims=True)
        if backward.dlse is not None:
            delta -= heads.of_queries(backward.dlse)[:, :, rows, None]
        if problem.sinks is not None:
            sinks = heads.memory.view(problem.sinks)[heads.heads, None, None].astype(heads.real)
            dsinks -= (_probability(sinks, lse) * delta).sum((0, 2, 3), np.float64)

        dq = np.zeros_like(q)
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
    """At most 1, even where rounding has left a huge LSE far below its row's largest logit."""
    return np.exp(np.minimum(logits - lse, 0))

"""On a GPU, ALiBi is a `score_mod` like any other."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fa_numba.problem import Problem
from fa_numba.tracing.graph import Graph, evaluate
from fa_numba.tracing.terms import graph_of, term_of
from fa_numba.tracing.tracer import trace

_SLOPES = "fa_numba_alibi_slopes"


def _alibi(score: Any, b: Any, h: Any, p: Any, j: Any, fa_numba_alibi_slopes: Any) -> Any:
    return score - fa_numba_alibi_slopes[b, h, 0] * abs((p - j).astype(score.dtype))


def with_alibi_as_score_mod(problem: Problem) -> Problem:
    """The same problem, whose `score_mod` begins with ALiBi. That puts it after the bias, which is also only added."""
    if problem.alibi_slopes is None:
        return problem
    mod_args = (*problem.mod_args, (_SLOPES, problem.alibi_slopes.expand_dims(2)))  # only a last stride has a limit
    return replace(problem, alibi_slopes=None, score_mod=_after_alibi(problem.score_mod), mod_args=mod_args)


@lru_cache(maxsize=256)
def _after_alibi(score_mod: Graph | None) -> Graph:
    alibi = trace("score_mod", _alibi, {_SLOPES: np.empty((1, 1, 1), np.float32)})
    if score_mod is None:
        return alibi
    (score,) = evaluate(alibi, term_of, {})
    return graph_of(evaluate(score_mod, term_of, {"score": score}))

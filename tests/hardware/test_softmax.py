"""The online softmax, step by step on a warp's tiles of scores."""

import numpy as np
import pytest
from numba import cuda
from scipy.special import logsumexp

from fa_numba.algorithm.softmax import finish_softmax, online_softmax, start_softmax
from fa_numba.hardware.tiles import zeros
from fa_numba.runtime.program import Kernel
from tests.hardware.scaffold import get, launch, put

STEPS, ROWS, COLUMNS = 6, 16, 16
NOISE = np.random.default_rng(0).standard_normal((STEPS, ROWS, COLUMNS))
STEP = np.arange(STEPS)[:, None, None]
HIDDEN = np.arange(ROWS)[:, None] // 2 > STEP  # rows see their first key at different steps, and the last ones none

# Scores, the unit of a logit, and the sink.
CASES = {
    "ordinary": (NOISE, 0.7, -np.inf),
    "rising slowly": (NOISE + 2 * STEP, 1, -np.inf),
    "rising fast": (NOISE + 30 * STEP, 1, -np.inf),
    "falling": (NOISE - 30 * STEP, 1, -np.inf),
    "hidden rows": (np.where(HIDDEN, -np.inf, NOISE), 1, -np.inf),
    "huge": (NOISE * 1e30, 0.125, -np.inf),
    "huge and close": (NOISE - 2.0**18, 0.5, -np.inf),
    "sink": (np.where(HIDDEN, -np.inf, NOISE), 1, 2),
    "sink above all": (NOISE, 1, 200),
}


def build_softmax():
    @cuda.jit
    def softmax(scores, unit, sink, weights, factors, moves):
        state = start_softmax(zeros(ROWS, COLUMNS))
        for step in range(scores.shape[0]):
            state, p, alpha, moves[step] = online_softmax(state, get(scores, step, ROWS, COLUMNS), unit)
            put(weights, step, p)
            put(factors, step, alpha)
        factor, lse = finish_softmax(state, unit, sink)
        put(factors, STEPS, factor)
        put(factors, STEPS + 1, lse)

    return Kernel(softmax, 32)


def run(bench, scores, unit, sink):
    """The probabilities, each step's weights, the LSE, and whether each step moved the reference."""
    results = bench.blank(scores.shape, "f4"), bench.blank((STEPS + 2, ROWS, 8), "f4"), bench.blank((STEPS,), "i4")
    launch(bench, build_softmax, bench.put(scores.astype(np.float32)), float(unit), float(sink), *results)
    weights, (*alphas, factor, lse), moves = map(bench.run().get, results)
    p = weights.astype(float)
    for step in np.flatnonzero(moves):
        p[:step] *= alphas[step][:, :1]
    return p * factor[:, :1], weights, lse[:, 0], moves


@pytest.mark.parametrize("name", CASES)
def test_probabilities_and_lse(bench, name):
    scores, unit, sink = CASES[name]
    p, weights, lse, _ = run(bench, scores, unit, sink)
    logits = scores.astype(np.float32).astype(float) * unit
    expected = np.logaddexp(logsumexp(logits, axis=(0, 2)), sink)
    with np.errstate(invalid="ignore"):
        probabilities = np.where(np.isneginf(logits), 0, np.exp(logits - expected[:, None]))
    np.testing.assert_allclose(p, probabilities, rtol=2e-5, atol=1e-12)  # an exponent of 200 rounds by 2**-17
    np.testing.assert_allclose(lse, expected, rtol=1e-6, atol=1e-6)
    assert weights.max() <= 2**4


@pytest.mark.parametrize(("rise", "moves"), [(0, "100000"), (2, "101010"), (6, "111111"), (-6, "100000")])
def test_reference_moves_only_for_a_weight_over_16(bench, rise, moves):
    assert "".join(map(str, run(bench, NOISE[:1] + rise * STEP, 1, -np.inf)[3])) == moves


def test_nan_stays_in_its_row(bench):
    scores = NOISE.copy()
    scores[2, 5, 7] = np.nan
    p, _, lse, _ = run(bench, scores, 1, -np.inf)
    assert np.isnan(p[:, 5]).all()
    assert np.flatnonzero(np.isnan(lse)).tolist() == np.flatnonzero(np.isnan(p).any((0, 2))).tolist() == [5]

"""The statistics of dropout. Seeds are fixed, and each bound is five standard deviations."""

import numpy as np
import pytest
from scipy import stats

from fa_numba import dropout_mask
from fa_numba.algorithm.dropout import philox
from fa_numba.backends.planning.kernel_params import dropout_threshold

SHAPE = (3, 4, 256, 256)


def assert_rate(events, probability):
    assert abs(events.mean() - probability) <= 5 * np.sqrt(probability * (1 - probability) / events.size)


@pytest.mark.parametrize(
    ("counter_and_key", "words"),
    [
        ((0, 0, 0), (0x257A3673, 0xCD26BE2A)),
        ((0xFFFFFFFF,) * 3, (0xAB302C4D, 0x3DC9D239)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xBEDBBE6B, 0xE4C770B3)),
    ],
)
def test_the_generator_gives_random123s_known_answers(counter_and_key, words):
    """The reference takes its mask from the same generator, so it cannot vouch for it."""
    assert philox(*counter_and_key) == words


@pytest.mark.parametrize("dropout_p", [0, 0.001, 0.1, 0.5, 0.9])
def test_rate(dropout_p):
    assert_rate(~dropout_mask(SHAPE, dropout_p, 7), dropout_p)


def test_applied_rate_is_within_one_part_in_65536():
    for dropout_p in (*np.linspace(0, 1, 999, endpoint=False), 1e-9, 1 - 1e-9):
        assert abs(dropout_threshold(dropout_p) / 2**16 - dropout_p) <= 2**-16


@pytest.mark.parametrize(
    "step",
    [(1, 0, 0, 0), (0, 1, 0, 0), *((0, 0, i, j) for i in (0, 1, 8, 16, 128) for j in (0, 1, 8, 16, 128) if i or j)],
    ids=str,
)
def test_neighbours_are_independent(step):
    kept = dropout_mask(SHAPE, 0.5, 0)
    here = tuple(slice(extent - offset) for extent, offset in zip(SHAPE, step, strict=True))
    assert_rate(kept[here] == kept[tuple(slice(offset, None) for offset in step)], 0.5)


@pytest.mark.parametrize("axis", [2, 3], ids=["keys", "queries"])
def test_counts_are_binomial(axis):
    deviations = (dropout_mask(SHAPE, 0.25, 3).sum(axis) - 256 * 0.75) / np.sqrt(256 * 0.75 * 0.25)
    tail = stats.chi2.cdf((deviations**2).sum(), deviations.size)
    assert stats.norm.cdf(-5) < tail < stats.norm.cdf(5)


def test_every_bit_of_the_seed_counts():
    shape = (1, 1, 128, 128)
    for bit in range(64):
        assert_rate(dropout_mask(shape, 0.5, 0) == dropout_mask(shape, 0.5, 1 << bit), 0.5)


def test_decisions_do_not_depend_on_the_shape():
    np.testing.assert_array_equal(dropout_mask((2, 3, 50, 70), 0.3, 9), dropout_mask(SHAPE, 0.3, 9)[:2, :3, :50, :70])
    assert dropout_mask((2, 0, 5, 7), 0.3, 9).shape == (2, 0, 5, 7)


@pytest.mark.any_backend
@pytest.mark.parametrize("seed", [np.array([2**63 + 5], np.uint64), np.array(-5, np.int32)], ids=str)
def test_a_seed_array_gives_the_same_mask_on_its_device(target, seed):
    shape = (2, 3, 20, 37)
    mask = target.get(dropout_mask(shape, 0.3, target.put(seed)))
    np.testing.assert_array_equal(mask, dropout_mask(shape, 0.3, seed.item()), strict=True)

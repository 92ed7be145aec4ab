"""Random shapes, strides and options. A failing test's seed gives the same call again."""

import numpy as np
import pytest

from tests.cases import D128, EXHAUSTIVE, FEATURES, NOT_WITH_PACKED, PAIRWISE, TUNED, VIEWS, Case, viewed
from tests.targets import FLOATS


def seeds(usual, wide, exhaustive):
    marks = [()] * usual + [pytest.mark.wide] * wide + [()] * exhaustive * EXHAUSTIVE
    return pytest.mark.parametrize("seed", [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)])


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def check_random_call(target, rng, longest, **kernel):
    """`kernel` is what decides the compiled code; all else is drawn here."""
    n_q, n_k = (int(pick(rng, [rng.integers(1, 20), *rng.integers(20, longest, 3)])) for _ in range(2))
    kv_heads, group, batch = (int(rng.integers(1, 3)) for _ in range(3))
    window = tuple(pick(rng, [None, 0, *map(int, rng.integers(1, longest // 2, 2))]) for _ in range(2))
    case = Case(n_q, n_k, batch, kv_heads * group, kv_heads, **kernel).but(
        layout=pick(rng, ["bshd", "bhsd"]),
        causal=pick(rng, [False, True]),
        align=pick(rng, ["bottom_right", "top_left"]),
        window=pick(rng, [None, window]),
        scale=pick(rng, [None, None, 0.05, -0.1]),
    )
    inputs = case.inputs()
    views = {name: pick(rng, VIEWS) for name in inputs if rng.random() < 0.3}
    print(case, views)
    target.check(**inputs | {name: viewed(inputs[name], view) for name, view in views.items()})


@seeds(8, 30, 500)
def test_shapes_and_strides(target, seed):
    rng = np.random.default_rng([1, seed])
    sizes = [{}, {"d": int(rng.integers(33, 65))}, D128, *(TUNED if seed >= 8 else ())]
    check_random_call(target, rng, 200, **pick(rng, sizes))


@seeds(12, 50, 500)
def test_options(target, seed):
    rng = np.random.default_rng([2, seed])
    check_random_call(target, rng, 200, features=pick(rng, ["packed", "padded", *PAIRWISE]))


@pytest.mark.only_on("cpu")
@seeds(80, 0, 1000)
def test_any_combination(target, seed):
    """The host compiles few kernels, so here every choice is free."""
    rng = np.random.default_rng([3, seed])
    features = [feature for feature in FEATURES if rng.random() < 0.3]
    if "packed" in features:
        features = [feature for feature in features if feature not in NOT_WITH_PACKED]
    d, d_v = map(int, rng.integers(1, 100, 2))
    check_random_call(target, rng, 700, features=" ".join(features), dtype=pick(rng, FLOATS), d=d, d_v=d_v)

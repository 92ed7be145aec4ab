"""`explain`, the choice of back end, and what a plan depends on. Nothing here is compiled."""

import dataclasses

import numpy as np
import pytest

import fa_numba
from fa_numba import reference
from fa_numba.runtime import executable
from fa_numba.runtime.device import Card
from tests.cases import D128, PAIRWISE, Case, cases, forward_only, viewed
from tests.kernels import planned_kernels
from tests.targets import Interpreted

on_device = pytest.mark.only_on("interpreted")


@pytest.fixture(autouse=True)
def nothing_compiles(monkeypatch):
    monkeypatch.setattr(executable, "fetch_all", lambda *_, **__: pytest.fail("a kernel was asked for"))


def explain(target, case, **changes):
    return fa_numba.explain(**target.arguments(**forward_only(case.inputs()) | changes))


@pytest.mark.any_backend
@pytest.mark.only_on("cpu", "interpreted")
@pytest.mark.parametrize("features", ["", "padded", "packed", "block_mask", "block_mask padded"])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (40, 9), "align": "top_left"}], ids=str)
def test_flops_count_visible_scores(target, features, band):
    case = Case(150, 128, batch=3, heads=4, d=16, d_v=8, features=features, scale=0, **band)
    _, lse = reference.attention(**forward_only(case.inputs()), return_lse=True)
    visible = round(np.exp(lse).sum())  # every score is 0
    plan = explain(target, case)
    assert (plan.forward.flops, plan.backward.flops) == (visible * 2 * (16 + 8), visible * 2 * (3 * 16 + 2 * 8))


@pytest.mark.parametrize(
    ("capability", "case", "backend", "reason"),
    [
        ((9, 0), Case(), "hopper", None),
        ((9, 0), Case(dtype="float32"), "mma", None),
        ((9, 0), Case(700, 700, heads=4, dtype="float32"), "hopper", None),
        ((9, 0), Case(d=264), "hopper", None),
        ((9, 0), Case(d=264, dtype="float32"), "mma", "up to 256, not 264"),
        ((7, 0), Case(), "portable", "compute capability 9.0"),
        ((9, 0), Case(n_k=0), "empty", None),
    ],
    ids=str,
)
def test_the_fastest_back_end_that_can_run_is_chosen(capability, case, backend, reason):
    with Interpreted(card=Card("card", capability, 2, 232448)).opened() as target:
        plan = explain(target, case)
    assert plan.backend == backend
    assert reason in dict(plan.refusals)["hopper"] if reason else not plan.refusals
    assert all(f"not {name}: {why}" in str(plan) for name, why in plan.refusals)


def test_copies_are_listed():
    with Interpreted("hopper").opened() as target:
        assert explain(target, Case()).forward.copies == ()
        inputs = Case().inputs()
        plan = explain(target, Case(), k=viewed(inputs["k"], "shifted by 1"), sinks=[0, 0])
    assert [copy.split(":")[0].split()[0] for copy in plan.forward.copies] == ["sinks", "k"]
    assert plan.forward.workspace_bytes >= inputs["k"].nbytes
    assert f"forward copies {plan.forward.copies[1]}" in str(plan)


def test_explanation_is_frozen_and_prints_a_table():
    x = np.ones((1000, 50), np.float32)
    plan = fa_numba.explain(x, x, x)
    assert str(plan).splitlines()[:7] == [
        "cpu on the host",
        "forward rule: arrays on the host",
        "backward rule: arrays on the host",
        "                            forward      backward",
        "kernel                          cpu           cpu",
        "tile (queries x keys)      256 x 96      256 x 96",
        "work                      200 MFLOP     500 MFLOP",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.backend = "hopper"


@on_device
@pytest.mark.parametrize("features", ["", "packed", "sinks dropout alibi"])
def test_workspace_is_linear_in_the_length(target, features):
    short, long = (explain(target, Case(n, n, features=features)) for n in (2048, 8192))
    assert long.forward.workspace_bytes <= 4 * short.forward.workspace_bytes
    assert long.backward.workspace_bytes <= 4 * short.backward.workspace_bytes


@on_device
@cases(*(Case(200, 200, batch=2, features=features) for features in ("", *PAIRWISE)), Case(200, 200, 2, **D128))
@pytest.mark.parametrize("windows", [(None, None), ((17, 3), (None, 0))], ids=["full", "window"])
def test_run_time_values_never_recompile(target, case, windows):
    """Each case draws its own lengths, offsets, seed, rate, cap and block size. A bias keeps its rows aligned."""
    known = planned_kernels(target, case.but(window=windows[0], n_q=64, n_k=64, heads=1))  # a job for each block
    for other in (
        case.but(n_q=40, n_k=1504),  # fewer queries would be decoded
        case.but(n_q=1504, n_k=72),
        case.but(batch=5, heads=6, kv_heads=2, layout="bhsd"),
        case.but(align="top_left", scale=0.01),
    ):
        new = planned_kernels(target, other.but(window=windows[1])) - known
        assert not [recipe.builder for recipe, _ in new], other

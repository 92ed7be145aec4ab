"""The verdict can fail. tests/cli runs the whole of it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from simulator import TooLarge, simulate, verify
from simulator.schedules.backward import flash2_backward
from simulator.schedules.forward import flash2
from simulator.schedules.steps import online_softmax
from simulator.theory import verification
from simulator.theory.bounds import lower_bound
from simulator.theory.claims import CLAIMS, FLASH, Claim, Grid
from simulator.theory.fits import fit_exponents
from simulator.theory.verification import judge

FEW_POINTS = replace(FLASH, grid=Grid(n=(2**21, 2**22), d=(64, 128), sram=(2**19, 2**20)))


def test_the_fit_recovers_a_power_law():
    x, y = [1, 2, 4, 8], [3, 3, 9, 5]
    assert fit_exponents([x, y], [7 * a**2 / b**0.5 for a, b in zip(x, y, strict=True)]) == pytest.approx((2, -0.5))


def test_twice_the_traffic_has_the_right_exponents_and_is_rejected():
    def twice(machine):
        for _ in machine.blocks(1, 1):
            flash2(machine)
        flash2(machine)

    assert judge(Claim(flash2, FEW_POINTS, (4, 5))).passed
    assert judge(Claim(twice, FEW_POINTS, (4, 5))).objections == ("constant",)


def computes_nothing(machine):
    Q, K = machine.inputs("q", "k")
    for i in machine.query_blocks():
        machine.load(Q, i)
        for j in machine.key_blocks(i):
            machine.load(K, j)


def attention(machine, name="out", scale=None, rescales=True, visits=lambda count: True):
    Q, K, V = machine.inputs("q", "k", "v")
    out = machine.allocate(name, machine.n, machine.d_v)
    for i in machine.query_blocks():
        Qi, Oi = machine.load(Q, i), machine.tile(len(i), machine.d_v)
        maximum, total = machine.tile(len(i), fill=-np.inf), machine.tile(len(i))
        for count, j in enumerate(machine.key_blocks(i)):
            if visits(count):
                S = Qi @ machine.load(K, j).T
                S *= scale or machine.scale
                Oi.add_product(online_softmax(machine, S, maximum, total, Oi if rescales else None), machine.load(V, j))
        Oi.normalise(total)
        machine.store(Oi, out, i)


def copies_the_answer(machine):
    attention(machine, scale=1)
    (answer,), copy = machine.inputs("out"), machine.allocate("copy", machine.n, machine.d_v)
    for i in machine.query_blocks():
        machine.store(machine.load(answer, i), copy, i)


def right_only_when_small(machine):
    (attention if machine.n < 10_000 else computes_nothing)(machine)


def forgets_dk(machine):
    flash2_backward(machine)
    machine.free(machine._allocated["dk"])


def reloads_now_and_then(machine):
    attention(machine)
    for i in machine.query_blocks():
        for count, j in enumerate(machine.key_blocks(i)):
            for _ in range(1 + (count == 9)):
                machine.load(*machine.inputs("k"), j)


@pytest.mark.parametrize(
    ("schedule", "objection"),
    [
        (computes_nothing, "no right out"),
        (computes_nothing, "under the lower bound"),
        (partial(attention, scale=1), "wrong out"),
        (partial(attention, rescales=False), "wrong out"),
        (partial(attention, visits=lambda count: count != 20), "wrong out"),
        (copies_the_answer, "takes out as an input"),
        (right_only_when_small, "too few FLOPs"),
        (forgets_dk, "no right dk"),
        (reloads_now_and_then, "moves other words when every tile is executed"),
    ],
)
def test_a_wrong_schedule_is_rejected(schedule, objection):
    assert objection in judge(Claim(schedule, FEW_POINTS, None)).objections


@pytest.mark.quick
def test_a_right_schedule_passes_whatever_it_calls_its_result_and_a_wrong_one_fails():
    assert verify(partial(attention, name="O"))
    assert not verify(computes_nothing)


def test_own_sizes_are_measured_beside_the_law():
    verdict = verify("flash2", n=8192, d=[64, 128], sram=116_736)
    law, own = verdict.checks
    constants = [
        simulate("flash2", n=n, d=d, sram=sram).traffic * sram / (n * d) ** 2
        for n in (4096, 8192, 16_384)
        for d in (64, 128)
        for sram in (58_368, 116_736, 233_472)
    ]
    assert verdict
    assert own.constant == pytest.approx((min(constants), max(constants)))
    assert own.lower_order[1] == pytest.approx(1 - law.constant[0] / max(constants))
    assert own.exponents["n"] < 1.95 < law.exponents["n"]
    assert "N = 4,096 8,192 16,384; d = 64 128" in str(verdict)
    assert verdict._repr_html_().count("<td>flash2</td>") == 2
    assert not verify("standard", n=8192)
    with pytest.raises(TooLarge, match="the limit is 1,000"):
        verify(n=range(1, 10**9))


def test_the_right_slope_does_not_excuse_an_overflow():
    assert judge(Claim("flash1-backward", FEW_POINTS, (20, 23), blocks="paper")).objections == ("overflows SRAM",)


def test_a_count_that_leaves_its_closed_form_is_rejected(monkeypatch):
    monkeypatch.setattr(verification, "closed_form", lambda run: (run.reads + 1, run.writes))
    assert judge(Claim("flash2", FEW_POINTS, None)).objections == ("differs from its closed form",)


def test_a_control_that_is_not_rejected_fails_the_verdict(monkeypatch):
    monkeypatch.setattr(verification, "CLAIMS", [Claim("flash2", FEW_POINTS, None, is_control=True)])
    verdict = verify()
    assert not verdict
    assert "FAILED: not rejected" in str(verdict)


def test_the_grid_lies_where_the_law_should_hold():
    settings = [
        at
        for claim in CLAIMS
        if "M" in claim.law.formula and "sqrt" not in claim.law.formula
        for at in claim.law.grid.settings()
    ]
    assert settings
    assert all(9 * at.d**2 <= at.sram <= at.n * at.d / 16 for at in settings)


@pytest.mark.parametrize("schedule", ["standard", "flash1", "flash2", "tall", "small-cache"])
def test_no_schedule_beats_the_lower_bound(schedule):
    for sram in (2**power for power in range(11, 26)):
        assert simulate(schedule, n=2**16, d=64, sram=sram).traffic >= lower_bound(2**16, 2**16, 64, 64, sram)


def test_tall_comes_close_to_the_lower_bound():
    traffic = simulate("tall", n=2**20, d=64, sram=2**17).traffic
    assert traffic < 1.05 * lower_bound(2**20, 2**20, 64, 64, 2**17)


@pytest.mark.parametrize("arguments", [{"band": (4, 5)}, {"schedule": "tall", "band": (5, 4)}])
def test_bad_band(arguments):
    with pytest.raises(ValueError, match="band"):
        verify(**arguments)

"""The verdict can fail. tests/cli runs the whole of it."""

from dataclasses import replace

import pytest

from simulator import simulate, verify
from simulator.schedules.forward import flash2
from simulator.theory import verification
from simulator.theory.claims import CLAIMS, FLASH, Claim, Grid
from simulator.theory.fits import fit_exponents
from simulator.theory.formulas import forward_lower_bound
from simulator.theory.verification import judge

FEW_POINTS = replace(FLASH, grid=Grid(n=(2**21, 2**22), d=(64, 128), sram=(2**19, 2**20)))


def test_the_fit_recovers_a_power_law():
    x, y = [1, 2, 4, 8], [3, 3, 9, 5]
    assert fit_exponents([x, y], [7 * a**2 / b**0.5 for a, b in zip(x, y, strict=True)]) == pytest.approx((2, -0.5))


def test_twice_the_traffic_has_the_right_exponents_and_is_rejected():
    def twice(machine):
        for _ in machine.blocks(2, 1):
            flash2(machine)

    assert judge(Claim(flash2, FEW_POINTS, (4, 5))).passed
    assert judge(Claim(twice, FEW_POINTS, (4, 5))).objections == ("constant",)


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
        assert simulate(schedule, n=2**16, d=64, sram=sram).traffic >= forward_lower_bound(2**16, 2**16, 64, 64, sram)


def test_tall_comes_close_to_the_lower_bound():
    traffic = simulate("tall", n=2**20, d=64, sram=2**17).traffic
    assert traffic < 1.05 * forward_lower_bound(2**20, 2**20, 64, 64, 2**17)


@pytest.mark.parametrize("arguments", [{"band": (4, 5)}, {"schedule": "tall", "band": (5, 4)}])
def test_bad_band(arguments):
    with pytest.raises(ValueError, match="band"):
        verify(**arguments)

"""Measures where the N^2 d^2 / M law stops holding."""

from typing import NamedTuple

from simulator.running.runs import simulate
from simulator.running.sweeps import sweep
from simulator.theory.bounds import compulsory_traffic

_N, _D = 65_536, 64


class Limit(NamedTuple):
    finding: str
    passed: bool  # whether the law broke down as expected


def measure_limits() -> tuple[Limit, ...]:
    return _below_d_squared(), _above_nd(), _paper_overflow("flash1"), _paper_overflow("flash1-backward")


def _below_d_squared() -> Limit:
    sram = _D**2 // 8
    flash, tiled = (simulate(name, n=_N, d=_D, sram=sram).traffic for name in ("tall", "small-cache"))
    return Limit(
        f"M < d^2: at M = {sram}, tall moves {flash / tiled:.1f} times as much as small-cache, which stores the scores",
        flash > tiled,
    )


def _above_nd() -> Limit:
    table = sweep("flash2", n=_N, d=_D, sram=[_N * _D * factor for factor in (4, 8, 16)])
    slope, floor = table.slope("flash2"), table.series("flash2")[1][-1] / compulsory_traffic(_N, _N, _D, _D)
    return Limit(
        f"M > Nd: from 4Nd to 16Nd flash2's slope is {slope:z.2f}, at {floor:.3f} times the compulsory traffic",
        slope is not None and slope > -0.5,
    )


def _paper_overflow(schedule: str) -> Limit:
    shares = {}
    for multiple in (1, 4, 16):
        sram = multiple * _D**2
        shares[multiple] = simulate(schedule, n=_N, d=_D, sram=sram, blocks="paper").peak / sram
    peaks = ", ".join(f"{share:.2f} M at M = {multiple}d^2" for multiple, share in shares.items())
    return Limit(f"The paper's blocks overflow: {schedule} holds {peaks}", max(shares.values()) > 1)

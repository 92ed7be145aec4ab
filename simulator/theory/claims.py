"""What `verify` tests. Each block rule, grid and band here comes from algebra, not from a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from simulator.running.block_rules import BlockRule
from simulator.schedules.catalogue import Schedule, ScheduleLike
from simulator.schedules.forward import flash2

TOLERANCE = 0.05  # of an exponent
HEADROOM = 1.15  # of a constant over its leading term, for row statistics, ceilings and the Nd term


class Setting(NamedTuple):
    n: int
    d: int
    sram: int
    density: float


class Grid(NamedTuple):
    n: tuple[int, ...]
    d: tuple[int, ...]
    sram: tuple[int, ...]
    density: tuple[float, ...] = (1.0,)

    def settings(self) -> list[Setting]:
        return [Setting(*values) for values in product(self.n, self.d, self.sram, self.density)]


@dataclass(frozen=True)
class Law:
    """traffic = constant * term, on a grid. `exponents` are those expected of the grid's axes, by name."""

    formula: str
    term: Callable[[Setting], float]
    grid: Grid
    exponents: dict[str, float]


@dataclass(frozen=True)
class Claim:
    schedule: ScheduleLike
    law: Law
    band: tuple[float, float] | None
    blocks: BlockRule = "fit"
    is_control: bool = False  # a negative control: a false claim, which the same test must reject


# 9d^2 <= M <= Nd/16 at every point: the paper's forward blocks fit, and the Nd term is a small part of the traffic.
_LARGE = Grid(n=(2**21, 2**22, 2**23), d=(32, 64, 128), sram=(2**19, 2**20, 2**21))

FLASH = Law("N^2 d^2 / M", lambda at: (at.n * at.d) ** 2 / at.sram, _LARGE, {"n": 2, "d": 2, "sram": -1})
_QUADRATIC = Law("N^2", lambda at: at.n**2, _LARGE, {"n": 2, "d": 0, "sram": 0})
_STANDARD = Law(  # from N << d to N >> d, so that each term dominates somewhere; a sum has no exponents to fit
    "Nd + N^2", lambda at: at.n * at.d + at.n**2, Grid(n=(2**4, 2**8, 2**12, 2**16), d=(32, 512), sram=(2**24,)), {}
)
_SPARSE = Law(
    "density N^2 d^2 / M",
    lambda at: at.density * FLASH.term(at),
    Grid(n=(2**18,), d=(64,), sram=(2**16,), density=(1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)),
    {"density": 1},
)
_SMALL_CACHE = Law(
    "N^2 d / sqrt(M)",
    lambda at: at.n**2 * at.d / at.sram**0.5,
    Grid(n=(2**14, 2**15, 2**16), d=(256, 512, 1024), sram=(64, 256, 1024)),
    {"n": 2, "d": 1, "sram": -0.5},
)


def _band(resident: float, streamed: float) -> tuple[float, float]:
    """The allowed constants. The leading one is SRAM per resident row times traffic per streamed row, in units of d."""
    return resident * streamed, resident * streamed * HEADROOM


_SCORES = 1 / 8  # what a resident row needs for one tile of scores against the d/8 streamed rows
_FLASH1 = Claim("flash1", FLASH, _band(2 + _SCORES, 3))
_FLASH2 = Claim("flash2", FLASH, _band(2 + _SCORES, 2))

CLAIMS = (
    _FLASH1,
    Claim("flash1", FLASH, _band(4, 3), blocks="paper"),
    _FLASH2,
    Claim("tall", FLASH, _band(2, 2)),
    Claim("flash1-backward", FLASH, _band(4 + 2 * _SCORES, 5)),
    Claim("flash2-backward", FLASH, _band(4 + 2 * _SCORES, 4)),
    Claim("atomic-backward", FLASH, _band(4 + 2 * _SCORES, 3)),
    Claim("two-pass-backward", FLASH, _band((4 + 2 * _SCORES) + (3 + 2 * _SCORES), 2)),
    # Passes over an N x N matrix: 4 forward and 7 backward, or 5 and 9 where a row of it exceeds M.
    # Passes over an N x d matrix: 4 forward and 8 backward.
    Claim("standard", _QUADRATIC, (5, 5 * HEADROOM)),
    Claim("standard-backward", _QUADRATIC, (9, 9 * HEADROOM)),
    Claim("standard", _STANDARD, (4, 4 * HEADROOM)),
    Claim("standard-backward", _STANDARD, (7, 8 * HEADROOM)),
    replace(_FLASH1, law=_SPARSE),
    replace(_FLASH2, law=_SPARSE),
    Claim("small-cache", _SMALL_CACHE, (8, 8 * HEADROOM), blocks="paper"),
    # A control without a band has to be rejected by an exponent.
    Claim("standard", FLASH, None, is_control=True),
    Claim("flash2", FLASH, None, blocks="paper", is_control=True),
    Claim(Schedule("flash2, square tiles", flash2, keys_per_query=1), FLASH, None, is_control=True),
    replace(_FLASH1, blocks="paper", is_control=True),  # the right exponents, but K and V get half of SRAM
    Claim("standard", _SPARSE, None, is_control=True),
)

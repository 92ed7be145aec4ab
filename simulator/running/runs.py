"""Runs one schedule on one problem."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from simulator.errors import ScheduleError, TooLarge
from simulator.model.loops import ExecutionMode, require_steps
from simulator.model.machine import Machine, Tiling
from simulator.model.problem import Problem, Window, check_inputs, check_mask, check_sizes, whole_number
from simulator.running.block_rules import BlockRule, check_block_rule, choose_tiling, too_small
from simulator.schedules.catalogue import Schedule, ScheduleLike, find_schedule
from simulator.theory.bounds import lower_bound

DEFAULT_SPLITS = 4
MAX_COMPUTED_WORDS = 2**28
MAX_COMPUTED_FLOPS = 10**12


class Traffic(NamedTuple):
    reads: int
    writes: int


class Setup(NamedTuple):
    """What is needed to execute a run again."""

    schedule: Schedule
    problem: Problem
    tiling: Tiling


@dataclass(frozen=True)
class Run:
    """What a schedule did. Sizes and traffic are in words."""

    schedule: str
    reads: int
    writes: int
    by_tensor: dict[str, Traffic]
    peak: int
    hbm_peak: int
    flops: int
    matmul_flops: int
    blocks: tuple[int, int] | None  # (query rows, key rows) of the first loop over tiles of the scores
    outputs: dict[str, np.ndarray] = field(repr=False, compare=False)
    _setup: Setup = field(repr=False, compare=False)
    _inputs_taken: frozenset[str] = field(repr=False, compare=False)

    @property
    def traffic(self) -> int:
        return self.reads + self.writes

    @property
    def is_backward(self) -> bool:
        return "dout" in self._inputs_taken

    @property
    def lower_bound(self) -> float | None:
        """The least traffic that any schedule of this problem could have. None under a mask."""
        at = self._setup.problem
        if not at.mask.hides_nothing:
            return None
        return lower_bound(at.n, at.n_k, at.d, at.d_v, at.sram, backward=self.is_backward)

    def with_inputs(self, inputs: Mapping[str, Any]) -> "Run":
        """Executes the same schedule with the same blocks on real values, so that the result has `outputs`."""
        arrays, problem = check_inputs(inputs), self._setup.problem
        check_sizes({name: getattr(problem, name) for name in ("n", "n_k", "d", "d_v")}, arrays)
        counted = execute(self._setup, ExecutionMode.EXTRAPOLATE, enforce=False)
        return _report(self._setup, _every_tile(self._setup, counted, arrays, enforce=self.peak <= problem.sram))

    def in_bytes(self, width: int, /, **widths: int) -> Traffic:
        """Reads and writes in bytes, at `width` bytes a word except in the tensors named: `in_bytes(2, lse=4)`."""
        if unknown := sorted(set(widths) - set(self.by_tensor)):
            raise ValueError(f"{self.schedule} moves no tensor {unknown[0]!r}; it moves {', '.join(self.by_tensor)}")
        reads = writes = 0
        for name, words in self.by_tensor.items():
            size = whole_number(f"the width of {name}", widths.get(name, width))
            reads, writes = reads + size * words.reads, writes + size * words.writes
        return Traffic(reads, writes)


def simulate(
    schedule: ScheduleLike,
    *,
    n: int | None = None,
    d: int | None = None,
    sram: int,
    n_k: int | None = None,
    d_v: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    block_mask: Any = None,
    density: float = 1.0,
    splits: int = DEFAULT_SPLITS,
    blocks: BlockRule = "fit",
    inputs: Mapping[str, Any] | None = None,
    tile_by_tile: bool = False,
) -> Run:
    """Runs a schedule, given by name or as a function of a `Machine`, on one head with an SRAM of `sram` words.

    With `inputs` it computes, in float64, and `run.outputs` holds the results. Without, the same code only counts.
    docs/simulator.md describes every option.
    """
    found, rule = find_schedule(schedule), check_block_rule(blocks)
    arrays = None if inputs is None else check_inputs(inputs)
    n, n_k, d, d_v = check_sizes({"n": n, "n_k": n_k, "d": d, "d_v": d_v}, arrays)
    mask = check_mask(n, n_k, causal, window, block_mask, density)
    if not isinstance(sram, Real):
        raise TypeError(f"sram is a number of words, got {sram!r}; simulator.words('228KiB', 'float16') converts")
    problem = Problem(n, n_k, d, d_v, whole_number("sram", sram), whole_number("splits", splits), mask)
    setup = Setup(found, problem, choose_tiling(found, problem, rule))

    # Counting first is cheap, and tells exactly how much SRAM is needed and how long every tile would take.
    machine = execute(setup, ExecutionMode.EXTRAPOLATE, enforce=False)
    enforce = rule != "paper"
    if enforce and machine._memory.sram.peak > problem.sram:
        raise too_small(found, problem, machine._memory.sram.peak, rule)
    if arrays is not None or tile_by_tile:
        machine = _every_tile(setup, machine, arrays, enforce=enforce)
    return _report(setup, machine)


def execute(setup: Setup, mode: ExecutionMode, **options: Any) -> Machine:
    machine = Machine(setup.problem, setup.tiling, mode, **options)
    with np.errstate(invalid="ignore", divide="ignore"):  # rows that see no key meet -inf - -inf and log 0
        returned = setup.schedule.program(machine)
    if hasattr(returned, "__next__"):
        raise ScheduleError(f"{setup.schedule.name} returned a generator, so its body never ran: remove the yield")
    return machine


def _every_tile(setup: Setup, counted: Machine, arrays: dict[str, np.ndarray] | None, *, enforce: bool) -> Machine:
    require_steps(counted._memory.tally["steps"])
    if arrays is not None:
        _require_computable(counted)
    return execute(setup, ExecutionMode.EVERY_TILE, enforce=enforce, inputs=arrays)


def _require_computable(machine: Machine) -> None:
    if machine._problem.mask.density != 1:
        raise ValueError("density only counts: to compute with inputs, give a block_mask")
    memory = machine._memory
    for needed, limit, unit in (
        (memory.hbm.peak + memory.sram.peak, MAX_COMPUTED_WORDS, "words of memory"),
        (memory.tally["flops"], MAX_COMPUTED_FLOPS, "FLOPs"),
    ):
        if needed > limit:
            raise TooLarge(f"computing this needs {needed:,} {unit}, and the limit is {limit:,}. Count without inputs")


def _report(setup: Setup, machine: Machine) -> Run:
    memory = machine._memory
    names = (*machine._given, *machine._allocated)
    moved = {name: Traffic(memory.tally["reads", name], memory.tally["writes", name]) for name in names}
    kept = (tensor for tensor in machine._allocated.values() if tensor._allocation.held and memory.computes)
    return Run(
        schedule=setup.schedule.name,
        reads=sum(words.reads for words in moved.values()),
        writes=sum(words.writes for words in moved.values()),
        by_tensor=moved,
        peak=memory.sram.peak,
        hbm_peak=memory.hbm.peak,
        flops=memory.tally["flops"],
        matmul_flops=memory.tally["matmul_flops"],
        blocks=machine._first_tile,
        outputs={tensor.name: tensor._values for tensor in kept},
        _setup=setup,
        _inputs_taken=frozenset(machine._given),
    )

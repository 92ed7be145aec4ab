"""A kernel made ready to run: its variables and registers laid out, and its instructions turned into steps."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict

from tools.ptx_interpreter import instructions as _  # noqa: F401  (fills the table)
from tools.ptx_interpreter import memory
from tools.ptx_interpreter.batching import gather, mentioned_by, written_by
from tools.ptx_interpreter.operands import TYPES, Operands
from tools.ptx_interpreter.parser import Instruction, Kernel, parse
from tools.ptx_interpreter.registers import RegisterFile
from tools.ptx_interpreter.steps import Step, Trace
from tools.ptx_interpreter.table import Effect, rule_for

BRANCHES, EXITS = ("bra", "bra.uni"), ("ret", "exit")
GUARD_BYTES = 128  # left free after each static shared array, so that an overrun does not land in the next


class Program:
    def __init__(self, kernel: Kernel):
        for instruction in kernel.instructions:
            if instruction.opcode not in BRANCHES + EXITS and rule_for(instruction.opcode) is None:
                raise NotImplementedError(f"unknown instruction (line {instruction.line}: {instruction.opcode})")
        self._lay_out_variables(kernel)
        self.widths = kernel.widths
        opcodes = {instruction.opcode for instruction in kernel.instructions}
        self.specialised = any(opcode.startswith(("mbarrier", "wgmma")) for opcode in opcodes)
        self.cell_bytes = min([16, *filter(None, map(_shared_access_bytes, opcodes))])

        self.idle_registers: dict[int, list[RegisterFile]] = defaultdict(list)  # by threads; traces are bound to them
        self._make_steps(kernel)

    def _make_steps(self, kernel: Kernel) -> None:
        cuts = sorted({0, *kernel.labels.values(), len(kernel.instructions)})
        runs = {start: gather(kernel.instructions[start:stop], self.widths) for start, stop in itertools.pairwise(cuts)}
        batches = [batch for run in runs.values() for batch in run]
        self._place_registers(batches)
        uses = Counter(name for batch in batches for instruction in batch for name in mentioned_by(instruction))
        self.steps: list[Step] = []
        starts = {}
        for start, run in runs.items():
            starts[start] = len(self.steps)
            for plain, group in itertools.groupby(run, _is_plain):
                parts = [Operands(batch, self.places, self.symbols) for batch in group]
                self.steps += [Trace(parts, uses)] if plain else map(Step, parts)
        for step in self.steps:
            if step.batch[0].opcode in BRANCHES:
                step.target = starts.get(kernel.labels[step.batch[0].operands[0]], len(self.steps))
            elif step.batch[0].opcode in EXITS:
                step.target = len(self.steps)

    def _lay_out_variables(self, kernel: Kernel) -> None:
        self.symbols: dict[str, int] = {"WARP_SZ": 32}
        self.ranges: dict[str, list[range]] = defaultdict(list)  # by state space, in order of declaration
        self.constants = bytearray()
        ends = {"shared": memory.SHARED_START, "local": 0, "param": memory.PARAMETERS, "const": memory.CONSTANTS}
        for variable in kernel.variables:
            if variable.size:
                space = "const" if variable.space == "global" else variable.space
                alignment = max(variable.alignment, 16) if space == "shared" else variable.alignment
                start = self.symbols[variable.name] = -(-ends[space] // alignment) * alignment
                self.ranges[space].append(range(start, start + variable.size))
                ends[space] = start + variable.size + (GUARD_BYTES if space == "shared" else 0)
                if space == "const":
                    self.constants = self.constants.ljust(start - memory.CONSTANTS, b"\0")
                    self.constants += variable.initial.ljust(variable.size, b"\0")
        dynamic = [variable for variable in kernel.variables if not variable.size]
        alignment = max([16, *(variable.alignment for variable in dynamic)])
        self.dynamic_start = -(-ends["shared"] // alignment) * alignment
        self.symbols |= {variable.name: self.dynamic_start for variable in dynamic}
        self.local_bytes = ends["local"]

    def _place_registers(self, batches: list[list[Instruction]]) -> None:
        """The results of a batch get neighbouring rows, which a slice can reach."""
        self.places: dict[str, tuple[int, int]] = {}
        self.register_counts: Counter[int] = Counter()
        largest_first = sorted(batches, key=lambda batch: -len(batch) * len(written_by(batch[0])))
        results = [name for batch in largest_first for instruction in batch for name in written_by(instruction)]
        for name in dict.fromkeys([*results, *self.widths]):
            if width := self.widths.get(name):
                self.places[name] = (width, self.register_counts[width])
                self.register_counts[width] += 1


def _is_plain(batch: list[Instruction]) -> bool:
    rule = rule_for(batch[0].opcode)
    return bool(rule) and rule.effect is Effect.PURE and not rule.gate and not batch[0].guard


def _shared_access_bytes(opcode: str) -> int | None:
    """The least that an instruction which may reach shared memory moves for a lane; None for the others."""
    name, *parts = opcode.split(".")
    if opcode.startswith("cp.async.ca"):
        return 4
    if name not in ("ld", "st", "atom", "red") or {"global", "param", "local", "const"} & set(parts):
        return None
    return TYPES[parts[-1]].itemsize * next((int(part[1]) for part in parts if part in ("v2", "v4")), 1)


@functools.lru_cache(maxsize=16)
def load_program(ptx: str, name: str) -> Program:
    return Program(parse(ptx, name))

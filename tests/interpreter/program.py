"""A kernel made ready to run: its variables laid out, and its instructions gathered into batches.

A NumPy call costs about as much for one row of lanes as for ten. So between two branches or barriers, independent
instructions of the same form (the multiply-adds of a register tile, say) run as one call.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

from tests.interpreter import instructions as _  # noqa: F401  (fills the table)
from tests.interpreter import memory
from tests.interpreter.operands import TYPES, Operands, words
from tests.interpreter.parser import Address, Instruction, Kernel, parse
from tests.interpreter.table import Effect, rule_for

BRANCHES, EXITS = ("bra", "bra.uni"), ("ret", "exit")
GUARD_BYTES = 128  # left free after each static shared array, so that an overrun does not land in the next


def _written(instruction: Instruction) -> tuple[str, ...]:
    """An instruction that only reads a first operand in a register is taken to write it, which is safe."""
    first = instruction.operands[:1]
    return words(first[0]) if first and not isinstance(first[0], Address) else ()


def _mentioned(instruction: Instruction) -> list[str]:
    names = [name for operand in instruction.operands for name in words(operand)]
    return [name.lstrip("!") for name in ([*names, instruction.guard] if instruction.guard else names)]


class Step:
    """One batch. Its functions are built when first needed, since a launch leaves much of a kernel unvisited."""

    def __init__(self, program: Program, batch: list[Instruction]):
        self.program, self.batch, first = program, batch, batch[0]
        self.operands, self.rule = Operands(batch, program.places, program.symbols), rule_for(first.opcode)
        self.guard = first.guard and self.operands.reader([first.guard], TYPES["pred"])
        self.gate = self.rule and self.rule.gate and self.rule.gate(self.operands, *self.rule.fields)
        self.target: int | None = None  # of a branch

    @functools.cached_property
    def run(self) -> Callable:
        return self.rule.build(self.operands, *self.rule.fields)

    @functools.cached_property
    def mentioned(self) -> frozenset[str]:
        return frozenset(name for instruction in self.batch for name in _mentioned(instruction))

    @functools.cached_property
    def written(self) -> frozenset[str]:
        return frozenset(name for instruction in self.batch for name in _written(instruction))

    def __str__(self) -> str:
        return f"line {self.batch[0].line}: {self.batch[0].opcode}"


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

        batches, starts = [], {}
        cuts = sorted({0, *kernel.labels.values(), len(kernel.instructions)})
        for start, stop in itertools.pairwise(cuts):
            starts[start] = len(batches)
            batches += self._gather(kernel.instructions[start:stop])
        self._place_registers(batches)
        self.steps = [Step(self, batch) for batch in batches]
        for step in self.steps:
            if step.batch[0].opcode in BRANCHES:
                step.target = starts.get(kernel.labels[step.batch[0].operands[0]], len(batches))
            elif step.batch[0].opcode in EXITS:
                step.target = len(batches)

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
        largest_first = sorted(batches, key=lambda batch: -len(batch) * len(_written(batch[0])))
        results = [name for batch in largest_first for instruction in batch for name in _written(instruction)]
        for name in dict.fromkeys([*results, *self.widths]):
            if width := self.widths.get(name):
                self.places[name] = (width, self.register_counts[width])
                self.register_counts[width] += 1

    def _gather(self, instructions: list[Instruction]) -> list[list[Instruction]]:
        """Put each instruction into the earliest batch of its form that its dependences allow."""
        batches: list[list[Instruction]] = []
        by_form: dict[tuple, list[int]] = defaultdict(list)
        last_write: dict[str, int] = {}
        last_use: dict[str, int] = {}
        floor, last_load, last_store = 0, -1, -1
        for instruction in instructions:
            rule = rule_for(instruction.opcode)
            effect = rule.effect if rule else Effect.ALONE
            if effect is Effect.ALONE:
                batches.append([instruction])
                floor = len(batches)
                continue
            written, mentioned = _written(instruction), _mentioned(instruction)
            shapes = [self.widths.get(name, name[0] == "!") for name in mentioned]
            form = (instruction.opcode, instruction.guard, *shapes)
            # A batch reads all its operands before it writes, so it may overwrite what it reads itself.
            needed = mentioned[len(written) :] if effect is Effect.CHAIN else mentioned
            earliest = max([floor, *(last_write.get(name, -1) + 1 for name in needed)])
            earliest = max([earliest, *(last_use.get(name, 0) for name in written)])
            if effect is Effect.LOAD:
                earliest = max(earliest, last_store + 1)
            elif effect is not Effect.PURE:
                earliest = max(earliest, last_store, last_load + 1)
            if effect is Effect.CHAIN:
                form += (written, instruction.operands[4:])

            candidates = by_form[form]
            position = bisect.bisect_left(candidates, earliest)
            if position == len(candidates):
                candidates.append(len(batches))
                batches.append([])
            index = candidates[position]
            batches[index].append(instruction)
            last_write.update(dict.fromkeys(written, index))
            last_write.pop("_", None)
            for name in mentioned:
                if last_use.get(name, 0) < index:
                    last_use[name] = index
            if effect is Effect.LOAD:
                last_load = max(last_load, index)
            elif effect is not Effect.PURE:
                last_store = index
        return batches


def _shared_access_bytes(opcode: str) -> int | None:
    """The least that an instruction which may reach shared memory moves for a lane; None for the others."""
    name, *parts = opcode.split(".")
    if opcode.startswith("cp.async.ca"):
        return 4
    if name not in ("ld", "st", "atom", "red") or {"global", "param", "local", "const"} & set(parts):
        return None
    return TYPES[parts[-1]].itemsize * next((int(part[1]) for part in parts if part in ("v2", "v4")), 1)


@functools.lru_cache(maxsize=32)
def load_program(ptx: str, name: str) -> Program:
    return Program(parse(ptx, name))

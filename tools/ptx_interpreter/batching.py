"""Gathers instructions into batches.

A NumPy call costs about as much for one row of lanes as for ten. So between two branches or barriers, independent
instructions of the same form (the multiply-adds of a register tile, say) run as one call.
"""

from __future__ import annotations

import bisect
from collections import defaultdict

from tools.ptx_interpreter.operands import words
from tools.ptx_interpreter.parser import Address, Instruction, Operand
from tools.ptx_interpreter.table import Effect, rule_for


def written_by(instruction: Instruction) -> tuple[str, ...]:
    """The first operand. A few instructions only read it, and for them this errs on the safe side."""
    first = instruction.operands[:1]
    return words(first[0]) if first and not isinstance(first[0], Address) else ()


def mentioned_by(instruction: Instruction) -> list[str]:
    names = [name for operand in instruction.operands for name in words(operand)]
    return [name.lstrip("!") for name in ([*names, instruction.guard] if instruction.guard else names)]


def _effect(instruction: Instruction) -> Effect:
    rule = rule_for(instruction.opcode)
    return rule.effect if rule else Effect.ALONE


def _renamed(operand: Operand, names: dict[str, str]) -> Operand:
    if isinstance(operand, str):
        return names.get(operand, operand)
    if isinstance(operand, Address):
        return Address(_renamed(operand.base, names), operand.offset, _renamed(operand.coordinates, names))
    return tuple(names.get(name, name) for name in operand)


def _with_fresh_temporaries(instructions: list[Instruction], widths: dict[str, int]) -> list[Instruction]:
    """Give a new register to each value that is soon overwritten, since reuse would keep instructions in order."""
    short_lived, overwritten = set(), set()
    for index, instruction in reversed(list(enumerate(instructions))):
        effect, written = _effect(instruction), written_by(instruction)
        if effect is Effect.ALONE:
            overwritten.clear()
        elif effect is not Effect.PURE or instruction.guard or not isinstance(instruction.operands[0], str):
            overwritten.difference_update(written)
        elif written[0] in overwritten:
            short_lived.add(index)
        elif "#" in written[0] and widths[written[0]] > 1:  # the compiler's own registers are rarely reused
            overwritten.add(written[0])
    result, names = [], {}
    for index, instruction in enumerate(instructions):
        if names or index in short_lived:
            operands = [_renamed(operand, names) for operand in instruction.operands]
            if _effect(instruction) is Effect.PURE and isinstance(target := instruction.operands[0], str):
                names.pop(target, None)
                if index in short_lived:
                    names[target] = f"{target}#{len(widths)}"
                    widths[names[target]] = widths[target]
                operands[0] = names.get(target, target)
            instruction = instruction._replace(operands=tuple(operands))
        result.append(instruction)
    return result


def gather(instructions: list[Instruction], widths: dict[str, int]) -> list[list[Instruction]]:
    """Put each instruction into the earliest batch of its form that its dependences allow.

    No label may lie among the instructions. New registers are added to `widths`.
    """
    batches: list[list[Instruction]] = []
    by_form: dict[tuple, list[int]] = defaultdict(list)
    last_write: dict[str, int] = {}
    last_use: dict[str, int] = {}
    floor, last_load, last_store = 0, -1, -1
    for instruction in _with_fresh_temporaries(instructions, widths):
        effect = _effect(instruction)
        if effect is Effect.ALONE:
            batches.append([instruction])
            floor = len(batches)
            continue
        written, mentioned = written_by(instruction), mentioned_by(instruction)
        shapes = [widths.get(name, name[0] == "!") for name in mentioned]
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

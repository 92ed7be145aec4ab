"""PTX text to a list of instructions, with every name made unique."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

TOKEN = re.compile(r"[{}]|[\w$]+\s*:(?!:)|\.loc\b[^\n]*|[^\s{};][^;]*;")
STATEMENT = re.compile(r"(?:@(!?)\s*(\S+)\s+)?([\w.:]+)(.*);", re.S)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^\s,|]+(?:\s*\|\s*[^\s,]+)?")
WORD = re.compile(r"[^\s,|{}]+")
VARIABLE = re.compile(
    r"\.(shared|local|const|global|param)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+(?:\.ptr[^\n]*\.align\s+\d+\s+)?"
    r"([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^;}]*))?"
)
CALL = re.compile(r"call(?:\.uni)?\s*(?:\(([^)]*)\)\s*,)?\s*([\w$]+)\s*(?:,\s*\(([^)]*)\))?\s*;")
SPECIAL_REGISTER = re.compile(
    r"%(n?(tid|ctaid)\.[xyz]|laneid|warpid|lanemask_(lt|le|eq|ge|gt)|dynamic_smem_size|clock|globaltimer_lo)"
)


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple[str, ...] = ()  # into a tensor map, innermost first


Operand = str | tuple[str, ...] | Address


class Instruction(NamedTuple):
    line: int
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None  # a predicate, after "!" if negated


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    size: int  # 0 for dynamic shared memory
    initial: bytes


@dataclass
class Kernel:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to the index of the next instruction
    widths: dict[str, int] = field(default_factory=dict)  # bytes in each register that is used
    variables: list[Variable] = field(default_factory=list)  # the parameters among them are in order


def literal(word: str) -> int:
    """The bits of a number in any of PTX's notations but the decimal fraction."""
    return int(word[2:], 16) if word[:2].lower() in ("0f", "0d") else int(word.rstrip("U"), 0)


def _variable(match: re.Match) -> Variable:
    space, alignment, bits, name, count, initial = match.groups()
    width = int(bits) // 8
    values = [literal(word) % 256**width for word in WORD.findall(initial or "")]
    size = width * (1 if count is None else int(count or len(values)))
    return Variable(space, name, int(alignment or width), size, np.array(values, f"u{width}").tobytes())


class _Scope:
    """The names declared between one pair of braces. Inline assembly declares the same ones again and again."""

    def __init__(self, parent: _Scope | None, suffix: str):
        self.parent, self.suffix = parent, suffix
        self.declared: dict[str, int] = {}  # to a register's width, or 0 for a label
        self.resolved: dict[str, str] = {}

    def declare_registers(self, statement: str) -> None:
        kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*);", statement, re.S).groups()
        width = 1 if kind == "pred" else 4 if kind.endswith("x2") else int(kind.lstrip("bfsu")) // 8
        for name, count in re.findall(r"([\w%$]+)(?:<(\d+)>)?", names):
            self.declared.update(dict.fromkeys([f"{name}{i}" for i in range(int(count))] if count else [name], width))

    def resolve(self, word: str, widths: dict[str, int]) -> str:
        if word in self.resolved:
            return self.resolved[word]
        if word[0] == "!":
            name = "!" + self.resolve(word[1:], widths)
        elif word in self.declared:
            name = word + self.suffix
            if self.declared[word]:
                widths[name] = self.declared[word]
        elif self.parent:
            return self.parent.resolve(word, widths)
        else:
            name = word
            if SPECIAL_REGISTER.fullmatch(word):
                widths[name] = 4
        self.resolved[word] = name
        return name

    def operand(self, text: str, widths: dict[str, int]) -> Operand:
        if text[0] == "[":
            location, _, coordinates = text[1:-1].partition(",")
            base, *offsets = location.replace(" ", "").split("+")
            coordinates = tuple(self.resolve(word, widths) for word in WORD.findall(coordinates))
            return Address(self.resolve(base, widths), sum(map(literal, offsets)), coordinates)
        if text[0] == "{" or "|" in text:
            return tuple(self.resolve(word, widths) for word in WORD.findall(text))
        return self.resolve(text, widths)


def _read_body(text: str, start: int, outer: _Scope, kernel: Kernel, statements: list) -> None:
    """Add the statements of the function whose body is at `start`, with the functions that it calls in place."""
    scope, line, position = outer, 1, 0
    for token in TOKEN.finditer(text, start):
        line, position, word = line + text.count("\n", position, token.start()), token.start(), token[0]
        if word == "{":
            scope = _Scope(scope, outer.suffix if scope is outer else f"#{position}{outer.suffix}")
        elif word == "}":
            if (scope := scope.parent) is outer:
                return
        elif word.startswith(".reg"):
            scope.declare_registers(word)
        elif match := VARIABLE.match(word):
            variable = _variable(match)
            space = "local" if variable.space == "param" else variable.space  # a call's arguments
            scope.declared[variable.name] = 0
            kernel.variables.append(variable._replace(name=variable.name + scope.suffix, space=space))
        elif word[-1] == ":":
            label = word[:-1].strip()
            scope.declared[label], kernel.labels[label + scope.suffix] = 0, len(statements)
        elif (call := CALL.fullmatch(word)) and (callee := _definition(text, call[2])):
            inner = _Scope(None, f"@{position}{outer.suffix}")
            actual = [scope.resolve(name, kernel.widths) for name in WORD.findall(f"{call[1] or ''} {call[3] or ''}")]
            inner.resolved = dict(zip((match[4] for match in VARIABLE.finditer(callee[0])), actual, strict=True))
            _read_body(text, callee.end(), inner, kernel, statements)
            kernel.labels[f"return{inner.suffix}"] = len(statements)
        elif word[0] != ".":
            word = re.sub(r"\bret;", f"bra return{outer.suffix};", word) if outer.suffix else word
            statements.append((line, word, scope))


def _definition(text: str, name: str) -> re.Match | None:
    return re.search(rf"\.(?:entry|func)\s*(?:\([^)]*\))?\s*{re.escape(name)}\s*\([^)]*\)[^{{;]*(?={{)", text)


def parse(text: str, name: str) -> Kernel:
    """The entry point called `name`."""
    text = re.sub(r"//.*", "", text)
    if (entry := _definition(text, name)) is None:
        raise ValueError(f"the PTX has no entry point called {name}")
    kernel, statements = Kernel(), []
    module_level = re.findall(r"^\s*\.(?!param|local)\w.*;", text[: entry.start()], re.M)
    kernel.variables += map(_variable, VARIABLE.finditer("\n".join([*module_level, entry[0]])))
    _read_body(text, entry.end(), _Scope(None, ""), kernel, statements)

    local = {variable.name for variable in kernel.variables if variable.space == "local"}
    for line, statement, scope in statements:  # only now, as a branch may name a label further on
        negation, guard, opcode, rest = STATEMENT.fullmatch(statement).groups()
        operands = tuple(scope.operand(operand, kernel.widths) for operand in OPERAND.findall(rest))
        if ".param" in opcode and any(isinstance(each, Address) and each.base in local for each in operands):
            opcode = opcode.replace(".param", ".local")
        guard = guard and scope.resolve(negation + guard, kernel.widths)
        kernel.instructions.append(Instruction(line, opcode, operands, guard))
    return kernel

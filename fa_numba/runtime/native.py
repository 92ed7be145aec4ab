"""Turns a trace, and the C calls that use its numbers, into one native function.

    int run(inputs, outputs, *tables)

Each argument points to 64-bit words. The function computes the trace from the `inputs`. If a guard fails, or a step
leaves int64, it returns that step's number, counted from 1. Otherwise, given `outputs`, it fills them and returns 0.
Given null there, it makes the calls until one returns a status other than 0, and returns the last status.

In Python, the same work would cost more than all the rest of a call.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_numba.runtime.symbolic import Step, Symbol, Trace, example_of

_TABLES = 2


@dataclass(frozen=True, eq=False)
class Word:
    """A word of one of the tables, plus an offset."""

    table: int
    index: int
    offset: Any = 0
    is_narrow: bool = False  # whether it is cut to 32 bits


@dataclass(frozen=True, eq=False)
class Buffer:
    """A pointer to uninitialised memory on a 64-byte boundary, or `offset` bytes into another such buffer."""

    nbytes: int = 0
    within: Buffer | None = None
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Call:
    """An argument is a `Word`, a `Buffer`, None for null, a tuple for a pointer to a C struct, or a number.

    A number, or a symbol of one, has its NumPy type. Python's int and float stand for int32 and float32.
    """

    function: Word
    arguments: tuple[Any, ...]


# Instructions, with `@` for the result, A and B for the operands, and `$` for the sign of a global name.
# `@.bad` says that Python would give another result.
_CHECKED = "@.p = call {i64, i1} $llvm.sOP.with.overflow.i64(i64 A, i64 B); @ = extractvalue {i64, i1} @.p, 0"
_CHECKED += "; @.bad = extractvalue {i64, i1} @.p, 1"
_DIVISION = (  # `@.down` says that truncation went the other way from Python's floor
    f"@.zero = icmp eq i64 B, 0; @.least = icmp eq i64 A, {-(2**63)}; @.bad = or i1 @.zero, @.least"
    "; @.d = select i1 @.bad, i64 1, i64 B; @.r = srem i64 A, @.d; @.some = icmp ne i64 @.r, 0"
    "; @.x = xor i64 @.r, @.d; @.unlike = icmp slt i64 @.x, 0; @.down = and i1 @.some, @.unlike"
)
_ON_INTEGERS = {
    **{name: _CHECKED.replace("OP", name) for name in ("add", "sub", "mul")},
    **{name: f"@ = {name} i64 A, B" for name in ("and", "or", "ashr")},
    **{name: f"@ = icmp {name} i64 A, B" for name in ("eq", "ne")},
    **{name: f"@ = icmp s{name} i64 A, B" for name in ("lt", "le", "gt", "ge")},
    "floordiv": f"{_DIVISION}; @.q = sdiv i64 A, @.d; @.e = sext i1 @.down to i64; @ = add i64 @.q, @.e",
    "mod": f"{_DIVISION}; @.e = select i1 @.down, i64 @.d, i64 0; @ = add i64 @.r, @.e",
    "lshift": "@.n = and i64 B, 63; @ = shl i64 A, @.n; @.back = ashr i64 @, @.n; @.lost = icmp ne i64 @.back, A"
    "; @.far = icmp ne i64 @.n, B; @.bad = or i1 @.lost, @.far",
    "bit_length": "@.m = call i64 $llvm.abs.i64(i64 A, i1 0); @.z = call i64 $llvm.ctlz.i64(i64 @.m, i1 0)"
    "; @ = sub i64 64, @.z",
    "float": "@ = sitofp i64 A to double",
}
_ON_FLOATS = {
    **{name: f"@ = f{name} double A, B" for name in ("add", "sub", "mul")},
    **{name: f"@ = fcmp o{name} double A, B" for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": "@ = fcmp une double A, B",
    "truediv": "@ = fdiv double A, B; @.bad = fcmp oeq double B, 0.0",
    "ceil": "@.m = call double $llvm.fabs.f64(double A); @.bad = fcmp uge double @.m, 0x43E0000000000000"
    "; @.a = select i1 @.bad, double 0.0, double A; @.t = fptosi double @.a to i64; @.f = sitofp i64 @.t to double"
    "; @.up = fcmp olt double @.f, @.a; @.e = zext i1 @.up to i64; @ = add i64 @.t, @.e",
}
_DECLARATIONS = (
    *(f"declare {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64, i64)" for name in ("add", "sub", "mul")),
    *(f"declare i64 @llvm.{name}.i64(i64, i1)" for name in ("abs", "ctlz")),
    "declare double @llvm.fabs.f64(double)",
)


def native_function(trace: Trace, outputs: Sequence[Any], calls: Sequence[Call]) -> Any:
    """The function as a ctypes object. `outputs` are integers or their symbols."""
    from fa_numba.dsl.host_code import compiled  # imports llvmlite, which a call on the host may never need

    code = _Code()
    for index, symbol in enumerate(trace.inputs):
        kind = "double" if type(symbol.example) is float else "i64"
        code.lines.append(f"%{symbol.name} = load {kind}, ptr {code.place('%inputs', 8 * index)}")
    failures = [(number, failure) for number, step in enumerate(trace.steps, 1) if (failure := code.step(step, number))]
    first = "0"
    for number, failure in reversed(failures):
        first = code.value(f"select i1 {failure}, i32 {number}, i32 {first}")
    code.return_unless_zero(first)
    code.lines += f"br i1 {code.value('icmp eq ptr %outputs, null')}, label %calls, label %fill", "fill:"
    for index, output in enumerate(outputs):
        code.lines.append(f"store i64 {_operand(output)}, ptr {code.place('%outputs', 8 * index)}")
    code.lines += "ret i32 0", "calls:"
    for call in calls:
        arguments = ", ".join(map(code.argument, call.arguments))
        function = code.value(f"inttoptr {code.argument(call.function)} to ptr")
        code.return_unless_zero(code.value(f"call i32 {function}({arguments})", is_pure=False))
    tables = "".join(f", ptr %table{number}" for number in range(_TABLES))
    header = f"define i32 @run(ptr %inputs, ptr %outputs{tables}) {{"
    return compiled("\n".join((*_DECLARATIONS, header, *code.allocations, *code.lines, "ret i32 0 }")), "run")


class _Code:
    """The body of a function in LLVM IR."""

    def __init__(self) -> None:
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._names: dict[Any, str] = {}  # of what need not be made twice

    def value(self, instruction: str, *, is_pure: bool = True) -> str:
        if not is_pure or instruction not in self._names:
            self._names[instruction] = f"%t{len(self.lines)}"
            self.lines.append(f"{self._names[instruction]} = {instruction}")
        return self._names[instruction]

    def place(self, pointer: str, offset: int) -> str:
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {offset}") if offset else pointer

    def return_unless_zero(self, status: str) -> None:
        label, is_zero = f"on{len(self.lines)}", self.value(f"icmp eq i32 {status}, 0")
        self.lines += (
            f"br i1 {is_zero}, label %{label}, label %not.{label}",
            f"not.{label}: ret i32 {status}",
            f"{label}:",
        )

    def step(self, step: Step, number: int) -> str | None:
        """Adds a step, and returns the name of the condition under which it fails."""
        (operation, operands, result), last = step, step.operands[-1]
        if operation in ("floordiv", "mod") and type(last) is int and last > 0 and last.bit_count() == 1:
            operation, last = ("and", last - 1) if operation == "mod" else ("ashr", last.bit_length() - 1)
        template = (_ON_FLOATS if type(example_of(operands[0])) is float else _ON_INTEGERS)[operation]
        name = f"%{result.name}" if isinstance(result, Symbol) else f"%guard{number}"
        fields = {"@": name, "$": "@", "A": _operand(operands[0]), "B": _operand(last), ";": "\n"}
        self.lines.append(template.translate(str.maketrans(fields)))
        if isinstance(result, Symbol):
            return f"{name}.bad" if "@.bad" in template else None
        return self.value(f"xor i1 {name}, true") if result else name

    def argument(self, argument: Any) -> str:
        """Its type and its value."""
        match argument:
            case None:
                return "ptr null"
            case Word(table, index, offset, is_narrow):
                word = self.value(f"load i64, ptr {self.place(f'%table{table}', 8 * index)}")
                word = self.value(f"add i64 {word}, {_operand(offset)}")
                return f"i32 {self.value(f'trunc i64 {word} to i32')}" if is_narrow else f"i64 {word}"
            case Buffer(nbytes, None):
                return f"ptr {self._names.get(argument) or self._allocate(argument, nbytes, 64)}"
            case Buffer(_, within, offset):
                return f"ptr {self.place(self.argument(within).split()[1], offset)}"
            case tuple():
                return f"ptr {self._struct(tuple(map(self.argument, argument)))}"
        example = example_of(argument)
        dtype = np.dtype({int: np.int32, float: np.float32}.get(type(example), type(example)))
        bits = 8 * dtype.itemsize
        if not isinstance(argument, Symbol):  # as its bits, which suits a float in memory too
            return f"i{bits} {int.from_bytes(dtype.type(argument).tobytes(), 'little', signed=True)}"
        wide, narrow, cut = ("double", "float", "fptrunc") if dtype.kind == "f" else ("i64", f"i{bits}", "trunc")
        whole = f"{wide} %{argument.name}"
        return whole if bits == 64 else f"{narrow} {self.value(f'{cut} {whole} to {narrow}')}"

    def _struct(self, fields: tuple[str, ...]) -> str:
        """Equal structs share their memory, which the calls only read."""
        if fields not in self._names:
            offsets, end = [], 0
            for field in fields:
                width = {"i8": 1, "i16": 2, "i32": 4, "float": 4}.get(field.split()[0], 8)
                offsets.append(end + -end % width)
                end = offsets[-1] + width
            memory = self._allocate(fields, end + -end % 8, 8)
            for field, offset in zip(fields, offsets, strict=True):
                self.lines.append(f"store {field}, ptr {self.place(memory, offset)}")
        return self._names[fields]

    def _allocate(self, key: Any, nbytes: int, alignment: int) -> str:
        self._names[key] = name = f"%m{len(self.allocations)}"
        self.allocations.append(f"{name} = alloca [{nbytes} x i8], align {alignment}")
        return name


def _operand(number: Any) -> str:
    if isinstance(number, Symbol):
        return f"%{number.name}"
    return f"0x{struct.pack('>d', number).hex()}" if isinstance(number, float) else str(number)

"""How a CPU kernel is entered: from Python, or from another kernel. Its arguments arrive as 64-bit words.

`runtime/cpu/arguments.py` writes the words, and the outline from which their Numba types are built here.
"""

from __future__ import annotations

import itertools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from fa_numba.dsl.numbers import CPU_OPTIONS
from fa_numba.dsl.vectors import I32, I64

_WORDS = types.CPointer(types.int64)


@register_model(types.NamedTuple)
class _WholeTupleModel(models.TupleModel):
    """Passes a named tuple as one value of a named type.

    Numba would take it apart for each call, and spell out its nested type in each instruction, at great length.
    """

    def get_value_type(self) -> Any:
        kind = ir.global_context.get_identified_type(f"tuple{self.fe_type._code}")
        if kind.is_opaque:
            kind.set_body(*super().get_value_type().elements)
        return kind

    get_argument_type = get_value_type

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    from_argument = as_argument


def llvm_ir_of(entry: Callable[..., None]) -> tuple[str, str]:
    """The unoptimised module of a function that takes three pointers to words, and the function's symbol.

    By Numba's convention the symbol takes two more pointers first, for its result and for an exception.
    """
    _skip_numbas_machine_code()
    compiled = njit(types.void(_WORDS, _WORDS, _WORDS), **CPU_OPTIONS)(entry)
    (result,) = compiled.overloads.values()
    with global_compiler_lock:
        result.library.finalize()  # links the functions that it calls
    return result.library.get_llvm_str(), result.fndesc.mangled_name


def _skip_numbas_machine_code() -> None:
    """Numba would optimise and assemble each small function, and again inside each caller: half of its time, unused.

    These steps are private to Numba, and are replaced only in the compiler's own process.
    """
    for step in ("_optimize_functions", "_optimize_final_module", "_finalize_specific"):
        setattr(JITCodeLibrary, step, lambda *_: None)
    JITCodeLibrary.get_pointer_to_function = lambda *_: 0
    JITCPUCodegen.set_env = lambda *_: None


def unpacker(outline: Any) -> Any:
    """A kernel function of (words, scratch) that returns the tuple of arguments."""
    kind = _type_of(outline)

    @intrinsic
    def unpack(_: Any, words: Any, scratch: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _unpacked(context, builder, outline, _words(builder, values[0]), values[1])

        return kind(words, scratch), emit

    return unpack


def _words(builder: Any, pointer: Any) -> Iterator[Any]:
    return (builder.load(builder.gep(pointer, [I64(index)])) for index in itertools.count())


def _type_of(outline: Any) -> Any:
    match outline:
        case ("tuple", holder, *members):
            return types.BaseTuple.from_types([*map(_type_of, members)], pkgutil.resolve_name(holder))
        case ("optional", value):
            return types.Optional(_type_of(value))
        case ("array", dtype, ndim):
            return types.Array(from_dtype(np.dtype(dtype)), ndim, "A")
        case ("pointer" | "scratch", dtype):
            return types.CPointer(from_dtype(np.dtype(dtype)))
        case ("number", dtype):
            return from_dtype(np.dtype(dtype))
    return types.none


def _unpacked(context: Any, builder: Any, outline: Any, words: Iterator[Any], scratch: Any) -> Any:
    kind = _type_of(outline)
    match outline:
        case ("tuple", _, *members):
            values = [_unpacked(context, builder, member, words, scratch) for member in members]
            return context.make_tuple(builder, kind, values)
        case ("optional", value):
            optional = context.make_helper(builder, kind)
            optional.valid = builder.icmp_signed("!=", next(words), I64(0))
            optional.data = _unpacked(context, builder, value, words, scratch)
            return optional._getvalue()
        case ("array", dtype, ndim):
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(next(words), array.data.type)
            shape, strides = ([next(words) for _ in range(ndim)] for _ in range(2))
            return populate_array(array, data, shape, strides, I64(np.dtype(dtype).itemsize), None)._getvalue()
        case ("pointer", _):
            return builder.inttoptr(next(words), context.get_value_type(kind))
        case ("scratch", _):
            return builder.bitcast(builder.gep(scratch, [next(words)]), context.get_value_type(kind))
        case ("number", _) if isinstance(kind, types.Float):
            return context.cast(builder, builder.bitcast(next(words), ir.DoubleType()), types.float64, kind)
        case ("number", _):
            return builder.trunc(next(words), context.get_value_type(kind))
    return context.get_dummy_value()


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of integers or addresses, and ignore its result."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def call(_: Any, callee: Any, message: Any) -> Any:
    """Call a separately compiled `Callee` with a tuple of integers and pointers, which it takes with `received`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, arguments = cgutils.unpack_tuple(builder, values[0])
        words = cgutils.alloca_once(builder, I64, len(message))
        for index, (value, kind) in enumerate(zip(cgutils.unpack_tuple(builder, values[1]), message, strict=True)):
            is_pointer = isinstance(kind, types.CPointer)
            word = builder.ptrtoint(value, I64) if is_pointer else context.cast(builder, value, kind, types.int64)
            builder.store(word, builder.gep(words, [I64(index)]))
        unused = cgutils.alloca_once(builder, I64)
        function = builder.inttoptr(address, ir.FunctionType(I32, [words.type] * 5).as_pointer())
        builder.call(function, [unused, unused, builder.inttoptr(arguments, words.type), unused, words])

    return types.void(callee, message), emit


@intrinsic
def received(_: Any, words: Any, holder: Any) -> Any:
    """The message of `call`, as a named tuple of integers of the class `holder`."""
    count = len(holder.instance_class._fields)
    kind = types.NamedUniTuple(types.int64, count, holder.instance_class)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.make_tuple(builder, kind, list(itertools.islice(_words(builder, values[0]), count)))

    return kind(words, holder), emit

"""Lets kernels hold compile-time structs and call intrinsics.

A `Struct` is a frozen dataclass. Its `Value` fields are a kernel's run-time data; every other field is part of its
Numba type. Its methods, properties and operators, like functions marked `@intrinsic`, are plain Python that runs
while Numba compiles the kernel and leaves straight-line code behind. So a tile stays in registers whatever the
compiler's unroller decides.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import extending, types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.typing import templates

from fa_numba.dsl.values import BOOL, Value, aggregate, call, cast, emit, emitting, i32, member


class Struct:
    """The base of the frozen dataclasses that kernels can hold."""


@dataclass(frozen=True)
class _Intrinsic(Struct):
    function: Callable[..., Any]
    receiver: tuple[Any, ...] = ()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*self.receiver, *arguments, **keywords)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Marks a function that runs while a kernel compiles, and emits code.

    Constants arrive as Python values, structs and None as themselves, and all else as `Value`s.
    """
    return _Intrinsic(function)


class Fields(Value):
    """A run-time tuple, whose members are fetched by name or by unpacking."""

    __slots__ = ()

    def _member(self, index: int) -> Any:
        return from_numba(member(self, index, self.type[index]))

    def __getattr__(self, name: str) -> Any:
        if name not in getattr(self.type, "fields", ()):
            raise AttributeError(f"{self.type} has no field {name}")
        return self._member(self.type.fields.index(name))

    def __iter__(self) -> Iterator[Any]:
        return map(self._member, range(len(self.type)))


class _Leaf(NamedTuple):
    kind: Any


class _Branch(NamedTuple):
    holder: type
    children: tuple[Any, ...]


def _outline(thing: Any, leaves: list[Value]) -> Any:
    """All of `thing` but its run-time values, which go to `leaves`."""
    if isinstance(thing, Value):
        leaves.append(thing)
        return _Leaf(thing.type)
    if isinstance(thing, Struct | tuple):
        children = thing if isinstance(thing, tuple) else (getattr(thing, each.name) for each in fields(thing))  # type: ignore[arg-type]
        return _Branch(type(thing), tuple(_outline(child, leaves) for child in children))
    return thing


def _filled(outline: Any, leaves: Iterator[Value]) -> Any:
    if isinstance(outline, _Leaf):
        return next(leaves)
    if isinstance(outline, _Branch):
        children = [_filled(child, leaves) for child in outline.children]
        return tuple(children) if outline.holder is tuple else outline.holder(*children)
    return outline


class _CallSignature(templates.Signature):
    """Keeps the names of keyword arguments for lowering. Numba's own signature drops them, if it has a receiver."""

    def as_function(self) -> Any:
        return super().as_function().replace(pysig=self.pysig)


class _StructType(types.Callable):
    def __init__(self, outline: _Branch, kinds: tuple[Any, ...], number: int) -> None:
        self.outline, self.kinds = outline, kinds
        super().__init__(f"{outline.holder.__name__}_{number}")

    def get_call_type(self, context: Any, args: Sequence[Any], kws: Any) -> Any:
        keywords = dict(kws)
        kinds = (*args, *keywords.values())
        names = [f"_{index}" for index in range(len(args))] + [*keywords]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        result = _result_type(_call, (self, *kinds), tuple(keywords))
        return _CallSignature(result, kinds, self, inspect.Signature(parameters))

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return _call


@cache
def _struct_type(outline: _Branch, kinds: tuple[Any, ...]) -> _StructType:
    return _StructType(outline, kinds, _struct_type.cache_info().currsize)


@extending.register_model(_StructType)
class _StructModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _StructType) -> None:
        members = [manager.lookup(each).get_value_type() for each in kind.kinds]
        super().__init__(manager, kind, ir.LiteralStructType(members or [ir.IntType(32)]))


def to_numba(thing: Any) -> Value:
    if isinstance(thing, Value):
        return thing
    if thing is None:
        return emit(types.none, lambda context, _: context.get_dummy_value())
    if isinstance(thing, int):
        return cast(thing, BOOL) if isinstance(thing, bool) else i32(thing)
    if isinstance(thing, MethodType):
        return to_numba(_Intrinsic(thing.__func__, (thing.__self__,)))
    if isinstance(thing, tuple):
        members = [*map(to_numba, thing)]
        return aggregate(types.BaseTuple.from_types([each.type for each in members], type(thing)), members)
    leaves: list[Value] = []
    outline = _outline(thing, leaves)
    packed = aggregate(_struct_type(outline, tuple(leaf.type for leaf in leaves)), leaves)
    if leaves and packed.llvm is not None:
        packed.llvm.struct = thing  # saves taking it apart again, which is a third of the time to compile
    return packed


def from_numba(value: Value) -> Any:
    kind = value.type
    if isinstance(kind, _StructType):
        leaves = (member(value, index, each) for index, each in enumerate(kind.kinds))
        return getattr(value.llvm, "struct", None) or _filled(kind.outline, leaves)
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        return Fields(kind, value.llvm)
    return None if kind == types.none else value


def scalar(function: Any, *arguments: Any) -> Any:
    """Calls an ordinary kernel function from an intrinsic."""
    return from_numba(call(function, *map(to_numba, arguments)))


def _run(function: Callable[..., Any], values: Sequence[Value], keywords: tuple[str, ...]) -> Value:
    arguments = [*map(from_numba, values)]
    positional = len(arguments) - len(keywords)
    return to_numba(function(*arguments[:positional], **dict(zip(keywords, arguments[positional:], strict=True))))


@cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...], keywords: tuple[str, ...] = ()) -> Any:
    with emitting():
        return _run(function, [Value(kind, None) for kind in kinds], keywords).type


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, operands: Sequence[Any]) -> Any:
        names = signature.pysig.parameters if signature.pysig else ()
        keywords = tuple(name for name in names if name != "self" and not name.startswith("_"))
        with emitting(context, builder):
            return _run(function, [*map(Value, signature.args, operands)], keywords).llvm

    return lower


def _call(callee: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return callee(*arguments, **keywords)


extending.lower_builtin(_call, types.VarArg(types.Any))(_lowering(_call))
_getter = cache(operator.attrgetter)


@extending.infer_getattr
class _StructAttributes(templates.AttributeTemplate):
    key = _StructType

    def generic_resolve(self, kind: _StructType, name: str) -> Any:
        return None if name.startswith("__") else _result_type(_getter(name), (kind,))


@extending.lower_getattr_generic(_StructType)
def _lower_attribute(context: Any, builder: Any, kind: _StructType, llvm: Any, name: str) -> Any:
    with emitting(context, builder):
        return _run(_getter(name), [Value(kind, llvm)], ()).llvm


@extending.typeof_impl.register(Struct)
def _type_of_constant(struct: Struct, _: Any) -> Any:
    with emitting():
        return to_numba(struct).type


@lower_constant(_StructType)
def _lower_constant(context: Any, builder: Any, kind: _StructType, struct: Struct) -> Any:
    return context.get_constant_undef(kind)  # a constant struct has no run-time part


def _define_operator(function: Callable[[Any, Any], Any]) -> None:
    @templates.infer_global(function)
    class Typing(templates.AbstractTemplate):
        def generic(self, args: tuple[Any, ...], kws: Any) -> Any:
            if any(isinstance(kind, _StructType) for kind in args):
                return templates.signature(_result_type(function, tuple(args)), *args)

    for kinds in ((_StructType, _StructType), (_StructType, types.Number), (types.Number, _StructType)):
        extending.lower_builtin(function, *kinds)(_lowering(function))


for _function in (operator.add, operator.sub, operator.mul, operator.lt, operator.gt):
    _define_operator(_function)

"""Traces `score_mod` and `mask_mod` while `torch.compile` is tracing their caller. Graphs are returned as text.

A function that closes over nothing is traced once. Dynamo steps through any other while its operations are recorded,
and so guards the numbers that it closes over, and passes on the tensors. What that cannot record breaks the graph.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.overrides import TorchFunctionMode

from fa_numba.integrations.torch import mods
from fa_numba.integrations.torch.passes import Tensors
from fa_numba.tracing.parameters import INPUTS
from fa_numba.tracing.recording import Record, Traced
from fa_numba.tracing.tracer import graph_of_steps, trace

_WHY_NOT_WHOLE = "a score or mask function closes over a value, and uses NumPy or abs(); use mod_args, or torch.abs"
_IN_PLACE = {f"__i{name}__": getattr(torch.Tensor, f"__{name}__") for name in ("and", "or", "xor")}


def traced(option: str, function: Callable[..., Any], arguments: Tensors, captured: Tensors) -> tuple[str, Any]:
    """Returns a function's graph, and the names of the tensors that it reads. Closed-over ones join `captured`."""
    if not torch.compiler.is_dynamo_compiling():  # Dynamo has given up on this frame
        return _traced_in_every_call(option, function, arguments, captured)
    if isinstance(function, FunctionType):
        if not function.__code__.co_freevars and not function.__defaults__ and _is_self_contained(function):
            kinds = tuple((name, tensor.dtype, tensor.ndim) for name, tensor in arguments.items())
            return _traced_once(option, function, kinds)
        if any([name in function.__code__.co_names for name in ("np", "numpy", "astype")]):
            torch._dynamo.skip_frame(msg=_WHY_NOT_WHOLE)
    recorder = _Recorder(captured)
    inputs = [recorder.new_input(name) for name in INPUTS[option]]
    later = list(inspect.signature(function).parameters)[len(inputs) :] if arguments else []
    with recorder:
        result = function(*inputs, **{name: arguments[name] for name in later if name in arguments})
    steps = recorder.steps_to(result)
    if recorder.missed_a_step:
        torch._dynamo.skip_frame(msg=_WHY_NOT_WHOLE)
    return _graph_of(option, steps)


class _Recorder(TorchFunctionMode):
    """Records the operations on a function's inputs, which are meta tensors here.

    The tracer's own stand-ins will not do: Dynamo takes `stand_in == n` for False when n is symbolic.
    """

    def __init__(self, captured: Tensors):
        super().__init__()
        self.known: list[tuple[torch.Tensor, Traced]] = []
        self.record, self.missed_a_step = Record(), False
        self.record.captured = captured

    def new_input(self, name: str) -> torch.Tensor:
        self.record.append(("input", name))
        tensor = torch.empty((), dtype=torch.float32 if name == "score" else torch.int32, device="meta")
        self.known.append((tensor, Traced(self.record, len(self.record) - 1)))
        return tensor

    def steps_to(self, result: Any) -> tuple[tuple[Any, ...], ...]:
        self.record.append(("return", self.record.operand(self._as_traced(result))))
        return tuple(self.record)

    def __torch_function__(self, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, _name_of(function)
        leaves = [*operands, *keywords.values()]
        leaves += [member for each in leaves if isinstance(each, (tuple, list)) for member in each]
        if name != "__get__" and (self.missed_a_step or any([isinstance(each, np.ndarray) for each in leaves])):
            self.missed_a_step = True
            return torch.empty((), dtype=torch.int32, device="meta")
        if name == "__get__" or not any([isinstance(each, torch.Tensor) and each.is_meta for each in leaves]):
            return function(*operands, **keywords)
        if name.endswith("_") and not name.endswith("__"):  # `x += y` only rebinds x
            return self.__torch_function__(getattr(torch.Tensor, name[:-1]), types, operands, keywords)
        if name in _IN_PLACE:
            return self.__torch_function__(_IN_PLACE[name], types, operands, keywords)
        traced_keywords = {key: self._as_traced(value) for key, value in keywords.items()}
        value = Traced.__torch_function__(_Named(name), types, self._as_traced(operands), traced_keywords)
        # The result has the right dtype and axes, in case the function asks for them.
        if name == "__getitem__":
            result = torch.empty((1,) * value.ndim, dtype=operands[0].dtype, device="meta")
        else:
            result = torch.empty_like(function(*map(_on_meta, operands), **keywords), device="meta")
        self.known.append((result, value))
        return result

    def _as_traced(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple([self._as_traced(each) for each in value])
        if isinstance(value, (int, float)) and not has_static_value(value):  # so that one graph serves all its values
            return mods.as_argument("", value, torch.empty(0, dtype=torch.float64))
        if not (isinstance(value, torch.Tensor) and value.is_meta):
            return value
        for tensor, traced_value in self.known:
            if tensor is value:
                return traced_value
        self.missed_a_step = True  # Dynamo does not show a mode Python's `abs`, or NumPy's functions
        return Traced(self.record, 0, value.ndim)


class _Named:
    def __init__(self, name: str):
        self.__name__ = name


def _on_meta(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return function.__name__


@torch.compiler.assume_constant_result
def _graph_of(option: str, steps: tuple[tuple[Any, ...], ...]) -> tuple[str, tuple[str, ...]]:
    graph = graph_of_steps(option, steps)
    return graph.text, graph.arguments


@torch.compiler.assume_constant_result
def _is_self_contained(function: FunctionType) -> bool:
    """Whether a function reads nothing that could change: only its arguments, libraries, and other such functions."""
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return False
    values = [function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__]
    others = [value for value in values if not any(value is known for known in (np, math, torch, function))]
    return all(isinstance(value, FunctionType) and _is_self_contained(value) for value in others)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


@torch.compiler.assume_constant_result
def _traced_once(option: str, function: FunctionType, kinds: tuple[tuple[str, torch.dtype, int], ...]) -> Any:
    arguments = {name: torch.empty((1,) * ndim, dtype=dtype, device="meta") for name, dtype, ndim in kinds}
    graph = trace(option, function, arguments)
    return graph.text, graph.arguments


@torch.compiler.disable
def _traced_in_every_call(option: str, function: Callable[..., Any], arguments: Tensors, captured: Tensors) -> Any:
    graph, names = mods.traced(option, function, arguments, captured)
    return graph.text, names

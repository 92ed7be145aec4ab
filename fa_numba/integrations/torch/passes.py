"""The core's passes on tensors, outside autograd.

A call is its tensors by name, q first, and its other options by name. So are its results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import fa_numba
from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import bind
from fa_numba.frontend.options import INDICES, MAY_STAY_ON_HOST
from fa_numba.integrations.torch.exchange import as_array, as_tensor
from fa_numba.runtime.tensor import ALIGNMENT

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]  # a block mask is its grid among the tensors, and its `block_size` here

_BY_TOKEN = frozenset(("q", "k", "v", "out", "dq", "dk", "dv", "dout"))


def forward(tensors: Tensors, settings: Settings) -> Tensors:
    return _run(planners.forward, tensors, settings)


def backward(tensors: Tensors, settings: Settings) -> Tensors:
    if torch.are_deterministic_algorithms_enabled():
        settings = {**settings, "deterministic": True}
    return _run(planners.backward, tensors, settings)


def decode(tensors: Tensors, settings: Settings) -> Tensors:
    return _run(planners.kvcache, tensors, settings)


def merge(outs: list[torch.Tensor], lses: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = [as_array("out", out) for out in outs], [as_array("lse", lse) for lse in lses]
    return [*map(as_tensor, fa_numba.merge_attention(*parts))]


def tokens_first(tensors: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """The setting "transposed" says that inputs and results are heads-first views of tensors that lie tokens first."""
    return swapped(tensors), {name: value for name, value in settings.items() if name != "transposed"}


def swapped(tensors: Tensors) -> Tensors:
    return {name: tensor.transpose(1, 2) if name in _BY_TOKEN else tensor for name, tensor in tensors.items()}


def check_place(name: str, tensor: torch.Tensor, q: torch.Tensor) -> None:
    if tensor.device != q.device and not (tensor.is_cpu and name in MAY_STAY_ON_HOST):
        raise TypeError(f"{name} is on {tensor.device} but q is on {q.device}; move one of them with .to()")


def _run(planner: Any, tensors: Tensors, settings: Settings) -> Tensors:
    """A GPU call that differs from an earlier one only in its addresses repeats that one's allocations and launches."""
    addresses, likeness = [], [planner]
    for name, tensor in tensors.items():
        addresses.append(address := tensor.data_ptr())
        place = tensor.get_device(), address % ALIGNMENT
        likeness += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), place
    try:
        precedent = _precedent(tuple(likeness), **settings)
    except TypeError:  # a setting cannot be hashed, and the core will say whether it is wrong
        precedent = _Precedent()
    if precedent.launch is None or 0 in addresses or (precedent.has_indices and plans.checks_on_device()):
        return precedent.set(planner, tensors, settings)
    results = {}
    for name, allocate in precedent.allocators:
        results[name] = result = allocate()
        addresses.append(result.data_ptr())
    precedent.launch(tuple(addresses))
    return results


class _Precedent:
    """What the first call of a kind did. There is none for a call with anything on the host."""

    launch: Callable[[tuple[int, ...]], None] | None = None
    allocators: list[tuple[str, Callable[[], torch.Tensor]]]
    has_indices: bool

    def set(self, planner: Any, tensors: Tensors, settings: Settings) -> Tensors:
        """Runs the call with all the core's checks."""
        is_transposed = "transposed" in settings
        arguments = _arguments(*(tokens_first(tensors, settings) if is_transposed else (tensors, settings)))
        call = bind({"q": arguments["q"]}, arguments)
        plan = plans.plan_for(planner, call.device, call.signature)
        results = {name: as_tensor(result) for name, result in plans.execute(call, plan).items()}
        if is_transposed:  # detached, since autograd treats a view differently
            results = {name: result.detach() for name, result in swapped(results).items()}
        if not call.on_host and call.values == [tensor.data_ptr() for tensor in tensors.values()]:
            self.allocators = [(name, _allocator(result)) for name, result in results.items()]
            self.has_indices = not tensors.keys().isdisjoint(INDICES)
            self.launch = plan.run  # last, since another thread may be looking
        return results


@functools.lru_cache(maxsize=1024, typed=True)
def _precedent(likeness: tuple[Any, ...], **settings: Any) -> _Precedent:
    return _Precedent()


def _allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    return functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _arguments(tensors: Tensors, settings: Settings) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, tensor in tensors.items():
        check_place(name, tensor, tensors["q"])
        arguments[name] = as_array(name, tensor)
    arguments |= settings
    if "block_mask" in arguments:
        arguments["block_mask"] = fa_numba.BlockMask(arguments["block_mask"], arguments.pop("block_size", ()))
    return arguments

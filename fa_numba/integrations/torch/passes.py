"""Runs the core's passes on tensors, outside autograd.

A call is a dict of tensors, with q first, and a dict of settings. Its results are a dict of tensors too.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch

from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import Call
from fa_numba.frontend.overlap import check_append
from fa_numba.frontend.precompile import compile_both_passes
from fa_numba.integrations.torch.exchange import as_tensor, bound
from fa_numba.integrations.torch.mods import names_among

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]  # a block mask is its grid among the tensors, and its `block_size` here

_BY_TOKEN = frozenset(("q", "k", "v", "out", "dq", "dk", "dv", "dout"))


def forward(tensors: Tensors, settings: Settings) -> Tensors:
    plan = plans.plan_for(planners.forward, call := bound(tensors, settings))
    if (executable := plan[0].executable) and executable.loaded:
        return plans.execute(call, plan)
    if executable and settings.get("return_lse") and (learned := [n for n in tensors if tensors[n].requires_grad]):
        deterministic = settings.get("deterministic") or torch.are_deterministic_algorithms_enabled()
        wanted = {"bias_grad": "bias" in learned, "mod_grads": tuple(names_among(learned))}
        compile_both_passes(call, plan, deterministic=deterministic, **wanted)
    return _executed(call, plan)


def backward(tensors: Tensors, settings: Settings, planner: plans.Planner = planners.backward) -> Tensors:
    return run(planner, tensors, with_determinism(planner, tensors, settings))


def with_determinism(planner: plans.Planner, tensors: Tensors, settings: Settings) -> Settings:
    """The settings under `torch.use_deterministic_algorithms`. With its `warn_only`, a refusal becomes a warning."""
    if not torch.are_deterministic_algorithms_enabled():
        return settings
    strict = settings | {"deterministic": True}
    if torch.is_deterministic_algorithms_warn_only_enabled():
        try:
            plans.plan_for(planner, bound(tensors, strict))
        except ValueError as refusal:
            plans.plan_for(planner, bound(tensors, settings))  # raises if the call is refused either way
            warnings.warn(f"fa_numba's gradients may differ between runs: {refusal}", stacklevel=1)
            return settings
    return strict


def dual(tensors: Tensors, settings: Settings) -> Tensors:
    """The JVP, or with `dout` the HVP."""
    return backward(tensors, settings, planners.hvp if "dout" in tensors else planners.jvp)


def decode(tensors: Tensors, settings: Settings) -> Tensors:
    plan = plans.plan_for(planners.kvcache, call := bound(tensors, settings))
    check_append(call)
    return _executed(call, plan)


def merge(parts: Tensors, layout: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = run(planners.merge, parts, {"layout": layout}).values()
    return out, lse


def tokens_first(tensors: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """Rewrites a call that has the setting "transposed" as a call in the layout "bshd"."""
    return swapped(tensors), {name: value for name, value in settings.items() if name != "transposed"}


def swapped(tensors: Tensors) -> Tensors:
    return {name: tensor.transpose(1, 2) if name in _BY_TOKEN else tensor for name, tensor in tensors.items()}


def run(planner: plans.Planner, tensors: Tensors, settings: Settings) -> Tensors:
    return _executed(call := bound(tensors, settings), plans.plan_for(planner, call))


def _executed(call: Call, plan: plans.Plan) -> Tensors:
    results = plans.execute(call, plan)
    return results if plan[0].executable else {name: as_tensor(result) for name, result in results.items()}

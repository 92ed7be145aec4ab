"""Ring attention's two passes, on shards in the layout "bshd".

Queries stay on their rank, and keys and values go round the ring. Sums are in the LSE's dtype, so that rounding does
not grow with the number of ranks.
"""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

import torch

from fa_numba.frontend import planners, plans
from fa_numba.frontend.options import INDICES, MODS
from fa_numba.frontend.results import named_parts
from fa_numba.integrations.distributed.blocks import Block, Schedule
from fa_numba.integrations.distributed.mods import with_origin
from fa_numba.integrations.distributed.ring import Ring
from fa_numba.integrations.torch import autograd, passes
from fa_numba.integrations.torch.exchange import bound
from fa_numba.integrations.torch.mods import names_among
from fa_numba.integrations.torch.operators import result_names
from fa_numba.integrations.torch.passes import Settings, Tensors


class RingAttention(torch.autograd.Function):
    """Takes a schedule that has the same steps on every rank, in order. Some may be without blocks."""

    @staticmethod
    def forward(context: Any, ring: Ring, schedule: Schedule, tensors: Tensors, settings: Settings, *_: Any) -> Any:
        out, lse = _forward(ring, schedule, tensors, settings | {"return_lse": True})
        autograd.save_for_backward(context, tensors, settings, out, lse, autograd.requiring_grad(tensors))
        context.run_backward = partial(_backward, ring, schedule)
        return out, lse

    @staticmethod
    def backward(context: Any, dout: Any, dlse: Any) -> Any:  # type: ignore[override]
        if autograd.is_differentiated():
            raise RuntimeError("ring_attention has no second derivative, so it cannot take create_graph=True")
        return None, None, None, None, *autograd.gradients(context, context.run_backward, dout, dlse).values()


def check(planner: plans.Planner, tensors: Tensors, settings: Settings) -> None:
    """Raises what a call would, and runs nothing. A rank with no blocks must fail with the others, or it would wait."""
    call = bound(tensors, settings)
    plans.check(call, plans.plan_for(planner, call))


def _forward(ring: Ring, schedule: Schedule, tensors: Tensors, settings: Settings) -> tuple[torch.Tensor, torch.Tensor]:
    with closing(ring.circulate(tensors["k"], tensors["v"], [*schedule])) as steps:
        for step, k, v in steps:
            for block in schedule[step]:
                part, part_lse = passes.forward(*_call_of(block, tensors | {"k": k, "v": v}, settings)).values()
                if block.has_sinks:
                    out, lse = part.to(part_lse.dtype), part_lse
                    continue
                rows = block.queries
                parts = [out[:, rows], part.to(lse.dtype)], [lse[..., rows], part_lse]
                out[:, rows], lse[..., rows] = passes.merge(named_parts(*parts))
    return out.to(tensors["q"].dtype), lse


def _backward(ring: Ring, schedule: Schedule, tensors: Tensors, settings: Settings) -> Tensors:
    """Sums the blocks' gradients, each of which is computed with the whole sequence's output and LSE."""
    settings = passes.with_determinism(planners.backward, tensors, settings)
    check(planners.backward, tensors, settings)
    inputs = {name: tensors[name[1:]] for name in result_names(tensors, settings)}
    sums = {name: tensors["lse"].new_zeros(tensor.shape) for name, tensor in inputs.items()}
    transfer, following = None, dict(zip(schedule, [*schedule, ring.size][1:], strict=True))
    with closing(ring.circulate(tensors["k"], tensors["v"], [*schedule])) as steps:
        for step, k, v in steps:
            held = tensors | {"k": k, "v": v}
            terms = [passes.backward(*_call_of(block, held, settings)) for block in schedule[step]]
            # dK and dV follow their keys one step behind, and so reach their owner after a full turn.
            if transfer is not None:
                sums["dk"], sums["dv"] = transfer.wait()
            for block, own in zip(schedule[step], terms, strict=True):
                for name, term in own.items():
                    _part_of(block, name.removeprefix("d"), sums[name]).add_(term)
            transfer = ring.pass_on((sums["dk"], sums["dv"]), following[step] - step, first_tag=2)
    assert transfer is not None
    sums["dk"], sums["dv"] = transfer.wait()
    return {name: sums[name].to(tensor) for name, tensor in inputs.items()}


def _call_of(block: Block, tensors: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """The ordinary call that computes a block."""
    tensors = {name: _part_of(block, name, tensor) for name, tensor in tensors.items()}
    if block.has_sinks:  # beside functions, that block has no keys
        tensors = {name: tensor for name, tensor in tensors.items() if not names_among([name])}
        settings = {name: value for name, value in settings.items() if name not in MODS}
    else:
        tensors.pop("sinks", None)
    settings = with_origin(settings, block.origin)
    for name, value in block.options.items():
        if name in INDICES:
            tensors[name] = torch.tensor(value, dtype=torch.int32, device="cpu")
        elif value != (None, None):
            settings[name] = value
    return tensors, settings


def _part_of(block: Block, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name in ("q", "out", "dout"):
        return tensor[:, block.queries]
    if name in ("lse", "dlse"):
        return tensor[..., block.queries]
    return tensor[:, block.keys] if name in ("k", "v") else tensor

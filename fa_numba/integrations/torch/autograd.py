"""The rule that differentiates attention, and the cheapest way to give it to autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fa_numba.integrations.torch import passes
from fa_numba.integrations.torch.passes import Settings, Tensors


def remember(context: Any, tensors: Tensors, settings: Settings, out: torch.Tensor, lse: torch.Tensor) -> None:
    context.save_for_backward(*tensors.values(), out, lse)
    context.set_materialize_grads(False)  # an LSE that nothing used then costs nothing
    context.names, context.settings = (*tensors, "out", "lse"), settings
    context.bias_grad = "bias" in tensors and tensors["bias"].requires_grad


def gradients(
    context: Any, backward: Callable[[Tensors, Settings], Tensors], dout: torch.Tensor | None, dlse: torch.Tensor | None
) -> Tensors:
    tensors = dict(zip(context.names, context.saved_tensors, strict=True))
    tensors["dout"] = torch.zeros_like(tensors["out"]) if dout is None else dout
    if dlse is not None:
        tensors["dlse"] = dlse
    return backward(tensors, {**context.settings, "bias_grad": context.bias_grad})


class EagerAttention(torch.autograd.Function):
    """`apply(tensors, settings, *tensors.values())`. The operator does the same, at several times the host's cost."""

    @staticmethod
    def forward(context: Any, tensors: Tensors, settings: Settings, *_tracked: torch.Tensor) -> Any:
        forward_settings = {**settings, "return_lse": True}
        forward_settings.pop("deterministic", None)
        out, lse = passes.forward(tensors, forward_settings)
        remember(context, tensors, settings, out, lse)
        return out, lse

    @staticmethod
    def backward(context: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> Any:  # type: ignore[override]
        refuse_second_order()
        found = gradients(context, passes.backward, dout, dlse)
        return None, None, *map(found.get, context.names[:-2])


def refuse_second_order() -> None:
    """Autograd records during a backward pass only under `create_graph=True`, and would take ours for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("fa_numba's attention has no second derivative, so it cannot take create_graph=True")

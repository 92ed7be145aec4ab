"""The rule that differentiates attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fa_numba.integrations.torch.passes import Settings, Tensors


def remember(context: Any, tensors: Tensors, settings: Settings, out: torch.Tensor, lse: torch.Tensor) -> None:
    context.save_for_backward(*tensors.values(), out, lse)
    context.set_materialize_grads(False)  # an LSE that nothing used then costs nothing
    context.call = tuple(tensors), settings, "bias" in tensors and tensors["bias"].requires_grad


def gradients(
    context: Any, backward: Callable[[Tensors, Settings], Tensors], dout: torch.Tensor | None, dlse: torch.Tensor | None
) -> dict[str, torch.Tensor | None]:
    """Under the name of each tensor of the forward call, in its order."""
    refuse_second_order()
    names, settings, bias_grad = context.call
    tensors = dict(zip((*names, "out", "lse"), context.saved_tensors, strict=True))
    tensors["dout"] = torch.zeros_like(tensors["out"]) if dout is None else dout
    if dlse is not None:
        tensors["dlse"] = dlse
    found = backward(tensors, {**settings, "bias_grad": bias_grad})
    return {name: found.get(f"d{name}") for name in names}


def refuse_second_order() -> None:
    """Autograd records during a backward pass only under `create_graph=True`, and would take ours for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("fa_numba's attention has no second derivative, so it cannot take create_graph=True")

"""The derivative of attention, which eager calls, the operator and `torch.func` all share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from fa_numba.integrations.torch.mods import names_among
from fa_numba.integrations.torch.passes import Settings, Tensors
from fa_numba.integrations.torch.seeds import check_repeatable


def save_for_backward(
    context: Any, tensors: Tensors, settings: Settings, out: torch.Tensor, lse: torch.Tensor, learned: list[str]
) -> None:
    """Saves a forward call in autograd's context. `learned` names the tensors that need a gradient."""
    if "alibi_slopes" in learned:
        raise ValueError("alibi_slopes requires a gradient, which attention lacks; detach it, or learn a bias instead")
    if "seed" in tensors and settings.get("dropout_p"):
        check_repeatable()
    context.save_for_backward(*tensors.values(), out, lse)
    context.set_materialize_grads(False)  # an unused LSE then costs nothing
    context.call = tuple(tensors), settings, learned


def requiring_grad(tensors: Tensors) -> list[str]:
    return [name for name, tensor in tensors.items() if tensor.requires_grad]


def gradients(
    context: Any, backward: Callable[[Tensors, Settings], Tensors], dout: torch.Tensor | None, dlse: torch.Tensor | None
) -> dict[str, torch.Tensor | None]:
    """Runs `backward` on the saved call. Returns a gradient or None for each tensor of that call, in its order."""
    names, settings, learned = context.call
    tensors = dict(zip((*names, "out", "lse"), context.saved_tensors, strict=True))
    tensors["dout"] = torch.zeros_like(tensors["out"]) if dout is None else dout
    if dlse is not None:
        tensors["dlse"] = dlse
    if "bias" in learned:
        settings = {**settings, "bias_grad": True}
    if "score_mod" in settings and (mod_grads := names_among(learned)):
        settings = {**settings, "mod_grads": tuple(mod_grads)}
    found = backward(tensors, settings)
    return {name: found.get(f"d{name}") for name in names}


def check_first_order() -> None:
    """Raises in a backward pass that is itself being differentiated, since autograd would take ours for a constant."""
    if torch.is_grad_enabled():  # as it is only under `create_graph=True`
        refuse_second_order()
    check_reverse_mode()


def refuse_second_order() -> NoReturn:
    raise RuntimeError("fa_numba's attention has no second derivative, so it cannot take create_graph=True")


def check_reverse_mode() -> None:
    """Raises under forward-mode autograd, which would otherwise give our results a tangent of zero."""
    if forward_ad._current_level >= 0:
        raise RuntimeError(
            "fa_numba's attention has no forward-mode derivative (jvp, jacfwd, linearize); use grad, vjp or jacrev"
        )

"""Attention under `torch.func`'s transforms, which cannot differentiate a custom operator by themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fa_numba.integrations.torch import autograd, operators
from fa_numba.integrations.torch.passes import Settings, Tensors


def forward(tensors: Tensors, settings: Settings) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output and the LSE."""
    return _Attention.apply(_Call(tuple(tensors), settings), *tensors.values())


def _backward(tensors: Tensors, settings: Settings) -> Tensors:
    found = _Gradients.apply(_Call(tuple(tensors), settings), *tensors.values())
    return dict(zip(operators.gradient_names(tensors, settings), found, strict=True))


@dataclass(frozen=True)
class _Call:
    """A call without its tensors. It is no dict or tuple, since the transforms look inside those."""

    names: tuple[str, ...]
    settings: Settings

    def joined(self, tensors: tuple[torch.Tensor, ...]) -> tuple[Tensors, Settings]:
        return dict(zip(self.names, tensors, strict=True)), self.settings


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True  # from the operator's

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> Any:
        return tuple(operators.forward(*call.joined(tensors)).values())

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
        tensors, settings = inputs[0].joined(inputs[1:])
        learned = [name for name, needed in zip(tensors, context.needs_input_grad[1:], strict=False) if needed]
        autograd.save_for_backward(context, tensors, settings, *output, learned)

    @staticmethod
    def backward(context: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> Any:  # type: ignore[override]
        return None, *autograd.gradients(context, _backward, dout, dlse).values()


class _Gradients(torch.autograd.Function):
    """The backward pass. `torch.func.grad` always records it, so a second derivative is refused only when taken."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> Any:
        return tuple(operators.backward(*call.joined(tensors)).values())

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, since there is no derivative to compute."""

    @staticmethod
    def backward(context: Any, *_: Any) -> NoReturn:
        autograd.refuse_second_order()

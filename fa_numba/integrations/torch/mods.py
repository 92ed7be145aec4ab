"""`score_mod`, `mask_mod` and `mod_args` on tensors.

The functions are traced to graphs, which travel as settings. Each array or number that a graph reads, and each tensor
that a function closes over, travels as a tensor of the call, under the name that the core gives it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from fa_numba.frontend.mods import FUNCTIONS, argument_name, score_dtype
from fa_numba.integrations.torch.views import held_number
from fa_numba.tracing.recording import HeldNumber
from fa_numba.tracing.tracer import trace

_START, _END = argument_name("@").split("@")


def add_mods(tensors: dict[str, torch.Tensor], settings: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Traces the functions among the options, and adds their graphs and their arguments to a call."""
    q, functions = tensors["q"], [option for option in FUNCTIONS if options.get(option) is not None]
    if arguments := options.get("mod_args") or {}:
        if type(arguments) is not dict and not isinstance(arguments, Mapping):
            raise TypeError(f"mod_args must be a dict of tensors and numbers by name, not {type(arguments).__name__}")
        if not functions:
            raise ValueError("mod_args is for score_mod and mask_mod, but both are None; pass one or drop mod_args")
        arguments = {name: as_argument(name, value, q.device) for name, value in arguments.items()}
    captured: dict[str, Any] = {}
    for option in functions:
        call = option, options[option], arguments, captured, score_dtype(q)
        if torch.compiler.is_dynamo_compiling():
            from fa_numba.integrations.torch import compiled_mods  # which imports the compiler

            settings[option], names = compiled_mods.traced(*call)
        else:
            settings[option] = graph = trace(*call)
            names = graph.arguments
        for name in names:
            value = arguments[name] if name in arguments else captured[name]
            if name not in arguments and value.device != q.device:
                value = value.to(q.device)
            value = value.array if isinstance(value, HeldNumber) else value
            is_flat = option == "mask_mod" and value.is_floating_point()  # a mask has no slope
            tensors.setdefault(argument_name(name), value.detach() if is_flat else value)


def as_argument(name: str, value: Any, device: torch.device) -> torch.Tensor | HeldNumber:
    """Checks an entry of `mod_args`."""
    if isinstance(value, torch.Tensor):
        return value
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, (int, float)):
        raise TypeError(f"{argument_name(name)} must be a tensor or a number, not {type(value).__name__}")
    return held_number(value, device)


def names_among(keys: Iterable[str]) -> list[str]:
    """Returns the names in `mod_args` of those of a call's tensors that come from there."""
    return [key[len(_START) : -len(_END)] for key in keys if key.startswith(_START)]

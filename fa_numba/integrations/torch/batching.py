"""The rule for `torch.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Container

import torch

from fa_numba.integrations.batching import can_fold, run_folded
from fa_numba.integrations.torch.passes import Settings, Tensors


def run_mapped(
    run: Callable[[Tensors, Settings], Tensors], tensors: Tensors, settings: Settings, mapped: Container[str], size: int
) -> Tensors:
    """Runs a pass on `size` samples. They lie along the first axis of the `mapped` tensors, and of the results."""
    if can_fold(tensors, settings, mapped):
        return run_folded(run, tensors, settings, mapped, size, torch.broadcast_to)
    samples = [
        run({name: each[number] if name in mapped else each for name, each in tensors.items()}, settings)
        for number in range(size)
    ]
    return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}

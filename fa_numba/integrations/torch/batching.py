"""The rule for `torch.vmap`: the mapped axis is folded into the batch, so that one call serves every sample."""

from __future__ import annotations

from collections.abc import Callable, Container

import torch

from fa_numba.integrations.torch.passes import Settings, Tensors

# The options that broadcast over the batch, and how many axes each has in full.
_BROADCAST_AXES = {"bias": 4, "mask": 4, "block_mask": 4, "alibi_slopes": 2}
_WITH_BATCH_AXIS = ("q", "k", "v", "out", "lse", "dout", "dlse")


def run_mapped(
    run: Callable[[Tensors, Settings], Tensors], tensors: Tensors, settings: Settings, mapped: Container[str], size: int
) -> Tensors:
    """Runs a pass on `size` samples. They lie along the first axis of the `mapped` tensors, and of the results."""
    stacked = {name: each if name in mapped else each.expand(size, *each.shape) for name, each in tensors.items()}
    if not _can_fold(stacked, settings, mapped):
        samples = [run({name: each[number] for name, each in stacked.items()}, settings) for number in range(size)]
        return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}
    layout = "sd" if stacked["q"].ndim == 3 else settings.get("layout", "bshd")
    has_batch = layout[0] == "b"
    batch = stacked["q"].shape[1] if has_batch else 1
    folded = {}
    for name, tensor in stacked.items():
        if name in _BROADCAST_AXES:
            tensor = tensor[(slice(None), *[None] * (1 + _BROADCAST_AXES[name] - tensor.ndim))]
            # Each sample needs its own gradient of a bias, even of one that they share.
            is_shared = name not in mapped and not (name == "bias" and settings.get("bias_grad"))
            if is_shared and tensor.shape[1] == 1:
                folded[name] = tensors[name]
            else:
                folded[name] = tensor.expand(size, batch, *tensor.shape[2:]).flatten(0, 1)
        elif name == "sinks":
            folded[name] = tensors[name]
        else:
            folded[name] = tensor if name in _WITH_BATCH_AXIS and not has_batch else tensor.flatten(0, 1)
    results = run(folded, {**settings, "layout": layout if has_batch else f"b{layout}"})
    for name, result in results.items():
        results[name] = result.unflatten(0, (size, batch)) if has_batch or name == "dbias" else result
    if "dbias" in results:
        dbias, bias = results["dbias"], stacked["bias"]
        results["dbias"] = (dbias if bias.ndim == 5 and bias.shape[1] == batch else dbias.sum(1)).reshape(bias.shape)
    return results


def _can_fold(stacked: Tensors, settings: Settings, mapped: Container[str]) -> bool:
    """Whether one call on the joined batch gives what a call for each sample would."""
    if "seed" in stacked or "cu_seqlens_q" in stacked:  # dropout depends on the batch index, and packing has no batch
        return False
    if "score_mod" in settings or "mask_mod" in settings:  # they read the batch index
        return False
    if "sinks" in stacked and ("sinks" in mapped or "dout" in stacked):  # a batch shares its sinks and their gradient
        return False
    # A call with wrong axes runs unfolded, so that the error describes the caller's shapes.
    axes = stacked["q"].ndim - 1
    return (
        axes in (2, len(settings.get("layout", "bshd")))
        and stacked["k"].ndim == stacked["v"].ndim == axes + 1
        and all(stacked[name].ndim <= 1 + most for name, most in _BROADCAST_AXES.items() if name in stacked)
        and all(stacked[name].ndim == 2 for name in ("seqlens_q", "seqlens_k") if name in stacked)
    )

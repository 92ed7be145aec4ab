"""`merge_attention` on tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fa_numba.frontend.checks import FLOATS, check_dtype, check_shape
from fa_numba.frontend.options import SETTINGS
from fa_numba.frontend.results import LSE_AXES, named_parts
from fa_numba.integrations.torch import operators, passes
from fa_numba.integrations.torch.eager import needs_gradients
from fa_numba.integrations.torch.functions import check_tensor
from fa_numba.integrations.torch.views import layout_of_tensor, rearranged, unplaced


def merge_attention(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], *, layout: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`fa_numba.merge_attention` on tensors. Gradients reach every part's output and LSE."""
    parts = named_parts(outs, lses)
    for name, part in parts.items():
        check_tensor(name, part)
    if not (operators.are_needed(parts) or needs_gradients(parts)):
        return passes.merge(parts, layout)
    # In PyTorch's operations, which it can differentiate, map and fuse with their neighbours.
    found = layout_of_tensor("outs[0]", outs[0], None if layout is None else SETTINGS["layout"]("layout", layout))
    axes, lse_axes, real = found.axes, found.of_lse.axes, torch.promote_types(outs[0].dtype, torch.float32)
    rows = [outs[0].shape[axes.index(axis)] for axis in lse_axes]
    for name, part in parts.items():
        is_out, described = name.startswith("outs"), unplaced(name, part)
        check_dtype(described, [outs[0].dtype if is_out else real] if outs[0].is_floating_point() else FLOATS)
        check_shape(described, [tuple(outs[0].shape if is_out else rows)], "that of outs[0]" if is_out else LSE_AXES)
    logs = torch.stack(tuple(lses))
    is_empty = logs == -torch.inf
    has_no_keys = is_empty.all(0)
    logs = logs.masked_fill(has_no_keys, 0)  # or the gradients would be NaN
    greatest = logs.detach().amax(0)
    weights = (logs - greatest).exp()  # the tangents of `softmax` and `logsumexp` have no backward pass
    total = weights.sum(0)
    merged = sum(  # an empty part is left out and not weighted by zero, as it may hold NaN
        out.masked_fill(rearranged(empty, lse_axes, axes), 0) * rearranged(weight, lse_axes, axes)
        for out, empty, weight in zip(outs, is_empty.unbind(), (weights / total).unbind(), strict=True)
    )
    assert isinstance(merged, torch.Tensor)
    return merged.to(outs[0].dtype), (greatest + total.log()).masked_fill(has_no_keys, -torch.inf)

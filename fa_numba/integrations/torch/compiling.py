"""What only `torch.compile` and `torch.export` need. It imports the compiler, so is imported on first use."""

from __future__ import annotations

import torch
from torch.utils.checkpoint import checkpoint

from fa_numba.integrations.torch import seeds, transforms

# Dynamo would replace the autograd functions with ones that `torch.vmap` cannot map. AOTAutograd keeps them.
transformed_forward = torch.compiler.allow_in_graph(transforms.forward)


def draw_seed(q: torch.Tensor) -> torch.Tensor:
    """Draws a dropout seed that is the same in both passes.

    To save memory the compiler may repeat the draw in the backward pass, and only inside a checkpoint does it
    restore the generator's state first.
    """
    if _is_exporting():
        return seeds.opaque_seed(q, False)
    if _may_recompute_anything() and torch.is_grad_enabled():
        return checkpoint(seeds.opaque_seed, q, True, use_reentrant=False)
    return seeds.random_seed(q)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # some versions of Dynamo take this for True whenever they trace it


@torch.compiler.assume_constant_result
def _may_recompute_anything() -> bool:
    return seeds.may_recompute_anything()

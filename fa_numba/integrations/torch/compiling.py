"""What only `torch.compile` needs. Importing this imports the compiler, so it waits for a compiled call."""

from __future__ import annotations

import torch
import torch._functorch.config
import torch.fx.traceback
from torch.utils.checkpoint import checkpoint

from fa_numba.integrations.torch import transforms
from fa_numba.integrations.torch.seeds import random_seed

# Dynamo would replace the autograd functions with ones that `torch.vmap` cannot map. AOTAutograd keeps them.
transformed_forward = torch.compiler.allow_in_graph(transforms.forward)


def draw_seed(q: torch.Tensor) -> torch.Tensor:
    """Draws a dropout seed that is the same in both passes.

    To save memory the compiler may repeat the draw in the backward pass, and only inside a checkpoint does it
    restore the generator's state first.
    """
    if _may_recompute_anything() and torch.is_grad_enabled():
        return checkpoint(_replayable_seed, q, use_reentrant=False)
    return random_seed(q)


def _replayable_seed(q: torch.Tensor) -> torch.Tensor:
    # The compiler merges equal calls of an operator, but never two calls of `empty`.
    return _seed_like(torch.empty(1, dtype=torch.int64, device=q.device))


@torch.library.custom_op("fa_numba::seed_like", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _seed_like(like: torch.Tensor) -> torch.Tensor:
    """The draw as an operator. Inductor would replace `randint` with a generator whose state it does not restore."""
    return random_seed(like)


_seed_like.register_fake(torch.empty_like)


@torch.compiler.assume_constant_result
def _may_recompute_anything() -> bool:
    config, metadata = torch._functorch.config, torch.fx.traceback.get_current_meta()
    has_local_budget = any("memory_budget" in str(key) for key in (*metadata, *metadata.get("custom", ())))
    return config.activation_memory_budget < 1 or config.aggressive_recomputation or has_local_budget

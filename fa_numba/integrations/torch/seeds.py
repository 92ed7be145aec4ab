"""Dropout's seed, as a tensor."""

from __future__ import annotations

import torch
import torch._functorch.config
import torch.fx.traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fa_numba.frontend.setting_checks import seed_bits

_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl"}  # whose backward passes run their bodies again


def random_seed(q: torch.Tensor) -> torch.Tensor:
    """Draws a seed on q's device. There it is new in each replay of a CUDA graph, and a checkpoint repeats it."""
    return torch.randint(2**62, (1,), device=q.device)


def given_seed(seed: int, q: torch.Tensor) -> torch.Tensor:
    """Returns the seed's 64 bits as an int64 on q's device."""
    signed = (seed_bits(seed) + 2**63) % 2**64 - 2**63
    return torch.full((1,), signed, dtype=torch.int64, device=q.device)


def opaque_seed(q: torch.Tensor, is_checkpointed: bool) -> torch.Tensor:
    """Draws a seed in an operator of ours. Inductor would replace `randint` with a draw that it cannot repeat."""
    # The compiler merges equal calls of an operator, but never two calls of `empty`.
    return _seed_like(torch.empty(1, dtype=torch.int64, device=q.device), is_checkpointed)


def may_recompute_anything() -> bool:
    """Whether the compiler has been told to save memory, and may then recompute even a random draw."""
    config, metadata = torch._functorch.config, torch.fx.traceback.get_current_meta()
    has_local_budget = any("memory_budget" in str(key) for key in (*metadata, *metadata.get("custom", ())))
    return config.activation_memory_budget < 1 or config.aggressive_recomputation or has_local_budget


def check_repeatable() -> None:
    """Raises if the attention call that was just traced has a random seed, which the backward pass may draw anew."""
    if (mode := get_proxy_mode()) is None:
        return
    callers = torch.fx.traceback.get_current_meta().get("source_fn_stack", ())
    around, has_budget = {getattr(function, "__name__", None) for _, function in callers}, may_recompute_anything()
    if has_budget and around & {"invoke_subgraph", *_CONTROL_FLOW}:  # whose graph does not show where a seed is from
        raise RuntimeError(
            "attention's dropout cannot take a memory budget inside a nested compile region or a control-flow "
            "operator, since the backward pass might get another mask; move the call out of it, or drop the budget"
        )
    if (has_budget or around & _CONTROL_FLOW) and (draw := _draw_behind_last_seed(mode.tracer.graph)):
        raise RuntimeError(
            f"attention's dropout seed comes from {draw.target}, which a memory budget or a control-flow operator "
            "may run again in the backward pass, for another mask; pass a seed that is drawn outside the compiled "
            "function. Under a budget you may also leave out seed, except in an exported program"
        )


def _draw_behind_last_seed(graph: torch.fx.Graph) -> torch.fx.Node | None:
    """A random operator that the last attention call's seed depends on, other than our checkpointed one."""
    operator = torch.ops.fa_numba.attention.default
    position = [argument.name for argument in operator._schema.arguments].index("seed")
    calls = graph.find_nodes(op="call_function", target=operator)
    pending, visited = [seed for call in calls[-1:] for seed in call.args[position : position + 1] if seed], set()
    while pending:
        if (node := pending.pop()) in visited or (node.target is torch.ops.fa_numba.seed_like.default and node.args[1]):
            continue
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return node
        visited.add(node)
        pending += node.all_input_nodes
    return None


@torch.library.custom_op("fa_numba::seed_like", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _seed_like(like: torch.Tensor, is_checkpointed: bool) -> torch.Tensor:
    return random_seed(like)


@_seed_like.register_fake
def _(like: torch.Tensor, is_checkpointed: bool) -> torch.Tensor:
    return torch.empty_like(like)

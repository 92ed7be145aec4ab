"""Which tokens each rank holds.

The sequence is cut into two chunks for each rank, and rank r holds the r-th from the start and the r-th from the end.
Under a causal mask every rank then has the same work in every step.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from fa_numba.integrations.distributed.ring import Ring


def chunks_of(rank: int, ranks: int, tokens: int) -> tuple[range, range]:
    """The positions of a rank's two chunks, in a sequence of `tokens`."""
    length = tokens // (2 * ranks)
    return range(rank * length, (rank + 1) * length), range(tokens - (rank + 1) * length, tokens - rank * length)


def shard(tensor: torch.Tensor, dim: int = 1, *, group: Any = None) -> torch.Tensor:
    """Returns this rank's tokens of a tensor that holds the whole sequence along `dim`."""
    ring = Ring(group)
    if tensor.shape[dim] % (2 * ring.size):
        raise ValueError(
            f"axis {dim} has {tensor.shape[dim]} tokens; {ring.size} ranks need a multiple of {2 * ring.size}. "
            "Causal attention is unchanged by padding at the end"
        )
    chunks = chunks_of(ring.rank, ring.size, tensor.shape[dim])
    return torch.cat([tensor.narrow(dim, chunk.start, len(chunk)) for chunk in chunks], dim)


def unshard(tensor: torch.Tensor, dim: int = 1, *, group: Any = None) -> torch.Tensor:
    """Gathers the ranks' shards into the whole sequence, on every rank. No gradient passes through it."""
    ring = Ring(group)
    ring.agree({"tensor": tensor, "dim": dim})
    if tensor.shape[dim] % 2:
        raise ValueError(f"axis {dim} has {tensor.shape[dim]} tokens, but a shard is two chunks of equal length")
    own = ring.sendable(tensor.detach())
    shards = [torch.empty_like(own) for _ in range(ring.size)]
    dist.all_gather(shards, own, group=group)
    early, late = zip(*(each.tensor_split(2, dim) for each in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim).to(tensor.device)

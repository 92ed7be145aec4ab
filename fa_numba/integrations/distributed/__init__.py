"""Ring attention: one sequence spread over the ranks of a `torch.distributed` group."""

from fa_numba.integrations.distributed.attention import ring_attention
from fa_numba.integrations.distributed.shards import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]

"""`attn_implementation="fa_numba"` for Hugging Face Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from fa_numba.integrations.transformers.layer import attend
from fa_numba.integrations.transformers.masks import describe_mask

__all__ = ["register"]


def register() -> None:
    """Lets models take `attn_implementation="fa_numba"`. Calling it again changes nothing."""
    AttentionInterface.register("fa_numba", attend)
    AttentionMaskInterface.register("fa_numba", describe_mask)

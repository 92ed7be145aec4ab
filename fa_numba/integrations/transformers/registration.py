"""Registers our attention function and our mask function with Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from fa_numba.integrations.transformers import patches
from fa_numba.integrations.transformers.layer import attend
from fa_numba.integrations.transformers.masks import create_mask


def register() -> None:
    """Lets models take `attn_implementation="fa_numba"`. Calling it again changes nothing."""
    AttentionInterface.register("fa_numba", attend)
    AttentionMaskInterface.register("fa_numba", create_mask)
    patches.apply()

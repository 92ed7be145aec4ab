"""Attention on PyTorch's tensors, with autograd."""

from fa_numba.integrations.torch.flex import flex_attention
from fa_numba.integrations.torch.functions import attention, attention_with_kvcache
from fa_numba.integrations.torch.merging import merge_attention
from fa_numba.integrations.torch.replacing import replace_sdpa
from fa_numba.integrations.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "attention_with_kvcache",
    "flex_attention",
    "merge_attention",
    "replace_sdpa",
    "scaled_dot_product_attention",
]

"""Attention on PyTorch's tensors, with autograd."""

from fa_numba.integrations.torch.functions import attention
from fa_numba.integrations.torch.sdpa import scaled_dot_product_attention

__all__ = ["attention", "scaled_dot_product_attention"]

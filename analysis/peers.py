"""PyTorch's attention with one back end pinned, and what the benchmarks say of a comparison with it."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from analysis.workloads import CUDNN, EFFICIENT, FLASH2

LARGEST_ERROR = 0.01  # relative; bfloat16 gives about 0.003
_BACKENDS = {
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    FLASH2: SDPBackend.FLASH_ATTENTION,
    EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(peer: str, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    """On arrays of (batch, token, head, feature)."""
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    with sdpa_kernel(_BACKENDS[peer]):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options).transpose(1, 2)


def setup() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"

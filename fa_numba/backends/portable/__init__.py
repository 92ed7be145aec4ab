"""FlashAttention in ordinary Numba CUDA, for any GPU and any dtype. Read `forward.py` first."""

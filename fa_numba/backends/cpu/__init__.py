"""FlashAttention's tiling in NumPy, for arrays on the host. Memory is linear in the length."""

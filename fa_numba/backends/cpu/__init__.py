"""FlashAttention for arrays on the host, as SIMD kernels on a pool of threads."""

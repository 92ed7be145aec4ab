"""FlashAttention in Python."""

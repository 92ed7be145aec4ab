"""Compares `attn_implementation="fa_numba"` with eager attention on every architecture of Transformers."""

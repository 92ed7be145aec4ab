"""`attn_implementation="fa_numba"` for Hugging Face Transformers."""

from fa_numba.integrations.transformers.registration import register

__all__ = ["register"]

"""Dropout's seed, as a tensor."""

from __future__ import annotations

import torch

from fa_numba.frontend.setting_checks import seed_bits


def random_seed(q: torch.Tensor) -> torch.Tensor:
    """Draws a seed on q's device. There it is new in each replay of a CUDA graph, and a checkpoint repeats it."""
    return torch.randint(2**62, (1,), device=q.device)


def given_seed(seed: int, q: torch.Tensor) -> torch.Tensor:
    """Returns the seed's 64 bits as an int64 on q's device."""
    signed = (seed_bits(seed) + 2**63) % 2**64 - 2**63
    return torch.full((1,), signed, dtype=torch.int64, device=q.device)

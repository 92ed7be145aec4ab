"""`flash_attn.layers.rotary`, in PyTorch's operations.

`cos` and `sin` are (positions, pairs). `seqlen_offsets` is the first token's position: an integer, or (batch,).
"""

from __future__ import annotations

from typing import Any

import torch

from fa_numba.integrations.flash_attn.arguments import heads_of
from fa_numba.integrations.flash_attn.rotary import rotated


def rotate_half(x: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """Turns each pair of features by a right angle."""
    zeros = x.new_zeros(x.shape[-1] // 2)
    return rotated(x, zeros, zeros + 1, interleaved)


def apply_rotary_emb_torch(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    """Takes a row of the tables for each token, and optionally for each sequence."""
    return rotated(x, cos[..., None, :], sin[..., None, :], interleaved)


def apply_rotary_emb(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Any = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """Rotates (batch, tokens, heads, head size), or with `cu_seqlens`, (tokens, heads, head size)."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have four axes, or three with cu_seqlens")
    positions, is_shared = torch.arange(x.shape[-3], device=x.device), isinstance(seqlen_offsets, int)
    longest = x.shape[-3] if cu_seqlens is None else max_seqlen
    if is_shared and longest is not None and not 0 <= seqlen_offsets <= len(cos) - longest:
        raise ValueError(f"cos has {len(cos)} positions, but there are {longest} tokens from {seqlen_offsets} on")
    if cu_seqlens is None:
        positions = positions + (seqlen_offsets if is_shared else seqlen_offsets[:, None])
    else:
        sequences = torch.bucketize(positions, cu_seqlens[1:-1].long(), right=True)
        shifts = (seqlen_offsets - cu_seqlens[:-1])[sequences]
        positions = torch.where(positions < cu_seqlens[-1], positions + shifts, 0)
    result = apply_rotary_emb_torch(x, cos[positions].detach(), sin[positions].detach(), interleaved)
    return _overwritten(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cos_k: torch.Tensor | None = None,
    sin_k: torch.Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Any = 0,
    num_heads_q: int | None = None,
) -> torch.Tensor:
    """Rotates the queries and the keys in place. `qkv` has five axes, or four with all the heads along the third."""
    q, k, v = heads_of(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwritten(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False, seqlen_offsets: Any = 0
) -> torch.Tensor:
    """Rotates the keys of (batch, tokens, 2, heads, head size) in place."""
    k, v = kv.unbind(2)
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwritten(kv, torch.stack([k, v], 2))


def _overwritten(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    try:
        return x.copy_(result)
    except RuntimeError:  # autograd refuses a leaf or a part of a split, which flash-attn writes behind its back
        x.detach().copy_(result)
        return result


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` features, and rotates in place. With `scale_base`, it is XPos."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ):
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.inv_freq = torch.nn.Buffer(self._compute_inv_freq(device), persistent=False)
        # Model code reads these by their names.
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = torch.empty(0)

    def _compute_inv_freq(self, device: Any = None) -> torch.Tensor:
        return 1 / self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)

    @torch.inference_mode(False)  # so that training can use the tables afterwards
    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        if seqlen <= self._seq_len_cached and (self._cos_cached.device, self._cos_cached.dtype) == (device, dtype):
            return
        frequencies: torch.Tensor = self.inv_freq
        if frequencies.dtype != torch.float32:  # the model was cast, which rounded them
            frequencies = self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles, growth = positions * frequencies.to(device), torch.ones_like(positions)
        if self.scale_base is not None:
            ratios = (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim + 0.4) / 1.4
            growth = ratios ** ((positions - seqlen // 2) / self.scale_base)
        self._seq_len_cached, tables = seqlen, (angles.cos(), angles.sin())
        self._cos_cached, self._sin_cached = ((table * growth).to(dtype) for table in tables)
        self._cos_k_cached, self._sin_k_cached = ((table / growth).to(dtype) for table in tables)

    def forward(
        self,
        qkv: torch.Tensor,
        kv: torch.Tensor | None = None,
        seqlen_offset: Any = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Returns `qkv`. With `kv`, `qkv` is q alone, and it returns both."""
        if max_seqlen is None:
            last_offset = seqlen_offset if isinstance(seqlen_offset, int) else int(seqlen_offset.max())
            max_seqlen = qkv.shape[1] + last_offset
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_q, of_k = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if self.scale_base is None:  # a subclass may then fill only the first pair
            of_k = of_q
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, inplace=True, seqlen_offsets=seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

"""The single passes in `flash_attn.flash_attn_interface`, which ring attention libraries call, on tensors.

A forward pass returns `(out, lse, an empty tensor, rng_state)`. A backward pass takes that state, fills `dq`, `dk` and
`dv`, and returns an empty tensor.
"""

from __future__ import annotations

from typing import Any

import torch

from fa_numba.integrations.flash_attn.arguments import as_flag, as_number, packing_options, refuse, score_options
from fa_numba.integrations.flash_attn.functions import attend, attend_to_pages
from fa_numba.integrations.torch import operators, passes
from fa_numba.integrations.torch.functions import split_options


def _flash_attn_forward(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Any,
    return_softmax: bool,
) -> tuple[Any, ...]:
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(q, k, v, options, dropout_p)


def _flash_attn_varlen_forward(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    return_softmax: bool = False,
    block_table: Any = None,
    leftpad_k: Any = None,
    seqused_k: Any = None,
    zero_tensors: bool = False,
) -> tuple[Any, ...]:
    refuse("use cache_leftpad in flash_attn_with_kvcache", leftpad_k=leftpad_k)
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    if block_table is None:
        return _forward(q, k, v, options | packing_options(cu_seqlens_q, cu_seqlens_k, None, seqused_k), dropout_p)
    options.update(cu_seqlens_q=cu_seqlens_q, page_table=block_table, cache_seqlens=seqused_k)
    return *attend_to_pages(q, k, v, options, cu_seqlens_k, dropout_p, True), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    softmax_lse: Any,
    dq: Any,
    dk: Any,
    dv: Any,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Any,
    deterministic: bool,
    rng_state: Any = None,
) -> Any:
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _backward((q, k, v, dout, out, softmax_lse), (dq, dk, dv), options, dropout_p, deterministic, rng_state)


def _flash_attn_varlen_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    softmax_lse: Any,
    dq: Any,
    dk: Any,
    dv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Any,
    deterministic: bool,
    rng_state: Any = None,
    zero_tensors: bool = False,
) -> Any:
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return _backward((q, k, v, dout, out, softmax_lse), (dq, dk, dv), options, dropout_p, deterministic, rng_state)


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward


def _forward(q: Any, k: Any, v: Any, options: dict[str, Any], dropout_p: float) -> tuple[Any, ...]:
    if not dropout_p:  # the generator then does not advance
        return *attend(q, k, v, options, return_attn_probs=True), q.new_zeros(2, dtype=torch.int64)
    state = torch.randint(2**62, (2,), device=q.device)
    return *attend(q, k, v, options | {"seed": state[:1]}, dropout_p, return_attn_probs=True), state


@torch.no_grad()
def _backward(
    inputs: tuple[Any, ...],
    into: tuple[Any, ...],
    options: dict[str, Any],
    dropout_p: Any,
    deterministic: Any,
    state: Any,
) -> Any:
    if dropout_p:
        if state is None:
            raise ValueError(f"dropout_p is {dropout_p}, so the backward pass needs the forward pass's rng_state")
        options.update(dropout_p=as_number(dropout_p), seed=state[:1])
    named = dict(zip(("q", "k", "v", "dout", "out", "lse"), inputs, strict=True))
    tensors, settings = split_options(named, options | {"deterministic": as_flag(deterministic)})
    gradients = (operators if operators.are_needed(tensors) else passes).backward(tensors, settings)
    for name, destination in zip(("dq", "dk", "dv"), into, strict=True):
        if destination is not None:
            destination.copy_(gradients[name])
    return tensors["lse"].new_empty(0)

"""The function that each attention layer of a model calls."""

from __future__ import annotations

from typing import Any

import torch

from fa_numba.integrations.torch import attention
from fa_numba.integrations.transformers import packed_calls, paged, paged_trial
from fa_numba.integrations.transformers.mask_options import MaskOptions, is_readable
from fa_numba.integrations.transformers.masks import LazyMask

_NOT_WITH_OFFSETS = ("bias", "mask", "mask_mod", "seqlens_k")
_DROP_OFFSETS = ("falcon", "nemotron", "stablelm")  # they give their layers `position_ids`, but no `cu_seq_lens_q`
_WRONGLY_MARKED_CAUSAL = ("BridgeTowerSelfAttention",)  # on image tokens; eager attention never reads the mark


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: LazyMask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, tokens, head size). Returns (batch, tokens, heads, head size), and no attention weights."""
    sinks, softcap = extras.get("s_aux", extras.get("sinks")), extras.get("softcap") or None
    if (trial := paged_trial.running_calls()) is not None:
        trial.append(paged_trial.LayerCall(module, key, attention_mask, extras))
        return query.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[3]), None
    if packed_calls.is_paged() or "write_index" in extras:
        return paged.attend(module, query, key, value, extras, scale=scaling, softcap=softcap, sinks=sinks), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # learned queries, which the batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    options, keys_in_use, is_per_sequence = _mask_options(module, q, k, attention_mask, extras.get("is_causal"))
    if (bias := extras.get("position_bias")) is not None:
        bias = bias if keys_in_use is None else bias[..., :keys_in_use]
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if "bias" in options and options["bias"].dtype != torch.float32:
        options["bias"] = options["bias"].to(q.dtype)
    if keys_in_use is not None:
        k, v = k[:, :keys_in_use], v[:, :keys_in_use]
    if extras.get("block_indices") is not None:
        raise _unsupported("selects blocks of keys")
    if extras.get("indices") is not None:
        selected = _selected_keys(extras["indices"], q, k)
        options["mask"] = selected & options["mask"] if "mask" in options else selected
    if extras.get("cu_seq_lens_q") is not None:
        options |= _collator_offsets(module, extras, q, k)
    if "cu_seqlens_q" not in options:
        if (ids := _sequence_ids_from_positions(module, q, k, extras.get("position_ids"))) is not None:
            _keep_apart(options, ids, ids)
        elif packed_calls.is_packed(getattr(module, "config", None)):
            raise _unsupported("is not given the cu_seq_lens_q that its model was given", "pad the batch")
    elif any(name in options for name in _NOT_WITH_OFFSETS):
        of_q, of_k = _sequence_ids(options.pop("cu_seqlens_q"), q), _sequence_ids(options.pop("cu_seqlens_k"), k)
        if is_per_sequence:
            _restart_positions(options, of_k)
        _keep_apart(options, of_q, of_k)
    options.update(scale=scaling, softcap=softcap, dropout_p=dropout or None)
    if "cu_seqlens_q" not in options:
        return _attend_with_sinks(q, k, v, sinks, options), None
    out = _attend_with_sinks(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sinks, options)
    return out.unflatten(0, q.shape[:2]), None


def _attend_with_sinks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    """Attends with no sinks, with one for each head, or with (batch, heads, queries, 1) of them."""
    if sinks is None or sinks.ndim != 4:
        return attention(q, k, v, sinks=sinks, **options)
    out, lse = attention(q, k, v, return_lse=True, **options)
    keys_share = torch.sigmoid(lse.mT - sinks.transpose(1, 2).reshape(q.shape[:-1]))  # of the softmax's denominator
    return (out * keys_share[..., None]).to(out.dtype)


def _mask_options(
    module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, mask: Any, is_causal: bool | None
) -> MaskOptions:
    """Returns the layer's mask as options of `attention`."""
    n_q, n_k = q.shape[1], k.shape[1]
    if mask is None:  # then the layer says whether it is causal, as it does for sdpa
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True) and type(module).__name__ not in _WRONGLY_MARKED_CAUSAL
        return MaskOptions({"causal": True, "align": "top_left"} if is_causal and n_q > 1 else {})
    if isinstance(mask, LazyMask):
        keywords = mask.options.keywords
        hides_nothing = not keywords.keys() - {"align"}
        if mask.matrix is None and (hides_nothing or mask.shape[2:] == (n_q, n_k)):
            # The layers of one model may be on several GPUs.
            return mask.options._replace(keywords=_moved(keywords, q.device))
        mask = mask.build()
    if mask.shape[-1] not in (1, n_k):
        raise _unsupported(f"has {n_k} keys, but a mask for {mask.shape[-1]}")
    return MaskOptions({"bias": mask} if mask.is_floating_point() else {"mask": mask.bool()})


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _moved(each, device) for name, each in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _selected_keys(indices: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """Turns a sparse model's (batch, queries, top k) indices of keys into a boolean mask. -1 selects no key."""
    if indices.shape[:-1] != q.shape[:2]:
        raise _unsupported(f"selects keys by indices of shape {tuple(indices.shape)}")
    n_k = k.shape[1]
    columns = torch.where((indices >= 0) & (indices < n_k), indices, n_k).long()
    selected = indices.new_zeros((*q.shape[:2], n_k + 1), dtype=torch.bool).scatter_(-1, columns, True)
    return selected[:, None, :, :n_k]


def _collator_offsets(
    module: torch.nn.Module, extras: dict[str, Any], q: torch.Tensor, k: torch.Tensor
) -> dict[str, Any]:
    """Returns the offsets from a collator that packs sequences, as options of `attention`."""
    of_q, of_k = extras["cu_seq_lens_q"], extras.get("cu_seq_lens_k")
    if of_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together; pass both")
    if extras.get("use_cache") and (extras.get("indices") is not None or _model_type(module) == "doge"):
        raise ValueError(
            "with a cache, this model may choose its keys across packed sequences, which "
            "attn_implementation='fa_numba' then keeps apart; pass use_cache=False"
        )
    # A model may drop queries or add keys, and still pass the offsets on. Checking waits for the GPU, so is kept rare.
    tokens = q.shape[0] * q.shape[1], k.shape[0] * k.shape[1]
    if tokens[0] != tokens[1] and (int(of_q[-1]), int(of_k[-1])) != tokens:
        raise _unsupported(f"has {tokens[0]} queries and {tokens[1]} keys, which cu_seq_lens_q and _k do not describe")
    return {"cu_seqlens_q": of_q, "cu_seqlens_k": of_k}


def _keep_apart(options: dict[str, Any], of_q: torch.Tensor, of_k: torch.Tensor) -> None:
    """Adds a `mask_mod` that keeps packed sequences apart, given the sequence of each query and of each key."""
    other = options.get("mask_mod")
    first_query = 0 if options.get("align") == "top_left" else of_k.shape[1] - of_q.shape[1]

    def mask_mod(b: Any, h: Any, p: Any, j: Any, q_offset: Any = 0, kv_offset: Any = 0) -> Any:
        together = of_q[b, p - first_query] == of_k[b, j]
        return together if other is None else together & other(b, h, p, j, q_offset, kv_offset)

    options["mask_mod"] = mask_mod


def _restart_positions(options: dict[str, Any], ids: torch.Tensor) -> None:
    """Makes the `mask_mod` count positions from the start of each packed sequence, as Llama 4's chunks must."""
    function, starts = options["mask_mod"], torch.searchsorted(ids, ids, out_int32=True)

    def mask_mod(b: Any, h: Any, p: Any, j: Any, q_offset: Any = 0, kv_offset: Any = 0) -> Any:
        return function(b, h, p - starts[b, p], j - starts[b, j], q_offset, kv_offset)

    options["mask_mod"] = mask_mod


def _sequence_ids_from_positions(
    module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, positions: torch.Tensor | None
) -> torch.Tensor | None:
    """Finds a collator's sequences for a model that drops its offsets. Each starts at position 0."""
    if _model_type(module) not in _DROP_OFFSETS or positions is None:
        return None
    if not (positions.shape == q.shape[:2] == k.shape[:2] and q.shape[0] == 1):
        return None
    ids = (positions == 0).cumsum(1, dtype=torch.int32).to(q.device)
    return None if is_readable(ids) and ids[0, 0] == ids[0, -1] else ids


def _sequence_ids(offsets: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    """Returns the number of each token's sequence, as (batch, tokens)."""
    tokens = torch.arange(packed.shape[0] * packed.shape[1], device=packed.device)
    return torch.bucketize(tokens, offsets.to(tokens), right=True, out_int32=True).view(packed.shape[:2])


def _model_type(module: torch.nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "model_type", None)


def _unsupported(reason: str, remedy: str = "use 'sdpa' or 'eager'") -> ValueError:
    return ValueError(f"attn_implementation='fa_numba' cannot run a layer that {reason}; {remedy}")

"""Translates flash-attn's arguments into ours."""

from __future__ import annotations

import sys
from typing import Any

import fa_numba


def is_tensor(array: Any) -> bool:
    """Whether this is a PyTorch tensor. It does not import PyTorch, which a user of CuPy may lack."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def library_of(q: Any) -> Any:
    """Returns the module whose `attention` and `attention_with_kvcache` take arrays like q."""
    if not is_tensor(q):
        return fa_numba
    import fa_numba.integrations.torch as on_tensors

    return on_tensors


def as_number(value: Any) -> Any:
    """Returns the Python number in a tensor or an array of one element, as flash-attn's bindings do."""
    return value.item() if hasattr(value, "item") else value


def as_flag(value: Any) -> Any:
    """Returns the truth value of a number or None, as flash-attn's bindings do. The core refuses anything else."""
    if value is True or value is False:
        return value
    value = as_number(value)
    return bool(value) if value is None or isinstance(value, int | float) else value


def score_options(scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Any) -> dict[str, Any]:
    """Returns our options on scores. None replaces a negative window side and a zero cap, which mean no limit."""
    sides = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not (isinstance(sides, (tuple, list)) and len(sides) == 2):
        raise TypeError(f"window_size must be a pair (left, right), with -1 for an open side, not {window_size!r}")
    left, right = sides
    if not (type(left) is type(right) is int and type(softcap) is float and scale is None):
        left, right, softcap, scale = map(as_number, (left, right, softcap, scale))
    window = None if left is None or left < 0 else left, None if right is None or right < 0 else right
    return {
        "scale": scale,
        "causal": as_flag(causal),
        "window": None if window == (None, None) else window,
        "softcap": softcap or None,
        "alibi_slopes": slopes.detach() if hasattr(slopes, "detach") else slopes,
    }


def packing_options(offsets_q: Any, offsets_k: Any, used_q: Any, used_k: Any) -> dict[str, Any]:
    """Returns our options for sequences of which only the first `used_q` and `used_k` tokens count, given tensors.

    Each packed sequence becomes three: its tokens in use, its other queries with no keys, and its other keys with no
    queries. Those others then reach no result, whatever they hold.
    """
    if offsets_q is None and offsets_k is None:
        return {"seqlens_q": used_q, "seqlens_k": used_k}
    if offsets_q is not None and offsets_k is not None and (used_q is not None or used_k is not None):
        torch = sys.modules["torch"]
        for name, used, offsets in (("seqused_q", used_q, offsets_q), ("seqused_k", used_k, offsets_k)):
            if used is not None and used.shape != (len(offsets) - 1,):
                raise ValueError(f"{name} has shape {tuple(used.shape)}; it must be ({len(offsets) - 1},): (batch,)")
        stops_q = offsets_q[1:] if used_q is None else offsets_q[:-1] + used_q
        stops_k = offsets_k[1:] if used_k is None else offsets_k[:-1] + used_k
        offsets_q = torch.cat([offsets_q[:1], torch.stack([stops_q, offsets_q[1:], offsets_q[1:]], 1).flatten()])
        offsets_k = torch.cat([offsets_k[:1], torch.stack([stops_k, stops_k, offsets_k[1:]], 1).flatten()])
    return {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k}


def refuse(remedy: str, **arguments: Any) -> None:
    """Raises if any of these arguments is given."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"fa_numba cannot honour {name}; {remedy}")


def heads_of(qkv: Any, num_heads_q: int | None) -> Any:
    """Returns q, k and v from a tensor that stacks them, or with `num_heads_q`, has all their heads on one axis."""
    if qkv.ndim != 4 or num_heads_q is None:
        return unstacked("qkv", qkv, axes=5)
    kv_heads = (qkv.shape[2] - num_heads_q) // 2
    return qkv.split([num_heads_q, kv_heads, kv_heads], 2)


def unstacked(name: str, stacked: Any, axes: int) -> Any:
    """Returns a view for each letter of `name`. A tensor uses `unbind`, whose backward pass is a single stack."""
    shape = tuple(getattr(stacked, "shape", ()))
    if len(shape) != axes or shape[-3] != len(name):
        wanted = f"({'batch, ' * (axes == 5)}tokens, {len(name)}, heads, head size)"
        raise ValueError(f"{name} has shape {shape}; it must be {wanted}")
    return stacked.unbind(-3) if is_tensor(stacked) else [stacked[..., part, :, :] for part in range(len(name))]

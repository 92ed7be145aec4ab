"""A drop-in replacement for PyTorch's `flex_attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest

from fa_numba.block_mask import BlockMask, is_block_side
from fa_numba.integrations.torch.functions import attention, check_tensor


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """A replacement for `torch.nn.attention.flex_attention.flex_attention`. Returns `out`, or a pair.

    The axes are (batch, heads, tokens, head size), and positions count from the first query and the first key. The
    functions may close over tensors, which get gradients. `block_mask` is PyTorch's `BlockMask`, or just a mask
    function. `kernel_options` tune PyTorch's kernels, and are ignored. The pair is `(out, lse)` with `return_lse`, and
    `(out, AuxOutput)` with `return_aux`, which may ask for `lse` alone.
    """
    if return_aux is not None:
        _check_request(return_aux, return_lse)
        return_lse = return_aux.lse
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, tokens, head size)")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")
    if key.shape[0] == value.shape[0] == 1:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    options: Any = {"layout": "bhsd", "align": "top_left", "scale": scale, "return_lse": return_lse}
    if hasattr(block_mask, "kv_num_blocks"):
        options |= _block_mask_options(block_mask, query, key)
    elif block_mask is not None and not callable(block_mask):
        raise TypeError(f"block_mask must be PyTorch's BlockMask or a mask function, not {type(block_mask).__name__}")
    else:
        options["mask_mod"] = block_mask
    result: Any = attention(query, key, value, score_mod=score_mod, **options)
    if return_aux is None:
        return result
    out, lse = result if return_lse else (result, None)
    return out, AuxOutput(lse=lse)


def _check_request(return_aux: Any, return_lse: bool) -> None:
    if not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux must be PyTorch's AuxRequest, not {type(return_aux).__name__}")
    if return_lse:
        raise ValueError("return_lse and return_aux ask for different results; pass return_aux=AuxRequest(lse=True)")
    if return_aux.max_scores:
        raise ValueError(
            "return_aux asks for max_scores, which the kernels do not store; lse is an upper bound on them"
        )


def _block_mask_options(mask: Any, query: torch.Tensor, key: torch.Tensor) -> dict[str, Any]:
    """Translates PyTorch's `BlockMask`. A full block is all visible, and a partial one where its function says so."""
    (rows, columns), lengths, function = mask.BLOCK_SIZE, (query.shape[2], key.shape[2]), mask.mask_mod
    if tuple(mask.seq_lengths) != lengths:
        raise ValueError(f"block_mask was made for {mask.seq_lengths} queries and keys, but there are {lengths}")
    count = -(-lengths[1] // columns)
    partial = _dense(mask.kv_num_blocks, mask.kv_indices, count)
    if mask.full_kv_num_blocks is None:
        full = torch.zeros_like(partial)
    else:
        full = _dense(mask.full_kv_num_blocks, mask.full_kv_indices, count)
    live = partial | full
    if live.shape[0] not in (1, query.shape[0]) or live.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"block_mask is for {tuple(live.shape[:2])} batch entries and heads, not {query.shape[:2]}")
    everywhere_full, everywhere_live = (grid.expand(*query.shape[:2], -1, -1) for grid in (full, live))

    def within_live_blocks(b: Any, h: Any, p: Any, j: Any) -> Any:
        return everywhere_full[b, h, p // rows, j // columns] | function(b, h, p, j)

    def anywhere(b: Any, h: Any, p: Any, j: Any) -> Any:
        return everywhere_live[b, h, p // rows, j // columns] & within_live_blocks(b, h, p, j)

    if not all(is_block_side(side) for side in (rows, columns)):
        return {"mask_mod": anywhere}
    return {"mask_mod": within_live_blocks, "block_mask": BlockMask(live, (rows, columns))}


def _dense(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    """Turns each row's list of blocks into a boolean grid of (batch, heads, query blocks, key blocks)."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    grid = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    grid.scatter_(-1, torch.where(is_listed, indices, columns).long(), True)
    return grid[..., :columns][(None,) * (4 - grid.ndim)]

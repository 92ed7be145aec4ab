"""`flash_attn.bert_padding`: converts between a padded batch and packed sequences. Unpadding waits for the GPU."""

from __future__ import annotations

from typing import Any

import torch


def index_first_axis(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(0, indices)


def index_first_axis_residual(tensor: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return index_first_axis(tensor, indices), tensor


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """Returns `first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[Any, ...]:
    """Returns the real tokens, their indices, the offsets, the longest length, and each sequence's tokens in use.

    The tokens of `unused_mask` are packed too, but are not in use.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[Any, ...]:
    """The first four results of `unpad_input`, where each row of the mask lists the lengths of that row's sequences."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _packed(padded: torch.Tensor, kept: torch.Tensor, lengths: torch.Tensor) -> tuple[Any, ...]:
    if padded.shape[:2] != kept.shape:
        raise ValueError(f"hidden_states has shape {tuple(padded.shape)}, but the mask has {tuple(kept.shape)}")
    indices, lengths = kept.flatten().nonzero()[:, 0], torch.nn.functional.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, int(lengths.max())


def rearrange(tensor: Any, pattern: str, **lengths: int) -> Any:
    """That of einops, which model code imports from this module."""
    import einops

    return einops.rearrange(tensor, pattern, **lengths)

"""Shrinks a model's default configuration until the model is tiny, going by the names of its fields."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from tools.transformers_sweep.overrides import ARGUMENTS, FIELDS

LAYERS, VOCABULARY = 4, 320
_DEPTH = re.compile(r"(\w+_)?(num_hidden_layers|num_layers|(en|de)coder_layers)|n_layers?|depth|layers|num_blocks")
_WIDTH = ("hidden_size", "d_model", "embed_dim", "n_embd", "dim", "hidden_dim")
_HEADS = re.compile(r"(\w+_)?(attention_heads|num_heads|n_heads?|num_key_value_heads|num_kv_heads)")
_SIZE = re.compile(
    r"(?!.*(head|rope|rotary|vocab|image|patch_size|window|kernel|codebook_size))\w*(size|dims?|width|d_model|n_embd)"
)
_LAYER_NUMBERS = re.compile(
    r"(?!no_rope_layers|\w*per_layer)\w*(_indexes|_indices|_idxs|_layers|_layer|_layer_ids|_layer_idx)"
)
# The most that a field may hold. Windows and selections are shorter than the input, so that they hide some keys.
_LIMITS = {
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|mlp_dim|moe_hidden_size|expert_dim)|d_ff|dff": 64,
    r"\w*lora_rank": 32,
    r"\w*(vocab_size\w*|group_vocab)": VOCABULARY,
    r"(?!.*(shared|per_tok))\w*(_experts|expert_num)": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts|moe_k": 2,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|max_window_layers": 2,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size|keep_window_size": 8,
    r"index_topk|indexer_budget|mamba_chunk_size": 16,
    r"max_position_embeddings": 4096,
    r"max_source_positions": 48,
}


def tiny_configs(kind: type[PreTrainedConfig]) -> Iterator[PreTrainedConfig]:
    """Yields a narrow, a shallow and the default configuration. A model whose sizes are tied needs a later one."""
    for is_narrow in (True, False):
        config = kind(**ARGUMENTS.get(kind.__name__, {}))
        parts = list(_parts(config))
        widths: dict[int, int] = {}
        token_ids: dict[int, int] = {}
        for part in parts:
            _cut_layers(part)
            if is_narrow:
                _cut_heads(part, widths)
        for part in parts:
            for name, value in _fields(part).items():
                _set(part, name, _shrunk(name, value, widths, token_ids))
            for name, value in FIELDS.get(type(part).__name__, {}).items():
                setattr(part, name, value)
        yield config
    yield kind(**ARGUMENTS.get(kind.__name__, {}))


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _parts(value)


def _fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns a copy, which stays the same while fields are set."""
    return dict(vars(config))


def _set(config: PreTrainedConfig, name: str, value: Any) -> None:
    if value is not vars(config)[name]:
        setattr(config, name, value)


def _cut_layers(config: PreTrainedConfig) -> None:
    """Keeps a few layers, and among them one of each kind."""
    for field, depth in _fields(config).items():
        if not (_DEPTH.fullmatch(field) and type(depth) is int and depth > LAYERS):
            continue
        _set(config, field, LAYERS)
        for name, value in _fields(config).items():
            is_list = isinstance(value, list | tuple)
            if is_list and len(value) == depth and not _LAYER_NUMBERS.fullmatch(name):
                kinds = [kind for number, kind in enumerate(value) if kind not in value[:number]]
                _set(config, name, type(value)((kinds * LAYERS)[:LAYERS]))
            elif is_list and _LAYER_NUMBERS.fullmatch(name) and all(type(number) is int for number in value):
                _set(config, name, type(value)(sorted({number * LAYERS // (depth + 1) for number in value})))


def _cut_heads(config: PreTrainedConfig, widths: dict[int, int]) -> None:
    """Keeps two heads of the default size, or four grouped ones. Notes the model's new width under its old one."""
    fields = {name: value for name, value in _fields(config).items() if type(value) is int}
    counts = {name: value for name, value in fields.items() if _HEADS.fullmatch(name) and "mamba" not in name}
    if not counts:
        return
    most = max(counts.values())
    heads = next((counts[name] for name in ("num_attention_heads", "num_heads") if name in counts), most)
    kept = min(heads, 2)
    for name, count in counts.items():
        is_grouped = re.search("key_value|kv", name) and count < heads
        _set(config, name, 1 if is_grouped else min(count, kept))
    for width in (fields[name] for name in _WIDTH if name in fields):
        is_split_among_heads = width % heads == 0 and fields.get("head_dim", width // heads) == width // heads
        widths.setdefault(width, width // heads * kept if is_split_among_heads else 64)


def _shrunk(name: str, value: Any, widths: dict[int, int], token_ids: dict[int, int]) -> Any:
    if name.endswith(("token_id", "token_index", "token_ids")):
        if isinstance(value, list):
            return [_shrunk(name, each, widths, token_ids) for each in value]
        if type(value) is int and value >= VOCABULARY:  # each gets a new id at the end of the vocabulary
            return token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))
    if type(value) is not int:
        return value
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(value, limit)
    return widths.get(value, value) if _SIZE.fullmatch(name) else value

"""Random inputs for a model, going by the names of its `forward`'s parameters."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from tools.transformers_sweep.overrides import INPUTS

BATCH, TOKENS, REAL_TOKENS = 2, 24, 15
_TEXT = {"input_ids", "decoder_input_ids"}
_LARGEST_IMAGE = 576
Inputs = dict[str, Any]


def candidate_inputs(model: PreTrainedModel) -> Iterator[Inputs]:
    """Yields sets of inputs that the model may accept, the fullest first."""
    parameters, config = inspect.signature(model.forward).parameters, model.config
    torch.manual_seed(0)
    if type(config).__name__ in INPUTS:
        yield INPUTS[type(config).__name__](config)
    tokens = torch.randint(3, 20, (BATCH, TOKENS))
    text = {name: tokens for name in ("input_ids", "decoder_input_ids") if name in parameters}
    yield from (text | media for media in _media(parameters, config))
    if text:
        yield text.copy()
    if text.pop("input_ids", None) is not None:
        yield from (text | media for media in _media(parameters, config))


def _field(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these fields in the configuration, or in one of its parts."""
    parts = [config, *(part for part in vars(config).values() if hasattr(part, "model_type"))]
    values = (vars(part).get(name) for part in parts for name in names)
    value = next((value for value in values if value is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def _media(parameters: Any, config: Any) -> Iterator[Inputs]:
    """Yields images, sound or embeddings in each of the layouts that models use."""
    width, channels = _field(config, "hidden_size", "d_model", default=64), _field(config, "num_channels", default=3)
    patch, side = _field(config, "patch_size", default=16), _field(config, "image_size", default=64)
    if grid := next((name for name in ("grid_thw", "image_grid_thw") if name in parameters), None):
        for frames in {_field(config, "temporal_patch_size", default=1), 1}:
            for shape in ((channels * frames * patch**2,), (channels, patch, patch)):
                yield {next(iter(parameters)): torch.randn(64, *shape), grid: torch.tensor([[1, 4, 4], [1, 6, 8]])}
    elif "pixel_values" in parameters or "pixel_values_videos" in parameters:
        name = "pixel_values" if "pixel_values" in parameters else "pixel_values_videos"
        for size in dict.fromkeys((4 * patch, min(side, _LARGEST_IMAGE), 320)):
            yield {name: torch.randn(BATCH, channels, size, size)}
            yield {name: torch.randn(1, _field(config, "num_frames", default=2), channels, size, size)}
    if "input_features" in parameters:
        bins = _field(
            config,
            "num_mel_bins",
            "feature_projection_input_dim",
            "input_feat_per_channel",
            "input_dim",
            "feature_size",
            default=80,
        )
        yield {"input_features": torch.randn(BATCH, 96, bins)}
        yield {"input_features": torch.randn(BATCH, bins, 2 * _field(config, "max_source_positions", default=48))}
    if "input_values" in parameters:
        yield {"input_values": torch.randn(BATCH, 7680)}
        yield {"input_values": torch.randn(BATCH, 1, 7680)}
    if "past_values" in parameters:
        steps = _field(config, "context_length", default=64)
        yield {"past_values": torch.randn(BATCH, steps, _field(config, "num_input_channels", default=1))}
        yield {"past_values": torch.randn(BATCH, steps)}
    if "input_ids" not in parameters and (name := next(iter(parameters), "")) in ("inputs_embeds", "hidden_states"):
        yield {name: torch.randn(BATCH, TOKENS, width)}


def without_padding(result: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    """Drops a result's padded positions, which may hold anything."""
    if (real := inputs.get("attention_mask")) is None or real.all():
        return result
    if result.ndim > 1 and len(result) == len(real) and result.shape[1] - real.shape[1] in (0, 1):
        return result[:, : real.shape[1]][real.bool()]  # a model may append a class token
    is_subsampled = result.ndim > 2 and ("input_features" in inputs or "input_values" in inputs)
    return result[:, : max(result.shape[1] // 2, 1)] if is_subsampled else result


def scenarios(model: PreTrainedModel, inputs: Inputs) -> dict[str, Inputs]:
    """Returns the inputs as they are, and padded and packed where the model takes that."""
    parameters, first = inspect.signature(model.forward).parameters, next(iter(inputs.values()))
    found = {"unpadded": inputs}
    sequence = next((inputs[name] for name in ("input_features", "input_values", "input_ids") if name in inputs), first)
    if "attention_mask" in parameters and sequence.ndim in (2, 3) and len(sequence) == BATCH:
        length = sequence.shape[1]
        real = (torch.arange(length) < torch.tensor([[length], [length * REAL_TOKENS // TOKENS]])).long()
        found["right padding"] = inputs | {"attention_mask": real}
        if inputs.keys() <= _TEXT:
            found["left padding"] = inputs | {"attention_mask": real.flip(1)}
    if "position_ids" in parameters and inputs.keys() == {"input_ids"}:
        positions = torch.cat([torch.arange(REAL_TOKENS), torch.arange(TOKENS - REAL_TOKENS)]).expand(BATCH, -1)
        found["packed"] = inputs | {"position_ids": positions, "use_cache": False}
        offsets = torch.tensor([0, REAL_TOKENS, TOKENS], dtype=torch.int32)
        flattened = {"input_ids": first[:1], "position_ids": positions[:1]}
        found["collator without offsets"] = flattened | {"attention_mask": torch.ones_like(first[:1])}
        found["collator"] = flattened | {f"cu_seq_lens_{axis}": offsets for axis in "qk"}
        found["collator"] |= {f"max_length_{axis}": REAL_TOKENS for axis in "qk"}
    if "input_ids" in inputs and not inputs.keys() <= _TEXT:
        text = scenarios(model, {name: inputs[name] for name in inputs if name in _TEXT})
        return text | {f"{name}, with media": given for name, given in found.items()}
    if "left padding" in found and "input_ids" in inputs and model.can_generate():
        found["generate"] = {name: found["left padding"][name] for name in ("input_ids", "attention_mask")}
        if "decoder_input_ids" in inputs:
            found["generate"]["decoder_start_token_id"] = 3
    return found

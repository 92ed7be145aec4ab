"""Runs the tiny language models of one architecture in continuous batching, and compares them with `generate`."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from fa_numba.integrations.transformers import register
from tools.transformers_sweep import compare
from tools.transformers_sweep.compare import Finding

NEW_TOKENS = 10
_TEXT = torch.randint(1, 99, (80,), generator=torch.Generator().manual_seed(0)).tolist()
# The third needs two steps, and the last starts with two of its pages. Only three run at a time.
PROMPTS = [_TEXT[:5], _TEXT[5:6], _TEXT[6:43], _TEXT[43:52], _TEXT[6:24] + _TEXT[60:63]]
_GREEDY: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1}


def generate_batch(model: Any, **settings: Any) -> list[Any]:
    """Returns each prompt's result from continuous batching."""
    page_size = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    usual = {page_size: 8, "num_blocks": 64, "max_batch_tokens": 24, "max_requests_per_batch": 3}
    results = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(**_GREEDY),
        transformers.ContinuousBatchingConfig(**usual | settings, return_logprobs=True),
        progress_bar=False,
    )
    return list(results.values())


def generate_each(model: Any) -> tuple[list[list[int]], torch.Tensor]:
    """Returns each prompt's new tokens from `generate`, and their log probabilities."""
    config = transformers.GenerationConfig(**_GREEDY, return_dict_in_generate=True, output_logits=True)
    prompts = [torch.tensor([prompt]) for prompt in PROMPTS]
    outputs = [model.generate(each, config, attention_mask=torch.ones_like(each)) for each in prompts]
    logprobs = torch.stack([torch.cat(output.logits).log_softmax(1).amax(1) for output in outputs])
    return [output.sequences[0, -NEW_TOKENS:].tolist() for output in outputs], logprobs


def check(modules: list[str]) -> list[Finding]:
    """Checks each of the modules' causal language models. Returns the findings, the worst first."""
    register()
    kinds = [kind for module in modules for classes in compare.classes_by_config(module) for kind in classes]
    findings = [_check_model(kind) for kind in kinds if kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))]
    return compare.worst_first(findings)


def _check_model(kind: Any) -> Finding:
    for eager, _ in compare.candidates([kind], []):
        try:
            _, expected = generate_each(eager)
        except Exception:
            continue
        return _compare(eager, expected)
    return Finding("not built", kind.__name__, "no tiny model runs `generate`")


def _compare(eager: Any, expected: torch.Tensor) -> Finding:
    name = type(eager).__name__
    try:
        found = _logprobs(compare.build(type(eager), eager.config, "fa_numba"))
    except Exception as ours:
        if compare.is_refusal(ours):
            return Finding("refused", name, compare.summary(ours))
        try:
            _logprobs(eager)
        except Exception as theirs:
            return Finding("not built", name, f"it fails with eager attention too: {compare.summary(theirs)}")
        return Finding("crashes", name, compare.summary(ours))
    error = compare.relative_error([found], [expected])
    return Finding("matches" if error <= compare.TOLERANCE else "wrong", name, f"{error:.0e}")


def _logprobs(model: Any) -> torch.Tensor:
    results = generate_batch(model)
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    return torch.tensor([result.logprobs for result in results]).view(len(PROMPTS), NEW_TOKENS)

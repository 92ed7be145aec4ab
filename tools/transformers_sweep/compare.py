"""Runs the tiny models of one architecture with our attention and with eager attention, and compares the results."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig, PreTrainedModel

from fa_numba.integrations.transformers import layer, register
from tools.transformers_sweep.configs import tiny_configs
from tools.transformers_sweep.inputs import Inputs, candidate_inputs, scenarios, without_padding

VERDICTS = ("wrong", "crashes", "refused", "matches", "never calls attention", "not built")  # the first found counts
TOLERANCE = 2e-4  # relative, in norm, in float32
_MOST_PARAMETERS = 60e6
_MAIN_RESULTS = ("logits", "last_hidden_state")
_PREFERRED_CLASSES = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "ForTextRecognition", "Model")
Results = list[torch.Tensor]


class Finding(NamedTuple):
    verdict: str
    model: str
    detail: str


def architectures() -> dict[str, list[str]]:
    """Returns the modules that use the attention interface, by their folder in `transformers.models`."""
    found: dict[str, list[str]] = {}
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if "ALL_ATTENTION_FUNCTIONS" in path.read_text("utf-8"):
            found.setdefault(path.parent.name, []).append(f"transformers.models.{path.parent.name}.{path.stem}")
    return found


def check(modules: list[str]) -> list[Finding]:
    """Checks one model for each of the modules' configuration classes. Returns the findings, the worst first."""
    register()
    return worst_first([_check_one_of(classes) for module in modules for classes in classes_by_config(module)])


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: VERDICTS.index(finding.verdict))


def classes_by_config(module_name: str) -> list[list[type[PreTrainedModel]]]:
    def preference(kind: type) -> tuple[list[bool], int]:
        return [not kind.__name__.endswith(ending) for ending in _PREFERRED_CLASSES], len(kind.__name__)

    groups: dict[type, list[type[PreTrainedModel]]] = {}
    members: list[tuple[str, Any]] = inspect.getmembers(importlib.import_module(module_name), inspect.isclass)
    for _, kind in members:
        is_model = issubclass(kind, PreTrainedModel) and kind.forward is not PreTrainedModel.forward
        if is_model and kind.__module__ == module_name and kind.config_class is not None:
            groups.setdefault(kind.config_class, []).append(kind)
    return [sorted(group, key=preference)[:3] for group in groups.values()]


def _check_one_of(classes: list[type[PreTrainedModel]]) -> Finding:
    """Checks the first of these models that runs with eager attention."""
    failures: list[Exception] = []
    for eager, inputs in candidates(classes, failures):
        try:
            _run(eager, "unpadded", inputs)
        except Exception as error:
            failures.append(error)
        else:
            return _compare(eager, inputs)
    reasons = dict.fromkeys(map(summary, failures))
    return Finding("not built", classes[0].__name__, " | ".join(reasons) or "it takes no input that is known here")


def candidates(classes: list[Any], failures: list[Exception]) -> Iterator[tuple[Any, Inputs]]:
    for kind in classes:
        try:
            for config in tiny_configs(kind.config_class):
                try:
                    eager = build(kind, config, "eager")
                except Exception as error:
                    failures.append(error)
                    continue
                yield from ((eager, inputs) for inputs in candidate_inputs(eager))
        except Exception as error:
            failures.append(error)


def build(kind: type[PreTrainedModel], config: PreTrainedConfig, implementation: str) -> PreTrainedModel:
    """Returns a model whose random weights are the same for every implementation."""
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    if implementation == "eager":
        with torch.device("meta"):
            size = kind._from_config(copy.deepcopy(config), **options).num_parameters()
        if size > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), **options).eval().requires_grad_(False)
    # The default weights give nearly equal scores, and some gates start at zero. Either would hide a fault.
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            is_matrix = weight.squeeze().ndim > 1
            weight.normal_(0, weight[0].numel() ** -0.5) if is_matrix else weight.add_(0.2 * torch.rand_like(weight))
    return model


def _compare(eager: PreTrainedModel, inputs: Inputs) -> Finding:
    name, step = type(eager).__name__, "building"
    errors: dict[str, float] = {}
    with mock.patch.object(layer, "attention", side_effect=layer.attention) as attention:
        try:
            ours = build(type(eager), eager.config, "fa_numba")
            for step, given in scenarios(eager, inputs).items():
                errors |= _errors(ours, eager, step, given)
        except Exception as error:
            verdict = "refused" if is_refusal(error) else "crashes"
            return Finding(verdict, name, f"{step}: {summary(error)}")
    detail = ", ".join(f"{scenario} {error:.0e}" for scenario, error in errors.items())
    if not all(error <= TOLERANCE for error in errors.values()):
        return Finding("wrong", name, detail)
    return Finding("matches" if attention.called else "never calls attention", name, detail)


def _errors(ours: PreTrainedModel, eager: PreTrainedModel, scenario: str, inputs: Inputs) -> dict[str, float]:
    """Returns our error under the scenario's name, or nothing if the model does not take these inputs."""
    try:
        expected = _run(eager, scenario, inputs)
    except Exception:
        return {}
    is_collated = scenario.startswith("collator")
    is_packed = is_collated or scenario == "packed"
    if is_packed and expected[0].shape[:2] != inputs["input_ids"].shape:
        return {}  # the model pools its tokens, so it takes one text in a row
    try:
        result = _run(ours, scenario, inputs)
    except ValueError as refusal:
        if is_packed and is_refusal(refusal):
            return {f"{scenario} (refused)": 0.0}
        raise
    # Eager attention lets a collator's texts see each other, so agreeing with it there would be wrong.
    error = torch.inf if is_collated else relative_error(result, expected)
    if error <= TOLERANCE:
        return {scenario: error}
    for name, run in _other_references(eager, scenario, inputs).items():
        with contextlib.suppress(Exception):
            if (other := relative_error(result, run())) <= TOLERANCE:
                return {f"{scenario} (against {name})": other}
    # In a deep model, or one that picks the top scores, float32's rounding alone can exceed the tolerance.
    if scenario == "unpadded":
        wide = {name: value.double() if value.is_floating_point() else value for name, value in inputs.items()}
        results = [_run(copy.deepcopy(model).double(), scenario, wide) for model in (ours, eager)]
        if (other := relative_error(*results)) <= TOLERANCE:
            return {f"{scenario} (in float64)": other}
    return {scenario: error}


def _other_references(eager: PreTrainedModel, scenario: str, inputs: Inputs) -> dict[str, Callable[[], Results]]:
    """Returns what else counts as right where eager attention on the same inputs is not."""
    # Eager attention gives a row with no key a mean of the values, which a convolution may spread to real tokens.
    # And a few models work only with sdpa's boolean masks.
    sdpa = {"sdpa": lambda: _run(build(type(eager), eager.config, "sdpa"), scenario, inputs)}
    if "position_ids" not in inputs or "input_ids" not in inputs:
        return sdpa
    tokens, positions = inputs["input_ids"], inputs["position_ids"]
    packed = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    cuts = (positions[0] == 0).nonzero()[1:, 0].tolist()
    texts = [
        {"input_ids": a, "position_ids": b}
        for a, b in zip(tokens.tensor_split(cuts, 1), positions.tensor_split(cuts, 1), strict=True)
    ]
    return {
        "each text alone": lambda: [torch.cat([_run(eager, "", text)[0] for text in texts], 1)],
        # In some models a recurrent layer or a convolution joins the texts, whatever attention does.
        "packed positions": lambda: _run(eager, "", packed),
        "a block-diagonal mask": lambda: _run_block_diagonal(eager, inputs),
    } | (sdpa if scenario == "packed" else {})


def _run_block_diagonal(eager: PreTrainedModel, inputs: Inputs) -> Results:
    """Runs a collator's inputs with a mask that keeps the texts apart added to every call of eager attention."""
    modeling = sys.modules[type(eager).__module__]
    attend, ids = modeling.eager_attention_forward, (inputs["position_ids"][:1] == 0).cumsum(1)
    apart = torch.where(ids.mT == ids, 0, -torch.inf)[None, None]

    def masked(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        return attend(module, query, key, value, apart if attention_mask is None else attention_mask + apart, **options)

    with mock.patch.object(modeling, "eager_attention_forward", masked):
        return _run(eager, "", inputs)


@torch.no_grad()
def _run(model: Any, scenario: str, inputs: Inputs) -> Results:
    """Returns the logits of the real tokens, or the model's other results if it has none."""
    torch.manual_seed(0)
    if scenario == "generate":
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
        output = model.generate(**inputs, max_new_tokens=3, **options).logits
    elif isinstance(output := model(**inputs), Mapping):
        others = {name: value for name, value in output.items() if "attentions" not in name}
        output = next((output[name] for name in _MAIN_RESULTS if name in output), others)
    results = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    results = [without_padding(result, inputs) for result in results]
    if not any(result.any() for result in results):
        raise ValueError("the model's results are all zero")
    return [result.nan_to_num(torch.nan, posinf=0, neginf=0).double() for result in results]


def relative_error(results: Results, expected: Results) -> float:
    pairs = zip(results, expected, strict=True)
    return float(torch.stack([(result - exact).norm() / exact.norm().clamp(1e-30) for result, exact in pairs]).max())


def is_refusal(error: Exception) -> bool:
    return "attn_implementation='fa_numba'" in str(error)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.160}"

"""A seeded sample of `tools.transformers_sweep`, and the architectures that have been wrong."""

import random

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from fa_numba.integrations.transformers import layer, paged
from tools.transformers_sweep import batching
from tools.transformers_sweep.compare import architectures, check

MODULES = architectures()
MUST_MATCH = ["bridgetower", "deepseek_v32", "deepseek_v4", "falcon", "gemma4", "inkling2", "nemotron_asr_streaming"]
MUST_MATCH += ["decision_transformer", "musicgen"]
SAMPLE = random.Random(0).sample(sorted(MODULES.keys() - MUST_MATCH), 6)


def worst_finding(name):
    if name not in MODULES:
        pytest.skip(f"{name} does not use the attention interface in this version of Transformers")
    return check(MODULES[name])[0]


@pytest.mark.parametrize("name", MUST_MATCH)
def test_an_architecture_matches(name):
    finding = worst_finding(name)
    assert finding.verdict == "matches", finding


@pytest.mark.parametrize("name", SAMPLE)
def test_no_architecture_is_wrong_or_crashes(name):
    finding = worst_finding(name)
    if finding.verdict in ("not built", "never calls attention"):
        pytest.skip(str(finding))
    assert finding.verdict in ("matches", "refused"), finding


@pytest.mark.parametrize("lost", ["window", "mask", "cu_seq_lens_q", "position_ids"])
def test_the_sweep_notices_a_lost_option(lost, monkeypatch):
    attention = layer.attention
    if lost == "cu_seq_lens_q":
        monkeypatch.setattr(layer, "_collator_offsets", lambda *_: {})
    elif lost == "position_ids":
        monkeypatch.setattr(layer, "_packing", lambda *_: None)
    else:
        monkeypatch.setattr(layer, "attention", lambda *qkv, **options: attention(*qkv, **options | {lost: None}))
    assert worst_finding("mistral").verdict == "wrong"


@pytest.mark.parametrize(
    ("name", "verdict", "detail"),
    [
        ("qwen3", "matches", ""),
        ("kosmos2_5", "refused", "does not take its positions from position_ids"),
        ("mllama", "refused", "does not use the attention interface"),
        ("zamba", "refused", "is of the type"),
    ],
)
def test_continuous_batching_matches_or_refuses(name, verdict, detail):
    finding = batching.check(MODULES[name])[0]
    assert finding.verdict == verdict and detail in finding.detail, finding


def test_the_sweep_of_continuous_batching_notices_a_lost_mask(monkeypatch):
    attention = paged.attention
    monkeypatch.setattr(paged, "attention", lambda *qkv, **options: attention(*qkv, **options | {"causal": False}))
    assert batching.check(MODULES["qwen3"])[0].verdict == "wrong"


def test_moshi_matches_or_refuses_a_collators_offsets():
    """In Transformers 5.17 they never reach its attention."""
    assert worst_finding("moshi").verdict == "matches"


def test_deepseek_v4_refuses_packed_sequences():
    """Its compressed keys would mix them, as they do under eager attention."""
    assert "collator without offsets (refused)" in worst_finding("deepseek_v4").detail


def test_git_is_refused_as_it_is_built():
    finding = worst_finding("git")
    assert finding.verdict == "refused" and "computes attention itself" in finding.detail

"""Transformers' continuous batching with attn_implementation="fa_numba", against plain `generate`."""

import pytest

from tests.integrations.places import gpu_only, torch

transformers = pytest.importorskip("transformers")

from fa_numba.integrations.transformers import layer, paged, paged_trial  # noqa: E402
from tests.integrations.tiny_models import small  # noqa: E402
from tools.transformers_sweep.batching import NEW_TOKENS, PROMPTS, generate_batch, generate_each  # noqa: E402


def assert_same_as_generate(results, eager):
    tokens, logprobs = generate_each(eager)
    assert [result.error for result in results] == [None] * len(PROMPTS)
    assert [result.generated_tokens for result in results] == tokens
    torch.testing.assert_close(torch.tensor([result.logprobs for result in results]), logprobs, rtol=0, atol=1e-4)


@pytest.fixture
def in_place(monkeypatch):
    """The keys' cache of each call that reads pages in place."""
    seen, attend = [], paged.attention_with_kvcache
    monkeypatch.setattr(
        paged, "attention_with_kvcache", lambda *a, **options: seen.append(a[1]) or attend(*a, **options)
    )
    return seen


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_the_tokens_are_those_of_generate(name, in_place):
    """The last three have sliding windows, whose cache has no page table."""
    model = small(name, "fa_numba")
    assert_same_as_generate(generate_batch(model), small(name, "eager"))
    assert model.config._attn_implementation == "fa_numba"
    assert bool(in_place) == (name == "llama")
    assert all(pages.shape[0] >= 64 and pages.shape[1] == 8 for pages in in_place)


def test_sequences_that_outgrow_the_page_table():
    assert_same_as_generate(
        generate_batch(small("llama", "fa_numba"), max_blocks_per_request=4), small("llama", "eager")
    )


@pytest.mark.wide
def test_padded_and_compiled_steps(in_place):
    """Compiling pads the batch, as CUDA graphs do."""
    torch.compiler.reset()
    compiling = transformers.CompileConfig(fullgraph=False, dynamic=True, backend="eager", mode=None)
    settings = {"decode_compile_config": compiling, "q_padding_interval_size": 8, "kv_padding_interval_size": 32}
    ours, eager = (small("llama", implementation, num_hidden_layers=1) for implementation in ("fa_numba", "eager"))
    assert_same_as_generate(generate_batch(ours, max_requests_per_batch=4, **settings), eager)
    assert in_place


def test_other_implementations_are_left_alone(in_place):
    assert_same_as_generate(generate_batch(small("llama", "eager")), small("llama", "eager"))
    assert not in_place


def test_a_layer_that_is_not_given_the_pages_is_refused():
    """StableLM drops its layers' keywords. Transformers reports an error in a step with each request."""
    results = generate_batch(small("stablelm", "fa_numba"))
    assert results and all("is not given the paged cache" in result.error for result in results)


@pytest.mark.parametrize(
    ("name", "changes", "fault"),
    [
        ("diffllama", {"num_key_value_heads": 2}, "attends twice"),
        ("moshi", {}, "has one window in its mask and another in its cache"),
        ("llama", {"is_causal": False}, "has a mask or a bias of its own"),
        ("doge", {}, "has a mask or a bias of its own"),
        ("llama4_text", {}, "is of the type 'chunked_attention'"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "is of the type 'conv'"),
        ("bart", {}, "does not take its positions from position_ids"),
    ],
)
def test_a_model_that_would_differ_from_generate_is_refused(name, changes, fault):
    with pytest.raises(ValueError, match=fault):
        generate_batch(small(name, "fa_numba", **changes))


def test_the_trial_takes_no_dropout_and_leaves_each_module_in_its_mode():
    model = small("gpt2", "fa_numba", embd_pdrop=0.5).train()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    paged_trial.check(model)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.skipif(not paged.UPDATE_TAKES_EXTRAS, reason="in this version of Transformers, attention stores the keys")
def test_values_that_change_after_they_are_stored_need_gathering(monkeypatch):
    def doubled(attend):
        return lambda module, q, k, v, *rest, **options: attend(module, q, k, 2 * v, *rest, **options)

    llama = transformers.models.llama.modeling_llama
    monkeypatch.setattr(llama, "eager_attention_forward", doubled(llama.eager_attention_forward))
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fa_numba", doubled(layer.attend))
    model = small("llama", "fa_numba")
    assert all("pass max_blocks_per_request=0" in result.error for result in generate_batch(model))
    assert_same_as_generate(generate_batch(model, max_blocks_per_request=0), small("llama", "eager"))


@gpu_only
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_float16_on_a_gpu(place, name, graphs, in_place):
    """Rounding may break a near tie either way, so eager attention is given our text, and not asked for its own."""
    ours, eager = (small(name, implementation).to(place).half() for implementation in ("fa_numba", "eager"))
    results = generate_batch(ours, use_cuda_graph=graphs, use_async_batching=graphs, max_requests_per_batch=4)
    assert [result.error for result in results] == [None] * len(PROMPTS)
    assert bool(in_place) == (name == "llama")

    def logprobs(model):
        texts = [prompt + result.generated_tokens[:-1] for prompt, result in zip(PROMPTS, results, strict=True)]
        logits = [model(torch.tensor([text], device=place)).logits[0, -NEW_TOKENS:] for text in texts]
        return torch.cat(logits).detach().float().log_softmax(1).cpu()

    baseline, exact = logprobs(eager), logprobs(eager.float())
    tokens = torch.tensor([token for result in results for token in result.generated_tokens])
    own = torch.tensor([logprob for result in results for logprob in result.logprobs])
    chosen, allowed = exact.gather(1, tokens[:, None])[:, 0], 2 * (baseline - exact).abs().max()
    assert (own - chosen).abs().max() <= allowed and (exact.amax(1) - chosen).max() <= allowed

"""A Llama-shaped model of Transformers', with our attention and with `sdpa`. Its weights are random."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis.bench.cases import Case, Record
from analysis.bench.timing import host_microseconds
from fa_numba.integrations import torch as ours
from fa_numba.integrations.flash_attn import flash_attn_func

IMPLEMENTATIONS = ("fa_numba", "sdpa")
# PyTorch prefers cuDNN on an H100, and cuDNN builds a plan for each new length. These back ends need none.
_PINNED, _PINNED_BACKENDS = "sdpa without cuDNN", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Setup(NamedTuple):
    """By default, four of Llama 3 8B's layers, and Llama 2's vocabulary."""

    heads: int = 32
    layers: int = 4
    vocabulary: int = 32000
    tokens: int = 8192
    steps: int = 22
    new_tokens: int = 16
    device: str = "cuda"

    def model(self, implementation: str) -> Any:
        import transformers  # slow, and the rehearsals do not need it

        from fa_numba.integrations.transformers import register

        register()
        config = transformers.AutoConfig.for_model(
            "llama",
            hidden_size=128 * self.heads,
            intermediate_size=448 * self.heads,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 4,
            num_hidden_layers=self.layers,
            vocab_size=self.vocabulary,
            max_position_embeddings=2 * self.tokens,
            pad_token_id=0,
            eos_token_id=None,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            return transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=implementation, dtype=torch.bfloat16
            )

    def text(self, batch: int, tokens: int, seed: int = 0) -> torch.Tensor:
        """Tokens with a skewed distribution, which gives the model something to learn."""
        uniform = torch.rand(batch, tokens, generator=torch.Generator().manual_seed(seed))
        return (self.vocabulary**uniform).long().clamp(max=self.vocabulary - 1).to(self.device)


def training(setup: Setup, record: Record) -> None:
    """Two copies of one model take turns at the same batches, in alternating order, so neither gets a cooler card."""
    models = {name: setup.model(name).train() for name in IMPLEMENTATIONS}
    optimisers = {name: torch.optim.AdamW(model.parameters(), 5e-5, fused=True) for name, model in models.items()}

    def step(name: str, text: torch.Tensor) -> float:
        loss = models[name](text, labels=text, use_cache=False).loss
        loss.backward()
        optimisers[name].step()
        optimisers[name].zero_grad()
        return loss.item()

    times, losses, peaks = ({name: [] for name in IMPLEMENTATIONS} for _ in range(3))  # type: ignore[var-annotated]
    for number in range(setup.steps):
        text = setup.text(1, setup.tokens, number)
        for name in _in_turn(number):
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            seconds, loss = _timed(partial(step, name, text))
            times[name].append(1e3 * seconds)
            losses[name].append(loss)
            peaks[name].append((torch.cuda.max_memory_allocated() - held) / 2**20)
    warm = slice(2, None)  # the first steps compile, and allocate the optimiser's state
    ratios = [sdpa / own for own, sdpa in zip(*times.values(), strict=True)][warm]
    gaps = [abs(own - sdpa) / sdpa for own, sdpa in zip(*losses.values(), strict=True)]
    record.check("the loss", torch.tensor(gaps).max())
    add = partial(record.add, f"Training on {setup.tokens:,} tokens, with AdamW", peers=["sdpa"])
    add({name: statistics.median(own[warm]) for name, own in times.items()}, row="A step, ms")
    peak = ", ".join(f"{max(own[warm]):,.0f} with `{name}`" for name, own in peaks.items())
    loss = ", ".join(f"from {own[0]:.4f} to {own[-1]:.4f} with `{name}`" for name, own in losses.items())
    quartiles = "{:.3f}, {:.3f} and {:.3f}".format(*statistics.quantiles(ratios))
    record.notes += [
        f"Step by step, the quartiles of `sdpa`'s time over ours are {quartiles}.",
        f"A step's peak above weights and optimiser state, in MiB, is {peak}.",
        f"In {setup.steps} steps the loss goes {loss}; the two never differ by more than {max(gaps):.3%}.",
    ]


def generation(setup: Setup, batch: int, tokens: int, record: Record) -> None:
    """Greedy, with the default cache. The first run meets each length for the first time, and later runs again."""
    model, text = setup.model("sdpa").eval(), setup.text(batch, tokens)
    real = (torch.arange(tokens) >= torch.arange(batch)[:, None] * (tokens // 16)).long().to(setup.device)
    generate = partial(model.generate, text * real, attention_mask=real, do_sample=False)
    prefills, totals = ({name: [] for name in (*IMPLEMENTATIONS, _PINNED)} for _ in range(2))  # type: ignore[var-annotated]
    for turn in range(4):
        for name in _in_turn(turn, _PINNED):
            model.set_attn_implementation(name.split()[0])
            with sdpa_kernel(_PINNED_BACKENDS) if name == _PINNED else nullcontext():
                if not turn:
                    generate(max_new_tokens=2)  # compiles
                prefills[name].append(1e3 * _timed(partial(generate, max_new_tokens=1))[0])
                totals[name].append(1e3 * _timed(partial(generate, max_new_tokens=1 + setup.new_tokens))[0])
    add = partial(record.add, peers=[_PINNED, "sdpa"])
    add("Prefill, ms", prefill := {name: statistics.median(own) for name, own in prefills.items()})
    for length, turns in (("not seen before", slice(1)), ("seen before", slice(1, None))):
        decoding = {
            name: (statistics.median(own[turns]) - prefill[name]) / setup.new_tokens for name, own in totals.items()
        }
        add(f"A token at a length {length}, ms", decoding)


def host(setup: Setup, record: Record) -> None:
    """Host times of a repeated call. The inputs are small enough for the GPU to keep up, and lie as a model's do."""
    add = partial(record.add, "µs on the host", peers=["sdpa"])
    for tracked in (False, True):
        inputs = torch.randn(3, 5, 128, setup.heads, 128, device=setup.device, dtype=torch.bfloat16)
        q, k, v = (tensor.requires_grad_(tracked) for tensor in inputs.unbind())
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        calls = {
            "fa_numba": partial(ours.scaled_dot_product_attention, *heads_first, is_causal=True),
            "attention": partial(ours.attention, q, k, v, causal=True),
            "flash_attn_func": partial(flash_attn_func, q, k, v, causal=True),
            "the operator": partial(torch.ops.fa_numba.attention.default, q, k, v, causal=True),
            "sdpa": partial(torch.nn.functional.scaled_dot_product_attention, *heads_first, is_causal=True),
        }
        label = f"A warm causal call{', recording for autograd' * tracked}"
        add({name: host_microseconds(call) for name, call in calls.items()}, row=label)
    backwards = {
        name: partial(torch.autograd.grad, calls[name](), heads_first, heads_first[0].detach(), retain_graph=True)
        for name in IMPLEMENTATIONS
    }
    label = "Its backward pass, with autograd's own work"
    add({name: host_microseconds(call, calls=50) for name, call in backwards.items()}, row=label)


def _rehearse(setup: Setup, queries: int, padded: bool, tracked: bool, record: Record) -> None:
    zeros = partial(torch.zeros, device=setup.device, dtype=torch.bfloat16, requires_grad=tracked)
    q, k = zeros(1, queries, setup.heads, 128), zeros(1, setup.tokens, setup.heads // 4, 128)
    mask = torch.ones(setup.tokens, device=setup.device, dtype=torch.bool) if padded else None
    out = ours.attention(q, k, k, causal=True, mask=mask)
    if tracked:
        out.backward(out.detach())


def _in_turn(number: int, *others: str) -> tuple[str, ...]:
    """The implementations, in an order that alternates."""
    return (*IMPLEMENTATIONS, *others)[:: -1 if number % 2 else 1]


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = run()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def suites(setup: Setup) -> dict[str, list[Case]]:
    def generating(batch: int, tokens: int) -> Case:
        name = f"{batch} x {tokens:,} tokens{', padded on the left' * (batch > 1)}"
        rehearsals = [partial(_rehearse, setup, queries, batch > 1, False) for queries in (1, setup.tokens)]
        return Case(name, partial(generation, setup, batch, tokens), rehearsals)

    rehearse_training = partial(_rehearse, setup, setup.tokens, False, True)
    return {
        "model-host": [Case("host", partial(host, setup), [partial(host, setup)])],
        "model-training": [Case("training", partial(training, setup), [rehearse_training])],
        "model-generation": [generating(1, setup.tokens), generating(8, setup.tokens // 4)],
    }


SUITES = suites(Setup())

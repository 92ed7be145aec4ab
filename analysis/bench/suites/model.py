"""A Llama-shaped model of Transformers', with our attention and with `sdpa`. Its weights are random."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis.bench.cases import Case, Record
from analysis.bench.timing import Call, Clock, host_turn, milliseconds
from fa_numba.integrations.transformers import register

_OURS, _SDPA = "fa_numba", "sdpa"
_CLOCK = Clock(host_turn, rest=0, most_repeats=1, slow=math.inf)  # every call ends by reading a result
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
    """Two copies of one model take turns at the same batches."""
    texts = [setup.text(1, setup.tokens, number) for number in range(setup.steps)]
    losses: dict[str, list[float]] = {_OURS: [], _SDPA: []}

    def step(name: str, model: Any, optimiser: Any) -> None:
        text = texts[len(losses[name])]
        loss = model(text, labels=text, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses[name].append(loss.item())

    steps, peaks = dict[str, Call](), {}
    for name in losses:
        model = setup.model(name).train()
        steps[name] = partial(step, name, model, torch.optim.AdamW(model.parameters(), 5e-5, fused=True))
        steps[name]()  # compiles, and allocates the optimiser's state
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        steps[name]()
        peaks[name] = (torch.cuda.max_memory_allocated() - held) / 2**20
    times = milliseconds(steps, setup.steps - 3, _CLOCK)
    record.add(f"Training on {setup.tokens:,} tokens, with AdamW; ms", times, [_SDPA], row="A step")
    record.add("Above weights and optimiser state, MiB", peaks, row="A step's peak")
    own, theirs = map(torch.tensor, losses.values())
    record.check("the loss", ((own - theirs).abs() / theirs).max())
    record.notes.append(
        f"In {len(own)} steps the loss falls from {own[0]:.4f} to {own[-1]:.4f}, and `sdpa`'s to {theirs[-1]:.4f}."
    )


def generation(setup: Setup, batch: int, tokens: int, record: Record) -> None:
    """Greedy, with the default cache. The first run meets each length for the first time, and later runs again."""
    models = {name: setup.model(name.split()[0]).eval() for name in (_OURS, _SDPA, _PINNED)}
    real = (torch.arange(tokens) >= torch.arange(batch)[:, None] * (tokens // 16)).long().to(setup.device)
    text = setup.text(batch, tokens) * real

    def generate(name: str, count: int) -> None:
        with sdpa_kernel(_PINNED_BACKENDS) if name == _PINNED else nullcontext():
            models[name].generate(text, attention_mask=real, do_sample=False, max_new_tokens=count)[0, -1].item()

    for name in models:
        generate(name, 2)  # compiles
    prefill = record.time({name: partial(generate, name, 1) for name in models}, clock=_CLOCK)
    record.add("Prefill, ms", prefill, [_PINNED, _SDPA])
    runs = {name: partial(generate, name, 1 + setup.new_tokens) for name in models}
    first = {name: host_turn(run) for name, run in runs.items()}
    for length, totals in (("not seen before", first), ("seen before", record.time(runs, clock=_CLOCK))):
        decoding = {name: (ms - prefill[name]) / setup.new_tokens for name, ms in totals.items()}
        record.add(f"A token at a length {length}, ms", decoding, [_PINNED, _SDPA])


_FULL, _REHEARSAL = Setup(), Setup(layers=1, steps=4, new_tokens=1)
_PROMPTS = {"1 x 8,192 tokens": (1, 8192), "8 x 2,048 tokens, padded on the left": (8, 2048)}
SUITES = {
    "model-training": [Case("training", partial(training, _FULL), partial(training, _REHEARSAL))],
    "model-generation": [
        Case(name, partial(generation, _FULL, *sizes), partial(generation, _REHEARSAL, *sizes))
        for name, sizes in _PROMPTS.items()
    ],
}

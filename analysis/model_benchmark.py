"""A Llama-shaped model with our attention and with `sdpa`: `python -m analysis.model_benchmark`.

It needs a GPU, PyTorch and Transformers. The weights are random, so it needs no network.
"""

from __future__ import annotations

import json
import statistics
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer

from analysis.timing import host_microseconds
from fa_numba.integrations import torch as ours
from fa_numba.integrations.transformers import register

IMPLEMENTATIONS = ("fa_numba", "sdpa")
Figures = dict[str, dict[str, Any]]  # by what was measured, and then by implementation


class Setup(NamedTuple):
    """By default, four of Llama 3 8B's layers, and Llama 2's vocabulary."""

    heads: int = 32
    layers: int = 4
    vocabulary: int = 32000
    tokens: int = 8192
    steps: int = 16
    new_tokens: int = 32
    device: str = "cuda"

    def model(self, implementation: str) -> Any:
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


def training(setup: Setup) -> Figures:
    """Two copies of one model take turns at the same batches, in alternating order, so both meet the card as warm."""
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
            losses[name].append(round(loss, 4))
            peaks[name].append((torch.cuda.max_memory_allocated() - held) / 2**20)
    warm = slice(2, None)  # the first steps compile, and allocate the optimiser's state
    gaps = [abs(a - b) / b for a, b in zip(*losses.values(), strict=True)]
    return {
        "training step, ms": {name: statistics.median(own[warm]) for name, own in times.items()},
        "its peak above weights and optimiser state, MiB": {name: max(own[warm]) for name, own in peaks.items()},
        "loss at each step": losses,
        "largest relative gap in the loss": {"between them": max(gaps)},
    }


def generation(setup: Setup) -> Figures:
    """Greedy, with the default cache. The first run meets each length anew, and later ones find plans for them all."""
    model, figures = setup.model("sdpa").eval(), {}
    for batch, tokens in ((1, setup.tokens), (8, setup.tokens // 4)):
        text = setup.text(batch, tokens)
        real = (torch.arange(tokens) >= torch.arange(batch)[:, None] * (tokens // 16)).long().to(setup.device)
        generate = partial(model.generate, text * real, attention_mask=real, do_sample=False)
        prefills, totals = ({name: [] for name in IMPLEMENTATIONS} for _ in range(2))  # type: ignore[var-annotated]
        for turn in range(4):
            for name in _in_turn(turn):
                model.set_attn_implementation(name)
                if not turn:
                    generate(max_new_tokens=2)  # compiles
                prefills[name].append(1e3 * _timed(partial(generate, max_new_tokens=1))[0])
                totals[name].append(1e3 * _timed(partial(generate, max_new_tokens=1 + setup.new_tokens))[0])
        label = f"{batch} x {tokens} tokens{', padded on the left' * (batch > 1)}"
        prefill = figures[f"{label}: prefill, ms"] = {name: statistics.median(own) for name, own in prefills.items()}
        for run, turns in (("first run", slice(1)), ("later runs", slice(1, None))):
            figures[f"{label}: ms a token, {run}"] = {
                name: (statistics.median(own[turns]) - prefill[name]) / setup.new_tokens for name, own in totals.items()
            }
    return figures


def host(setup: Setup) -> Figures:
    """On inputs so small that the GPU keeps up."""
    theirs, figures = torch.nn.functional.scaled_dot_product_attention, {}
    for tracked in (False, True):
        q, k, v = (
            torch.randn(1, 4, 128, 128, device=setup.device, dtype=torch.bfloat16, requires_grad=tracked) for _ in "qkv"
        )
        calls = {
            "fa_numba": partial(ours.attention, q, k, v, layout="bhsd", causal=True),
            "fa_numba, as scaled_dot_product_attention": partial(
                ours.scaled_dot_product_attention, q, k, v, is_causal=True
            ),
            "sdpa": partial(theirs, q, k, v, is_causal=True),
        }
        label = f"a warm causal call{', recording for autograd' * tracked}, µs on the host"
        figures[label] = {name: host_microseconds(call) for name, call in calls.items()}
    backwards = {
        name: partial(torch.autograd.grad, calls[name](), (q, k, v), q.detach(), retain_graph=True)
        for name in IMPLEMENTATIONS
    }
    label = "its backward pass with autograd's own work, µs on the host"
    return figures | {label: {name: host_microseconds(call, calls=50) for name, call in backwards.items()}}


PARTS = {part.__name__: part for part in (host, training, generation)}


def measure(setup: Setup, parts: list[str]) -> tuple[Figures, list[str]]:
    """The figures, which are also printed as they come, and the parts that failed."""
    register()
    figures: Figures = {}
    failed = []
    for part in parts:
        try:
            seconds, found = _timed(partial(PARTS[part], setup))
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            failed.append(part)
            continue
        figures |= found
        print(f"## {part} ({seconds:.0f} s)")
        for label, values in found.items():
            shown = (f"{name} {value if isinstance(value, list) else f'{value:.5g}'}" for name, value in values.items())
            print(f"- {label}: {'; '.join(shown)}", flush=True)
    return figures, failed


def _in_turn(number: int) -> tuple[str, ...]:
    return IMPLEMENTATIONS[:: -1 if number % 2 else 1]


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = run()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}. By default, all.")] = None,
    output: Annotated[Path, typer.Option(help="The folder for model.json.")] = Path("benchmark-results"),
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    setup = Setup()
    machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Transformers {transformers.__version__}"
    print(f"{machine}\n{setup}", flush=True)
    figures, failed = measure(setup, parts or list(PARTS))
    output.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine, "setup": setup._asdict(), "figures": figures, "failed": failed}
    (output / "model.json").write_text(json.dumps(results, indent=1))
    if failed:
        raise SystemExit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    typer.run(main)

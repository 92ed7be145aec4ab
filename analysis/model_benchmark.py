"""A Llama-shaped model with our attention and with `sdpa`: `python -m analysis.model_benchmark`.

It needs a GPU, PyTorch and Transformers. The weights are random, so it needs no network.
"""

from __future__ import annotations

import json
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis.timing import host_microseconds
from fa_numba.integrations import torch as ours
from fa_numba.integrations.flash_attn import flash_attn_func

IMPLEMENTATIONS = ("fa_numba", "sdpa")
# PyTorch prefers cuDNN on an H100, and cuDNN builds a plan for each new length. These back ends need none.
_PINNED, _PINNED_BACKENDS = "sdpa without cuDNN", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
Figures = Iterator[tuple[str, dict[str, Any]]]  # what was measured, and its value for each implementation
_QUARTILES = ("lower quartile", "median", "upper quartile")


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
            losses[name].append(round(loss, 4))
            peaks[name].append((torch.cuda.max_memory_allocated() - held) / 2**20)
    warm = slice(2, None)  # the first steps compile, and allocate the optimiser's state
    ratios = [sdpa / own for own, sdpa in zip(*times.values(), strict=True)][warm]
    gaps = [abs(own - sdpa) / sdpa for own, sdpa in zip(*losses.values(), strict=True)]
    yield "training step, ms", {name: statistics.median(own[warm]) for name, own in times.items()}
    yield "sdpa's time over ours, step by step", dict(zip(_QUARTILES, statistics.quantiles(ratios), strict=True))
    yield "its peak above weights and optimiser state, MiB", {name: max(own[warm]) for name, own in peaks.items()}
    yield "loss at each step", losses
    yield "relative gap in the loss", {"median": statistics.median(gaps), "largest": max(gaps)}


def generation(setup: Setup) -> Figures:
    """Greedy, with the default cache. The first run meets each length for the first time, and later runs again."""
    model = setup.model("sdpa").eval()
    for batch, tokens in ((1, setup.tokens), (8, setup.tokens // 4)):
        text = setup.text(batch, tokens)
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
        label = f"{batch} x {tokens} tokens{', padded on the left' * (batch > 1)}"
        prefill = {name: statistics.median(own) for name, own in prefills.items()}
        yield f"{label}: prefill, ms", prefill
        for run, turns in (("first run", slice(1)), ("later runs", slice(1, None))):
            decoding = {name: statistics.median(own[turns]) - prefill[name] for name, own in totals.items()}
            yield f"{label}: ms a token, {run}", {name: ms / setup.new_tokens for name, ms in decoding.items()}


def host(setup: Setup) -> Figures:
    """Host times of a repeated call. The inputs are small enough for the GPU to keep up, and lie as a model's do."""
    for tracked in (False, True):
        inputs = torch.randn(3, 5, 128, setup.heads, 128, device=setup.device, dtype=torch.bfloat16)
        q, k, v = (tensor.requires_grad_(tracked) for tensor in inputs.unbind())
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        calls = {
            "attention": partial(ours.attention, q, k, v, causal=True),
            "flash_attn_func": partial(flash_attn_func, q, k, v, causal=True),
            "the operator": partial(torch.ops.fa_numba.attention.default, q, k, v, causal=True),
            "fa_numba": partial(ours.scaled_dot_product_attention, *heads_first, is_causal=True),
            "sdpa": partial(torch.nn.functional.scaled_dot_product_attention, *heads_first, is_causal=True),
        }
        label = f"a warm causal call{', recording for autograd' * tracked}, µs on the host"
        yield label, {name: host_microseconds(call) for name, call in calls.items()}
    backwards = {
        name: partial(torch.autograd.grad, calls[name](), heads_first, heads_first[0].detach(), retain_graph=True)
        for name in IMPLEMENTATIONS
    }
    label = "its backward pass with autograd's own work, µs on the host"
    yield label, {name: host_microseconds(call, calls=50) for name, call in backwards.items()}


PARTS = {part.__name__: part for part in (host, training, generation)}


def measure(setup: Setup, parts: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The figures, which are also printed as they come, and the parts that failed."""
    from fa_numba.integrations.transformers import register  # slow, and the compiling processes do not need it

    register()
    figures, failed = {}, []
    for part in parts:
        print(f"## {part}", flush=True)
        start = time.perf_counter()
        try:
            for label, values in PARTS[part](setup):
                figures[label] = values
                shown = (f"{name} {own if isinstance(own, list) else f'{own:.5g}'}" for name, own in values.items())
                print(f"- {label}: {'; '.join(shown)}", flush=True)
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            failed.append(part)
        print(f"({time.perf_counter() - start:.0f} s)", flush=True)
    return figures, failed


def _compile_kernels(setup: Setup) -> None:
    """Fills the disk cache from several processes. A failure here happens again in its part, which reports it."""
    calls = [(queries, padded, False) for queries in (1, setup.tokens) for padded in (False, True)]
    calls.append((setup.tokens, False, True))
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        for call in calls:
            pool.submit(_rehearse, setup, *call)
        setup._replace(heads=4, layers=1).model("sdpa")  # meanwhile, Transformers imports the model's code


def _rehearse(setup: Setup, queries: int, padded: bool, tracked: bool) -> None:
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


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}. By default, all.")] = None,
    output: Annotated[Path, typer.Option(help="The folder for model.json.")] = Path("benchmark-results"),
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    setup = Setup()
    machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Transformers {transformers.__version__}"
    print(f"{machine}\n{setup}", flush=True)
    _compile_kernels(setup)
    figures, failed = measure(setup, parts or list(PARTS))
    output.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine, "setup": setup._asdict(), "figures": figures, "failed": failed}
    (output / "model.json").write_text(json.dumps(results, indent=1))
    if failed:
        raise SystemExit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    typer.run(main)

"""Time the CPU back end beside PyTorch's attention: `python -m analysis.cpu_benchmark`. Needs PyTorch, and no GPU.

Both take the same float32 arrays and the same count of threads, which `NUMBA_NUM_THREADS` sets.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer

import fa_numba
from fa_numba.dsl.processor import processor
from fa_numba.runtime.cpu.threads import thread_count

_REST = 0.02  # seconds before a turn, in which the other contender's threads stop spinning
_TURN = 0.03  # seconds of work to aim for
_LARGEST_ERROR = 1e-4

Call = Callable[[], Any]


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    n_q: int
    n_k: int
    d: int
    causal: bool = False
    batch: int = 1

    def __str__(self) -> str:
        heads = f"H={self.heads}" + f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        length = f"N={self.n_k}" if self.n_q > 1 else f"1 query on {self.n_k}"
        return f"B={self.batch} " * (self.batch > 1) + f"{length} d={self.d} {heads}" + " causal" * self.causal

    @property
    def flops(self) -> float:
        """Of the forward pass, over visible scores."""
        return 4 * self.batch * self.heads * self.n_q * (self.n_k + self.causal) / (1 + self.causal) * self.d


SHAPES = [
    *(
        Shape(heads, heads, n, n, d, causal, batch)
        for n, batch, heads in ((200, 4, 8), (1000, 1, 8), (3000, 1, 2), (8000, 1, 1))
        for d in (64, 128)
        for causal in (False, True)
    ),
    Shape(12, 12, 200, 200, 64),
    Shape(8, 8, 600, 600, 80),
    Shape(16, 4, 512, 512, 96, causal=True),
    Shape(8, 2, 1000, 1000, 128, causal=True),
    Shape(12, 12, 1, 2000, 64),
    Shape(32, 32, 1, 4000, 128),
    Shape(32, 8, 1, 8000, 128),
    Shape(16, 2, 1, 8000, 64, batch=4),
]


def passes_of(shape: Shape) -> dict[str, tuple[Call, Call]]:
    """Ours and PyTorch's, for each pass. Their results have been compared."""
    rng = np.random.default_rng(0)
    q, dout = rng.standard_normal((2, shape.batch, shape.heads, shape.n_q, shape.d), np.float32)
    k, v = rng.standard_normal((2, shape.batch, shape.kv_heads, shape.n_k, shape.d), np.float32)
    tensors: Any = [torch.from_numpy(array).requires_grad_(shape.n_q > 1) for array in (q, k, v)]
    options: dict[str, Any] = {"layout": "bhsd", "causal": shape.causal}
    their_options: dict[str, Any] = {"is_causal": shape.causal, "enable_gqa": shape.heads != shape.kv_heads}

    def theirs() -> tuple[torch.Tensor]:
        return (torch.nn.functional.scaled_dot_product_attention(*tensors, **their_options),)

    passes: dict[str, tuple[Call, Call]] = {"forward": (lambda: (fa_numba.attention(q, k, v, **options),), theirs)}
    if shape.n_q > 1:
        backward, out = fa_numba.attention_vjp(q, k, v, **options)[1], theirs()
        upstream = torch.from_numpy(dout)
        passes["backward"] = lambda: backward(dout), lambda: torch.autograd.grad(out, tensors, upstream, True)
    for name, (ours, peer) in passes.items():
        error = max(np.abs(mine - other.detach().numpy()).max() for mine, other in zip(ours(), peer(), strict=True))
        if not error < _LARGEST_ERROR:
            raise AssertionError(f"{shape}: the {name} pass differs from PyTorch's by {error:.3g}")
    return passes


def seconds(contenders: Sequence[Call], turns: int) -> list[float]:
    """Each one's median turn. They take turns in alternating order, so that a slow spell hurts both."""
    repeats = [max(1, round(_TURN / _turn(run, 1))) for run in contenders]
    times: list[list[float]] = [[] for _ in contenders]
    for turn in range(turns):
        for index in range(len(contenders))[:: 1 if turn % 2 else -1]:
            time.sleep(_REST)
            times[index].append(_turn(contenders[index], repeats[index]))
    return [statistics.median(own) for own in times]


def _turn(run: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def compare(shapes: Sequence[Shape], turns: int) -> None:
    ratios: dict[str, list[float]] = {"forward": [], "backward": []}
    print("| Shape | Forward, GFLOP/s | Ratio | Backward, GFLOP/s | Ratio |\n|---|---|---|---|---|")
    for shape in shapes:
        cells = []
        for name, contenders in passes_of(shape).items():
            ours, theirs = seconds(contenders, turns)
            gigaflops = shape.flops * (2.5 if name == "backward" else 1) / 1e9
            ratios[name].append(theirs / ours)
            cells += [f"{gigaflops / ours:.0f} / {gigaflops / theirs:.0f}", f"{theirs / ours:.2f}"]
        print("| " + " | ".join([str(shape), *cells, "", ""][:5]) + " |", flush=True)
    for name, own in ratios.items():
        if own:
            print(f"{name}: geometric mean {statistics.geometric_mean(own):.2f}, worst {min(own):.2f}")


def beside_a_busy_core(turns: int) -> None:
    """One head is the hard case, since there the backward pass's threads wait for each other."""
    for shape in (Shape(8, 8, 1000, 1000, 64), Shape(1, 1, 4000, 4000, 64)):
        for name, contenders in passes_of(shape).items():
            idle = seconds(contenders, turns)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                try:
                    busy = seconds(contenders, turns)
                finally:
                    spinner.kill()
            ours, theirs = (slow / fast for slow, fast in zip(busy, idle, strict=True))
            print(f"{shape}, {name}, beside a busy core: {ours:.2f}x its idle time (PyTorch: {theirs:.2f}x)")


def main(
    only: Annotated[list[str] | None, typer.Option(help="Time only the shapes whose names hold this text.")] = None,
    turns: int = 5,
    busy: Annotated[bool, typer.Option(help="Instead, time both while another process keeps a core busy.")] = False,
) -> None:
    torch.set_num_threads(thread_count())
    print(f"{processor().name}, {thread_count()} threads, PyTorch {torch.__version__}. Ours first.")
    if busy:
        beside_a_busy_core(turns)
    else:
        compare([shape for shape in SHAPES if any(text in str(shape) for text in only or [""])], turns)


if __name__ == "__main__":
    typer.run(main)

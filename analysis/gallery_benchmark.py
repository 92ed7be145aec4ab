"""Times score and mask functions beside their peers: `python -m analysis.gallery_benchmark`. Needs a GPU and PyTorch.

Our times include finding the tiles. FlexAttention's leave out building its block mask.
With `--flex`, our `flex_attention` takes the arguments of PyTorch's, and the host's time is reported too.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import cupy
import torch
import torch._functorch.config
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import fa_numba
from analysis.contenders import OURS, Contender, Data, random_data
from analysis.peers import LARGEST_ERROR, setup
from analysis.timing import host_microseconds, milliseconds
from analysis.workloads import FLEX, Workload
from examples import variants
from fa_numba.integrations.torch import flex_attention as our_flex_attention

WORK = Workload("gallery", 2, 16, 8192, 128)
GALLERY = tuple(variants.gallery(1, 1, 256))
_WINDOW, _LONGEST = 1024, 131_072
_BUILT_IN = "the built-in option"
# Each row's peer. A row that is not in the gallery is built by `_options`.
ROWS = dict.fromkeys(GALLERY, FLEX) | {
    "documents as a dense mask": FLEX,
    "a dense mask that hides nothing": "no mask",
    "causal as a function": _BUILT_IN,
    "window as a function": _BUILT_IN,
    "T5 with the table's gradient": "T5 without it",
}


def _options(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our options, and the peer's."""
    gallery = variants.gallery(WORK.batch, WORK.heads, WORK.n)
    match name:
        case "documents as a dense mask":
            visible = _for_flex(gallery["documents"])["mask_mod"]
            return {"mask": cupy.from_dlpack(create_mask(visible, WORK.batch, 1, WORK.n, WORK.n))}, gallery["documents"]
        case "a dense mask that hides nothing":
            return {"mask": cupy.ones((WORK.batch, 1, WORK.n, WORK.n), bool)}, {}
        case "causal as a function":
            return {"mask_mod": lambda b, h, p, j: j <= p}, {"causal": True}
        case "window as a function":
            return {"mask_mod": lambda b, h, p, j: (j <= p) & (p - j <= _WINDOW)}, {"window": (_WINDOW, 0)}
        case "T5 with the table's gradient":
            return gallery["T5 buckets"] | {"mod_grads": ["table"]}, gallery["T5 buckets"]
    return gallery[name], gallery[name]


def _ours(data: Data, options: dict[str, Any]) -> Contender:
    q, k, v, dout = (cupy.from_dlpack(data[name]) for name in ("q", "k", "v", "dout"))
    if "mod_args" in options:
        options = options | {"mod_args": _moved(options["mod_args"], cupy.asarray)}
    forward_options = {name: value for name, value in options.items() if name != "mod_grads"}
    _, backward = fa_numba.attention_vjp(q, k, v, **options)
    return Contender(lambda: fa_numba.attention(q, k, v, return_lse=True, **forward_options)[0], lambda: backward(dout))


def _moved(mod_args: dict[str, Any], move: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: value if isinstance(value, int) else move(value) for name, value in mod_args.items()}


def _for_flex(options: dict[str, Any]) -> dict[str, Any]:
    """The same function, from a copy of the gallery in which `np` is PyTorch, closed over its arguments."""
    spec = importlib.util.spec_from_file_location("torch_variants", variants.__file__)
    assert spec and spec.loader
    module: Any = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    option = "score_mod" if "score_mod" in options else "mask_mod"
    (function,) = (
        each[option]
        for each in module.gallery(WORK.batch, WORK.heads, WORK.n).values()
        if option in each and each[option].__name__ == options[option].__name__
    )
    module.np, arguments = torch, _moved(options["mod_args"], lambda array: torch.as_tensor(array, device="cuda"))
    if option == "score_mod":
        return {option: lambda score, b, h, p, j: function(score, b, h, p, j, **arguments)}
    return {option: lambda b, h, p, j: function(b, h, p, j, **arguments)}


def _flex(data: Data, options: dict[str, Any], run: Callable[..., Any] | None = None) -> Contender:
    """Calls `run`, or else PyTorch's compiled `flex_attention`."""
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    functions, inputs = _for_flex(options), [data[name].detach().requires_grad_() for name in "qkv"]
    blocks = "mask_mod" in functions and create_block_mask(functions["mask_mod"], WORK.batch, None, WORK.n, WORK.n)
    attend: Callable[..., Any] = run or torch.compile(flex_attention, dynamic=False)
    heads_first, dout = [tensor.transpose(1, 2) for tensor in inputs], data["dout"].transpose(1, 2)

    def forward() -> torch.Tensor:
        return attend(*heads_first, functions.get("score_mod"), blocks or None)

    out = forward()
    return Contender(
        lambda: forward().transpose(1, 2), lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True)
    )


def measure(name: str, through_flex: bool, all_compiled: Any, turn: Any) -> dict[str, Any]:
    """Each row compiles in a process of its own. Then they take turns on the GPU."""
    try:
        data, (options, peer_options) = random_data(WORK), _options(name)
        ours = _flex(data, options, our_flex_attention) if through_flex else _ours(data, options)
        peer = (_flex if ROWS[name] == FLEX else _ours)(data, peer_options)
        results = (
            [
                torch.from_dlpack(x.detach() if torch.is_tensor(x) else x).float()
                for x in (one.forward(), *one.backward())
            ]
            for one in (ours, peer)
        )
        row: dict[str, Any] = {"error": max(float((a - b).norm() / b.norm()) for a, b in zip(*results, strict=True))}
        plain = None if through_flex else _ours(data, {})
        cupy.cuda.Device().synchronize()
    finally:
        all_compiled.wait()
    with turn:
        for direction in Contender._fields:
            runs = {OURS: getattr(ours, direction), ROWS[name]: getattr(peer, direction)}
            row[direction] = milliseconds(runs, 3 if through_flex else 5)
            if through_flex:
                row[f"{direction} host"] = [host_microseconds(run, 10, 5) for run in runs.values()]
        if plain and name in GALLERY:
            row["host"] = host_microseconds(ours.forward, 30, 5) - host_microseconds(plain.forward, 30, 5)
        if "mod_grads" in options:
            row["bytes"] = [_backward_bytes(options, n) for n in (_LONGEST // 2, _LONGEST)]
    return row


def _backward_bytes(options: dict[str, Any], n: int) -> int:
    """The memory that a backward pass takes, with its results, for one head of `n` tokens."""
    runner, pool = _ours(random_data(Workload("long", 1, 1, n, WORK.d)), options), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        runner.backward()
    cupy.cuda.Device().synchronize()
    return int(pool.total_bytes())


def report(rows: dict[str, dict[str, Any]], through_flex: bool) -> str:
    def ratio(name: str, direction: str) -> float:
        return float(rows[name][direction][ROWS[name]] / rows[name][direction][OURS])

    lines = [f"{setup()}. Milliseconds, ours first.", ""]
    host = "Host µs, forward | Host µs, backward" if through_flex else "Extra host µs"
    lines += [f"| Work | Peer | Forward | Speed-up | Backward | Speed-up | {host} |", "|---" * (7 + through_flex) + "|"]
    for name, row in rows.items():
        cells = [name, ROWS[name]]
        for direction in Contender._fields:
            cells += [" / ".join(f"{ms:.3f}" for ms in row[direction].values()), f"{ratio(name, direction):.2f}"]
        if through_flex:
            cells += [" / ".join(f"{us:.0f}" for us in row[f"{direction} host"]) for direction in Contender._fields]
        else:
            cells.append(f"{row['host']:.0f}" if "host" in row else "")
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for direction in Contender._fields:
        ratios = [ratio(name, direction) for name in GALLERY]
        mean = statistics.geometric_mean(ratios)
        lines.append(f"The gallery, {direction}: geometric mean {mean:.2f}, least {min(ratios):.2f}.")
    for half, whole in (row["bytes"] for row in rows.values() if "bytes" in row):
        sizes = f"{half / 1e6:.0f} MB for one head of {_LONGEST // 2:,} tokens, and {whole / 1e6:.0f} MB for twice that"
        lines.append(f"T5's backward: {sizes}.")
    return "\n".join(
        [*lines, f"Largest relative difference from a peer: {max(row['error'] for row in rows.values()):.1e}."]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flex", action="store_true", help="time the gallery through our flex_attention")
    through_flex, context = parser.parse_args().flex, multiprocessing.get_context("spawn")
    names = GALLERY if through_flex else tuple(ROWS)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each process starts a worker for every core
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = manager.Barrier(len(names)), manager.Lock()
        futures = {name: pool.submit(measure, name, through_flex, *shared) for name in names}
        rows = {name: future.result() for name, future in futures.items()}
    print(report(rows, through_flex))
    if wrong := [name for name, row in rows.items() if not row["error"] <= LARGEST_ERROR]:
        raise SystemExit(f"we differ from the peer in: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

"""Times score and mask functions beside their peers: `python -m analysis.gallery_benchmark`. Needs a GPU and PyTorch.

Our times include finding the tiles. FlexAttention's leave out building its block mask.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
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


def _flex(data: Data, options: dict[str, Any]) -> Contender:
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    functions, inputs = _for_flex(options), [data[name].detach().requires_grad_() for name in "qkv"]
    blocks = "mask_mod" in functions and create_block_mask(functions["mask_mod"], WORK.batch, None, WORK.n, WORK.n)
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)

    def forward() -> torch.Tensor:
        heads_first = (tensor.transpose(1, 2) for tensor in inputs)
        return compiled(*heads_first, functions.get("score_mod"), blocks or None).transpose(1, 2)

    out = forward()
    return Contender(forward, lambda: torch.autograd.grad(out, inputs, data["dout"], retain_graph=True))


def measure(name: str, all_compiled: Any, turn: Any) -> dict[str, Any]:
    """Each row compiles in a process of its own. Then they take turns on the GPU."""
    try:
        data, (options, peer_options) = random_data(WORK), _options(name)
        ours, peer = _ours(data, options), (_flex if ROWS[name] == FLEX else _ours)(data, peer_options)
        results = (
            [
                torch.from_dlpack(x.detach() if torch.is_tensor(x) else x).float()
                for x in (one.forward(), *one.backward())
            ]
            for one in (ours, peer)
        )
        row: dict[str, Any] = {"error": max(float((a - b).norm() / b.norm()) for a, b in zip(*results, strict=True))}
        plain = _ours(data, {})
        cupy.cuda.Device().synchronize()
    finally:
        all_compiled.wait()
    with turn:
        for direction in Contender._fields:
            row[direction] = milliseconds({OURS: getattr(ours, direction), ROWS[name]: getattr(peer, direction)}, 5)
        if name in GALLERY:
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


def report(rows: dict[str, dict[str, Any]]) -> str:
    def ratio(name: str, direction: str) -> float:
        return float(rows[name][direction][ROWS[name]] / rows[name][direction][OURS])

    lines = [f"{setup()}. Milliseconds, ours first.", ""]
    lines += ["| Work | Peer | Forward | Speed-up | Backward | Speed-up | Extra host µs |", "|---" * 7 + "|"]
    for name, row in rows.items():
        cells = [name, ROWS[name]]
        for direction in Contender._fields:
            cells += [" / ".join(f"{ms:.3f}" for ms in row[direction].values()), f"{ratio(name, direction):.2f}"]
        lines.append(f"| {' | '.join(cells)} | {format(row['host'], '.0f') if 'host' in row else ''} |")
    lines.append("")
    for direction in Contender._fields:
        ratios = [ratio(name, direction) for name in GALLERY]
        mean = statistics.geometric_mean(ratios)
        lines.append(f"The gallery, {direction}: geometric mean {mean:.2f}, least {min(ratios):.2f}.")
    half, whole = (count / 1e6 for row in rows.values() for count in row.get("bytes", ()))
    lines.append(
        f"T5's backward: {half:.0f} MB for one head of {_LONGEST // 2:,} tokens, and {whole:.0f} MB for twice that."
    )
    return "\n".join(
        [*lines, f"Largest relative difference from a peer: {max(row['error'] for row in rows.values()):.1e}."]
    )


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(ROWS), context) as pool:
        shared = manager.Barrier(len(ROWS)), manager.Lock()
        futures = {name: pool.submit(measure, name, *shared) for name in ROWS}
        rows = {name: future.result() for name, future in futures.items()}
    print(report(rows))
    if wrong := [name for name, row in rows.items() if not row["error"] <= LARGEST_ERROR]:
        raise SystemExit(f"we differ from the peer in: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

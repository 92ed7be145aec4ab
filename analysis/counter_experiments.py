"""What `analysis.counters` measures, and what the simulator expects of each. Run as a module, it launches them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import simulator
from analysis import kernel_schedules
from fa_numba.backends.hopper import configs
from fa_numba.backends.hopper import plan as hopper
from fa_numba.backends.planning.main_kernel import Request
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import KernelSpec, Program
from fa_numba.runtime.tensor import Tensor

ALGORITHM_ONE, QUERY_TILES, SHIPPED = "Algorithm 1", "Hopper forward", "Shipped kernels"
TILE_SHAPES = ((2, 64), (3, 64), (4, 64), (5, 32))  # consumers and keys; more consumers leave fewer registers for each
_SRAM_WORDS = (1024, 2048, 4096, 8192)
_HEADS, _N = 16, 8192
_ONE_HEADS, _ONE_N, _ONE_D = 32, 2048, 32


class Experiment(NamedTuple):
    panel: str
    name: str
    x: int  # M in words, or the rows that a block keeps
    program: Program
    arrays: dict[str, Tensor]
    simulated: tuple[int, int]  # bytes read and written


def experiments(card: Card) -> Iterator[Experiment]:
    for sram in _SRAM_WORDS:
        yield algorithm_one(card, _ONE_HEADS, _ONE_N, _ONE_D, sram)
    for consumers, keys in TILE_SHAPES:
        yield retiled_forward(card, _HEADS, _N, consumers, keys)
    for d, causal in ((128, False), (128, True), (256, False)):
        yield _shipped(card, _HEADS, _N, d, "forward", causal)
    for d, causal in ((64, False), (128, True), (256, False)):
        yield _shipped(card, _HEADS, _N, d, "backward", causal)


def curves() -> dict[str, dict[str, Any]]:
    """The simulator's reads between and beyond the measured points."""
    srams = range(_SRAM_WORDS[0] * 3 // 4, _SRAM_WORDS[-1] * 3 // 2, 4 * _ONE_D)
    problem, tiles = _problem(_arrays(_HEADS, _N, 64), False), range(96, 416, 4)
    return {
        ALGORITHM_ONE: {
            "setup": f"float32, {_ONE_HEADS} heads, N = {_ONE_N:,}, d = {_ONE_D}",
            "axis": "SRAM, M, in words",
            "points": [(sram, _ONE_HEADS * _flash1(_ONE_N, _ONE_D, sram).in_bytes(4).reads) for sram in srams],
        },
        QUERY_TILES: {
            "setup": f"bfloat16, {_HEADS} heads, N = {_N:,}, d = 64",
            "axis": "queries held on chip",
            "points": [
                (rows, kernel_schedules.simulated_bytes(problem, [(kernel_schedules.forward, rows, 64)])[0])
                for rows in tiles
            ],
        },
        SHIPPED: {"setup": f"bfloat16, {_HEADS} heads, N = {_N:,}"},
    }


def algorithm_one(card: Card, heads: int, n: int, d: int, sram: int) -> Experiment:
    run = _flash1(n, d, sram)
    assert run.blocks is not None
    if any(n % rows for rows in run.blocks):
        raise ValueError(f"the blocks of {run.blocks} rows must divide n = {n}")
    widths = {"q": d, "k": d, "v": d, "out": d, "row_sum": 1, "row_max": 1}
    arrays = {name: Tensor.compact(name, np.dtype(np.float32), (heads, n, width)) for name, width in widths.items()}
    program = Program(card)
    program.launch(KernelSpec("analysis.algorithm_one:build", (d, *run.blocks)), heads, *arrays.values())
    read, written = run.in_bytes(4)
    return Experiment(ALGORITHM_ONE, f"M = {sram:,}", sram, program, arrays, (heads * read, heads * written))


def retiled_forward(card: Card, heads: int, n: int, consumers: int, keys: int, d: int = 64) -> Experiment:
    """The shipped forward kernel, built with another tile."""
    shape = configs.forward_config(_problem(_arrays(heads, n, d), False), card)._replace(consumers=consumers, keys=keys)
    with mock.patch.object(configs, "forward_config", return_value=shape):
        experiment = _shipped(card, heads, n, d, "forward", False)
    return experiment._replace(panel=QUERY_TILES, name=f"{experiment.x} x {keys} tiles")


def launcher(experiment: Experiment, device: Any, arrays: dict[str, Any]) -> Callable[[], Any]:
    """A function that launches the experiment's kernels. The caller must keep the arrays alive."""
    addresses = tuple(device.describe(array)[0] for array in arrays.values())
    return functools.partial(Executable(experiment.program, device, list(arrays)), addresses)


def _shipped(card: Card, heads: int, n: int, d: int, direction: str, causal: bool) -> Experiment:
    arrays, program = _arrays(heads, n, d), Program(card)
    problem = _problem(arrays, causal)
    kernels = hopper.configure(problem, card, Request(backward=direction != "forward"))
    if direction == "forward":
        hopper.plan_forward(program, problem, Forward(arrays["out"], arrays["lse"]), kernels)
        steps, rows = kernel_schedules.forward_steps(problem, card), kernels[0].queries
    else:
        named = {name: arrays[name] for name in ("dout", "out", "lse", "dq", "dk", "dv")}
        backward = Backward(**named, dlse=None, dbias=None, dsinks=None, deterministic=False, dmod_args=())
        hopper.plan_backward(program, problem, backward, kernels)
        steps, rows = kernel_schedules.backward_steps(problem, card, False), kernels[0].keys
    name = f"{direction}, d = {d}{', causal' * causal}, {kernels[0].queries} x {kernels[0].keys}"
    return Experiment(SHIPPED, name, rows, program, arrays, kernel_schedules.simulated_bytes(problem, steps))


def _arrays(heads: int, n: int, d: int) -> dict[str, Tensor]:
    names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
    arrays = {name: Tensor.compact(name, np.dtype(ml_dtypes.bfloat16), (1, heads, n, d)) for name in names}
    return arrays | {"lse": Tensor.compact("lse", np.dtype(np.float32), (1, heads, n))}


def _problem(arrays: dict[str, Tensor], causal: bool) -> Problem:
    return Problem(arrays["q"], arrays["k"], arrays["v"], arrays["q"].shape[3] ** -0.5, right=0 if causal else None)


@functools.cache
def _flash1(n: int, d: int, sram: int) -> simulator.Run:
    return simulator.simulate("flash1", n=n, d=d, sram=sram, blocks="paper")


def _launch_all() -> None:
    """Launches every experiment on zeros, which need no kernel to make. Traffic does not depend on the values."""
    from fa_numba.runtime.cupy_device import cupy, cupy_device

    device = cupy_device(0)
    for experiment in experiments(device.card):
        arrays = {name: cupy.zeros(x.nbytes, np.uint8) for name, x in experiment.arrays.items()}
        launcher(experiment, device, arrays)()
        cupy.cuda.Device().synchronize()
        del arrays
        cupy.get_default_memory_pool().free_all_blocks()  # the profiler saves all memory before it replays a kernel


if __name__ == "__main__":
    _launch_all()

"""Runs a schedule on small random inputs, and compares its results with plain attention."""

from collections.abc import Iterator

import numpy as np

from simulator.errors import SramTooSmall
from simulator.running.block_rules import BlockRule
from simulator.running.runs import Run, simulate
from simulator.schedules.catalogue import Schedule

_HEAD_SIZES = (32, 64, 128)  # the first at which the schedule fits is used
_MOST_GIVEN_ROWS = 48  # explicit blocks are cut down to this, so that a small problem has several


def wrong_results(schedule: Schedule, rule: BlockRule) -> Iterator[str]:
    """Objections to what the schedule computes. Its results may have any names."""
    counted = _small_run(schedule, rule)
    problem = counted._setup.problem
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=(problem.n, problem.d)) for name in ("q", "k", "v", "dout")}
    run = counted.with_inputs(inputs)
    expected = _plain_attention(**inputs)
    if not run.is_backward and (answers := sorted(run._inputs_taken - {"q", "k", "v"})):
        yield f"takes {answers[0]} as an input"
    for name in ("dq", "dk", "dv") if run.is_backward else ("out",):
        results = [run.outputs[name]] if name in run.outputs else run.outputs.values()
        if not any(_agrees(result, expected[name]) for result in results):
            yield f"wrong {name}" if name in run.outputs else f"no right {name}"
    if run.by_tensor != counted.by_tensor:
        yield "moves other words when every tile is executed"


def _small_run(schedule: Schedule, rule: BlockRule) -> Run:
    """A problem with several blocks along each side, the last of them ragged."""
    blocks = rule if isinstance(rule, str) else (min(rule[0], _MOST_GIVEN_ROWS), min(rule[1], _MOST_GIVEN_ROWS))
    for d in _HEAD_SIZES:
        try:
            return simulate(schedule, n=13 * d + 3, d=d, sram=12 * d * d, blocks=blocks)
        except SramTooSmall as error:
            too_small = error
    raise too_small


def _plain_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, dout: np.ndarray) -> dict[str, np.ndarray]:
    scale = q.shape[1] ** -0.5
    probs = np.exp(q @ k.T * scale)
    probs /= probs.sum(axis=1, keepdims=True)
    dprobs = dout @ v.T
    dscores = scale * probs * (dprobs - np.vecdot(probs, dprobs)[:, None])
    return {"out": probs @ v, "dq": dscores @ k, "dk": dscores.T @ q, "dv": probs.T @ dout}


def _agrees(result: np.ndarray, expected: np.ndarray) -> bool:
    return result.shape == expected.shape and np.allclose(result, expected, rtol=1e-8, atol=1e-10)

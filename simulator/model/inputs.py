"""The tensors in HBM before a schedule starts: the inputs, and the forward results that a backward pass needs."""

import numpy as np

from simulator.errors import ScheduleError
from simulator.model.problem import Problem

_SCORES_AT_A_TIME = 2**20


def input_shape(name: str, problem: Problem) -> tuple[int, ...]:
    n, n_k, d, d_v = problem.n, problem.n_k, problem.d, problem.d_v
    shapes = {"q": (n, d), "k": (n_k, d), "v": (n_k, d_v), "dout": (n, d_v), "out": (n, d_v), "probs": (n, n_k)}
    statistics = dict.fromkeys(("lse", "row_max", "row_sum"), (n,))
    if name not in shapes | statistics:
        raise ScheduleError(f"there is no input {name!r}; the inputs are {', '.join(shapes | statistics)}")
    return (shapes | statistics)[name]


def input_values(name: str, problem: Problem, inputs: dict[str, np.ndarray]) -> np.ndarray:
    if name in inputs:
        return inputs[name]
    if name == "dout":
        raise ValueError("a backward schedule needs inputs['dout']")
    values = np.empty(input_shape(name, problem))
    step = max(1, _SCORES_AT_A_TIME // problem.n_k)
    for start in range(0, problem.n, step):
        rows = slice(start, min(start + step, problem.n))
        values[rows] = _forward(problem, inputs, rows)[name]
    return values


def _forward(problem: Problem, inputs: dict[str, np.ndarray], rows: slice) -> dict[str, np.ndarray]:
    visible = problem.mask.visible(rows, slice(0, problem.n_k))
    scores = np.where(visible, inputs["q"][rows] @ inputs["k"].T * problem.d**-0.5, -np.inf)
    row_max = scores.max(axis=1)
    weights = np.where(visible, np.exp(scores - row_max[:, None]), 0.0)
    row_sum = weights.sum(axis=1)
    probs = weights / np.where(row_sum == 0, 1.0, row_sum)[:, None]
    lse = row_max + np.log(row_sum)
    return {"probs": probs, "out": probs @ inputs["v"], "lse": lse, "row_max": row_max, "row_sum": row_sum}

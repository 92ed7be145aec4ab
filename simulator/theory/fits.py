"""Power laws fitted to counts."""

from collections.abc import Sequence

import numpy as np


def fit_exponents(variables: Sequence[Sequence[float]], traffic: Sequence[float]) -> tuple[float, ...]:
    """Fits traffic = c * x1**e1 * x2**e2 ... by least squares on the logarithms, and returns e1, e2, ..."""
    logs = np.log(np.array(variables, float)).T
    solution = np.linalg.lstsq(np.column_stack([logs, np.ones(len(logs))]), np.log(np.array(traffic, float)))[0]
    return tuple(solution[:-1].tolist())

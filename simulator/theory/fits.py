"""Power laws fitted to counts."""

from collections.abc import Sequence

import numpy as np


def fit_exponents(variables: Sequence[Sequence[float]], traffic: Sequence[float]) -> tuple[float, ...]:
    """Least squares on the logarithms, with nothing subtracted: traffic = c * x1**e1 * x2**e2 ... gives e1, e2, ..."""
    from scipy.linalg import lstsq  # slow to import, and most runs fit nothing

    logs = np.log(np.array(variables, float)).T
    solution = lstsq(np.column_stack([logs, np.ones(len(logs))]), np.log(np.array(traffic, float)))[0]
    return tuple(solution[:-1].tolist())

"""Fit the constants of `simulator.gpu.cards.Calibration`: `python -m analysis.estimates.calibrate [FILE]`."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from analysis.estimates import measurements
from analysis.estimates.shapes import CALIBRATION
from simulator import Estimate, Gpu
from simulator.gpu.cards import Calibration
from simulator.gpu.timing import kernel_time

_GUESS = (1, 0.1, 0.1, 1000, 5e-6)  # of all but dram_share, which is a plain copy's: no calibration shape isolates it


def seconds_with(calibration: Calibration, cost: Estimate) -> float:
    """The time of an estimate's kernels with other constants. Their traffic hardly depends on those, and is kept."""
    gpu = Gpu.named(cost.gpu.name, calibration=calibration)
    return sum(kernel_time(launch.kernel, launch.dram, gpu).seconds for launch in cost._launches)


def calibrate(path: Path = measurements.H100) -> Calibration:
    """Least squares on the logarithm of predicted over measured time, for the calibration shapes alone."""
    measured = measurements.read(path, CALIBRATION)
    costs = [one.estimate() for one in measured]

    def constants(factors: np.ndarray) -> Calibration:
        return Calibration(*(np.exp(factors) * _GUESS).tolist())

    def errors(factors: np.ndarray) -> np.ndarray:
        return np.log([seconds_with(constants(factors), cost) for cost in costs]) - np.log(
            [m.seconds for m in measured]
        )

    return constants(least_squares(errors, np.zeros(len(_GUESS)), diff_step=1e-3, ftol=1e-4).x)


if __name__ == "__main__":
    for name, value in calibrate(Path(sys.argv[1]) if sys.argv[1:] else measurements.H100)._asdict().items():
        print(f"{name} = {value:.3g}")

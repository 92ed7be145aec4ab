"""Fit the constants of `simulator.gpu.cards.Calibration`: `python -m analysis.estimates.calibrate [FILE...]`."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from analysis.estimates.measurements import H100, H100_TILES, read
from analysis.estimates.shapes import CALIBRATION
from simulator import Estimate, Gpu
from simulator.gpu.cards import Calibration
from simulator.gpu.timing import kernel_time

_GUESS = (0.1, 0.1, 100, 1000, 5e-6)  # of all but dram_share, which is a plain copy's: no calibration shape isolates it


def seconds_with(calibration: Calibration, cost: Estimate) -> float:
    """The time of an estimate's kernels with other constants. Their traffic hardly depends on those, and is kept."""
    gpu = Gpu.named(cost.gpu.name, calibration=calibration)
    return sum(kernel_time(launch.kernel, launch.dram, gpu).seconds for launch in cost._launches)


def calibrate(*paths: Path) -> Calibration:
    """Least squares on the logarithm of predicted over measured time, for the calibration shapes alone."""
    measured = [one for path in paths or (H100, H100_TILES) for one in read(path, CALIBRATION)]
    costs = [one.estimate() for one in measured]

    def constants(factors: np.ndarray) -> Calibration:
        return Calibration(*(np.exp(factors) * _GUESS).tolist())

    def errors(factors: np.ndarray) -> np.ndarray:
        return np.log([seconds_with(constants(factors), cost) for cost in costs]) - np.log(
            [m.seconds for m in measured]
        )

    return constants(least_squares(errors, np.zeros(len(_GUESS)), ftol=1e-5).x)


if __name__ == "__main__":
    for name, value in calibrate(*map(Path, sys.argv[1:]))._asdict().items():
        print(f"{name} = {value:.3g}")

"""The model of a GPU against the saved measurements and the real kernels."""

import numpy as np
import pytest

from analysis.estimates import measure, measurements
from analysis.estimates.calibrate import calibrate
from analysis.estimates.report import compare, errors, is_beyond_l2
from analysis.estimates.shapes import CALIBRATION, HELD_OUT, L2_SWEEP, LONG_BATCHES, shapes
from fa_numba.backends.planning.kernel_params import schedule_of
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor
from simulator import Gpu, estimate
from simulator.gpu.scheduler import work_order


def test_held_out_shapes_are_predicted():
    pairs = compare(measurements.H100, HELD_OUT)
    assert [one.shape for one, _ in pairs] == [shape for shape in shapes() if shape.purpose == HELD_OUT]
    assert not {one.shape[1:] for one, _ in pairs} & {shape[1:] for shape in shapes() if shape.purpose == CALIBRATION}
    assert sum(is_beyond_l2(one) for one, _ in pairs) == 24
    assert np.median(errors(pairs, "dram_read_bytes")) < 0.1
    assert np.median(errors(pairs, "seconds")) < 0.1
    assert errors(pairs, "seconds").max() < 0.25


def test_calls_whose_keys_are_split_are_predicted():
    pairs = [pair for pair in compare(measurements.H100, L2_SWEEP) if "splits" in pair[1].kernels[-1].writes]
    assert [one.shape.n for one, _ in pairs] == [4096, 8192, 24_576]
    for quantity, most in (("seconds", 0.2), ("dram_read_bytes", 0.1), ("l2_read_bytes", 0.01)):
        assert errors(pairs, quantity).max() < most


def test_decoding_is_predicted():
    """The times are an H100's, from the benchmarks of decoding and of odd shapes. None was used to fit."""
    microseconds = {  # by batch, queries, keys, heads, key heads and d
        (1, 1, 1024, 32, 8, 128): 5.7,
        (1, 1, 4096, 32, 8, 128): 9.5,
        (1, 1, 131_072, 32, 8, 128): 174.9,
        (8, 1, 1024, 32, 8, 128): 15.3,
        (32, 1, 4096, 32, 8, 128): 179.9,
        (128, 1, 131_072, 32, 8, 128): 22_123.3,
        (32, 1, 8192, 32, 8, 64): 183,
        (16, 32, 4096, 8, 8, 64): 56,
        (8, 16, 4096, 8, 8, 256): 102,
    }
    names = "batch", "n", "n_k", "heads", "kv_heads", "d"
    off = [
        abs(estimate(**dict(zip(names, shape, strict=True))).seconds * 1e6 / us - 1)
        for shape, us in microseconds.items()
    ]
    assert np.median(off) < 0.1 and max(off) < 0.25


def test_multiprocessors_that_are_spread_out_still_share_their_fetches():
    # A plain replay, in which none catches up with another, predicts 8 times the reads for the last of these.
    pairs = compare(measurements.H100, LONG_BATCHES)
    assert len(pairs) == 3 and all(cost.dram_read_bytes < 1.5 * one.dram_read_bytes for one, cost in pairs)


DRIFTS = pytest.mark.xfail(strict=True, reason="the model leaves out drift within very long work tiles, and is 60% low")


@pytest.mark.parametrize("batch", [0, 1, pytest.param(2, marks=DRIFTS)])
def test_reads_of_long_batches_are_predicted(batch):
    assert errors(compare(measurements.H100, LONG_BATCHES), "dram_read_bytes")[batch] < 0.5


def test_the_constants_are_those_that_the_calibration_shapes_give():
    assert calibrate() == pytest.approx(Gpu.named("H100").calibration, rel=0.02)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (500, None), (700, 0)])
@pytest.mark.parametrize(("n", "kv_heads"), [(3000, 12), (3000, 4), (20_000, 12)])
def test_work_tiles_are_taken_in_the_kernels_order(backward, window, n, kv_heads):
    batch, heads, d = 17, 12, 128
    q, k = (Tensor.compact("x", np.dtype(np.float16), (batch, count, n, d)) for count in (heads, kv_heads))
    real = schedule_of(Problem(q, k, k, 1.0, *window), 128, by_keys=backward)
    pairs, ranks = real.heads * batch, range(real.tiles)[:: -1 if real.backwards else 1]
    starts = [*range(0, real.last_l2_group, real.l2_group), real.last_l2_group]
    groups = map(range, starts, [*starts[1:], pairs])
    expected = [(pair, tile) for group in groups for tile in ranks for pair in group]

    options = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "window": window, "backward": backward}
    kernel = estimate(n=n, d=d, blocks=(64 if backward else 128, 128), **options)._launches[backward].kernel
    assert list(zip(*work_order(kernel, kernel.units), strict=True)) == expected


def test_counters_are_summed_from_one_separator_to_the_next():
    lines = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Value"']
    for number, name in enumerate(("setup", "spin", "first", "second", "spin", "third", "fourth")):
        lines += [f'"{number}","{name}","{metric}","{number},000"' for metric in measure.COUNTERS.values()]
    assert [call["dram_read_bytes"] for call in measure.counters_by_call("\n".join(lines), "spin")] == [5000, 11_000]

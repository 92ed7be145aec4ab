"""The model of a GPU against the saved measurements and the real kernels."""

import numpy as np
import pytest

from analysis.estimates import measure, measurements, report
from analysis.estimates.calibrate import calibrate
from analysis.estimates.report import compare, errors, is_beyond_l2
from analysis.estimates.shapes import CALIBRATION, HELD_OUT, L2_SWEEP, LONG_BATCHES, shapes
from fa_numba.backends.planning.kernel_params import schedule_of
from fa_numba.frontend.absent_gpu import CARDS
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
    sure = [cost.dram_read_bytes / one.dram_read_bytes for one, cost in pairs if not cost.dram_is_uncertain]
    assert len(sure) >= 24 and min(sure) > 0.8


@pytest.mark.parametrize("purpose", [CALIBRATION, HELD_OUT, L2_SWEEP, LONG_BATCHES])
def test_the_measurements_have_the_tiles_of_todays_kernels(purpose):
    saved = measurements.read(measurements.H100, purpose)
    assert [one.blocks for one in saved] == [measurements.blocks_of(one.shape) for one in saved]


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


def test_decoding_from_an_fp8_cache_is_predicted():
    """The times are an H100's, from the benchmark of caches. None was used to fit."""
    for batch, n_k, d, us in ((1, 131_072, 128, 97), (32, 4096, 128, 100), (128, 4096, 128, 380), (32, 8192, 64, 99)):
        cost = estimate(batch=batch, heads=32, kv_heads=8, n=1, n_k=n_k, d=d, kv_dtype="float8_e4m3fn")
        assert cost.seconds * 1e6 == pytest.approx(us, rel=0.1)


@pytest.mark.parametrize(("d", "causal", "tflops"), [(64, False, (181, 134)), (128, True, (171, 141))])
def test_float32_has_the_measured_speeds_and_twice_the_bytes(d, causal, tflops):
    options = {"batch": 4, "heads": 2048 // d, "n": 4096, "d": d, "causal": causal}
    for backward, speed in zip((False, True), tflops, strict=True):
        flops = (10 if backward else 4) * 4 * 2048 * 4096**2 / (1 + causal)
        assert estimate(**options, dtype="float32", backward=backward).seconds == pytest.approx(
            flops / speed / 1e12, rel=0.15
        )
    narrow, wide = (estimate(**options, dtype=dtype, blocks=(64, 64)) for dtype in ("float16", "float32"))
    assert wide.kernels[-1].l2_read_bytes == 2 * narrow.l2_read_bytes


@pytest.mark.parametrize(
    ("batch", "n", "n_k", "heads", "kv_heads", "d", "microseconds"),
    [(3, 72, 61_340, 13, 13, 16, 601), (17, 537, 140, 4, 1, 64, 53.2), (26, 131, 2060, 7, 7, 64, 186)],
)
def test_padding_of_heads_and_of_tiles_is_counted(batch, n, n_k, heads, kv_heads, d, microseconds):
    cost = estimate(batch=batch, n=n, n_k=n_k, heads=heads, kv_heads=kv_heads, d=d, backward=True)
    assert cost.seconds * 1e6 == pytest.approx(microseconds, rel=0.2)


def test_multiprocessors_that_are_spread_out_still_share_their_fetches():
    # A plain replay, in which none catches up with another, predicts 8 times the reads for the last of these.
    pairs = compare(measurements.H100, LONG_BATCHES)
    assert len(pairs) == 3 and all(cost.dram_read_bytes < 1.5 * one.dram_read_bytes for one, cost in pairs)


def test_reads_of_long_batches_are_within_the_stated_bound():
    for one, cost in compare(measurements.H100, LONG_BATCHES):
        assert "cannot tell DRAM's traffic" in str(cost)
        assert one.dram_read_bytes / cost.dram_read_bytes < 2.6


def test_the_constants_are_those_that_the_calibration_shapes_give():
    assert calibrate() == pytest.approx(Gpu.named("H100").calibration, rel=0.02)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (500, None), (700, 0)])
@pytest.mark.parametrize(("n", "kv_heads"), [(3000, 12), (3000, 4), (20_000, 12)])
def test_work_tiles_are_taken_in_the_kernels_order(backward, window, n, kv_heads):
    batch, heads, d = 17, 12, 128
    q, k = (Tensor.compact("x", np.dtype(np.float16), (batch, count, n, d)) for count in (heads, kv_heads))
    real = schedule_of(Problem(q, k, k, 1.0, *window), CARDS["H100"], 128, by_keys=backward)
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


def test_the_report_prints_the_errors_and_draws_both_plots(tmp_path, capsys):
    report.main(folder=tmp_path)
    assert "held out" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"estimates.png", "both-levels.png"}

"""Every schedule computes attention, and its executed transfers equal its closed form."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulator import SCHEDULES, SramTooSmall, TooLarge, closed_form, simulate
from simulator.model.loops import ExecutionMode
from simulator.running.runs import execute
from tests.simulator.plain import assert_computes


@st.composite
def problems(draw):
    n, n_k, d, d_v = (draw(st.integers(1, most)) for most in (24, 24, 9, 9))
    side = st.none() | st.integers(0, 12)
    masks = {"causal": draw(st.booleans()), "window": draw(st.none() | st.tuples(side, side))}
    if draw(st.booleans()):
        size = draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
        rng = np.random.default_rng(draw(st.integers(0, 99)))
        masks["block_mask"] = rng.random((-(-n // size[0]), -(-n_k // size[1]))) < 0.5, size
    blocks = draw(st.sampled_from(["fit", "paper"]) | st.tuples(st.integers(2, 9), st.integers(2, 9)))
    sram = draw(st.integers(150, 400)) if isinstance(blocks, str) else 2000
    return (n, n_k, d, d_v), masks, {"blocks": blocks, "sram": sram, "splits": draw(st.integers(1, 5))}


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(problem=problems())
def test_computes_attention_and_counts_the_same_in_runs_and_by_algebra(schedule, problem, random_inputs):
    (n, n_k, d, d_v), masks, options = problem
    inputs = random_inputs(n, n_k, d, d_v)
    computed = simulate(schedule, inputs=inputs, **masks, **options)
    assert_computes(computed, inputs, **masks)
    assert simulate(schedule, n=n, n_k=n_k, d=d, d_v=d_v, **masks, **options) == computed
    assert closed_form(computed) == (computed.reads, computed.writes)
    assert options["blocks"] == "paper" or computed.peak <= options["sram"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (40, 9)}, {"density": 0.4}], ids=str)
def test_long_runs_of_tiles_count_as_going_tile_by_tile(schedule, mask):
    options = {"n": 101, "n_k": 131, "d": 24, "d_v": 20, "sram": 2000, "blocks": (9, 7), **mask}
    run = simulate(schedule, **options)
    assert run == simulate(schedule, **options, tile_by_tile=True)
    assert closed_form(run) == (run.reads, run.writes)


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    sizes=st.tuples(st.integers(100, 3000), st.integers(100, 3000)),
    blocks=st.tuples(st.integers(3, 40), st.integers(3, 40)),
    window=st.tuples(*[st.none() | st.integers(0, 600)] * 2),
)
def test_sampling_the_outer_blocks_under_a_mask_is_exact(schedule, sizes, blocks, window):
    run = simulate(schedule, n=sizes[0], n_k=sizes[1], d=8, sram=10**5, blocks=blocks, window=window)
    assert closed_form(run) == (run.reads, run.writes)


@pytest.mark.parametrize("schedule", ["flash1", "flash2", "split-kv", "rabe-staats", "two-pass-backward"])
@pytest.mark.parametrize("seed", range(4))
def test_sampling_under_a_block_mask_and_over_splits_is_exact(schedule, seed):
    rng = np.random.default_rng(seed)
    (n, n_k), size = rng.integers(100, 200, 2), tuple(rng.integers(4, 40, 2))
    grid = rng.random((-(-n // size[0]), -(-n_k // size[1]))) < 0.4
    mask = {"block_mask": (grid, size), "window": (70, 20) if seed % 2 else None} if seed else {}
    options = {"n": n, "n_k": n_k, "d": 8, "sram": 10**5, "blocks": tuple(rng.integers(3, 9, 2)), "splits": 11, **mask}
    assert simulate(schedule, **options) == simulate(schedule, **options, tile_by_tile=True)


def test_a_schedule_that_reads_positions_within_a_split_has_every_split_executed():
    def late_keys(machine):
        (K,) = machine.inputs("k")
        for split in machine.blocks(machine.n_k, 10):
            for j in machine.key_blocks(within=split, rows=5):
                machine.load(K, j)
                if j.start >= 80:
                    machine.load(K, j)

    assert simulate(late_keys, n=100, d=1, sram=100).reads == 120


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ("flash2", {"density": 0.5}),
        ("flash1-backward", {"density": 0.1, "causal": True}),
        ("small-cache", {"density": 0.5}),
        ("split-kv", {"splits": 10**9}),
    ],
    ids=str,
)
def test_counting_executes_no_more_at_ten_times_the_length(schedule, options):
    def executed(n):
        setup = simulate(schedule, n=n, d=64, sram=4096, **options)._setup
        return execute(setup, ExecutionMode.EXTRAPOLATE, enforce=False)._loops._executed

    assert executed(655_360) <= 2 * executed(65_536) < 2000


def test_too_many_splits_under_a_mask_are_refused():
    with pytest.raises(TooLarge, match="8,192 splits, and under a mask the limit is 1,024"):
        simulate("split-kv", n=65_536, d=64, sram=4096, splits=10**9, causal=True)
    assert simulate("split-kv", n=1, n_k=16_384, d=64, sram=4096, splits=10**9, causal=True).traffic


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_least_sram_named_works_and_one_word_less_does_not(schedule, random_inputs):
    inputs = random_inputs(7, 50, 3, 2)  # a row of 50 scores does not fit, so standard streams its softmax
    with pytest.raises(SramTooSmall, match=r"needs at least \d+") as refusal:
        simulate(schedule, inputs=inputs, sram=1, causal=True)
    run = simulate(schedule, inputs=inputs, sram=refusal.value.least, causal=True)
    assert_computes(run, inputs, causal=True)
    assert closed_form(run) == (run.reads, run.writes)
    with pytest.raises(SramTooSmall):
        simulate(schedule, inputs=inputs, sram=refusal.value.least - 1, causal=True)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_scores_beyond_the_range_of_exp_stay_exact(schedule, random_inputs):
    inputs = random_inputs(9, 11, 4, 4)
    inputs["q"][:, 0], inputs["k"][:, 0] = 40, 40
    assert_computes(simulate(schedule, inputs=inputs, sram=1000, blocks=(4, 3)), inputs)


SHAPES = [  # n, n_k, d, d_v, blocks, causal
    (1024, 1024, 64, 64, (64, 256), False),
    (1000, 1000, 64, 64, (128, 64), True),
    (100, 257, 48, 32, (16, 24), True),
    (257, 100, 48, 32, (16, 24), True),
]
WORKED_OUT_SEPARATELY = {
    "flash1": [(663552, 337920), (1276160, 648912), (97640, 35360), (33338, 19244)],
    "flash1-backward": [(1187840, 589824), (2406656, 885248), (172840, 91040), (58058, 43168)],
    "flash2": [(2162688, 66560), (650752, 65000), (132320, 3300), (55216, 8481)],
    "flash2-backward": [(1056768, 459776), (1969408, 758248), (149160, 70580), (64618, 35425)],
}


@pytest.mark.parametrize("schedule", WORKED_OUT_SEPARATELY)
def test_known_counts(schedule):
    for (n, n_k, d, d_v, blocks, causal), expected in zip(SHAPES, WORKED_OUT_SEPARATELY[schedule], strict=True):
        run = simulate(schedule, n=n, n_k=n_k, d=d, d_v=d_v, blocks=blocks, causal=causal, sram=2**18)
        assert (run.reads, run.writes) == expected


def test_traffic_by_tensor_and_in_bytes():
    run = simulate("flash2", n=100, n_k=70, d=16, d_v=8, blocks=(32, 16), sram=10_000)
    assert run.by_tensor == {"q": (1600, 0), "k": (4 * 1120, 0), "v": (4 * 560, 0), "out": (0, 800), "lse": (0, 100)}
    assert run.in_bytes(2, lse=4) == (2 * run.reads, 2 * 800 + 4 * 100)
    with pytest.raises(ValueError, match="moves no tensor 'LSE'"):
        run.in_bytes(2, LSE=4)


def test_peaks_and_flops_of_flash2():
    n, d, rows, keys = 256, 16, 32, 8
    run = simulate("flash2", n=n, d=d, blocks=(rows, keys), sram=10_000)
    assert run.peak == (rows + keys) * 2 * d + rows * keys + 3 * rows  # two statistics and one temporary
    assert run.hbm_peak == 4 * n * d + n
    # Two matmuls; scale, maximum, subtract, exp and sum per score; d + 5 per row and tile; d + 2 per row at the end.
    assert run.flops == 4 * n * n * d + 5 * n * n + n * (n // keys) * (d + 5) + n * (d + 2)
    assert simulate("standard", n=n, d=d, sram=10_000).hbm_peak == 4 * n * d + 2 * n * n


@pytest.mark.parametrize(("schedule", "resident", "streamed"), [("flash1", 1, 8), ("flash2", 0, 8), ("tall", 0, 1)])
def test_fit_takes_the_largest_resident_block(schedule, resident, streamed):
    options = {"n": 4096, "d": 64, "sram": 50_000}
    run = simulate(schedule, **options)
    assert run.blocks[1 - resident] == streamed
    larger = list(run.blocks)
    larger[resident] += 1
    with pytest.raises(SramTooSmall):
        simulate(schedule, **options, blocks=tuple(larger))


def test_paper_blocks_report_their_overflow():
    run = simulate("flash1", n=4096, d=64, sram=16_384, blocks="paper")
    assert run.blocks == (64, 64)
    assert run.peak == 5 * 64 * 64 + 3 * 64


def test_block_mask_may_be_an_object_with_leading_axes():
    blocks = np.eye(4, dtype=bool)
    options = {"n": 64, "d": 8, "sram": 2000, "blocks": (16, 16)}
    run = simulate("flash2", **options, block_mask=SimpleNamespace(blocks=blocks[None, None], block_size=16))
    assert run == simulate("flash2", **options, block_mask=(blocks, (16, 16)))
    assert run.by_tensor["k"].reads == 64 * 8

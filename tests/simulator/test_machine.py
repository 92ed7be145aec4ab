"""The rules that the machine holds a user's schedule to."""

import pickle
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

from simulator import SCHEDULES, ScheduleError, SramTooSmall, TooLarge, closed_form, simulate

SMALL = {"n": 40, "d": 4, "sram": 1000, "blocks": (4, 4)}


def first_tile(machine):
    (Q,) = machine.inputs("q")
    for i in machine.query_blocks():
        yield Q, i, machine.load(Q, i)


def uses_a_freed_tile(machine):
    for _, _, tile in first_tile(machine):
        view = tile.T
        machine.free(tile)
        view.row_sum()


def carries_a_tile_out_of_its_iteration(machine):
    total = machine.tile(4, 4)
    for _, _, tile in first_tile(machine):
        total = total + tile


def computes_on_hbm(machine):
    for Q, _, tile in first_tile(machine):
        tile @ Q


def smuggles_an_array_in(machine):
    machine.tile(4, 4) + np.ones((4, 4))


def smuggles_an_array_out(machine):
    np.asarray(machine.tile(4, 4))


def branches_on_values(machine):
    bool(machine.tile(1) > 0)


def stores_the_wrong_shape(machine):
    for Q, i, tile in first_tile(machine):
        machine.store(tile.row_sum(), Q, i)


def grows_a_tile_in_place(machine):
    column = machine.tile(4)
    column += machine.tile(4, 4)


def lists_its_blocks(machine):
    (Q,) = machine.inputs("q")
    for i in reversed(list(machine.query_blocks())):
        machine.load(Q, i)


def zips_its_loops(machine):
    for _ in zip(machine.query_blocks(), machine.key_blocks(), strict=True):
        machine.tile(1)


def indexes_with_another_axis(machine):
    for c in machine.blocks(machine.d, 2):
        machine.load(*machine.inputs("q"), c)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (uses_a_freed_tile, "no longer in SRAM"),
        (carries_a_tile_out_of_its_iteration, "update it in place"),
        (computes_on_hbm, "load it first"),
        (smuggles_an_array_in, "load it first"),
        (smuggles_an_array_out, "escape the count"),
        (branches_on_values, "cannot branch"),
        (stores_the_wrong_shape, "cannot store a tile of shape"),
        (grows_a_tile_in_place, "expected a tile of shape"),
        (lists_its_blocks, "after its iteration"),
        (zips_its_loops, "must nest"),
        (indexes_with_another_axis, "does not index q"),
        (lambda machine: machine.tile(2, 3) @ machine.tile(2, 3), "cannot multiply"),
        (lambda machine: machine.inputs("Q"), "no input 'Q'"),
        (lambda machine: [machine.allocate("out", 3) for _ in range(2)], "already holds"),
        (first_tile, "generator"),
    ],
)
def test_a_broken_rule_is_an_error_even_when_only_counting(schedule, message):
    with pytest.raises(ScheduleError, match=message):
        simulate(schedule, **SMALL)


def test_temporaries_take_room_and_in_place_updates_do_not():
    def in_place(machine):
        tile = machine.tile(10, 10)
        tile *= 2
        np.exp(tile, out=tile)

    def with_temporaries(machine):
        np.exp(machine.tile(10, 10) * 2)

    assert simulate(in_place, n=1, d=1, sram=100).peak == 100
    with pytest.raises(SramTooSmall) as refusal:
        simulate(with_temporaries, n=1, d=1, sram=299)
    assert pickle.loads(pickle.dumps(refusal.value)).least == 300


def test_capacity_is_enforced_while_computing(random_inputs):
    def greedy_only_with_values(machine):
        if machine.tile(1).peek() is not None:
            machine.tile(100)

    with pytest.raises(SramTooSmall):
        simulate(greedy_only_with_values, inputs=random_inputs(2, 2, 2, 2), sram=100)


def test_a_missing_store_shows_in_the_output_and_an_extra_load_in_the_count(random_inputs):
    def faulty_copy(machine):
        out = machine.allocate("out", machine.n, machine.d)
        for Q, i, tile in first_tile(machine):
            if i.start == 20:
                machine.load(Q, i)
            else:
                machine.store(tile, out, i)

    inputs = random_inputs(40, 40, 4, 4)
    run = simulate(faulty_copy, **SMALL, inputs=inputs)
    inputs["q"][20:24] = np.nan
    np.testing.assert_array_equal(run.outputs["out"], inputs["q"])
    assert (run.reads, run.writes) == (160 + 16, 160 - 16)
    assert simulate(faulty_copy, **SMALL) == run


@pytest.mark.parametrize(
    ("reloads", "extra"),
    [(lambda count, i: count == 0, 1), (lambda count, i: count % 2, 5), (lambda count, i: i.stop == 40, 1)],
    ids=["first", "alternate", "last"],
)
def test_unlike_iterations_are_not_taken_as_a_run(reloads, extra):
    def schedule(machine):
        for count, (Q, i, _) in enumerate(first_tile(machine)):
            if reloads(count, i):
                machine.load(Q, i)

    assert simulate(schedule, **SMALL).reads == 16 * (10 + extra)


@pytest.mark.parametrize(
    "loads",
    [
        lambda machine, i, j, count: 1 + (count == 0),
        lambda machine, i, j, count: 1 + count % 2,
        lambda machine, i, j, count: 1 + (j.start == 52),
        lambda machine, i, j, count: 1 + (count > 4 and i.start == 100) + count % 2,
        lambda machine, i, j, count: sum(1 for _ in machine.key_blocks(i)),
        lambda machine, i, j, count: sum(1 for _ in machine.query_blocks(j)),
    ],
    ids=["first", "alternate", "one key block", "one query block", "quadratic", "nested"],
)
@pytest.mark.parametrize("window", [(None, 0), (24, 0)])
def test_irregular_inner_loops_under_a_mask_are_counted_exactly(loads, window):
    def schedule(machine):
        (K,) = machine.inputs("k")
        for i in machine.query_blocks():
            for count, j in enumerate(machine.key_blocks(i)):
                for _ in range(loads(machine, i, j, count)):
                    machine.free(machine.load(K, j))

    options = SMALL | {"n": 122, "window": window}
    assert simulate(schedule, **options) == simulate(schedule, **options, tile_by_tile=True)


def test_break_frees_the_iteration():
    def schedule(machine):
        for _ in machine.query_blocks():
            for _ in machine.key_blocks():
                machine.tile(50)
                break
            machine.tile(50)

    assert simulate(schedule, **SMALL).peak == 50


def test_fit_shares_sram_between_two_resident_blocks():
    def schedule(machine):
        Q, K = machine.inputs("q", "k")
        for i in machine.query_blocks():
            for j in machine.key_blocks():
                machine.load(Q, i) @ machine.load(K, j).T

    assert simulate(schedule, n=100, d=4, sram=200).peak == 2 * 10 * 4 + 10 * 10


def test_inputs_are_not_written(random_inputs):
    def overwrites(machine):
        machine.store(machine.tile(machine.n, machine.d), *machine.inputs("q"))

    inputs = random_inputs(3, 3, 2, 2)
    with pytest.raises(ValueError, match="only the built-in"):
        closed_form(simulate(overwrites, inputs=inputs, sram=100))
    with pytest.raises(TypeError, match=r"a result of simulator\.simulate"):
        closed_form("flash2")
    assert inputs["q"].all()


ONES = np.ones((40, 4))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"schedule": "flash-2"}, ValueError, "Did you mean 'flash2'"),
        ({"n": 0}, ValueError, "n must be at least 1"),
        ({"n": None}, TypeError, "give n and d"),
        ({"d": 4.5}, TypeError, "d must be a whole number"),
        ({"sram": "228KiB"}, TypeError, "simulator.words"),
        ({"sram": 50}, SramTooSmall, "in blocks of 4 x 4 needs at least 92"),
        ({"causal": "yes"}, TypeError, "True or False"),
        ({"window": (-1, 0)}, ValueError, "at least 0"),
        ({"window": 5}, TypeError, r"\(left, right\)"),
        ({"blocks": "square"}, ValueError, "'fit', 'paper' or"),
        ({"blocks": (0, 4)}, ValueError, "query rows must be at least 1"),
        ({"splits": 0}, ValueError, "splits"),
        ({"density": float("nan")}, ValueError, "above 0 and at most 1"),
        ({"block_mask": np.ones((4, 4), bool)}, TypeError, "block size too"),
        ({"block_mask": (np.ones((4, 4), bool), 8)}, ValueError, r"shape \(5, 5\)"),
        ({"block_mask": (np.ones((5, 5)), 8)}, TypeError, "boolean"),
        ({"inputs": {"q": ONES}}, ValueError, "must hold q, k, v"),
        ({"inputs": dict.fromkeys("qkv", ONES[None])}, ValueError, "2-D"),
        ({"inputs": dict.fromkeys("qkv", ONES * 1j)}, TypeError, "real numbers"),
        ({"inputs": dict.fromkeys("qkv", ONES[:7])}, ValueError, "n is 40, but the inputs have n = 7"),
        ({"inputs": {"q": ONES, "k": ONES[:7], "v": ONES}}, ValueError, r"'k'\] must have shape \(40, 4\)"),
        ({"inputs": dict.fromkeys("qkv", ONES), "density": 0.5}, ValueError, "give a block_mask"),
        ({"inputs": dict.fromkeys("qkv", ONES), "schedule": "flash2-backward"}, ValueError, "needs inputs"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        simulate(**{"schedule": "flash2"} | SMALL | change)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_counting_a_long_sequence_is_quick(schedule, causal):
    start = time.process_time()
    simulate(schedule, n=65_536, d=64, sram=36_864, causal=causal)
    assert time.process_time() - start < 3


def test_counting_takes_memory_that_does_not_grow():
    def traced_peak(n):
        tracemalloc.start()
        simulate("flash2", n=n, d=64, sram=36_864, causal=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert max(traced_peak(4096), traced_peak(65_536)) < 200_000


@pytest.mark.parametrize(
    ("schedule", "options", "limit"),
    [
        ("flash1", {"n": 2**30, "d": 64, "causal": True}, "2,000,000"),
        ("flash2", {"n": 2**30, "d": 64, "causal": True}, "2,000,000"),
        ("flash2", {"n": 2**30, "d": 64, "density": 0.01}, "2,000,000"),
        ("flash2", {"n": 2**20, "d": 64, "tile_by_tile": True}, "2,000,000"),
        ("flash2", {"n": 2**41, "d": 64}, "1,099,511,627,776"),
        ("standard", {"inputs": dict.fromkeys("qkv", np.ones((20_000, 16)))}, "268,435,456"),
    ],
)
def test_too_large_is_refused_at_once(schedule, options, limit):
    start = time.process_time()
    with pytest.raises(TooLarge, match=f"the limit is {limit}"):
        simulate(schedule, sram=50_000, **options)
    assert time.process_time() - start < 1


def test_importing_it_loads_neither_the_kernels_nor_the_plotting(pytestconfig):
    code = "import sys, simulator; print(*{'fa_numba', 'numba', 'matplotlib', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True).split() == []

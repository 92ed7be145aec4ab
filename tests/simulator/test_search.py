"""Every schedule that the search returns computes attention within M, and none of the built-in ones beats it."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulator import SCHEDULES, SramTooSmall, search, simulate, sweep
from simulator.schedules.families import backward_candidates, forward_candidates
from tests.simulator.plain import assert_computes


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("masks", [{}, {"causal": True}, {"window": (4, 2)}], ids=str)
def test_every_result_computes_attention_within_m(backward, masks, random_inputs):
    inputs, names = random_inputs(17, 13, 4, 13), set()
    for sram in (60, 330):
        for run in search(n=17, n_k=13, d=4, d_v=13, sram=sram, backward=backward, **masks):
            computed = run.with_inputs(inputs)
            assert_computes(computed, inputs, **masks)
            assert computed == run
            assert computed.peak <= sram
            names.add(run.schedule)
    assert names >= {one.name for one in (backward_candidates if backward else forward_candidates)(4, 13, 60)}


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    sizes=st.fixed_dictionaries(
        {name: st.integers(1, 2**16) for name in ("n", "n_k")} | {name: st.integers(1, 256) for name in ("d", "d_v")}
    ),
    log_sram=st.floats(5, 20),
    backward=st.booleans(),
)
def test_the_best_lies_between_the_lower_bound_and_every_built_in_schedule(sizes, log_sram, backward):
    sram = int(2**log_sram)
    runs = search(**sizes, sram=sram, backward=backward)
    assert [run.traffic for run in runs] == sorted(run.traffic for run in runs)
    assert runs[0].traffic >= runs[0].lower_bound
    for name in (name for name in SCHEDULES if name.endswith("backward") == backward):
        with suppress(SramTooSmall):
            assert runs[0].traffic <= simulate(name, **sizes, sram=sram).traffic


@pytest.mark.parametrize(
    ("options", "winner", "built_in", "gain"),
    [
        ({"d": 256, "sram": 1024}, "scores stored, d cut", "small-cache", 1.6),
        ({"d": 32, "d_v": 512, "sram": 2**16}, "queries resident, scores recomputed", "tall", 3),
        ({"d": 64, "n_k": 77, "sram": 12_000}, "all keys resident", "tall", 1.5),
        ({"d": 64, "sram": 2**11, "backward": True}, "P and dS stored", "atomic-backward", 1.1),
    ],
)
def test_it_finds_what_the_built_in_schedules_miss(options, winner, built_in, gain):
    runs = search(n=2**16, **options)
    assert runs[0].schedule.startswith(winner)
    assert gain * runs[0].traffic < min(run.traffic for run in runs if run.schedule == built_in)


@pytest.mark.quick
def test_best_in_a_sweep_is_the_first_result():
    (point,), runs = sweep("best", n=4096, d=32, sram=20_000), search(n=4096, d=32, sram=20_000)
    assert (point.traffic, point.note) == (runs[0].traffic, runs[0].schedule)
    assert f"<td>{runs[0].traffic / runs[0].lower_bound:.3f}</td>" in runs._repr_html_()
    assert str(runs).count(f"\n{runs[0].schedule}  ") == 1 and str(runs).endswith("than standard attention.")


@pytest.mark.parametrize("backward", [False, True])
def test_the_least_sram_named_works(backward):
    with pytest.raises(SramTooSmall, match="no schedule fits") as refusal:
        search(n=100, d=16, sram=2, backward=backward)
    assert search(n=100, d=16, sram=refusal.value.least, backward=backward)

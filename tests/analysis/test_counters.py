"""All of the comparison with hardware counters that needs no profiler."""

import json

import numpy as np
import pytest

from analysis import counter_experiments, counter_report, counters, ncu
from fa_numba import reference
from tools.ptx_interpreter import HOPPER, InterpretedDevice


def run(experiment):
    """The arrays afterwards, and the bytes read and written."""
    device, rng = InterpretedDevice(), np.random.default_rng(0)
    arrays = {name: device.upload(rng.normal(size=x.shape).astype(x.dtype)) for name, x in experiment.arrays.items()}
    counter_experiments.launcher(experiment, device, arrays)()
    (launch,) = device.launches
    return {name: array.host for name, array in arrays.items()}, (launch.read, launch.written)


@pytest.mark.interpreted
@pytest.mark.parametrize("sram", [512, pytest.param(128, marks=pytest.mark.exhaustive)])
def test_algorithm_one_computes_attention_and_moves_what_the_simulator_counts(sram):
    experiment = counter_experiments.algorithm_one(HOPPER, heads=2, n=48, d=8, sram=sram)
    arrays, moved = run(experiment)
    expected = reference.attention(*(arrays[name] for name in "qkv"), layout="hsd")
    np.testing.assert_allclose(arrays["out"], expected, atol=1e-5)
    assert moved == experiment.simulated


@pytest.mark.interpreted
@pytest.mark.exhaustive
@pytest.mark.parametrize(("consumers", "keys"), counter_experiments.TILE_SHAPES)
def test_retiled_forward_computes_attention_and_moves_what_the_simulator_counts(consumers, keys):
    experiment = counter_experiments.retiled_forward(HOPPER, 2, 350, consumers, keys)
    arrays, moved = run(experiment)
    expected = reference.attention(*(arrays[name] for name in "qkv"), layout="bhsd")
    np.testing.assert_allclose(arrays["out"].astype(float), expected, atol=2**-7)
    assert moved == experiment.simulated


@pytest.fixture(scope="module")
def expected():
    launches = [launch for each in counter_experiments.experiments(HOPPER) for launch in each.program.launches]
    return counters.expectations(HOPPER, {repr(launch.spec): launch.spec.builder for launch in launches})


def save_run(folder, expected, read=lambda count: f"{count:,}", lost_kernels=0):
    """A made-up log in ncu's format, in which each experiment's kernels share its simulated bytes."""
    lines = ["==PROF== Connected to process 1", '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"']
    kernels = [(name, each) for each in expected["experiments"] for name in each["kernels"]]
    for number, (name, each) in enumerate(kernels[lost_kernels:]):
        reads, writes = (count // len(each["kernels"]) for count in each["simulated"])
        values = {ncu.L2_READ: read(reads), ncu.L2_WRITTEN: writes, ncu.DRAM_READ: "9,000"}
        for metric in counter_report.METRICS:
            lines.append(f'"{number}","{name}","{metric}","byte","{values.get(metric, "n/a")}"')
    (folder / counter_report.COUNTERS).write_text("\n".join(lines))
    (folder / counter_report.EXPECTED).write_text(json.dumps(expected))


def test_report_is_drawn_from_a_saved_run(tmp_path, expected):
    save_run(tmp_path, expected, lambda count: f"{count * 1.009:,.0f}")
    counter_report.main(tmp_path)
    assert (tmp_path / "counters.md").read_text().count("+0.900%") == len(expected["experiments"])
    assert (tmp_path / "counters.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"read": lambda count: int(count * 0.989)}, "differ from the simulator's"),
        ({"read": lambda count: "n/a"}, "differ from the simulator's"),
        ({"lost_kernels": 1}, "should have the kernels"),
    ],
    ids=["too few bytes", "no counter", "lost kernel"],
)
def test_report_fails(tmp_path, expected, damage, message):
    save_run(tmp_path, expected, **damage)
    with pytest.raises(SystemExit, match=message):
        counter_report.main(tmp_path)

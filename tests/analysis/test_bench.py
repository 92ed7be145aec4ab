"""The benchmark harness, on made-up cases and on the suites that need no GPU."""

import json
import math
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

from analysis.bench import __main__ as commands
from analysis.bench import draws, report, results, runner, suites, timing
from analysis.bench.cases import SHARE, Case, Record
from analysis.bench.workloads import ARRAYS, EAGER, JAX, OUR_FLEX, OURS, PYTORCH, Blocks, Cache, Dense, Workload

SPEEDS = {"a": (1.0, 2.0, 8.0), "b": (2.0, 2.0, 4.0), "c": (1.0, 4.0, 1.0)}  # the costs of ours and of two peers


def invoke(*arguments):
    return CliRunner().invoke(commands.app, [*map(str, arguments)])


def measure(costs, record):
    record.add("Speed", dict(zip(("ours", "first", "second"), costs, strict=False)), ["first", "second"], work=8.0)


def made_up(rows=SPEEDS, hardware="a card", suite="grid"):
    found = results.Results(suite, hardware, whole=True, finished=True, versions={"torch": "2"})
    for name, costs in rows.items():
        found.records.append(record := Record(name))
        measure(costs, record)
    return found


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def cases(monkeypatch):
    """The cases of each suite, for the test to fill in."""
    monkeypatch.setattr(suites, "cases_of", lambda name, seed=0: chosen[name])
    monkeypatch.setattr(runner, "_hardware", lambda suite: "a card")
    monkeypatch.setattr(runner, "free_memory", lambda: None)
    return (chosen := {"grid": [Case(name, partial(measure, costs)) for name, costs in SPEEDS.items()]})


def test_turns_alternate_and_a_slow_contender_is_timed_once():
    order = []
    clock = timing.Clock(lambda run, repeats: order.append((run(), repeats)) or run(), rest=0)
    times = timing.milliseconds({"a": lambda: 1, "b": lambda: 8, "slow": lambda: 10}, 2, clock)
    assert times == {"a": 1, "b": 8, "slow": 10}
    assert order == [(1, 1), (8, 1), (10, 1), (8, 2), (1, 8), (1, 8), (8, 2)]


def test_a_table_has_a_column_for_each_contender_and_a_median_beside_the_mean():
    assert report.markdown(made_up()).splitlines() == [
        "| Speed | ours | first | second | Speed-up |",
        "|---|---|---|---|---|",
        "| a | 8.00 | 4.00 | 1.00 | 2.00 |",
        "| b | 4.00 | 4.00 | 2.00 | 1.00 |",
        "| c | 8.00 | 2.00 | 8.00 | 4.00 |",
        "| Our speed-up, geometric mean |  | **2.00** | **2.52** |  |",
        "| Our speed-up, median |  | 2.00 | 2.00 |  |",
        "| Our speed-up, range |  | 1.00 to 4.00 | 1.00 to 8.00 |  |",
        "",
        "Measured on a card, with torch 2.",
    ]


def test_a_long_table_shows_its_worst_rows_and_summarises_all():
    lines = report.markdown(made_up({f"row {n}": (1.0, float(n)) for n in range(41, 0, -1)})).splitlines()
    assert [line.split(" | ")[0] for line in lines[2:12]] == [f"| row {n}" for n in range(1, 11)]
    assert "the worst 10 of 41" in lines[0] and "| Our speed-up, median |  | 21.00 |  |" in lines


def test_drawn_calls_are_also_listed_by_share_and_summed_up_by_kind():
    found = made_up({})
    for name, share, kinds in (("a", 0.9, ["bias"]), ("b", 0.5, ["bias", "mask"]), ("c", 0.1, ["mask"])):
        found.records.append(record := Record(name))
        costs = {"ours": 1.0} | ({} if name == "c" else {"peer": 2 * share})
        record.add("Forward, µs", costs, ["peer"], extra={SHARE: share}, kinds=kinds)
    _, by_share, by_kind, _ = (part.splitlines()[2:] for part in report.markdown(found).split("\n\n"))
    assert [line[2] for line in by_share] == ["c", "b", "a"]
    assert by_kind == ["| mask | 2 | 0.300 | 0.100 | 1.00 | 1.00 |", "| bias | 2 | 0.700 | 0.500 | 1.40 | 1.00 |"]


@pytest.mark.parametrize(("fastest", "peer"), [(False, None), (True, "third")])
def test_no_other_peer_stands_in_for_a_first_that_cannot_run(fastest, peer):
    record = Record("row")
    record.add("ms", {"ours": 1, "second": 3, "third": 2}, ["first", "second", "third"], fastest=fastest)
    assert record.figures[0].peer == peer


def test_a_loss_is_judged_by_the_ratio_to_the_peer():
    slow_card = {name: tuple(3 * cost for cost in costs) for name, costs in SPEEDS.items()}
    assert results.compare([made_up(slow_card, "another")], [made_up()], 0.05)[1] == []
    _, slower = results.compare([made_up(slow_card | {"b": (8.0, 6.0)}, "another")], [made_up()], 0.05)
    assert slower == ["0.75 of its speed: grid; Speed; b; ours went from 1.00x first to 0.75x"]


def test_a_figure_with_no_peer_is_compared_only_on_the_same_hardware():
    saved = [made_up({"a": (1.0,)})]
    assert results.compare([made_up({"a": (2.0,)})], saved, 0.05)[1][0].startswith("0.50 of its speed")
    assert results.compare([made_up({"a": (2.0,)}, "another")], saved, 0.05) == ([], [])


def test_compare_fails_on_a_loss_on_nothing_in_common_and_on_another_kind_of_file(tmp_path):
    made_up().save(tmp_path)
    (run := tmp_path / "run").mkdir()
    for rows, status in ((SPEEDS, 0), ({"a": (1.1, 2.0)}, 1), ({"z": (1.0, 2.0)}, 1)):
        made_up(rows).save(run)
        assert invoke("compare", run, tmp_path).exit_code == status
    (run / "other.json").write_text("[]")
    assert "other.json does not hold" in invoke("compare", run, tmp_path).output


def test_failures_stop_nothing_else_and_each_row_is_saved_at_once(cases, tmp_path):
    def stops(record):
        record.notes.append(json.loads((tmp_path / "grid.json").read_text())["records"][-1]["name"])
        raise MemoryError

    cases["grid"][1:1] = [Case("stops", stops), Case("wrong", lambda record: record.check("dq", math.nan))]
    cases["wide"] = cases["grid"][:1]
    outcome = invoke("run", "models", "grid", "wide", "--output", tmp_path)
    assert outcome.exit_code == 1
    assert all(text in outcome.output for text in ("models: KeyError", "grid, stops: it stopped", "dq is wrong"))
    grid, wide = results.read(tmp_path)
    assert grid.figures == made_up().figures and grid.records[1].notes == ["a"] and wide.finished


def test_only_whole_runs_reach_the_manual(cases, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "DOCS", docs := tmp_path / "docs")
    (docs / "figures").mkdir(parents=True)
    page, text = (
        docs / "page.md",
        "a\n<!-- bench: grid -->\nold\n<!-- /bench -->\n<!-- bench: wide -->\nold\n<!-- /bench -->\n",
    )
    page.write_text(text)
    run = tmp_path / "run"
    assert invoke("run", "grid", "--first", 2, "--output", run).exit_code == 0
    empty = text.replace("old\n", "\n")
    assert invoke("docs", run).exit_code == 1 and page.read_text() == empty
    shutil.rmtree(run)
    assert invoke("run", "grid", "--output", run).exit_code == invoke("docs", run).exit_code == 0
    assert page.read_text() == empty.replace("\n\n", f"\n\n{report.markdown(*results.read(docs / 'results'))}\n\n", 1)
    assert (docs / "figures" / "grid.png").stat().st_size


def test_headlines_sum_up_the_suites_that_are_saved():
    page = "<!-- bench headlines: wide grid -->\nold\n<!-- /bench -->"
    assert report.with_tables(page, [made_up(), made_up(suite="models")]).splitlines()[2:-2] == [
        "| Suite | Table | Calls | Peer | Geometric mean | Median | Range |",
        "|---|---|---|---|---|---|---|",
        "| `grid` | Speed | 3 | first | **2.00** | 2.00 | 1.00 to 4.00 |",
    ]


def test_the_manual_shows_the_saved_results():
    saved = results.read(commands.DOCS / "results")
    saved_suites = {each.suite for each in saved}
    assert saved_suites <= {*suites.MODULES}
    for page in (path.read_text("utf-8") for path in commands.DOCS.glob("*.md")):
        names = [region["suites"].split() for region in report.REGION.finditer(page)]
        assert len(names) == page.count("<!-- bench") and {name for own in names for name in own} <= saved_suites
        assert report.with_tables(page, saved) == page


@pytest.mark.parametrize("suite", suites.MODULES)
def test_every_suite_has_rows_of_distinct_names(suite):
    for library in ("torch", "cupy", *{"jax": ["jax"], "model": ["transformers"]}.get(suites.MODULES[suite], ())):
        pytest.importorskip(library)
    names = [case.name for case in suites.cases_of(suite)]
    assert 0 < len(names) == len(set(names))


def test_the_cpu_suite(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert invoke("run", "cpu", "--first", 1, "--rounds", 1, "--output", tmp_path).exit_code == 0
    (found,) = results.read(tmp_path / "cpu-part.json")
    assert [each.peer for each in found.figures] == ["PyTorch"] * 2 and len(found.records[0].errors) == 2
    assert found.versions["torch"] == torch.__version__


def test_a_seed_fixes_the_drawn_calls():
    first, again, other = ([*draws.draw(seed, "cuda", draws.INTERFACES)] for seed in (1, 1, 2))
    assert first == again != other


SMALL = Workload("small", 2, 4, 96, 32, peers=(PYTORCH,), dtype="float32", kv_heads=2, device="cpu")


@pytest.mark.parametrize(
    ("interface", "changes"),
    [
        (ARRAYS, {"bias": Dense("qkh"), "bias_grad": True, "mask": Dense("bk", padding=True), "causal": True}),
        (ARRAYS, {"blocks": Blocks(16, 0.5, by_head=True), "layout": "fused", "alibi": True}),
        (ARRAYS, {"n": 4, "n_k": 128, "used": (50, 128), "cache": Cache(), "causal": True, "window": 20}),
        (EAGER, {"batch": 1, "lengths": (6, 60, 30), "causal": True}),
        (JAX, {"used": (30, 96), "layout": "bhsd", "bias": Dense("bk"), "bias_grad": True}),
        (OUR_FLEX, {"mask_mod": "documents", "relative_bias": True}),
    ],
)
def test_we_and_the_peer_compute_what_the_check_does(interface, changes):
    pytest.importorskip("torch")
    pytest.importorskip("jax" if interface == JAX else "torch")
    from analysis.bench import checks, contenders, inputs

    work = replace(SMALL, interface=interface, **changes)
    data = inputs.random_data(work)
    peer = contenders.checked_contenders(work, own := Record(OURS), data=data)[PYTORCH]
    computed, work = (peer.forward(), *peer.backward()), replace(work, layout="bshd")
    checks.check(work, data, computed, theirs := Record(PYTORCH))
    assert len(own.errors) == len(theirs.errors) == (1 if work.cache else 4)
    assert max(*own.errors.values(), *theirs.errors.values()) < 1e-5
    checks.check(replace(work, softcap=1.0), data, computed, theirs)
    assert len(theirs.failures) == len(own.errors)


def test_our_tangents_agree_with_the_peers():
    pytest.importorskip("torch")
    from analysis.bench.suites.tangents import measure

    measure(replace(SMALL, kv_heads=4), record := Record("small"), timing.Clock(lambda run, repeats: 1.0, rest=0))
    assert len(record.figures) == len(record.errors) == 2 and max(record.errors.values()) < 1e-5


@pytest.mark.parametrize(("bandwidth", "shares"), [(math.inf, (0.5, 0.5)), (147_456, (1, 2))])
def test_the_share_is_the_longer_of_the_plain_calls_part_and_a_copy(monkeypatch, bandwidth, shares):
    torch = pytest.importorskip("torch")
    from analysis.bench.shares import measure

    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(timing, "CPU", timing.Clock(lambda run, repeats: 1.0, rest=0))
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: bandwidth)
    measure(replace(SMALL, batch=1, blocks=Blocks(16, 0.5)), [], record := Record("half live"))
    assert [each.extra[SHARE] for each in record.figures] == pytest.approx(shares)


def test_a_small_model_trains_as_with_sdpa_and_generates(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from analysis.bench.suites import model

    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    setup = model.Setup(heads=4, layers=1, vocabulary=50, tokens=32, steps=4, new_tokens=1, device="cpu")
    model.training(setup, record := Record("small", rounds=1))
    model.generation(setup, 2, 32, record)
    assert len(record.figures) == 5 and record.errors["the loss"] < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("latent", [None, 32])
def test_the_suite_of_chosen_keys_checks_what_it_times(latent, monkeypatch):
    pytest.importorskip("torch")
    from analysis.bench.suites import chosen_keys

    monkeypatch.setattr(chosen_keys, "DEVICE", "cpu")
    monkeypatch.setattr(
        Record, "time", lambda record, runs: {name: timing.host_turn(run) for name, run in runs.items()}
    )
    model, record = chosen_keys.Model(4, 2, 64, 8, 2, latent), Record("small")
    for measure in (chosen_keys._throughput, chosen_keys._beside_a_mask):
        measure(model, 10, 200, record)
    assert not record.failures and len(record.errors) == len(record.figures) == 4
    lists = chosen_keys.lists_of(model, 2000, 10)
    assert 0.89 < (lists[:, 1:] == lists[:, :-1]).float().mean() < 0.91

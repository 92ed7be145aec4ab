"""The examples in the simulator's pages run and print what the pages show, and the figures can be drawn."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import simulator
from analysis import simulator_figures
from fa_numba.cli.commands import app

DOCS = Path(__file__).parents[2] / "docs"


def run_command(line):
    if line == "python -m analysis.simulator_figures":
        return simulator_figures.main(Path("figures"))
    program, *arguments = shlex.split(line)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (program, result.exit_code) == ("fa-numba", 0), result.output
    print(result.stdout, end="")


@pytest.mark.parametrize("page", ["simulator.md", "estimates.md", "io-analysis.md"])
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / page).read_text("utf-8")
    namespace, printed = {}, None
    examples = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
    assert examples
    for (language, body), (next_language, _) in zip(examples, [*examples[1:], (None, None)], strict=True):
        if language == "text":
            assert body == printed
            continue
        if language == "sh":
            for line in body.splitlines():
                run_command(line)
        else:
            exec(body, namespace)
            if named := re.match(r"# (\w+\.py)\n", body):
                Path(named[1]).write_text(body)
        printed = capsys.readouterr().out
        assert language == "sh" or not printed or next_language == "text", "the page must show what its code prints"
    for figure in re.findall(r"\((figures/.+?)\)", text):
        assert (tmp_path / figure).exists() or figure == "figures/counters.png"  # which needs a GPU


def test_the_reference_names_the_whole_interface():
    text = "".join((DOCS / page).read_text("utf-8") for page in ("simulator.md", "estimates.md"))
    assert [name for name in (*simulator.__all__, *simulator.SCHEDULES, *simulator.GPUS) if name not in text] == []


@pytest.mark.parametrize(("online", "passes"), [(False, 3), (True, 2)])
def test_the_softmax_in_the_figure_is_a_softmax(online, passes):
    row = np.random.default_rng(0).normal(size=50)
    run, _ = simulator_figures.softmax_run(row + 1000, online=online, block=8)
    np.testing.assert_allclose(run.outputs["softmax"][0], np.exp(row) / np.exp(row).sum())
    assert (run.reads, run.writes) == (50 * passes, 50)


def test_the_running_statistics_are_those_of_each_prefix():
    row, values = np.array([2.0, 1, 4, 3]), np.array([10.0, 20, 30, 40])
    maxima = np.maximum.accumulate(row)
    expected = [maxima, np.exp(row).cumsum() / np.exp(maxima), (np.exp(row) * values).cumsum() / np.exp(maxima)]
    np.testing.assert_allclose(simulator_figures.running_statistics(row, values), np.transpose(expected))

"""Run the benchmarks, compare two runs, and write the manual's tables."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from analysis.bench import report, results, runner
from analysis.bench.suites import MODULES, ON_GPU, SEED

DOCS = Path(__file__).parents[2] / "docs"
app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)


@app.command()
def run(
    suites: Annotated[list[str], Argument(help=f"Any of {', '.join(MODULES)}; or gpu, for all that need one.")],
    output: Annotated[Path, Option(file_okay=False, help="Gets a file for each suite.")] = Path("benchmark-results"),
    only: Annotated[str, Option(help="Run the rows whose name has this in it.")] = "",
    first: Annotated[int | None, Option(min=1, help="Run this many rows of each suite.")] = None,
    seed: Annotated[int, Option(min=0, help="Of the random shapes.")] = SEED,
    rounds: Annotated[int | None, Option(min=1, help="Turns for each contender; by default 3 or 5.")] = None,
) -> None:
    """Check and time some suites. Needs PyTorch."""
    names = [*dict.fromkeys(name for each in suites for name in (ON_GPU if each == "gpu" else [each]))]
    if unknown := set(names) - set(MODULES):
        raise typer.BadParameter(f"there is no suite {unknown.pop()!r}; choose from {', '.join(MODULES)}")
    _finish(runner.run(names, output, only=only, first=first, seed=seed, rounds=rounds))


@app.command()
def compare(
    run: Annotated[Path, Argument(exists=True, help="A file or a folder of results.")],
    saved: Annotated[Path, Argument(exists=True, help="Earlier ones; by default, the manual's.")] = DOCS / "results",
    tolerance: Annotated[float, Option(min=0, max=1, help="The share of its speed that a figure may lose.")] = 0.05,
) -> None:
    """List what got slower, by the ratio to the peer where there is one."""
    summary, slower = results.compare(results.read(run), results.read(saved), tolerance)
    print(*summary, sep="\n")
    _finish(slower if summary else ["the two runs have no figure that can be compared"])


@app.command()
def docs(run: Annotated[Path, Argument(exists=True, help="A file or a folder of results.")]) -> None:
    """Keep results in docs/results, and write the manual's tables from all that is kept there."""
    (kept := DOCS / "results").mkdir(exist_ok=True)
    left_out = []
    for each in results.read(run):
        if each.whole and each.finished and not any(record.failures for record in each.records):
            each.save(kept)
            if each.suite == "grid":
                report.plot(each, DOCS / "figures" / "grid.png")
        else:
            left_out.append(f"{each.suite} was left out: only some of its rows ran, or one failed")
    saved = results.read(kept)
    for page in DOCS.glob("*.md"):
        page.write_text(report.with_tables(page.read_text("utf-8"), saved), "utf-8")
    _finish(left_out)


def _finish(problems: list[str]) -> None:
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    app()

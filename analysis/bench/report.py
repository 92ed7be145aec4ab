"""Tables and a plot from a suite's results, and their places in the manual. None of it needs a GPU."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from analysis.bench.cases import SHARE, Figure
from analysis.bench.results import Results

REGION = re.compile(
    r"(?P<start><!-- bench(?P<headlines> headlines)?: (?P<suites>[\w -]+) -->\n).*?(?P<end><!-- /bench -->)", re.DOTALL
)
_MOST_ROWS, _WORST_ROWS = 30, 10  # a longer table shows only its worst rows
_SUMMARIES: dict[str, Callable[[list[float]], str]] = {
    "geometric mean": lambda ratios: f"**{statistics.geometric_mean(ratios):.2f}**",
    "median": lambda ratios: f"{statistics.median(ratios):.2f}",
    "range": lambda ratios: f"{min(ratios):.2f} to {max(ratios):.2f}",
}


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    notes = [note for record in results.records for note in record.notes]
    if errors := [error for record in results.records for error in record.errors.values()]:
        notes.append(f"The largest error was {max(errors):.1e}.")
    tables = (table for title, figures in _by_table(results).items() for table in _tables(title, figures))
    return "\n\n".join([*tables, "\n".join([*notes, f"Measured on {results.hardware}, with {versions}."])])


def headlines(saved: Iterable[Results]) -> str:
    """One row of speed-ups for each table that has a peer."""
    rows = []
    for results in saved:
        for title, figures in _by_table(results).items():
            if speedups := [each.speedup(each.peer) for each in figures if each.peer]:
                first, *others = _distinct(each.peer for each in figures if each.peer)
                row = {"Suite": f"`{results.suite}`", "Table": title.partition(",")[0], "Calls": len(speedups)}
                row["Peer"] = "varies" if others else first
                rows.append(row | {name.capitalize(): summary(speedups) for name, summary in _SUMMARIES.items()})
    return _lines("Suite", _distinct(name for row in rows for name in row), rows) if rows else ""


def _tables(title: str, figures: list[Figure]) -> list[str]:
    """Drawn calls also get their worst rows by share, and a summary by kind."""
    if not any(each.kinds for each in figures):
        return [_table(title, figures)]
    worst = sorted(figures, key=lambda each: each.extra[SHARE])[:_WORST_ROWS]
    by_share = _table(f"{title}: the worst {len(worst)} of {len(figures)} by share", worst, summed=False)
    return [_table(title, figures, _WORST_ROWS), by_share, _by_kind(f"{title.partition(',')[0]}, by kind", figures)]


def _by_kind(title: str, figures: list[Figure]) -> str:
    """The lowest median share comes first."""
    rows: list[dict[str, Any]] = []
    for kind in _distinct(kind for each in figures for kind in each.kinds):
        own = [each for each in figures if kind in each.kinds]
        rows.append(row := {title: kind, "Calls": len(own)})
        speedups = [each.speedup(each.peer) for each in own if each.peer]
        for name, ratios in ((SHARE, [each.extra[SHARE] for each in own]), ("Speed-up", speedups)):
            row |= {f"{name}, median": statistics.median(ratios), f"{name}, worst": min(ratios)} if ratios else {}
    rows.sort(key=lambda row: row[f"{SHARE}, median"])
    return _lines(title, _distinct(name for row in rows for name in row), rows)


def _table(title: str, figures: list[Figure], most_rows: int = _MOST_ROWS, *, summed: bool = True) -> str:
    speedups = [each.speedup(each.peer) for each in figures if each.peer]
    peers = _distinct(name for each in figures for name in each.peers)
    ratios = {name: [each.speedup(name) for each in figures if name in each.peers] for name in peers}
    if len({each.peer for each in figures if each.peer}) > 1:
        ratios["Speed-up"] = speedups
    footers = [
        {title: f"Our speed-up, {name}"} | {column: summary(own) for column, own in ratios.items()}
        for name, summary in _SUMMARIES.items()
        if summed and len(speedups) > 1
    ]
    heading = title
    if len(speedups) > most_rows:
        heading = f"{title}: the worst {_WORST_ROWS} of {len(speedups)}"
        figures = sorted((x for x in figures if x.peer), key=lambda x: x.speedup(str(x.peer)))[:_WORST_ROWS]
    rows = [{title: each.row} | _shown(each) | each.extra for each in figures]
    for row, each in zip(rows, figures, strict=True):
        if each.peer:
            row["Speed-up"] = f"{each.speedup(each.peer):.2f}" + f" over {each.peer}" * ("Speed-up" in ratios)
    contenders = _distinct([*(name for each in figures for name in each.costs), *peers])
    columns = _distinct([title, *contenders, *["Speed-up"] * bool(speedups), *(name for row in rows for name in row)])
    return _lines(heading, columns, rows + footers)


def _lines(heading: str, columns: list[str], rows: list[dict[str, Any]]) -> str:
    lines = [[heading, *columns[1:]], *([_cell(row.get(name, "")) for name in columns] for row in rows)]
    header, *body = (f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines)
    return "\n".join([header, "|---" * len(columns) + "|", *body])


def _by_table(results: Results) -> dict[str, list[Figure]]:
    return {each.table: [own for own in results.figures if own.table == each.table] for each in results.figures}


def _shown(figure: Figure) -> dict[str, Any]:
    return {name: figure.work / cost if figure.work else cost for name, cost in figure.costs.items()}


def _cell(value: Any) -> str:
    """Three digits, or a whole number."""
    return (f"{value:#.3g}" if abs(value) < 99.95 else f"{value:,.0f}") if isinstance(value, float) else str(value)


def _distinct(names: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(names)]


def plot(results: Results, path: Path) -> None:
    """A panel of bars for each table. All the tables have the same rows."""
    from matplotlib import figure

    tables, names = _by_table(results), _distinct(name for each in results.figures for name in each.costs)
    drawing, width = figure.Figure((12, 1.5 + 3 * len(tables)), layout="constrained"), 0.8 / len(names)
    panels = drawing.subplots(len(tables), sharex=True, squeeze=False)[:, 0]
    for axes, (title, rows) in zip(panels, tables.items(), strict=True):
        for place, name in enumerate(names):
            heights = [_shown(row).get(name, 0) for row in rows]
            axes.bar([x + place * width for x in range(len(rows))], heights, width, align="edge", label=name)
        axes.set(ylabel=title, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
    panels[-1].set_xticks([x + 0.4 for x in range(len(rows))], [row.row for row in rows], rotation=35, ha="right")
    drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    drawing.suptitle(results.hardware)
    drawing.savefig(path, dpi=90)


def with_tables(page: str, saved: Sequence[Results]) -> str:
    """Fills a page's marked regions. A suite that is not saved gets no table."""
    by_suite = {results.suite: results for results in saved}

    def filled(region: re.Match[str]) -> str:
        names = region["suites"].split()
        own = [by_suite[name] for name in names if name in by_suite]
        parts = [headlines(own)] if region["headlines"] else map(markdown, own)
        return "\n".join([region["start"], *(part + "\n" for part in parts), region["end"]])

    return REGION.sub(filled, page)

"""A suite's results as a JSON file, and the comparison of two runs."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from analysis.bench.cases import Figure, Record


@dataclass
class Results:
    suite: str
    hardware: str
    whole: bool  # the run asked for the suite's usual rows
    finished: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)

    @property
    def figures(self) -> list[Figure]:
        return [figure for record in self.records for figure in record.figures]

    def save(self, folder: Path) -> None:
        """A part of a suite does not overwrite the whole, and a run that is killed leaves the last file."""
        path = folder / f"{self.suite}{'' if self.whole else '-part'}.json"
        (unfinished := path.with_suffix(".tmp")).write_text(json.dumps(asdict(self), indent=1) + "\n", "utf-8")
        unfinished.replace(path)


def read(path: Path) -> list[Results]:
    """From a file, or from all of a folder's. A suite's part comes before its whole."""
    found = []
    for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
        try:
            data = json.loads(file.read_text("utf-8"))
            records = [Record(**own | {"figures": [Figure(**x) for x in own["figures"]]}) for own in data["records"]]
            found.append(Results(**data | {"records": records}))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise SystemExit(f"{file} does not hold a suite's results: {error!r}") from error
    return found


def compare(run: Sequence[Results], saved: Sequence[Results], tolerance: float) -> tuple[list[str], list[str]]:
    """Returns a line for each table that both have, and one for each figure that lost more than the `tolerance`."""
    earlier = {(old.suite, each.table, each.row): (old, each) for old in saved for each in old.figures}
    tables, slower = defaultdict[str, list[float]](list), []
    for new in run:
        for figure in new.figures:
            if match := earlier.get((new.suite, figure.table, figure.row)):
                for change, text in _changes(figure, match[1], new.hardware == match[0].hardware):
                    tables[title := f"{new.suite}; {figure.table}"].append(change)
                    if change < 1 - tolerance:
                        slower.append((change, f"{change:.2f} of its speed: {title}; {figure.row}; {text}"))
    summary = [
        f"{title}: {statistics.geometric_mean(own):.3f} of the saved speed as a geometric mean, "
        f"and {statistics.median(own):.3f} as a median, over {len(own)} figures"
        for title, own in tables.items()
    ]
    return summary, [text for _, text in sorted(slower)]


def _changes(new: Figure, old: Figure, same_hardware: bool) -> Iterator[tuple[float, str]]:
    """The new speed over the old, for each of our contenders. With no peer in common, the hardware must be the same."""
    for name in (name for name in new.costs if name in old.costs and name not in new.peers):
        if new.peer in old.peers:
            before, after = (each.costs[str(new.peer)] / each.costs[name] for each in (old, new))
            yield after / before, f"{name} went from {before:.2f}x {new.peer} to {after:.2f}x"
        elif same_hardware:
            yield old.costs[name] / new.costs[name], f"{name}, which has no peer"

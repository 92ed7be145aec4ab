"""Several estimates side by side."""

from collections.abc import Iterable

from simulator.display import Displayed, Report, number
from simulator.gpu.estimates import COLUMNS, Estimate, caveats, cells_of, describe


class Comparison(Displayed):
    """Estimates that differ in their schedule, and in at most one of n and the size of the L2 cache."""

    def __init__(self, estimates: Iterable[Estimate]) -> None:
        self.estimates = list(estimates) if isinstance(estimates, Iterable) else []
        if not self.estimates or not all(isinstance(one, Estimate) for one in self.estimates):
            raise TypeError("expected a list of results of simulator.estimate")
        self.varies = "l2_bytes" if len({one.gpu.l2_bytes for one in self.estimates}) > 1 else "n"
        titles = sorted({self._title_of(one) for one in self.estimates})
        if len(titles) > 1:
            raise ValueError(f"estimates may differ only in n or in l2_bytes, got {titles[0]} and {titles[1]}")
        self.title = titles[0]

    def value_of(self, one: Estimate) -> int:
        return one.setting["n"] if self.varies == "n" else one.gpu.l2_bytes

    def _title_of(self, one: Estimate) -> str:
        setting = dict(one.setting)
        if self.varies == "n":
            del setting["n"]
            if all(each.setting["n_k"] == each.setting["n"] for each in self.estimates):
                del setting["n_k"]
        return f"{one.gpu.name}: {describe(setting)}"

    def _report(self) -> Report:
        rows = [[one.schedule, number(self.value_of(one)), *cells_of(one)] for one in self.estimates]
        notes = list(dict.fromkeys(note for one in self.estimates for note in caveats(one.gpu)))
        return Report(self.title, [["schedule", self.varies, *COLUMNS], *rows], notes, names_first=True)

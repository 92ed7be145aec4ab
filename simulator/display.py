"""Tables of results, as text for a terminal and as HTML for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_SCALES = {"M": "million", "G": "billion", "T": "trillion"}


class Report(NamedTuple):
    """A title, rows of cells, and notes. The first row is the header."""

    title: str
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    names_first: bool = False  # aligns the first column to the left

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if self.names_first:
            rows = [[first.ljust(widths[0]), *others] for first, *others in rows]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([printable(self.title), *lines, *map(printable, self.notes)])

    def html(self) -> str:
        def element(tag: str, text: str) -> str:
            return f"<{tag}>{escape(printable(text))}</{tag}>"

        rows = ("".join(element("td" if n else "th", cell) for cell in row) for n, row in enumerate(self.rows))
        body = element("caption", self.title) + "".join(f"<tr>{row}</tr>" for row in rows)
        # The class stops Jupyter from typesetting a name that contains dollar signs.
        notes = "".join(element("p", note) for note in self.notes)
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{body}</table>{notes}</div>'


class Displayed:
    """Gives a result with a `_report` method its printed and notebook forms."""

    def _report(self) -> Report:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()


def printable(text: str) -> str:
    """Writes control characters as escapes such as \\x01, since they would corrupt a terminal or an SVG."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def number(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def rounded_count(count: float) -> str:
    """A count that can be read at a glance: "46,080", "604 million" or "32.7 billion"."""
    if count < 10**7:
        return f"{count:,.0f}"
    digits, prefix = with_prefix(count, "").split()
    return f"{digits} {_SCALES[prefix]}" if prefix in _SCALES else f"{count:.3g}"


def times(amount: float, other: float) -> str:
    """Compares two amounts, as in "29 times less than"."""
    ratio, direction = max(amount, other) / min(amount, other), "less" if amount < other else "more"
    if ratio < 1.05:
        return "about as much as"
    return f"{ratio:,.{int(ratio < 10)}f} times {direction} than"


def with_prefix(amount: float, unit: str) -> str:
    """Three significant digits and an SI prefix, as in "4.33 GB" or "712 µs"."""
    digits, exponent = f"{amount:.2e}".split("e")
    power = max(-2, min(int(exponent) // 3, 6))
    scaled = float(digits) * 10 ** (int(exponent) - 3 * power)
    return f"{scaled:.{max(0, 2 - int(exponent) + 3 * power)}f} {'µm kMGTPE'[power + 2].strip()}{unit}"

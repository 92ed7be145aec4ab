"""Reads CSV as spreadsheets save it, with other encodings, separators and number formats."""

import csv
import io
import math
import re
from collections.abc import Iterator
from decimal import Decimal

from charset_normalizer import from_bytes

_GROUPED = r"[1-9]\d{0,2}(?:%s\d{3})+"


def decode(data: bytes) -> str:
    """The text of a file in one of the encodings that spreadsheets write. Latin-1 accepts any bytes."""
    return str(from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252", "latin_1"], threshold=math.inf).best())


def find_table(text: str, columns: set[str]) -> tuple[str, Iterator[tuple[int, dict[str, str]]]] | None:
    """Finds the first header that has all of `columns`. Returns its separator and the numbered rows under it."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        try:
            for _, cells in lines:
                if columns <= set(_column_names(cells)):
                    return separator, _rows(list(lines), _column_names(cells))
        except csv.Error:
            continue
    return None


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def _rows(lines: list[tuple[int, list[str]]], header: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    named = [name for name in header if name]
    if twice := [name for name in named if named.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    for line, cells in lines:
        if not any(cells) or _column_names(cells) == header:  # blank, or the header again where files were joined
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
        yield line, dict(zip(header, cells + [""] * len(header), strict=False))


def read_number(cell: str, separator: str, *, whole: bool) -> Decimal:
    """Parses a number, keeping its digits as written: the result's exponent shows how far it was rounded."""
    text = re.sub(r"[\s'\u2019]", "", cell)
    if text.endswith("%") and not whole:
        return read_number(text[:-1], separator, whole=False) / 100
    if whole and separator != "," and re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"{cell!r} may mean {text[:-4]} or {text[:-4]}000; save it without separators or decimals")
    # Commas between cells imply a decimal point. Otherwise, a whole number shows which mark groups its digits.
    for group, point in ((",", "."), (".", ","))[: 1 if separator == "," else 2]:
        if whole and re.fullmatch(_GROUPED % re.escape(group) + rf"(?:{re.escape(point)}\d+)?", text):
            text = text.replace(group, "")
            break
    text = text.replace(",", ".")
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text):
        raise ValueError(f"{cell!r} is not a number of 0 or more")
    value = Decimal(text)
    if whole and value != value.to_integral_value():
        raise ValueError(f"{cell!r} is not a whole number")
    return value

"""Text and CSV as editors and spreadsheets save them: other encodings, separators and ways to write a number."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal

_GROUPED = r"[1-9]\d{0,2}(?:%s\d{3})+"


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def find_table(text: str, landmarks: set[str]) -> tuple[str, Iterator[tuple[int, dict[str, str]]]] | None:
    """The separator and the numbered rows under the first header that has all the landmarks, if there is one."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        try:
            for _, cells in lines:
                if landmarks <= set(_column_names(cells)):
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
    """Keeps the digits as written, so that the result's exponent tells how far a spreadsheet has rounded it."""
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

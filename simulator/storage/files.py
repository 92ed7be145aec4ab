"""Saves and loads sweeps, as CSV or JSON. Every later release must open what this one writes."""

import csv
import io
import json
import re
from dataclasses import MISSING, fields
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any

from simulator.running.block_rules import rule_from_name, rule_name
from simulator.running.runs import Traffic
from simulator.storage.atomic import replace_file
from simulator.storage.spreadsheets import decode, find_table, read_number
from simulator.storage.table import AXES, UNITS, Point, Table
from simulator.units import word_bytes

FORMAT = "fa-numba-sweep"
VERSION = 2
SUFFIXES = (".csv", ".json")
MAX_FILE_BYTES = 64 * 2**20

_FIELDS = {field.name: field for field in fields(Point)}
_SIZES = ("n", "n_k", "d", "d_v", "sram", "splits", "batch", "heads")
_SINCE_VERSION_2 = ("batch", "heads", "dtype", "unit")
_TEXTS = ("schedule", "note")
# Text that no spreadsheet takes for a formula, a number, a date or a truth value, and that loses nothing to stripping.
_PLAIN_TEXT = re.compile(
    r"(?!(true|false|inf|nan|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\w*\W*\d+)$)[a-z_][ -~]*(?<! )",
    re.I | re.A,
)
_COUNTS = ("reads", "writes", "peak", "hbm_peak", "flops")
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}

Cells = dict[str, str]


def save(table: Table, path: str | PathLike[str]) -> None:
    """Writes CSV or JSON, by the file's ending. If that fails, a file that was there is left as it was."""
    if not isinstance(table, Table):
        raise TypeError(f"save takes a sweep's table and then a path, got a {type(table).__name__}")
    path = Path(path)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot tell the format of {path}: end its name in .csv or .json")
    replace_file(path, (_as_csv(table) if path.suffix.lower() == ".csv" else _as_json(table)).encode())


def load(path: str | PathLike[str]) -> Table:
    """Reads a saved sweep, whatever its name, even after a spreadsheet has saved it again."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than any sweep; the limit is {MAX_FILE_BYTES // 2**20} MiB")
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ValueError("it is a workbook or an archive; save the sheet as CSV")
        text = decode(data)
        return _read_json(text) if text.lstrip().startswith(("{", "[")) else _read_csv(text)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _as_json(table: Table) -> str:
    points = [{name: getattr(point, name) for name in _FIELDS} for point in table]
    head = json.dumps({"format": FORMAT, "version": VERSION, "varies": table.varies})
    return head[:-1] + ', "points": [\n' + ",\n".join(map(json.dumps, points)) + "\n]}\n"


def _as_csv(table: Table) -> str:
    # Every row names the format, so sorting or filtering cannot lose it. It comes last, so a truncated row lacks it.
    stamp = {"varies": table.varies, "format": FORMAT, "version": VERSION}
    text = io.StringIO()
    writer = csv.DictWriter(text, [*_FIELDS, *stamp], lineterminator="\n")
    writer.writeheader()
    writer.writerows(_as_cells(vars(point), VERSION) | stamp for point in table)
    return text.getvalue()


def _as_cells(point: dict[str, Any], version: int) -> Cells:
    """Since version 2, a name or note that is not plain text is written as a JSON string, quotes included."""
    cells = {name: _as_cell(value) for name, value in point.items()}
    for name in _TEXTS if version >= 2 else ():
        text = point.get(name)
        if isinstance(text, str) and (text or name == "schedule") and not _PLAIN_TEXT.fullmatch(text):
            cells[name] = json.dumps(text)
    return cells


def _as_cell(value: Any) -> str:
    if isinstance(value, dict):  # as text, which no spreadsheet rounds
        return " ".join(
            f"{name}={'/'.join(map(str, v)) if isinstance(v, list | tuple) else v}" for name, v in value.items()
        )
    if isinstance(value, bool):  # spreadsheets translate TRUE and FALSE
        return str(int(value))
    return "" if value is None else str(value).strip()


def _read_json(text: str) -> Table:
    try:
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its JSON is damaged: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is JSON, but not a sweep: it lacks "format": "{FORMAT}"')
    stamp = {name: _as_cell(document.get(name)) for name in ("varies", "format", "version")}
    version = _check_stamp(stamp, ",")
    points = document.get("points")
    if not isinstance(points, list) or not all(isinstance(point, dict) for point in points):
        raise ValueError('"points" is not a list of objects')
    rows = [_as_cells(point, version) | stamp for point in points]
    return _read_rows([(f"point {number}", row) for number, row in enumerate(rows, 1)], ",")


def _read_csv(text: str) -> Table:
    found = find_table(text, {"format", "version", "schedule"})
    if found is None:
        raise ValueError("it is not a sweep: that is JSON, or CSV with the columns schedule, format and version")
    separator, rows = found
    return _read_rows([(f"line {line}", cells) for line, cells in rows], separator)


def _check_stamp(cells: Cells, separator: str) -> int:
    """Checks the columns format, version and varies, and returns the version."""
    if cells["format"].lower() != FORMAT or not cells["version"]:
        raise ValueError(f"it lacks the format {FORMAT} or a version: it is cut short, or is not one of the points")
    version = _read_cell("version", cells["version"], separator)
    if not 1 <= version <= VERSION:
        raise ValueError(f"it has version {version}, and this release reads up to {VERSION}: upgrade fa-numba")
    if cells.get("varies") not in AXES:
        raise ValueError(f"varies must be one of {', '.join(AXES)}, got {cells.get('varies')!r}")
    return version


def _read_rows(rows: list[tuple[str, Cells]], separator: str) -> Table:
    if not rows:
        raise ValueError("it has no points")
    varies = rows[0][1].get("varies", "")
    points: dict[tuple[str, float], Point] = {}
    for place, cells in rows:
        try:
            point = _read_point(cells, separator, _check_stamp(cells, separator))
            _check_same_sweep(point, next(iter(points.values()), point), varies)
            if points.setdefault((point.schedule, getattr(point, varies)), point) != point:
                raise ValueError(f"{point.schedule} already has other counts at {varies} = {getattr(point, varies)}")
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return Table(varies, tuple(points.values()))


def _check_same_sweep(point: Point, first: Point, varies: str) -> None:
    free = {varies, {"n": "n_k", "d": "d_v"}.get(varies)}
    masks = "density", "causal", "window_left", "window_right", "has_block_mask"
    for name in (*_SIZES, *masks, "block_rule", "dtype", "unit"):
        if name not in free and getattr(point, name) != getattr(first, name):
            raise ValueError(f"{name} is {getattr(point, name)} after {getattr(first, name)}, but only {varies} varies")


def _read_point(cells: Cells, separator: str, version: int) -> Point:
    values: dict[str, Any] = {}
    for name, field in _FIELDS.items():
        if version < 2 and name in _SINCE_VERSION_2:
            continue  # a column of that name is the user's own
        if version >= 2 and name in _TEXTS and cells.get(name, "").startswith('"'):
            values[name] = _read_quoted(name, cells[name])
        elif cells.get(name):
            values[name] = _read_cell(name, cells[name], separator)
        elif (
            name not in cells
            or name in _SINCE_VERSION_2
            or (field.default is MISSING and field.default_factory is MISSING)
        ):
            raise ValueError(f"{name} is missing")
    if not values.keys() & {*_COUNTS, "by_tensor"}:
        if "note" not in values:
            raise ValueError("it has neither counts nor a note that says why")
        return Point(**values)
    if absent := [name for name in _COUNTS if name not in values]:
        raise ValueError(f"{absent[0]} is missing")
    # by_tensor is exact, so it restores a total that a spreadsheet shortened to 1.23E+11, and exposes a damaged one.
    for name in Traffic._fields:
        exact = sum(getattr(words, name) for words in values.get("by_tensor", {}).values())
        written = read_number(cells[name], separator, whole=True)
        last_digit = Decimal(10) ** max(int(written.as_tuple().exponent), written.adjusted() - 14)  # they keep 15
        if abs(exact - written) >= last_digit:
            raise ValueError(f"{name} is {cells[name]}, but by_tensor adds up to {exact}")
        values[name] = exact
    return Point(**values)


def _read_quoted(name: str, cell: str) -> str:
    try:
        return json.loads(cell)
    except json.JSONDecodeError:
        raise ValueError(f"{name}: {cell!r} starts with a quote, but is not a JSON string") from None


def _read_cell(name: str, cell: str, separator: str) -> Any:
    try:
        if name == "block_rule":
            return rule_name(rule_from_name(cell.lower()))
        if name in _TEXTS:
            return cell
        if name == "dtype":
            word_bytes(cell.lower())
            return cell.lower()
        if name == "unit":
            if cell.lower() not in UNITS:
                raise ValueError(f"{cell!r} is neither words nor bytes")
            return cell.lower()
        if name == "by_tensor":
            return dict(map(_read_tensor, cell.split()))
        if name in ("causal", "has_block_mask"):
            flag = _FLAGS.get(re.sub(r"[.,]0+$", "", cell.lower()))
            if flag is None:
                raise ValueError(f"{cell!r} is neither 0 nor 1")
            return flag
        value = read_number(cell, separator, whole=name != "density")
        if (name in _SIZES and value < 1) or (name == "density" and not 0 < value <= 1):
            raise ValueError(f"{cell!r} is out of range")
        return float(value) if name == "density" else int(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read_tensor(entry: str) -> tuple[str, Traffic]:
    match = re.fullmatch(r"([^=]+)=(\d+)(?:\.0)?/(\d+)(?:\.0)?", entry)
    if not match:
        raise ValueError(f"{entry!r} is not tensor=reads/writes")
    return match[1], Traffic(int(match[2]), int(match[3]))

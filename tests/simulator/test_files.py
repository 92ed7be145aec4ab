"""Saved sweeps. The samples are what each version wrote: never regenerate them."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from simulator import Table, load, save, sweep

SAMPLES = Path(__file__).parent / "samples"
CSV, JSON = ((SAMPLES / f"sweep-v1.{ending}").read_text() for ending in ("csv", "json"))


@pytest.fixture
def load_bytes(tmp_path):
    def write_and_load(data):
        (tmp_path / "sweep").write_bytes(data if isinstance(data, bytes) else data.encode())
        return load(tmp_path / "sweep")

    return write_and_load


def saved_again(change_cell=lambda cell: cell, change_rows=lambda rows: rows, **dialect):
    text = io.StringIO()
    rows = [[change_cell(cell) for cell in row] for row in csv.reader(io.StringIO(CSV))]
    csv.writer(text, **dialect).writerows(change_rows(rows))
    return text.getvalue()


def numbers(style):
    return lambda cell: style(int(cell)) if cell.isdigit() else cell


@pytest.mark.parametrize("ending", ["csv", "json"])
def test_version_1_still_opens(ending):
    table = load(SAMPLES / f"sweep-v1.{ending}")
    assert (table.varies, table.schedules, len(table)) == ("sram", ("standard", "flash2"), 6)
    assert table.points[3].least_sram == 1163
    last = table.points[-1]
    assert (last.n, last.d, last.sram, last.causal, last.density) == (262_144, 64, 65_536, False, 1)
    assert (last.query_rows, last.reads, last.writes) == (464, 18_975_031_296, 17_039_360)
    assert last.by_tensor["lse"].writes == 262_144


@pytest.mark.parametrize("ending", ["csv", "JSON"])
@pytest.mark.parametrize(
    "options",
    [
        {"sram": [10, 5000], "window": (None, 0), "n_k": 300, "d_v": 8, "blocks": (16, 8)},
        {"n": [100, 200], "causal": True, "blocks": "paper"},
        {"d": [8, 16], "batch": 3, "heads": 5, "dtype": "float32", "unit": "bytes"},
        {"blocks": [(16, 8), "fit", (8, 8)]},
        {"density": [1e-5, 1 / 3, 1]},
    ],
)
def test_round_trip(tmp_path, ending, options):
    table = sweep(["flash1", "split-kv"], **{"n": 256, "d": 16, "sram": 5000} | options)
    save(table, tmp_path / f"sweep.{ending}")
    assert load(tmp_path / f"sweep.{ending}") == table


@pytest.mark.parametrize("ending", ["csv", "json"])
def test_version_2_still_opens(ending):
    table = load(SAMPLES / f"sweep-v2.{ending}")
    assert (table.varies, table.schedules) == ("block_rule", ("flash2", "=é"))
    assert table.series("flash2") == (["32x16", "64x16"], [2 * 3 * 4 * words for words in (73_984, 41_216)])


@pytest.mark.quick
@settings(max_examples=60, deadline=None, derandomize=True)
@given(name=st.text(st.characters(exclude_categories=()), max_size=6), ending=st.sampled_from(["csv", "json"]))
@example("=1+1", "csv")
@example(" padded\r\n", "csv")
@example(" padded\r\n", "json")
@example('"quoted"', "json")
@example("007", "csv")
@example("MARCH1", "csv")
@example("", "csv")
def test_any_name_comes_back_unchanged_and_is_text_to_a_spreadsheet(tmp_path_factory, table, name, ending):
    named = Table("sram", (replace(table.points[0], schedule=name, note=name),))
    path = tmp_path_factory.getbasetemp() / f"named.{ending}"
    save(named, path)
    assert load(path) == named
    if ending == "csv":
        (row,) = csv.DictReader(io.StringIO(path.read_text("utf-8")))
        assert row["schedule"][0] == '"' or row["schedule"][0].isidentifier()
        assert row["schedule"] != "MARCH1"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        (name, encoding)
        for name in ("é", "größe €", "Ångström")
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")
    ]
    + [(name, "utf-8") for name in ("注意力", "внимание", "λ→ß§¶×", '"quoted"')],
)
def test_version_1_names_keep_their_letters(load_bytes, name, encoding):
    data = saved_again(lambda cell: name if cell == "standard" else cell).encode(encoding)
    assert load_bytes(data).schedules == (name, "flash2")


FULL_DISK = """
import resource, signal, sys, simulator
table = simulator.load(sys.argv[1])
figure = simulator.plot(table)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
for write in (lambda: simulator.save(table, "keep.csv"), lambda: figure.savefig("keep.svg")):
    try:
        write()
    except OSError as error:
        print(error.filename)
"""


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path, monkeypatch, pytestconfig):
    pytest.importorskip("resource")
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    for name in ("keep.csv", "keep.svg"):
        (tmp_path / name).write_text("old")
    printed = subprocess.check_output([sys.executable, "-c", FULL_DISK, SAMPLES / "sweep-v1.csv"], cwd=tmp_path)
    assert printed.split() == [b"keep.csv", b"keep.svg"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"keep.csv": "old", "keep.svg": "old"}


def test_saving_keeps_a_link_and_the_permissions(table, tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    save(table, link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, load(target)) == (True, 0o600, table)


RESAVED = {
    "another code page": ("注意、力\n" + saved_again()).encode("shift_jis"),
    "big-endian": b"\xfe\xff" + saved_again().encode("utf-16-be"),
    "spaces that do not break": saved_again(numbers(lambda x: f"{x:,}".replace(",", "\xa0"))).encode("cp1252"),
    "a column of the user's that version 2 also has": saved_again(
        change_rows=lambda rows: [[*r, "unit"] for r in rows]
    ),
    "windows": saved_again().encode("utf-8-sig"),
    "unicode text": saved_again(delimiter="\t").encode("utf-16"),
    "old mac": saved_again(lineterminator="\r"),
    "decimal comma": "sep=;\n" + saved_again(lambda cell: cell.replace("1.0", "1,0"), delimiter=";"),
    "quoted": saved_again(quoting=csv.QUOTE_ALL),
    "thousands": saved_again(numbers("{:,}".format)),
    "german thousands": saved_again(numbers(lambda x: f"{x:,}".replace(",", ".")), delimiter=";"),
    "two decimals": saved_again(numbers("{:.2f}".format)),
    "percent": saved_again(lambda cell: "100%" if cell == "1.0" else cell),
    "title and blanks": ("Résultats\n\n" + saved_again(change_rows=lambda rows: [*rows, [""] * 9])).encode("cp1252"),
    "columns moved and added": saved_again(change_rows=lambda rows: [["mine", *row[::-1]] for row in rows]),
    "capitalised values": CSV.replace(",fit,", ",Fit,").replace(",1.0,0,", ",1.0,FALSE,"),
    "capitals": saved_again(change_rows=lambda rows: [[name.upper() for name in rows[0]], *rows[1:]]),
}


@pytest.mark.parametrize("form", RESAVED)
def test_saved_again_by_a_spreadsheet(load_bytes, form):
    assert load_bytes(RESAVED[form]) == load_bytes(CSV)


def test_json_saved_again_with_floats(load_bytes):
    assert load_bytes(json.dumps(json.loads(JSON, parse_int=float), indent=2, sort_keys=True)) == load_bytes(CSV)


def test_totals_that_a_spreadsheet_rounded_are_restored(load_bytes):
    rounded = saved_again(numbers(lambda x: f"{x:.5E}" if x >= 10**11 else x), lambda rows: [rows[0], *rows[:0:-1]])
    assert "E+11" in rounded
    assert load_bytes(rounded).series("standard") == load_bytes(CSV).series("standard")


DAMAGED = {
    "not a sweep: that is JSON, or CSV": ["", "name,age\nAda,36\n", b"\x89PNG\r\n\x1a\n\x00\x00\xff"],
    "save the sheet as CSV": [b"PK\x03\x04\x14\x00"],
    "JSON, but not a sweep": ['{"points": []}', "[1, 2]"],
    "JSON is damaged": [JSON[:-40]],
    "not a list of objects": [JSON.replace('"points": [', '"points": [3,')],
    "line 7: .*cut short": [CSV[:-2], CSV[:-60]],
    "no points": [CSV.splitlines()[0]],
    "version 3, .*upgrade": [CSV.replace("sweep,1", "sweep,3"), JSON.replace('"version": 1', '"version": 3')],
    "batch is missing": [CSV.replace("sweep,1", "sweep,2")],
    "reads is 18975031297, but by_tensor adds up": [text.replace("18975031296", "18975031297") for text in (CSV, JSON)],
    "line 7: reads: '#REF!' is not a number": [CSV.replace("18975031296", "#REF!")],
    "line 7: reads is missing": [CSV.replace("18975031296", "")],
    "line 2: sram is missing": [CSV.replace("d_v,sram", "d_v,size")],
    "sram: '0' is out of range": [CSV.replace(",1024,", ",0,")],
    "may mean 50 or 50000": [saved_again(lambda cell: "50.000" if cell == "1024" else cell, delimiter=";")],
    "only sram varies": [CSV.replace("flash2,262144", "flash2,4096")],
    "already has other counts": [CSV.replace(",32768,", ",65536,")],
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_or_foreign_file_gets_a_clear_error(load_bytes, message):
    for data in DAMAGED[message]:
        with pytest.raises(ValueError, match=f"cannot load .*{message}"):
            load_bytes(data)


def test_an_unknown_ending_is_refused(table, tmp_path):
    with pytest.raises(ValueError, match=r"\.csv or \.json"):
        save(table, tmp_path / "sweep.xlsx")

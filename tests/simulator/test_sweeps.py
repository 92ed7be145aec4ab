"""Sweeps, sizes of SRAM, and what the figures show."""

import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import fa_numba
from simulator import TooLarge, plot, plot_tensors, plot_tiles, simulate, sweep, words
from simulator.schedules.forward import flash2


@pytest.mark.parametrize(
    ("schedules", "options", "sentence"),
    [
        (
            ["standard", "flash1", "flash2"],
            {"sram": [2**15, 2**17, 2**19]},
            "At M = 131,072, about the SRAM of an H100's multiprocessor, flash2 moves 29 times less than standard.",
        ),
        (["flash1", "flash2"], {"sram": [2**15, 2**16]}, "At M = 65,536, flash2 moves 1.5 times less than flash1."),
        ("flash2", {"sram": [2**16, 2**18]}, "At M = 262,144, flash2 moves 4.0 times less than at M = 65,536."),
        ("flash2", {"sram": [2**30, 2**31]}, "flash2 moves about as much as at M = 1,073,741,824."),
        ("standard", {"sram": 2**30, "n": [4096, 65_536]}, "standard moves 252 times more than at N = 4,096."),
    ],
)
def test_a_table_ends_with_its_conclusion(schedules, options, sentence):
    text = str(sweep(schedules, **{"n": 65_536, "d": 64} | options))
    assert text.endswith(sentence) and "A word is one number" in text and "illion" in text


def legend(figure):
    return " | ".join(text.get_text() for text in figure.legends[0].get_texts())


def test_a_point_that_is_too_small_is_marked_and_the_rest_are_counted(table):
    (marked,) = (point for point in table if point.traffic is None)
    assert (marked.schedule, marked.sram, marked.least_sram) == ("flash2", 1024, 1163)
    assert "needs M>=1,163" in str(table)
    sizes, traffic = table.series("flash2")
    assert sizes == [2**15, 2**16, 2**17]
    assert traffic == [simulate("flash2", n=2**18, d=64, sram=size).traffic for size in sizes]


def test_a_point_that_is_too_large_is_marked():
    table = sweep("flash2", n=[256, 2**32], d=64, sram=50_000, causal=True)
    assert [point.traffic is None for point in table] == [False, True]
    assert "the limit is" in table.points[1].note


@pytest.mark.parametrize(
    ("axis", "values", "slope"),
    [
        ("sram", np.array([2**16, 2**17, 2**18]), -1),
        ("n", [2**17, 2**18, 2**19], 2),
        ("d", range(32, 97, 32), 2),
        ("density", (0.25, 0.5, 1), 1),
    ],
)
def test_each_axis_has_its_slope(axis, values, slope):
    calls = []
    options = {"n": 2**18, "d": 64, "sram": 2**17, axis: values}
    table = sweep(["flash2", "standard"], **options, progress=lambda *counts: calls.append(counts))
    assert table.varies == axis
    assert table.slope("flash2") == pytest.approx(slope, abs=0.05)
    assert calls == [(done, 6) for done in range(1, 7)]
    assert f"flash2: slope {table.slope('flash2'):.2f}".replace("-", "−") in legend(plot(table))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n": [64, 128]}, ValueError, "varies one thing, but sram and n"),
        ({"sram": []}, ValueError, "empty"),
        ({"sram": [1000, -5]}, ValueError, "sram must be at least 1"),
        ({"sram": range(1, 10**12)}, TooLarge, "the limit is 10,000"),
        ({"schedules": ["tall", "tall"]}, ValueError, "two schedules are named"),
        ({"unit": "GB"}, ValueError, "'words' or 'bytes'"),
        ({"schedules": "best", "density": 0.5}, ValueError, "needs a block_mask"),
        ({"schedules": []}, ValueError, "empty"),
    ],
)
def test_bad_sweeps(change, error, message):
    with pytest.raises(error, match=message):
        sweep(**{"schedules": "tall", "n": 64, "d": 8, "sram": [1000, 2000]} | change)


@pytest.mark.parametrize(
    ("size", "dtype", "expected"),
    [
        ("228KiB", "float16", 116_736),
        ("h100", "float32", 58_368),
        ("RTX 4090", "bfloat16", 51_200),
        ("1.5 MB", "float64", 187_500),
        ("50_000", "float32", 50_000),
    ],
)
def test_words(size, dtype, expected):
    assert words(size, dtype) == expected


@pytest.mark.parametrize("arguments", [("228K",), ("-4KiB",), ("H9000",), ("",), ("4KiB", "int3")])
def test_unreadable_sizes(arguments):
    with pytest.raises(ValueError, match=r"give words|dtype must be"):
        words(*arguments)


def test_the_main_plot_draws_the_counts_over_their_floors(table):
    figure = plot(table)
    (axes,) = figure.axes
    standard, flash2, compulsory, bound = (list(line.get_ydata()) for line in axes.lines[:4])
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert (standard, flash2) == (table.series("standard")[1], table.series("flash2")[1])
    assert compulsory == [4 * 2**18 * 64] * 4
    assert bound[-1] == pytest.approx(4 * 2**36 * 64**2 / 2**17, rel=0.01)
    assert list(axes.lines[4].get_ydata()) == [2**36 * 64**2 / sram for sram in (1024, 2**15, 2**16, 2**17)]
    assert {text.get_text(): text.xy[0] for text in axes.texts}["H100"] == 116_736
    assert "proof sketch" in legend(figure)
    assert "d ≤ M ≤ Nd" in legend(figure)


def test_the_bound_is_left_out_under_a_mask():
    assert "lower bound" not in legend(plot(sweep("flash2", n=512, d=16, sram=[2000, 4000], causal=True)))


def test_a_sweep_of_blocks_keeps_their_order():
    rules = [(128, 16), (32, 16), "fit"]
    table = sweep("flash2", n=512, d=16, sram=9000, blocks=rules)
    traffic = [simulate("flash2", n=512, d=16, sram=9000, blocks=rule).traffic for rule in rules]
    assert (table.series("flash2"), table.slope("flash2")) == ((["128x16", "32x16", "fit"], traffic), None)
    assert list(plot(table).axes[0].lines[0].get_ydata()) == traffic
    assert sweep("flash2", n=512, d=16, sram=9000, blocks=[32, 16]).series("flash2") == ([9000], traffic[1:2])


def test_bytes_batch_and_heads_scale_what_is_shown():
    table = sweep("flash2", n=512, d=16, sram=["T4", "H100"], batch=3, heads=5, dtype="float32", unit="bytes")
    totals = [60 * simulate("flash2", n=512, d=16, sram=sram).traffic for sram in (16_384, 58_368)]
    flash2, compulsory = plot(table).axes[0].lines[:2]
    assert (list(flash2.get_ydata()), compulsory.get_ydata()[0]) == (totals, 60 * 4 * 512 * 16)
    assert "in bytes; N = 512, d = 16, batch 3, 5 heads, float32" in str(table)
    assert f"<td>{totals[0]:,}</td>" in table._repr_html_()


@pytest.mark.parametrize(
    ("name", "shown"), [("_mine", "_mine"), ("$x_1_2$", "$x_1_2$"), ("<b>&", "<b>&"), ("a\x01\n", r"a\x01\n")]
)
def test_a_name_stays_text(name, shown):
    def schedule(machine):
        flash2(machine)

    schedule.__name__ = name
    options = {"n": 32, "d": 8, "sram": 2000, "blocks": (16, 16)}
    table = sweep(schedule, **options)
    documents = [table._repr_html_()]
    for figure in (plot(table), plot_tensors(table), plot_tiles(simulate(schedule, **options))):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(svg := io.StringIO(), format="svg")
        documents.append(svg.getvalue())
    for document in documents:
        assert any(text.startswith(shown) for text in ElementTree.fromstring(document).itertext())
    assert shown in str(table)


def test_an_explanation_shows_as_a_table_too():
    q = np.zeros((1, 100, 2, 8), np.float32)
    assert "<tr><td>work</td><td>640 kFLOP</td><td>1.6 MFLOP</td></tr>" in fa_numba.explain(q, q, q)._repr_html_()


def test_plots_draw_on_given_axes_and_show_in_a_notebook(table):
    figure = Figure()
    traffic, tensors, tiles = figure.subplots(1, 3)
    run = simulate("flash2", n=32, d=8, sram=2000, blocks=(16, 16))
    assert plot(table, ax=traffic) is plot_tensors(table, ax=tensors) is plot_tiles(run, ax=tiles) is figure
    assert (bool(traffic.get_legend()), bool(tensors.patches), len(tiles.collections[0].get_paths())) == (True, True, 4)
    with pytest.raises(ValueError, match="must have 2 axes"):
        plot_tiles(run, run, ax=tiles)
    assert plot_tiles(run)._repr_png_().startswith(b"\x89PNG")


def test_a_sparse_sweep_has_no_compulsory_floor_since_it_may_skip_inputs():
    assert "compulsory" not in legend(plot(sweep("flash2", n=512, d=16, sram=4000, density=[0.01, 1])))


def test_overflowing_points_are_marked():
    table = sweep("flash1", n=4096, d=64, sram=[2**14, 2**16], blocks="paper")
    assert str(table).count("(peak 1.26 M)") == 1
    assert "overflow" in legend(plot(table))


def test_nothing_to_plot():
    with pytest.raises(ValueError, match=r"no point could be counted.*at least 260"):
        plot(sweep("tall", n=64, d=64, sram=10))


def test_the_tensor_plot_splits_all_of_the_traffic(table):
    bars = plot_tensors(table, at=2**15).axes[0].patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(200)
    assert max(bar.get_width() for bar in bars if bar.get_y() > 0) == pytest.approx(50, abs=0.1)  # flash2's K
    with pytest.raises(ValueError, match="choose from 1024 32768"):
        plot_tensors(table, at=5)


def test_the_tile_picture_shows_order_and_skipping():
    run = simulate("two-pass-backward", n=30, d=4, sram=1000, blocks=(10, 10), causal=True)
    panels = [
        [tuple(path.vertices[0][::-1] // 10) for path in axes.collections[0].get_paths()]
        for axes in plot_tiles(run).axes[:2]
    ]
    assert panels == [
        [(0, 0), (1, 0), (2, 0), (1, 1), (2, 1), (2, 2)],
        [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)],
    ]
    with pytest.raises(TooLarge, match="limit is 50,000"):
        plot_tiles(simulate("tall", n=2**16, d=64, sram=50_000))

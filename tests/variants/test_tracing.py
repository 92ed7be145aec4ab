"""The tracer and the analyses of its graphs, against NumPy running the same functions."""

import functools
import math
import re

import numpy as np
import pytest

from fa_numba.backends.planning.tile_states import DEAD, FULL, mask_mod_states
from fa_numba.reference_mods import call_mod
from fa_numba.tracing.dependence import constant_along_diagonals, dependence
from fa_numba.tracing.derivatives import load_slopes, score_slope
from fa_numba.tracing.graph import from_text
from fa_numba.tracing.on_arrays import evaluate_on_arrays
from fa_numba.tracing.tracer import trace
from tests.variants.expressions import SIZE, as_mask_mod, dense, grids, random_arguments, random_source

TILE = 8
ARGUMENTS = {"table": np.linspace(0.5, 2, 2 * SIZE).reshape(2, SIZE), "gain": np.array(1.3), "n": 3}


def random_masks(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        source, mod_args = random_source(rng, "m", 4), random_arguments(rng)
        yield source, trace("mask_mod", as_mask_mod(source), mod_args), mod_args, grids(shift=-int(rng.integers(9)))


def bounds_of_tiles(graph, inputs, mod_args, summarise=True):
    """Whether each tile is surely full, and whether it may be live."""
    numbers = [grid.ravel() for grid in inputs.values()]
    states = mask_mod_states(graph, mod_args, np.float32, numbers, (TILE, TILE), summarise=summarise)
    states = np.broadcast_to(states, (2, 2, SIZE // TILE, SIZE // TILE))
    return states == FULL, states != DEAD


def by_tiles(mask):
    tiles = mask.reshape(2, 2, SIZE // TILE, TILE, SIZE // TILE, TILE)
    return tiles.all((3, 5)), tiles.any((3, 5))


@pytest.mark.quick
def test_graphs_of_random_functions_compute_what_numpy_does():
    for source, graph, mod_args, inputs in random_masks(0, 150):
        with np.errstate(all="ignore"):
            expected = as_mask_mod(source)(*inputs.values(), **mod_args)
        assert (dense(graph, inputs, mod_args) == expected).all(), source


@pytest.mark.parametrize(("seed", "count"), [pytest.param(1, 30, marks=pytest.mark.quick), (2, 300)])
def test_no_live_score_is_skipped_and_no_hidden_one_is_in_a_full_tile(seed, count):
    decided = 0
    for source, graph, mod_args, inputs in random_masks(seed, count):
        full, live = by_tiles(dense(graph, inputs, mod_args))
        for summarise in (False, True):
            surely, possibly = bounds_of_tiles(graph, inputs, mod_args, summarise)
            assert (surely <= full).all() and (live <= possibly).all(), source
        decided += (surely | ~possibly).mean()
    assert decided > count / 3


@pytest.mark.parametrize(
    "source",
    [
        "(j <= p) & (p - j <= 19)",
        "(j <= p) | (j < 11 + n)",
        "(ids[p] == ids[j]) & (j <= p)",
        "(abs(p // 16 - j // 16) <= 1) & (abs(p % 16 - j % 16) <= 3)",
        "smooth[p] - smooth[j] > 2.5",
        "(p - j) % 32 < 4",
    ],
)
def test_usual_masks_get_exactly_their_tiles(source):
    mod_args, inputs = random_arguments(np.random.default_rng(0)), grids()
    graph = trace("mask_mod", as_mask_mod(source), mod_args)
    np.testing.assert_array_equal(bounds_of_tiles(graph, inputs, mod_args), by_tiles(dense(graph, inputs, mod_args)))


@pytest.mark.parametrize(
    "source",
    [
        "score + table[h, abs(p - j)]",
        "gain * np.tanh(score / gain) - table[h][p] * table[b, j]",
        "np.where(score > 0, np.log(score) * table[0, -1], np.exp(score * gain))",
        "np.clip(score, -table[h, j], 1.0) + np.minimum(0.2, score) * np.maximum(score, gain - 1)",
        "np.sqrt(abs(score) + gain) + np.sin(score) * np.cos(table[h, p]) + np.exp2(-score) + np.log2(table[h, j])",
        "score**3 + gain**-2 + abs(score) ** 1.5 + 2.5**score + table[h, j] ** 0.5 - np.square(score)",
        "np.floor(score) + np.ceil(score) + score % gain + score // 0.7 + np.sign(score) + (p / (j + n)) * score",
        "(p - j).astype(score.dtype) * table[h, table.shape[1] - 1 - j] + score.astype(np.int32) + np.ones_like(score)",
    ],
)
def test_values_and_slopes_agree_with_dual_numbers(source):
    function = eval(f"lambda score, b, h, p, j, table, gain, n: {source}")
    inputs = {"score": np.random.default_rng(0).standard_normal((2, 2, SIZE, SIZE)), **grids()}
    graph, wanted = trace("score_mod", function, ARGUMENTS, score="float64"), ("table", "gain")
    expected = call_mod(function, tuple(inputs.values()), ARGUMENTS, wanted)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
    close(dense(graph, inputs, ARGUMENTS, np.float64), expected.values)
    close(dense(slope, inputs, ARGUMENTS, np.float64) if (slope := score_slope(graph)) else 1, expected.slope)

    def summed(name, reads):
        places, total = np.arange(ARGUMENTS[name].size).reshape(ARGUMENTS[name].shape), np.zeros(ARGUMENTS[name].size)
        for slope, *indices in reads:
            np.add.at(total, *np.broadcast_arrays(places[tuple(indices)], slope * inputs["score"]))
        return total

    for name in wanted:
        slopes = load_slopes(graph, (name,))
        ours = slopes.by_read(evaluate_on_arrays(slopes.graph, inputs, ARGUMENTS, np.float64))
        theirs = ((slope, *read.indices) for read, slope in expected.read_slopes.items() if read.name == name)
        close(summed(name, ours), summed(name, theirs))


def test_an_added_term_has_no_slope_to_compute():
    assert score_slope(trace("score_mod", lambda s, b, h, p, j, table: s + table[h, j], ARGUMENTS)) is None


def test_an_index_wraps_once_and_is_then_clamped():
    graph = trace("score_mod", lambda s, b, h, p, j, table: table[0, (j - 32) * 5], ARGUMENTS)
    indices = (np.arange(SIZE) - 32) * 5
    expected = ARGUMENTS["table"][0, np.clip(np.where(indices < 0, indices + SIZE, indices), 0, SIZE - 1)]
    np.testing.assert_array_equal(dense(graph, grids(), ARGUMENTS, np.float64)[0, 0, 0], expected)


def test_graphs_are_equal_exactly_when_their_structure_and_constants_are():
    def scaled(factor):
        return trace("score_mod", lambda score, b, h, p, j: score + j * factor, {})

    assert scaled(2) == trace("score_mod", lambda s, b, h, p, j, n: s + 2 * j, ARGUMENTS)
    graphs = [scaled(factor) for factor in (2, 2.0, 3, 0.0, -0.0, math.nan, np.int64(2**40))]
    assert len(set(graphs)) == len({*map(repr, graphs)}) == len(graphs)
    assert scaled(float("nan")) == graphs[5]
    with_array = trace("mask_mod", lambda b, h, p, j, table: table[h, p] > 1, ARGUMENTS)
    assert all(from_text(graph.text) == graph for graph in [*graphs, with_array])


def test_dependence():
    graph = trace("score_mod", lambda s, b, h, p, j, table: s + table[h, j + 9 - p] + table[b, j], ARGUMENTS)
    loads = [n for n, node in enumerate(graph.nodes) if node.op == "load"]
    assert [dependence(graph)[n] for n in loads] == [{"h", "p", "j"}, {"b", "j"}]
    assert [constant_along_diagonals(graph)[n] for n in loads] == [True, False]


def test_a_long_loop_unrolls():
    def hashed(b, h, p, j):
        for _ in range(600):
            p = p ^ (p >> 3) + j
        return p > 0

    assert (dense(trace("mask_mod", hashed, {}), grids(), {}) == hashed(*grids().values())).all()


def test_partials_defaults_and_wrappers_take_their_own_arguments():
    def window(b, h, p, j, n, width=5):
        return p - j < n + width

    wrapper = functools.wraps(window)(lambda *arguments, **keywords: window(*arguments, **keywords))
    for function, reach in ((window, 8), (functools.partial(window, width=1), 4), (wrapper, 8)):
        assert dense(trace("mask_mod", function, ARGUMENTS), grids(), ARGUMENTS)[0, 0, :, 0].sum() == reach


CLOSED_OVER = np.zeros(SIZE, bool)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda b, h, p, j: True if j < p else h > 0, "np.where"),
        (lambda b, h, p, j: j < p and j > 0, "&"),
        (lambda b, h, p, j: 0 < j < p, "(a < b) & (b < c)"),
        (lambda b, h, p, j: max(j, 3) < p, "np.maximum"),
        (lambda b, h, p, j: CLOSED_OVER[j], "mod_args"),
        (lambda b, h, p, j: CLOSED_OVER & (j > 0), "mod_args"),
        (lambda b, h, p, j: [True, False][j % 2], "mod_args"),
        (lambda b, h, p, j: math.exp(j) > 2, "np.exp"),
        (lambda b, h, p, j: np.arctan(j) > 1, "arctan is not supported"),
        (lambda b, h, p, j: j.astype(np.uint64) > 1, "no cast to uint64"),
        (lambda b, h, p, j: j * 0.5 & 1 > 0, "parentheses"),
        (lambda b, h, p, j: j**-1 > 0, "cast it to a float"),
        (lambda b, h, p, j: j * 2654435761 > 0, "cast that to int64"),
        (lambda b, h, p, j: np.add(p, j, p) > 0, "drop `out`"),
        (lambda b, h, p, j: np.max(p, j) > 0, "np.max is not supported"),
        (lambda b, h, p, j: p.max(0) > 0, "for an axis"),
        (lambda b, h, p, j: (p > j).any(), "only a last axis"),
        (lambda b, h, p, j: np.add.reduce(p) > 0, "np.add.reduce is not supported"),
        (lambda b, h, p, j: p.add_(0.5) > 0, "write x = x + y"),
        (lambda b, h, p, j, gain: gain.add_(p) > 0, "cannot write to an array"),
        (lambda b, h, p, j: {0: True}.get(j, False), "dict or a set"),
        (lambda b, h, p, j, table: table > 0, "2 axes and 0 indices"),
        (lambda b, h, p, j: np.where(j > 0), "cannot take these operands"),
        (lambda b, h, p, j: p - j, "return a comparison"),
        (lambda b, h, p, j: None, "None is not a number"),
        (lambda b, h, p, j, table: table[h, j / 2] > 0, "astype(np.int32)"),
        (lambda b, h, p, j, table: table[h] > 0, "a whole axis"),
        (lambda b, h, p, j, table: table[h, p, j] > 0, "more indices than axes"),
        (lambda b, h, p, j, table: table[:, j] > 0, "integer indices"),
        (lambda b, h, p, j, table: j < len(table), "shape[0]"),
    ],
)
def test_errors_give_the_line_and_the_remedy(function, advice):
    place = f"{__file__}:{function.__code__.co_firstlineno}: "
    with pytest.raises(TypeError, match=f"^{re.escape(place)}.*{re.escape(advice)}"):
        trace("mask_mod", function, ARGUMENTS)


def test_an_error_in_a_called_function_gives_that_line():
    def halved(x):
        return (x / 2) >> 1

    with pytest.raises(TypeError, match=f":{halved.__code__.co_firstlineno + 1}: "):
        trace("mask_mod", lambda b, h, p, j: halved(j) > 0, {})


@pytest.mark.parametrize(
    ("function", "message"),
    [(3, "must be a function"), (lambda p, j: j < p, r"takes \(p, j\)"), (lambda b, h, p, j, ids: j < p, "'ids'")],
)
def test_a_function_of_the_wrong_form_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        trace("mask_mod", function, {})


def test_pytorch_operations_and_closed_over_tensors():
    torch = pytest.importorskip("torch")
    ids, slopes, offset = torch.arange(SIZE) // 9, torch.tensor([0.5, 0.25]), torch.tensor(3)

    def function(score, b, h, p, j):
        same = j.new_ones((), dtype=torch.bool) & (ids[p] == ids[j]).to(j.device) & (offset - j < p) & (offset < p + 9)
        near = torch.clamp(torch.div(p - j, 3, rounding_mode="floor"), min=-2, max=5).abs().to(score.dtype)
        return torch.where(same, torch.sigmoid(score) - slopes[h] * near, torch.relu(score) + offset / (j.float() + 1))

    inputs, captured = {"score": np.random.default_rng(0).random((2, 2, SIZE, SIZE), np.float32) - 0.5, **grids()}, {}
    graph = trace("score_mod", function, {}, captured)
    assert len(captured) == 3
    ours = dense(graph, inputs, {name: tensor.numpy() for name, tensor in captured.items()})
    np.testing.assert_allclose(ours, function(*map(torch.from_numpy, inputs.values())), atol=1e-6)
    with pytest.raises(TypeError, match="mod_args"):
        trace("score_mod", function, {})

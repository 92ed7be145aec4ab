"""The score pipeline and its gradient on register tiles, for every tensor-core kernel.

The rules are the scalar functions of `score_mods` and `dropout`. An option that is off leaves no code.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fa_numba.algorithm import dropout, score_mods
from fa_numba.algorithm.mainloop import Mainloop, tile_on
from fa_numba.algorithm.mod_gradients import add_mod_gradients
from fa_numba.algorithm.params import Real, ScoreMods, has_mods_besides
from fa_numba.algorithm.sequences import Head, Window, cuts, renumbered, visible_columns
from fa_numba.algorithm.user_mods import inputs_at, through_score_mod, user_masked, user_modified_tile
from fa_numba.dsl.numbers import LOG2_E, cast_like, float32, inline, int32
from fa_numba.dsl.structs import Struct, intrinsic, scalar
from fa_numba.dsl.values import i32, select
from fa_numba.hardware.atomic_add import add_tile
from fa_numba.hardware.tiles import Fragment, PredicateMask, Tile, absolute, apply, broadcast, exp2

_SMALL_TANH = 0.5
# A minimax fit of tanh(t) / t - 1 in powers of t**2, good to float32 rounding for |t| <= _SMALL_TANH.
_TANH_TERMS = tuple(map(float32, (-0.33333148, 0.13325986, -0.05305288, 0.01725682)))


@dataclass(frozen=True)
class ScoreLayout(Struct):
    """The shape of a warp's score tiles."""

    by_keys: bool  # whether a row is a key, as in most backward kernels
    rows: int
    columns: int
    adds_pairs: bool = False  # whether the GPU can add two numbers at once to the bias's gradient

    def positions(self, row: Any, column: Any) -> tuple[Tile, Tile]:
        """The query and the key of each score."""
        numbers = Tile.row_numbers(row, self.rows), Tile.column_numbers(column, self.columns)
        return numbers[::-1] if self.by_keys else numbers

    def corners(self, row: Any, column: Any) -> tuple[Any, ...]:
        """The first and the last query, and the first and the last key."""
        rows, columns = (i32(row), i32(row) + self.rows - 1), (i32(column), i32(column) + self.columns - 1)
        return (*columns, *rows) if self.by_keys else (*rows, *columns)


class SavedScores(NamedTuple):
    """The scores that the backward pass needs for slopes. Those that it does not use take no registers."""

    capped: Tile
    biased: Tile  # as `score_mod` got them


class ScoreContext(NamedTuple):
    """All that a warp needs to turn its products into logits during one mainloop."""

    mods: ScoreMods
    loop: Mainloop
    layout: ScoreLayout
    row: int  # the warp's first
    rng: dropout.PhiloxState | None


@inline
def score_context(mods: ScoreMods, loop: Mainloop, layout: ScoreLayout, row: int) -> ScoreContext:
    return ScoreContext(mods, loop, layout, int32(row), dropout.philox_state_of(mods.dropout, loop.head))


@inline
def logits(context: ScoreContext, step: int, products: Tile, bias: Fragment | None) -> tuple[Tile, SavedScores]:
    """A step's logits, which are -inf where hidden, and its scores from earlier in the pipeline.

    `bias` is given if the kernel has staged it. Where `mods.scale` is None, the softmax applies the scale.
    """
    head, window, (column, is_partial) = context.loop.head, context.loop.window, tile_on(context.loop, step)
    i, j = context.layout.positions(context.row, column)
    mods, corners = context.mods, context.layout.corners(context.row, column)
    s, saved = modified_scores(mods, head, head.number, i, j, corners, products, is_partial, bias)
    overhangs = _hides_spare_rows(context) and context.row + s.rows > window.rows
    if overhangs or cuts(window, context.row, s.rows, column, s.columns):
        s = inside_window(s, window, s.numbered_rows(context.row), column)
    return s, saved


@inline
def modified_scores(
    mods: ScoreMods,
    head: Head,
    number: Any,
    i: Tile,
    j: Tile,
    corners: Any,
    products: Tile,
    is_partial: bool,
    bias: Any,
) -> tuple[Tile, SavedScores]:
    """`logits` before the window. If the rows differ in their head, its `number` is a column vector."""
    capped = _capped(products, mods.scale, mods.softcap)
    biased, inputs = _biased(mods, head, number, capped, i, j, bias), inputs_at(head, number, i, j)
    s = user_modified_tile(mods, mods.score_mod, biased, inputs, head, corners)
    if is_partial:
        s = user_masked(mods, _sparsity_masked(mods, head, number, s, i, j), inputs)
    return s, SavedScores(capped, biased)


@inline
def inside_window(s: Tile, window: Window, rows: Tile, column: int) -> Tile:
    """-inf in the columns that each of these `rows` of the window does not see."""
    start, stop = apply(visible_columns, window, rows)
    return s.fill_outside(start, stop, column, -math.inf)


@intrinsic
def _hides_spare_rows(context: ScoreContext) -> bool:
    """Whether rows past the sequence's end must be masked.

    A spare key would add to dQ. A spare query's results are dropped, but what padding holds in its bias or mask could
    rescale its warp's softmax, and so change how the other rows round.
    """
    harmless = "scale", "softcap", "blocks", "sinks", "dropout"
    return context.layout.by_keys or has_mods_besides(context.mods, *harmless)


@inline
def _capped(products: Tile, scale: Real | None, softcap: Real | None) -> Tile:
    if scale is None:
        return products
    if softcap is None:
        return products * scale
    # The hardware's tanh is too coarse, and the library's is slow. Most scores are far under their cap.
    if products.is_float64 or (absolute(products).lane_max() * abs(scale) > softcap * float32(_SMALL_TANH)).any():
        return apply(score_mods.capped, products * scale, softcap)
    t = products * (scale / softcap)
    u, (c1, c2, c3, c4) = t * t, _TANH_TERMS
    return t * (softcap + u * (softcap * c1 + u * (softcap * c2 + u * (softcap * c3 + u * (softcap * c4)))))


@intrinsic
def _biased(mods: ScoreMods, head: Head, number: Any, s: Tile, i: Tile, j: Tile, bias: Any) -> Tile:
    if mods.bias is None:  # only to compile sooner
        return s
    return apply(score_mods.with_bias, s, mods.bias, bias and bias.widened(), heads_of(head, number), i, j)


@intrinsic
def _sparsity_masked(mods: ScoreMods, head: Head, number: Any, s: Tile, i: Tile, j: Tile) -> Tile:
    if mods.mask is None and mods.blocks is None:
        return s
    return apply(score_mods.sparsity_masked, mods, heads_of(head, number), s, i, j)


def heads_of(head: Head, number: Any) -> Any:
    """The head of each row, as an operand of `apply`."""
    if not isinstance(number, Tile):
        return head
    return Tile(tuple((scalar(renumbered, head, own),) for (own,) in number.values))


@intrinsic
def kept_by_dropout(context: ScoreContext, step: Any) -> PredicateMask | None:
    """The scores of a step that dropout keeps. This needs no scores, so call it while their matmul runs."""
    if context.mods.dropout is None:
        return None
    i, j = context.layout.positions(context.row, _column(context, step))
    words = apply(dropout.draw, context.rng, i.upper_left_quarters(), j.upper_left_quarters())
    return apply(dropout.clears, *words, context.mods.dropout.threshold, i, j).as_predicates()


@intrinsic
def dropped(tile: Tile, kept: PredicateMask | None) -> Tile:
    """Zero where dropout removes a score."""
    return tile if kept is None else kept.keep(tile)


@intrinsic
def dropout_scaled(tile: Tile, mods: ScoreMods) -> Tile:
    """Divides by 1 - p, to make up for what dropout removed."""
    return tile if mods.dropout is None else tile * mods.dropout.scale


@inline
def probabilities(s: Tile, softmax_scale: Real, lse: Tile) -> Tile:
    """Recomputes P from the LSE in base 2."""
    return exp2(s * (softmax_scale * cast_like(LOG2_E, softmax_scale)) - lse)


@inline
def fine_probabilities(s: Tile, softmax_scale: Real, lse: Tile) -> Tile:
    """Recomputes P from the natural LSE. In float32 results, rounding a large LSE to another base would show."""
    return exp2((s * softmax_scale - lse) * cast_like(LOG2_E, softmax_scale))


@inline
def score_gradients(
    context: ScoreContext, step: int, p: Tile, dp: Tile, delta: Tile, saved: SavedScores, dbias: Any
) -> Tile:
    """dS = P (dP - D), carried back through the pipeline. On the way it is added to the gradients that are wanted."""
    difference = dropout_scaled(dp, context.mods) - delta
    add_mod_gradients(*_for_mod_gradients(context, step, p, difference, saved))
    return _through_pipeline(context, step, p, difference, saved, dbias)


@intrinsic
def _for_mod_gradients(context: ScoreContext, step: Any, p: Tile, difference: Tile, saved: SavedScores) -> Any:
    function, layout = context.mods.score_mod, context.layout
    if function is None or not tuple(function.gradients):
        return (None,) * 6
    dlogits = p * difference
    if not layout.by_keys:  # the D of a query past the end may be anything
        dlogits = broadcast(lambda p, dlogit: select(p.equals(0), p, dlogit), p, dlogits)
    corners = layout.corners(context.row, _column(context, step))
    return function, dlogits, saved.biased, _inputs(context, step), context.loop.head, corners


@intrinsic
def _through_pipeline(
    context: ScoreContext, step: Any, p: Tile, difference: Tile, saved: SavedScores, dbias: Any
) -> Tile:
    p = _through_score_mod(context, step, p, saved)
    if dbias is not None:
        loop, corner = context.loop, (context.row, _column(context, step))
        limits = loop.rows.seq.length, loop.columns.seq.length
        head, layout = (loop.head.sequence, loop.head.number), context.layout
        add_tile(dbias, head, p * difference, corner, limits, layout.by_keys, layout.adds_pairs)
    return _through_cap(context, p, saved) * difference


@intrinsic
def times_slopes(context: ScoreContext, step: Any, p: Tile, saved: SavedScores) -> Tile:
    """P times the logits' derivatives by the scores."""
    return _through_cap(context, _through_score_mod(context, step, p, saved), saved)


def _through_score_mod(context: ScoreContext, step: Any, p: Tile, saved: SavedScores) -> Tile:
    if context.mods.score_mod is None:
        return p
    return through_score_mod(context.mods, p, saved.biased, _inputs(context, step))


def _through_cap(context: ScoreContext, p: Tile, saved: SavedScores) -> Tile:
    softcap = context.mods.softcap
    return p if softcap is None else apply(score_mods.through_cap, p, saved.capped, softcap)


def _inputs(context: ScoreContext, step: Any) -> Any:
    head = context.loop.head
    return inputs_at(head, head.number, *context.layout.positions(context.row, _column(context, step)))


def _column(context: ScoreContext, step: Any) -> Any:
    column, _ = scalar(tile_on, context.loop, step)
    return column

"""The backward pass over large blocks of chosen keys.

A thread block keeps a tile of keys, and streams the queries that chose them past it, with a row for each head of their
group. So dK and dV stay in registers, and it is the rows' dQ that each step adds to float32 sums with atomics.

A tile's queries are split among several blocks. Those that run together then share a range of q in the L2 cache.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numba import cuda

from fa_numba.algorithm.chosen_scores import logit_of, score_gradient
from fa_numba.algorithm.key_lists import NO_KEY
from fa_numba.algorithm.key_offsets import add_row, is_flagged
from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array, Divisor, Real
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_tiles import probabilities
from fa_numba.algorithm.sequences import Head, head_of, renumbered, visible_columns
from fa_numba.algorithm.statistics import statistics_of
from fa_numba.algorithm.tile_io import load_tokens
from fa_numba.algorithm.tile_ranges import TileRange, even_split
from fa_numba.backends.chosen_keys.inverse_lists import span_of
from fa_numba.backends.chosen_keys.params import BackwardParams, ByKeys, ByKeysConfig
from fa_numba.dsl.numbers import divided, float32, inline, int32, quotient, uint32
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.dsl.values import address_of, extent_of
from fa_numba.hardware.atomic_add import add_rows
from fa_numba.hardware.constants import ATOM_COLUMNS, HOPPER, WARP_ROWS, WARPGROUP, WARPGROUP_ROWS
from fa_numba.hardware.cp_async import PendingCopies, commit_group, load_rows, wait_for_groups
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import row_sums
from fa_numba.hardware.smem import SharedTile, buffers
from fa_numba.hardware.tiles import apply, where, zeros
from fa_numba.hardware.warps import warp_number
from fa_numba.hardware.wgmma import warpgroup_matmul
from fa_numba.runtime.program import Kernel


class Rows(NamedTuple):
    """Row r is query `queries[start + r // group]` of the group's head `r % group`."""

    head: Head  # the group's first
    group: Divisor
    queries: Array
    start: int
    total: int


@inline
def _unpacked(rows: Rows, row: int) -> tuple[int, int]:
    """A row's head and query. The last row stands in for later ones. Only wrong offsets list a query past the end."""
    place, head_in_group = divided(min(int32(row), int32(rows.total - 1)), rows.group)
    i = min(rows.queries[uint32(rows.start + place)], int32(rows.head.queries.length - 1))
    return int32(rows.head.number + head_in_group), i


@intrinsic
def _load(tile: SharedTile, array: Array, rows: Rows, first: Any) -> PendingCopies:
    def address(own: Any, ahead: int) -> Any:
        number, i = scalar(_unpacked, rows, own + ahead + first)
        return address_of(array, rows.head.queries.batch, number, rows.head.queries.start + i)

    return load_rows(tile, address, rows.total - first, extent_of(array, 3), WARPGROUP)


@inline
def _statistics(params: BackwardParams, rows: Rows, row: int, number: int, i: int) -> tuple[Real, Real]:
    lse, delta = statistics_of(params.statistics, params.shape, renumbered(rows.head, number), i)
    return (lse, delta) if row < rows.total else (float32(math.inf), float32(0))


@inline
def _visible_key(head: Head, i: int, j: int) -> int:
    start, stop = visible_columns(head.window, i)
    return int32(j if (start <= j) & (j < stop) else NO_KEY)


@inline
def _if_under(token: int, row: int, rows: int) -> int:
    return int32(token if row < rows else -1)


@inline
def _add_row(params: BackwardParams, head: Head, number: int, i: int, ds: Real, p: Real, delta: Real) -> None:
    add_row(params.statistics.offsets, renumbered(head, number), i, ds, p, delta)


def build(config: ByKeysConfig) -> Kernel:
    element, (d, d_v), size = Element(config.element, config.capability), config.head_dims, WARPGROUP_ROWS
    layout, is_hopper = config.shared_memory(), config.capability == HOPPER
    q_smem, dout_smem, k_smem, v_smem, p_smem, ds_smem = buffers(element, layout, "q", "dout", "k", "v", "p", "ds")

    @inline
    def load_q_and_dout(params: BackwardParams, rows: Rows, step: int) -> None:
        new_q = _load(q_smem.stage(step & 1), params.q, rows, int32(step * size))
        (new_q + _load(dout_smem.stage(step & 1), params.dout, rows, int32(step * size))).add_to_group()

    @cuda.jit
    def chosen_backward_by_keys(params: BackwardParams, by_keys: ByKeys) -> None:
        shape, mods, warp = params.shape, params.mods, warp_number()
        work = work_tile_at(by_keys.schedule, shape.keys, shape.sequences, cuda.blockIdx.x, size)
        kv_head, split = divided(work.head, by_keys.splits)
        head = head_of(shape, work.sequence, int32(kv_head * shape.group))
        if work.row >= head.keys.length or head.queries.length == 0:
            return
        inverse, (entry, _) = by_keys.inverse, divided(work.row, params.lists.block)
        span = inverse.spans[span_of(inverse, shape, params.lists, head, entry)]
        rows = Rows(head, params.group, inverse.queries, span[0], int32((span[1] - span[0]) * shape.group))
        steps = even_split(TileRange(int32(0), quotient(rows.total + size - 1, size), int32(0)), split, by_keys.splits)
        if steps.steps <= 0:
            return
        k, v, keys, stop = k_smem.stage(), v_smem.stage(), Tokens(head.keys, kv_head), steps.first + steps.steps
        new_k = load_tokens(k, params.k, keys, work.row, WARPGROUP)
        (new_k + load_tokens(v, params.v, keys, work.row, WARPGROUP)).add_to_group()
        load_q_and_dout(params, rows, steps.first)
        commit_group(element)
        dk, dv = zeros(WARP_ROWS, d), zeros(WARP_ROWS, d_v)
        sums_rows = is_flagged(params.statistics.offsets, head)

        for step in range(steps.first, stop):
            own = dk.numbered_rows(step * size + WARP_ROWS * warp)
            numbers, i = apply(_unpacked, rows, own)
            lse, delta = apply(_statistics, params, rows, own, numbers, i)
            wait_for_groups(element, 0, is_hopper)
            if step + 1 < stop:
                load_q_and_dout(params, rows, int32(step + 1))
            commit_group(element)
            q, dout = q_smem.stage(step & 1), dout_smem.stage(step & 1)
            products = warpgroup_matmul(q, k.T)
            j = apply(_visible_key, head, i, products.numbered_columns(work.row))
            s = where(lse < math.inf, apply(logit_of, mods, head, numbers, i, j, products), -math.inf)
            p = probabilities(s, params.softmax_scale, lse)
            p_smem.stage().warp_rows().write(p.rounded(element))
            dlogits = p * (warpgroup_matmul(dout, v.T) - delta)  # dP = dO V'
            ds = apply(score_gradient, mods, head, numbers, i, j, products, dlogits, True).rounded(element)
            ds_smem.stage().warp_rows().write(ds)
            if sums_rows:
                apply(_add_row, params, head, numbers, i, row_sums(ds), p.row_sum(), delta)
            wait_for_groups(element, 1, is_hopper)  # for P and dS
            tokens = apply(_if_under, i, own, rows.total)
            for atom in range(d // ATOM_COLUMNS):
                dq = warpgroup_matmul(ds, k.column_block(atom, ATOM_COLUMNS)) * params.scale  # dQ = dS K
                add_rows(params.dq, head.queries, numbers, tokens, atom * ATOM_COLUMNS, dq, element)
            dv = warpgroup_matmul(p_smem.stage().T, dout, dv)  # dV += P' dO
            dk = warpgroup_matmul(ds_smem.stage().T, q, dk)  # dK += dS' Q

        own = dk.numbered_rows(work.row + WARP_ROWS * warp)
        tokens = apply(_if_under, own, own, head.keys.length)
        add_rows(params.dk_sums, head.keys, kv_head, tokens, 0, dk * params.scale, element)
        add_rows(params.dv_sums, head.keys, kv_head, tokens, 0, dv, element)

    return Kernel(chosen_backward_by_keys, WARPGROUP, layout.nbytes, config.resident_blocks)

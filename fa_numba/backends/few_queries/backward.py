"""The backward pass of a few queries. It reads K and V once, and writes dK and dV once.

A block keeps all the queries of a group, and streams its split of the keys past them. In each step, a warp takes 16
keys: it writes their dK and dV, and leaves their dS in shared memory. It then adds to its share of dQ's features.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.key_offsets import add_row, is_flagged
from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Real
from fa_numba.algorithm.score_tiles import ScoreLayout, inside_window, probabilities_for
from fa_numba.algorithm.sequences import head_of, renumbered
from fa_numba.algorithm.statistics import statistics_of
from fa_numba.algorithm.tile_io import load_from_pages, store_tokens
from fa_numba.algorithm.tile_ranges import TileRange, even_split, tiles_in_window
from fa_numba.backends.few_queries import pack_gqa
from fa_numba.backends.few_queries.params import BackwardConfig, BackwardParams
from fa_numba.dsl.numbers import divided, float32, inline, int32, quotient
from fa_numba.hardware.constants import HOPPER, SWIZZLE_BYTES, WARP, WARP_ROWS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import matmul, row_sums
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import apply, zeros
from fa_numba.hardware.warps import grid_dependency_wait, warp_number
from fa_numba.runtime.program import Kernel


def build(config: BackwardConfig) -> Kernel:
    element, (d, d_v) = Element(config.element, config.capability), config.head_dims
    block_m, block_n, threads, share = config.rows, config.keys, WARP * config.warps, d // config.warps
    layout, uses_pdl = config.shared_memory(), config.capability >= HOPPER
    score_layout, probabilities = ScoreLayout(False, block_m, WARP_ROWS), probabilities_for(element)
    atom_columns, is_wide = SWIZZLE_BYTES // element.nbytes, element.is_wide
    q_smem, dout_smem, k_smem, v_smem, p_smem, ds_smem = buffers(element, layout, "q", "dout", "k", "v", "p", "ds")

    @inline
    def load_k_and_v(params: BackwardParams, keys: Tokens, tile: int, visible: TileRange) -> None:
        """A tile outside the window is filled with zeros."""
        stop = keys.seq.length if visible.first <= tile < visible.first + visible.steps else int32(0)
        load_from_pages(k_smem.stage(tile & 1), params.k, keys, int32(tile * block_n), stop, None, threads)
        load_from_pages(v_smem.stage(tile & 1), params.v, keys, int32(tile * block_n), stop, None, threads)
        commit_group(element)

    @cuda.jit
    def decode_backward(params: BackwardParams) -> None:
        if uses_pdl:
            grid_dependency_wait()
        worker, kv_head = divided(cuda.blockIdx.x, params.kv_heads)
        sequence, split = divided(worker, params.splits)
        head, warp = head_of(params.shape, sequence, kv_head * params.shape.group), warp_number()
        rows, keys = pack_gqa.packed_rows(head, params.group, 0), Tokens(head.keys, kv_head)
        whole = TileRange(int32(0), quotient(head.keys.length + block_n - 1, block_n), int32(0))
        tiles = even_split(whole, split, params.splits)
        visible, stop = tiles_in_window(head.window, 0, head.window.rows, block_n), int32(tiles.first + tiles.steps)
        q, dout, dq = q_smem.stage(), dout_smem.stage(), zeros(block_m, share)
        if tiles.steps:
            pack_gqa.load_q(q, params.q, rows, threads)
            pack_gqa.load_q(dout, params.dout, rows, threads)
            load_k_and_v(params, keys, tiles.first, visible)
        lse, delta = apply(packed_statistics, params, rows, dq.numbered_rows(0))
        _, i = apply(pack_gqa.unpacked, rows, dq.numbered_rows(0))
        sums_rows = is_flagged(params.statistics.offsets, head)

        for tile in range(tiles.first, stop):
            wait_for_groups(element, 0)
            if tile + 1 < stop:
                load_k_and_v(params, keys, int32(tile + 1), visible)
            k, v, first_key = k_smem.stage(tile & 1), v_smem.stage(tile & 1), int32(tile * block_n + WARP_ROWS * warp)
            step = pack_gqa.packed_step(params.mods, rows, score_layout, first_key, False)
            s = pack_gqa.packed_logits(params.mods, rows, step, matmul(q, k.row_block(warp, WARP_ROWS).T))
            s = inside_window(s, head.window, i, first_key)  # spare rows would add to dK and dV
            p = probabilities(s, params.softmax_scale, lse)
            ds = p * (matmul(dout, v.row_block(warp, WARP_ROWS).T) - delta)  # dP = dO V'
            own_p, own_ds = p_smem.stage().column_block(warp, WARP_ROWS), ds_smem.stage().column_block(warp, WARP_ROWS)
            own_p.write(p.rounded(element))
            own_ds.write(ds.rounded(element))
            weights = p.lane_sum()
            cuda.syncthreads()
            if not is_wide:  # noqa: SIM102 - Numba drops only a branch on a constant
                if sums_rows:
                    # This 0 depends on the tile, so that the rows' addresses take no registers outside the branch.
                    numbers = weights.numbered_rows(min(first_key, int32(0)))
                    apply(add_packed_row, params, rows, numbers, row_sums(own_ds), weights.row_sum(), delta)
            p_by_keys, ds_by_keys = own_p.T.read(), own_ds.T.read()
            for atom in range(d_v // atom_columns):
                dv = matmul(p_by_keys, dout.column_block(atom, atom_columns))  # dV = P' dO
                store_tokens(dv.rounded(element), params.dv, keys, first_key, atom * atom_columns)
            for atom in range(d // atom_columns):
                dk = matmul(ds_by_keys, q.column_block(atom, atom_columns)) * params.scale  # dK = dS' Q
                store_tokens(dk.rounded(element), params.dk, keys, first_key, atom * atom_columns)
            all_ds = ds_smem.stage().read_numbers() if is_wide else ds_smem.stage()
            dq = matmul(all_ds, k.column_block(warp, share), plus=dq)  # dQ += dS K

        if params.partials.size:
            pack_gqa.store_dq_part(params.partials, split, params.splits.value, rows, warp * share, dq * params.scale)
        else:
            pack_gqa.store_output(params.dq, rows, warp * share, (dq * params.scale).rounded(element))

    return Kernel(decode_backward, threads, layout.nbytes, config.resident_blocks, uses_pdl)


@inline
def add_packed_row(params: BackwardParams, rows: pack_gqa.PackedRows, row: int, ds: Real, p: Real, delta: Real) -> None:
    number, i = pack_gqa.unpacked(rows, row)
    add_row(params.statistics.offsets, renumbered(rows.head, number), i, ds, p, delta)


@inline
def packed_statistics(params: BackwardParams, rows: pack_gqa.PackedRows, row: int) -> tuple[Real, Real]:
    if row >= rows.remaining:
        return float32(math.inf), float32(0)
    number, i = pack_gqa.unpacked(rows, row)
    return statistics_of(params.statistics, params.shape, renumbered(rows.head, number), i)

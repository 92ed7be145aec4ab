"""The backward pass over chosen keys.

A block keeps some heads of one query as its rows, and streams the slots of its list past them. In each step a warp
leaves P and dS of 16 rows and 16 keys in shared memory. It then makes a share of the features of those keys' dV and dK,
and of those rows' dQ. Other queries have chosen the keys too, so dK and dV are added to float32 sums with atomics.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.key_lists import chosen_tokens, query_at
from fa_numba.algorithm.key_offsets import is_flagged
from fa_numba.algorithm.score_tiles import probabilities
from fa_numba.algorithm.tile_io import find_pages, load_from_pages
from fa_numba.backends.chosen_keys import scores
from fa_numba.backends.chosen_keys.params import BackwardConfig, BackwardParams
from fa_numba.backends.few_queries import pack_gqa
from fa_numba.backends.few_queries.backward import add_packed_row, packed_statistics
from fa_numba.backends.few_queries.mainloops import warp_coordinates
from fa_numba.dsl.numbers import divided, inline, int32, quotient
from fa_numba.hardware.atomic_add import add_rows
from fa_numba.hardware.constants import ATOM_COLUMNS, HOPPER, WARP, WARP_ROWS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import matmul, row_sums
from fa_numba.hardware.smem import SharedTile, buffers
from fa_numba.hardware.tiles import Tile, apply, where, zeros
from fa_numba.hardware.warps import grid_dependency_wait, warp_number
from fa_numba.runtime.program import Kernel


def build(config: BackwardConfig) -> Kernel:
    element, (d, d_v), is_latent = Element(config.element, config.capability), config.head_dims, config.is_latent
    block_m, block_n, threads = config.rows, config.keys, WARP * config.warps
    row_warps, key_warps, share = block_m // WARP_ROWS, block_n // WARP_ROWS, d * WARP_ROWS // block_n
    layout, lead, is_hopper = config.shared_memory(), config.stages - 1, config.capability >= HOPPER
    names = "q", "dout", "k", "k" if is_latent else "v", "p", "ds"
    q_smem, dout_smem, k_smem, v_smem, p_smem, ds_smem = buffers(element, layout, *names)

    @cuda.jit
    def chosen_backward(params: BackwardParams) -> None:
        if is_hopper:
            grid_dependency_wait()
        number, row_tile = divided(cuda.blockIdx.x, params.row_tiles)
        (whole, i), slots = query_at(params.shape, params.lists, number), params.lists.slots
        row_warp, _, key_warp = warp_coordinates(warp_number(), 1, key_warps)
        if i < 0:
            return
        head, keys = scores.ending_at(whole, i, 0, whole.keys), chosen_tokens(params.lists, whole, i)
        tile = pack_gqa.packed_rows(head, params.group, i * params.group.value + row_tile * block_m)
        rows = pack_gqa.packed_rows(head, params.group, tile.first + WARP_ROWS * row_warp)
        q, dout, dq = q_smem.stage(), dout_smem.stage(), zeros(WARP_ROWS, share)
        (pack_gqa.load_q(q, params.q, tile, threads) + pack_gqa.load_q(dout, params.dout, tile, threads)).add_to_group()
        lse, delta = apply(packed_statistics, params, rows, dq.numbered_rows(0))
        sums_rows = is_flagged(params.statistics.offsets, head)
        entries = find_pages(params.k, keys, 0, None, block_n, threads)

        for step in range(int32(quotient(slots + block_n - 1, block_n) + lead)):  # with two stages, one only loads
            first, stage = int32(step * block_n), int32(step & lead)
            cuda.syncthreads()  # all are done with this stage
            if first < slots:
                load_from_pages(k_smem.stage(stage), params.k, keys, first, slots, entries, threads).add_to_group()
                if not is_latent:
                    load_from_pages(v_smem.stage(stage), params.v, keys, first, slots, entries, threads).add_to_group()
            commit_group(element)
            entries = find_pages(params.k, keys, int32(first + block_n), None, block_n, threads)
            if step < lead:
                continue
            own = scores.load_slots(keys.chosen, int32(first - lead * block_n + WARP_ROWS * key_warp), WARP_ROWS)
            wait_for_groups(element, lead)
            k, v = k_smem.stage(stage ^ lead), v_smem.stage(stage ^ lead)
            products = _products(q.row_block(row_warp, WARP_ROWS), k.row_block(key_warp, WARP_ROWS), d)
            s = where(lse < math.inf, scores.logits(params.mods, rows, own, products), -math.inf)  # hides spare rows
            p = probabilities(s, params.softmax_scale, lse)
            dp = _products(dout.row_block(row_warp, WARP_ROWS), v.row_block(key_warp, WARP_ROWS), d_v)  # dP = dO V'
            ds = scores.score_gradients(params.mods, rows, own, products, p * (dp - delta)).rounded(element)
            keys_p = p_smem.stage().column_block(key_warp, WARP_ROWS)
            keys_ds = ds_smem.stage().column_block(key_warp, WARP_ROWS)
            keys_p.row_block(row_warp, WARP_ROWS).write(p.rounded(element))
            keys_ds.row_block(row_warp, WARP_ROWS).write(ds)
            if sums_rows:
                # This 0 depends on the step, so that the rows' addresses take no registers outside the branch.
                numbers = p.numbered_rows(min(first, int32(0)))
                apply(add_packed_row, params, rows, numbers, row_sums(ds), p.row_sum(), delta)
            cuda.syncthreads()
            own_keys, p_by_keys = scores.keys_as_column(own), keys_p.T.read()
            for atom in range(row_warp, d_v // ATOM_COLUMNS, row_warps):
                dv = matmul(p_by_keys, dout.column_block(atom, ATOM_COLUMNS))  # dV = P' dO
                add_rows(params.dv_sums, head.keys, head.kv_number, own_keys, atom * ATOM_COLUMNS, dv, element)
            ds_by_keys = keys_ds.T.read()
            for atom in range(int32(row_warps - 1 - row_warp), d // ATOM_COLUMNS, row_warps):  # evens out the shares
                dk = matmul(ds_by_keys, q.column_block(atom, ATOM_COLUMNS)) * params.scale  # dK = dS' Q
                add_rows(params.dk_sums, head.keys, head.kv_number, own_keys, atom * ATOM_COLUMNS, dk, element)
            rows_ds = ds_smem.stage().row_block(row_warp, WARP_ROWS)
            dq = matmul(rows_ds, k.column_block(key_warp, share), plus=dq)  # dQ += dS K

        pack_gqa.store_output(params.dq, rows, key_warp * share, (dq * params.scale).rounded(element))

    return Kernel(chosen_backward, threads, layout.nbytes, config.resident_blocks, is_hopper)


@inline
def _products(a: SharedTile, b: SharedTile, columns: int) -> Tile:
    """a b', for 16 rows of each. In one matmul, the addresses of all its steps would be kept in registers."""
    total = zeros(WARP_ROWS, WARP_ROWS)
    for atom in range(columns // ATOM_COLUMNS):
        total = matmul(a.column_block(atom, ATOM_COLUMNS), b.column_block(atom, ATOM_COLUMNS).T, plus=total)
    return total

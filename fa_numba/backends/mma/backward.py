"""The backward pass. A block keeps a tile of rows, A and B, and streams tiles of columns, X and Y, past it.

| Rows | A, B | X, Y | S | dP | dS X | P Y | dS' A |
|---|---|---|---|---|---|---|---|
| keys | K, V | Q, dO | A X' | B Y' | dK | dV | a share of dQ |
| queries | Q, dO | K, V | A X' | B Y' | dQ | | |

Usually one sweep by keys does all five matmuls. Its dS crosses between warps through shared memory, and the shares
of dQ are added up in global memory in whatever order the blocks get there. A deterministic pass leaves dQ to a sweep
by queries, and a head too wide for two accumulators leaves dV to a sweep of its own.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.mainloop import Mainloop, Tiling, heads_per_work_tile, mainloop_of
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_tiles import (
    ScoreLayout,
    dropout_scaled,
    dropped,
    fine_probabilities,
    kept_by_dropout,
    logits,
    probabilities,
    score_context,
    score_gradients,
)
from fa_numba.algorithm.statistics import first_statistic, statistics_of
from fa_numba.backends.mma.configs import Sweep, Variant
from fa_numba.backends.mma.dq_convert import adder
from fa_numba.backends.mma.params import BackwardCall
from fa_numba.backends.mma.tile_io import column_at, load_tokens, store_tokens
from fa_numba.dsl.numbers import inline, int32
from fa_numba.hardware.cp_async import Loading, RowVectors
from fa_numba.hardware.gmem import element_address
from fa_numba.hardware.matrices import HOPPER, Shelf
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.tiles import apply, zeros
from fa_numba.hardware.warps import WARP, warp_number
from fa_numba.runtime.program import Kernel


def build(variant: Variant, sweep: Sweep) -> Kernel:
    element, (d, d_v), capability = variant
    rows, columns, warps, resident_blocks, stages, holds_rows, gradients = sweep
    by_keys, adds_dq, uses_ds, uses_p = sweep.by_keys, sweep.adds_dq, gradients != "v", "v" in gradients
    warp_rows, threads, loads_ahead = rows // warps, WARP * warps, stages == 2
    tiling, score_layout = (
        Tiling(by_keys, rows, columns),
        ScoreLayout(by_keys, warp_rows, columns, capability >= HOPPER),
    )

    shelf = Shelf(element, capability)
    a_tile, b_tile = shelf.matrix(rows, d), shelf.matrix(rows, d_v, int(uses_ds))
    x_tile, y_tile = shelf.matrix(columns, d, stages), shelf.matrix(columns, d_v, stages)
    ds_tile = shelf.matrix(rows, columns, stages * adds_dq)
    vectors = RowVectors.on(shelf, columns, stages * by_keys)
    recomputed = fine_probabilities if a_tile.is_wide else probabilities
    add_dq = adder(sweep, d) if adds_dq else None

    @inline
    def load_step(call: BackwardCall, loop: Mainloop, step: int) -> Loading:
        column, stage = column_at(loop, step), step & stages - 1
        new_x = load_tokens(x_tile.placed(stage), call.first.streamed, loop.columns, column, threads)
        new_y = load_tokens(y_tile.placed(stage), call.second.streamed, loop.columns, column, threads)
        if by_keys:
            batch, head, first = first_statistic(call.statistics, call.shape, loop.head)
            lse = element_address(call.statistics.lse, (batch, head, int32(first + column)))
            delta = element_address(call.statistics.delta, (batch, head, int32(first + column)))
            return new_x + new_y + vectors.load(stage, lse, delta, int32(step) < loop.tile_range.steps)
        return new_x + new_y

    def kernel(call: BackwardCall) -> None:
        side = call.shape.keys if by_keys else call.shape.queries
        work = work_tile_at(call.schedule, side, call.shape.sequences, cuda.blockIdx.x, rows)
        own = mainloop_of(call.shape, call.sparse_tiles, tiling, work, 0).rows
        if work.row >= own.seq.length:
            return
        warp, all_a, all_b = warp_number(), a_tile.placed(), b_tile.placed()
        row = int32(work.row + warp_rows * warp)
        new_a = load_tokens(all_a, call.first.resident, own, work.row, threads)
        (new_a + load_tokens(all_b, call.second.resident, own, work.row, threads) if uses_ds else new_a).wait()
        a = all_a.row_block(warp, warp_rows).read() if holds_rows else all_a.row_block(warp, warp_rows)
        if uses_ds:
            b = all_b.row_block(warp, warp_rows).read() if holds_rows else all_b.row_block(warp, warp_rows)
        ds_x, p_y = zeros(warp_rows, d, element), zeros(warp_rows, d_v, element)

        for head_in_group in range(heads_per_work_tile(call.shape, tiling)):
            loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
            context = score_context(call.mods, loop, score_layout, row)
            if not by_keys:
                lse, delta = apply(statistics_of, call.statistics, call.shape, loop.head, ds_x.numbered_rows(row))
            load_step(call, loop, 0).wait()
            for step in range(loop.tile_range.steps):
                stage = step & stages - 1
                x, y = x_tile.placed(stage), y_tile.placed(stage)
                if loads_ahead:
                    coming = load_step(call, loop, step + 1)
                s, capped = logits(context, step, matmul(a, x.T), None)
                p = recomputed(s, call.softmax_scale, vectors.read(stage, 0) if by_keys else lse)
                kept = kept_by_dropout(context, step)
                if uses_ds:
                    dp = dropped(matmul(b, y.T), kept)
                if uses_p:
                    p_y = matmul(y.rounded(dropped(p, kept)), y, plus=p_y)
                if uses_ds:
                    own_delta = vectors.read(stage, 1) if by_keys else delta
                    ds = x.rounded(score_gradients(context, step, p, dp, own_delta, capped, call.dbias))
                    if adds_dq:
                        ds_tile.placed(stage).row_block(warp, warp_rows).write(ds)
                    ds_x = matmul(ds, x, plus=ds_x)
                if loads_ahead:
                    coming.wait()
                else:  # the one stage is filled while dQ is made
                    cuda.syncthreads()
                    coming = load_step(call, loop, step + 1)
                if adds_dq:
                    add_dq(call, loop, step, ds_tile.placed(stage), all_a, warp)  # type: ignore[misc]
                if not loads_ahead:
                    coming.wait()

        if uses_ds:
            store_tokens(all_a.rounded(ds_x * call.scale), call.first.result, own, row)
        if uses_p:
            store_tokens(all_a.rounded(dropout_scaled(p_y, call.mods)), call.second.result, own, row)

    kernel.__name__ = f"mma_backward_d{gradients}"
    return Kernel(cuda.jit(kernel), threads, shelf.nbytes, resident_blocks)

"""The kernel that copies each sequence's tokens into a form that a main kernel can load and multiply.

It gathers a cache's pages, widens FP8, and splits float32 into `hardware.pairs`. It sets a flag if those lose digits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numba import cuda

from fa_numba.algorithm.paged_kv import place_of
from fa_numba.algorithm.params import SCALE_BLOCK, Array, ProblemShape
from fa_numba.algorithm.scheduler import first_tile, work_tile_at
from fa_numba.algorithm.sequences import head_of
from fa_numba.backends.helpers.configs import THREADS, CopyConfig, TokenCopy
from fa_numba.dsl.numbers import inline, int32, uint32
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import Value, address_of, extent_of, operand_list, ptx
from fa_numba.hardware.constants import ATOM_COLUMNS, CHUNK_BYTES, HOPPER, SWIZZLE_BYTES, WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.float8 import widened_words
from fa_numba.hardware.gmem import load_chunk
from fa_numba.hardware.pairs import lost_digits, split, with_further_terms
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import grid_dependency_wait, lane, sum_over_lanes
from fa_numba.runtime.program import Kernel

_LANES = 4  # that share a token, as in a register tile. They take its chunks in turn
# Of `lost_digits`, in a warp's eight tokens. A feature on a scale of its own passes this, and so does a token with one
# huge number. Chance makes one normal number in 400,000 count, and such a number meets no large factor.
_MOST_LOST = 5


def build(configs: tuple[CopyConfig, ...], capability: tuple[int, int]) -> Kernel:
    uses_pdl, copy_any = capability >= HOPPER, _copier(configs, 0, capability)

    @cuda.jit
    def copy_tokens(shape: ProblemShape, copies: tuple[TokenCopy, ...], flag: Array) -> None:
        if uses_pdl:
            grid_dependency_wait()
        copy_any(shape, copies, flag, cuda.blockIdx.x)

    return Kernel(copy_tokens, THREADS, uses_pdl=uses_pdl)


def _copier(configs: tuple[CopyConfig, ...], index: int, capability: tuple[int, int]) -> Callable[..., None]:
    """Copies a block of the array with this index, or of a later one."""
    name, source_name, target_name, width, pads_scales, is_narrow = configs[index]
    source, target = Element(source_name, capability), Element(target_name, capability)
    of_keys, has_pairs, is_last = name in ("k", "v"), target.is_wide, index == len(configs) - 1
    chunk, copy_later = CHUNK_BYTES // target.nbytes, None if is_last else _copier(configs, index + 1, capability)
    firsts, words = range(0, width, chunk * _LANES), chunk * source.nbytes // 4

    @intrinsic
    def load(array: Array, token: Sequence[Any], exists: Value) -> tuple[tuple[Value, ...], ...]:
        room = extent_of(array, 3) - (own := lane() % _LANES * chunk)
        return tuple(load_chunk(array, (*token, own + first), exists & (room > first), words) for first in firsts)

    @intrinsic
    def store(chunks: Any, array: Array, token: Sequence[Any], when: Value) -> None:
        address = address_of(array, *token, lane() % _LANES * chunk)
        for first, own in zip(firsts, chunks, strict=True):
            text = f"st.global.v4.b32 [$0 + {2 * first}], {operand_list(1, 4)};"
            ptx(text, address, *(widened_words(own, target) if source.is_float8 else own), when=when)

    @intrinsic
    def store_pairs(chunks: Any, array: Array, token: Sequence[Any], when: Value) -> tuple[Value, Value]:
        """Returns the token's scale, and this lane's `lost_digits`."""
        x = Tile((tuple(source.widened([word for own in chunks for word in own])),))
        pairs = split(x, target)
        high, low, scales = with_further_terms(pairs, x, is_left=name == "q") if is_narrow else pairs
        address = address_of(array, *token) + lane() % _LANES * 8
        for number, first in enumerate(firsts):
            for part, fragment in enumerate((high, low)):
                byte = (first // ATOM_COLUMNS * 2 + part) * SWIZZLE_BYTES + first % ATOM_COLUMNS * 2
                text = f"st.global.v2.b32 [$0 + {byte}], {operand_list(1, 2)};"
                ptx(text, address, *fragment.words[0][2 * number : 2 * number + 2], when=when)
        return scales.values[0][0], lost_digits(x, scales)

    @inline
    def copy_block(shape: ProblemShape, copies: tuple[TokenCopy, ...], flag: Array, block: int) -> None:
        """A block takes `SCALE_BLOCK` tokens."""
        (schedule, original, tokens, scales, lengths), seqs = copies[index], shape.keys if of_keys else shape.queries
        if not is_last and block >= schedule.work_tiles:
            copy_later(shape, copies, flag, int32(block - schedule.work_tiles))  # type: ignore[misc]
            return
        work = work_tile_at(schedule, seqs, shape.sequences, block, SCALE_BLOCK)
        head = head_of(shape, work.sequence, 0)
        seq, lowest = (head.keys, head.window.lowest) if of_keys else (head.queries, int32(0))
        batch, start = seq.batch, seq.start
        if lengths.size:
            batch, start, lengths[uint32(work.sequence)] = work.sequence, int32(0), seq.length
        if work.row >= seq.length or (lengths.size and head.queries.length == 0):
            return
        first = int32(first_tile(seqs.offsets, seq, work.sequence, SCALE_BLOCK) * SCALE_BLOCK) if pads_scales else start
        for ahead in range(0, SCALE_BLOCK, THREADS // _LANES):
            row = int32(work.row + ahead + uint32(cuda.threadIdx.x) // _LANES)
            array, place, token, exists = place_of(original, seq.batch, int32(seq.start + row))
            # Pages before a window may have been given to others.
            chunks = load(array, (place, work.head, token), exists & (lowest <= row < seq.length))
            own = batch, work.head, int32(start + row)
            if has_pairs:
                scale, lost = store_pairs(chunks, tokens, own, row < seq.length)
                if pads_scales or row < seq.length:
                    scales[uint32(batch), uint32(work.head), uint32(first + row)] = scale
                if sum_over_lanes(lost, WARP) > min(_MOST_LOST, seqs.tokens - 1):  # less with very few tokens
                    flag[0] = 1
            else:
                store(chunks, tokens, own, row < seq.length)

    return copy_block

"""The kernel that copies each sequence's tokens into a form that TMA can load and wgmma can multiply.

It gathers a cache's pages, widens FP8, and splits float32 into `hardware.pairs`. It sets a flag if those lose digits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numba import cuda

from fa_numba.algorithm.paged_kv import place_of
from fa_numba.algorithm.params import SCALE_BLOCK, Array, ProblemShape, TileSchedule
from fa_numba.algorithm.scheduler import first_tile, work_tile_at
from fa_numba.algorithm.sequences import head_of
from fa_numba.backends.helpers.configs import THREADS, TokenCopy
from fa_numba.dsl.numbers import int32, uint32
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import Value, address_of, extent_of, operand_list, ptx
from fa_numba.hardware.constants import ATOM_COLUMNS, CHUNK_BYTES, HOPPER, SWIZZLE_BYTES, WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.float8 import widened_pair
from fa_numba.hardware.gmem import load_chunk
from fa_numba.hardware.pairs import count_short_of_digits, split
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import grid_dependency_wait, lane, sum_over_lanes
from fa_numba.runtime.program import Kernel

_LANES = 4  # that share a token, as in a register tile. They take its chunks in turn
# In a warp's eight tokens. One normal number in 50,000 is that small by chance, and meets no large factor.
# A feature on a scale of its own makes eight, and a token with one huge number at least seven.
_MOST_SHORT_OF_DIGITS = 5


def build(source_name: str, target_name: str, width: int, of_keys: bool, capability: tuple[int, int]) -> Kernel:
    source_element, target_element = Element(source_name, capability), Element(target_name, capability)
    chunk, has_pairs, uses_pdl = CHUNK_BYTES // source_element.nbytes, target_name == "float32", capability >= HOPPER
    firsts = range(0, width, chunk * _LANES)

    @intrinsic
    def load(source: Array, token: Sequence[Any], exists: Value) -> tuple[tuple[Value, ...], ...]:
        room = extent_of(source, 3) - (own := lane() % _LANES * chunk)
        return tuple(load_chunk(source, (*token, own + first), exists & (room > first)) for first in firsts)

    @intrinsic
    def store(chunks: Any, target: Array, token: Sequence[Any], when: Value) -> None:
        address = address_of(target, *token, lane() % _LANES * chunk)
        for first, own in zip(firsts, chunks, strict=True):
            words = [*own]
            if source_element.is_float8:
                words = [widened_pair(word, low, low + 1, target_element) for word in own for low in (0, 2)]
            for at in range(0, len(words), 4):
                text = f"st.global.v4.b32 [$0 + {2 * first + 4 * at}], {operand_list(1, 4)};"
                ptx(text, address, *words[at : at + 4], when=when)

    @cuda.jit
    def copy_tokens(shape: ProblemShape, schedule: TileSchedule, source: Any, copy: TokenCopy, flag: Array) -> None:
        """A block takes `SCALE_BLOCK` tokens. Those past a sequence's end get a scale too, since tiles overhang."""
        if uses_pdl:
            grid_dependency_wait()
        seqs = shape.keys if of_keys else shape.queries
        work = work_tile_at(schedule, seqs, shape.sequences, cuda.blockIdx.x, SCALE_BLOCK)
        head = head_of(shape, work.sequence, 0)
        seq, lowest = (head.keys, head.window.lowest) if of_keys else (head.queries, int32(0))
        batch, start = seq.batch, seq.start
        if copy.lengths.size:
            batch, start, copy.lengths[uint32(work.sequence)] = work.sequence, int32(0), seq.length
        if work.row >= seq.length or (copy.lengths.size and head.queries.length == 0):
            return
        first = int32(first_tile(seqs.offsets, seq, work.sequence, SCALE_BLOCK) * SCALE_BLOCK)
        for ahead in range(0, SCALE_BLOCK, THREADS // _LANES):
            row = int32(work.row + ahead + uint32(cuda.threadIdx.x) // _LANES)
            array, place, token, exists = place_of(source, seq.batch, int32(seq.start + row))
            # Pages before a window may have been given to others.
            chunks = load(array, (place, work.head, token), exists & (lowest <= row < seq.length))
            target = copy.tokens, (batch, work.head, int32(start + row)), (row < seq.length) & (copy.tokens.size > 0)
            if has_pairs:
                scale, count = _store_pairs(chunks, target_element, *target)
                if copy.scales.size:
                    copy.scales[uint32(batch), uint32(work.head), uint32(first + row)] = scale
                if sum_over_lanes(count, WARP) > min(_MOST_SHORT_OF_DIGITS, seqs.tokens - 1 if of_keys else WARP):
                    flag[0] = 1
            else:
                store(chunks, *target)

    return Kernel(copy_tokens, THREADS, uses_pdl=uses_pdl)


@intrinsic
def _store_pairs(chunks: Any, element: Element, pairs: Array, token: Sequence[Any], when: Value) -> tuple[Value, Value]:
    """Returns the token's scale, and how many of this lane's numbers are short of digits."""
    x = Tile((tuple(element.widened([word for own in chunks for word in own])),))
    high, low, scales = split(x, element)
    address = address_of(pairs, *token) + lane() % _LANES * 8
    for number, first in enumerate(range(0, x.columns, 4 * _LANES)):
        for part, fragment in enumerate((high, low)):
            byte = (first // ATOM_COLUMNS * 2 + part) * SWIZZLE_BYTES + first % ATOM_COLUMNS * 2
            store = f"st.global.v2.b32 [$0 + {byte}], {operand_list(1, 2)};"
            ptx(store, address, *fragment.words[0][2 * number : 2 * number + 2], when=when)
    return scales.values[0][0], count_short_of_digits(x, scales)

"""The atomic counter from which a persistent kernel's blocks draw their work tiles. No earlier kernel has to zero it.

It is a 64-bit word of scratch memory. A kernel that makes n draws counts from _END - n up to _END, so a value outside
that range means that the counter has not been started. The last draw erases the word, and so no later kernel meets a
stale count. Other data looks like a count with a chance of n in 2**64.
"""

from __future__ import annotations

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I64, Value, address_of, i32, i64, ptx

_END = 0x7FF5_C3E1_7FA5_96B4  # NaN as a float64, and as each of its float32 halves


@intrinsic
def start_counter(counter: Value, draws: Value) -> None:
    """Each block calls this before its first draw. If the swap fails, another block has started the counter."""
    address, first = address_of(counter), _END - i64(draws)
    (found,) = ptx("ld.relaxed.gpu.global.b64 $0, [$1];", address, outputs=[I64])
    swap = "atom.global.cas.b64 $0, [$1], $0, $2;"
    ptx(swap, address, first, updated=[found], when=(found < first) | (found >= _END))


@intrinsic
def draw_number(counter: Value, draws: Value) -> Value:
    """The next of the numbers from 0 to `draws` - 1. The kernel must draw them all."""
    address = address_of(counter)
    left = i32(_END - ptx("atom.global.add.u64 $0, [$1], 1;", address, outputs=[I64])[0])
    ptx("st.relaxed.gpu.global.b64 [$0], $1;", address, i64(0), when=left.equals(1))
    return i32(draws) - left

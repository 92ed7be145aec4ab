"""Algorithm 1 of FlashAttention (Dao and others, 2022) as printed, in plain Numba: K and V are in the outer loop.

It is here to be counted, and is not fast. One block takes one head, in float32, and its shared memory is the paper's
SRAM. Loads go past the L1 cache, which would otherwise enlarge that memory by an unknown amount.
"""

# ruff: noqa: E741 (O and l are the paper's names)
from __future__ import annotations

import math

from numba import cuda, int64

from fa_numba.algorithm.params import Array
from fa_numba.dsl.numbers import float32, inline
from fa_numba.runtime.program import Kernel

_THREADS = 256


def build(d: int, B_r: int, B_c: int) -> Kernel:
    """Arrays are (head, token, feature), with one feature in l and m. Both block sizes divide the number of tokens."""
    scale = d**-0.5
    # The spare column keeps neighbouring threads in different banks.
    query_rows, key_rows, scores, column = (B_r, d), (B_c, d + 1), (B_r, B_c + 1), (B_r, 1)

    @cuda.jit
    def algorithm_one(Q: Array, K: Array, V: Array, O: Array, l: Array, m: Array) -> None:
        Kj, Vj = cuda.shared.array(key_rows, float32), cuda.shared.array(key_rows, float32)
        Qi, Oi = cuda.shared.array(query_rows, float32), cuda.shared.array(query_rows, float32)
        li, mi = cuda.shared.array(column, float32), cuda.shared.array(column, float32)
        S = P = cuda.shared.array(scores, float32)
        kept = cuda.shared.array(B_r, float32)  # the weight of the keys before this block
        N, thread = Q.shape[1], cuda.threadIdx.x

        _fill(O, d, 0)
        _fill(l, 1, 0)
        _fill(m, 1, -math.inf)
        for j in range(0, N, B_c):
            _load(Kj, K, j, d)
            _load(Vj, V, j, d)
            for i in range(0, N, B_r):
                cuda.syncthreads()
                _load(Qi, Q, i, d)
                _load(Oi, O, i, d)
                _load(li, l, i, 1)
                _load(mi, m, i, 1)
                cuda.syncthreads()

                for element in range(thread, B_r * B_c, _THREADS):
                    r, c, total = element // B_c, element % B_c, float32(0)
                    for f in range(d):
                        total += Qi[r, f] * Kj[c, f]
                    S[r, c] = total * float32(scale)
                cuda.syncthreads()

                for r in range(thread, B_r, _THREADS):
                    m_new = mi[r, 0]
                    for c in range(B_c):
                        m_new = max(m_new, S[r, c])
                    l_new = kept[r] = li[r, 0] * math.exp(mi[r, 0] - m_new)
                    for c in range(B_c):
                        P[r, c] = math.exp(S[r, c] - m_new)
                        l_new += P[r, c]
                    li[r, 0] = l[cuda.blockIdx.x, i + r, 0] = l_new
                    m[cuda.blockIdx.x, i + r, 0] = m_new
                cuda.syncthreads()

                for element in range(thread, B_r * d, _THREADS):
                    r, f = element // d, element % d
                    total = kept[r] * Oi[r, f]
                    for c in range(B_c):
                        total += P[r, c] * Vj[c, f]
                    O[cuda.blockIdx.x, i + r, f] = total / li[r, 0]
            cuda.syncthreads()

    return Kernel(algorithm_one, _THREADS)


@inline
def _load(tile: Array, source: Array, first: int, width: int) -> None:
    for element in range(cuda.threadIdx.x, tile.shape[0] * width, _THREADS):
        r, f = element // width, element % width
        tile[r, f] = cuda.ldcg(source, (int64(cuda.blockIdx.x), first + r, f))


@inline
def _fill(target: Array, width: int, value: float) -> None:
    for element in range(cuda.threadIdx.x, target.shape[1] * width, _THREADS):
        target[cuda.blockIdx.x, element // width, element % width] = value

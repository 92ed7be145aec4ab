"""Dropout decisions as a function of seed, sequence, head, query and key, and of nothing else.

The generator is Philox 2x32 with seven rounds (Salmon, Moraes, Dror and Shaw, 2011). One call gives 16 bits to each
of the queries {i, i + 8} by the keys {j, j + 8}: the four scores that one thread holds in a tensor-core tile and in
its transpose alike. The functions also work on NumPy arrays of positions.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import types

from fa_numba.algorithm.params import SHARED_DROPOUT, Dropout
from fa_numba.algorithm.sequences import Head
from fa_numba.dsl.numbers import by_type, halves, inline, uint32, uint64

_ROUNDS = 7
_MULTIPLIER = 0xD256D193
_KEY_STEP = 0x9E3779B9


class PhiloxState(NamedTuple):
    """The generator's key and counter offsets for one head of one sequence."""

    key: int
    query_salt: int
    key_salt: int


@inline
def philox(first: Any, second: Any, key: Any) -> tuple[Any, Any]:
    high, low = uint32(first), uint32(second)
    for turn in range(_ROUNDS):
        round_key = uint32(uint64(key) + uint64(turn * _KEY_STEP))
        upper, lower = halves(uint64(high) * uint64(_MULTIPLIER))
        high, low = uint32(upper ^ round_key ^ low), lower
    return high, low


@inline
def philox_state(seed: Any, sequence: Any, head: Any) -> PhiloxState:
    """The state for one head. All 64 bits of the seed count, and no two heads of a call share their salts."""
    key, other = philox(uint32(uint64(seed)), uint32(uint64(seed) >> uint64(32)), 0)
    query_salt, key_salt = philox(uint32(sequence), uint32(head), other)
    return PhiloxState(uint32(key ^ philox(query_salt, key_salt, key)[0]), query_salt, key_salt)


@inline
def draw(rng: PhiloxState, i: Any, j: Any) -> tuple[Any, Any]:
    """Random words for queries i and i + 8. Each has key j in its low half and key j + 8 in its high half."""
    return philox(uint32(i) ^ rng.query_salt, uint32(j) ^ rng.key_salt, rng.key)


@inline
def keeps(rng: PhiloxState, threshold: int, i: Any, j: Any) -> Any:
    """Whether dropout keeps query i and key j."""
    near, far = draw(rng, i & ~8, j & ~8)
    return clears(near, far, threshold, i, j)


@inline
def clears(near: Any, far: Any, threshold: int, i: Any, j: Any) -> Any:
    """Whether the 16 bits that a draw holds for query i and key j reach the threshold."""
    word = uint32(near ^ (near ^ far) * uint32(i >> 3 & 1))
    return uint32(word << uint32(16 - 2 * (j & 8))) >= uint32(threshold << 16)  # the lower bits cannot matter


@inline
def philox_state_of(dropout: Dropout | None, head: Head) -> PhiloxState | None:
    if dropout is None:
        return None
    sequence, number = _counted_from(dropout.origin, head.sequence, head.number)
    return philox_state(seed_value(dropout.seed), sequence, number)


@inline
def _counted_from(origin: Any, sequence: int, head: int) -> tuple[Any, Any]:
    if origin is None:
        return uint32(sequence), uint32(head)
    first_head, first_sequence = halves(uint64(seed_value(origin)))
    if uint32(first_sequence) == uint32(SHARED_DROPOUT):
        return uint32(0), uint32(0)
    return uint32(first_sequence + uint32(sequence)), uint32(first_head + uint32(head))


@by_type
def seed_value(seed: Any) -> Any:
    return (lambda seed: seed[0]) if isinstance(seed, types.Array) else (lambda seed: seed)

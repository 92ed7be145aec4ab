"""The gradients of `mod_args`. A thread sums its terms while they go to one element, and then adds them atomically."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_numba.algorithm.user_mods import evaluated, named, times_slope, traced_of
from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import F64, Value, address_of, cast, i64, ptx, select
from fa_numba.tracing.derivatives import load_slopes


@dataclass(frozen=True)
class PendingSums(Struct):
    """For each place where `score_mod` reads a wanted array, an element's address and what is yet to be added to it."""

    sums: tuple[tuple[Value, Value], ...]

    def plus(self, mods: Any, dlogit: Value, score: Value, inputs: Any) -> PendingSums:
        """With one score's terms. `score` is what `score_mod` was given."""
        sums = []
        for (address, total), (gradient, graph) in zip(self.sums, _reads(mods), strict=True):
            slope, *indices = evaluated(mods.score_mod, graph, named(inputs, score))
            target, term = address_of(gradient, *indices), cast(times_slope(dlogit, slope), F64)
            moves = (target.equals(address) | term.equals(0)) ^ True
            _add(address, total, moves)
            sums.append((select(moves, target, address), select(moves, term, total + term)))
        return PendingSums(tuple(sums))

    def flush(self) -> None:
        for address, total in self.sums:
            _add(address, total, True)


@intrinsic
def no_pending_sums(mods: Any) -> PendingSums:
    return PendingSums(tuple((i64(0), cast(0, F64)) for _ in _reads(mods)))


def _reads(mods: Any) -> list[Any]:
    if (function := mods.score_mod) is None:
        return []
    graph = traced_of(function).graph
    gradients = {
        name: array for name, array in zip(graph.arguments, function.gradients, strict=False) if array is not None
    }
    return [(gradients[read.name], read.graph) for read in load_slopes(graph, gradients)]


def _add(address: Value, total: Value, when: Any) -> None:
    ptx("red.global.add.f64 [$0], $1;", address, total, when=(total.equals(0) ^ True) & when)

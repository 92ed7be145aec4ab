"""Forward schedules that never hold all the scores."""

# ruff: noqa: E741 - O and l are the papers' symbols

from collections.abc import Iterator
from itertools import starmap

import numpy as np

from simulator.model.blocks import Block, count_blocks
from simulator.model.machine import Machine, Tensor
from simulator.model.tile import Tile
from simulator.schedules.steps import empty_statistics, fill, log_sum_exp, online_softmax, scores


def flash1(machine: Machine) -> None:
    """FlashAttention's Algorithm 1, and 5 with a mask: K and V stay, Q and the partial O stream past."""
    Q, K, V = machine.inputs("q", "k", "v")
    O = machine.allocate("out", machine.n, machine.d_v)
    m, l = machine.allocate("row_max", machine.n), machine.allocate("row_sum", machine.n)
    for i in machine.query_blocks():
        fill(machine, O, i)
        fill(machine, l, i)
        fill(machine, m, i, -np.inf)
    for j in machine.key_blocks():
        Kj, Vj = machine.load(K, j), machine.load(V, j)
        for i in machine.query_blocks(j):
            Qi, Oi, li, mi = (machine.load(tensor, i) for tensor in (Q, O, l, m))
            Oi *= li  # HBM holds it normalised
            P = online_softmax(machine, scores(machine, Qi, Kj, i, j), mi, li, Oi)
            Oi.add_product(P, Vj)
            Oi.normalise(li)
            machine.store(Oi, O, i)
            machine.store(li, l, i)
            machine.store(mi, m, i)


def flash2(machine: Machine) -> None:
    """FlashAttention-2's Algorithm 1: Q and O stay, K and V stream past, and O is stored once."""
    Q, K, V = machine.inputs("q", "k", "v")
    O, L = machine.allocate("out", machine.n, machine.d_v), machine.allocate("lse", machine.n)
    for i in machine.query_blocks():
        Oi, Li = _attend(machine, Q, K, V, i)
        machine.store(Oi, O, i)
        machine.store(Li, L, i)


def _attend(
    machine: Machine, Q: Tensor, K: Tensor, V: Tensor, i: Block, within: Block | None = None
) -> tuple[Tile, Tile]:
    """FlashAttention-2's inner loop: the output and log-sum-exp of one block of queries."""
    Qi, Oi = machine.load(Q, i), machine.tile(len(i), machine.d_v)
    mi, li = empty_statistics(machine, i)
    for j in machine.key_blocks(i, within=within):
        Kj, Vj = machine.load(K, j), machine.load(V, j)
        P = online_softmax(machine, scores(machine, Qi, Kj, i, j), mi, li, Oi)
        Oi.add_product(P, Vj)
    return _finish(Oi, li, mi)


def split_kv(machine: Machine) -> None:
    """Flash-Decoding: FlashAttention-2 on each split of the keys, then a merge."""
    Q, K, V = machine.inputs("q", "k", "v")
    keys_per_split = machine.key_rows * count_blocks(count_blocks(machine.n_k, machine.key_rows), machine.splits)
    splits = count_blocks(machine.n_k, keys_per_split)
    O, L = machine.allocate("out", machine.n, machine.d_v), machine.allocate("lse", machine.n)
    partial_O = machine.allocate("partial_out", splits, machine.n, machine.d_v)
    partial_L = machine.allocate("partial_lse", splits, machine.n, 1)
    for s in machine.blocks(machine.n_k, keys_per_split):
        for i in machine.query_blocks():
            Oi, Li = _attend(machine, Q, K, V, i, within=s)
            machine.store(Oi, partial_O, s, i)
            machine.store(Li, partial_L, s, i)
    for i in machine.query_blocks():
        parts = (
            (machine.load(partial_O, s, i), machine.load(partial_L, s, i))
            for s in machine.blocks(machine.n_k, keys_per_split)
        )
        Oi, Li = _merge(machine, i, parts)
        machine.store(Oi, O, i)
        machine.store(Li, L, i)
    machine.free(partial_O, partial_L)


def rabe_staats(machine: Machine) -> None:
    """Rabe and Staats: each pair of chunks leaves a summary in HBM, and a query chunk's summaries are then merged."""
    Q, K, V = machine.inputs("q", "k", "v")
    O = machine.allocate("out", machine.n, machine.d_v)
    chunks = count_blocks(machine.n_k, machine.key_rows)
    for i in machine.query_blocks():
        values = machine.allocate("partial_out", chunks, len(i), machine.d_v)
        weights, maxima = (machine.allocate(name, chunks, len(i), 1) for name in ("partial_sum", "partial_max"))
        for j in machine.key_blocks(i):
            S = scores(machine, machine.load(Q, i), machine.load(K, j), i, j)
            mj = S.row_max()
            S.exp_minus(mj)
            machine.store(S @ machine.load(V, j), values, j)
            machine.store(S.row_sum(), weights, j)
            machine.store(mj, maxima, j)
        summaries = ([machine.load(tensor, j) for tensor in (values, weights, maxima)] for j in machine.key_blocks(i))
        Oi, _ = _merge(machine, i, starmap(_finish, summaries))
        machine.store(Oi, O, i)


def _merge(machine: Machine, i: Block, parts: Iterator[tuple[Tile, Tile]]) -> tuple[Tile, Tile]:
    """Merges partial results. Each is treated as one key, with its log-sum-exp as score and its output as value."""
    Oi = machine.tile(len(i), machine.d_v)
    mi, li = empty_statistics(machine, i)
    for part, part_L in parts:
        part *= online_softmax(machine, part_L, mi, li, Oi)
        Oi += part
    return _finish(Oi, li, mi)


def _finish(accumulator: Tile, total: Tile, maximum: Tile) -> tuple[Tile, Tile]:
    """Normalises the accumulator and computes the log-sum-exp, both in place."""
    accumulator.normalise(total)
    return accumulator, log_sum_exp(maximum, total)

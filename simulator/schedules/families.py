"""Schedules with parameters, which `search` tries beside the built-in ones. The forward ones keep no log-sum-exp."""

# ruff: noqa: E741 - O is the papers' symbol

import math
from collections.abc import Callable, Iterator
from functools import partial

from simulator.model.blocks import Block, count_blocks
from simulator.model.machine import Machine, Tensor
from simulator.model.tile import Tile
from simulator.schedules.backward import (
    allocate_gradients,
    atomic_backward,
    flash2_backward,
    recompute,
    two_pass_backward,
)
from simulator.schedules.catalogue import Schedule
from simulator.schedules.forward import flash1
from simulator.schedules.steps import empty_statistics, log_sum_exp, online_softmax, score_gradient, scores

_STREAMED_ROWS = (1, 8, 64)


def forward_candidates(d: int, d_v: int, sram: int) -> Iterator[Schedule]:
    for rows in _STREAMED_ROWS:
        yield Schedule("queries resident", partial(_queries_resident, columns=d_v), streamed_rows=rows)
        yield Schedule("keys resident", flash1, streamed_rows=rows)
    yield Schedule("all keys resident", _all_keys_resident, streamed_rows=1)
    for columns in _piece_widths(d_v, d):
        name = f"queries resident, scores recomputed for each {columns} columns of V"
        yield Schedule(name, partial(_queries_resident, columns=columns), streamed_rows=1)
    yield Schedule("scores stored", partial(_stored_scores, columns=None), streamed_rows=1)
    for columns in _piece_widths(max(d, d_v), math.isqrt(sram)):
        yield Schedule("scores stored, d cut", partial(_stored_scores, columns=columns), streamed_rows=columns)


def backward_candidates(d: int, d_v: int, sram: int) -> Iterator[Schedule]:
    for rows in _STREAMED_ROWS:
        yield Schedule("fused, keys resident, dQ updated", flash2_backward, streamed_rows=rows)
        yield Schedule("fused, keys resident, dQ added in memory", atomic_backward, streamed_rows=rows)
        yield Schedule("fused, queries resident, dK and dV added in memory", _fused_by_queries, streamed_rows=rows)
        yield Schedule("two passes", two_pass_backward, streamed_rows=rows)
    yield Schedule("dS stored for dQ", partial(_stored_ds, keeps_dk=True), streamed_rows=1)
    yield Schedule("dS stored for dQ and dK", partial(_stored_ds, keeps_dk=False), streamed_rows=1)
    for columns in _piece_widths(max(d, d_v), math.isqrt(sram // 2)):
        yield Schedule("P and dS stored, d cut", _stored_p_and_ds, streamed_rows=columns)


def _piece_widths(length: int, best: int) -> list[int]:
    """Widths near `best` that cut `length` into two or more nearly equal pieces."""
    targets = (max(1, round(best * factor)) for factor in (0.5, 0.7, 1, 1.4))
    return sorted({count_blocks(length, count_blocks(length, target)) for target in targets} - {length})


def _queries_resident(machine: Machine, columns: int) -> None:
    """FlashAttention-2's loops, once for each piece of V's columns. K leaves SRAM before V enters."""
    Q, K, V = machine.inputs("q", "k", "v")
    O = machine.allocate("out", machine.n, machine.d_v)
    for i in machine.query_blocks():
        Qi = machine.load(Q, i)
        for c in machine.blocks(machine.d_v, columns):
            Oic, (mi, li) = machine.tile(len(i), len(c)), empty_statistics(machine, i)
            for j in machine.key_blocks(i):
                Kj = machine.load(K, j)
                P = online_softmax(machine, scores(machine, Qi, Kj, i, j), mi, li, Oic)
                machine.free(Kj)
                Oic.add_product(P, machine.load(V, j, c))
            Oic.normalise(li)
            machine.store(Oic, O, i, c)


def _all_keys_resident(machine: Machine) -> None:
    """For few keys: each row of scores is whole, so the output is stored once."""
    Q, K, V = machine.inputs("q", "k", "v")
    O = machine.allocate("out", machine.n, machine.d_v)
    for j in machine.key_blocks(rows=machine.n_k):
        Kj, Vj = machine.load(K, j), machine.load(V, j)
        for i in machine.query_blocks(j, skip=False):
            P = scores(machine, machine.load(Q, i), Kj, i, j)
            P.exp_minus(P.row_max())
            P.normalise(P.row_sum())
            machine.store(P @ Vj, O, i)


def _stored_scores(machine: Machine, columns: int | None) -> None:
    """Two matrix products with S between them. With `columns`, neither keeps whole rows of Q or O."""
    Q, K, V = machine.inputs("q", "k", "v")
    S, L = machine.allocate("scores", machine.n, machine.n_k), machine.allocate("lse", machine.n)
    O = machine.allocate("out", machine.n, machine.d_v)
    for i in machine.query_blocks():
        Qi, (mi, li) = None if columns else machine.load(Q, i), empty_statistics(machine, i)
        for j in machine.key_blocks(i):
            Sij = _outer_products(machine, Q, i, K, j) if Qi is None else Qi @ machine.load(K, j).T
            Sij *= machine.scale
            machine.mask(Sij, i, j)
            machine.store(Sij, S, i, j)
            online_softmax(machine, Sij, mi, li)
        machine.store(log_sum_exp(mi, li), L, i)
    for i in machine.query_blocks():
        Li = machine.load(L, i)
        for c in machine.blocks(machine.d_v, columns or machine.d_v):
            Oic = machine.tile(len(i), len(c))
            for j in machine.key_blocks(i, rows=1):
                P = machine.load(S, i, j)
                P.exp_minus(Li)
                Oic.add_product(P, machine.load(V, j, c))
            machine.store(Oic, O, i, c)
    machine.free(S, L)


def _fused_by_queries(machine: Machine) -> None:
    """Q, dO and dQ stay in SRAM, and memory adds up the partial dK and dV."""
    Q, K, V, O, dO, L = machine.inputs("q", "k", "v", "out", "dout", "lse")
    dQ, (dK, dV) = machine.allocate("dq", *Q.shape), allocate_gradients(machine, K, V, zeroed=True)
    for i in machine.query_blocks():
        Qi, Oi, dOi, Li = (machine.load(tensor, i) for tensor in (Q, O, dO, L))
        Di = dOi.row_dot(Oi)
        machine.free(Oi)
        dQi = machine.tile(*Qi.shape)
        for j in machine.key_blocks(i):
            Kj = machine.load(K, j)
            P, dS = recompute(machine, i, j, Qi, Kj, machine.load(V, j), dOi, Li, Di)
            dQi.add_product(dS, Kj)
            machine.store(P.T @ dOi, dV, j, add=True)
            machine.store(dS.T @ Qi, dK, j, add=True)
        machine.store(dQi, dQ, i)


def _stored_ds(machine: Machine, keeps_dk: bool) -> None:
    """One pass by keys computes dV and stores dS. The other gradients are then plain matrix products."""
    Q, K, V, dO, L = machine.inputs("q", "k", "v", "dout", "lse")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    D, dS = _delta_by_rows(machine), machine.allocate("dscores", machine.n, machine.n_k, zeroed=True)
    for j in machine.key_blocks():
        Kj, Vj, dVj = machine.load(K, j), machine.load(V, j), machine.tile(len(j), machine.d_v)
        dKj = machine.tile(*Kj.shape) if keeps_dk else None
        for i in machine.query_blocks(j):
            Qi, dOi, Li, Di = (machine.load(tensor, i) for tensor in (Q, dO, L, D))
            P, dSij = recompute(machine, i, j, Qi, Kj, Vj, dOi, Li, Di)
            dVj.add_product(P.T, dOi)
            machine.store(dSij, dS, i, j)
            if dKj is not None:
                dKj.add_product(dSij.T, Qi)
        machine.store(dVj, dV, j)
        if dKj is not None:
            machine.store(dKj, dK, j)
    _stored_product(machine, dS, K, dQ, transposed=False)
    if not keeps_dk:
        _stored_product(machine, dS, Q, dK, transposed=True)
    machine.free(D, dS)


def _stored_p_and_ds(machine: Machine) -> None:
    """Five blocked matrix products, none of which keeps a whole row of an input."""
    Q, K, V, dO, L = machine.inputs("q", "k", "v", "dout", "lse")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    D = _delta_by_rows(machine)
    P, dS = (machine.allocate(name, machine.n, machine.n_k, zeroed=True) for name in ("weights", "dscores"))
    for i in machine.query_blocks():
        Li, Di = machine.load(L, i), machine.load(D, i)
        for j in machine.key_blocks(i):
            Pij = _outer_products(machine, Q, i, K, j)
            Pij *= machine.scale
            machine.mask(Pij, i, j)
            Pij.exp_minus(Li)
            machine.store(Pij, P, i, j)
            machine.store(score_gradient(machine, Pij, _outer_products(machine, dO, i, V, j), Di), dS, i, j)
    _stored_product(machine, P, dO, dV, transposed=True)
    _stored_product(machine, dS, K, dQ, transposed=False)
    _stored_product(machine, dS, Q, dK, transposed=True)
    machine.free(D, P, dS)


def _outer_products(machine: Machine, left: Tensor, i: Block, right: Tensor, j: Block) -> Tile:
    """left[i] @ right[j].T, loading one column of each at a time."""
    total = machine.tile(len(i), len(j))
    for c in machine.blocks(left.shape[1], 1):
        total.add_product(machine.load(left, i, c), machine.load(right, j, c).T)
    return total


def _delta_by_rows(machine: Machine) -> Tensor:
    """D = rowsum(dO * O), a row at a time, and in pieces if two rows do not fit."""
    O, dO = machine.inputs("out", "dout")
    D = machine.allocate("delta", machine.n)
    for i in machine.query_blocks(rows=1):
        Di = machine.tile(1)
        for c in machine.blocks(machine.d_v, max(1, machine.sram // 2 - 1)):
            Di += machine.load(dO, i, c).row_dot(machine.load(O, i, c))
        machine.store(Di, D, i)
    return D


def _stored_product(machine: Machine, square: Tensor, factor: Tensor, result: Tensor, *, transposed: bool) -> None:
    """result = square @ factor, or square.T @ factor. A nearly square tile of the result fills SRAM."""
    width = result.shape[1]
    columns = count_blocks(width, max(1, round(width / math.isqrt(machine.sram))))
    loops: list[Callable[..., Iterator[Block]]] = [machine.query_blocks, machine.key_blocks]
    outer, inner = loops[::-1] if transposed else loops
    for a in outer(rows=max(1, (machine.sram - columns) // (columns + 1))):
        for c in machine.blocks(width, columns):
            total = machine.tile(len(a), len(c))
            for b in inner(a, rows=1):
                part = machine.load(square, b, a).T if transposed else machine.load(square, a, b)
                total.add_product(part, machine.load(factor, b, c))
            machine.store(total, result, a, c)

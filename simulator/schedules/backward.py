"""Backward schedules that recompute P from the forward pass's row statistics."""

# ruff: noqa: E741 - O and l are the papers' symbols

from collections.abc import Iterator

from simulator.model.blocks import Block
from simulator.model.machine import Machine, Tensor
from simulator.model.tile import Tile
from simulator.schedules.steps import fill, log_sum_exp, score_gradient, scores


def flash1_backward(machine: Machine) -> None:
    """FlashAttention's Algorithm 4: it reloads O, to form D again, at every tile."""
    Q, K, V, O, dO, l, m = machine.inputs("q", "k", "v", "out", "dout", "row_sum", "row_max")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    for i in machine.query_blocks():
        fill(machine, dQ, i)
    for j in machine.key_blocks():
        fill(machine, dK, j)
        fill(machine, dV, j)
    for j, Kj, Vj, dKj, dVj in _resident_keys(machine, K, V, dK, dV):
        for i in machine.query_blocks(j):
            Qi, Oi, dOi, dQi, li, mi = (machine.load(tensor, i) for tensor in (Q, O, dO, dQ, l, m))
            P, dS = recompute(machine, i, j, Qi, Kj, Vj, dOi, log_sum_exp(mi, li), dOi.row_dot(Oi))
            dVj.add_product(P.T, dOi)
            dKj.add_product(dS.T, Qi)
            dQi.add_product(dS, Kj)
            machine.store(dQi, dQ, i)


def flash2_backward(machine: Machine) -> None:
    """FlashAttention-2's Algorithm 2, without the loads that it prints but does not use."""
    Q, K, V, dO, L = machine.inputs("q", "k", "v", "dout", "lse")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    D = _delta(machine)
    for i in machine.query_blocks():
        fill(machine, dQ, i)
    for j, Kj, Vj, dKj, dVj in _resident_keys(machine, K, V, dK, dV):
        for i in machine.query_blocks(j):
            Qi, dOi, dQi, Li, Di = (machine.load(tensor, i) for tensor in (Q, dO, dQ, L, D))
            P, dS = recompute(machine, i, j, Qi, Kj, Vj, dOi, Li, Di)
            dVj.add_product(P.T, dOi)
            dKj.add_product(dS.T, Qi)
            dQi.add_product(dS, Kj)
            machine.store(dQi, dQ, i)
    machine.free(D)


def atomic_backward(machine: Machine) -> None:
    """The backward pass as GPU kernels do it: memory adds up the partial dQ, and a last pass converts the sums."""
    Q, K, V, dO, L = machine.inputs("q", "k", "v", "dout", "lse")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    D, dQ_accum = _delta(machine), machine.allocate("dq_accum", *Q.shape, zeroed=True)
    for j, Kj, Vj, dKj, dVj in _resident_keys(machine, K, V, dK, dV):
        for i in machine.query_blocks(j):
            Qi, dOi, Li, Di = (machine.load(tensor, i) for tensor in (Q, dO, L, D))
            P, dS = recompute(machine, i, j, Qi, Kj, Vj, dOi, Li, Di)
            dVj.add_product(P.T, dOi)
            machine.free(P)
            dKj.add_product(dS.T, Qi)
            machine.store(dS @ Kj, dQ_accum, i, add=True)
    for i in machine.query_blocks():
        machine.store(machine.load(dQ_accum, i), dQ, i)
    machine.free(D, dQ_accum)


def two_pass_backward(machine: Machine) -> None:
    """One pass for dK and dV and another for dQ: P is recomputed twice, and no partial sum leaves the chip."""
    Q, K, V, dO, L = machine.inputs("q", "k", "v", "dout", "lse")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    D = _delta(machine)
    for j, Kj, Vj, dKj, dVj in _resident_keys(machine, K, V, dK, dV):
        for i in machine.query_blocks(j):
            Qi, dOi, Li, Di = (machine.load(tensor, i) for tensor in (Q, dO, L, D))
            P, dS = recompute(machine, i, j, Qi, Kj, Vj, dOi, Li, Di)
            dVj.add_product(P.T, dOi)
            dKj.add_product(dS.T, Qi)
    for i in machine.query_blocks():
        Qi, dOi, Li, Di = (machine.load(tensor, i) for tensor in (Q, dO, L, D))
        dQi = machine.tile(*Qi.shape)
        for j in machine.key_blocks(i):
            Kj, Vj = machine.load(K, j), machine.load(V, j)
            _, dS = recompute(machine, i, j, Qi, Kj, Vj, dOi, Li, Di)
            dQi.add_product(dS, Kj)
        machine.store(dQi, dQ, i)
    machine.free(D)


def allocate_gradients(machine: Machine, *tensors: Tensor, zeroed: bool = False) -> list[Tensor]:
    return [machine.allocate("d" + tensor.name, *tensor.shape, zeroed=zeroed) for tensor in tensors]


def _delta(machine: Machine) -> Tensor:
    """D = rowsum(dO * O), left in HBM."""
    O, dO = machine.inputs("out", "dout")
    D = machine.allocate("delta", machine.n)
    for i in machine.query_blocks():
        machine.store(machine.load(dO, i).row_dot(machine.load(O, i)), D, i)
    return D


def _resident_keys(
    machine: Machine, K: Tensor, V: Tensor, dK: Tensor, dV: Tensor
) -> Iterator[tuple[Block, Tile, Tile, Tile, Tile]]:
    """The outer loop: loads Kj and Vj, zeroes their gradients on chip, and stores those after the body."""
    for j in machine.key_blocks():
        Kj, Vj = machine.load(K, j), machine.load(V, j)
        dKj, dVj = machine.tile(*Kj.shape), machine.tile(*Vj.shape)
        yield j, Kj, Vj, dKj, dVj
        machine.store(dKj, dK, j)
        machine.store(dVj, dV, j)


def recompute(
    machine: Machine, i: Block, j: Block, Qi: Tile, Kj: Tile, Vj: Tile, dOi: Tile, Li: Tile, Di: Tile
) -> tuple[Tile, Tile]:
    """Computes one tile of P and of dS."""
    P = scores(machine, Qi, Kj, i, j)
    P.exp_minus(Li)
    return P, score_gradient(machine, P, dOi @ Vj.T, Di)

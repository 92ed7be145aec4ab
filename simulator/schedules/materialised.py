"""Schedules that write the N x N matrix to HBM."""

# ruff: noqa: E741 - O is the papers' symbol

from simulator.model.machine import Machine, Tensor
from simulator.schedules.backward import allocate_gradients
from simulator.schedules.steps import empty_statistics, log_sum_exp, online_softmax, score_gradient, scores


def standard(machine: Machine) -> None:
    """FlashAttention's Algorithm 0, with every step tiled to fit in SRAM. It masks, but skips nothing."""
    Q, K, V = machine.inputs("q", "k", "v")
    S, P = machine.allocate("scores", machine.n, machine.n_k), machine.allocate("probs", machine.n, machine.n_k)
    O = machine.allocate("out", machine.n, machine.d_v)
    for i in machine.query_blocks():
        Qi = machine.load(Q, i)
        for j in machine.key_blocks(i, skip=False):
            machine.store(scores(machine, Qi, machine.load(K, j), i, j), S, i, j)
    _softmax(machine, S, P)
    _product(machine, P, V, O)
    machine.free(S)


def standard_backward(machine: Machine) -> None:
    """FlashAttention's Algorithm 3, tiled likewise. It reads the P that the forward pass kept."""
    Q, K, V, P, dO = machine.inputs("q", "k", "v", "probs", "dout")
    dQ, dK, dV = allocate_gradients(machine, Q, K, V)
    dP, dS = machine.allocate("dprobs", *P.shape), machine.allocate("dscores", *P.shape)
    _transposed_product(machine, P, dO, dV)
    for i in machine.query_blocks():
        dOi = machine.load(dO, i)
        for j in machine.key_blocks(i, skip=False):
            machine.store(dOi @ machine.load(V, j).T, dP, i, j)
    _softmax_backward(machine, P, dP, dS)
    _product(machine, dS, K, dQ)
    _transposed_product(machine, dS, Q, dK)
    machine.free(dP, dS)


def small_cache(machine: Machine) -> None:
    """Saha and Ye's tiling for M < d^2: two blocked matrix products, whose tiles cut the head dimension too.

    They store exp(S) and its row sums. Storing S and its log-sum-exp moves the same words, and cannot overflow.
    """
    Q, K, V = machine.inputs("q", "k", "v")
    S, L = machine.allocate("scores", machine.n, machine.n_k), machine.allocate("lse", machine.n)
    O = machine.allocate("out", machine.n, machine.d_v)
    for i in machine.query_blocks():
        mi, li = empty_statistics(machine, i)
        for j in machine.key_blocks(i):
            Sij = machine.tile(len(i), len(j))
            for c in machine.blocks(machine.d, machine.key_rows):
                Sij.add_product(machine.load(Q, i, c), machine.load(K, j, c).T)
            Sij *= machine.scale
            machine.mask(Sij, i, j)
            machine.store(Sij, S, i, j)
            online_softmax(machine, Sij, mi, li)
        machine.store(log_sum_exp(mi, li), L, i)
    for i in machine.query_blocks():
        Li = machine.load(L, i)
        for c in machine.blocks(machine.d_v, machine.key_rows):
            Oic = machine.tile(len(i), len(c))
            for j in machine.key_blocks(i):
                P = machine.load(S, i, j)
                P.exp_minus(Li)
                Oic.add_product(P, machine.load(V, j, c))
            machine.store(Oic, O, i, c)
    machine.free(S)


def _product(machine: Machine, square: Tensor, factor: Tensor, result: Tensor) -> None:
    """result = square @ factor"""
    for i in machine.query_blocks():
        total = machine.tile(len(i), result.shape[1])
        for j in machine.key_blocks(i, skip=False):
            total.add_product(machine.load(square, i, j), machine.load(factor, j))
        machine.store(total, result, i)


def _transposed_product(machine: Machine, square: Tensor, factor: Tensor, result: Tensor) -> None:
    """result = square.T @ factor"""
    for j in machine.key_blocks():
        total = machine.tile(len(j), result.shape[1])
        for i in machine.query_blocks(j, skip=False):
            total.add_product(machine.load(square, i, j).T, machine.load(factor, i))
        machine.store(total, result, j)


def _softmax(machine: Machine, S: Tensor, P: Tensor) -> None:
    """Reads S once if a row and its two statistics fit in SRAM, and otherwise twice."""
    if machine.n_k + 2 <= machine.sram:
        for i in machine.blocks(machine.n, 1):
            row = machine.load(S, i)
            row.exp_minus(row.row_max())
            row.normalise(row.row_sum())
            machine.store(row, P, i)
        return
    for i in machine.query_blocks():
        mi, li = empty_statistics(machine, i)
        for j in machine.key_blocks(i, skip=False):
            online_softmax(machine, machine.load(S, i, j), mi, li)
        Li = log_sum_exp(mi, li)
        for j in machine.key_blocks(i, skip=False):
            Pij = machine.load(S, i, j)
            Pij.exp_minus(Li)
            machine.store(Pij, P, i, j)


def _softmax_backward(machine: Machine, P: Tensor, dP: Tensor, dS: Tensor) -> None:
    """Reads P and dP once if a row of each and their dot product fit in SRAM, and otherwise twice."""
    if 2 * machine.n_k + 1 <= machine.sram:
        for i in machine.blocks(machine.n, 1):
            Pi, dPi = machine.load(P, i), machine.load(dP, i)
            machine.store(score_gradient(machine, Pi, dPi, Pi.row_dot(dPi)), dS, i)
        return
    for i in machine.query_blocks():
        Di = machine.tile(len(i))
        for j in machine.key_blocks(i, skip=False):
            Di += machine.load(P, i, j).row_dot(machine.load(dP, i, j))
        for j in machine.key_blocks(i, skip=False):
            machine.store(score_gradient(machine, machine.load(P, i, j), machine.load(dP, i, j), Di), dS, i, j)

"""Steps that several schedules share. Capitals are tiles or tensors, named as in the papers."""

import math

import numpy as np

from simulator.model.blocks import Block
from simulator.model.machine import Machine, Tensor
from simulator.model.tile import Tile


def scores(machine: Machine, Qi: Tile, Kj: Tile, i: Block, j: Block) -> Tile:
    S = Qi @ Kj.T
    S *= machine.scale
    machine.mask(S, i, j)
    return S


def empty_statistics(machine: Machine, i: Block) -> tuple[Tile, Tile]:
    """The running maximum and sum of rows that have seen no score yet."""
    return machine.tile(len(i), fill=-np.inf), machine.tile(len(i))


def online_softmax(machine: Machine, S: Tile, maximum: Tile, total: Tile, accumulator: Tile | None = None) -> Tile:
    """Updates the running maximum and sum with S, and rescales the accumulator. Overwrites S with exp(S - maximum)."""
    new_maximum = S.row_max()
    np.maximum(new_maximum, maximum, out=new_maximum)  # type: ignore[call-overload]
    maximum.exp_minus(new_maximum)  # for a moment, the factor that rescales everything summed so far
    total *= maximum
    if accumulator is not None:
        accumulator *= maximum
    maximum.assign(new_maximum)
    machine.free(new_maximum)
    S.exp_minus(maximum)
    added = S.row_sum()
    total += added
    machine.free(added)
    return S


def log_sum_exp(maximum: Tile, total: Tile) -> Tile:
    """Overwrites `total` with maximum + log(total), and returns it."""
    np.log(total, out=total)  # type: ignore[call-overload]
    total += maximum
    return total


def score_gradient(machine: Machine, P: Tile, dP: Tile, Di: Tile) -> Tile:
    """Overwrites dP with dS = scale * P * (dP - D), and returns it."""
    dP -= Di
    dP *= P
    dP *= machine.scale
    return dP


def fill(machine: Machine, tensor: Tensor, block: Block, value: float = 0.0) -> None:
    """Initialises rows of a tensor. These stores count like any other."""
    tile = machine.tile(len(block), math.prod(tensor.shape[1:]), value)
    machine.store(tile, tensor, block)
    machine.free(tile)

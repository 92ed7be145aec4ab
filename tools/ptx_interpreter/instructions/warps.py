"""Instructions in which a warp's lanes exchange values, and the gates that make them wait for each other."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tools.ptx_interpreter.block import Block
from tools.ptx_interpreter.operands import Operands, words
from tools.ptx_interpreter.registers import WARP, WARPGROUP, Lanes
from tools.ptx_interpreter.table import Effect, instruction


def _members_present(block: Block, lanes: Lanes, members: np.ndarray | int) -> Lanes | None:
    absent = (block.alive & ~lanes.warp_bits)[lanes.threads // WARP]
    return lanes.where(absent & members == 0)


def members(op: Operands, *_: str) -> Callable:
    """A gate: the lanes that the last operand names are all here, or have exited."""
    read = op.source(-1, "b32")
    return lambda block, lanes: (
        lanes if lanes.whole_warps else _members_present(block, lanes, np.bitwise_or.reduce(read(lanes)))
    )


def living_warp(op: Operands, *_: str) -> Callable:
    return lambda block, lanes: lanes if lanes.whole_warps else _members_present(block, lanes, 2**32 - 1)


def _complete(lanes: Lanes, size: int) -> Lanes | None:
    whole = np.append(lanes.mask, np.zeros(-len(lanes.mask) % size, bool)).reshape(-1, size).all(1)
    return lanes.where(whole[lanes.threads // size])


def whole_warp(op: Operands, *_: str) -> Callable:
    return lambda block, lanes: lanes if lanes.whole_warps else _complete(lanes, WARP)


def whole_warpgroup(op: Operands, *_: str) -> Callable:
    return lambda block, lanes: (
        lanes if lanes.bits == 2**WARPGROUP - 1 << (int(lanes.threads[0]) & -WARPGROUP) else _complete(lanes, WARPGROUP)
    )


@instruction(r"shfl.sync.(idx|bfly|up|down).b32", Effect.PURE, members)
def shuffle(op: Operands, mode: str) -> Callable:
    value, distance, packed = op.source(1, "b32"), op.source(2, "s32"), op.source(3, "s32")
    write = op.target(0, "b32", 0)
    write_valid = len(words(op.first[0])) == 2 and op.target(0, "pred", 1)

    def sources(lanes: Lanes) -> tuple[np.ndarray, np.ndarray]:
        lane, b, c = lanes.threads % WARP, distance(lanes) & 31, packed(lanes)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        other = {"idx": lane & segment | b & ~segment, "bfly": lane ^ b, "up": lane - b, "down": lane + b}[mode]
        valid = other >= limit if mode == "up" else other <= limit
        thread = lanes.threads - lane + np.where(valid, other, lane)
        return thread + lanes.file.threads * np.arange(len(thread))[:, None], valid

    fixed, known = not any(name in op.places for name in op.names(2) + op.names(3)), {}

    def run(block, lanes):
        key = lanes.bits, lanes.file.threads
        if not fixed or key not in known:
            known[key] = sources(lanes)
        indices, valid = known[key]
        offered = np.full((len(indices), lanes.file.threads), 2**32 - 1, np.uint32)  # NaN from a lane that is absent
        offered[:, lanes.mask] = value(lanes)
        write(lanes, offered.take(indices))
        if write_valid:
            write_valid(lanes, valid)

    return run


def _ballot(lanes: Lanes, flags: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(flags), lanes.file.threads), bool)
    spread[:, lanes.mask] = flags
    return np.packbits(spread, 1, "little").view(np.uint32)[:, lanes.threads // WARP]


@instruction(r"vote.sync.(all|any|uni|ballot).(pred|b32)", Effect.PURE, members)
def vote(op: Operands, mode: str, kind: str) -> Callable:
    flag, mask, write = op.source(1, "pred"), op.source(2, "b32"), op.target(0, kind)

    def run(block, lanes):
        voters = lanes.warp_bits[lanes.threads // WARP] & mask(lanes)
        ayes = _ballot(lanes, flag(lanes)) & voters
        results = {"all": ayes == voters, "any": ayes != 0, "uni": (ayes == voters) | (ayes == 0), "ballot": ayes}
        write(lanes, results[mode])

    return run


@instruction(r"redux.sync.(add|min|max|and|or|xor).([bsu]32)", Effect.PURE, members)
def reduce_warp(op: Operands, name: str, kind: str) -> Callable:
    value, mask, write = op.source(1, kind), op.source(2, "b32"), op.target(0, kind)
    function = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(name, f"bitwise_{name}"))

    def run(block, lanes):
        result = value(lanes).copy()
        for row, teams in zip(result, lanes.threads // WARP << 32 | mask(lanes), strict=True):
            for team in np.unique(teams):
                row[teams == team] = function.reduce(row[teams == team], dtype=row.dtype)
        write(lanes, result)

    return run


@instruction(r"activemask.b32")
def active_mask(op: Operands) -> Callable:
    write = op.target(0, "b32")
    return lambda block, lanes: write(lanes, lanes.warp_bits[None, lanes.threads // WARP])


@instruction(r"elect.sync", gate=members)
def elect(op: Operands) -> Callable:
    mask, write_leader, write_flag = op.source(1, "b32"), op.target(0, "b32", 0), op.target(0, "pred", 1)

    def run(block, lanes):
        present = mask(lanes) & lanes.warp_bits[lanes.threads // WARP]
        leader = np.bitwise_count((present & -present) - 1)
        write_leader(lanes, leader)
        write_flag(lanes, leader == lanes.threads % WARP)

    return run


def _transposed(matrices: np.ndarray) -> np.ndarray:
    """Transpose each run of 64 16-bit elements as an 8 by 8 matrix."""
    halves = np.ascontiguousarray(matrices).view(np.uint16).reshape(-1, 8, 8)
    return halves.transpose(0, 2, 1).reshape(-1).view(matrices.dtype).reshape(matrices.shape)


MATRICES = r"sync.aligned(?:.m8n8)?(.trans)?.x([124])(?:.m8n8)?(.trans)?.shared(?:::cta)?.b16"


def _rows(addresses: np.ndarray, lanes: Lanes, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first eight lanes give the rows of the first matrix, and so on."""
    if count == 4:
        return addresses, lanes.threads
    giving = lanes.threads % WARP < 8 * count
    return addresses.compress(giving, 1), lanes.threads[giving]


@instruction(f"ldmatrix.{MATRICES}", Effect.LOAD, whole_warp)
def load_matrices(op: Operands, early_transpose: str, count: str, transpose: str) -> Callable:
    address, write, count = op.address(1), op.target(0, "b32"), int(count)

    def run(block, lanes):
        addresses, threads = _rows(address(lanes), lanes, count)
        block.shared.tick(lanes.warps)
        matrices = block.shared.load(addresses, 16, threads).view(np.uint32)
        block.shared.tick(lanes.warps)
        matrices = _transposed(matrices) if early_transpose or transpose else matrices
        write(lanes, matrices.reshape(len(addresses), -1, count, WARP).transpose(0, 2, 1, 3).reshape(-1, lanes.count))

    return run


@instruction(f"stmatrix.{MATRICES}", Effect.STORE, whole_warp)
def store_matrices(op: Operands, early_transpose: str, count: str, transpose: str) -> Callable:
    address, read, count = op.address(0), op.source(1, "b32"), int(count)

    def run(block, lanes):
        addresses, threads = _rows(address(lanes), lanes, count)
        matrices = _transposed(read(lanes)) if early_transpose or transpose else read(lanes)
        matrices = matrices.reshape(len(addresses), count, -1, WARP).transpose(0, 2, 1, 3)
        block.shared.tick(lanes.warps)
        block.shared.store(addresses, np.ascontiguousarray(matrices).view("V16").reshape(addresses.shape), threads)
        block.shared.tick(lanes.warps)

    return run


@instruction(r"movmatrix.sync.aligned.m8n8.trans.b16", Effect.PURE, whole_warp)
def move_matrix(op: Operands) -> Callable:
    read, write = op.source(1, "b32"), op.target(0, "b32")
    return lambda block, lanes: write(lanes, _transposed(read(lanes)))

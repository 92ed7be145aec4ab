"""The tensor cores. A product is computed when it is issued. As on a GPU, each instruction truncates its sum."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tools.ptx_interpreter.block import Block, Queue, Warpgroup
from tools.ptx_interpreter.fault import Fault
from tools.ptx_interpreter.instructions.warps import whole_warp, whole_warpgroup
from tools.ptx_interpreter.operands import TYPES, Operands, uniform
from tools.ptx_interpreter.parser import literal
from tools.ptx_interpreter.registers import WARP, WARPGROUP, Lanes
from tools.ptx_interpreter.shared import swizzled_chunks
from tools.ptx_interpreter.table import Effect, instruction

_FROM_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)  # faster than NumPy's own cast


def _numbers(packed: np.ndarray, kind: str) -> np.ndarray:
    """Registers or chunks as float32 or float64. The last axis grows by the number of elements in each."""
    if kind == "f64":
        return packed
    if kind == "tf32":
        return (packed & 0xFFFFE000).view(np.float32).astype(np.float64)
    halves = packed.view(np.uint16)
    return _FROM_HALF.take(halves) if kind == "f16" else np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)


def _truncated(exact: np.ndarray) -> np.ndarray:
    """To float32, towards zero."""
    return (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)


@instruction(
    r"mma.sync.aligned.m(8|16)n8k(4|8|16).row.col(?:.rn)?.(f32|f64).(b?f16|tf32|f64).\4.\3", Effect.PURE, whole_warp
)
def mma(op: Operands, m: str, k: str, result: str, kind: str) -> Callable:
    """Lane 4g + t holds row g of each 8 rows of A and C, column g of B, and the t-th part of each run along k."""
    register = "f64" if kind == "f64" else "b32"
    a, b, c, write = op.source(1, register), op.source(2, register), op.source(3, result), op.target(0, result)
    count, halves, k = len(op.batch), int(m) // 8, int(k)

    def run(block, lanes):
        warps = lanes.count // WARP
        left = _numbers(a(lanes), kind).reshape(count, len(op.first[1]) // halves, halves, warps, 8, -1)
        right = _numbers(b(lanes), kind).reshape(count, len(op.first[2]), warps, 8, -1)
        left = left.transpose(0, 3, 2, 4, 1, 5).reshape(count, warps, 8 * halves, k)
        right = right.transpose(0, 2, 1, 4, 3).reshape(count, warps, k, 8)
        product = (left @ right).reshape(count, warps, halves, WARP, 2).transpose(0, 2, 4, 1, 3)
        total = np.add(product.reshape(-1, lanes.count), c(lanes), dtype=np.float64)
        write(lanes, _truncated(total) if result == "f32" else total)

    return run


def _warpgroup(block: Block, lanes: Lanes) -> Warpgroup:
    index = int(lanes.threads[0]) // WARPGROUP
    if index not in block.warpgroups:
        block.warpgroups[index] = Warpgroup(Queue(block.shared.agent(f"a wgmma of warpgroup {index}")), lanes.bits)
    return block.warpgroups[index]


@functools.lru_cache(maxsize=1024)
def _operand_chunks(descriptors: tuple[int, ...], rows: int, transposed: bool) -> np.ndarray:
    """Where operands of `rows` by 16 lie, joined along k: [row, k // 8], or [k, row // 8] if transposed."""
    parts = []
    for descriptor in descriptors:
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        if descriptor >> 62 != 1 or descriptor >> 49 & 7:
            raise NotImplementedError("a matrix descriptor with a base offset, or without the 128-byte swizzle")
        line, chunk = np.ogrid[:16, : rows // 8] if transposed else np.ogrid[:rows, :2]
        parts.append(start + line // 8 * stride + line % 8 * 128 + chunk // 8 * leading + chunk % 8 * 16)
    return swizzled_chunks(np.concatenate(parts, 0 if transposed else 1))


@instruction(r"wgmma.mma_async.sync.aligned.m64n(\d+)k16.f32.(b?f16).\2", Effect.CHAIN, whole_warpgroup)
def wgmma(op: Operands, n: str, kind: str) -> Callable:
    """A batch is a chain of steps along k, which are multiplied at once."""
    n, in_registers = int(n), isinstance(op.first[1], tuple)
    sign_a, sign_b, *transposed = map(literal, op.first[4:])
    a, b, keeps = op.source(1, "b32" if in_registers else "b64"), op.source(2, "b64"), op.source(3, "pred")
    names = list(op.first[0])
    read, write = op.reader(names, TYPES["f32"]), op.writer(names, TYPES["f32"])
    inputs = op.names(1) if in_registers else ()
    if len(names) != n // 2:
        raise Fault(f"{len(names)} accumulator registers for {n} columns")

    def run(block, lanes):
        warpgroup = _warpgroup(block, lanes)
        if not warpgroup.fenced:
            raise Fault("no wgmma.fence has come since the start or the last wait")
        clock, time = np.minimum.reduce(block.shared.clocks[lanes.warps]), warpgroup.queue.add()

        def from_shared(descriptors: np.ndarray, rows: int, transposed: int) -> np.ndarray:
            chunks = _operand_chunks(tuple(uniform(descriptors)), rows, bool(transposed))
            matrix = _numbers(block.shared.engine_read(chunks, clock, warpgroup.queue.agent, time), kind)
            return matrix.T if transposed else matrix

        if in_registers:  # [k // 8, row // 8 % 2, warp, row % 8, k % 8]
            left = _numbers(a(lanes), kind).reshape(-1, 2, 4, 8, 8).transpose(2, 1, 3, 0, 4).reshape(64, -1)
        else:
            left = from_shared(a(lanes), 64, transposed[0])
        right, kept = from_shared(b(lanes), n, transposed[-1]), uniform(keeps(lanes))
        start = 16 * max([0, *(step for step, keep in enumerate(kept) if not keep)])
        left, right = (x[:, start:].reshape(len(x), -1, 16).transpose(1, 0, 2).astype(float) for x in (left, right))
        products = (left @ right.mT).reshape(-1, 4, 2, 8, n // 8, 4, 2).transpose(0, 4, 2, 6, 1, 3, 5)
        total = read(lanes) if all(kept) else 0
        for product in products.reshape(-1, n // 2, WARPGROUP):
            total = _truncated(total + product if sign_a == sign_b else total - product)
        write(lanes, total)
        warpgroup.accumulators |= dict.fromkeys(names, time)
        warpgroup.inputs |= dict.fromkeys(inputs, time)

    return run


@instruction(r"wgmma.(fence|commit_group|wait_group).sync.aligned", gate=whole_warpgroup)
def order_wgmma(op: Operands, action: str) -> Callable:
    def run(block, lanes):
        warpgroup = _warpgroup(block, lanes)
        if action == "fence":
            warpgroup.fenced = True
        elif action == "commit_group":
            warpgroup.queue.committed += 1
        else:
            warpgroup.fenced = False
            warpgroup.queue.wait(literal(op.first[0]), block.shared, lanes.warps)
            warpgroup.accumulators, warpgroup.inputs = (
                {name: time for name, time in held.items() if time > warpgroup.queue.retired}
                for held in (warpgroup.accumulators, warpgroup.inputs)
            )

    return run

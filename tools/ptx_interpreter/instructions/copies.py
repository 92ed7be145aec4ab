"""Asynchronous copies. Each moves its data at once; the clocks then catch any use that comes before its wait."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tools.ptx_interpreter.block import Block, Queue
from tools.ptx_interpreter.fault import Fault
from tools.ptx_interpreter.memory import check_alignment
from tools.ptx_interpreter.operands import TYPES, Operands
from tools.ptx_interpreter.parser import literal
from tools.ptx_interpreter.registers import WARP
from tools.ptx_interpreter.shared import swizzled_chunks
from tools.ptx_interpreter.table import Effect, instruction
from tools.ptx_interpreter.tensor_maps import FORMAT, ROW_BYTES, Box, locate

HINT = r"(?:.L2::cache_hint)?"
TO_SHARED = rf"shared::(?:cluster|cta).global(?:.tile)?.mbarrier::complete_tx::bytes{HINT}"
TO_GLOBAL = rf"global.shared::cta(?:.tile)?.bulk_group{HINT}"


def _each_thread(action: Callable, *sources: Callable) -> Callable:
    """Call `action` with the block, a thread and its operands. One of several rows comes as a tuple."""

    def run(block, lanes):
        columns = [read(lanes).T.tolist() for read in sources]
        for thread, *values in zip(lanes.threads.tolist(), *columns, strict=True):
            action(block, thread, *(value[0] if len(value) == 1 else tuple(value) for value in values))

    return run


def _start_load(block: Block, thread: int, barrier_address: int, chunks: np.ndarray, values: np.ndarray) -> None:
    barrier = block.mbarrier(barrier_address, np.array([thread // WARP]))
    agent = block.shared.agent(f"a bulk load on the mbarrier at {barrier_address}")
    barrier.copies_started += 1
    block.shared.engine_write(chunks, values, block.shared.clocks[thread // WARP], agent, barrier.copies_started)
    barrier.copies_in_flight.append((agent, values.nbytes))


def _store_queue(block: Block, thread: int) -> Queue:
    if thread not in block.bulk_stores:
        block.bulk_stores[thread] = Queue(block.shared.agent(f"a bulk store of thread {thread}"))
    return block.bulk_stores[thread]


def _start_store(block: Block, thread: int, chunks: np.ndarray) -> np.ndarray:
    queue = _store_queue(block, thread)
    return block.shared.engine_read(chunks, block.shared.clocks[thread // WARP], queue.agent, queue.add())


def _tensor(op: Operands, position: int) -> Callable:
    """Reads a tensor map's address, and then the coordinates, outermost first."""
    address, corner = op.address(position), op.reader(list(op.first[position].coordinates[::-1]), TYPES["s32"])
    return lambda lanes: np.concatenate([address(lanes), corner(lanes)])


def _box(block: Block, start: int, tensor: tuple[int, ...]) -> tuple[Box, np.ndarray]:
    """The box, and its chunks in shared memory as [row, chunk]."""
    check_alignment(start, 128)
    check_alignment(tensor[0], 64)
    box = locate(block.memory.load(np.array(tensor[:1]), FORMAT.size).tobytes(), tensor[1:])
    return box, swizzled_chunks(np.arange(start, start + box.rows * ROW_BYTES, 16)).reshape(box.rows, -1)


@instruction(rf"cp.async.bulk.tensor.[1-5]d.{TO_SHARED}")
def load_box(op: Operands) -> Callable:
    def load(block, thread, start, tensor, barrier):
        box, chunks = _box(block, start, tensor)
        rows = np.zeros((box.rows, ROW_BYTES), np.uint8)
        if len(box.inside):
            values = block.memory.load(box.addresses, box.columns.stop - box.columns.start)
            rows[box.inside, box.columns] = values[:, None].view(np.uint8)
        _start_load(block, thread, barrier, chunks, rows.view("V16"))

    return _each_thread(load, op.address(0), _tensor(op, 1), op.address(2))


@instruction(rf"cp.async.bulk.tensor.[1-5]d.{TO_GLOBAL}")
def store_box(op: Operands) -> Callable:
    def store(block, thread, tensor, start):
        if min(tensor[1:]) < 0:
            raise Fault("a tensor store cannot start at a negative coordinate")
        box, chunks = _box(block, start, tensor)
        size = box.columns.stop
        rows = _start_store(block, thread, chunks[box.inside, : -(-size // 16)])  # the rest need not have been written
        if len(box.inside):
            block.memory.store(box.addresses, rows.view(np.uint8)[:, :size].view(f"V{size}")[:, 0])

    return _each_thread(store, _tensor(op, 0), op.address(1))


def _span(shared_address: int, global_address: int, size: int) -> np.ndarray:
    check_alignment(shared_address | global_address, 16)
    if size % 16 or not 0 < size < 2**20:
        raise Fault(f"misaligned access: a bulk copy cannot move {size} bytes")
    return np.arange(shared_address // 16, (shared_address + size) // 16)


@instruction(rf"cp.async.bulk.{TO_SHARED}")
def load_bulk(op: Operands) -> Callable:
    def load(block, thread, target, source, size, barrier):
        chunks = _span(target, source, size)
        _start_load(block, thread, barrier, chunks, block.memory.load(np.array([source]), size).view("V16"))

    return _each_thread(load, op.address(0), op.address(1), op.source(2, "u32"), op.address(3))


@instruction(rf"cp.async.bulk.{TO_GLOBAL}")
@instruction(rf"cp.reduce.async.bulk.{TO_GLOBAL}.add(?:.noftz)?.(f32|f64|b?f16|[su]32|u64)")
def store_bulk(op: Operands, added: str | None = None) -> Callable:
    def store(block, thread, target, source, size):
        values = _start_store(block, thread, _span(source, target, size))
        if not added:
            block.memory.store(np.array([target]), values.view(f"V{size}"))
            return
        dtype = TYPES[added]
        for array, part, indices in block.memory.elements(np.arange(target, target + size, dtype.itemsize), dtype):
            array[indices] += values.view(dtype)[part]

    return _each_thread(store, op.address(0), op.address(1), op.source(2, "u32"))


@instruction(r"cp.async.bulk.commit_group")
def commit_bulk(op: Operands) -> Callable:
    def run(block, lanes):
        for thread, queue in block.bulk_stores.items():
            queue.committed += lanes.bits >> thread & 1

    return run


@instruction(r"cp.async.bulk.wait_group(?:.read)?")
def wait_bulk(op: Operands) -> Callable:
    def run(block, lanes):
        for thread, queue in block.bulk_stores.items():
            if lanes.mask[thread]:
                queue.wait(literal(op.first[0]), block.shared, thread // WARP)

    return run


@instruction(rf"cp.async.c[ag].shared(?:::cta)?.global({HINT})(?:.L2::\d+B)?", Effect.STORE)
def copy(op: Operands, hinted: str) -> Callable:
    """A fourth operand is the number of bytes to read, or a predicate that says to read none. Zeros fill the rest."""
    target, source, size = op.address(0), op.address(1), op.source(2, "u32")
    limited = len(op.first) - bool(hinted) == 4
    ignores = limited and op.places.get(op.first[3].lstrip("!"), (4,))[0] == 1
    limit = op.source(3, "pred" if ignores else "u32") if limited else size

    def run(block, lanes):
        all_targets, all_sources, sizes = target(lanes), source(lanes), size(lanes)[:, 0]
        all_limits = np.where(limit(lanes), 0, sizes[:, None]) if ignores else limit(lanes)
        for width in set(sizes.tolist()):
            targets, sources, limits = (rows[sizes == width] for rows in (all_targets, all_sources, all_limits))
            values = np.zeros((*targets.shape, width), np.uint8)
            for count in np.unique(limits[limits > 0]).tolist():
                if count > width:
                    raise Fault(f"cp.async cannot read {count} bytes to write {width}")
                check_alignment(sources[limits == count], width)
                values[limits == count, :count] = block.memory.load(sources[limits == count], count)[:, None].view("u1")
            block.shared.store(targets, values.view(f"V{width}")[..., 0], lanes.threads, in_flight=True)
            threads = np.tile(lanes.threads, len(targets))
            block.copies.append((targets.ravel(), threads, block.copy_groups[threads], width))

    return run


@instruction(r"cp.async.commit_group")
def commit_copies(op: Operands) -> Callable:
    def run(block, lanes):
        block.copy_groups[lanes.threads] += 1

    return run


@instruction(r"cp.async.wait_(?:group|all)")
def wait_for_copies(op: Operands) -> Callable:
    may_remain = literal(op.first[0]) if op.first else -1  # wait_all covers the open group too

    def run(block, lanes):
        copies, block.copies = block.copies, []
        for addresses, threads, groups, size in copies:
            done = lanes.mask[threads] & (groups < block.copy_groups[threads] - may_remain)
            block.shared.land(addresses[done], size, threads[done])
            if not done.all():
                block.copies.append((addresses[~done], threads[~done], groups[~done], size))

    return run

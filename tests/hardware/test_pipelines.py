"""Rings, the mailbox, and the other ways in which warps wait for each other."""

from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

from fa_numba.hardware.gmem import next_ticket
from fa_numba.hardware.pipeline import Layout, SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tma import store_tile
from fa_numba.hardware.warps import (
    Meeting,
    Turns,
    elected,
    give_up_registers,
    grid_dependency_wait,
    take_registers,
    warp_number,
)
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel
from fa_numba.runtime.tensor import TensorMap
from tests.hardware.scaffold import launch, small_integers

LAPS = 7  # more than any ring here has stages, twice over


def build_rings():
    """Two consumers each multiply a tile of their own by one that they share, and send the result on in their own."""
    memory, tile = SharedMemory(), SharedTile.of("float16", 64, 64)
    layout = Layout((memory.ring(tile, 2, 1, dealt=2), memory.ring(tile, 3, 2)))

    @cuda.jit
    def rings(own_map, common_map, result_map, steps):
        own, common = layout.open()
        warp = warp_number()
        if warp < 4:
            give_up_registers(40)
            if warp == 0 and elected():
                for step in range(steps):
                    common.claim().load(common_map, (step, 0, 0))
                    for group in range(2):
                        own.claim().load(own_map, (step, group, 0, 0))
            elif warp == 1 and elected():
                for step in range(steps):
                    for group in range(2):
                        slot = own.collect()
                        store_tile(slot.tile, result_map, (step, group, 0, 0))
                        slot.free()
        else:
            take_registers(232)
            for _ in range(steps):
                a, b = own.acquire((warp >> 2) - 1), common.acquire()
                product = matmul(a.tile, b.tile).wait()
                b.release()
                a.tile.write(product.rounded("float16"))
                a.hand_over()

    return Kernel(rings, 384, memory.nbytes)


@pytest.mark.parametrize("steps", [1, LAPS])
def test_rings_carry_tiles_from_role_to_role(bench, steps):
    own, common = small_integers((steps, 2, 64, 64)), small_integers((steps, 64, 64), seed=1)
    tensors = bench.put(own), bench.put(common), bench.blank(own.shape, np.float16)
    launch(bench, build_rings, *(TensorMap(x, (1,) * (x.ndim - 2) + (64, 64)) for x in tensors), steps)
    expected = own.astype(float) @ common[:, None].astype(float)
    np.testing.assert_array_equal(bench.run().get(tensors[2]), expected.astype(np.float16))


class Message(NamedTuple):
    ticket: int
    step: int


def build_mailbox():
    memory = SharedMemory()
    layout = Layout(memory.mailbox(Message, readers=3))

    @cuda.jit
    def mailbox(counter, received):
        box, warp = layout.open(), warp_number()
        grid_dependency_wait()
        if warp >= 2:
            for step in range(LAPS):
                message = box.receive(whole_warp=True)
                received[cuda.blockIdx.x, step, cuda.threadIdx.x - 64] = 100 * message.ticket + message.step
        elif elected():
            for step in range(LAPS):
                if warp == 0:
                    box.send((box.uniform(next_ticket(counter)), step))
                else:
                    message = box.receive()
                    received[cuda.blockIdx.x, step, 64] = 100 * message.ticket + message.step

    return Kernel(mailbox, 128, memory.nbytes, uses_pdl=True)


def test_every_reader_gets_every_message_in_order(bench):
    """The second launch starts early, and must still draw its tickets after the first."""
    counter, launches = bench.put(np.zeros(1, np.int32)), [bench.blank((3, LAPS, 65), np.int32) for _ in range(2)]
    for received in launches:
        launch(bench, build_mailbox, counter, received, blocks=3)
    tickets, steps = np.divmod([*map(bench.run().get, launches)], 100)
    assert (steps == np.arange(LAPS)[:, None]).all()
    assert (tickets == tickets[..., :1]).all()
    np.testing.assert_array_equal(np.sort(tickets[..., 0].reshape(2, -1)).ravel(), np.arange(6 * LAPS))


def build_barriers():
    turns, last_two = Turns(1, 3), Meeting(4, 256)

    @cuda.jit
    def barriers(counter, tickets, take_turns):
        group = warp_number() >> 2
        if take_turns:
            turns.begin(group)
        for step in range(LAPS):
            if take_turns:
                turns.take(group)
                tickets[step, cuda.threadIdx.x] = next_ticket(counter)
                turns.pass_on(group)
            elif group > 0:
                tickets[step, cuda.threadIdx.x] = next_ticket(counter)
                last_two.attend(step & 1)

    return Kernel(barriers, 384)


def tickets_drawn(bench, take_turns):
    tickets = bench.blank((LAPS, 384), np.int32)
    launch(bench, build_barriers, bench.put(np.zeros(1, np.int32)), tickets, int(take_turns))
    return bench.run().get(tickets)


def test_warpgroups_take_turns(bench):
    by_turn = tickets_drawn(bench, take_turns=True).reshape(-1, 128)
    np.testing.assert_array_equal(np.sort(by_turn).ravel(), np.arange(by_turn.size))


def test_meeting_holds_its_own_threads_and_needs_no_others(bench):
    by_step = tickets_drawn(bench, take_turns=False)[:, 128:]
    np.testing.assert_array_equal(np.sort(by_step).ravel(), np.arange(by_step.size))

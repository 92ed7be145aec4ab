"""Pipelines, the tile counter, and the other ways in which warps wait for each other."""

from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

from fa_numba.hardware.named_barriers import NamedBarrier, PingPong
from fa_numba.hardware.pipeline import PipelineLayout, SharedStorage
from fa_numba.hardware.tile_counter import draw_number, start_counter
from fa_numba.hardware.tma import store_tile
from fa_numba.hardware.warps import elected, give_up_registers, grid_dependency_wait, take_registers, warp_number
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel
from fa_numba.runtime.tensor import TensorMap
from tests.hardware.scaffold import FLOAT16, launch, next_ticket, small_integers

LAPS = 7  # more than any pipeline here has stages, twice over


def build_pipelines():
    """Two consumers each multiply a tile of their own by one that they share, and send the result on in their own."""
    memory = PipelineLayout(FLOAT16)
    storage = SharedStorage((memory.pipeline(64, 64, 2, 1, owners=2), memory.pipeline(64, 64, 3, 256)))

    @cuda.jit
    def pipelines(own_map, common_map, result_map, steps):
        own, common = storage.open()
        warp = warp_number()
        if warp < 4:
            give_up_registers(40)
            if warp == 0 and elected():
                for step in range(steps):
                    common.producer_acquire().load(common_map, (step, 0, 0))
                    for group in range(2):
                        own.producer_acquire().load(own_map, (step, group, 0, 0))
            elif warp == 1 and elected():
                for step in range(steps):
                    for group in range(2):
                        stage = own.result_wait()
                        store_tile(stage.tile, result_map, (step, group, 0, 0))
                        stage.release()
        else:
            take_registers(232)
            for _ in range(steps):
                a, b = own.consumer_wait((warp >> 2) - 1), common.consumer_wait()
                product = matmul(a.tile, b.tile).wait()
                b.release()
                a.tile.warp_rows().write(product.rounded(FLOAT16))
                a.commit_result()

    return Kernel(pipelines, 384, memory.nbytes)


@pytest.mark.parametrize("steps", [1, LAPS])
def test_pipelines_carry_tiles_from_role_to_role(bench, steps):
    own, common = small_integers((steps, 2, 64, 64)), small_integers((steps, 64, 64), seed=1)
    tensors = bench.put(own), bench.put(common), bench.blank(own.shape, np.float16)
    launch(bench, build_pipelines, *(TensorMap(x, (1,) * (x.ndim - 2) + (64, 64)) for x in tensors), steps)
    expected = own.astype(float) @ common[:, None].astype(float)
    np.testing.assert_array_equal(bench.run().get(tensors[2]), expected.astype(np.float16))


class Message(NamedTuple):
    ticket: int
    step: int


def build_messages():
    memory = PipelineLayout(FLOAT16)
    storage = SharedStorage(memory.messages(Message, readers=65))

    @cuda.jit
    def messages(counter, received):
        box, warp = storage.open(), warp_number()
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

    return Kernel(messages, 128, memory.nbytes, uses_pdl=True)


def test_every_reader_gets_every_message_in_order(bench):
    """The second launch starts early, and must still draw its tickets after the first."""
    counter, launches = bench.put(np.zeros(1, np.int32)), [bench.blank((3, LAPS, 65), np.int32) for _ in range(2)]
    for received in launches:
        launch(bench, build_messages, counter, received, blocks=3)
    tickets, steps = np.divmod([*map(bench.run().get, launches)], 100)
    assert (steps == np.arange(LAPS)[:, None]).all()
    assert (tickets == tickets[..., :1]).all()
    np.testing.assert_array_equal(np.sort(tickets[..., 0].reshape(2, -1)).ravel(), np.arange(6 * LAPS))


def build_barriers():
    ping_pong, last_two = PingPong(1, 3), NamedBarrier(4, 256)

    @cuda.jit
    def barriers(counter, tickets, take_turns):
        group = warp_number() >> 2
        if take_turns:
            ping_pong.begin(group)
        for step in range(LAPS):
            if take_turns:
                ping_pong.take(group)
                tickets[step, cuda.threadIdx.x] = next_ticket(counter)
                ping_pong.pass_on(group)
            elif group > 0:
                tickets[step, cuda.threadIdx.x] = next_ticket(counter)
                last_two.sync()

    return Kernel(barriers, 384)


def tickets_drawn(bench, take_turns):
    tickets = bench.blank((LAPS, 384), np.int32)
    launch(bench, build_barriers, bench.put(np.zeros(1, np.int32)), tickets, int(take_turns))
    return bench.run().get(tickets)


def test_warpgroups_take_turns(bench):
    by_turn = tickets_drawn(bench, take_turns=True).reshape(-1, 128)
    np.testing.assert_array_equal(np.sort(by_turn).ravel(), np.arange(by_turn.size))


def test_named_barrier_holds_its_own_threads_and_needs_no_others(bench):
    by_step = tickets_drawn(bench, take_turns=False)[:, 128:]
    np.testing.assert_array_equal(np.sort(by_step).ravel(), np.arange(by_step.size))


def build_draws():
    @cuda.jit
    def draws(counter, takers, count):
        number = cuda.blockIdx.x
        if cuda.threadIdx.x == 0:
            start_counter(counter, count)
            while number < count:
                takers[number] += 1
                number = draw_number(counter, count) + cuda.gridDim.x

    return Kernel(draws, 32)


@pytest.mark.parametrize("garbage", [0, -1, 7, 2**63 - 1])
def test_tile_counter_starts_from_any_memory_and_erases_itself(bench, garbage):
    counter = bench.put(np.array([garbage], np.int64))
    takers = [bench.put(np.zeros(count, np.int32)) for count in (6, 300, 5)]
    for each in takers:
        launch(bench, build_draws, counter, each, each.size, blocks=5)
    bench.run()
    assert all((bench.get(each) == 1).all() for each in takers) and bench.get(counter) == 0

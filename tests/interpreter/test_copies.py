"""Asynchronous copies, tensor maps, and the count of global bytes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fa_numba.runtime.tensor import Tensor, TensorMap
from tests.interpreter.harness import launch, run, tensor_map
from tools.ptx_interpreter import Fault, InterpretedDevice

HALF = np.dtype(np.uint16)
DRAIN = "@first cp.async.bulk.commit_group; @first cp.async.bulk.wait_group 0;"


def loaded(copy, size):
    """`copy` brings `size` bytes to the start of shared memory."""
    return f"""
        @first mbarrier.init.shared.b64 [base+8192], 1; bar.sync 0;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [base+8192], {size};
        @first {copy}, [base+8192]; mbarrier.try_wait.parity.shared.b64 p0, [base+8192], 0;
    """


def box_in_shared_memory(device, encoded, corner):
    """A box of 8 rows, with the swizzle undone."""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    body = loaded(f"{opcode} [base], [maps, {{{', '.join(map(str, corner[::-1]))}}}]", 1024)
    out, _ = device.empty((8, 8, 8), HALF)
    launch(
        device,
        f"{body} @first cp.async.bulk.global.shared::cta.bulk_group [a0], [base], 1024; {DRAIN}",
        out,
        maps=[encoded],
    )
    return np.array([[out.host[row, chunk ^ row] for chunk in range(8)] for row in range(8)]).reshape(8, 64)


@pytest.mark.parametrize(("row", "column"), [(0, 0), (-3, 64), (7, -8), (10, 0)])
def test_a_tensor_load_swizzles_and_fills_with_zeros(row, column):
    device, whole = InterpretedDevice(), np.arange(1, 3 * 10 * 104 + 1, dtype=HALF).reshape(10, 3, 104)
    view = whole.swapaxes(0, 1)[..., :100]
    array = device.mirror(view)
    expected = np.pad(view[2], 64)[64 + row :, 64 + column :][:8, :64]
    assert_array_equal(box_in_shared_memory(device, tensor_map(array, 1, 8, 64), (2, row, column)), expected)
    assert device.launches[0].traffic(array).read == 2 * np.count_nonzero(expected)


def test_addresses_wrap_so_that_a_box_can_end_with_its_sequence():
    device, start, length = InterpretedDevice(), 2, 5
    array = device.upload(np.arange(10 * 64, dtype=HALF).reshape(10, 64))
    ragged = Tensor("x", HALF, (2**31, 2**31, 2**30, 64), (2**34 - 128, 128, 128, 2))
    encoded = device.encode(TensorMap(ragged, (1, 1, 8, 64)), array.address)
    box = box_in_shared_memory(device, encoded, (2**30, start + length, 2**30 - length, 0))
    assert_array_equal(box, np.pad(array.host[start : start + length], ((0, 3), (0, 0))))


def test_a_tensor_map_larger_than_its_buffer_is_caught():
    device = InterpretedDevice()
    array, _ = device.empty((7, 64), HALF)
    encoded = device.encode(TensorMap(Tensor.compact("x", HALF, (8, 64)), (8, 64)), array.address)
    with pytest.raises(Fault, match="outside a buffer"):
        box_in_shared_memory(device, encoded, (0, 0))


def test_a_tensor_store_writes_only_what_is_inside():
    device, source = InterpretedDevice(), np.arange(1, 513, dtype=HALF).reshape(8, 64)
    target = device.mirror(np.zeros((9, 64), HALF)[:7, :40])
    body = loaded(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [base], [maps, {0, 0}]", 1024
    )
    body += "add.u64 d0, maps, 128; @first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [d0, {0, 2}], [base];"
    uploaded = device.upload(source)
    launch(device, body + DRAIN, maps=[tensor_map(uploaded, 8, 64), tensor_map(target, 8, 64)])
    assert_array_equal(target.buffer.bytes.view(HALF).reshape(9, 64), np.pad(source[:5, :40], ((2, 2), (0, 24))))


def test_a_bulk_reduction_adds_and_each_byte_is_counted():
    device = InterpretedDevice()
    source, sums = device.upload(np.arange(64, dtype=np.float32)), device.upload(np.ones(64, np.float32))
    body = loaded("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base], [a0], 256", 256)
    body += f"@first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [a1], [base], 256; {DRAIN}"
    launch(device, body + "st.global.u16 [a0], 0;", source, sums, blocks=3)
    assert_array_equal(sums.host, 1 + 3 * np.arange(64))
    (record,) = device.launches
    assert (record.name, record.read, record.written, record.added) == ("kernel", 3 * 256, 3 * 32 * 2, 3 * 256)
    assert (record.traffic(sums).read, record.traffic(sums).added) == (0, 3 * 256)


def test_cp_async_fills_with_zeros_and_reads_no_more_than_it_is_told():
    body = """
        mad.wide.u32 d0, t, 16, a0; mad.wide.u32 d1, t, 16, a1; mad.lo.u32 r9, t, 16, base;
        mad.lo.s32 r8, t, -16, 100; min.s32 r8, r8, 16; max.s32 r8, r8, 0;
        cp.async.cg.shared.global [r9], [d0], 16, r8; cp.async.wait_all;
        ld.shared.v4.b32 {r0, r1, r2, r3}, [r9]; st.global.v4.b32 [d1], {r0, r1, r2, r3};
    """
    source = np.arange(1, 101, dtype=np.uint8)
    assert_array_equal(run(body, source, np.ones(512, np.uint8))[1], np.pad(source, (0, 412)))


@pytest.mark.parametrize(
    ("shape", "strides", "box", "address", "message"),
    [
        ((8, 64), (128, 2), (8, 64), 8, "an address"),
        ((8, 60), (120, 2), (8, 64), 0, "strides"),
        ((8, 64), (-128, 2), (8, 64), 0, "strides"),
        ((8, 64), (2**40, 2), (8, 64), 0, "strides"),
        ((8, 64), (256, 4), (8, 64), 0, "contiguous"),
        ((0, 64), (128, 2), (8, 64), 0, "extents from 1 to 2"),
        ((8, 64), (128, 2), (257, 64), 0, "box extents"),
        ((8, 128), (256, 2), (8, 128), 0, "box rows"),
        ((1,) * 5 + (64,), (128,) * 5 + (2,), (1,) * 5 + (64,), 0, "axes"),
    ],
)
def test_encode_refuses_what_the_driver_refuses(shape, strides, box, address, message):
    with pytest.raises(ValueError, match=message):
        InterpretedDevice().encode(TensorMap(Tensor("x", HALF, shape, strides), box), address)

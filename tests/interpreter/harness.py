"""Runs hand-written PTX, for the interpreter's own tests."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from fa_numba.runtime.device import Binary
from fa_numba.runtime.tensor import Tensor, TensorMap
from tools.ptx_interpreter import InterpretedArray, InterpretedDevice

SHARED_BYTES = 65536
TEMPLATE = """.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry kernel({parameters})
{{
.reg .pred p<8>, first; .reg .b16 h<8>; .reg .b32 r<160>, t, lane, warp, base; .reg .b64 d<8>, a<8>, maps;
mov.u32 t, %tid.x; mov.u32 lane, %laneid; shr.u32 warp, t, 5; setp.eq.u32 first, t, 0; mov.u32 base, dynamic;
{loads}
{body}
ret;
}}
"""


def binary(body: str, arrays: int = 0, maps: int = 0, threads: int = 32) -> Binary:
    """The body finds its arrays' addresses in a0, a1 and so on, and the first tensor map's in `maps`.

    `t` is the thread, `first` says that it is thread 0, and `base` is the start of shared memory.
    """
    parameters = [f".param .u64 array{i}" for i in range(arrays)]
    loads = "".join(f"ld.param.u64 a{i}, [array{i}];" for i in range(arrays))
    if maps:
        parameters.append(f".param .align 64 .b8 tensor_maps[{128 * maps}]")
        loads += "cvta.param.u64 maps, tensor_maps;"
    ptx = TEMPLATE.format(parameters=", ".join(parameters), loads=loads, body=body)
    return Binary("kernel", ptx, b"", threads, SHARED_BYTES, "")


def launch(
    device: InterpretedDevice,
    body: str,
    *arrays: InterpretedArray,
    maps: Sequence[bytes] = (),
    threads: int = 32,
    blocks: int = 1,
) -> None:
    parameters = [array.address.to_bytes(8, "little") for array in arrays] + [b"".join(maps)] * bool(maps)
    device.prepare(binary(body, len(arrays), len(maps), threads), blocks, parameters)()


def run(body: str, *arrays: np.ndarray, seed: int = 0, **shape: int) -> list[np.ndarray]:
    """What the arrays hold afterwards."""
    device = InterpretedDevice(seed=seed)
    copies = [device.upload(array) for array in arrays]
    launch(device, body, *copies, **shape)
    return [copy.host for copy in copies]


def tensor_map(array: InterpretedArray, *box: int) -> bytes:
    return array.device.encode(TensorMap(Tensor("x", array.dtype, array.shape, array.strides), box), array.address)


def registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"r{start + i}" for i in range(count)) + "}"


def load_rows(array: int, start: int, count: int, threads: int = 32) -> str:
    """Fill `count` registers from an array of [register, thread]."""
    loads = "".join(f"ld.global.b32 r{start + i}, [d7+{4 * threads * i}];" for i in range(count))
    return f"mad.wide.u32 d7, t, 4, a{array}; {loads}"


def store_rows(array: int, start: int, count: int, threads: int = 32) -> str:
    stores = "".join(f"st.global.b32 [d7+{4 * threads * i}], r{start + i};" for i in range(count))
    return f"mad.wide.u32 d7, t, 4, a{array}; {stores}"


def evaluate(opcode: str, result: type, *operands: np.ndarray) -> np.ndarray:
    """One instruction, applied by each thread to its own element of every operand."""
    count = len(operands[0])
    padded = [np.resize(array, -(-count // 32) * 32) for array in (np.zeros(count, result), *operands)]
    names, body = [], "mov.u32 r9, %ctaid.x; mov.u32 r8, %ntid.x; mad.lo.u32 r9, r9, r8, t;"
    for i, array in enumerate(padded):
        register = {1: "h", 2: "h", 4: "r", 8: "d"}[array.itemsize] + str(i)
        body += f"mad.wide.u32 a{i}, r9, {array.itemsize}, a{i}; ld.b{8 * array.itemsize} {register}, [a{i}];"
        body += f"setp.ne.b16 p{i}, h{i}, 0;" * (array.dtype == bool)
        names.append(f"p{i}" if array.dtype == bool else register)
    body += f"{opcode} {', '.join(names)};" + "selp.b16 h0, 1, 0, p0;" * (padded[0].dtype == bool)
    body += f"st.b{8 * padded[0].itemsize} [a0], {re.sub('^p', 'h', names[0])};"
    threads = np.gcd(len(padded[0]), 1024).item()
    return run(body, *padded, threads=threads, blocks=len(padded[0]) // threads)[0][:count]

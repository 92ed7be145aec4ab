"""What XLA and the handlers say to each other, and the GPU's handler, in the interpreter and on a card."""

import ctypes
import functools
import math
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from fa_numba import reference
from fa_numba.runtime.mistakes import UNREPORTED
from tests.accuracy import assert_accurate
from tests.cases import Case
from tests.integrations.jax_calls import assert_close, cpu_only, gpu_only, jax, plain, randn, split, with_gradients
from tools.ptx_interpreter import InterpretedDevice

# isort: split
from fa_numba.integrations.jax import (
    attention,
    callbacks,
    dot_product_attention,
    ffi,
    flax_attention,
    handlers,
    lowering,
    primitive,
)

STREAM, ONE_AT_A_TIME = 0x5EA0, threading.Lock()


class InterpretedFrame:
    """A call from XLA on the CPU, with its buffers copied to an interpreted GPU."""

    def __init__(self, frame, device):
        self.attribute, self.last_result_size = frame.attribute, frame.last_result_size
        one, results = handlers._read(frame.attribute())
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in (*one.arrays.values(), *results)]
        self.buffers = [device.allocate(size)[0] for size in (*sizes, frame.last_result_size())]
        self.pairs, self.inputs = [*zip(frame.addresses(), self.buffers, strict=True)], len(one.arrays)
        for address, buffer in self.pairs[: self.inputs]:
            ctypes.memmove(buffer.host.ctypes.data, address, buffer.host.size)

    def copy_back(self):
        for address, buffer in self.pairs[self.inputs :]:
            ctypes.memmove(address, buffer.host.ctypes.data, buffer.host.size)

    def addresses(self):
        return [buffer.address for buffer in self.buffers]

    def stream(self):
        return STREAM

    def device_ordinal(self):
        return 0


class StreamCheckingDevice(InterpretedDevice):
    def _launch(self, config, *others):
        assert config[8] + (config[9] << 32) == STREAM
        super()._launch(config, *others)


def run_interpreted(frame):
    with ONE_AT_A_TIME:  # XLA's devices share the interpreter
        handlers.run_on_gpu(on_gpu := InterpretedFrame(frame, handlers.gpu(0)))
        on_gpu.copy_back()


@pytest.fixture
def interpreted_gpu(monkeypatch):
    """Compiles programs for the CPU as if for a GPU, and runs their kernels in the interpreter."""
    device = StreamCheckingDevice()
    monkeypatch.setattr(handlers, "gpu", lambda ordinal: device)
    monkeypatch.setattr(handlers, "TARGET", target_of(run_interpreted))
    monkeypatch.setattr(lowering, "_gpus", lambda: [0])
    primitive.lower_for("cpu", lowering.call_gpu)
    jax.clear_caches()
    yield device
    primitive.lower_for("cpu", lowering.call_cpu)
    handlers.loaded_plan.cache_clear()
    jax.clear_caches()


@functools.cache
def target_of(handler):
    callbacks.register(name := f"test_{handler.__name__}", "cpu", handler)
    return name


@cpu_only
@pytest.mark.interpreted
@pytest.mark.parametrize(
    "features", ["", *(pytest.param(each, marks=pytest.mark.wide) for each in ("packed", "dropout", "t5 documents"))]
)
def test_gpu_handler_in_the_interpreter(place, interpreted_gpu, features):
    inputs = Case(130, 130, heads=1, features=features).inputs()
    arrays, results = split(inputs)
    assert_accurate(jax.device_get(jax.jit(results)(arrays)), **inputs)
    assert {"hopper_forward", "hopper_backward"} <= {launch.name for launch in interpreted_gpu.launches}


@pytest.mark.parametrize(
    "place",
    [pytest.param("cpu", marks=pytest.mark.interpreted), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_a_wrong_length_on_a_gpu_gives_nan_and_later_calls_work(place, request):
    if place == "cpu":
        request.getfixturevalue("interpreted_gpu").mistakes = UNREPORTED
    inputs = Case(40, 70, 3, heads=1, causal=True, features="padded").inputs()
    arrays, results = split(inputs)
    program, lengths = jax.jit(results), inputs["seqlens_k"].copy()
    lengths[1] = 71
    wrong, right = (jax.device_get(program(each)) for each in (arrays | {"seqlens_k": lengths}, arrays))
    assert_accurate(right, **inputs)
    for name, result in wrong.items():
        assert np.isnan(result[1]).all()
        np.testing.assert_array_equal(result[[0, 2]], right[name][[0, 2]])


@cpu_only
@pytest.mark.interpreted
@pytest.mark.wide
@pytest.mark.parametrize("backend", ["hopper", "mma", "portable"])
def test_gpu_kernels_drop_the_same_entries_of_a_shard(place, interpreted_gpu, backend):
    q, k, v = (Case(16, 16, batch=2).inputs()[name] for name in "qkv")
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    options = {"dropout_p": 0.5, "seed": 2**40 + 1, "return_lse": True}
    sharded = jax.device_put((q, k, v), jax.NamedSharding(mesh, jax.P("x", None, "y")))
    out, lse = jax.device_get(attention(*sharded, **options, backend=backend))
    assert_accurate({"out": out, "lse": lse}, q, k, v, **options)
    assert len(interpreted_gpu.launches) >= 4


@cpu_only
@pytest.mark.interpreted
@pytest.mark.wide
def test_gpu_kernels_on_rows_that_a_bias_hides(place, interpreted_gpu):
    inputs = [x.astype("bfloat16") for x in randn(place, *[(1, 130, 1, 64)] * 3)]
    options = {"bias": np.float32(-1e9 * (np.arange(130) < 70)), "is_causal": True}
    ours, theirs = (with_gradients(functools.partial(each, **options)) for each in (dot_product_attention, plain))
    assert_close(jax.jit(ours)(*inputs), theirs(*(x.astype(np.float32) for x in inputs)))


@cpu_only
@pytest.mark.interpreted
@pytest.mark.wide
def test_gpu_kernels_can_drop_the_same_entries_of_every_head(place, interpreted_gpu):
    q, k, v = (Case(130, 130, batch=1, heads=1).inputs()[name] for name in "qkv")
    copies = (np.tile(x, (2, 1, 2, 1)) for x in (q, k, v))
    out = flax_attention(*copies, dropout_rng=7, dropout_rate=0.5)
    assert_close(out, np.tile(reference.attention(q, k, v, dropout_p=0.5, seed=7), (2, 1, 2, 1)))


@cpu_only
def test_a_program_for_cuda_is_two_calls_with_no_copy(place, interpreted_gpu):
    q = jax.ShapeDtypeStruct((1, 130, 1, 64), np.float16)
    traced = jax.jit(lambda q, k, v, dout: jax.vjp(attention, q, k, v)[1](dout)).trace(q, q, q, q)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert [name for name in re.findall(r"stablehlo\.(\w+)", text) if name != "constant"] == ["custom_call"] * 2


@cpu_only
def test_a_workspace_that_is_too_small_is_refused(place, interpreted_gpu, monkeypatch):
    monkeypatch.setattr(ffi.Frame, "last_result_size", lambda frame: 0)
    q = np.ones((1, 130, 1, 64), np.float16)
    with pytest.raises(jax.errors.JaxRuntimeError, match="compiled for another GPU"):
        jax.block_until_ready(jax.jit(with_gradients(attention))(q, q, q))


@cpu_only
def test_lowering_loads_the_kernels(place, interpreted_gpu, monkeypatch):
    q = np.ones((1, 130, 1, 64), np.float16)
    program = jax.jit(attention).lower(q, q, q)
    monkeypatch.setattr(interpreted_gpu, "load", None)
    np.testing.assert_array_equal(program.compile()(q, q, q), q)


def test_a_call_is_initialised_until_that_succeeds_on_its_device():
    """XLA has no such stage on the CPU, so the handler of the next one plays it."""
    seen = []

    def initialize(frame):
        seen.append((frame.attribute(), frame.device_ordinal()))
        if len(seen) == 1:
            raise ValueError("out of memory")

    address = ctypes.cast(callbacks.once(callbacks.guarded(initialize)), ctypes.c_void_p).value
    native = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ffi.CallFrame))(address)

    def initialise_first(frame):
        earlier = ffi.CallFrame.from_buffer_copy(frame._frame)
        earlier.stage = ffi.INITIALIZE
        if error := native(earlier):
            raise ffi._XlaError(error)

    def call(text, device):
        x = jax.device_put(np.int32(0), jax.devices("cpu")[device])
        jax.ffi.ffi_call(target_of(initialise_first), x)(x, call=text.decode()).block_until_ready()

    with pytest.raises(jax.errors.JaxRuntimeError, match="out of memory"):
        call(b"ab", 0)
    calls = [(b"ab", 0), (b"ab", 1), (b"ac", 0), (b"abc", 3)]
    for each in calls * 2:
        call(*each)
    assert seen[1:] == calls


def test_a_handler_that_cannot_even_report_its_error_fails_the_call(monkeypatch):
    """As at the recursion limit."""
    unreported = []
    monkeypatch.setattr(handlers, "_read", None)
    monkeypatch.setattr(ffi, "_as_xla_error", None)
    monkeypatch.setattr(sys, "unraisablehook", unreported.append)
    q = jax.device_put(np.ones((4, 64), np.float32), jax.devices("cpu")[0])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="recursion limit"):
        attention(q, q, q).block_until_ready()
    assert unreported


def test_xla_gives_the_device_and_refuses_a_stream_on_the_cpu():
    def write_ordinal(frame):
        ctypes.c_int32.from_address(frame.addresses()[1]).value = frame.device_ordinal()

    def call(handler, device):
        x = jax.device_put(np.int32(-1), device)
        return int(jax.ffi.ffi_call(target_of(handler), x)(x))

    assert [call(write_ordinal, device) for device in jax.devices("cpu")] == [0, 1, 2, 3]
    with pytest.raises(jax.errors.JaxRuntimeError, match="GPU context is not available"):
        call(ffi.Frame.stream, jax.devices("cpu")[0])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_structures_match_the_header():
    claims = ["#include <xla/ffi/api/c_api.h>"]
    for structure in (each for each in vars(ffi).values() if hasattr(each, "_fields_")):
        if structure is not ffi._Extension:  # its name in C depends on the version
            for name in (name for name, _ in structure._fields_ if "unused" not in name):
                field, c_type = getattr(structure, name), structure.__name__
                claims.append(f'_Static_assert(offsetof({c_type}, {name}) == {field.offset}, "");')
                claims.append(f'_Static_assert(sizeof((({c_type}*)0)->{name}) == {field.size}, "");')
    assert len(claims) > 50
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c", "-"]
    subprocess.run(command, input="\n".join(claims), text=True, check=True)


def layers(q, k, v):
    """XLA's own kernels come before and after each of ours, so a launch on another stream would race with them."""
    for _ in range(3):
        q = attention(q * 2, k, v, causal=True) + q
    return q


@gpu_only
@pytest.mark.parametrize("graphs", ["", "FUSION,CUSTOM_CALL"], ids=["stream", "cuda graph"])
def test_new_inputs_in_every_run(place, graphs):
    options = {"xla_gpu_enable_command_buffer": graphs, "xla_gpu_graph_min_graph_size": 1}
    program = jax.jit(with_gradients(layers), compiler_options=options)
    q, k, v = randn(place, *[(2, 512, 2, 64)] * 3)
    runs = [(q / n, k, v * n) for n in (2, 3, 4, 5)]
    for found, inputs in zip([program(*inputs) for inputs in runs], runs, strict=True):
        assert_close(found, with_gradients(layers)(*inputs))


@gpu_only
def test_a_call_does_not_wait_for_the_gpu(place):
    q = jax.numpy.ones((4, 65536, 8, 64), np.float16)
    attend = jax.jit(functools.partial(attention, causal=True))
    attend(q, q, q).block_until_ready()
    assert not attend(q, q, q).is_ready()

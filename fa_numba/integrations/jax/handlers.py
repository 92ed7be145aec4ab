"""Runs a pass when XLA calls for it, on XLA's buffers and on one of its threads."""

from __future__ import annotations

import ctypes
import functools
import logging
import math
from typing import Any

import numpy as np

from fa_numba.frontend import plans
from fa_numba.frontend.binding import bind
from fa_numba.integrations.jax import callbacks, ffi
from fa_numba.integrations.jax.passes import IS_SHARD, Pass, Shape
from fa_numba.runtime.tensor import ALIGNMENT

TARGET = "fa_numba_attention"
_REMEMBERED = 1024  # passes


def run_on_cpu(frame: ffi.Frame) -> None:
    one, results = _read(frame.attribute())
    views = [*map(_view, [*one.arrays.values(), *results], frame.addresses())]
    call = bind(dict(zip(one.arrays, views, strict=False)), one.options, has_flat_mods=True)
    path, inputs, _ = plan = plans.plan_for(one.planner, call)
    try:
        plans.check(call, plan)
    except ValueError as error:
        if IS_SHARD not in one.settings:
            raise
        # If this device stopped, the others would wait for it in their next collective until XLA killed the process.
        logging.getLogger("fa_numba").error("attention gives NaN on device %d, where %s", frame.device_ordinal(), error)
        for view in views[len(one.arrays) :]:
            view.fill(np.nan)
    else:
        path.launch(inputs, [*call.values, *views[len(one.arrays) :], None], 0)


def load_on_gpu(frame: ffi.Frame) -> None:
    """Loads the kernels of a program that this process did not lower, such as one from JAX's disk cache."""
    loaded_plan(frame.attribute(), frame.device_ordinal())


def run_on_gpu(frame: ffi.Frame) -> None:
    """Queues the kernels on XLA's stream. The last result is the workspace."""
    path, inputs, sizes = loaded_plan(frame.attribute(), frame.device_ordinal())
    if frame.last_result_size() < sizes[0]:
        raise ValueError("this program was compiled for another GPU or another version of fa-numba; compile it again")
    addresses = frame.addresses()
    if math.gcd(*addresses) % ALIGNMENT:
        raise ValueError(f"attention got a buffer that does not start at a multiple of {ALIGNMENT} bytes; copy it")
    path.launch(inputs, addresses, frame.stream())


@functools.cache
def gpu(ordinal: int) -> Any:
    """The part of a `Device` that plans and launches. XLA provides the memory and the stream."""
    from fa_numba.runtime.driver import DriverDevice  # the CPU needs no CUDA library

    class XlaGpu(DriverDevice):
        strides_in_bytes = True

    return XlaGpu(ordinal)


@functools.lru_cache(maxsize=_REMEMBERED)
def _read(text: bytes) -> tuple[Pass, list[Shape]]:
    """A pass and its results."""
    one = Pass.from_text(text)
    return one, [*one.checked()[0].values()]


@functools.lru_cache(maxsize=_REMEMBERED)
def loaded_plan(text: bytes, ordinal: int) -> plans.Plan:
    """A pass's plan, with its kernels loaded. Call it before the program executes.

    Loading may wait for the GPU to be idle. During a program it may never be, since a collective that is already queued
    can be waiting for this thread.
    """
    plan = Pass.from_text(text).plan(gpu(ordinal))
    plan[0].executable.load()
    return plan


def _view(array: Shape, address: int) -> np.ndarray:
    nbytes = math.prod(array.shape) * array.dtype.itemsize
    memory: Any = (ctypes.c_char * nbytes).from_address(address) if nbytes else None
    return np.ndarray(array.shape, array.dtype, memory)


callbacks.register(TARGET, "cpu", run_on_cpu)
callbacks.register(TARGET, "CUDA", run_on_gpu, initialize=load_on_gpu)

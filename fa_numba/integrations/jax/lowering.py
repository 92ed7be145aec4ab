"""One device's part of a pass, as calls to the handlers."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from fa_numba.frontend.binding import HOST
from fa_numba.integrations.batching import Arrays, Run, Settings, can_fold, run_folded
from fa_numba.integrations.jax import handlers
from fa_numba.integrations.jax.passes import Pass, Shape, jax_dtype


def call_cpu(arrays: Arrays, settings: Settings) -> Arrays:
    one = Pass.of(arrays, settings)
    one.plan(HOST)
    return _call(one, arrays)


def call_gpu(arrays: Arrays, settings: Settings) -> Arrays:
    """Plans, compiles and loads now. XLA must be told the size of the workspace."""
    one = Pass.of(arrays, settings)
    plans = [handlers.loaded_plan(one.to_text().encode(), ordinal) for ordinal in _gpus()]
    return _call(one, arrays, Shape((max(sizes[0] for _, _, sizes in plans),), jnp.dtype(jnp.uint8)))


def _gpus() -> list[int]:
    """This process's first GPU, and the others of its kind."""
    devices = jax.local_devices(backend="cuda")
    return [device.local_hardware_id for device in devices if device.device_kind == devices[0].device_kind]


def _call(one: Pass, arrays: Arrays, *workspace: Shape) -> Arrays:
    results = {name: Shape(shape, jax_dtype(name, dtype)) for name, (shape, dtype) in one.checked()[0].items()}
    if not any(math.prod(result.shape) for result in results.values()):  # XLA cannot capture a call with no launch
        return {name: jnp.empty(*result) for name, result in results.items()}
    call = jax.ffi.ffi_call(handlers.TARGET, [jax.ShapeDtypeStruct(*each) for each in (*results.values(), *workspace)])
    return dict(zip(results, call(*arrays.values(), call=one.to_text()), strict=False))


def run_mapped(run: Run, arrays: Arrays, settings: Settings, mapped_axes: int) -> Arrays:
    """Runs a pass on each sample. The first axes of the arrays count samples, and have extent 1 where those share."""
    if not mapped_axes:
        return run(arrays, settings)
    extents = jnp.broadcast_shapes(*(array.shape[:mapped_axes] for array in arrays.values()))
    size, shared, mapped = math.prod(extents), {}, {}
    for name, array in arrays.items():
        sample = array.shape[mapped_axes:]
        if math.prod(array.shape[:mapped_axes]) == 1:
            shared[name] = array.reshape(sample)
        else:
            mapped[name] = jnp.broadcast_to(array, extents + sample).reshape(size, *sample)
    if not mapped:
        results = run(shared, settings)
        return {name: result.reshape(extents + result.shape) for name, result in results.items()}
    if can_fold(shared | mapped, settings, mapped):
        results = run_folded(run, shared | mapped, settings, mapped, size, jnp.broadcast_to)
    else:
        results = jax.lax.map(lambda sample: run(shared | sample, settings), mapped)
    return {name: result.reshape(extents + result.shape[1:]) for name, result in results.items()}

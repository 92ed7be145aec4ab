"""A pass as a JAX primitive.

`vmap` only adds an axis to the front of each operand. Those axes can then be sharded as the batch can, and each device
folds its own samples into one call.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from fa_numba.integrations.batching import Arrays, Run, Settings
from fa_numba.integrations.jax import lowering, partitioner
from fa_numba.integrations.jax.passes import FrozenSettings, Pass, frozen, jax_dtype

_pass_p = Primitive("fa_numba_attention")
_pass_p.multiple_results = True
_pass_p.def_impl(functools.partial(xla.apply_primitive, _pass_p))


def run(arrays: Arrays, settings: Settings) -> Arrays:
    """Returns the results of a pass, by name."""
    results = _pass_p.bind(*arrays.values(), names=tuple(arrays), settings=frozen(settings), mapped_axes=0)
    return dict(zip(Pass.of(arrays, settings).checked()[0], results, strict=True))


@_pass_p.def_abstract_eval
def _result_types(*operands: Any, names: tuple[str, ...], settings: FrozenSettings, mapped_axes: int) -> list[Any]:
    """A gradient has the sharding of its array. The output and the LSE have q's."""
    types = dict(zip(names, operands, strict=True))
    results, layout = Pass.of(types, dict(settings), mapped_axes).checked()
    extents = jnp.broadcast_shapes(*(each.shape[:mapped_axes] for each in operands))
    mapped = [next(filter(None, (each.sharding.spec[axis] for each in operands)), None) for axis in range(mapped_axes)]
    found = []
    for name, (shape, dtype) in results.items():
        model = types["q" if name in ("out", "lse") else name.removeprefix("d")]
        spec = tuple(model.sharding.spec)[mapped_axes:]
        if name == "lse":
            spec = tuple(spec[layout.axes.index(axis)] for axis in layout.of_lse.axes)
        mesh = next((each.sharding.mesh for each in operands if not each.sharding.mesh.empty), model.sharding.mesh)
        placement = jax.NamedSharding(mesh, jax.P(*mapped, *spec))
        found.append(
            model.update(shape=extents + shape, dtype=jax_dtype(name, dtype), weak_type=False, sharding=placement)
        )
    return found


def _add_mapped_axis(
    operands: Sequence[Any], axes: Sequence[int | None], *, mapped_axes: int, **parameters: Any
) -> tuple[list[Any], list[int]]:
    moved = [
        each[None] if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)
    ]
    results = _pass_p.bind(*moved, mapped_axes=mapped_axes + 1, **parameters)
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    """`autodiff` gives the first derivative, so only a second one gets here."""
    raise NotImplementedError("fa_numba's attention has no second derivative")


def lower_for(platform: str, run: Run) -> None:
    """Makes `run` compute one device's part of a pass on a platform."""
    mlir.register_lowering(_pass_p, partitioner.lowering_rule(platform, run), platform=platform)


batching.primitive_batchers[_pass_p] = _add_mapped_axis
ad.primitive_jvps[_pass_p] = _refuse_derivative
lower_for("cpu", lowering.call_cpu)
lower_for("cuda", lowering.call_gpu)

"""A pass without its data: the shapes of its arrays by name, and its settings. See `derivatives` for its kinds."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import HOST, Call, Described, arguments_of, bind
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.layouts import Layout
from fa_numba.frontend.mods import FUNCTIONS
from fa_numba.frontend.results import backward_of, forward_of, hvp_of, jvp_of
from fa_numba.integrations.batching import Arrays, Settings
from fa_numba.integrations.derivatives import NO_DERIVATIVE_OF_MOD_ARGS, NO_SECOND_JVP, SECOND, has_tangents, primals_of
from fa_numba.problem import Tangents
from fa_numba.runtime.tensor import Tensor
from fa_numba.tracing.graph import from_text

IS_SHARD = "is_shard"  # a setting for the handlers alone: the program runs on other devices too
LSE_AS_FLOATS = "lse_as_floats"  # one for JAX alone: see `jax_dtype`
FrozenSettings = tuple[tuple[str, Any], ...]  # as JAX takes a static argument
# The planner and what finds the results, by whether a pass has `dout` and whether it has tangents.
_KINDS: dict[tuple[bool, bool], tuple[plans.Planner, Any]] = {
    (False, False): (planners.forward, forward_of),
    (True, False): (planners.backward, backward_of),
    (False, True): (planners.jvp, jvp_of),
    (True, True): (planners.hvp, hvp_of),
}


class Shape(NamedTuple):
    """A compact array, as XLA passes all of them."""

    shape: tuple[int, ...]
    dtype: np.dtype


def shape_of(name: str, array: Any, mapped_axes: int = 0) -> Shape:
    """An array as the core sees it. JAX has no 64-bit integers by default, so two uint32 stand for one."""
    shape = Shape(tuple(map(int, array.shape[mapped_axes:])), np.dtype(array.dtype))
    if name == "lse":  # see `jax_dtype`
        return shape._replace(dtype=np.dtype(f"f{shape.dtype.itemsize}"))
    is_word = name in ("seed", "dropout_origin") and shape == ((2,), np.uint32)
    return Shape((1,), np.dtype(np.uint64)) if is_word else shape


def jax_dtype(name: str, dtype: np.dtype, settings: Settings) -> np.dtype:
    """A result's dtype as JAX sees it.

    An LSE that the user did not ask for passes as integers, or `jax.debug_infs` would report an empty row's.
    """
    return np.dtype(f"i{dtype.itemsize}") if name == "lse" and LSE_AS_FLOATS not in settings else dtype


def described(name: str, array: Any, device: Any = HOST) -> Described:
    """What `bind` needs to know of an array that has no address yet."""
    shape, dtype = shape_of(name, array)
    return device, array, 0, (shape, Tensor.compact(name, dtype, shape).strides, dtype, 0)


def frozen(settings: Settings) -> FrozenSettings:
    return tuple(sorted(settings.items()))


class Pass(NamedTuple):
    arrays: Mapping[str, Shape]
    settings: Settings

    @staticmethod
    def of(arrays: Arrays, settings: Settings, mapped_axes: int = 0) -> Pass:
        """The pass for one sample of arrays whose first axes come from `vmap`."""
        return Pass({name: shape_of(name, array, mapped_axes) for name, array in arrays.items()}, settings)

    @property
    def options(self) -> Settings:
        """The settings that the core takes."""
        return {name: value for name, value in self.settings.items() if name not in (IS_SHARD, LSE_AS_FLOATS)}

    @property
    def planner(self) -> plans.Planner:
        return _KINDS["dout" in self.arrays, has_tangents(self.arrays)][0]

    def check_can_run(self) -> None:
        """Raises for the passes that exist only to be transposed."""
        if primals_of(self.arrays, SECOND):
            raise NotImplementedError(NO_SECOND_JVP)
        if not {*primals_of(self.arrays)} <= {*Tangents._fields, "out", "lse"}:
            raise NotImplementedError(NO_DERIVATIVE_OF_MOD_ARGS)

    def checked(self) -> tuple[dict[str, Shape], Layout]:
        """Makes the checks that hold on every device. Returns the results, in a plan's order, and the layout."""
        call = self._bound(HOST)
        arguments = arguments_of(call.kind, call.numbers, HOST)
        problem, layout = problem_of(arguments)
        _, results = _KINDS["dout" in self.arrays, has_tangents(self.arrays)][1](arguments, problem, layout)
        return {result.buffer: Shape(result.shape, result.dtype) for result in results}, layout

    def plan(self, device: Any) -> plans.Plan:
        return plans.plan_for(self.planner, self._bound(device))

    def _bound(self, device: Any) -> Call:
        return bind(dict(self.arrays), self.options, partial(described, device=device), has_flat_mods=True)

    def to_text(self) -> str:
        """The form in which a compiled program holds the pass. It means the same in another process."""
        arrays = {name: (shape, dtype.name) for name, (shape, dtype) in self.arrays.items()}
        return json.dumps([arrays, dict(frozen(self.settings))], default=lambda graph: graph.text)

    @staticmethod
    def from_text(text: bytes) -> Pass:
        arrays, settings = json.loads(text)
        for name, value in settings.items():
            settings[name] = from_text(value) if name in FUNCTIONS else tuple(value) if type(value) is list else value
        return Pass({name: Shape(tuple(shape), np.dtype(dtype)) for name, (shape, dtype) in arrays.items()}, settings)

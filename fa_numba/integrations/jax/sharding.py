"""Divides a pass between devices, along the batch, the heads and the axes from `vmap`.

Each axis of each array gets a label, which says how it may be divided: "b" for the batch, "h" for query heads, "k" for
key heads, "m0", "m1" and so on for mapped axes, and None where it must be whole. A device then runs the pass on its
shard. It keeps the numbers that its sequences and heads have in the whole, so results do not depend on the sharding.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule, custom_partitioning

from fa_numba.frontend.mods import FUNCTIONS, argument_name
from fa_numba.integrations.batching import BROADCAST_AXES, Arrays, Settings
from fa_numba.integrations.jax.passes import Pass
from fa_numba.tracing.graph import INT32, Graph, evaluate
from fa_numba.tracing.terms import Term, graph_of, term_of

Labels = tuple[str | None, ...]
MeshAxes = tuple[Any, ...]
_FIRST = {"b": "first sequence", "h": "first head"}  # as `mod_args`, whose names no function's parameter can have


def run_sharded(
    run: Callable[[Arrays, Settings], Arrays], arrays: Arrays, settings: Settings, mapped_axes: int
) -> list[Any]:
    """Returns the results of a pass, in order. `run` takes one device's shards."""
    one = Pass.of(arrays, settings, mapped_axes)
    labels, result_labels, extents = _labels_of(one, arrays, mapped_axes)

    @custom_partitioning
    def whole(arrays: Arrays, digest: Any) -> Arrays:
        return run(arrays, settings)

    def partition(mesh: Any, operands: tuple[Arrays, Any], results: Arrays) -> tuple[Any, ...]:
        split = _Split.following(mesh, operands[0] | results, labels | result_labels, extents)

        def on_shards(arrays: Arrays, digest: Any) -> Arrays:
            return split.run(run, arrays, settings, mapped_axes, result_labels)

        return mesh, on_shards, split.shardings(result_labels), (split.shardings(labels), operands[1].sharding)

    # XLA is shown neither `run` nor the settings until it partitions, which is after JAX has looked in its disk cache.
    digest = np.frombuffer(hashlib.sha256(one.to_text().encode()).digest(), np.uint32)
    in_order = [[each[name] for name in sorted(each)] for each in (labels, result_labels)]  # as JAX flattens a dict
    whole.def_partition(partition, sharding_rule=_rule([*in_order[0], (None,)], in_order[1], extents))
    results = whole(arrays, jnp.asarray(digest))
    return [results[name] for name in result_labels]


def _labels_of(
    one: Pass, arrays: Arrays, mapped_axes: int
) -> tuple[dict[str, Labels], dict[str, Labels], dict[str, int]]:
    """The labels of the arrays, those of the results, and each label's extent."""
    results, layout = one.checked()
    letters = dict.fromkeys(("q", "out"), layout.axes) | dict.fromkeys("kv", layout.axes.replace("h", "k"))
    letters |= {"lse": layout.of_lse.axes, "sinks": "h", "seqlens_q": "b", "seqlens_k": "b"}
    letters |= {name: "bh".ljust(most) for name, most in BROADCAST_AXES.items()}
    divisible = "hk" if "cu_seqlens_q" in arrays else "bhk"
    mapped = jnp.broadcast_shapes(*(array.shape[:mapped_axes] for array in arrays.values()))
    shapes = {name: array.shape for name, array in arrays.items()}
    shapes |= {name: mapped + result.shape for name, result in results.items()}
    labels, extents = {}, {}
    for name, shape in shapes.items():
        count = len(shape) - mapped_axes
        own = letters.get(name, letters.get(name.removeprefix("d"), " " * count))
        names = [f"m{axis}" for axis in range(mapped_axes)] + [*own[len(own) - count :]]
        labels[name] = tuple(
            label if extent > 1 and (label in divisible or axis < mapped_axes) else None
            for axis, (label, extent) in enumerate(zip(names, shape, strict=True))
        )
        extents |= {label: extent for label, extent in zip(labels[name], shape, strict=True) if label}
    return {name: labels[name] for name in arrays}, {name: labels[name] for name in results}, extents


def _rule(operands: list[Labels], results: list[Labels], extents: Mapping[str, int]) -> SdyShardingRule:
    """Tells XLA which axes go together, so that it carries their shardings from one array to another."""
    heads, kv_heads = extents.get("h", 1), extents.get("k", 1)
    is_grouped = 1 < kv_heads < heads
    factors = {"h": CompoundFactor("k", "group") if is_grouped else "k" if kv_heads == heads else "h"}
    whole: list[str] = []

    def factor(label: str | None) -> Any:
        if label is None:
            whole.append(label := f"whole{len(whole)}")
        return factors.get(label, label)

    mappings = [tuple(ArrayMapping(*map(factor, labels)) for labels in side) for side in (operands, results)]
    sizes = {"group": heads // kv_heads} if is_grouped else {}
    return SdyShardingRule(*mappings, need_replication_factors=tuple(whole), **sizes)


@dataclass(frozen=True)
class _Split:
    """The axes of a mesh over which each label is divided."""

    mesh: Any
    axes: dict[str, MeshAxes]
    extents: Mapping[str, int]

    @staticmethod
    def following(mesh: Any, types: Arrays, labels: Mapping[str, Labels], extents: Mapping[str, int]) -> _Split:
        """Takes each label's axes from the first array that has it sharded, starting with q."""
        axes: dict[str, MeshAxes] = {}
        for name in sorted(types, key=lambda name: name != "q"):
            for label, entry in zip(labels[name], types[name].sharding.spec, strict=False):
                label = "h" if label == "k" else label
                if label and entry and not axes.get(label):
                    taken = [*itertools.chain(*axes.values())]
                    free = tuple(axis for axis in (entry if type(entry) is tuple else [entry]) if axis not in taken)
                    axes[label] = _dividing(mesh, free, extents[label])
                    if axes[label] != free:
                        warnings.warn(f"attention gathers {name}, which is sharded unevenly", RuntimeWarning, 1)
        return _Split(mesh, axes | {"k": _dividing(mesh, axes.get("h", ()), extents.get("k", 1))}, extents)

    def shardings(self, labels: Mapping[str, Labels]) -> dict[str, Any]:
        return {
            name: jax.NamedSharding(self.mesh, jax.P(*(self._axes_of(label) or None for label in own)))
            for name, own in labels.items()
        }

    def run(
        self,
        run: Callable[[Arrays, Settings], Arrays],
        arrays: Arrays,
        settings: Settings,
        mapped_axes: int,
        result_labels: Mapping[str, Labels],
    ) -> Arrays:
        """Runs one device's shards."""
        arrays, settings = self._renumbered(arrays, settings, mapped_axes)
        sharing = self._axes_of("h")[len(self.axes["k"]) :]  # the devices along these hold the same key heads
        held = Pass.of(arrays, settings, mapped_axes)
        results = run(arrays, settings)
        for name, labels in result_labels.items():
            own = [axis for label in labels for axis in self._axes_of(label)]
            if partial := tuple(axis for axis in self._axes_of("b") + self._axes_of("h") if axis not in own):
                results[name] = jax.lax.psum(results[name], partial)
        return results

    def _renumbered(self, arrays: Arrays, settings: Settings, mapped_axes: int) -> tuple[Arrays, Settings]:
        """Adds what gives dropout and the user's functions the numbers of sequences and heads in the whole."""
        firsts = {label: self._first(label) for label in "bh" if self._axes_of(label)}
        added, settings = {}, dict(settings)
        if firsts and "seed" in arrays:
            added["dropout_origin"] = jnp.array([firsts.get(label, 0) for label in "bh"], np.uint32)
        for option in settings.keys() & FUNCTIONS:
            settings[option] = graph = _shifted(settings[option], [*firsts])
            added |= {argument_name(_FIRST[label]): firsts[label] for label in firsts if _FIRST[label] in graph.arguments}
        return arrays | {name: jnp.expand_dims(added[name], range(mapped_axes)) for name in sorted(added)}, settings

    def _axes_of(self, label: str | None) -> MeshAxes:
        return self.axes.get(label, ()) if label else ()

    def _first(self, label: str) -> Any:
        """The number in the whole of this device's first sequence or head."""
        axes = self.axes[label]
        return jax.lax.axis_index(axes) * (self.extents[label] // _devices(self.mesh, axes))


def _devices(mesh: Any, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _dividing(mesh: Any, axes: MeshAxes, extent: int) -> MeshAxes:
    """As many of the leading axes as divide an extent evenly."""
    while extent % _devices(mesh, axes):
        axes = axes[:-1]
    return axes


def _shifted(graph: Graph, labels: list[str]) -> Graph:
    """The graph with `b` or `h` counted from an argument."""
    inputs = {label: Term("input", INT32, (), label) + Term("load", INT32, (), _FIRST[label]) for label in labels}
    return graph_of(evaluate(graph, term_of, inputs))

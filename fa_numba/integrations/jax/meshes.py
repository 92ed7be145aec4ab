"""Reads XLA's shardings as axes of a mesh.

XLA may shard over part of an axis, as when 2 key heads meet 4 devices. A `PartitionSpec` can say that only on a mesh
whose axes all have prime sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.op_shardings import op_sharding_to_indices

MeshAxes = tuple[str, ...]


def finest(sizes: Sequence[int]) -> Any:
    """A mesh of this shape, with each axis cut into its prime factors."""
    factors = tuple(factor for size in sizes for factor in _prime_factors(size))
    return jax.sharding.AbstractMesh(factors, tuple(f"factor{number}" for number in range(len(factors))))


def sharding_of(axes: Sequence[MeshAxes], mesh: Any) -> Any:
    """The inverse of `axes_of`."""
    return jax.NamedSharding(mesh, jax.P(*(each or None for each in axes)))._to_xla_hlo_sharding(len(axes))


def axes_of(sharding: Any, ndim: int, mesh: Any) -> list[MeshAxes]:
    """For each axis of an array with this `HloSharding`, the axes of the mesh that divide it, outermost first."""
    shards = op_sharding_to_indices(sharding, (mesh.size,) * ndim, mesh.size)
    found = []
    for axis in range(ndim):
        starts = np.reshape([shard[axis].start or 0 for shard in shards], mesh.axis_sizes)
        steps = {name: np.diff(starts, axis=number).min() for number, name in enumerate(mesh.axis_names)}
        found.append(tuple(name for name in sorted(steps, key=lambda name: -steps[name]) if steps[name] > 0))
    return found


def device_count(mesh: Any, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def dividing(mesh: Any, axes: MeshAxes, extent: int) -> MeshAxes:
    """As many of the leading axes as divide an extent evenly."""
    while extent % device_count(mesh, axes):
        axes = axes[:-1]
    return axes


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            number //= factor
            yield factor

"""Reads XLA's shardings as axes of a mesh.

XLA may shard over part of an axis, as when 2 key heads meet 4 devices. A `PartitionSpec` can say that only on a mesh
whose axes all have prime sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

MeshAxes = tuple[str, ...]


def finest(mesh: Any, sharding: Any) -> Any:
    """The mesh with each axis cut into its prime factors. JAX gives an empty one for a program that mixes meshes."""
    devices = np.array(sharding._device_assignment) if mesh.empty else mesh.devices
    sizes = [factor for size in devices.shape for factor in _prime_factors(size)]
    return jax.sharding.Mesh(devices.reshape(sizes), [f"factor{number}" for number in range(len(sizes))])


def axes_of(array: Any, mesh: Any) -> list[MeshAxes]:
    """For each axis of an array, the axes of the mesh that divide it, outermost first."""
    shards = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    found = []
    for axis in range(array.ndim):
        starts = np.reshape([shards[device][axis].start or 0 for device in mesh.devices.flat], mesh.axis_sizes)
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

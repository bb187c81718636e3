"""Groups of devices on the `expert` axis that exchange tokens: all, one slice's, or one of each slice.

The links between slices are the slow ones. Off TPUs, a process counts as a slice.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from tpu_tune.errors import UserError
from tpu_tune.sharding.mesh import slices_spanned
from tpu_tune.sharding.target import Target

AXIS = "expert"


@dataclass(frozen=True)
class DeviceGroup:
    """`count` devices that lie `stride` apart on the axis. Its methods run inside `shard_map`."""

    count: int
    stride: int = 1

    @property
    def rank(self) -> jax.Array:
        """This device's index in its group."""
        return jax.lax.axis_index(AXIS) // self.stride % self.count

    @property
    def axis_kwargs(self) -> dict[str, Any]:
        """The keywords that keep a collective to these devices."""
        places = np.arange(jax.lax.axis_size(AXIS)).reshape(-1, self.count, self.stride)
        groups = places.swapaxes(1, 2).reshape(-1, self.count).tolist()
        return {"axis_name": AXIS, "axis_index_groups": groups if len(groups) > 1 else None}

    def gather(self, x: jax.Array, axis: int = 0) -> jax.Array:
        return jax.lax.all_gather(x, axis=axis, tiled=True, **self.axis_kwargs)


def slice_of(device: Any) -> int:
    return getattr(device, "slice_index", 0) if device.platform == "tpu" else device.process_index


def _slice_sizes(mesh: Mesh) -> set[int]:
    """The lengths of the runs of consecutive devices along the axis that share a slice."""
    if AXIS not in mesh.axis_names:
        return {1}
    lines = np.moveaxis(mesh.devices, mesh.axis_names.index(AXIS), -1).reshape(-1, mesh.shape[AXIS])
    return {len(list(run)) for line in lines for _, run in itertools.groupby(line, slice_of)}


def count_expert_slices(mesh: Mesh, target: Target) -> int:
    """How many slices the `expert` axis spans. Refuses a mesh on which the two-level exchange cannot run."""
    if target.simulated or isinstance(mesh, AbstractMesh):  # Its devices say nothing of slices.
        return slices_spanned(mesh.shape, target.slices)[AXIS]
    sizes, devices = _slice_sizes(mesh), mesh.shape.get(AXIS, 1)
    kind = "slice" if target.is_tpu else "process"
    if len(sizes) == 1 and devices not in sizes:
        return devices // min(sizes)
    if len(sizes) == 1:
        fault = f"lies within one {kind}"
    else:
        fault = f"has {' or '.join(map(str, sorted(sizes)))} of its devices in each {kind}"
    has_several_slices = len({slice_of(device) for device in mesh.devices.flat}) > 1
    if has_several_slices and devices < mesh.size:
        fix = f"give --mesh expert={devices},model={mesh.size // devices}"
    else:
        fix = f"run on more than one {kind}, with as many devices in each"
    raise UserError(
        f"--exchange two_level needs an expert axis that runs evenly over more than one {kind}, and "
        f"expert={devices} {fault}. Leave --exchange out, or {fix}."
    )

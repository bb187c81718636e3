"""The device mesh, and how rows of data are split over it."""

import math
from collections.abc import Mapping, Sequence

import jax
import keras
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_tune.errors import UserError
from tpu_tune.parsing import MESH_AXES, mesh_text
from tpu_tune.settings import MeshShape

ROW_AXES = ("batch", "expert", "fsdp")
"""The axes that split rows of data."""

Axes = str | tuple[str, ...] | None
"""The mesh axes that split one dimension of an array."""


def require_jax_backend() -> None:
    if keras.backend.backend() != "jax":
        raise UserError(
            f"Keras was imported with the {keras.backend.backend()} backend, and tpu-tune needs JAX. "
            "Restart Python and import tpu_tune before keras."
        )


def check_mesh_size(shape: MeshShape, count: int) -> None:
    needed = math.prod(shape.values())
    if needed != count:
        raise UserError(
            f"The mesh {mesh_text(shape)} takes {needed} device(s), but there are {count}. Make its sizes "
            f"multiply to {count}, leave --mesh out, or try it on the CPU with --simulate {needed}."
        )


def make_mesh(shape: MeshShape, devices: Sequence[jax.Device]) -> keras.distribution.DeviceMesh:
    """A mesh with every axis. The last ones, which exchange the most, get the nearest chips."""
    require_jax_backend()
    check_mesh_size(shape, len(devices))
    sizes = tuple(shape.get(axis, 1) for axis in MESH_AXES)
    if (slices := slice_count(devices)) == 1:
        arranged = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    else:  # Only the axes that exchange the least cross the slow network between slices.
        across = {"batch": math.gcd(shape.get("batch", 1), slices)}
        across["fsdp"] = slices // across["batch"]
        if shape.get("fsdp", 1) % across["fsdp"]:
            raise UserError(
                f"The mesh {mesh_text(shape)} cannot span {slices} slices. Make batch × fsdp a multiple of "
                f"{slices}."
            )
        outer = tuple(across.get(axis, 1) for axis in MESH_AXES)
        inner = tuple(size // part for size, part in zip(sizes, outer, strict=True))
        arranged = mesh_utils.create_hybrid_device_mesh(inner, outer, devices, allow_split_physical_axes=True)
    return keras.distribution.DeviceMesh(sizes, MESH_AXES, arranged)


def slice_count(devices: Sequence[jax.Device]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def absent_mesh(shape: MeshShape, platform: str) -> keras.distribution.DeviceMesh:
    """A mesh of names alone. Layouts resolve on it, and no device is started."""
    names = [f"{platform}:{index}" for index in range(math.prod(shape.values()))]
    return keras.distribution.DeviceMesh(tuple(shape.values()), tuple(shape), names)


def row_shards(shape: Mapping[str, int]) -> int:
    return math.prod(shape.get(axis, 1) for axis in ROW_AXES)


def axis_size(shape: Mapping[str, int], axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axis_names(axes))


def axis_names(axes: Axes) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else axes or ()


def platform(mesh: Mesh) -> str:
    """Where the mesh's programs run. This is not the default backend when they are compiled ahead."""
    return mesh.devices.flat[0].platform


def fitting_spec(mesh: Mesh, shape: Sequence[int], *wanted: Axes) -> PartitionSpec:
    """Splits each dimension over as many of its `wanted` axes as divide it. An axis is used once."""
    used: set[str] = set()
    spec = []
    for size, axes in zip(shape, wanted, strict=True):
        taken: tuple[str, ...] = ()
        for axis in axis_names(axes):
            if axis not in used and size % axis_size(mesh.shape, (*taken, axis)) == 0:
                taken += (axis,)
        used.update(taken)
        spec.append(taken or None)
    return PartitionSpec(*spec)


def constrain(x: jax.Array, mesh: Mesh, *wanted: Axes) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, fitting_spec(mesh, x.shape, *wanted)))

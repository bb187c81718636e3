"""The mesh's axes, and a mesh's shape as settings, messages and results hold it."""

from collections.abc import Mapping

MeshShape = dict[str, int]

MESH_AXES = ("batch", "expert", "stage", "fsdp", "seq", "model")
"""For data, expert, pipeline, fully sharded data (FSDP), sequence and tensor parallelism."""

_LISTED_ONLY_IF_USED = ("stage", "seq")


def every_axis(shape: Mapping[str, int]) -> MeshShape:
    """`shape` with all axes in their order. A missing one has size 1."""
    return {axis: shape.get(axis, 1) for axis in MESH_AXES}


def listed_axes(shape: Mapping[str, int]) -> MeshShape:
    """A mesh as settings and results hold it: `stage` and `seq` are there only if they split something."""
    return {axis: size for axis, size in shape.items() if size > 1 or axis not in _LISTED_ONLY_IF_USED}


def mesh_text(shape: Mapping[str, int]) -> str:
    """A mesh as --mesh takes it."""
    return ",".join(f"{axis}={size}" for axis, size in shape.items() if size > 1) or "batch=1"

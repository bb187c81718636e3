"""A checked layout: how each variable is sharded, and the table that shows it."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.config.mesh_shape import listed_axes, mesh_text
from tpu_tune.console.display import byte_size
from tpu_tune.console.tables import ShownAsTable, Table
from tpu_tune.sharding.mesh import WEIGHT_AXES, Axes, axis_names, axis_size
from tpu_tune.sharding.rules import Rules

_LARGE_BYTES = 16 * 2**20
_LARGE_SHARE = 0.01


@dataclass(frozen=True)
class Variable:
    """What the resolver needs to know of a variable."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    row_names: tuple[str, ...] = ()
    """If it is a stack of layers' weights: the path that each row would have in KerasHub."""
    follows: tuple[str, tuple[int | None, ...]] | None = None
    """For an adapter or scales: the kernel's path, and for each dimension the kernel's matching one."""

    @property
    def stacked(self) -> bool:
        """Whether the first dimension counts layers. Rules do not mention that dimension."""
        return bool(self.row_names)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.path, *self.row_names)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jax.dtypes.itemsize_bits(jnp.dtype(self.dtype)) // 8


@dataclass(frozen=True)
class Placement:
    variable: Variable
    rule: str | None
    axes: tuple[Axes, ...]
    fallback: str | None = None
    """Why the axes differ from the rule's, if they do."""


@dataclass(frozen=True, repr=False)
class Layout(ShownAsTable):
    rules: Rules
    mesh: keras.distribution.DeviceMesh
    placements: tuple[Placement, ...]
    unused_rules: tuple[str, ...] = ()

    @property
    def mesh_shape(self) -> dict[str, int]:
        return dict(zip(self.mesh.axis_names, self.mesh.shape, strict=True))

    @functools.cached_property
    def arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each variable's shape, type and sharding, by path."""
        return {
            p.variable.path: jax.ShapeDtypeStruct(
                p.variable.shape,
                jnp.dtype(p.variable.dtype),
                sharding=NamedSharding(self.mesh.backend_mesh, PartitionSpec(*p.axes)),
            )
            for p in self.placements
        }

    def shards(self, placement: Placement) -> int:
        return math.prod(axis_size(self.mesh_shape, axes) for axes in placement.axes)

    def to_dict(self) -> dict[str, Any]:
        variables: list[dict[str, Any]] = [
            {
                "path": p.variable.path,
                "shape": list(p.variable.shape),
                "dtype": p.variable.dtype,
                "rule": p.rule,
                "follows": p.variable.follows[0] if p.variable.follows else None,
                "axes": ["+".join(axis_names(axes)) or None for axes in p.axes],
                "bytes_per_device": self._bytes_per_device(p),
                "fallback": p.fallback,
            }
            for p in self.placements
        ]
        return {
            "mesh": listed_axes(self.mesh_shape),
            "variables": variables,
            "bytes_per_device": sum(v["bytes_per_device"] for v in variables),
            "replicated": [v.path for v in self._large_and_replicated()],
            "unused_rules": list(self.unused_rules),
        }

    def warnings(self) -> list[str]:
        """The fallbacks, a user's unused rules, and the large variables that every device holds whole."""
        notes = [f"Fallback: {p.variable.path}: {p.fallback}." for p in self.placements if p.fallback]
        if not self.rules.shipped:
            notes += [f"Warning: the rule '{rule}' matches no variable." for rule in self.unused_rules]
        replicated = self._large_and_replicated()
        splitting = math.prod(self.mesh_shape.get(axis, 0) for axis in (*WEIGHT_AXES, "model"))
        if replicated and self.rules.name == "default" and splitting == 1:
            size = byte_size(sum(v.bytes for v in replicated))
            return [
                *notes,
                f"This mesh has no fsdp or model axis, so {size} of weights are replicated on every device.",
            ]
        split = {p.variable.path for p in self.placements if self.shards(p) > 1}
        if beside_split := [v for v in replicated if v.follows and v.follows[0] in split]:
            size = byte_size(sum(v.bytes for v in beside_split))
            notes.append(
                f"{size} of adapters and scales are replicated on every device, since they cannot be split "
                "along the dimension that their kernels are."
            )
            replicated = [v for v in replicated if v not in beside_split]
        if replicated:
            names = ", ".join(f"{v.path} ({byte_size(v.bytes)})" for v in replicated[:10])
            more = f" and {len(replicated) - 10} more" if len(replicated) > 10 else ""
            notes.append(
                f"Warning: replicated, so that every device holds all of it: {names}{more}. To split a "
                "variable, its rule must name a mesh axis of size 2 or more."
            )
        return notes

    def summary(self) -> str:
        size = byte_size(sum(map(self._bytes_per_device, self.placements)))
        return f"{self._title()}: {size} of weights on each device."

    def table(self) -> Table:
        used = dict.fromkeys(p.rule for p in self.placements if p.rule)
        numbers: dict[str | None, str] = {rule: str(number) for number, rule in enumerate(used, start=1)}
        rows = []
        # Whole paths would leave no room for the other columns, so their common start gets a row of its own.
        for layer, group in itertools.groupby(self.placements, lambda p: p.variable.path.partition("/")[0]):
            placements = list(group)
            is_shared = len(placements) > 1
            if is_shared:
                rows.append((f"{layer}/", "", "", "", ""))
            for p in placements:
                name = f"  {p.variable.path.partition('/')[2]}" if is_shared else p.variable.path
                rows.append((name, *self._cells(p), "k" if p.variable.follows else numbers.get(p.rule, "-")))
        notes = [
            f"Weights on each device: {byte_size(sum(map(self._bytes_per_device, self.placements)))}.",
            *self._legend(),
            *(f"Rule {number}: {rule}" for rule, number in numbers.items()),
        ]
        if self.unused_rules and self.rules.shipped:
            notes.append(f"Rules that this model does not need: {', '.join(self.unused_rules)}")
        header = ("Variable", "Shape", "Split over", "Per device", "Rule")
        return Table(self._title(), header, rows, notes + self.warnings())

    def _title(self) -> str:
        return f"Layout {self.rules.name} on the mesh {mesh_text(self.mesh_shape)}"

    def _cells(self, placement: Placement) -> tuple[str, str, str]:
        return (
            "×".join(map(str, placement.variable.shape)),
            ", ".join("+".join(axis_names(axes)) or "-" for axes in placement.axes),
            byte_size(self._bytes_per_device(placement)),
        )

    def _legend(self) -> Iterator[str]:
        if any(p.variable.stacked for p in self.placements):
            yield "Shape: in the layers' variables, the first dimension counts the layers."
        yield "Split over: the mesh axis that splits each dimension, or - where it stays whole."
        yield "Per device: the part of the variable that one device holds."
        yield "Rule: the number of the rule that matches; k if it follows its kernel; - if none matches."

    def _bytes_per_device(self, placement: Placement) -> int:
        return placement.variable.bytes // self.shards(placement)

    def _large_and_replicated(self) -> list[Variable]:
        if math.prod(self.mesh.shape) == 1:
            return []
        share = _LARGE_SHARE * sum(p.variable.bytes for p in self.placements)

        def large(v: Variable) -> bool:
            shape = v.shape[1:] if v.stacked else v.shape
            is_kernel = len(shape) > 1 and not v.follows
            return v.bytes >= _LARGE_BYTES or (is_kernel and v.bytes >= share)

        return [p.variable for p in self.placements if self.shards(p) == 1 and large(p.variable)]

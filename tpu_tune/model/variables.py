"""The decoder's weights as a layout sees them."""

from collections.abc import Iterable

import keras

from tpu_tune.errors import UserError
from tpu_tune.model.spec import ROUTER_BIAS, Spec, weights
from tpu_tune.sharding.placement import Layout, Variable
from tpu_tune.sharding.resolve import resolve
from tpu_tune.sharding.rules import Rules


def trained_paths(spec: Spec) -> list[str]:
    """What training changes: the adapters and the routers' bias if there are adapters, or else everything."""
    return [
        path
        for path, weight in weights(spec).items()
        if weight.is_adapter or path == ROUTER_BIAS or not spec.lora
    ]


def lay_out(
    spec: Spec, rules: Rules, mesh: keras.distribution.DeviceMesh, dtype: str, *, training: bool
) -> Layout:
    """Places every weight. Adapters, and all that is trained, are float32; the rest has `dtype`."""
    if spec.experts:
        spec.experts.check_axis(dict(zip(mesh.axis_names, mesh.shape, strict=True)).get("expert", 1))
    wide = trained_paths(spec) if training or spec.lora else [ROUTER_BIAS]
    layout = resolve(rules, mesh, list(_variables(spec, dtype, wide)))
    if layout.mesh_shape.get("expert", 1) > 1:
        table = weights(spec)
        for p in layout.placements:
            if table[p.variable.path].is_bank and p.axes[1] != "expert":
                raise UserError(
                    f"The mesh has an expert axis, but layout {rules.name} does not split the experts of "
                    f"{p.variable.path} over it, so they would move on every step. "
                    "Put expert first in its rule."
                )
    return layout


def _variables(spec: Spec, dtype: str, wide: Iterable[str]) -> Iterable[Variable]:
    table = weights(spec)
    for path, weight in table.items():
        follows = None
        if weight.is_adapter:
            kernel = table[f"{weight.layer}/kernel"]
            shared = (None if dim == "rank" else 1 + kernel.dims.index(dim) for dim in weight.dims)
            follows = (kernel.path, (0, *shared))
        shape = (spec.layers, *weight.shape) if weight.stacked else weight.shape
        yield Variable(path, shape, "float32" if path in wide else dtype, weight.stacked, follows)

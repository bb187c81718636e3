"""Reads Keras's distribution objects as the settings `mesh` and `layout`.

Those are a `DeviceMesh`, a `LayoutMap`, and the current `ModelParallel` or `DataParallel`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from keras.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel, distribution

from tpu_tune.compat import private_apis
from tpu_tune.config.mesh_shape import MESH_AXES, mesh_text
from tpu_tune.config.parsing import PathLike, Settings, parse, values_given
from tpu_tune.config.settings import LoadSettings
from tpu_tune.config.values import InlineRules
from tpu_tune.console.display import say
from tpu_tune.errors import UserError
from tpu_tune.sharding.devices import find_devices
from tpu_tune.sharding.mesh import ArrangedDevices, require_jax_backend
from tpu_tune.sharding.rules import read_rules

_CURRENT = "Keras's current distribution"


def parse_with_distribution(
    kind: type[Settings], given: Mapping[str, Any], config: PathLike | None = None
) -> tuple[Settings, ArrangedDevices | None]:
    """As `parse`, and the devices of the `DeviceMesh` that became the setting `mesh`, if one did.

    A keyword wins over the file `config`, and both over the current distribution.
    """
    require_jax_backend()
    mesh, layout = given.get("mesh"), given.get("layout")
    for name, value in (("mesh", mesh), ("layout", layout)):
        if isinstance(value, ModelParallel | DataParallel):
            raise UserError(
                f"--{name} cannot take a whole distribution. Drop it, and make this call inside "
                "`with distribution.scope():`."
            )
    if mesh is None and isinstance(layout, LayoutMap):
        mesh = layout.device_mesh
    current, stated = distribution(), values_given(given, config)
    inherited = []
    if current is not None and mesh is None and "mesh" not in stated:
        mesh = _mesh_of(current)
        inherited.append("mesh")
    if isinstance(current, ModelParallel) and "layout" not in stated:
        layout = private_apis.keras_layout_map(current)
        inherited.append("layout")
    if inherited:
        say(f"Taking the {' and the '.join(inherited)} from {_CURRENT}.")

    devices = None
    names: dict[Any, str | None] = {}
    rules = _rules_in(layout)
    own_mesh = layout.device_mesh if isinstance(layout, LayoutMap) else None
    for each in filter(lambda each: isinstance(each, DeviceMesh), (own_mesh, mesh)):
        names |= _our_names(each, _batch_axis(each, current), _axes_in(rules))
    if isinstance(mesh, DeviceMesh):
        devices = _arranged(mesh, names, is_inherited="mesh" in inherited)
        mesh = devices.shape
    if isinstance(layout, LayoutMap) and _is_default(layout):
        layout = "default"
    elif isinstance(layout, Mapping):
        renamed = {pattern: [names.get(axis, axis) for axis in axes] for pattern, axes in rules.items()}
        layout = InlineRules.of(renamed, origin=f"of {_CURRENT}" if "layout" in inherited else None)
    return parse(kind, {**given, "mesh": mesh, "layout": layout}, config), devices


def devices_for(settings: LoadSettings, arranged: ArrangedDevices | None) -> Sequence[jax.Device]:
    """The devices that `settings` ask for. With those of a `DeviceMesh`, they must ask for no others."""
    if arranged is None:
        return find_devices(settings.device, settings.simulate, settings)
    platform = arranged[0].platform
    if settings.simulate:
        asked = f"--simulate {settings.simulate}"
        agrees = platform == "cpu" and len(find_devices("cpu", settings.simulate, settings)) == len(arranged)
    else:
        asked = f"--device {settings.device}"
        agrees = settings.device in ("auto", platform)
    if not agrees:
        whose = _CURRENT if arranged.is_inherited else "The DeviceMesh"
        raise UserError(
            f"{whose} has {len(arranged)} {platform} device(s), and {asked} asks for others. Drop that "
            "setting, or give --mesh as sizes, such as 'fsdp=2,model=4'."
        )
    # This also prepares the process, and checks the hosts' settings.
    find_devices(settings.device if settings.simulate else platform, settings.simulate, settings)
    return arranged


def _mesh_of(current: Any) -> DeviceMesh:
    """`DataParallel` splits no weight, whatever its mesh calls its axes."""
    mesh = current.device_mesh
    if isinstance(current, DataParallel):
        return DeviceMesh((mesh.devices.size,), ("batch",), mesh.devices.ravel())
    return mesh


def _rules_in(layout: Any) -> dict[str, Sequence[str | None]]:
    """Those of a `LayoutMap` or of a dict. A name or a file has none here."""
    if isinstance(layout, LayoutMap):
        return {pattern: layout[pattern].axes for pattern in layout}
    if isinstance(layout, Mapping):
        plain: dict[str, Any] = {key: getattr(axes, "axes", axes) for key, axes in layout.items()}
        return dict(read_rules(plain).axes)
    return {}


def _axes_in(rules: Mapping[str, Sequence[str | None]]) -> set[str]:
    return {axis for axes in rules.values() for axis in axes if axis}


def _is_default(layout: LayoutMap) -> bool:
    """Whether it is `tpu_tune.layout_map(mesh)`, whose rules for other models need the file's `adapt`."""
    mesh = layout.device_mesh
    return mesh is not None and _rules_in(layout) == _rules_in(read_rules("default").layout_map(mesh))


def _batch_axis(mesh: DeviceMesh, current: Any) -> str:
    """The axis that splits rows. Where nothing says which, it is the first, as in Keras."""
    if current is not None and current.device_mesh is mesh:
        return current.batch_dim_name
    return next((axis for axis in ("batch", "data") if axis in mesh.axis_names), mesh.axis_names[0])


def _our_names(mesh: DeviceMesh, batch_axis: str, splits_weights: Collection[str]) -> dict[Any, str | None]:
    """Our name for each axis of `mesh`, or None for one of size 1 that needs none.

    An axis that splits both rows and weights is `fsdp`, whatever it is called.
    """
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    if len(sizes) < len(mesh.shape):
        raise UserError(f"The DeviceMesh has the axes {tuple(mesh.axis_names)}. Give each a name of its own.")
    if batch_axis not in sizes:
        raise UserError(
            f"The batch_dim_name '{batch_axis}' is no axis of the mesh. Choose from: {', '.join(sizes)}."
        )
    names: dict[Any, str | None] = {axis: axis for axis in sizes if axis in MESH_AXES}
    if "batch" in names and "batch" in splits_weights and "fsdp" not in names:
        names["batch"] = "fsdp"
    others = [axis for axis in sizes if axis not in names and axis != batch_axis]
    splitting = [axis for axis in others if sizes[axis] > 1]
    names |= {axis: None for axis in others if axis not in splitting}
    for axis in filter(lambda axis: axis not in names, (batch_axis, *splitting)):
        for_rows = ("fsdp", "batch") if axis in splits_weights else ("batch", "fsdp")
        wanted = for_rows if axis == batch_axis else ("model", *for_rows)
        free = [name for name in wanted if name not in names.values()]
        if len(splitting) > 1 or not free:
            raise UserError(
                f"Cannot tell what the axes {tuple(sizes)} of the DeviceMesh are for. Name them from: "
                f"{', '.join(MESH_AXES)}."
            )
        names[axis] = free[0]
    return names


def _arranged(mesh: DeviceMesh, names: Mapping[Any, str | None], is_inherited: bool) -> ArrangedDevices:
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    shape = {str(names[axis]): int(size) for axis, size in sizes.items() if size > 1}
    if any(names[axis] != axis for axis, size in sizes.items() if size > 1):
        say(f"The DeviceMesh {mesh_text(sizes)} is the mesh {mesh_text(shape)} here.")
    return ArrangedDevices(mesh.backend_mesh.devices.flat, shape, is_inherited)

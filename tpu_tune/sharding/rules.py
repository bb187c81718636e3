"""Reads a layout's regex rules into a Keras `LayoutMap`."""

import dataclasses
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras

from tpu_tune.errors import UserError, suggest
from tpu_tune.files import read_yaml, user_path
from tpu_tune.parsing import MESH_AXES, PathLike

LayoutSource = PathLike | Mapping[str, Sequence[str | None]]

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the layouts inside the package; a checkout holds them beside it.
_SHIPPED = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_FORM = "Write 'rules:' and under it lines such as \"'.*ffw_linear/kernel': [model, null]\"."


@dataclass(frozen=True)
class Rules:
    name: str
    axes: Mapping[str, tuple[str | None, ...]]
    """For each regex, the mesh axis that splits each dimension."""
    adapt: bool = False
    """Whether a rule may match nothing, and an axis may leave a dimension that it does not divide."""
    shipped: bool = False
    """A shipped layout serves many models, so a rule that one of them does not need is no surprise."""
    unchecked: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    """Other axes for some rules, which suit any model. They serve where there is no model to adapt to."""

    @property
    def named_axes(self) -> set[str]:
        return {axis for axes in self.axes.values() for axis in axes if axis}

    def layout_map(self, mesh: keras.distribution.DeviceMesh) -> keras.distribution.LayoutMap:
        """The rules on `mesh`. One of our axes that the mesh leaves out has size 1."""
        known = list(dict.fromkeys([*mesh.axis_names, *MESH_AXES]))
        result = keras.distribution.LayoutMap(mesh)
        for pattern, axes in self.axes.items():
            for axis in axes:
                if axis is not None and axis not in known:
                    raise UnknownAxis(self.name, pattern, axis, known)
            result[pattern] = tuple(axis if axis in mesh.axis_names else None for axis in axes)
        return result


class UnknownAxis(UserError):
    """Keeps the rule, so that a caller who knows the variables can name the ones that it is for."""

    def __init__(self, layout: str, pattern: str, axis: str, known: Sequence[str]) -> None:
        hint = "Write null for a dimension that is not split." if axis == "None" else suggest(axis, known)
        super().__init__(f"Layout {layout}: rule '{pattern}' names the unknown axis '{axis}'. {hint}")
        self.pattern = pattern


def read_rules(layout: LayoutSource) -> Rules:
    """The rules of a shipped layout, a YAML file or a mapping."""
    if isinstance(layout, Mapping):
        return _checked("given in Python", layout, adapt=False)
    name = str(layout)
    shipped = {
        p.relative_to(_SHIPPED).with_suffix("").as_posix(): p for p in sorted(_SHIPPED.rglob("*.yaml"))
    }
    path = shipped.get(name, user_path(name))
    if not path.is_file():
        raise UserError(f"The layout '{name}' is neither a file nor one of: {', '.join(shipped)}.")
    content = read_yaml(path)
    for key in content:
        if key not in ("version", "adapt", "rules", "unchecked", "extends"):
            raise UserError(f"Layout {name} has the unknown key '{key}'. {_FORM}")
    if content.get("version", 1) not in (1, "1"):
        raise UserError(f"Layout {name} has a format version that is not 1. Upgrade tpu-tune to read it.")
    base = Rules(name, {})
    if (parent := content.get("extends")) is not None:
        if str(parent) not in shipped:
            raise UserError(f"Layout {name} extends '{parent}', which is not one of: {', '.join(shipped)}.")
        base = read_rules(parent)
    own, unchecked = content.get("rules", {} if parent else None), content.get("unchecked", {})
    if not (isinstance(own, dict) and isinstance(unchecked, dict)):
        raise UserError(f"Layout {name} has no rules. {_FORM}")
    if not isinstance(adapt := content.get("adapt", base.adapt), bool):
        raise UserError(f"Layout {name}: 'adapt' must be true or false.")
    return dataclasses.replace(
        _checked(name, {**base.axes, **own}, adapt),
        shipped=name in shipped,
        unchecked=_checked(
            name, {**{p: a for p, a in base.unchecked.items() if p not in own}, **unchecked}, adapt
        ).axes,
    )


def _checked(name: str, rules: Mapping[Any, Any], adapt: bool) -> Rules:
    for pattern, axes in rules.items():
        where = f"Layout {name}: rule '{pattern}'"
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise UserError(f"{where} is not a valid regex: {error}. Correct it.") from None
        if not isinstance(axes, list | tuple) or not all(a is None or isinstance(a, str) for a in axes):
            raise UserError(
                f"{where} has the axes {reprlib.repr(axes)}. Give a list with one axis name or null for "
                "each dimension, such as [model, null]."
            )
    return Rules(name, {pattern: tuple(axes) for pattern, axes in rules.items()}, adapt)

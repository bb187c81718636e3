"""Reads a layout's regex rules into a Keras `LayoutMap`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras

from tpu_tune.config.mesh_shape import MESH_AXES
from tpu_tune.config.parsing import PathLike
from tpu_tune.config.values import InlineRules
from tpu_tune.console import spelling
from tpu_tune.errors import UserError, brief, suggest
from tpu_tune.sharding import regex_timeout
from tpu_tune.storage.files import read_yaml, user_path

LayoutSource = PathLike | Mapping[str, Sequence[str | None]]

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the layouts inside the package; a checkout holds them beside it.
_SHIPPED = _PACKAGE / "layouts" if (_PACKAGE / "layouts").is_dir() else _PACKAGE.parent / "layouts"
_FORMAT_HINT = "Write 'rules:' and under it lines such as \"'.*ffw_linear/kernel': [model, null]\"."
_FROM_PYTHON = "given in Python"
_LONGEST_RULE = 1000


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
    """Axes that suit any model. They replace those of the same rules when there is no model to check."""
    is_mapping: bool = False
    """Whether it was written in Python, and not in a YAML file."""

    @property
    def named_axes(self) -> set[str]:
        return {axis for axes in self.axes.values() for axis in axes if axis}

    @property
    def null(self) -> str:
        """How its author spells a dimension that is not split."""
        return "None" if self.is_mapping else "null"

    def require_fast_match(self, paths: Iterable[str]) -> None:
        """Refuses a rule that would match against these paths for ever, here or in Keras."""
        if self.shipped:
            return
        slow = regex_timeout.slow_rule((*self.axes, *self.unchecked), tuple(paths))
        if slow is not None:
            raise UserError(
                f"Layout {self.name}: rule '{slow}' takes too long to match. Simplify it: a repeat inside a "
                "repeat, as in (.*)*, or many in a row, tries every way to split a path."
            )

    def layout_map(self, mesh: keras.distribution.DeviceMesh) -> keras.distribution.LayoutMap:
        """The rules on `mesh`. One of our axes that the mesh leaves out has size 1."""
        known = list(dict.fromkeys([*mesh.axis_names, *MESH_AXES]))
        result = keras.distribution.LayoutMap(mesh)
        for pattern, axes in self.axes.items():
            for axis in axes:
                if axis is not None and axis not in known:
                    raise UnknownAxis(self, pattern, axis, known)
            result[pattern] = tuple(axis if axis in mesh.axis_names else None for axis in axes)
        return result


class UnknownAxis(UserError):
    """Keeps the rule, so that a caller who knows the variables can name the ones that it is for."""

    def __init__(self, rules: Rules, pattern: str, axis: str, known: Sequence[str]) -> None:
        hint = suggest(axis, known)
        if axis in ("None", "null"):
            hint = f"Write {rules.null}, without quotes, for a dimension that is not split."
        super().__init__(f"Layout {rules.name}: rule '{pattern}' names the unknown axis '{axis}'. {hint}")
        self.pattern = pattern


def read_rules(layout: LayoutSource) -> Rules:
    """The rules of a shipped layout, a YAML file or a mapping."""
    if isinstance(layout, Mapping):
        return _checked(_FROM_PYTHON, layout, adapt=False)
    if isinstance(layout, InlineRules):
        if layout.origin is None and spelling.is_command_line():
            return _checked("given inline", layout.mapping, adapt=False)
        rules = _checked(_FROM_PYTHON, layout.mapping, adapt=False)
        return dataclasses.replace(rules, name=layout.origin or rules.name)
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
            raise UserError(f"Layout {name} has the unknown key '{key}'. {_FORMAT_HINT}")
    if content.get("version", 1) not in (1, "1"):
        raise UserError(f"Layout {name} has a format version that is not 1. Upgrade tpu-tune to read it.")
    base = Rules(name, {})
    if (parent := content.get("extends")) is not None:
        if str(parent) not in shipped:
            raise UserError(f"Layout {name} extends '{parent}', which is not one of: {', '.join(shipped)}.")
        base = read_rules(parent)
    own = content.get("rules", {} if parent else None)
    unchecked = content.get("unchecked", {})
    if not (isinstance(own, dict) and isinstance(unchecked, dict)):
        raise UserError(f"Layout {name} has no rules. {_FORMAT_HINT}")
    adapt = content.get("adapt", base.adapt)
    if not isinstance(adapt, bool):
        raise UserError(f"Layout {name}: 'adapt' must be true or false.")
    rules = _checked(name, {**base.axes, **own}, adapt)
    inherited = {pattern: axes for pattern, axes in base.unchecked.items() if pattern not in own}
    unchecked = _checked(name, inherited | unchecked, adapt).axes
    return dataclasses.replace(rules, shipped=name in shipped, unchecked=unchecked)


def _checked(name: str, rules: Mapping[Any, Any], adapt: bool) -> Rules:
    for pattern, axes in rules.items():
        where = f"Layout {name}: rule '{pattern}'"
        if not isinstance(pattern, str):
            raise UserError(f"{where} is not a valid regex, since it is not text. Put it in quotes.")
        if len(pattern) > _LONGEST_RULE:
            raise UserError(
                f"Layout {name}: rule {brief(pattern)} is over {_LONGEST_RULE:,} characters long. Split it."
            )
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(f"{where} is not a valid regex: {error}. Correct it.") from None
        if not isinstance(axes, list | tuple) or not all(a is None or isinstance(a, str) for a in axes):
            example = "['model', None]" if name == _FROM_PYTHON else "[model, null]"
            raise UserError(
                f"{where} has the axes {brief(axes)}. Give a list with an entry for each dimension, such as "
                f"{example}, which splits only the first."
            )
    as_tuples = {pattern: tuple(axes) for pattern, axes in rules.items()}
    return Rules(name, as_tuples, adapt, is_mapping=name == _FROM_PYTHON)

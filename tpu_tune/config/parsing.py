"""Turns flags, YAML keys and Python keywords into checked settings."""

import dataclasses
import math
import numbers
import operator
import os
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from tpu_tune.config.fields import properties_of
from tpu_tune.config.mesh_shape import MESH_AXES, MeshShape, every_axis, listed_axes, mesh_text
from tpu_tune.config.settings import REQUIRED_AXIS
from tpu_tune.config.values import Duration, Simulation, Sources, Step
from tpu_tune.console import spelling
from tpu_tune.errors import UserError, brief, suggest
from tpu_tune.storage.files import read_yaml, user_path

Settings = TypeVar("Settings")
PathLike = str | os.PathLike[str]

RUN_RECORD_KEYS = ("format_version", "record")
"""Keys of a run's config.yaml that are not settings. With them set aside, that file is a config too."""

_LIMITS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt, "at_most": operator.le}
_MOST_SIMULATED = 1024


class _NotText(ValueError):
    pass


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(kind: type[Settings], given: Mapping[str, Any], config: PathLike | None = None) -> Settings:
    """Settings of `kind` from a YAML file and from `given`, which wins."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    if config is not None:
        stored = read_yaml(user_path(config))
        overruled = {properties_of(field).overrides for name, field in fields.items() if given.get(name)}
        if "record" in stored and (mesh := given.get("mesh")):
            is_other = _checked(fields, {"mesh": mesh}, "")["mesh"] != stored.get("mesh")
            overruled |= set(
                REQUIRED_AXIS if is_other else ()
            )  # A run's own choices were for the mesh that it had.
        stored = {k: v for k, v in stored.items() if k not in RUN_RECORD_KEYS and k not in overruled}
        values.update(_checked(fields, stored, f" in {config}"))
    values.update(_checked(fields, given, ""))
    missing = [flag(n) for n, f in fields.items() if f.default is dataclasses.MISSING and n not in values]
    if missing:
        fix = "See --help for what each takes." if spelling.is_the_command() else "Give each as a keyword."
        raise UserError(f"Missing {' and '.join(missing)}. {fix}")
    return kind(**values)


def plain_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`."""
    for union in (Step, Simulation):
        if field.type == union | None:
            return union
    if typing.get_origin(field.type) in (typing.Union, types.UnionType):
        return typing.get_args(field.type)[0]
    return field.type


def _checked(
    fields: Mapping[str, dataclasses.Field[Any]], raw: Mapping[str, Any], where: str
) -> dict[str, Any]:
    values = {}
    for name, value in raw.items():
        if name not in fields:
            raise UserError(f"Unknown setting '{name}'{where}. {suggest(name, fields)}")
        if value is None:
            continue
        try:
            values[name] = _convert(value, plain_type(fields[name]))
            for limit, holds in _LIMITS.items():
                bound = getattr(properties_of(fields[name]), limit)
                if bound is not None and not holds(values[name], bound):
                    raise ValueError(f"It must be {limit.replace('_', ' ')} {bound}.")
        except ValueError as error:
            label = f"'{name}'{where}" if where else flag(name)
            fix = " In YAML, put it in quotes." if where and isinstance(error, _NotText) else ""
            raise UserError(f"Bad value {brief(value)} for {label}. {error}{fix}") from None
    return values


def _convert(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        if not isinstance(value, str) or value not in typing.get_args(kind):
            raise ValueError(f"Choose from: {', '.join(typing.get_args(kind))}.")
        return value
    if kind == MeshShape:
        return _mesh(value)
    if kind == Step:
        if value != "best" and not (re.fullmatch("[0-9]+", str(value)) and int(value) >= 1):
            raise ValueError("It must be a step, from 1, or best.")
        return value if value == "best" else int(value)
    if kind == Simulation:
        return _simulation(value)
    if kind is Duration:
        if not re.fullmatch(r"(\d+(\.\d+)?[dhms])+", str(value)):
            raise ValueError("Write it with its units, such as 8h, 90m or 1h30m.")
        return Duration(value)
    if kind is Sources:
        if not (sources := value if isinstance(value, list | tuple) else [value]):
            raise ValueError("It must name some data.")
        return Sources(_convert(source, str) for source in sources)
    if kind == tuple[float, ...]:
        shares = value.split(",") if isinstance(value, str) else value
        if not isinstance(shares, list | tuple) or not all(_number(share, float) > 0 for share in shares):
            raise ValueError("It must be a list of numbers above 0, such as 0.8,0.2.")
        return tuple(_number(share, float) for share in shares)
    if kind == tuple[str, ...]:
        names = value.split(",") if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not names or not all(isinstance(n, str) for n in names):
            raise ValueError("It must be a list of names, such as query,value.")
        return tuple(name.strip() for name in names)
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("It must be true or false.")
        return value
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise _NotText("It must be text.")
        if not (text := os.fspath(value)):
            raise ValueError("It must not be empty.")
        spelling.keep(text)
        return text
    return _number(value, kind)


def _number(value: Any, kind: type) -> int | float:
    wanted = "a whole number" if kind is int else "a number"
    try:
        # Text is accepted because YAML reads 1e-4 as text.
        number = float(value) if isinstance(value, str | numbers.Real) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(f"It must be {wanted}.")
    return kind(number)


def _simulation(value: Any) -> Simulation:
    """Whether there is such a slice is checked with the devices."""
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return value.strip().lower()
    if not 1 <= (count := _number(value, int)) <= _MOST_SIMULATED:
        raise ValueError(f"It must be from 1 to {_MOST_SIMULATED}, or a slice such as v5e-8.")
    return int(count)


def _mesh(value: Any) -> MeshShape:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, str) and re.fullmatch(r"[^=,]+=[^=,]+(,[^=,]+=[^=,]+)*", value):
        pairs = [tuple(part.strip() for part in pair.split("=")) for pair in value.split(",")]
    else:
        raise ValueError("Write it as axis=size pairs, such as fsdp=2,model=4.")
    shape: MeshShape = {}
    for axis, size in pairs:
        if axis not in MESH_AXES:
            raise ValueError(f"There is no mesh axis '{axis}'. {suggest(axis, MESH_AXES)}")
        if axis in shape:
            raise ValueError(f"The axis '{axis}' appears twice.")
        shape[axis] = int(_number(size, int))
        if shape[axis] < 1:
            raise ValueError(f"The size of '{axis}' must be at least 1.")
    return listed_axes(every_axis(shape))


def flag_value(value: Any) -> str:
    """A setting's value as its flag takes it."""
    if isinstance(value, Mapping):
        return mesh_text(value)
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The words of a command line that gives these settings."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            for one in value if isinstance(value, Sources) else [value]:
                words += [flag(name), flag_value(one)]
    return words


def as_config(settings: Any) -> dict[str, Any]:
    """The settings as a YAML file holds them."""

    def plain(value: Any) -> Any:
        if isinstance(value, Sources):
            return value[0] if len(value) == 1 else list(value)
        return str(value) if isinstance(value, Duration) else value

    return {name: plain(value) for name, value in dataclasses.asdict(settings).items()}

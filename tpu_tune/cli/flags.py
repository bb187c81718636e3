"""Gives a command one flag for each field of its settings."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tpu_tune.config.fields import properties_of
from tpu_tune.config.mesh_shape import MeshShape
from tpu_tune.config.parsing import plain_type
from tpu_tune.config.values import Duration, Simulation, Sources, Step

Command = Callable[..., None]
Json = Annotated[bool, Parameter(name="--json", negative="", help="Print one JSON object on stdout.")]

_SECTIONS = {
    "main": Group("Main settings", sort_key=1),
    "data": Group("Reading the data", sort_key=2),
    "more": Group("More settings", sort_key=3),
    "devices": Group("Devices and parallelism", sort_key=4),
}
_ALL = Group("Settings", sort_key=1)


class _Unvalidated:
    """Once pydantic is imported, cyclopts validates with it and refuses a default of None.

    `| None` is no way out: cyclopts would then read the text "none" as None.
    """

    def __get_pydantic_core_schema__(self, *_: Any) -> dict[str, str]:
        return {"type": "any"}


def flags_from(*settings: Any, positional: str | None = None) -> Callable[[Command], Command]:
    """Replaces the command's `**given`, which then receives only the flags that were typed."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        fields = sorted(
            (field for kind in settings for field in dataclasses.fields(kind) if field.name != positional),
            key=lambda field: field.default is not dataclasses.MISSING,
        )
        parameters = sorted(
            [*(_parameter(field, is_long=len(fields) > 30) for field in fields), *own],
            key=lambda parameter: parameter.kind,
        )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(field: dataclasses.Field[Any], is_long: bool) -> inspect.Parameter:
    kind = plain_type(field)
    kind = (
        str if kind in (MeshShape, Step, Simulation, Duration, tuple[str, ...], tuple[float, ...]) else kind
    )
    several: dict[str, Any] = {"negative": "", "json_list": False} if kind is Sources else {}
    kind = list[str] if several else kind
    # A required setting may come from a config file instead, so `parse` is what insists on it.
    default = None if field.default is dataclasses.MISSING else field.default
    properties = properties_of(field)
    group = _SECTIONS[properties.group] if is_long else _ALL
    details = Parameter(
        help=properties.help, group=group, allow_leading_hyphen=properties.is_free_text, **several
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, details, _Unvalidated()],
    )

"""Gives a command one flag for each field of its settings."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Parameter

from tpu_tune.parsing import plain_type
from tpu_tune.settings import Duration, MeshShape, Sources, Step

Command = Callable[..., None]
Json = Annotated[bool, Parameter(name="--json", negative="", help="Print one JSON object on stdout.")]


def flags_from(*settings: Any, positional: str | None = None) -> Callable[[Command], Command]:
    """Replaces the command's `**given`, which then receives only the flags that were typed."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        fields = sorted(
            (field for kind in settings for field in dataclasses.fields(kind) if field.name != positional),
            key=lambda field: field.default is not dataclasses.MISSING,
        )
        parameters = sorted([*map(_parameter, fields), *own], key=lambda parameter: parameter.kind)
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind = plain_type(field)
    kind = str if kind in (MeshShape, Step, Duration, tuple[str, ...], tuple[float, ...]) else kind
    several: dict[str, Any] = {"negative": "", "json_list": False} if kind is Sources else {}
    kind = list[str] if several else kind
    # A required setting may come from a config file instead, so `parse` is what insists on it.
    default = None if field.default is dataclasses.MISSING else field.default
    is_free_text = field.name in ("prompt", "prompt_template", "system")
    details = Parameter(help=field.metadata["help"], allow_leading_hyphen=is_free_text, **several)
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, details]
    )

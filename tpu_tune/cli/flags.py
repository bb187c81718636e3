"""Gives a command one flag for each field of its settings."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tpu_tune.config.parsing import OF_AN_AXIS, plain_type
from tpu_tune.config.settings import (
    BatchSettings,
    Duration,
    HostSettings,
    MeshShape,
    Simulation,
    Sources,
    Step,
)

Command = Callable[..., None]
Json = Annotated[bool, Parameter(name="--json", negative="", help="Print one JSON object on stdout.")]

# The sections of a long --help.
_MAIN = (
    *("model", "data", "output", "tpu", "method", "lora_rank", "steps", "epochs", "learning_rate"),
    *("seq_len", "batch_size", "eval_data", "eval_split", "max_time", "tpu_name", "zone"),
)
_DEVICES = ("device", "simulate", "mesh", "layout", "microbatch_size", "recompute", *OF_AN_AXIS)
_GROUPS = (
    (Group("Main settings", sort_key=1), _MAIN),
    (Group("Reading the data", sort_key=2), ("data_weights", *BatchSettings.__dataclass_fields__)),
    (Group("Devices and hosts", sort_key=4), (*_DEVICES, *HostSettings.__dataclass_fields__)),
)
_OTHERS = Group("More settings", sort_key=3)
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
    is_free_text = field.name in ("prompt", "prompt_template", "system")
    group = next((group for group, names in _GROUPS if field.name in names), _OTHERS) if is_long else _ALL
    details = Parameter(
        help=field.metadata["help"], group=group, allow_leading_hyphen=is_free_text, **several
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, details, _Unvalidated()],
    )

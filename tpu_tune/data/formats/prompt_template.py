"""`--prompt-template`: makes a prompt from several columns, as in '{title}: {body}'."""

import functools
import string
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_tune.data.readers.rows import find_name, listed
from tpu_tune.errors import UserError


def template_fields(template: str) -> list[str]:
    """The columns that `template` names, each once."""
    if not (fields := list(dict.fromkeys(field for _, field in _pieces(template) if field))):
        raise UserError("--prompt-template names no column. Write it like '{title}: {body}'.")
    return fields


def fill_template(template: str, cells: dict[str, str]) -> str:
    return "".join(text + (cells[field] if field else "") for text, field in _pieces(template))


def templated_prompt(prompt: Any, template: str | None) -> Any:
    """Fills `template` from a dict, or from a text if it has one field. Other prompts stay as they are."""
    fields = template_fields(template) if template else []
    if isinstance(prompt, Mapping):
        if not template:
            raise UserError("A prompt that is a dict needs a prompt_template, which this model lacks.")
        if not all(find_name(field, prompt) for field in fields):
            raise UserError(f"A prompt that is a dict needs the keys {listed(fields)}.")
        return fill_template(template, {field: str(prompt[find_name(field, prompt)]) for field in fields})
    if template and len(fields) == 1 and isinstance(prompt, str):
        return fill_template(template, {fields[0]: prompt})
    return prompt


@functools.cache
def _pieces(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the field after it. A field is a column's name, never format syntax."""

    def pieces() -> Iterator[tuple[str, str | None]]:
        for text, field, spec, conversion in string.Formatter().parse(template):
            if field == "" or spec or conversion:
                raise ValueError("braces must hold a column's name and nothing else")
            yield text, field

    try:
        return list(pieces())
    except ValueError as error:
        raise UserError(f"Bad --prompt-template: {error}. Write {{{{ and }}}} for plain braces.") from None

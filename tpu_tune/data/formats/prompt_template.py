"""`--prompt-template`: makes a prompt from several columns, as in '{title}: {body}'."""

import functools
import string
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_tune.data.readers.rows import listed, own_spelling
from tpu_tune.errors import UserError


def template_fields(template: str) -> list[str]:
    if not (fields := list(dict.fromkeys(field for _, field in _pieces(template) if field))):
        raise UserError("--prompt-template names no column. Write it like '{title}: {body}'.")
    return fields


def filled(template: str, cells: dict[str, str]) -> str:
    return "".join(text + (cells[field] if field else "") for text, field in _pieces(template))


def templated_prompt(prompt: Any, template: str | None) -> Any:
    """A dict fills the template's fields. So does a text, if there is just one."""
    fields = template_fields(template) if template else []
    if isinstance(prompt, Mapping):
        if not template or not all(own_spelling(field, prompt) for field in fields):
            wanted = f"the keys {listed(fields)}" if template else "a prompt_template, which this model lacks"
            raise UserError(f"A prompt that is a dict needs {wanted}.")
        return filled(template, {field: str(prompt[own_spelling(field, prompt)]) for field in fields})
    return (
        filled(template, {fields[0]: prompt})
        if template and len(fields) == 1 and isinstance(prompt, str)
        else prompt
    )


@functools.cache
def _pieces(template: str) -> list[tuple[str, str | None]]:
    """All that stands between braces is a column's name, and never Python's attribute or format syntax."""

    def pieces() -> Iterator[tuple[str, str | None]]:
        for text, field, spec, conversion in string.Formatter().parse(template):
            if field == "" or spec or conversion:
                raise ValueError("braces must hold a column's name and nothing else")
            yield text, field

    try:
        return list(pieces())
    except ValueError as error:
        raise UserError(f"Bad --prompt-template: {error}. Write {{{{ and }}}} for plain braces.") from None

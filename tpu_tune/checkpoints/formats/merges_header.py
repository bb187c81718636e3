"""Keeps what KerasHub has no place for in the first line of a preset's merges.txt.

KerasHub skips a line that starts with `#version:`, but holds it in memory and saves it again. So the chat
template and the tokenizer's own rules outlive `from_preset` and `save_to_preset`, which drop our other files.
"""

import json
from pathlib import Path
from typing import Any

from tpu_tune.data.chat import templates
from tpu_tune.errors import UserError
from tpu_tune.families.common.tokenizer_class import MERGES, ORIGINAL, VOCABULARY
from tpu_tune.storage.files import read_json, read_text

_START = "#version: 0.2 tpu-tune "


def read(preset: Path) -> dict[str, Any]:
    """Any of `chat_template`, `bos_token`, `eos_token`, and `original`: a tokenizer.json less its tokens."""
    file = preset / MERGES
    if not file.is_file():
        return {}
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        first = lines.readline()
    if not first.startswith(_START):
        return {}
    try:
        return dict(json.loads(first.removeprefix(_START)))
    except (ValueError, TypeError):
        raise UserError(f"The first line of {file} is damaged. Download or copy it again.") from None


def write(preset: Path, **tokens: str | None) -> None:
    """Notes `tokens`, and the preset's template and original tokenizer as its files have them now."""
    if not (preset / MERGES).is_file():
        return
    header = read(preset) | tokens
    if (preset / templates.FILE).is_file():
        header["chat_template"] = read_text(preset / templates.FILE)
    if (preset / ORIGINAL).is_file():
        original = read_json(preset / ORIGINAL)
        header["original"] = original | {"model": original["model"] | {"vocab": {}, "merges": []}}
    if header:
        lines = [line for line in read_text(preset / MERGES).split("\n") if not line.startswith(_START)]
        (preset / MERGES).write_text("\n".join([_START + json.dumps(header), *lines]), encoding="utf-8")


def merges(preset: Path) -> list[tuple[str, ...]]:
    lines = read_text(preset / MERGES).split("\n")
    return [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version:")]


def original(preset: Path) -> str | None:
    """The text of the Hugging Face tokenizer that the preset was exported from, if it was."""
    if (preset / ORIGINAL).is_file():
        return read_text(preset / ORIGINAL)
    rules = read(preset).get("original")
    if not (isinstance(rules, dict) and isinstance(rules.get("model"), dict)):
        return None
    tokens = {"vocab": read_json(preset / VOCABULARY), "merges": merges(preset)}
    return json.dumps(rules | {"model": rules["model"] | tokens})


def chat_template(preset: Path) -> str | None:
    """A file in the preset wins."""
    if (preset / templates.FILE).is_file():
        return read_text(preset / templates.FILE)
    template = read(preset).get("chat_template")
    return template if isinstance(template, str) else None

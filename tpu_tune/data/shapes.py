"""Recognizes what a file's rows are, and reads each as text, a chat or token ids."""

from dataclasses import dataclass
from typing import Any, Literal

from tpu_tune.data.rows import Row
from tpu_tune.errors import UserError
from tpu_tune.settings import BatchSettings

NO_LOSS = -100
Message = dict[str, str]

_PAIRS = (("prompt", "response"), ("prompt", "completion"))
_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Shape:
    kind: Literal["text", "prompt and response", "messages", "input_ids"]
    columns: tuple[str, ...]

    @property
    def is_chat(self) -> bool:
        return self.kind in ("prompt and response", "messages")


def detect_shape(row: Row, settings: BatchSettings) -> Shape:
    """The shape that the column settings name, or else the only one that `row` has."""
    pair = (settings.prompt_column, settings.response_column)
    if settings.text_column and any(pair):
        raise UserError("Give --text-column, or --prompt-column with --response-column, but not both.")
    if settings.text_column:
        return Shape("text", (settings.text_column,))
    if pair[0] and pair[1]:
        return Shape("prompt and response", (pair[0], pair[1]))
    if any(pair):
        raise UserError("--prompt-column and --response-column go together. Give both.")
    if row.column("input_ids"):
        return Shape("input_ids", ("input_ids", "labels") if row.column("labels") else ("input_ids",))
    if row.column("messages"):
        return Shape("messages", ("messages",))
    known = [Shape("text", ("text",)), *(Shape("prompt and response", names) for names in _PAIRS)]
    found = [shape for shape in known if all(map(row.column, shape.columns))]
    if len(found) != 1:
        raise UserError(
            f"Cannot tell what to train on in {row.path}, whose columns are: {', '.join(row.cells)}. "
            "Name them with --prompt-column and --response-column, or with --text-column."
        )
    return found[0]


def read_chat(row: Row, shape: Shape) -> list[Message]:
    """The row's turns, after the one in its `system` column if it has any."""
    has_system = (
        row.column("system")
        and row.cell("system")
        and row.column("system") not in map(row.column, shape.columns)
    )
    return ([{"role": "system", "content": row.text("system")}] if has_system else []) + _turns(row, shape)


def _turns(row: Row, shape: Shape) -> list[Message]:
    if shape.kind == "prompt and response":
        prompt, response = map(row.text, shape.columns)
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    messages = row.cell("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise row.error('\'messages\' must be a JSON list of {"role": ..., "content": ...} objects.')
    if row.cells.get("tools"):
        raise row.error("tpu-tune cannot train on 'tools'. Remove them, or give the row as input_ids.")
    return [_message(row, message) for message in messages]


def _message(row: Row, message: dict[str, Any]) -> Message:
    for key, value in message.items():
        if key not in ("role", "content") and value is not None:
            raise row.error(
                f"a message has '{key}', which would be left out. Keep only role and content, or give the "
                "row as input_ids."
            )
    role = row.as_text(message.get("role"), "a message's role").strip().lower()
    if role not in _ROLES:
        raise row.error(f"the role '{role}' is not one of: {', '.join(_ROLES)}.")
    return {"role": role, "content": row.as_text(message.get("content"), "a message's content")}


def read_ids(row: Row, shape: Shape, vocab: int) -> tuple[list[int], list[int]]:
    """Ids and unshifted labels. Positions that an `attention_mask` marks as padding are left out."""
    for name in ("completion_mask", "assistant_masks"):
        if row.column(name) and not row.column("labels"):
            raise row.error(f"'{name}' would be ignored. Give 'labels' instead, with -100 for no loss.")
    ids = _integers(row, "input_ids")
    labelled = "labels" in shape.columns or row.column("labels")
    labels = _integers(row, "labels") if labelled else ids
    mask = _integers(row, "attention_mask") if row.column("attention_mask") else [1] * len(ids)
    for name, values in (("labels", labels), ("attention_mask", mask)):
        if len(values) != len(ids):
            raise row.error(
                f"{len(ids)} input_ids but {len(values)} {name}. Give one for each id, unshifted."
            )
    for value in (*ids, *(label for label in labels if label != NO_LOSS)):
        if not 0 <= value < vocab:
            raise row.error(
                f"the id {value} is outside the model's vocabulary of {vocab}. Use its tokenizer."
            )
    real = [index for index, is_real in enumerate(mask) if is_real]
    return [ids[index] for index in real], [labels[index] for index in real]


def _integers(row: Row, name: str) -> list[int]:
    values = row.cell(name)
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise row.error(f"'{name}' must be a JSON list of whole numbers.")
    return values

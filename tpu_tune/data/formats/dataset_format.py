"""Recognizes what a source's rows are: text, a prompt and its response, a chat, or token ids."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tpu_tune.config.settings import ColumnSettings
from tpu_tune.data.formats.prompt_template import template_fields
from tpu_tune.data.readers.rows import Row, listed, own_spelling, plain_name
from tpu_tune.errors import UserError

NO_LOSS = -100

_TEXTS = ("text", "content", "code")
PROMPTS = ("prompt", "prompts", "question", "query", "problem", "input", "inputs", "user")
_RESPONSES = (
    "response",
    "responses",
    "completion",
    "answer",
    "output",
    "solution",
    "target",
    "targets",
    "assistant",
)
_CHATS = ("messages", "conversations", "conversation")
ALPACA_EXTRAS = ("input", "context")
CONTEXTS = ("context", "passage")
SYSTEMS = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions", "toolconfig")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"(role|from|content|value)"')
_ROLE_IN_JSON = re.compile(r'"(?:role|from)":\s*"(?:system|user|human|assistant|gpt)"')


@dataclass(frozen=True)
class DatasetFormat:
    kind: Literal["text", "prompt and response", "Alpaca", "messages", "ShareGPT", "input_ids"]
    columns: tuple[str, ...]
    """With a prompt, the response's comes last."""
    prompt_template: str | None = None
    is_named: bool = False
    """Whether the user named the column that is trained."""

    @property
    def is_chat(self) -> bool:
        return self.kind not in ("text", "input_ids")

    def unused(self, row: Row) -> list[str]:
        used = {*map(plain_name, self.columns), *self._optional, ""}
        return [name for name in row.cells if plain_name(name) not in used]

    def also_used(self, row: Row) -> list[str]:
        """The optional columns of a chat that `row` has."""
        optional = (name for name in self._optional if self.is_chat and name not in self.columns)
        return list(filter(None, map(row.column, optional)))

    @property
    def _optional(self) -> tuple[str, ...]:
        if not self.is_chat:
            return ("path",) if self.kind == "text" else ("labels", "attention_mask")
        return (*SYSTEMS, *TOOLS, "history", *ALPACA_EXTRAS * (self.kind == "Alpaca"))

    def __str__(self) -> str:
        return f"{self.kind} ({', '.join(self.columns)})"


def holds_chat(cell: object) -> bool:
    """Whether it is a list of messages, or a lone one. A table holds either as JSON text."""
    if isinstance(cell, str):
        return bool(_JSON_START.match(cell) and _ROLE_IN_JSON.search(cell))
    if isinstance(cell, dict):
        return any(own_spelling(key, cell) for key in ("role", "from"))
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def named_columns(settings: ColumnSettings) -> list[str]:
    """The columns that the settings ask for."""
    s = settings
    fields = template_fields(s.prompt_template) if s.prompt_template else []
    return [*fields, *filter(None, (s.text_column, s.prompt_column, s.response_column))]


def has_columns(names: Collection[str], settings: ColumnSettings) -> bool:
    return all(own_spelling(column, names) for column in named_columns(settings))


def is_header(settings: ColumnSettings, names: Collection[str]) -> bool:
    return has_columns(names, settings) if named_columns(settings) else bool(_usual_formats(names))


def detect_format(row: Row, settings: ColumnSettings) -> DatasetFormat:
    """The shape that the column settings name, or else the only one that `row` has."""
    if not named_columns(settings):
        return _usual_format(row)
    is_named = bool(settings.text_column or settings.response_column)
    return dataclasses.replace(_named_format(row, settings), is_named=is_named)


def _named_format(row: Row, settings: ColumnSettings) -> DatasetFormat:
    s, named = settings, named_columns(settings)
    cells = [row.cell(column) for column in named]
    if len(named) == 1 and _is_whole_chat(cells[0]):
        return DatasetFormat("messages", (named[0],))
    if s.response_column and named == [s.response_column] and row.column("instruction"):
        return DatasetFormat("Alpaca", ("instruction", *filter(row.column, ALPACA_EXTRAS), s.response_column))
    if s.text_column:
        return DatasetFormat("text", (s.text_column,))
    others = [name for name in row.cells if not own_spelling(name, named)]
    if s.prompt_template:
        prompts = template_fields(s.prompt_template)
    else:
        usual = PROMPTS if any(own_spelling(name, others) for name in PROMPTS) else _CHATS
        prompts = [s.prompt_column or _the_one(row, others, usual, "--prompt-column")]
        if not s.prompt_column:
            require_no_context(row, prompts[0])
    response = s.response_column or _the_one(row, others, _RESPONSES, "--response-column")
    return DatasetFormat("prompt and response", (*prompts, response), s.prompt_template)


def _is_whole_chat(cell: object) -> bool:
    if isinstance(cell, str):
        return holds_chat(cell) and len(_ROLE_IN_JSON.findall(cell)) > 1
    return holds_chat(cell) and isinstance(cell, list) and len(cell) > 1


def _usual_format(row: Row) -> DatasetFormat:
    found = _usual_formats(row.cells)
    if len(found) != 1:
        raise UserError(
            f"Cannot tell what to train on in {row.file.label}, whose columns are: {listed(row.cells)}. "
            "Name them with --prompt-column and --response-column, or with --text-column."
        )
    if found[0].kind == "prompt and response":
        require_no_context(row, found[0].columns[0])
    turns = row.cell(found[0].columns[0]) if found[0].kind == "messages" else None
    if isinstance(turns, list) and turns and isinstance(turns[0], dict) and own_spelling("from", turns[0]):
        return DatasetFormat("ShareGPT", found[0].columns)
    return found[0]


def require_no_context(row: Row, prompt: str) -> None:
    """Answers that are trained without the text that they come from teach a model to make things up."""
    if context := next(filter(row.column, CONTEXTS), None):
        raise UserError(
            f"{row.file.label} has '{context}' beside '{prompt}', and its answers may depend on that. Give "
            f"--prompt-template '{{{context}}} {{{prompt}}}' to use both, or --prompt-column {prompt} to "
            "leave it out."
        )


def _usual_formats(names: Collection[str]) -> list[DatasetFormat]:
    def among(usual: tuple[str, ...]) -> list[str]:
        return [name for name in usual if own_spelling(name, names)]

    if ids := among(("input_ids",)):
        return [DatasetFormat("input_ids", (*ids, *among(("labels",))))]
    if chats := among(_CHATS):
        return [DatasetFormat("messages", (name,)) for name in chats]
    if among(("instruction",)) and among(_RESPONSES):  # Alpaca's own files also have these joined as `text`.
        return [DatasetFormat("Alpaca", ("instruction", *among(ALPACA_EXTRAS), r)) for r in among(_RESPONSES)]
    pairs = [DatasetFormat("prompt and response", (p, r)) for p in among(PROMPTS) for r in among(_RESPONSES)]
    texts = [DatasetFormat("text", (name,)) for name in among(_TEXTS)]
    return pairs + texts or [
        DatasetFormat("messages", (name,)) for name in among(("contents",))
    ]  # Gemini's chats.


def _the_one(row: Row, names: Collection[str], usual: tuple[str, ...], flag: str) -> str:
    found = [name for name in usual if own_spelling(name, names)]
    if len(found) != 1:
        raise UserError(f"{row.file.label} has the columns {listed(row.cells)}. Add {flag} to name one.")
    return found[0]

"""The passage beside a question. Training asks whether to use it, and cleaning always compares it."""

import dataclasses
import json

from tpu_tune.config.settings import ColumnSettings
from tpu_tune.data.readers.rows import Row, own_spelling, plain_name
from tpu_tune.data.shapes import ALPACA_EXTRAS, CONTEXTS, Shape, detect_shape, is_header


def shape_beside_context(row: Row, settings: ColumnSettings) -> Shape:
    """The shape that the other columns have, where they have one."""
    others = {name: cell for name, cell in row.cells.items() if plain_name(name) not in CONTEXTS}
    if is_header(settings, others):
        row = dataclasses.replace(row, cells=others)
    return detect_shape(row, settings)


def context_of(row: Row, shape: Shape) -> str:
    """What a chat's messages do not have already, with a line end after each column."""
    in_messages = shape.columns + (ALPACA_EXTRAS if shape.kind == "Alpaca" else ())
    context = ""
    for name in CONTEXTS:
        cell = row.optional(name)
        if cell and not own_spelling(name, in_messages):
            text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
            context += row.as_text(text, f"'{name}'") + "\n"
    return context

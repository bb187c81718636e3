"""The chat templates that ship with tpu-tune, for models whose files bring none."""

import re
from pathlib import Path

FILE = "chat_template.jinja"
TURN_ENDS = ("<end_of_turn>", "<|eot_id|>", "<|im_end|>")
PLAIN_MARKERS = ("llama2", "mistral")
"""These work with a vocabulary that spells their markers in several tokens."""

_FOLDER = Path(__file__).parent / "chat_templates"


def shipped(name: str) -> str:
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def markers(name: str) -> list[str]:
    """The tokens with which a template marks turns."""
    return list(dict.fromkeys(re.findall(r"<\|?[a-z_]+\|?>|\[/?INST\]", shipped(name))))

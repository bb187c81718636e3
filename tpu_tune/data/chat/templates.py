"""Chat templates as text: those that ship with tpu-tune, and what a run adds to one."""

import dataclasses
import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_tune.config.settings import ChatSettings
from tpu_tune.errors import UserError
from tpu_tune.storage.files import read_text, user_path

FILE = "chat_template.jinja"
TURN_ENDS = ("<end_of_turn>", "<|eot_id|>", "<|im_end|>", "<turn|>", "<|tool_response>")
PLAIN_MARKERS = ("llama2", "mistral")
"""The shipped templates whose turn markers need not be single tokens."""
CLOCK = "strftime_now"

_FOLDER = Path(__file__).parent / "chat_templates"
_MARKER = re.compile(r'<\|[a-z_"]+\|?>|<[a-z_]+\|>|<[a-z]+_of_turn>|\[/?INST\]')


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """How a model's prompts are written. A run records it, and an export's chat template includes it."""

    chat: bool | None = None
    """Whether prompts are chat messages. None leaves that to whether there is a template."""
    chat_template: str | None = None
    """Replaces the model's own template."""
    system: str | None = None
    """The system message for chats that have none."""
    prompt_template: str | None = None
    """Makes a prompt from columns. A chat template cannot hold this one."""
    template_date: str | None = None
    """The date that the template prints in place of today's."""
    answer_opening: str | None = None
    """What the template put before every trained answer, such as empty reasoning. Prompts end with it."""
    added_tokens: list[dict[str, Any]] | None = None
    """What the model's tokenizer has gained, each in the form of tokenizer.json's `added_tokens`."""

    def with_settings(self, settings: ChatSettings) -> "Prompting":
        """With the template and system message that `settings` give, and a date if it has none yet."""
        changed: dict[str, Any] = {"template_date": self.template_date or str(datetime.date.today())}
        if settings.system:
            changed |= {"system": settings.system, "chat": True}
        if settings.chat_template:
            changed |= {"chat_template": named(settings.chat_template), "chat": True}
            if changed["chat_template"] != self.chat_template:
                changed["answer_opening"] = None
        return dataclasses.replace(self, **changed)


def file_of(name: str) -> str:
    """Where transformers keeps a model's template of this name."""
    return FILE if name == "default" else f"additional_chat_templates/{name}.jinja"


def shipped(name: str) -> str:
    """The text of a template that ships with tpu-tune."""
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def named(name: str) -> str:
    """The text of the shipped template or the file that --chat-template names."""
    names = sorted(file.stem for file in _FOLDER.iterdir())
    if name in names:
        return shipped(name)
    if "{" in name or not user_path(name).is_file():
        raise UserError(f"--chat-template is neither a Jinja file nor one of: {', '.join(names)}.")
    return read_text(user_path(name))


def markers(name: str) -> list[str]:
    """The tokens with which a shipped template marks turns."""
    return list(dict.fromkeys(_MARKER.findall(shipped(name))))


def joined(named: Mapping[str, str]) -> str | None:
    """One template that chooses as transformers does: `tool_use` for a chat with tools, else `default`."""
    default, for_tools = named.get("default"), named.get("tool_use")
    if not (default and for_tools):
        return default or for_tools
    return f"{{% if tools %}}\n{_inner(for_tools)}{{% else %}}\n{_inner(default)}{{% endif %}}"


def with_system_and_date(template: str, prompting: Prompting) -> str:
    """`template`, with the run's date pinned and its system message as the default."""
    if prompting.template_date:
        day = datetime.date.fromisoformat(prompting.template_date)
        call = rf"""{CLOCK}\(\s*(["'])([^"']*)\1\s*\)"""
        template = re.sub(call, lambda found: _literal(day.strftime(found[2])), template)
        template = re.sub(rf"{CLOCK} is defined", "true", template)
        if CLOCK in template:
            raise UserError(
                f"The chat template's date cannot be pinned. Copy the template, give {CLOCK} its format in "
                "quotes, and pass that file as --chat-template."
            )
    if prompting.system:
        system = f"[{{'role': 'system', 'content': {_literal(prompting.system)}}}]"
        return (
            f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {system} + messages %}}"
            f"{{%- endif %}}\n{template}"
        )
    return template


def with_opening(template: str, opening: str | None) -> str:
    """`template`, with `opening` after its generation prompt unless the caller sets `enable_thinking`."""
    if not opening:
        return template
    condition = "add_generation_prompt and enable_thinking is undefined"
    return f"{_inner(template)}{{% if {condition} %}}{{{{- {_literal(opening)} }}}}{{%- endif %}}"


def _inner(template: str) -> str:
    """`template` without its last line end, which Jinja drops only at the very end of a template."""
    return template.removesuffix("\n").removesuffix("\r")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

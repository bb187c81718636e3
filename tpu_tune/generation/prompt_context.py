"""Gives prompts a system message and tools, where they have none of their own."""

import json
from collections.abc import Sequence
from typing import Any

from tpu_tune.data.chat import dialects
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.prompts import Prompt, TokenIds
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.data.tokenization.tokenizer import import_transformers
from tpu_tune.errors import UserError, brief
from tpu_tune.storage.files import read_text, require_file, user_path

Tools = list[dict[str, Any]]


def with_context(
    prompts: Sequence[Prompt], system: Any, tools: Tools | None, template: str | None
) -> list[Prompt]:
    """A lone question becomes a chat, through any prompt `template`."""
    if system is None and not tools:
        return list(prompts)
    if not isinstance(system, str | None) or system == "":
        raise UserError(f"system must be a message's text, and not {brief(system)}.")
    return [prompt._replace(asked=_as_chat(prompt, system, tools, template)) for prompt in prompts]


def _as_chat(prompt: Prompt, system: str | None, tools: Tools | None, template: str | None) -> Chat:
    chat = prompt.asked
    if isinstance(chat, TokenIds):
        raise UserError(f"{prompt.place} is token ids, which take no system message or tools. Drop those.")
    if not isinstance(chat, Chat):
        text = templated_prompt(chat, template)
        if not isinstance(text, str):
            raise UserError(f"{prompt.place} must be text, not {type(text).__name__}.")
        chat = Chat([{"role": "user", "content": text}])
    messages = chat.messages
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(messages, chat.tools or tools)


def tools_from_file(name: str) -> Tools:
    path = user_path(name)
    require_file(path)
    try:
        tools = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}. It must hold a list of tools' schemas.") from None
    return checked_tools(tools.get("tools", [tools]) if isinstance(tools, dict) else tools, str(path))


def checked_tools(tools: Any, label: str = "tools") -> Tools:
    """From JSON schemas, as rows have them, or from Python functions with type hints and a docstring."""
    fix = 'a list of functions, or of schemas such as {"type": "function", "function": {"name": ...}}'
    if not isinstance(tools, list | tuple) or not all(isinstance(t, dict) or callable(t) for t in tools):
        raise UserError(f"{label} must be {fix}.")
    schemas = dialects.tools_of([_schema_of(tool) if callable(tool) else tool for tool in tools])
    for schema in schemas:
        function = schema.get("function", schema)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{label} has a tool without a name: {brief(schema)}. It must be {fix}.")
    return schemas


def _schema_of(function: Any) -> dict[str, Any]:
    utils = import_transformers().utils
    try:
        return utils.get_json_schema(function)
    except (
        utils.DocstringParsingException,
        utils.TypeHintParsingException,
        TypeError,
        AttributeError,
    ) as error:
        raise UserError(
            f"Cannot describe the tool {brief(function)}: {error} Give it type hints, and a docstring "
            "with an 'Args:' section."
        ) from None

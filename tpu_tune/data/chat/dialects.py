"""Converts Gemini's, Bedrock's and Anthropic's messages and tools to OpenAI's, which chat templates take."""

import json
from typing import Any

from tpu_tune.data.readers.rows import Row, listed

_TEXT_TYPES = ("text", "input_text", "output_text")
_CALLS = ("functionCall", "function_call", "toolUse", "tool_use")
_RESULTS = ("functionResponse", "function_response", "toolResult", "tool_result")
_REASONING = ("thinking", "reasoningContent")


def from_parts(row: Row, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Converts a message whose content is a list of parts. Each tool result becomes its own message."""
    results, texts, reasoning, calls = [], [], [], []
    for part in fields["content"]:
        kind, body = _kind_and_body(part)
        if kind in _CALLS:
            calls.append(_call(body))
        elif kind in _RESULTS:
            results.append(_result(row, body))
        elif kind in _REASONING:
            reasoning.append(_reasoning_text(row, body))
        elif body.get("thought"):
            reasoning.append(text_of(row, part))
        else:
            texts.append(text_of(row, part))
    if results and not (texts or reasoning or calls):
        return results
    message = fields | {"content": "".join(texts)}
    for key, value in (("reasoning_content", "".join(reasoning)), ("tool_calls", calls)):
        if value and key in fields:
            raise row.error(f"a message has '{key}', and the same among its parts. Keep one.")
        if value:
            message[key] = value
    return [*results, message]


def text_of(row: Row, content: Any, what: str = "a part's text") -> str:
    """The text of a string, a part, a list of parts, or an object with `parts`."""
    if isinstance(content, list):
        return "".join(text_of(row, part) for part in content)
    if not isinstance(content, dict):
        return row.as_text(content, what)
    if "parts" in content:
        return text_of(row, content["parts"])
    kind, body = _kind_and_body(content)
    if kind not in _TEXT_TYPES:
        raise row.error(f"a message has a part of type '{kind}', and only text can be trained.")
    return row.as_text(body.get("text"), what)


def tools_of(tools: list[dict[str, Any]]) -> list[Any]:
    """Tool definitions in OpenAI's schema."""
    found = []
    for tool in tools:
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")
        if isinstance(declared, list):
            found += [{"type": "function", "function": function} for function in declared]
        elif isinstance(tool.get("toolSpec"), dict):
            function = dict(tool["toolSpec"])
            function["parameters"] = _unwrapped(function.pop("inputSchema", {}), "json")
            found.append({"type": "function", "function": function})
        else:
            found.append(tool)
    return found


def _kind_and_body(part: Any) -> tuple[str, dict[str, Any]]:
    """A part names its kind under `type`, or is an object with the kind as its key."""
    if not isinstance(part, dict):
        return "text", {"text": part}
    if "type" in part:
        return str(part["type"]), part
    for kind in (*_CALLS, *_RESULTS, *_REASONING):
        if isinstance(part.get(kind), dict):
            return kind, part[kind]
    others = [key for key, value in part.items() if value and key not in ("text", "thought")]
    holds_more = any(isinstance(part[key], dict) for key in others)
    is_text = not others or ("text" in part and not holds_more)
    kind = "text" if is_text else listed(others)
    return kind, part


def _call(body: dict[str, Any]) -> dict[str, Any]:
    arguments = body.get("args") or body.get("input") or body.get("arguments")
    return {"id": body.get("id") or body.get("toolUseId"), "name": body.get("name"), "arguments": arguments}


def _result(row: Row, body: dict[str, Any]) -> dict[str, Any]:
    content = [{"json": body["response"]}] if "response" in body else body.get("content", "")
    texts = []
    for part in content if isinstance(content, list) else [content]:
        is_json = isinstance(part, dict) and "json" in part
        texts.append(json.dumps(part["json"], ensure_ascii=False) if is_json else text_of(row, part))
    call = body.get("id") or body.get("toolUseId") or body.get("tool_use_id")
    return {
        "role": "tool",
        "content": "".join(texts),
        "name": body.get("name") or "",
        "tool_call_id": call or "",
    }


def _reasoning_text(row: Row, body: dict[str, Any]) -> str:
    reasoning = _unwrapped(_unwrapped(body, "reasoningText"), "text")
    return row.as_text(_unwrapped(reasoning, "thinking"), "the reasoning")


def _unwrapped(value: Any, key: str) -> Any:
    """`value[key]` if there is such a key, and otherwise `value`."""
    return value.get(key, value) if isinstance(value, dict) else value

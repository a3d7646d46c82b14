"""Parse message content that is a list of OpenAI, Anthropic, Gemini or Bedrock parts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from burnish.data.columns import format_value
from burnish.data.content import Message
from burnish.data.diagnostics import RowError
from burnish.data.tool_formats import get_first_value, read_call

Part = dict[str, Any]
# In Gemini and Bedrock, a part's key is its type. These other keys may appear in the same part.
_ANNOTATION_KEYS = {"thought", "thoughtSignature", "thought_signature", "cache_control"}
_MEDIA_KEYS = {"image", "video", "audio", "document", "inlineData", "fileData"}
_MEDIA_KEYS |= {"inline_data", "file_data", "executableCode", "codeExecutionResult"}


@dataclass
class MessageParts:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    # Tool results, which some vendors put in a user message.
    results: list[Message] = field(default_factory=list)


def read_parts(content: Any) -> MessageParts:
    """A list or object that does not consist of parts is structured output, serialized as JSON."""
    items = [content] if isinstance(content, dict) and content.get("type") == "text" else content
    if not (isinstance(items, list) and all(map(_get_part_type, items))):
        return MessageParts(format_value(content))
    parts = MessageParts()
    for item in items:
        part_type = str(_get_part_type(item))
        if not (read_part := _PART_READERS.get(part_type)):
            raise RowError(
                f"A message has a part of type {part_type!r:.40}. Only text, reasoning and tool "
                "parts can be used."
            )
        if item.get("train") is False or item.get("weight") == 0:
            raise RowError("A part of a message is masked. Only whole messages can be.")
        read_part(parts, item)
    return parts


def read_result_text(content: Any) -> str:
    """Return a tool result as text. A list that is not all text or JSON parts is serialized."""
    part_types = [*map(_get_part_type, content)] if isinstance(content, list) else [None]
    if all(part_type in _TEXT_TYPES for part_type in part_types):
        return read_parts(content).text
    if any(part_type in ("image", "image_url", "input_image") for part_type in part_types):
        raise RowError("A tool's result has an image. Burnish trains on text only.")
    return format_value(content)


def _get_part_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    if item.get("type"):
        return str(item["type"])
    keys = [key for key in item if item[key] is not None and key not in _ANNOTATION_KEYS]
    is_part = len(keys) == 1 and (keys[0] in _KEYED_PART_READERS or keys[0] in _MEDIA_KEYS)
    return keys[0] if is_part else None


def _read_text(parts: MessageParts, part: Part) -> None:
    text = format_value(get_first_value(part, ("text", "refusal", "json", "content", "value")))
    if part.get("thought"):
        parts.reasoning += text
    else:
        parts.text += text


def _read_reasoning(parts: MessageParts, part: Part) -> None:
    value = get_first_value(part, ("thinking", "text", "reasoning", "reasoningContent"))
    value = value or part.get("content") or part.get("summary")
    while isinstance(value, dict):  # Bedrock nests the text, and omits it if redacted.
        value = get_first_value(value, ("reasoningText", "text"))
    summaries = [[item] for item in value] if isinstance(value, list) else [value]
    parts.reasoning += "\n\n".join(read_parts(summary).text for summary in summaries)


def _get_payload(part: Part) -> Part:
    """Return the fields of `part`. A part without a `type` nests them under its type's key."""
    payload = part if part.get("type") else part[str(_get_part_type(part))]
    if not isinstance(payload, dict):
        raise RowError(f"A message's {_get_part_type(part)} part is not a JSON object.")
    return payload


def _read_call(parts: MessageParts, part: Part) -> None:
    parts.calls.append(read_call(_get_payload(part)))


def _read_result(parts: MessageParts, part: Part) -> None:
    payload = _get_payload(part)
    content = get_first_value(payload, ("content", "output", "response"))
    if "response" in payload and isinstance(content, dict) and content.keys() == {"output"}:
        content = content["output"]  # Gemini requires an object, and wraps other values in one.
    message = {"role": "tool", "content": read_result_text(content)}
    if call_id := get_first_value(payload, ("tool_use_id", "toolUseId", "call_id", "id")):
        message["tool_call_id"] = call_id
    if payload.get("name"):
        message["name"] = payload["name"]
    parts.results.append(message)


_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "json")
_KEYED_PART_READERS: dict[str, Callable[[MessageParts, Part], None]] = {
    **dict.fromkeys(["text", "json"], _read_text),
    "reasoningContent": _read_reasoning,
    **dict.fromkeys(["toolUse", "functionCall", "function_call"], _read_call),
    **dict.fromkeys(["toolResult", "functionResponse", "function_response"], _read_result),
    "cachePoint": lambda *_: None,
}
_PART_READERS = _KEYED_PART_READERS | {
    **dict.fromkeys([*_TEXT_TYPES, "refusal"], _read_text),
    **dict.fromkeys(["thinking", "reasoning"], _read_reasoning),
    **dict.fromkeys(["tool_use", "tool_call"], _read_call),
    **dict.fromkeys(["tool_result", "function_call_output"], _read_result),
    "redacted_thinking": lambda *_: None,  # The text is encrypted.
}

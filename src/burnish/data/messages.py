"""Convert messages from the common data formats to the format that chat templates expect."""

import re
from itertools import groupby
from typing import Any

from burnish.data.columns import parse_structured_value
from burnish.data.content import Message
from burnish.data.diagnostics import RowError
from burnish.data.message_parts import MessageParts, read_parts, read_result_text
from burnish.data.readers.row import MAX_MESSAGE_COUNT, normalize_name
from burnish.data.tool_formats import get_first_value, read_call

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "tool_response", "tool_result", "function_response"], "tool"),
    **dict.fromkeys(["observation", "function", "ipython", "environment"], "tool"),
}
_TEXT_ROLES = ("system", "user", "assistant")  # In the order of an exchange.
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Maps each key that can exclude a message from the loss to the value that excludes it.
_MASK_KEYS = dict.fromkeys(
    ["weight", "train", "training", "loss", "loss_mask", "loss_scale"], False
)
_MASK_KEYS["masked"] = True
_BOOLEANS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
# The implied roles of the item types in OpenAI's Responses API that have no `role` key.
ITEM_ROLES = {
    "function_call": "assistant",
    "reasoning": "assistant",
    "function_call_output": "user",
}
_THINK_BLOCK_PATTERN = re.compile(r"(?s)\s*<think>(.*?)</think>")


def parse_boolean(value: Any) -> bool | None:
    """Return None if `value` does not represent a boolean."""
    return _BOOLEANS.get(str(value).strip().lower())


def read_messages(value: Any, column: str) -> list[Message]:
    items = parse_structured_value(value, repr(column)) or []
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise RowError(f"{column!r} is not a list of messages, each with a role and content.")
    if len(items) > MAX_MESSAGE_COUNT:
        raise RowError(f"The chat is over the limit of {MAX_MESSAGE_COUNT:,} messages.")
    if all(map(_is_canonical, items)):
        return [*items]
    messages: list[Message] = []
    for item in items:
        for message in _read_item(item):
            if messages and _is_same_turn(messages[-1], message):
                messages[-1] = _merge_messages(messages[-1], message)
            else:
                messages.append(message)
    return _sort_tool_results(messages)


def is_trained(message: Message) -> bool:
    return (
        message["role"] == "assistant"
        and message.get("weight") != 0
        and bool(message["content"].strip() or "tool_calls" in message)
    )


def replace_reasoning(message: Message, reasoning: str) -> Message:
    """Set both reasoning keys, as templates read either. An empty `reasoning` removes them."""
    message = {key: value for key, value in message.items() if key not in _REASONING_KEYS}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    return message


def _is_canonical(item: dict[str, Any]) -> bool:
    is_text = isinstance(item.get("content"), str)
    return len(item) == 2 and is_text and item.get("role") in _TEXT_ROLES


def _read_item(item: dict[str, Any]) -> list[Message]:
    keys = {*map(normalize_name, item)}
    fields = {normalize_name(key): value for key, value in item.items() if value is not None}
    role_name = fields.pop("role", None) or fields.pop("from", None)
    if not role_name and (role_name := ITEM_ROLES.get(str(fields.get("type")))):
        mask_fields = {key: fields.pop(key) for key in _MASK_KEYS if key in fields}
        fields = mask_fields | {"content": [fields]}
    elif not role_name and fields and all(ROLES.get(key) in _TEXT_ROLES for key in fields):
        # The item is an exchange keyed by role, as in {"human": ..., "assistant": ...}.
        messages = []
        for key in sorted(fields, key=lambda name: _TEXT_ROLES.index(ROLES[name])):
            messages += _read_item({"role": key, "content": fields[key]})
        return messages
    elif keys.isdisjoint(_CONTENT_KEYS + _CALL_KEYS + _REASONING_KEYS) and role_name:
        raise RowError(f"A message has no content; its keys are {', '.join(item)}.")
    role_name = role_name or ("user" if "parts" in fields else None)  # Gemini's default role.
    if not (role := ROLES.get(normalize_name(str(role_name)))):
        problem = f"the unknown role {str(role_name)[:40]!r}" if role_name else "no role"
        if not role_name and "type" in fields:
            problem = f"the type {str(fields['type'])[:40]!r} and no role"
        raise RowError(f"A message has {problem}. Roles are system, user, assistant and tool.")
    return _build_messages(role, fields)


def _build_messages(role: str, fields: dict[str, Any]) -> list[Message]:
    content, calls = get_first_value(fields, _CONTENT_KEYS), get_first_value(fields, _CALL_KEYS)
    if role == "call":
        role, parts = "assistant", _read_call_text(content)
    elif role == "tool" and not ("parts" in fields or _has_result_parts(content)):
        parts = MessageParts(read_result_text(content))
    else:
        parts = read_parts(content)
    if calls := parse_structured_value(calls, "A tool call"):
        parts.calls += map(read_call, calls if isinstance(calls, list) else [calls])
    if parts.calls and role != "assistant":
        raise RowError(f"A {role} message has a tool call.")
    if parts.results and not (parts.text or parts.calls):
        return parts.results
    consumed_keys = {*_CONTENT_KEYS, *_CALL_KEYS, *_MASK_KEYS}
    message: Message = {"role": role, "content": parts.text}
    message |= {key: value for key, value in fields.items() if key not in consumed_keys}
    if "train_detail" in fields:
        raise RowError("A part of a message is masked by train_detail. Only whole messages can be.")
    if not fields.keys().isdisjoint(_MASK_KEYS):
        message["weight"] = 0 if _is_masked(fields) else 1
    if parts.calls:
        message["tool_calls"] = parts.calls
    reasoning = next(filter(None, map(fields.get, _REASONING_KEYS)), parts.reasoning)
    return [*parts.results, replace_reasoning(message, str(reasoning))]


def _has_result_parts(content: Any) -> bool:
    part = content[0] if isinstance(content, list) and content else None
    return isinstance(part, dict) and (part.get("type") == "tool_result" or "toolResult" in part)


def _read_call_text(content: Any) -> MessageParts:
    """LLaMA-Factory allows a <think> block before the calls, and <tool_call> tags around them."""
    parts, values = MessageParts(), [content]
    if isinstance(content, str) and content.lstrip().startswith("<"):
        if match := _THINK_BLOCK_PATTERN.match(content):
            parts.reasoning, content = match[1].strip(), content[match.end() :]
        values = re.findall(r"(?s)<tool_call>(.*?)</tool_call>", content) or [content]
    for value in values:
        if calls := parse_structured_value(value, "A tool call"):
            parts.calls += map(read_call, calls if isinstance(calls, list) else [calls])
    return parts


def _is_masked(fields: dict[str, Any]) -> bool:
    flags = {key: parse_boolean(fields[key]) for key in _MASK_KEYS if key in fields}
    for key, flag in flags.items():
        if flag is None:
            raise RowError(
                f"A message's {key} must be 0 or 1. To weight a row, add a weight column."
            )
    return any(flag == _MASK_KEYS[key] for key, flag in flags.items())


def _is_same_turn(previous: Message, message: Message) -> bool:
    """Some formats store a turn's reasoning, text and each tool call as separate messages."""
    if not previous["role"] == message["role"] == "assistant":
        return False
    is_reasoning_only = "thinking" in previous and not previous["content"]
    return is_reasoning_only or "tool_calls" in previous or "tool_calls" in message


def _merge_messages(previous: Message, message: Message) -> Message:
    def join_texts(key: str) -> str:
        return "\n\n".join(filter(None, (previous.get(key), message.get(key))))

    if {previous.get("weight"), message.get("weight")} == {0, 1}:
        raise RowError(
            "A turn's text and its calls are masked differently. Only whole turns can be."
        )
    merged = previous | message | {"content": join_texts("content")}
    if calls := [*previous.get("tool_calls", ()), *message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return replace_reasoning(merged, join_texts("thinking"))


def _sort_tool_results(messages: list[Message]) -> list[Message]:
    """Sort tool results into the order of their calls, since most templates omit the call IDs."""
    ordered: list[Message] = []
    for is_result, group_iterator in groupby(messages, lambda message: message["role"] == "tool"):
        group = [*group_iterator]
        calls = ordered[-1].get("tool_calls", ()) if ordered else ()
        call_ids = [call.get("id") for call in calls]
        if is_result and all(result.get("tool_call_id", "") in call_ids for result in group):
            group.sort(key=lambda result: call_ids.index(result["tool_call_id"]))
        ordered += group
    return ordered

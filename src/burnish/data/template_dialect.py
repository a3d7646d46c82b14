"""The format in which a chat template expects messages, tool calls and tool definitions."""

import re
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from burnish.data.columns import to_json
from burnish.data.content import Message

FunctionCall = dict[str, Any]  # A call's name and arguments.


class ToolConvention(NamedTuple):
    """How a model family passes tools to a template that does not read OpenAI's keys."""

    source_pattern: str  # A regular expression that matches the template's source.
    definitions_key: str | None = None  # The system message's key that holds the tools as JSON.
    format_calls: Callable[[list[FunctionCall]], str] | None = None
    calls_key: str = "content"
    result_role: str = "tool"


def _format_python_call(function: FunctionCall) -> str:
    arguments = (f"{name}={to_json(value)}" for name, value in function["arguments"].items())
    return f"{function['name']}({', '.join(arguments)})"


def _format_olmo_calls(functions: list[FunctionCall]) -> str:
    return "\n".join(map(_format_python_call, functions))


def _format_lfm_calls(functions: list[FunctionCall]) -> str:
    return f"<|tool_call_start|>[{', '.join(map(_format_python_call, functions))}]<|tool_call_end|>"


def _format_hermes_calls(functions: list[FunctionCall]) -> str:
    return "\n".join(f"<tool_call>\n{to_json(function)}\n</tool_call>" for function in functions)


# SmolLM3's call syntax is stated in its system prompt. OLMo 3's and LFM2's come from their other
# templates. Phi-4-mini's template defines no call syntax, so it accepts definitions but no calls.
TOOL_CONVENTIONS = [
    ToolConvention(
        "<function_calls>", "functions", _format_olmo_calls, "function_calls", "environment"
    ),
    ToolConvention("within <tool_call></tool_call> XML tags", None, _format_hermes_calls),
    ToolConvention("List of tools: ", None, _format_lfm_calls),
    ToolConvention(r"<\|tool\|>' \+ message\['tools'\]", "tools"),
]


class TemplateDialect(NamedTuple):
    needs_call_ids: bool = False  # Each call has an ID. Its result repeats the ID and the name.
    needs_null_content: bool = False  # A message with only calls has None as its content.
    needs_string_arguments: bool = False  # A call's arguments are a JSON string.
    needs_content_parts: bool = False  # Content is a list of typed parts.
    needs_short_ids: bool = False  # An ID must be nine letters or digits, as Mistral's are.
    convention: ToolConvention | None = None

    def format_messages(self, messages: list[Message], tools: Any = None) -> list[Message]:
        """Convert `messages` to this dialect. The message count and order do not change."""
        if not any(self):
            return messages
        call_numbers = count(1)
        formatted_messages: list[Message] = []
        pending_calls: list[dict[str, Any]] = []
        for message in map(dict, messages):
            calls = [
                self._format_call(call, next(call_numbers))
                for call in message.get("tool_calls", ())
            ]
            if calls:
                message["tool_calls"], pending_calls = calls, calls[::-1]
            elif self.needs_call_ids and message["role"] == "tool" and pending_calls:
                call = pending_calls.pop()
                if not self._is_valid_id(message.get("tool_call_id")):
                    message["tool_call_id"] = call["id"]
                message.setdefault("name", call["function"]["name"])
            if self.convention:
                _apply_convention(self.convention, message, None if formatted_messages else tools)
            if self.needs_null_content and calls and not message["content"]:
                message["content"] = None
            elif self.needs_content_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            formatted_messages.append(message)
        return formatted_messages

    def _is_valid_id(self, call_id: Any) -> bool:
        if self.needs_short_ids:
            return bool(re.fullmatch("[A-Za-z0-9]{9}", str(call_id)))
        return bool(call_id)

    def _format_call(self, call: dict[str, Any], call_number: int) -> dict[str, Any]:
        if self.needs_call_ids and not self._is_valid_id(call.get("id")):
            call = call | {"id": f"call{call_number:05}"}
        if self.needs_string_arguments:
            arguments = to_json(call["function"]["arguments"])
            call = call | {"function": call["function"] | {"arguments": arguments}}
        return call

    def add_system_message(self, messages: list[Message], tools: Any) -> list[Message]:
        """Prepend an empty system message if the convention needs one to hold `tools`."""
        needs_system_message = tools and self.convention and self.convention.definitions_key
        if needs_system_message and not (messages and messages[0]["role"] == "system"):
            return [{"role": "system", "content": ""}, *messages]
        return messages


def _apply_convention(convention: ToolConvention, message: Message, tools: Any) -> None:
    if tools and convention.definitions_key:
        message[convention.definitions_key] = to_json(tools)
    if message["role"] == "tool":
        message["role"] = convention.result_role
    if convention.format_calls and (calls := message.pop("tool_calls", None)):
        text = convention.format_calls([call["function"] for call in calls])
        parts = message.get(convention.calls_key), text
        separator = "\n" if text.startswith("<tool_call>") else ""
        message[convention.calls_key] = separator.join(filter(None, parts))

"""Convert each vendor's tool definitions and tool calls to OpenAI's chat format."""

from typing import Any

from burnish.data.columns import parse_structured_value
from burnish.data.content import Message
from burnish.data.diagnostics import RowError

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_ID_KEYS = ("call_id", "id", "toolUseId")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
# Keys that hold a list of tools (OpenAI, Bedrock, Gemini) or a single tool (Bedrock).
_WRAPPER_KEYS = ("tools", "functionDeclarations", "function_declarations", "toolSpec")


def get_first_value(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def read_call(raw_call: Any) -> dict[str, Any]:
    function = raw_call.get("function") or raw_call if isinstance(raw_call, dict) else None
    function = parse_structured_value(function, "A tool call")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("A tool call has no name.")
    raw_arguments = get_first_value(function, _ARGUMENT_KEYS)
    arguments = parse_structured_value(raw_arguments, "A call's arguments") or {}
    if not isinstance(arguments, dict):
        raise RowError("A call's arguments are not a JSON object.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    call_id = get_first_value(raw_call, _ID_KEYS)
    return {"id": call_id, **call} if call_id else call


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    return _flatten_tools(value, depth=0) or None


def _flatten_tools(value: Any, depth: int) -> list[dict[str, Any]]:
    value = parse_structured_value(value, "A tool" if depth else "'tools'")
    if not value:
        return []
    if isinstance(value, list):
        return [tool for item in value for tool in _flatten_tools(item, depth + 1)]
    if not isinstance(value, dict):
        raise RowError("'tools' is not a list of JSON objects.")
    if "name" not in value and (wrapped := get_first_value(value, _WRAPPER_KEYS)) is not None:
        return _flatten_tools(wrapped, depth + 1)
    if value.keys() == {"cachePoint"}:
        return []
    value = _remove_nulls(value)
    return [_wrap_function(value) if "name" in value and "function" not in value else value]


def _wrap_function(tool: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for key, value in tool.items():
        if key in _SCHEMA_KEYS:
            if isinstance(value, dict) and value.keys() == {"json"}:  # Bedrock's wrapper.
                value = parse_structured_value(value["json"], "A schema")
            function["parameters"] = value
        elif key != "cache_control" and (key != "type" or value not in ("function", "custom")):
            function[key] = value
    return {"type": "function", "function": function}


def remove_schema_padding(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Restore the call arguments that a table's unified schema altered, using `tools`.

    Arrow pads each call with nulls for the keys of all other calls, and pandas then converts
    integers to floats.
    """
    functions = (tool.get("function") for tool in tools)
    schemas = {
        str(function.get("name")): function.get("parameters")
        for function in functions
        if isinstance(function, dict)
    }

    def restore_call(call: dict[str, Any]) -> dict[str, Any]:
        function, schema = call["function"], schemas.get(call["function"]["name"])
        properties = schema.get("properties") if isinstance(schema, dict) else None
        if not isinstance(properties, dict):
            return call
        arguments = {}
        for name, value in function["arguments"].items():
            property_schema = properties.get(name)
            is_integer = (
                isinstance(property_schema, dict) and property_schema.get("type") == "integer"
            )
            if is_integer and isinstance(value, float) and value.is_integer():
                arguments[name] = int(value)
            elif value is not None or property_schema is not None:
                arguments[name] = value
        return call | {"function": function | {"arguments": arguments}}

    def restore_message(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return message | {"tool_calls": [*map(restore_call, message["tool_calls"])]}

    return [*map(restore_message, messages)]


def _remove_nulls(value: Any) -> Any:
    """In a JSON schema, only `default` and `const` can be null. Other nulls are padding."""
    if isinstance(value, list):
        return [*map(_remove_nulls, value)]
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_nulls(item)
        for key, item in value.items()
        if item is not None or key in ("default", "const")
    }

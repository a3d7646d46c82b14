"""Write one chat in each vendor's format.

A chat is a system prompt and a list of exchanges. An exchange is a user's text and the assistant's
turns, of which all but the last call tools.
"""

import json
from typing import NamedTuple

PARAMETER_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Forecast"}


class Call(NamedTuple):
    id: str
    arguments: dict
    result: str


class Turn(NamedTuple):
    text: str
    reasoning: str
    calls: list
    is_masked: bool


def iterate_items(exchanges):
    for question, turns in exchanges:
        yield question
        yield from turns


def format_inline_reasoning(turn):
    return f"<think>\n{turn.reasoning}\n</think>\n\n{turn.text}" if turn.reasoning else turn.text


def format_call(call):
    return {"name": "weather", "arguments": call.arguments}


def write_openai(system, exchanges):
    messages = [{"role": "developer", "content": system}]
    for item in iterate_items(exchanges):
        if isinstance(item, str):
            messages.append({"role": "user", "content": [{"type": "text", "text": item}]})
            continue
        calls = [
            {
                "id": call.id,
                "function": {"name": "weather", "arguments": json.dumps(call.arguments)},
            }
            for call in item.calls
        ]
        message = {"content": item.text or None, "tool_calls": calls, "reasoning": item.reasoning}
        messages.append({"role": "assistant", "weight": int(not item.is_masked), **message})
        results = reversed(item.calls)  # Results are matched to calls by ID, not by order.
        messages += (
            {"role": "tool", "tool_call_id": call.id, "content": call.result} for call in results
        )
    tool = {"type": "function", "function": TOOL | {"parameters": PARAMETER_SCHEMA}}
    return {"messages": messages, "tools": [tool]}


def write_responses(system, exchanges):
    items = [{"role": "system", "content": system}]
    for item in iterate_items(exchanges):
        if isinstance(item, str):
            items.append({"role": "user", "content": [{"type": "input_text", "text": item}]})
            continue
        turn_items = []
        if item.reasoning:
            summary = [{"type": "summary_text", "text": item.reasoning}]
            turn_items.append({"type": "reasoning", "summary": summary})
        if item.text:
            content = [{"type": "output_text", "text": item.text, "annotations": []}]
            turn_items.append({"type": "message", "role": "assistant", "content": content})
        turn_items += (
            {"type": "function_call", "call_id": call.id, **format_call(call)}
            for call in item.calls
        )
        items += (turn_item | {"train": not item.is_masked} for turn_item in turn_items)
        items += (
            {"type": "function_call_output", "call_id": call.id, "output": call.result}
            for call in item.calls
        )
    return {
        "messages": items,
        "tools": [{"type": "function", **TOOL, "parameters": PARAMETER_SCHEMA}],
    }


def create_part_messages(
    exchanges,
    parts_key,
    assistant_role,
    mask_key,
    format_text,
    format_reasoning,
    format_tool_call,
    format_tool_result,
):
    messages = []
    for item in iterate_items(exchanges):
        if isinstance(item, str):
            messages.append({"role": "user", parts_key: [format_text(item)]})
            continue
        parts = [format_reasoning(item.reasoning)] if item.reasoning else []
        if item.text:
            parts.append(format_text(item.text))
        messages.append(
            {
                "role": assistant_role,
                parts_key: [*parts, *map(format_tool_call, item.calls)],
                mask_key: int(not item.is_masked),
            }
        )
        if item.calls:
            messages.append({"role": "user", parts_key: [*map(format_tool_result, item.calls)]})
    return messages


def write_anthropic(system, exchanges):
    def format_text(text):
        return {"type": "text", "text": text}

    messages = create_part_messages(
        exchanges,
        "content",
        "assistant",
        "loss_mask",
        format_text,
        lambda reasoning: {"type": "thinking", "thinking": reasoning, "signature": "s"},
        lambda call: {
            "type": "tool_use",
            "id": call.id,
            "name": "weather",
            "input": call.arguments,
        },
        lambda call: {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": [format_text(call.result)],
        },
    )
    tools = [TOOL | {"input_schema": PARAMETER_SCHEMA}]
    return {"system": [format_text(system)], "messages": messages, "tools": tools}


def write_gemini(system, exchanges):
    contents = create_part_messages(
        exchanges,
        "parts",
        "model",
        "training",
        lambda text: {"text": text},
        lambda reasoning: {"text": reasoning, "thought": True},
        lambda call: {"functionCall": {"name": "weather", "args": call.arguments}},
        lambda call: {"functionResponse": {"name": "weather", "response": {"output": call.result}}},
    )
    tools = [{"functionDeclarations": [TOOL | {"parameters": PARAMETER_SCHEMA}]}]
    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": contents,
        "tools": tools,
    }


def write_bedrock(system, exchanges):
    messages = create_part_messages(
        exchanges,
        "content",
        "assistant",
        "weight",
        lambda text: {"text": text},
        lambda reasoning: {"reasoningContent": {"reasoningText": {"text": reasoning}}},
        lambda call: {
            "toolUse": {"toolUseId": call.id, "name": "weather", "input": call.arguments}
        },
        lambda call: {"toolResult": {"toolUseId": call.id, "content": [{"text": call.result}]}},
    )
    tools = {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": PARAMETER_SCHEMA}}}]}
    return {"system": [{"text": system}], "messages": messages, "toolConfig": tools}


def write_llama_factory(system, exchanges):
    turns = []
    for item in iterate_items(exchanges):
        if isinstance(item, str):
            turns.append({"from": "human", "value": item})
            continue
        calls = json.dumps([*map(format_call, item.calls)])
        if item.text:
            turns.append(
                {"from": "gpt", "value": format_inline_reasoning(item), "masked": item.is_masked}
            )
        if item.calls:
            value = calls if item.text else format_inline_reasoning(item._replace(text=calls))
            turns.append({"from": "function_call", "value": value, "masked": item.is_masked})
        turns += ({"from": "observation", "value": call.result} for call in item.calls)
    tools = json.dumps([TOOL | {"parameters": PARAMETER_SCHEMA}])
    return {"system": system, "conversations": turns, "tools": tools}


def write_swift(system, exchanges):
    messages = [{"role": "system", "content": system}]
    for item in iterate_items(exchanges):
        if isinstance(item, str):
            messages.append({"role": "user", "content": item})
            continue
        loss_scale = float(not item.is_masked)
        messages.append(
            {
                "role": "assistant",
                "content": format_inline_reasoning(item),
                "loss_scale": loss_scale,
            }
        )
        messages += (
            {"role": "tool_call", "content": json.dumps(format_call(call))} for call in item.calls
        )
        messages += ({"role": "tool_response", "content": call.result} for call in item.calls)
    return {"messages": messages, "tools": json.dumps(write_openai("", [])["tools"])}


WRITERS = [
    write_openai,
    write_responses,
    write_anthropic,
    write_gemini,
    write_bedrock,
    write_llama_factory,
    write_swift,
]

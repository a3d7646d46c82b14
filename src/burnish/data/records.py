"""Combine a row's prompt and answers, each text or messages, into a `Record`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from burnish.data.columns import parse_structured_value, require_text
from burnish.data.content import Chat, Content, Message, PromptCompletion, Record
from burnish.data.diagnostics import RowError
from burnish.data.message_parts import read_parts
from burnish.data.messages import ITEM_ROLES, ROLES, read_messages
from burnish.data.readers.row import is_message, normalize_name
from burnish.data.tool_formats import read_tools, remove_schema_padding


@dataclass(frozen=True)
class Cell:
    value: Any
    column: str

    def read_text(self) -> str:
        return require_text(self.value, self.column)

    def find_messages(self) -> list[Message] | None:
        """Return None for text. A string may hold messages as JSON or as a Python literal."""
        value = self.value
        if not isinstance(value, str):
            first_item = value[0] if isinstance(value, list) and value else value
            if _has_role_key(first_item) or is_message(first_item) or _is_api_item(first_item):
                return read_messages(value, self.column)
            return None
        if value.lstrip()[:1] not in ("[", "{"):
            return None
        with suppress(RowError):
            value = parse_structured_value(value, self.column)
        items = value if isinstance(value, list) else [value]
        is_chat = bool(items) and all(map(_has_known_role, items))
        return read_messages(items, self.column) if is_chat else None


def _has_role_key(item: Any) -> bool:
    return isinstance(item, dict) and not {"role", "from"}.isdisjoint(map(normalize_name, item))


def _is_api_item(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("type")) in ITEM_ROLES


def _has_known_role(item: Any) -> bool:
    return is_message(item) and normalize_name(str(item.get("role") or item.get("from"))) in ROLES


def read_system_prompt(value: Any) -> str:
    """`value` is text, a list of parts (Anthropic, Bedrock) or a message (Gemini)."""
    parts = value
    if isinstance(value, str) and value.startswith(("[{", "{")):
        with suppress(RowError):
            parts = parse_structured_value(value, "system")
    if isinstance(parts, dict):
        parts = parts.get("parts") or parts.get("content")
    is_text = isinstance(value, str)
    if isinstance(parts, list) and all(
        isinstance(part, dict) and (not is_text or "text" in part) for part in parts
    ):
        return "\n".join(filter(None, (read_parts([part]).text for part in parts)))
    if isinstance(value, dict) and isinstance(parts, str):
        return require_text(parts, "system")
    return require_text(value, "system")


def build_chat(messages: list[Message], system: Any, tools: Any) -> Chat:
    system_prompt = read_system_prompt(system)
    if system_prompt and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": system_prompt}, *messages]
    definitions = read_tools(tools) if tools else None
    if definitions:
        messages = remove_schema_padding(messages, definitions)
    return Chat(messages, definitions)


def mask_messages(messages: list[Message]) -> list[Message]:
    """Exclude the assistant messages from the loss."""
    return [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in messages
    ]


def build_content(prompt: Cell, answer: Cell, system: Any, tools: Any) -> PromptCompletion | Chat:
    """Combine `prompt` and `answer` such that only `answer` is trained."""
    prompt_turns, answer_turns = prompt.find_messages(), answer.find_messages()
    if answer_turns and isinstance(answer.value, str) and not prompt_turns:
        has_prompt = any(turn["content"] == prompt.value for turn in answer_turns)
        if not (has_prompt or all(turn["role"] == "assistant" for turn in answer_turns)):
            answer_turns = None  # The target text is itself a dialogue in JSON.
    if not (prompt_turns or answer_turns or tools):
        return PromptCompletion(prompt.read_text(), answer.read_text(), read_system_prompt(system))
    answer_turns = answer_turns or [{"role": "assistant", "content": answer.read_text()}]
    if answer_turns[0]["role"] != "assistant":  # `answer` is the full chat, prompt included.
        return build_chat(answer_turns, system, tools)
    prompt_turns = prompt_turns or [{"role": "user", "content": prompt.read_text()}]
    return build_chat(mask_messages(prompt_turns) + answer_turns, system, tools)


def build_preference(
    prompt: Cell | None, chosen: Cell, rejected: Cell | None, system: Any, tools: Any
) -> Record:
    """If `prompt` is None, the prompt is the common prefix of `chosen` and `rejected`."""
    cells = [chosen, rejected] if rejected and rejected.value is not None else [chosen]
    contents: list[Content]
    if prompt:
        if len(cells) == 2 and all(_starts_with_prompt(cell, prompt) for cell in cells):
            cells = [replace(cell, value=cell.value[len(prompt.value) :]) for cell in cells]
        contents = [build_content(prompt, cell, system, tools) for cell in cells]
    elif chosen.find_messages():
        contents = [
            build_chat(read_messages(cell.value, cell.column), system, tools) for cell in cells
        ]
    elif len(cells) == 2:
        return _split_common_prompt(chosen.read_text(), cells[1].read_text())
    else:
        contents = [chosen.read_text()]
    match contents:
        case [Chat() as chosen_chat, Chat() as rejected_chat]:
            return _mask_common_turns(chosen_chat, rejected_chat)
    return Record(contents[0], contents[1] if len(contents) == 2 else None)


def _starts_with_prompt(answer: Cell, prompt: Cell) -> bool:
    is_text = isinstance(answer.value, str) and isinstance(prompt.value, str)
    return is_text and answer.value.startswith(prompt.value)


def get_common_prefix_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    for index, (left_item, right_item) in enumerate(zip(left, right, strict=False)):
        if left_item != right_item:
            return index
    return min(len(left), len(right))


def _mask_common_turns(chosen: Chat, rejected: Chat) -> Record:
    length = get_common_prefix_length(chosen.messages[:-1], rejected.messages[:-1])

    def mask_prefix(chat: Chat) -> Chat:
        messages = mask_messages(chat.messages[:length]) + chat.messages[length:]
        return replace(chat, messages=messages)

    return Record(mask_prefix(chosen), mask_prefix(rejected))


def _split_common_prompt(chosen: str, rejected: str) -> Record:
    """Use the common prefix of the two texts as the prompt, without splitting a word."""
    length = min(get_common_prefix_length(chosen, rejected), len(chosen.rstrip()) - 1)
    if any(text[length : length + 1].isalnum() for text in (chosen, rejected)):
        while length > 0 and chosen[length - 1].isalnum():
            length -= 1
    # A trailing space belongs to the answer's first token.
    prompt = chosen[: max(length, 0)].rstrip(" ")
    if chosen.strip() and not prompt.strip():
        raise RowError(
            "'chosen' and 'rejected' do not begin with a common prompt. Name its column with "
            "--prompt."
        )
    return Record(
        PromptCompletion(prompt, chosen[len(prompt) :], is_formatted=True),
        PromptCompletion(prompt, rejected[len(prompt) :], is_formatted=True),
    )


def build_candidates(chat: Chat, candidates: Any) -> Record:
    """Read Bedrock's preference format, whose last message holds both labeled answers."""
    if not (isinstance(candidates, list) and all(isinstance(item, dict) for item in candidates)):
        raise RowError("'candidates' is not a list of JSON objects.")
    answers = {str(item.get("preferenceLabel")): item.get("content") for item in candidates}
    if answers.keys() != {"preferred", "non-preferred"}:
        raise RowError("'candidates' needs a preferred and a non-preferred preferenceLabel.")

    def append_answer(label: str) -> Chat:
        answer = read_messages({"role": "assistant", "content": answers[label]}, "candidates")
        return replace(chat, messages=mask_messages(chat.messages) + answer)

    return Record(append_answer("preferred"), append_answer("non-preferred"))

"""Split a rendered chat into prompt segments and the segments that the assistant generates.

Each answer is located by rendering the chat up to it, as at inference, and again including it.
There is no text search, so the content of a message cannot shift the loss mask.
"""

from typing import NamedTuple

from burnish.data.chat_template import PROBE_TEXT, TEMPLATE_HINT, ChatTemplate
from burnish.data.content import Chat, Message
from burnish.data.diagnostics import RowError
from burnish.data.messages import is_trained
from burnish.data.reasoning import adapt_reasoning, complete_think_block, require_reasoning_enabled


class Segment(NamedTuple):
    text: str
    is_trained: bool


def render_chat_segments(chat: Chat, template: ChatTemplate) -> list[list[Segment]]:
    """Return each sequence's segments. There are several if `template` rewrites earlier turns."""
    template = template.with_variables(chat.variables)
    if chat.tools and not template.renders_tools:
        hint = TEMPLATE_HINT
        if template.rendered_call_count:
            hint = f"Describe them in the system prompt instead. {hint}"
        raise RowError(f"The chat template drops tools. {hint}")
    messages = [adapt_reasoning(message, template) for message in chat.messages]
    chat = Chat(template.dialect.add_system_message(messages, chat.tools), chat.tools)
    formatted_messages = template.dialect.format_messages(chat.messages, chat.tools)
    delimiters = template.answer_delimiters
    segment_lists: list[list[Segment]] = []
    sequence_text = ""  # The concatenated segments of the current sequence.
    full_text = ""  # The chat rendered up to and including the current answer.
    validated_count = 0
    for index, message in enumerate(chat.messages):
        if not is_trained(message):
            continue
        full_text = template.render(formatted_messages[: index + 1], chat.tools)
        prompt = ""
        if index > 0:
            prompt = template.render(formatted_messages[:index], chat.tools, prompt=True)
        require_reasoning_enabled(prompt, message)
        if index > 0 and full_text.startswith(prompt):
            answer_start = len(prompt)
        else:
            answer_start = _find_answer_start(chat, index, full_text, template)
            prompt = prompt or full_text[:answer_start]
        answer = complete_think_block(prompt, full_text[answer_start:], message)
        for earlier_index in range(validated_count, index):
            if chat.messages[earlier_index]["role"] != "assistant":
                _require_message_rendered(chat, earlier_index, index, prompt, template)
        _require_message_rendered(chat, index, index + 1, answer, template)
        validated_count = index + 1

        has_suffix = delimiters.suffix and answer.endswith(delimiters.suffix)
        answer = answer.removesuffix(delimiters.suffix)
        if delimiters.omits_stop_token:
            answer += template.call_stop_token if "tool_calls" in message else delimiters.stop_token
        elif not has_suffix:
            answer = answer.rstrip()
        if not (segment_lists and prompt.startswith(sequence_text)):
            segment_lists.append([])
            sequence_text = ""
        segment_lists[-1] += [Segment(prompt[len(sequence_text) :], False), Segment(answer, True)]
        sequence_text = prompt + answer
    if segment_lists and full_text.startswith(sequence_text):
        segment_lists[-1].append(Segment(full_text[len(sequence_text) :], False))
    return segment_lists


def _find_answer_start(chat: Chat, index: int, full_text: str, template: ChatTemplate) -> int:
    """Locate answer `index` in `full_text`, for a template that rewrites an answered prompt."""
    probe_messages = [*chat.messages[:index], {"role": "assistant", "content": PROBE_TEXT}]
    formatted_messages = template.dialect.format_messages(probe_messages, chat.tools)
    head = template.render(formatted_messages, chat.tools).rpartition(PROBE_TEXT)[0]
    history = head.removesuffix(template.answer_delimiters.prefix)
    if not history or not full_text.startswith(history):
        raise RowError(
            "The chat template rewrites the text before an answer in a way that hides where the "
            f"answer starts. {TEMPLATE_HINT}"
        )
    return len(history)


def _require_message_rendered(
    chat: Chat, index: int, message_count: int, text: str, template: ChatTemplate
) -> None:
    """Raise if `text`, rendered from `message_count` messages, lacks part of message `index`."""
    message = chat.messages[index]

    def is_dropped(expected_text: str, probe_fields: Message) -> bool:
        if expected_text.strip() in text:
            return False
        # The template may only have escaped or reformatted the text, so test with `PROBE_TEXT`.
        probe_messages = chat.messages[:message_count]
        probe_messages[index] = message | probe_fields
        formatted_messages = template.dialect.format_messages(probe_messages, chat.tools)
        is_prompt = message["role"] != "assistant"
        return PROBE_TEXT not in template.render(formatted_messages, chat.tools, is_prompt)

    content, dropped_part = message["content"], None
    reasoning, closing_tag, answer = content.rpartition("</think>")
    calls = message.get("tool_calls", ())
    if closing_tag and message["role"] == "assistant":
        probe_content = f"<think>{PROBE_TEXT}</think>{answer}"
        if is_dropped(reasoning.replace("<think>", ""), {"content": probe_content}):
            dropped_part = "the reasoning in the answer being trained"
        after_first_block = content.partition("</think>")[2]
        if "</think>" in after_first_block and after_first_block.strip() not in text:
            dropped_part = "the answer's text before its last </think>"
        content = answer
    if is_dropped(content, {"content": PROBE_TEXT}):
        dropped_part = "the text beside tool_calls" if calls else f"{message['role']} messages"
    elif "thinking" in message and is_dropped(
        message["thinking"], {"thinking": PROBE_TEXT, "reasoning_content": PROBE_TEXT}
    ):
        dropped_part = "reasoning_content"
    if len(calls) > 1 and template.rendered_call_count == 1:
        dropped_part = "all but one of several tool_calls"
    elif calls and not (template.rendered_call_count and calls[0]["function"]["name"] in text):
        dropped_part = "tool_calls"
    if dropped_part:
        raise RowError(f"The chat template drops {dropped_part}. {TEMPLATE_HINT}")

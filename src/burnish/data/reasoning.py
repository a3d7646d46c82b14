"""Convert reasoning, inline or in a message field, to the format that a chat template reads."""

from functools import lru_cache
from typing import NamedTuple

from burnish.data.chat_template import PROBE_CALL_MESSAGE, PROBE_TEXT, ChatTemplate
from burnish.data.content import Message
from burnish.data.diagnostics import RowError
from burnish.data.messages import is_trained, replace_reasoning

_OPEN_TAG, _CLOSE_TAG = "<think>", "</think>"


class _ReasoningSupport(NamedTuple):
    """How a chat template handles reasoning."""

    reads_field: bool  # It renders `reasoning_content`.
    reads_inline: bool  # It renders a <think> block in the content the same as that field.
    has_think_tags: bool  # Its source contains <think> or </think>.
    prompt_opens_block: bool  # Its generation prompt ends in <think>.
    prompt_closes_block: bool  # Its generation prompt ends in </think>, which disables reasoning.


@lru_cache(256)
def _probe_template(template: ChatTemplate, has_calls: bool) -> _ReasoningSupport:
    """`has_calls` matters, as some templates render reasoning only in turns with tool calls."""
    answer = PROBE_CALL_MESSAGE if has_calls else {"role": "assistant", "content": "Zq7answer"}
    field_text = template.render_probe(replace_reasoning(answer, PROBE_TEXT))
    inline_content = _format_block(PROBE_TEXT) + answer["content"]
    inline_text = template.render_probe(answer | {"content": inline_content})
    prompt = template.render_probe(prompt=True)
    return _ReasoningSupport(
        reads_field=PROBE_TEXT in field_text,
        reads_inline=inline_text == field_text,
        has_think_tags=_OPEN_TAG in template.source or _CLOSE_TAG in template.source,
        prompt_opens_block=_ends_with_tag(prompt, _OPEN_TAG),
        prompt_closes_block=_ends_with_tag(prompt, _CLOSE_TAG),
    )


def adapt_reasoning(message: Message, template: ChatTemplate) -> Message:
    """Move the reasoning to where `template` reads it. A supported inline block is unchanged."""
    has_reasoning = "thinking" in message or _CLOSE_TAG in message["content"]
    if not has_reasoning or message["role"] != "assistant":
        return message
    support = _probe_template(template, "tool_calls" in message)
    reasoning = message.get("thinking", "")
    if block := _split_block(message["content"], support.prompt_opens_block and not reasoning):
        inline_reasoning, answer = block
        if reasoning and inline_reasoning and reasoning.strip() != inline_reasoning:
            raise RowError(
                "A message has reasoning in its content, and other reasoning in a field."
            )
        needs_field = support.reads_field and not (support.reads_inline and answer)
        if reasoning or needs_field or (support.prompt_closes_block and not inline_reasoning):
            reasoning = reasoning or inline_reasoning
            message = replace_reasoning(message, reasoning) | {"content": answer}
    if reasoning and support.has_think_tags and not support.reads_field:
        content = _format_block(reasoning) + message["content"]
        return replace_reasoning(message, "") | {"content": content}
    return message


def has_unclosed_think_block(message: Message) -> bool:
    """Whether a trained `message` is truncated inside its <think> block, before any answer."""
    content = message["content"]
    has_open_tag = content[:64].lstrip().startswith(_OPEN_TAG)
    return has_open_tag and _CLOSE_TAG not in content and is_trained(message)


def require_reasoning_enabled(prompt: str, message: Message) -> None:
    if _ends_with_tag(prompt, _CLOSE_TAG) and _get_reasoning(message, is_block_open=False):
        raise RowError(
            "The answer has reasoning, but the chat template's prompt turns reasoning off. Set "
            "template_variables to turn it on, usually {enable_thinking: true} or {thinking: true}."
        )


def complete_think_block(prompt: str, answer: str, message: Message) -> str:
    """Return `answer` as the model generates it after `prompt`, with at most one closed block.

    Some templates open a block only in the generation prompt, or strip it from every answer.
    """
    is_block_open = _ends_with_tag(prompt, _OPEN_TAG)
    if is_block_open and answer.lstrip().startswith(_OPEN_TAG):
        answer = answer.lstrip().removeprefix(_OPEN_TAG)
        answer = answer.lstrip("\n") if prompt.endswith("\n") else answer
    if not (is_block_open or _CLOSE_TAG in message["content"]) or _CLOSE_TAG in answer:
        return answer
    reasoning = _get_reasoning(message, is_block_open)
    if not is_block_open:
        return _format_block(reasoning) + answer.lstrip("\n") if reasoning else answer
    if reasoning or prompt.endswith("\n"):
        return f"{reasoning}\n{_CLOSE_TAG}\n\n" + answer.lstrip("\n")
    return _CLOSE_TAG + answer


def _ends_with_tag(text: str, tag: str) -> bool:
    return text[-32:].rstrip().endswith(tag)


def _format_block(reasoning: str) -> str:
    return f"{_OPEN_TAG}\n{reasoning.strip()}\n{_CLOSE_TAG}\n\n"


def _split_block(content: str, is_block_open: bool) -> tuple[str, str] | None:
    """Return (reasoning, answer). If the prompt opened the block, `content` may omit <think>."""
    reasoning, closing_tag, answer = content.partition(_CLOSE_TAG)
    if not (closing_tag and (is_block_open or reasoning.lstrip().startswith(_OPEN_TAG))):
        return None
    return reasoning.strip().removeprefix(_OPEN_TAG).strip(), answer.lstrip()


def _get_reasoning(message: Message, is_block_open: bool) -> str:
    block = _split_block(message["content"], is_block_open)
    return message.get("thinking") or (block[0] if block else "")

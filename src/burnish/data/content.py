"""The canonical representation to which rows of every schema are converted."""

from dataclasses import dataclass, field
from typing import Any

# Required keys: `role` (system, user, assistant or tool) and a string `content`. Optional keys:
# `tool_calls` in OpenAI's format with parsed arguments, `tool_call_id`, `name`, `reasoning_content`
# and its copy `thinking`, and `weight: 0` for an assistant message that is excluded from the loss.
Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # Passed to the chat template.


@dataclass(frozen=True)
class PromptCompletion:
    prompt: str
    completion: str
    system: str = ""
    is_formatted: bool = False  # If True, the two parts are concatenated without a chat template.
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pretokenized:
    input_ids: Any
    labels: Any
    attention_mask: Any


Content = Pretokenized | Chat | PromptCompletion | str


@dataclass(frozen=True)
class Record:
    content: Content  # In preference data, the prompt with the chosen answer.
    rejected: Content | None = None  # The same prompt with the rejected answer.
    label: bool | None = None  # Whether the answer is desirable.
    weight: float = 1.0  # The loss weight of the row's tokens.
    # Pre-tokenized preference data: each sequence, and whether it belongs to the chosen answer.
    labeled_sequences: tuple[tuple[Pretokenized, bool], ...] = ()
    is_prompt_empty: bool = False  # Every column that the row's prompt template reads is empty.

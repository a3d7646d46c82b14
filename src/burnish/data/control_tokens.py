"""Escape the text of turn and end tokens in messages, so that it is tokenized as regular text."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from burnish.data.columns import to_json
from burnish.data.content import Chat
from burnish.data.turns import Segment
from burnish.data.vocabulary import Vocabulary

# This character is inserted into a token's text, and a template renders it like any letter. The
# rendered text is then split at it, so the tokenizer never receives the complete token.
_SENTINEL = "\ua66e"
_JSON_SENTINEL = json.dumps(_SENTINEL)[1:-1]  # After a template's `tojson(ensure_ascii=true)`.
_BASE_MODEL_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>")
# Matches the special tokens that messages contain on purpose.
_CONTENT_TAG_PATTERN = re.compile(r"(?i)think|reason|tool.?(call|response)")


def find_end_tokens(vocabulary: Vocabulary) -> list[str]:
    """With a chat template, include the base model's EOS token, which chat models may replace."""
    tokens = [str(vocabulary.tokenizer.eos_token)]
    if vocabulary.template:
        added_tokens = vocabulary.tokenizer.get_added_vocab()
        tokens.append(vocabulary.template.answer_delimiters.stop_token)
        tokens += [token for token in _BASE_MODEL_EOS_TOKENS if token in added_tokens]
    return tokens


def find_control_tokens(vocabulary: Vocabulary) -> list[str]:
    """Return the special tokens that start or end a text or a turn."""
    tokenizer, template = vocabulary.tokenizer, vocabulary.template
    stop_tokens = tokenizer.convert_ids_to_tokens(vocabulary.stop_ids)
    if not template:
        return stop_tokens
    delimiter_tokens = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special
        and token.content in template.delimiter_text
        and not _CONTENT_TAG_PATTERN.search(token.content)
    ]
    configured_tokens = filter(None, [*stop_tokens, tokenizer.bos_token, tokenizer.pad_token])
    added_tokens = tokenizer.get_added_vocab()
    end_tokens = [token for token in find_end_tokens(vocabulary) if token in added_tokens]
    return [*configured_tokens, *end_tokens, *delimiter_tokens]


class ControlTokenEscaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        # Split each token after its last letter or digit, where tokenizers split text anyway.
        matches = (re.fullmatch(r"(?s)(.*\w)(\W+)", token) for token in tokens)
        token_parts = {match[0]: match.groups() for match in matches if match}
        self._replacements = {token: _SENTINEL.join(parts) for token, parts in token_parts.items()}
        self._token_pattern = _compile_alternatives(map(re.escape, token_parts))
        any_sentinel = f"(?:{_SENTINEL}|{re.escape(_JSON_SENTINEL)})"
        self._sentinel_pattern = _compile_alternatives(
            f"(?<={re.escape(prefix)}){any_sentinel}(?={re.escape(suffix)})"
            for prefix, suffix in token_parts.values()
        )

    def escape_chat(self, chat: Chat) -> Chat | None:
        """Return None if `chat` contains no control token."""
        texts = [
            message["content"] if len(message) == 2 else to_json(message)
            for message in chat.messages
        ]
        if chat.tools:
            texts.append(to_json(chat.tools))
        if not any(map(self._token_pattern.search, texts)):
            return None
        messages, tools = self.escape_value(chat.messages), self.escape_value(chat.tools)
        return replace(chat, messages=messages, tools=tools)

    def escape_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token_pattern.sub(lambda match: self._replacements[match[0]], value)
        if isinstance(value, list):
            return [*map(self.escape_value, value)]
        if isinstance(value, dict):
            return {key: self.escape_value(item) for key, item in value.items()}
        return value

    def split_at_sentinels(self, segments: list[Segment]) -> list[Segment]:
        split = self._sentinel_pattern.split
        return [Segment(part, is_trained) for text, is_trained in segments for part in split(text)]


def _compile_alternatives(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(sorted(patterns, key=len, reverse=True)) or "(?!)")

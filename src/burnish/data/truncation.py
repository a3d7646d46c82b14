"""Truncate a sequence: first drop the oldest turns, then tokens in the middle of the prompt."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from burnish.data.content import Chat
from burnish.data.messages import is_trained
from burnish.data.sample import TokenSequence, concatenate_sequences

# The token count kept on each side of an answer, a special token, and the sequence's first and last
# token. It is enough for a turn's header.
_MARGIN_TOKEN_COUNT = 4


def find_turn_starts(chat: Chat) -> list[int]:
    """Return the indices of the user messages, except the first, that precede a trained answer."""
    last_answer_index = max(
        index for index, message in enumerate(chat.messages) if is_trained(message)
    )
    messages = chat.messages[:last_answer_index]
    return [index for index, message in enumerate(messages) if message["role"] == "user"][1:]


def drop_earlier_turns(chat: Chat, start: int) -> Chat:
    system_messages = [message for message in chat.messages[:start] if message["role"] == "system"]
    return replace(chat, messages=system_messages + chat.messages[start:])


class CharacterBoundaries:
    """Finds character boundaries, as byte-level tokenizers split rare characters across tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_start_cache: dict[int, bool] = {}

    def compute_group_ids(self, token_ids: np.ndarray) -> np.ndarray:
        """Return a group ID for each token. The tokens of one character have the same ID."""
        unique_ids, indices = np.unique(token_ids, return_inverse=True)
        return np.array([*map(self._is_character_start, unique_ids.tolist())])[indices].cumsum()

    def _is_character_start(self, token_id: int) -> bool:
        if token_id not in self._is_start_cache:
            # Match a UTF-8 leading byte, as a byte-fallback token or in GPT-2's byte alphabet.
            token = self._tokenizer.convert_ids_to_tokens(token_id) or ""
            has_leading_byte = bool(re.match("<0x[C-F]|[\xc2-\xf4]", token))
            is_decodable = not self._tokenizer.decode([token_id]).startswith("\ufffd")
            self._is_start_cache[token_id] = is_decodable or has_leading_byte
        return self._is_start_cache[token_id]


def truncate_prompt(
    sequence: TokenSequence,
    max_length: int,
    special_ids: Collection[int],
    boundaries: CharacterBoundaries,
) -> TokenSequence | None:
    """Remove the middle of the longest masked spans. Return None if `max_length` is unreachable."""
    if len(sequence) <= max_length:
        return sequence
    required_mask = sequence.loss_mask | np.isin(sequence.token_ids, list(special_ids))
    required_mask[[0, -1]] = True
    margin = _MARGIN_TOKEN_COUNT
    keep_mask = np.convolve(required_mask, np.ones(2 * margin + 1))[margin:-margin] > 0
    group_ids = boundaries.compute_group_ids(sequence.token_ids)
    keep_mask = np.isin(group_ids, group_ids[keep_mask])
    if (remaining_count := max_length - int(keep_mask.sum())) < 0:
        return None
    # Fill the remaining length with the tokens that are nearest to a kept token.
    indices = np.arange(len(keep_mask))
    previous_kept = np.maximum.accumulate(np.where(keep_mask, indices, 0))
    next_kept = np.minimum.accumulate(np.where(keep_mask, indices, len(keep_mask))[::-1])[::-1]
    distances = np.minimum(indices - previous_kept, next_kept - indices)
    candidates = np.flatnonzero(~keep_mask)
    keep_mask[candidates[np.argsort(distances[candidates], kind="stable")[:remaining_count]]] = True
    keep_mask = ~np.isin(group_ids, group_ids[~keep_mask])  # Drop partially kept characters.
    return TokenSequence(sequence.token_ids[keep_mask], sequence.loss_mask[keep_mask])


def truncate_common_prompt(
    sequences: Sequence[TokenSequence],
    max_length: int,
    special_ids: Collection[int],
    boundaries: CharacterBoundaries,
) -> list[TokenSequence]:
    """Remove the same prompt tokens from all `sequences`. Empty if `max_length` is unreachable."""
    first, length = sequences[0], min(sequence.prompt_length for sequence in sequences)
    for sequence in sequences:
        is_different = sequence.token_ids[:length] != first.token_ids[:length]
        length = int(np.r_[is_different, True].argmax())
    max_prompt_length = max_length - max(map(len, sequences)) + length
    if max_prompt_length < 1:
        return []
    prompt = truncate_prompt(
        first.slice_tokens(0, length), max_prompt_length, special_ids, boundaries
    )
    if not prompt:
        return []
    return [concatenate_sequences(prompt, x.slice_tokens(length, None)) for x in sequences]

"""What the model is trained on: token sequences, and the samples that group them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """`loss_mask` marks the tokens that the model is trained to predict; never the first one."""

    token_ids: np.ndarray  # [length] int32
    loss_mask: np.ndarray  # [length] bool
    weight: float = 1.0  # The loss weight of the sequence's row.

    def __len__(self) -> int:
        return len(self.token_ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenSequence.from_bytes, (self.to_bytes(), self.weight)  # Arrays pickle slowly.

    def to_bytes(self) -> bytes:
        """Five bytes for each token. Stored data digests depend on this encoding."""
        return self.token_ids.astype(np.int32, copy=False).tobytes() + self.loss_mask.tobytes()

    @staticmethod
    def from_bytes(content: bytes, weight: float = 1.0) -> "TokenSequence":
        length = len(content) // 5
        token_ids = np.frombuffer(content, np.int32, length)
        return TokenSequence(token_ids, np.frombuffer(content, bool, length, 4 * length), weight)

    @property
    def trained_token_count(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first trained one."""
        return int(self.loss_mask.argmax())

    def slice_tokens(self, start: int | None, stop: int | None) -> "TokenSequence":
        return TokenSequence(self.token_ids[start:stop], self.loss_mask[start:stop], self.weight)


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """The unit that has one loss. No rank or micro-batch gets only some of its sequences."""

    sequences: tuple[TokenSequence, ...]
    # In preference data, whether each sequence belongs to a chosen (desirable) answer. An answer
    # has several sequences if the chat template rewrites its earlier turns.
    is_chosen: tuple[bool, ...] = ()
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)  # Inputs of the objective.

    @property
    def weight(self) -> float:
        return self.sequences[0].weight

    def get_answer(self, is_chosen: bool) -> list[TokenSequence]:
        """The sequences of the chosen or the rejected answer. Supervised data counts as chosen."""
        flags = self.is_chosen or [True] * len(self.sequences)
        return [x for x, flag in zip(self.sequences, flags, strict=True) if flag == is_chosen]

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def trained_token_count(self) -> int:
        return sum(sequence.trained_token_count for sequence in self.sequences)

    @property
    def max_length(self) -> int:
        return max(map(len, self.sequences))


def concatenate_sequences(first: TokenSequence, second: TokenSequence) -> TokenSequence:
    token_ids = np.concatenate([first.token_ids, second.token_ids])
    return TokenSequence(token_ids, np.r_[first.loss_mask, second.loss_mask], second.weight)


def create_samples(sequences: Iterable[TokenSequence]) -> list[Sample]:
    """One sample for each sequence."""
    return [Sample((sequence,)) for sequence in sequences]


def get_sequences(samples: Iterable[Sample]) -> list[TokenSequence]:
    return [sequence for sample in samples for sequence in sample.sequences]

"""Split a step's samples into micro-batches, and pack or pad them. Only rounding depends on it."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from burnish.data.sample import Sample, TokenSequence

IGNORE_INDEX = -100  # The label of a token that is not trained, as in transformers.
MicroBatches = list[list[Sample]]


@dataclass(frozen=True)
class PackedBatch:
    """The sequences of a micro-batch as one row of tokens, without padding.

    A prefix that several sequences share can be stored once. Its `ends` then reach past all of
    them, and its last token is in `loss_indices` once for each.
    """

    token_ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    ends: np.ndarray  # [tokens] Token j is visible to the tokens j <= i < ends[j].
    loss_indices: np.ndarray  # [trained tokens] The tokens whose output predicts a trained token.
    target_ids: np.ndarray  # [trained tokens]


def pad_packed_batch(batch: PackedBatch, token_count: int) -> PackedBatch:
    """Append `token_count` tokens, each of which attends only to itself and has no loss."""
    return replace(
        batch,
        token_ids=np.pad(batch.token_ids, (0, token_count)),
        positions=np.pad(batch.positions, (0, token_count)),
        ends=np.r_[batch.ends, len(batch.ends) + 1 + np.arange(token_count)],
    )


def pad_sequences(sequences: Sequence[TokenSequence]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Input IDs, attention mask and labels for a Hugging Face model, padded on the right."""
    input_ids = np.zeros((len(sequences), max(map(len, sequences))), dtype=np.int64)
    mask, labels = np.zeros_like(input_ids), np.full_like(input_ids, IGNORE_INDEX)
    for row, sequence in enumerate(sequences):
        length = len(sequence)
        input_ids[row, :length], mask[row, :length] = sequence.token_ids, 1
        labels[row, :length] = np.where(sequence.loss_mask, sequence.token_ids, IGNORE_INDEX)
    return input_ids, mask, labels


def pad_sources_and_targets(
    sequences: Sequence[TokenSequence],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `pad_sequences`, for an encoder-decoder: the untrained tokens are the encoder's input."""

    def select_tokens(sequence: TokenSequence, mask: np.ndarray) -> TokenSequence:
        return TokenSequence(sequence.token_ids[mask], sequence.loss_mask[mask])

    input_ids, mask, _ = pad_sequences([select_tokens(x, ~x.loss_mask) for x in sequences])
    return input_ids, mask, pad_sequences([select_tokens(x, x.loss_mask) for x in sequences])[2]


def partition_samples(
    samples: Sequence[Sample], group_count: int, get_cost: Callable[[Sample], float]
) -> MicroBatches:
    """`group_count` groups of about equal total cost."""
    groups: MicroBatches = [[] for _ in range(group_count)]
    total_costs = [(0.0, index) for index in range(group_count)]
    for sample in sorted(samples, key=get_cost, reverse=True):
        total_cost, index = total_costs[0]
        groups[index].append(sample)
        heapq.heapreplace(total_costs, (total_cost + get_cost(sample), index))
    return groups


def split_evenly(
    samples: Sequence[Sample],
    max_tokens: int,
    count_tokens: Callable[[Sample], int] = attrgetter("token_count"),
) -> MicroBatches:
    """Micro-batches of about equal size, each within `max_tokens` or of a single sample."""
    sizes = {sample: count_tokens(sample) for sample in samples}
    oversized = [[sample] for sample in samples if sizes[sample] > max_tokens]
    others = [sample for sample in samples if sizes[sample] <= max_tokens]
    group_count = -(-sum(map(sizes.__getitem__, others)) // max_tokens)
    while True:
        groups = partition_samples(others, group_count, sizes.__getitem__)
        if all(sum(map(sizes.__getitem__, group)) <= max_tokens for group in groups):
            return oversized + groups
        group_count = min(group_count + 1 + group_count // 16, len(others))


def split_by_length(samples: Sequence[Sample], max_tokens: int) -> MicroBatches:
    """Micro-batches of similar lengths, each within `max_tokens` once padded, or of one sample."""
    groups: MicroBatches = []
    row_count = 0
    for sample in sorted(samples, key=attrgetter("max_length"), reverse=True):
        row_count += len(sample.sequences)
        if groups and row_count * groups[-1][0].max_length <= max_tokens:
            groups[-1].append(sample)
        else:
            groups.append([sample])
            row_count = len(sample.sequences)
    return groups

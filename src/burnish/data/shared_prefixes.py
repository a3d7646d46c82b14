"""Find the prefixes that a step's sequences share, so that each is computed once."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from burnish.data.packing import MicroBatches, PackedBatch, split_evenly
from burnish.data.sample import Sample, TokenSequence, get_sequences

_MIN_SHARED_LENGTH = 8  # A shorter prefix saves less than gathering its keys costs.
_MIN_CACHED_LENGTH = 128  # A shorter prefix is computed again for each micro-batch.

# Indices in lexicographic order, each with the length of the prefix shared with its predecessor.
_PrefixOrder = list[tuple[int, int]]
_SortedSamples = list[tuple[Sample, int]]


class PrefixGroup(list[Sample]):
    """One of several consecutive micro-batches whose first `prefix_length` tokens run only once."""

    def __init__(self, samples: Iterable[Sample], prefix_length: int, is_last: bool) -> None:
        super().__init__(samples)
        self.prefix_length, self.is_last = prefix_length, is_last


def _get_input_ids(sequence: TokenSequence) -> np.ndarray:
    """The tokens before the last trained one. No other token affects the loss."""
    return sequence.token_ids[: np.flatnonzero(sequence.loss_mask)[-1]]


def _count_common_tokens(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.r_[first[:length] != second[:length], True].argmax())


def _sort_by_prefix(inputs: Sequence[np.ndarray]) -> _PrefixOrder:
    order = sorted(range(len(inputs)), key=lambda i: inputs[i].astype(np.int32).tobytes())
    lengths = (_count_common_tokens(inputs[a], inputs[b]) for a, b in pairwise(order))
    shared_lengths = [0, *(length if length >= _MIN_SHARED_LENGTH else 0 for length in lengths)]
    return [*zip(order, shared_lengths, strict=False)]


def _sort_samples(samples: Sequence[Sample]) -> _SortedSamples:
    """By the prefix that all sequences of a sample have in common."""
    prefixes = []
    for sample in samples:
        prefix, *others = map(_get_input_ids, sample.sequences)
        for input_ids in others:
            prefix = prefix[: _count_common_tokens(prefix, input_ids)]
        prefixes.append(prefix)
    return [(samples[index], shared_length) for index, shared_length in _sort_by_prefix(prefixes)]


def count_distinct_tokens(samples: Sequence[Sample]) -> int:
    """The number of tokens when each shared prefix counts once."""
    sequences = get_sequences(samples)
    if len(sequences) == 1:
        return len(sequences[0])
    order = _sort_by_prefix([*map(_get_input_ids, sequences)])
    return sum(len(sequences[index]) - shared_length for index, shared_length in order)


def pack_sequences(
    sequences: Sequence[TokenSequence], shares_prefixes: bool, keeps_all_tokens: bool = False
) -> PackedBatch:
    """The prefix tree of `sequences` in depth-first order. The losses keep their order."""
    inputs = [x.token_ids if keeps_all_tokens else _get_input_ids(x) for x in sequences]
    order = _sort_by_prefix(inputs) if shares_prefixes else [(i, 0) for i in range(len(inputs))]
    suffixes = [inputs[index][shared_length:] for index, shared_length in order]
    ends, positions = np.empty((2, sum(map(len, suffixes))), np.int64)
    path, stop, loss_indices = np.empty(0, np.int64), 0, {}
    for (index, shared_length), suffix in zip(order, suffixes, strict=True):
        start, stop = stop, stop + len(suffix)
        path = np.r_[path[:shared_length], np.arange(start, stop)]  # The sequence's token indices.
        ends[path], positions[path] = stop, np.arange(len(path))
        loss_indices[index] = path[np.flatnonzero(sequences[index].loss_mask[1:])]
    target_ids = [sequence.token_ids[1:][sequence.loss_mask[1:]] for sequence in sequences]
    return PackedBatch(
        token_ids=np.concatenate(suffixes, dtype=np.int64),
        positions=positions,
        ends=ends,
        loss_indices=np.concatenate([loss_indices[index] for index in range(len(sequences))]),
        target_ids=np.concatenate(target_ids, dtype=np.int64),
    )


def merge_equal_targets(batch: PackedBatch) -> tuple[PackedBatch, np.ndarray | None]:
    """Answers that begin alike predict the same tokens from the same outputs; keep one of each.

    Also returns each original target's index among the remaining ones, or None if all remain.
    """
    keys = batch.loss_indices << 32 | batch.target_ids
    _, kept, indices = np.unique(keys, return_index=True, return_inverse=True)
    if len(kept) == len(keys):
        return batch, None
    loss_indices, target_ids = batch.loss_indices[kept], batch.target_ids[kept]
    return replace(batch, loss_indices=loss_indices, target_ids=target_ids), indices


def split_by_shared_prefix(
    samples: Sequence[Sample], max_tokens: int, caches_prefixes: bool
) -> MicroBatches:
    """Micro-batches of at most `max_tokens` distinct tokens, or of one sample.

    With `caches_prefixes`, micro-batches that share a long prefix are `PrefixGroup`s.
    """
    sizes = {sample: count_distinct_tokens([sample]) for sample in samples}
    ordered = _sort_samples(samples)
    if sum(shared_length for _, shared_length in ordered) <= 0.02 * sum(sizes.values()):
        return split_evenly(samples, max_tokens, sizes.__getitem__)
    starts = [index for index, (_, length) in enumerate(ordered) if length < _MIN_CACHED_LENGTH]
    prefix_groups: MicroBatches = []
    remaining: list[Sample] = []
    for cluster in (ordered[start:stop] for start, stop in pairwise([*starts, len(ordered)])):
        members = [sample for sample, _ in cluster]
        # A cached prefix has no outputs, so none of its tokens may predict a trained one.
        untrained_length = min(int(x.loss_mask.argmax()) - 1 for x in get_sequences(members))
        prefix_length = min(untrained_length, min((x for _, x in cluster[1:]), default=0))
        group_tokens = prefix_length + max(max_tokens - prefix_length, max_tokens // 3)
        groups = _split_in_order(cluster, sizes, group_tokens)
        if caches_prefixes and prefix_length >= _MIN_CACHED_LENGTH and len(groups) > 1:
            # The first group decides which of the prefix's layers use gradient checkpointing.
            groups.sort(key=count_distinct_tokens, reverse=True)
            prefix_groups += [PrefixGroup(x, prefix_length, x is groups[-1]) for x in groups]
        else:
            remaining += members
    return prefix_groups + _split_in_order(_sort_samples(remaining), sizes, max_tokens)


def _split_in_order(
    ordered: _SortedSamples, sizes: dict[Sample, int], max_tokens: int
) -> MicroBatches:
    """The fewest groups of consecutive samples, with the largest group as small as possible."""

    def fill_groups(limit: int) -> MicroBatches:
        groups: MicroBatches = []
        token_count = 0
        for sample, shared_length in ordered:
            token_count += sizes[sample] - shared_length
            if groups and token_count <= limit:
                groups[-1].append(sample)
            else:
                groups.append([sample])
                token_count = sizes[sample]
        return groups

    group_count = len(fill_groups(max_tokens))
    limits = range(max_tokens)
    return fill_groups(bisect_left(limits, True, key=lambda x: len(fill_groups(x)) <= group_count))

"""Choose the rows that `eval_data: FRACTION` holds out of the training data."""

from collections.abc import Sequence

import numpy as np

from burnish.data.loader import ShuffleBuffer
from burnish.recipe import Recipe
from burnish.utils.errors import UserError


def select_held_out_rows(buffers: Sequence[ShuffleBuffer], recipe: Recipe) -> list[np.ndarray]:
    """Return the row IDs to hold out of each of `buffers`. Each must hold an entire source."""
    if any(buffer.next_position for buffer in buffers):
        raise UserError(
            "A fraction of a stream cannot be held out. Give eval_data the split [:1000] of the "
            "same path, and data the split [1000:]."
        )
    indexes = [buffer.store.index for buffer in buffers]
    # One index record per row: that of its first sequence.
    records_by_source = [index[np.unique(index["row"], return_index=True)[1]] for index in indexes]
    row_counts = [max(1, round(recipe.hold_out * len(records))) for records in records_by_source]
    if recipe.defaults_version == 1:
        return [
            np.random.default_rng(recipe.seed).permutation(records["row"])[:row_count]
            for records, row_count in zip(records_by_source, row_counts, strict=True)
        ]
    keys_by_source = [_get_group_keys(records) for records in records_by_source]
    # A prompt that is held out of one source is held out of all sources.
    selected_keys = np.concatenate([*map(_select_keys, keys_by_source, row_counts)])
    return [
        records["row"][np.isin(keys, selected_keys)]
        for records, keys in zip(records_by_source, keys_by_source, strict=True)
    ]


def _get_group_keys(records: np.ndarray) -> np.ndarray:
    """Return the prompt hashes, or the sequence hashes if all `records` have the same prompt."""
    has_single_prompt = len(np.unique(records["prompt_hash"])) == 1
    return records["hash" if has_single_prompt else "prompt_hash"]


def _select_keys(keys: np.ndarray, row_count: int) -> np.ndarray:
    """Return the lowest keys whose groups fit in `row_count` rows, or else the smallest group's."""
    unique_keys, group_sizes = np.unique(keys, return_counts=True)
    selected_indices = []
    for index, group_size in enumerate(group_sizes.tolist()):
        if group_size <= row_count:
            selected_indices.append(index)
            row_count -= group_size
        if not row_count:
            break
    return unique_keys[selected_indices or np.argsort(group_sizes, kind="stable")[:1]]

"""Convert pre-tokenized rows to token sequences."""

from collections.abc import Sequence

import numpy as np

from burnish.data.content import Pretokenized
from burnish.data.diagnostics import RowError
from burnish.data.packing import IGNORE_INDEX
from burnish.data.sample import TokenSequence


def join_source_and_target(source: np.ndarray, target: np.ndarray) -> TokenSequence:
    token_ids = np.concatenate([source, target])
    return TokenSequence(token_ids, np.arange(len(token_ids)) >= len(source))


def _convert_token_ids(token_ids: Sequence[int], column: str) -> np.ndarray:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < 2**31:
        raise RowError(f"{column!r} has a value that is not a valid token ID.")
    return np.array(token_ids, np.int32)


def read_pretokenized_row(row: Pretokenized, is_encoder_decoder: bool) -> TokenSequence:
    """Validate `row`, and remove the positions where its attention mask is 0."""
    token_ids, labels = _convert_token_ids(row.input_ids, "input_ids"), row.labels
    if row.attention_mask is None:
        attention_mask = np.ones(len(token_ids), bool)
    else:
        attention_mask = np.array(row.attention_mask, bool)
    if is_encoder_decoder:
        if labels is None or not attention_mask.any():
            raise RowError("An encoder-decoder model needs 'input_ids' and 'labels'.")
        source_ids = token_ids[attention_mask]
        target_ids = [label for label in labels if label != IGNORE_INDEX]
        return join_source_and_target(source_ids, _convert_token_ids(target_ids, "labels"))
    labels = token_ids if labels is None else np.array(labels)
    if len(labels) != len(token_ids):
        raise RowError("The labels are not a list as long as 'input_ids'.")
    if ((labels != token_ids) & (labels != IGNORE_INDEX))[attention_mask].any():
        raise RowError("Each label must be -100 or the token at the same index, not shifted.")
    return TokenSequence(token_ids[attention_mask], labels[attention_mask] != IGNORE_INDEX)

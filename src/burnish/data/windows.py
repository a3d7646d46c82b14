"""Split tokenized plain text into fixed-length windows."""

from collections.abc import Iterator, Sequence

import numpy as np

from burnish.data.sample import TokenSequence


class WindowSplitter:
    """Consecutive windows overlap by one token, so that every token is a target exactly once."""

    def __init__(
        self, window_length: int, packs_documents: bool, pending_tokens: Sequence[int] = ()
    ) -> None:
        self.window_length, self.packs_documents = window_length, packs_documents
        self.pending_tokens = np.array(pending_tokens, np.int32)

    def add_tokens(
        self, token_ids: np.ndarray, is_document_end: bool, weight: float = 1.0
    ) -> Iterator[TokenSequence]:
        """Append `token_ids`, and yield the windows that they complete."""
        self.pending_tokens = np.concatenate([self.pending_tokens, token_ids])
        while len(self.pending_tokens) >= self.window_length:
            window = self.pending_tokens[: self.window_length]
            self.pending_tokens = self.pending_tokens[self.window_length - 1 :]
            yield _create_sequence(window, weight)
        if is_document_end and not self.packs_documents:
            yield from self.flush(weight)

    def flush(self, weight: float = 1.0) -> Iterator[TokenSequence]:
        remainder, self.pending_tokens = self.pending_tokens, self.pending_tokens[:0]
        if len(remainder) > 1:
            yield _create_sequence(remainder, weight)


def _create_sequence(token_ids: np.ndarray, weight: float) -> TokenSequence:
    """Return a sequence in which every token but the first is trained."""
    return TokenSequence(token_ids, np.arange(len(token_ids)) > 0, weight)

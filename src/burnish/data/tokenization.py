"""Tokenize text segments such that no token spans two segments."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from burnish.data.sample import TokenSequence
from burnish.data.turns import Segment
from burnish.utils.text import CHUNK_CHARACTER_COUNT, find_chunk_end

_SEPARATOR = "\ue000"  # A private-use character, which never merges with adjacent text.
_CONTEXT_CHARACTER_COUNT = 32


class SegmentTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        probe_texts = [_SEPARATOR, "a", _SEPARATOR + "a"]
        self._separator_ids, letter_ids, combined_ids = self._encode_texts(probe_texts)
        # SentencePiece prepends a space to a text, and some special tokens strip the next space.
        self._is_context_sensitive = combined_ids != self._separator_ids + letter_ids or any(
            token.rstrip for token in tokenizer.added_tokens_decoder.values()
        )

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def _encode_chunks(self, chunks: list[tuple[str, str]]) -> list[list[int]]:
        """For each (context, text), return the text's IDs as they follow the context's IDs."""
        chunk_ids = self._encode_texts([context + text for context, text in chunks])
        for index, (context, text) in enumerate(chunks):
            if context:
                (context_ids,) = self._encode_texts([context])
                if chunk_ids[index][: len(context_ids)] != context_ids:  # A token spans both.
                    context_ids = self._separator_ids
                    (chunk_ids[index],) = self._encode_texts([_SEPARATOR + text])
                chunk_ids[index] = chunk_ids[index][len(context_ids) :]
        return chunk_ids

    def encode_segments(
        self, inputs: Sequence[tuple[str, Sequence[Segment]]]
    ) -> list[TokenSequence]:
        """Each of `inputs` is the text that precedes a sequence, if any, and its segments."""
        # System prompts and turn headers repeat, so each unique (context, text) is tokenized once.
        chunk_indices: dict[tuple[str, str], int] = {}
        entries: list[tuple[int, bool]] = []  # (chunk index, is_trained) of all sequences.
        entry_offsets = [0]  # The boundaries between sequences in `entries`.
        for context, segments in inputs:
            for text, is_trained in segments:
                start = 0
                while start < len(text):
                    end = len(text)
                    if end > CHUNK_CHARACTER_COUNT:
                        end = find_chunk_end(text, start)
                    context = (
                        context[-_CONTEXT_CHARACTER_COUNT:] if self._is_context_sensitive else ""
                    )
                    chunk_text = text[start:end]
                    index = chunk_indices.setdefault((context, chunk_text), len(chunk_indices))
                    entries.append((index, is_trained))
                    context, start = chunk_text, end
            entry_offsets.append(len(entries))

        chunks = [*chunk_indices]
        # A batch holds at most the text of 64 full-size chunks, to bound the tokenizer's memory.
        max_chunk_length = max((len(text) for _, text in chunks), default=1)
        batch_size = max(64, 64 * CHUNK_CHARACTER_COUNT // max_chunk_length)
        chunk_ids: list[list[int]] = []
        for start in range(0, len(chunks), batch_size):
            chunk_ids += self._encode_chunks(chunks[start : start + batch_size])

        entry_ids = [chunk_ids[index] for index, _ in entries]
        lengths = [*map(len, entry_ids)]
        token_ids = np.fromiter(chain.from_iterable(entry_ids), np.int32, sum(lengths))
        loss_mask = np.repeat(np.array([is_trained for _, is_trained in entries], bool), lengths)
        token_offsets = np.cumsum([0, *lengths])[entry_offsets].tolist()
        return [
            TokenSequence(token_ids[start:end], loss_mask[start:end])
            for start, end in pairwise(token_offsets)
        ]

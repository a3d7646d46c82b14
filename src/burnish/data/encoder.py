"""Encode rows as token sequences with loss masks."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from burnish.data.content import Chat, Content, Pretokenized, PromptCompletion, Record
from burnish.data.diagnostics import RowError, RowProblem, SkippedRowError, describe_row_error
from burnish.data.pretokenized import join_source_and_target, read_pretokenized_row
from burnish.data.prompt_hash import hash_prompt
from burnish.data.readers.row import Row
from burnish.data.reasoning import has_unclosed_think_block
from burnish.data.rendering import Renderer
from burnish.data.row_function import RowFunction
from burnish.data.sample import Sample, TokenSequence, create_samples
from burnish.data.schemas import RowSchema, detect_schema
from burnish.data.tokenization import SegmentTokenizer
from burnish.data.truncation import (
    CharacterBoundaries,
    drop_earlier_turns,
    find_turn_starts,
    truncate_prompt,
)
from burnish.data.turns import Segment
from burnish.data.vocabulary import Vocabulary
from burnish.recipe import Recipe, Source

_NO_TRAINED_TOKENS = RowProblem(
    "Nothing to train on (an empty answer or text, or no assistant turn); skipped."
)
_EMPTY_PROMPT = RowProblem("The prompt is empty; trained on as it is.")
_CONTROL_TOKEN_IN_TEXT = RowProblem(
    "It contains the text of an end or turn token, which is trained as plain text."
)


@dataclass(frozen=True)
class ModelLimits:
    """The model's constraints on its input sequences."""

    context_length: int | None
    vocabulary_size: int
    # If true, the encoder reads a sequence's untrained prefix, and the decoder the rest.
    is_encoder_decoder: bool


@dataclass
class EncodedRow:
    """The result of encoding one row, or one of the rows that the row function returned for it."""

    schema_name: str = ""
    columns: tuple[str, ...] = ()
    used_columns: frozenset[str] = frozenset()
    sequences: list[TokenSequence] = field(default_factory=list)
    is_chosen: tuple[bool, ...] = ()  # For each sequence, under a preference objective.
    has_rejected: bool = False
    is_text: bool = False  # If true, the single sequence has yet to be split into windows.
    character_count: int = 0
    problems: list[RowProblem] = field(default_factory=list)
    is_prompt_empty: bool = False  # Every column of the prompt template is empty.
    # The added tokens that end trained turns, if they may differ from the default stop token.
    stop_ids: tuple[int, ...] = ()
    prompt_hash: int | None = None  # Set only with `hold_out`, and not for plain text.

    def get_samples(self) -> list[Sample]:
        if self.is_chosen:
            return [Sample((*self.sequences,), self.is_chosen)]
        return create_samples(self.sequences)


class Answer(NamedTuple):
    """A prompt with one answer, and its sequences once it is tokenized."""

    content: Content
    is_chosen: bool = True
    sequences: Sequence[TokenSequence] = ()


class _RenderedRow(NamedTuple):
    """A row before tokenization. Without `answers`, `result` is already final."""

    result: EncodedRow
    answers: Sequence[tuple[Answer, list[list[Segment]]]] = ()
    weight: float = 1.0


class RowEncoder:
    """For supervised data, where each sequence is a sample."""

    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        row_function: RowFunction,
        vocabulary: Vocabulary,
        limits: ModelLimits,
        has_binary_labels: bool = False,
    ) -> None:
        self.recipe = recipe
        self.source = source
        self.row_function = row_function
        self.vocabulary = vocabulary
        self.has_binary_labels = has_binary_labels
        self.context_length = limits.context_length or sys.maxsize
        self.max_length = recipe.max_length or recipe.context or self.context_length
        self.is_encoder_decoder = limits.is_encoder_decoder
        self.vocabulary_size = limits.vocabulary_size
        self.tokenizer = SegmentTokenizer(vocabulary.tokenizer)
        self.added_token_ids = set(vocabulary.tokenizer.added_tokens_decoder)
        self.renderer = Renderer(recipe, source, vocabulary, limits.is_encoder_decoder)
        self.boundaries = CharacterBoundaries(vocabulary.tokenizer)

    def __call__(self, rows: Sequence[Row], epoch: int) -> list[list[EncodedRow]]:
        """Return at least one result for each of `rows`."""
        rendered_by_row = [self._render_row(row, epoch) for row in rows]
        texts = [
            ("" if row.is_first_chunk else "a", segments)
            for row, rendered_rows in zip(rows, rendered_by_row, strict=True)
            for rendered in rendered_rows
            for _, segment_lists in rendered.answers
            for segments in segment_lists
        ]
        tokenized = iter(self.tokenizer.encode_segments(texts))
        for row, rendered_rows in zip(rows, rendered_by_row, strict=True):
            for result, rendered_answers, weight in rendered_rows:
                answers = [
                    answer._replace(sequences=[next(tokenized) for _ in segment_lists])
                    for answer, segment_lists in rendered_answers
                ]
                try:
                    if answers:
                        self._finalize_result(row, result, answers)
                except RowError as error:
                    result.problems, result.character_count = [describe_row_error(error)], 0
                if weight != 1:
                    result.sequences = [
                        replace(sequence, weight=weight) for sequence in result.sequences
                    ]
        return [
            [rendered.result for rendered in rendered_rows] for rendered_rows in rendered_by_row
        ]

    def _render_row(self, row: Row, epoch: int) -> list[_RenderedRow]:
        try:
            outputs = self.row_function(row, epoch)
        except RowError as error:
            return [_RenderedRow(EncodedRow(problems=[RowProblem(str(error), is_fatal=True)]))]
        if not outputs:
            problem = RowProblem("The function returned no row; skipped.")
            return [_RenderedRow(EncodedRow(problems=[problem]))]
        return [self._render_values(values, row.is_last_chunk) for values in outputs]

    def _render_values(self, values: dict[str, Any], is_last_chunk: bool) -> _RenderedRow:
        result, rendered_answers = EncodedRow(), []
        try:
            flags = self.has_binary_labels, self.recipe.is_preference
            schema = detect_schema(values, self.source, *flags)
            result.schema_name = schema.name
            result.used_columns = schema.used_columns
            result.columns = tuple(values)
            record = schema.read_record(values)
            result.has_rejected = schema.has_rejected_column or record.rejected is not None
            if not record.weight:
                raise SkippedRowError("Its weight is 0")
            answers = self._select_answers(record, schema)
            if self.recipe.hold_out:
                result.prompt_hash = hash_prompt(record.content, self.source.train_after)
            for answer in answers:
                content = self.renderer.convert_content(answer.content, is_last_chunk)
                messages = content.messages if isinstance(content, Chat) else ()
                if any(map(has_unclosed_think_block, messages)):
                    raise SkippedRowError("An answer's <think> block is never closed")
                if record.weight != 1 and self.recipe.join and isinstance(content, str):
                    raise RowError("Packed documents cannot have a weight each. Set join to false.")
                segment_lists, has_control_token = self.renderer.render_content(content)
                if has_control_token:
                    result.problems = [_CONTROL_TOKEN_IN_TEXT]
                rendered_answers.append((answer._replace(content=content), segment_lists))
        except RowError as error:
            result.problems = [describe_row_error(error)]
            return _RenderedRow(result)
        result.is_prompt_empty = record.is_prompt_empty
        result.character_count = sum(
            len(text)
            for _, segment_lists in rendered_answers
            for segments in segment_lists
            for text, _ in segments
        )
        return _RenderedRow(result, rendered_answers, record.weight)

    def _select_answers(self, record: Record, schema: RowSchema) -> list[Answer]:
        if record.label is False:
            raise SkippedRowError("Its label is false")
        return [Answer(record.content)]

    def _finalize_result(self, row: Row, result: EncodedRow, answers: list[Answer]) -> None:
        """Add special tokens to the sequences, validate them, and store them in `result`."""
        content, sequences = answers[0].content, [*answers[0].sequences]
        if isinstance(content, str):
            result.is_text = True
            if content.strip() or not (row.is_first_chunk and row.is_last_chunk):
                sequences = [self._add_bos_eos(sequences[0], row.is_first_chunk, row.is_last_chunk)]
            else:
                sequences = []
        else:
            sequences = self._complete_sequences(result, answers[0])
            if max(map(len, sequences), default=0) > self.max_length:
                trimmed = self._trim_sequences(content, sequences) if self._trims else []
                self._report_overflow(result, sequences, trimmed)
                sequences = trimmed
            result.stop_ids = self._find_stop_ids(content, sequences)
            if self.recipe.train_on == "all" and not isinstance(content, Pretokenized):
                for sequence in sequences[-1:]:  # A chat's last sequence contains all its turns.
                    sequence.loss_mask[1 : np.flatnonzero(sequence.loss_mask)[-1]] = True
        self._require_known_tokens(sequences)
        result.sequences = sequences
        if not sequences and result.problems in ([], [_CONTROL_TOKEN_IN_TEXT]):
            result.problems = [_NO_TRAINED_TOKENS]

    def _complete_sequences(self, result: EncodedRow, answer: Answer) -> list[TokenSequence]:
        """Return the sequences of `answer` that have trained tokens, with their special tokens."""
        content, sequences = answer.content, answer.sequences
        if isinstance(content, Pretokenized):
            sequences = [read_pretokenized_row(content, self.is_encoder_decoder)]
        elif self.is_encoder_decoder and sequences:
            source_ids, target_ids = (self._add_bos_eos(side).token_ids for side in sequences)
            sequences = [join_source_and_target(source_ids, target_ids)]
            completion_ids = target_ids[len(self.vocabulary.bos_ids) : -1]
            if self.vocabulary.tokenizer.unk_token_id in completion_ids:
                problem = RowProblem("The tokenizer lacks a character of the completion.")
                _add_problem(result, problem)
        elif isinstance(content, PromptCompletion):
            sequences = [self._add_bos_eos(sequence) for sequence in sequences]
        for sequence in sequences:
            sequence.loss_mask[:1] = False
        # A completion that consists of only the EOS token is never trained on.
        min_trained_count = 2 if isinstance(content, PromptCompletion) else 1
        sequences = [x for x in sequences if x.trained_token_count >= min_trained_count]
        if sequences and _has_empty_prompt(content):
            _add_problem(result, _EMPTY_PROMPT)
        return sequences

    def _require_known_tokens(self, sequences: Sequence[TokenSequence]) -> None:
        for sequence in sequences:
            out_of_range_ids = sequence.token_ids[sequence.token_ids >= self.vocabulary_size]
            if (
                len(out_of_range_ids)
                and not np.isin(out_of_range_ids, self.vocabulary.new_token_ids).all()
            ):
                raise RowError(
                    f"It has a token beyond the model's vocabulary of {self.vocabulary_size:,}."
                )

    def _find_stop_ids(
        self, content: Content, sequences: Sequence[TokenSequence]
    ) -> tuple[int, ...]:
        """Return the added tokens that end a trained span, if they may differ from the default."""
        if not (isinstance(content, Chat) and _may_have_extra_stop_tokens(content)):
            return ()
        span_end_ids: list[int] = []
        for sequence in sequences:
            is_span_end = sequence.loss_mask & ~np.append(sequence.loss_mask[1:], False)
            span_end_ids += sequence.token_ids[is_span_end].tolist()
        return tuple(sorted(self.added_token_ids.intersection(span_end_ids)))

    def _add_bos_eos(
        self, sequence: TokenSequence, add_bos: bool = True, add_eos: bool = True
    ) -> TokenSequence:
        """Prepend the tokenizer's BOS tokens, if any, unless they are present; append EOS."""
        bos_ids, token_ids = self.vocabulary.bos_ids, sequence.token_ids
        prefix = bos_ids if add_bos and token_ids[: len(bos_ids)].tolist() != bos_ids else []
        suffix = [self.vocabulary.eos_id] if add_eos else []
        return TokenSequence(
            np.concatenate([prefix, token_ids, suffix], dtype=np.int32, casting="unsafe"),
            np.concatenate(
                [np.zeros(len(prefix), bool), sequence.loss_mask, np.ones(len(suffix), bool)]
            ),
        )

    @property
    def _trims(self) -> bool:
        return self.recipe.overflow == "trim"

    def _report_overflow(
        self,
        result: EncodedRow,
        sequences: Sequence[TokenSequence],
        trimmed: Sequence[TokenSequence],
    ) -> None:
        """Add the problem that `sequences` are too long. `trimmed` is what remains of them."""
        max_length = max(map(len, sequences))
        lost_token_count = sum(map(len, sequences)) - sum(map(len, trimmed))
        cause = f"Longer than max_length ({self.max_length})"
        if self.recipe.overflow == "error" and not self.source.stream:
            hint = "Set max_length to {max_length}, or overflow to skip or trim."
            if max_length > self.context_length:
                cause = (
                    f"Longer than the model's context ({self.context_length}), up to {{max_length}}"
                )
                hint = "Set overflow to skip or trim."
            problem = RowProblem(f"{cause}. {hint}", is_fatal=True, max_length=max_length)
        elif not self._trims:
            message = f"{cause}, up to {{max_length}}; skipped."
            problem = RowProblem(message, max_length=max_length, lost_token_count=lost_token_count)
        else:
            outcome = "; trimmed." if trimmed else " even when trimmed to the answer; skipped."
            problem = RowProblem(cause + outcome, lost_token_count=lost_token_count)
        result.problems.append(problem)
        if not trimmed:
            result.character_count = 0

    def _drop_turns(self, chats: list[Chat], turn_starts: list[int]) -> list[list[TokenSequence]]:
        """Encode `chats` from the first of `turn_starts` at which all fit, or else the last."""

        def encode_from_turn(start: int) -> list[list[TokenSequence]]:
            rendered = (self.renderer.render_content(drop_earlier_turns(x, start)) for x in chats)
            return [
                self.tokenizer.encode_segments([("", segments) for segments in segment_lists])
                for segment_lists, _ in rendered
            ]

        def is_short_enough(start: int) -> bool:
            return max(map(len, chain.from_iterable(encode_from_turn(start)))) <= self.max_length

        index = bisect_left(turn_starts[:-1], True, key=is_short_enough)
        return encode_from_turn(turn_starts[index])

    def _trim_sequences(
        self, content: Content, sequences: list[TokenSequence]
    ) -> list[TokenSequence]:
        if isinstance(content, Chat) and (turn_starts := find_turn_starts(content)):
            (sequences,) = self._drop_turns([content], turn_starts)
        candidates = (
            truncate_prompt(sequence, self.max_length, self.added_token_ids, self.boundaries)
            for sequence in sequences
        )
        return [*filter(None, candidates)]


def _add_problem(result: EncodedRow, problem: RowProblem) -> None:
    """A row is counted once, even if both of its answers have `problem`."""
    if problem not in result.problems:
        result.problems.append(problem)


def _may_have_extra_stop_tokens(chat: Chat) -> bool:
    """Return whether a turn may end with a different token than a text-only answer does."""
    return bool(chat.variables) or any("tool_calls" in message for message in chat.messages)


def _has_empty_prompt(content: Content) -> bool:
    if isinstance(content, Chat):
        return any(
            message["role"] == "user" and not message["content"].strip()
            for message in content.messages
        )
    return isinstance(content, PromptCompletion) and not content.prompt.strip()

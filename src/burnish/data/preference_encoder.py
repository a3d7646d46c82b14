"""Encode a row of preference data as one sample: a prompt with one or two labeled answers."""

from dataclasses import replace

import numpy as np

from burnish.data.content import Chat, Content, PromptCompletion, Record
from burnish.data.diagnostics import RowError, SkippedRowError
from burnish.data.encoder import Answer, EncodedRow, RowEncoder
from burnish.data.messages import is_trained
from burnish.data.readers.row import Row
from burnish.data.records import mask_messages
from burnish.data.rendering import convert_to_chat
from burnish.data.sample import Sample, TokenSequence
from burnish.data.schemas import RowSchema
from burnish.data.truncation import find_turn_starts, truncate_common_prompt

_EMPTY_ANSWER = "An answer is empty"


class PreferenceEncoder(RowEncoder):
    def _select_answers(self, record: Record, schema: RowSchema) -> list[Answer]:
        is_kto = self.recipe.objective == "kto"
        if record.labeled_sequences:
            answers = [Answer(*item) for item in record.labeled_sequences]
            if is_kto or len({answer.is_chosen for answer in answers}) == 2:
                return answers
        elif record.rejected is not None:
            (chosen,) = super()._select_answers(record, schema)
            contents = chosen.content, record.rejected
            if any(isinstance(content, Chat) for content in contents):
                contents = _ensure_chat(contents[0]), _ensure_chat(contents[1])
            return [Answer(contents[0], True), Answer(contents[1], False)]
        elif is_kto and record.label is not None:
            return [Answer(_mask_earlier_answers(record.content), record.label)]
        elif schema.has_rejected_column:
            raise SkippedRowError(_EMPTY_ANSWER)
        if is_kto:
            raise RowError(
                "objective: kto needs chosen and rejected, or a column named label that is true or "
                "false (1 or 0; yes or no). A function can convert other columns and values."
            )
        hint = "Name other columns with --completion and --rejected."
        if record.label is not None:
            hint = "For answers with a label, use objective: kto."
        raise RowError(f"objective: {self.recipe.objective} needs chosen and rejected. {hint}")

    def _finalize_result(self, row: Row, result: EncodedRow, answers: list[Answer]) -> None:
        answers = [x._replace(sequences=self._complete_sequences(result, x)) for x in answers]
        if not all(answer.sequences for answer in answers):
            raise SkippedRowError(_EMPTY_ANSWER)
        sample = _create_sample(answers)
        _require_comparable(sample)
        if sample.max_length > self.max_length:
            trimmed = self._trim_answers(answers) if self._trims else Sample(())
            self._report_overflow(result, sample.sequences, trimmed.sequences)
            if not trimmed.sequences:
                return
            sample = trimmed
        self._require_known_tokens(sample.sequences)
        result.sequences, result.is_chosen = [*sample.sequences], sample.is_chosen
        stop_ids = {y for x in answers for y in self._find_stop_ids(x.content, x.sequences)}
        result.stop_ids = tuple(sorted(stop_ids))

    def _trim_answers(self, answers: list[Answer]) -> Sample:
        """Shorten the prompt in the same way for each answer. No answer is cut."""
        chats = [answer.content for answer in answers if isinstance(answer.content, Chat)]
        if chats:
            answer_index = [*map(is_trained, chats[0].messages)].index(True)
            if turn_starts := [x for x in find_turn_starts(chats[0]) if x < answer_index]:
                sequence_lists = self._drop_turns(chats, turn_starts)
                answers = [
                    answer._replace(sequences=sequences)
                    for answer, sequences in zip(answers, sequence_lists, strict=True)
                ]
        sample = _create_sample(answers)
        sequences = truncate_common_prompt(
            sample.sequences, self.max_length, self.added_token_ids, self.boundaries
        )
        return replace(sample, sequences=(*sequences,))


def _ensure_chat(content: Content) -> Content:
    return convert_to_chat(content) if isinstance(content, PromptCompletion) else content


def _mask_earlier_answers(content: Content) -> Content:
    """A chat's label applies to the turns after its last user message."""
    if not isinstance(content, Chat):
        return content
    messages = content.messages
    start = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    return replace(content, messages=mask_messages(messages[:start]) + messages[start:])


def _create_sample(answers: list[Answer]) -> Sample:
    sequences = tuple(sequence for answer in answers for sequence in answer.sequences)
    return Sample(sequences, tuple(x.is_chosen for x in answers for _ in x.sequences))


def _require_comparable(sample: Sample) -> None:
    chosen, rejected = sample.get_answer(True), sample.get_answer(False)
    if not (chosen and rejected):
        return
    if [*map(TokenSequence.to_bytes, chosen)] == [*map(TokenSequence.to_bytes, rejected)]:
        raise SkippedRowError("The chosen and the rejected answer are identical")
    prompt, other_prompt = (x.token_ids[: x.prompt_length] for x in (chosen[0], rejected[0]))
    if not np.array_equal(prompt, other_prompt):
        raise SkippedRowError("The chosen and the rejected answer follow different prompts")

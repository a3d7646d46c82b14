"""Detect a row's schema from its column names, and convert the row to a `Record`."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from burnish.data import records, row_metadata
from burnish.data.columns import (
    describe_missing_column,
    find_column,
    is_template,
    parse_structured_value,
    require_text,
)
from burnish.data.content import Chat, Pretokenized, PromptCompletion, Record
from burnish.data.diagnostics import RowError
from burnish.data.messages import read_messages
from burnish.data.readers.row import normalize_name
from burnish.data.records import Cell
from burnish.data.row_template import (
    find_subscripted_columns,
    get_referenced_columns,
    render_row_template,
)
from burnish.recipe import ReaderSettings

RowValues = dict[str, Any]
ColumnGetter = Callable[[RowValues], Any]
RecordReader = Callable[[RowValues], Record]

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents")
_SYSTEM_COLUMNS = ("system", "systemInstruction", "system_instruction", "instructions")
_TOOL_COLUMNS = ("tools", "functions", "toolConfig")
_CHOSEN_COLUMNS = ("chosen", "preferred_output")
_REJECTED_COLUMNS = ("rejected", "non_preferred_output", "rejected_messages", "rejected_response")
_KNOWN_COLUMNS = {"input_ids", "labels", *_CHAT_COLUMNS, "prompt", "completion", "chosen", "text"}
_KNOWN_COLUMNS |= {"instruction", "input", "output", "history", "system", "tools"}
# Common names of prompt and completion columns, in the order that error messages suggest them.
_PROMPT_NAMES = (
    "question",
    "query",
    "problem",
    "source",
    "dialogue",
    "document",
    "article",
    "input",
)
_COMPLETION_NAMES = ("answer", "response", "solution", "target", "summary", "output", "label")


@dataclass(frozen=True)
class RowSchema:
    name: str
    used_columns: frozenset[str]
    read_record: RecordReader
    has_rejected_column: bool


def _get_column_settings(settings: ReaderSettings) -> tuple[str | None, ...]:
    return settings.text, settings.prompt, settings.completion, settings.rejected, settings.messages


def get_configured_columns(settings: ReaderSettings) -> set[str]:
    return {
        name
        for setting in filter(None, _get_column_settings(settings))
        for name in (*get_referenced_columns(setting), *find_subscripted_columns(setting))
    }


def get_header_names(settings: ReaderSettings) -> set[str]:
    """Return the column names that identify a table's header row."""
    configured_names = {*map(normalize_name, get_configured_columns(settings))}
    return configured_names or _KNOWN_COLUMNS | {*_PROMPT_NAMES, *_COMPLETION_NAMES}


def detect_schema(
    values: RowValues,
    settings: ReaderSettings,
    has_binary_labels: bool = False,
    is_preference: bool = False,
) -> RowSchema:
    """With `is_preference`, a row's pair takes precedence over its supervised answer."""
    flags = bool(settings.train_after), has_binary_labels, is_preference
    return _build_schema(tuple(values), *_get_column_settings(settings), *flags)


@dataclass
class _ColumnResolver:
    """Creates getters for a row's columns, and records the columns that they read."""

    names: tuple[str, ...]
    prompt_setting: str | None
    completion_setting: str | None
    rejected_setting: str | None
    is_preference: bool
    used_names: set[str]

    def find_column(self, *candidates: str) -> str | None:
        return next(filter(None, (find_column(name, self.names) for name in candidates)), None)

    def use_column(self, setting: str) -> ColumnGetter:
        """`setting` is a column name or a row template."""
        self.used_names.update(filter(None, map(self.find_column, get_referenced_columns(setting))))
        if is_template(setting):
            self.used_names.update(set(find_subscripted_columns(setting)).intersection(self.names))
            return lambda values: render_row_template(setting, values)
        if (column := self.find_column(setting)) is None:
            raise RowError(describe_missing_column(setting, self.names))
        return lambda values: values[column]

    def use_optional(self, *candidates: str) -> ColumnGetter:
        column = self.find_column(*candidates)
        return self.use_column(column) if column else lambda _: None

    def use_metadata(self, *candidates: str) -> ColumnGetter:
        """Like `use_optional`, but skip the columns that already supply the row's text."""
        unused = (name for name in candidates if self.find_column(name) not in self.used_names)
        return self.use_optional(*unused)

    def use_rejected(self, *candidates: str) -> ColumnGetter:
        if self.rejected_setting:
            return self.use_column(self.rejected_setting)
        return self.use_metadata(*(_REJECTED_COLUMNS if self.is_preference else candidates))

    def use_cell(self, setting: str) -> Callable[[RowValues], Cell]:
        get_value = self.use_column(setting)
        return lambda values: Cell(get_value(values), setting)


@lru_cache(256)
def _build_schema(
    column_names: tuple[str, ...],
    text_setting: str | None,
    prompt_setting: str | None,
    completion_setting: str | None,
    rejected_setting: str | None,
    messages_setting: str | None,
    has_train_after: bool,
    has_binary_labels: bool,
    is_preference: bool,
) -> RowSchema:
    columns = _ColumnResolver(
        column_names, prompt_setting, completion_setting, rejected_setting, is_preference, set()
    )
    if text_setting is not None:
        name, reader = "text", _create_text_reader(columns, text_setting)
    elif messages_setting is not None:
        name, reader = "chats", _create_chat_reader(columns, messages_setting)
    else:
        name, reader = _select_reader(columns, has_train_after)
    if name not in ("text", "input_ids"):
        reader = _add_answer_metadata(columns, reader, has_binary_labels)
    if columns.find_column("weight"):
        reader = _add_weight(columns.use_metadata("weight"), reader)
    has_rejected_column = bool(rejected_setting or columns.find_column(*_REJECTED_COLUMNS))
    return RowSchema(name, frozenset(columns.used_names), reader, has_rejected_column)


def _select_reader(columns: _ColumnResolver, has_train_after: bool) -> tuple[str, RecordReader]:
    """Return the name and reader of the first schema that matches `columns`."""
    find = columns.find_column
    prompt_setting, completion_setting = columns.prompt_setting, columns.completion_setting
    is_automatic = prompt_setting is None and completion_setting is None
    if is_automatic and columns.is_preference and find("sequences"):
        return "input_ids", _create_labeled_sequence_reader(columns)
    if is_automatic and find("input_ids") and not columns.is_preference:
        return "input_ids", _create_pretokenized_reader(columns)
    if is_automatic and (chat := find(*_CHAT_COLUMNS)):
        return "chats", _create_chat_reader(columns, chat)
    prompt = prompt_setting or find("prompt")
    instruction = None if prompt_setting else find("instruction")
    chosen = None if completion_setting else find(*_CHOSEN_COLUMNS)
    if not (chosen and columns.is_preference):
        if prompt and (completion := completion_setting or find("completion")):
            return "prompt and completion", _create_pair_reader(columns, prompt, completion)
        if instruction and (completion := completion_setting or find("output")):
            return "Alpaca", _create_pair_reader(columns, instruction, completion, is_alpaca=True)
    if chosen:
        if instruction and not prompt:
            return "Alpaca", _create_pair_reader(columns, instruction, chosen, is_alpaca=True)
        if prompt := prompt or find("question", "query", "problem", "input"):
            return "prompt and chosen", _create_pair_reader(columns, prompt, chosen)
        return "chosen", _create_pair_reader(columns, None, chosen)
    if is_automatic and (text := find("text")):
        if (label := find("label", "labels")) and not has_train_after:
            raise RowError(
                f"It is unclear whether to train on {label!r}. To predict it, set --prompt "
                f"{shlex.quote(text)} --completion {shlex.quote(label)}. To train on the text "
                f"alone, set --text {shlex.quote(text)}."
            )
        return "text", _create_text_reader(columns, text)
    if is_automatic and find("instructions") and find("input") and find("output"):
        return "input and output", _create_pair_reader(columns, "input", "output")
    if is_automatic and find("query") and find("response"):
        return "query and response", _create_pair_reader(columns, "query", "response")
    if columns.is_preference:
        raise RowError(
            f"It is unclear which answer is preferred. The columns are: "
            f"{_list_columns(columns.names)}. Name them with --prompt, --completion (the chosen "
            "answer) and --rejected; for kto, a column named label can replace --rejected."
        )
    message = _describe_unknown_schema(columns.names, prompt_setting, completion_setting)
    if prompt and not completion_setting:
        message = f"It has a prompt but no 'completion'. {message}"
    raise RowError(message)


def _create_text_reader(columns: _ColumnResolver, setting: str) -> RecordReader:
    get_text = columns.use_column(setting)
    return lambda values: Record(require_text(get_text(values), setting))


def _create_pretokenized_reader(columns: _ColumnResolver) -> RecordReader:
    names = "input_ids", "labels", "completion_mask", "attention_mask"
    getters = [columns.use_optional(name) for name in names]
    return lambda values: Record(_parse_pretokenized(*(getter(values) for getter in getters)))


def _create_labeled_sequence_reader(columns: _ColumnResolver) -> RecordReader:
    get_items = columns.use_column("sequences")

    def read_record(values: RowValues) -> Record:
        items = parse_structured_value(get_items(values), "'sequences'")
        if not (items and isinstance(items, list) and all(map(is_labeled, items))):
            raise RowError("Each of 'sequences' needs input_ids, labels and a boolean chosen.")
        sequences = [
            (_parse_pretokenized(item["input_ids"], item["labels"], None, None), item["chosen"])
            for item in items
        ]
        return Record(sequences[0][0], labeled_sequences=(*sequences,))

    def is_labeled(item: Any) -> bool:
        has_keys = isinstance(item, dict) and {"input_ids", "labels", "chosen"} <= item.keys()
        return has_keys and isinstance(item["chosen"], bool)

    return read_record


def _create_chat_reader(columns: _ColumnResolver, column: str) -> RecordReader:
    get_turns = columns.use_column(column)
    get_system = columns.use_optional(*_SYSTEM_COLUMNS)
    get_tools = columns.use_optional(*_TOOL_COLUMNS)
    get_chosen = columns.use_metadata(*_CHOSEN_COLUMNS, "completion", "response")
    get_rejected = columns.use_rejected(*_REJECTED_COLUMNS)

    def read_record(values: RowValues) -> Record:
        turns, system, tools = get_turns(values), get_system(values), get_tools(values)
        last_turn = turns[-1] if isinstance(turns, list) and turns else None
        if isinstance(last_turn, dict) and last_turn.get("candidates"):
            chat = records.build_chat(read_messages(turns[:-1], column), system, tools)
            return records.build_candidates(chat, last_turn["candidates"])
        messages, chosen = read_messages(turns, column), get_chosen(values)
        rejected = Cell(get_rejected(values), "rejected")
        is_answered = bool(messages) and messages[-1]["role"] == "assistant"
        if not (is_answered or row_metadata.is_blank(chosen)):
            prompt = Cell(messages, column)
            return records.build_preference(prompt, Cell(chosen, "chosen"), rejected, system, tools)
        chat = records.build_chat(messages, system, tools)
        if not is_answered or row_metadata.is_blank(rejected.value):
            return Record(chat)
        prompt = Cell(messages[:-1] or "", column)  # `rejected` replaces the last answer.
        answer = Cell(messages[-1:], column)
        return records.build_preference(prompt, answer, rejected, system, tools)

    return read_record


def _create_pair_reader(
    columns: _ColumnResolver, prompt_column: str | None, answer_column: str, is_alpaca: bool = False
) -> RecordReader:
    get_prompt = columns.use_cell(prompt_column) if prompt_column else lambda _: None
    get_answer = columns.use_cell(answer_column)
    is_chosen = normalize_name(answer_column) in _CHOSEN_COLUMNS
    # When the user sets `prompt`, a column named `instructions` need not be a system prompt.
    system_columns = _SYSTEM_COLUMNS[:-1] if columns.prompt_setting else _SYSTEM_COLUMNS
    get_system = columns.use_metadata(*system_columns)
    get_tools = columns.use_metadata("tools")
    get_input = columns.use_optional("input") if is_alpaca else lambda _: None
    has_history = is_alpaca or (prompt_column == "query" and columns.prompt_setting is None)
    get_history = columns.use_metadata("history") if has_history else lambda _: None
    rejected_columns = _REJECTED_COLUMNS if is_chosen else ("rejected_response",)
    get_rejected = columns.use_rejected(*rejected_columns)

    def read_record(values: RowValues) -> Record:
        prompt, answer = get_prompt(values), get_answer(values)
        system, tools, rejected = get_system(values), get_tools(values), get_rejected(values)
        # OpenAI's preference format nests the messages and tools in the prompt column.
        if prompt and isinstance(prompt.value, dict) and "messages" in prompt.value:
            tools = prompt.value.get("tools") or tools
            prompt = replace(prompt, value=prompt.value["messages"])
        if prompt and is_alpaca:
            parts = prompt.read_text(), require_text(get_input(values), "input")
            prompt = replace(prompt, value="\n\n".join(part for part in parts if part.strip()))
        if prompt and (history := parse_structured_value(get_history(values), "'history'")):
            turns = [*_convert_history(history), {"role": "user", "content": prompt.read_text()}]
            prompt = replace(prompt, value=turns)
            if not (
                is_chosen or rejected or columns.is_preference
            ):  # Every answer is trained, as in a chat.
                turns.append({"role": "assistant", "content": answer.read_text()})
                return Record(records.build_chat(read_messages(turns, "history"), system, tools))
        record = records.build_preference(prompt, answer, Cell(rejected, "rejected"), system, tools)
        if prompt and is_template(prompt.column) and not prompt.value:
            return replace(record, is_prompt_empty=True)
        return record

    return read_record


def _add_answer_metadata(
    columns: _ColumnResolver, reader: RecordReader, has_binary_labels: bool
) -> RecordReader:
    """Wrap `reader` to read the label and template variables, and to reject media columns."""
    media_columns: list[str] = []
    if not columns.prompt_setting:  # A user who sets `prompt` omits the other columns on purpose.
        matches = filter(None, map(columns.find_column, row_metadata.MEDIA_COLUMNS))
        media_columns = [column for column in matches if column not in columns.used_names]
    metadata_column = columns.find_column(*row_metadata.LABEL_COLUMNS, "chat_template_kwargs")
    if not (media_columns or metadata_column):
        return reader
    get_label = columns.use_metadata(*row_metadata.LABEL_COLUMNS)
    get_variables = columns.use_metadata("chat_template_kwargs")
    has_kto_labels = columns.is_preference and columns.find_column(*row_metadata.LABEL_COLUMNS)
    is_binary = has_binary_labels or bool(columns.find_column("kto_tag"))

    def read_with_metadata(values: RowValues) -> Record:
        for column in media_columns:
            row_metadata.require_no_media(column, values[column])
        record, variables = reader(values), row_metadata.read_variables(get_variables(values))
        if isinstance(record.content, Chat | PromptCompletion):
            record = replace(record, content=replace(record.content, variables=variables))
        if isinstance(record.rejected, Chat | PromptCompletion):
            record = replace(record, rejected=replace(record.rejected, variables=variables))
        if has_kto_labels and record.rejected is None:
            return replace(record, label=row_metadata.read_kto_label(get_label(values)))
        return replace(record, label=row_metadata.read_label(get_label(values), is_binary))

    return read_with_metadata


def _add_weight(get_weight: ColumnGetter, reader: RecordReader) -> RecordReader:
    def read_with_weight(values: RowValues) -> Record:
        return replace(reader(values), weight=row_metadata.read_weight(get_weight(values)))

    return read_with_weight


def _describe_unknown_schema(
    columns: tuple[str, ...], prompt_setting: str | None, completion_setting: str | None
) -> str:
    def guess_column(names: tuple[str, ...], excluded_column: str | None) -> str | None:
        candidates = [column for column in columns if column != excluded_column]
        for name in names:
            for column in candidates:
                if name in normalize_name(column):
                    return column
        return next((column for column in candidates if normalize_name(column) != "id"), None)

    prompt_names = ("prompt", "instruction", *_PROMPT_NAMES)
    completion_names = ("completion", *_COMPLETION_NAMES, "text")
    prompt = prompt_setting or guess_column(prompt_names, completion_setting)
    completion = completion_setting or guess_column(completion_names, prompt)
    flags = f"--text {shlex.quote(prompt or 'COLUMN')}"
    if prompt and completion:
        flags = f"--prompt {shlex.quote(prompt)} --completion {shlex.quote(completion)}, or {flags}"
    listing = _list_columns(columns)
    return f"It is unclear what to train on. The columns are: {listing}. Name them, as in {flags}."


def _list_columns(columns: tuple[str, ...]) -> str:
    return ", ".join(column[:40] for column in columns[:30]) or "none"


def _convert_history(history: Any) -> list[dict[str, Any]]:
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise RowError("'history' is not a list of [instruction, output] pairs.")
    messages = []
    for instruction, output in history:
        messages.append({"role": "user", "content": instruction})
        messages.append({"role": "assistant", "content": output})
    return messages


def _parse_pretokenized(*column_values: Any) -> Pretokenized:
    """Validate the columns, and apply TRL's `completion_mask` to the labels."""
    input_ids, labels, completion_mask, attention_mask = (
        parse_structured_value(value, "A list of tokens") for value in column_values
    )
    input_ids = input_ids or []
    for name, value in ("input_ids", input_ids), ("labels", [] if labels is None else labels):
        if not isinstance(value, list) or not {*map(type, value)} <= {int}:
            raise RowError(f"{name!r} is not a list of integers.")
    for value in (completion_mask, attention_mask, labels if completion_mask else None):
        if value is not None and not (isinstance(value, list) and len(value) == len(input_ids)):
            raise RowError("The labels or a mask is not a list as long as 'input_ids'.")
    if completion_mask is not None:
        pairs = zip(labels or input_ids, completion_mask, strict=True)
        labels = [label if is_completion else -100 for label, is_completion in pairs]
    return Pretokenized(input_ids, labels, attention_mask)

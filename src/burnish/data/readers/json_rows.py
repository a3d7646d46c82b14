"""Read JSON objects, concatenated or in an array, regardless of the file extension."""

import json
import re
from collections.abc import Iterator
from typing import Any

from burnish.data.readers.row import (
    MAX_MESSAGE_COUNT,
    MAX_ROW_DEPTH,
    Row,
    RowTooLargeError,
    convert_to_builtins,
    convert_to_row,
    create_depth_error,
    is_message,
)
from burnish.data.readers.scanner import Scanner
from burnish.utils.errors import UserError

_SEPARATOR_PATTERN = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")


class VerbatimFloat(float):
    """A float whose `str` is its source text: 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(parse_float=VerbatimFloat, parse_constant=lambda _: None)


def read_json(scanner: Scanner, known_names: set[str], start_position: Any) -> Iterator[Row]:
    """A read position is [the scanner's position, the nesting depth, the count of values read]."""
    depth, value_count, is_array_start = 0, 0, False
    if start_position and start_position[0]:
        scanner.seek(start_position[0])
        depth, value_count = int(start_position[1]), start_position[2]
    while character := _peek_character(scanner):
        if character == ("]" if depth else "["):
            scanner.offset += 1
            if depth == 2:
                _leave_wrapper(scanner)
            depth = 0 if depth else 1
            is_array_start = bool(depth)
            continue
        location, is_first_value = scanner.location, value_count == 0 and not depth
        try:
            value = _decode_value(scanner)
        except RowTooLargeError:
            if not (is_first_value and _enter_wrapper(scanner)):
                raise
            depth = 2
            continue
        value_count += 1
        if is_array_start and is_message(value) and known_names.isdisjoint({*value} - {"text"}):
            value, depth = _read_chat(scanner, value), 0
        if depth and scanner.line_number == 1:  # The entire file may be on one line.
            location = location._replace(unit="row", number=value_count)
        rows = _unwrap_rows(value) if is_first_value else None
        if rows and not _peek_character(scanner):
            start_index = start_position[2] if start_position else 0
            for number, row in enumerate(rows[start_index:], start_index + 1):
                yield Row(row, location._replace(unit="row", number=number), [None, False, number])
            return
        if is_first_value and _is_column_oriented(value):
            raise UserError(
                f"{location} is a column-oriented table. Save it with to_json(orient='records')."
            )
        if not isinstance(value := convert_to_row(value), dict):
            raise UserError(f'{location} is not a JSON object such as {{"text": "..."}}.')
        is_array_start = False
        yield Row(value, location, [scanner.get_read_position(), depth, value_count])
    if depth:
        raise UserError(f"{scanner.location}: the JSON array never closes. Is the file truncated?")


def _read_chat(scanner: Scanner, first_message: Any) -> list[Any]:
    """Read the rest of an array whose elements are the messages of one chat, not rows."""
    messages = [first_message]
    while _peek_character(scanner) != "]":
        if len(messages) == MAX_MESSAGE_COUNT:
            raise UserError(
                f"{scanner.location}: the chat is over {MAX_MESSAGE_COUNT:,} messages long."
            )
        messages.append(_decode_value(scanner))
    scanner.offset += 1
    return messages


def _read_key(scanner: Scanner) -> Any:
    key = _decode_value(scanner)
    if _peek_character(scanner) != ":":
        raise UserError(f"{scanner.location} is not valid JSON. Expecting ':' after a key.")
    scanner.offset += 1
    return key


def _enter_wrapper(scanner: Scanner) -> bool:
    """Advance to the rows of an object like {"data": [...]} that exceeds `MAX_ROW_LENGTH`.

    Returns whether the object has such an array.
    """
    if _peek_character(scanner) != "{":
        return False
    scanner.offset += 1
    while _peek_character(scanner) == '"':
        key, character = _read_key(scanner), _peek_character(scanner)
        if key in _WRAPPER_KEYS and character == "[":
            scanner.offset += 1
            return True
        _decode_value(scanner)
    return False


def _leave_wrapper(scanner: Scanner) -> None:
    while _peek_character(scanner) == '"':
        key, character = _read_key(scanner), _peek_character(scanner)
        if key in _WRAPPER_KEYS and character == "[":
            raise UserError(f"{scanner.location} has a second list of rows, {key!r}. Keep one.")
        _decode_value(scanner)
    if _peek_character(scanner) != "}":
        raise UserError(f"{scanner.location}: the JSON object never closes. Is the file truncated?")
    scanner.offset += 1


def _unwrap_rows(value: Any) -> list[dict[str, Any]] | None:
    """Return the rows of a `value` like {"data": [{...}, ...]}, or None for any other value."""
    if not isinstance(value, dict):
        return None
    candidates = [value[key] for key in _WRAPPER_KEYS if key in value]
    if len(candidates) != 1 or not isinstance(candidates[0], list):
        return None
    rows: list[Any] = [
        row if isinstance(row, str) else convert_to_row(row) for row in candidates[0]
    ]
    return rows if all(isinstance(row, dict) for row in rows) else None


def _is_column_oriented(value: Any) -> bool:
    columns = value.values() if isinstance(value, dict) else ()
    return bool(columns) and all(
        isinstance(column, dict) and column and "".join(column).isdigit() for column in columns
    )


def _peek_character(scanner: Scanner) -> str:
    """Skip separators, and return the next character, or "" at the end of the file."""
    while True:
        separator = _SEPARATOR_PATTERN.match(scanner.text, scanner.offset)
        scanner.advance_to(separator.end() if separator else scanner.offset)
        if scanner.offset < len(scanner.text) or not scanner.read_chunk():
            return scanner.text[scanner.offset : scanner.offset + 1]


def _decode_value(scanner: Scanner) -> Any:
    while True:
        text, start = scanner.text, scanner.offset
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise create_depth_error(scanner.location) from None
        except json.JSONDecodeError as error:
            is_truncated = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if is_truncated and scanner.read_chunk():
                continue
            column = error.pos - max(text.rfind("\n", 0, error.pos), start - 1)
            line = scanner.line_number + text.count("\n", start, error.pos)
            position = f"column {column}" if line == scanner.line_number else f"line {line}"
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            if text[error.pos : error.pos + 1] == "\n":
                cause = "The line ends inside a string"
            raise UserError(
                f"{scanner.location} is not valid JSON. {cause} at {position}."
            ) from None
        except ValueError:
            raise UserError(f"{scanner.location} holds a number too long to read.") from None
        if text.count("[", start, end) + text.count("{", start, end) > MAX_ROW_DEPTH:
            convert_to_builtins(value, scanner.location)  # Raises if it is nested too deeply.
        scanner.advance_to(end)
        return value

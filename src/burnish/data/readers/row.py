"""The `Row` that every reader yields, and the limits on its size."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.utils.errors import UserError

MAX_ROW_LENGTH = 2**25  # In characters.
MAX_ROW_DEPTH = 100
MAX_MESSAGE_COUNT = 2000


class RowLocation(NamedTuple):
    file: str
    unit: str  # "line" or "row"
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Row(NamedTuple):
    values: dict[str, Any]
    location: RowLocation
    read_position: Any  # JSON-serializable. The same reader resumes from it at the next row.
    # A text file is read in chunks, so that it can have any size.
    is_first_chunk: bool = True
    is_last_chunk: bool = True


def normalize_name(name: str) -> str:
    """Return the form in which column names and role names are compared."""
    return name.strip().casefold()


def is_message(value: Any) -> bool:
    """Whether `value` is one message of a chat, and not a row."""
    keys = {normalize_name(str(key)) for key in value} if isinstance(value, Mapping) else set()
    return bool(
        keys & {"role", "from"} and keys & {"content", "value", "text", "parts", "tool_calls"}
    )


def convert_to_row(value: Any) -> Any:
    """Wrap a string in a `text` column, and a list of messages in a `messages` column."""
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages": value}
    return value


class RowTooLargeError(UserError):
    pass


def create_length_error(location: RowLocation) -> UserError:
    return RowTooLargeError(
        f"{location} is longer than the limit of {MAX_ROW_LENGTH:,} characters for a row."
    )


def create_depth_error(location: RowLocation) -> UserError:
    return UserError(f"{location} is nested deeper than the limit of {MAX_ROW_DEPTH} levels.")


def convert_to_builtins(
    value: Any, location: RowLocation, has_null_padding: bool = False, depth: int = 1
) -> Any:
    """Convert `value` to lists, dicts and scalars, and enforce the length and depth limits.

    Arrow gives all objects in a column the same keys, with null for a missing value. With
    `has_null_padding`, those keys are removed.
    """
    if isinstance(value, str):
        if len(value) > MAX_ROW_LENGTH:
            raise create_length_error(location)
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return None
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_ROW_DEPTH:
        raise create_depth_error(location)
    if isinstance(value, Mapping):
        return {
            str(key): convert_to_builtins(item, location, has_null_padding, depth + 1)
            for key, item in value.items()
            if item is not None or not has_null_padding or depth == 1
        }
    return [
        item
        if type(item) is int
        else convert_to_builtins(item, location, has_null_padding, depth + 1)
        for item in value
    ]

"""The value types of settings, and their validators."""

import os
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def parse_byte_size(size: str) -> int:
    return TypeAdapter(ByteSize).validate_python(size)


def _validate_byte_size(text: str) -> str:
    try:
        if parse_byte_size(text) >= 1000:
            return text
    except ValidationError:
        pass
    raise ValueError(f"{text!r} is not a size with a unit, such as 4GB or 500MB")


def is_true(value: Any) -> bool:
    """Return whether pydantic would parse the unvalidated `value` as True."""
    return str(value).lower() in ("1", "on", "t", "true", "y", "yes")


def ensure_list(value: Any) -> list[Any]:
    """Convert a scalar to a one-element list, and None to an empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def split_comma_list(value: Any) -> list[Any]:
    """Return `value` as a list, with each string split at its commas."""
    return [
        part.strip() if isinstance(part, str) else part
        for item in ensure_list(value)
        for part in (item.split(",") if isinstance(item, str) else [item])
    ]


def _parse_interval(value: Any) -> int | str:
    if re.fullmatch(r"[1-9]\d*", str(value)):
        return int(value)
    if re.fullmatch(r"epoch|\d*\.?\d+ ?min", str(value)):
        return str(value)
    raise ValueError(f"{value!r} is not a number of steps, epoch, or minutes such as 10min")


def _parse_count_or_all(value: Any) -> int | str:
    if not re.fullmatch(r"all|[1-9]\d*", str(value)):
        raise ValueError(f"{value!r} is not a count from 1 up, or all")
    return value if value == "all" else int(value)


def _expand_user(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


Count = Annotated[int, Field(ge=1)]
CountOrAll = Annotated[int | str, BeforeValidator(_parse_count_or_all)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
ByteSizeText = Annotated[str, AfterValidator(_validate_byte_size)]
Interval = Annotated[int | str, BeforeValidator(_parse_interval)]
Name = Annotated[str, BeforeValidator(_expand_user), Field(min_length=1)]

"""Parse a row's metadata columns: weight, label, chat template variables and media."""

import math
from typing import Any

from burnish.data.columns import parse_structured_value
from burnish.data.diagnostics import RowError, SkippedRowError
from burnish.data.messages import parse_boolean

LABEL_COLUMNS = ("kto_tag", "label")
MEDIA_COLUMNS = ("images", "audios", "videos", "image", "audio", "video")


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def read_weight(value: Any) -> float:
    if is_blank(value):
        return 1.0
    try:
        boolean = parse_boolean(value)
        weight = float(value if boolean is None else boolean)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= 1e6:
        raise RowError(
            "'weight' is the row's loss weight, and must be a number from 0 to 1,000,000. If the "
            "column means something else, rename it."
        )
    return weight


def read_label(value: Any, is_binary: bool) -> bool | None:
    """0 and 1 are booleans only if `is_binary`. Among other values they are class IDs."""
    is_boolean_literal = str(value).strip().lower() in ("true", "false")
    return parse_boolean(value) if is_boolean_literal or is_binary else None


def read_kto_label(value: Any) -> bool | None:
    """Under a preference objective, a label can only be a boolean."""
    if is_blank(value):
        raise SkippedRowError("Its label is empty")
    return {"yes": True, "no": False}.get(str(value).strip().lower(), parse_boolean(value))


def read_variables(value: Any) -> dict[str, Any]:
    variables = parse_structured_value(value, "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise RowError("'chat_template_kwargs' is not a JSON object.")
    return {name: value for name, value in variables.items() if value is not None}


def require_no_media(column: str, value: Any) -> None:
    if not (is_blank(value) or value == "[]"):
        raise RowError(
            f"It has {column!r}, but Burnish trains on text only. If the text needs none of them, "
            "remove that column."
        )

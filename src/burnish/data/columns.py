"""Find a row's column by its name, and read a cell as text or as JSON."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from burnish.data.diagnostics import RowError
from burnish.data.readers.row import normalize_name
from burnish.utils.errors import format_suggestion

_STRING_OR_MISSING_COMMA_PATTERN = re.compile(
    r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|(?<=[}\])])\s+(?=[{\[]|array)"""
)


def is_template(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Match `name` in `columns`: exactly, or else ignoring case and surrounding whitespace."""
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if len(matches) > 1 and name not in matches:
        raise RowError(f"Both {matches[0]!r} and {matches[1]!r} could be the column {name!r}.")
    return name if name in matches else next(iter(matches), None)


def describe_missing_column(name: str, columns: Iterable[str]) -> str:
    column_list = ", ".join(list(columns)[:30]) or "none"
    suggestion = format_suggestion(name, columns)
    return f"There is no column {name!r}.{suggestion} The columns are: {column_list}."


def to_json(value: Any, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, default=str, **options)


def require_text(value: Any, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        jinja_filter = "join(' ')" if isinstance(value, list) else "tojson"
        raise RowError(
            f"{column!r} holds a {type(value).__name__}, not text. "
            f'A template can convert it to text: "{{{{ {column} | {jinja_filter} }}}}".'
        )
    return format_value(value)


def format_value(value: Any) -> str:
    if value is None:
        return ""
    return to_json(value) if isinstance(value, bool | list | dict) else str(value)


def parse_structured_value(value: Any, description: str) -> Any:
    """Parse a list or dict that a table stores as a string: JSON, or the repr that pandas writes.

    `description` names the value in the error message.
    """
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value) if value.strip() else None
    literal = value.strip()
    parse_errors = ValueError, SyntaxError, TypeError, MemoryError, RecursionError
    if literal.startswith(("[", "{")):
        with suppress(*parse_errors), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(_evaluate_literal(literal)))
    raise RowError(
        f"{description} is text, but neither JSON nor a list or dict as Python prints it."
    )


class _ArrayRemover(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _evaluate_literal(literal: str) -> Any:
    """Executes no code. Accepts NumPy's repr: no commas between objects, and `array(...)` calls."""
    literal = _STRING_OR_MISSING_COMMA_PATTERN.sub(lambda match: match[1] or ",", literal)
    return ast.literal_eval(_ArrayRemover().visit(ast.parse(literal, mode="eval")))

"""A Jinja template over a row's columns."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
from jinja2 import filters, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from burnish.data.columns import find_column, format_value, is_template, to_json
from burnish.data.diagnostics import RowError
from burnish.data.row_metadata import is_blank
from burnish.utils.errors import UserError, summarize_error

_RENAMED_PREFIX = "column_named_"  # For a column whose name is a Jinja global or `self`.


class _FalsyUndefined(jinja2.StrictUndefined):
    """An undefined value that is false in an `if`, and raises an error when rendered."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _NestedNull(str):
    """A null inside a list or object: empty text to every filter, but `none` to tests and JSON."""

    def __eq__(self, other: object) -> bool:
        return other is None or super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _AbsentColumn(str):
    """A column that is null or missing: empty text that is not `defined`."""


def _is_unset(value: Any) -> bool:
    return value is None or isinstance(value, _NestedNull | _AbsentColumn | jinja2.Undefined)


def _apply_default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    return default_value if _is_unset(value) or (boolean and not value) else value


def _replace_nulls(value: Any, replacement: Any) -> Any:
    if isinstance(value, list):
        return [_replace_nulls(item, replacement) for item in value]
    if isinstance(value, dict):
        return {key: _replace_nulls(item, replacement) for key, item in value.items()}
    return replacement if value is None or isinstance(value, _NestedNull) else value


def _format_output(value: Any) -> str:
    return format_value(_replace_nulls(value, None))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Prefer a dict's key to its method, so that `order.items` reads the key "items"."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        if isinstance(obj, _NestedNull | _AbsentColumn) and not hasattr(obj, attribute):
            return obj
        return super().getattr(obj, attribute)


def _join_items(items: Any, d: str = "", attribute: Any = None) -> str:
    """The parameters are those of Jinja's `join`, which renders items with Python's `str`."""
    if attribute is not None:
        items = map(filters.make_attrgetter(_SANDBOX, attribute), items)
    return str(d).join(map(_format_output, items))


_SANDBOX = _Sandbox(keep_trailing_newline=True, undefined=_FalsyUndefined, finalize=_format_output)
_SANDBOX.filters["join"] = _join_items
# Jinja's built-in `tojson` escapes for HTML and sorts keys.
_SANDBOX.filters["tojson"] = lambda value, **options: to_json(
    _replace_nulls(value, None), **options
)
_SANDBOX.filters["default"] = _SANDBOX.filters["d"] = _apply_default
_SANDBOX.tests["none"] = lambda value: (
    value is None or isinstance(value, _NestedNull | _AbsentColumn)
)
_SANDBOX.tests["undefined"] = lambda value: isinstance(value, _AbsentColumn | jinja2.Undefined)
_SANDBOX.tests["defined"] = lambda value: not isinstance(value, _AbsentColumn | jinja2.Undefined)
_SANDBOX.tests["string"] = lambda value: type(value) is not _NestedNull and isinstance(value, str)


@dataclass(frozen=True)
class _CompiledTemplate:
    template: jinja2.Template
    columns: dict[str, str]  # Maps a template variable to its column name.
    subscripted_columns: list[str]
    has_unconditional_column: bool  # It renders a column with no fallback for an empty value.


@cache
def _compile_template(source: str) -> _CompiledTemplate:
    try:
        tree = _SANDBOX.parse(source)
        callee_ids = {id(call.node) for call in tree.find_all(nodes.Call)}
        for node in tree.find_all(nodes.Name):
            if node.name in (*_SANDBOX.globals, "self") and id(node) not in callee_ids:
                node.name = _RENAMED_PREFIX + node.name
        variables = meta.find_undeclared_variables(tree)
        columns = {variable: variable.removeprefix(_RENAMED_PREFIX) for variable in variables}
        outputs = [node for node in tree.body if isinstance(node, nodes.Output)]
        has_unconditional_column = any(
            _is_unconditional_column(expression) for node in outputs for expression in node.nodes
        )
        return _CompiledTemplate(
            _SANDBOX.from_string(tree),
            columns,
            find_subscripted_columns(source),
            has_unconditional_column,
        )
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The template {source!r} is not valid Jinja: {error.message}") from None


def _is_unconditional_column(expression: nodes.Node) -> bool:
    all_nodes = [expression, *expression.find_all(nodes.Node)]
    has_fallback = any(
        isinstance(node, nodes.Or | nodes.CondExpr)
        or (isinstance(node, nodes.Filter) and node.name in ("default", "d"))
        for node in all_nodes
    )
    return not has_fallback and any(isinstance(node, nodes.Name) for node in all_nodes)


def find_subscripted_columns(source: str) -> list[str]:
    return re.findall(r"""row\[['"](.+?)['"]\]""", source)


def get_referenced_columns(setting: str) -> frozenset[str]:
    """Return the columns that `setting` references by name, excluding `row[...]` subscripts."""
    if not is_template(setting):
        return frozenset([setting])
    return frozenset(_compile_template(setting).columns.values()) - {"row"}


def render_row_template(source: str, values: dict[str, Any]) -> str:
    """Render the template `source` with a row's `values`.

    A missing column renders as empty text. If all referenced columns are blank, so is the result.
    The variable `row` holds all columns, for names that are not identifiers.
    """
    compiled, variables = _compile_template(source), {}
    for variable, column in compiled.columns.items():
        value = values.get(column if column in values else find_column(column, values) or "")
        variables[variable] = (
            _AbsentColumn() if value is None else _replace_nulls(value, _NestedNull())
        )
    inputs = [*variables.values(), *map(values.get, compiled.subscripted_columns)]
    if "row" in variables and values.get("row") is None:
        absent_columns = dict.fromkeys(compiled.subscripted_columns, _AbsentColumn())
        variables["row"] = absent_columns | _replace_nulls(values, _NestedNull())
        if not compiled.subscripted_columns:
            inputs.append(values)
    if compiled.has_unconditional_column and inputs and all(map(is_blank, inputs)):
        return ""
    try:
        return compiled.template.render(variables)
    except Exception as error:  # A template can raise any Python exception.
        raise RowError(f"The template {source!r} fails: {summarize_error(error)}.") from None

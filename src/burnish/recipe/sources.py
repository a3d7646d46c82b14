"""The settings of one data source."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from burnish.recipe.values import Name, Settings


class ReaderSettings(Settings):
    """How rows become examples. Set in a source, these override the recipe's for that source."""

    text: str | None = None
    """Plain text to train on: a column, or a Jinja template over the row."""
    prompt: str | None = None
    """The untrained prompt: a column, or a Jinja template over the row."""
    completion: str | None = None
    """The trained answer: a column, or a Jinja template over the row."""
    rejected: str | None = None
    """A preference pair's rejected answer: a column or a template. completion is the chosen one."""
    messages: str | None = None
    """The column that holds a chat."""
    train_after: Annotated[str, Field(min_length=1)] | None = None
    """Train only the part of the text that follows the last occurrence of this marker."""
    function: str | None = None
    """FILE.py:NAME or MODULE:NAME. Maps each row to the rows to train on; reruns each epoch."""
    stream: bool = False
    """Stream the data during training instead of validating all of it first."""

    @model_validator(mode="after")
    def _check_single_schema(self) -> Self:
        has_pair = self.prompt is not None or self.completion is not None
        if sum([self.text is not None, self.messages is not None, has_pair]) > 1:
            raise ValueError("set only one of text, messages, or prompt and completion")
        return self


class Source(ReaderSettings):
    path: Name
    """A file, directory, glob or Hub dataset."""
    config: str | None = None
    """A Hub dataset's configuration."""
    split: str | None = None
    """A split, a slice or both, such as valid[:2000]."""
    sheet: str | None = None
    """A workbook's sheet."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """This source's sampling weight, relative to the other sources."""
    rows: Any = Field(None, exclude=True, repr=False)
    """The rows themselves, when passed from Python."""


IN_MEMORY_PATH = "Python data"


def _normalize_sources(value: Any) -> list[Any]:
    def is_source(item: Any) -> bool:
        keys = item.keys() if isinstance(item, dict) else ()
        return isinstance(item, str | os.PathLike | Source) or (
            ("path" in keys or "rows" in keys) and set(keys) <= Source.model_fields.keys()
        )

    def is_row_collection(item: Any) -> bool:
        if isinstance(item, list):  # A list is a row collection unless it is a chat's messages.
            return not (item and isinstance(item[0], dict) and {"role", "from"} & item[0].keys())
        return hasattr(item, "column_names") or hasattr(item, "to_dict")

    if isinstance(value, list | tuple):
        if all(is_source(item) or is_row_collection(item) for item in value):
            return [source for item in value for source in _normalize_sources(item)]
        if isinstance(value[0], dict) and "path" in value[0] and Path(value[0]["path"]).exists():
            return [*value]  # Sources with a misspelled key.
    elif isinstance(value, str | os.PathLike):
        return [{"path": value}]
    elif isinstance(value, Source):
        return [value]
    elif isinstance(value, dict) and not is_row_collection(value):
        return [{"path": IN_MEMORY_PATH, **value} if "rows" in value else value]
    return [{"path": IN_MEMORY_PATH, "rows": value}]


Sources = Annotated[list[Source], BeforeValidator(_normalize_sources), Field(min_length=1)]

"""Inspect the first rows of each source, to detect most errors before any slow import."""

from dataclasses import dataclass
from itertools import islice

from burnish.data.columns import find_column
from burnish.data.content import Chat, PromptCompletion
from burnish.data.diagnostics import RowError, SkippedRowError
from burnish.data.messages import parse_boolean
from burnish.data.readers.sources import SourceReader, open_source
from burnish.data.row_function import RowFunction, load_row_function
from burnish.data.row_metadata import is_blank
from burnish.data.schemas import detect_schema, get_header_names
from burnish.recipe import Recipe, Source
from burnish.utils.errors import UserError


@dataclass(frozen=True)
class SourceInfo:
    reader: SourceReader
    row_function: RowFunction
    has_chats: bool
    has_pairs: bool
    has_binary_labels: bool  # The `label` column contains only 0 and 1.


def has_prompts(source_infos: list[SourceInfo]) -> bool:
    """Whether any source has prompts that a chat template could format."""
    return any(source_info.has_chats or source_info.has_pairs for source_info in source_infos)


def inspect_sources(recipe: Recipe, is_eval: bool = False) -> list[SourceInfo]:
    """Inspect `recipe.data` (as evaluation data if `evaluating`), then `recipe.eval_data`."""
    return [
        _inspect_source(recipe.resolve_source(source), recipe, is_held_out)
        for is_held_out, sources in ((is_eval, recipe.data), (True, recipe.eval_data))
        for source in sources
    ]


def _inspect_source(source: Source, recipe: Recipe, is_eval: bool) -> SourceInfo:
    reader = open_source(source, get_header_names(source), is_eval)
    if is_eval and source.stream:  # Evaluation data is read in full; only a slice limits its size.
        reader.settings = source.model_copy(update={"stream": False})
    row_function = load_row_function(source.function, recipe.seed)
    rows = list(islice(reader.read_rows(), 20))
    if not rows and source.split:
        raise UserError(
            f"{source.path} has no rows in {source.split}. A text file is one row; to hold out "
            "part of one, set eval_data to a fraction."
        )
    if not rows:
        raise UserError(f"{source.path} has no rows.")
    # The files of a directory may have different schemas.
    rows += [
        row._replace(read_position=[0])
        for read_part in reader.part_readers[1:100]
        for row in islice(read_part(None), 1)
    ]
    contents, errors = [], []
    used_columns: set[str] = set()
    for row in rows:
        try:
            for values in row_function(row, 0):
                schema = detect_schema(values, source, is_preference=recipe.is_preference)
                record = schema.read_record(values)
                contents.append(record.content)
                if recipe.is_preference and record.rejected:
                    contents.append(record.rejected)
                used_columns |= schema.used_columns
        except SkippedRowError:
            continue
        except RowError as error:
            errors.append(f"{row.location}: {error}")
    if errors and not contents:
        raise UserError(errors[0])
    has_chats = any(isinstance(content, Chat) for content in contents)
    has_pairs = not source.train_after and any(
        isinstance(content, PromptCompletion) and not content.is_formatted for content in contents
    )
    label_column = None if source.function else find_column("label", sorted(used_columns))
    has_binary_labels = bool(label_column) and _has_binary_values(reader, str(label_column), recipe)
    return SourceInfo(reader, row_function, has_chats, has_pairs, has_binary_labels)


def _has_binary_values(reader: SourceReader, column: str, recipe: Recipe) -> bool:
    """Check `column` in all rows; for a stream, only in its first shuffle buffer."""
    rows = islice(reader.read_rows(), recipe.shuffle_buffer if reader.settings.stream else None)
    values = (row.values.get(column) for row in rows)
    return all(is_blank(value) or parse_boolean(value) is not None for value in values)

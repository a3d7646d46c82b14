"""Resolve a file path, directory or glob pattern to data files."""

import glob
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.data.readers.formats import FILE_FORMATS, get_file_format
from burnish.data.readers.scanner import File
from burnish.utils.errors import UserError, format_suggestion
from burnish.utils.run_files import is_run_directory, is_run_output

_EVAL_SPLIT_ALIASES = [
    {"validation", "valid", "val", "dev", "eval", "evaluation"},
    {"test", "testing"},
]
_IGNORED_NAME_PATTERN = re.compile(r"(?i)(readme|licen[cs]e|dataset_infos?)(\.|$)|\.|~\$|__MACOSX")


def is_local_path(name: str) -> bool:
    """A hub dataset name, in contrast, has at most one slash and no file extension."""
    path = Path(name)
    return (
        path.exists()
        or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        or get_file_format(path) is not None
        or path.suffix == ".zip"
    )


def find_files(pattern: str, split: str | None, is_eval: bool) -> tuple[list[File], list[File]]:
    """Return the files to read, and the files excluded for their split or their format."""
    path, extensions = Path(pattern), " ".join(FILE_FORMATS)
    if path.is_file() and path.suffix.lower() != ".zip":
        if not get_file_format(path):
            raise UserError(f"{pattern} has no supported file extension. Supported: {extensions}.")
        return _select_split_files(pattern, [path], split, is_eval), []
    matches = [path] if path.exists() else [*map(Path, sorted(glob.glob(pattern, recursive=True)))]
    matches = [match for match in matches if match == path or not _is_written_by_run(match)]
    all_files = list(dict.fromkeys(file for match in matches for file in _walk_files(match)))
    if not all_files and not path.exists():
        siblings = [str(path.parent / sibling.name) for sibling in path.parent.glob("*")]
        raise UserError(f"There is no file {pattern}.{format_suggestion(pattern, siblings)}")
    data_files = [file for file in all_files if get_file_format(file)]
    if path.exists():  # In a directory that has tables or JSON, text files are documentation.
        data_files = [file for file in data_files if get_file_format(file) != "text"] or data_files
    if not data_files:
        raise UserError(
            f"{pattern} has no file with a supported extension. Supported: {extensions}."
        )
    selected_files = _select_split_files(pattern, data_files, split, is_eval)
    selected_set = set(selected_files)
    return selected_files, [file for file in all_files if file not in selected_set]


def _walk_files(path: Any) -> Iterator[File]:
    if isinstance(path, Path) and path.is_file() and path.suffix.lower() == ".zip":
        try:
            path = zipfile.Path(path)
        except zipfile.BadZipFile:
            raise UserError(f"{path} is not a valid zip file.") from None
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if _IGNORED_NAME_PATTERN.match(child.name):
            continue
        if not (isinstance(child, Path) and _is_skipped(child)):
            yield from _walk_files(child)


def _is_model_directory(directory: Path) -> bool:
    return any(
        (directory / name).exists() for name in ("generation_config.json", "adapter_config.json")
    )


def _is_written_by_run(path: Path) -> bool:
    is_model_file = path.name.endswith(
        ("config.json", "tokenizer.json", "index.json", "tokens.json")
    )
    return (
        is_run_output(path)
        or _is_model_directory(path)
        or (is_model_file and _is_model_directory(path.parent))
    )


def _is_skipped(path: Path) -> bool:
    """A run's output is not data, and a symlink to an ancestor would recurse without end."""
    is_cycle = path.parent.resolve().is_relative_to(path.resolve())
    return is_cycle or is_run_directory(path) or _is_written_by_run(path)


def _select_split_files(
    pattern: str, files: list[File], split: str | None, is_eval: bool
) -> list[File]:
    # Only the path components below `root` can name a split.
    root = str(Path(re.split(r"[^/\\]*[*?[]", pattern)[0]))

    def get_path_words(file: File) -> set[str]:
        relative_path = str(file).removeprefix(root)
        if get_file_format(file) == "text":  # Its name may be a title, such as blood-test.txt.
            return {*re.split(r"[/\\.]|[-_]?\d+", relative_path.lower())}
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+", relative_path or file.name)
        return {word.lower() for word in words}

    def filter_files(aliases: set[str]) -> list[File]:
        return [file for file in files if aliases & get_path_words(file)]

    validation_files, test_files = map(filter_files, _EVAL_SPLIT_ALIASES)
    train_files = set(files).difference(validation_files, test_files)
    if split is None and not filter_files({"train", "training"}):
        return files
    if split is None and is_eval:
        return validation_files or test_files or files
    if split in (None, "train"):
        return [file for file in files if file in train_files] or files
    aliases = next((group for group in _EVAL_SPLIT_ALIASES if split in group), {split.lower()})
    if split_files := filter_files(aliases):
        return split_files
    raise UserError(f"{pattern} has no file for the split {split!r}. A slice alone is like [:100].")

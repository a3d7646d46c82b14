"""Atomic, durable writes: a file or directory gets its final name only after it is synced."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.utils.errors import TrainingError, summarize_error


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert write errors to `TrainingError`. Rust extensions report them only as message text."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        disk_full_codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if any(os.strerror(code) in str(error) for code in disk_full_codes):
            raise TrainingError(
                f"The disk that holds {directory} is full. What was saved before is intact: "
                "free disk space, and run the same command again."
            ) from None
        raise TrainingError(f"Cannot write to {directory}: {summarize_error(error)}") from None


def sync_file(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def rename_durably(source: Path, destination: Path) -> None:
    for file in filter(Path.is_file, [source, *source.rglob("*")]):
        sync_file(file)
    source.replace(destination)
    if os.name == "posix":  # A rename is durable only after the parent directory is synced.
        descriptor = os.open(destination.parent, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(destination: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `destination` on success."""
    temporary_path = destination.with_name(f".{destination.name}.partial")
    with translate_write_errors(destination.parent):
        destination.parent.mkdir(parents=True, exist_ok=True)
        remove_path(temporary_path)
        try:
            yield temporary_path
            rename_durably(temporary_path, destination)
        finally:
            remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")

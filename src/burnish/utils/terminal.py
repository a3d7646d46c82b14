"""Console output: styled on a terminal, unstyled elsewhere. Text is never parsed as markup."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

stdout_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _LossyStream:
    """Discards the text for which `stream` raises `OSError`."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def ignore_write_errors() -> Iterator[None]:
    """A closed pipe or a full disk on stdout or stderr must not stop a run."""
    stdout: Any = sys.stdout and _LossyStream(sys.stdout)
    stderr: Any = sys.stderr and _LossyStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_middle(text: str, max_length: int = 600) -> str:
    if (omitted_count := len(text) - max_length) <= 50:
        return text
    prefix, suffix = text[: max_length // 2], text[-max_length // 2 :]
    return f"{prefix} ...({omitted_count:,} more characters)... {suffix}"


def print_message(text: str) -> None:
    stdout_console.print(escape_control_characters(text))


def print_warning(text: str, console: Console = stderr_console) -> None:
    console.print(escape_control_characters(text), style="yellow")


def print_table(rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print_message(f"{name:<{width}}  {value}".replace("\n", "\n" + " " * (width + 2)))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB" if byte_count >= 1e8 else f"{byte_count / 1e6:.0f} MB"


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def show_progress(
    console: Console, total: float | None, log_interval_seconds: float = 0
) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(completed, text)`. Off a terminal, it logs every `log_interval_seconds`."""
    is_interactive = console.is_terminal or console.is_jupyter
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    # No refresh thread: processes are forked while a bar is displayed.
    bar = Progress(
        *columns, console=console, auto_refresh=False, transient=bool(log_interval_seconds)
    )
    task = bar.add_task("", total=total)
    interval_seconds = 0.1 if is_interactive else log_interval_seconds
    last_update_time = time.monotonic()

    def update_progress(completed: float, text: str) -> None:
        nonlocal last_update_time
        if time.monotonic() - last_update_time >= interval_seconds or completed == total:
            last_update_time = time.monotonic()
            if is_interactive:
                bar.update(task, completed=completed, description=text, refresh=True)
            else:
                console.print(text)

    if is_interactive:
        with bar:
            yield update_progress
    else:
        yield update_progress

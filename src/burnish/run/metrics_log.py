"""Append to metrics.jsonl. A failed write is not fatal, and is retried with the next line."""

import json
import math
import time
from pathlib import Path
from typing import Any

import psutil

from burnish.utils import files, terminal
from burnish.utils.errors import TrainingError

_PROCESS_START = time.monotonic() - (time.time() - psutil.Process().create_time())


class MetricsLog:
    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / "metrics.jsonl"
        self._unwritten = bytearray()

    def append(self, **values: Any) -> None:
        """JSON has no NaN or infinity, so those are written as null."""
        line = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in values.items()
        }
        line["seconds"] = round(time.monotonic() - _PROCESS_START, 3)
        has_failed_before = bool(self._unwritten)
        self._unwritten += json.dumps(line).encode() + b"\n"
        try:
            self.flush()
        except TrainingError as error:
            if not has_failed_before:
                terminal.print_warning(
                    f"Training continues, but metrics.jsonl is behind: {error.__context__}"
                )

    def flush(self) -> None:
        """Raises `TrainingError` unless the file has every line."""
        while self._unwritten:
            with (
                files.translate_write_errors(self._path.parent),
                self._path.open("ab", buffering=0) as file,
            ):
                del self._unwritten[: file.write(self._unwritten)]

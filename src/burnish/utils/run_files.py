"""The file names in a run directory, which a run writes and the data readers skip."""

import json
import re
from pathlib import Path
from typing import Any

FINAL_MODEL_NAMES = ["model", "adapter"]
# In the order in which a restart archives them.
RUN_FILE_NAMES = [
    *FINAL_MODEL_NAMES,
    *("checkpoints", "notes", "tensorboard", "report.html"),
    *("metrics.jsonl", "recipe.yaml", "run.json"),
]


def is_run_state(state: Any) -> bool:
    """Whether `state` is the content of a run.json that Burnish wrote."""
    return isinstance(state, dict) and type(state.get("format")) is int and "digests" in state


def is_run_directory(directory: Path) -> bool:
    try:
        return is_run_state(json.loads((directory / "run.json").read_bytes()))
    except (OSError, ValueError):
        return False


def is_run_output(path: Path) -> bool:
    """Whether `path` is, or is inside, something that a run writes in its directory."""
    return any(
        (entry.name in RUN_FILE_NAMES or re.fullmatch(r"exports|wandb|previous-\d+", entry.name))
        and is_run_directory(entry.parent)
        for entry in (path, *path.parents)
    )

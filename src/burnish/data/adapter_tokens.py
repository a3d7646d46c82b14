"""The tokens that a saved adapter has trained, and those that end its answers."""

import json
from pathlib import Path

import numpy as np


def read_adapter_token_ids(directory: str) -> list[int]:
    """Return the IDs of the tokens whose embeddings the adapter holds, in its order."""
    config = json.loads(Path(directory, "adapter_config.json").read_bytes())
    token_ids = config.get("trainable_token_indices") or []
    return next(iter(token_ids.values())) if isinstance(token_ids, dict) else token_ids


def read_adapter_stop_ids(directory: str) -> list[int]:
    path = Path(directory, "generation_config.json")
    stop_ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    return [] if stop_ids is None else np.ravel(stop_ids).tolist()

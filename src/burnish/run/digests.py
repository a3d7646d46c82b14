"""Digests that distinguish a run's data and base model from others at the same paths."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from burnish.data.dataset import PreparedDataset
from burnish.run.checkpoint import Checkpoint
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import UserError
from burnish.utils.run_files import FINAL_MODEL_NAMES

_MAX_HASHED_STREAM_BYTES = 2**32  # Larger streams are identified by size and modification time.


def compute_sampled_digests(dataset: PreparedDataset) -> dict[str, str]:
    """Return the digests that read only samples of the files. They determine the default `out`."""
    weight_files = (
        [] if dataset.recipe.scratch else _find_files(dataset.recipe.model, "*.safetensors")
    )
    digests = {
        "data": dataset.digest,
        "model": _hash_samples(weight_files),
        "streams": _hash_samples(_get_streamed_files(dataset)),
    }
    if adapter := dataset.recipe.adapter:
        digests["adapter"] = _hash_adapter(adapter)
    return digests


def compute_digests(dataset: PreparedDataset, dist_context: DistributedContext) -> dict[str, str]:
    """Return the sampled and the complete digests. One rank on each host hashes the weights."""
    digests = compute_sampled_digests(dataset)
    digests["evaluation"] = hash_sequences(dataset.eval_index)
    if (config_path := Path(dataset.recipe.model, "config.json")).exists():
        config = json.loads(config_path.read_bytes()) | {"transformers_version": None}
        digests["config"] = xxhash.xxh3_128_hexdigest(json.dumps(config, sort_keys=True).encode())
    if not dataset.recipe.scratch and dist_context.rank % dist_context.local_world_size == 0:
        digests["weights"] = _hash_weights(dataset.recipe.model)
    for key in ("teacher", "reference"):
        name = getattr(dataset.recipe, key)
        if name and Path(name).is_dir() and dist_context.rank % dist_context.local_world_size == 0:
            digests[key] = _hash_frozen_model(name)
    all_digests = dist_context.all_gather(digests)
    if any(not rank_digests.items() <= all_digests[0].items() for rank_digests in all_digests):
        raise UserError("The processes see different data or models. Give every host the same.")
    # Modification times may differ between hosts.
    return all_digests[0] | {
        "streamed_files": dist_context.run_on_main_rank(lambda: _hash_streams(dataset))
    }


def hash_sequences(index: np.ndarray) -> str:
    return hashlib.sha256(index["hash"].tobytes()).hexdigest()


def has_same_weights(model: str, digests: dict[str, str]) -> bool:
    """A hub `model` has no local files and always matches: its commit identifies its weights."""
    if _hash_samples(_find_files(model, "*.safetensors")) != digests.get("model"):
        return False
    return "weights" not in digests or _hash_weights(model) == digests["weights"]


def find_continued_adapter(checkpoint: Checkpoint) -> str | None:
    """Return the adapter that the run began with, unless it is lost. It may be in previous-N/."""
    if not (adapter := checkpoint.recipe.adapter):
        return None
    candidates = adapter, *map(str, Path(adapter).parent.glob("previous-*/adapter"))
    expected_digest = checkpoint.state["digests"]["adapter"]
    return next((x for x in candidates if _hash_adapter(x) == expected_digest), None)


def _hash_adapter(directory: str) -> str:
    return _hash_files(_find_files(directory, "adapter_model.*"))


def find_base_model(checkpoint: Checkpoint) -> str:
    """Return the run's base model. If another run produced it, it may be in previous-N/ now."""
    base = checkpoint.state["base"]
    if checkpoint.recipe.scratch:
        return base
    archives = Path(base).parent.glob("previous-*/model") if Path(base).name == "model" else ()
    for candidate in (base, *map(str, archives)):
        if has_same_weights(candidate, checkpoint.state["digests"]):
            return candidate
    raise UserError(
        f"The weights in {base} have changed or been removed since the adapter was trained. "
        "Restore them."
    )


def _find_files(directory: str, pattern: str) -> list[Path]:
    return sorted(Path(directory).glob(pattern))


def _get_streamed_files(dataset: PreparedDataset) -> list[Any]:
    return [
        file
        for loader in dataset.loaders
        if loader.first_buffer.next_position
        for file in loader.reader.files
    ]


def _get_disk_path(file: Any) -> Path:
    """Return `file`, or its archive if it is a `zipfile.Path`."""
    return file if isinstance(file, Path) else Path(file.root.filename)


def _hash_samples(files: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for path in map(_get_disk_path, files):
        with path.open("rb") as file:
            for sample_index in range(64):
                file.seek(path.stat().st_size * sample_index // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _hash_weights(model: str) -> str:
    return _hash_files(_find_files(model, "*.safetensors") or _find_files(model, "pytorch_model*"))


def _hash_frozen_model(name: str) -> str:
    """`name` is a model, an adapter, or a run that has either."""
    directories = (Path(name, subdirectory) for subdirectory in FINAL_MODEL_NAMES)
    return _hash_weights(str(next(filter(Path.is_dir, directories), name)))


def _hash_streams(dataset: PreparedDataset) -> str:
    paths = [*dict.fromkeys(map(_get_disk_path, _get_streamed_files(dataset)))]
    versions = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, paths)]
    if sum(size for size, _ in versions) <= _MAX_HASHED_STREAM_BYTES:
        return _hash_files(paths)
    return xxhash.xxh3_128_hexdigest(str(versions).encode())


def _hash_files(paths: list[Path]) -> str:
    versions = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(os.stat, paths)]
    with ThreadPoolExecutor(4) as executor:
        return xxhash.xxh3_128_hexdigest(b"".join(executor.map(_hash_file, paths, versions)))


@lru_cache(1024)
def _hash_file(path: Path, version: object) -> bytes:
    """`version` only invalidates the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()

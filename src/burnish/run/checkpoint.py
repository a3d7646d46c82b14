"""A checkpoint: safetensors files with JSON and YAML metadata. Loading one executes no code.

checkpoint.json   the trainer state, its checksum, and the other files' sizes and checksums
recipe.yaml       the run's settings
about/            the model's configuration, generation settings and tokenizer
tensors/          model.NAME, optimizer.NAME.PART and before.NAME, in separate files for each rank
"""

import json
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.recipe import Recipe
from burnish.run.directory import Run, load_stored_recipe
from burnish.utils.errors import TrainingError, UserError, summarize_error

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.utils.distributed import DistributedContext

FORMAT_VERSION = 2
_TARGET_FILE_BYTES = 2**26  # Each file is serialized in memory.


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def state(self) -> dict[str, Any]:
        state = json.loads((self.path / "checkpoint.json").read_text())
        if state["format"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer Burnish. Upgrade to use it.")
        if state["format"] == 1:  # It has no checksum, but the directory's name repeats the step.
            match = re.fullmatch(r"step-(\d{6,})", self.path.name)
            is_valid = not match or int(match[1]) == state["progress"]["step"]
        else:
            is_valid = state.pop("checksum") == zlib.crc32(json.dumps(state).encode())
        if not is_valid:
            raise ValueError(f"{self.path}/checkpoint.json was modified after it was written.")
        return state

    @property
    def step(self) -> int:
        return self.state["progress"]["step"]

    @cached_property
    def recipe(self) -> Recipe:
        return load_stored_recipe(self.path / "recipe.yaml", self.state)

    @property
    def metadata_directory(self) -> Path:
        return self.path / "about"

    @property
    def is_intact(self) -> bool:
        try:
            sizes = self.state["sizes"].items()
            return all((self.path / name).stat().st_size == size for name, size in sizes)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    @cached_property
    def is_verified(self) -> bool:
        """Whether every file matches its checksum. This reads the entire checkpoint."""
        return self.is_intact and all(
            _compute_file_checksum(self.path / name) == expected
            for name, expected in self.state["checksums"].items()
        )

    @cached_property
    def _reader(self) -> Any:
        from torch.distributed.checkpoint import HuggingFaceStorageReader

        reader: Any = HuggingFaceStorageReader(str(self.path / "tensors"))
        reader.read_metadata = cache(reader.read_metadata)  # Each call opens every file.
        return reader

    def read_tensors(
        self, tensors: Mapping[str, "Tensor"], dist_context: "DistributedContext | None" = None
    ) -> None:
        """Load into `tensors`, full or sharded over `dist_context`, whatever the saved sharding."""
        from torch.distributed import checkpoint

        try:
            with _unwrap_checkpoint_errors():
                checkpoint.load(
                    dict(tensors),
                    storage_reader=self._reader,
                    **_get_distributed_options(dist_context),
                )
        except Exception as error:  # safetensors and torch raise many exception types.
            raise TrainingError(f"Cannot read {self.path}: {summarize_error(error)}") from None

    def get_tensor_shapes(self, prefix: str) -> dict[str, Any]:
        entries = self._reader.read_metadata().state_dict_metadata
        return {name: entry.size for name, entry in entries.items() if name.startswith(prefix)}


def write_tensors(
    directory: Path, tensors: Mapping[str, "Tensor"], dist_context: "DistributedContext"
) -> None:
    """Each rank writes its shards of `tensors`. Replicated tensors are written once."""
    from torch.distributed import checkpoint

    local_sizes = {
        name: getattr(tensor, "_local_tensor", tensor).nbytes for name, tensor in tensors.items()
    }
    sizes: dict[str, int] = {}
    for rank_sizes in reversed(dist_context.all_gather(local_sizes)):
        sizes |= rank_sizes
    file_indices, total_bytes = {}, 0
    for name, size in sizes.items():
        total_bytes += min(size, _TARGET_FILE_BYTES)
        file_indices[name] = -(-total_bytes // _TARGET_FILE_BYTES)
    writer = checkpoint.HuggingFaceStorageWriter(
        str(directory / "tensors"), file_indices, save_distributed=True
    )
    writer.sync_files = False  # The files are synced in the background.
    with _unwrap_checkpoint_errors():
        checkpoint.save(
            dict(tensors), storage_writer=writer, **_get_distributed_options(dist_context)
        )


def write_state(directory: Path, state: dict[str, Any]) -> None:
    paths = [path for path in directory.rglob("*") if path.is_file()]
    files = {path.relative_to(directory).as_posix(): path for path in paths}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    checksums = {name: _compute_file_checksum(path) for name, path in files.items()}
    state = {"format": FORMAT_VERSION, **state, "sizes": sizes, "checksums": checksums}
    (directory / "checkpoint.json").write_text(serialize_state(state))


def serialize_state(state: dict[str, Any]) -> str:
    """Return the text of checkpoint.json: `state` with its checksum."""
    return json.dumps(state | {"checksum": zlib.crc32(json.dumps(state).encode())})


def _compute_file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _get_distributed_options(dist_context: "DistributedContext | None") -> dict[str, Any]:
    if dist_context and dist_context.world_size > 1:
        return {"process_group": dist_context.cpu_group}
    return {"no_dist": True}


@contextmanager
def _unwrap_checkpoint_errors() -> Iterator[None]:
    """Raise the first rank's failure: torch wraps all ranks' failures in a `BaseException`."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about single-process use.
            yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def select_best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    evaluated = [
        checkpoint for checkpoint in checkpoints if checkpoint.state["eval_loss"] is not None
    ]
    return min(evaluated, key=lambda checkpoint: checkpoint.state["eval_loss"], default=None)


def list_intact_checkpoints(run: Run) -> list[Checkpoint]:
    return [checkpoint for checkpoint in map(Checkpoint, run.checkpoints) if checkpoint.is_intact]


def find_checkpoint(name: str, run: Run | None = None) -> Checkpoint:
    """Locate the checkpoint `name`, and verify its checksums."""
    return require_verified(locate_checkpoint(name, run))


def require_verified(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_verified:
        return checkpoint
    candidates = map(Checkpoint, reversed(Run(checkpoint.path.parent.parent).checkpoints))
    hint = "The run has no intact checkpoint."
    if intact := next((candidate for candidate in candidates if candidate.is_verified), None):
        hint = f"The latest intact one is {intact.path} (--checkpoint {intact.step})."
    raise UserError(f"{checkpoint.path} is damaged: its files are not as they were saved. {hint}")


def locate_checkpoint(name: str, run: Run | None) -> Checkpoint:
    """Return the checkpoint `name`, even if it is damaged: no other is substituted for it.

    `name` is a checkpoint's path, a run directory (for its last checkpoint), or, within `run`, a
    step, "best" or "last".
    """
    path = Path(name)
    if (path / "checkpoint.json").exists() or (path / "tensors").is_dir():
        return Checkpoint(path)
    if (path / "run.json").exists():
        run, name = Run(path), "last"
    steps = {int(path.name[5:]): path for path in run.checkpoints} if run else {}
    paths = {key: path for step, path in steps.items() for key in (str(step), path.name, "last")}
    if name == "best" and run and steps:
        # Use metrics.jsonl, since a damaged checkpoint's state may be unreadable.
        losses = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
        if evaluated := [step for step in steps if losses.get(step) is not None]:
            paths["best"] = steps[min(evaluated, key=losses.__getitem__)]
    if name in paths:
        return Checkpoint(paths[name])
    if run and (steps or name == "last"):
        existing = (
            f"checkpoints of steps {', '.join(map(str, steps))}" if steps else "no checkpoints"
        )
        raise UserError(f"There is no checkpoint {name}. {run.path} has {existing}.")
    raise UserError(f"{name} is not a checkpoint or a run directory.")

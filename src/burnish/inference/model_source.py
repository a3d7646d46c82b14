"""Resolve a run, a checkpoint, a model directory or a hub name to a loadable model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.exporting.export import export_model
from burnish.exporting.weights import CheckpointWeights
from burnish.recipe import ExportSettings, ModelOptions, Recipe
from burnish.run.checkpoint import Checkpoint, list_intact_checkpoints
from burnish.run.digests import find_base_model, find_continued_adapter, has_same_weights
from burnish.run.directory import Run
from burnish.run.retention import lease_checkpoint
from burnish.utils import terminal
from burnish.utils.errors import UserError
from burnish.utils.run_files import is_run_directory


@dataclass(frozen=True)
class ModelSource:
    model: str  # The name or path for `from_pretrained`.
    recipe: Recipe | None = None  # The recipe that `model` was trained with.
    base_model: str | None = None  # The model that `model` was fine-tuned from.
    run: Run | None = None  # Set only if `model` is the run's final model.
    revision: str | None = None  # The hub revision of `model`.
    directory: Path | None = None  # The run directory, whether or not the run is finished.
    checkpoint_state: dict[str, Any] | None = None  # Of the checkpoint that `model` is from.
    base_adapter: str | None = None  # The adapter on `base_model` that the run continued.

    def get_run_state(self) -> dict[str, Any]:
        return Run(self.directory).read_state() if self.directory else {}


def _find_unchanged_base_model(checkpoint: Checkpoint) -> str | None:
    """Return None if `checkpoint` has no base model, or that model is missing or has changed."""
    if checkpoint.recipe.adapter and not find_continued_adapter(checkpoint):
        return None
    with suppress(UserError):
        return None if checkpoint.recipe.scratch else find_base_model(checkpoint)
    return None


@contextmanager
def open_model_source(options: ModelOptions) -> Iterator[ModelSource]:
    """Resolve `options.model`. A checkpoint is exported to a temporary directory."""
    name, revision = options.model, options.revision
    path = Path(name).expanduser()
    if path.name in ("model", "adapter") and (path.parent / "run.json").exists() and path.exists():
        path = path.parent
    run = Run(path)
    is_in_run = path.parent.name == "checkpoints" and is_run_directory(path.parent.parent)
    if revision and path.exists():
        raise UserError(f"revision is for hub models, and {name} is a directory. Drop revision.")
    if run.finished and run.model:
        checkpoints, recipe = list_intact_checkpoints(run), run.recipe
        base_model, state, adapter = None, None, recipe.adapter
        if checkpoints:
            base_model, state = _find_unchanged_base_model(checkpoints[-1]), checkpoints[-1].state
            adapter = find_continued_adapter(checkpoints[-1])
        elif not recipe.scratch and has_same_weights(recipe.model, run.read_state()["digests"]):
            base_model = recipe.model
        yield ModelSource(str(run.model), recipe, base_model, run, None, path, state, adapter)
    elif run.read_state() or (path / "checkpoint.json").exists() or is_in_run:
        with tempfile.TemporaryDirectory() as temporary_directory:
            export_directory = Path(temporary_directory, "model")
            lookup_path, step = (path, None) if path.exists() else (path.parent.parent, path.name)
            with lease_checkpoint(lookup_path, step) as checkpoint:
                if run.read_state() and not run.finished:
                    terminal.print_warning(
                        f"{path} is not finished. This is its step {checkpoint.step:,}."
                    )
                export_model(
                    CheckpointWeights(checkpoint, options.trust_remote_code),
                    export_directory,
                    ExportSettings(save_precision="fp32"),
                )
                recipe, base_model = checkpoint.recipe, _find_unchanged_base_model(checkpoint)
                state, adapter = checkpoint.state, find_continued_adapter(checkpoint)
            finished_run = run if run.finished else None
            run_directory = checkpoint.path.parent.parent
            yield ModelSource(
                str(export_directory),
                recipe,
                base_model,
                finished_run,
                None,
                run_directory,
                state,
                adapter,
            )
    else:
        yield ModelSource(str(path) if path.exists() else name, revision=revision)

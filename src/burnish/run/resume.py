"""Plan how a recipe starts or resumes in a run directory, without losing existing files."""

import json
import os
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from burnish.recipe import RUNTIME_KEYS, Recipe
from burnish.run.checkpoint import Checkpoint, find_checkpoint, list_intact_checkpoints
from burnish.run.directory import FORMAT_VERSION, DamagedStateError, Run
from burnish.run.identity import LENGTH_KEYS, RunIdentity
from burnish.utils import files
from burnish.utils.errors import UserError
from burnish.utils.run_files import FINAL_MODEL_NAMES, RUN_FILE_NAMES

_EXPORT_KEYS = {"merge", "save_precision", "shard_size"}
# The additional settings that may change when a run branches from another run's checkpoint.
_BRANCH_KEYS = {"lr", "schedule", "warmup", "min_lr", "clip", "weight_decay", *LENGTH_KEYS}


@dataclass
class ResumePlan:
    run: Run
    checkpoint: Checkpoint | None = None
    is_training_complete: bool = False  # Only the export is left.
    is_finished: bool = False
    archived_paths: list[str] = field(default_factory=list)  # To be moved to previous-N/.
    warnings: list[str] = field(default_factory=list)
    launch: dict[str, Any] = field(default_factory=dict)  # To tell a retry from a new command.


@contextmanager
def lock_run_directory(run: Run) -> Iterator[None]:
    lock = FileLock(run.path / ".lock", blocking=False)
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is training in {run.path}. Choose another out.") from None
    except OSError as error:
        raise UserError(f"Cannot use {run.path} as out: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def plan_resume(run: Run, new: RunIdentity, restart: bool) -> ResumePlan:
    """Determine the checkpoint to start from and the paths to archive. This writes nothing."""
    recipe, existing_names = new.recipe, [name for name in RUN_FILE_NAMES if run.find_path(name)]
    try:
        state = run.read_state()
        is_run_directory = bool(state)
    except DamagedStateError:
        if not restart:
            raise
        state, is_run_directory = {}, "recipe.yaml" in existing_names  # Archived, not deleted.
    if existing_names and not is_run_directory:
        raise UserError(
            f"{run.path} is not a run directory, and its {existing_names[0]} would be overwritten. "
            "Choose another out."
        )
    _require_models_outside(run, recipe)
    # A run that was stopped before it wrote its recipe has nothing but these two files.
    other_names = {*existing_names} - {"run.json", "metrics.jsonl"}
    if not restart and "recipe.yaml" not in existing_names and other_names:
        raise UserError(
            f"{run.path} holds a run, but its recipe.yaml is missing. Restore that file, choose "
            "another out, or add --restart."
        )
    if restart or "recipe.yaml" not in existing_names:
        plan = ResumePlan(run, archived_paths=existing_names if restart else [])
        return _plan_branch(plan, new) if recipe.resume else plan
    return _plan_continuation(run, new, state)


def _require_models_outside(run: Run, recipe: Recipe) -> None:
    """A run replaces or archives its own files, so it cannot read a model from them."""
    output_directory = run.path.resolve()
    for description, name in (
        ("model to train", recipe.model),
        ("adapter to continue", recipe.adapter),
        ("teacher", recipe.teacher),
        ("reference", recipe.reference),
    ):
        if not (name and (path := Path(name).resolve()).exists()):
            continue
        is_in_run_files = any(path.is_relative_to(output_directory / x) for x in RUN_FILE_NAMES)
        if path == output_directory or is_in_run_files:
            raise UserError(f"The {description} is inside {run.path}. Choose another out.")


def _plan_continuation(run: Run, new: RunIdentity, state: dict[str, Any]) -> ResumePlan:
    recipe, checkpoints = new.recipe, list_intact_checkpoints(run)
    while checkpoints and not checkpoints[-1].is_verified:
        checkpoints.pop()
    plan = ResumePlan(run, checkpoints[-1] if checkpoints else None)
    if recipe.resume and (recipe.resume != state.get("resumed") or not checkpoints):
        plan.checkpoint = find_checkpoint(recipe.resume, run)
        if not _is_inside_run(plan.checkpoint, run):
            if checkpoints or run.finished:
                raise UserError(
                    f"{run.path} holds another run. Choose another out, or add --restart."
                )
            return _plan_branch(plan, new)
    completed_steps = plan.checkpoint.step if plan.checkpoint else 0
    is_rewound = bool(checkpoints) and completed_steps < checkpoints[-1].step
    stored_recipe = run.recipe
    # Before format 3, only checkpoints had a second copy of the settings.
    if "settings" not in state and checkpoints:
        runtime_settings = {key: getattr(stored_recipe, key) for key in RUNTIME_KEYS}
        stored_recipe = checkpoints[-1].recipe.model_copy(update=runtime_settings)
    old = RunIdentity.from_json(stored_recipe, state)
    changes = old.describe_differences(new)
    is_longer = bool(changes.keys() & LENGTH_KEYS) and old.is_no_longer_than(new, completed_steps)
    hint = "Choose another out, or add --restart to archive that run."
    old.require_same(
        new, LENGTH_KEYS if is_longer else set(), f"{run.path} holds another run", hint
    )
    if run.finished and not (is_longer or is_rewound or changes.keys() & _EXPORT_KEYS):
        plan.is_finished = True
        return plan
    if run.finished and not checkpoints:
        raise UserError(
            f"{run.path} is finished, and has no checkpoint to resume from. Add --restart."
        )

    later_paths = [path for path in run.checkpoints if int(path.name[5:]) > completed_steps]
    plan.archived_paths = [f"checkpoints/{path.name}" for path in later_paths]
    # Even in an unfinished run, since the user may have put them there.
    plan.archived_paths += filter(run.find_path, FINAL_MODEL_NAMES)
    if run.finished and run.model:
        plan.warnings.append(
            f"{run.model} moves to a previous-N/ directory. An adapter that was trained on it "
            "needs that copy as its base model."
        )
    damaged_paths = (path for path in later_paths if Checkpoint(path) not in checkpoints)
    plan.warnings += [f"{path} is damaged, and is archived." for path in damaged_paths]
    if checkpoint := plan.checkpoint:
        checkpoint_identity = RunIdentity.from_json(checkpoint.recipe, checkpoint.state)
        changed_length_keys = checkpoint_identity.describe_differences(new).keys() & LENGTH_KEYS
        plan.is_training_complete = checkpoint.state["complete"] and not changed_length_keys
        if is_longer:
            plan.warnings.append("The run is longer now, so its schedule is recomputed.")
    return plan


def _is_inside_run(checkpoint: Checkpoint, run: Run) -> bool:
    return checkpoint.path.resolve().parent == (run.path / "checkpoints").resolve()


def _plan_branch(plan: ResumePlan, new: RunIdentity) -> ResumePlan:
    assert new.recipe.resume
    plan.checkpoint = checkpoint = find_checkpoint(new.recipe.resume, plan.run)
    if _is_inside_run(checkpoint, plan.run):
        raise UserError(
            f"--restart would archive {checkpoint.path}. Remove the flag, or choose another out."
        )
    old = RunIdentity.from_json(checkpoint.recipe, checkpoint.state)
    hint = (
        "resume continues a run with its own data and settings. To start a new run from these "
        f"weights, run `burnish export {shlex.quote(str(checkpoint.path))} --to DIRECTORY`, and "
        "train with `--model DIRECTORY` instead of resume."
    )
    old.require_same(new, _BRANCH_KEYS, f"{checkpoint.path} belongs to another run", hint)
    if new.step_count and new.step_count < checkpoint.step:
        raise UserError(
            f"{checkpoint.path} is past the run's {new.step_count} steps. Raise steps or epochs."
        )
    plan.warnings += [
        f"Unlike before: {description}."
        for key, description in old.describe_differences(new).items()
        if key in _BRANCH_KEYS
    ]
    return plan


def initialize_run_directory(plan: ResumePlan, identity: RunIdentity) -> None:
    """Archive `plan.archived_paths`, store the recipe, and truncate metrics.jsonl."""
    run, checkpoint, recipe = plan.run, plan.checkpoint, identity.recipe
    source_run = run
    if checkpoint and not _is_inside_run(checkpoint, run):
        source_run = Run(checkpoint.path.parent.parent)
    metrics = source_run.metrics if checkpoint and source_run.find_path("metrics.jsonl") else []
    with files.translate_write_errors(run.path):
        for name in (*RUN_FILE_NAMES, "checkpoint", "removed", "upload"):
            files.remove_path(run.path / f".{name}.partial")
        if plan.archived_paths:
            _archive_paths(run, plan.archived_paths)
    is_branched = source_run is not run or run.read_state().get("branched", False)
    run_id = run.read_state().get("id") or uuid.uuid4().hex[:16]  # For trackers.
    if run.read_state() and run.find_path("recipe.yaml"):
        # recipe.yaml lists the derived values, but they stay derived when it is used to resume.
        unchanged_keys = (
            key
            for key in run.read_state().get("derived", [])
            if getattr(run.recipe, key) == getattr(recipe, key)
        )
        identity = replace(identity, derived_keys=sorted({*identity.derived_keys, *unchanged_keys}))
    stored_recipe = recipe if is_branched else recipe.model_copy(update={"resume": None})
    run.update_state(
        settings=stored_recipe.to_dict(),
        launch=plan.launch,
        working_directory=os.getcwd(),
        reported=False,
        branched=is_branched,
        format=FORMAT_VERSION,
        id=run_id,
        finished=False,
        pushed=None,
        resumed=recipe.resume,
        **identity.to_json(),
    )
    retained_lines = (line for line in metrics if checkpoint and line["step"] <= checkpoint.step)
    files.write_text(
        run.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in retained_lines)
    )
    files.write_text(run.path / "recipe.yaml", stored_recipe.to_yaml())


def _archive_paths(run: Run, names: list[str]) -> None:
    """Move `names` to a new previous-N/, which is itself a valid run directory."""
    candidates = (run.path / f"previous-{number}" for number in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    archive_directory.mkdir()
    for name in filter(run.find_path, {"run.json", "recipe.yaml", "metrics.jsonl"} - {*names}):
        shutil.copy(run.path / name, archive_directory)
    for name in names:
        (archive_directory / name).parent.mkdir(exist_ok=True)
        (run.path / name).rename(archive_directory / name)

"""Prepare a run's config and dataset. A resumed run keeps its revision, date and defaults."""

import copy
import datetime
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.data.dataset import PreparedDataset, prepare_dataset
from burnish.data.hold_out import select_held_out_rows
from burnish.data.inspection import SourceInfo, has_prompts
from burnish.model.config import get_model_limits, read_config, resolve_commit
from burnish.parallel.retries import is_retry
from burnish.recipe import DEFAULTS_VERSION, ModelOptions, Recipe
from burnish.run.checkpoint import locate_checkpoint, require_verified
from burnish.run.digests import compute_sampled_digests
from burnish.run.directory import Run
from burnish.run.model_names import resolve_model, resolve_starting_model
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.run_files import is_run_directory


@dataclass(frozen=True)
class RunInputs:
    """`dataset.recipe` is the requested recipe, with the values that a stored run pins."""

    config: Any
    dataset: PreparedDataset
    requested_revision: str | None
    restart: bool


def prepare_inputs(
    requested_recipe: Recipe,
    source_infos: list[SourceInfo],
    dist_context: DistributedContext,
    launch: dict[str, Any],
    restart: bool,
) -> RunInputs:
    requested_recipe = resolve_starting_model(requested_recipe, has_prompts(source_infos))

    def pin_recipe(out: str | None) -> tuple[Recipe, bool]:
        return dist_context.run_on_main_rank(
            lambda: _pin_recipe(requested_recipe, out, launch, restart)
        )

    def load_inputs(recipe: Recipe) -> tuple[Any, PreparedDataset]:
        options = ModelOptions.from_recipe(recipe)
        config = read_config(options)
        dataset = prepare_dataset(
            recipe, source_infos, get_model_limits(config, options), dist_context
        )
        try:
            dataset.require_valid()
        except BaseException:
            dataset.close()
            raise
        return config, dataset

    recipe, is_restart = pin_recipe(requested_recipe.out)
    config, dataset = load_inputs(recipe)
    if not requested_recipe.out:
        # The default `out` depends on the data, so the stored run is known only now.
        out = dist_context.run_on_main_rank(lambda: _select_default_out(requested_recipe, dataset))
        recipe, is_restart = pin_recipe(out)
        recipe = recipe.model_copy(update={"template_date": dataset.recipe.template_date})
        prepared_with = dataset.recipe.revision, dataset.recipe.defaults_version
        if (recipe.revision, recipe.defaults_version) != prepared_with:
            dataset.close()
            config, dataset = load_inputs(recipe)
    if not (dataset.vocabulary.renders_date or requested_recipe.template_date):
        recipe = recipe.model_copy(update={"template_date": None})
    if restart and not is_restart:
        terminal.print_warning(
            "The launcher has retried this command, so --restart is not repeated."
        )
    return RunInputs(config, replace(dataset, recipe=recipe), requested_recipe.revision, is_restart)


def _pin_recipe(
    requested_recipe: Recipe, out: str | None, launch: dict[str, Any], restart: bool
) -> tuple[Recipe, bool]:
    """Pin `revision`, `template_date` and `defaults_version`, to a stored run's if there is one.

    Also returns whether to restart the run in `out`.
    """
    run = Run(Path(out)) if out and is_run_directory(Path(out)) else None
    restart = restart and not (run and is_retry(launch, run.read_state().get("launch", {})))
    stored_recipe, state = None, {}
    if run and not restart and run.find_path("recipe.yaml"):
        stored_recipe, state = run.recipe, run.read_state()
    elif requested_recipe.resume and Path(requested_recipe.resume).is_dir():
        checkpoint = require_verified(locate_checkpoint(requested_recipe.resume, None))
        stored_recipe, state = checkpoint.recipe, checkpoint.state
    changes: dict[str, Any] = {"out": out}
    changes["defaults_version"] = (
        stored_recipe.defaults_version if stored_recipe else DEFAULTS_VERSION
    )
    is_same_model = stored_recipe and stored_recipe.model == requested_recipe.model
    if (
        stored_recipe
        and is_same_model
        and requested_recipe.revision == state.get("requested_revision")
    ):
        changes["revision"] = stored_recipe.revision
    if not changes.get("revision"):
        changes["revision"] = resolve_commit(ModelOptions.from_recipe(requested_recipe))
    changes["frozen_revision"] = _pin_frozen_revision(requested_recipe, stored_recipe)
    date = requested_recipe.template_date or (stored_recipe and stored_recipe.template_date)
    if run and stored_recipe and not date and "settings" not in state:
        # recipe.yaml was written when the run last started.
        date = datetime.date.fromtimestamp((run.path / "recipe.yaml").stat().st_mtime)
    if not date and not out:
        date = _find_shared_date(requested_recipe)
    changes["template_date"] = date or datetime.date.today()
    return requested_recipe.model_copy(update=changes), restart


def _pin_frozen_revision(recipe: Recipe, stored_recipe: Recipe | None) -> str | None:
    """Return the commit of the teacher or the reference, if that is a model on the Hub."""
    if not (name := recipe.teacher or recipe.reference) or Path(name).exists():
        return None
    if stored_recipe and name in (stored_recipe.teacher, stored_recipe.reference):
        return stored_recipe.frozen_revision
    if adapter := resolve_model(name, None, prefers_merged=True).adapter:
        return Path(adapter).name  # The cache's snapshots/COMMIT.
    return resolve_commit(ModelOptions(name, trust_remote_code=recipe.trust_remote_code))


def find_sibling_runs(recipe: Recipe) -> list[Run]:
    """Return the runs with a default `out` whose model and data names match `recipe`."""
    paths = sorted(Path().glob(f"{recipe.default_out_prefix}??????"))
    return [
        Run(path) for path in paths if is_run_directory(path) and (path / "recipe.yaml").exists()
    ]


def _find_shared_date(requested_recipe: Recipe) -> datetime.date | None:
    """The default `out` depends on the tokens, so all runs that could have it share one date."""
    dates = (
        run.read_state().get("settings", {}).get("template_date")
        for run in find_sibling_runs(requested_recipe)
    )
    return min(map(datetime.date.fromisoformat, filter(None, dates)), default=None)


def _select_default_out(requested_recipe: Recipe, dataset: PreparedDataset) -> str:
    def format_out(candidate: PreparedDataset) -> str:
        digests = compute_sampled_digests(candidate)
        return requested_recipe.get_default_out("".join(digests.values()))

    if not requested_recipe.hold_out:
        return format_out(dataset)
    # Versions up to 0.3.0 held out different rows, so their runs have a different default `out`.
    legacy_recipe = dataset.recipe.model_copy(update={"defaults_version": 1})
    legacy_rows = select_held_out_rows(
        [loader.first_buffer for loader in dataset.loaders], legacy_recipe
    )
    legacy_loaders = [copy.copy(loader) for loader in dataset.loaders]
    for loader, rows in zip(legacy_loaders, legacy_rows, strict=True):
        loader.first_buffer = replace(loader.first_buffer, held_out_rows=rows)
    legacy_out = format_out(replace(dataset, loaders=legacy_loaders))
    return legacy_out if is_run_directory(Path(legacy_out)) else format_out(dataset)

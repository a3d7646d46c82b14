"""The settings of `burnish eval`: those of the evaluated run, with the command's overrides."""

import glob
from pathlib import Path
from typing import Any

from burnish.evaluation.report_data import EVALUATION_EXAMPLES_PATH, has_in_memory_eval_data
from burnish.inference.model_source import ModelSource
from burnish.model.config import read_config
from burnish.model.embeddings import VocabularyInfo
from burnish.planning.frozen_model import FrozenModel
from burnish.recipe import ModelOptions, ReaderSettings, Recipe, Source, load_recipe
from burnish.recipe.settings import COLUMN_KEYS, OBJECTIVE_KEYS
from burnish.run.model_names import resolve_starting_model
from burnish.utils.errors import UserError

# The settings that determine how rows become sequences. Evaluation inherits them from the run.
_INHERITED_KEYS = [
    *ReaderSettings.model_fields,
    "system",
    "train_on",
    "join",
    "max_length",
    "overflow",
    "seed",
    "template_variables",
    "template_date",
]


def build_eval_recipe(model_source: ModelSource, overrides: dict[str, Any]) -> Recipe:
    inherited: dict[str, Any] = {}
    if run_recipe := model_source.recipe:
        inherited = {key: getattr(run_recipe, key) for key in _INHERITED_KEYS}
        inherited["chat_template"] = "none" if run_recipe.chat_template == "none" else None
        if overrides.get("context"):  # The window length then defaults to `context`.
            del inherited["max_length"], inherited["join"]
        if "data" in overrides:
            source = run_recipe.resolve_source((run_recipe.eval_data or run_recipe.data)[0])
            inherited |= {key: getattr(source, key) for key in ReaderSettings.model_fields}
            if overrides.keys() & COLUMN_KEYS:
                inherited |= dict.fromkeys(COLUMN_KEYS)
        elif has_in_memory_eval_data(run_recipe):
            inherited = _inherit_stored_sequences(model_source, overrides)
        elif run_recipe.has_eval_data:
            inherited["data"] = [
                _locate_source(model_source, run_recipe.resolve_source(source))
                for source in run_recipe.eval_data or run_recipe.data
            ]
            inherited["eval_data"] = run_recipe.hold_out or None
    if "data" not in inherited | overrides:
        raise UserError("Give --data: the rows to evaluate on.")
    inherited |= _inherit_objective(model_source, overrides)
    recipe = load_recipe(inherited, **overrides | {"model": model_source.model})
    if not run_recipe:
        return resolve_starting_model(recipe)  # The model may be an adapter.
    changes: dict[str, Any] = {"defaults_version": run_recipe.defaults_version}  # For `hold_out`.
    if overrides.keys().isdisjoint({"teacher", "reference"}):
        changes["frozen_revision"] = run_recipe.frozen_revision
    if recipe.reference:
        changes["quantize"] = run_recipe.quantize  # The saved model has its rounding errors.
    return recipe.model_copy(update=changes)


def _locate_source(model_source: ModelSource, source: Source) -> Source:
    """Resolve relative paths in `source` against the run's working directory, if found there."""
    directory = Path(model_source.get_run_state().get("working_directory", "."))
    changes = {}
    if (
        glob.glob(source.path, root_dir=directory, recursive=True)
        or (directory / source.path).exists()
    ):
        changes["path"] = str(directory / source.path)
    if source.function and (directory / source.function.rpartition(":")[0]).is_file():
        changes["function"] = str(directory / source.function)
    return source if directory.resolve() == Path.cwd() else source.model_copy(update=changes)


def _inherit_stored_sequences(
    model_source: ModelSource, overrides: dict[str, Any]
) -> dict[str, Any]:
    path = model_source.directory and model_source.directory / EVALUATION_EXAMPLES_PATH
    if not (path and path.exists()):
        raise UserError("This run's data came from Python and is not stored. Give data.")
    if changed_keys := sorted(overrides.keys() & {*_INHERITED_KEYS, "chat_template", "tokenizer"}):
        raise UserError(
            f"This run's data is stored pre-tokenized, so {changed_keys[0]} needs data."
        )
    return {"data": path}


def _inherit_objective(model_source: ModelSource, overrides: dict[str, Any]) -> dict[str, Any]:
    recipe = model_source.recipe
    if not recipe or overrides.get("objective", recipe.objective) != recipe.objective:
        return {}
    keys = {key: getattr(recipe, key) for key in ("objective", *OBJECTIVE_KEYS[recipe.objective])}
    directory = Path(model_source.get_run_state().get("working_directory", "."))
    for key in ("teacher", "reference"):
        if keys.get(key) and (directory / keys[key]).is_dir():
            keys[key] = str(directory / keys[key])
    return keys


def find_starting_model(model_source: ModelSource, recipe: Recipe) -> FrozenModel:
    """Return the model that the evaluated run started from, which is its default reference."""
    run_recipe, state = model_source.recipe, model_source.checkpoint_state
    if not (run_recipe and state and model_source.base_model):
        raise UserError(
            f"objective: {recipe.objective} compares with the model from before training, which "
            "is unknown, missing or changed. Name it with --reference."
        )
    options = ModelOptions.from_recipe(
        run_recipe,
        model=model_source.base_model,
        adapter=model_source.base_adapter,
        method=None,
        devices=None,
        parallel="auto",
        stages=None,
        memory=None,
        compile=recipe.compile,
        trust_remote_code=recipe.trust_remote_code,
    )
    return FrozenModel(options, read_config(options), VocabularyInfo.from_json(state["tokens"]))

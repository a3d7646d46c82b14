"""The commands, as Python functions. Slow imports are deferred until settings are validated."""

import json as json_module
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from burnish.parallel import rendezvous
from burnish.parallel.retries import record_launch
from burnish.recipe import (
    ModelOptions,
    Recipe,
    commands,
    load_recipe,
    split_keys,
    validate_settings,
)
from burnish.run.directory import Run
from burnish.utils import environment, terminal
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import UserError
from burnish.utils.process_state import preserve_process_state

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike | None
RunOrPath = Run | str | os.PathLike


@preserve_process_state()
def train(
    recipe: RecipeLike = None, /, *, restart: bool = False, dry_run: bool = False, **keys: Any
) -> Run:
    """Train a model, or resume training. `keys` are settings that override those of `recipe`."""
    settings = rendezvous.apply_launcher_settings(load_recipe(recipe, **keys))
    environment.set_default_variables()

    from burnish.data.inspection import inspect_sources

    source_infos = inspect_sources(settings)

    from burnish.parallel.platforms import select_device_count

    settings = settings.model_copy(update={"devices": select_device_count(settings)})
    if (settings.devices or 1) > 1 and not (dry_run or rendezvous.get_launched_world_size()):
        from burnish.parallel.launch import launch_workers

        return launch_workers(partial(train, settings, restart=restart), settings.devices or 1)
    with (
        terminal.ignore_write_errors(),
        rendezvous.init_distributed(settings) as dist_context,
        _silence_transformers(),
    ):
        from burnish.training.inputs import prepare_inputs

        launch_record = record_launch(dist_context)
        inputs = prepare_inputs(settings, source_infos, dist_context, launch_record, restart)
        with closing(inputs.dataset):
            from burnish.training.command import run_training

            return run_training(inputs, dist_context, launch_record, dry_run)


@preserve_process_state()
def preview(
    recipe: RecipeLike = None, /, *, json: bool = False, show: int = 3, **keys: Any
) -> None:
    """Print what would be trained on, and every problem with it. Loads no weights."""
    settings, stdout = load_recipe(recipe, **keys), sys.stdout

    from burnish.data.inspection import has_prompts, inspect_sources

    # Keep the output of a user's row function out of the JSON lines.
    with redirect_stdout(sys.stderr if json else stdout):
        source_infos = inspect_sources(settings)

        from burnish.data.dataset import prepare_dataset
        from burnish.data.preview import print_json, print_preview
        from burnish.model.config import get_model_limits, read_config
        from burnish.run.model_names import resolve_starting_model

        with _silence_transformers():
            settings = resolve_starting_model(settings, has_prompts(source_infos))
            model_options = ModelOptions.from_recipe(settings)
            model_limits = get_model_limits(read_config(model_options), model_options)
            with closing(
                prepare_dataset(settings, source_infos, model_limits, DistributedContext())
            ) as dataset:
                if json:
                    print_json(dataset, stdout)
                else:
                    print_preview(dataset, show)


@preserve_process_state()
def plan(recipe: RecipeLike = None, /, **keys: Any) -> float:
    """Print the memory plan from the model's configuration alone. Returns the estimate in bytes."""
    settings = load_recipe(recipe, **{"data": "unread"} | keys)
    with _silence_transformers():
        from burnish.run.model_names import resolve_starting_model
        from burnish.training.summary import print_memory_plan

        return print_memory_plan(resolve_starting_model(settings))


@preserve_process_state()
def export(run: RunOrPath, /, **keys: Any) -> Path | None:
    """Save a run's checkpoint in another format, or upload it. Returns the local path, if any."""
    options = validate_settings(
        commands.ExportOptions, split_keys(keys, commands.ExportOptions, [])[0]
    )
    with _silence_transformers():
        from burnish.exporting import command

        return command.run_export(os.fspath(run), options)


@preserve_process_state()
def evaluate(model: RunOrPath, /, *, json: bool = False, **keys: Any) -> dict[str, Any]:
    """Print and return the loss of a run, checkpoint or model, and its answers' metrics."""
    option_keys, recipe_keys = split_keys(keys, commands.EvalOptions, commands.EVAL_KEYS)
    options = validate_settings(commands.EvalOptions, option_keys)
    model_options = _parse_model_options(model, recipe_keys)
    environment.set_default_variables()
    with redirect_stdout(sys.stderr), _silence_transformers():
        from burnish.evaluation import command
        from burnish.inference import model_source

        with model_source.open_model_source(model_options) as source:
            result = command.evaluate_model(source, recipe_keys, options)
    if json:
        print(json_module.dumps(result))
    else:
        command.print_evaluation(result, options.by_position)
    return result


@preserve_process_state()
def chat(model: RunOrPath, /, **keys: Any) -> str | None:
    """Stream the answer to `prompt` and return it, or answer each line of standard input."""
    option_keys, recipe_keys = split_keys(keys, commands.ChatOptions, commands.CHAT_KEYS)
    options = validate_settings(commands.ChatOptions, option_keys)
    model_options = _parse_model_options(model, recipe_keys)
    with _silence_transformers():
        from burnish.inference import model_source
        from burnish.inference.chat import run_chat

        with model_source.open_model_source(model_options) as source:
            return run_chat(source, recipe_keys, options)


def report(*runs: RunOrPath, to: str | os.PathLike | None = None) -> Path:
    """Write one HTML report for `runs`. Returns its path."""
    directories = [Run(Path(os.fspath(run)).expanduser()) for run in runs]
    for directory in directories:
        if not (directory.read_state() and directory.find_path("recipe.yaml")):
            raise UserError(f"{directory.path} is not a run directory.")
    if not directories:
        raise UserError("Name at least one run.")
    default_directory = directories[0].path if len(directories) == 1 else Path()
    report_path = Path(to or default_directory / "report.html")
    if report_path.suffix not in (".html", ".htm"):
        raise UserError(f"{report_path} should end in .html.")

    from burnish.reporting.report import is_report, write_report

    if report_path.exists() and not is_report(report_path):
        raise UserError(
            f"{report_path} exists and is not a Burnish report. Choose another name for to."
        )
    write_report(directories, report_path)
    terminal.print_message(f"Saved {report_path}")
    return report_path


def _parse_model_options(model: RunOrPath, recipe_keys: dict[str, Any]) -> ModelOptions:
    """Validates all of `recipe_keys` as a recipe does, before any slow import."""
    required_keys = {"model": os.fspath(model), "data": "unread"}
    # Whether these are valid depends on the run's objective.
    keys = {key: value for key, value in recipe_keys.items() if key not in ("teacher", "reference")}
    if keys.get("objective") == "distill":
        del keys["objective"]
    return ModelOptions.from_recipe(load_recipe(None, **required_keys | keys), method=None)


@contextmanager
def _silence_transformers() -> Iterator[None]:
    from burnish.data.pretrained import silence_transformers

    with silence_transformers():
        yield

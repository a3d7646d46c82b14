"""Resolve a name that may be a run or an adapter to a base model and an adapter directory."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.data.pretrained import find_hub_adapter
from burnish.model.stored_adapter import MERGE_HINT, read_stored_adapter
from burnish.recipe import Recipe
from burnish.recipe.settings import LoraSettings
from burnish.run.checkpoint import list_intact_checkpoints
from burnish.run.digests import find_base_model, has_same_weights
from burnish.run.directory import Run
from burnish.utils import terminal
from burnish.utils.errors import UserError
from burnish.utils.run_files import is_run_directory


@dataclass(frozen=True)
class ResolvedModel:
    model: str
    revision: str | None = None
    adapter: str | None = None
    run_recipe: Recipe | None = None  # If the name is that of a run.

    @property
    def quantize(self) -> str:
        """What the adapter was trained on."""
        return self.run_recipe.quantize if self.run_recipe and self.adapter else "none"

    @property
    def tokenizer(self) -> str | None:
        """The adapter's own, which has its added tokens and its chat template."""
        has_tokenizer = self.adapter and Path(self.adapter, "tokenizer_config.json").exists()
        return self.adapter if has_tokenizer else None


def resolve_model(
    name: str, revision: str | None, prefers_merged: bool, base: ResolvedModel | None = None
) -> ResolvedModel:
    """A run resolves to its adapter, unless `prefers_merged`. `base` overrides an adapter's."""
    path = Path(name)
    if not path.exists() and (hub_directory := find_hub_adapter(name, revision)):
        path, revision = hub_directory, None
    run = Run(path.parent if path.name == "adapter" and is_run_directory(path.parent) else path)
    is_run = is_run_directory(run.path)
    if not is_run and ((path / "config.json").exists() or not _has_adapter(path)):
        return ResolvedModel(name, revision)
    if revision:
        raise UserError(f"revision is for hub models, and {name} is a directory. Drop revision.")
    if is_run and not run.finished:
        raise UserError(f"{name} is not finished. Finish it, or `burnish export` a checkpoint.")
    if is_run and run.model:
        changes_base = run.recipe.scratch or run.recipe.context or run.recipe.overrides
        if prefers_merged or changes_base or not run.adapter:
            return ResolvedModel(str(run.model), run_recipe=run.recipe)
    adapter = str((run.path / "adapter" if is_run else path).resolve())
    checkpoints = list_intact_checkpoints(run) if is_run else []
    if not base:
        stored = read_stored_adapter(adapter)
        base_model = find_base_model(checkpoints[-1]) if checkpoints else stored.base_model
        if not base_model or (Path(base_model).is_absolute() and not Path(base_model).exists()):
            raise UserError(
                f"The base model of the adapter {name} is missing: {base_model}. Name both, as in "
                f"--model BASE --adapter {shlex.quote(name)}."
            )
        base = ResolvedModel(base_model, stored.revision)
    elif checkpoints and not has_same_weights(base.model, checkpoints[-1].state["digests"]):
        terminal.print_warning(f"{name} was trained on other weights than those of {base.model}.")
    return ResolvedModel(base.model, base.revision, adapter, run.recipe if is_run else None)


def _has_adapter(directory: Path) -> bool:
    return (directory / "adapter_config.json").exists()


def resolve_starting_model(recipe: Recipe, has_prompts: bool = False) -> Recipe:
    """If `recipe` continues an adapter, return it with the adapter's base model and settings.

    If the data `has_prompts`, they are formatted as those of a continued run were.
    """
    is_full = recipe.method == "full"
    if recipe.adapter:
        base = ResolvedModel(recipe.model, recipe.revision)
        resolved = resolve_model(recipe.adapter, None, False, base)
        if not resolved.adapter:
            raise UserError(f"{recipe.adapter} holds no adapter that fits an unchanged base model.")
    elif recipe.scratch and not Path(recipe.model).exists():  # It may name an architecture.
        return recipe
    else:
        resolved = resolve_model(recipe.model, recipe.revision, is_full or recipe.scratch)
    changes: dict[str, Any] = {"model": resolved.model, "revision": resolved.revision}
    if has_prompts and resolved.run_recipe and recipe.chat_template != "none":
        if recipe.system is None:
            changes["system"] = resolved.run_recipe.system
        if not recipe.chat_template:
            variables = resolved.run_recipe.template_variables
            changes["template_variables"] = variables | recipe.template_variables
    if not resolved.adapter:
        return recipe.model_copy(update=changes)
    if is_full or recipe.scratch:
        raise UserError(
            f"method: full needs merged weights, and {recipe.model} has only an adapter. "
            f"{MERGE_HINT} For a run, `burnish export RUN --merge --to DIRECTORY` does that."
        )
    stored = read_stored_adapter(resolved.adapter)
    for key, requested, default, actual in (
        ("method", recipe.method, "lora", stored.method),
        ("lora.rank", recipe.lora.rank, LoraSettings().rank, stored.lora.rank),
        ("lora.alpha", recipe.lora.alpha, LoraSettings().alpha, stored.lora.alpha),
        ("lora.targets", sorted(recipe.lora.targets), [], stored.lora.targets),
    ):
        if requested not in (default, actual):
            raise UserError(
                f"{key} is {requested}, but the adapter to continue has {str(actual)[:200]}. Unset "
                f"{key}; or, for a new adapter, set model to the merged model (a run's model/)."
            )
    changes |= {
        "adapter": resolved.adapter,
        "tokenizer": recipe.tokenizer or resolved.tokenizer,
        "method": stored.method,
        "lora": stored.lora.model_copy(update={"dropout": recipe.lora.dropout}),
        "quantize": resolved.quantize if recipe.quantize == "none" else recipe.quantize,
    }
    return recipe.model_copy(update=changes)

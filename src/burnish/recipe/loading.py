"""Load a recipe from a file, flags or keywords, and convert validation errors to UserError."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from burnish.recipe.settings import EXCLUSIVE_KEYS, SETTING_FIELDS, SETTING_GROUPS, Recipe
from burnish.recipe.sources import Source
from burnish.recipe.values import Settings, ensure_list
from burnish.utils.errors import UserError, format_suggestion
from burnish.utils.text import read_text

SettingsType = TypeVar("SettingsType", bound=Settings)
_OTHER_TRAINER_KEYS = {  # Their equivalents here, for "Did you mean" hints.
    "learning_rate": "lr",
    "per_device_train_batch_size": "batch",
    "gradient_accumulation_steps": "batch",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "max_grad_norm": "clip",
    "output_dir": "out",
    "dataset": "data",
    "save_steps": "save_every",
    "save_total_limit": "keep",
    "resume_from_checkpoint": "resume",
    "gradient_checkpointing": "memory",
    "hub_model_id": "push",
    "lora_r": "lora.rank",
    "chosen": "completion",
    "ref_model": "reference",
}


class _NoTimestampConstructor(SafeConstructor):
    """Loads date-like scalars as strings: they may be names, and need not be valid dates."""


_NoTimestampConstructor.add_constructor(
    "tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str
)


def parse_yaml(text: str, origin: str) -> Any:
    try:
        yaml = YAML(typ="safe")
        yaml.Constructor = _NoTimestampConstructor
        return yaml.load(text)
    except (YAMLError, RecursionError) as error:
        error_position = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", "unreadable characters or nesting")
        hint = "Put quotes around text that starts with { or holds a colon."
        if error_position and text[error_position.index : error_position.index + 1] == "\t":
            problem, hint = "it has a tab", "Indent with spaces."
        location = f"{origin}, line {error_position.line + 1}" if error_position else origin
        raise UserError(f"{location} is not valid YAML: {problem}. {hint}") from None


def load_recipe(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike | None, /, **keys: Any
) -> Recipe:
    """Load `recipe` from a file or mapping. `keys`, such as `lora.rank`, override its values."""
    if isinstance(recipe, str | os.PathLike):
        path = Path(recipe)
        recipe_keys = parse_yaml(read_text(path), str(path)) or {}
        if not isinstance(recipe_keys, dict):
            raise UserError(f"{path} is not a recipe: it should hold lines like 'model: NAME'.")
    elif isinstance(recipe, Recipe):
        recipe_keys = recipe.to_dict() | {"data": recipe.data}
        recipe_keys["eval_data"] = recipe.eval_data or recipe_keys["eval_data"]
    else:
        recipe_keys = dict(recipe or {})
    base, overrides = flatten_keys(recipe_keys), flatten_keys(keys)
    for exclusive_keys in EXCLUSIVE_KEYS:
        if any(overrides.get(key) not in (None, False) for key in exclusive_keys):
            base = {key: value for key, value in base.items() if key not in exclusive_keys}
    merged = base | overrides
    if errors := [_describe_unknown_key(key) for key in merged if key not in SETTING_FIELDS]:
        raise UserError("\n".join(errors))
    for group in SETTING_GROUPS:
        group_keys = [key for key in merged if key.startswith(f"{group}.")]
        merged[group] = {key.partition(".")[2]: merged.pop(key) for key in group_keys}
    return validate_settings(Recipe, merged)


def validate_settings(settings_class: type[SettingsType], keys: Mapping[str, Any]) -> SettingsType:
    try:
        return settings_class.model_validate(keys)
    except ValidationError as error:
        raise UserError("\n".join(map(_format_validation_error, error.errors()))) from None


def split_keys(
    keys: Mapping[str, Any], options_class: type[Settings], recipe_keys: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `keys` into the fields of `options_class` and those in `recipe_keys`; reject others."""
    valid_keys = [*options_class.model_fields, *recipe_keys]
    for key in keys.keys() - valid_keys:
        raise UserError(f"There is no setting {key!r}.{format_suggestion(key, valid_keys)}")
    options = {key: value for key, value in keys.items() if key in options_class.model_fields}
    return options, {key: value for key, value in keys.items() if key not in options}


def find_closest_key(unknown_key: str) -> str | None:
    matches = get_close_matches(unknown_key, [*SETTING_FIELDS, *_OTHER_TRAINER_KEYS], n=1)
    return _OTHER_TRAINER_KEYS.get(matches[0], matches[0]) if matches else None


def _describe_unknown_key(key: str) -> str:
    closest_key = find_closest_key(key)
    hint = f"Did you mean {closest_key!r}?" if closest_key else "`--help` lists them."
    return f"There is no setting {key!r}. {hint}"


def flatten_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Convert nested groups to dotted keys, and hyphens in top-level keys to underscores."""
    flattened = {str(key).replace("-", "_"): value for key, value in keys.items()}
    if "trackers" in flattened:  # A tracker may include its settings: {wandb: {project: x}}.
        trackers = []
        for item in ensure_list(flattened["trackers"]):
            if isinstance(item, Mapping) and item:
                trackers += [name for name, value in item.items() if value is not False]
                if isinstance(item.get("wandb"), Mapping):
                    flattened["wandb"] = item["wandb"]
            else:
                trackers.append(item)
        flattened["trackers"] = trackers
    for group in SETTING_GROUPS:
        if isinstance(flattened.get(group), Mapping):
            flattened |= {f"{group}.{key}": value for key, value in flattened.pop(group).items()}
    return flattened


def _format_validation_error(error: Any) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "missing":
        return f"The setting {key!r} is required." if key != "betas" else "betas takes two numbers."
    if error["type"] == "extra_forbidden":
        suggestion = format_suggestion(error["loc"][-1], Source.model_fields)
        return f"There is no setting {key!r}.{suggestion}"
    if error["type"] == "value_error":
        return f"In {key or 'the settings'}: {error['ctx']['error']}."
    if error["type"] == "too_short":
        return f"{key} is empty."
    value = error["input"]
    if error["type"] in ("int_parsing", "int_from_float"):
        description = SETTING_FIELDS[key].description if key in SETTING_FIELDS else ""
        return f"{key} takes an integer, not {value!r:.60}. {description}"
    actual = repr(value)[:60] if isinstance(value, str | float | int) else type(value).__name__
    return f"{key}: {error['msg'].removeprefix('Input ')}, not {actual}."

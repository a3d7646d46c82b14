"""The typed settings. Nothing here imports torch."""

from burnish.recipe.loading import (
    find_closest_key,
    flatten_keys,
    load_recipe,
    parse_yaml,
    split_keys,
    validate_settings,
)
from burnish.recipe.model_options import ModelOptions
from burnish.recipe.settings import (
    DEFAULTS_VERSION,
    RUNTIME_KEYS,
    SETTING_FIELDS,
    ExportSettings,
    Recipe,
)
from burnish.recipe.sources import IN_MEMORY_PATH, ReaderSettings, Source
from burnish.recipe.values import parse_byte_size

__all__ = [
    "DEFAULTS_VERSION",
    "IN_MEMORY_PATH",
    "RUNTIME_KEYS",
    "SETTING_FIELDS",
    "ExportSettings",
    "ModelOptions",
    "ReaderSettings",
    "Recipe",
    "Source",
    "find_closest_key",
    "flatten_keys",
    "load_recipe",
    "parse_byte_size",
    "parse_yaml",
    "split_keys",
    "validate_settings",
]

"""The settings that decide how a model is loaded and run, without those of the data or the run."""

from dataclasses import dataclass, field, fields
from typing import Any

from burnish.recipe.settings import DEFAULTS_VERSION, LoraSettings, Recipe


@dataclass(frozen=True)
class ModelOptions:
    """Each field has the meaning of the recipe's setting of the same name."""

    model: str
    revision: str | None = None
    adapter: str | None = None  # A directory. With `method` None, the adapter is frozen.
    trust_remote_code: bool = False
    scratch: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    context: int | None = None
    rope: str = "auto"
    rope_base: float | None = None
    seed: int = 0
    defaults_version: int = DEFAULTS_VERSION

    method: str | None = None  # None for a model that is not trained.
    lora: LoraSettings = field(default_factory=LoraSettings)
    optimizer: str = "adamw"

    quantize: str = "none"
    precision: str = "auto"
    compile: bool | None = None
    device: str = "auto"
    devices: int | None = None
    parallel: str = "auto"
    stages: int | None = None
    memory: str | None = None

    @staticmethod
    def from_recipe(recipe: Recipe, **changes: Any) -> "ModelOptions":
        values = {option.name: getattr(recipe, option.name) for option in fields(ModelOptions)}
        return ModelOptions(**values | changes)

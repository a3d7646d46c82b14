"""The defaults that depend on the model, the method and the data."""

import math
from importlib.util import find_spec
from typing import Any

from burnish.data.dataset import PreparedDataset
from burnish.kernels.portable.quantization import require_bitsandbytes
from burnish.model.config import get_stored_quantization, read_stored_config
from burnish.model.context_extension import get_context_length
from burnish.recipe import ModelOptions, Recipe
from burnish.run.digests import compute_digests
from burnish.run.identity import RunIdentity
from burnish.training.inputs import RunInputs
from burnish.training.optimizer import BITSANDBYTES_OPTIMIZERS
from burnish.utils.distributed import DistributedContext
from burnish.utils.errors import UserError

# For AdamW. LoHa's and LoKr's updates start as products of more small factors than LoRA's.
_LR_BY_METHOD = {"full": 2e-5, "lora": 2e-4, "dora": 2e-4, "loha": 1e-3, "lokr": 1e-3}
# At SFT's rates, preference training moves a model so far that its answers degenerate. The scales
# are for full fine-tuning and for adapters; at 2e-5, LoRA barely separates 1,000 pairs in an epoch.
_LR_SCALES_BY_OBJECTIVE = {
    "dpo": (0.05, 0.25),
    "simpo": (0.05, 0.25),
    "kto": (0.25, 0.25),
    "orpo": (0.4, 0.4),
}
# Lion changes every weight by the full `lr`, and SGD by `lr` times a small gradient.
_LR_SCALE_BY_OPTIMIZER = {"lion": 0.2, "lion8bit": 0.2, "sgd": 100}


def _compute_default_lr(recipe: Recipe, config: Any) -> float:
    full_scale, adapter_scale = _LR_SCALES_BY_OBJECTIVE.get(recipe.objective, (1, 1))
    lr = _LR_BY_METHOD[recipe.method] * (full_scale if recipe.method == "full" else adapter_scale)
    if recipe.scratch and recipe.method == "full":
        hidden_size = config.get_text_config().hidden_size
        lr = (0.08 if recipe.optimizer == "muon" else 0.025) / math.sqrt(hidden_size)
    return float(f"{lr * _LR_SCALE_BY_OPTIMIZER.get(recipe.optimizer, 1):.2g}")


def resolve_identity(inputs: RunInputs, dist_context: DistributedContext) -> RunIdentity:
    config, dataset, recipe = inputs.config, inputs.dataset, inputs.dataset.recipe
    step_count = dataset.step_count
    if step_count is None and recipe.schedule not in (None, "constant"):
        raise UserError(f"A {recipe.schedule} schedule needs the run's length. Set steps.")
    decay_name = "wsd" if recipe.scratch else "cosine"
    warmup_fraction = 0.1 if recipe.is_preference else 0.03
    defaults = {
        "lr": _compute_default_lr(recipe, config),
        "schedule": decay_name if step_count else "constant",
        "warmup": math.ceil(warmup_fraction * step_count) if step_count else 10,
        "batch": recipe.batch_size,
        "epochs": None if recipe.steps or recipe.endless else 1.0,
    }
    resolved = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    derived_keys: list[str] = [key for key in ("schedule", "warmup") if key in resolved]
    resolved["max_length"] = dataset.max_length
    recipe = apply_stored_quantization(recipe, config).model_copy(update=resolved)
    digests = compute_digests(dataset, dist_context)
    return RunIdentity(recipe, digests, step_count, derived_keys, inputs.requested_revision)


def apply_stored_quantization(recipe: Recipe, config: Any) -> Recipe:
    quantization = get_stored_quantization(config)
    if quantization == "none":
        return recipe
    return recipe.model_copy(update={"quantize": quantization})


def check_requirements(recipe: Recipe, dataset: PreparedDataset) -> None:
    if recipe.optimizer in BITSANDBYTES_OPTIMIZERS:
        require_bitsandbytes(f"optimizer: {recipe.optimizer}")
    for tracker in recipe.trackers:
        if not find_spec(tracker):
            raise UserError(f"trackers: {tracker} needs its package. Run `pip install {tracker}`.")
    if recipe.context and not recipe.scratch:
        original_context_length = get_context_length(
            read_stored_config(ModelOptions.from_recipe(recipe))
        )
        max_length = int(dataset.index["max_length"].max())
        if original_context_length and max_length <= original_context_length < recipe.context:
            raise UserError(
                f"The longest example has {max_length:,} tokens, so no position past the model's "
                f"original context length of {original_context_length:,} would be trained. Give "
                "longer examples, or plain text with packing (join)."
            )

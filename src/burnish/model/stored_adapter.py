"""Read a saved peft adapter's settings, and load its weights into an equivalent new adapter."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
from torch import Tensor

from burnish.data.adapter_tokens import read_adapter_token_ids
from burnish.recipe.settings import LoraSettings
from burnish.utils.errors import UserError, summarize_error

MERGE_HINT = "Merge it into its base model, and train that."
_ADAPTER_KEY = r"base_model\.model\.(.*?)\.(lora|hada|lokr)_"
_METHODS = {"LORA": "lora", "LOHA": "loha", "LOKR": "lokr"}
# The fields of peft's configurations that are translated, or that do not affect the output.
_SUPPORTED_FIELDS = {
    *("r", "lora_alpha", "alpha", "use_dora", "use_rslora", "trainable_token_indices"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"),
    *("lora_dropout", "rank_dropout", "module_dropout", "init_weights", "eva_config"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode"),
    *("auto_mapping", "peft_version"),
}
# The other initializations, such as PiSSA, change the base weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class StoredAdapter:
    base_model: str | None
    revision: str | None
    method: str
    lora: LoraSettings


def read_stored_adapter(directory: str) -> StoredAdapter:
    try:
        config: Any = peft.PeftConfig.from_pretrained(directory)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the adapter {directory}: {summarize_error(error)}") from None
    _require_supported(directory, config)
    alpha = getattr(config, "lora_alpha", None) or config.alpha
    if getattr(config, "use_rslora", False):  # Its scale is alpha / sqrt(rank).
        alpha *= math.sqrt(config.r)
    method = "dora" if getattr(config, "use_dora", False) else _METHODS[config.peft_type]
    lora = LoraSettings(rank=config.r, alpha=alpha, targets=_list_targets(directory, config))
    return StoredAdapter(config.base_model_name_or_path, config.revision, method, lora)


def _require_supported(directory: str, config: Any) -> None:
    if config.peft_type not in _METHODS:
        name = getattr(config.peft_type, "value", "unknown")
        raise UserError(f"The adapter {directory} is unsupported: its type is {name}. {MERGE_HINT}")
    defaults = type(config)().to_dict()
    for name, value in config.to_dict().items():
        if name == "init_lora_weights" and value in _PLAIN_INITIALIZATIONS:
            continue
        if value and value != defaults[name] and name not in _SUPPORTED_FIELDS:
            raise UserError(f"The adapter {directory} is unsupported: it sets {name}. {MERGE_HINT}")


def _list_targets(directory: str, config: Any) -> list[str]:
    """The value of `lora.targets` that selects the modules that have weights in `directory`."""
    matches = (re.match(_ADAPTER_KEY, key) for key in _read_weights(directory))
    parameters = getattr(config, "target_parameters", None) or []
    names = {x[1] for x in matches if x and not re.search(r"experts(\.base_layer)*$", x[1])}
    if head_names := [name for name in names if re.search("lm_head|embed_(tokens|in|out)", name)]:
        message = f"The adapter {directory} is unsupported: it adapts {min(head_names)}."
        raise UserError(f"{message} {MERGE_HINT}")
    selects_by_suffix = not (config.layers_to_transform is not None or config.exclude_modules)
    if selects_by_suffix and isinstance(config.target_modules, set | list):
        names = {
            suffix
            for suffix in config.target_modules
            if any(f".{name}".endswith(f".{suffix}") for name in names)
        }
    return sorted({*names, *parameters})


def _read_weights(directory: str) -> dict[str, Tensor]:
    if not any(Path(directory).glob("adapter_model.*")):  # peft would look for it on the Hub.
        raise UserError(f"The adapter {directory} has no adapter_model.safetensors.")
    try:
        return peft.load_peft_weights(directory, "cpu")
    except Exception as error:  # safetensors and torch raise several exception types.
        raise UserError(f"Cannot read the adapter {directory}: {summarize_error(error)}") from None


def load_adapter_weights(peft_model: Any, directory: str, trainable_token_ids: list[int]) -> None:
    """Raises unless the tensors correspond one to one. A meta model is only checked."""
    weights = _read_weights(directory)
    expected = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False)
    # A run may train more embeddings than the adapter has: those of new tokens and positions.
    missing_names = {
        name for name in expected.keys() - weights.keys() if re.search(_ADAPTER_KEY, name)
    }
    if missing_names:
        raise UserError(
            f"The adapter {directory} is incomplete or for another base model: it lacks "
            f"{min(missing_names)}."
        )
    if names := weights.keys() - expected.keys():
        raise UserError(
            f"The adapter {directory} is unsupported: it has {min(names)}. {MERGE_HINT}"
        )
    token_rows = [*map(trainable_token_ids.index, read_adapter_token_ids(directory))]
    for name, tensor in expected.items():
        if name not in weights:
            weights[name] = tensor.detach().clone()
            continue
        rows = token_rows if "trainable_tokens" in name else slice(None)
        if tensor[rows].shape != weights[name].shape:
            raise UserError(f"{directory} is for another base model: {name} has another shape.")
        if not tensor.is_meta:
            initial = tensor.detach().clone()
            initial[rows] = weights[name].to(initial.dtype)
            weights[name] = initial
    if not any(tensor.is_meta for tensor in expected.values()):
        peft.set_peft_model_state_dict(peft_model, weights)

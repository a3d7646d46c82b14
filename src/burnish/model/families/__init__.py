"""Where each supported family of Hugging Face models keeps the modules that the fast path uses."""

from collections.abc import Callable
from typing import Any

from burnish.model.families import gemma4, gpt2, gpt_neox, gpt_oss, granite, llama, olmo3, qwen3_5
from burnish.model.families.base import ModelSpec, UnsupportedModelError

# By `model_type`. Each function takes the text model without its output head.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    **dict.fromkeys(llama.MODEL_TYPES, llama.create_spec),
    **dict.fromkeys(["granite", "granitemoe"], granite.create_spec),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], qwen3_5.create_spec),
    "gemma4_text": gemma4.create_spec,
    "gpt2": gpt2.create_spec,
    "gpt_neox": gpt_neox.create_spec,
    "gpt_oss": gpt_oss.create_spec,
    "olmo3": olmo3.create_spec,
}
# Multimodal models that pass text to their text model unchanged.
_WRAPPER_TYPES = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")


def create_model_spec(model: Any) -> ModelSpec:
    """Raises `UnsupportedModelError` for a model without a fast path."""
    is_wrapper = model.config.model_type in _WRAPPER_TYPES
    text_model = model.get_decoder() if is_wrapper else model.base_model
    model_type = (text_model if is_wrapper else model).config.model_type
    if model_type not in FAMILIES:
        raise UnsupportedModelError(f"no fast path for {model_type} models")
    return FAMILIES[model_type](text_model)

"""Find a model and read its configuration, without loading weights."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from burnish.data.encoder import ModelLimits
from burnish.data.pretrained import find_pretrained_file, load_pretrained
from burnish.model.context_extension import extend_context, get_context_length
from burnish.recipe import ModelOptions
from burnish.utils.errors import UserError, format_suggestion, summarize_error

EXPERT_COUNT_FIELDS = "num_experts", "num_local_experts", "n_routed_experts"
_DERIVED_FIELDS = "head_dim", "layer_types", "num_decoder_layers"


def read_stored_config(options: ModelOptions) -> Any:
    """Return the model's configuration without the recipe's overrides."""
    name = options.model
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise UserError(f"{name} holds only an adapter. Use its run's model/ directory.")
    if Path(name, "checkpoint.json").exists():
        raise UserError(f"{name} is a checkpoint. Pass it as resume, or `burnish export` it first.")
    if _is_architecture_name(options):
        return transformers.AutoConfig.for_model(name)
    if options.revision and Path(name).is_dir():
        raise UserError(f"revision is for hub models, and {name} is a directory. Drop revision.")
    return load_pretrained(
        transformers.AutoConfig, name, options.trust_remote_code, "model", revision=options.revision
    )


def resolve_commit(options: ModelOptions) -> str | None:
    """Return the commit that `options.revision` resolves to, or None if not a hub model."""
    read_stored_config(options)  # Raises with the reason if the model cannot be found.
    if Path(options.model).is_dir() or _is_architecture_name(options):
        return None
    path = find_pretrained_file(options.model, options.revision, "config.json")
    return path.parent.name if path else None  # The cache's snapshots/COMMIT/config.json.


def _is_architecture_name(options: ModelOptions) -> bool:
    name = options.model
    return options.scratch and name in transformers.CONFIG_MAPPING and not Path(name).exists()


def read_config(options: ModelOptions) -> Any:
    """Return the configuration to train, with the recipe's overrides and context length."""
    config = read_stored_config(options)
    get_model_class(config)  # Raises for an unsupported model type.
    if options.scratch and hasattr(config, "quantization_config"):
        del config.quantization_config
    quantization_config = getattr(config, "quantization_config", None)
    if quantization_config and not get_config_to_dequantize(config):
        quant_method = quantization_config.get("quant_method", "bitsandbytes")
        if quant_method != "bitsandbytes" or options.method == "full":
            hint = "Use an adapter method, or" if quant_method == "bitsandbytes" else "Use"
            raise UserError(
                f"{options.model} is quantized by {quant_method}. {hint} the unquantized model."
            )
        stored_quantization = get_stored_quantization(config)
        if options.quantize not in ("none", stored_quantization):
            raise UserError(
                f"{options.model} is already quantized as {stored_quantization}. Drop quantize."
            )
    if options.overrides:
        config = _apply_overrides(config, options.overrides)
    extend_context(config, options)
    return config


def get_config_to_dequantize(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of a checkpoint that is loaded as bf16, or else None."""
    for owner in (config, config.get_text_config(decoder=True)):
        if quantization_config := getattr(owner, "quantization_config", None):
            is_dequantized = quantization_config.get("quant_method") in ("fp8", "mxfp4")
            return quantization_config if is_dequantized else None
    return None


def get_stored_quantization(config: Any) -> str:
    """Return the value of `quantize` that corresponds to the checkpoint's weights as loaded."""
    quantization_config = getattr(config, "quantization_config", None)
    if not quantization_config or get_config_to_dequantize(config):
        return "none"
    return "int8" if quantization_config.get("load_in_8bit") else "nf4"


def _apply_overrides(config: Any, overrides: dict[str, Any]) -> Any:
    fields = config.to_dict()
    changes: dict[str, Any] = {}
    rope = fields.get("rope_parameters") or {}
    for user_key, value in overrides.items():
        key = config.attribute_map.get(user_key, user_key)
        if key in rope and key not in fields:  # transformers would ignore a top-level rope_theta.
            key, value = "rope_parameters", changes.get("rope_parameters", rope) | {key: value}
        if key not in fields:
            hint = format_suggestion(user_key, [*fields, *config.attribute_map])
            raise UserError(f"model_config: {config.model_type} models have no {user_key!r}.{hint}")
        is_nested = isinstance(value, dict) and isinstance(fields[key], dict)
        changes[key] = fields[key] | value if is_nested else value
    try:
        if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads"):
            fields["num_key_value_heads"] = changes.get(
                "num_attention_heads", fields["num_attention_heads"]
            )
        # Remove each field that has its derived value, so that it is derived from the new values.
        for key in _DERIVED_FIELDS:
            if key not in fields:
                continue
            other_fields = {name: value for name, value in fields.items() if name != key}
            derived_value = type(config).from_dict(copy.deepcopy(other_fields)).to_dict().get(key)
            if derived_value == fields[key]:
                fields = other_fields
        config = type(config).from_dict(fields | changes)
        create_meta_model(config)
        head_count = getattr(config, "num_attention_heads", 0)
        kv_head_count = getattr(config, "num_key_value_heads", 0)
        if kv_head_count and head_count % kv_head_count:
            raise ValueError(
                f"num_attention_heads ({head_count}) is not a multiple of "
                f"num_key_value_heads ({kv_head_count})"
            )
        top_k = getattr(config, "num_experts_per_tok", None) or 0
        for name in EXPERT_COUNT_FIELDS:
            if 0 < (expert_count := getattr(config, name, None) or 0) < top_k:
                raise ValueError(f"num_experts_per_tok ({top_k}) exceeds {name} ({expert_count})")
    except Exception as error:  # transformers' validation raises many exception types.
        cause = summarize_error(error.__cause__ or error)
        raise UserError(f"model_config is invalid: {cause}") from None
    return config


def get_model_class(config: Any) -> Any:
    model_type, remote_classes = config.model_type, getattr(config, "auto_map", ())
    if config.is_encoder_decoder:
        if model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            return transformers.AutoModelForSeq2SeqLM
    elif model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and hasattr(
        config, "vision_config"
    ):
        return transformers.AutoModelForImageTextToText
    elif (
        model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or "AutoModelForCausalLM" in remote_classes
    ):
        return transformers.AutoModelForCausalLM
    raise UserError(f"This is a {model_type} model. Burnish trains causal and text-to-text models.")


def create_meta_model(config: Any) -> Any:
    """Create the model on the meta device, with shapes but no weights."""
    # A `config` of a remote class can only have been loaded with `trust_remote_code`.
    trust_remote_code = not type(config).__module__.startswith("transformers.")
    with torch.device("meta"):
        return get_model_class(config).from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
        )


def get_model_limits(config: Any, options: ModelOptions) -> ModelLimits:
    is_sized_by_tokenizer = options.scratch and "vocab_size" not in options.overrides
    vocabulary_size = sys.maxsize if is_sized_by_tokenizer else config.get_text_config().vocab_size
    return ModelLimits(get_context_length(config), vocabulary_size, config.is_encoder_decoder)

"""Load a Hugging Face model with memory-mapped weights, and select its trainable parameters."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from burnish.data.pretrained import load_pretrained
from burnish.kernels.portable.quantization import require_bitsandbytes
from burnish.model.adapters import apply_adapters, compute_merged_weight
from burnish.model.config import (
    create_meta_model,
    get_config_to_dequantize,
    get_model_class,
    get_stored_quantization,
    read_stored_config,
)
from burnish.model.context_extension import (
    get_context_length,
    get_position_embeddings,
    interpolate_positions,
)
from burnish.model.dequantization import load_dequantized_model
from burnish.model.embeddings import VocabularyInfo, initialize_embeddings
from burnish.model.linear_layers import convert_bitsandbytes_layers, transpose_if_conv1d
from burnish.model.published_names import get_removed_prefixes
from burnish.model.stored_adapter import load_adapter_weights, read_stored_adapter
from burnish.recipe import ModelOptions, parse_byte_size
from burnish.utils.errors import UserError


@dataclass(frozen=True)
class LoadedModel:
    model: Any  # The Hugging Face model, with any adapters injected.
    peft_model: Any  # peft's wrapper around it, or None.
    initial_weight_samples: dict[str, Tensor]  # The leading elements of some of the matrices.
    has_tied_embeddings: bool  # As loaded. Flan-T5's are untied, contrary to its configuration.
    removed_prefixes: list[str]  # The prefixes that transformers removed from tensor names.


def copy_leading_elements(weight: Tensor) -> Tensor:
    """Copy the first 1,024 elements of `weight`, enough to measure how much training changes it."""
    return weight.detach().flatten()[:1024].to("cpu", torch.float32, copy=True)


def load_model(options: ModelOptions, config: Any, vocabulary: VocabularyInfo) -> LoadedModel:
    config = copy.deepcopy(config)
    if options.scratch:
        vocabulary.update_config(config, options.overrides.get("vocab_size"))
        torch.manual_seed(options.seed)
        model = get_model_class(config).from_config(
            config, dtype=torch.float32, trust_remote_code=options.trust_remote_code
        )
    else:
        model = _load_pretrained_model(options, config)
    torch.manual_seed(options.seed)
    trainable_token_ids = initialize_embeddings(
        model, vocabulary, is_pretrained=not options.scratch
    )
    matrices = [
        (name, parameter)
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and name.endswith("weight")
    ]
    stride = len(matrices) // 32 | 1
    weight_samples = {name: copy_leading_elements(weight) for name, weight in matrices[::stride]}
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    peft_model = _select_trainable_parameters(model, options, trainable_token_ids)
    if options.adapter and options.method:
        weight_samples |= _sample_merged_weights(model, weight_samples)
    return LoadedModel(model, peft_model, weight_samples, is_tied, get_removed_prefixes(model))


@torch.no_grad()
def _sample_merged_weights(model: Any, names: Iterable[str]) -> dict[str, Tensor]:
    """A run that continues an adapter starts from the weights with that adapter merged in."""
    layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in names}
    return {
        name: copy_leading_elements(transpose_if_conv1d(x.base_layer, compute_merged_weight(x)))
        for name, x in layers.items()
        if isinstance(x, BaseTunerLayer)
    }


def load_meta_model(options: ModelOptions, config: Any, vocabulary: VocabularyInfo | None) -> Any:
    """Build the model of `load_model` on the meta device. Raises most of the same errors."""
    config = copy.deepcopy(config)
    if options.scratch and vocabulary:
        vocabulary.update_config(config, options.overrides.get("vocab_size"))
    if not vocabulary:  # The adapter may have tokens that only the vocabulary would add.
        options = replace(options, adapter=None)
    model = create_meta_model(config)
    with torch.device("meta"):
        trainable_token_ids = []
        if vocabulary:
            trainable_token_ids = initialize_embeddings(model, vocabulary, is_pretrained=False)
        _select_trainable_parameters(model, options, trainable_token_ids)
    return model


def untie_output_head(meta_model: Any) -> None:
    """Give the head of `meta_model` a separate weight, to match a loaded model that is untied."""
    if type(head := meta_model.get_output_embeddings()) is nn.Linear:
        head.weight = nn.Parameter(torch.empty_like(head.weight), head.weight.requires_grad)


def _select_trainable_parameters(
    model: Any, options: ModelOptions, trainable_token_ids: list[int]
) -> Any:
    position_embedding_names = [*get_position_embeddings(model)] if options.context else []
    if not options.adapter:
        return apply_adapters(model, options, trainable_token_ids, position_embedding_names)
    stored = read_stored_adapter(options.adapter)
    adapter_options = options
    if options.method is None:
        adapter_options = replace(options, method=stored.method, lora=stored.lora)
    peft_model = apply_adapters(
        model, adapter_options, trainable_token_ids, position_embedding_names
    )
    load_adapter_weights(peft_model, options.adapter, trainable_token_ids)
    if options.method is None:
        model.requires_grad_(False)
    return peft_model


def _load_pretrained_model(options: ModelOptions, config: Any) -> Any:
    is_quantized = get_stored_quantization(config) != "none"

    def load_weights(config: Any) -> tuple[Any, dict[str, Any]]:
        if get_config_to_dequantize(config):
            return load_dequantized_model(
                options.model,
                options.trust_remote_code,
                config,
                parse_byte_size(options.memory) if options.memory else None,
                config=config,
                revision=options.revision,
                ignore_mismatched_sizes=True,
            )
        config_dtype, config.dtype = config.dtype, None  # Keep the dtype of the weight files.
        model, loading_info = load_pretrained(
            get_model_class(config),
            options.model,
            options.trust_remote_code,
            "weights of",
            config=config,
            revision=options.revision,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **({"device_map": "cpu"} if is_quantized else {}),
        )
        model.config.dtype = config_dtype or model.dtype
        return model, loading_info

    if is_quantized:
        require_bitsandbytes("A quantized checkpoint")
    model, loading_info = load_weights(config)
    mismatched_names = (name for name, *_ in loading_info["mismatched_keys"])
    unloaded_names = {*loading_info["missing_keys"], *mismatched_names}
    if options.context and (position_embeddings := get_position_embeddings(model)):
        original_model = load_weights(read_stored_config(options))[0]
        for name, embedding in position_embeddings.items():
            original_weight = original_model.get_submodule(name).weight.detach()
            embedding.weight.data = interpolate_positions(
                original_weight, get_context_length(original_model.config) or 0, options.context
            )
            unloaded_names.discard(f"{name}.weight")
    if unloaded_names:
        hint = (
            "Set scratch for a model of a new shape"
            if options.overrides
            else "Use a complete checkpoint"
        )
        raise UserError(
            f"{options.model} lacks {len(unloaded_names)} of the model's weights, "
            f"such as {min(unloaded_names)}. They would start from random values. {hint}."
        )
    if is_quantized:
        convert_bitsandbytes_layers(model, create_meta_model(config))
    return model


def describe_parameters(model: Any) -> str:
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings()
    embeddings.add(getattr(head, "original_module", head).weight)
    peft_markers = "lora_", "hada_", "lokr_", "trainable_tokens", "modules_to_save"
    base_parameters = [
        parameter
        for name, parameter in model.named_parameters()
        if not any(marker in name for marker in peft_markers)
    ]
    total_count = sum(parameter.numel() for parameter in base_parameters)
    non_embedding_count = sum(
        parameter.numel() for parameter in base_parameters if parameter not in embeddings
    )
    trainable_count = sum(
        parameter.numel() for parameter in model.parameters() if parameter.requires_grad
    )
    return (
        f"{total_count:,} total, {non_embedding_count:,} non-embedding, "
        f"{trainable_count:,} trainable"
    )

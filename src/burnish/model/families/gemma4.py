"""Dense Gemma 4: later layers reuse keys and values, and each layer may have an embedding."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from burnish.model.families import llama
from burnish.model.families.base import ModelSpec, UnsupportedModelError
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.per_layer_input import PerLayerInputSpec


def create_spec(model: Any) -> ModelSpec:
    if model.config.enable_moe_block:
        raise UnsupportedModelError("no fast path for Gemma 4's mixture of experts")
    spec, shared_widths = llama.create_spec(model, _create_layer_spec), {}
    for layer in spec.layers:
        attention = layer.attention
        if attention and attention.shared_kv_key and attention.heads.kv_head_count:
            kv_width = 2 * attention.heads.kv_head_count * attention.heads.head_dim
            shared_widths[attention.shared_kv_key] = kv_width
    if not (width := model.hidden_size_per_layer_input):
        return replace(spec, shared_widths=shared_widths)
    indices = {_get_embedding_key(layer): layer.layer_idx for layer in model.layers}

    def embed_per_layer(token_ids: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
        inputs = model.get_per_layer_inputs(token_ids, None)
        inputs = model.project_per_layer_inputs(embeddings, inputs).unbind(1)
        return {key: inputs[index] for key, index in indices.items()}

    return replace(
        spec,
        shared_widths=shared_widths | dict.fromkeys(indices, width),
        embed_shared=embed_per_layer,
        embedding_projections=[model.per_layer_model_projection],
    )


def _get_embedding_key(layer: Any) -> str:
    return f"embedding {layer.layer_idx}"


def _create_layer_spec(layer: Any) -> LayerSpec:
    module, attention = layer.self_attn, llama.create_attention_spec(layer.self_attn)
    if module.is_kv_shared_layer:
        heads = replace(attention.heads, kv_head_count=0)
        attention = replace(attention, qkv=[module.q_proj], heads=heads, k_norm=None)
    else:
        is_tied = module.v_proj is None
        attention = replace(attention, v_norm=module.v_norm, uses_keys_as_values=is_tied)
    is_producer = module.store_full_length_kv and module.config.num_kv_shared_layers
    if module.is_kv_shared_layer or is_producer:
        attention = replace(attention, shared_kv_key=module.layer_type)
    key = _get_embedding_key(layer) if layer.hidden_size_per_layer_input else None
    spec = llama.create_layer_spec(layer, attention)
    return replace(spec, per_layer_input=PerLayerInputSpec(layer, key))

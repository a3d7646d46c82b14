"""Qwen3.5 and Qwen3-Next, dense or with experts: gated delta nets between gated attention."""

from dataclasses import replace
from typing import Any

from burnish.model.families import llama
from burnish.model.families.base import ModelSpec
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.gated_delta_net import GatedDeltaNetSpec


def create_spec(model: Any) -> ModelSpec:
    return llama.create_spec(model, _create_layer_spec)


def _create_layer_spec(layer: Any) -> LayerSpec:
    if hasattr(layer, "linear_attn"):
        return llama.create_layer_spec(layer, GatedDeltaNetSpec(layer.linear_attn))
    attention = replace(llama.create_attention_spec(layer.self_attn), has_output_gate=True)
    return llama.create_layer_spec(layer, attention)

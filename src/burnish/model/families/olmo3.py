"""OLMo 3: it normalizes each sublayer's output instead of its input."""

from dataclasses import replace
from typing import Any

from torch import nn

from burnish.model.families import llama
from burnish.model.families.base import ModelSpec
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.norms import AllHeadsNorm


def create_spec(model: Any) -> ModelSpec:
    return llama.create_spec(model, _create_layer_spec)


def _create_layer_spec(layer: Any) -> LayerSpec:
    attention = layer.self_attn
    return LayerSpec(
        hf_layer=layer,
        mixer_norm=nn.Identity(),
        mixer=replace(
            llama.create_attention_spec(attention),
            q_norm=AllHeadsNorm(attention.q_norm),
            k_norm=AllHeadsNorm(attention.k_norm),
        ),
        mixer_output_norm=layer.post_attention_layernorm,
        feed_forward_norm=nn.Identity(),
        feed_forward=llama.create_feed_forward_spec(layer.mlp),
        feed_forward_output_norm=layer.post_feedforward_layernorm,
    )

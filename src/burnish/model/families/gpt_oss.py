"""gpt-oss: a mixture of experts with attention sinks."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from burnish.model.families import llama
from burnish.model.families.base import ModelSpec
from burnish.model.layers.decoder import LayerSpec


def create_spec(model: Any) -> ModelSpec:
    def compute_rotation(x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Other families' tables have each frequency twice."""
        cos, sin = model.rotary_emb(x, positions)
        return cos.tile(2), sin.tile(2)

    spec = llama.create_spec(model, _create_layer_spec)
    return replace(spec, rotary_embeddings={"all": compute_rotation})


def _create_layer_spec(layer: Any) -> LayerSpec:
    attention = llama.create_attention_spec(layer.self_attn)
    config = replace(attention.config, has_sink=True)
    return llama.create_layer_spec(
        layer, replace(attention, config=config, sink_owner=layer.self_attn)
    )

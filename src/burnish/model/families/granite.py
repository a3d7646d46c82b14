"""Granite, dense or with experts: Llama with multipliers on its embeddings, outputs and logits."""

from dataclasses import replace
from typing import Any

from burnish.model.families import llama
from burnish.model.families.base import ModelSpec
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.norms import Scale


def create_spec(model: Any) -> ModelSpec:
    multiplier = model.config.embedding_multiplier
    return replace(
        llama.create_spec(model, _create_layer_spec),
        embed=lambda token_ids, _: model.embed_tokens(token_ids).float() * multiplier,
        logit_scale=1 / model.config.logits_scaling,
    )


def _create_layer_spec(layer: Any) -> LayerSpec:
    scale = Scale(layer.residual_multiplier)
    spec = llama.create_layer_spec(layer)
    return replace(spec, mixer_output_norm=scale, feed_forward_output_norm=scale)

"""GPT-2."""

from typing import Any

from torch import Tensor

from burnish.kernels.portable.attention import AttentionConfig
from burnish.kernels.portable.fused import HeadConfig
from burnish.model.families.base import ModelSpec
from burnish.model.layers.attention import AttentionSpec
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.mlp import MLPSpec, get_fused_activation


def create_spec(model: Any) -> ModelSpec:
    def embed(token_ids: Tensor, positions: Tensor) -> Tensor:
        return model.drop(model.wte(token_ids).float() + model.wpe(positions))

    layers = [_create_layer_spec(layer, model.config.num_attention_heads) for layer in model.h]
    return ModelSpec(embed, rotary_embeddings={}, layers=layers, final_norm=model.ln_f)


def _create_layer_spec(layer: Any, head_count: int) -> LayerSpec:
    attention, mlp = layer.attn, layer.mlp
    return LayerSpec(
        hf_layer=layer,
        mixer_norm=layer.ln_1,
        mixer=AttentionSpec(
            qkv=[attention.c_attn],
            output=attention.c_proj,
            heads=HeadConfig(head_count, head_count, attention.head_dim, attention.scaling),
            config=AttentionConfig(dropout=attention.attn_dropout.p),
        ),
        feed_forward_norm=layer.ln_2,
        feed_forward=MLPSpec(
            up=[mlp.c_fc], activation=get_fused_activation(mlp.act), down=mlp.c_proj
        ),
        residual_dropout=mlp.dropout.p,
    )

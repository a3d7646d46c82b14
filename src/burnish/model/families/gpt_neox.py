"""GPT-NeoX and Pythia."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.portable.attention import AttentionConfig
from burnish.kernels.portable.fused import HeadConfig
from burnish.model.families.base import ModelSpec
from burnish.model.layers.attention import AttentionSpec
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.mlp import MLPSpec, get_fused_activation


def create_spec(model: Any) -> ModelSpec:
    return ModelSpec(
        embed=lambda token_ids, _: model.emb_dropout(model.embed_in(token_ids)),
        rotary_embeddings={"all": model.rotary_emb},
        layers=[_create_layer_spec(x, model.config.num_attention_heads) for x in model.layers],
        final_norm=model.final_layer_norm,
    )


def _create_layer_spec(layer: Any, head_count: int) -> LayerSpec:
    attention, mlp = layer.attention, layer.mlp
    return LayerSpec(
        hf_layer=layer,
        mixer_norm=layer.input_layernorm,
        mixer=AttentionSpec(
            qkv=[attention.query_key_value],
            output=attention.dense,
            heads=HeadConfig(head_count, head_count, attention.head_size, attention.scaling, True),
            config=AttentionConfig(dropout=attention.attention_dropout),
            rotary_key="all",
            inert_bias_mask=_get_unrotated_key_bias_mask(attention, head_count),
        ),
        feed_forward_norm=layer.post_attention_layernorm,
        feed_forward=MLPSpec(
            up=[mlp.dense_h_to_4h], activation=get_fused_activation(mlp.act), down=mlp.dense_4h_to_h
        ),
        residual_dropout=layer.post_mlp_dropout.p,
        is_parallel=layer.use_parallel_residual,
    )


def _get_unrotated_key_bias_mask(attention: Any, head_count: int) -> Tensor:
    """The bias of the key channels that RoPE does not rotate adds a constant to a query's scores.

    In Pythia-160M that constant is up to 130,000, where bf16 has a spacing of 512.
    """
    mask = torch.zeros((head_count, 3, attention.head_size), dtype=torch.bool)
    mask[:, 1, attention.rotary_ndims :] = True
    return mask.flatten()

"""Llama, and the families that keep its module names. Other families modify these specs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from burnish.kernels.portable.attention import AttentionConfig
from burnish.kernels.portable.fused import HeadConfig
from burnish.model.families.base import ModelSpec, get_submodules
from burnish.model.layers.attention import AttentionSpec
from burnish.model.layers.base import FeedForwardSpec, TokenMixerSpec
from burnish.model.layers.decoder import LayerSpec
from burnish.model.layers.mlp import MLPSpec
from burnish.model.layers.moe import MoESpec

MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "smollm3"]
MODEL_TYPES += ["mixtral", "qwen3_moe", "glm4_moe"]


def create_attention_spec(attention: Any) -> AttentionSpec:
    config, model_type = attention.config, attention.config.model_type
    # These have one window for all layers; Llama ignores the setting.
    window = config.sliding_window if model_type in ("mistral", "mixtral", "phi3") else None
    window = getattr(attention, "sliding_window", window)
    # Gemma 3 has this setting too, but does not apply it.
    softcap = config.attn_logit_softcapping if model_type == "gemma2" else None
    query_head_count = config.num_attention_heads
    kv_head_count = query_head_count // attention.num_key_value_groups
    rotary_key = config.layer_types[attention.layer_idx] if _has_rope_by_type(config) else "all"
    return AttentionSpec(
        qkv=get_submodules(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        output=attention.o_proj,
        heads=HeadConfig(query_head_count, kv_head_count, attention.head_dim, attention.scaling),
        config=AttentionConfig(window, softcap, attention.attention_dropout),
        q_norm=getattr(attention, "q_norm", None),
        k_norm=getattr(attention, "k_norm", None),
        rotary_key=rotary_key if getattr(attention, "use_rope", True) else None,
    )


def create_feed_forward_spec(block: Any) -> FeedForwardSpec:
    if not hasattr(block, "experts"):
        return _create_mlp_spec(block)
    shared_experts = get_submodules(block, "shared_expert", "shared_experts")
    return MoESpec(
        router=get_submodules(block, "gate", "router")[0],
        experts=block.experts,
        shared_expert=_create_mlp_spec(shared_experts[0]) if shared_experts else None,
        shared_expert_gate=getattr(block, "shared_expert_gate", None),
        jitter_noise=getattr(block, "jitter_noise", 0.0),
    )


def create_layer_spec(layer: Any, mixer: TokenMixerSpec | None = None) -> LayerSpec:
    norms = {"feed_forward_norm": layer.post_attention_layernorm}
    if hasattr(layer, "pre_feedforward_layernorm"):  # Gemma normalizes each sublayer's output too.
        norms = {
            "mixer_output_norm": layer.post_attention_layernorm,
            "feed_forward_norm": layer.pre_feedforward_layernorm,
            "feed_forward_output_norm": layer.post_feedforward_layernorm,
        }
    return LayerSpec(
        hf_layer=layer,
        mixer_norm=layer.input_layernorm,
        mixer=mixer or create_attention_spec(layer.self_attn),
        feed_forward=create_feed_forward_spec(get_submodules(layer, "mlp", "block_sparse_moe")[0]),
        residual_dropout=layer.resid_mlp_dropout.p if hasattr(layer, "resid_mlp_dropout") else 0.0,
        **norms,
    )


def create_spec(
    model: Any, create_layer: Callable[[Any], LayerSpec] = create_layer_spec
) -> ModelSpec:
    config = model.config
    rotary_embeddings: dict[str, Any] = {"all": model.rotary_emb}
    if _has_rope_by_type(config):
        rotary_embeddings = {x: partial(model.rotary_emb, layer_type=x) for x in config.layer_types}
    return ModelSpec(
        embed=lambda token_ids, _: model.embed_tokens(token_ids),
        rotary_embeddings=rotary_embeddings,
        layers=[*map(create_layer, model.layers)],
        final_norm=model.norm,
    )


def _has_rope_by_type(config: Any) -> bool:
    return "rope_type" not in config.rope_parameters


def _create_mlp_spec(mlp: Any) -> MLPSpec:
    return MLPSpec(
        up=get_submodules(mlp, "gate_up_proj", "gate_proj", "up_proj"),
        activation=get_submodules(mlp, "act_fn", "activation_fn")[0],
        down=mlp.down_proj,
        is_gated=True,
    )

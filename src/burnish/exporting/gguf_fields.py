"""Functions from a text model's config to GGUF fields, without the architecture's prefix.

Each raises `UserError` for a config that llama.cpp would compute differently from transformers.
"""

import math
from typing import Any

import transformers
from torch import Tensor

from burnish.exporting.gguf_vocabulary import create_unsupported_error

Fields = dict[str, Any]


def get_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def get_rope_parameters(config: Any) -> dict[str, Any]:
    """Return the RoPE parameters of the full-attention layers."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def compute_rope_frequencies(config: Any) -> tuple[Tensor, float]:
    """Return transformers' inverse frequencies and attention factor for a scaled RoPE type."""
    layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
    rope_type = get_rope_parameters(config)["rope_type"]
    compute = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope_type]
    return compute(config, layer_type=layer_type)


def get_last_layer_config(config: Any) -> Any:
    """Gemma 4's head sizes vary by layer. GGUF's main fields describe its last, full layer."""
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config[config.num_hidden_layers - 1]
    return config


def create_common_fields(config: Any) -> Fields:
    layer_config = get_last_layer_config(config)
    head_dim = get_head_dim(layer_config)
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        # Qwen3.5 MoE has no dense feed-forward layer.
        "feed_forward_length": getattr(config, "intermediate_size", 0),
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": layer_config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_dim,
        "rope.freq_base": float(get_rope_parameters(config)["rope_theta"]),
        **_create_rope_scaling_fields(config),
    }


def _create_rope_scaling_fields(config: Any) -> Fields:
    rope = get_rope_parameters(config)
    if rope["rope_type"] == "linear":
        return {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] != "yarn":
        return {}
    original_length = rope["original_max_position_embeddings"]
    factor = float(rope["factor"] or config.max_position_embeddings / original_length)
    attention_factor = compute_rope_frequencies(config)[1]
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_length,
        # llama.cpp multiplies this by YaRN's default factor.
        "rope.scaling.attn_factor": attention_factor / (1 + 0.1 * math.log(max(factor, 1))),
    }


def create_partial_rope_fields(config: Any) -> Fields:
    rotary_fraction = get_rope_parameters(config).get("partial_rotary_factor", 1)
    return {"rope.dimension_count": int(get_head_dim(config) * rotary_fraction)}


def create_multimodal_rope_fields(config: Any) -> Fields:
    """Text has the same position on all three axes, so only the sections' total size matters.

    llama.cpp assigns frequencies to the axes in turn, and does not rotate any that are left over.
    """
    frequency_count = create_partial_rope_fields(config)["rope.dimension_count"] // 2
    sections = [len(range(axis, frequency_count, 3)) for axis in range(3)]
    return {"rope.dimension_sections": [*sections, 0]}


def create_expert_fields(config: Any) -> Fields:
    return {
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None)
        or config.intermediate_size,
    }


def create_shared_expert_fields(config: Any) -> Fields:
    return {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}


def create_granite_fields(config: Any) -> Fields:
    fields = {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }
    if 0 in fields.values():  # llama.cpp reads 0 as unset.
        raise create_unsupported_error(f"{config.model_type} with a multiplier of 0")
    return fields


def create_glm4_moe_fields(config: Any) -> Fields:
    if not config.n_shared_experts:
        raise create_unsupported_error("glm4_moe with n_shared_experts 0")
    return {
        "expert_shared_count": config.n_shared_experts,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
        "expert_gating_func": 2,  # Sigmoid.
    }


def create_ministral3_fields(config: Any) -> Fields:
    rope = config.rope_parameters
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def _get_full_attention_period(config: Any) -> int:
    """llama.cpp takes one number N, and gives full attention to each Nth layer."""
    is_full = [layer_type == "full_attention" for layer_type in config.layer_types]
    if len(set(is_full)) == 1:  # llama.cpp aborts if one of its two caches has no layer.
        raise create_unsupported_error(
            f"{config.model_type} with only {config.layer_types[0]} in layer_types"
        )
    period = is_full.index(True) + 1
    if is_full != [(index + 1) % period == 0 for index in range(len(is_full))]:
        raise create_unsupported_error(
            f"{config.model_type} with layer_types that do not repeat at a fixed interval"
        )
    return period


def _get_sliding_rope_theta(config: Any) -> float:
    rope = config.rope_parameters.get("sliding_attention")
    if rope is None:  # All layers have the same parameters.
        return float(config.rope_parameters["rope_theta"])
    if rope["rope_type"] != "default" or rope.get("partial_rotary_factor", 1) != 1:
        raise create_unsupported_error(
            f"{config.model_type} with scaled or partial RoPE in its sliding-window layers"
        )
    return float(rope["rope_theta"])


def create_sliding_window_fields(config: Any) -> Fields:
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": _get_full_attention_period(config),
        "rope.freq_base_swa": _get_sliding_rope_theta(config),
    }


def create_olmo3_fields(config: Any) -> Fields:
    if _get_sliding_rope_theta(config) != get_rope_parameters(config)["rope_theta"]:
        raise create_unsupported_error("olmo3 with a different rope_theta for each layer type")
    return create_sliding_window_fields(config)


def create_softcap_fields(config: Any) -> Fields:
    return {"final_logit_softcapping": float(config.final_logit_softcapping or 0)}


def create_linear_attention_fields(config: Any) -> Fields:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise create_unsupported_error(
            f"{config.model_type} with different linear_key_head_dim and linear_value_head_dim"
        )
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": _get_full_attention_period(config),
    }


def create_gemma4_fields(config: Any) -> Fields:
    layer_count, shared_count = config.num_hidden_layers, config.num_kv_shared_layers
    layer_configs = [config.per_layer_config[index] for index in range(layer_count)]
    is_sliding = [layer_type == "sliding_attention" for layer_type in config.layer_types]
    unshared_count = layer_count - shared_count
    # llama.cpp's shared layers read the keys and values of the last two unshared layers.
    if shared_count and is_sliding[:unshared_count][-2:] != [True, False]:
        raise create_unsupported_error(
            f"gemma4 with num_kv_shared_layers {shared_count}, unless the layers before those "
            "end with sliding_attention and full_attention"
        )
    head_dims = {
        (sliding, layer.head_dim) for sliding, layer in zip(is_sliding, layer_configs, strict=True)
    }
    if sorted(sliding for sliding, _ in head_dims) != [False, True]:
        raise create_unsupported_error("gemma4 without two layer types, each with one head_dim")
    if config.use_bidirectional_attention == "all":
        raise create_unsupported_error("gemma4 with use_bidirectional_attention all")
    sliding_head_dim = dict(head_dims)[True]
    feed_forward_sizes = [config.intermediate_size] * layer_count
    if config.use_double_wide_mlp:
        feed_forward_sizes[unshared_count:] = [2 * config.intermediate_size] * shared_count
    fields = {
        "feed_forward_length": feed_forward_sizes,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layer_configs],
        "attention.shared_kv_layers": shared_count,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": is_sliding,
        "attention.key_length_swa": sliding_head_dim,
        "attention.value_length_swa": sliding_head_dim,
        "rope.dimension_count_swa": sliding_head_dim,
        "rope.freq_base_swa": _get_sliding_rope_theta(config),
    }
    if config.enable_moe_block:
        fields |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.top_k_experts,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
    return fields


def require_gemma4_embedding_sizes(config: Any) -> None:
    row_count = config.vocab_size_per_layer_input
    if config.hidden_size_per_layer_input and row_count != config.vocab_size:
        raise create_unsupported_error(
            f"gemma4 with vocab_size_per_layer_input {row_count} and vocab_size {config.vocab_size}"
        )


def require_default_head_dim(config: Any) -> None:
    if get_head_dim(config) * config.num_attention_heads != config.hidden_size:
        raise create_unsupported_error(f"{config.model_type} with head_dim {config.head_dim}")


def require_smollm3_rope_layers(config: Any) -> None:
    layer_count = config.num_hidden_layers
    has_rope = [bool(flag) for flag in config.no_rope_layers[:layer_count]]
    if has_rope != [(index + 1) % 4 != 0 for index in range(layer_count)]:
        raise create_unsupported_error("smollm3 with no_rope_layers other than each fourth layer")

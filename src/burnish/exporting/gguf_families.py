"""The model families that can be written as GGUF, keyed by the text model's `model_type`.

Add one only with a row in tests/test_gguf_families.py, which compares it with llama.cpp.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from burnish.exporting import gguf_fields as fields
from burnish.exporting import gguf_transforms as transforms
from burnish.exporting.gguf_vocabulary import create_unsupported_error

Transform = Callable[[Tensor, Any], Tensor]
# From a module's or a parameter's name, relative to its layer, to GGUF's. A module's parameters
# keep their `.weight` or `.bias`. A fused parameter has one name for each part.
Names = dict[str, str | tuple[str, ...]]

_COMMON_NAMES: Names = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}


@dataclass(frozen=True)
class GgufFamily:
    architecture: str
    # Each adds to the common fields, or replaces some.
    field_builders: tuple[Callable[[Any], fields.Fields], ...] = ()
    names: Names = field(default_factory=dict)
    # Keyed by a regular expression for the start of the GGUF name within the layer. Run in order.
    transforms: dict[str, Transform] = field(default_factory=dict)
    # The config values that llama.cpp's architecture has built in.
    fixed_settings: dict[str, Any] = field(default_factory=dict)
    checks: tuple[Callable[[Any], None], ...] = ()
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    activations: tuple[str, ...] = ("silu", "swish")
    requires_output_head: bool = False  # If true, llama.cpp does not fall back to the embedding.

    def get_gguf_names(self, name: str) -> tuple[str, ...]:
        names = _COMMON_NAMES | self.names
        module_name, _, suffix = name.rpartition(".")
        if name in names:
            gguf_names = names[name]
            return (gguf_names,) if isinstance(gguf_names, str) else gguf_names
        if module_name in names and suffix in ("weight", "bias"):
            return (f"{names[module_name]}.{suffix}",)
        raise create_unsupported_error(f"{self.architecture} with the tensor {name}")


_NO_ATTENTION_BIAS = {"attention_bias": False}
_ALL_LAYERS_SPARSE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_INTERLEAVED_ROPE: dict[str, Transform] = {r"attn_[qk]\.": transforms.interleave_rope_rows}
_SPLIT_EXPERTS: dict[str, Transform] = {
    "ffn_gate_exps": transforms.select_first_half,
    "ffn_up_exps": transforms.select_second_half,
}
_POST_ATTENTION_NORM: Names = {"post_attention_layernorm": "post_attention_norm"}
_SANDWICH_NORMS: Names = _POST_ATTENTION_NORM | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_QWEN_HYBRID_NAMES: Names = _POST_ATTENTION_NORM | {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_QWEN_HYBRID_TRANSFORMS: dict[str, Transform] = _SPLIT_EXPERTS | {
    r"(?!ssm_)\w+_norm": transforms.add_norm_offset,
    "ssm_a$": transforms.compute_decay_rates,
    "ssm_conv1d": transforms.squeeze_input_channel,
    "ffn_gate_inp_shexp": transforms.flatten_tensor,
}
_QWEN_HYBRID_FIELDS = (fields.create_partial_rope_fields, fields.create_linear_attention_fields)
_QWEN_EXPERT_FIELDS = (fields.create_expert_fields, fields.create_shared_expert_fields)

_LLAMA = GgufFamily(
    "llama", transforms=_INTERLEAVED_ROPE, rope_types=("default", "linear", "yarn", "llama3")
)
_QWEN3_5 = GgufFamily(
    "qwen35",
    (*_QWEN_HYBRID_FIELDS, fields.create_multimodal_rope_fields),
    names=_QWEN_HYBRID_NAMES
    | {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
    },
    transforms=_QWEN_HYBRID_TRANSFORMS
    | {
        "attn_qkv|ssm_conv1d": transforms.reorder_qkv_value_heads,
        "attn_gate|ssm_(alpha|beta|dt|a$)": transforms.reorder_value_heads,
        "ssm_out": transforms.reorder_value_columns,
    },
    fixed_settings=_NO_ATTENTION_BIAS,
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(
        _LLAMA,
        field_builders=(fields.create_expert_fields,),
        transforms=_INTERLEAVED_ROPE | _SPLIT_EXPERTS,
    ),
    "ministral3": GgufFamily(
        "mistral3", (fields.create_ministral3_fields,), transforms=_INTERLEAVED_ROPE
    ),
    "qwen2": GgufFamily("qwen2", checks=(fields.require_default_head_dim,)),
    "qwen3": GgufFamily("qwen3", fixed_settings=_NO_ATTENTION_BIAS),
    "qwen3_moe": GgufFamily(
        "qwen3moe",
        (fields.create_expert_fields,),
        transforms=_SPLIT_EXPERTS,
        fixed_settings=_NO_ATTENTION_BIAS | _ALL_LAYERS_SPARSE,
    ),
    "qwen3_next": GgufFamily(
        "qwen3next",
        (*_QWEN_HYBRID_FIELDS, *_QWEN_EXPERT_FIELDS),
        names=_QWEN_HYBRID_NAMES
        | {
            "linear_attn.in_proj_qkvz.weight": ("attn_qkv.weight", "attn_gate.weight"),
            "linear_attn.in_proj_ba": "ssm_ba",
        },
        transforms=_QWEN_HYBRID_TRANSFORMS
        | {"attn_qkv": transforms.select_qkv_rows, "attn_gate": transforms.select_output_gate_rows},
        fixed_settings=_NO_ATTENTION_BIAS | _ALL_LAYERS_SPARSE,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        architecture="qwen35moe",
        field_builders=(*_QWEN3_5.field_builders, *_QWEN_EXPERT_FIELDS),
    ),
    "granite": GgufFamily("granite", (fields.create_granite_fields,), transforms=_INTERLEAVED_ROPE),
    "granitemoe": GgufFamily(
        "granitemoe",
        (fields.create_granite_fields, fields.create_expert_fields),
        names={
            "block_sparse_moe.router": "ffn_gate_inp",
            "block_sparse_moe.experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
            "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
        },
        transforms=_INTERLEAVED_ROPE | _SPLIT_EXPERTS,
    ),
    "smollm3": GgufFamily(
        "smollm3",
        transforms=_INTERLEAVED_ROPE,
        fixed_settings=_NO_ATTENTION_BIAS | {"mlp_bias": False},
        checks=(fields.require_smollm3_rope_layers,),
    ),
    "olmo3": GgufFamily(
        "olmo2",
        (fields.create_olmo3_fields,),
        names=_SANDWICH_NORMS,
        fixed_settings=_NO_ATTENTION_BIAS,
        checks=(fields.require_default_head_dim,),
        requires_output_head=True,
    ),
    "gpt_oss": GgufFamily(
        "gpt-oss",
        (fields.create_expert_fields, fields.create_sliding_window_fields),
        names=_POST_ATTENTION_NORM
        | {
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
            "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        },
        transforms={
            r"\w+_exps\.weight": transforms.transpose_experts,
            "ffn_gate_exps": transforms.select_even_rows,
            "ffn_up_exps": transforms.select_odd_rows,
        },
        fixed_settings={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        requires_output_head=True,
    ),
    "glm4_moe": GgufFamily(
        "glm4moe",
        (
            fields.create_partial_rope_fields,
            fields.create_expert_fields,
            fields.create_glm4_moe_fields,
        ),
        names=_POST_ATTENTION_NORM
        | {
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
            "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
            "mlp.shared_experts.up_proj": "ffn_up_shexp",
            "mlp.shared_experts.down_proj": "ffn_down_shexp",
        },
        transforms=_SPLIT_EXPERTS,
        fixed_settings={"n_group": 1},
    ),
    "gemma3_text": GgufFamily(
        "gemma3",
        (fields.create_sliding_window_fields, fields.create_softcap_fields),
        names=_SANDWICH_NORMS,
        transforms={
            r"\w+_norm": transforms.add_norm_offset,
            "attn_q_norm": transforms.rescale_gemma3_queries,
        },
        fixed_settings=_NO_ATTENTION_BIAS
        | {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
        rope_types=("default", "linear"),
        activations=("gelu_pytorch_tanh",),
    ),
    "gemma4_text": GgufFamily(
        "gemma4",
        (fields.create_gemma4_fields, fields.create_softcap_fields),
        names=_SANDWICH_NORMS
        | {
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "experts.down_proj": "ffn_down_exps.weight",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        },
        fixed_settings=_NO_ATTENTION_BIAS,
        checks=(fields.require_gemma4_embedding_sizes,),
        rope_types=("proportional",),
        activations=("gelu_pytorch_tanh",),
    ),
}
# Multimodal models whose text model is exported, with the values that its config must have.
WRAPPERS: dict[str, dict[str, Any]] = {
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "mistral3": {},
    "gemma3": {"final_logit_softcapping": None},  # transformers' wrapper does not apply it.
    "gemma4": {},
}
# llama.cpp takes these from its command line, or has them built in.
_FIXED_YARN_PARAMETERS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def select_family(config: Any) -> GgufFamily:
    """Return the family of `config`'s text model, if llama.cpp computes it as transformers does."""
    text_config = config.get_text_config() if config.model_type in WRAPPERS else config
    model_type = text_config.model_type
    if model_type not in FAMILIES:
        supported_types = sorted({name.removesuffix("_text") for name in (*FAMILIES, *WRAPPERS)})
        raise create_unsupported_error(
            f"{model_type} models, only for {', '.join(supported_types)}"
        )
    family = FAMILIES[model_type]
    if any(getattr(part, "quantization_config", None) for part in (config, text_config)):
        raise create_unsupported_error("weights that are quantized already")
    activation = getattr(text_config, "hidden_activation", None) or text_config.hidden_act
    if activation not in family.activations:
        raise create_unsupported_error(f"{model_type} with the activation {activation}")
    for key, fixed_value in (family.fixed_settings | WRAPPERS.get(config.model_type, {})).items():
        value = getattr(text_config, key)
        if (value or None) != (fixed_value or None):
            raise create_unsupported_error(f"{config.model_type} with {key} {value}")
    _require_supported_rope(family, text_config)
    for check in (*family.checks, *family.field_builders):
        check(text_config)
    return family


def _require_supported_rope(family: GgufFamily, config: Any) -> None:
    rope = fields.get_rope_parameters(config)
    if rope.get("rope_type") not in family.rope_types:
        raise create_unsupported_error(
            f"{config.model_type} with {rope.get('rope_type', 'per-layer')} RoPE"
        )
    fixed_parameters = dict(_FIXED_YARN_PARAMETERS)
    if config.model_type == "gpt_oss":  # llama.cpp runs the published models in this way too.
        del fixed_parameters["truncate"]
    has_partial_rope = fields.create_partial_rope_fields in family.field_builders
    if not has_partial_rope and rope["rope_type"] != "proportional":
        fixed_parameters["partial_rotary_factor"] = 1
    for key, fixed_value in fixed_parameters.items():
        if rope.get(key) not in (None, fixed_value):
            raise create_unsupported_error(
                f"RoPE with {key} {rope[key]}, because llama.cpp computes it with {fixed_value}"
            )

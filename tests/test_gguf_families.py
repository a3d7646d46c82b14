"""Each GGUF family. The tests that run llama.cpp are skipped unless llama-server is on PATH."""

import copy
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers
from conftest import create_byte_level_tokenizer
from safetensors.torch import load_file, save_file

from burnish.exporting.gguf import require_supported, write_gguf
from burnish.exporting.gguf_families import FAMILIES, WRAPPERS, select_family
from burnish.model.config import get_model_class
from burnish.utils.errors import UserError

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "bench/llama_cpp.py")))
requires_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
MODEL_DIRECTORY, GGUF_PATH = Path("model"), Path("out/model.gguf")
VOCABULARY_SIZE = 384
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 500.0}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN_ROPE = LINEAR_ROPE | {"rope_type": "yarn", "original_max_position_embeddings": 256}
PARTIAL = {"partial_rotary_factor": 0.5}
COMMON_SETTINGS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-4,
    "rope_parameters": DEFAULT_ROPE,
    "tie_word_embeddings": False,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
# With more than 10 experts, sorting their names as text would change their order.
EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 96}
GRANITE = {
    "attention_bias": True,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
QWEN_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "rope_parameters": DEFAULT_ROPE | PARTIAL,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
SLIDING_WINDOW = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
    "sliding_window": 7,
}
TEXT_SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 32},
    "mixtral": EXPERTS | {"head_dim": 32},
    "ministral3": {
        "head_dim": 32,
        "max_position_embeddings": 128,
        "rope_parameters": YARN_ROPE
        | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_next": QWEN_HYBRID | QWEN_EXPERTS | SHARED_EXPERT,
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID | QWEN_EXPERTS | SHARED_EXPERT,
    "granite": GRANITE | {"mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS,
    "smollm3": {"num_hidden_layers": 5},
    "olmo3": SLIDING_WINDOW | {"rope_parameters": {SLIDING: DEFAULT_ROPE, FULL: DEFAULT_ROPE}},
    "gpt_oss": SLIDING_WINDOW | EXPERTS | {"head_dim": 32},
    "glm4_moe": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "rope_parameters": DEFAULT_ROPE | PARTIAL,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "gemma3_text": SLIDING_WINDOW
    | {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "rope_parameters": {SLIDING: DEFAULT_ROPE | {"rope_theta": 90.0}, FULL: LINEAR_ROPE},
    },
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "sliding_window": 7,
        "head_dim": 16,
        "global_head_dim": 32,
        "pad_token_id": 0,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY_SIZE,
        "final_logit_softcapping": 4.0,
        "rope_parameters": {
            SLIDING: DEFAULT_ROPE | {"rope_theta": 90.0},
            FULL: DEFAULT_ROPE | PARTIAL | {"rope_type": "proportional"},
        },
    },
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
VISION_TOWER = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
# The text model's type and the vision model's settings.
WRAPPER_SETTINGS = {
    "qwen3_5": ("qwen3_5_text", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
    "mistral3": ("ministral3", VISION_TOWER),
    "gemma3": ("gemma3_text", VISION_TOWER),
    "gemma4": ("gemma4_text", VISION_TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}
MODEL_TYPES = [*TEXT_SETTINGS, *WRAPPER_SETTINGS]
TIED = {"tie_word_embeddings": True}
YARN_TYPES = ["mixtral", "qwen3_moe", "granite", "granitemoe", "smollm3", "gpt_oss"]
PARTIAL_ROPE_TYPES = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "glm4_moe"]
VARIANTS = [
    *[(model_type, {}) for model_type in MODEL_TYPES],
    *[(model_type, TIED) for model_type in MODEL_TYPES],
    *[
        (name, {"rope_parameters": rope})
        for name in YARN_TYPES
        for rope in (LINEAR_ROPE, YARN_ROPE)
    ],
    *[
        (name, {"rope_parameters": rope | PARTIAL})
        for name in PARTIAL_ROPE_TYPES
        for rope in (LINEAR_ROPE, YARN_ROPE)
    ],
    *[
        ("olmo3", {"rope_parameters": {SLIDING: DEFAULT_ROPE, FULL: rope}})
        for rope in (LINEAR_ROPE, YARN_ROPE | {"attention_factor": 1.3})
    ],
    *[(name, {"head_dim": 32}) for name in ("granite", "granitemoe", "smollm3")],
    ("mixtral", {"head_dim": None}),
    ("mistral3", {"model_type": "mistral"}),
    ("qwen3_5_text", {"linear_num_value_heads": 2}),
    ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False, "first_k_dense_replace": 0}),
    ("gemma3_text", {"final_logit_softcapping": 2.0}),
    ("gemma3_text", {"num_hidden_layers": 62, "layer_types": None}),  # llama.cpp's 27B scale.
    ("gemma4_text", GEMMA4_MOE),
    ("gemma4", GEMMA4_MOE),
]


def create_config(model_type, settings):
    text_type, vision_settings = WRAPPER_SETTINGS.get(model_type, (model_type, None))
    text_type = settings.get("model_type", text_type)
    settings = copy.deepcopy(COMMON_SETTINGS | TEXT_SETTINGS[text_type] | settings)
    settings.pop("model_type", None)
    text_config = transformers.AutoConfig.for_model(text_type, **settings)
    if vision_settings is None:
        return text_config
    return transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config.to_dict(),
        vision_config=dict(vision_settings),
        tie_word_embeddings=settings["tie_word_embeddings"],
    )


@torch.no_grad()
def save_random_model(model_type, settings, **save_options):
    """Randomize each stored tensor: a bias of 0 or a scale of 1 would hide a wrong mapping."""
    torch.manual_seed(0)
    config = create_config(model_type, settings)
    model = get_model_class(config).from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.normal_(-1, 1)  # Slow decay makes the output depend on earlier tokens.
        elif tensor.ndim == 1:
            tensor += torch.randn_like(tensor) * 0.2
        else:
            tensor.normal_(0, 0.5 if "conv1d" in name else 0.12)
    model.save_pretrained(MODEL_DIRECTORY, **save_options)
    create_byte_level_tokenizer(["<|endoftext|>"]).save_pretrained(MODEL_DIRECTORY)
    return model


@torch.no_grad()
def measure_logprob_error(model, *server_flags):
    """Compare all log-probabilities after three prompts. The last extends the cached second."""
    token_ids = torch.randint(1, 300, (101,), generator=torch.Generator().manual_seed(0))
    expected_logprobs = model(token_ids[None]).logits[0].log_softmax(1)
    errors = []
    with bench.run_llama_server(GGUF_PATH, *server_flags, threads=1) as send_request:
        for length in (5, 100, 101):
            # Probabilities are reported only if the sampled token is complete UTF-8, such as "a".
            response = send_request(
                "completion",
                prompt=token_ids[:length].tolist(),
                n_predict=1,
                n_probs=VOCABULARY_SIZE,
                grammar='root ::= "a"',
            )
            entries = response["completion_probabilities"][0]["top_logprobs"]
            actual = torch.tensor([entry["logprob"] for entry in entries])
            expected = expected_logprobs[length - 1, [entry["id"] for entry in entries]]
            errors.append((actual - expected).abs().max())
    return torch.stack(errors).max().item()


def read_gguf_tensors():
    return {tensor.name: tensor for tensor in gguf.GGUFReader(GGUF_PATH).tensors}


def test_each_family_has_test_settings():
    assert (TEXT_SETTINGS.keys(), WRAPPER_SETTINGS.keys()) == (FAMILIES.keys(), WRAPPERS.keys())


@requires_llama_cpp
@pytest.mark.parametrize(("model_type", "settings"), VARIANTS)
def test_llama_cpp_float32_logprobs_match_hf(model_type, settings):
    model = save_random_model(model_type, settings, max_shard_size="200KB")
    write_gguf(MODEL_DIRECTORY, GGUF_PATH, "fp32")
    for module in model.modules():
        if isinstance(module, transformers.activations.GELUTanh):
            # llama.cpp looks GELU up in a float16 table.
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, inputs, output: output.half().float())
    error = measure_logprob_error(model, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    print(f"Largest difference: {model_type} {error:.1e} {settings}")
    # Near a rounding boundary, the two may use adjacent entries of the GELU table.
    assert error < (0.01 if model_type.startswith("gemma") else 0.001)


@requires_llama_cpp
@pytest.mark.parametrize("precision", ["q8_0", "q4_k_m"])
@pytest.mark.parametrize(
    ("model_type", "settings"), [*((name, {}) for name in FAMILIES), ("gemma4_text", GEMMA4_MOE)]
)
def test_llama_cpp_runs_quantized_file(model_type, settings, precision):
    model = save_random_model(model_type, settings)
    write_gguf(MODEL_DIRECTORY, GGUF_PATH, precision)
    error = measure_logprob_error(model)
    print(f"Largest difference: {model_type} {error:.1e} {precision}")
    assert error < 5  # Finite. Rounding changes which experts a random router selects.


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_tensor_names_belong_to_architecture(model_type):
    model = save_random_model(model_type, {})
    write_gguf(MODEL_DIRECTORY, GGUF_PATH, "q8_0")
    architecture_name = FAMILIES[model.config.get_text_config().model_type].architecture
    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    known_names = {
        gguf.TENSOR_NAMES[key].format(bid=index)
        for key in gguf.MODEL_TENSORS[architectures[architecture_name]]
        for index in range(5)
    }
    tensors = read_gguf_tensors()
    assert all(name in known_names or name.rpartition(".")[0] in known_names for name in tensors)
    expected_size = sum(
        tensor.numel()
        for module in (model.get_decoder(), model.lm_head)
        for tensor in module.state_dict().values()
    )
    tensors.pop("rope_freqs.weight", None)
    assert sum(tensor.n_elements for tensor in tensors.values()) == expected_size


@pytest.mark.parametrize("is_published_format", [True, False])
def test_experts_are_stacked_in_order(is_published_format):
    model = save_random_model(
        "mixtral", {}, max_shard_size="200KB", save_original_format=is_published_format
    )
    write_gguf(MODEL_DIRECTORY, GGUF_PATH, "fp32")
    tensors, experts = read_gguf_tensors(), model.model.layers[1].mlp.experts
    gate, up, down = (
        torch.tensor(tensors[f"blk.1.ffn_{name}_exps.weight"].data)
        for name in ("gate", "up", "down")
    )
    assert torch.equal(torch.cat([gate, up], dim=1), experts.gate_up_proj)
    assert torch.equal(down, experts.down_proj)


def test_rejects_missing_expert():
    save_random_model("mixtral", {})
    path = MODEL_DIRECTORY / "model.safetensors"
    tensors = load_file(path)
    del tensors["model.layers.1.block_sparse_moe.experts.3.w3.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    with pytest.raises(UserError, match=r"no model\.layers\.1\.mlp\.experts\.gate_up_proj"):
        write_gguf(MODEL_DIRECTORY, GGUF_PATH, "bf16")


@pytest.mark.parametrize(
    ("model_type", "settings", "message_fragment"),
    [
        ("granite", {"attention_multiplier": 0.0}, "multiplier of 0"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob False"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen3_5_text", {"layer_types": [LINEAR, FULL, FULL, FULL]}, "fixed interval"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("olmo3", {"rope_parameters": {SLIDING: LINEAR_ROPE, FULL: LINEAR_ROPE}}, "sliding-window"),
        ("mixtral", {"rope_parameters": YARN_ROPE | {"truncate": False}}, "truncate False"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit 5.0"),
        ("glm4_moe", {"n_group": 2}, "n_group 2"),
        ("gemma3_text", {"layer_types": [FULL] * 4}, "only full_attention"),
        ("gemma3", {"final_logit_softcapping": 2.0}, "final_logit_softcapping"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers 1"),
        ("gemma4_text", {"vocab_size_per_layer_input": 99}, "vocab_size_per_layer_input"),
    ],
)
def test_rejects_configs_that_llama_cpp_computes_differently(
    model_type, settings, message_fragment
):
    with pytest.raises(UserError, match=message_fragment):
        require_supported(create_config(model_type, settings))


def test_accepts_published_gpt_oss_configuration():
    assert select_family(transformers.GptOssConfig()).architecture == "gpt-oss"

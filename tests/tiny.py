"""Small configurations and data for the tests."""

import json
import random
from pathlib import Path

import torch
import transformers

WORDS = (
    "Answer: yes no TL;DR: the cat sat on a mat\nTL;DR: and dogs ran to user assistant system "
    "one two three four five six seven eight nine ten what is plus\n\nhello there world"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EXACT_SETTINGS = {"precision": "fp32", "shuffle": False, "schedule": "constant", "warmup": 0}
_GQA = {"num_key_value_heads": 2}
_MIXED_ATTENTION = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    **_GQA,
}
_NO_DROPOUT = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0)
FAST_FAMILIES = {
    "llama": {**_GQA, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {**_GQA, "sliding_window": 5},
    "qwen2": {**_MIXED_ATTENTION, "use_sliding_window": True},
    "qwen3": {**_GQA, "head_dim": 16},
    "gemma2": {
        **_MIXED_ATTENTION,
        "head_dim": 16,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gemma3_text": {**_MIXED_ATTENTION, "head_dim": 16},
    "phi3": {**_GQA, "sliding_window": 5, "partial_rotary_factor": 0.5},
    "gpt_neox": {},
    "gpt2": {**_NO_DROPOUT, "scale_attn_by_inverse_layer_idx": True},
}
_EXPERTS = {**_GQA, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {**_GQA, "num_experts_per_tok": 2, "num_local_experts": 5}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 5, "shared_expert_intermediate_size": 24}
_GROUPED_EXPERTS = {**_EXPERTS, "n_routed_experts": 6, "n_group": 2, "first_k_dense_replace": 1}
_DELTA_NET = {
    **_GQA,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GRANITE = {"logits_scaling": 3.0, "residual_multiplier": 0.6, "embedding_multiplier": 2.0}
# Families on the fast path that have other layers than attention and an MLP, or other norms.
COMPOSED_FAMILIES = {
    "mixtral": {**_LOCAL_EXPERTS, "sliding_window": 5},
    "qwen3_moe": {**_EXPERTS, "num_experts": 5, "mlp_only_layers": [0], "norm_topk_prob": True},
    "glm4_moe": {**_GROUPED_EXPERTS, "head_dim": 8, "topk_group": 1, "use_qk_norm": True},
    "granitemoe": _LOCAL_EXPERTS | _GRANITE,
    "gpt_oss": {**_LOCAL_EXPERTS, **_MIXED_ATTENTION, "head_dim": 16},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _QWEN_EXPERTS | _DELTA_NET,
    "qwen3_next": _QWEN_EXPERTS | _DELTA_NET,
    "gemma4_text": {
        **_MIXED_ATTENTION,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 400,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 2.0,
    },
    "smollm3": {**_GQA, "no_rope_layers": [1, 0]},
    "granite": _GQA | _GRANITE,
    "olmo3": _MIXED_ATTENTION,
}
HF_FAMILIES = {
    "bloom": {},
    "falcon": {"alibi": True},
    "mamba": {"state_size": 4},
    "qwen2_moe": _QWEN_EXPERTS,
    "phi": {},  # Its output head has a bias.
}
_DECODER_TOKEN_IDS = {"pad_token_id": 1, "decoder_start_token_id": 1}
ENCODER_DECODER_FAMILIES = {
    "t5": {
        **_DECODER_TOKEN_IDS,
        "d_kv": 8,
        "d_ff": 48,
        "num_decoder_layers": 2,
        "dropout_rate": 0.0,
    },
    "bart": {
        **_DECODER_TOKEN_IDS,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "dropout": 0.0,
        "init_std": 0.1,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
        "forced_eos_token_id": None,
    },
}


def create_tiny_config(model_type, **settings):
    defaults = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "vocab_size": 99,
        "initializer_range": 0.1,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    }
    families = FAST_FAMILIES | COMPOSED_FAMILIES | HF_FAMILIES | ENCODER_DECODER_FAMILIES
    overrides = families.get(model_type, {}) | settings
    return transformers.AutoConfig.for_model(model_type, **defaults | overrides)


def create_pairs(row_count, seed=0):
    generator, words = random.Random(seed), WORDS.split()[14:]
    return [
        {
            "prompt": f"{index} " + " ".join(generator.choices(words, k=generator.randint(1, 9))),
            "completion": " " + " ".join(generator.choices(words[:4], k=generator.randint(1, 6))),
        }
        for index in range(row_count)
    ]


def create_preference_rows(row_count, seed=0):
    rows = zip(create_pairs(row_count, seed), create_pairs(row_count, seed + 100), strict=True)
    return [
        {
            "prompt": "what is the cat on " + row["prompt"],
            "chosen": row["completion"],
            "rejected": other["completion"] + " no",
        }
        for row, other in rows
    ]


def create_chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    turns = zip(roles, contents, strict=False)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def write_jsonl(path, rows):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def get_losses(run):
    return [record["loss"] for record in run.metrics if "loss" in record]


def compute_hf_loss(model, examples):
    loss_sum = 0
    for example in examples:
        token_ids = torch.tensor([example["input_ids"]])
        labels = token_ids.masked_fill(torch.tensor([example["trained"]]) == 0, -100)
        loss_sum += model(token_ids, labels=labels).loss * sum(example["trained"])
    return loss_sum / sum(sum(example["trained"]) for example in examples)

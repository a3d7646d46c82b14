"""Benchmark commands that need torch. They run in a subprocess to keep the driver's memory low.

python machine.py describe
python machine.py limit MODEL METHOD PRECISION TRAINED_FRACTION
python machine.py make CONFIG_NAME DIRECTORY TOKENIZER
"""

import json
import sys
import time
from collections import Counter

import torch
import transformers

from burnish.kernels import device as devices
from burnish.kernels import memory
from burnish.kernels.portable.linear import prepare_weight
from burnish.model.config import create_meta_model
from burnish.model.expert_weights import EXPERT_WEIGHT_NAMES, get_expert_modules, orient_experts
from burnish.model.linear_layers import get_linear_layers, transpose_if_conv1d

transformers.logging.disable_progress_bar()
DEVICE = devices.select_device()


def create_config(
    model_type,
    hidden_size,
    intermediate_size,
    layer_count,
    head_count,
    kv_head_count,
    vocabulary_size,
    has_tied_embeddings,
    **overrides,
):
    return transformers.AutoConfig.for_model(
        model_type,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
        vocab_size=vocabulary_size,
        tie_word_embeddings=has_tied_embeddings,
        max_position_embeddings=32768,
        **overrides,
    )


def create_qwen3_5_config(*sizes, **overrides):
    return create_config("qwen3_5_text", *sizes, 248320, True, head_dim=256, **overrides)


MODEL_CONFIGS = {
    "small": lambda: create_config("llama", 256, 768, 6, 4, 4, 49152, True),
    "1b": lambda: create_config("llama", 2048, 8192, 16, 32, 8, 49152, True),
    "qwen2.5-0.5b": lambda: create_config("qwen2", 896, 4864, 24, 14, 2, 151936, True),
    "qwen2.5-1.5b": lambda: create_config("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "qwen3-0.6b": lambda: create_config("qwen3", 1024, 3072, 28, 16, 8, 151936, True, head_dim=128),
    "qwen3.5-0.8b": lambda: create_qwen3_5_config(1024, 3584, 24, 8, 2, linear_num_value_heads=16),
    "qwen3.5-4b": lambda: create_qwen3_5_config(2560, 9216, 32, 16, 4, linear_num_value_heads=32),
    "qwen3-30b-a3b": lambda: create_config(
        "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False, head_dim=128, norm_topk_prob=True
    ),
    "llama3-8b": lambda: create_config("llama", 4096, 14336, 32, 32, 8, 128256, False),
}


def describe_machine():
    return {
        "type": DEVICE.type,
        "name": devices.describe_device(DEVICE),
        "precision": devices.get_default_precision(DEVICE),
        "free_gb": memory.get_free_bytes(DEVICE) / 1e9,
    }


def create_random_model(config_name, directory, tokenizer_name):
    """Save a model with the initial weights of a `scratch` run, rounded to bf16, to `directory`."""
    torch.manual_seed(0)
    with DEVICE:
        config = MODEL_CONFIGS[config_name]()
        dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.bfloat16().save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)
    return model.config.vocab_size


def count_matmuls_per_token(config, trained_fraction):
    """Return the mean number of forward matmuls per token, by weight shape."""
    model = create_meta_model(config)
    counts = Counter({model.get_output_embeddings().weight.shape: trained_fraction})
    for name, layer in get_linear_layers(model).items():
        if not config.is_encoder_decoder:
            token_fraction = 1
        elif name.startswith("encoder") or name.endswith(
            ("EncDecAttention.k", "EncDecAttention.v")
        ):
            token_fraction = 1 - trained_fraction
        else:
            token_fraction = trained_fraction
        counts[transpose_if_conv1d(layer, layer.weight).shape] += token_fraction
    for module in get_expert_modules(model).values():
        for name in EXPERT_WEIGHT_NAMES:
            shape = orient_experts(module, getattr(module, name)).shape[1:]
            counts[shape] += config.num_experts_per_tok
    return counts


def measure_throughput_limit(model_name, method, precision, trained_fraction):
    """Return the peak tokens per second of a step that has only the linear layers' matmuls."""
    config = transformers.AutoConfig.from_pretrained(model_name)
    matmul_counts = count_matmuls_per_token(config, float(trained_fraction))
    dtype, row_count = devices.DTYPES[precision], 1024
    matmuls_per_layer = 3 if method == "full" else 2
    seconds_per_token = 0
    with devices.configure_process(DEVICE, 2e9):
        for shape, count in matmul_counts.items():
            matrix = torch.randn(shape, dtype=dtype, device=DEVICE)
            weight = prepare_weight(matrix, should_pack=True)
            x = torch.randn(row_count, shape[1], dtype=dtype, device=DEVICE)
            durations = []
            for _ in range(5):
                start_time = time.perf_counter()
                weight.forward(x)[0, 0].item()
                durations.append(time.perf_counter() - start_time)
            seconds_per_token += min(durations) / row_count * count * matmuls_per_layer
    return 1 / seconds_per_token


COMMANDS = {
    "describe": describe_machine,
    "make": create_random_model,
    "limit": measure_throughput_limit,
}

if __name__ == "__main__":
    print(json.dumps(COMMANDS[sys.argv[1]](*sys.argv[2:])))

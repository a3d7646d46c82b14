"""Functions from a transformers tensor and the text model's config to llama.cpp's tensor.

They also run on the meta device, to compute shapes. Arithmetic is in float32.
"""

import math
from typing import Any

import torch
from torch import Tensor

from burnish.exporting.gguf_fields import get_head_dim

_GEMMA3_27B_LAYER_COUNT = 62


def interleave_rope_rows(tensor: Tensor, config: Any) -> Tensor:
    """RoPE pairs rows i and i + head_dim / 2 in transformers; some architectures, adjacent rows."""
    return tensor.unflatten(0, (-1, 2, get_head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)


def select_first_half(tensor: Tensor, config: Any) -> Tensor:
    return tensor.chunk(2, dim=1)[0]


def select_second_half(tensor: Tensor, config: Any) -> Tensor:
    return tensor.chunk(2, dim=1)[1]


def select_even_rows(tensor: Tensor, config: Any) -> Tensor:
    return tensor[:, 0::2]


def select_odd_rows(tensor: Tensor, config: Any) -> Tensor:
    return tensor[:, 1::2]


def transpose_experts(tensor: Tensor, config: Any) -> Tensor:
    return tensor.transpose(1, 2)


def add_norm_offset(tensor: Tensor, config: Any) -> Tensor:
    """These norms multiply by 1 + weight in transformers, and by the weight in llama.cpp."""
    return tensor.float() + 1


def rescale_gemma3_queries(tensor: Tensor, config: Any) -> Tensor:
    """llama.cpp has no `query_pre_attn_scalar`, so the query norm holds the ratio of the scales."""
    assumed_scalar = config.head_dim
    if config.num_hidden_layers == _GEMMA3_27B_LAYER_COUNT:
        assumed_scalar = config.hidden_size // config.num_attention_heads
    return tensor * math.sqrt(assumed_scalar / config.query_pre_attn_scalar)


def compute_decay_rates(tensor: Tensor, config: Any) -> Tensor:
    return -tensor.float().exp()


def squeeze_input_channel(tensor: Tensor, config: Any) -> Tensor:
    return tensor.squeeze(1)


def flatten_tensor(tensor: Tensor, config: Any) -> Tensor:
    return tensor.flatten()


def reorder_value_heads(tensor: Tensor, config: Any) -> Tensor:
    """Value head i uses key head i // ratio in transformers, i % key head count in llama.cpp."""
    key_head_count = config.linear_num_key_heads
    ratio = config.linear_num_value_heads // key_head_count
    return tensor.unflatten(0, (key_head_count, ratio, -1)).transpose(0, 1).flatten(0, 2)


def reorder_value_columns(tensor: Tensor, config: Any) -> Tensor:
    return reorder_value_heads(tensor.T, config).T


def reorder_qkv_value_heads(tensor: Tensor, config: Any) -> Tensor:
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([tensor[:start], reorder_value_heads(tensor[start:], config)])


def _split_qkvz(tensor: Tensor, config: Any) -> list[Tensor]:
    """Qwen3-Next stores each key head's query, key, values and output gates together."""
    key_head_count, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    value_size = config.linear_num_value_heads // key_head_count * config.linear_value_head_dim
    groups = tensor.unflatten(0, (key_head_count, -1))
    parts = groups.split([key_size, key_size, value_size, value_size], dim=1)
    return [part.flatten(0, 1) for part in parts]


def select_qkv_rows(tensor: Tensor, config: Any) -> Tensor:
    return torch.cat(_split_qkvz(tensor, config)[:3])


def select_output_gate_rows(tensor: Tensor, config: Any) -> Tensor:
    return _split_qkvz(tensor, config)[3]

"""List the tensors of a GGUF file, each with a function that reads it from the model directory."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.exporting.gguf_families import GgufFamily, Transform
from burnish.exporting.gguf_fields import (
    compute_rope_frequencies,
    get_head_dim,
    get_last_layer_config,
    get_rope_parameters,
)
from burnish.exporting.gguf_file import Q8_0_BLOCK_SIZE, WeightSpec
from burnish.exporting.stored_weights import StoredWeights
from burnish.model.config import create_meta_model

_HEAD_NAME = "lm_head.weight"
# llama.cpp needs biases and convolutions in float32, and a rounded router selects other experts.
_FLOAT32_PATTERN = re.compile(r"ffn_gate_inp|ssm_conv1d|\.bias$")
_UNROTATED_DIVISOR = 1e30  # llama-quantize rejects infinite values.


def create_weight_specs(
    directory: Path, config: Any, family: GgufFamily, precision: str
) -> list[WeightSpec]:
    text_config, meta_model = config.get_text_config(), create_meta_model(config)
    stored_weights = StoredWeights(directory, meta_model)
    text_prefix = "model." if text_config is config else "model.language_model."
    is_tied = meta_model.lm_head.weight is meta_model.get_input_embeddings().weight

    def read_weight(name: str, transforms: list[Transform]) -> Tensor:
        return _apply_transforms(stored_weights.read_tensor(name), transforms, text_config)

    weights = []
    for name, meta_tensor in meta_model.state_dict().items():
        if not name.startswith((text_prefix, _HEAD_NAME)):
            continue  # A wrapper's vision or audio model.
        stored_name = name
        if name == _HEAD_NAME and is_tied and name not in stored_weights:
            if not family.requires_output_head:
                continue
            stored_name = f"{text_prefix}embed_tokens.weight"
        stored_weights.require_shape(stored_name, tuple(meta_tensor.shape))
        block_prefix, relative_name = _split_layer_prefix(name.removeprefix(text_prefix))
        for gguf_name in family.get_gguf_names(relative_name):
            transforms = [
                transform
                for pattern, transform in family.transforms.items()
                if re.match(pattern, gguf_name)
            ]
            shape = tuple(_apply_transforms(meta_tensor, transforms, text_config).shape)
            ggml_type = _select_ggml_type(gguf_name, shape, precision)
            read = partial(read_weight, stored_name, transforms)
            weights.append(WeightSpec(block_prefix + gguf_name, shape, ggml_type, read))
    if get_rope_parameters(text_config)["rope_type"] in ("llama3", "proportional"):
        divisors = _compute_frequency_divisors(text_config)
        weights.append(WeightSpec("rope_freqs.weight", (len(divisors),), "F32", lambda: divisors))
    return weights


def _split_layer_prefix(name: str) -> tuple[str, str]:
    """Return GGUF's prefix for the layer that `name` is in, if any, and the rest of `name`."""
    if match := re.fullmatch(r"layers\.(\d+)\.(.+)", name):
        return f"blk.{match[1]}.", match[2]
    return "", name


def _apply_transforms(tensor: Tensor, transforms: list[Transform], config: Any) -> Tensor:
    for transform in transforms:
        tensor = transform(tensor, config)
    return tensor.contiguous()


def _select_ggml_type(gguf_name: str, shape: tuple[int, ...], precision: str) -> str:
    if precision == "fp32" or len(shape) == 1 or _FLOAT32_PATTERN.search(gguf_name):
        return "F32"
    return "BF16" if shape[-1] % Q8_0_BLOCK_SIZE else precision.upper()


def _compute_frequency_divisors(config: Any) -> Tensor:
    """Return the ratios of the default RoPE frequencies to the model's."""
    head_dim = get_head_dim(get_last_layer_config(config))
    exponents = torch.arange(0, head_dim, 2) / head_dim
    default_frequencies = get_rope_parameters(config)["rope_theta"] ** -exponents
    return (default_frequencies / compute_rope_frequencies(config)[0]).clamp(max=_UNROTATED_DIVISOR)

"""Which GPU kernels fit a model, and which of the alternatives are faster on the user's GPU."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from burnish.data.sample import TokenSequence, create_samples
from burnish.kernels.cuda import tuning
from burnish.kernels.cuda.config import (
    MAX_HEAD_DIM,
    KernelConfig,
    get_device_kernels,
    get_shared_memory_bytes,
    get_tile_candidates,
)
from burnish.kernels.cuda.modules import get_activation_name, get_norm_options
from burnish.kernels.portable.fused import FusedFunctions
from burnish.kernels.portable.linear import round_up
from burnish.model.expert_weights import get_base_module
from burnish.model.families import create_model_spec
from burnish.model.families.base import ModelSpec
from burnish.model.fast_runner import FastRunner
from burnish.model.layers.attention import AttentionSpec
from burnish.model.layers.mlp import MLPSpec
from burnish.model.layers.moe import MoESpec
from burnish.model.placement import Placement
from burnish.model.reduced_model import create_reduced_model, remove_skipped_layers
from burnish.recipe import ModelOptions

_MIN_GRAPH_SPEEDUP = 1.05


def get_candidate_kernels(
    model: Any, options: ModelOptions, dtype: torch.dtype, device: torch.device
) -> KernelConfig:
    """The kernels that both the device and `model`, which may be on the meta device, support."""
    spec = create_model_spec(model)
    attentions = _get_attention_specs(spec)
    mixtures = [x.feed_forward for x in spec.layers if isinstance(x.feed_forward, MoESpec)]
    mlps = [x.feed_forward for x in spec.layers if isinstance(x.feed_forward, MLPSpec)]
    activations = [x.activation if x.is_gated else None for x in mlps]
    activations += [getattr(get_base_module(x.experts), "act_fn", None) for x in mixtures]
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_supported = {
        "tree_attention": attentions and not any(x.config.dropout for x in attentions),
        "flash_attention": attentions and all(map(_supports_flash_attention, attentions)),
        "rms_norm": get_norm_options(spec.layers[0].mixer_norm),
        "rotary": spec.rotary_embeddings
        and rope.get("partial_rotary_factor", 1) == 1
        and all(map(_supports_rotary_kernel, attentions)),
        "activation": all(map(get_activation_name, activations)),
        "grouped_matmul": mixtures and all(x.has_aligned_widths for x in mixtures),
        "delta_rule": not all(layer.attention for layer in spec.layers),
        # A graph's only inputs are the residual, the attention mask and the rotations.
        "cuda_graphs": options.method is not None
        and len(attentions) == len(spec.layers)
        and not (mixtures or spec.shared_widths),
    }
    unsupported = [name for name, supported in is_supported.items() if not supported]
    return KernelConfig(get_device_kernels(dtype, device)).exclude(unsupported)


def _get_attention_specs(spec: ModelSpec) -> list[AttentionSpec]:
    """Those that fit the attention kernels."""
    attentions = (layer.attention for layer in spec.layers)
    return [x for x in attentions if x and x.heads.head_dim <= MAX_HEAD_DIM]


def _supports_flash_attention(attention: AttentionSpec) -> bool:
    config = attention.config
    return attention.heads.head_dim % 8 == 0 and not (config.softcap or config.has_sink)


def _supports_rotary_kernel(attention: AttentionSpec) -> bool:
    has_other_norm = attention.q_norm and not get_norm_options(attention.q_norm)
    return not (attention.heads.is_interleaved or has_other_norm)


def get_row_padding(options: ModelOptions, kernels: KernelConfig) -> int:
    """Columns for the joined rank of q, k and v, which keep every row aligned to 128 bytes."""
    if options.method != "lora" or options.quantize != "none" or "rms_norm" not in kernels:
        return 0
    return round_up(3 * options.lora.rank, 64)


def tune_attention(model: Any, placement: Placement) -> KernelConfig:
    """Select the fastest tiles, and keep flash attention only if it is faster than they are."""
    attention, kernels = _get_attention_specs(create_model_spec(model))[0], placement.kernels
    heads, config, device = attention.heads, attention.config, placement.device

    def measure_kernels() -> dict[str, Any]:
        benchmark = tuning.AttentionBenchmark(
            heads, config, placement.row_padding, placement.dtype, device
        )
        candidates = get_tile_candidates(heads.head_dim, get_shared_memory_bytes(device))
        tiles = benchmark.select_tiles(candidates)
        flash_time = math.inf
        if "flash_attention" in kernels:
            flash_time = benchmark.measure_flash_attention()
        names = ["flash_attention"] if flash_time < benchmark.measure_tree_attention(tiles) else []
        return KernelConfig(frozenset(names), tiles).to_json()

    key = f"attention: {tuning.describe_environment(placement.dtype, device)}, {heads}, {config}"
    result = KernelConfig.from_json(tuning.load_or_measure(key, measure_kernels))
    return replace(kernels, tiles=result.tiles).exclude({"flash_attention"} - result.names)


def are_graphs_faster(
    config: Any,
    options: ModelOptions,
    placement: Placement,
    functions: FusedFunctions,
    token_count: int,
) -> bool:
    """Times a few layers on a micro-batch of about `token_count` tokens, with and without."""
    config = config.get_text_config()
    token_count = max(2 ** round(math.log2(token_count)), 256)

    def compare_times() -> bool:
        model = create_reduced_model(config, options, placement.device)
        remove_skipped_layers(model)
        runner = FastRunner(model, placement, functions)
        length = min(config.max_position_embeddings, 256)
        shape = token_count // length, length
        rows = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
        samples = create_samples(TokenSequence(row, np.arange(length) > 0) for row in rows)
        token_weights = torch.zeros((), device=placement.device)

        def run_step() -> None:
            (-runner.compute_logprobs(samples, token_weights).logprobs.sum()).backward()

        eager_time = tuning.measure_milliseconds(run_step)
        runner.stack.enable_graphs(token_count)
        return eager_time > _MIN_GRAPH_SPEEDUP * tuning.measure_milliseconds(run_step)

    key = (
        f"graphs: {tuning.describe_environment(placement.dtype, placement.device)}, "
        f"{config.model_type}, {config.hidden_size}, {getattr(config, 'intermediate_size', None)}, "
        f"{options.method}, {options.lora}, {placement.kernels.to_json()}, {token_count} tokens"
    )
    return tuning.load_or_measure(key, compare_times)

"""A model with one random layer of each kind that the user's model has, for checks and timings."""

import copy
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from burnish.model.adapters import apply_adapters
from burnish.model.config import EXPERT_COUNT_FIELDS
from burnish.model.linear_layers import get_decoder_layers
from burnish.recipe import ModelOptions

VOCABULARY_SIZE = 256
# For the GPU's attention kernels: wider than a tile, and narrower than the longest sequence.
GPU_WINDOW = 200
_MAX_VALUES = {
    **dict.fromkeys(EXPERT_COUNT_FIELDS, 4),
    "num_experts_per_tok": 2,
    **dict.fromkeys(["n_group", "topk_group"], 1),
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
}
_MAX_EXPERT_WIDTH = 2048


class _SkippedLayer(nn.Module):
    """It keeps the other layers at the indices that their configuration refers to."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


@torch.no_grad()
def create_reduced_model(
    config: Any, options: ModelOptions, device: torch.device, window: int = GPU_WINDOW
) -> Any:
    """The text model, with at least two layers, few experts and a small vocabulary."""
    config = _reduce_config(config, window)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        )
    layers, layer_types = _get_layer_list(model), getattr(config, "layer_types", None)
    seen_kinds = set()
    for index, layer in enumerate(layers):
        kind = layer_types and layer_types[index], _compute_layer_signature(layer)
        if kind in seen_kinds and index > 1:
            layers[index] = _SkippedLayer()
        seen_kinds.add(kind)
    model.to_empty(device=device).tie_weights()
    model.initialize_weights()  # It computes the buffers too.
    # Targets may name layers that the reduced model lacks.
    targets = [name for name in options.lora.targets if "." not in name]
    lora = options.lora.model_copy(update={"targets": targets})
    apply_adapters(model, replace(options, lora=lora))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=0.5 * config.hidden_size**-0.5)
    for module in model.modules():
        # Gemma 4 does not scale its scores, which would give a softmax too sharp for 16 bits.
        if hasattr(module, "q_norm") and module.scaling == 1:
            module.q_norm.weight *= module.head_dim**-0.5
    return model.eval()


def remove_skipped_layers(model: Any) -> None:
    """The fast path needs this, and Hugging Face's forward pass cannot run after it."""
    layers = _get_layer_list(model)
    for index in reversed(range(len(layers))):
        if isinstance(layers[index], _SkippedLayer):
            del layers[index]


def _reduce_config(config: Any, window: int) -> Any:
    config = copy.deepcopy(config.get_text_config())
    if getattr(config, "sliding_window", None):
        config.sliding_window = window
    config.vocab_size = VOCABULARY_SIZE
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    config.output_router_logits = False
    max_values = dict(_MAX_VALUES)
    if hasattr(config, "num_experts_per_tok"):
        max_values |= dict.fromkeys(
            ["intermediate_size", "moe_intermediate_size"], _MAX_EXPERT_WIDTH
        )
    for name, max_value in max_values.items():
        if value := getattr(config, name, None):
            setattr(config, name, min(value, max_value))
    return config


def _get_layer_list(model: Any) -> nn.ModuleList:
    first_layer = get_decoder_layers(model)[0]
    return next(x for x in model.modules() if isinstance(x, nn.ModuleList) and x[0] is first_layer)


def _compute_layer_signature(layer: nn.Module) -> str:
    """Its modules' sizes and flags."""
    attributes = (item for module in layer.modules() for item in vars(module).items())
    return repr([x for x in attributes if isinstance(x[1], int | str) and x[0] != "layer_idx"])

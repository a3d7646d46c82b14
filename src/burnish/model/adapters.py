"""Select the trainable parameters: all of the text model's, or adapters that peft injects."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from burnish.kernels.portable.quantization import has_bitsandbytes
from burnish.model.expert_weights import get_expert_modules
from burnish.model.linear_layers import get_linear_layers, get_text_model, read_weight
from burnish.recipe import ModelOptions
from burnish.utils.errors import UserError, format_suggestion

_WRAPPED_NAMES = ("token_adapter", "base_layer")
_EXPERT_ALIASES = {
    **dict.fromkeys(["gate_proj", "up_proj", "gate_up_proj"], "gate_up_proj"),
    "down_proj": "down_proj",
}


def apply_adapters(
    model: Any,
    options: ModelOptions,
    trainable_token_ids: Sequence[int] = (),
    position_embedding_names: Sequence[str] = (),
) -> Any:
    """Modify `model` in place, and return peft's wrapper, or None for a method without adapters.

    With adapters, the embedding rows of `trainable_token_ids` are trainable too, as are the
    modules in `position_embedding_names`.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    layers, lora = get_linear_layers(model, options.defaults_version), options.lora
    is_legacy = options.defaults_version == 1
    # A quantized checkpoint's other layers were left in 16 bits on purpose.
    is_prequantized = any(hasattr(layer, "codes") for layer in layers.values())
    experts = get_expert_modules(model) if options.defaults_version > 2 else {}
    for layer in (layers | experts).values():
        layer.quantisable = is_legacy or not is_prequantized  # type: ignore[assignment]
    if options.method in ("full", None):
        model.requires_grad_(False)
        for module in (get_text_model(model), head):
            module.requires_grad_(options.method == "full")
        return None

    has_conv1d = any(isinstance(layer, Conv1D) for layer in layers.values())
    module_names = {module: name for name, module in model.named_modules()}
    token_modules = [embedding] if head.weight is embedding.weight else [embedding, head]
    # peft matches short names such as `up_proj` against the fused experts as well.
    has_experts = any(
        parameter.ndim == 3 and "expert" in name for name, parameter in model.named_parameters()
    )
    uses_full_names = has_experts and not is_legacy
    # The names that `lora.targets` may give for each expert weight. peft has only LoRA for them.
    expert_aliases = {
        f"{name}.{alias}": f"{name}.{weight_name}"
        for name in (experts if options.method == "lora" else ())
        for alias, weight_name in _EXPERT_ALIASES.items()
    }
    if experts and not expert_aliases:
        linear_names = {name.rpartition(".")[2] for name in layers}
        if names := {*lora.targets} & _EXPERT_ALIASES.keys() - linear_names:
            raise UserError(
                f"lora.targets names the experts' {min(names)}, which peft's {options.method} "
                "cannot adapt. Remove it, or use lora."
            )
    targets = _resolve_targets(
        [*module_names.values()], [*layers, *expert_aliases], lora.targets, uses_full_names
    )
    expert_targets = sorted({expert_aliases[x] for x in targets if x in expert_aliases})
    targets = [name for name in targets if name not in expert_aliases]
    common_options = {
        "task_type": "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        "r": lora.rank,
        "target_modules": targets,
        "modules_to_save": [*position_embedding_names] or None,
    }
    if options.method in ("lora", "dora"):
        token_indices = None
        if trainable_token_ids:
            token_indices = {
                module_names[module]: [*trainable_token_ids] for module in token_modules
            }
        peft_config = peft.LoraConfig(
            lora_alpha=lora.alpha,
            lora_dropout=0 if expert_targets else lora.dropout,  # peft refuses it for experts.
            target_parameters=expert_targets or None,
            use_dora=options.method == "dora",
            fan_in_fan_out=has_conv1d,
            trainable_token_indices=token_indices,
            **common_options,
        )
    elif has_conv1d or trainable_token_ids:
        unsupported = (
            f"the Conv1D layers of {model.config.model_type}" if has_conv1d else "new tokens"
        )
        raise UserError(
            f"peft's {options.method} cannot train {unsupported}. Use lora, dora or full."
        )
    else:
        config_class = peft.LoHaConfig if options.method == "loha" else peft.LoKrConfig
        peft_config = config_class(alpha=lora.alpha, **common_options)
    has_bitsandbytes()  # Import it without its kernel download, before peft imports it.
    with warnings.catch_warnings(action="ignore"):
        peft_model = peft.get_peft_model(model, peft_config)
    if uses_full_names:  # peft has shortened them, and would mismatch when loading the adapter.
        peft_model.peft_config["default"].target_modules = set(targets)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for layer in model.modules():
        if expert_targets and lora.dropout and isinstance(layer, peft.tuners.lora.Linear):
            layer.lora_dropout["default"] = torch.nn.Dropout(lora.dropout)
        if is_dora(layer):  # peft computes these norms in 16 bits, which would change the output.
            norms = read_weight(layer.get_base_layer(), torch.float32).norm(dim=1)
            layer.lora_magnitude_vector["default"].weight.data = norms.detach()
    return peft_model


def _resolve_targets(
    module_names: list[str], linear_names: list[str], targets: list[str], uses_full_names: bool
) -> list[str]:
    """Return peft's `target_modules`: short names, unless they would match other modules too."""

    def filter_by_suffix(names: list[str], suffixes: Sequence[str]) -> list[str]:
        dotted_suffixes = tuple(f".{suffix}" for suffix in suffixes)
        return [name for name in names if f".{name}".endswith(dotted_suffixes)]

    short_names = sorted({name.rpartition(".")[2] for name in linear_names})
    targets = [] if targets == ["all-linear"] else targets
    for name in targets:
        if not filter_by_suffix(linear_names, [name]):
            hint = format_suggestion(name, short_names) or f" It has {', '.join(short_names)}."
            raise UserError(f"The model has no linear layer {name!r} for lora.targets.{hint}")
    targets = targets or short_names
    full_names = filter_by_suffix(linear_names, targets)
    if uses_full_names or filter_by_suffix(module_names, targets) != full_names:
        return full_names
    return targets


def describe_adapted_modules(model: Any) -> str:
    """Return the short name of each type of adapted module, with its count."""
    counts: Counter[str] = Counter()
    for name, module in model.named_modules():
        if isinstance(module, ParamWrapper):
            counts[f"experts.{module.parameter_name}"] += 1
        elif isinstance(module, BaseTunerLayer) and not name.endswith(_WRAPPED_NAMES):
            counts[name.rpartition(".")[2]] += 1
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


@contextmanager
def disable_adapters(model: Any) -> Iterator[None]:
    """Compute the base model, without gradients.

    peft's `enable_adapters` would also change `requires_grad`, which FSDP's shards must keep.
    """
    modules = [
        x for x in model.modules() if isinstance(x, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    for module in modules:
        module._disable_adapters = True
    try:
        with torch.no_grad():
            yield
    finally:
        for module in modules:
            module._disable_adapters = False


def is_dora(layer: Any) -> bool:
    return isinstance(layer, LoraLayer) and bool(layer.use_dora.get("default"))


def compute_merged_weight(adapter: Any) -> Tensor:
    """Return the fp32 [out, in] weight of the base layer with `adapter` merged into it."""
    weight = read_weight(adapter.get_base_layer(), torch.float32)
    if not isinstance(adapter, LoraLayer):
        return weight + adapter.get_delta_weight("default")
    down, up = adapter.lora_A["default"].weight, adapter.lora_B["default"].weight
    weight = torch.addmm(weight, up, down, alpha=adapter.scaling["default"])
    if is_dora(adapter):  # As in DoRA's paper, no gradient passes through the norm.
        magnitudes = adapter.lora_magnitude_vector["default"].weight
        weight = weight * (magnitudes / weight.detach().norm(dim=1).clamp(min=1e-30))[:, None]
    return weight

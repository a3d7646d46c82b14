"""The fused experts of a Hugging Face model: two 3-D weights, which peft may wrap with adapters."""

import math
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from burnish.kernels.portable.quantization import QuantizationFormat
from burnish.model.linear_layers import get_text_model

EXPERT_WEIGHT_NAMES = ("gate_up_proj", "down_proj")


def get_base_module(module: Any) -> Any:
    """`module` without peft's wrappers."""
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def is_fused_experts(module: nn.Module) -> bool:
    """Whether `module` holds gated experts in transformers' standard form."""
    attributes = vars(module)
    is_gated = attributes.get("has_gate") and not attributes.get("has_post_expert_norm")
    return bool(is_gated) and all(hasattr(module, name) for name in EXPERT_WEIGHT_NAMES)


def get_expert_modules(model: Any) -> dict[str, nn.Module]:
    """The text model's fused experts, by name."""
    text_modules = set(get_text_model(model).modules())
    modules = model.named_modules()
    return {name: x for name, x in modules if x in text_modules and is_fused_experts(x)}


def find_expert_adapter(module: Any, name: str) -> ParamWrapper | None:
    while isinstance(module, ParamWrapper):
        if module.parameter_name == name:
            return module
        module = module.base_layer
    return None


def orient_experts(module: Any, weight: Tensor) -> Tensor:
    """Convert between `module`'s weight layout and [experts, out, in]."""
    return weight.mT if module.is_transposed else weight


def read_expert_weights(module: Any, name: str, experts: slice, dtype: torch.dtype) -> Tensor:
    """The [experts, out, in] weights of `experts` in `dtype`, dequantized if necessary."""
    weight = orient_experts(module, getattr(module, name))[experts]
    if not hasattr(module, f"{name}_codes"):
        return weight.detach().to(dtype)
    codes, scales = (getattr(module, f"{name}_{x}")[experts] for x in ("codes", "scales"))
    matrix_format = QuantizationFormat(module.quant_type, weight.flatten(0, 1).shape)
    matrix = matrix_format.dequantize(codes.flatten(0, 1), scales.flatten(0, 1), dtype)
    return matrix.view(weight.shape)


def quantize_experts(module: Any, name: str, quant_type: str, device: torch.device) -> None:
    """Replace the weight `name` with codes and scales. A NaN placeholder keeps its shape."""
    weight = getattr(module, name).detach()
    matrices = orient_experts(module, weight)
    matrix_format = QuantizationFormat(quant_type, tuple(matrices.shape[1:]))
    if matrices[0].numel() % matrix_format.block_size:  # A block would span two experts.
        return
    codes, scales = zip(*(matrix_format.quantize(x.to(device)) for x in matrices), strict=True)
    module.quant_type = quant_type
    for suffix, parts in ("codes", codes), ("scales", scales):
        setattr(module, f"{name}_{suffix}", nn.Parameter(torch.stack(parts), requires_grad=False))
    delattr(module, name)
    placeholder = torch.full((), math.nan, dtype=weight.dtype, device=device)
    setattr(module, name, placeholder.expand(weight.shape))


def get_lora_factors(adapter: Any) -> tuple[Tensor, Tensor]:
    """Views of peft's parameters: A as [experts, rank, in] and B as [experts, out, rank]."""
    down, up = adapter.lora_A["default"].weight, adapter.lora_B["default"].weight
    count = adapter.num_experts
    return down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)


def compute_merged_experts(module: Any, name: str, quant_type: str, dtype: torch.dtype) -> Tensor:
    """The weight `name` as it was trained, in its stored layout: quantized, then adapted."""
    base, adapter = get_base_module(module), find_expert_adapter(module, name)
    source = nn.Module()  # A copy to quantize, which shares the weight's memory.
    source.is_transposed = base.is_transposed
    setattr(source, name, getattr(base, name))
    if quant_type != "none":
        quantize_experts(source, name, quant_type, getattr(base, name).device)
    merged = torch.empty(getattr(base, name).shape, dtype=dtype)
    for index, destination in enumerate(orient_experts(base, merged)):
        weight = read_expert_weights(source, name, slice(index, index + 1), torch.float32)[0]
        if adapter:
            down, up = get_lora_factors(adapter)
            weight = weight.addmm(up[index], down[index], alpha=adapter.scaling["default"])
        destination.copy_(weight)
    return merged

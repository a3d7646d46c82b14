"""A model's linear layers and their weights, however they are stored."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.kernels.portable.quantization import QuantizationFormat, require_bitsandbytes
from burnish.recipe import DEFAULTS_VERSION


def get_decoder_layers(model: Any) -> list[nn.Module]:
    """Return the repeated blocks of the text model, in order; an encoder's come first."""
    layers: list[nn.Module] = []

    def collect_layers(module: nn.Module) -> None:
        if isinstance(module, nn.ModuleList):
            layers.extend(module)
        else:
            for child in module.children():
                collect_layers(child)

    collect_layers(get_text_model(model))
    return [layer for layer in layers if not isinstance(layer, nn.Embedding)]


def get_text_model(model: Any) -> nn.Module:
    return model.get_decoder() if hasattr(model.config, "vision_config") else model


def get_linear_layers(model: Any, defaults_version: int = DEFAULTS_VERSION) -> dict[str, nn.Module]:
    """Return the layers that may be adapted and quantized, by name."""
    head, text_modules = model.get_output_embeddings(), set(get_text_model(model).modules())
    modules = {name: module for name, module in model.named_modules() if module in text_modules}
    # Routers are excluded, as are the layers whose weights Mamba uses without calling them.
    # Gated delta nets have a `conv1d` too, but not Mamba's skip connection `D`.
    excluded_names = {"gate", "router"}
    mixers = [module for module in modules.values() if hasattr(module, "conv1d")]
    if any(hasattr(mixer, "D") or defaults_version == 1 for mixer in mixers):
        excluded_names |= {"out_proj", "dt_proj"}
    return {
        name: layer
        for name, layer in modules.items()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not head
        and name.rpartition(".")[2] not in excluded_names
    }


def transpose_if_conv1d(layer: nn.Module, weight: Tensor) -> Tensor:
    """Convert between `layer`'s weight layout and [out, in]. GPT-2's `Conv1D` stores [in, out]."""
    return weight.T if isinstance(layer, Conv1D) else weight


def read_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """Return the [out, in] weight of `layer` in `dtype`, dequantized if necessary."""
    if hasattr(layer, "codes"):
        return layer.format.dequantize(layer.codes, layer.scales, dtype)
    return transpose_if_conv1d(layer, layer.weight).to(dtype)


def release_weight(layer: Any, dtype: torch.dtype) -> None:
    """Free `layer.weight`, keeping a NaN placeholder of the same shape that exposes later reads."""
    shape, device = layer.weight.shape, layer.weight.device
    del layer.weight
    layer.weight = torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


def quantize_layer(layer: Any, quant_type: str, device: torch.device) -> None:
    weight = transpose_if_conv1d(layer, layer.weight.detach()).to(device)
    layer.format = QuantizationFormat(quant_type, tuple(weight.shape))
    codes, scales = layer.format.quantize(weight)
    _set_quantized_weight(layer, codes, scales, layer.weight.dtype)


def _set_quantized_weight(layer: Any, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    """Store `codes` and `scales` as parameters, so that they are moved and sharded with `layer`."""
    layer.codes = nn.Parameter(codes, requires_grad=False)
    layer.scales = nn.Parameter(scales, requires_grad=False)
    release_weight(layer, dtype)


def convert_bitsandbytes_layers(model: Any, meta_model: Any) -> None:
    """Replace bitsandbytes' layers with those of `meta_model`, keeping their codes and scales."""
    bitsandbytes = require_bitsandbytes("A quantized checkpoint")
    linear_names = get_linear_layers(meta_model).keys()
    for name, old_layer in [*model.named_modules()]:
        if not isinstance(old_layer, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
            continue
        new_layer = meta_model.get_submodule(name)
        shape = old_layer.out_features, old_layer.in_features
        if isinstance(old_layer, bitsandbytes.nn.Linear8bitLt):
            new_layer.format = QuantizationFormat("int8", shape)
            scales = old_layer.weight.SCB[:, None] / 127
        else:
            state = old_layer.weight.quant_state
            new_layer.format = QuantizationFormat(state.quant_type, shape, state.blocksize)
            scales = state.absmax
            if state.nested:
                scales = bitsandbytes.functional.dequantize_blockwise(scales, state.state2)
                scales = scales + state.offset
        codes = old_layer.weight.data
        if codes.dtype != torch.int8:
            codes = codes.view(torch.uint8)
        new_layer.weight = nn.Parameter(torch.zeros(()).expand(new_layer.weight.shape))
        new_layer.bias = old_layer.bias
        _set_quantized_weight(new_layer, codes, scales.float(), model.dtype)
        model.set_submodule(name, new_layer)
        if name not in linear_names:  # The head or a vision tower, whose forward reads `weight`.
            weight = transpose_if_conv1d(new_layer, read_weight(new_layer, model.dtype))
            del new_layer.codes, new_layer.scales
            new_layer.weight = nn.Parameter(weight, requires_grad=False)
    del model.config.quantization_config
    model.hf_quantizer, model.is_quantized = None, False
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False

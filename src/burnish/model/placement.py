"""The device, dtypes, quantization and sharding of a model's parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.memory import evict_pages
from burnish.model.expert_weights import EXPERT_WEIGHT_NAMES, is_fused_experts, quantize_experts
from burnish.model.linear_layers import quantize_layer


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype  # The compute dtype of the matmuls.
    device: torch.device
    quantize: str = "none"
    packs_weights: bool = False  # Whether `prepare_weight` packs frozen weights for oneDNN.
    uses_int8_matmul: bool = False  # Whether activations are quantized to int8 too.
    # If set, parameters are sharded, and gathered only while in use.
    shard_module: Callable[[nn.Module], None] | None = None
    stage_layers: range | None = None  # The layer indices of this pipeline stage.
    kernels: KernelConfig = field(default_factory=KernelConfig)
    row_padding: int = 0  # Unused columns in the linear layers' inputs and output gradients.

    def materialize_module(self, root_module: nn.Module) -> None:
        """Copy `root_module` from the memory-mapped checkpoint to the device.

        It is called per layer, so the full checkpoint is never in memory.
        """
        module: Any
        for module in root_module.modules():
            if vars(module).get("settled"):
                continue
            module.settled = True
            mapped_tensors = [parameter.data for parameter in module.parameters(recurse=False)]
            is_quantizable = vars(module).get("quantisable") and not hasattr(module, "codes")
            has_experts = is_fused_experts(module)
            # Another pipeline stage's parameters are empty.
            if self.quantize != "none" and is_quantizable and mapped_tensors[0].numel():
                if has_experts:
                    for name in EXPERT_WEIGHT_NAMES:
                        quantize_experts(module, name, self.quantize, self.device)
                else:
                    quantize_layer(module, self.quantize, self.device)
            for name, parameter in module.named_parameters(recurse=False):
                is_frozen_weight = parameter.ndim > 1 and not parameter.requires_grad
                # Norm weights are fp32 even when frozen, like the residual stream.
                dtype = torch.float32
                if not parameter.is_floating_point() or (
                    is_frozen_weight and parameter.dtype == self.dtype
                ):
                    dtype = parameter.dtype
                if (
                    self.shard_module
                    and is_quantizable
                    and self.quantize == "none"
                    and is_frozen_weight
                ):
                    dtype = self.dtype  # FSDP gathers it in its storage dtype.
                if has_experts and name in EXPERT_WEIGHT_NAMES and is_frozen_weight:
                    dtype = self.dtype  # They have no working copy.
                # Copy, since a checkpoint stays in memory as long as any tensor is a view of it.
                parameter.data = parameter.data.to(self.device, dtype, copy=True)
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device, copy=True))
            for tensor in mapped_tensors:
                evict_pages(tensor)
        if self.shard_module:
            self.shard_module(root_module)

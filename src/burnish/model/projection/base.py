"""Frozen linear layers that share an input, and the autograd function of all projections."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from burnish.kernels.cpu.int8 import Int8Weight
from burnish.kernels.portable.dropout import apply_dropout
from burnish.kernels.portable.linear import PreparedWeight, prepare_weight
from burnish.kernels.portable.row_padding import has_row_padding
from burnish.kernels.portable.weight_copy import WeightCopy
from burnish.model.linear_layers import read_weight, release_weight, transpose_if_conv1d
from burnish.model.placement import Placement


def apply_adapter_dropout(adapter: Any, x: Tensor) -> Tensor:
    dropout = adapter.lora_dropout["default"]
    return apply_dropout(x, dropout.p) if dropout.training and hasattr(dropout, "p") else x


class WorkingCopies(NamedTuple):
    """The concatenated weight and bias that the matmuls read, in the compute dtype."""

    weight: PreparedWeight | Int8Weight
    bias: Tensor | None


class Projection:
    """Frozen layers. Subclasses also pass gradients to the Hugging Face layers' parameters."""

    def __init__(
        self,
        layers: Sequence[Any],
        placement: Placement,
        is_cached: bool = True,
        inert_bias_mask: Tensor | None = None,
    ) -> None:
        if inert_bias_mask is not None:
            inert_bias_mask = inert_bias_mask.to(placement.device)
        self.inert_bias_mask = inert_bias_mask
        self.placement, self.dtype, self.modules = placement, placement.dtype, layers
        self.adapters = [layer for layer in layers if isinstance(layer, BaseTunerLayer)]
        self.base_layers: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
        self.output_widths = [
            len(transpose_if_conv1d(layer, layer.weight)) for layer in self.base_layers
        ]
        # Sharding or quantization would save no memory if the working copies were cached.
        is_quantized = any(hasattr(layer, "codes") for layer in self.base_layers)
        self.is_cached = is_cached and not (placement.shard_module or is_quantized)
        # FSDP reduces only the gradients that pass through autograd.
        self.accumulates_in_place = (
            "gradient_accumulation" in placement.kernels and not placement.shard_module
        )
        self.perturb_output: Callable[[Tensor], Tensor] | None = None  # For the precision check.
        self.uses_training_kernels = False  # Even without gradients.
        self.cached_copies = self._create_copies() if self.is_cached else None

    def get_weight_copies(self) -> list[WeightCopy]:
        """Return the copy operations from the trainable parameters to the working copies."""
        return []

    def refresh_derived_weights(self) -> None:
        """Update the tensors that need more than a copy. Runs after `get_weight_copies`' copies."""

    def get_working_copies(self) -> WorkingCopies:
        return self.cached_copies or self._create_copies()

    def release_original_weights(self) -> None:
        """Free the layers' frozen weights if a cached working copy replaces them."""
        if self.is_cached:
            for layer in self.base_layers:
                release_weight(layer, self.dtype)

    @torch.no_grad()
    def _create_copies(self) -> WorkingCopies:
        return WorkingCopies(self._create_weight(), self._create_bias())

    def _create_weight(self) -> PreparedWeight | Int8Weight:
        if len(self.base_layers) == 1:
            weight = read_weight(self.base_layers[0], self.dtype).detach()
        else:
            weight = self._allocate_weight()
            self._read_weights(weight)
        return prepare_weight(weight, self.is_cached and self.placement.packs_weights)

    def _get_input_width(self) -> int:
        return transpose_if_conv1d(self.base_layers[0], self.base_layers[0].weight).shape[1]

    def _allocate_weight(self) -> Tensor:
        shape = sum(self.output_widths), self._get_input_width()
        return torch.empty(shape, dtype=self.dtype, device=self.placement.device)

    def _read_weights(self, destination: Tensor) -> None:
        layer_rows = destination.split(self.output_widths)
        for layer, rows in zip(self.base_layers, layer_rows, strict=True):
            if hasattr(layer, "codes"):
                layer.format.dequantize_into(layer.codes, layer.scales, rows)
            else:
                rows.copy_(transpose_if_conv1d(layer, layer.weight))

    def _create_bias(self) -> Tensor | None:
        biases = [layer.bias.to(self.dtype) for layer in self.base_layers if layer.bias is not None]
        return self._mask_inert_bias(torch.cat(biases)) if biases else None

    def _mask_inert_bias(self, bias: Tensor) -> Tensor:
        return bias if self.inert_bias_mask is None else bias.masked_fill(self.inert_bias_mask, 0)

    def get_trainable_parameters(self) -> list[Tensor]:
        return []

    def get_adapter_input(self, x: Tensor) -> Tensor:
        """Return `x` after the adapters' dropout, or `x` itself if there is none."""
        return x

    def forward(self, x: Tensor, adapter_input: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the output and the tensors to save for `backward`."""
        copies = self.get_working_copies()
        return copies.weight.forward(x, copies.bias), ()

    def backward(
        self, grad_output: Tensor, has_separate_adapter_input: bool, *saved: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x`, of `adapter_input` and of the trainable parameters.

        That of `adapter_input` is None unless `has_separate_adapter_input`. A gradient that was
        added to its parameter's `.grad` in place is None too.
        """
        return self.get_working_copies().weight.backward(grad_output), None

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x` [tokens, in] to the layers' concatenated outputs [tokens, sum(output_widths)]."""
        if self.adapters and self.adapters[0].disable_adapters:
            weight, bias = self._get_base_copies()
            return weight.forward(x, bias)
        return self._apply(x)

    def _get_base_copies(self) -> WorkingCopies:
        """Return working copies that include no adapter."""
        return self.cached_copies or self._create_base_copies()

    def _create_base_copies(self) -> WorkingCopies:
        projection = Projection(self.base_layers, self.placement, False, self.inert_bias_mask)
        return projection.get_working_copies()

    def _apply(self, x: Tensor) -> Tensor:
        adapter_input = self.get_adapter_input(x)
        output = _ProjectionFunction.apply(
            self, x, None if adapter_input is x else adapter_input, *self.get_trainable_parameters()
        )
        return self.perturb_output(output) if self.perturb_output else output


class _ProjectionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projection: Projection, x: Tensor, adapter_input: Tensor | None, *_: Tensor
    ) -> Tensor:
        ctx.projection = projection
        ctx.has_separate_adapter_input = adapter_input is not None
        output, saved = projection.forward(x, x if adapter_input is None else adapter_input)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if not has_row_padding(grad_output, ctx.projection.placement.row_padding):
            grad_output = grad_output.contiguous()
        gradients = ctx.projection.backward(
            grad_output, ctx.has_separate_adapter_input, *ctx.saved_tensors
        )
        return None, *gradients

"""Linear layers whose full weight matrix changes at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from burnish.kernels.portable.linear import (
    PreparedWeight,
    accumulate_matmul,
    multiply_matrices,
    prepare_weight,
)
from burnish.kernels.portable.weight_copy import WeightCopy, copy_weights
from burnish.model.adapters import compute_merged_weight, is_dora
from burnish.model.buffers import get_concatenated_gradient
from burnish.model.linear_layers import read_weight, transpose_if_conv1d
from burnish.model.projection.base import Projection, WorkingCopies, apply_adapter_dropout


class TrainableProjection(Projection):
    """Layers whose base weights are trainable."""

    def _get_weights(self) -> list[Tensor]:
        """Return each layer's [out, in] weight."""
        return [transpose_if_conv1d(layer, layer.weight.detach()) for layer in self.base_layers]

    def _list_copies(self, weights: list[Tensor], destination: Tensor) -> list[WeightCopy]:
        copies = []
        for weight, rows in zip(weights, destination.split(self.output_widths), strict=True):
            if weight.is_contiguous():
                copies.append(WeightCopy(weight, rows, is_dithered=True))
            else:
                copies.append(WeightCopy(weight.T, rows.T, is_dithered=True))
        return copies

    def _create_weight(self) -> PreparedWeight:
        weights = self._get_weights()
        if len(weights) == 1:  # Keep the weight's strides, so that the copy needs no transpose.
            destination = torch.empty_like(weights[0], dtype=self.dtype)
        else:
            destination = self._allocate_weight()
        copy_weights(self._list_copies(weights, destination))
        return prepare_weight(destination, should_pack=False)

    def _list_refresh_copies(self) -> list[WeightCopy]:
        assert self.cached_copies and isinstance(self.cached_copies.weight, PreparedWeight)
        return self._list_copies(self._get_weights(), self.cached_copies.weight.weight)

    def get_weight_copies(self) -> list[WeightCopy]:
        if not self.cached_copies:
            return []
        copies = self._list_refresh_copies()
        if self.cached_copies.bias is not None:
            biases = self.cached_copies.bias.split(self.output_widths)
            for layer, bias in zip(self.base_layers, biases, strict=True):
                copies.append(WeightCopy(layer.bias.detach()[None], bias[None]))
        return copies

    def refresh_derived_weights(self) -> None:
        if (
            self.cached_copies
            and self.cached_copies.bias is not None
            and self.inert_bias_mask is not None
        ):
            self.cached_copies.bias.masked_fill_(self.inert_bias_mask, 0)

    def release_original_weights(self) -> None:
        pass

    def get_trainable_parameters(self) -> list[Tensor]:
        biases = [layer.bias for layer in self.base_layers if layer.bias is not None]
        return [layer.weight for layer in self.base_layers] + biases

    def forward(self, x: Tensor, adapter_input: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return super().forward(x, adapter_input)[0], (x,)

    def backward(
        self, grad_output: Tensor, has_separate_adapter_input: bool, *saved: Tensor
    ) -> tuple[Tensor | None, ...]:
        input_gradients = super().backward(grad_output, has_separate_adapter_input)
        return *input_gradients, *self._compute_parameter_gradients(grad_output, *saved)

    def _get_gradient_operands(self, grad_output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the matmul operands of the weight gradient.

        The result has the parameter's memory layout, since a transposed addition is slow.
        """
        return (x.T, grad_output) if isinstance(self.base_layers[0], Conv1D) else (grad_output.T, x)

    def _compute_weight_gradients(self, grad_output: Tensor, x: Tensor) -> Sequence[Tensor]:
        """Return each layer's weight gradient as [out, in]."""
        grad_weight = multiply_matrices(*self._get_gradient_operands(grad_output, x))
        return transpose_if_conv1d(self.base_layers[0], grad_weight).split(self.output_widths)

    def _compute_parameter_gradients(
        self, grad_output: Tensor, x: Tensor
    ) -> Sequence[Tensor | None]:
        parameters, layer_count = self.get_trainable_parameters(), len(self.base_layers)
        has_bias = len(parameters) > layer_count
        if not self.accumulates_in_place:
            grad_biases: Sequence[Tensor] = ()
            if has_bias:
                grad_biases = self._mask_inert_bias(grad_output.sum(0)).split(self.output_widths)
            grad_weights = self._compute_weight_gradients(grad_output, x)
            return *map(transpose_if_conv1d, self.base_layers, grad_weights), *grad_biases
        grad_weight = get_concatenated_gradient(parameters[:layer_count])
        accumulate_matmul(grad_weight, *self._get_gradient_operands(grad_output, x))
        if has_bias:
            grad_bias = self._mask_inert_bias(grad_output.sum(0, dtype=torch.float32))
            get_concatenated_gradient(parameters[layer_count:]).add_(grad_bias)
        return [None] * len(parameters)


class MergedProjection(TrainableProjection):
    """DoRA, LoHa and LoKr, whose adapters are merged into the weights before the matmul."""

    @torch.no_grad()
    def _get_weights(self) -> list[Tensor]:
        with torch.autocast(self.placement.device.type, enabled=False):
            return [
                compute_merged_weight(layer)
                if layer in self.adapters
                else read_weight(layer, torch.float32)
                for layer in self.modules
            ]

    def get_weight_copies(self) -> list[WeightCopy]:
        return []

    def refresh_derived_weights(self) -> None:
        if self.cached_copies:
            copy_weights(self._list_refresh_copies())

    def get_trainable_parameters(self) -> list[Tensor]:
        return [
            parameter
            for adapter in self.adapters
            for parameter in adapter.parameters()
            if parameter.requires_grad
        ]

    def _compute_parameter_gradients(self, grad_output: Tensor, x: Tensor) -> Sequence[Tensor]:
        layer_gradients = zip(
            self._compute_weight_gradients(grad_output, x), self.modules, strict=True
        )
        grad_weights = [
            grad_weight.float() for grad_weight, layer in layer_gradients if layer in self.adapters
        ]
        with torch.enable_grad():
            weights = [*map(compute_merged_weight, self.adapters)]
            return torch.autograd.grad(weights, self.get_trainable_parameters(), grad_weights)

    def _get_base_copies(self) -> WorkingCopies:
        return self._create_base_copies()

    def _apply(self, x: Tensor) -> Tensor:
        adapter = self.adapters[0]
        adapter_input = apply_adapter_dropout(adapter, x) if is_dora(adapter) else x
        output = super()._apply(adapter_input)
        if adapter_input is x:
            return output
        # Dropout applies only to the adapters: the rest of `x` goes through the frozen weights.
        frozen_projection = _BiasFreeProjection(self.base_layers, self.placement, is_cached=False)
        return output + frozen_projection(x - adapter_input)


class _BiasFreeProjection(Projection):
    def _create_bias(self) -> None:
        return None

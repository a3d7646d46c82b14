"""Frozen linear layers with LoRA adapters."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from burnish.kernels.cpu.int8 import Int8Weight
from burnish.kernels.portable.linear import (
    PreparedWeight,
    accumulate_matmul,
    prepare_weight,
    round_up,
)
from burnish.kernels.portable.row_padding import extend_rows, has_row_padding
from burnish.kernels.portable.weight_copy import WeightCopy, copy_weights
from burnish.model.buffers import get_concatenated_gradient
from burnish.model.placement import Placement
from burnish.model.projection.base import Projection, apply_adapter_dropout


class LoRAWeights(NamedTuple):
    """The working copies of a projection's adapters, concatenated along the rank dimension."""

    down: Tensor  # [total rank, in]
    up: Tensor  # [out, total rank], block diagonal and scaled.


class LoRAProjection(Projection):
    """Frozen layers, some or all of them with LoRA."""

    def __init__(
        self,
        layers: Sequence[Any],
        placement: Placement,
        is_cached: bool = True,
        inert_bias_mask: Tensor | None = None,
    ) -> None:
        super().__init__(layers, placement, is_cached, inert_bias_mask)
        self.rank, self.scaling = self.adapters[0].r["default"], self.adapters[0].scaling["default"]
        self.lora_layers = [adapter.lora_A["default"] for adapter in self.adapters]
        self.lora_layers += [adapter.lora_B["default"] for adapter in self.adapters]
        self.lora_weights = None if placement.shard_module else self._create_lora_weights()

    def _get_total_rank(self) -> int:
        return sum(adapter.r["default"] for adapter in self.adapters)

    def _get_blocks(self) -> Iterator[tuple[slice, slice]]:
        """Yield each adapter's row slice and column slice in `LoRAWeights.up`."""
        rank_start = 0
        for layer, width, row_stop in zip(
            self.modules, self.output_widths, accumulate(self.output_widths), strict=True
        ):
            if layer in self.adapters:
                yield slice(row_stop - width, row_stop), slice(rank_start, rank_start + self.rank)
                rank_start += self.rank

    def _allocate_lora_weights(self) -> LoRAWeights:
        rank = self._get_total_rank()
        device = self.placement.device
        down = torch.zeros((rank, self._get_input_width()), dtype=self.dtype, device=device)
        up = torch.zeros((sum(self.output_widths), rank), dtype=self.dtype, device=device)
        return LoRAWeights(down, up)

    def _create_lora_weights(self) -> LoRAWeights:
        weights = self._allocate_lora_weights()
        copy_weights(self._list_copies(weights))
        return weights

    def _list_copies(self, weights: LoRAWeights) -> list[WeightCopy]:
        sources = [parameter.detach() for parameter in self.get_trainable_parameters()]
        copies = []
        for index, (rows, rank_slice) in enumerate(self._get_blocks()):
            down, up = sources[index], sources[len(self.adapters) + index]
            copies.append(WeightCopy(down, weights.down[rank_slice]))
            copies.append(WeightCopy(up, weights.up[rows, rank_slice], scale=self.scaling))
        return copies

    def get_weight_copies(self) -> list[WeightCopy]:
        return self._list_copies(self.lora_weights) if self.lora_weights else []

    def get_trainable_parameters(self) -> list[Tensor]:
        """Return every adapter's down matrix, then every adapter's up matrix."""
        return [layer.weight for layer in self.lora_layers]

    def get_adapter_input(self, x: Tensor) -> Tensor:
        return apply_adapter_dropout(self.adapters[0], x)

    def forward(self, x: Tensor, adapter_input: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        weight, bias = self.get_working_copies()
        down, up = self.lora_weights or self._create_lora_weights()
        lora_hidden = adapter_input @ down.T
        return weight.forward(x, bias, (lora_hidden, up)), (adapter_input, lora_hidden)

    def backward(
        self, grad_output: Tensor, has_separate_adapter_input: bool, *saved: Tensor
    ) -> tuple[Tensor | None, ...]:
        weight = self.get_working_copies().weight
        down, up = self.lora_weights or self._create_lora_weights()
        grad_lora_hidden = grad_output @ up
        gradients = self._compute_lora_gradients(grad_output, grad_lora_hidden, *saved)
        if has_separate_adapter_input:
            return weight.backward(grad_output), grad_lora_hidden @ down, *gradients
        return weight.backward(grad_output, grad_lora_hidden @ down), None, *gradients

    def _compute_lora_gradients(
        self,
        grad_output: Tensor,
        grad_lora_hidden: Tensor,
        adapter_input: Tensor,
        lora_hidden: Tensor,
    ) -> Sequence[Tensor | None]:
        adapter_count = len(self.adapters)
        if not self.accumulates_in_place:
            grad_downs = (
                (grad_lora_hidden.T @ adapter_input).float().split(self.rank)[:adapter_count]
            )
            grad_up = (lora_hidden.T @ grad_output).T.float().mul_(self.scaling)
            return *grad_downs, *(grad_up[block] for block in self._get_blocks())
        parameters = self.get_trainable_parameters()
        grad_down = get_concatenated_gradient(parameters[:adapter_count])
        accumulate_matmul(grad_down, grad_lora_hidden[:, : len(grad_down)].T, adapter_input)
        for up, (rows, rank_slice) in zip(
            parameters[adapter_count:], self._get_blocks(), strict=True
        ):
            assert up.grad is not None
            accumulate_matmul(
                up.grad, grad_output[:, rows].T, lora_hidden[:, rank_slice], self.scaling
            )
        return [None] * len(parameters)


class ExtendedLoRAProjection(LoRAProjection):
    """Holds `[[weight, up], [down, 0]]` as one matrix, for inputs with row padding.

    `[x, x @ down.T] @ [weight, up].T` is the complete output, and likewise in the backward pass.
    So the adapters' update is never materialized at the layer's full width.
    """

    def _get_total_rank(self) -> int:
        return round_up(super()._get_total_rank(), 8)  # cuBLAS needs 16-byte multiples.

    def _create_weight(self) -> PreparedWeight:
        output_width, input_width = sum(self.output_widths), self._get_input_width()
        rank = self._get_total_rank()
        shape = output_width + rank, input_width + round_up(rank, 64)
        self.extended_weight = torch.zeros(shape, dtype=self.dtype, device=self.placement.device)
        self.forward_weight = self.extended_weight[:output_width, : input_width + rank]
        self.backward_weight = self.extended_weight[:, :input_width]
        weight = self.extended_weight[:output_width, :input_width]
        self._read_weights(weight)
        return prepare_weight(weight, should_pack=False)

    def _allocate_lora_weights(self) -> LoRAWeights:
        down = self.backward_weight[sum(self.output_widths) :]
        return LoRAWeights(down, self.forward_weight[:, down.shape[1] :])

    def forward(self, x: Tensor, adapter_input: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        if not has_row_padding(x, self.placement.row_padding):
            return super().forward(x, adapter_input)
        assert self.lora_weights
        down = self.lora_weights.down
        extended_x = extend_rows(x, len(down))
        lora_hidden = torch.mm(adapter_input, down.T, out=extended_x[:, x.shape[1] :])
        output = functional.linear(extended_x, self.forward_weight, self.get_working_copies().bias)
        # After dropout, a view of the padding would be the only reference to `x`'s storage.
        return output, (adapter_input, lora_hidden if adapter_input is x else lora_hidden.clone())

    def backward(
        self, grad_output: Tensor, has_separate_adapter_input: bool, *saved: Tensor
    ) -> tuple[Tensor | None, ...]:
        if has_separate_adapter_input or not has_row_padding(
            grad_output, self.placement.row_padding
        ):
            return super().backward(grad_output, has_separate_adapter_input, *saved)
        assert self.lora_weights
        up = self.lora_weights.up
        extended_grad_output = extend_rows(grad_output, up.shape[1])
        grad_lora_hidden = torch.mm(
            grad_output, up, out=extended_grad_output[:, grad_output.shape[1] :]
        )
        gradients = self._compute_lora_gradients(grad_output, grad_lora_hidden, *saved)
        return extended_grad_output @ self.backward_weight, None, *gradients


class Int8Projection(LoRAProjection):
    """LoRA on int8 matmuls. Evaluation dequantizes the weights instead, as the export does."""

    def _create_weight(self) -> Int8Weight:
        codes = [layer.format.view_codes(layer.codes) for layer in self.base_layers]
        scales = torch.cat([layer.scales[:, 0] for layer in self.base_layers])
        return Int8Weight(torch.cat(codes) if len(codes) > 1 else codes[0], scales)

    def _apply(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self.uses_training_kernels:
            return super()._apply(x)
        return LoRAProjection(self.modules, self.placement, inert_bias_mask=self.inert_bias_mask)(x)

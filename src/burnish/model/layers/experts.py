"""The routed experts of a mixture of experts, with their adapters, as one autograd function.

It saves only the first matmul's output. An adapter runs as two more matmuls on its expert's rows,
so its full update never exists.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from burnish.kernels.backend import Backend
from burnish.kernels.portable.expert_groups import ExpertGroup
from burnish.model.expert_weights import (
    EXPERT_WEIGHT_NAMES,
    find_expert_adapter,
    get_base_module,
    get_lora_factors,
    orient_experts,
    read_expert_weights,
)

ALIGNMENT = 8  # Grouped matmuls need widths that are multiples of 16 bytes.


class _ExpertLinear:
    """One of the two fused weights, for one forward pass and its backward pass."""

    def __init__(self, module: Any, name: str, dtype: torch.dtype) -> None:
        self.base, self.name, self.dtype = get_base_module(module), name, dtype
        adapter = find_expert_adapter(module, name)
        self.adapter: Any = None if adapter is None or adapter.disable_adapters else adapter
        self.is_trained = getattr(self.base, name).requires_grad

    def get_trainable_tensors(self) -> list[Tensor]:
        """Differentiable views of the parameters, each [experts, out, in]."""
        if self.adapter:
            return [*get_lora_factors(self.adapter)]
        return [orient_experts(self.base, getattr(self.base, self.name))] if self.is_trained else []

    def create_lora_copies(self) -> list[Tensor]:
        """A, and the scaled B, in the matmuls' dtype and with an aligned rank."""
        if not self.adapter:
            return []
        down, up = get_lora_factors(self.adapter)
        padding = -down.shape[1] % ALIGNMENT
        up = functional.pad((up * self.adapter.scaling["default"]).to(self.dtype), (0, padding))
        return [functional.pad(down.to(self.dtype), (0, 0, 0, padding)), up.contiguous()]

    def forward(self, group: ExpertGroup, x: Tensor, lora_copies: list[Tensor]) -> Tensor:
        update = None
        if lora_copies:
            down, up = (factor[group.experts] for factor in lora_copies)
            update = group.apply_linear(group.apply_linear(x, down), up)
        return group.apply_linear(x, self._read_weight(group), update)

    def backward(
        self,
        group: ExpertGroup,
        grad_output: Tensor,
        x: Tensor,
        lora_copies: list[Tensor],
        gradients: list[Tensor],
    ) -> Tensor:
        """Returns the gradient of `x`, and writes the group's part of `gradients`."""
        update = None
        if lora_copies:
            down, up = (factor[group.experts] for factor in lora_copies)
            grad_hidden, hidden = (
                group.apply_linear(grad_output, up.mT),
                group.apply_linear(x, down),
            )
            update, rank = group.apply_linear(grad_hidden, down.mT), gradients[0].shape[1]
            grad_up = group.compute_weight_gradient(grad_output, hidden)[..., :rank]
            gradients[0][group.experts] = group.compute_weight_gradient(grad_hidden, x)[:, :rank]
            gradients[1][group.experts] = grad_up * self.adapter.scaling["default"]
        elif gradients:
            gradients[0][group.experts] = group.compute_weight_gradient(grad_output, x)
        return group.apply_linear(grad_output, self._read_weight(group).mT, update)

    def _read_weight(self, group: ExpertGroup) -> Tensor:
        return read_expert_weights(self.base, self.name, group.experts, self.dtype)


class Experts:
    """It has the signature of the Hugging Face module's `forward`."""

    def __init__(self, module: Any, backend: Backend) -> None:
        self.module, self.base, self.backend = module, get_base_module(module), backend
        self.activate: Callable[[Tensor], Tensor] = self.base._apply_gate
        if "activation" in backend.kernels and hasattr(self.base, "act_fn"):
            apply_activation = backend.functions.apply_activation
            self.activate = partial(apply_activation, activation=self.base.act_fn, is_gated=True)

    def __call__(self, hidden: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """From `hidden` [tokens, hidden] and two [tokens, k] tensors, to the weighted sum."""
        dtype, expert_count = self.backend.dtype, len(self.base.down_proj)
        up, down = (_ExpertLinear(self.module, name, dtype) for name in EXPERT_WEIGHT_NAMES)
        groups = self.backend.group_by_expert(expert_ids, expert_count)
        up_bias = self.base.gate_up_proj_bias if self.base.has_bias else None
        parameters = up.get_trainable_tensors() + down.get_trainable_tensors()
        computation = groups, up, self.activate, down
        output = _ExpertsFunction.apply(
            computation, hidden.to(dtype), routing_weights, up_bias, *parameters
        )
        if self.base.has_bias:
            weights = hidden.new_zeros((len(hidden), expert_count), dtype=dtype)
            weights = weights.scatter(1, expert_ids, routing_weights.to(dtype))
            output = output.addmm(weights, self.base.down_proj_bias.to(dtype))
        return output


_Computation = tuple[
    Sequence[ExpertGroup], _ExpertLinear, Callable[[Tensor], Tensor], _ExpertLinear
]


class _ExpertsFunction(torch.autograd.Function):
    """The routing weights scale the activations, which are narrower than the outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        computation: _Computation,
        hidden: Tensor,
        routing_weights: Tensor,
        up_bias: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        groups, up, activate, down = ctx.computation = computation
        up_copies, down_copies = up.create_lora_copies(), down.create_lora_copies()
        slot_weights = _pad_routing_weights(routing_weights, hidden.dtype)
        output, preactivations = torch.zeros_like(hidden, dtype=torch.float32), []
        for group in groups:
            preactivation = up.forward(
                group, hidden.index_select(0, group.token_indices), up_copies
            )
            if up_bias is not None:
                preactivation += group.select_bias(up_bias)
            activation = activate(preactivation) * slot_weights[group.slots]
            group.scatter_add_by_token(output, down.forward(group, activation, down_copies))
            if any(ctx.needs_input_grad):
                preactivations.append(preactivation)
        ctx.bias_shape = None if up_bias is None or not up_bias.requires_grad else up_bias.shape
        ctx.save_for_backward(hidden, routing_weights, *preactivations)
        return output.to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (groups, up, activate, down), dtype = ctx.computation, grad_output.dtype
        hidden, routing_weights, *preactivations = ctx.saved_tensors
        up_copies, down_copies = up.create_lora_copies(), down.create_lora_copies()
        up_gradients, down_gradients = (
            [x.new_zeros(x.shape) for x in linear.get_trainable_tensors()] for linear in (up, down)
        )
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_bias = ctx.bias_shape and grad_hidden.new_zeros(ctx.bias_shape)
        slot_weights = _pad_routing_weights(routing_weights, dtype)
        grad_slot_weights = torch.zeros_like(slot_weights[:, 0], dtype=torch.float32)
        for group, preactivation in zip(groups, preactivations, strict=True):
            with torch.enable_grad():
                activation = activate(preactivation := preactivation.detach().requires_grad_())
            weights, rows = (
                slot_weights[group.slots],
                grad_output.index_select(0, group.token_indices),
            )
            grad = down.backward(group, rows, activation * weights, down_copies, down_gradients)
            grad_slot_weights[group.slots] = (grad * activation).sum(1, dtype=torch.float32)
            (grad,) = torch.autograd.grad(activation, preactivation, grad.mul_(weights))
            if grad_bias is not None:
                ones = grad.new_ones(len(grad), ALIGNMENT)
                grad_bias[group.experts] = group.compute_weight_gradient(grad, ones)[..., 0]
            rows = hidden.index_select(0, group.token_indices)
            group.scatter_add_by_token(
                grad_hidden, up.backward(group, grad, rows, up_copies, up_gradients)
            )
        grad_weights = grad_slot_weights[:-1].view_as(routing_weights)
        return None, grad_hidden.to(dtype), grad_weights, grad_bias, *up_gradients, *down_gradients


def _pad_routing_weights(routing_weights: Tensor, dtype: torch.dtype) -> Tensor:
    """[slots + 1, 1]. The last one is the zero weight of the groups' rows of padding."""
    return functional.pad(routing_weights.flatten(), (0, 1)).to(dtype)[:, None]

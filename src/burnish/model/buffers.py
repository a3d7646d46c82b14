"""Trainable parameters and their gradients as views of flat tensors.

Zeroing, clipping, the update and the all-reduce then need a few kernels in total, not per tensor.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.linear_layers import get_decoder_layers


@dataclass(frozen=True)
class FlatBuffers:
    layers: list[list[Tensor]]  # Each decoder layer's trainable parameters, last layer first.
    others: list[Tensor]  # Parameters outside the decoder layers. They come last in the buffers.
    gradients: Tensor
    values: nn.Parameter | None  # The flat parameters. None unless all are matrices, as in LoRA.

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for layer in self.layers for parameter in layer] + self.others


def split_flat_tensor(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return views of `flat` in the shapes of `parameters`."""
    chunks = flat.split([parameter.numel() for parameter in parameters])
    return [
        chunk.view(parameter.shape) for chunk, parameter in zip(chunks, parameters, strict=True)
    ]


def allocate_buffers(
    model: Any, is_sharded: bool, groups: Iterable[Sequence[Tensor]] = ()
) -> FlatBuffers | None:
    """Allocate a zero gradient for every trainable parameter, contiguous within each of `groups`.

    Every rank then updates the same parameters, including those that its batch does not use. If
    `is_sharded`, parameters keep separate tensors, as FSDP requires, and the result is None.
    """
    unassigned: dict[Tensor, None] = {
        parameter: None for parameter in model.parameters() if parameter.requires_grad
    }
    if is_sharded or not unassigned:
        for parameter in unassigned:
            parameter.grad = torch.zeros_like(parameter)
        return None
    group_by_parameter = {parameter: group for group in groups for parameter in group}

    def pop_parameters(module: nn.Module) -> list[Tensor]:
        members = (
            member
            for parameter in module.parameters()
            for member in group_by_parameter.get(parameter, [parameter])
        )
        popped = [parameter for parameter in dict.fromkeys(members) if parameter in unassigned]
        for parameter in popped:
            del unassigned[parameter]
        return popped

    layers = [pop_parameters(layer) for layer in reversed(get_decoder_layers(model))]
    other_parameters = pop_parameters(model)
    parameters = [parameter for layer in layers for parameter in layer] + other_parameters
    gradients = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    values = None
    if all(parameter.ndim > 1 for parameter in parameters):  # All have the same weight decay.
        values = nn.Parameter(torch.cat([parameter.detach().flatten() for parameter in parameters]))
        values.grad = gradients
        views = split_flat_tensor(values.data, parameters)
        for parameter, view in zip(parameters, views, strict=True):
            parameter.data = view
    for parameter, view in zip(parameters, split_flat_tensor(gradients, parameters), strict=True):
        parameter.grad = view
    return FlatBuffers(layers, other_parameters, gradients, values)


def get_concatenated_gradient(parameters: Sequence[Tensor]) -> Tensor:
    """Return the gradients of one of `allocate_buffers`' groups as one view, without a copy."""
    first_grad, last_grad = parameters[0].grad, parameters[-1].grad
    assert first_grad is not None and last_grad is not None
    element_count = last_grad.storage_offset() + last_grad.numel() - first_grad.storage_offset()
    assert element_count == sum(parameter.numel() for parameter in parameters)
    shape = element_count // first_grad.stride(0), *first_grad.shape[1:]
    return first_grad.as_strided(shape, first_grad.stride())

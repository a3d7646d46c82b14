"""FSDP2: each rank holds a shard of every parameter, and gathers one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PreTrainedModel

from burnish.data.packing import MicroBatches
from burnish.data.sample import Sample
from burnish.model.linear_layers import get_decoder_layers
from burnish.model.runner import ModelRunner
from burnish.parallel.step_loss import PADDING_BATCH, StepLoss
from burnish.parallel.strategy import MicroBatchLosses, ParallelStrategy
from burnish.planning.inputs import ParallelDims


def create_shard_function(
    dims: ParallelDims, device: torch.device, gather_dtype: torch.dtype | None
) -> Callable[[nn.Module], None]:
    """Layers are gathered in `gather_dtype`, if given. Gradients are reduced in fp32."""
    sizes = {"replicate": dims.replica_count} if dims.replica_count > 1 else {}
    sizes["shard"] = dims.partition_count
    mesh = init_device_mesh(device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    def shard_module(module: nn.Module) -> None:
        for layer in module.modules():  # torch 2.11 cannot shard integer parameters.
            for name, codes in [*layer.named_parameters(recurse=False)]:
                if name.endswith("codes") and not codes.is_floating_point():
                    setattr(layer, name, nn.Parameter(codes.view(torch.float8_e4m3fn), False))
        # The head's weight needs fp32 until its mean is subtracted.
        if gather_dtype is None or isinstance(module, PreTrainedModel):
            fully_shard(module, mesh=mesh)
            return
        policy = MixedPrecisionPolicy(gather_dtype, torch.float32, cast_forward_inputs=False)
        fully_shard(module, mesh=mesh, mp_policy=policy)
        for norm in module.modules():
            if type(norm) is nn.LayerNorm:
                norm.forward = partial(_apply_layer_norm, norm)  # type: ignore[method-assign]

    return shard_module


def _apply_layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """torch's kernel takes no 16-bit parameters with an fp32 input."""
    weight, bias = (None if p is None else p.to(x.dtype) for p in (norm.weight, norm.bias))
    return functional.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


class FSDPStrategy(ParallelStrategy):
    can_retry = False

    def _initialize_communication(self) -> None:
        model = self.runner.model
        layers = [layer for layer in get_decoder_layers(model) if isinstance(layer, FSDPModule)]
        for layer, next_layer in pairwise(layers):  # The backward pass prefetches by default.
            layer.set_modules_to_forward_prefetch([next_layer])
        model.reshard()
        self.sharded_parameters: dict[str, Any] = dict(model.named_parameters())
        self.score_samples([*PADDING_BATCH])  # FSDP allocates its shards in the first forward pass.
        # The optimizer gets plain tensors that share the shards' memory.
        self.trainable_parameters = {}
        for name, parameter in self.sharded_parameters.items():
            if parameter.requires_grad:
                self.trainable_parameters[name] = nn.Parameter(parameter.detach().to_local())
                self.trainable_parameters[name].grad = parameter.grad.to_local()

    def get_owned_gradients(self) -> list[Tensor]:
        is_in_first_replica = self.dist_context.rank < self.plan.dims.partition_count
        return self._get_gradients() if is_in_first_replica else []

    def get_global_tensor(self, name: str, local_tensor: Tensor) -> Tensor:
        if local_tensor.ndim == 0:
            return local_tensor
        parameter = self.sharded_parameters[name]
        return DTensor.from_local(
            local_tensor,
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )

    def _get_local_batches(self, samples: Sequence[Sample]) -> MicroBatches:
        all_batches = self._split_among_ranks(samples)
        batches = all_batches[self.dp_rank]
        return batches + [PADDING_BATCH] * (max(map(len, all_batches)) - len(batches))

    def _run_micro_batches(
        self, batches: MicroBatches, step_loss: StepLoss, is_stop_requested: Callable[[], bool]
    ) -> Iterator[MicroBatchLosses]:
        # FSDP averages the ranks' gradients, and a step's gradient is their sum.
        step_loss = replace(step_loss, scale=step_loss.scale * self.dp_size)
        for batch in batches:
            yield batch, self._run_forward_backward(batch, step_loss) / self.dp_size

    def score_samples(
        self, samples: Sequence[Sample], teacher: ModelRunner | None = None
    ) -> list[np.ndarray]:
        logprobs = super().score_samples(samples, teacher)
        self.runner.model.reshard()  # The root's parameters stay gathered until a backward pass.
        return logprobs

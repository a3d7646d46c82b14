"""The fast path: Burnish's layers on a Hugging Face model's own parameters, in packed batches."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.packing import MicroBatches, PackedBatch, pad_packed_batch, split_evenly
from burnish.data.sample import Sample, get_sequences
from burnish.data.shared_prefixes import (
    PrefixGroup,
    count_distinct_tokens,
    merge_equal_targets,
    pack_sequences,
    split_by_shared_prefix,
)
from burnish.kernels.backend import select_backend
from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.fused import FusedFunctions
from burnish.kernels.portable.indexing import select_rows
from burnish.kernels.portable.kl_divergence import SoftTargets
from burnish.kernels.portable.linear import ROW_MULTIPLE
from burnish.model.adapters import disable_adapters
from burnish.model.buffers import allocate_buffers
from burnish.model.decoder_stack import AttentionWrappers, DecoderStack
from burnish.model.families import create_model_spec
from burnish.model.families.base import ModelSpec, has_balancing_loss
from burnish.model.layers.base import SharedTensors
from burnish.model.output_head import OutputHead
from burnish.model.placement import Placement
from burnish.model.prefix_cache import PrefixCache, attend_with_prefix
from burnish.model.projection import plan_refresh, replace_forward
from burnish.model.runner import ModelOutput, split_for_rope


def can_share_prefixes(config: Any, spec: ModelSpec, kernels: KernelConfig) -> bool:
    # Flash attention has no shared prefixes, but beats tiled attention with them.
    if "flash_attention" in kernels and "tree_attention" not in kernels:
        return False
    if has_balancing_loss(config):  # It counts each token of each sequence.
        return False
    return all(layer.mixer.supports_shared_prefix for layer in spec.layers)


class FastRunner:
    """It modifies `model`: `forward` methods are replaced, and frozen weights may be released."""

    def __init__(self, model: Any, placement: Placement, functions: FusedFunctions) -> None:
        self.model, self.placement = model, placement
        self.dtype, self.device = placement.dtype, placement.device
        self.backend = select_backend(
            self.device, self.dtype, placement.kernels, functions, placement.row_padding
        )
        self.spec = create_model_spec(model)
        if placement.stage_layers:
            self._release_other_stages(placement.stage_layers)
        self.stack = DecoderStack(self.spec, placement, self.backend)
        self.projections = [x for layer in self.stack.layers for x in layer.projections]
        placement.materialize_module(model)
        if not (placement.stage_layers and placement.stage_layers.start):
            layers = self.spec.embedding_projections
            self.projections += [replace_forward(layer, placement) for layer in layers]
        self.balances_experts = has_balancing_loss(model.config)
        self.shares_prefixes = can_share_prefixes(model.config, self.spec, placement.kernels)
        model.forward = self._forward  # The model's own hooks gather its sharded parameters.
        if self.backend.profile.uses_sparse_embeddings and not placement.shard_module:
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.sparse = module.weight.requires_grad
        groups = (projection.get_trainable_parameters() for projection in self.projections)
        self.buffers = allocate_buffers(model, bool(placement.shard_module), groups)
        self._refresh_projections = plan_refresh(self.projections, placement.kernels)
        self.head = OutputHead(model, placement, self.backend) if self.stack.is_last_stage else None
        self._prefix_caches: list[PrefixCache] = []

    def get_non_layer_parameters(self) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
        """The parameters that are used before the decoder layers, and those used after them."""
        model = self.model
        in_layers = {p for layer in self.spec.layers for p in layer.hf_layer.parameters()}
        after = {*self.spec.final_norm.parameters(), *model.get_output_embeddings().parameters()}
        before = {*model.parameters()} - in_layers - after
        return before | {*model.get_input_embeddings().parameters()}, after

    def _release_other_stages(self, stage_layers: range) -> None:
        before, after = self.get_non_layer_parameters()
        retained = {p for i in stage_layers for p in self.spec.layers[i].hf_layer.parameters()}
        if stage_layers.start == 0:
            retained |= before
        if stage_layers.stop == len(self.spec.layers):
            retained |= after
        for parameter in {*self.model.parameters()} - retained:
            parameter.requires_grad_(False).data = parameter.new_empty(0)

    def refresh_weights(self) -> None:
        self._refresh_projections()
        if self.head:
            self.head.refresh_weights()

    def disable_adapters(self) -> AbstractContextManager[None]:
        return disable_adapters(self.model)

    def split_batch(self, samples: Sequence[Sample], max_tokens: int) -> MicroBatches:
        self._prefix_caches = []  # A cancelled step may have left some.
        if not self.shares_prefixes:
            return split_for_rope(split_evenly, samples, max_tokens, self.model.config)
        # These three pair each forward pass with one backward pass, so they cannot cache a prefix.
        is_paired = self.placement.shard_module or self.placement.stage_layers or self.stack.graphs
        split = partial(split_by_shared_prefix, caches_prefixes=not is_paired)
        return split_for_rope(split, samples, max_tokens, self.model.config)

    def count_tokens(self, samples: Sequence[Sample]) -> int:
        if self.shares_prefixes:
            return count_distinct_tokens(samples)
        return sum(sample.token_count for sample in samples)

    def pack_batch(self, samples: Sequence[Sample]) -> PackedBatch:
        return pack_sequences(get_sequences(samples), self.shares_prefixes, self.balances_experts)

    def compute_logprobs(
        self,
        samples: Sequence[Sample],
        token_weights: Tensor | None = None,
        checkpointed_layer_count: int = 0,
        soft_targets: SoftTargets | None = None,
    ) -> ModelOutput:
        batch, prefix_length, wrappers = self._prepare_batch(samples, checkpointed_layer_count)
        target_indices = None
        if token_weights is None and soft_targets is None:
            batch, target_indices = merge_equal_targets(batch)
        shared_tensors = SharedTensors(self.balances_experts and torch.is_grad_enabled())
        arguments = checkpointed_layer_count, None, prefix_length, wrappers, shared_tensors
        logprobs = self.model(batch, token_weights, soft_targets, *arguments)
        if target_indices is not None:
            logprobs = select_rows(logprobs, copy_to_device(target_indices, self.device))
        if not shared_tensors.records_routing:
            return ModelOutput(logprobs)
        token_count = self.count_tokens(samples)
        router_logits = [x[:token_count] for x in shared_tensors.router_logits.values()]
        top_k = next(iter(shared_tensors.router_logits)).top_k
        return ModelOutput(logprobs, self._compute_balancing_loss(router_logits, top_k))

    def compute_head_inputs(self, samples: Sequence[Sample]) -> Tensor:
        batch, prefix_length, wrappers = self._prepare_batch(samples, 0)
        return self.stack.forward(batch, prefix_length=prefix_length, wrappers=wrappers)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        return self.head.compute_logits(hidden)

    def _prepare_batch(
        self, samples: Sequence[Sample], checkpointed_layer_count: int
    ) -> tuple[PackedBatch, int, AttentionWrappers]:
        """Also returns the length of the cached prefix, and the functions that attend to it."""
        batch, prefix_length = self.pack_batch(samples), 0
        wrappers: AttentionWrappers = ()
        if isinstance(samples, PrefixGroup):
            prefix_length = samples.prefix_length
            wrappers = self._use_prefix_caches(samples, batch, checkpointed_layer_count)
        if self.backend.profile.pads_rows:
            batch = pad_packed_batch(batch, (prefix_length - len(batch.token_ids)) % ROW_MULTIPLE)
        return batch, prefix_length, wrappers

    def _compute_balancing_loss(self, router_logits: list[Tensor], top_k: int) -> Tensor:
        """By the function in the model's own module, and times its coefficient."""
        module = sys.modules[type(self.spec.final_norm).__module__]
        loss = module.load_balancing_loss_func((*router_logits,), router_logits[0].shape[1], top_k)
        return self.model.config.get_text_config().router_aux_loss_coef * loss

    def _use_prefix_caches(
        self, group: PrefixGroup, batch: PackedBatch, checkpointed_layer_count: int
    ) -> AttentionWrappers:
        """For the first of a prefix's micro-batches, this also computes the prefix."""
        caches, length = self._prefix_caches, group.prefix_length
        if not caches:
            caches = [PrefixCache() for _ in self.stack.layers]
            unused = np.arange(2)  # The last layer needs some output rows.
            prefix = PackedBatch(
                batch.token_ids[:length], np.arange(length), np.full(length, length), unused, unused
            )
            recorders = [cache.record_kv for cache in caches]
            self.stack.forward(prefix, checkpointed_layer_count, wrappers=recorders)
        self._prefix_caches = [] if group.is_last else caches
        prefix_kvs = (x.attach_gradients() if group.is_last else x.detached_kv for x in caches)
        return [partial(attend_with_prefix, prefix_kv) for prefix_kv in prefix_kvs]

    def _forward(
        self,
        batch: PackedBatch,
        token_weights: Tensor | None,
        soft_targets: SoftTargets | None,
        *arguments: Any,
    ) -> Tensor:
        """The log-probabilities; in a pipeline stage but the last, the residual.

        `arguments` are those of `DecoderStack.forward`.
        """
        hidden = self.stack.forward(batch, *arguments)
        if not self.head:
            return hidden
        targets = soft_targets or copy_to_device(batch.target_ids, self.device)
        return self.head.compute_logprobs(hidden, targets, token_weights)

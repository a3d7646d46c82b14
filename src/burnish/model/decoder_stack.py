"""From a packed batch to hidden states: the embedding, the decoder layers and the final norm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from burnish.data.packing import PackedBatch, pad_packed_batch
from burnish.kernels.backend import Backend
from burnish.kernels.cuda.graphs import GraphedFunction, round_row_count
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.attention import AttentionConfig, AttentionFunction
from burnish.kernels.portable.delta_net.inputs import RecurrencePlan
from burnish.kernels.portable.dropout import FastDropoutMode
from burnish.kernels.portable.fused import add_residual
from burnish.kernels.portable.indexing import select_rows
from burnish.model.families.base import ModelSpec
from burnish.model.layers.base import MixerInputs, SharedTensors
from burnish.model.layers.decoder import DecoderLayer
from burnish.model.placement import Placement

# For each layer, a function that takes its attention function, q, k and v.
AttentionWrappers = Sequence[Callable[..., Tensor]]


class DecoderStack:
    """All layers of a model, or those of one pipeline stage."""

    def __init__(self, spec: ModelSpec, placement: Placement, backend: Backend) -> None:
        self.spec, self.backend = spec, backend
        indices = placement.stage_layers or range(len(spec.layers))
        self.is_last_stage = indices.stop == len(spec.layers)
        self.layers = [DecoderLayer(spec.layers[index], placement, backend) for index in indices]
        # What crosses a boundary between pipeline stages, beside the residual.
        self.input_widths = spec.get_stage_input_widths(indices.start)
        self.output_widths = spec.get_stage_input_widths(indices.stop)
        self.graphs: GraphedFunction | None = None

    @property
    def is_training(self) -> bool:
        return self.spec.final_norm.training

    def enable_graphs(self, max_token_count: int) -> None:
        self.graphs = GraphedFunction(self._run_graphed_layers, max_token_count)

    def forward(
        self,
        batch: PackedBatch,
        checkpointed_layer_count: int = 0,
        stage_input: Tensor | None = None,
        prefix_length: int = 0,
        wrappers: AttentionWrappers = (),
        shared_tensors: SharedTensors | None = None,
    ) -> Tensor:
        """The normalized hidden states at `batch.loss_indices`.

        A pipeline stage but the first takes the residual and the shared activations side by side,
        and one but the last returns them. The first `prefix_length` tokens are not computed:
        `wrappers` supply their keys and values.
        """
        fits_graph = self.graphs and len(batch.token_ids) <= self.graphs.max_row_count
        if fits_graph and torch.is_grad_enabled() and not checkpointed_layer_count:
            return self._replay_graph(batch)
        attention_functions = self._plan_attention(
            partial(self.backend.plan_attention, batch, prefix_length=prefix_length)
        )
        token_ids, positions, loss_indices = (
            copy_to_device(array, self.backend.device)
            for array in (
                batch.token_ids[prefix_length:],
                batch.positions[prefix_length:],
                batch.loss_indices - prefix_length,
            )
        )
        if wrappers:
            attention_functions = [*map(partial, wrappers, attention_functions)]
        shared_tensors = shared_tensors or SharedTensors()
        residual = self._read_inputs(token_ids, positions, stage_input, shared_tensors)
        selects_early = self.is_last_stage and not shared_tensors.records_routing
        hidden = self._run_layers(
            residual,
            self._compute_rotations(residual, positions),
            attention_functions,
            shared_tensors,
            loss_indices if selects_early else None,
            checkpointed_layer_count,
            None if all(attention_functions) else self.backend.plan_recurrence(batch),
        )
        if self.is_last_stage:
            return hidden if selects_early else select_rows(hidden, loss_indices)
        activations = [shared_tensors.activations[key] for key in self.output_widths]
        return torch.cat([hidden, *activations], 1)

    def _read_inputs(
        self,
        token_ids: Tensor,
        positions: Tensor,
        stage_input: Tensor | None,
        shared_tensors: SharedTensors,
    ) -> Tensor:
        """Returns the first layer's residual, and fills `shared_tensors`."""
        if stage_input is None:
            residual = self._embed(token_ids, positions)
            if self.spec.embed_shared:
                shared_tensors.activations |= self.spec.embed_shared(token_ids, residual)
            return residual
        widths = [*self.input_widths.values()]
        residual, *activations = stage_input.split([stage_input.shape[1] - sum(widths), *widths], 1)
        shared_tensors.activations |= zip(self.input_widths, activations, strict=True)
        return residual.contiguous()

    def _replay_graph(self, batch: PackedBatch) -> Tensor:
        """The embedding and the head are outside the graph, so its only size is the token count."""
        assert self.graphs
        token_count = len(batch.token_ids)
        batch = pad_packed_batch(batch, round_row_count(token_count) - token_count)
        arrays = batch.token_ids, batch.positions, batch.ends, batch.loss_indices
        joined = copy_to_device(np.concatenate(arrays), self.backend.device)
        token_ids, positions, ends, loss_indices = joined.split([*map(len, arrays)])
        residual = self._embed(token_ids, positions)
        rotations = self._compute_rotations(residual, positions)
        return select_rows(self.graphs(residual, ends, positions, *rotations), loss_indices)

    def _run_graphed_layers(
        self, residual: Tensor, ends: Tensor, positions: Tensor, *rotations: Tensor
    ) -> Tensor:
        plan = partial(self.backend.plan_tree_attention, ends, positions)
        return self._run_layers(residual, rotations, self._plan_attention(plan), SharedTensors())

    def _plan_attention(
        self, plan: Callable[[AttentionConfig, int], AttentionFunction]
    ) -> list[AttentionFunction | None]:
        """Each layer's attention function, if it has one. Layers with equal settings share one."""

        @cache
        def plan_once(config: AttentionConfig, head_dim: int) -> AttentionFunction:
            return plan(config if self.is_training else replace(config, dropout=0.0), head_dim)

        specs = (layer.spec.attention for layer in self.layers)
        return [plan_once(spec.config, spec.heads.head_dim) if spec else None for spec in specs]

    def _embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        with FastDropoutMode():
            residual = self.spec.embed(token_ids, positions).float()
        # The first layer's inputs then resemble the others', so each function compiles once.
        return residual.requires_grad_(torch.is_grad_enabled())

    def _compute_rotations(self, residual: Tensor, positions: Tensor) -> list[Tensor]:
        """The cosines and then the sines, for each of the rotary embeddings in turn."""
        return [
            table[0, :, None].chunk(2, dim=2)[0].contiguous()
            for rotary_embedding in self.spec.rotary_embeddings.values()
            for table in rotary_embedding(residual, positions[None])
        ]

    def _run_layers(
        self,
        residual: Tensor,
        rotations: Sequence[Tensor],
        attention_functions: Sequence[AttentionFunction | None],
        shared_tensors: SharedTensors,
        output_indices: Tensor | None = None,
        checkpointed_layer_count: int = 0,
        recurrence: RecurrencePlan | None = None,
    ) -> Tensor:
        pairs = zip(rotations[::2], rotations[1::2], strict=True)
        rotation_by_key = dict(zip(self.spec.rotary_embeddings, pairs, strict=True))
        output = torch.zeros_like(
            residual, dtype=self.backend.dtype, requires_grad=residual.requires_grad
        )
        output_norm, is_training = None, self.is_training
        for index, layer in enumerate(self.layers):
            attention = layer.spec.attention
            inputs = MixerInputs(
                attention_functions[index],
                rotation_by_key.get(attention.rotary_key or "") if attention else None,
                output_indices if layer is self.layers[-1] else None,
                recurrence,
                shared_tensors,
            )
            residual, output = layer.spec.hf_layer(
                index < checkpointed_layer_count, residual, output, output_norm, inputs, is_training
            )
            output_norm = layer.last_output_norm
        if not self.is_last_stage:
            return add_residual(residual, output, output_norm)
        add_and_normalize = self.backend.functions.add_and_normalize
        hidden = add_and_normalize(residual, output, output_norm, self.spec.final_norm)[1]
        return hidden if self.spec.logit_scale == 1 else hidden * self.spec.logit_scale

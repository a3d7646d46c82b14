"""Pipeline parallelism: each rank holds some of the layers, and micro-batches follow 1F1B."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

from burnish.data.packing import MicroBatches
from burnish.data.sample import Sample
from burnish.model.fast_runner import FastRunner
from burnish.model.runner import ModelOutput, ModelRunner
from burnish.parallel.ddp import GradientReducer
from burnish.parallel.step_loss import PADDING_BATCH, StepLoss
from burnish.parallel.strategy import MicroBatchLosses, ParallelStrategy
from burnish.planning.memory_estimate import MAX_MICRO_BATCHES_PER_STAGE


class PipelineStrategy(ParallelStrategy):
    runner: FastRunner
    can_retry = False

    def _initialize_communication(self) -> GradientReducer | None:
        dims = self.plan.dims
        self.dp_size, self.stage_count = dims.replica_count, dims.partition_count
        self.dp_rank, self.stage = divmod(self.dist_context.rank, self.stage_count)
        self.is_first_stage, self.is_last_stage = self.stage == 0, self.runner.stack.is_last_stage
        hidden_size, stack = (
            self.runner.model.config.get_text_config().hidden_size,
            self.runner.stack,
        )
        self.input_width = hidden_size + sum(stack.input_widths.values())
        self.output_width = hidden_size + sum(stack.output_widths.values())
        ranks = torch.arange(self.dist_context.world_size).view(self.dp_size, self.stage_count)
        self.pipeline_group, self.embedding_group, dp_group = (
            distributed.new_subgroups_by_enumeration(groups.tolist())[0]
            for groups in (ranks, ranks[:, [0, -1]], ranks.T)
        )
        tied = set.intersection(*self.runner.get_non_layer_parameters())
        self.tied_parameters = [p for p in self.trainable_parameters.values() if p in tied]
        buffers = self.runner.buffers
        return GradientReducer(buffers, dp_group) if buffers and self.dp_size > 1 else None

    def get_owned_gradients(self) -> list[Tensor]:
        duplicates = set() if self.is_first_stage else set(self.tied_parameters)
        parameters = (p for p in self.trainable_parameters.values() if p not in duplicates)
        return [p.grad for p in parameters if p.grad is not None][self.dp_rank :: self.dp_size]

    def get_gradient_chunks(self) -> list[Tensor]:
        return self.get_owned_gradients()

    def _run_micro_batches(
        self, batches: MicroBatches, step_loss: StepLoss, is_stop_requested: Callable[[], bool]
    ) -> Iterator[MicroBatchLosses]:
        round_count = -(-len(batches) // (MAX_MICRO_BATCHES_PER_STAGE * self.stage_count))
        for round_index in range(round_count):
            round_batches = batches[round_index::round_count]
            round_batches += [PADDING_BATCH] * (self.stage_count - len(round_batches))
            yield from self._run_schedule(round_batches, step_loss)
            self.heap_trimmer.trim_if_needed()
        if self.gradient_reducer:
            self.gradient_reducer.finish_reduction()
        for parameter in self.tied_parameters:
            distributed.all_reduce(parameter.grad, group=self.embedding_group)

    def _run_schedule(self, batches: MicroBatches, step_loss: StepLoss) -> list[MicroBatchLosses]:
        """A schedule's shapes are fixed, so residuals are sent with rows that are not computed."""
        device, packed_batches = self.runner.device, [*map(self.runner.pack_batch, batches)]
        row_count = max(len(packed.token_ids) for packed in packed_batches)
        results: list[MicroBatchLosses] = []
        teacher = step_loss.teacher if self.is_last_stage else None
        pending = zip(batches, packed_batches, strict=True)

        def run_stage(stage_input: Tensor) -> Tensor:
            batch, packed = next(pending)
            residual = None if self.is_first_stage else stage_input[: len(packed.token_ids)]
            token_weights = step_loss.get_token_weights(batch)
            checkpointed_layer_count = self._count_checkpointed_layers(batch)
            soft_targets = self._run_teacher(teacher, batch)
            output = self.runner.model(
                packed, token_weights, soft_targets, checkpointed_layer_count, residual
            )
            if not self.is_last_stage:
                return functional.pad(output, (0, 0, 0, row_count - len(output)))
            losses = step_loss.compute_losses(batch, ModelOutput(output), token_weights)
            results.append((batch, losses.detach()))
            return losses[:, 0].sum(0, keepdim=True)

        # The schedule takes its shapes from example tensors, and splits `dummy` by micro-batch.
        stage_input, stage_output = (
            torch.empty((row_count, width), device=device, requires_grad=True)
            for width in (self.input_width, self.output_width)
        )
        loss = torch.empty(1, device=device, requires_grad=True)
        dummy = torch.empty(len(batches), device=device)
        stage = PipelineStage(
            _StageModule(run_stage),
            self.stage,
            self.stage_count,
            device,
            dummy[:1] if self.is_first_stage else stage_input,
            loss if self.is_last_stage else stage_output,
            group=self.pipeline_group,
        )
        schedule = Schedule1F1B(stage, len(batches), lambda loss, _: loss.sum(), scale_grads=False)
        inputs = [dummy] if self.is_first_stage else []
        schedule.step(*inputs, target=dummy if self.is_last_stage else None)
        return results

    def _score_micro_batch(
        self, batch: Sequence[Sample], teacher: ModelRunner | None
    ) -> Tensor | None:
        packed, residual, rank = self.runner.pack_batch(batch), None, self.dist_context.rank
        if not self.is_first_stage:
            shape = len(packed.token_ids), self.input_width
            residual = torch.empty(shape, device=self.runner.device)
            distributed.recv(residual, rank - 1, self.pipeline_group)
        soft_targets = self._run_teacher(teacher if self.is_last_stage else None, batch)
        output = self.runner.model(packed, None, soft_targets, 0, residual)
        if self.is_last_stage:
            return output
        distributed.send(output, rank + 1, self.pipeline_group)
        return None


class _StageModule(nn.Module):
    def __init__(self, forward: Any) -> None:
        super().__init__()
        self.forward = forward

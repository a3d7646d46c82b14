"""Data parallelism: a full copy of the model on each rank. The other strategies extend it."""

import gc
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.packing import MicroBatches, partition_samples
from burnish.data.sample import Sample
from burnish.kernels import memory
from burnish.kernels.cpu.heap import HeapTrimmer
from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.indexing import add_rows
from burnish.kernels.portable.kl_divergence import SoftTargets
from burnish.kernels.profiles import get_device_profile
from burnish.model.fast_runner import FastRunner
from burnish.model.linear_layers import get_decoder_layers
from burnish.model.runner import ModelRunner
from burnish.model.teacher import compute_soft_targets
from burnish.parallel.ddp import GradientReducer
from burnish.parallel.step_loss import PADDING_BATCH, StepLoss
from burnish.planning.planner import Plan
from burnish.utils import terminal
from burnish.utils.distributed import DistributedContext

MicroBatchLosses = tuple[Sequence[Sample], Tensor]  # With `StepLoss.compute_losses`, detached.


class StepOutOfMemoryError(MemoryError):
    """Some rank ran out of memory. The step can be retried with smaller micro-batches."""


class StepCancelledError(Exception):
    """A stop was requested, and the current step is abandoned."""


class ParallelStrategy:
    stage = 0
    can_retry = True  # After running out of memory, which must not interrupt a collective.

    def __init__(self, runner: ModelRunner, plan: Plan, dist_context: DistributedContext) -> None:
        self.runner, self.plan, self.dist_context = runner, plan, dist_context
        runner.model.eval()  # peft's modules start in training mode, whatever the model's is.
        self.trainable_parameters: dict[str, nn.Parameter] = {
            name: p for name, p in runner.model.named_parameters() if p.requires_grad
        }
        self.dp_size, self.dp_rank = dist_context.world_size, dist_context.rank
        max_tokens = max(plan.micro_batch_tokens, plan.max_length)
        self.heap_trimmer = HeapTrimmer(
            runner.device,
            get_decoder_layers(runner.model),
            plan.stage_estimates[0].working_bytes * max_tokens,
            plan.get_peak_bytes(dist_context.rank % len(plan.stage_layers)),
            plan.memory_limit,
        )
        self.gradient_reducer = self._initialize_communication()

    def _initialize_communication(self) -> GradientReducer | None:
        buffers = self.runner.buffers
        return GradientReducer(buffers, None) if buffers and self.dp_size > 1 else None

    def get_kernels(self) -> KernelConfig:
        """The GPU kernels that the next step will use."""
        if not isinstance(self.runner, FastRunner):
            return KernelConfig()
        kernels = self.runner.backend.kernels
        return kernels.exclude(() if self.runner.stack.graphs else ["cuda_graphs"])

    def get_owned_gradients(self) -> list[Tensor]:
        """This rank's gradients, such that each entry belongs to exactly one rank."""
        return self._get_gradients()[self.dp_rank :: self.dp_size]

    def get_gradient_chunks(self) -> list[Tensor]:
        """As `get_owned_gradients`, in fewer tensors."""
        if not self.runner.buffers:
            return self.get_owned_gradients()
        entries = self.runner.buffers.gradients.tensor_split(self.dp_size)[self.dp_rank]
        return [*entries.split(get_device_profile(self.runner.device).max_norm_entry_count)]

    def _get_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.trainable_parameters.values() if p.grad is not None]

    def zero_gradients(self) -> None:
        if self.runner.buffers:
            self.runner.buffers.gradients.zero_()
        elif gradients := self._get_gradients():
            torch._foreach_zero_(gradients)

    def get_global_tensor(self, name: str, local_tensor: Tensor) -> Tensor:
        """For a checkpoint. `local_tensor` is sharded like the parameter `name`."""
        return local_tensor

    def get_checkpoint_weights(self, includes_frozen: bool) -> dict[str, Tensor]:
        """The weights that this rank holds, by name."""
        weights, model = {}, self.runner.model
        if includes_frozen:
            parameter_names = dict(model.named_parameters()).keys()  # Tied ones are listed once.
            for name, tensor in model.state_dict(keep_vars=True).items():
                is_duplicate = isinstance(tensor, nn.Parameter) and name not in parameter_names
                if tensor.numel() and not is_duplicate:
                    weights[name] = tensor.detach()
        for name, parameter in self.trainable_parameters.items():
            weights[name] = self.get_global_tensor(name, parameter.detach())
        return weights

    def _split_among_ranks(self, samples: Sequence[Sample]) -> list[MicroBatches]:
        """The micro-batches of each data-parallel rank."""
        groups = [[*samples]]
        if self.dp_size > 1:
            groups = partition_samples(samples, self.dp_size, self.plan.estimate_cost)
        return [self.runner.split_batch(group, self.plan.micro_batch_tokens) for group in groups]

    def _get_local_batches(self, samples: Sequence[Sample]) -> MicroBatches:
        return self._split_among_ranks(samples)[self.dp_rank]

    def _count_checkpointed_layers(self, batch: Sequence[Sample]) -> int:
        return self.plan.get_checkpointed_layer_count(self.runner.count_tokens(batch), self.stage)

    def accumulate_gradients(
        self,
        samples: Sequence[Sample],
        step_loss: StepLoss,
        is_stop_requested: Callable[[], bool] = lambda: False,
    ) -> Tensor:
        """Add a step's gradient on every rank. Returns `StepLoss.compute_losses` of all samples."""
        sample_indices = {sample: index for index, sample in enumerate(samples)}
        column_count = 1 + step_loss.objective.statistic_count
        all_losses = torch.zeros((len(samples), column_count), device=self.runner.device)
        batches = self._get_local_batches(samples)
        for batch, losses in self._run_micro_batches(batches, step_loss, is_stop_requested):
            if batch is not PADDING_BATCH:
                indices = np.array([sample_indices[sample] for sample in batch])
                add_rows(all_losses, copy_to_device(indices, all_losses.device), losses)
        return self.dist_context.all_reduce_sum(all_losses)

    def _run_micro_batches(
        self, batches: MicroBatches, step_loss: StepLoss, is_stop_requested: Callable[[], bool]
    ) -> Iterator[MicroBatchLosses]:
        is_out_of_memory = False
        try:
            for batch in batches:
                if self.dist_context.world_size == 1 and is_stop_requested():
                    raise StepCancelledError
                if self.gradient_reducer and batch is batches[-1]:
                    self.gradient_reducer.start_reduction()
                yield batch, self._run_forward_backward(batch, step_loss)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
            is_out_of_memory = True
        if self.gradient_reducer:
            self.gradient_reducer.finish_reduction()
        if any(self.dist_context.reduce_flags(is_out_of_memory)):
            raise StepOutOfMemoryError

    def _run_forward_backward(self, batch: Sequence[Sample], step_loss: StepLoss) -> Tensor:
        token_weights = step_loss.get_token_weights(batch)
        checkpointed_layer_count = self._count_checkpointed_layers(batch)
        soft_targets = self._run_teacher(step_loss.teacher, batch)
        output = self.runner.compute_logprobs(
            batch, token_weights, checkpointed_layer_count, soft_targets
        )
        losses = step_loss.compute_losses(batch, output, token_weights)
        losses[:, 0].sum().backward()
        self.heap_trimmer.trim_if_needed()
        return losses.detach()

    def _run_teacher(
        self, teacher: ModelRunner | None, batch: Sequence[Sample]
    ) -> SoftTargets | None:
        if not teacher or batch is PADDING_BATCH:
            return None
        return compute_soft_targets(teacher, batch, self.plan.micro_batch_tokens)

    def reduce_micro_batch_size(self, step: int) -> None:
        """Prepare to retry `step` after a `StepOutOfMemoryError`."""
        self.zero_gradients()
        if isinstance(self.runner, FastRunner):
            self.runner.stack.graphs = None
        gc.collect()
        memory.release_memory()
        if not (smaller_plan := self.plan.halve_activations()):
            raise MemoryError
        self.plan = smaller_plan
        terminal.print_warning(
            f"Out of memory in step {step}. Retrying it with smaller micro-batches."
        )

    @torch.no_grad()
    def score_samples(
        self, samples: Sequence[Sample], teacher: ModelRunner | None = None
    ) -> list[np.ndarray]:
        """The log-probabilities of each sample's trained tokens, without dropout, on all ranks.

        With `teacher`, they are minus each token's KL(teacher, student).
        """
        if self.runner.model.training:
            self.runner.model.eval()
        local_results: dict[int, np.ndarray] | None = None
        try:
            local_results = self._score_local_batches(samples, teacher)
        except (RuntimeError, MemoryError) as error:
            if not (self.can_retry and memory.is_out_of_memory(error)):
                raise
        results: dict[int, np.ndarray] = {}
        for rank_results in self.dist_context.all_gather(local_results):
            if rank_results is None:
                raise StepOutOfMemoryError
            results |= rank_results
        return [results[index] for index in range(len(samples))]

    def _score_local_batches(
        self, samples: Sequence[Sample], teacher: ModelRunner | None
    ) -> dict[int, np.ndarray]:
        sample_indices = {sample: index for index, sample in enumerate(samples)}
        results: dict[int, np.ndarray] = {}
        for batch in self._get_local_batches(samples):
            logprobs = self._score_micro_batch(batch, teacher)
            if logprobs is not None and batch is not PADDING_BATCH:
                ends = np.cumsum([sample.trained_token_count for sample in batch])
                parts = np.split(logprobs.cpu().numpy(), ends[:-1])
                results |= zip(map(sample_indices.__getitem__, batch), parts, strict=True)
            self.heap_trimmer.trim_if_needed()
        return results

    def _score_micro_batch(
        self, batch: Sequence[Sample], teacher: ModelRunner | None
    ) -> Tensor | None:
        soft_targets = self._run_teacher(teacher, batch)
        return self.runner.compute_logprobs(batch, None, 0, soft_targets).logprobs

"""Select the fastest parallelism strategy and micro-batch size that fit in memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from burnish.data.sample import Sample
from burnish.model.families.base import has_balancing_loss
from burnish.model.linear_layers import get_decoder_layers
from burnish.model.runner_config import RunnerConfig
from burnish.planning.inputs import ParallelDims, PlanInputs
from burnish.planning.memory_estimate import (
    MAX_MICRO_BATCHES_PER_STAGE,
    MemoryEstimate,
    estimate_memory,
)
from burnish.recipe.settings import UNSHARDABLE_OPTIMIZERS
from burnish.utils import terminal
from burnish.utils.errors import UserError

# The fraction that gradient checkpointing's second forward pass adds to a layer's time.
_CHECKPOINTING_OVERHEAD = 0.4


@dataclass(frozen=True)
class Resources:
    world_size: int
    local_world_size: int  # Processes per host.
    memory_limit: float  # Bytes per process.


@dataclass(frozen=True)
class Plan:
    dims: ParallelDims
    stage_layers: list[range]  # Layer indices per pipeline stage; one stage without a pipeline.
    stage_estimates: list[MemoryEstimate]
    micro_batch_tokens: int  # The limit for a micro-batch of more than one sample.
    max_length: int
    memory_limit: float
    estimate_cost: Callable[[Sample], float]  # For load balancing across processes.

    @property
    def _max_token_count(self) -> int:
        """The largest micro-batch, which may be one sequence longer than `micro_batch_tokens`."""
        return max(self.micro_batch_tokens, self.max_length)

    def get_checkpointed_layer_count(self, token_count: int, stage: int = 0) -> int:
        """Return the fewest checkpointed layers with which `token_count` tokens fit in memory."""
        estimate = self.stage_estimates[stage]
        for checkpointed_count in range(estimate.layer_count):
            if estimate.get_total_bytes(token_count, checkpointed_count) <= self.memory_limit:
                return checkpointed_count
        return estimate.layer_count

    def get_peak_bytes(self, stage: int) -> float:
        return max(
            self.stage_estimates[stage].get_total_bytes(
                token_count, self.get_checkpointed_layer_count(token_count, stage)
            )
            for token_count in (self.micro_batch_tokens, self._max_token_count)
        )

    @property
    def largest_stage(self) -> int:
        return max(range(len(self.stage_layers)), key=self.get_peak_bytes)

    @property
    def peak_bytes(self) -> float:
        return self.get_peak_bytes(self.largest_stage)

    def restrict_runner_config(self, runner_config: RunnerConfig) -> RunnerConfig:
        """Exclude CUDA graphs from `runner_config` if this plan cannot use them.

        A graph runs none of the hooks that reduce gradients. It also retains its activation
        memory, which evaluation and longer sequences then cannot use.
        """
        estimate = self.stage_estimates[0]
        checkpointed_count = estimate.layer_count
        if self._max_token_count > self.micro_batch_tokens:
            checkpointed_count = self.get_checkpointed_layer_count(self._max_token_count)
        eager_bytes = estimate.get_total_bytes(self._max_token_count, checkpointed_count)
        graph_bytes = estimate.get_activation_bytes(self.micro_batch_tokens, 0)
        if self.dims == ParallelDims() and eager_bytes + graph_bytes <= self.memory_limit:
            return runner_config
        return runner_config.exclude_kernels(["cuda_graphs"])

    def halve_activations(self) -> "Plan | None":
        """Return the plan to retry with after an out-of-memory error, or None at the minimum."""
        estimate = self.stage_estimates[0]
        if self.micro_batch_tokens == 1:
            if self.get_checkpointed_layer_count(1) == estimate.layer_count:
                return None
            return replace(self, memory_limit=0)  # Checkpoints every layer.
        fixed_bytes = sum(estimate.fixed_bytes.values())
        token_count = self.micro_batch_tokens // 2
        return replace(
            self,
            micro_batch_tokens=token_count if token_count >= 16 else 1,
            memory_limit=fixed_bytes + (self.get_peak_bytes(0) - fixed_bytes) / 2,
        )

    def describe(self, memory_limit: float) -> dict[str, str]:
        """Return the "Plan" and "Memory" rows of the summary, for the largest stage."""
        stage = self.largest_stage
        estimate = self.stage_estimates[stage]
        parallelism = str(self.dims)
        if len(self.stage_layers) > 1:
            layer_counts = " + ".join(str(len(layers)) for layers in self.stage_layers)
            parallelism += f" (layers: {layer_counts})"
        micro_batches = f"micro-batches of up to {self._max_token_count:,} tokens"
        checkpointing = "no gradient checkpointing"
        if count := self.get_checkpointed_layer_count(self._max_token_count, stage):
            checkpointing = (
                f"gradient checkpointing in up to {count} of {estimate.layer_count} layers"
            )
        activation_bytes = self.peak_bytes - sum(estimate.fixed_bytes.values())
        sizes = estimate.fixed_bytes | {"activations": activation_bytes}
        breakdown = ", ".join(
            f"{name} {terminal.format_bytes(size)}" for name, size in sizes.items()
        )
        usage = f"{terminal.format_bytes(self.peak_bytes)} of {terminal.format_bytes(memory_limit)}"
        return {
            "Plan": f"{parallelism}; {micro_batches}; {checkpointing}",
            "Memory": f"about {usage}: {breakdown}",
        }


def select_plan(
    inputs: PlanInputs,
    resources: Resources,
    stored_partition: tuple[ParallelDims, int] | None = None,
) -> Plan:
    """Return the fastest plan that fits in memory, or else the plan with the lowest peak.

    `stored_partition`, a resumed run's dims and micro-batch tokens, is reused if it still fits.
    """
    plans = [
        plan
        for dims in _list_candidate_dims(inputs, resources)
        for plan in _iterate_plans(inputs, resources, dims)
    ]
    if stored_partition:
        stored_dims, stored_token_count = stored_partition
        if matching_plan := next((plan for plan in plans if plan.dims == stored_dims), None):
            stored_plan = replace(matching_plan, micro_batch_tokens=stored_token_count)
            if stored_plan.peak_bytes <= resources.memory_limit:
                return stored_plan
    if feasible_plans := [plan for plan in plans if plan.peak_bytes <= resources.memory_limit]:
        return min(feasible_plans, key=lambda plan: _estimate_token_time(inputs, resources, plan))
    return min(plans, key=lambda plan: plan.peak_bytes)


def _list_candidate_dims(inputs: PlanInputs, resources: Resources) -> list[ParallelDims]:
    options, world_size = inputs.options, resources.world_size
    layer_count = len(get_decoder_layers(inputs.model))
    if world_size == 1 and not options.stages:
        return [ParallelDims()]
    divisors = [size for size in range(2, world_size + 1) if world_size % size == 0]
    candidates = [ParallelDims("ddp", world_size)]
    if options.optimizer not in UNSHARDABLE_OPTIMIZERS and layer_count:
        has_equal_hosts = world_size % resources.local_world_size == 0
        min_shard_count = resources.local_world_size if has_equal_hosts else world_size
        candidates += [
            ParallelDims("fsdp", world_size // shard_count, shard_count)
            for shard_count in divisors
            if shard_count % min_shard_count == 0
        ]
    if has_balancing_loss(inputs.model.config):
        if options.parallel == "pipeline":
            raise UserError(
                "parallel: pipeline cannot compute the balancing loss, which combines all layers. "
                "Use ddp or fsdp, or set model_config.output_router_logits to false."
            )
    elif inputs.runner_config.is_fast:
        candidates += [
            ParallelDims("pipeline", world_size // stage_count, stage_count)
            for stage_count in divisors
            if stage_count <= layer_count and options.stages in (None, stage_count)
        ]
    if candidates := [dims for dims in candidates if options.parallel in ("auto", dims.strategy)]:
        return candidates
    if not (inputs.runner_config.is_fast and layer_count):
        raise UserError(
            f"parallel: {options.parallel} needs the fast path, but this model takes the "
            f"{inputs.runner_config}. Use {'ddp or fsdp' if layer_count else 'ddp'}."
        )
    raise UserError(
        f"{options.stages or world_size} stages must divide the "
        f"{terminal.format_count(world_size, 'device')} evenly, and be no more than the model's "
        f"{layer_count} layers."
    )


def _iterate_plans(inputs: PlanInputs, resources: Resources, dims: ParallelDims) -> Iterator[Plan]:
    """Yield plans for `dims`, in descending order of micro-batch size."""
    layers, statistics = get_decoder_layers(inputs.model), inputs.statistics
    decoder_numel = sum(parameter.numel() for layer in layers for parameter in layer.parameters())
    layer_numel = decoder_numel / max(len(layers), 1)
    head_numel = inputs.model.get_output_embeddings().weight.numel()
    if dims.strategy == "pipeline":
        head_cost = head_numel * statistics.trained_fraction / layer_numel
        stage_layers = _partition_layers(len(layers), dims.partition_count, head_cost)
        estimates = [
            estimate_memory(inputs, dims, stage, layer_indices)
            for stage, layer_indices in enumerate(stage_layers)
        ]
    else:
        stage_layers, estimates = [range(len(layers))], [estimate_memory(inputs, dims)]
    hidden_size = inputs.model.get_input_embeddings().weight.shape[1]

    def estimate_cost(sample: Sample) -> float:
        """Count the multiplications in the linear layers, attention and the output head."""
        token_cost = (layer_numel + sample.max_length * hidden_size) * len(layers)
        return sample.token_count * token_cost + sample.trained_token_count * head_numel

    # A step's token count varies around its mean, hence the factor of 1.5.
    max_step_tokens = math.ceil(1.5 * _get_step_tokens_per_rank(inputs, resources, dims))
    token_count = min(inputs.profile.ideal_token_count, max_step_tokens)
    max_length, memory_limit = statistics.max_length, resources.memory_limit
    while True:
        # A micro-batch holds a whole number of fixed-length text windows.
        if statistics.median_length == max_length:
            token_count = token_count // max_length * max_length or token_count
        yield Plan(
            dims, stage_layers, estimates, token_count, max_length, memory_limit, estimate_cost
        )
        if (token_count := token_count * 7 // 8) < 32:
            return


def _get_step_tokens_per_rank(
    inputs: PlanInputs, resources: Resources, dims: ParallelDims
) -> float:
    dp_size = dims.replica_count if dims.strategy == "pipeline" else resources.world_size
    return inputs.statistics.tokens_per_step / dp_size


def _partition_layers(layer_count: int, stage_count: int, head_cost: float) -> list[range]:
    """Balance the pipeline stages. `head_cost` is the output head's cost, in units of one layer."""
    balanced_count = round((layer_count + head_cost) / stage_count - head_cost)
    last_stage_count = min(max(balanced_count, 1), layer_count - stage_count + 1)
    starts = [
        (layer_count - last_stage_count) * stage // (stage_count - 1)
        for stage in range(stage_count)
    ]
    return [*map(range, starts, [*starts[1:], layer_count])]


def _estimate_token_time(inputs: PlanInputs, resources: Resources, plan: Plan) -> float:
    """Return the time per token, relative to an infinitely large micro-batch on one device."""
    dims, overhead_tokens = plan.dims, inputs.profile.overhead_token_count
    token_count = max(plan.micro_batch_tokens, inputs.statistics.median_length)
    layer_count = max(plan.stage_estimates[0].layer_count, 1)
    checkpointed_fraction = plan.get_checkpointed_layer_count(token_count) / layer_count
    if dims.strategy == "fsdp":  # Each micro-batch gathers the weights, more slowly across hosts.
        overhead_tokens *= 4 if dims.partition_count <= resources.local_world_size else 8
    time = 1 + overhead_tokens / token_count
    time *= 1 + _CHECKPOINTING_OVERHEAD * checkpointed_fraction
    if dims.strategy == "pipeline":
        step_tokens = _get_step_tokens_per_rank(inputs, resources, dims)
        micro_batch_count = min(
            max(step_tokens / token_count, 1), MAX_MICRO_BATCHES_PER_STAGE * dims.partition_count
        )
        time *= 1.1 + (dims.partition_count - 1) / micro_batch_count  # The pipeline bubble.
    return time * (1 + 1e-6 * plan.peak_bytes / resources.memory_limit)  # Memory breaks ties.

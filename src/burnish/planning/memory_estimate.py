"""How much memory a process needs, from the model's shapes alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.kernels.cuda.config import FUSED_KERNELS
from burnish.kernels.portable.logprobs import get_chunk_row_count, materializes_logits
from burnish.model.expert_weights import EXPERT_WEIGHT_NAMES, get_expert_modules
from burnish.model.families import create_model_spec
from burnish.model.families.base import get_logit_softcap
from burnish.model.layers.base import ActivationSettings
from burnish.model.linear_layers import get_decoder_layers, transpose_if_conv1d
from burnish.planning.inputs import ParallelDims, PlanInputs

# For each trained parameter.
_OPTIMIZER_BYTES = {"adamw": 8, "paged_adamw": 8, "adamw8bit": 2.04, "lion": 4, "lion8bit": 1.02}
_OPTIMIZER_BYTES |= {"muon": 4, "sgd": 0}
_QUANTIZED_BYTES = {"int8": 1.01, "nf4": 0.5625}
MAX_MICRO_BATCHES_PER_STAGE = 8  # Then a pipeline drains.
_FRAGMENTATION_FACTOR = 1.2  # For activations.


@dataclass(frozen=True)
class MemoryEstimate:
    fixed_bytes: dict[str, float]
    layer_count: int
    # The next four are for each token.
    layer_bytes: float  # What a layer saves for its backward pass.
    checkpointed_layer_bytes: float  # The same with gradient checkpointing.
    working_bytes: float  # The temporaries of the layer that is running.
    logit_bytes: float
    max_logit_tokens: float  # The output head's chunk size.
    in_flight_count: int = 1  # Micro-batches.

    def get_activation_bytes(self, token_count: int, checkpointed_layer_count: int) -> float:
        saved_bytes = (self.layer_count - checkpointed_layer_count) * self.layer_bytes
        saved_bytes += checkpointed_layer_count * self.checkpointed_layer_bytes
        token_bytes = self.in_flight_count * saved_bytes + self.working_bytes
        head_bytes = self.logit_bytes * min(token_count, self.max_logit_tokens)
        return _FRAGMENTATION_FACTOR * (token_count * token_bytes + head_bytes)

    def get_total_bytes(self, token_count: int, checkpointed_layer_count: int) -> float:
        activation_bytes = self.get_activation_bytes(token_count, checkpointed_layer_count)
        return sum(self.fixed_bytes.values()) + activation_bytes


def estimate_memory(
    inputs: PlanInputs, dims: ParallelDims, stage: int = 0, stage_layers: range | None = None
) -> MemoryEstimate:
    """For one process; in a pipeline, that of `stage`."""
    layer_count = len(get_decoder_layers(inputs.model))
    stage_layers = stage_layers or range(layer_count)
    hidden_size = inputs.model.get_input_embeddings().weight.shape[1]
    layer_bytes, working_bytes = _estimate_layer_bytes(inputs)
    checkpointed_layer_bytes = hidden_size * (4 + inputs.dtype.itemsize)
    in_flight_count = 1
    if inputs.options.method is None:
        layer_bytes = checkpointed_layer_bytes = 0
    if dims.strategy == "pipeline":  # It has two fp32 buffers for each micro-batch of a schedule.
        working_bytes += 8 * hidden_size * MAX_MICRO_BATCHES_PER_STAGE * dims.partition_count
        in_flight_count = dims.partition_count - stage
    logit_bytes, max_logit_tokens = _estimate_logits(inputs)
    fixed_bytes = _estimate_fixed_bytes(inputs, dims, stage_layers)
    if frozen := inputs.frozen_inputs:  # Its pass ends before the trained model's begins.
        frozen_estimate = estimate_memory(frozen, ParallelDims())
        name = "teacher" if inputs.is_distilling else "reference"
        fixed_bytes[name] = frozen_estimate.fixed_bytes["weights"]
        working_bytes = max(working_bytes, frozen_estimate.working_bytes)
    return MemoryEstimate(
        fixed_bytes,
        len(stage_layers),
        layer_bytes,
        checkpointed_layer_bytes,
        working_bytes,
        logit_bytes if stage_layers.stop == layer_count else 0,
        max_logit_tokens,
        in_flight_count,
    )


def _materializes_logits(inputs: PlanInputs) -> bool:
    return materializes_logits(inputs.dtype, inputs.device, get_logit_softcap(inputs.model.config))


def _estimate_logits(inputs: PlanInputs) -> tuple[float, float]:
    """The bytes for each token, and for how many tokens the logits exist at once."""
    vocabulary_size = len(inputs.model.get_output_embeddings().weight)
    item_bytes, trained_fraction = inputs.dtype.itemsize, inputs.statistics.trained_fraction
    runner_config = inputs.runner_config
    if not runner_config.is_fast:
        trained_bytes = item_bytes + inputs.profile.softmax_bytes_per_logit
        return vocabulary_size * (item_bytes + trained_bytes * trained_fraction), math.inf
    entry_bytes = item_bytes
    if "cross_entropy" not in runner_config.kernels and _materializes_logits(inputs):
        entry_bytes += item_bytes if runner_config.is_compiled else item_bytes + 4
    if inputs.is_distilling:  # Both models' logits, and the divergence's temporaries.
        entry_bytes = 2 * item_bytes + inputs.profile.softmax_bytes_per_logit
    row_count = get_chunk_row_count(vocabulary_size, inputs.device, inputs.options.method == "full")
    return vocabulary_size * entry_bytes * trained_fraction, row_count / trained_fraction


def _estimate_fixed_bytes(
    inputs: PlanInputs, dims: ParallelDims, stage_layers: range
) -> dict[str, float]:
    model, options, item_bytes = inputs.model, inputs.options, inputs.dtype.itemsize
    layers, head = get_decoder_layers(model), model.get_output_embeddings()
    is_sharded, is_last_stage = dims.strategy == "fsdp", stage_layers.stop == len(layers)
    outer = {*model.parameters()} - {p for layer in layers for p in layer.parameters()}
    parameters = {p for index in stage_layers for p in layers[index].parameters()}
    if stage_layers.start == 0:
        parameters |= outer - {*head.parameters()} | {*model.get_input_embeddings().parameters()}
    if is_last_stage:
        parameters |= {*head.parameters()}
    shard_count = dims.partition_count if is_sharded else 1
    weight_bytes = _estimate_weight_bytes(inputs, parameters, is_sharded) / shard_count
    if inputs.runner_config.is_fast and is_last_stage:  # The head's working copies.
        is_packed = inputs.packs_weights and _materializes_logits(inputs)
        copy_count = 2 if is_packed and options.method != "full" and not is_sharded else 1
        weight_bytes += head.weight.numel() * item_bytes * copy_count
    if is_sharded:  # Gathered parameters, their gradients and their communication buffers.
        gathered = [*outer, *layers[0].parameters()]
        gathered_bytes = _estimate_weight_bytes(inputs, gathered, is_sharded)
        weight_bytes += 1.5 * (gathered_bytes + 4 * _count_trainable(gathered))
        weight_bytes += sum(p.numel() for p in layers[0].parameters()) * item_bytes  # Prefetched.
    trainable_count = _count_trainable(parameters) / shard_count
    state_bytes = (4 + _OPTIMIZER_BYTES[options.optimizer]) * trainable_count
    if options.optimizer == "muon":  # AdamW takes the parameters outside the layers.
        state_bytes += 4 * _count_trainable(outer & parameters)
    program_bytes = inputs.process_bytes + inputs.profile.runtime_bytes
    if inputs.runner_config.is_compiled:
        program_bytes += inputs.profile.compiler_bytes
    sizes = {"program": program_bytes, "weights": weight_bytes}
    sizes["gradients and optimizer"] = state_bytes
    if inputs.reference_source == "initial weights":
        sizes["reference"] = 4 * trainable_count
    return sizes


def _estimate_weight_bytes(
    inputs: PlanInputs, parameters: Iterable[nn.Parameter], is_sharded: bool
) -> float:
    """With their working copies."""
    item_bytes, method, is_fast = (
        inputs.dtype.itemsize,
        inputs.options.method,
        inputs.runner_config.is_fast,
    )
    linear_weights = {
        module.weight
        for layer in get_decoder_layers(inputs.model)
        for module in layer.modules()
        if isinstance(module, nn.Linear | Conv1D)
        and (method == "full" or hasattr(module, "quantisable"))
    }
    has_working_copy = not is_sharded and (is_fast or item_bytes == 2)
    is_constant = method in ("lora", None)
    linear_bytes: float = 0
    if has_working_copy:
        linear_bytes = item_bytes * (2 if inputs.packs_weights and is_constant else 1)
    if inputs.options.quantize != "none":
        linear_bytes = _QUANTIZED_BYTES[inputs.options.quantize]
    elif not (is_constant and has_working_copy and is_fast):  # The originals stay too.
        linear_bytes += 4 if method == "full" else item_bytes
    expert_bytes: dict[nn.Parameter, float] = {}  # They have no working copies.
    for module in get_expert_modules(inputs.model).values():
        entry_bytes: float = 4 if method == "full" else item_bytes
        if inputs.options.quantize != "none" and vars(module).get("quantisable"):
            entry_bytes = linear_bytes
        expert_bytes |= {getattr(module, name): entry_bytes for name in EXPERT_WEIGHT_NAMES}
    trainable_bytes = 4 if method == "full" else 4 + item_bytes

    def get_entry_bytes(parameter: nn.Parameter) -> float:
        if parameter in linear_weights:
            return linear_bytes
        if parameter in expert_bytes:
            return expert_bytes[parameter]
        return trainable_bytes if parameter.requires_grad else item_bytes

    return sum(parameter.numel() * get_entry_bytes(parameter) for parameter in parameters)


def _estimate_layer_bytes(inputs: PlanInputs) -> tuple[float, float]:
    """For each token: what a layer saves for its backward pass, and the largest temporaries."""
    if not inputs.runner_config.is_fast:
        layers = get_decoder_layers(inputs.model)
        layer_bytes = max((_estimate_hf_layer_bytes(inputs, x) for x in layers), default=0)
        return layer_bytes, 2 * layer_bytes
    kernels = inputs.runner_config.kernels
    is_tiled = kernels.names.isdisjoint({"tree_attention", "flash_attention"})
    settings = ActivationSettings(
        item_bytes=inputs.dtype.itemsize,
        uses_triton=kernels.names >= FUSED_KERNELS and "tree_attention" in kernels,
        is_compiled=inputs.runner_config.is_compiled,
        is_fully_trained=inputs.options.method == "full",
        has_adapter_dropout=bool(inputs.options.lora.dropout),
        saved_attention_width=inputs.statistics.saved_attention_width if is_tiled else 0,
        groups_experts="grouped_matmul" in kernels,
        uses_fla="delta_rule" in kernels,
    )
    hidden_size = inputs.model.config.get_text_config().hidden_size
    specs = create_model_spec(inputs.model).layers
    saved_bytes = [spec.estimate_activation_bytes(hidden_size, settings) for spec in specs]
    temporary_bytes = max(spec.feed_forward.estimate_temporary_bytes(settings) for spec in specs)
    return sum(saved_bytes) / len(specs), 2 * max(saved_bytes) + temporary_bytes


def _estimate_hf_layer_bytes(inputs: PlanInputs, layer: nn.Module) -> float:
    """For an unknown architecture: about its matmuls' inputs and outputs, and two residuals."""
    config, item_bytes = inputs.model.config.get_text_config(), inputs.dtype.itemsize
    hidden_size = config.hidden_size
    shapes = [
        transpose_if_conv1d(module, module.weight).shape
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name
    ]
    inner_width = max((input_width for _, input_width in shapes), default=hidden_size)
    output_widths = [output_width for output_width, _ in shapes]
    entry_count = sum(output_widths) + inner_width + hidden_size
    expert_widths = sum(sum(p.shape[1:]) for p in layer.parameters() if p.ndim == 3)
    entry_count += expert_widths * getattr(config, "num_experts_per_tok", 1)
    if inputs.options.lora.dropout:
        entry_count += 8 * hidden_size
    up_width = sum(width for width in output_widths if width >= inner_width)
    if up_width >= 2 * inner_width > 2 * hidden_size:  # A gated MLP saves its activated gate.
        entry_count += inner_width
    norm_bytes = hidden_size * (16 if inputs.options.method == "full" else 8)
    layer_bytes = 1.3 * (norm_bytes + item_bytes * entry_count)
    if config._attn_implementation == "eager" or inputs.model.config.is_encoder_decoder:
        head_count = getattr(config, "num_attention_heads", 0)
        layer_bytes += 3 * head_count * inputs.statistics.max_length * item_bytes
    return layer_bytes


def _count_trainable(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)

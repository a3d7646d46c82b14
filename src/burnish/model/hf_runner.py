"""Any Hugging Face model's own forward pass, on padded batches of similar lengths."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from burnish.data.packing import (
    IGNORE_INDEX,
    MicroBatches,
    pad_sequences,
    pad_sources_and_targets,
    split_by_length,
)
from burnish.data.sample import Sample, TokenSequence, get_sequences
from burnish.kernels.backend import select_backend
from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.device import copy_to_device
from burnish.kernels.portable.dropout import FastDropoutMode
from burnish.kernels.portable.fused import FusedFunctions
from burnish.kernels.portable.kl_divergence import SoftTargets
from burnish.kernels.portable.logprobs import gather_logprobs
from burnish.kernels.profiles import get_device_profile
from burnish.model.adapters import disable_adapters
from burnish.model.buffers import allocate_buffers
from burnish.model.expert_weights import is_fused_experts
from burnish.model.layers.experts import Experts
from burnish.model.layers.mlp import get_fused_activation
from burnish.model.linear_layers import get_decoder_layers
from burnish.model.placement import Placement
from burnish.model.projection import Projection, plan_refresh, replace_forward
from burnish.model.runner import ModelOutput, split_for_rope
from burnish.utils.errors import UserError


class HFRunner:
    """It modifies `model`: the `forward` methods of its layers are replaced."""

    def __init__(self, model: Any, placement: Placement) -> None:
        self.model, self.dtype, self.device = model, placement.dtype, placement.device
        self.projections: list[Projection] = []
        self._checkpointed_layer_count = 0
        settings = vars(model.config.get_text_config())
        has_dropout = any(value for name, value in settings.items() if "drop" in name)
        replaces_dropout = has_dropout and get_device_profile(self.device).replaces_dropout
        self._dropout_mode = FastDropoutMode if replaces_dropout else nullcontext
        if replaces_dropout and model.config.is_encoder_decoder:
            model.set_attn_implementation("eager")  # SDPA draws its masks inside its kernel.
        for module in model.modules():
            for name, child in module.named_children():
                setattr(module, name, get_fused_activation(child))
        for index, layer in enumerate(get_decoder_layers(model)):
            placement.materialize_module(layer)
            layer.forward = partial(self._run_layer, index, layer.forward)
        placement.materialize_module(model)
        self.buffers = allocate_buffers(model, bool(placement.shard_module))
        self._replace_linear_layers(model, placement)
        self._refresh_projections = plan_refresh(self.projections, placement.kernels)

    def _replace_linear_layers(self, module: Any, placement: Placement) -> None:
        """Those that are quantized, or whose small updates 16-bit weights would round away."""
        base = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
        if hasattr(module, "token_adapter"):
            return
        if is_fused_experts(base):
            if base is not module or hasattr(base, "quant_type"):
                backend = select_backend(self.device, self.dtype, KernelConfig(), FusedFunctions())
                module.forward = partial(_apply_experts, Experts(module, backend))
            return
        if type(base) not in (nn.Linear, Conv1D):
            for child in module.children():
                self._replace_linear_layers(child, placement)
            return
        is_trained = base is not module or base.weight.requires_grad
        if hasattr(base, "codes") or (is_trained and self.dtype != torch.float32):
            self.projections.append(replace_forward(module, placement))

    def _run_layer(self, index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if index >= self._checkpointed_layer_count:
            return forward(*args, **kwargs)
        return checkpoint(
            partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), self._dropout_mode()),
        )

    def refresh_weights(self) -> None:
        self._refresh_projections()

    def disable_adapters(self) -> AbstractContextManager[None]:
        return disable_adapters(self.model)

    def split_batch(self, samples: Sequence[Sample], max_tokens: int) -> MicroBatches:
        return split_for_rope(split_by_length, samples, max_tokens, self.model.config)

    def count_tokens(self, samples: Sequence[Sample]) -> int:
        sequences = get_sequences(samples)
        return len(sequences) * max(map(len, sequences))

    def _run_model(self, inputs: dict[str, Tensor]) -> Any:
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
        with autocast, self._dropout_mode():
            return self.model(**inputs, use_cache=False)

    def compute_logprobs(
        self,
        samples: Sequence[Sample],
        token_weights: Tensor | None = None,
        checkpointed_layer_count: int = 0,
        soft_targets: SoftTargets | None = None,
    ) -> ModelOutput:
        self._checkpointed_layer_count = checkpointed_layer_count
        sequences = get_sequences(samples)
        inputs, loss_indices, target_ids = create_hf_inputs(self.model, sequences, self.device)
        output = self._run_model(inputs)
        logits = output.logits.flatten(0, 1).index_select(0, loss_indices)
        logprobs = gather_logprobs(logits, soft_targets or target_ids, token_weights)
        if torch.is_grad_enabled() and isinstance(getattr(output, "aux_loss", None), Tensor):
            coefficient = self.model.config.get_text_config().router_aux_loss_coef
            return ModelOutput(logprobs, coefficient * output.aux_loss)
        return ModelOutput(logprobs)

    def compute_head_inputs(self, samples: Sequence[Sample]) -> Tensor:
        inputs, loss_indices, _ = create_hf_inputs(self.model, get_sequences(samples), self.device)
        recorded = []

        def record_input(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            recorded.append(arguments[0].flatten(0, 1).index_select(0, loss_indices))
            return arguments[0][:, :1]  # The logits are not needed yet.

        with self.model.get_output_embeddings().register_forward_pre_hook(record_input):
            self._run_model(inputs)
        return recorded[0]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Runs the model on two tokens, since its own code may scale or cap the head's output."""
        sequence = TokenSequence(np.zeros(2, np.int32), np.array([False, True]))
        inputs = create_hf_inputs(self.model, [sequence], self.device)[0]
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden[None]):
            return self._run_model(inputs).logits[0]

    @torch.no_grad()
    def require_causal(self) -> None:
        """Encoders such as BERT load as causal models, and would learn to copy the next token."""
        if self.model.config.is_encoder_decoder:
            return
        self.model.eval()
        ids = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 11, 12, 13, 14, 15]], device=self.device)
        output = self._run_model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        first, second = output.logits[:, 0].float()
        if (first - second).norm() > 1e-3 * (first - first.mean()).norm():
            raise UserError(
                f"This {self.model.config.model_type} model has bidirectional attention, so it "
                "cannot learn to predict the next token. Choose a causal (decoder-only) model."
            )


def create_hf_inputs(
    model: Any, sequences: Sequence[TokenSequence], device: torch.device
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The model's arguments, the rows of its flattened logits with a loss, and their targets."""
    if model.config.is_encoder_decoder:
        input_ids, mask, labels = map(torch.as_tensor, pad_sources_and_targets(sequences))
        inputs = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
    else:
        input_ids, mask, labels = map(torch.as_tensor, pad_sequences(sequences))
        inputs, labels = {}, functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    inputs |= {"input_ids": input_ids, "attention_mask": mask}
    loss_indices = (labels.flatten() != IGNORE_INDEX).nonzero()[:, 0]
    return (
        {name: copy_to_device(tensor, device) for name, tensor in inputs.items()},
        copy_to_device(loss_indices, device),
        copy_to_device(labels.flatten()[loss_indices], device),
    )


def _apply_experts(experts: Experts, hidden: Tensor, *routing: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return experts(hidden, *routing).to(hidden.dtype)

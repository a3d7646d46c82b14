"""The interface between the trainer and a model, on the fast path or in Hugging Face's code."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from burnish.data.packing import MicroBatches
from burnish.data.sample import Sample
from burnish.kernels.portable.kl_divergence import SoftTargets
from burnish.model.buffers import FlatBuffers
from burnish.model.projection import Projection


class ModelOutput(NamedTuple):
    logprobs: Tensor  # [trained tokens], in the order of the samples and of their sequences.
    router_loss: Tensor | None = None  # A mixture of experts' balancing loss times its coefficient.


class ModelRunner(Protocol):
    model: Any
    dtype: torch.dtype
    device: torch.device
    projections: list[Projection]
    buffers: FlatBuffers | None

    def split_batch(self, samples: Sequence[Sample], max_tokens: int) -> MicroBatches:
        """Micro-batches of at most `max_tokens` tokens, or of one sample."""

    def count_tokens(self, samples: Sequence[Sample]) -> int:
        """The number of tokens that the micro-batch `samples` computes."""

    def compute_logprobs(
        self,
        samples: Sequence[Sample],
        token_weights: Tensor | None = None,
        checkpointed_layer_count: int = 0,
        soft_targets: SoftTargets | None = None,
    ) -> ModelOutput:
        """The forward pass of one micro-batch.

        With `token_weights`, the log-probabilities are multiplied by them, and the loss must be
        minus their sum. The first `checkpointed_layer_count` layers use gradient checkpointing.
        With `soft_targets`, each log-probability is replaced by minus KL(teacher, student).
        """

    def compute_head_inputs(self, samples: Sequence[Sample]) -> Tensor:
        """For a teacher: the hidden states [trained tokens, hidden] that its output head reads."""

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """For a teacher: the logits of some rows of `compute_head_inputs`."""

    def disable_adapters(self) -> AbstractContextManager[None]:
        """Inside it, the runner computes the base model, without gradients."""

    def refresh_weights(self) -> None:
        """Update the working copies of the parameters, after those have changed."""


def split_for_rope(
    split: Callable[[Sequence[Sample], int], MicroBatches],
    samples: Sequence[Sample],
    max_tokens: int,
    config: Any,
) -> MicroBatches:
    """`split`, but under LongRoPE each long sample is alone: it changes the batch's frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return split(samples, max_tokens)
    limit = rope["original_max_position_embeddings"]
    long_batches = [[sample] for sample in samples if sample.max_length > limit]
    return long_batches + split([x for x in samples if x.max_length <= limit], max_tokens)

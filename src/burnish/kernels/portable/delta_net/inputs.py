"""A gated delta net's inputs and weights, for the portable and the GPU implementation."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.nn import functional


class DeltaNetInputs(NamedTuple):
    """Views of the input projection's output, each [tokens, key heads, width]."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    beta_logits: Tensor
    decay_logits: Tensor


@dataclass(frozen=True)
class DeltaNetConfig:
    """The head layout of the input projection's output, and the output norm's epsilon."""

    key_head_count: int
    value_head_count: int
    key_dim: int
    value_dim: int
    norm_epsilon: float
    is_interleaved: bool  # Each key head's q, k, v and gate are adjacent, as in Qwen3-Next.

    @property
    def group_size(self) -> int:
        return self.value_head_count // self.key_head_count

    def split_inputs(self, projected: Tensor) -> DeltaNetInputs:
        head_count, group_size = self.key_head_count, self.group_size
        widths = [self.key_dim] * 2 + [group_size * self.value_dim] * 2
        if self.is_interleaved:
            parts = projected.split([head_count * sum(widths), 2 * self.value_head_count], 1)
            vectors, logits = (part.unflatten(1, (head_count, -1)) for part in parts)
            return DeltaNetInputs(*vectors.split(widths, 2), *logits.chunk(2, 2))
        parts = projected.split([head_count * x for x in [*widths, group_size, group_size]], 1)
        return DeltaNetInputs(*(part.unflatten(1, (head_count, -1)) for part in parts))

    def split_channels(self, x: Tensor) -> list[Tensor]:
        """Views of `x` [rows, convolution channels] for q, k and v: [rows, key heads, width]."""
        key_width = self.key_head_count * self.key_dim
        parts = x.split([key_width, key_width, self.value_head_count * self.value_dim], 1)
        return [part.unflatten(1, (self.key_head_count, -1)) for part in parts]


class DeltaNetWeights(NamedTuple):
    """In fp32."""

    convolution: Tensor  # [kernel size, channels]. The last row multiplies the current token.
    log_decay_rate: Tensor  # [value heads]
    decay_bias: Tensor  # [value heads]
    norm: Tensor  # [value dim]


class RecurrencePlan(Protocol):
    def __call__(
        self, config: DeltaNetConfig, projected: Tensor, weights: DeltaNetWeights, /
    ) -> Tensor:
        """Map the input projection's output to [tokens, value heads * value dim]."""


class Chunk(NamedTuple):
    tokens: slice
    position: int  # That of its first token in the sequence.
    is_last: bool
    is_independent: bool = False  # Each token is a sequence of its own, as padding is.


def compute_gates(inputs: DeltaNetInputs, weights: DeltaNetWeights) -> tuple[Tensor, Tensor]:
    """Return `beta` and `log_decay`, each [tokens, value heads] in fp32."""
    time_step = functional.softplus(inputs.decay_logits.flatten(1).float() + weights.decay_bias)
    beta = inputs.beta_logits.flatten(1).float().sigmoid()
    return beta, -weights.log_decay_rate.exp() * time_step

"""The parts of a decoder layer, and what they get from the runner and the memory planner."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from burnish.kernels.backend import Backend
from burnish.kernels.portable.attention import AttentionFunction
from burnish.kernels.portable.delta_net.inputs import RecurrencePlan
from burnish.model.linear_layers import transpose_if_conv1d
from burnish.model.placement import Placement
from burnish.model.projection import Projection


class SharedTensors:
    """What one forward pass hands from layer to layer, beside the residual.

    Gradient checkpointing runs a layer twice, so a layer must not replace an entry. It is not a
    dataclass, since FSDP would pass each layer a copy.
    """

    def __init__(self, records_routing: bool = False) -> None:
        self.activations: dict[str, Tensor] = {}  # Each is [tokens, width].
        self.records_routing = records_routing  # For all tokens, in `router_logits`.
        self.router_logits: dict[Any, Tensor] = {}


@dataclass(frozen=True)
class MixerInputs:
    """What a token mixer needs to know about a micro-batch."""

    attend: AttentionFunction | None
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines.
    output_indices: Tensor | None  # The tokens whose output is needed. None for all.
    recurrence: RecurrencePlan | None = None
    shared_tensors: SharedTensors = field(default_factory=SharedTensors)


@dataclass(frozen=True)
class ActivationSettings:
    """What decides which activations a layer saves for its backward pass."""

    item_bytes: int
    uses_triton: bool  # For attention and for all fused functions.
    is_compiled: bool
    is_fully_trained: bool
    has_adapter_dropout: bool
    saved_attention_width: float  # Attention weights for each token and head; 0 if none are saved.
    groups_experts: bool = False  # All experts run in one grouped matmul.
    uses_fla: bool = False  # Whether the `delta_rule` kernel runs the gated delta nets.


class TokenMixer(Protocol):
    projections: list[Projection]

    def forward(self, hidden: Tensor, inputs: MixerInputs) -> Tensor:
        """The output for the tokens in `inputs.output_indices`."""


class TokenMixerSpec(Protocol):
    @property
    def supports_shared_prefix(self) -> bool: ...

    def build(self, placement: Placement, backend: Backend) -> TokenMixer: ...

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float:
        """What it saves for the backward pass, for each token. It needs only shapes."""


class FeedForward(Protocol):
    projections: list[Projection]

    def forward(self, hidden: Tensor, shared_tensors: SharedTensors) -> Tensor: ...


class FeedForwardSpec(Protocol):
    def build(self, placement: Placement, backend: Backend) -> FeedForward: ...

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float: ...

    def estimate_temporary_bytes(self, settings: ActivationSettings) -> float:
        """For each token, beyond temporaries that are about as large as what it saves."""


def sum_output_features(linear_layers: Sequence[nn.Module]) -> int:
    """The total output width of `linear_layers`, which may have adapters."""
    base_layers: list[Any] = [getattr(layer, "base_layer", layer) for layer in linear_layers]
    return sum(len(transpose_if_conv1d(layer, layer.weight)) for layer in base_layers)

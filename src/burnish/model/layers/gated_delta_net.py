"""The gated delta net of Qwen3.5 and Qwen3-Next, a recurrent token mixer, on a packed batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from burnish.kernels.backend import Backend
from burnish.kernels.cuda.delta_rule import FLA_CHUNK_SIZE
from burnish.kernels.portable.delta_net.inputs import DeltaNetConfig, DeltaNetWeights
from burnish.kernels.portable.indexing import select_rows
from burnish.model.layers.base import ActivationSettings, MixerInputs, sum_output_features
from burnish.model.placement import Placement
from burnish.model.projection import create_projection


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    module: Any  # Hugging Face's, with SiLU as its `activation`.
    supports_shared_prefix: ClassVar[bool] = False

    @property
    def config(self) -> DeltaNetConfig:
        module = self.module
        return DeltaNetConfig(
            key_head_count=module.num_k_heads,
            value_head_count=module.num_v_heads,
            key_dim=module.head_k_dim,
            value_dim=module.head_v_dim,
            norm_epsilon=module.layer_norm_epsilon,
            is_interleaved=hasattr(module, "in_proj_qkvz"),
        )

    @property
    def input_layers(self) -> list[nn.Module]:
        module = self.module
        if self.config.is_interleaved:
            return [module.in_proj_qkvz, module.in_proj_ba]
        return [module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a]

    def build(self, placement: Placement, backend: Backend) -> "GatedDeltaNet":
        return GatedDeltaNet(self, placement)

    def estimate_activation_bytes(self, settings: ActivationSettings) -> float:
        config = self.config
        value_width = config.value_head_count * config.value_dim
        # The delta rule's updates (fla: its values) and outputs, and the output projection's input.
        entry_count = sum_output_features(self.input_layers) + 3 * value_width
        if settings.uses_fla:  # Normalized q and k, and each chunk's triangular inverse.
            entry_count += 2 * config.key_head_count * config.key_dim
            entry_count += FLA_CHUNK_SIZE * config.value_head_count
        return settings.item_bytes * entry_count


class GatedDeltaNet:
    def __init__(self, spec: GatedDeltaNetSpec, placement: Placement) -> None:
        self.module, self.config = spec.module, spec.config
        self.input = create_projection(spec.input_layers, placement)
        self.output = create_projection([spec.module.out_proj], placement)
        self.projections = [self.input, self.output]

    def forward(self, hidden: Tensor, inputs: MixerInputs) -> Tensor:
        assert inputs.recurrence is not None
        mixed = inputs.recurrence(self.config, self.input(hidden), self._read_weights())
        if inputs.output_indices is not None:
            mixed = select_rows(mixed, inputs.output_indices)
        return self.output(mixed)

    def _read_weights(self) -> DeltaNetWeights:
        """They are read at each call, since FSDP replaces the parameters."""
        module = self.module
        return DeltaNetWeights(
            convolution=module.conv1d.weight.flatten(1).T.contiguous().float(),
            log_decay_rate=module.A_log.float(),
            decay_bias=module.dt_bias.float(),
            norm=module.norm.weight.float(),
        )

"""What a model family provides to the fast path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from burnish.model.layers.decoder import LayerSpec

RotaryEmbedding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class UnsupportedModelError(Exception):
    """The message says why a model has no fast path."""


@dataclass(frozen=True)
class ModelSpec:
    embed: Callable[[Tensor, Tensor], Tensor]  # From token IDs and positions.
    rotary_embeddings: dict[str, RotaryEmbedding]
    layers: list[LayerSpec]
    final_norm: nn.Module
    logit_scale: float = 1.0
    # The entries of `SharedTensors.activations`: their widths, and those that precede the layers,
    # from the token IDs and their embeddings.
    shared_widths: dict[str, int] = field(default_factory=dict)
    embed_shared: Callable[[Tensor, Tensor], dict[str, Tensor]] | None = None
    embedding_projections: Sequence[nn.Module] = ()  # The linear layers that `embed_shared` calls.

    def get_stage_input_widths(self, layer_index: int) -> dict[str, int]:
        """The shared activations that a pipeline stage which starts at `layer_index` receives."""
        keys: set[str] = set()
        for layer in reversed(self.layers[layer_index:]):
            read_keys, written_keys = layer.get_shared_activation_names()
            keys = keys - written_keys | read_keys
        return {key: width for key, width in self.shared_widths.items() if key in keys}


def get_submodules(module: nn.Module, *names: str) -> list[nn.Module]:
    """Those of `names` that `module` has."""
    return [getattr(module, name) for name in names if getattr(module, name, None) is not None]


def has_balancing_loss(config: Any) -> bool:
    """Whether the Hugging Face model adds its routers' balancing loss to its loss."""
    config = config.get_text_config()
    return hasattr(config, "router_aux_loss_coef") and config.output_router_logits


def get_logit_softcap(config: Any) -> float | None:
    if config.model_type == "gemma3":  # Unlike its text model, this wrapper ignores the setting.
        return None
    return getattr(config.get_text_config(), "final_logit_softcapping", None)

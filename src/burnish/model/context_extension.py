"""Context extension: RoPE scaling, or interpolation of learned position embeddings."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.recipe import ModelOptions
from burnish.utils.errors import UserError

_LENGTH_FIELDS = "max_position_embeddings", "max_seq_len"
_SCALABLE_ROPE_TYPES = "linear", "yarn", "llama3", "longrope"


def get_context_length(config: Any) -> int | None:
    text_config = config.get_text_config()
    lengths = (getattr(text_config, name, None) for name in _LENGTH_FIELDS)
    length = next(filter(None, lengths), None)
    return length if length and length > 0 else None


def extend_context(config: Any, options: ModelOptions) -> None:
    """Set the context length of `config` to `options.context`, and scale RoPE to match."""
    text_config = config.get_text_config()
    old_length, new_length = get_context_length(config), options.context
    rope = getattr(text_config, "rope_parameters", None)
    # As in GPT-J, which has RoPE but no `rope_parameters`.
    extends_fixed_rope = new_length and not options.scratch and hasattr(text_config, "rotary_dim")
    if not rope and options.rope != "none" and (extends_fixed_rope or options.rope != "auto"):
        raise UserError(
            f"The positions of {config.model_type} models cannot be scaled. Set rope: none."
        )
    if not (old_length and new_length) or old_length == new_length:
        return
    if new_length < old_length and not options.scratch:
        raise UserError(
            f"The model's context is already {old_length:,}. "
            "To train on shorter examples, set max_length."
        )
    if rope and options.rope != "none" and not (options.scratch and options.rope == "auto"):
        # Gemma 3's sliding-window layers have separate parameters, and their window is unchanged.
        rope = rope if "rope_type" in rope else rope["full_attention"]
        _scale_rope(rope, text_config, options, old_length, new_length / old_length)
    length_field = next(name for name in _LENGTH_FIELDS if getattr(text_config, name, None))
    setattr(text_config, length_field, new_length)


def _scale_rope(
    rope: dict[str, Any], config: Any, options: ModelOptions, old_length: int, ratio: float
) -> None:
    stored_type = rope["rope_type"]
    if options.rope == "base":
        head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        rotary_dim = head_dim * rope.get("partial_rotary_factor", 1)
        rope["rope_theta"] = options.rope_base or rope["rope_theta"] * ratio ** (
            rotary_dim / (rotary_dim - 2)
        )
    elif stored_type == "default":
        rope |= {"rope_type": "linear", "factor": ratio}
        if options.rope != "linear":
            rope |= {"rope_type": "yarn", "original_max_position_embeddings": old_length}
    elif options.rope not in ("auto", stored_type) or stored_type not in _SCALABLE_ROPE_TYPES:
        raise UserError(
            f"The model has {stored_type} scaling, which rope: {options.rope} cannot extend. "
            f"Set rope to {'base or none' if options.rope == 'auto' else 'auto, base or none'}."
        )
    elif stored_type == "longrope":
        rope["long_factor"] = [factor * ratio for factor in rope["long_factor"]]
    else:
        pretraining_length = rope.get("original_max_position_embeddings") or old_length
        # YaRN's published configurations may state the length from before the scaling.
        scaled_length = pretraining_length * rope["factor"] if stored_type == "yarn" else old_length
        rope["factor"] *= max(1.0, old_length * ratio / scaled_length)


def get_position_embeddings(model: Any) -> dict[str, nn.Embedding]:
    context_length = get_context_length(model.config) or -9  # No embedding matches -9.
    token_embedding_weight = model.get_input_embeddings().weight
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and module.weight is not token_embedding_weight
        and 0 <= len(module.weight) - context_length <= 2  # OPT and BART start at row 2.
    }


def interpolate_positions(weight: Tensor, old_length: int, new_length: int) -> Tensor:
    """Interpolate the last `old_length` rows to `new_length`, so nearby positions stay similar."""
    offset_rows, rows = weight[:-old_length], weight[-old_length:].float()
    rows = functional.interpolate(rows.T[None], new_length, mode="linear", align_corners=True)[0].T
    return torch.cat([offset_rows, rows.to(weight.dtype)])

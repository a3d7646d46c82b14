"""Export tensors under the base model's names, from which transformers may remove a prefix.

It removes `vision_model.` from Gemma 3's vision tower, for example, and llama.cpp's converter needs
that prefix. A model that was not loaded from files does not know which prefixes were removed.
"""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange


def get_removed_prefixes(loaded_model: Any) -> list[str]:
    conversions = getattr(loaded_model, "_weight_conversions", None) or []
    prefixes = (
        conversion.prefix_to_remove
        for conversion in conversions
        if isinstance(conversion, PrefixChange)
    )
    return sorted(set(filter(None, prefixes)))


def restore_prefixes(meta_model: Any, prefixes: list[str]) -> None:
    """Make `revert_weight_conversion` add `prefixes` back."""
    if prefixes and hasattr(meta_model.config, "vision_config"):
        meta_model._weight_conversions = [
            conversion
            for conversion in get_model_conversion_mapping(meta_model, add_legacy=False)
            if not isinstance(conversion, PrefixChange) or conversion.prefix_to_remove in prefixes
        ]

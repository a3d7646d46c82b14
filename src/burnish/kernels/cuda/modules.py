"""The Hugging Face modules that the Triton kernels can replace. Imports no Triton."""

from typing import Any, NamedTuple


class NormOptions(NamedTuple):
    epsilon: float
    weight_offset: float  # Some families multiply by 1 + weight.


def get_norm_options(norm: Any) -> NormOptions | None:
    """None unless `norm` is an RMSNorm with a weight."""
    name = type(norm).__name__
    if not name.endswith("RMSNorm") or not hasattr(norm, "weight"):
        return None
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    has_offset = name.startswith(("Gemma2", "Gemma3", "Qwen3_5", "Qwen3Next"))
    return NormOptions(epsilon, float(has_offset))


def get_activation_name(activation: Any) -> str | None:
    names = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}
    return names.get(type(activation).__name__)

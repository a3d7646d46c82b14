"""The head's softmax fused into a CPU matmul, so that the logits are never materialized.

oneDNN can add a bias to a matmul's fp32 accumulator and apply a sigmoid, but not an exponential.
Far below zero the two are equal, and bf16 has the range to represent them. So each token's logits
are shifted far below zero, and results are divided by the sum of the exponentials afterwards.
"""

import torch
from torch import Tensor
from torch.nn import functional

from burnish.kernels.portable.linear import uses_onednn

_MAX_EXPONENTIAL = 2.0**-14  # Also bounds the relative error of the sigmoid.
# The target's logit is shifted to -_SHIFT. Logits up to 50 above it stay in range, and those more
# than 27 below it underflow to zero.
_SHIFT = 60.0
_MAX_ATTEMPTS = 4


def is_supported(dtype: torch.dtype, device: torch.device) -> bool:
    """Only bf16 is supported: in fp32 the matmuls dominate, so little would be gained."""
    return dtype == torch.bfloat16 and uses_onednn(dtype, device)


def compute_cross_entropy(
    weight: Tensor, hidden: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's loss [rows, 1], and its logit gradient as a numerator and a denominator."""
    # For `index_put_`, since `scatter_` would copy the entire tensor.
    target_indices = torch.arange(len(hidden))[:, None], targets

    def compute_nontarget_scores(shift: Tensor, post_op: str) -> Tensor:
        """Return `post_op(logits - shift)`, with zeros at the targets."""
        output = torch.ops.mkldnn._linear_pointwise(weight, hidden, -shift[:, 0], post_op, [], "")
        return output.T.index_put_(target_indices, output.new_zeros(()))

    target_logits = (weight[targets[:, 0]].float() * hidden).sum(1, keepdim=True)
    max_estimate = target_logits
    for _ in range(_MAX_ATTEMPTS):
        exponentials = compute_nontarget_scores(max_estimate + _SHIFT, "sigmoid")
        nontarget_sum = exponentials.sum(1, keepdim=True).float()
        if not (nontarget_sum > _MAX_EXPONENTIAL).any():
            break
        del exponentials
        excess = compute_nontarget_scores(max_estimate, "none").amax(1, keepdim=True).float()
        max_estimate = max_estimate + 0.99 * excess  # `excess` may have been rounded up.
    else:  # Reached only with logits in the billions.
        exponentials = hidden.new_zeros(len(hidden), len(weight))
        nontarget_sum = nontarget_sum * torch.nan
    shifted_targets = target_logits - (max_estimate + _SHIFT)
    numerator = exponentials.index_put_(target_indices, -nontarget_sum.to(hidden.dtype))
    losses = functional.softplus(nontarget_sum.log() - shifted_targets)
    return losses, numerator, nontarget_sum + shifted_targets.exp()

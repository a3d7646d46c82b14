"""Tokens sorted by expert, in groups whose matmuls are one call each.

A slot is one of a token's top-k choices: token `slot // k` chose `expert_ids.flatten()[slot]`.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from torch import Tensor
from torch.nn import functional

from burnish.kernels.portable.linear import ROW_MULTIPLE, apply_linear, multiply_matrices


class ExpertGroup(Protocol):
    """Its rows are the slots of a range of experts. Weights are [experts in the range, out, in]."""

    @property
    def experts(self) -> slice: ...

    @property
    def slots(self) -> Tensor:
        """Each row's slot. Rows of padding have the slot past the last one."""

    @property
    def token_indices(self) -> Tensor: ...

    def select_bias(self, bias: Tensor) -> Tensor:
        """From [all experts, out], to something that broadcasts to [rows, out]."""

    def apply_linear(self, x: Tensor, weight: Tensor, update: Tensor | None = None) -> Tensor:
        """Each row of `x` times its expert's transposed weight, plus `update`."""

    def compute_weight_gradient(self, grad_output: Tensor, x: Tensor) -> Tensor: ...

    def scatter_add_by_token(self, total: Tensor, rows: Tensor) -> None:
        """Add each of `rows` to its token's row of `total`, in a deterministic order."""


@dataclass(frozen=True)
class SingleExpert:
    """One expert's rows. On a CPU, all of its temporaries then stay in the cache."""

    experts: slice
    slots: Tensor
    token_indices: Tensor

    def select_bias(self, bias: Tensor) -> Tensor:
        return bias[self.experts]

    def apply_linear(self, x: Tensor, weight: Tensor, update: Tensor | None = None) -> Tensor:
        return apply_linear(x, weight[0], None, update)

    def compute_weight_gradient(self, grad_output: Tensor, x: Tensor) -> Tensor:
        if grad_output.shape[1] > 4 * x.shape[1]:  # A long, narrow result is slower.
            return multiply_matrices(x.T, grad_output).T[None]
        return multiply_matrices(grad_output.T, x)[None]

    def scatter_add_by_token(self, total: Tensor, rows: Tensor) -> None:
        # A token occurs once, apart from rows of padding, which are zero.
        total.index_add_(0, self.token_indices, rows.to(total.dtype))


def group_by_single_expert(expert_ids: Tensor, expert_count: int) -> list[ExpertGroup]:
    """From `expert_ids` [tokens, k]. It reads the experts' row counts on the host."""
    slot_count, top_k = expert_ids.numel(), expert_ids.shape[1]
    slots = expert_ids.flatten().argsort(stable=True)
    row_counts = expert_ids.flatten().bincount(minlength=expert_count).tolist()
    groups: list[ExpertGroup] = []
    for expert, (count, stop) in enumerate(zip(row_counts, accumulate(row_counts), strict=True)):
        if count:
            # oneDNN generates code for each shape.
            padding = -count % (ROW_MULTIPLE if count > ROW_MULTIPLE // 2 else 4)
            padded = functional.pad(slots[stop - count : stop], (0, padding), value=slot_count)
            token_indices = padded.clamp(max=slot_count - 1) // top_k
            groups.append(SingleExpert(slice(expert, expert + 1), padded, token_indices))
    return groups

"""All experts as one group, by `torch._grouped_mm`. Nothing here reads a value on the host.

torch itself does so on GPUs for which it has no grouped kernel, where it loops over the experts.
"""

import torch
from torch import Tensor
from torch.nn import functional


class GroupedMatmulExperts:
    """An `ExpertGroup`. Every width must be a multiple of 16 bytes."""

    experts = slice(None)

    def __init__(self, expert_ids: Tensor, expert_count: int) -> None:
        self._sorted_ids, self.slots = expert_ids.flatten().sort(stable=True)
        self.token_indices = self.slots // expert_ids.shape[1]
        all_ids = torch.arange(expert_count, device=expert_ids.device)
        self._offsets = torch.searchsorted(self._sorted_ids, all_ids, right=True, out_int32=True)
        self._rows_by_token = self.slots.argsort().view_as(expert_ids)

    def select_bias(self, bias: Tensor) -> Tensor:
        return bias.index_select(0, self._sorted_ids)

    def apply_linear(self, x: Tensor, weight: Tensor, update: Tensor | None = None) -> Tensor:
        output = torch._grouped_mm(x, weight.mT, self._offsets)
        return output if update is None else output.add_(update)

    def compute_weight_gradient(self, grad_output: Tensor, x: Tensor) -> Tensor:
        gradient = torch._grouped_mm(grad_output.T, x, self._offsets)
        # The result for an expert without rows is not documented to be zero.
        is_unused = self._offsets.diff(prepend=self._offsets.new_zeros(1)) == 0
        return gradient.masked_fill_(is_unused[:, None, None], 0)

    def scatter_add_by_token(self, total: Tensor, rows: Tensor) -> None:
        total += functional.embedding_bag(self._rows_by_token, rows, mode="sum")

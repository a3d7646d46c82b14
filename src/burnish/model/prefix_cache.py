"""The keys and values of a shared prefix in one layer, which several micro-batches attend to."""

import torch
from torch import Tensor

from burnish.kernels.portable.attention import AttentionFunction


class PrefixCache:
    """Each micro-batch but the last attends to `detached_kv`, which accumulate their gradients.

    The last one attends to `attached_kv`, so its backward pass continues through the prefix.
    """

    def __init__(self) -> None:
        self.attached_kv: list[Tensor] = []
        self.detached_kv: list[Tensor] = []

    def record_kv(self, attend: AttentionFunction, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.attached_kv:  # Gradient checkpointing calls this a second time.
            self.attached_kv = [k, v]
            self.detached_kv = [x.detach().float().requires_grad_(x.requires_grad) for x in (k, v)]
        return attend(q, k, v)

    def attach_gradients(self) -> list[Tensor]:
        """Returns `attached_kv`, whose gradients will include the accumulated ones."""
        for attached, detached in zip(self.attached_kv, self.detached_kv, strict=True):
            if (total := detached.grad) is not None:
                attached.register_hook(lambda grad, total=total: (grad + total).to(grad.dtype))
        return self.attached_kv


def attend_with_prefix(
    prefix_kv: list[Tensor], attend: AttentionFunction, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    prefix_k, prefix_v = prefix_kv
    return attend(q, torch.cat([prefix_k.to(k.dtype), k]), torch.cat([prefix_v.to(v.dtype), v]))

"""The delta rule on one chunk of tokens, forward and backward."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn import functional

from burnish.kernels.portable.delta_net.inputs import Chunk

# Far below fp32's rounding error. On a CPU, `exp` is 15 times slower if its result underflows.
_MIN_LOG_DECAY = -30.0


def _exponentiate(log_decay: Tensor) -> Tensor:
    return log_decay.clamp_min(_MIN_LOG_DECAY).exp_()


def advance_state(state: Tensor | None, k: Tensor, updates: Tensor, log_decay: Tensor) -> Tensor:
    """The state after a chunk. None stands for a zero state."""
    remaining = log_decay.flip(1).cumsum(1).flip(1)
    write_decay = _exponentiate(functional.pad(remaining[:, 1:], (0, 1)))
    new_state = (k * write_decay[..., None]).mT @ updates
    if state is None:
        return new_state
    return new_state.addcmul_(state, _exponentiate(remaining[:, :1, None]))


class ChunkRule:
    """The delta rule on a chunk of n tokens. Its tensors are [value heads, n, ...].

    Queries and keys both read the state and the earlier updates, so `qk` [value heads, 2n, key dim]
    stacks them, and one matmul serves both.
    """

    def __init__(self, qk: Tensor, beta: Tensor, log_decay: Tensor, chunk: Chunk) -> None:
        self.qk, self.beta, self.log_decay, self.chunk = qk, beta[..., None], log_decay, chunk
        self.length = length = beta.shape[1]
        self.k = qk[:, length:]
        identity = torch.eye(length, dtype=qk.dtype, device=qk.device)
        # decay[i, j] covers the tokens j < t <= i. A difference of cumulative sums would lose the
        # small terms that follow a large one.
        terms = log_decay[..., None].expand(-1, -1, length).tril(-1)
        self.decay = identity if chunk.is_independent else _exponentiate(terms.cumsum(1)).tril_()
        self.read_decay = _exponentiate(log_decay.cumsum(1))[..., None]
        self.scores = qk @ self.k.mT
        self.attention = self.scores[:, :length] * self.decay
        # The decay factors out of the inverse, so the solver meets no subnormal products of decays.
        system = self.scores[:, length:] * self.beta
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        self.inverse = self.decay * inverse

    def forward(self, v: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the updates."""
        transform = self.inverse * self.beta.mT
        if state is None:
            updates = transform @ v
            return self.attention @ updates, updates
        q_read, k_read = (self.qk @ state).chunk(2, 1)
        updates = transform @ torch.addcmul(v, k_read, self.read_decay, value=-1)
        return (self.attention @ updates).addcmul_(q_read, self.read_decay), updates

    def backward(
        self, grad_output: Tensor, grad_next_state: Tensor | None, updates: Tensor, state: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """Return the gradients of `qk`, `v`, `log(beta)`, `log_decay` and `state`."""
        length, qk, k = self.length, self.qk, self.k
        grad_updates = self.attention.mT @ grad_output
        if grad_next_state is not None:
            write_decay = self.decay[:, -1, :, None]
            grad_updates.baddbmm_(k * write_decay, grad_next_state)
        grad_updates = self.inverse.mT @ grad_updates  # Now through the later updates too.
        grad_v = grad_updates * self.beta
        grad_reads = torch.stack([grad_output, -grad_v], 1)  # Of what q and k read.

        grad_scores = grad_reads.flatten(1, 2) @ updates.mT
        grad_blocks = grad_scores.unflatten(1, (2, length)).mul_(self.decay.unsqueeze(-3))
        grad_blocks[:, 1].diagonal(dim1=1, dim2=2).zero_()  # A key does not read its own update.
        grad_qk = grad_scores @ k
        grad_k = grad_scores.mT @ qk
        # log_decay[t] scales each read at i >= t of a write at j < t. Column t of `path_sums` has
        # the sum over j < t for each i; the state is a write before the first token.
        paths = (grad_scores * self.scores).unflatten(1, (2, length)).sum(1)
        grad_state = None
        state_paths = torch.zeros_like(self.beta)
        if state is not None:
            grad_reads = grad_reads.mul_(self.read_decay[:, None]).flatten(1, 2)
            grad_state, grad_readers = qk.mT @ grad_reads, grad_reads @ state.mT
            state_paths += vecdot(grad_readers, qk).view(-1, 2, length, 1).sum(1)
            grad_qk += grad_readers
            if grad_next_state is not None:
                chunk_decay = self.read_decay[:, -1:]
                grad_state.addcmul_(grad_next_state, chunk_decay)
                product = vecdot(grad_next_state.flatten(1), state.flatten(1))
                state_paths[:, -1:] += product[:, None, None] * chunk_decay
        if grad_next_state is not None:  # The next state is a read at the last token.
            grad_writers = (updates @ grad_next_state.mT).mul_(write_decay)
            paths[:, -1] += vecdot(grad_writers, k)
            grad_k += grad_writers
        grad_qk[:, length:] += grad_k
        path_sums = torch.cat([state_paths, paths[..., :-1]], 2).cumsum(2)
        return grad_qk, grad_v, vecdot(grad_updates, updates), path_sums.tril_().sum(1), grad_state

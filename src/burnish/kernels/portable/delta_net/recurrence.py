"""All that a gated delta net computes between its two projections, on packed sequences.

q, k and v pass through a causal depthwise convolution and SiLU, and q and k are L2-normalized. Each
value head has a state S [key dim, value dim], which is zero at the start of a sequence:

    S = exp(log_decay[t]) * S
    update[t] = beta[t] * (v[t] - k[t] @ S)
    S = S + outer(k[t], update[t])
    output[t] = q[t] @ S

The output is RMS-normalized and multiplied by silu(gate). A chunk of tokens goes through all these
steps in fp32 while it is in the cache; its updates are the solution of one triangular system. The
backward pass recomputes everything but the updates and the outputs, so no state is saved.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn import functional

from burnish.kernels.portable.attention import find_sequence_offsets
from burnish.kernels.portable.delta_net.chunk_rule import ChunkRule, advance_state
from burnish.kernels.portable.delta_net.convolution import Convolution
from burnish.kernels.portable.delta_net.inputs import (
    Chunk,
    DeltaNetConfig,
    DeltaNetInputs,
    DeltaNetWeights,
    RecurrencePlan,
    compute_gates,
)

CPU_CHUNK_SIZE = 64
GPU_CHUNK_SIZE = 256  # There the time is that of the kernel launches.
_L2_NORM_EPSILON = 1e-6


def get_sequence_offsets(ends: np.ndarray) -> np.ndarray:
    """Each sequence's first token index, followed by the token count."""
    if (offsets := find_sequence_offsets(ends)) is None:
        raise ValueError("`ends` has a shared prefix, which a recurrent layer does not support.")
    return offsets


def plan_recurrence(ends: np.ndarray, device: torch.device) -> RecurrencePlan:
    """Return the function for one micro-batch, for all layers."""
    chunk_size = CPU_CHUNK_SIZE if device.type == "cpu" else GPU_CHUNK_SIZE
    spans = pairwise(get_sequence_offsets(ends).tolist())
    sequences: list[list[Chunk]] = []
    for has_one_token, group in groupby(spans, lambda span: span[1] - span[0] == 1):
        run = list(group)
        if has_one_token:
            slices = _split_range(run[0][0], run[-1][1], chunk_size)
            sequences += [[Chunk(tokens, 0, True, is_independent=True)] for tokens in slices]
            continue
        for start, stop in run:
            slices = _split_range(start, stop, chunk_size)
            sequences.append([Chunk(x, x.start - start, x.stop == stop) for x in slices])
    return partial(_apply_delta_net, sequences)


def _split_range(start: int, stop: int, size: int) -> list[slice]:
    return [slice(index, min(index + size, stop)) for index in range(start, stop, size)]


def _apply_delta_net(
    sequences: list[list[Chunk]],
    config: DeltaNetConfig,
    projected: Tensor,
    weights: DeltaNetWeights,
) -> Tensor:
    return _DeltaNetFunction.apply(sequences, config, projected, *weights)


def _compute_inverse_norm(x: Tensor, epsilon: float, divisor: int = 1) -> Tensor:
    """Compute `rsqrt(sum(x**2) / divisor + epsilon)` over the last dimension."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norm.square_().div_(divisor).add_(epsilon).rsqrt_()


def _backpropagate_norm(grad: Tensor, x: Tensor, inverse_norm: Tensor, divisor: int = 1) -> Tensor:
    """Overwrite `grad`, the gradient of `x * inverse_norm`, with that of `x`."""
    coefficient = vecdot(grad, x).unsqueeze(-1).mul_(inverse_norm.square())
    return grad.addcmul_(x, coefficient, value=-1 / divisor).mul_(inverse_norm)


class _DeltaNet:
    """One layer on one micro-batch. Its methods take and return fp32 tensors of one chunk."""

    def __init__(self, config: DeltaNetConfig, projected: Tensor, weights: DeltaNetWeights) -> None:
        self.config, self.weights = config, weights
        self.inputs = config.split_inputs(projected)
        self.kernels = config.split_channels(weights.convolution)
        self.beta, self.log_decay = (x.T.contiguous() for x in compute_gates(self.inputs, weights))
        self.qk_scales = config.key_dim**-0.5, 1.0

    def convolve_inputs(self, chunk: Chunk) -> list[Convolution]:
        """The convolutions of q, k and v."""
        return [Convolution(self.inputs[i], self.kernels[i], chunk) for i in range(3)]

    def split_value_heads(self, x: Tensor) -> Tensor:
        """Map [n, key heads, group size * value dim] to [n, value heads, value dim]."""
        return x.reshape(len(x), -1, self.config.value_dim)

    def normalize_heads(self, parts: Sequence[Tensor], scales: Sequence[float]) -> Tensor:
        """Normalize `parts` [n, key heads, dim], and stack them as [value heads, rows, dim]."""
        length, head_count, dim = parts[0].shape
        stacked = parts[0].new_empty(head_count, self.config.group_size, len(parts), length, dim)
        for x, scale, destination in zip(parts, scales, stacked.unbind(2), strict=True):
            factor = _compute_inverse_norm(x, _L2_NORM_EPSILON).mul_(scale).transpose(0, 1)
            repeated = x.transpose(0, 1)[:, None].expand_as(destination)
            torch.mul(repeated, factor[:, None], out=destination)
        return stacked.view(self.config.value_head_count, -1, dim)

    def backpropagate_qk(self, grad_qk: Tensor, q: Tensor, k: Tensor) -> Iterator[Tensor]:
        """The backward pass of `normalize_heads`."""
        grads = grad_qk.view(self.config.key_head_count, -1, 2, len(q), self.config.key_dim)
        grads = grads.sum(1) if self.config.group_size > 1 else grads[:, 0]
        for x, scale, grad in zip((q, k), self.qk_scales, grads.unbind(1), strict=True):
            grad = torch.mul(grad.transpose(0, 1), scale, out=torch.empty_like(x))
            yield _backpropagate_norm(grad, x, _compute_inverse_norm(x, _L2_NORM_EPSILON))

    def create_rule(self, q: Tensor, k: Tensor, chunk: Chunk) -> ChunkRule:
        qk = self.normalize_heads([q, k], self.qk_scales)
        return ChunkRule(qk, self.beta[:, chunk.tokens], self.log_decay[:, chunk.tokens], chunk)

    def recompute_states(self, sequence: list[Chunk], updates: Tensor) -> list[Tensor | None]:
        """The state before each chunk of `sequence`."""
        states: list[Tensor | None] = [None]
        for chunk in sequence[:-1]:
            k = Convolution(self.inputs.k, self.kernels[1], chunk).output
            k, log_decay = self.normalize_heads([k], [1.0]), self.log_decay[:, chunk.tokens]
            states.append(advance_state(states[-1], k, updates[:, chunk.tokens].float(), log_decay))
        return states

    def apply_gated_norm(self, output: Tensor, chunk: Chunk) -> Tensor:
        """`output` is [n, value heads, value dim]."""
        gated = functional.silu(self.split_value_heads(self.inputs.gate[chunk.tokens].float()))
        inverse_rms = _compute_inverse_norm(output, self.config.norm_epsilon, output.shape[2])
        return gated.mul_(output).mul_(inverse_rms).mul_(self.weights.norm)

    def backpropagate_gated_norm(
        self, grad: Tensor, output: Tensor, chunk: Chunk, grad_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `output` and of the gate, and add to `grad_weight`."""
        gate = self.split_value_heads(self.inputs.gate[chunk.tokens].float())
        inverse_rms = _compute_inverse_norm(output, self.config.norm_epsilon, output.shape[2])
        normalized, activated = output * inverse_rms, functional.silu(gate)
        if grad_weight is not None:
            grad_weight += (grad * activated).mul_(normalized).sum((0, 1))
        grad = grad * self.weights.norm
        grad_gate = torch.ops.aten.silu_backward(normalized.mul_(grad), gate)
        grad = _backpropagate_norm(grad.mul_(activated), output, inverse_rms, output.shape[2])
        return grad, grad_gate

    def backpropagate_gates(
        self, grad_log_beta: Tensor, grad_log_decay: Tensor, grads: DeltaNetInputs
    ) -> tuple[Tensor, Tensor]:
        """Write the logits' `grads`; return the gradients of `log_decay_rate` and `decay_bias`."""
        logits = self.inputs.decay_logits.flatten(1).float() + self.weights.decay_bias
        grad_logits = -grad_log_decay.T * self.weights.log_decay_rate.exp() * logits.sigmoid()
        shape = grads.decay_logits.shape
        grads.decay_logits.copy_(grad_logits.reshape(shape))
        grads.beta_logits.copy_((grad_log_beta * (1 - self.beta)).T.reshape(shape))
        return vecdot(grad_log_decay, self.log_decay), grad_logits.sum(0)


class _DeltaNetFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sequences: list[list[Chunk]],
        config: DeltaNetConfig,
        projected: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        net = _DeltaNet(config, projected, DeltaNetWeights(*weights))
        token_count, head_count = len(projected), config.value_head_count
        gated_outputs = projected.new_empty(token_count, head_count * config.value_dim)
        outputs = projected.new_empty(token_count, head_count, config.value_dim)
        updates = projected.new_empty(head_count, token_count, config.value_dim)
        for sequence in sequences:
            state = None
            for chunk in sequence:
                q, k, v = (convolution.output for convolution in net.convolve_inputs(chunk))
                rule = net.create_rule(q, k, chunk)
                output, update = rule.forward(net.split_value_heads(v).transpose(0, 1), state)
                if not chunk.is_last:
                    state = advance_state(state, rule.k, update, rule.log_decay)
                output = output.transpose(0, 1)
                outputs[chunk.tokens], updates[:, chunk.tokens] = output, update
                gated_outputs[chunk.tokens] = net.apply_gated_norm(output, chunk).flatten(1)
        ctx.sequences, ctx.config = sequences, config
        ctx.save_for_backward(projected, outputs, updates, *weights)
        return gated_outputs

    @staticmethod
    def backward(ctx: Any, grad_gated_outputs: Tensor) -> tuple[Tensor | None, ...]:
        projected, outputs, updates, *weights = ctx.saved_tensors
        config, net = ctx.config, _DeltaNet(ctx.config, projected, DeltaNetWeights(*weights))
        grad_projected = projected.new_empty(projected.shape)
        grads = config.split_inputs(grad_projected)
        grad_log_beta, grad_log_decay = torch.empty_like(net.beta), torch.empty_like(net.beta)
        is_trained = DeltaNetWeights(*ctx.needs_input_grad[3:])
        grad_norm = torch.zeros_like(net.weights.norm) if is_trained.norm else None
        grad_convolution, grad_kernels = None, [None] * 3
        if is_trained.convolution:
            grad_convolution = torch.zeros_like(net.weights.convolution)
            grad_kernels = config.split_channels(grad_convolution)

        for sequence in ctx.sequences:
            states, grad_state = net.recompute_states(sequence, updates), None
            for chunk in reversed(sequence):
                tokens = chunk.tokens
                grad_gated = net.split_value_heads(grad_gated_outputs[tokens].float())
                grad_output, grad_gate = net.backpropagate_gated_norm(
                    grad_gated, outputs[tokens].float(), chunk, grad_norm
                )
                convolutions = net.convolve_inputs(chunk)
                q, k, v = (convolution.output for convolution in convolutions)
                grad_qk, grad_v, *grad_gates, grad_state = net.create_rule(q, k, chunk).backward(
                    grad_output.transpose(0, 1),
                    grad_state,
                    updates[:, tokens].float(),
                    states.pop(),
                )
                grads.gate[tokens] = grad_gate.reshape(v.shape)
                grad_log_beta[:, tokens], grad_log_decay[:, tokens] = grad_gates
                grad_v = grad_v.transpose(0, 1).reshape(v.shape)
                for index, grad in enumerate([*net.backpropagate_qk(grad_qk, q, k), grad_v]):
                    convolutions[index].backward(grad, grads[index], grad_kernels[index])
        grad_rate, grad_bias = net.backpropagate_gates(grad_log_beta, grad_log_decay, grads)
        return None, None, grad_projected, grad_convolution, grad_rate, grad_bias, grad_norm

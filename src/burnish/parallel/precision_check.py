"""Whether a model's real weights tolerate 16 bits, or rounding errors dominate its gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import Sample
from burnish.model.runner import ModelRunner
from burnish.objectives.sft import SFTObjective
from burnish.parallel.step_loss import StepLoss
from burnish.parallel.strategy import ParallelStrategy

_MIN_GRADIENT_COSINE = 0.8
_MAX_MEAN_LOGPROB_ERROR = 0.085


@contextmanager
def _add_rounding_noise(runner: ModelRunner) -> Iterator[None]:
    """To every matmul. With noise on the input alone, large outputs would round as before."""

    def perturb_output(x: Tensor) -> Tensor:
        noise = torch.randn_like(x, dtype=torch.float32) * torch.finfo(runner.dtype).eps / 4
        return (x * (1 + noise)).to(x.dtype)

    model = runner.model.eval()
    input_model = model.get_encoder() if model.config.is_encoder_decoder else model
    torch.manual_seed(0)
    for projection in runner.projections:
        projection.perturb_output = perturb_output
    embedding = input_model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, output: perturb_output(output)):
        yield
    for projection in runner.projections:
        projection.perturb_output = None


def is_precision_sufficient(strategy: ParallelStrategy, samples: Sequence[Sample]) -> bool:
    """Whether the gradient keeps its direction under two draws of rounding noise.

    That needs no fp32 copy of the model. If nothing is trained, it compares log-probabilities.
    """
    runner, dist_context = strategy.runner, strategy.dist_context
    token_count = sum(sample.trained_token_count for sample in samples)
    scale = torch.full((), 1 / token_count, device=runner.device)

    def sample_gradient() -> Tensor:
        strategy.accumulate_gradients(samples, StepLoss(SFTObjective(), scale))
        gradients = (gradient.flatten() for gradient in strategy.get_owned_gradients())
        entries = torch.cat([scale.new_zeros(1), *(x[:: len(x) // 4096 | 1] for x in gradients)])
        strategy.zero_gradients()
        return entries

    with _add_rounding_noise(runner):
        if not any(dist_context.all_gather(bool(strategy.trainable_parameters))):
            first, second = (np.concatenate(strategy.score_samples(samples)) for _ in range(2))
            return bool(np.abs(first - second).mean() < _MAX_MEAN_LOGPROB_ERROR)
        a, b = sample_gradient(), sample_gradient()
    ab, aa, bb = dist_context.all_reduce_sum(torch.stack([a @ b, a @ a, b @ b])).tolist()
    return ab >= _MIN_GRADIENT_COSINE * (aa * bb) ** 0.5  # A perfect fit has a zero gradient.

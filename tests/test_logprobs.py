"""What objectives need of a runner: differentiable log-probabilities, and the base model's."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runner_support import (
    CPU,
    assert_results_close,
    build_model,
    compute_runner_gradients,
    create_overlapping_samples,
    create_random_samples,
    get_gradients,
)

from burnish.data.sample import Sample, get_sequences
from burnish.kernels.portable.fused import FusedFunctions
from burnish.model.fast_runner import FastRunner
from burnish.model.hf_runner import HFRunner
from burnish.model.placement import Placement
from burnish.objectives.base import sum_segments


class NonlinearObjective:
    """Each token's gradient depends on the sample's other tokens, and has either sign."""

    def get_token_weights(self, samples):
        return None

    def compute_losses(self, samples, logprobs):
        counts = [sample.trained_token_count for sample in samples]
        return (1 + sum_segments(logprobs.sin(), counts) / torch.tensor(counts)).exp()[:, None]


def create_runner(runner_class, model, dtype=torch.float32, **options):
    functions = [FusedFunctions()] if runner_class is FastRunner else []
    return runner_class(copy.deepcopy(model), Placement(dtype, CPU, **options), *functions)


def compute_hf_logprobs(model, samples):
    logprobs = []
    for sequence in get_sequences(samples):
        input_ids = torch.tensor(sequence.token_ids).long()
        all_logprobs = model(input_ids[None]).logits[0, :-1].log_softmax(-1)
        logprobs.append(all_logprobs.gather(1, input_ids[1:, None])[sequence.loss_mask[1:], 0])
    return torch.cat(logprobs)


def compute_expected_result(model, samples):
    model = copy.deepcopy(model)
    loss = NonlinearObjective().compute_losses(samples, compute_hf_logprobs(model, samples)).sum()
    loss.backward()
    return loss.item(), get_gradients(model)


def group_in_pairs(samples):
    sequences = get_sequences(samples)
    return [Sample(tuple(sequences[index : index + 2])) for index in range(0, len(sequences), 2)]


@pytest.mark.parametrize("runner_class", [FastRunner, HFRunner])
@pytest.mark.parametrize(
    ("model_type", "method", "new_token_ids"),
    [
        ("llama", "lora", []),  # A frozen head.
        ("gemma2", "lora", []),  # With soft-capping.
        ("mistral", "full", []),  # A trained head.
        ("llama", "full", []),  # Tied to the embedding.
        ("mistral", "lora", [3, 7]),  # Some trained rows.
    ],
)
def test_nonlinear_loss_has_hf_gradients(runner_class, model_type, method, new_token_ids):
    model = build_model(model_type, method, new_token_ids)
    samples = group_in_pairs(create_random_samples([17, 2, 40, 9, 3]))
    expected = compute_expected_result(model, samples)
    for dtype, tolerance in ((torch.float32, 2e-4), (torch.bfloat16, 0.15)):
        runner = create_runner(runner_class, model, dtype)
        batches = runner.split_batch(samples, 60)
        actual = compute_runner_gradients(runner, batches, 1, NonlinearObjective())
        assert_results_close(actual, expected, tolerance)


@given(
    st.lists(st.sampled_from([0, 9, 140, 170, 999]), min_size=1, max_size=7),
    st.sampled_from([1, 220, 999]),
)
def test_split_keeps_sequences_of_sample_together(shared_lengths, max_tokens):
    shapes = [(0, 200, 180), *((length, 20, 180) for length in shared_lengths)]
    model, samples = build_model("llama", "lora"), create_overlapping_samples(shapes, 0)
    samples, runner = group_in_pairs(samples), create_runner(FastRunner, model)
    batches = runner.split_batch(samples, max_tokens)
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, samples))
    actual = compute_runner_gradients(runner, batches, 0, NonlinearObjective())
    assert_results_close(actual, compute_expected_result(model, samples))


@pytest.mark.parametrize("runner_class", [FastRunner, HFRunner])
@pytest.mark.parametrize(
    ("method", "new_token_ids", "quantize"),
    [("lora", [3, 7], "none"), ("lora", [], "int8"), ("dora", [], "none"), ("loha", [], "none")],
)
def test_disabled_adapters_give_base_model(runner_class, method, new_token_ids, quantize):
    model, samples = build_model("llama", method, new_token_ids), create_random_samples([40, 30])
    base_model = build_model("llama", "full")
    base_weights = {
        name.replace(".token_adapter", "").replace(".base_layer", ""): weight
        for name, weight in model.state_dict().items()
    }
    assert not base_model.load_state_dict(base_weights, strict=False).missing_keys
    runner = create_runner(runner_class, model, quantize=quantize)
    policy_logprobs = runner.compute_logprobs(samples).logprobs
    with runner.disable_adapters():
        reference_logprobs = runner.compute_logprobs(samples).logprobs
    assert not reference_logprobs.requires_grad
    tolerance = 1e-4 if quantize == "none" else 0.03
    expected = compute_hf_logprobs(base_model, samples)
    torch.testing.assert_close(reference_logprobs, expected, atol=tolerance, rtol=0)
    assert (policy_logprobs - expected).abs().max() > 3 * tolerance
    assert torch.equal(runner.compute_logprobs(samples).logprobs, policy_logprobs)

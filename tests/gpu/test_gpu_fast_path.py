"""The fast path with GPU kernels matches Hugging Face's model, and falls back kernel by kernel."""

import copy
from dataclasses import replace

import pytest
import torch
from gpu_support import DEVICE, DTYPE, HAS_GPU, create_prefix_tree, needs_gpu, needs_triton
from mock_graphs import install_mock_graphs
from runner_support import (
    assert_results_close,
    build_model,
    compute_hf_gradients,
    compute_runner_gradients,
    create_options,
    create_overlapping_samples,
    get_gradients,
)
from test_logprobs import compute_hf_logprobs
from tiny import COMPOSED_FAMILIES, FAST_FAMILIES, create_tiny_config

from burnish.data.shared_prefixes import PrefixGroup
from burnish.kernels.cuda.config import TRITON_KERNELS, KernelConfig
from burnish.kernels.portable import fused
from burnish.model.fast_runner import FastRunner
from burnish.model.kernel_selection import get_candidate_kernels, get_row_padding
from burnish.model.placement import Placement
from burnish.model.runner_config import RunnerConfig, verify_runner_config

pytestmark = needs_triton
TOLERANCE = 0.08 if HAS_GPU else 0.01


def create_placement(model, method, excluded=()):
    options = create_options(method)
    kernels = get_candidate_kernels(model, options, DTYPE, DEVICE).exclude(excluded)
    return Placement(DTYPE, DEVICE, kernels=kernels, row_padding=get_row_padding(options, kernels))


def create_runner(model, placement):
    return FastRunner(copy.deepcopy(model), placement, fused.FusedFunctions())


def scale_trained_parameters(*models):
    for model in models:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data *= 0.8


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", FAST_FAMILIES)
def test_fast_path_matches_hf_model_after_weight_refresh(model_type, method):
    model, samples = build_model(model_type, method), create_prefix_tree(1, 4, 16)
    runner = create_runner(model, create_placement(model, method))
    scale_trained_parameters(model, runner.model)
    runner.refresh_weights()
    assert runner.count_tokens(samples) < sum(sample.token_count for sample in samples)
    actual = compute_runner_gradients(runner, [samples])
    assert_results_close(actual, compute_hf_gradients(model, samples), TOLERANCE)


@pytest.mark.parametrize(
    ("method", "lora", "new_token_ids"),
    [("lora", {"targets": ["k_proj", "down_proj"], "rank": 3}, [3, 7]), ("dora", {}, [])],
)
def test_adapter_variants_with_gradient_checkpointing(method, lora, new_token_ids):
    model, samples = build_model("qwen3", method, new_token_ids, lora), create_prefix_tree(1, 3, 12)
    runner = create_runner(model, create_placement(model, method))
    micro_batches = runner.split_batch(samples, 15)
    actual = compute_runner_gradients(runner, micro_batches, checkpointed_layer_count=1)
    assert_results_close(actual, compute_hf_gradients(model, samples), TOLERANCE)


@pytest.mark.parametrize("method", ["lora", "full"], ids=["frozen_head", "trained_head"])
def test_nonlinear_loss_has_hf_gradients(method):
    def run_backward(model, logprobs):
        loss = (1 + logprobs.sin().mean()).exp()  # Each token's gradient has either sign.
        loss.backward()
        return loss.item(), get_gradients(model)

    model, samples = build_model("qwen3", method), create_prefix_tree(1, 4, 16)
    runner = create_runner(model, create_placement(model, method))
    assert runner.backend.kernels.names >= TRITON_KERNELS
    actual = run_backward(runner.model, runner.compute_logprobs(samples).logprobs)
    expected = run_backward(model, compute_hf_logprobs(model, samples))
    assert_results_close(actual, expected, TOLERANCE)


def test_prefix_cache_is_shared_by_micro_batches():
    model = build_model("mistral", "lora", sliding_window=150)
    samples = create_overlapping_samples([(0, 150, 145), *[(140, 20, 145)] * 2], 0)
    runner = create_runner(model, create_placement(model, "lora"))
    micro_batches = runner.split_batch(samples, 10)
    assert [type(micro_batch) for micro_batch in micro_batches] == [PrefixGroup] * 3
    actual = compute_runner_gradients(runner, micro_batches)
    assert_results_close(actual, compute_hf_gradients(model, samples), TOLERANCE)


def test_row_padding_does_not_change_lora_dropout():
    model, results = build_model("qwen3", "lora", lora={"dropout": 0.3}), []
    placement = create_placement(model, "lora")
    for row_padding in (placement.row_padding, 0):
        runner = create_runner(model, replace(placement, row_padding=row_padding))
        torch.manual_seed(1)
        results.append(compute_runner_gradients(runner, [create_prefix_tree(1, 3, 12)]))
    assert_results_close(*results, TOLERANCE)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_portable_kernels_on_gpu(method, dtype):
    model, samples = build_model("gemma2", method), create_prefix_tree(1, 5, 200)
    runner = create_runner(model, Placement(dtype, DEVICE))
    tolerance = 2e-4 if dtype == torch.float32 else 0.01
    actual = compute_runner_gradients(runner, runner.split_batch(samples, 200))
    assert_results_close(actual, compute_hf_gradients(model, samples), tolerance)


@pytest.mark.parametrize(("model_type", "method"), [("qwen3", "lora"), ("gemma2", "full")])
def test_graphs_match_hf_model_as_weights_and_sizes_change(monkeypatch, model_type, method):
    model = build_model(model_type, method)
    runner = create_runner(model, create_placement(model, method))
    if not HAS_GPU:
        install_mock_graphs(monkeypatch, runner.buffers.gradients)
    runner.stack.enable_graphs(1000)
    seeds = range(6 if HAS_GPU else 2)
    for seed in seeds:
        samples = create_prefix_tree(seed, 5, 120 if HAS_GPU else 12)
        actual = compute_runner_gradients(runner, [samples[:2], samples[2:]])
        assert_results_close(actual, compute_hf_gradients(model, samples), TOLERANCE)
        runner.buffers.gradients.zero_()
        scale_trained_parameters(model, runner.model)
        runner.refresh_weights()
    assert 0 < len(runner.stack.graphs.graphs) < 2 * len(seeds)


@needs_gpu
def test_graph_dropout_depends_only_on_seed():
    model, losses = build_model("qwen3", "lora", lora={"dropout": 0.3}), []
    runner = create_runner(model, create_placement(model, "lora"))
    runner.stack.enable_graphs(1000)
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append(compute_runner_gradients(runner, [create_prefix_tree(0)])[0])
    assert losses[0] == losses[2] != losses[1]


def run_parity_check(model_type="qwen3", method="lora", excluded=(), rank=16):
    """Return the proposed and the verified `RunnerConfig`."""
    placement = create_placement(build_model(model_type, method), method, excluded)
    config = create_tiny_config(model_type, max_position_embeddings=1024 if HAS_GPU else 40)
    proposed = RunnerConfig(is_fast=True, kernels=placement.kernels)
    options = create_options(method, lora={"rank": rank})
    return proposed, verify_runner_config(proposed, config, options, placement)


@needs_gpu
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", FAST_FAMILIES | COMPOSED_FAMILIES)
def test_parity_check_passes(model_type, method):
    proposed, verified = run_parity_check(model_type, method)
    assert verified == proposed


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
def test_kernels_pass_parity_check_with_experts(model_type):
    """A delta net's four adapters of rank 20 exceed the row padding of 64."""
    proposed, verified = run_parity_check(model_type, rank=20)
    assert verified == proposed


@pytest.mark.parametrize("failure", ["compile", "mismatch"])
def test_parity_check_replaces_only_failing_kernel(monkeypatch, failure):
    from burnish.kernels.cuda import tree_attention

    run_key_backward = tree_attention.TreeAttention.run_key_backward

    def run_faulty_kernel(*arguments):
        if failure == "compile":
            raise RuntimeError("out of resource: shared memory")
        grad_k, grad_v = run_key_backward(*arguments)
        return grad_k, 0.8 * grad_v

    monkeypatch.setattr(tree_attention.TreeAttention, "run_key_backward", run_faulty_kernel)
    slow_when_interpreted = () if HAS_GPU else ("rms_norm", "rotary", "activation", "cross_entropy")
    proposed, verified = run_parity_check(excluded=slow_when_interpreted)
    assert verified.kernels == proposed.kernels.exclude(["tree_attention"])
    assert "weight_copy" in verified.kernels
    reason = "out of resource" if failure == "compile" else "the gradient of"
    assert f"(without tree_attention: {reason}" in str(verified)


def overwrite_gradient(accumulator, left, right):
    accumulator.copy_(left.float() @ right.float())


@pytest.mark.parametrize(
    ("name", "target", "faulty_function"),
    [
        ("weight_copy", "kernels.cuda.weight_copy.FusedWeightCopies.__call__", lambda _: None),
        (
            "gradient_accumulation",
            "model.projection.trainable.accumulate_matmul",
            overwrite_gradient,
        ),
    ],
)
def test_parity_check_covers_refresh_and_accumulation(monkeypatch, name, target, faulty_function):
    proposed = RunnerConfig(is_fast=True, kernels=KernelConfig(frozenset({name})))
    arguments = create_tiny_config("llama"), create_options("full"), Placement(DTYPE, DEVICE)
    assert verify_runner_config(proposed, *arguments) == proposed
    monkeypatch.setattr(f"burnish.{target}", faulty_function)
    assert f"fast path (without {name}: " in str(verify_runner_config(proposed, *arguments))

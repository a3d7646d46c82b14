"""Optimizations that change rounding or random draws, against reference implementations."""

import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from runner_support import (
    CPU,
    assert_results_close,
    build_model,
    compute_hf_gradients,
    compute_runner_gradients,
    create_random_samples,
)
from tiny import EXACT_SETTINGS, create_pairs, create_tiny_config, get_losses

import burnish
from burnish.data.sample import TokenSequence, create_samples
from burnish.kernels.cpu import shifted_softmax
from burnish.kernels.device import supports_int8_matmul
from burnish.kernels.portable import attention, fused
from burnish.kernels.portable.dropout import apply_dropout
from burnish.kernels.portable.linear import multiply_matrices, prepare_weight
from burnish.kernels.portable.logprobs import HeadWeights, compute_head_logprobs, gather_logprobs
from burnish.model.fast_runner import FastRunner
from burnish.model.hf_runner import HFRunner
from burnish.model.placement import Placement
from burnish.parallel.precision_check import is_precision_sufficient
from burnish.utils.distributed import DistributedContext

needs_int8 = pytest.mark.skipif(
    not (shutil.which("g++") and supports_int8_matmul(CPU)),
    reason="needs a C++ compiler and int8 matmuls",
)
needs_shifted_softmax = pytest.mark.skipif(
    not shifted_softmax.is_supported(torch.bfloat16, CPU), reason="needs oneDNN"
)


def create_runner(model, placement):
    return FastRunner(copy.deepcopy(model), placement, fused.FusedFunctions())


def create_head(weight):
    parameter = weight.float().requires_grad_()
    working_copy = prepare_weight(weight, should_pack=False)
    return HeadWeights(working_copy, parameter, None, None, fused.compute_cross_entropy)


@given(st.floats(0.001, 0.9), st.sampled_from([torch.float32, torch.bfloat16]), st.integers(0, 99))
def test_dropout_is_unbiased_and_independent(probability, dtype, seed):
    torch.manual_seed(seed)
    first, second = (
        apply_dropout(torch.ones(333, 601, dtype=dtype), probability).float() for _ in range(2)
    )
    assert (first == 0).float().mean() == pytest.approx(probability, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert (first + second == 0).float().mean() == pytest.approx(probability**2, abs=0.005)


def test_hf_runner_repeats_dropout_mask_in_gradient_checkpointing():
    config = create_tiny_config("t5", dropout_rate=0.3)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    samples = create_samples([TokenSequence(np.arange(2, 22, dtype=np.int32), np.arange(20) >= 12)])

    def run_step(checkpointed_layer_count, seed):
        runner = HFRunner(copy.deepcopy(model), Placement(torch.float32, CPU))
        torch.manual_seed(seed)
        return compute_runner_gradients(runner, [samples], checkpointed_layer_count)

    expected = run_step(0, seed=1)
    assert_results_close(run_step(4, seed=1), expected, tolerance=1e-6)
    assert run_step(0, seed=2)[0] != pytest.approx(expected[0])


@pytest.mark.parametrize("batch_shape", [(), (1,), (3,)])
def test_large_fp32_matmul_supports_all_memory_layouts(batch_shape):
    wide, narrow = torch.randn(*batch_shape, 256, 900), torch.randn(*batch_shape, 256, 32)
    for left, right in ((wide.mT, narrow), (narrow.mT, wide), (wide, wide.mT)):
        actual = multiply_matrices(left, right)
        torch.testing.assert_close(actual, left @ right, atol=1e-3, rtol=1e-4)
    x, weight, biases = torch.randn(3, 256, 256)
    lora_factor = narrow.view(-1, 32)[:256]
    actual = prepare_weight(weight, should_pack=False).forward(x, biases[0], [lora_factor] * 2)
    expected = x @ weight.T + biases[0] + lora_factor @ lora_factor.T
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@needs_shifted_softmax
@given(
    st.sampled_from([0.01, 1, 10, 40, 3000]),
    st.sampled_from([0, -100, 800]),
    st.sampled_from(["argmax", "argmin", "random"]),
    st.integers(1, 70),
)
def test_shifted_softmax_matches_float64(logit_scale, logit_offset, target_rule, row_count):
    torch.manual_seed(row_count)
    weight, hidden = torch.randn(301, 16) / 4, torch.randn(row_count, 16) * logit_scale
    weight[:, 0], hidden[:, 0] = 1, logit_offset
    head, hidden = create_head(weight.bfloat16()), hidden.bfloat16().requires_grad_()
    inputs = hidden, head.parameter
    fp64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logits = fp64_inputs[0] @ fp64_inputs[1].T
    scores = {"argmax": logits, "argmin": -logits, "random": torch.rand_like(logits)}[target_rule]
    target_ids = scores.argmax(1)
    expected = torch.nn.functional.cross_entropy(logits, target_ids, reduction="none") / 8
    actual = -compute_head_logprobs(hidden, head, target_ids, torch.tensor(1 / 8))
    torch.testing.assert_close(actual.double(), expected, rtol=0.01, atol=1e-9)
    (actual.sum() + expected.sum()).backward()
    for tensor, reference in zip(inputs, fp64_inputs, strict=True):
        assert (tensor.grad - reference.grad).norm() <= 0.02 * reference.grad.norm() + 1e-7


@needs_shifted_softmax
@pytest.mark.parametrize("factor", [torch.nan, torch.inf, 1e30])
def test_shifted_softmax_propagates_nan_and_overflow(factor):
    torch.manual_seed(0)
    hidden, head = torch.randn(8, 16).bfloat16(), create_head(torch.randn(301, 16).bfloat16())
    hidden[3] *= factor
    loss = -compute_head_logprobs(hidden, head, torch.arange(8), torch.ones(())).sum()
    assert not loss < 1e20


def test_precision_check_accepts_zero_gradient():
    model = build_model("llama", "full")
    samples = create_samples([TokenSequence(np.array([5, 6], np.int32), np.array([False, True]))])
    model.model.embed_tokens.weight.data[5] = 1
    model.lm_head.weight.data[6] = 100
    runner = FastRunner(model, Placement(torch.bfloat16, CPU), fused.FusedFunctions())
    strategy = SimpleNamespace(
        runner=runner,
        dist_context=DistributedContext(),
        trainable_parameters=dict(model.named_parameters()),
        accumulate_gradients=lambda batch, _: compute_runner_gradients(runner, [batch]),
        get_owned_gradients=lambda: [parameter.grad for parameter in model.parameters()],
        zero_gradients=lambda: None,
    )
    assert is_precision_sufficient(strategy, samples)
    assert not any(gradient.any() for gradient in strategy.get_owned_gradients())


def test_chunked_gather_logprobs_matches_cross_entropy():
    logits, target_ids = torch.randn(40, 70_000, requires_grad=True), torch.randint(70_000, (40,))
    actual = -gather_logprobs(logits.clone(), target_ids, torch.tensor(0.5))
    expected = torch.nn.functional.cross_entropy(logits, target_ids, reduction="none") / 2
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(losses.sum(), logits) for losses in (actual, expected))
    torch.testing.assert_close(*gradients)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=12), st.integers(0, 99))
def test_query_tiles_are_contiguous_and_aligned(lengths, prefix_length):
    tiles = [*attention._split_queries(np.cumsum([prefix_length, *lengths]).tolist(), 256)]
    indices = [index for tile in tiles for index in range(tile.start, tile.stop)]
    assert indices == [*range(prefix_length, prefix_length + sum(lengths))]
    assert {tile.stop - tile.start for tile in tiles[:-1]} <= {*range(16, 257, 16)}
    assert tiles[-1].stop > tiles[-1].start


@pytest.mark.parametrize("method", ["lora", "full"])
def test_large_key_bias_preserves_bf16_accuracy(method):
    model, samples = build_model("gpt_neox", method), create_random_samples([17, 40])
    for layer in model.gpt_neox.layers:
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1, 2:] += 500
    runner = create_runner(model, Placement(torch.bfloat16, CPU))
    actual = compute_runner_gradients(runner, [samples])
    assert_results_close(actual, compute_hf_gradients(model, samples), 0.08)


@needs_int8
@pytest.mark.parametrize(("model_type", "lora"), [("llama", {}), ("gpt2", {"dropout": 0.2})])
def test_int8_matmul_matches_dequantized_weights(model_type, lora):
    model, samples = build_model(model_type, "lora", lora=lora), create_random_samples([17, 40, 9])
    for name, parameter in model.named_parameters():
        if name.endswith(("layernorm.weight", "ln_2.weight")):
            parameter.data[3] = 300  # An outlier channel. Its weights are scaled inversely.
        elif name.endswith(("_proj.base_layer.weight", "lora_A.default.weight")):
            parameter.data[:, 3] *= 0.003
        elif name.endswith("c_fc.base_layer.weight"):
            parameter.data[3] *= 0.003

    def run_step(uses_int8_matmul):
        placement = Placement(torch.float32, CPU, "int8", uses_int8_matmul=uses_int8_matmul)
        runner = create_runner(model, placement)
        torch.manual_seed(1)
        loss, gradients = compute_runner_gradients(runner, [samples])
        with torch.no_grad():
            eval_logprobs = runner.compute_logprobs(samples).logprobs
        return loss, torch.cat([*map(torch.flatten, gradients.values())]), eval_logprobs

    actual_loss, actual_gradient, actual_eval_logprobs = run_step(uses_int8_matmul=True)
    expected_loss, expected_gradient, expected_eval_logprobs = run_step(uses_int8_matmul=False)
    assert actual_loss != expected_loss
    assert actual_loss == pytest.approx(expected_loss, rel=2e-3)
    assert torch.equal(actual_eval_logprobs, expected_eval_logprobs)
    assert torch.cosine_similarity(actual_gradient, expected_gradient, dim=0) > 0.9


@needs_int8
def test_failed_precision_check_disables_int8_matmul_first(base_model, monkeypatch, capsys):
    settings = EXACT_SETTINGS | {"model": base_model, "data": create_pairs(16), "steps": 3}
    settings |= {"lr": 0.01, "quantize": "int8", "precision": "bf16", "compile": True}
    # Only the int8 kernels are compiled, to save time.
    monkeypatch.setattr("burnish.model.runner_config.get_compiled_functions", fused.FusedFunctions)
    int8_run = burnish.train(**settings, out="int8")
    assert "int8 matmuls" in capsys.readouterr().out
    monkeypatch.setattr(
        "burnish.parallel.builder.is_precision_sufficient",
        lambda strategy, _: not strategy.runner.placement.uses_int8_matmul,
    )
    fallback_run = burnish.train(**settings, out="fallback")
    assert "int8 matmuls" not in capsys.readouterr().out
    assert get_losses(int8_run) == pytest.approx(get_losses(fallback_run), abs=0.02)

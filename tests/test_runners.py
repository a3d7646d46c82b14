"""Both runners equal the Hugging Face model on each sequence alone."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runner_support import (
    CPU,
    assert_results_close,
    build_model,
    compute_hf_gradients,
    compute_runner_gradients,
    create_options,
    create_overlapping_samples,
    create_random_samples,
)
from tiny import FAST_FAMILIES, HF_FAMILIES, create_tiny_config

from burnish import UserError
from burnish.data.packing import split_by_length, split_evenly
from burnish.data.sample import Sample
from burnish.kernels.portable import fused
from burnish.kernels.portable.attention import AttentionConfig
from burnish.kernels.portable.dropout import FastDropoutMode
from burnish.model import families
from burnish.model.fast_runner import FastRunner
from burnish.model.hf_runner import HFRunner
from burnish.model.placement import Placement
from burnish.model.projection import create_projection
from burnish.model.runner_config import RunnerConfig, verify_runner_config


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", FAST_FAMILIES)
def test_fast_runner_equals_hf_model(model_type, method):
    model, samples = build_model(model_type, method), create_random_samples([17, 2, 40, 9, 3])
    expected = compute_hf_gradients(model, samples)
    for dtype, size, tolerance in (
        (torch.float32, 1000, 2e-4),
        (torch.float32, 25, 2e-4),
        (torch.float32, 1, 2e-4),
        (torch.bfloat16, 1000, 0.08),
        (torch.float16, 1000, 0.01),
    ):
        placement = Placement(dtype, CPU, packs_weights=size > 1)
        runner = FastRunner(copy.deepcopy(model), placement, fused.FusedFunctions())
        assert_results_close(
            compute_runner_gradients(runner, split_evenly(samples, size)), expected, tolerance
        )


@given(st.lists(st.integers(2, 60), min_size=1, max_size=7), st.integers(1, 200))
def test_any_split_equals_separate_sequences(lengths, size):
    model, samples = build_model("mistral", "lora"), create_random_samples(lengths)
    expected = compute_hf_gradients(model, samples)
    runner = FastRunner(model, Placement(torch.float32, CPU), fused.FusedFunctions())
    assert_results_close(compute_runner_gradients(runner, split_evenly(samples, size)), expected)


@pytest.mark.parametrize("targets", [[], ["k_proj", "down_proj"]])
@pytest.mark.parametrize("method", ["lora", "dora", "loha", "lokr"])
def test_adapters_equal_peft_with_gradient_checkpointing(method, targets):
    model, samples = (
        build_model("llama", method, lora={"targets": targets}),
        create_random_samples([17, 9]),
    )
    expected = compute_hf_gradients(model, samples)
    for dtype, tolerance in ((torch.float32, 2e-4), (torch.bfloat16, 0.1)):
        fast = FastRunner(copy.deepcopy(model), Placement(dtype, CPU), fused.FusedFunctions())
        for runner in (fast, HFRunner(copy.deepcopy(model), Placement(dtype, CPU))):
            assert_results_close(
                compute_runner_gradients(runner, [samples], checkpointed_layer_count=2),
                expected,
                tolerance,
            )


@pytest.mark.parametrize("method", ["lora", "dora"])
def test_adapter_dropout_equals_peft(method):
    model = build_model("llama", method, lora={"targets": ["down_proj"], "dropout": 0.3})
    layer, x = model.model.layers[0].mlp.down_proj.train(), torch.randn(9, 48)
    torch.manual_seed(1)
    with FastDropoutMode():
        expected = layer(x)
    torch.manual_seed(1)
    torch.testing.assert_close(
        create_projection([layer], Placement(torch.float32, CPU))(x), expected
    )


def test_gradient_checkpointing_repeats_dropout_masks():
    model, actual = (
        build_model("gpt2", "lora", lora={"dropout": 0.2}, attn_pdrop=0.3, resid_pdrop=0.2),
        [],
    )
    for checkpointed_layer_count in (0, 2):
        runner = FastRunner(
            copy.deepcopy(model), Placement(torch.float32, CPU), fused.FusedFunctions()
        )
        torch.manual_seed(1)
        actual.append(
            compute_runner_gradients(
                runner, [create_random_samples([30, 9])], checkpointed_layer_count
            )
        )
    assert_results_close(*actual, tolerance=1e-6)


_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [3.0] * 2}


@pytest.mark.parametrize(
    ("model_type", "config", "new_token_ids"),
    [
        ("gpt_neox", {"use_parallel_residual": False}, []),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, []),
        ("phi3", {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 32}, []),
        ("mistral", {"sliding_window": 300}, [3, 7]),
        ("gemma2", {}, [3, 7]),
    ],
)
def test_long_sequences_and_model_variants(model_type, config, new_token_ids):
    model, samples = (
        build_model(model_type, "lora", new_token_ids, **config),
        create_random_samples([700, 20, 30]),
    )
    expected = compute_hf_gradients(model, samples)
    runner = FastRunner(model, Placement(torch.float32, CPU), fused.FusedFunctions())
    assert_results_close(
        compute_runner_gradients(runner, runner.split_batch(samples, 1000)), expected
    )


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_runner_equals_hf_model_for_any_length():
    model, samples = build_model("qwen3", "lora"), create_random_samples([17, 40, 9, 2])
    expected = compute_hf_gradients(model, samples)
    runner = FastRunner(model, Placement(torch.float32, CPU), fused.get_compiled_functions())
    assert_results_close(compute_runner_gradients(runner, split_evenly(samples, 25)), expected)


_OVERLAP_SHAPES = st.tuples(
    st.sampled_from([0, 9, 140, 170, 999]),
    st.sampled_from([2, 30, 200]),
    st.sampled_from([1, 150, 999]),
)


@given(
    st.lists(_OVERLAP_SHAPES, min_size=1, max_size=7),
    st.sampled_from([1, 200, 999]),
    st.integers(0, 2),
)
def test_shared_prefixes_equal_separate_sequences(shapes, size, checkpointed_layer_count):
    model = build_model("mistral", "lora", sliding_window=150)
    samples = create_overlapping_samples([(0, 200, 999), *shapes], size)
    samples.append(Sample(samples[-1].sequences))
    expected, runner = (
        compute_hf_gradients(model, samples),
        FastRunner(model, Placement(torch.float32, CPU), fused.FusedFunctions()),
    )
    assert_results_close(
        compute_runner_gradients(
            runner, runner.split_batch(samples, size), checkpointed_layer_count
        ),
        expected,
    )


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2"])
def test_prefix_runs_once_for_all_micro_batches(model_type):
    model, samples = (
        build_model(model_type, "full"),
        create_overlapping_samples([(0, 630, 620), *[(600, 30, 620)] * 4], 0),
    )
    expected, embedded_token_counts = compute_hf_gradients(model, samples), []
    for dtype, tolerance in ((torch.float32, 2e-4), (torch.bfloat16, 0.08)):
        runner = FastRunner(copy.deepcopy(model), Placement(dtype, CPU), fused.FusedFunctions())
        runner.model.get_input_embeddings().register_forward_hook(
            lambda _, x, y: embedded_token_counts.append(len(y))
        )
        assert_results_close(
            compute_runner_gradients(runner, runner.split_batch(samples, 10)), expected, tolerance
        )
    assert embedded_token_counts == [600, *[32] * 5] * 2


@pytest.mark.parametrize("length", [30, 600])
def test_dropout_gradients_match_finite_differences(length):
    model = build_model("gpt2", "full", attn_pdrop=0.3, resid_pdrop=0.2, embd_pdrop=0.1)
    runner, samples = (
        FastRunner(model, Placement(torch.float32, CPU), fused.FusedFunctions()),
        create_random_samples([length]),
    )
    weight = model.transformer.h[0].attn.c_attn.weight

    def compute_loss_after(change):
        weight.data += change
        runner.refresh_weights()
        torch.manual_seed(1)
        return -runner.compute_logprobs(samples, torch.ones(())).logprobs.sum()

    compute_loss_after(0).backward()
    step = 0.02 * weight.grad / weight.grad.norm()
    loss_difference = compute_loss_after(step).item() - compute_loss_after(-2 * step).item()
    assert loss_difference == pytest.approx(2 * (weight.grad * step).sum().item(), rel=0.03)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", HF_FAMILIES)
def test_hf_runner_equals_separate_sequences(model_type, method):
    model, samples = build_model(model_type, method), create_random_samples([17, 2, 30, 9])
    expected = compute_hf_gradients(model, samples)
    for dtype, tolerance in ((torch.float32, 2e-4), (torch.bfloat16, 0.3)):
        runner = HFRunner(copy.deepcopy(model), Placement(dtype, CPU))
        runner.require_causal()
        assert_results_close(
            compute_runner_gradients(runner, split_by_length(samples, 64)), expected, tolerance
        )


def test_hf_runner_returns_router_loss():
    model = build_model("mixtral", "full", output_router_logits=True, router_aux_loss_coef=0.5)
    samples = create_random_samples([17])
    expected = compute_hf_gradients(model, samples)
    assert_results_close(
        compute_runner_gradients(HFRunner(model, Placement(torch.float32, CPU)), [samples]),
        expected,
    )


def test_bidirectional_model_is_refused():
    with pytest.raises(UserError, match="bidirectional attention"):
        HFRunner(build_model("bert", "full"), Placement(torch.float32, CPU)).require_causal()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", FAST_FAMILIES)
def test_parity_check_passes(model_type, method, dtype):
    assert verify_runner_config(
        RunnerConfig(True),
        create_tiny_config(model_type),
        create_options(method),
        Placement(dtype, CPU),
    ) == RunnerConfig(True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [{"config": AttentionConfig()}, {"rotary_key": None}])
def test_parity_check_detects_fault(monkeypatch, dtype, fault):
    def create_faulty_spec(model):
        spec = families.FAMILIES["llama"](model)
        layers = [replace(layer, mixer=replace(layer.mixer, **fault)) for layer in spec.layers]
        return replace(spec, layers=layers)

    monkeypatch.setitem(families.FAMILIES, "mistral", create_faulty_spec)
    runner_config = verify_runner_config(
        RunnerConfig(True), create_tiny_config("mistral"), create_options(), Placement(dtype, CPU)
    )
    assert "Hugging Face forward pass (the fast path failed its check" in str(runner_config)
    assert "differs" in str(runner_config)
    assert isinstance(
        runner_config.build_runner(build_model("mistral", "lora"), Placement(dtype, CPU)), HFRunner
    )

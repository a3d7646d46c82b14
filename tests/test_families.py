"""Experts, gated delta nets and the other composed layers equal Hugging Face's."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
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
from tiny import COMPOSED_FAMILIES, create_tiny_config

from burnish import UserError
from burnish.data.sample import TokenSequence
from burnish.data.shared_prefixes import pack_sequences
from burnish.kernels.cuda.config import KernelConfig
from burnish.kernels.portable.fused import FusedFunctions
from burnish.model.adapters import apply_adapters, describe_adapted_modules
from burnish.model.config import create_meta_model, read_config
from burnish.model.expert_weights import (
    EXPERT_WEIGHT_NAMES,
    get_expert_modules,
    orient_experts,
    read_expert_weights,
)
from burnish.model.fast_runner import FastRunner
from burnish.model.hf_runner import HFRunner
from burnish.model.layers.base import ActivationSettings
from burnish.model.linear_layers import get_decoder_layers, read_weight
from burnish.model.placement import Placement
from burnish.model.reduced_model import create_reduced_model, remove_skipped_layers
from burnish.model.runner_config import RunnerConfig, propose_runner_config, verify_runner_config

FP32 = Placement(torch.float32, CPU)


def create_runner(model, placement=FP32):
    return FastRunner(copy.deepcopy(model), placement, FusedFunctions())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", COMPOSED_FAMILIES)
def test_family_equals_hf_model(model_type, method):
    model = build_model(model_type, method)
    samples = create_overlapping_samples([(0, 150, 145), (140, 9, 145), (20, 9, 1), (0, 2, 1)], 0)
    expected = compute_hf_gradients(model, samples)
    for max_tokens, checkpointed_layer_count in (1000, 0), (1, 4):  # The second caches the prefix.
        runner = create_runner(model)
        batches = runner.split_batch(samples, max_tokens)
        actual = compute_runner_gradients(runner, batches, checkpointed_layer_count)
        assert_results_close(actual, expected)


@pytest.mark.parametrize("model_type", COMPOSED_FAMILIES)
def test_parity_check_passes(model_type):
    for method, dtype in ("lora", torch.bfloat16), ("full", torch.float16), (None, torch.float32):
        options = create_options(method or "lora")
        options = replace(options, method=method)
        config, placement = create_tiny_config(model_type), Placement(dtype, CPU)
        assert verify_runner_config(RunnerConfig(True), config, options, placement).note == ""


def test_reduced_model_has_each_kind_of_layer_and_few_experts():
    config = create_tiny_config(
        "qwen3_next",
        num_hidden_layers=9,
        num_experts=64,
        layer_types=["linear_attention"] * 5 + ["full_attention"] * 4,
        mlp_only_layers=[7],
    )
    model = create_reduced_model(config, create_options("full"), CPU)
    remove_skipped_layers(model)
    mixers = [getattr(x, "self_attn", None) or x.linear_attn for x in get_decoder_layers(model)]
    assert [mixer.layer_idx for mixer in mixers] == [0, 1, 5, 7]
    assert [len(x.down_proj) for x in get_expert_modules(model).values()] == [4, 4, 4]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_grouped_matmul_equals_hf_model(model_type, method):
    model = build_model(model_type, method, num_local_experts=24)  # Some experts get no token.
    samples = create_random_samples([7, 4])
    placement = Placement(torch.float32, CPU, kernels=KernelConfig(frozenset({"grouped_matmul"})))
    actual = compute_runner_gradients(create_runner(model, placement), [samples])
    assert_results_close(actual, compute_hf_gradients(model, samples))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_moe_text"])
def test_balancing_loss_equals_hf_and_is_not_in_logprobs(model_type):
    model = build_model(model_type, "full", output_router_logits=True, router_aux_loss_coef=0.5)
    samples, runner = create_random_samples([17]), create_runner(model)
    actual = compute_runner_gradients(runner, [samples], checkpointed_layer_count=1)
    assert_results_close(actual, compute_hf_gradients(model, samples))
    logprobs = runner.compute_logprobs(samples).logprobs
    with torch.no_grad():
        output = runner.compute_logprobs(samples)
    assert output.router_loss is None
    torch.testing.assert_close(output.logprobs, logprobs)


@pytest.mark.parametrize(
    ("model_type", "quantize"), [("gpt_oss", "nf4"), ("mixtral", "int8"), ("qwen2_moe", "nf4")]
)
def test_quantized_experts_equal_their_dequantized_weights(model_type, quantize):
    model, samples = build_model(model_type, "lora"), create_random_samples([17, 9])
    placement = Placement(torch.float32, CPU, quantize)
    if model_type == "qwen2_moe":
        runner = HFRunner(copy.deepcopy(model), placement)
    else:
        runner = create_runner(model, placement)
    experts = get_expert_modules(runner.model).values()
    assert [hasattr(module, "down_proj_codes") for module in experts] == [True, True]
    for module, quantized in zip(model.modules(), runner.model.modules(), strict=True):
        if hasattr(quantized, "codes"):
            module.weight.data = read_weight(quantized, torch.float32)
        for name in EXPERT_WEIGHT_NAMES if quantized in experts else ():
            weight = read_expert_weights(quantized, name, slice(None), torch.float32)
            original = getattr(module, name)
            assert 0 < (orient_experts(module, weight) - original).norm() < 0.12 * original.norm()
            original.data = orient_experts(module, weight).contiguous()
    actual = compute_runner_gradients(runner, [samples])
    assert_results_close(actual, compute_hf_gradients(model, samples))


@pytest.mark.parametrize("model_type", COMPOSED_FAMILIES)
def test_activation_estimate_is_within_15_percent(model_type):
    runner = create_runner(build_model(model_type, "lora", lora={"rank": 1}, sliding_window=999))

    def measure_saved_bytes(sequence_count):
        storages = {}

        def record_storage(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        sequence = TokenSequence(np.arange(601) % 99, np.arange(601) > 0)
        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            runner.stack.forward(pack_sequences([sequence] * sequence_count, False))
        return sum(storage.nbytes() for storage in storages.values())

    settings = ActivationSettings(4, False, False, False, False, 0)
    estimate = sum(x.estimate_activation_bytes(32, settings) for x in runner.spec.layers)
    measured = (measure_saved_bytes(2) - measure_saved_bytes(1)) / 600
    assert estimate == pytest.approx(measured, rel=0.15)


def test_disabled_expert_adapters_give_base_model():
    model, samples = build_model("mixtral", "lora"), create_random_samples([17])
    runner = create_runner(model)
    with runner.disable_adapters():
        actual = runner.compute_logprobs(samples).logprobs
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    assert -actual.sum().item() == pytest.approx(compute_hf_gradients(model, samples)[0], rel=1e-5)


@pytest.mark.parametrize(
    ("method", "lora", "expected"),
    [
        ("lora", {"targets": ["q_proj"]}, "q_proj (2)"),
        ("lora", {"targets": ["experts.down_proj"]}, "experts.down_proj (2)"),
        ("lora", {"targets": ["up_proj", "o_proj"]}, "o_proj (2), experts.gate_up_proj (2)"),
        ("dora", {}, "q_proj (2), k_proj (2), v_proj (2), o_proj (2)"),
    ],
)
def test_targets_select_experts(method, lora, expected):
    assert describe_adapted_modules(build_model("mixtral", method, lora=lora)) == expected


def test_dora_rejects_expert_targets():
    with pytest.raises(UserError, match="experts' down_proj, which peft's dora cannot adapt"):
        build_model("mixtral", "dora", lora={"targets": ["q_proj", "down_proj"]})


def test_model_config_overrides_of_experts(tmp_path):
    create_tiny_config("qwen3_moe", head_dim=8).save_pretrained(tmp_path)
    options = replace(create_options(), model=str(tmp_path))
    config = read_config(replace(options, overrides={"output_router_logits": True}))
    assert (config.output_router_logits, config.head_dim) == (True, 8)
    with pytest.raises(UserError, match=r"num_experts_per_tok \(6\) exceeds num_experts \(5\)"):
        read_config(replace(options, overrides={"num_experts_per_tok": 6}))


def test_adapter_dropout_applies_beside_experts():
    model = build_model("mixtral", "lora", lora={"dropout": 0.3})
    assert model.model.layers[0].self_attn.q_proj.lora_dropout["default"].p == 0.3


_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "text_type", "vision_config"),
    [
        ("gemma3", "gemma3_text", _SIGLIP),
        ("gemma4", "gemma4_text", _SIGLIP | {"position_embedding_size": 4}),
        ("mistral3", "mistral", _SIGLIP | {"model_type": "pixtral"}),
        ("qwen3_5", "qwen3_5_text", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_VISION),
    ],
)
def test_multimodal_wrapper_takes_fast_path(model_type, text_type, vision_config):
    text_config = create_tiny_config(text_type, pad_token_id=0).to_dict()
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=dict(vision_config)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    apply_adapters(model, options := create_options("full"))
    proposed = propose_runner_config(model, options, 1, torch.float32, CPU)
    assert str(verify_runner_config(proposed, config, options, FP32)) == "fast path"
    samples = create_random_samples([17, 9])
    actual = compute_runner_gradients(create_runner(model), [samples])
    assert_results_close(actual, compute_hf_gradients(model, samples))


def test_unsupported_variant_falls_back_with_reason():
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    model = create_meta_model(create_tiny_config("gemma4_text", enable_moe_block=True, **experts))
    runner_config = propose_runner_config(model, create_options(), 1, torch.float32, CPU)
    assert not runner_config.is_fast
    assert "Gemma 4's mixture of experts" in runner_config.note

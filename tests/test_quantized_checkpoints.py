"""An MXFP4 or FP8 checkpoint = the bf16 checkpoint of its dequantized weights."""

import json
import shutil
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import EXACT_SETTINGS, compute_hf_loss, create_pairs, get_losses

import burnish
from burnish import UserError
from burnish.kernels import memory
from burnish.model import dequantization
from burnish.model.saved_model import load_hf_model

ROWS = create_pairs(4)
SETTINGS = EXACT_SETTINGS | {"data": ROWS, "steps": 2, "lr": 0.01}
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_SIZE = 16  # 128 in the published checkpoints.
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK_SIZE, BLOCK_SIZE],
}
TENSOR_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "dequantize": False,
    "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
    ],
}
_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {**_HEADS, "num_local_experts": 4, "num_experts_per_tok": 2}
_LAYER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "head_dim": 16}
_TEXT = {"model_type": "ministral3", "vocab_size": 400, "num_key_value_heads": 2}
MODELS = {
    "gpt_oss": (MXFP4, {**_EXPERTS, "intermediate_size": 64}),
    "qwen3": (BLOCK_FP8, {"tie_word_embeddings": True}),
    "qwen3_moe": (BLOCK_FP8, {**_EXPERTS, "moe_intermediate_size": 32}),
    "mistral3": (
        TENSOR_FP8,
        {
            "text_config": {**_LAYER, **_TEXT, "num_hidden_layers": 2},
            "vision_config": {**_LAYER, "model_type": "pixtral", "num_hidden_layers": 1},
            "image_token_index": 399,
        },
    ),
}


def create_mxfp4_tensors(name, weight):
    """Return random stored tensors, and their values in the shape [experts, inputs, outputs]."""
    expert_count, input_size, output_size = weight.shape
    shape = expert_count, output_size, input_size // 32
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, shape, dtype=torch.uint8)
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2)
    values = E2M1_VALUES[codes.long()] * 2 ** (scales[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.flatten(-2).mT


def create_fp8_tensors(name, weight, has_blocks):
    """Return the stored tensors, and their values."""
    if has_blocks:
        scales = (1 + torch.rand([-(-size // BLOCK_SIZE) for size in weight.shape])) / 300
        expanded_scales = scales.kron(torch.ones(BLOCK_SIZE, BLOCK_SIZE))
        expanded_scales = expanded_scales[: weight.shape[0], : weight.shape[1]]
        tensors = {f"{name}_scale_inv": scales}
    else:
        expanded_scales = weight.abs().max() / 400
        tensors = {
            f"{name}_scale_inv": expanded_scales,
            name.replace(".weight", ".activation_scale"): torch.tensor(0.5, dtype=torch.bfloat16),
        }
    codes = (weight.float() / expanded_scales).to(torch.float8_e4m3fn)
    return tensors | {name: codes}, codes.float() * expanded_scales.float()


def update_config(directory, **fields):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def read_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def write_weights(directory, tensors):
    save_file(tensors, Path(directory, "model.safetensors"), {"format": "pt"})


def assert_equal_tensors(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def make_checkpoints(make_model):
    """A function that returns the directories of a quantized checkpoint and its bf16 equivalent."""

    @cache
    def create_checkpoints(model_type, **overrides):
        quantization_config, settings = MODELS[model_type]
        reference = make_model(model_type, dtype=torch.bfloat16, **settings | overrides)
        quantized = shutil.copytree(reference, f"{reference}-quantized")
        weights, stored_tensors = read_weights(reference), {}
        for name, weight in weights.items():
            tensors, values = {name: weight}, weight
            if quantization_config is MXFP4:
                if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                    tensors, values = create_mxfp4_tensors(name, weight)
            elif name.endswith("_proj.weight") and "vision_tower" not in name:
                tensors, values = create_fp8_tensors(name, weight, quantization_config is BLOCK_FP8)
            stored_tensors |= tensors
            weights[name] = values.bfloat16().contiguous()
        assert len(stored_tensors) > len(weights)
        write_weights(reference, weights)
        write_weights(quantized, stored_tensors)
        update_config(quantized, quantization_config=quantization_config)
        if quantization_config is MXFP4:
            update_config(quantized, dtype=None)  # gpt-oss's configuration has none.
        return quantized, reference

    return create_checkpoints


@pytest.mark.parametrize("model_type", MODELS)
def test_loaded_weights_equal_dequantized_weights(make_checkpoints, model_type):
    actual, expected = (
        load_hf_model(directory, False) for directory in make_checkpoints(model_type)
    )
    assert_equal_tensors(actual.state_dict(), expected.state_dict())
    actual.save_pretrained("saved")
    expected.save_pretrained("expected")
    assert_equal_tensors(read_weights("saved"), read_weights("expected"))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", {"quantize": "nf4"}),
        ("qwen3_moe", {"method": "full"}),
        ("mistral3", {"quantize": "int8", "save_precision": "bf16"}),
    ],
)
def test_run_equals_bf16_run(make_checkpoints, model_type, settings):
    actual, expected = (
        burnish.train(model=directory, **SETTINGS | settings)
        for directory in make_checkpoints(model_type)
    )
    assert get_losses(actual) == get_losses(expected)
    assert_equal_tensors(read_weights(actual.model), read_weights(expected.model))
    actual_config, expected_config = (
        json.loads((run.model / "config.json").read_text()) for run in (actual, expected)
    )
    assert actual_config == expected_config


def test_commands_accept_the_checkpoint(make_checkpoints):
    directories = make_checkpoints("qwen3")
    actual, expected = (
        (
            burnish.evaluate(directory, data=ROWS)["loss"],
            burnish.chat(directory, prompt="hello", max_new_tokens=3),
        )
        for directory in directories
    )
    assert actual == expected
    actual, expected = (burnish.plan(model=directory, quantize="int8") for directory in directories)
    assert actual == pytest.approx(expected, rel=0.02)


def test_adapter_resumes_and_loads(make_checkpoints, preview_json):
    quantized, reference = make_checkpoints("qwen3")
    settings = SETTINGS | {"model": quantized, "merge": False, "out": "run"}
    burnish.train(**settings | {"steps": 1})
    run = burnish.train(**settings)
    losses = get_losses(burnish.train(**SETTINGS | {"model": reference, "steps": 3}))
    assert get_losses(run) == losses[:2]
    base_model = transformers.AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    peft_model = peft.PeftModel.from_pretrained(base_model, run.adapter)
    for model in (peft_model, run.load(dtype=torch.float32)[0]):
        loss = compute_hf_loss(model, preview_json(ROWS)).item()
        assert loss == pytest.approx(losses[2], rel=1e-4)
    actual = burnish.evaluate(run, data=ROWS, precision="fp32")["loss"]
    assert actual == pytest.approx(losses[2], rel=1e-4)
    assert isinstance(burnish.chat(run, prompt="hello", max_new_tokens=2), str)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3", "qwen3_moe"])
def test_weights_are_memory_mapped_if_memory_is_low(
    make_checkpoints, monkeypatch, tmp_path, model_type
):
    quantized, reference = make_checkpoints(model_type)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 150_000)
    model = load_hf_model(quantized, False)
    assert_equal_tensors(model.state_dict(), load_hf_model(reference, False).state_dict())
    assert not [*(tmp_path / "burnish").iterdir()]
    if (maps_path := Path("/proc/self/maps")).exists():
        assert maps_path.read_text().count(f"{tmp_path}/burnish/") == len([*model.parameters()])


def test_insufficient_memory_and_disk_are_rejected(make_checkpoints, monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 150_000)
    monkeypatch.setattr(dequantization, "_get_free_disk_bytes", lambda directory: 0)
    monkeypatch.delattr(dequantization, "load_pretrained")
    with pytest.raises(UserError, match=r"needs .* of host memory.*XDG_CACHE_HOME"):
        load_hf_model(make_checkpoints("gpt_oss")[0], False)


def test_unsupported_checkpoints_are_rejected(make_checkpoints):
    quantized = shutil.copytree(make_checkpoints("qwen3")[0], "quantized")
    with pytest.raises(UserError, match=r"lacks \d+ of the model's weights"):
        burnish.train(model=quantized, model_config={"intermediate_size": 64}, **SETTINGS)
    with pytest.raises(UserError, match=r"not a multiple of \[16, 16\]"):
        load_hf_model(make_checkpoints("qwen3", intermediate_size=24)[0], False)
    tensors = read_weights(quantized).items()
    write_weights(quantized, {name.removesuffix("_inv"): value.clone() for name, value in tensors})
    with pytest.raises(UserError, match="has no weight_scale_inv"):
        load_hf_model(quantized, False)
    update_config(quantized, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(UserError, match=r"quantized by gptq\. Use the unquantized model"):
        burnish.plan(model=quantized)


def test_ignored_expert_scales_are_rejected(make_checkpoints):
    quantized = shutil.copytree(make_checkpoints("gpt_oss")[1], "quantized")
    tensors = {name: tensor.clone() for name, tensor in read_weights(quantized).items()}
    name = "model.layers.0.mlp.experts.down_proj"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(4)}
    write_weights(quantized, tensors)
    update_config(quantized, quantization_config=TENSOR_FP8)
    with pytest.raises(UserError, match="down_proj_scale is not applied"):
        load_hf_model(quantized, False)

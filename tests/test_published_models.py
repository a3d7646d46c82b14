"""Model-specific files, layers and quantization formats of published models train and export."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from conftest import create_byte_level_tokenizer
from safetensors.torch import load_file, save_file
from tiny import (
    CHATML,
    EXACT_SETTINGS,
    compute_hf_loss,
    create_chat,
    create_pairs,
    create_tiny_config,
)

import burnish
from burnish import TrainingError
from burnish.data.tokenizer_loading import load_tokenizer
from burnish.kernels.portable.quantization import require_bitsandbytes
from burnish.training import inputs

load_model = transformers.AutoModelForCausalLM.from_pretrained
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "num_key_value_heads": 4}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
GROUPED_EXPERTS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
GROUPED_EXPERTS |= {"first_k_dense_replace": 1}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_key_value_heads": 4}
LATENT_ATTENTION = dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim"], 8)
LATENT_ATTENTION |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
MODEL_CONFIGS = {
    "qwen2_moe": QWEN_EXPERTS | {"num_hidden_layers": 3},  # peft shortens 20 or more targets.
    "qwen3_next": QWEN_EXPERTS | DELTA_NET,
    "deepseek_v3": GROUPED_EXPERTS | LATENT_ATTENTION,
    "glm4_moe": GROUPED_EXPERTS | {"head_dim": 8},
    "qwen3_5_text": DELTA_NET,
}


@pytest.mark.parametrize(
    ("model_type", "defaults_version"),
    [
        *((model_type, 3) for model_type in MODEL_CONFIGS),
        ("qwen2_moe", 1),
        ("glm4_moe", 2),
        ("qwen3_5_text", 1),
    ],
)
def test_default_lora_targets_train_and_export(
    make_model, preview_json, monkeypatch, capsys, model_type, defaults_version
):
    monkeypatch.setattr(inputs, "DEFAULTS_VERSION", defaults_version)
    directory, rows = make_model(model_type, **MODEL_CONFIGS[model_type]), create_pairs(4)
    monkeypatch.setattr("burnish.training.finalization.generate_report_answers", lambda *_: None)
    run = burnish.train(
        model=directory, data=rows, eval_data=rows, steps=2, lr=0.01, **EXACT_SETTINGS
    )
    peft_model = peft.PeftModel.from_pretrained(load_model(directory), run.adapter)
    for model in (peft_model, run.load()[0]):
        loss = compute_hf_loss(model.eval(), preview_json(rows, directory)).item()
        assert loss == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-4)
    lora_names = " ".join(name for name, _ in peft_model.named_parameters() if "lora_" in name)
    adapts_experts = model_type != "qwen3_5_text" and defaults_version != 2
    assert (".experts." in lora_names) == adapts_experts
    adapts_out_proj = "layer_types" in MODEL_CONFIGS[model_type] and defaults_version > 1
    assert ("linear_attn.out_proj" in lora_names) == adapts_out_proj
    assert ("out_proj (1)" in capsys.readouterr().out) == adapts_out_proj


def save_gemma3(base_model, directory):
    """Save a tiny Gemma 3 with the tensor names of Google's checkpoints, and return its weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 8}
    text_config = create_tiny_config("gemma3_text", vocab_size=len(tokenizer), hidden_size=64)
    config = transformers.Gemma3Config(
        text_config=text_config.to_dict(),
        vision_config=sizes | {"num_attention_heads": 2, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    path = Path(directory, "model.safetensors")
    weights = {
        name.replace("vision_model.", "").replace("tower.", "tower.vision_model."): weight.clone()
        for name, weight in load_file(path).items()
    }
    save_file(weights, path, {"format": "pt"})
    return weights


@pytest.mark.parametrize("method", ["lora", "full"])
def test_gemma3_export_keeps_published_tensor_names(base_model, method):
    weights = save_gemma3(base_model, "gemma")
    run = burnish.train(model="gemma", data=create_pairs(2), method=method)
    assert load_file(run.model / "model.safetensors").keys() == weights.keys()


def test_export_dequantizes_vision_tower_and_preserves_skipped_layers(base_model):
    require_bitsandbytes("the test")
    original_weights = save_gemma3(base_model, "gemma")
    auto_class = transformers.AutoModelForImageTextToText
    skip_modules = ["lm_head", "model.language_model.layers.0.mlp.up_proj"]
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skip_modules)
    model = auto_class.from_pretrained("gemma", quantization_config=config, device_map="cpu")
    model.save_pretrained(shutil.copytree(base_model, "quantized"))
    run = burnish.train(model="quantized", data=create_pairs(2), lr=0, **EXACT_SETTINGS)
    expected = auto_class.from_pretrained("quantized", device_map="cpu").dequantize().state_dict()
    for name, weight in run.load()[0].state_dict().items():
        torch.testing.assert_close(weight, expected[name].float(), msg=name)
    name = "language_model.model.layers.0.mlp.up_proj.weight"
    assert torch.equal(load_file(run.model / "model.safetensors")[name], original_weights[name])


def test_nan_in_vision_tower_fails_export(base_model):
    weights = save_gemma3(base_model, "gemma")
    weights["vision_tower.vision_model.post_layernorm.bias"][0] = torch.nan
    save_file(weights, "gemma/model.safetensors", {"format": "pt"})
    with pytest.raises(TrainingError, match=r"post_layernorm\.bias is not finite"):
        burnish.train(model="gemma", data=create_pairs(2))


def test_chat_template_json_is_used_and_tokenizer_model_is_exported(make_model, preview_text):
    directory = make_model(tokenizer=create_byte_level_tokenizer(["<|im_start|>", "<|im_end|>"]))
    template = "Published " + CHATML
    Path(directory, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    Path(directory, "tokenizer.model").write_bytes(b"sentencepiece")
    assert preview_text([create_chat("hello", "yes")], directory)[0].startswith("Published ")
    run = burnish.train(model=directory, data=[create_chat("hello", "yes")], add_tokens="<new>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    assert (tokenizer.chat_template, tokenizer.decode([380], True)) == (template, "")
    assert (run.model / "tokenizer.model").read_bytes() == b"sentencepiece"
    added_tokens = json.loads((run.model / "added_tokens.json").read_text())
    assert added_tokens == {"<new>": tokenizer.convert_tokens_to_ids("<new>")}


def test_mistral_pre_tokenizer_regex_is_corrected():
    """transformers detects this case by model_type, transformers_version and vocabulary size."""
    vocabulary = {f"t{index}": index for index in range(100_001)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0"))
    wrong_split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"'T|\p{L}+|\S"), "isolated")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([wrong_split])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("mistral")
    config = {"model_type": "mistral", "transformers_version": "4.50.0"}
    Path("mistral/config.json").write_text(json.dumps(config))
    Path("mistral/tekken.json").write_text("{}")  # Makes transformers prefer mistral-common.
    load_tokenizer("mistral", False).save_pretrained("export")
    for directory in ("mistral", "export"):
        pre_tokenizer = load_tokenizer(directory, False).backend_tokenizer.pre_tokenizer
        assert [word for word, _ in pre_tokenizer.pre_tokenize_str("'The'")] == ["'The", "'"]

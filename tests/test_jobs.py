"""Pretraining, context extension, encoder-decoders, quantized bases, other adapters and recipes."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import (
    EXACT_SETTINGS,
    WORDS,
    compute_hf_loss,
    create_chat,
    create_pairs,
    create_tiny_config,
    get_losses,
    write_jsonl,
)

import burnish
from burnish import UserError
from burnish.kernels.portable.quantization import QuantizationFormat, require_bitsandbytes
from burnish.model.config import read_config
from burnish.recipe import ModelOptions, load_recipe, parse_byte_size

load_model = transformers.AutoModelForCausalLM.from_pretrained
TEXT_ROWS = [{"text": f"{index} {WORDS[index:]}"} for index in range(40)]
RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"


def get_final_eval_loss(run):
    return run.metrics[-1]["eval_loss"]


def assert_eval_loss_matches(run, model, examples):
    """The Hugging Face loss of `model` on `examples` must be the final eval loss of `run`."""
    hf_loss = compute_hf_loss(model, examples).item()
    assert hf_loss == pytest.approx(get_final_eval_loss(run), rel=1e-5)


def test_pretraining_from_scratch_and_continued_pretraining(base_model, llama2_model):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 1}
    settings = {"eval_data": TEXT_ROWS[:4], "max_length": 32, "precision": "fp32"}
    run = burnish.train(
        model=base_model,
        data=TEXT_ROWS,
        tokenizer=llama2_model,
        scratch=True,
        model_config=sizes | {"rope_theta": 500},
        add_tokens=["<tag>"],
        steps=20,
        **settings,
    )
    assert (run.recipe.method, run.recipe.optimizer, run.recipe.join) == ("full", "muon", True)
    assert get_final_eval_loss(run) < get_losses(run)[0] - 1
    model, tokenizer = run.load()
    assert model.config.vocab_size == len(tokenizer)
    assert model.config.eos_token_id == tokenizer.eos_token_id
    assert (model.config.head_dim, model.config.rope_parameters["rope_theta"]) == (8, 500)
    assert tokenizer.tokenize("<tag>") == ["<tag>"]
    next_run = burnish.train(model=run.model, data=TEXT_ROWS[:4], join=True, steps=1, **settings)
    assert get_losses(next_run)[0] == pytest.approx(get_final_eval_loss(run), rel=1e-5)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_added_and_untrained_tokens_are_learned(make_model, is_tied, method):
    directory = make_model(tie_word_embeddings=is_tied)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(directory), load_model(directory)
    tokenizer.add_tokens(["<blank>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight.data[-1] = 0
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    rows = [
        {"prompt": "one <a>", "completion": "<b><blank>"},
        {"prompt": "two cats", "completion": "<a>"},
    ]
    run = burnish.train(
        model=directory,
        data=rows,
        add_tokens=["<a>", "<b>"],
        method=method,
        steps=100,
        lr=0.005,  # At 0.02 the loss oscillates, and its final value depends on rounding.
        **EXACT_SETTINGS,
    )
    model, tokenizer = run.load()
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        output_ids = model.generate(**inputs, max_new_tokens=row["completion"].count("<"))[0]
        assert tokenizer.decode(output_ids) == "".join(row.values())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", ["gpt_neox", "gpt2", "gemma3_text", "opt"])
def test_extended_context_is_trained_and_saved(make_model, preview_json, model_type, method):
    sizes = {"ffn_dim": 48, "word_embed_proj_dim": 32} if model_type == "opt" else {}
    directory = make_model(model_type, max_position_embeddings=200, **sizes)
    settings = {"data": TEXT_ROWS, "eval_data": TEXT_ROWS, "context": 400, "steps": 2, "batch": 2}
    run = burnish.train(model=directory, method=method, lr=0.003, **settings, **EXACT_SETTINGS)
    assert run.metrics[1]["tokens"] == 800
    assert [*run.metrics[-1]["eval_loss_by_position"]] == ["0-256", "256-512"]
    model, tokenizer = run.load()
    assert model.config.max_position_embeddings == tokenizer.model_max_length == 400
    assert_eval_loss_matches(run, model, preview_json(TEXT_ROWS, str(run.model), join=True))


_LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


@pytest.mark.parametrize(
    ("stored_rope", "settings", "expected_rope"),
    [
        ({}, {}, {"rope_type": "yarn", "factor": 4, _ORIGINAL_LENGTH: 1024}),
        ({}, {"rope": "linear"}, {"rope_type": "linear", "factor": 4}),
        ({}, {"rope": "base", "rope_base": 5e5}, {"rope_type": "default", "rope_theta": 5e5}),
        ({}, {"rope": "none"}, {"rope_type": "default", "rope_theta": 1e4}),
        ({"rope_type": "linear", "factor": 2.0}, {}, {"rope_type": "linear", "factor": 8}),
        (
            {"rope_type": "yarn", "factor": 2.0, _ORIGINAL_LENGTH: 512},
            {},
            {"factor": 8, _ORIGINAL_LENGTH: 512},
        ),
        (
            _LLAMA3_ROPE | {"factor": 8.0, _ORIGINAL_LENGTH: 64},
            {},
            _LLAMA3_ROPE | {"factor": 32, _ORIGINAL_LENGTH: 64},
        ),
        ({"rope_type": "linear", "factor": 2.0}, {"rope": "yarn"}, None),
    ],
)
def test_context_extends_stored_rope_scaling(stored_rope, settings, expected_rope):
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4} | stored_rope
    create_tiny_config("llama", rope_parameters=rope_parameters).save_pretrained("model")
    recipe = load_recipe(None, model="model", data="data", context=4096, **settings)
    options = ModelOptions.from_recipe(recipe)
    if expected_rope:
        assert expected_rope.items() <= read_config(options).rope_parameters.items()
    else:
        with pytest.raises(UserError, match="cannot extend"):
            read_config(options)


def test_rope_is_accurate_at_large_positions_in_bf16(make_model):
    directory = make_model(dtype=torch.bfloat16, initializer_range=0.3)
    rows = [{"input_ids": [index * index % 89 for index in range(1000)]}]
    expected = burnish.evaluate(directory, data=rows, precision="fp32")["loss_by_position"]
    actual = burnish.evaluate(directory, data=rows, precision="bf16")["loss_by_position"]
    assert actual == pytest.approx(expected, abs=0.01)


def compute_seq2seq_loss(directory, tokenizer, rows):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    loss_sum, token_count = 0, 0
    for row in rows:
        input_ids, labels = (
            torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
            for text in row.values()
        )
        loss_sum += model(input_ids, labels=labels).loss.item() * labels.numel()
        token_count += labels.numel()
    return loss_sum / token_count


@pytest.mark.parametrize(
    "settings", [{}, {"method": "full"}, {"precision": "bf16", "quantize": "int8"}], ids=str
)
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoder_losses_match_hf(make_model, model_type, settings):
    directory, rows = make_model(model_type), create_pairs(6)
    run = burnish.train(
        model=directory, data=rows, eval_data=rows, steps=8, lr=0.005, **EXACT_SETTINGS | settings
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tolerance = 0.03 if "quantize" in settings else 1e-4
    base_loss = compute_seq2seq_loss(directory, tokenizer, rows)
    exported_loss = compute_seq2seq_loss(run.model, tokenizer, rows)
    assert get_losses(run)[0] == pytest.approx(base_loss, abs=tolerance)
    assert get_final_eval_loss(run) == pytest.approx(exported_loss, abs=tolerance)
    assert get_final_eval_loss(run) < get_losses(run)[0] - 0.1
    with pytest.raises(UserError, match="needs a prompt and a completion"):
        burnish.train(model=directory, data=TEXT_ROWS)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_untied_output_head_is_saved_despite_tied_config(make_model, method):
    """Flan-T5 has such an output head."""
    directory = make_model("t5")
    path = Path(directory, "model.safetensors")
    weights = load_file(path)
    weights["lm_head.weight"] = weights["shared.weight"].flip(0)
    save_file(weights, path, {"format": "pt"})
    model = burnish.train(model=directory, data=create_pairs(4), method=method).load()[0]
    torch.testing.assert_close(
        model.lm_head.weight, model.shared.weight.flip(0), atol=0.001, rtol=0
    )


def test_t5_fp16_overflow_saves_no_checkpoint(make_model):
    directory = make_model("t5")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
    model.save_pretrained(directory)
    with pytest.raises((UserError, burnish.TrainingError), match="fp32"):
        burnish.train(model=directory, data=create_pairs(4), steps=9, precision="fp16", out="run")
    assert not burnish.Run("run").checkpoints


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "phi"])
def test_quantized_run_exports_trained_weights(
    make_model, preview_json, capsys, model_type, quantize
):
    directory, rows = make_model(model_type), create_pairs(8)
    settings = EXACT_SETTINGS | {
        "model": directory,
        "data": rows,
        "quantize": quantize,
        "steps": 4,
        "lr": 0.003,
        "lora": {"targets": ["c_attn"] if model_type == "gpt2" else ["q_proj", "v_proj"]},
    }
    run = burnish.train(**settings, eval_data=rows, eval_every=1)
    examples = preview_json(rows, directory)
    assert get_losses(run) == get_losses(burnish.train(**settings))
    assert 1e-5 < abs(get_losses(run)[0] - compute_hf_loss(load_model(directory), examples)) < 0.1
    assert_eval_loss_matches(run, load_model(run.model), examples)
    peft_model = peft.PeftModel.from_pretrained(load_model(directory), run.adapter)
    unquantized_export = load_model(burnish.export(run, original=True))
    assert "and the trained model's" in capsys.readouterr().out
    assert compute_hf_loss(unquantized_export, examples).item() == pytest.approx(
        compute_hf_loss(peft_model, examples).item(), rel=1e-5
    )


@pytest.mark.parametrize("shape", [(8, 128), (6, 48), (5, 33)])
def test_nf4_matches_bitsandbytes(shape):
    weight, functional = torch.randn(shape), require_bitsandbytes("nf4").functional
    expected = functional.dequantize_4bit(
        *functional.quantize_4bit(weight.flatten(), blocksize=64, quant_type="nf4")
    )
    nf4_format = QuantizationFormat("nf4", shape)
    actual = nf4_format.dequantize(*nf4_format.quantize(weight), torch.float32)
    assert torch.equal(actual.flatten(), expected.flatten())
    assert (actual - weight).norm() < 0.15 * weight.norm()


@pytest.mark.parametrize(
    "quantization",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
    ids=str,
)
def test_prequantized_checkpoint_trains_only_adapters(make_model, preview_json, quantization):
    require_bitsandbytes("the test")
    directory, rows = make_model(hidden_size=64, intermediate_size=128), create_pairs(8)
    config = transformers.BitsAndBytesConfig(**quantization)
    load_model(directory, quantization_config=config, device_map="cpu").save_pretrained("quantized")
    transformers.AutoTokenizer.from_pretrained(directory).save_pretrained("quantized")
    run = burnish.train(
        model="quantized", data=rows, eval_data=rows, steps=3, lr=0.003, **EXACT_SETTINGS
    )
    dequantized_model = load_model("quantized", device_map="cpu").dequantize().float()
    examples = preview_json(rows, directory)
    base_loss = compute_hf_loss(dequantized_model, examples).item()
    assert get_losses(run)[0] == pytest.approx(base_loss, rel=1e-3)
    assert_eval_loss_matches(run, load_model(run.model), examples)
    with pytest.raises(UserError, match="Use an adapter method"):
        burnish.train(model="quantized", data=rows, method="full")


@pytest.mark.parametrize("method", ["dora", "loha", "lokr"])
def test_dora_and_lycoris_adapters_load_in_peft(base_model, preview_json, method):
    rows = create_pairs(8)
    settings = EXACT_SETTINGS | {"method": method, "steps": 8, "lr": 0.01}
    run = burnish.train(model=base_model, data=rows, eval_data=rows, **settings)
    examples = preview_json(rows)
    base_loss = compute_hf_loss(load_model(base_model), examples).item()
    assert get_losses(run)[0] == pytest.approx(base_loss, rel=1e-5)
    assert get_final_eval_loss(run) < get_losses(run)[0] - 0.05
    peft_model = peft.PeftModel.from_pretrained(load_model(base_model), run.adapter)
    for model in (load_model(run.model), peft_model):
        assert_eval_loss_matches(run, model, examples)


def test_lycoris_on_gpt2_is_rejected_before_loading_weights(make_model):
    directory = make_model("gpt2")
    Path(directory, "model.safetensors").unlink()
    with pytest.raises(UserError, match="cannot train the Conv1D layers"):
        burnish.train(model=directory, data=create_pairs(4), method="loha")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_vision_tower_and_projector_stay_frozen(base_model, preview_json, method):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8}
    config = transformers.Gemma3Config(
        text_config=create_tiny_config("gemma3_text", vocab_size=len(tokenizer)).to_dict(),
        vision_config=sizes | {"num_attention_heads": 2, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained("gemma")
    tokenizer.save_pretrained("gemma")
    Path("gemma/preprocessor_config.json").write_text("{}")
    rows = create_pairs(4)
    settings = EXACT_SETTINGS | {"method": method, "lr": 0.01, "weight_decay": 1}
    run = burnish.train(model="gemma", data=rows, eval_data=rows, **settings)
    trained_model = run.load()[0]
    trained_weights = trained_model.state_dict()
    changed_names = [
        name
        for name, weight in model.state_dict().items()
        if not torch.equal(weight, trained_weights[name])
    ]
    assert changed_names
    assert not [name for name in changed_names if "vision" in name or "projector" in name]
    assert_eval_loss_matches(run, trained_model, preview_json(rows))
    assert (run.model / "preprocessor_config.json").exists()


def test_adapter_with_incompatible_tokenizer_is_rejected(base_model, llama2_model):
    with pytest.raises(UserError, match="has different token IDs"):
        burnish.train(model=base_model, tokenizer=llama2_model, data=create_pairs(4))


def test_gated_model_error_suggests_login(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def raise_gated_error(*_, **__):
        raise OSError from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", raise_gated_error)
    with pytest.raises(UserError, match=r"it is gated.*hf auth login"):
        burnish.train(model="some/model", data=[create_chat("a", "b")])


@pytest.mark.parametrize(
    "name", ["long-context", "from-scratch", "pipeline", "domain", "summarise"]
)
def test_recipe_trains_tiny_model(make_model, name):
    """Only the model, the data and the sizes are overridden."""
    text_path = write_jsonl("text.jsonl", TEXT_ROWS)
    summaries = [
        {"prompt": row["prompt"] + "\nTL;DR:", "chosen": row["completion"]}
        for row in create_pairs(9)
    ]
    tag_rows = [{"tags": "one, two, cat, mat", "caption": f"a cat {index}"} for index in range(9)]
    overrides = {"steps": 2, "batch": 2, "warmup": 1, "push": None, "trackers": [], "device": "cpu"}
    overrides |= {"devices": 1, "parallel": "auto", "stages": None, "memory": None}
    overrides |= {"tokenizer": None, "out": "run", "compile": False}
    overrides |= {
        "long-context": {
            "model": make_model("gpt_neox", max_position_embeddings=64),
            "context": 128,
            "data": text_path,
        },
        "from-scratch": {
            "model": make_model(),
            "model_config": {"num_hidden_layers": 1},
            "data": [write_jsonl("a.jsonl", tag_rows), write_jsonl("b.jsonl", tag_rows[:2])],
            "function": f"{RECIPE_DIRECTORY}/tags.py:make_example",
        },
        "pipeline": {"model": make_model(), "data": [{"input_ids": [1, 2, 3]}]},
        "domain": {"model": make_model("gpt2"), "data": text_path, "eval_data": text_path},
        "summarise": {"model": make_model("gpt_neox"), "data": summaries, "eval_data": summaries},
    }[name]
    recipe = load_recipe(RECIPE_DIRECTORY / f"{name}.yaml")
    assert load_recipe(RECIPE_DIRECTORY / "small" / f"{name}.yaml").method == recipe.method
    settings = {key: value for key, value in recipe.to_dict().items() if key != "wandb"}
    run = burnish.train(settings, **overrides)
    assert len(get_losses(run)) == 2
    assert json.loads((run.model / "config.json").read_text())["architectures"]


def save_config(model_type, hidden_size, layer_count, head_count, **sizes):
    """Return the directory of a model that has a configuration and no weights."""
    transformers.AutoConfig.for_model(
        model_type,
        hidden_size=hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        **sizes,
    ).save_pretrained("config")
    return "config"


@pytest.mark.parametrize(
    ("name", "architecture", "sizes", "settings"),
    [
        (
            "long-context",
            ["gpt_neox", 2048, 24, 16],
            {"intermediate_size": 8192, "vocab_size": 50304},
            {},
        ),
        ("from-scratch", None, {}, {"memory": "24GB"}),
        (
            "pipeline",
            ["llama", 5120, 40, 40],
            {"intermediate_size": 13824},
            {"memory": "80GB", "devices": 4},
        ),
        ("domain", ["gpt2", 2560, 32, 20], {"vocab_size": 28896}, {"memory": "80GB"}),
        ("summarise", ["gpt_neox", 4096, 32, 32], {"intermediate_size": 16384}, {"memory": "24GB"}),
    ],
)
def test_full_size_recipe_plan_fits_memory_limit(name, architecture, sizes, settings):
    if architecture:
        settings = settings | {"model": save_config(*architecture, **sizes)}
    memory_limit = parse_byte_size(settings.get("memory", "24GB"))
    peak_bytes = burnish.plan(RECIPE_DIRECTORY / f"{name}.yaml", device="cuda", **settings)
    assert memory_limit / 2 < peak_bytes < memory_limit

"""End-to-end training runs on tiny models."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny import EXACT_SETTINGS, compute_hf_loss, create_chat, create_pairs, get_losses, write_jsonl

import burnish
from burnish.model.fast_runner import FastRunner
from burnish.training.schedule import LearningRateSchedule

load_model = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("optimizer_name", ["adamw", "sgd"])
@pytest.mark.parametrize("model_type", ["gpt2", "bloom"])
def test_run_matches_reference_training_loop(make_model, preview_json, model_type, optimizer_name):
    directory, rows = make_model(model_type), create_pairs(10)
    settings = EXACT_SETTINGS | {"method": "full", "optimizer": optimizer_name}
    settings |= {"lr": 0.01, "weight_decay": 0.5, "clip": 0.7, "batch": 4, "epochs": 2}
    run = burnish.train(model=directory, data=rows, **settings)

    model, examples = load_model(directory), preview_json(rows, directory)
    parameter_groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer_class = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer_name]
    optimizer = optimizer_class(parameter_groups, lr=0.01)
    batches = [examples[:4], examples[4:8], examples[8:]] * 2
    for step, (record, batch) in enumerate(zip(run.metrics, batches, strict=True), 1):
        loss = compute_hf_loss(model, batch)
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7)
        optimizer.step()
        optimizer.zero_grad()
        assert record == {
            "step": step,
            "loss": pytest.approx(loss.item(), rel=1e-4),
            "lr": 0.01,
            "grad_norm": pytest.approx(gradient_norm.item(), rel=1e-3),
            "tokens": sum(len(example["input_ids"]) for example in batch),
            "trained_tokens": sum(sum(example["trained"]) for example in batch),
            "memory_gb": record["memory_gb"],
            "seconds": record["seconds"],
        }
    exported_loss = compute_hf_loss(load_model(run.model), examples).item()
    assert exported_loss == pytest.approx(compute_hf_loss(model, examples).item(), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "gemma3_text", "mixtral"])
def test_adapter_and_merged_model_reproduce_eval_loss(make_model, preview_json, model_type, dtype):
    directory, rows = make_model(model_type, dtype=dtype), create_pairs(8)
    run = burnish.train(
        model=directory, data=rows, eval_data=rows, steps=6, lr=3e-3, **EXACT_SETTINGS
    )
    eval_loss = run.metrics[-1]["eval_loss"]
    assert eval_loss < get_losses(run)[0] - 0.1
    fp32_model = load_model(directory, dtype=torch.float32)
    peft_model = peft.PeftModel.from_pretrained(fp32_model, run.adapter)
    examples = preview_json(rows, directory)
    assert compute_hf_loss(peft_model, examples).item() == pytest.approx(eval_loss, abs=1e-4)
    merged_model = run.load(dtype=torch.float32)[0]
    tolerance = 1e-4 if dtype == torch.float32 else 0.01
    assert compute_hf_loss(merged_model, examples).item() == pytest.approx(eval_loss, abs=tolerance)


@pytest.mark.parametrize(("lr", "expected_dtype"), [(1e-6, torch.float32), (0.05, torch.bfloat16)])
def test_export_keeps_base_dtype_unless_rounding_loses_update(make_model, lr, expected_dtype):
    directory = make_model(dtype=torch.bfloat16)
    run = burnish.train(model=directory, data=create_pairs(8), steps=3, lr=lr)
    assert load_model(run.model).dtype == expected_dtype


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("model_type", ["llama", "phi"])
def test_mixed_precision_preserves_small_updates(make_model, model_type, method, precision):
    """At lr 1e-5, an update is a small fraction of a bf16 weight's unit in the last place."""
    directory = make_model(model_type, dtype=torch.bfloat16, hidden_size=128, intermediate_size=256)
    settings = EXACT_SETTINGS | {"model": directory, "data": create_pairs(32), "method": method}
    settings |= {"batch": 32, "steps": 5, "lr": 1e-5}
    expected = get_losses(burnish.train(**settings))
    actual = get_losses(burnish.train(**settings | {"precision": precision}))
    assert actual[0] - actual[-1] == pytest.approx(expected[0] - expected[-1], rel=0.2)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_base_model_learns_chat_format_and_stop_token(make_model, is_tied, method):
    directory, rows = make_model(tie_word_embeddings=is_tied), [create_chat("hello", "yes")]
    run = burnish.train(
        model=directory, data=rows, method=method, steps=60, lr=0.02, **EXACT_SETTINGS
    )
    exports = [run.load()]
    if run.adapter:
        peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(run.adapter)
        peft_model.generation_config = transformers.GenerationConfig.from_pretrained(run.adapter)
        exports.append((peft_model, transformers.AutoTokenizer.from_pretrained(run.adapter)))
    for model, tokenizer in exports:
        inputs = tokenizer.apply_chat_template(
            create_chat("hello")["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        prompt_length = inputs["input_ids"].shape[1]
        completion_ids = model.generate(**inputs, max_new_tokens=20)[0, prompt_length:]
        assert tokenizer.decode(completion_ids) == "yes<|im_end|>"
        assert tokenizer.eos_token == "<|im_end|>"


def test_evaluation_does_not_change_training_losses(make_model):
    settings = {
        "model": make_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1),
        "data": create_pairs(20),
        "batch": 4,
        "lora": {"dropout": 0.2},
        "lr": 0.01,
    }
    run = burnish.train(**settings, eval_data=create_pairs(5, seed=1), eval_every=2)
    assert get_losses(run) == get_losses(burnish.train(**settings))
    assert [record["step"] for record in run.metrics if "eval_loss" in record] == [0, 2, 4, 5]


def inject_nan(monkeypatch, call_indices):
    """Make the loss and gradient NaN in the training forward passes numbered `call_indices`."""
    compute_logprobs, call_counter = FastRunner.compute_logprobs, itertools.count()

    def compute_with_nan(runner, samples, token_weights=None, *arguments):
        if runner.model.training and next(call_counter) in call_indices:
            token_weights = token_weights * math.nan
        return compute_logprobs(runner, samples, token_weights, *arguments)

    monkeypatch.setattr(FastRunner, "compute_logprobs", compute_with_nan)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_non_finite_step_is_skipped_and_logged(base_model, monkeypatch, capsys, optimizer):
    settings = EXACT_SETTINGS | {"model": base_model, "data": create_pairs(4)}
    settings |= {"lr": 0.01, "optimizer": optimizer}
    expected_losses = get_losses(burnish.train(**settings, steps=3))
    inject_nan(monkeypatch, [0])
    run = burnish.train(**settings, steps=4)
    assert get_losses(run) == [None, *expected_losses]
    assert run.metrics[0]["skipped"]
    assert "Step 1 was skipped" in capsys.readouterr().err


def test_consecutive_non_finite_steps_stop_run(base_model, monkeypatch):
    inject_nan(monkeypatch, range(2, 1000))
    with pytest.raises(burnish.TrainingError, match="5 steps in a row, up to step 7"):
        burnish.train(model=base_model, data=create_pairs(4), steps=20, out="run", **EXACT_SETTINGS)
    assert not Path("run/model").exists()


@pytest.mark.parametrize(
    ("decay_name", "expected_lrs"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.55, 0.19, 0.1]),
        ("cosine", [0.5, 1, 0.55, 0.122, 0.1]),
        ("wsd", [0.5, 1, 1, 0.55, 0.1]),
    ],
)
def test_learning_rate_schedule_values(decay_name, expected_lrs):
    schedule = LearningRateSchedule(
        decay_name, peak_lr=1, min_lr_fraction=0.1, warmup_steps=2, step_count=12
    )
    assert [schedule(step) for step in (1, 2, 7, 11, 12)] == pytest.approx(expected_lrs, abs=1e-3)


def test_saved_recipe_reproduces_run(base_model):
    rows = [{"q": row["prompt"], "a": row["completion"]} for row in create_pairs(30)]
    data_path = write_jsonl("data.jsonl", rows)
    run = burnish.train(
        model=base_model, data=data_path, prompt="{{ q }}:\n", completion="a", eval_data=0.2
    )
    assert (run.recipe.lr, run.recipe.batch, run.recipe.max_length) == (2e-4, 16, 1024)
    rerun = burnish.train(run.path / "recipe.yaml", out="rerun")
    assert get_losses(rerun) == get_losses(run)
    assert rerun.metrics[-1]["eval_loss"] == run.metrics[-1]["eval_loss"]


def test_invalid_generation_config_does_not_prevent_export(make_model):
    directory = make_model()
    Path(directory, "generation_config.json").write_text('{"temperature": 0.5, "do_sample": false}')
    run = burnish.train(model=directory, data=create_pairs(4))
    assert load_model(run.model).generation_config.temperature == 0.5


def test_merge_false_saves_only_adapter(base_model):
    run = burnish.train(model=base_model, data=create_pairs(4), merge=False)
    assert run.model is None
    assert isinstance(run.load()[0], peft.PeftModel)


def test_cli_trains_without_cxx_compiler(base_model):
    command = [sys.executable, "-m", "burnish", "train", "--model", base_model, "--out", "run"]
    command += ["--data", write_jsonl("data.jsonl", create_pairs(20)), "--compile"]
    environment = os.environ | {
        "CXX": "no-such-compiler",
        "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve()),
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in ("not compiled", "non-embedding", "characters per token", "step 2/2  loss", "left"):
        assert text in result.stdout
    assert "\x1b" not in result.stdout
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])["step"] == 2

"""A run directory is never overwritten, and is marked finished only if the run succeeded."""

import csv
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from filelock import FileLock
from tiny import create_chat, create_pairs, get_losses, write_jsonl

import burnish
from burnish import TrainingError, UserError


def test_identical_rerun_is_skipped_and_changed_run_is_rejected(base_model, make_model, capsys):
    shutil.copytree(base_model, "base")
    settings = {"model": "base", "data": write_jsonl("a.jsonl", create_pairs(4)), "out": "run"}
    metrics = burnish.train(**settings).metrics
    assert burnish.train(**settings).metrics == metrics
    assert "already trained" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"lora\.rank was 16, now 2.*--restart"):
        burnish.train(**settings, lora={"rank": 2})
    shutil.copytree(make_model(initializer_range=0.2), "base", dirs_exist_ok=True)
    with pytest.raises(UserError, match="weights have changed"):
        burnish.train(**settings)
    write_jsonl("a.jsonl", create_pairs(4, seed=1))
    with pytest.raises(UserError, match="the data"):
        burnish.train(**settings)
    assert burnish.train(**settings, restart=True).metrics != metrics
    archived_run = burnish.Run(Path("run/previous-1"))
    assert archived_run.finished
    assert archived_run.metrics == metrics


def test_rerun_exports_deleted_model(base_model):
    shutil.rmtree(burnish.train(model=base_model, data=create_pairs(4)).model)
    assert burnish.train(model=base_model, data=create_pairs(4)).model


def test_unrelated_or_locked_output_directory_is_rejected(base_model):
    Path("unrelated/model").mkdir(parents=True)
    with pytest.raises(UserError, match="not a run directory"):
        burnish.train(model=base_model, data=create_pairs(4), out="unrelated")
    with pytest.raises(UserError, match="model to train is inside"):
        burnish.train(model=shutil.copytree(base_model, "base"), data=create_pairs(4), out="base")
    with FileLock("locked/.lock"), pytest.raises(UserError, match="Another process"):
        burnish.train(model=base_model, data=create_pairs(4), out="locked")


def read_tree(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("content", ['{"id": 7}', '{"format": 1}', "[1]", "name: other", ""])
def test_directory_with_foreign_run_json_is_rejected(base_model, content, restart):
    write_jsonl("other/model/weights.jsonl", create_pairs(1))
    write_jsonl("other/metrics.jsonl", [{"accuracy": 0.9}])
    Path("other/run.json").write_text(content)
    expected = read_tree("other")
    with pytest.raises(UserError, match=r"not a run directory|not valid JSON"):
        burnish.train(model=base_model, data=create_pairs(4), out="other", restart=restart)
    assert read_tree("other") == expected


@pytest.mark.parametrize(
    ("corrupt_run", "message"),
    [
        (lambda: Path("run/recipe.yaml").unlink(), r"recipe\.yaml is missing"),
        (lambda: Path("run/run.json").write_text(""), r"run\.json is not valid JSON"),
    ],
)
def test_corrupted_run_is_rejected_without_restart(base_model, corrupt_run, message):
    old_model_files = read_tree(
        burnish.train(model=base_model, data=create_pairs(4), out="run").model
    )
    corrupt_run()
    settings = {"model": base_model, "data": create_pairs(4, seed=1), "out": "run"}
    expected = read_tree("run")
    with pytest.raises(UserError, match=message):
        burnish.train(**settings)
    assert read_tree("run") == expected
    assert read_tree(burnish.train(**settings, restart=True).model) != old_model_files
    assert read_tree("run/previous-1/model") == old_model_files


def test_resume_preserves_user_files(base_model):
    settings = {"model": base_model, "data": create_pairs(4), "out": "run"}
    burnish.train(**settings).update_state(finished=False)
    for path in ("run/model/notes.txt", "run/.download.partial"):
        Path(path).write_text("user content")
    assert burnish.train(**settings).finished
    for path in ("run/previous-1/model/notes.txt", "run/.download.partial"):
        assert Path(path).read_text() == "user content"


def test_report_overwrites_only_reports(base_model):
    run, report_path = burnish.train(model=base_model, data=create_pairs(4)), Path("index.html")
    first_report = burnish.report(run, to=report_path).read_text()
    assert burnish.report(run, to=report_path).read_text() != first_report  # The nonce differs.
    report_path.write_text("<title>My notes · Burnish</title>")
    with pytest.raises(UserError, match="not a Burnish report"):
        burnish.report(run, to=report_path)
    assert report_path.read_text() == "<title>My notes · Burnish</title>"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_unwritable_stdout_and_stderr_do_not_stop_run(base_model):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "burnish", "train", "--model", base_model, "--out", "run"]
    command += ["--data", write_jsonl("data.jsonl", create_pairs(20))]
    command += ["--method", "full", "--lora.rank", "2"]  # The unused rank causes a stderr warning.
    with open(write_end, "w") as pipe, open("/dev/full", "w") as full_disk:
        assert subprocess.run(command, stdout=pipe, stderr=full_disk).returncode == 0
    assert burnish.Run("run").finished


def test_diverged_model_is_not_saved(base_model):
    with pytest.raises(TrainingError, match="not saved"):
        burnish.train(model=base_model, data=create_pairs(4), steps=2, lr=1e30, out="run")
    assert not burnish.Run(Path("run")).adapter


def test_training_ignores_no_grad_and_restores_torch_rng_state(base_model):
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        run = burnish.train(model=base_model, data=create_pairs(4), precision="fp32", merge=False)
    assert get_losses(run)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("offset", [40.0, 400.0])
def test_numerically_unstable_model_falls_back_to_fp32(make_model, monkeypatch, offset):
    """A bias of `offset` in each query and key makes the attention scores too large for bf16."""
    directory = make_model("gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    for layer in model.transformer.h:
        layer.attn.c_attn.bias.data[:64] = torch.tensor([0.0, offset]).repeat(32)
    model.save_pretrained(directory)
    monkeypatch.setattr("burnish.kernels.device.get_default_precision", lambda _: "bf16")
    run = burnish.train(model=directory, data=create_pairs(4), out="run")
    assert run.recipe.precision == "fp32"
    assert burnish.train(model=directory, data=create_pairs(4), out="run").metrics == run.metrics
    with pytest.raises(UserError, match="rounding errors dominate"):
        burnish.train(model=directory, data=create_pairs(4), precision="bf16")


def test_adapter_stores_all_modified_embedding_rows(make_model):
    vocab_size = transformers.AutoConfig.from_pretrained(make_model()).vocab_size
    directory = make_model(vocab_size=vocab_size + 2, eos_token_id=[0, vocab_size + 1])
    run = burnish.train(model=directory, data=[create_chat("a", "b")])
    input_ids = torch.tensor([[vocab_size, vocab_size + 1]])
    merged_logits = run.load()[0](input_ids).logits
    shutil.rmtree(run.model)
    torch.testing.assert_close(run.load()[0](input_ids).logits, merged_logits)


def test_caller_process_state_is_restored(base_model, monkeypatch):
    def get_process_state():
        rng_states = random.getstate(), np.random.get_state()[1].tolist()
        return rng_states, dict(os.environ), csv.field_size_limit()

    for name in ("TOKENIZERS_PARALLELISM", "LRU_CACHE_CAPACITY"):
        monkeypatch.delenv(name, raising=False)
    csv.field_size_limit(2**17)
    Path("rows.csv").write_text("text\n" + "the cat sat\n" * 50)
    Path("transform.py").write_text("def keep_row(row):\n    return row")
    settings = {"model": base_model, "data": "rows.csv", "function": "transform.py:keep_row"}
    expected = get_process_state()
    run = burnish.train(**settings, stream=True, shuffle_buffer=20, steps=1)
    burnish.evaluate(run, data="rows.csv")
    burnish.preview(**settings)
    assert get_process_state() == expected


@pytest.mark.parametrize(
    ("data", "out"), [("data", "data"), ("data", "data/run"), ("data/**/*.json*", "data/a/run")]
)
def test_run_outputs_are_excluded_from_training_data(base_model, data, out):
    write_jsonl("data/rows.jsonl", create_pairs(4))
    burnish.export(burnish.train(model=base_model, data=data, out=out, steps=1), to="data/exported")
    assert len(get_losses(burnish.train(model=base_model, data=data, out=out, steps=2))) == 2

"""A resumed run equals an uninterrupted run."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from processes import (
    count_logged_lines,
    get_saved_steps,
    raise_after_step,
    read_outcome,
    start_training,
    train_with_kills,
    wait_until,
)
from safetensors import safe_open
from tiny import EXACT_SETTINGS, create_pairs, get_losses, write_jsonl

import burnish
from burnish import TrainingError, UserError, cli
from burnish.data.loader import SourceLoader
from burnish.model.fast_runner import FastRunner
from burnish.training.callbacks.metrics import MetricsCallback
from burnish.training.callbacks.report import ReportCallback
from burnish.utils import files

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def dropout_model(make_model):
    return make_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)


@pytest.fixture
def stream_settings(dropout_model):
    data_path = write_jsonl("data.jsonl", create_pairs(90))
    settings = {"model": dropout_model, "data": data_path, "batch": 4, "compile": False}
    return settings | {"stream": True, "shuffle_buffer": 16}


def test_run_killed_at_random_times_resumes_exactly(stream_settings):
    """Set KILLS=50 for a longer test."""
    kill_count = int(os.environ.get("KILLS", 4))
    settings = stream_settings | {
        "steps": 12 * kill_count,
        "save_every": 3,
        "lora": {"dropout": 0.1},
        "lr": 0.003,
        "eval_data": write_jsonl("eval.jsonl", create_pairs(5, seed=1)),
        "eval_every": 7,
        "device": "cpu",
    }
    uninterrupted_process = start_training(settings | {"out": "uninterrupted"})
    interrupted_save_count = train_with_kills(settings | {"out": "killed"}, kill_count, seed=1)
    uninterrupted_process.join()
    print(f"{interrupted_save_count} of {kill_count} kills left a partial checkpoint")
    assert read_outcome("killed") == read_outcome("uninterrupted")
    assert not [*Path("killed").glob(".*.partial")]


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "full", "precision": "bf16"},
        {"method": "full", "precision": "fp16", "optimizer": "sgd"},
        {"method": "dora", "quantize": "nf4", "optimizer": "paged_adamw"},
        *(
            {"method": "full", "optimizer": optimizer}
            for optimizer in ("adamw8bit", "lion", "lion8bit", "muon")
        ),
    ],
    ids=str,
)
def test_each_optimizer_resumes_exactly(dropout_model, monkeypatch, overrides):
    settings = {"model": dropout_model, "data": create_pairs(10), "device": "cpu"}
    settings |= {"batch": 4, "epochs": 2, "save_every": 2} | overrides
    burnish.train(**settings, out="uninterrupted")
    with raise_after_step(monkeypatch, 5):
        burnish.train(**settings, out="resumed")
    burnish.train(**settings, out="resumed")
    assert read_outcome("resumed") == read_outcome("uninterrupted")


def test_stream_resumes_at_current_shuffle_buffer(stream_settings, monkeypatch):
    with raise_after_step(monkeypatch, 19):
        burnish.train(**stream_settings, save_every=1, out="run")
    start_positions, read_buffer = [], SourceLoader.read_buffer

    def record_and_read(loader, epoch, start_position, *arguments):
        start_positions.append(start_position)
        return read_buffer(loader, epoch, start_position, *arguments)

    monkeypatch.setattr(SourceLoader, "read_buffer", record_and_read)
    assert len(get_losses(burnish.train(**stream_settings, save_every=1, out="run"))) == 23
    # The first buffer is read to identify the data.
    assert [position and position[0][-1] for position in start_positions] == [None, 64, 80]
    write_jsonl("data.jsonl", [*create_pairs(90), *create_pairs(1)])
    with pytest.raises(UserError, match="a streamed file has changed"):
        burnish.train(**stream_settings, out="run")


def test_invalid_line_in_stream_saves_resumable_checkpoint(stream_settings):
    settings, data_path = stream_settings | {"device": "cpu"}, Path("data.jsonl")
    lines = data_path.read_text().splitlines(keepends=True)
    burnish.train(**settings, out="uninterrupted")
    data_path.write_text("".join([*lines[:60], "{invalid\n", *lines[60:]]))
    with pytest.raises(UserError, match=r"line 61.*Step 11 is saved"):
        burnish.train(**settings, out="run")
    data_path.write_text("".join([*lines[:40], *lines[41:]]))
    with pytest.raises(UserError, match="had reached at step 11 have changed"):
        burnish.train(**settings, out="run", resume="last")
    data_path.write_text("".join(lines))
    assert burnish.train(**settings, out="run", resume="last").recipe.resume is None
    assert read_outcome("run") == read_outcome("uninterrupted")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_saves_last_step(stream_settings, signal_number):
    settings = stream_settings | {"device": "cpu", "schedule": "constant", "warmup": 0}
    process = start_training(settings | {"endless": True, "out": "run"})
    wait_until(lambda: count_logged_lines("run") >= 3)
    os.kill(process.pid, signal_number)
    process.join()
    assert process.exitcode == 128 + signal_number
    last_step = count_logged_lines("run")
    assert get_saved_steps("run") == [last_step]
    settings["steps"] = last_step + 2
    start_training(settings | {"out": "run"}, settings | {"out": "uninterrupted"}).join()
    assert read_outcome("run") == read_outcome("uninterrupted")


def test_save_every_and_keep_select_checkpoints(base_model):
    settings = {"model": base_model, "data": create_pairs(10), "batch": 4, "epochs": 3}
    assert get_saved_steps(burnish.train(**settings).path) == [9]
    burnish.train(**settings, save_every=[4, "epoch"], keep="all", out="by-step")
    assert get_saved_steps("by-step") == [3, 4, 6, 8, 9]
    burnish.train(**settings, save_every="0min", keep=3, out="by-time")
    assert get_saved_steps("by-time") == [7, 8, 9]

    eval_rows = [{"prompt": row["prompt"], "completion": " yes no"} for row in create_pairs(4)]
    run = burnish.train(**settings, lr=0.1, eval_data=eval_rows, eval_every=1, keep=1)
    eval_records = [record for record in run.metrics if "eval_loss" in record]
    best_step = min(eval_records, key=lambda record: record["eval_loss"])["step"]
    assert best_step < 9
    assert get_saved_steps(run.path) == [best_step, 9]
    assert burnish.export(run, checkpoint="best").name == f"step-{best_step:06d}"


def test_checkpoint_contains_no_code_or_frozen_weights(base_model):
    (checkpoint,) = burnish.train(model=base_model, data=create_pairs(4)).checkpoints
    suffixes = {path.suffix for path in checkpoint.rglob("*") if path.is_file()}
    assert suffixes == {".json", ".yaml", ".safetensors"}
    for path in checkpoint.glob("tensors/*"):
        names = safe_open(path, "pt").keys()
        assert all("lora_" in name for name in names if not name.startswith("before."))
    state = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(state | {"format": state["format"] + 1}))
    with pytest.raises(UserError, match="newer Burnish"):
        burnish.export(checkpoint)


def test_increasing_steps_extends_finished_run(base_model, capsys):
    settings = {"model": base_model, "data": create_pairs(10), "batch": 4}
    initial_metrics = burnish.train(**settings, out="run").metrics
    extended_metrics = burnish.train(**settings, out="run", steps=40, memory="20GB", keep=1).metrics
    assert "schedule is recomputed" in capsys.readouterr().err
    expected_metrics = burnish.train(**settings, out="uninterrupted", steps=40).metrics
    assert extended_metrics[:3] == initial_metrics
    for actual, expected in zip(extended_metrics[3:], expected_metrics[3:], strict=True):
        assert (actual["lr"], actual["tokens"]) == (expected["lr"], expected["tokens"])
    assert Path("run/previous-1/model/model.safetensors").exists()
    with pytest.raises(UserError, match="steps was 40, now 30"):
        burnish.train(**settings, out="run", steps=30)


def test_default_out_ignores_runtime_settings(base_model):
    run = burnish.train(model=base_model, data=create_pairs(4))
    assert burnish.train(model=base_model, data=create_pairs(4), memory="20GB", save_every=1) == run
    assert burnish.train(model=base_model, data=create_pairs(4), lr=0.1) != run


def test_resume_accepts_step_or_checkpoint_path(base_model, monkeypatch):
    settings = {"model": base_model, "data": create_pairs(10), "batch": 4, "steps": 8}
    settings |= {"save_every": 2, "keep": "all"}
    burnish.train(**settings, device="cpu", out="run")
    expected = read_outcome("run")
    with raise_after_step(monkeypatch, 7):
        burnish.train(**settings, device="cpu", out="run", resume=2)
    assert (get_saved_steps("run"), get_saved_steps("run/previous-1")) == ([2, 4, 6], [4, 6, 8])
    burnish.train(**settings, device="cpu", out="run", resume=2)  # Resumes from step 6, not 2.
    assert read_outcome("run") == expected
    assert not Path("run/previous-2").exists()

    settings["resume"] = "run/checkpoints/step-000004"
    branch_losses = get_losses(burnish.train(**settings, lr=0.01, out="branch"))
    original_losses = get_losses(burnish.Run("run"))
    assert branch_losses[:5] == pytest.approx(original_losses[:5])
    assert branch_losses[5] != pytest.approx(original_losses[5])
    with pytest.raises(UserError, match="seed was 0, now 1"):
        burnish.train(**settings, seed=1, out="reseeded")


def test_resume_falls_back_from_corrupt_checkpoint(base_model, monkeypatch, capsys):
    settings = {"model": base_model, "data": create_pairs(10), "device": "cpu"}
    settings |= {"steps": 6, "save_every": 2}
    with raise_after_step(monkeypatch, 5):
        burnish.train(**settings, out="run")
    tensor_path = next(Path("run/checkpoints/step-000004/tensors").iterdir())
    tensor_path.write_bytes(tensor_path.read_bytes()[:-8] + bytes(range(8)))
    with pytest.raises(UserError, match="is damaged"):
        burnish.export("run")
    with Path("run/metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"step": 6, "lo')
    burnish.train(**settings, out="run")
    assert "step-000004 is damaged" in capsys.readouterr().err
    assert read_outcome("run") == read_outcome(burnish.train(**settings).path)


@pytest.mark.parametrize("failing_operation", ["write", "sync", "export"])
def test_full_disk_stops_run_and_preserves_checkpoint(
    base_model, monkeypatch, capsys, failing_operation
):
    data_path = write_jsonl("a.jsonl", create_pairs(10))
    command = ["train", "--model", base_model, "--data", data_path, "--steps", "6"]
    command += ["--save-every", "2", "--keep", "1", "--device", "cpu", "--lora.rank", "1"]
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    log_step = MetricsCallback.handle_step_end

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def log_and_inject_failure(callback, state, result):
        log_step(callback, state, result)
        if result.step != 4:
            return
        wait_until(lambda: get_saved_steps("run") == [2])
        if failing_operation == "sync":
            patch.setattr(files, "sync_file", raise_disk_full)
        elif failing_operation == "write":
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, hard_limit))
        else:  # A checkpoint's largest file is smaller than model.safetensors.
            model_bytes = Path(base_model, "model.safetensors").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (model_bytes - 1000, hard_limit))

    with monkeypatch.context() as patch:
        patch.setattr(MetricsCallback, "handle_step_end", log_and_inject_failure)
        patch.setattr(ReportCallback, "update_report", lambda _: None)
        try:
            assert cli.main([*command, "--out", "run"]) == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert "is full. What was saved before is intact" in capsys.readouterr().err
    assert get_saved_steps("run") == [6 if failing_operation == "export" else 2]
    assert not Path("run/model").exists()
    for run_directory in ("run", "uninterrupted"):
        assert cli.main([*command, "--out", run_directory]) == 0
    assert read_outcome("run") == read_outcome("uninterrupted")


def test_non_finite_steps_preserve_last_finite_checkpoint(base_model, monkeypatch):
    compute_logprobs, steps = FastRunner.compute_logprobs, iter(range(1, 100))

    def overflow_after_step_3(runner, samples, token_weights=None, *arguments):
        if runner.model.training and next(steps) > 3:
            token_weights = token_weights / 0
        return compute_logprobs(runner, samples, token_weights, *arguments)

    monkeypatch.setattr(FastRunner, "compute_logprobs", overflow_after_step_3)
    settings = EXACT_SETTINGS | {"model": base_model, "data": create_pairs(4), "out": "run"}
    with pytest.raises(TrainingError, match="5 steps in a row"):
        burnish.train(**settings, steps=20, save_every=1, keep=1)
    assert get_saved_steps("run") == [3]
    assert get_losses(burnish.Run("run"))[3:] == [None] * 5


def test_format_1_checkpoint_resumes():
    """A run directory of format 2 has checkpoints of format 1."""
    shutil.copytree(STORED_DIRECTORY / "format-2", ".", dirs_exist_ok=True)
    run = burnish.train("run/recipe.yaml", steps=4)
    expected_losses = json.loads(Path("unbroken.json").read_text())
    assert get_losses(run) == pytest.approx(expected_losses, rel=1e-4)
    assert len(run.load()) == 2


def test_format_1_run_directory_loads(base_model, capsys):
    shutil.copytree(STORED_DIRECTORY / "format-1", "run")
    shutil.copytree(base_model, "run/model")
    shutil.copytree(base_model, "base")
    state = json.loads(Path("run/run.json").read_text())
    del state["digests"]["model"]  # Random weights differ between CPU architectures.
    Path("run/run.json").write_text(json.dumps(state))
    data_path = write_jsonl("a.jsonl", create_pairs(4))
    settings = {"model": "base", "data": data_path, "out": "run", "precision": "fp32"}
    run = burnish.train(**settings)
    assert "already trained" in capsys.readouterr().out
    assert (run.metrics[0]["tokens"], run.recipe.lr, len(run.load())) == (42, 2e-4, 2)
    assert burnish.report(run).exists()
    assert burnish.evaluate(run, data=data_path)["trained_tokens"] == 21
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        burnish.train(**settings, epochs=2)

"""End-to-end training runs with the GPU kernels."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_support import HAS_GPU, PRECISION, needs_gpu, needs_triton
from processes import read_outcome
from tiny import create_pairs, get_losses, write_jsonl

import burnish
from burnish.kernels.cuda import tuning
from burnish.kernels.cuda.config import TRITON_KERNELS
from burnish.model.decoder_stack import DecoderStack
from burnish.model.fast_runner import FastRunner
from burnish.model.kernel_selection import are_graphs_faster
from burnish.parallel import runner_selection
from burnish.parallel.strategy import ParallelStrategy
from burnish.training.callbacks.metrics import MetricsCallback
from burnish.training.optimizer import Optimizer

pytestmark = needs_triton
SHARED_PREFIX = "the cat sat on a mat and dogs ran to one two three "


@pytest.fixture(scope="session")
def qwen3_model(make_model):
    return make_model("qwen3", max_position_embeddings=1024 if HAS_GPU else 64)


@pytest.fixture
def settings(qwen3_model, monkeypatch):
    """Settings of a short run whose examples share a prefix. On a GPU it uses graphs."""
    monkeypatch.setattr(runner_selection, "are_graphs_faster", lambda *_: True)
    prefix, batch_size = (SHARED_PREFIX * 9, 16) if HAS_GPU else (SHARED_PREFIX, 2)
    rows = [row | {"prompt": prefix + row["prompt"]} for row in create_pairs(4 * batch_size)]
    options = {"batch": batch_size, "lr": 3e-3, "precision": PRECISION}
    return {"model": qwen3_model, "data": rows, **options}


def read_kernel_record(run):
    return json.loads((run.checkpoints[-1] / "checkpoint.json").read_text())["kernels"]


@pytest.mark.parametrize(
    "variant",
    [
        {"method": "lora"},
        {"method": "full"},
        pytest.param({"quantize": "nf4"}, marks=needs_gpu),
        pytest.param({"quantize": "int8", "optimizer": "paged_adamw"}, marks=needs_gpu),
        pytest.param({"method": "dora", "optimizer": "adamw8bit"}, marks=needs_gpu),
        pytest.param({"method": "full", "optimizer": "muon"}, marks=needs_gpu),
        pytest.param({"precision": "fp16"}, marks=needs_gpu),
    ],
    ids=str,
)
def test_losses_match_portable_kernels(settings, variant, monkeypatch, capsys):
    actual = get_losses(burnish.train(**settings | variant, out="kernels"))
    match = re.search(r"fast path; kernels: ([\w, ]+)\n", capsys.readouterr().out)
    assert set(match[1].split(", ")) >= TRITON_KERNELS | ({"cuda_graphs"} if HAS_GPU else set())
    monkeypatch.setenv("BURNISH_DISABLE_KERNELS", "all")
    expected = get_losses(burnish.train(**settings | variant, out="portable"))
    assert "fast path\n" in capsys.readouterr().out
    assert expected[-1] < expected[0] - 0.05
    assert actual == pytest.approx(expected, abs=0.02 if HAS_GPU else 0.003)


@needs_gpu
@pytest.mark.parametrize("disabled_kernels", ["", "cuda_graphs", "tree_attention"])
@pytest.mark.parametrize("variant", [{"lora": {"dropout": 0.1}}, {"method": "full"}], ids=str)
def test_resume_is_bit_exact(settings, variant, disabled_kernels, monkeypatch):
    monkeypatch.setenv("BURNISH_DISABLE_KERNELS", disabled_kernels)
    settings |= variant | {"epochs": 2, "eval_data": create_pairs(5, seed=1), "eval_every": 2}
    uninterrupted = burnish.train(**settings, out="uninterrupted")
    log_step = MetricsCallback.handle_step_end

    def log_and_interrupt(callback, state, result):
        log_step(callback, state, result)
        if result.step == 3:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(MetricsCallback, "handle_step_end", log_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        burnish.train(**settings, out="resumed")
    monkeypatch.setattr(tuning, "load_or_measure", None)  # A resume must use the stored kernels.
    monkeypatch.setattr(runner_selection, "are_graphs_faster", None)
    resumed = burnish.train(**settings, out="resumed")
    assert read_outcome("resumed") == read_outcome("uninterrupted")
    assert read_kernel_record(resumed) == read_kernel_record(uninterrupted)


@needs_gpu
@pytest.mark.parametrize("disabled_kernels", ["", "cuda_graphs"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_step_has_no_host_sync(settings, method, disabled_kernels, monkeypatch):
    monkeypatch.setenv("BURNISH_DISABLE_KERNELS", disabled_kernels)
    log_step = MetricsCallback.handle_step_end
    is_warmed_up = False

    def log_and_end_warmup(*arguments):
        nonlocal is_warmed_up
        is_warmed_up = True
        log_step(*arguments)

    def forbid_sync(function):
        def call_without_sync(*arguments):
            torch.cuda.set_sync_debug_mode("error" if is_warmed_up else "default")
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call_without_sync

    monkeypatch.setattr(MetricsCallback, "handle_step_end", log_and_end_warmup)
    for owner, name in (
        (ParallelStrategy, "accumulate_gradients"),
        (Optimizer, "apply_update"),
        (FastRunner, "refresh_weights"),
    ):
        monkeypatch.setattr(owner, name, forbid_sync(getattr(owner, name)))
    assert len(get_losses(burnish.train(**settings, method=method))) == 4


@needs_gpu
def test_tuning_results_are_cached(settings, monkeypatch):
    monkeypatch.setattr(runner_selection, "are_graphs_faster", are_graphs_faster)
    settings |= {"restart": True}
    first_record = read_kernel_record(burnish.train(**settings))
    assert len(first_record["tiles"]) == 3
    monkeypatch.setattr(tuning, "measure_milliseconds", None)
    assert read_kernel_record(burnish.train(**settings)) == first_record


@needs_gpu
def test_out_of_memory_during_graph_capture_is_retried(settings, monkeypatch, capsys):
    expected = get_losses(burnish.train(**settings, out="expected"))
    run_layers = DecoderStack._run_layers

    def run_layers_and_exhaust_memory(stack, *arguments):
        hidden = run_layers(stack, *arguments)
        if stack.is_training and torch.cuda.is_current_stream_capturing():
            torch.empty(2**40, device=hidden.device)
        return hidden

    monkeypatch.setattr(DecoderStack, "_run_layers", run_layers_and_exhaust_memory)
    run = burnish.train(**settings, out="actual")
    assert "Out of memory in step 1" in capsys.readouterr().err
    assert get_losses(run) == pytest.approx(expected, abs=0.02)
    assert "cuda_graphs" not in read_kernel_record(run)["names"]


@needs_gpu
def test_sm75_gpu_trains_in_fp16_with_portable_attention(settings, monkeypatch):
    expected = get_losses(burnish.train(**settings, out="expected"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: False)
    run = burnish.train(**settings | {"precision": "auto"}, out="actual")
    assert run.recipe.precision == "fp16"
    assert not any("attention" in name for name in read_kernel_record(run)["names"])
    assert get_losses(run) == pytest.approx(expected, abs=0.02)


@needs_gpu
@pytest.mark.parametrize(
    ("model_type", "config"),
    [("gpt2", {"attn_pdrop": 0.1}), ("gpt_neox", {}), ("bloom", {}), ("t5", {})],
)
def test_loss_decreases_for_other_architectures(settings, make_model, model_type, config, capsys):
    settings |= {"model": make_model(model_type, **config), "method": "full", "epochs": 3}
    actual = get_losses(burnish.train(**settings, compile=model_type == "gpt_neox"))
    assert actual[-1] < actual[0] - 0.3
    assert not re.search("without|failed|not compiled", capsys.readouterr().out)


@needs_gpu
@pytest.mark.parametrize("missing", ["triton", "compiler"])
def test_cli_trains_without_triton_or_c_compiler(qwen3_model, missing):
    code = "import sys, burnish.cli; sys.exit(burnish.cli.main())"
    environment = dict(os.environ)
    if missing == "triton":
        code = f"import sys; sys.modules['triton'] = None; {code}"
    else:
        environment |= {"CC": "no-such-compiler", "TRITON_CACHE_DIR": str(Path("cache").resolve())}
    command = [sys.executable, "-c", code, "train", "--model", qwen3_model, "--out", "run"]
    command += ["--data", write_jsonl("data.jsonl", create_pairs(20)), "--devices", "1"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "fast path; kernels: flash_attention, gradient_accumulation" in result.stdout
    assert ("(without activation" in result.stdout) == (missing == "compiler")


@needs_gpu
def test_evaluation_generation_and_export(settings):
    data_path = write_jsonl("data.jsonl", settings["data"])
    run = burnish.train(**settings | {"data": data_path}, eval_data=0.2)
    result = burnish.evaluate(run, generate=True, max_new_tokens=4)
    assert result["loss"] == pytest.approx(run.metrics[-1]["eval_loss"], abs=0.02)
    assert len(result["answers"]) == result["examples"]
    exported = burnish.export(run, to="exported")
    cpu_result = burnish.evaluate(exported, data=settings["data"], device="cpu", precision="fp32")
    gpu_result = burnish.evaluate(exported, data=settings["data"])
    assert gpu_result["loss"] == pytest.approx(cpu_result["loss"], abs=0.02)

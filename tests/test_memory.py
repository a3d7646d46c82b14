"""Memory limits and out-of-memory retries change results only by rounding."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import EXACT_SETTINGS, create_pairs, get_losses

import burnish
from burnish import TrainingError, UserError
from burnish.data.packing import split_evenly
from burnish.data.sample import TokenSequence, create_samples
from burnish.kernels import memory
from burnish.model.fast_runner import FastRunner
from burnish.model.hf_runner import HFRunner

LONG_ROWS = [{"input_ids": [index * stride % 97 for index in range(600)]} for stride in range(1, 5)]


def count_tokens(samples):
    return sum(sample.token_count for sample in samples)


def record_micro_batches(monkeypatch, runner_class, max_tokens=None):
    """Return a list that receives each training micro-batch's token and checkpointed layer counts.

    A micro-batch of more than `max_tokens` tokens runs out of memory.
    """
    records, compute_logprobs = [], runner_class.compute_logprobs

    def compute_and_record(runner, samples, token_weights=None, checkpointed_layer_count=0, *rest):
        output = compute_logprobs(runner, samples, token_weights, checkpointed_layer_count, *rest)
        if runner.model.training:
            records.append((count_tokens(samples), checkpointed_layer_count))
            if max_tokens and count_tokens(samples) > max_tokens:
                (-output.logprobs.sum()).backward()  # The retry must discard this gradient.
                torch.empty(2**60, dtype=torch.uint8)
        return output

    monkeypatch.setattr(runner_class, "compute_logprobs", compute_and_record)
    return records


@pytest.mark.parametrize(("model_type", "runner_class"), [("llama", FastRunner), ("phi", HFRunner)])
def test_minimum_memory_limit_preserves_losses(make_model, monkeypatch, model_type, runner_class):
    monkeypatch.setattr(memory, "get_used_bytes", lambda _: 0)
    settings = EXACT_SETTINGS | {"model": make_model(model_type, num_hidden_layers=8)}
    settings |= {"data": LONG_ROWS, "steps": 3, "lr": 0.01, "device": "cpu"}
    records = record_micro_batches(monkeypatch, runner_class)
    expected_losses = get_losses(burnish.train(**settings, out="unlimited"))
    assert set(records) == {(1200, 0)}
    with pytest.raises(UserError, match="does not fit") as error:
        burnish.train(**settings, memory="1MB")
    min_gigabytes = float(re.search(r"about ([\d.]+) GB", str(error.value))[1])
    for megabytes in range(round(min_gigabytes * 1000) - 5, 10**4, 2):
        records.clear()
        try:
            actual_losses = get_losses(burnish.train(**settings, memory=f"{megabytes}MB"))
            break
        except UserError:
            continue
    ((token_count, checkpointed_layer_count),) = set(records)
    assert token_count == 600
    assert 0 < checkpointed_layer_count <= 8
    assert actual_losses == pytest.approx(expected_losses, rel=1e-5)


def test_step_is_retried_after_out_of_memory(base_model, monkeypatch, capsys):
    settings = EXACT_SETTINGS | {"model": base_model, "data": create_pairs(48)}
    settings |= {"lr": 0.01, "method": "full"}
    reference_run = burnish.train(**settings, out="unlimited")
    record_micro_batches(monkeypatch, FastRunner, max_tokens=40)
    run = burnish.train(**settings)
    assert "Out of memory in step 1" in capsys.readouterr().err
    for key in ("loss", "grad_norm"):
        expected = [record[key] for record in reference_run.metrics]
        assert [record[key] for record in run.metrics] == pytest.approx(expected, rel=1e-4)
    record_micro_batches(monkeypatch, FastRunner, max_tokens=2)
    with pytest.raises(TrainingError, match="Out of memory, though"):
        burnish.train(**settings, out="failed")


def test_dry_run_and_memory_error_need_no_weights(make_model, capsys):
    directory = make_model()
    Path(directory, "model.safetensors").unlink()
    settings = {
        "model": directory,
        "data": create_pairs(4),
        "method": "full",
        "model_config": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
        "device": "cpu",
    }
    burnish.train(**settings, memory="90GB", dry_run=True, out="run")
    assert re.search(r"Plan +one process.*\nMemory +about \d+\.\d+ GB", capsys.readouterr().out)
    assert not Path("run").exists()
    with pytest.raises(
        UserError, match=r"fit with memory: \d.*; or method: lora.*; or \d+ devices"
    ):
        burnish.train(**settings, memory="9GB")


@pytest.mark.parametrize(
    ("cgroup_line", "directory", "limit_file", "usage_file", "stat_prefix"),
    [
        ("0::/jobs/a", "jobs", "memory.max", "memory.current", ""),
        ("4:memory:/missing", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_cgroup_memory_limit_is_detected(
    cgroup_line, directory, limit_file, usage_file, stat_prefix
):
    for path, text in {
        "proc/self/cgroup": f"3:cpu:/other\n{cgroup_line}\n",
        "sys/fs/cgroup/jobs/a/memory.max": "max\n",
        f"sys/fs/cgroup/{directory}/{limit_file}": "5000\n",
        f"sys/fs/cgroup/{directory}/{usage_file}": "3000\n",
        f"sys/fs/cgroup/{directory}/memory.stat": f"anon 7\n{stat_prefix}inactive_file 500\n",
    }.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    assert [*memory.iterate_cgroup_free_bytes(Path())] == [2500]


@given(st.lists(st.integers(2, 99), min_size=1, max_size=40), st.integers(1, 300))
def test_micro_batches_do_not_exceed_max_tokens(lengths, max_tokens):
    samples = create_samples(
        TokenSequence(np.zeros(length), np.ones(length, bool)) for length in lengths
    )
    batches = split_evenly(samples, max_tokens)
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, samples))
    assert all(len(batch) == 1 or 0 < count_tokens(batch) <= max_tokens for batch in batches)


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc and huge pages",
)
def test_release_memory_preserves_huge_page_advice():
    program = """
import torch
from burnish.kernels import memory
with memory.reuse_heap_blocks(torch.device("cpu"), 2**30):
    memory.release_memory()
    tensor = torch.empty(2**26)
    print(tensor[2**25:].data_ptr(), open("/proc/self/smaps").read())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    address, smaps = output.split(" ", 1)
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps)
    (vm_flags,) = (
        flags for start, end, flags in mappings if int(start, 16) <= int(address) < int(end, 16)
    )
    assert "hg" in vm_flags.split()

"""Launcher retries, and platforms without a distributed backend."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import create_pairs

import burnish
from burnish import UserError, recipe
from burnish.parallel import platforms, retries
from burnish.utils.distributed import DistributedContext

AGENT = {"TORCHELASTIC_ERROR_FILE": "/logs/a/attempt_0/0/error.json", "TORCHELASTIC_RUN_ID": "1"}
SECOND_AGENT = AGENT | {"TORCHELASTIC_ERROR_FILE": "/logs/b/attempt_0/0/error.json"}
SLURM_JOB = {"SLURM_JOB_ID": "7"}


@pytest.mark.parametrize(
    ("first_environment", "second_environment", "expected"),
    [
        ({}, {}, False),
        (AGENT, AGENT, True),  # torchrun does not count a restart after a membership change.
        (AGENT, AGENT | {"TORCHELASTIC_ERROR_FILE": "/logs/a/attempt_1/1/error.json"}, True),
        (AGENT, SECOND_AGENT, False),
        # The second agent's first attempt failed before it recorded its launch.
        (AGENT, SECOND_AGENT | {"TORCHELASTIC_RESTART_COUNT": "1"}, False),
        (SLURM_JOB, SLURM_JOB, False),  # Two commands in one allocation.
        (SLURM_JOB | AGENT, SLURM_JOB | SECOND_AGENT | {"SLURM_RESTART_COUNT": "1"}, True),
        (SLURM_JOB, {"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, False),
    ],
)
def test_retry_is_distinguished_from_new_launch(
    monkeypatch, first_environment, second_environment, expected
):
    launches = []
    for token, environment in enumerate((first_environment, second_environment)):
        monkeypatch.undo()
        monkeypatch.setattr(retries, "_PROCESS_TOKEN", token)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        launches.append(retries.record_launch(DistributedContext()))
    assert retries.is_retry(launches[1], launches[0]) == expected


def test_retry_does_not_repeat_restart(base_model, monkeypatch):
    settings = {
        "model": base_model,
        "data": create_pairs(4),
        "out": "run",
        "restart": True,
        "merge": False,
    }
    for name, value in AGENT.items():
        monkeypatch.setenv(name, value)
    burnish.train(**settings)
    with monkeypatch.context() as patch:
        patch.setattr(retries, "_PROCESS_TOKEN", "another process")
        burnish.train(**settings)
    assert not Path("run/previous-1").exists()
    burnish.train(**settings)
    assert Path("run/previous-1").exists()


@pytest.mark.parametrize(("device_type", "message"), [("cuda", "no NCCL"), ("mps", "MPS tensors")])
def test_device_without_distributed_backend_uses_one_process(monkeypatch, device_type, message):
    monkeypatch.setattr("burnish.kernels.device.get_default_device_type", lambda: device_type)
    monkeypatch.setattr(platforms, "get_device_count", lambda _: 4)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert platforms.select_device_count(recipe.load_recipe(None, model="m", data="d")) is None
    with pytest.raises(UserError, match=message):
        burnish.train(model="unused", data=create_pairs(2), devices=2)


def test_torch_without_distributed_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"no torch\.distributed"):
        burnish.train(model="unused", data=create_pairs(2))


def test_call_on_stdin_close_does_not_block_stdin_reads():
    code = (
        "import os, threading; from burnish.utils.signals import call_on_stdin_close\n"
        "call_on_stdin_close((closed := threading.Event()).set)\n"
        "print(os.read(0, 1), closed.is_set(), flush=True); closed.wait()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as child:
        assert child.stdout.readline() == "b'' False\n"
        child.stdin.close()
        assert child.wait(20) == 0

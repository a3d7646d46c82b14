"""Trackers continue the same run after a resume, and never block training."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import EXACT_SETTINGS, create_pairs, get_losses

import burnish
from burnish.training.callbacks import trackers


def test_tensorboard_and_wandb_continue_after_resume(base_model, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = EXACT_SETTINGS | {
        "model": base_model,
        "data": create_pairs(4),
        "save_every": 1,
        "out": "run",
    }
    settings["trackers"] = ["tensorboard", {"wandb": {"project": "tests"}}]
    burnish.train(**settings, steps=3)
    run = burnish.train(**settings, steps=5, resume=2)
    assert "failed" not in capsys.readouterr().err
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [event.value for event in events] == pytest.approx(get_losses(run))
    wandb_paths = [*Path("run/wandb").glob("offline-run-*/*.wandb")]
    assert [path.stem for path in wandb_paths] == [f"run-{run.read_state()['id']}"] * 2
    assert all(b"grad_norm" in path.read_bytes() for path in wandb_paths)


@pytest.mark.parametrize(
    ("module_source", "message"),
    [
        ("import sys; assert 'torch' not in sys.modules; raise OSError('no route')", "no route"),
        ("import time; time.sleep(99)", "not finish in time"),
    ],
)
def test_tracker_error_or_timeout_is_reported(
    base_model, monkeypatch, capsys, module_source, message
):
    Path("mocks").mkdir()
    Path("mocks/wandb.py").write_text(module_source)
    monkeypatch.setenv("PYTHONPATH", str(Path("mocks").resolve()))
    monkeypatch.setattr(trackers, "TIMEOUT_SECONDS", 3)
    assert burnish.train(model=base_model, data=create_pairs(4), trackers="wandb").finished
    assert message in capsys.readouterr().err

"""A diverging run prints a warning and keeps its last checkpoint from before the divergence."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import get_saved_steps
from tiny import EXACT_SETTINGS, create_pairs

import burnish
from burnish.run.diagnosis import replay_losses
from burnish.training.schedule import LearningRateSchedule


def find_divergence_step(losses):
    metrics = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    divergence = replay_losses(metrics).divergence
    return divergence and divergence.step


@pytest.mark.parametrize(
    ("losses", "expected_step"),
    [
        ([1.2, 27], 2),
        ([1.2] * 30 + [5, 6, 7], 31),
        ([10 - step / 10 for step in range(70)] + [7.5] * 3, 71),
        ([1.2] * 30 + [None, 27, None, 25], 32),
        ([1.2] * 30 + [6, 6, 1.2] * 5, None),
        ([1.2] * 30 + [27] * 9 + [1.3] * 3, None),
    ],
)
def test_only_sustained_loss_increase_is_divergence(losses, expected_step):
    assert find_divergence_step(losses) == expected_step


@given(st.integers(0, 999), st.floats(-2, 1.5), st.floats(0, 0.6))
def test_lognormal_noise_is_not_divergence(seed, mu, sigma):
    generator = random.Random(seed)
    assert not find_divergence_step([generator.lognormvariate(mu, sigma) for _ in range(2000)])


def test_divergence_is_reported_and_preceding_checkpoint_is_kept(base_model, monkeypatch, capsys):
    monkeypatch.setattr(LearningRateSchedule, "__call__", lambda _, step: 0.01 if step < 6 else 3.0)
    settings = {
        "model": base_model,
        "data": create_pairs(4),
        "method": "full",
        "steps": 10,
        "out": "my run",
    }
    burnish.train(**settings | EXACT_SETTINGS, save_every=1, keep=1)
    assert get_saved_steps("my run") == [5, 10]
    messages = capsys.readouterr().err.splitlines()
    assert messages[-3].startswith("The run is diverging: from step 7,")
    assert messages[-2].startswith("The run diverged: from step 7,")
    assert messages[-1].endswith("burnish export 'my run' --checkpoint 5")
    assert messages[-2] in Path("my run/report.html").read_text()


def test_final_eval_loss_above_best_suggests_best_checkpoint(base_model, capsys):
    eval_rows = [{"prompt": row["prompt"], "completion": " yes no"} for row in create_pairs(4)]
    settings = {
        "model": base_model,
        "data": create_pairs(10),
        "eval_data": eval_rows,
        "eval_every": 1,
        "out": "run",
    }
    burnish.train(**settings | EXACT_SETTINGS, method="full", steps=12, lr=0.02)
    assert capsys.readouterr().err.endswith("burnish export run --checkpoint best\n")

"""A checkpoint is used only if its files, base model and settings are unchanged."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from processes import get_saved_steps, raise_after_step, read_outcome
from safetensors.torch import load_file, save_file
from tiny import EXACT_SETTINGS, create_pairs, get_losses, write_jsonl

import burnish
from burnish import UserError
from burnish.run import digests
from burnish.run.metrics_log import MetricsLog
from burnish.run.retention import lease_checkpoint, prune_checkpoints
from burnish.training import finalization
from burnish.training.callbacks import report
from burnish.training.optimizer import Optimizer


@pytest.fixture(scope="module")
def stored_run(base_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    settings = {
        name: write_jsonl(str(directory / f"{name}.jsonl"), create_pairs(4))
        for name in ("data", "eval_data")
    }
    settings |= EXACT_SETTINGS | {"model": base_model, "steps": 4, "save_every": 2, "lr": 0.01}
    return burnish.train(**settings, out=directory / "run")


@pytest.fixture
def run(stored_run):
    return burnish.Run(shutil.copytree(stored_run.path, Path("run")))


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "corrupt_checkpoint",
    [
        lambda path: next(path.glob("tensors/*")).write_bytes(b""),
        lambda path: (path / "checkpoint.json").write_text(""),
        lambda path: (path / "checkpoint.json").write_text("[]"),
        lambda path: (path / "checkpoint.json").unlink(),
        lambda path: replace_text(path / "checkpoint.json", '"step": 4', '"step": 5'),
        lambda path: replace_text(path / "checkpoint.json", '"applied": 4', '"applied": 5'),
    ],
)
def test_export_does_not_fall_back_from_corrupt_checkpoint(run, corrupt_checkpoint):
    corrupt_checkpoint(run.checkpoints[-1])
    for name in (None, "last", "best", 4):
        with pytest.raises(UserError, match=r"step-000004 is damaged.*--checkpoint 2"):
            burnish.export(run, checkpoint=name)


def test_edited_recipe_is_compared_with_stored_settings(run):
    path = run.path / "recipe.yaml"
    original_text = path.read_text()
    replace_text(path, "lr: 0.01", "lr: 0.5")
    with pytest.raises(UserError, match=r"lr was 0\.01, now 0\.5"):
        burnish.train(path, out="run")
    path.write_text(original_text.replace("steps: 4", "steps: 5"))
    with pytest.raises(UserError, match="steps was 4, now 3"):
        burnish.train(path, out="run", steps=3)
    assert len(get_losses(burnish.train(path, out="run"))) == 5


def test_edited_format_2_recipe_is_compared_with_checkpoint():
    shutil.copytree(Path(__file__).parent / "stored" / "format-2", ".", dirs_exist_ok=True)
    replace_text(Path("run/recipe.yaml"), "seed: 0", "seed: 1")
    with pytest.raises(UserError, match="seed was 0, now 1"):
        burnish.train("run/recipe.yaml")


def test_changed_eval_data_or_model_config_is_rejected(base_model, monkeypatch):
    settings = {
        "model": shutil.copytree(base_model, "base"),
        "data": create_pairs(4),
        "eval_data": write_jsonl("e.jsonl", create_pairs(2)),
        "out": "run",
    }
    burnish.train(**settings, merge=False)
    with monkeypatch.context() as patch:
        patch.chdir(Path(write_jsonl("subdirectory/e.jsonl", create_pairs(5))).parent)
        assert burnish.evaluate("../run")["examples"] == 2
    write_jsonl("e.jsonl", create_pairs(2, seed=1))
    with pytest.raises(UserError, match=r"examples in e\.jsonl have changed"):
        burnish.evaluate("run")
    replace_text(Path("base/config.json"), '"rms_norm_eps": 1e-06', '"rms_norm_eps": 0.01')
    with pytest.raises(
        UserError, match=r"config\.json has changed; the evaluation data has changed"
    ):
        burnish.train(**settings, merge=False)


def test_resume_with_different_data_suggests_export(run):
    with pytest.raises(UserError, match=r"burnish export run/checkpoints/step-000002.*--model"):
        burnish.train(run.recipe, resume=run.checkpoints[0], data=create_pairs(5), out="new")


def test_adapter_is_merged_only_into_original_base_model(run):
    rows = create_pairs(4, seed=1)
    adapter_run = burnish.train(model=run.model, data=rows, merge=False, **EXACT_SETTINGS)

    def export_merged_weights(output_directory):
        path = burnish.export(adapter_run, merge=True, to=output_directory)
        return (path / "model.safetensors").read_bytes()

    expected = export_merged_weights("a")
    burnish.train(run.recipe, steps=6, out="run")  # Archives the base model of `adapter_run`.
    assert export_merged_weights("b") == expected
    with pytest.raises(UserError, match="previous-N/model, name that as model"):
        burnish.train(adapter_run.recipe, data=rows, epochs=2)
    burnish.train(adapter_run.recipe, data=rows, epochs=2, model="run/previous-1/model")
    shutil.rmtree("run/previous-1")
    for read_run in (burnish.export, burnish.evaluate, burnish.Run.load):
        with pytest.raises(UserError, match="have changed or been removed"):
            read_run(adapter_run)


def test_single_changed_base_weight_is_detected(make_model):
    model = make_model(hidden_size=128, intermediate_size=512)
    run, path = burnish.train(model=model, data=create_pairs(2)), Path(model, "model.safetensors")
    weights, sampled_digest = load_file(path), digests._hash_samples([path])
    weights = {name: weight.clone() for name, weight in weights.items()}
    weights["model.norm.weight"][0] += 1e-3
    save_file(weights, path, {"format": "pt"})
    assert digests._hash_samples([path]) == sampled_digest
    with pytest.raises(UserError, match="have changed"):
        burnish.export(run)


def test_checkpoint_omits_training_tokens_and_exports_standalone(run, preview_json):
    state_json = (run.checkpoints[0] / "checkpoint.json").read_text()
    for example in preview_json(create_pairs(4)):
        assert json.dumps(example["input_ids"][-5:])[1:-1] not in state_json
    shutil.move(run.checkpoints[0], "standalone")
    assert burnish.export("standalone", to="model").exists()


def test_leased_checkpoint_is_not_pruned(run):
    with lease_checkpoint(run.path, "2"):
        prune_checkpoints(run, 1, None)
        assert get_saved_steps("run") == [2, 4]
    (run.path / ".step-000002.stale.lease").touch()  # As left by a killed process.
    prune_checkpoints(run, 1, None)
    assert get_saved_steps("run") == [4]
    assert not [*run.path.glob(".*.lease")]


def test_unexpected_error_saves_last_completed_step(run, monkeypatch):
    with raise_after_step(monkeypatch, 3, ZeroDivisionError):
        burnish.train(run.recipe, out="failed")
    assert get_saved_steps("failed") == [2, 3]
    assert read_outcome(burnish.train(run.recipe, out="failed").path) == read_outcome("run")


def test_partially_applied_update_is_not_saved(run, monkeypatch):
    apply_update, steps = Optimizer.apply_update, iter(range(1, 5))

    def update_and_fail(*arguments):
        grad_norm = apply_update(*arguments)
        if next(steps) == 4:
            raise ZeroDivisionError
        return grad_norm

    monkeypatch.setattr(Optimizer, "apply_update", update_and_fail)
    with pytest.raises(ZeroDivisionError):
        burnish.train(run.recipe, out="failed")
    assert get_saved_steps("failed") == [2]


def test_log_or_report_error_does_not_stop_run(run, monkeypatch):
    append = MetricsLog.append

    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    def append_with_failure(log, **values):
        with monkeypatch.context() as patch:
            if values["step"] in (1, 2):
                patch.setattr(Path, "open", raise_io_error)
            append(log, **values)

    monkeypatch.setattr(MetricsLog, "append", append_with_failure)
    monkeypatch.setattr(report, "write_report", raise_io_error)
    assert read_outcome(burnish.train(run.recipe, out="io-errors").path) == read_outcome("run")


def test_rerun_updates_report_after_interrupted_finalization(run, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finalization, "write_report", raise_interrupt)
        burnish.train(run.recipe, out="interrupted")
    assert ">Not finished<" in Path("interrupted/report.html").read_text()
    burnish.train(run.recipe, out="interrupted")
    assert ">Finished<" in Path("interrupted/report.html").read_text()


def test_warmup_stays_derived_after_resume_from_stored_recipe(base_model, monkeypatch):
    settings = {
        "model": base_model,
        "data": write_jsonl("a.jsonl", create_pairs(2)),
        "merge": False,
        "out": "run",
    }
    with raise_after_step(monkeypatch, 1, ZeroDivisionError):
        burnish.train(**settings, steps=2)
    burnish.train("run/recipe.yaml")
    assert burnish.train(**settings, steps=34).recipe.warmup == 2


def test_evaluating_pruned_checkpoint_lists_available_steps(run):
    with pytest.raises(UserError, match="checkpoints of steps 2, 4"):
        burnish.evaluate("run/checkpoints/step-000001")

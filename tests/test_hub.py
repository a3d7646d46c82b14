"""Uploads and revisions, through the real Hub client and a mock Hub server."""

import json
import shutil
from pathlib import Path

import pytest
from mock_hub import MockHub, compute_sha256
from processes import raise_after_step, read_outcome, wait_until
from tiny import EXACT_SETTINGS, create_pairs, get_losses

import burnish
from burnish import TrainingError, UserError
from burnish.exporting.command import run_export
from burnish.recipe.commands import ExportOptions
from burnish.training.callbacks.checkpoint import CheckpointCallback


@pytest.fixture
def hub(monkeypatch):
    with MockHub(monkeypatch) as server:
        yield server
        server.closing.set()
        server.shutdown()


def wait_for_upload(monkeypatch):
    """Make step 3 wait until the upload of step 2's checkpoint has exited."""
    handle_step_end = CheckpointCallback.handle_step_end

    def wait_and_handle(callback, state, result):
        if result.step == 3:
            callback.checkpointer.wait_for_write()
            wait_until(lambda: callback.checkpointer.uploader.process.poll() is not None)
        handle_step_end(callback, state, result)

    monkeypatch.setattr(CheckpointCallback, "handle_step_end", wait_and_handle)


def test_checkpoints_and_model_are_pushed_to_private_repo(base_model, hub, monkeypatch):
    wait_for_upload(monkeypatch)
    run = burnish.train(
        model=base_model, data=create_pairs(4), steps=4, save_every=2, push="me/tuned"
    )
    assert hub.created["visibility"] == "private"
    assert hub.commits == ["Upload step-000002", "Upload the trained model"]
    expected = {file.name: file.read_bytes() for file in run.model.iterdir()}
    assert hub.files == expected | {"burnish.json": hub.files["burnish.json"]}
    assert [*hub.blobs.values()] == [expected["model.safetensors"]]  # Step 2's is deleted.

    hub.files["README.md"] += b"Use it with care."
    with pytest.raises(UserError, match="holds a full model"):
        burnish.export(run, push="me/tuned", merge=False)
    assert burnish.export(run, push="me/tuned", shard_size="20KB") is None
    assert hub.files["README.md"].endswith(b"with care.")
    assert "model.safetensors.index.json" in hub.files
    assert "model.safetensors" not in hub.files
    assert expected["model.safetensors"] in hub.blobs.values()  # A final upload stays in history.


def test_write_access_is_checked_before_step_1(base_model, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "reader")
    with pytest.raises(UserError, match="Cannot write to the hub repo me/tuned"):
        burnish.train(model=base_model, data=create_pairs(4), push="me/tuned", out="run")
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_failed_upload_does_not_stop_run(base_model, hub, monkeypatch, capsys, fault):
    hub.fault = fault
    if fault == "refuse":
        wait_for_upload(monkeypatch)
    monkeypatch.setattr("burnish.exporting.hub.TIMEOUT_SECONDS", 1)
    settings = {
        "model": base_model,
        "data": create_pairs(4),
        "steps": 4,
        "save_every": 2,
        "push": "me/tuned",
    }
    run = burnish.train(**settings)
    stderr = capsys.readouterr().err
    assert (len(get_losses(run)), run.finished) == (4, True)
    assert "The upload to me/tuned failed" in stderr
    assert ("over its quota" in stderr) == (fault == "refuse")
    assert ("step-000002, and training continues" in stderr) == (fault == "refuse")
    with pytest.raises(TrainingError, match="upload to me/tuned failed"):
        burnish.export(run, push="me/tuned")
    hub.fault = None
    burnish.train(**settings)
    assert hub.commits == ["Upload the trained model"]


def test_intermediate_uploads_do_not_accumulate(base_model, hub):
    run = burnish.train(
        model=base_model, data=create_pairs(4), steps=3, save_every=1, keep="all", lr=0.01
    )
    for checkpoint in run.checkpoints:
        run_export(
            str(checkpoint), ExportOptions(push="me/tuned", shard_size="20KB"), is_intermediate=True
        )
        shards = (content for name, content in hub.files.items() if name.endswith("tensors"))
        assert hub.blobs.keys() == set(map(compute_sha256, shards))


def test_unrelated_model_in_repo_is_not_overwritten(base_model, hub):
    settings = {"model": base_model, "data": create_pairs(4), "push": "me/tuned"}
    hub.files = {"model-00001-of-00002.safetensors": b"unrelated weights"}
    with pytest.raises(UserError, match="holds another model"):
        burnish.train(**settings, out="run")
    assert not Path("run/metrics.jsonl").exists()

    hub.files = {}
    run = burnish.train(**settings, out="run")
    for overrides in ({"out": "second-run"}, {"out": "run", "restart": True}):
        with pytest.raises(UserError, match="holds another model"):
            burnish.train(**settings | overrides)
    burnish.train(**settings, out="run", epochs=2)
    hub.files["model.safetensors"] = b"manually uploaded weights"
    with pytest.raises(UserError, match=r"did not upload its model\.safetensors"):
        burnish.export(run, push="me/tuned")
    assert len(hub.commits) == 2


def test_format_2_run_recognizes_its_repo_by_weights(hub):
    shutil.copytree(Path(__file__).parent / "stored" / "format-2", ".", dirs_exist_ok=True)
    hub.files = {file.name: file.read_bytes() for file in Path("run/model").iterdir()}
    weights = hub.files["model.safetensors"]
    hub.files["model.safetensors"] = weights[:-1] + b"x"  # Different weights, same model card.
    with pytest.raises(UserError, match="holds another model"):
        burnish.train("run/recipe.yaml", steps=3, push="me/tuned")
    hub.files["model.safetensors"] = weights
    run = burnish.train("run/recipe.yaml", steps=3, push="me/tuned")
    assert hub.files["model.safetensors"] == (run.model / "model.safetensors").read_bytes()


@pytest.mark.parametrize("options", [{}, {"merge": False}, {"format": "gguf", "to": "a.gguf"}])
def test_uploads_contain_no_prompt_or_local_path(instruct_model, hub, options):
    settings = {"system": 'Secret """ ```rule', "prompt": "Hidden {{ prompt }}", "lr": 0.01}
    run = burnish.train(model=instruct_model, data=create_pairs(4), **settings)
    for directory in (run.model, run.adapter):
        card = (directory / "README.md").read_text()
        assert f"````text\n{settings['system']}\n````" in card and settings["prompt"] in card
    burnish.export(run, push="me/tuned", **options)
    uploaded = b"".join(hub.files.values())
    assert uploaded
    for private_text in ("Secret", "Hidden", str(Path(instruct_model).parent)):
        assert private_text.encode() not in uploaded


@pytest.mark.parametrize("out", ["run", None])
def test_hub_model_is_pinned_to_commit(base_model, make_model, hub, monkeypatch, out):
    first_commit = hub.publish_base(base_model, "v1")
    settings = EXACT_SETTINGS | {"data": create_pairs(4), "steps": 3, "save_every": 1, "lr": 0.01}
    with raise_after_step(monkeypatch, 2):
        burnish.train(**settings, model="me/base", out=out)
    second_commit = hub.publish_base(make_model(initializer_range=0.2))
    run = burnish.train(**settings, model="me/base", out=out)
    assert run.recipe.revision == first_commit
    assert read_outcome(run.path) == read_outcome(burnish.train(**settings, model=base_model).path)
    adapter_config = json.loads((run.adapter / "adapter_config.json").read_text())
    assert adapter_config["revision"] == first_commit
    if out:
        with pytest.raises(UserError, match=f"revision was {first_commit}, now {second_commit}"):
            burnish.train(**settings, model="me/base", out=out, revision=second_commit)
        scores = burnish.evaluate("me/base", revision="v1", data=create_pairs(4), precision="fp32")
        assert scores["loss"] == pytest.approx(get_losses(run)[0], rel=1e-5)
        with pytest.raises(UserError, match="no revision 'v2'"):
            burnish.train(**settings, model="me/base", revision="v2")

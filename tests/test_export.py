"""An exported model computes the same losses as the trained model."""

import json
import shutil
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from tiny import EXACT_SETTINGS, compute_hf_loss, create_chat, create_pairs, get_losses

import burnish
from burnish import TrainingError, UserError, cli
from burnish.exporting import export, weights
from burnish.run.checkpoint import Checkpoint

load_model = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("method", ["lora", "full"])
def test_intermediate_checkpoint_exports(base_model, preview_json, method):
    rows = create_pairs(4)
    settings = EXACT_SETTINGS | {"method": method, "steps": 4, "lr": 0.01, "save_every": 2}
    run = burnish.train(model=base_model, data=rows, out="run", **settings)
    examples, expected_loss = preview_json(rows), pytest.approx(get_losses(run)[2], rel=1e-5)
    flags = ["--checkpoint", "2", "--shard-size", "20KB", "--to", "exported"]
    assert cli.main(["export", "run", *flags]) == 0
    assert len([*Path("exported").glob("*.safetensors")]) > 3
    assert compute_hf_loss(load_model("exported"), examples).item() == expected_loss
    assert cli.main(["export", "run", *flags]) == 2  # An existing directory is not overwritten.
    assert load_model(burnish.export(run.checkpoints[0], precision="fp16")).dtype == torch.float16
    if method == "full":
        with pytest.raises(UserError, match="no adapter"):
            burnish.export(run, merge=False)
    else:
        adapter_directory = burnish.export(run, checkpoint=2, merge=False)
        peft_model = peft.PeftModel.from_pretrained(load_model(base_model), adapter_directory)
        assert compute_hf_loss(peft_model, examples).item() == expected_loss


def test_full_fine_tune_exports_without_base_model(base_model):
    shutil.copytree(base_model, "base")
    run = burnish.train(model="base", data=[create_chat("hello", "yes")], method="full")
    shutil.rmtree("base")
    directory = burnish.export(run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    assert "<|im_start|>" in tokenizer.chat_template
    assert tokenizer.eos_token_id == load_model(directory).generation_config.eos_token_id[0]
    model_card = (directory / "README.md").read_text()
    assert "| method | full |" in model_card
    assert str(Path.cwd()) not in model_card


def read_tensor_names(directory):
    return safe_open(Path(directory, "model.safetensors"), "pt").keys()


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_neox"])
def test_export_keeps_published_tensor_names(make_model, model_type):
    directory = make_model(model_type)
    run = burnish.train(model=directory, data=create_pairs(4))
    assert read_tensor_names(run.model) == read_tensor_names(directory)


def test_export_is_deleted_if_verification_fails(base_model, monkeypatch):
    def save_negated_tensors(tensors, *arguments):
        save_file({name: -tensor for name, tensor in tensors.items()}, *arguments)

    run = burnish.train(model=base_model, data=create_pairs(4), lr=0.02, steps=5, **EXACT_SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr(weights, "compute_merged_weight", lambda layer: layer.weight)
        with pytest.raises(TrainingError, match="saved model's loss is"):
            burnish.export(run, to="unmerged")
    monkeypatch.setattr(export, "save_file", save_negated_tensors)
    with pytest.raises(TrainingError, match="does not load back"):
        burnish.export(run, to="corrupted")
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_changed_export_settings_apply_without_retraining(base_model):
    settings = {"model": base_model, "data": create_pairs(4), "out": "run"}
    expected_metrics = burnish.train(**settings).metrics
    run = burnish.train(**settings, save_precision="bf16")
    assert run.metrics == expected_metrics
    assert json.loads((run.model / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("lr", "expected_dtype", "expected_gguf_type"),
    [(1e-6, torch.float32, "F32"), (2e-4, torch.bfloat16, "BF16")],
)
def test_safetensors_and_gguf_use_bf16_only_if_loss_is_preserved(
    make_model, lr, expected_dtype, expected_gguf_type
):
    directory = make_model(dtype=torch.bfloat16)
    run = burnish.train(model=directory, data=create_pairs(4), steps=4, lr=lr, **EXACT_SETTINGS)
    checkpoint_weights = weights.CheckpointWeights(Checkpoint(run.checkpoints[-1]), False)
    assert checkpoint_weights.compute_rounding_error(torch.bfloat16) > 0.1
    assert load_model(run.model).dtype == expected_dtype
    for index, source in enumerate((run, run.model)):
        tensors = gguf.GGUFReader(burnish.export(source, to=f"{index}/model.gguf")).tensors
        matrix_types = {tensor.tensor_type.name for tensor in tensors if len(tensor.shape) == 2}
        assert matrix_types == {expected_gguf_type}

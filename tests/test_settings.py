"""Parsing and validation of recipes and command-line flags."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from tiny import create_pairs, write_jsonl

from burnish import api, cli, recipe


def parse_train_arguments(monkeypatch, *arguments):
    recipes = []
    monkeypatch.setattr(
        api,
        "train",
        lambda path, **overrides: recipes.append(recipe.load_recipe(path, **overrides)),
    )
    assert cli.main(["train", *arguments]) == 0
    return recipes[0]


def test_flags_override_recipe_file(monkeypatch):
    text = "model: m\ndata: d\nlr: 1e-4\nepochs: 2\nlora: {rank: 4, alpha: 8}\nsystem: é\n"
    Path("r.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    flags = "r.yaml --lora.rank 8 --steps=5 --max_length 9 --no-shuffle --join --betas 0.8,0.9"
    settings = parse_train_arguments(
        monkeypatch, *flags.split(), "--merge", "false", "--text", "{{ a_b }}\\n"
    )
    assert (settings.lr, settings.lora.rank, settings.lora.alpha, settings.system) == (
        1e-4,
        8,
        8,
        "é",
    )
    assert (settings.steps, settings.epochs, settings.max_length, settings.betas) == (
        5,
        None,
        9,
        (0.8, 0.9),
    )
    assert (settings.shuffle, settings.join, settings.merge, settings.text) == (
        False,
        True,
        False,
        "{{ a_b }}\n",
    )


def test_data_flag_accepts_source_mappings(monkeypatch):
    sources = "{path: a.csv, weight: 2}", "{path: b, weight: 1, split: 'valid[:5]', text: t}"
    settings = parse_train_arguments(
        monkeypatch, "--model", "m", "--data", *sources, "--prompt", "q", "--eval-data", ".1"
    )
    first_source, second_source = map(settings.resolve_source, settings.data)
    assert (first_source.path, first_source.weight, first_source.prompt, settings.hold_out) == (
        "a.csv",
        2,
        "q",
        0.1,
    )
    assert (second_source.split, second_source.text, second_source.prompt) == (
        "valid[:5]",
        "t",
        None,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stpes 3", "no setting '--stpes'. Did you mean '--steps'"),
        ("typo.yaml", "no setting 'lora.rnak'. Did you mean 'lora.rank'"),
        ("twice.yaml", "twice.yaml, line 2 is not valid YAML: found duplicate key"),
        ("absent.yaml", "Cannot read absent.yaml"),
        ("--steps many", "steps takes an integer"),
        ("--learning-rate 1", "Did you mean '--lr'"),
        ("--eval-data 5", "a fraction between 0 and 1"),
        ("--steps 0", "steps: should be greater than or equal to 1"),
        ("--lr nan", "lr: should be a finite number"),
        ("--method lorra", "method: should be 'lora', 'full',"),
        ("--steps 2 --epochs 2", "steps or epochs, not both"),
        ("--data {pth:a}", "'data.path' is required"),
        ("--data dat.jsonl", "no file dat.jsonl. Did you mean 'data.jsonl'"),
        ("--data broken.jsonl", "broken.jsonl, line 31 is not valid JSON"),
        ("--prompt promt", "no column 'promt'. Did you mean 'prompt'"),
        ("--prompt {{promt}}", "no column 'promt'. Did you mean 'prompt'"),
        ("--prompt {{prompt", "not valid Jinja"),
        ("--model ./nowhere", "no such directory"),
        ("--model nobody/nothing", "not a directory, and cannot be loaded from the hub"),
        ("--model .", "no config.json"),
        ("--model vit", "vit model. Burnish trains causal"),
        ("--method full --quantize nf4", "nf4 weights cannot be trained"),
        ("--optimizer muon --parallel fsdp", "muon needs unsharded matrices"),
        ("--memory 4", "not a size with a unit"),
        ("--memory 10MB", "It would fit with memory: "),
        ("--save-every often", "not a number of steps, epoch"),
        ("--keep 0", "not a count from 1 up, or all"),
        ("--resume nowhere", "not a checkpoint"),
        ("--lora.targets q_prj", "Did you mean 'q_proj'"),
        ("--context 512", "context is already 1,024"),
        ("--context 2048", "no position past the model's original context length"),
        ("--scratch --model-config {hiden_size:8}", "models have no"),
        ("--trackers wanb", "trackers: should be 'wandb' or"),
        ("--parallel pipeline --stages 2", "2 stages must divide the 1 device"),
        ("--max-length 5000", "the model's context is 1024"),
        ("--max-length 4", "Longer than max_length"),
        ("--out data.jsonl", "Cannot use data.jsonl as out"),
    ],
)
def test_invalid_settings_are_reported_before_weights_load(
    base_model, monkeypatch, capsys, flags, message
):
    monkeypatch.setattr(
        "burnish.parallel.builder.load_model", lambda *_: pytest.fail("weights were loaded")
    )
    write_jsonl("data.jsonl", create_pairs(3))
    Path("broken.jsonl").write_text(Path("data.jsonl").read_text() * 10 + '{"prompt": "a\n')
    Path("typo.yaml").write_text("lora:\n  rnak: 3")
    Path("twice.yaml").write_text("steps: 1\nsteps: 2")
    transformers.ViTConfig().save_pretrained("vit")
    arguments = flags.split()
    for flag, default in ("--model", base_model), ("--data", "data.jsonl"):
        if flag not in arguments:
            arguments += [flag, default]
    assert cli.main(["train", *arguments]) == 2
    stderr = capsys.readouterr().err
    assert message in stderr
    assert len(stderr) < 500


def test_unknown_flag_does_not_import_torch():
    code = "import sys, burnish.cli as c; c.main(['train', '--x']); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_setting_appears_in_help_and_docs(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    stdout = capsys.readouterr().out
    for key, field in recipe.SETTING_FIELDS.items():
        assert field.description
        assert f"--{key.replace('_', '-')} " in stdout
    docs_directory = Path(__file__).parents[1] / "docs"
    expected = runpy.run_path(str(docs_directory / "make_settings.py"))["page"]()
    assert (docs_directory / "settings.md").read_text(encoding="utf-8") == expected

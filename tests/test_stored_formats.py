"""Stored JSON keys, and the default `out` of a recipe, are backward compatible."""

import json
from pathlib import Path

import pytest

import burnish
from burnish import recipe

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "runs/base-rows-a0b9b8"),
        (
            {"lr": 0.001, "lora": {"rank": 8}, "eval_data": 0.1, "memory": "8GB", "seed": 3},
            "runs/base-rows-368bcb",
        ),
        (
            {
                "scratch": True,
                "model_config": {"hidden_size": 64},
                "prompt": "q",
                "completion": "a",
                "system": "s",
                "add_tokens": ["<x>"],
                "context": 4096,
                "stream": True,
                "resume": "r",
            },
            "runs/base-rows-17a5d5",
        ),
        (
            {
                "data": [{"path": "x/a b.tar.csv", "split": "[:5]", "weight": 2}],
                "method": "dora",
                "quantize": "nf4",
                "epochs": 2,
                "chat_template": "chatml",
            },
            "runs/base-a-b-80f8c0",
        ),
    ],
)
def test_default_out_matches_release_0_3(overrides, expected):
    settings = {"model": "org/base", "data": "rows.jsonl"} | overrides
    assert recipe.load_recipe(None, **settings).get_default_out("digest") == expected


def collect_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {
        path for key, item in value.items() for path in collect_key_paths(item, f"{prefix}/{key}")
    }


def read_key_paths(run):
    paths = {name: run.path / name for name in ("run.json", "notes/data.json")}
    paths["checkpoint.json"] = run.checkpoints[0] / "checkpoint.json"
    contents = {name: json.loads(path.read_text()) for name, path in paths.items()}
    del contents["notes/data.json"]["summary"]  # Its keys are display labels.
    return collect_key_paths(contents | {"metrics.jsonl": run.metrics})


def test_new_run_has_all_keys_of_stored_run():
    directory = STORED_DIRECTORY / "format-3-held-out"
    settings = json.loads((directory / "expected.json").read_text())["settings"]
    settings |= {"model": STORED_DIRECTORY / "format-2/base", "device": "cpu"}
    settings["data"] = directory / "rows.jsonl"
    stored_run = burnish.Run(next((directory / "runs").iterdir()))
    assert read_key_paths(stored_run) <= read_key_paths(burnish.train(**settings))

"""`model` may be an adapter or a run, whose adapter is then trained further on its base model."""

import shutil

import peft
import pytest
import torch
from plain_objectives import load_model
from tiny import (
    EXACT_SETTINGS,
    compute_hf_loss,
    create_chat,
    create_pairs,
    create_preference_rows,
    get_losses,
    write_jsonl,
)

import burnish
from burnish import UserError

ROWS = create_pairs(4)


def save_peft_adapter(base_model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load_model(base_model), config)
    model.save_pretrained("adapter")
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"method": "dora", "lora": {"rank": 4, "targets": "q_proj"}, "quantize": "nf4"}),
        ("llama", {"method": "lokr"}),
        ("qwen3_moe", {}),
        ("qwen2", {"data": [create_chat("<a> one", "two <a>")], "add_tokens": "<a>"}),
    ],
)
def test_run_continues_from_its_last_loss(make_model, model_type, settings):
    data = write_jsonl("rows.jsonl", settings.get("data", ROWS))
    common = EXACT_SETTINGS | {"data": data, "eval_data": data, "lr": 0.02, "steps": 2}
    first = burnish.train(
        **common | settings | {"data": data}, model=make_model(model_type), out="first"
    )
    second = burnish.train(**common, model="first", out="second")
    assert get_losses(second)[0] == pytest.approx(first.metrics[-1]["eval_loss"], rel=1e-5)
    assert get_losses(second)[0] < get_losses(first)[0]
    configs = [peft.PeftConfig.from_pretrained(run.adapter) for run in (first, second)]
    assert configs[0] == configs[1]
    assert first.load()[1].get_vocab() == second.load()[1].get_vocab()
    assert burnish.train("second/recipe.yaml").metrics == second.metrics
    assert burnish.plan(model="first", objective="dpo") > 0
    shutil.rmtree("first")
    assert burnish.export("second", to="exported", precision="fp32").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r".*\.1\..*(q|up)_proj", "use_rslora": True},
        {"target_modules": ["v_proj", "absent"], "layers_to_transform": [0], "lora_dropout": 0.1},
    ],
)
def test_peft_adapter_continues(base_model, preview_json, settings):
    expected = compute_hf_loss(save_peft_adapter(base_model, **settings), preview_json(ROWS))
    run = burnish.train(**EXACT_SETTINGS, model="adapter", data=ROWS)
    assert get_losses(run) == [pytest.approx(expected.item(), rel=1e-5)]
    results = burnish.evaluate(
        "adapter", data=ROWS, precision="fp32", generate=True, max_new_tokens=2
    )
    assert results["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_dpo_keeps_the_prompts_and_the_reference_of_its_run(instruct_model):
    rows = create_preference_rows(4)
    settings = {"data": rows, "lr": 0.02, "steps": 1, "precision": "fp32"}
    sft_settings = settings | {"model": instruct_model, "system": "be one", "quantize": "nf4"}
    sft = burnish.train(**sft_settings, out="sft")
    dpo = burnish.train(**settings, model=sft, objective="dpo", eval_data=rows)
    assert dpo.recipe.system == "be one"
    burnish.train(**sft_settings | {"steps": 2}, out="sft")  # It archives the first adapter.
    for keys in {}, {"reference": "sft/previous-1"}:
        loss = burnish.evaluate(dpo, precision="fp32", **keys)["loss"]
        assert loss == pytest.approx(dpo.metrics[-1]["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("peft_settings", "settings", "message"),
    [
        ({"modules_to_save": ["norm"]}, {}, "sets modules_to_save"),
        ({"alpha_pattern": {"q_proj": 1}}, {}, "sets alpha_pattern"),
        ({}, {"lora": {"rank": 8}}, "lora.rank is 8, but the adapter to continue has 4"),
        ({}, {"method": "full"}, "Merge it"),
    ],
)
def test_adapter_that_cannot_continue_is_refused(base_model, peft_settings, settings, message):
    save_peft_adapter(base_model, **peft_settings)
    with pytest.raises(UserError, match=message):
        burnish.train(model="adapter", data=ROWS, dry_run=True, **settings)


def test_adapter_for_another_base_is_refused(base_model, make_model):
    save_peft_adapter(base_model)
    for settings, message in (
        ({"hidden_size": 48}, "another shape"),
        (
            {"num_hidden_layers": 3},
            "it lacks",
        ),
    ):
        with pytest.raises(UserError, match=message):
            burnish.train(model=make_model(**settings), adapter="adapter", data=ROWS, dry_run=True)


def test_source_run_is_protected_and_identified(base_model):
    settings = {"data": ROWS, "steps": 1, "lr": 0.02}
    first = burnish.train(**settings, model=base_model, out="first")
    with pytest.raises(UserError, match="adapter to continue is inside"):
        burnish.train(**settings, model="first", out="first", restart=True)
    full = burnish.train(**settings, model="first", method="full", out="full")
    assert full.recipe.model == str(first.model)
    burnish.train(**settings, model="first", out="second")
    burnish.train(**settings | {"steps": 2}, model=base_model, out="first")
    with pytest.raises(UserError, match="the adapter that the run continues has changed"):
        burnish.train(**settings | {"steps": 2}, model="first", out="second")
    earlier = {"model": base_model, "adapter": "first/previous-1/adapter", "steps": 2}
    assert len(burnish.train(**settings | earlier, out="second").metrics) == 2

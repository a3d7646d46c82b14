"""`eval_data: FRACTION` splits rows by prompt, independently of the seed and the model."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_sampler import prepare_rows
from tiny import EXACT_SETTINGS, create_chat, create_pairs, get_losses

import burnish


def get_held_out_rows(dataset):
    return {
        (str(store.get_location(index).file), store.get_location(index).number)
        for store, index in dataset.iterate_eval_references()
    }


@given(st.lists(st.integers(0, 11), min_size=20, max_size=60), st.booleans(), st.integers(1, 9))
def test_rows_with_equal_prompts_share_split(
    base_model, instruct_model, prompt_numbers, is_chat, seed
):
    prompts = [f"what is {number}" for number in [0, 1, *prompt_numbers]]
    rows = [{"prompt": prompt, "completion": f" {index}"} for index, prompt in enumerate(prompts)]
    if is_chat:
        rows = [create_chat(*row.values()) for row in rows]
    held_out_rows = get_held_out_rows(prepare_rows(base_model, rows, eval_data=0.2))
    eval_prompts = {prompts[number - 1] for _, number in held_out_rows}
    assert 0 < len(held_out_rows) == sum(prompt in eval_prompts for prompt in prompts) < len(rows)
    second_dataset = prepare_rows(instruct_model, rows, eval_data=0.2, seed=seed, train_on="all")
    assert get_held_out_rows(second_dataset) == held_out_rows


def test_held_out_prompt_is_excluded_from_every_source(base_model):
    dataset = prepare_rows(base_model, [create_pairs(40), create_pairs(40)[::3]], eval_data=0.1)
    assert not set(dataset.index["prompt_hash"]) & set(dataset.eval_index["prompt_hash"])


def test_rows_with_single_prompt_are_split_by_completion(base_model):
    rows = [{"prompt": "hello", "completion": f" {number}"} for number in range(10)] * 2
    dataset = prepare_rows(base_model, rows, eval_data=0.2)
    assert len(dataset.eval_index) == 4
    assert not set(dataset.index["hash"]) & set(dataset.eval_index["hash"])


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_run_trained_on_dataframe_can_be_evaluated(make_model, model_type):
    model, dataframe = make_model(model_type), pandas.DataFrame(create_pairs(20))
    run = burnish.train(model=model, data=dataframe, eval_data=0.2, lr=0.01, **EXACT_SETTINGS)
    initial_record, final_record = (record for record in run.metrics if "eval_loss" in record)
    metrics = burnish.evaluate(run, precision="fp32", generate=True, max_new_tokens=2)
    assert (metrics["examples"], metrics["loss"]) == (
        4,
        pytest.approx(final_record["eval_loss"], rel=1e-5),
    )
    eval_rows_path = run.path / "notes/evaluation.jsonl"
    initial_loss = burnish.evaluate(model, data=eval_rows_path, precision="fp32")["loss"]
    assert (initial_record["step"], initial_record["eval_loss"]) == (
        0,
        pytest.approx(initial_loss, rel=1e-5),
    )


@pytest.mark.parametrize("version", [2, 3])
def test_stored_run_resumes_with_same_split_and_default_out(version):
    stored_directory = Path(__file__).parent / "stored"
    shutil.copytree(stored_directory / "format-2/base", "base")
    shutil.copytree(stored_directory / f"format-{version}-held-out", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    run = burnish.train(**expected["settings"])
    assert [run.path] == [*Path("runs").iterdir()]
    assert get_losses(run) == pytest.approx(expected["losses"], rel=1e-4)
    assert burnish.evaluate(run, precision="fp32")["loss"] == pytest.approx(
        expected["eval_loss"], rel=1e-4
    )

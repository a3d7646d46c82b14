"""`burnish eval` and `burnish chat`."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from tiny import EXACT_SETTINGS, compute_hf_loss, create_chat, create_pairs, write_jsonl

import burnish
from burnish import UserError, cli
from burnish.evaluation.metrics import compute_metrics
from burnish.inference.hf_generator import Completion, HFGenerator, PromptWithReference
from burnish.recipe import ModelOptions

ROWS = [{"q": "one", "a": '{"n": 1}'}, {"q": "two and three", "a": "it is 23"}]


@pytest.fixture(scope="module", params=["llama", "t5", "chatml"])
def overfit_run(request, make_model, tmp_path_factory):
    """A run whose model has memorized `ROWS`."""
    directory = tmp_path_factory.mktemp("overfit")
    data_path = write_jsonl(str(directory / "rows.jsonl"), ROWS)
    settings = EXACT_SETTINGS | {
        "model": make_model("t5" if request.param == "t5" else "llama"),
        "out": directory / "run",
        "data": data_path,
        "eval_data": data_path,
        "prompt": "what is {{ q }}\n",
        "completion": "a",
    }
    if request.param == "chatml":
        settings |= {"chat_template": "chatml", "system": "a cat"}
    return burnish.train(**settings, method="full", steps=100, lr=0.01)


def test_eval_loss_matches_hf(base_model, preview_json, capsys, monkeypatch):
    monkeypatch.delattr("burnish.model.runner_config.HFRunner")  # FastRunner must be used.
    data_path = write_jsonl("rows.jsonl", create_pairs(300))
    assert cli.main(["eval", base_model, "--data", data_path, "--json", "--precision", "fp32"]) == 0
    result, examples = json.loads(capsys.readouterr().out), preview_json(data_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(base_model)
    expected_loss = compute_hf_loss(model, examples)
    assert result["loss"] == pytest.approx(expected_loss.item(), rel=1e-5)
    assert result["perplexity"] == pytest.approx(expected_loss.exp().item(), rel=1e-5)
    assert result["trained_tokens"] == sum(sum(example["trained"]) for example in examples)


@pytest.mark.parametrize("merge", [True, False])
def test_eval_reproduces_logged_eval_losses(base_model, merge):
    data_path = write_jsonl("rows.jsonl", [create_chat(*row.values()) for row in create_pairs(20)])
    settings = {"eval_data": 0.2, "eval_every": 1, "save_every": 1, "steps": 2, "lr": 0.01}
    run = burnish.train(
        model=base_model, data=data_path, system="a mat", merge=merge, **settings, **EXACT_SETTINGS
    )
    _, step_1_loss, step_2_loss = (
        record["eval_loss"] for record in run.metrics if "eval_loss" in record
    )
    for source, expected_loss in ((run, step_2_loss), (run.checkpoints[0], step_1_loss)):
        actual_loss = burnish.evaluate(source, precision="fp32")["loss"]
        assert actual_loss == pytest.approx(expected_loss, rel=1e-5)


def test_generation_metrics_are_compared_with_base_model(overfit_run, capsys):
    answers = json.loads((overfit_run.path / "notes/answers.json").read_text())
    assert [answer["after"] for answer in answers] == [row["a"] for row in ROWS]
    result = burnish.evaluate(overfit_run, generate=True, max_new_tokens=20)
    expected = {"exact_match": 1, "rougeL": 1, "valid_json": 0.5, "stopped": 1}
    assert {name: result[name] for name in expected} == expected
    assert result["base"]["exact_match"] == 0
    assert re.search(r"Exact match +0.0% +100.0%", capsys.readouterr().out)
    assert "it is 23" in (overfit_run.path / "report.html").read_text()


def test_chat_uses_training_prompt_format(overfit_run, monkeypatch, capsys):
    assert cli.main(["chat", str(overfit_run.path), "--prompt", "one"]) == 0
    assert capsys.readouterr() == ('{"n": 1}\n', "")
    monkeypatch.setattr("sys.stdin", io.StringIO("two and three\n/new\none\n"))
    assert cli.main(["chat", str(overfit_run.model)]) == 0
    assert capsys.readouterr().out == 'it is 23\n{"n": 1}\n'


@pytest.mark.parametrize("is_terminal", [True, False])
def test_chat_keeps_history_only_on_terminal(instruct_model, monkeypatch, is_terminal):
    prompt_texts, generate = [], HFGenerator.generate

    def record_and_generate(generator, prompts, *arguments, **options):
        prompt_texts.append(generator.tokenizer.decode(prompts[0]))
        return generate(generator, prompts, *arguments, **options)

    monkeypatch.setattr(HFGenerator, "generate", record_and_generate)
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\nthere\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: is_terminal)
    burnish.chat(instruct_model, max_new_tokens=3)
    assert prompt_texts[0] == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_texts[1].startswith(prompt_texts[0]) == is_terminal
    assert prompt_texts[1].endswith("user\nthere<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bart"])
def test_batched_generation_matches_unbatched(make_model, model_type):
    directory = make_model(model_type, initializer_range=0.5)
    generator = HFGenerator(ModelOptions(directory, precision="fp32"))
    prompts = [PromptWithReference([*range(5, 5 + length)], []) for length in (3, 20, 9)]
    expected = [generator.complete_prompts([prompt], 8, "")[0] for prompt in prompts]
    assert generator.complete_prompts(prompts, 8, "") == expected


def test_generation_metric_values():
    completions = [
        Completion("so 3, then #### 12", True),
        Completion("привет мир", False),
        Completion("NaN", True),
    ]
    references = ["#### 12", "привет мир", "x"]
    assert compute_metrics(completions, references, re.compile(r"#### (\d+)")) == pytest.approx(
        {
            "exact_match": 1 / 3,
            "rouge1": 1.4 / 3,
            "rouge2": 1 / 3,
            "rougeL": 1.4 / 3,
            "valid_json": 0,
            "stopped": 2 / 3,
        }
    )


def test_empty_pattern_matches_are_ignored():
    completions = [Completion("a 3 b", True)] * 2
    metrics = compute_metrics(completions, ["4 c", "3 c"], re.compile(r"(\d*)"))
    assert metrics["exact_match"] == 0.5


def test_modified_base_model_is_not_compared(base_model, make_model, capsys):
    shutil.copytree(base_model, "base")
    run = burnish.train(model="base", data=create_pairs(2))
    shutil.copytree(make_model(initializer_range=0.2), "base", dirs_exist_ok=True)
    result = burnish.evaluate(run, data=create_pairs(2), generate=True, max_new_tokens=2)
    assert "base" not in result
    assert "no base to compare" in capsys.readouterr().err


def test_eval_context_overrides_training_max_length(base_model):
    Path("a.txt").write_text("the cat sat " * 2000)
    run = burnish.train(model=base_model, data="a.txt", max_length=64, steps=1)
    assert "1024-2048" in burnish.evaluate(run, data="a.txt", context=2048)["loss_by_position"]


def test_invalid_eval_options_are_rejected(base_model):
    Path("a.txt").write_text("the cat sat")
    for options, message in (
        ({}, "Give --data"),
        ({"data": "a.txt", "generate": True}, "needs prompts"),
        ({"data": create_pairs(2), "generate": True, "pattern": "("}, "not a regular expression"),
        ({"data": "a.txt", "limt": 1}, "Did you mean 'limit'"),
    ):
        with pytest.raises(UserError, match=message):
            burnish.evaluate(base_model, **options)

"""Preference objectives and distillation equal their papers, however a step is computed."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import create_sentencepiece_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from plain_objectives import LOSS_FUNCTIONS, group_examples, load_model, train_with_sgd
from processes import assert_runs_close, raise_after_step, read_outcome, train_on_ranks
from runner_support import CPU, build_model, create_random_samples
from tiny import EXACT_SETTINGS, create_pairs, create_preference_rows, get_losses, write_jsonl

import burnish
from burnish import UserError
from burnish.data.sample import Sample, get_sequences
from burnish.inference.scoring import ScoreCache
from burnish.kernels import profiles
from burnish.kernels.portable import logprobs as head
from burnish.kernels.portable.fused import FusedFunctions
from burnish.model import load, runner_config
from burnish.model.fast_runner import FastRunner
from burnish.model.placement import Placement
from burnish.model.teacher import compute_soft_targets
from burnish.objectives import create_objective
from burnish.recipe import load_recipe

ROWS = create_preference_rows(12)
LABELED_ROWS = [row | {"label": index % 3 > 0} for index, row in enumerate(create_pairs(12))]
SGD = EXACT_SETTINGS | {"optimizer": "sgd", "lr": 0.2, "clip": 0, "batch": 4, "compile": False}


def assert_matches_plain_training(preview_json, settings, frozen_model=None, **options):
    """Equal losses and weights after each of three SGD steps imply equal gradients."""
    settings = SGD | settings | options
    run = burnish.train(**settings)
    records = preview_json(**settings)
    examples, model = (
        group_examples(records),
        load_model(settings["model"], settings.get("adapter")),
    )
    batches = [examples[start : start + 4] for start in range(0, len(examples), 4)]
    expected = train_with_sgd(
        model, settings["objective"], batches, settings["lr"], frozen_model, **options
    )
    actual = [(line["loss"], line["grad_norm"]) for line in run.metrics]
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
    expected_weights = (model.merge_and_unload() if "adapter" in settings else model).state_dict()
    torch.testing.assert_close(
        load_model(run.model).state_dict(), expected_weights, atol=2e-4, rtol=0
    )
    return run


@pytest.fixture(scope="module")
def sft_run(base_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("sft")
    return burnish.train(model=base_model, data=create_pairs(8), batch=4, lr=0.02, out=out)


@pytest.fixture(scope="module")
def teacher(make_model):
    return make_model("gemma2", hidden_size=48)


@pytest.mark.parametrize("objective", ["dpo", "orpo", "simpo", "kto"])
def test_full_fine_tuning_matches_paper(preview_json, base_model, objective):
    settings = {"model": base_model, "data": ROWS, "objective": objective, "method": "full"}
    run = assert_matches_plain_training(preview_json, settings)
    assert all("reward_margin" in line for line in run.metrics)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_reference_includes_the_continued_adapter(preview_json, base_model, sft_run, objective):
    settings = {"model": base_model, "adapter": str(sft_run.adapter), "objective": objective}
    run = assert_matches_plain_training(preview_json, settings | {"data": ROWS}, beta=0.3)
    assert get_losses(run)[0] == pytest.approx(math.log(2) if objective == "dpo" else 0.5)


def test_kto_reads_labels_and_estimates_kl_from_the_whole_step(
    preview_json, base_model, monkeypatch
):
    one_sample_each = replace(profiles.get_device_profile(CPU), ideal_token_count=2)
    monkeypatch.setitem(profiles._PROFILES, "cpu", one_sample_each)
    settings = {"model": base_model, "data": LABELED_ROWS, "objective": "kto", "method": "full"}
    run = assert_matches_plain_training(preview_json, settings, undesirable_weight=1.7)
    assert run.metrics[-1]["kl"] > 0.1


def test_named_reference_and_hugging_face_runner(preview_json, make_model, teacher):
    settings = {"model": make_model("phi"), "reference": teacher, "method": "full"}
    settings |= {"data": ROWS, "objective": "dpo"}
    assert_matches_plain_training(preview_json, settings, load_model(teacher))


@pytest.mark.parametrize(
    ("student_type", "teacher_type"),
    [("llama", "gemma2"), ("gemma2", "cohere"), ("phi", "granitemoe"), ("t5", "t5")],
)
def test_distillation_matches_kl_divergence(preview_json, make_model, student_type, teacher_type):
    teacher = make_model(teacher_type, hidden_size=48)
    settings = {"model": make_model(student_type), "teacher": teacher, "method": "full"}
    settings |= {"data": create_pairs(12), "objective": "distill"}
    assert_matches_plain_training(preview_json, settings, load_model(teacher))


@pytest.mark.parametrize("teacher_width", [99, 104])
def test_teacher_logits_exist_one_chunk_at_a_time(monkeypatch, teacher_width):
    monkeypatch.setattr(head, "get_chunk_row_count", lambda *_: 32)
    model = build_model("llama", "full", vocab_size=101)
    teacher_model = build_model("qwen3", "full", vocab_size=teacher_width).requires_grad_(False)
    samples, width = create_random_samples([90, 70, 40]), min(101, teacher_width)
    expected = []
    for sequence in get_sequences(samples):
        token_ids, mask = torch.tensor(sequence.token_ids[None]).long(), sequence.loss_mask[1:]
        student_logits, logits = (x(token_ids).logits[0, :-1][mask] for x in (model, teacher_model))
        logprobs = logits[:, :width].log_softmax(1)
        log_ratios = student_logits.log_softmax(1)[:, :width] - logprobs
        expected.append((logprobs.exp() * log_ratios).sum(1))
    student, teacher = (
        FastRunner(x, Placement(torch.float32, CPU), FusedFunctions())
        for x in (model, teacher_model)
    )
    targets, row_counts = compute_soft_targets(teacher, samples, 100), []

    def compute_logits(hidden):
        row_counts.append(len(hidden))
        return teacher.compute_logits(hidden)

    targets = replace(targets, compute_logits=compute_logits)
    actual = student.compute_logprobs(samples, soft_targets=targets).logprobs
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=1e-4)
    assert max(row_counts) == 32 < len(actual)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "method": "full"},
        {"precision": "bf16", "method": "dora", "quantize": "nf4"},
        {"precision": "fp32", "lora": {"dropout": 0.3}},
    ],
)
def test_first_dpo_loss_is_ln_2_despite_dropout_and_rounding(make_model, settings):
    model = make_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3)
    run = burnish.train(model=model, data=ROWS, objective="dpo", steps=1, **settings)
    assert get_losses(run) == [pytest.approx(math.log(2), abs=1e-6)]


def test_reference_uses_the_int8_matmuls_of_the_policy(base_model, monkeypatch, capsys):
    monkeypatch.setattr(runner_config, "supports_int8_matmul", lambda _: True)
    settings = {"quantize": "int8", "precision": "bf16", "compile": True, "steps": 1}
    with torch.compiler.set_stance("force_eager"), monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "set_stance", lambda _: torch.no_grad())
        patch.setattr(torch, "compile", lambda function, **_: function)
        run = burnish.train(model=base_model, data=ROWS, objective="dpo", **settings)
    assert "int8 matmuls" in capsys.readouterr().out
    assert get_losses(run) == [pytest.approx(math.log(2), abs=1e-6)]


@given(
    st.sampled_from(["dpo", "orpo", "simpo", "kto"]),
    st.lists(st.sampled_from([0.0, -1e-9, -0.5, -90.0]), min_size=2, max_size=2),
)
def test_losses_and_gradients_are_finite_for_extreme_logprobs(objective, values):
    sequences = get_sequences(create_random_samples([5, 40]))
    fields = {"reference_logprobs": np.array([-3.0, -900.0]), "kl": np.array(0.2)}
    counts = torch.tensor([sequence.trained_token_count for sequence in sequences])
    logprobs = torch.tensor(values).repeat_interleave(counts).requires_grad_()
    recipe = load_recipe(None, model="m", data="d", objective=objective)
    sample = Sample((*sequences,), (True, False), fields)
    losses = create_objective(recipe, None).compute_losses([sample], logprobs)
    losses[:, 0].sum().backward()
    assert losses.isfinite().all() and logprobs.grad.isfinite().all()


@pytest.fixture(scope="module")
def jobs(base_model, sft_run, teacher):
    """The last step has one sample, so a second rank has none."""
    rows = [*ROWS[:8], ROWS[8] | {"weight": 0.3}]
    defaults = SGD | {"model": base_model, "data": rows, "eval_data": ROWS[9:], "eval_every": 2}
    overrides = {
        "stored scores": {"objective": "kto", "method": "full"},
        "stream": {"objective": "dpo", "method": "full", "stream": True, "shuffle_buffer": 4},
        "adapter": {"objective": "kto", "model": str(sft_run.path)},
        "new adapter": {"objective": "dpo"},
        "named": {"objective": "dpo", "reference": teacher},
        "no reference": {"objective": "orpo"},
        "teacher": {"objective": "distill", "teacher": teacher, "teacher_quantize": "int8"},
    }
    return {name: defaults | settings for name, settings in overrides.items()}


@pytest.fixture(scope="module")
def single_runs(jobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single")
    return {name: burnish.train(**job, out=directory / name) for name, job in jobs.items()}


def test_two_ranks_match_one(jobs, single_runs):
    cases = [("stored scores", "ddp"), ("named", "ddp"), ("teacher", "ddp"), ("stream", "fsdp")]
    cases += [("adapter", "fsdp"), ("new adapter", "fsdp"), ("teacher", "fsdp")]
    cases += [("adapter", "pipeline"), ("teacher", "pipeline")]
    train_on_ranks(2, *(jobs[x] | {"parallel": y, "out": f"{x}-{y}"} for x, y in cases))
    for name, strategy in cases:
        assert_runs_close(f"{name}-{strategy}", single_runs[name].path, 1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["stored scores", "stream", "adapter", "teacher"])
def test_resume_is_bit_exact(jobs, single_runs, monkeypatch, name):
    settings = jobs[name] | {"out": "run", "save_every": 1}
    with raise_after_step(monkeypatch, 2):
        burnish.train(**settings)
    if name == "stored scores":  # The resumed run must read them instead of computing them.
        initialize_cache = ScoreCache.__init__
        monkeypatch.setattr(ScoreCache, "__init__", lambda cache, _: initialize_cache(cache, None))
    run = burnish.train(**settings)
    assert read_outcome("run") == read_outcome(single_runs[name].path)
    assert (run.path / "notes/reference.npz").exists() == (name == "stored scores")


@pytest.mark.parametrize("name", ["stored scores", "adapter", "teacher"])
def test_out_of_memory_while_scoring_is_retried(jobs, single_runs, monkeypatch, capsys, name):
    method_name = "compute_head_inputs" if name == "teacher" else "compute_logprobs"
    compute, failures = getattr(FastRunner, method_name), []

    def fail_once(runner, samples, *arguments):
        is_step = len(samples) == 4 and (name == "teacher" or samples[0].is_chosen)
        if is_step and not (failures or torch.is_grad_enabled()):
            failures.append(samples)
            raise MemoryError
        return compute(runner, samples, *arguments)

    monkeypatch.setattr(FastRunner, method_name, fail_once)
    run = burnish.train(**jobs[name])
    assert "Out of memory in step 1" in capsys.readouterr().err
    assert_runs_close(run.path, single_runs[name].path, 1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["stored scores", "adapter", "named", "no reference", "teacher"])
def test_eval_reproduces_the_last_evaluation(single_runs, name):
    run = single_runs[name]
    results = burnish.evaluate(run, precision="fp32")
    expected = {x[5:]: value for x, value in run.metrics[-1].items() if x.startswith("eval_")}
    assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert "perplexity" not in results


def test_reward_metrics_are_logged_and_reported(single_runs, preview_json, base_model, capsys):
    run = single_runs["new adapter"]
    model, reference = load_model(run.model), load_model(base_model)
    examples = group_examples(preview_json(ROWS[9:], objective="dpo"))
    losses = [LOSS_FUNCTIONS["dpo"](model, reference, [pair]).item() for pair in examples]
    margins = -np.log(np.expm1(losses))
    assert run.metrics[-1]["eval_reward_margin"] == pytest.approx(margins.mean(), abs=1e-4)
    assert run.metrics[-1]["eval_reward_accuracy"] == pytest.approx((margins > 0).mean())
    assert run.metrics[1]["reward_accuracy"] == 0 == round(run.metrics[1]["reward_margin"], 4)
    report = (run.path / "report.html").read_text()
    assert "Evaluation reward accuracy" in report and "[rejected]" in report
    burnish.evaluate(run)
    assert "Reward accuracy" in capsys.readouterr().out
    with pytest.raises(UserError, match="Name it with --reference"):
        burnish.evaluate(base_model, data=ROWS, objective="dpo")


def test_unsuitable_teacher_is_refused_before_loading(base_model, make_model, monkeypatch):
    monkeypatch.setattr(load, "_load_pretrained_model", None)
    settings = {"model": base_model, "data": create_pairs(4), "objective": "distill"}
    for teacher, message in (
        (make_model(tokenizer=create_sentencepiece_tokenizer()), "has another vocabulary"),
        (make_model(max_position_embeddings=4), "the teacher's context is 4"),
        (make_model("t5"), "both encoder-decoder"),
        ("./missing", "no such directory"),
    ):
        with pytest.raises(UserError, match=message):
            burnish.train(**settings, teacher=teacher)


def test_changed_teacher_does_not_resume(base_model, make_model):
    teacher, data = make_model("qwen2"), write_jsonl("rows.jsonl", create_pairs(4))
    settings = {"model": base_model, "data": data, "objective": "distill", "teacher": teacher}
    burnish.train(**settings, steps=1, out="run")
    model = load_model(teacher)
    model.lm_head.weight.data *= 2
    model.save_pretrained(teacher)
    with pytest.raises(UserError, match="the teacher's weights have changed"):
        burnish.train(**settings, steps=2, out="run")


def test_plan_counts_the_second_model(base_model, teacher, capsys):
    burnish.plan(model=base_model, objective="distill", teacher=teacher)
    assert ", teacher " in capsys.readouterr().out
    burnish.plan(model=base_model, objective="dpo", method="full", endless=True)
    assert ", reference " in capsys.readouterr().out
    burnish.plan(model=base_model, objective="dpo", method="full")
    assert ", reference " not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "distill"}, "distill needs teacher"),
        ({"teacher": "t"}, "teacher needs objective: distill"),
        ({"objective": "simpo", "reference": "r"}, "reference needs objective: dpo or kto"),
        ({"objective": "dpo", "train_on": "all"}, "scores only the answers"),
        ({"objective": "kto", "batch": 1}, "batch to 2 or more"),
    ],
)
def test_conflicting_objective_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        load_recipe(None, model="m", data="d", **settings)

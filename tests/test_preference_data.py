"""Preference rows become a prompt with labeled answers, whatever their format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import create_chat

import burnish
from burnish import UserError

QUESTION = [{"role": "user", "content": "what is one"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
PROMPT = "<|im_start|>user\nwhat is one<|im_end|>\n<|im_start|>assistant\n"
CANDIDATES = [
    {"content": [{"text": "no"}], "preferenceLabel": "non-preferred"},
    {"content": [{"text": "yes"}], "preferenceLabel": "preferred"},
]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "what is one", "chosen": "yes", "rejected": "no"}, {}),
        ({"question": "what is one", "chosen": "yes", "rejected": NO}, {}),
        ({"prompt": QUESTION, "chosen": YES, "rejected": NO}, {}),
        ({"prompt": "what is one", "completion": "yes", "rejected": "no"}, {}),
        ({"instruction": "what is one", "output": "two", "chosen": "yes", "rejected": "no"}, {}),
        ({"chosen": QUESTION + YES, "rejected": QUESTION + NO}, {}),
        ({"messages": QUESTION + YES, "chosen": QUESTION + YES, "rejected": QUESTION + NO}, {}),
        ({"messages": QUESTION + YES, "rejected_response": "no"}, {}),
        ({"messages": [*QUESTION, {"role": "assistant", "candidates": CANDIDATES}]}, {}),
        (
            {"input": {"messages": QUESTION}, "preferred_output": YES, "non_preferred_output": NO},
            {},
        ),
        (
            {"q": "what is one", "a": "yes", "b": "no"},
            {"prompt": "q", "completion": "a", "rejected": "b"},
        ),
    ],
)
def test_each_format_gives_the_same_pair(preview_text, instruct_model, row, settings):
    texts = preview_text([row], instruct_model, objective="dpo", **settings)
    assert texts == [f"{PROMPT}«{answer}<|im_end|>»\n" for answer in ("yes", "no")]


def test_tool_results_and_earlier_turns_are_not_scored(preview_text):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ten"}, *YES]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    history = create_chat("hello", "there", "what is one")["messages"]
    row = {"prompt": history, "chosen": turns, "rejected": "no", "tools": tools}
    texts = preview_text([row], objective="dpo")
    chosen, rejected = ([x.partition("»")[0] for x in text.split("«")[1:]] for text in texts)
    assert '"add"' in chosen[0] and chosen[1:] == ["yes<|im_end|>"]
    assert rejected == ["no<|im_end|>"]
    assert texts[0].partition("«")[0] == texts[1].partition("«")[0]


def test_kto_label_applies_to_the_last_answer(preview_json, preview_text, instruct_model):
    rows = [
        create_chat("hello", "there", "one", "no") | {"label": label} for label in (0, "", "Yes")
    ]
    records = preview_json(rows, instruct_model, objective="kto")
    assert [record["chosen"] for record in records] == [False, True]
    text = preview_text(rows, instruct_model, objective="kto")[0]
    assert text.count("«") == 1 and "«no<|im_end|>»" in text


def test_answer_does_not_merge_with_the_last_prompt_token(preview_json):
    merged = preview_json([{"text": "the cat"}])[0]["input_ids"]
    row = {"prompt": "the c", "chosen": "at", "rejected": " no"}
    chosen, rejected = preview_json([row], objective="dpo")
    length = chosen["trained"].index(1)
    assert length == rejected["trained"].index(1)
    assert chosen["input_ids"][:length] == rejected["input_ids"][:length]
    assert chosen["input_ids"] != merged


def test_unusable_pairs_are_counted_and_skipped(preview_json, instruct_model, capsys):
    answers = [("yes", "no"), ("yes", ""), (" ", "no"), ("yes", None), ("yes", "yes")]
    rows = [{"prompt": "one", "chosen": x, "rejected": y} for x, y in answers]
    rows.append(rows[0] | {"chosen": QUESTION + YES})
    assert len(preview_json(rows, instruct_model, objective="dpo")) == 2
    warnings = capsys.readouterr().err
    assert "3 rows" in warnings and "An answer is empty; skipped" in warnings
    assert "are identical; skipped" in warnings and "follow different prompts" in warnings


@given(st.integers(0, 3), st.integers(1, 30), st.integers(1, 20), st.integers(30, 110))
def test_trimming_keeps_one_prompt_and_whole_answers(
    preview_text, instruct_model, turn_count, prompt_length, answer_length, max_length
):
    prompt = create_chat(*["hello", "there"] * turn_count, "cat " * prompt_length)["messages"]
    answers = "yes", "no" + " mat" * answer_length
    rows = [{"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}]
    rows.append({"prompt": "one", "chosen": "yes", "rejected": "no"})
    settings = {"objective": "dpo", "overflow": "trim", "max_length": max_length}
    texts = preview_text(rows, instruct_model, **settings)[:-2]
    assert texts or max_length < 60
    assert len({text.partition("«")[0] for text in texts}) <= 1
    for text, answer in zip(texts, answers, strict=False):
        assert text.endswith(f"assistant\n«{answer}<|im_end|>»\n")


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("dpo", {"prompt": "one", "completion": "yes"}, "--completion and --rejected"),
        ("orpo", {"prompt": "one", "completion": "yes", "label": True}, "use objective: kto"),
        ("kto", {"prompt": "one", "completion": "yes", "label": "good"}, "true or false"),
        ("dpo", {"q": "one", "good": "yes", "bad": "no"}, "are: q, good, bad. Name them with"),
        ("simpo", {"text": "one"}, "needs chosen and rejected"),
    ],
)
def test_data_without_preferences_is_rejected(preview_json, objective, row, message):
    with pytest.raises(UserError, match=message):
        preview_json([row], objective=objective)


def test_preview_shows_both_answers_and_sft_mentions_dpo(base_model, capsys):
    rows = [{"prompt": "one", "chosen": " yes", "rejected": " no"}]
    burnish.preview(model=base_model, data=rows, objective="dpo")
    output = capsys.readouterr().out
    assert output.index(", chosen:") < output.index("one[[ yes") < output.index(", rejected:")
    assert "one[[ no" in output
    burnish.preview(model=base_model, data=rows)
    output = capsys.readouterr().out
    assert "objective: dpo" in output and "[[ no" not in output


def test_unbalanced_labels_get_a_weight_hint(preview_json, capsys):
    rows = [{"prompt": f"{x}", "completion": " yes", "label": x > 0} for x in range(4)]
    preview_json(rows, objective="kto")
    assert "set undesirable_weight to 3" in capsys.readouterr().err

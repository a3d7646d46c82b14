"""Token IDs and loss masks of encoded rows."""

import json
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import WORDS, create_chat, create_pairs, write_jsonl

import burnish
from burnish import UserError

EOS_TOKEN = "<|endoftext|>"
load_tokenizer = transformers.AutoTokenizer.from_pretrained


def format_turn(role, text):
    content = f"«{text}<|im_end|>»" if role == "assistant" else f"{text}<|im_end|>"
    return f"<|im_start|>{role}\n{content}\n"


def test_eos_token_is_trained_when_equal_to_pad_token(preview_text):
    assert preview_text([{"prompt": "a", "completion": "b"}]) == [f"a«b{EOS_TOKEN}»"]


@pytest.mark.parametrize("model", ["base_model", "llama2_model"])
@pytest.mark.parametrize("prompt", ["Answer: ", "Answer:", "Answer:\n", "ye"])
@pytest.mark.parametrize("completion", ["yes", " yes", "s"])
def test_prompt_tokens_match_inference_tokenization(
    request, preview_json, model, prompt, completion
):
    directory = request.getfixturevalue(model)
    tokenizer = load_tokenizer(directory)
    (example,) = preview_json([{"prompt": prompt, "completion": completion}], directory)
    prompt_ids, token_ids = tokenizer.encode(prompt), example["input_ids"]
    assert token_ids[: len(prompt_ids)] == prompt_ids
    assert example["trained"] == [0] * len(prompt_ids) + [1] * (len(token_ids) - len(prompt_ids))
    assert tokenizer.decode(token_ids[:-1], skip_special_tokens=True) == prompt + completion
    assert token_ids.index(tokenizer.eos_token_id) == len(token_ids) - 1


def test_train_after_uses_last_marker_and_reports_row_without_it(preview_text):
    rows = [{"text": "TL;DR: a\nTL;DR: b"}]
    assert preview_text(rows, train_after="TL;DR:") == [f"TL;DR: a\nTL;DR:« b{EOS_TOKEN}»"]
    with pytest.raises(UserError, match=r"row 2\): The marker 'TL;DR:' is not"):
        preview_text([*rows, {"text": "none"}], train_after="TL;DR:")


def test_bos_and_eos_tokens_are_not_duplicated(
    preview_json, llama2_model, instruct_model, preview_text
):
    Path("t.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.content }}\n{% endfor %}"
    )
    for row, settings in (
        ({"prompt": "<s>a", "completion": "b</s>\n"}, {}),
        ({"prompt": "a", "completion": "b"}, {}),
        ({"text": "<s>a</s>"}, {}),
        ({"text": "a</s>\n"}, {}),
        (create_chat("a", "b</s>"), {"chat_template": "t.jinja"}),
    ):
        token_ids = preview_json([row], llama2_model, **settings)[0]["input_ids"]
        assert (token_ids[0], token_ids.count(0), token_ids.count(1)) == (0, 1, 1)
    assert preview_json([create_chat("a", "b")], llama2_model)[0]["input_ids"].count(0) == 1
    assert preview_text([create_chat("a", "b<|im_end|>")], instruct_model) == [
        format_turn("user", "a") + format_turn("assistant", "b")
    ]


AMBIGUOUS_FRAGMENTS = st.lists(
    st.sampled_from(["yes", "assistant\n", "<|im_start|>", " ", "\n", "é"]), max_size=4
)


@given(st.lists(st.tuples(AMBIGUOUS_FRAGMENTS, AMBIGUOUS_FRAGMENTS), min_size=1, max_size=4))
def test_loss_mask_is_independent_of_message_content(preview_text, instruct_model, exchanges):
    texts = [
        text
        for question, answer in exchanges
        for text in ("".join(question), "".join(answer) + "yes")
    ]
    row = create_chat(*texts)
    expected = "".join(
        format_turn(message["role"], message["content"]) for message in row["messages"]
    )
    assert preview_text([row], instruct_model) == [expected]


def test_tokens_equal_apply_chat_template(preview_json, instruct_model):
    row = create_chat("what is one plus two", "three", "and ten", "no")
    expected = load_tokenizer(instruct_model).apply_chat_template(row["messages"])["input_ids"]
    assert preview_json([row], instruct_model)[0]["input_ids"] == expected


def test_data_formats_are_detected_without_settings(preview_text, instruct_model):
    expected = [format_turn("user", "a\n\nb") + format_turn("assistant", "c")]
    question, answer = create_chat("a\n\nb", "c")["messages"]
    for row in (
        {"prompt": "a\n\nb", "completion": "c", "text": "unused"},
        {"prompt": "a\n\nb", "chosen": "c", "rejected": "d"},
        {"prompt": [question], "completion": [answer]},
        {"prompt": "a\n\nb", "chosen": [question, answer]},
        {"chosen": [question, answer]},
        {"instruction": "a", "input": "b", "output": "c", "chosen": "d"},
        {"instruction": "a\n\nb", "input": None, "output": "c"},
        {"Instruction ": "a\n\nb", "OUTPUT": "c"},
        {"conversations": [{"from": "Human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {
            "messages": json.dumps([question | {"role": "USER"}, answer]),
            "prompt": "",
            "completion": "",
        },
        {"messages": [question, answer | {"content": [{"type": "text", "text": "c"}]}]},
    ):
        assert preview_text([row], instruct_model) == expected, row


def test_system_prompt_train_on_and_message_weight(preview_text, instruct_model):
    (text,) = preview_text([create_chat("a", "b")], instruct_model, system="s")
    expected = format_turn("system", "s") + format_turn("user", "a") + format_turn("assistant", "b")
    assert text == expected
    fully_trained = "<|im_start|>«user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>»\n"
    assert preview_text([create_chat("a", "b")], instruct_model, train_on="all") == [fully_trained]
    row = create_chat("a", "b", "c", "d")
    row["messages"][1]["weight"] = 0
    assert preview_text([row], instruct_model)[0].count("«") == 1
    rows = [{"prompt": "a", "completion": "b"}]
    assert preview_text(rows, instruct_model, chat_template="none") == ["a«b<|im_end|>»"]


def test_pretokenized_rows_are_validated_and_used_unchanged(preview_json):
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    rows.append({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]})
    assert preview_json(rows) == [
        {"input_ids": [5, 6, 7], "trained": [0, 1, 1]},
        {"input_ids": [5, 6, 7], "trained": [0, 0, 1]},
        {"input_ids": [5, 6], "trained": [0, 1]},
    ]
    for row, message in (
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "as long as"),
        ({"input_ids": [5, 9999]}, "beyond the model's vocabulary"),
        ({"input_ids": [5, -1]}, "not a valid token ID"),
    ):
        with pytest.raises(UserError, match=message):
            preview_json([row])


def test_row_templates_render_columns(preview_text):
    rows = [
        {"a b": "x", "Doc": {"items": ["one", "two"]}, "note": "n"},
        {"a b": None, "Doc": {"items": ["é"]}},
    ]
    settings = {"prompt": "{{ doc.items | join('+') }}{{ note }}{{ row['a b'] }}\n"}
    assert preview_text(rows, **settings, completion="{{ doc.items[0] }}") == [
        f"one+twonx\n«one{EOS_TOKEN}»",
        f"é\n«é{EOS_TOKEN}»",
    ]
    assert preview_text([{"a": "{{ 1 + 1 }}"}], text="<{{ a }}>") == [
        f"<«{{{{ 1 + 1 }}}}>{EOS_TOKEN}»"
    ]
    for template, message in (("{{ doc.titel }}", "titel"), ("{{ doc.__class__ }}", "unsafe")):
        with pytest.raises(UserError, match=message):
            preview_text(rows, text=template)


TOOL_CALL_CHAT = {
    "messages": [
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"x": "é"}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "result"},
        {"role": "assistant", "content": "b"},
    ]
}


def test_builtin_template_renders_tool_calls(preview_text):
    call_text = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
    expected = (
        format_turn("user", "a")
        + format_turn("assistant", call_text)
        + format_turn("tool", "result")
    )
    assert preview_text([TOOL_CALL_CHAT]) == [expected + format_turn("assistant", "b")]
    turns = [
        ("human", "a"),
        ("function_call", call_text[12:-13]),
        ("observation", "result"),
        ("gpt", "b"),
    ]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    (text,) = preview_text([row | {"tools": '[{"name": "f"}]'}])
    assert text.endswith(preview_text([TOOL_CALL_CHAT])[0])
    assert '<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools>' in text


def test_template_that_drops_content_is_rejected(preview_text, instruct_model):
    template = (
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    Path("t.jinja").write_text(template)
    for row, settings, dropped_field in (
        (TOOL_CALL_CHAT, {}, "tool_calls"),
        (create_chat("a", "b") | {"tools": [{"name": "f"}]}, {}, "tools"),
        (
            create_chat("a", "b"),
            {"system": "be brief", "chat_template": "t.jinja"},
            "system messages",
        ),
    ):
        with pytest.raises(UserError, match=f"drops {dropped_field}.*chatml"):
            preview_text([row], instruct_model, **settings)
    assert (
        "«<tool_call>" in preview_text([TOOL_CALL_CHAT], instruct_model, chat_template="chatml")[0]
    )


def test_rows_without_trained_tokens_are_reported(preview_text, instruct_model, capsys):
    rows = [
        create_chat("a", "b"),
        create_chat("a"),
        create_chat("a", " "),
        create_chat("a", "<|im_end|>"),
        {"messages": []},
    ]
    assert len(preview_text(rows, instruct_model)) == 1
    assert "rows 2, 3, 4, 5): Nothing to train" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"gives no examples.*Nothing to train"):
        preview_text([{"prompt": "a", "completion": ""}])


def test_overlong_row_raises_or_is_skipped_or_trimmed(preview_json, preview_text, capsys):
    long_row = {"prompt": "hello " + "one two " * 30 + "world", "completion": " yes"}
    path = write_jsonl("a.jsonl", [{"prompt": "a", "completion": "b"}, long_row])
    length = len(preview_json(path)[1]["input_ids"])
    with pytest.raises(UserError, match=rf"a.jsonl, line 2\).*Set max_length to {length},"):
        preview_json(path, max_length=20)
    for settings in ({"overflow": "skip"}, {"stream": True}):
        assert len(preview_json(path, max_length=20, **settings)) == 1
        assert f"skipped. {length} tokens are lost" in capsys.readouterr().err
    assert len(preview_json(path, max_length=20, overflow="trim")[1]["input_ids"]) == 20
    assert f"trimmed. {length - 20} tokens are lost" in capsys.readouterr().err
    text = preview_text(path, max_length=20, overflow="trim")[1]
    assert text.startswith("hello one")
    assert text.endswith(f"two world« yes{EOS_TOKEN}»")
    assert len(preview_json(path, max_length=4, overflow="trim")) == 1


def test_trim_drops_oldest_turns_first(preview_json, preview_text, instruct_model):
    texts = ["one " * 20, "a", "two", "b", "three " * 20, "c"]
    expected = preview_json([create_chat(*texts[2:])], instruct_model, system="s")
    settings = {"system": "s", "overflow": "trim"}
    max_length = len(expected[0]["input_ids"])
    assert (
        preview_json([create_chat(*texts)], instruct_model, max_length=max_length + 5, **settings)
        == expected
    )
    (text,) = preview_text([create_chat(*texts)], instruct_model, max_length=36, **settings)
    assert text.startswith(format_turn("system", "s") + "<|im_start|>user\nthree")
    assert text.endswith("three <|im_end|>\n" + format_turn("assistant", "c"))


def get_trained_token_ids(examples):
    return [
        token_id
        for example in examples
        for token_id, is_trained in zip(example["input_ids"], example["trained"], strict=True)
        if is_trained
    ]


@given(st.lists(st.integers(1, 150), min_size=1, max_size=5), st.integers(2, 40), st.booleans())
def test_text_windows_preserve_all_tokens(
    preview_json, base_model, text_lengths, max_length, is_joined
):
    texts, tokenizer = (
        [WORDS[:text_length] for text_length in text_lengths],
        load_tokenizer(base_model),
    )
    settings = {"max_length": max_length, "join": is_joined}
    rows = [{"text": text} for text in texts]
    examples = preview_json(rows, **settings)
    documents = [[*tokenizer.encode(text), 0] for text in texts]
    if is_joined:
        expected = [token_id for document in documents for token_id in document][1:]
    else:
        expected = [token_id for document in documents for token_id in document[1:]]
    assert get_trained_token_ids(examples) == expected
    lengths = [len(example["input_ids"]) for example in examples]
    assert max(lengths) <= max_length
    assert not is_joined or set(lengths[:-1]) <= {max_length}
    if is_joined and len(documents) > 2 and sum(map(len, documents[:2])) < max_length:
        with pytest.raises(UserError, match="Raise shuffle_buffer"):
            preview_json(rows, **settings, stream=True, shuffle_buffer=2)
        return
    assert preview_json(rows, **settings, stream=True, shuffle_buffer=2) == examples


@pytest.mark.parametrize("model", ["base_model", "llama2_model"])
def test_chunked_tokenization_equals_full_text_tokenization(request, preview_json, model):
    directory = request.getfixturevalue(model)
    tokenizer, text = load_tokenizer(directory), WORDS * 1500
    Path("a.md").write_text(text)
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id][1:]
    assert get_trained_token_ids(preview_json("a.md", directory)) == expected
    assert get_trained_token_ids(preview_json([{"text": text}], directory)) == expected


def test_encoder_pool_preserves_examples_and_order(preview_json):
    rows = create_pairs(5000)
    assert preview_json(rows) == [
        example for start in (0, 2000, 4000) for example in preview_json(rows[start : start + 2000])
    ]


def test_preview_prints_loss_mask_and_row_problems(base_model, capsys):
    valid_row = {"prompt": "[red]\x1b[2J", "completion": "yes", "id": 1}
    rows = [
        valid_row,
        valid_row,
        valid_row | {"completion": ""},
        valid_row | {"prompt": "one " * 99},
    ]
    with pytest.raises(UserError, match=r"line 4\): Longer"):
        burnish.preview(
            model=base_model,
            data=write_jsonl("a.jsonl", rows),
            eval_data=[valid_row],
            max_length=40,
        )
    stdout = capsys.readouterr().out
    for fragment in (
        f"[red]\\x1b[2J[[yes{EOS_TOKEN}]]",
        "#### 2",
        "as prompt and completion; unused columns: id",
        "line 3): Nothing to train",
        "line 2): A duplicate",
        "lines 1, 2): Also in the evaluation data",
    ):
        assert fragment in stdout


def test_empty_prompt_is_reported_and_message_weight_must_be_binary(
    preview_text, instruct_model, capsys
):
    rows = [{"prompt": None, "completion": "x"}, {"prompt": "", "completion": "yes no"}]
    assert preview_text(rows) == [f"yes« no{EOS_TOKEN}»"]
    assert "row 2): The prompt is empty" in capsys.readouterr().err
    row = create_chat("a", "b", "c", "d")
    row["messages"][1]["weight"] = "0"
    assert preview_text([row], instruct_model)[0].count("«") == 1
    row["messages"][1]["weight"] = 0.5
    with pytest.raises(UserError, match="0 or 1"):
        preview_text([row], instruct_model)

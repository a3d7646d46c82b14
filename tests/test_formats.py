"""Every supported data format encodes to the same, expected tokens and loss mask."""

import datetime
import json
from pathlib import Path

import gguf
import pandas
import pytest
import transformers
from chat_formats import WRITERS, Call, Turn, write_openai
from conftest import create_byte_level_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import raise_after_step, read_outcome
from test_encoding import EOS_TOKEN, TOOL_CALL_CHAT, format_turn
from test_templates import TEMPLATE_PATHS
from tiny import CHATML, EXACT_SETTINGS, create_chat, create_pairs, get_losses, write_jsonl

import burnish
from burnish import UserError, cli, recipe
from burnish.data.schemas import detect_schema

TEXT = st.text('ab "é\\{\n', max_size=5).map(lambda text: f"x{text}y")
OPTIONAL_TEXT = st.just("") | TEXT
CALL_LISTS = st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=2).map(
    lambda items: [
        Call(f"id{index}", {"city": city}, result) for index, (city, result) in enumerate(items)
    ]
)
TOOL_CALL_TURNS = st.lists(
    st.builds(Turn, OPTIONAL_TEXT, OPTIONAL_TEXT, CALL_LISTS, st.booleans()), max_size=2
)
LAST_TURNS = st.builds(Turn, TEXT, OPTIONAL_TEXT, st.just([]), st.booleans())
EXCHANGES = st.tuples(
    TEXT, st.builds(lambda turns, last: [*turns, last], TOOL_CALL_TURNS, LAST_TURNS)
)


def find_template(name):
    return str(next(file for file in TEMPLATE_PATHS if file.stem == name))


@settings(max_examples=15)
@given(TEXT, st.lists(EXCHANGES, max_size=2), st.sampled_from(["chatml", "qwen3", "qwen3_8"]))
def test_all_chat_formats_give_same_tokens_and_loss_mask(preview_json, system, exchanges, template):
    exchanges = [*exchanges, ("last", [Turn("answer", "", [], False)])]
    settings = {"chat_template": template if template == "chatml" else find_template(template)}
    rows = [write_row(system, exchanges) for write_row in WRITERS]
    stringified = {key: str(value) for key, value in rows[2].items() if key != "system"}
    rows.append(rows[2] | stringified)  # As pandas writes cells.
    actual = preview_json(
        write_jsonl("rows.jsonl", rows), max_length=4000, context=4000, **settings
    )
    expected = actual[: len(actual) // len(rows)]
    assert actual == expected * len(rows)
    span_count = sum(str(example["trained"]).count("0, 1") for example in expected)
    assert span_count == sum(not turn.is_masked for _, turns in exchanges for turn in turns)


def test_turn_with_text_and_two_tool_calls_has_one_eos_token(preview_text):
    calls = [Call("1", {"city": "A"}, "cold"), Call("2", {"city": "B"}, "warm")]
    turns = [Turn("Wait.", "", calls, False), Turn("Go.", "", [], False)]
    (text,) = preview_text([write_openai("s", [("q", turns)])])
    call_texts = [
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
        for city in "AB"
    ]
    assistant_turn = format_turn("assistant", "\n".join(["Wait.", *call_texts]))
    assert text.endswith(
        assistant_turn
        + format_turn("tool", "cold")
        + format_turn("tool", "warm")
        + format_turn("assistant", "Go.")
    )


HISTORY_QUESTION, HISTORY_ANSWER, QUESTION, CHOSEN = create_chat("a", "b", "q", "good")["messages"]
REJECTED = CHOSEN | {"content": "bad"}
HISTORY_TEXT = format_turn("user", "a") + format_turn("assistant", "b").replace("«", "").replace(
    "»", ""
)
CANDIDATES = [
    {"content": [{"text": "bad"}], "preferenceLabel": "non-preferred"},
    {"content": [{"text": "good"}], "preferenceLabel": "preferred"},
]


@pytest.mark.parametrize(
    ("row", "context"),
    [
        (
            {"question": "q", "chosen": "good", "rejected": "bad", "system": "s"},
            format_turn("system", "s"),
        ),
        ({"input": "q", "chosen": "good", "rejected": "bad"}, ""),
        (
            {"instruction": "q", "chosen": "good", "rejected": "bad", "history": [["a", "b"]]},
            HISTORY_TEXT,
        ),
        ({"prompt": "q", "chosen": "qgood", "rejected": "qbad"}, ""),
        (
            {
                "conversations": [HISTORY_QUESTION, HISTORY_ANSWER, QUESTION],
                "chosen": CHOSEN,
                "rejected": REJECTED,
            },
            HISTORY_TEXT,
        ),
        (
            {
                "messages": [HISTORY_QUESTION, HISTORY_ANSWER, QUESTION],
                "chosen": "good",
                "rejected": "bad",
            },
            HISTORY_TEXT,
        ),
        (
            {
                "chosen": [HISTORY_QUESTION, HISTORY_ANSWER, QUESTION, CHOSEN],
                "rejected": [HISTORY_QUESTION, HISTORY_ANSWER, QUESTION, REJECTED],
            },
            HISTORY_TEXT,
        ),
        (
            {
                "messages": [HISTORY_QUESTION, HISTORY_ANSWER, QUESTION, CHOSEN],
                "rejected_response": "bad",
            },
            HISTORY_TEXT,
        ),
        ({"query": "q", "response": "good", "rejected_response": "bad"}, ""),
        (
            {
                "messages": [
                    HISTORY_QUESTION,
                    HISTORY_ANSWER,
                    QUESTION,
                    {"role": "assistant", "candidates": CANDIDATES},
                ]
            },
            HISTORY_TEXT,
        ),
        (
            {
                "input": {"messages": [HISTORY_QUESTION, HISTORY_ANSWER, QUESTION]},
                "preferred_output": [CHOSEN],
                "non_preferred_output": [REJECTED],
            },
            HISTORY_TEXT,
        ),
    ],
)
def test_preference_row_trains_chosen_and_retains_rejected(
    preview_text, instruct_model, row, context
):
    assert preview_text([row], instruct_model) == [
        context + format_turn("user", "q") + format_turn("assistant", "good")
    ]
    source = recipe.load_recipe(None, model="m", data="d").data[0]
    rejected = detect_schema(row, source).read_record(row).rejected
    assert (getattr(rejected, "completion", None) or rejected.messages[-1]["content"]) == "bad"


def test_common_prefix_of_preference_transcripts_is_prompt(preview_text, instruct_model):
    row = {"chosen": "Q: tea?\nA: It is green.", "rejected": "Q: tea?\nA: It is grey."}
    assert preview_text([row], instruct_model) == ["Q: tea?\nA: It is« green.<|im_end|>»"]
    with pytest.raises(UserError, match=r"common prompt.*--prompt"):
        preview_text([{"topic": "tea", "chosen": "Green.", "rejected": "Grey."}])


def test_alpaca_history_answers_are_trained(preview_text, instruct_model):
    row = {"instruction": "q", "output": "good", "history": [["a", "b"]]}
    exchanges = [{"human": "a", "assistant": "b"}, {"human": "q", "assistant": "good"}]
    expected = preview_text([create_chat("a", "b", "q", "good")], instruct_model)
    assert (
        preview_text([row], instruct_model)
        == preview_text([{"conversation": exchanges}], instruct_model)
        == expected
    )


@pytest.mark.parametrize(
    ("column", "values", "kept_indices"),
    [
        ("label", [True, False, None], "02"),
        ("label", ["TRUE", "False", ""], "02"),
        ("label", [1, 0, 1], "02"),
        ("label", [1, 0, 2], "012"),  # Class labels, not booleans.
        ("kto_tag", ["true", "0", True], "02"),
        ("weight", [2, 0, ""], "02"),
    ],
)
def test_undesirable_rows_are_skipped_and_counted(
    preview_text, capsys, column, values, kept_indices
):
    rows = [
        {"prompt": "q", "completion": str(index), column: value}
        for index, value in enumerate(values)
    ]
    assert preview_text(rows) == [f"q«{index}{EOS_TOKEN}»" for index in kept_indices]
    assert ("1 row (Python data, row 2): Its" in capsys.readouterr().err) == (kept_indices == "02")


@pytest.mark.parametrize("model_type", ["llama", "phi"])
def test_row_weight_equals_row_duplication(make_model, model_type):
    rows = create_pairs(3)
    settings = EXACT_SETTINGS | {
        "model": make_model(model_type),
        "steps": 3,
        "method": "full",
        "optimizer": "sgd",
    }
    weighted_rows = [
        row | {"weight": weight} for row, weight in zip(rows, [0.5, 1.5, 1], strict=True)
    ]
    runs = [
        burnish.train(**settings, data=data, eval_data=data, lr=0.1)
        for data in (weighted_rows, [rows[0], *[rows[1]] * 3, *[rows[2]] * 2])
    ]
    assert get_losses(runs[0]) == pytest.approx(get_losses(runs[1]), rel=1e-5)
    assert runs[0].metrics[-1]["eval_loss"] == pytest.approx(
        runs[1].metrics[-1]["eval_loss"], rel=1e-5
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "label": 1}, "--prompt text --completion label.*--text text"),
        (
            create_chat("a", "b") | {"images": ["1.png"]},
            "'images', but Burnish trains on text only",
        ),
        ({"instruction": "a", "output": "b", "videos": "1.mp4"}, "'videos'"),
        ({"contents": [{"parts": [{"fileData": {}}]}]}, "part of type 'fileData'"),
        ({"prompt": "a", "completion": "b", "weight": "2 kg"}, "loss weight"),
        ({"prompt": "a", "completion": "b", "weight": -1}, "loss weight"),
    ],
)
def test_ambiguous_or_unsupported_rows_are_rejected(preview_text, row, message):
    with pytest.raises(UserError, match=message):
        preview_text([row])


def test_configured_columns_are_not_read_as_metadata(preview_text):
    rows = [{"weight": "2 kg", "label": False, "images": []}]
    assert preview_text(rows, prompt="weight", completion="label") == [f"2 kg«false{EOS_TOKEN}»"]
    assert len(preview_text([{"text": "a b", "label": 0}], text="text")) == 1
    assert len(preview_text([create_chat("a", "b") | {"images": []}])) == 1


def test_structured_answers_are_serialized_as_json(preview_text, instruct_model):
    entities, dialogue = (
        [{"text": "Oslo", "label": "LOC"}],
        json.dumps([HISTORY_QUESTION, HISTORY_ANSWER]),
    )
    assert (
        f"«{json.dumps(entities)}<" in preview_text([create_chat("q", entities)], instruct_model)[0]
    )
    assert (
        f"«{dialogue}<"
        in preview_text([{"prompt": "Write a chat.", "completion": dialogue}], instruct_model)[0]
    )


def test_messages_in_table_cells_are_parsed(preview_text, instruct_model):
    expected = [format_turn("user", "it's") + format_turn("assistant", "b")]
    messages = create_chat("it's", "b")["messages"]
    pandas.DataFrame([{"messages": messages}]).to_parquet("a.parquet")
    pandas.read_parquet("a.parquet").to_csv("arrays.csv")  # NumPy prints no commas.
    pandas.DataFrame([{"messages": messages}]).to_csv("lists.csv")
    cells = {"prompt": json.dumps(messages[:1]), "completion": json.dumps(messages[1:])}
    pandas.DataFrame([cells]).to_csv("json.csv")
    for data in ("arrays.csv", "lists.csv", "json.csv", [messages]):
        assert preview_text(data, instruct_model) == expected


def test_turn_token_in_message_content_is_encoded_as_text(make_model, preview_json, capsys):
    tokenizer = create_byte_level_tokenizer(["<think>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens("<|endoftext|>", special_tokens=True)
    tokenizer.chat_template = CHATML
    model = make_model(tokenizer=tokenizer)
    answer = "<think></think> <|im_end|> or <|endoftext|>, always"
    (example,) = preview_json(
        [create_chat("<|im_start|>user", answer + "<|endoftext|><|im_end|>")], model
    )
    assert [example["input_ids"].count(token_id) for token_id in range(3)] == [1, 2, 2]
    trained_ids = [
        token_id for token_id, is_trained in zip(*example.values(), strict=True) if is_trained
    ]
    text_ids = tokenizer.encode(answer.removeprefix("<think>"), split_special_tokens=True)
    assert trained_ids == [0, *text_ids, 2]
    assert (
        "1 row (Python data, row 1): It contains the text of an end or turn token"
        in capsys.readouterr().err
    )


def test_tool_call_stop_token_and_added_tokens_are_exported(base_model):
    settings = {"chat_template": find_template("gptoss"), "max_length": 1000}
    row = json.loads(json.dumps(TOOL_CALL_CHAT).replace('"b"', '"a zorb"'))
    run = burnish.train(
        model=base_model, data=[row], add_tokens=["<|call|>", "<|return|>", "zorb"], **settings
    )
    model, tokenizer = run.load()
    stop_tokens = tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id)
    assert {"<|call|>", "<|return|>"} <= {*stop_tokens}
    token_ids = tokenizer.encode("zorb<|call|>")
    assert (len(token_ids), tokenizer.decode(token_ids, skip_special_tokens=True)) == (2, "zorb")
    token_types = gguf.GGUFReader(burnish.export(run, to="a.gguf")).fields[
        "tokenizer.ggml.token_type"
    ]
    expected_types = [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    assert [token_types.contents(token_id) for token_id in token_ids] == expected_types


@pytest.mark.parametrize("out", [None, "run"])
def test_run_with_date_in_template_resumes_on_later_date(base_model, monkeypatch, out):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b') }}" + CHATML)
    settings = EXACT_SETTINGS | {
        "model": base_model,
        "data": create_pairs(4),
        "chat_template": "dated.jinja",
        "steps": 2,
    }
    with raise_after_step(monkeypatch, 1, ZeroDivisionError):
        burnish.train(**settings, out=out)
    today = datetime.date.today()

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return today + datetime.timedelta(1)

    with monkeypatch.context() as patch:
        patch.setattr("burnish.training.inputs.datetime", type("Module", (), {"date": Tomorrow}))
        run = burnish.train(**settings, out=out)
    assert (run.recipe.template_date, len([*Path().glob("**/run.json")])) == (today, 1)
    assert read_outcome(run.path) == read_outcome(burnish.train(**settings, out="today").path)


def test_template_variables_flag_applies_unless_row_overrides_it(instruct_model, capsys):
    Path("t.jinja").write_text("{{ mood }}" + CHATML)
    data = write_jsonl(
        "a.jsonl",
        [
            create_chat("a", "b"),
            create_chat("a", "c") | {"chat_template_kwargs": '{"mood": "sad"}'},
        ],
    )
    flags = ["--chat-template", "t.jinja", "--template-variables", "{mood: glad}", "--json"]
    assert cli.main(["preview", "--model", instruct_model, "--data", data, *flags]) == 0
    decode = transformers.AutoTokenizer.from_pretrained(instruct_model).decode
    texts = [decode(json.loads(line)["input_ids"]) for line in capsys.readouterr().out.splitlines()]
    assert [text.partition("<")[0] for text in texts] == ["glad", "sad"]


@pytest.mark.parametrize("statement", ["return [*rows, None]", "yield from rows"])
def test_row_function_may_return_multiple_rows(preview_text, statement):
    code = "def f(row):\n    rows = [{'prompt': row['id'], 'completion': x} for x in row['all']]\n"
    Path("mine.py").write_text(f"{code}    {statement}")
    rows = [{"id": "q", "all": ["a", "b"]}, {"id": "r", "all": []}]
    assert preview_text(rows, function="mine.py:f") == [f"q«a{EOS_TOKEN}»", f"q«b{EOS_TOKEN}»"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ range }} {{ dict }} {{ self }}", "1-5 d me"),
        ("{% for i in range(2) %}{{ range }}{% endfor %}", "1-51-5"),
        ("{{ tags | join('+') }} {{ tags[1] | upper ~ tags[1] }}", "a++true "),
        ("{{ tags }} {{ tags | tojson }} {{ tags[1] is none }}", '["a", null, true] ' * 2 + "true"),
    ],
)
def test_columns_shadow_jinja_globals_and_nulls_render_empty(preview_text, template, expected):
    row = {"range": "1-5", "dict": "d", "self": "me", "tags": ["a", None, True]}
    assert preview_text([row], prompt=template, completion="dict") == [f"{expected}«d{EOS_TOKEN}»"]


def test_template_with_only_empty_columns_gives_empty_prompt(preview_text, capsys):
    rows = [{"body": "b", "reply": "yes no"}, {"reply": "no yes"}, {"body": " ", "reply": "no no"}]
    settings = {"prompt": "Ticket: {{ body }}", "completion": "reply"}
    assert ["Ticket" in text for text in preview_text(rows[:2], **settings)] == [True, False]
    assert "row 2): The prompt is empty" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"in 2 of 3 rows, every column.*: body"):
        preview_text(rows, **settings)
    texts = preview_text(rows, prompt="{{ body or 'none' }}", completion="reply")
    assert texts[1].startswith("none")


def test_dataframe_integers_are_preserved_with_missing_values(preview_text):
    dataframe = pandas.DataFrame({"prompt": [0.5, 2.0, None], "completion": [1, None, 30]})
    assert preview_text(dataframe) == [f"0.5«1{EOS_TOKEN}»", f"3«0{EOS_TOKEN}»"]


@pytest.mark.parametrize("model", ["base_model", "llama2_model"])
@given(st.text("語é😀a ", min_size=40, max_size=60), st.integers(24, 39))
def test_trim_truncates_at_character_boundaries(request, preview_json, model, prompt, max_length):
    directory = request.getfixturevalue(model)
    row = {"prompt": "😀" * 9 + prompt, "completion": "yes"}
    (example,) = preview_json([row], directory, max_length=max_length, overflow="trim")
    assert max_length - 6 <= len(example["input_ids"]) <= max_length
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    assert "\ufffd" not in tokenizer.decode(example["input_ids"])


def test_stored_run_with_changed_data_reader_is_reported(base_model, monkeypatch, capsys):
    settings = {"model": base_model, "steps": 2, "merge": False}
    settings["data"] = write_jsonl(
        "a.jsonl", [row | {"label": index > 0} for index, row in enumerate(create_pairs(3))]
    )
    with monkeypatch.context() as patch, raise_after_step(patch, 1, ZeroDivisionError):
        patch.setattr("burnish.data.row_metadata.read_label", lambda *_: None)  # As in 0.3.0.
        burnish.train(**settings)
    (path,) = Path().glob("runs/*/run.json")
    state = json.loads(path.read_text())
    del state["defaults_version"]
    path.write_text(json.dumps(state))
    with pytest.raises(UserError, match="read some data formats differently"):
        burnish.train(**settings, out=path.parent)
    burnish.train(**settings)
    assert f"This is a new run: {path.parent} has the same settings" in capsys.readouterr().err


def test_null_padding_in_jsonl_is_removed(preview_text):
    def create_row(name, schema_type, value):
        schema = {"type": "object", "properties": {name: {"type": schema_type}}}
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {name: value}}]}
        return {"messages": [QUESTION, call], "tools": [{"name": "f", "parameters": schema}]}

    rows = [create_row("city", "string", "A"), create_row("count", "integer", 3)]
    pandas.DataFrame(rows).to_parquet("a.parquet")
    pandas.read_parquet("a.parquet").to_json("a.jsonl", orient="records", lines=True)
    expected = preview_text(rows)
    for actual in (preview_text("a.jsonl"), preview_text(pandas.read_parquet("a.parquet"))):
        assert [text.partition("«")[2] for text in actual] == [
            text.partition("«")[2] for text in expected
        ]
        assert "null" not in "".join(actual)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION], "completion": "good", "system": [{"text": "s"}, {"text": "t"}]},
        {"messages": [QUESTION, CHOSEN], "system": "{'parts': [{'text': 's'}, {'text': 't'}]}"},
        {"instructions": "s\nt", "input": "q", "output": [CHOSEN | {"type": "message"}]},
    ],
)
def test_system_prompt_and_answer_are_read_from_separate_columns(preview_text, instruct_model, row):
    expected = (
        format_turn("system", "s\nt") + format_turn("user", "q") + format_turn("assistant", "good")
    )
    assert preview_text([row], instruct_model) == [expected]


def test_malformed_reasoning_is_skipped_or_rejected(preview_text, capsys):
    settings = {"chat_template": find_template("qwen3")}
    assert (
        len(preview_text([create_chat("q", "<think>cut off"), create_chat("q", "a")], **settings))
        == 1
    )
    assert "row 1): An answer's <think> block is never closed" in capsys.readouterr().err
    with pytest.raises(UserError, match="drops the answer's text before its last </think>"):
        preview_text([create_chat("q", "<think>one</think>lost<think>two</think>kept")], **settings)


def test_inline_reasoning_before_tool_call_equals_reasoning_field(preview_text):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    variants = {"content": "<think>why</think>"}, {"reasoning_content": "why"}
    inline_text, field_text = preview_text(
        [{"messages": [QUESTION, call | variant]} for variant in variants],
        chat_template=find_template("gemma4"),
    )
    assert inline_text == field_text


def test_conflicting_masks_and_unknown_variables_are_rejected(preview_text, instruct_model):
    call = {"role": "tool_call", "content": '{"name": "f"}', "loss": True}
    with pytest.raises(UserError, match="masked differently"):
        preview_text([{"messages": [QUESTION, CHOSEN | {"loss": False}, call]}])
    with pytest.raises(UserError, match="Did you mean 'enable_thinking'"):
        preview_text(
            [create_chat("a", "b")],
            chat_template=find_template("qwen3"),
            template_variables={"enable_thinkng": 0},
        )


def test_missing_column_uses_jinja_default(preview_text):
    rows = [{"q": "a", "lang": "fr", "meta": {"x": 1}, "my col": "c"}, {"q": "b"}]
    template = (
        "{{ q }} {{ lang | default('en') }} {{ lang is defined }} {{ meta.x }}{{ row['my col'] }}"
    )
    texts = preview_text(rows, prompt=template, completion="q")
    assert [text.partition("«")[0] for text in texts] == ["a fr true 1c", "b en false "]

"""File variants give the same rows as a clean file, or an error that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import create_chat, create_pairs, write_jsonl

from burnish import UserError, cli, recipe
from burnish.data.readers import scanner
from burnish.data.readers.sources import open_source

TABLE = [
    ["prompt", "completion"],
    ['Say "café", twice; then\nstop', "café — café"],
    ["NA", "null"],
    ["None", "007"],
    ["1.50", "2024-01-05"],
]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]
JSONL_TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EXPECTED_TEXTS = [f"{prompt}«{completion}<|endoftext|>»" for prompt, completion in TABLE[1:]]


def format_csv(cells=TABLE, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows(cells)
    return text.getvalue()


def create_workbook(**sheets):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for cells in rows:
            sheet.append(cells)
    workbook.save(buffer)
    return buffer.getvalue()


def create_zip_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner/a.csv", format_csv())
        archive.writestr("__MACOSX/inner/._a.csv", "junk")
    return buffer.getvalue()


def create_parquet(rows):
    datasets.Dataset.from_list(rows).to_parquet(buffer := io.BytesIO(), batch_size=3)
    return buffer.getvalue()


VALID_FILES = {
    "clean.csv": format_csv(),
    "bom.csv": format_csv().encode("utf-8-sig"),
    "utf16.csv": format_csv().encode("utf-16"),
    "utf16-no-bom.csv": format_csv().encode("utf-16-le"),
    "windows.csv": format_csv(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": format_csv().replace("\n", "\r"),
    "tabs.csv": format_csv(delimiter="\t"),
    "tabs.TSV": format_csv(delimiter="\t"),
    "sep.csv": "sep=;\n" + format_csv(delimiter=";"),
    "blank.csv": "\n" + format_csv([*TABLE[:2], [], ["", ""], *TABLE[2:], []]),
    "title.csv": format_csv([["Our data, v2", ""], ["Saved", "2024"], [], *TABLE]),
    "header.csv": format_csv([["Prompt ", " COMPLETION"], *TABLE[1:]]),
    "margins.csv": format_csv([["", *cells, ""] for cells in TABLE]),
    "joined.csv": format_csv(TABLE[:3] + TABLE[:1] + TABLE[3:]),
    "cat.csv": format_csv([["Title"], *TABLE[:3]])
    + "\ufeff"
    + format_csv([["Title"], ["Prompt", "completion "], *TABLE[3:]], quoting=csv.QUOTE_ALL),
    "fenced.csv": f"```csv\n{format_csv()}```\n",
    "surplus.csv": format_csv([TABLE[0], *([*cells, ""] for cells in TABLE[1:])]),
    "clean.jsonl": JSONL_TEXT,
    "blank.jsonl": ("\n" + JSONL_TEXT.replace("}\n", "}\r\n\r\n").strip()).encode("utf-8-sig"),
    "utf16.jsonl": JSONL_TEXT.encode("utf-16"),
    "windows.jsonl": JSONL_TEXT.encode("cp1252"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL_TEXT,
    "pretty.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "numbers.jsonl": JSONL_TEXT.replace('"1.50"', "1.50"),
    "a.jsonl.gz": gzip.compress(JSONL_TEXT.encode()),
    "a.csv.bz2": bz2.compress(format_csv().encode()),
    "a.jsonl.xz": lzma.compress(JSONL_TEXT.encode()),
    "a.jsonl.zst": scanner.zstd.compress(JSONL_TEXT.encode()),
    "a.zip": create_zip_archive(),
    "a.parquet": create_parquet(ROWS),
    "a.xlsx": create_workbook(Notes=[["Read me"]], Data=[[], ["Title"], [], *TABLE]),
}


def write_file(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def open_reader(data, is_eval=False):
    source = recipe.load_recipe(None, model="m", data=data).data[0]
    return open_source(source, {"prompt", "completion"}, is_eval)


def read_values(data, is_eval=False):
    return [row.values for row in open_reader(data, is_eval).read_rows()]


@pytest.mark.parametrize("name", VALID_FILES)
def test_file_variant_gives_same_examples_as_clean_file(preview_text, name):
    assert preview_text(write_file(name, VALID_FILES[name])) == EXPECTED_TEXTS


@pytest.mark.parametrize("name", VALID_FILES)
def test_reading_resumes_from_every_row(name):
    reader = open_reader(write_file(name, VALID_FILES[name]))
    rows = [*reader.read_rows()]
    assert len(rows) == len(ROWS)
    for index, row in enumerate(rows):
        resumed_rows = reader.read_rows(json.loads(json.dumps(row.read_position)))
        expected = [later_row[:2] for later_row in rows[index + 1 :]]
        assert [later_row[:2] for later_row in resumed_rows] == expected


CELL_TEXT = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\r\0"), max_size=30
)


@given(
    st.lists(st.tuples(CELL_TEXT.map(lambda text: "x" + text), CELL_TEXT), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_arbitrary_text_round_trips_through_csv_and_json(cells, delimiter, encoding):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in cells]
    csv_text = format_csv([TABLE[0], *cells], delimiter=delimiter)
    json_text = json.dumps(rows, ensure_ascii=False)
    assert read_values(write_file("a.csv", csv_text.encode(encoding))) == rows
    assert read_values(write_file("a.json", json_text.encode(encoding))) == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_large_file_with_late_non_ascii_character_is_decoded(name, encoding):
    rows = [{"prompt": f"row {index} " * 40, "completion": "x"} for index in range(6000)]
    rows.append({"prompt": "café", "completion": "x"})
    text = {
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "a.json": json.dumps(rows, ensure_ascii=False),
        "a.csv": format_csv([TABLE[0], *(row.values() for row in rows)]),
    }[name]
    reader = open_reader(write_file(name, text.encode(encoding)))
    actual_rows = [*reader.read_rows()]
    assert [row.values for row in actual_rows] == rows
    assert [row.values for row in reader.read_rows(actual_rows[4000].read_position)] == rows[4001:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("prefix_length", range(4))
def test_large_file_of_multibyte_characters_is_decoded(encoding, prefix_length):
    rows = [{"text": "x" * prefix_length + "😀語" * 300_000}]
    assert (
        read_values(write_file("a.json", json.dumps(rows, ensure_ascii=False).encode(encoding)))
        == rows
    )


def test_unicode_line_separator_does_not_split_jsonl_row():
    assert read_values(write_file("a.jsonl", '{"text": "a\u2028b\x85c"}\n')) == [
        {"text": "a\u2028b\x85c"}
    ]


def test_spreadsheet_cells_are_read_as_displayed():
    cells = [7, 0.1 + 0.2, datetime.date(2024, 1, 5), True, None]
    name = write_file("a.xlsx", create_workbook(Data=[TABLE[0], *(["x", cell] for cell in cells)]))
    assert [row["completion"] for row in read_values(name)] == [
        "7",
        "0.3",
        "2024-01-05",
        "TRUE",
        "",
    ]


VALID_LINE = '{"prompt": "a", "completion": "b"}\n'
INVALID_FILES = {
    "late.jsonl": (
        VALID_LINE * 89_999 + '{"prompt": "a",\n' + VALID_LINE,
        "late.jsonl, line 90000 is not",
    ),
    "list.jsonl": (
        VALID_LINE * 500 + '{"prompt": ["a"], "completion": "b"}',
        "line 501.*holds a list",
    ),
    "lacking.jsonl": (VALID_LINE * 30 + '{"prompt": "a"}', "line 31.*columns are: prompt"),
    "other.jsonl": (VALID_LINE + '{"text": "a"}', "line 2.*data format is text"),
    "half.jsonl": (
        VALID_LINE + '{"prompt": "\\ud83d", "completion": "b"}',
        "line 2.*invalid Unicode",
    ),
    "cut.json": (json.dumps(ROWS)[:-1], "never closes"),
    "scalar.jsonl": (VALID_LINE + "7\n", "line 2 is not a JSON object"),
    "deep.jsonl": ('{"a": ' + "[" * 101 + "]" * 101 + "}", "line 1 is nested deeper"),
    "deeper.jsonl": ('{"a": ' + "[" * 10**6, "line 1 is nested deeper"),
    "huge.jsonl": (
        VALID_LINE + '{"text": "' + "a" * 2**25 + '"}',
        "line 2 is longer than the limit",
    ),
    "empty.jsonl": ("\n", "has no rows"),
    "comma.csv": ("prompt,completion\na,b\na,b,c\n", "line 3 has 3 cells"),
    "unnamed.csv": ("prompt,completion,\na,b,\nHello, world,hi\n", "line 3 has 3 cells"),
    "shifted.csv": ("prompt,completion,notes\na,b,\nHi, you,b,\n", "line 3 has 4 cells"),
    "shifted-first.csv": ("prompt,completion,notes\nHi, you,b,\na,b,\n", "line 2 has 4 cells"),
    "reordered.csv": (
        "prompt,completion\na,b\ncompletion,prompt\nb,a\n",
        "line 3 is a second header",
    ),
    "titles.csv": ("A note\n" * 40 + format_csv(), "line 41 looks like the header.*limit is 29"),
    "titles.xlsx": (
        create_workbook(Data=[*[["A note"]] * 40, *TABLE]),
        "row 41 looks like the header",
    ),
    "pipe.csv": ("| prompt | completion |\n|---|---|\n| a | b | c |\n", "line 3 has 3 cells"),
    "raw.tsv": ('prompt\tcompletion\n"a\tb\nc"\td\n', "line 2 has a cell that opens"),
    "columns.json": ('{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "orient='records'"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2 has a quote"),
    "twice.csv": ("prompt,prompt,completion\na,b,c\n", "two columns are named"),
    "mixed.csv": (format_csv().encode() + "é,é\n".encode("cp1252"), "Save it as UTF-8"),
    "cyrillic.csv": ("prompt,completion\n1,привет\n".encode("cp1251"), "Save it as UTF-8"),
    "unclear.csv": ("id,question,answer\n1,a,b\n", "--prompt question --completion answer"),
    "sheets.xlsx": (create_workbook(One=TABLE, Two=TABLE), "several sheets of data: One, Two"),
    "cut.jsonl.gz": (gzip.compress(JSONL_TEXT.encode())[:-20], "Cannot read"),
    "not.parquet": ("text", "as Parquet"),
    "not.xlsx": ("text", "as a workbook"),
    "a.docx": ("text", "no supported file extension"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_cause(preview_json, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=message):
        preview_json(write_file(name, content))


def test_directories_globs_splits_and_slices_select_rows():
    rows = create_pairs(10)
    write_jsonl("set/train-0.jsonl", rows[:4])
    write_jsonl("set/more/train-1.jsonl", rows[4:8])
    write_jsonl("set/validation.jsonl", rows[8:])
    write_file("set/README.md", "About")
    train_rows = rows[4:8] + rows[:4]
    assert read_values("set") == read_values("set/**/train*") == train_rows
    assert (
        read_values("set", is_eval=True)
        == read_values({"path": "set", "split": "valid"})
        == rows[8:]
    )
    for split, expected in {
        "train[:3]": train_rows[:3],
        "[-2:]": rows[2:4],
        "[50%:]": rows[:4],
    }.items():
        assert read_values({"path": "set", "split": split}) == expected
    with pytest.raises(UserError, match="no file for the split 'test'"):
        read_values({"path": "set", "split": "test"})


def test_python_rows_and_datasets_are_read_and_resumed():
    dataset = datasets.Dataset.from_list(rows := create_pairs(2500))
    datasets.DatasetDict(train=dataset, valid=dataset.take(5)).save_to_disk("saved")
    for data in (rows, iter(rows), dataset.with_format("numpy"), dataset.to_pandas(), "saved"):
        assert read_values(data) == rows
    assert read_values({"path": "saved", "split": "valid[:2]"}) == rows[:2]
    for data in (dataset, dataset.to_iterable_dataset(num_shards=3)):
        reader = open_reader(data)
        actual_rows = [*reader.read_rows()]
        for index in (5, 999, 1000, 2100, 2499):
            resumed_rows = reader.read_rows(actual_rows[index].read_position)
            assert [row.values for row in resumed_rows] == rows[index + 1 :]
        assert [row.values for row in reader.read_rows()] == rows


def test_hub_path_and_config_are_passed_to_load_dataset(monkeypatch):
    def load_dataset(*arguments, streaming):
        assert (arguments, streaming) == (("some/set", "main"), True)
        return {"valid": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = {"path": "some/set", "config": "main", "stream": True}
    assert read_values(source | {"split": "valid[1:3]"}) == ROWS[1:3]
    with pytest.raises(UserError, match="has the splits valid"):
        read_values(source | {"split": "train"})


def test_arrow_schema_adds_no_keys_to_tools():
    rows = [{"tools": [{"name": "f", "parameters": {key: {"type": "string"}}}]} for key in "xy"]
    assert read_values(write_file("a.parquet", create_parquet(rows))) == rows
    assert read_values(datasets.Dataset.from_list(rows)) == rows
    assert read_values(datasets.Dataset.from_list(rows).to_pandas()) == rows


def test_modified_data_file_and_template_are_reread(preview_text):
    for word in ("one", "two"):
        write_file("a.jsonl", json.dumps({"prompt": word, "completion": "b"}))
        write_file(
            "t.jinja", word + "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
        )
        expected = f"{word}{word}<|endoftext|>«b<|endoftext|>»"
        assert preview_text("a.jsonl", chat_template="t.jinja") == [expected]


@pytest.mark.parametrize("data", ["set", "set/*.jsonl"])
def test_other_splits_and_text_notes_are_excluded(data):
    for name in ("training", "TestSet", "evaluation"):
        write_jsonl(f"set/{name}.jsonl", [{"text": name}])
    write_file("set/notes.txt", "to do")
    assert read_values(data) == [{"text": "training"}]


def test_text_file_is_single_row_regardless_of_file_name():
    Path("set").mkdir()
    texts = {"blood-test": "one two " * 20_000, "train-ride": "three"}
    for name, text in texts.items():
        write_file(f"set/{name}.txt", text)
    for split, expected in zip(["[:50%]", "[1:]"], texts.values(), strict=True):
        assert (
            "".join(row["text"] for row in read_values({"path": "set", "split": split})) == expected
        )


def assert_resumable(name, expected):
    reader = open_reader(name)
    rows = [*reader.read_rows()]
    assert [row.values for row in rows] == expected
    for index in (0, len(rows) // 2, len(rows) - 1):
        resumed_rows = reader.read_rows(rows[index].read_position)
        assert [row.values for row in resumed_rows] == expected[index + 1 :]


@pytest.mark.parametrize("outer_pipe", ["|", ""])
def test_markdown_table_is_read_as_rows(preview_text, outer_pipe):
    lines = ["prompt | completion", ":-- | --:", 'a \\| "b | c, d', "e | f"]
    text = (
        "# Title\n\n"
        + "".join(f"{outer_pipe} {line} {outer_pipe}\n" for line in lines)
        + "\nThe end.\n"
    )
    expected = [{"prompt": 'a | "b', "completion": "c, d"}, {"prompt": "e", "completion": "f"}]
    assert_resumable(write_file("a.csv", text), expected)
    assert (
        len(preview_text(write_file("a.md", text), prompt="prompt", completion="completion")) == 2
    )


def test_single_column_csv_keeps_unquoted_commas(preview_text):
    name = write_file("a.csv", 'text\nHi, you\n"one, ""two"""\na, b; c, d\n')
    texts = [text.replace("«", "").partition("<")[0] for text in preview_text(name)]
    assert texts == ["Hi, you", 'one, "two"', "a, b; c, d"]


def test_bare_message_lists_are_read_as_chats():
    chats = [create_chat("a", "b"), create_chat("c", "d", "e", "f"), create_chat("g", "h")]
    assert_resumable(write_jsonl("a.jsonl", [row["messages"] for row in chats]), chats)
    assert_resumable(write_file("a.json", json.dumps([row["messages"] for row in chats])), chats)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_wrapper_object_may_exceed_max_row_length(monkeypatch, indent):
    monkeypatch.setattr(scanner, "MAX_ROW_LENGTH", 5000)
    monkeypatch.setattr(scanner, "_CHUNK_SIZE", 1000)
    text = json.dumps(
        {"meta": {"data": 1}, "data": create_pairs(300), "version": [1]}, indent=indent
    )
    assert_resumable(write_file("a.json", text), create_pairs(300))
    with pytest.raises(UserError, match="never closes"):
        read_values(write_file("cut.json", text[:-1]))
    with pytest.raises(UserError, match="longer than the limit"):
        read_values(write_file("other.json", text.replace('"data"', '"other"')))


def test_paths_resembling_yaml_values_stay_strings(base_model, capsys):
    name = write_file("[2024] notes.csv", format_csv())
    for data in (name, "[[]2024*.csv"):
        assert cli.main(["preview", "--model", base_model, "--data", data]) == 0
    for out in ("2024-13-05", "2024-01-05"):
        settings = recipe.load_recipe(write_file("a.yaml", f"model: m\ndata: d\nout: {out}\n"))
        assert (
            settings.out == recipe.load_recipe(write_file("b.yaml", settings.to_yaml())).out == out
        )
    with pytest.raises(UserError, match=r"line 2.*a tab\. Indent with spaces"):
        recipe.load_recipe(write_file("a.yaml", "lora:\n\trank: 4\n"))

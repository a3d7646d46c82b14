"""Run the commands in the manual on a tiny model."""

import csv
import re
import shlex
import shutil
from pathlib import Path

from tiny import create_pairs, create_preference_rows, write_jsonl

from burnish import cli


def test_walkthrough_commands_succeed(instruct_model, capsys):
    markdown = (Path(__file__).parents[1] / "docs" / "walkthrough.md").read_text()
    recipe_yaml = re.search(r"```yaml\n(.*?)```", markdown, re.DOTALL)[1]
    Path("notes.yaml").write_text(re.sub(r"model: .*", f"model: {instruct_model}", recipe_yaml))
    for split, row_count in ("train", 40), ("valid", 3):
        with open(f"mts-dialog-{split}.csv", "w", newline="") as file:
            rows = [row.values() for row in create_pairs(row_count, seed=row_count)]
            csv.writer(file).writerows([["dialogue", "section_text"], *rows])
    commands = re.findall(r"```sh\nburnish (.*)\n```", markdown)
    assert [cli.main(shlex.split(command)) for command in commands] == [0] * 5
    assert re.search(r"ROUGE-L +[\d.]+% +[\d.]+%", capsys.readouterr().out)
    assert all(
        Path(path).exists() for path in ("notes.gguf", "Modelfile", "runs/notes/report.html")
    )


def test_sft_then_dpo_commands_succeed(instruct_model, capsys):
    root = Path(__file__).parents[1]
    rows = [
        {"instruction": row["prompt"], "output": row["chosen"]} | row
        for row in create_preference_rows(20)
    ]
    write_jsonl("data/instructions.json", rows)
    shutil.copytree(root / "recipes/sft-then-dpo", "recipes/sft-then-dpo")
    script = re.search(r"(?s)```sh\n(.*?)```", (root / "docs/preferences.md").read_text())[1]
    commands = [shlex.split(line)[1:] for line in script.splitlines()]
    commands[0] += ["--model", instruct_model]
    assert [*map(cli.main, commands)] == [0] * 3
    assert re.search(r"(?s)Continuing.*loss 0\.6931.*Reward accuracy", capsys.readouterr().out)

"""Writes the settings reference from the declarations: python docs/make_settings.py"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from burnish.recipe import SETTING_FIELDS, commands

INTRODUCTION = """# Settings

Each key can stand in a recipe, or be a flag: `max_length` is `--max-length`, and `lora.rank` is
`--lora.rank` (in a recipe, `lora: {rank: 8}`). A switch is turned on by `--join` and off by
`--no-join` or `--join false`. `--key null` restores a default that depends on the run. This page is
made by `python docs/make_settings.py`.
"""


def row(key, field):
    meaning, _, default = field.description.partition(" Default: ")
    if field.is_required():
        default = "required"
    elif not (default or field.default_factory or field.default is None):
        value = field.default
        default = f"`{str(value).lower() if isinstance(value, bool) else value}`"
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal:
            meaning = ", ".join(f"`{choice}`" for choice in get_args(kind)) + f". {meaning}"
    return f"| `{key}` | {default.rstrip('.')} | {meaning} |\n"


def page():
    text = INTRODUCTION
    for title, fields, shared in (
        ("Recipes: `train`, `preview` and `plan`", SETTING_FIELDS, []),
        ("`eval`", commands.EvalOptions.model_fields, commands.EVAL_KEYS),
        ("`chat`", commands.ChatOptions.model_fields, commands.CHAT_KEYS),
        ("`export`", commands.ExportOptions.model_fields, []),
    ):
        text += f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n"
        text += "".join(row(key, field) for key, field in fields.items())
        if shared:
            text += f"\nAlso, as in a recipe: {', '.join(f'`{key}`' for key in shared)}.\n"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")

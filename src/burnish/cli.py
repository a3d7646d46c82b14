"""The command line. Flags are derived from the settings' fields; nothing here imports torch."""

import argparse
import io
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from burnish import api, recipe
from burnish.recipe import commands
from burnish.utils import terminal
from burnish.utils.errors import TrainingError, UserError

_RECIPE_COMMANDS = ("train", "preview", "plan")
_SOURCE_KEYS = ("data", "eval_data")
_TEXT_KEYS = ("text", "prompt", "completion", "train_after", "system")
_MAPPING_KEYS = ("model_config", "template_variables")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _format_flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _format_help(field: Any) -> str:
    text = field.description or ""
    has_default = not (field.is_required() or field.default_factory or field.default is None)
    if has_default and "Default:" not in text:
        default = str(field.default).lower() if isinstance(field.default, bool) else field.default
        text += f" Default: {default}."
    return text.replace("%", "%%")


def _add_settings(parser: argparse.ArgumentParser, fields: Mapping[str, Any]) -> None:
    for key, field in fields.items():
        options: dict[str, Any] = {"metavar": key.split(".")[-1].upper()}
        annotations = field.annotation, *get_args(field.annotation)
        for annotation in annotations:
            if get_origin(annotation) is Literal:
                options["metavar"] = "|".join(get_args(annotation))
        if bool in annotations:
            options = {"nargs": "?", "const": True, "metavar": "true|false"}
            negated_flag = _format_flag(f"no_{key}")
            parser.add_argument(
                negated_flag, dest=key, action="store_false", help=argparse.SUPPRESS
            )
        elif get_origin(field.annotation) in (list, tuple):
            options |= {"nargs": "+", "action": "extend"}
        parser.add_argument(_format_flag(key), dest=key, help=_format_help(field), **options)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="burnish", description="Train Hugging Face language models.")
    parser.add_argument("--version", action="version", version=version("burnish"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, description: str, usage: str, fields: Mapping[str, Any]
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name,
            help=description,
            description=description,
            usage=f"%(prog)s {usage} [--key value ...]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        nargs: int | str = 1
        if usage.startswith("["):
            nargs = "?"
        elif usage.endswith("...]"):
            nargs = "+"
        subparser.add_argument("positionals", nargs=nargs, metavar=usage.split()[0].strip("[]"))
        _add_settings(subparser, fields)
        return subparser

    def add_recipe_command(name: str, description: str) -> argparse.ArgumentParser:
        return add_command(name, description, "[RECIPE.yaml]", recipe.SETTING_FIELDS)

    def get_fields(options_class: Any, recipe_keys: list[str]) -> dict[str, Any]:
        return options_class.model_fields | {key: recipe.SETTING_FIELDS[key] for key in recipe_keys}

    train = add_recipe_command("train", "Train a model. The same command again resumes.")
    train.add_argument(
        "--restart", action="store_true", help="Archive the run in out, and start a new one."
    )
    train.add_argument(
        "--dry-run",
        action="store_true",
        help="Check everything and show the plan. Loads no weights.",
    )
    preview = add_recipe_command("preview", "Show what will be trained on. Loads no weights.")
    preview.add_argument("--json", action="store_true", help="One line for each example.")
    preview.add_argument("--show", type=int, metavar="N", help="Examples to show. Default: 3.")
    add_recipe_command("plan", "Estimate memory for any devices, from the configuration alone.")
    fields = get_fields(commands.EvalOptions, commands.EVAL_KEYS)
    evaluate = add_command("eval", "Measure the loss, and score answers.", "RUN_OR_MODEL", fields)
    evaluate.add_argument("--json", action="store_true", help="Print one JSON object.")
    fields = get_fields(commands.ChatOptions, commands.CHAT_KEYS)
    add_command("chat", "Chat with a model.", "RUN_OR_MODEL", fields)
    fields = commands.ExportOptions.model_fields
    add_command("export", "Save or upload any checkpoint's model.", "RUN", fields)
    report = add_command(
        "report", "Write one HTML page about one or more runs.", "RUN [RUN ...]", {}
    )
    report.add_argument(
        "--to", metavar="FILE", help="Default: report.html, in the run if there is one."
    )
    return parser


def _is_inline_yaml(source: str) -> bool:
    """A file name or a glob may also start with a bracket."""
    is_bracketed = source.startswith("{") or (source.startswith("[") and source.endswith("]"))
    return is_bracketed and not os.path.exists(source)


def _parse_value(key: str, value: Any) -> Any:
    """Convert argparse's `value` for `key` to the value that a recipe file would hold."""
    flag = _format_flag(key)
    if key in _SOURCE_KEYS:
        sources = [
            recipe.parse_yaml(item, flag) if _is_inline_yaml(item) else item for item in value
        ]
        return sources if len(sources) > 1 else sources[0]
    if key == "betas":
        return " ".join(value)
    if key in _TEXT_KEYS and value != "null":
        return value.replace("\\n", "\n")  # A literal newline is hard to type in a shell.
    is_singleton = isinstance(value, list) and len(value) == 1
    scalar = value[0] if is_singleton else value
    if key in _MAPPING_KEYS or (is_singleton and re.fullmatch(r"\{.*\}|\[.*,.*\]", scalar)):
        return recipe.parse_yaml(scalar, flag)
    return None if scalar == "null" else value


def _normalize_flag(argument: str) -> str:
    """Convert `--max_length` to `--max-length`, leaving values unchanged."""
    if not argument.startswith("--"):
        return argument
    flag, separator, value = argument.partition("=")
    return flag.replace("_", "-") + separator + value


def _run_command(arguments: Sequence[str]) -> None:
    arguments = [_normalize_flag(argument) for argument in arguments]
    namespace, unknown_arguments = _build_parser().parse_known_args(arguments or ["--help"])
    values = vars(namespace)
    command, positionals = values.pop("command"), values.pop("positionals", [])
    if unknown_arguments:
        flag = unknown_arguments[0].partition("=")[0]
        closest_key = recipe.find_closest_key(flag.lstrip("-").replace("-", "_"))
        hint = "`--help` lists them."
        if closest_key and command in _RECIPE_COMMANDS:
            hint = f"Did you mean {_format_flag(closest_key)!r}?"
        raise UserError(f"There is no setting {flag!r}. {hint}")
    keys = {key: _parse_value(key, value) for key, value in values.items()}
    if command in _RECIPE_COMMANDS:
        positionals = [positionals or None]
    api_function = getattr(api, "evaluate" if command == "eval" else command)
    api_function(*positionals, **keys)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The data may contain characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    is_training = "train" in arguments[:1]
    try:
        _run_command(arguments)
    except (UserError, TrainingError) as error:
        terminal.stderr_console.print(
            terminal.escape_control_characters(f"error: {error}"), style="red"
        )
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as error:
        message = "Interrupted."
        if is_training:
            message += " The same command resumes the run."
        terminal.print_warning(message)
        return 128 + (error.args[0] if error.args else signal.SIGINT)
    except BrokenPipeError:  # For example, after `| head`.
        _discard_unwritable_output()
    finally:
        if is_training:
            _discard_unwritable_output()
    return 0


def _discard_unwritable_output() -> None:
    """Python flushes once more at exit, and a failure there would change the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

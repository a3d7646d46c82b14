"""The report: one HTML page, for one run or several, that needs no network."""

import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from burnish.recipe import Recipe, flatten_keys
from burnish.reporting import plots
from burnish.reporting.curves import MetricsHistory, build_history
from burnish.run.diagnosis import diagnose_run
from burnish.run.directory import Run
from burnish.utils.files import write_text
from burnish.utils.terminal import escape_control_characters, format_count, format_duration


@dataclass(frozen=True)
class _RunSummary:
    """The template's data for one run."""

    history: MetricsHistory
    recipe: Recipe
    is_finished: bool
    problems: list[str]
    dataset: dict[str, Any]
    answers: list[dict[str, Any]]
    highest_loss_rows: list[dict[str, Any]]


def is_report(path: Path) -> bool:
    """Whether `path` is a file that starts with a Burnish report's HTML head."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(2**16).decode(errors="replace")
    return bool(re.search(r"(?s)script-src 'nonce-.*? · Burnish</title>", head))


def write_report(runs: Sequence[Run], output_path: Path) -> None:
    write_text(output_path, render_report(runs))


def render_report(runs: Sequence[Run]) -> str:
    """Return the HTML page. A directory that occurs twice in `runs` is shown once."""
    directories = {Path(run.path).resolve(): run for run in runs}
    summaries = {
        _get_display_name(directory, [*directories]): _read_run_summary(run)
        for directory, run in directories.items()
    }
    histories = {name: summary.history for name, summary in summaries.items()}
    return _load_template().render(
        runs=summaries,
        headlines={name: _format_headline_metrics(summary) for name, summary in summaries.items()},
        differences=_find_setting_differences([summary.recipe for summary in summaries.values()]),
        metric_plots=plots.create_metric_plots(histories),
        plotly=Markup(files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")),
        nonce=secrets.token_hex(16),
    )


def _read_run_summary(run: Run) -> _RunSummary:
    def read_note(name: str) -> Any:
        try:
            return json.loads(Path(run.path, "notes", f"{name}.json").read_bytes())
        except FileNotFoundError:
            return None

    metrics = run.metrics
    return _RunSummary(
        history=build_history(metrics),
        problems=diagnose_run(run, metrics),
        recipe=run.recipe,
        is_finished=run.finished,
        dataset=read_note("data") or {},
        answers=read_note("answers") or [],
        highest_loss_rows=read_note("hardest") or [],
    )


def _get_display_name(directory: Path, directories: Sequence[Path]) -> str:
    """Return the shortest suffix of `directory` that is unique among `directories`."""
    for depth in range(1, len(directory.parts)):
        if (
            sum(candidate.parts[-depth:] == directory.parts[-depth:] for candidate in directories)
            == 1
        ):
            return "/".join(directory.parts[-depth:])
    return str(directory)


def _format_headline_metrics(summary: _RunSummary) -> dict[str, str]:
    history, total_steps = summary.history, summary.recipe.steps
    steps_text = f"{history.step:,}"
    if total_steps and total_steps != history.step:
        steps_text += f" of {total_steps:,}"
    memory = history.curves["memory_gb"]
    return {
        "Steps": steps_text,
        "Smoothed loss": _format_number(history.curves["loss"].smooth().last_value),
        "Evaluation loss": _format_number(history.eval_loss),
        "Reward accuracy": _format_reward_metric(history, "reward_accuracy"),
        "Reward margin": _format_reward_metric(history, "reward_margin"),
        "Tokens": f"{history.token_count:,}",
        "Tokens per second": f"{history.tokens_per_second:,.0f}"
        if history.tokens_per_second
        else "",
        "Time": format_duration(history.seconds) if history.seconds else "",
        "Peak memory": f"{memory.values.max():.1f} GB" if memory else "",
    }


def _format_reward_metric(history: MetricsHistory, key: str) -> str:
    """The latest evaluation's value, or else the smoothed value in training."""
    if (value := history.curves[f"eval_{key}"].last_value) is not None:
        return f"{value:.3f} in evaluation"
    value = history.curves[key].smooth().last_value
    return "" if value is None else f"{value:.3f}"


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:#.4g}".rstrip(".") if math.isfinite(value) else "not finite"


def _find_setting_differences(recipes: Sequence[Recipe]) -> dict[str, list[str]]:
    """Return each run's value of each differing setting but `out`, which the run names show."""
    settings = [flatten_keys(recipe.to_dict()) for recipe in recipes]
    rows = {key: [flat[key] for flat in settings] for key in settings[0] if key != "out"}
    return {
        key: [_format_setting(value) for value in values]
        for key, values in rows.items()
        if any(value != values[0] for value in values)
    }


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_format_setting, value))
    if isinstance(value, Mapping) and "path" in value:  # A data source.
        options = [
            f"{key}: {_format_setting(item)}" for key, item in value.items() if key != "path"
        ]
        return ", ".join([value["path"], *options])
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value)


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {
        "format_count": format_count,
        "format_number": _format_number,
        "get_line_style": plots.get_line_style,
        "create_length_histogram": plots.create_length_histogram,
    }
    source = files("burnish.reporting").joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(source, helpers)

"""The report's plots, as JSON data for plotly.js.

plotly's Python classes are not used: the page needs only the script that is packaged with them.
"""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.reporting.curves import BUCKET_COUNT, Curve, MetricsHistory
from burnish.utils.terminal import escape_control_characters

# Each is legible on both white and black backgrounds.
_COLORS = ["#2f7ed8", "#e07b1a", "#1a9c78", "#b45fc9", "#d1495b", "#8c8431", "#7b8794"]
_DASHES = ["solid", "dash", "dot"]
_MAX_MARKER_COUNT = 40  # Curves with up to this many points also get markers.


@dataclass(frozen=True)
class _MetricSpec:
    key: str
    title: str
    number_format: str  # In d3's notation.
    is_noisy: bool = False
    is_zero_based: bool = False
    is_linear: bool = False  # It can be 0 or negative, which a log scale cannot show.


_METRIC_SPECS = [
    _MetricSpec("loss", "Loss", ".4~g", is_noisy=True),
    _MetricSpec("eval_loss", "Evaluation loss", ".4~g"),
    _MetricSpec("reward_accuracy", "Reward accuracy", ".3f", is_noisy=True, is_linear=True),
    _MetricSpec("eval_reward_accuracy", "Evaluation reward accuracy", ".3f"),
    _MetricSpec("reward_margin", "Reward margin", ".3f", is_noisy=True, is_linear=True),
    _MetricSpec("eval_reward_margin", "Evaluation reward margin", ".3f"),
    _MetricSpec("lr", "Learning rate", ".3~e", is_zero_based=True),
    _MetricSpec("grad_norm", "Gradient norm", ".4~g", is_noisy=True, is_zero_based=True),
    _MetricSpec(
        "tokens_per_second", "Tokens per second", ",.0f", is_noisy=True, is_zero_based=True
    ),
    _MetricSpec("memory_gb", "Memory, GB", ".2f", is_zero_based=True),
]


def get_line_style(run_index: int) -> dict[str, str]:
    cycle, color_index = divmod(run_index, len(_COLORS))
    return {"color": _COLORS[color_index], "dash": _DASHES[cycle % len(_DASHES)]}


def create_metric_plots(histories: Mapping[str, MetricsHistory]) -> list[dict[str, Any]]:
    """Create a plot of all runs for each metric that at least one of them logged."""
    plots = [_create_metric_plot(metric, histories) for metric in _METRIC_SPECS]
    return [plot for plot in plots if plot["traces"]]


def _create_metric_plot(
    metric: _MetricSpec, histories: Mapping[str, MetricsHistory]
) -> dict[str, Any]:
    last_step = max(1, *(history.step for history in histories.values()))
    raw_traces, traces, is_log_scale = [], [], False
    for run_index, (name, history) in enumerate(histories.items()):
        # plotly.js reads a few HTML tags in names, and decodes these entities.
        run_fields = {
            "meta": run_index,
            "name": html.escape(escape_control_characters(name), quote=False),
        }
        if curve := history.curves[metric.key]:
            # On a linear scale, a spike this high would flatten the rest.
            has_spike = 0 < 30 * np.median(curve.values) < curve.values.max()
            if metric.is_noisy and has_spike and not metric.is_linear:
                is_log_scale = True
            value_template = f"%{{y:{metric.number_format}}}"
            if metric.is_noisy:
                raw = _create_line_trace(curve.downsample(), run_index, value_template, width=1)
                raw_traces.append(run_fields | raw | {"opacity": 0.4})
                smoothed = _create_line_trace(
                    curve.smooth(), run_index, f"{value_template} smoothed"
                )
                traces.append(run_fields | smoothed | {"mode": "lines"})
            else:
                line = _create_line_trace(curve.downsample(), run_index, value_template)
                traces.append(run_fields | line)
        if metric.key in ("loss", "grad_norm") and len(steps := history.skipped_steps):
            markers = _create_marker_trace(steps, last_step, run_index, "Step %{x:,} was skipped")
            traces.append(run_fields | markers)
        if metric.key == "eval_loss" and len(steps := history.failed_eval_steps):
            markers = _create_marker_trace(steps, last_step, run_index, "Not finite at step %{x:,}")
            traces.append(run_fields | markers)
    x_axis: dict[str, Any] = {
        "title": {"text": "step"},
        "range": [-0.02 * last_step, 1.02 * last_step],
    }
    if last_step < 8:
        x_axis["dtick"] = 1
    return {
        "title": metric.title,
        "traces": raw_traces + traces,
        "x": x_axis,
        "y": {
            "type": "log" if is_log_scale else "linear",
            "rangemode": "tozero" if metric.is_zero_based else "normal",
        },
    }


def _create_line_trace(
    curve: Curve, run_index: int, value_template: str, width: int = 2
) -> dict[str, Any]:
    return {
        "x": curve.steps.tolist(),
        "y": [float(f"{value:.6g}") for value in curve.values.tolist()],
        "mode": "lines+markers" if len(curve) <= _MAX_MARKER_COUNT else "lines",
        "line": {"width": width, **get_line_style(run_index)},
        "marker": {"size": 5},
        "hovertemplate": value_template + " at step %{x:,}",
    }


def _create_marker_trace(
    steps: np.ndarray, last_step: int, run_index: int, hover_template: str
) -> dict[str, Any]:
    """Markers at `steps` above the plot, in one row per run. Overlapping markers are merged."""
    _, indices = np.unique(steps * 2 * BUCKET_COUNT // last_step, return_index=True)
    return {
        "x": steps[indices].tolist(),
        "y": [run_index] * len(indices),
        "yaxis": "y2",
        "mode": "markers",
        "marker": {"symbol": "x", "size": 8, "color": get_line_style(run_index)["color"]},
        "cliponaxis": False,
        "hovertemplate": hover_template,
    }


def create_length_histogram(
    start: int, width: int, counts: list[int], run_index: int
) -> dict[str, Any]:
    """`counts` has one entry per bin of `width` lengths. The first bin begins at `start`."""
    bin_starts = [start + width * index for index in range(len(counts))]
    labels = [
        f"{bin_start:,} to {bin_start + width - 1:,}" if width > 1 else f"{bin_start:,}"
        for bin_start in bin_starts
    ]
    bars = {
        "type": "bar",
        "name": "",
        "x": [bin_start + (width - 1) / 2 for bin_start in bin_starts],
        "y": counts,
        "width": 0.9 * width,
        "marker": {"color": get_line_style(run_index)["color"]},
        "customdata": labels,
        "hovertemplate": "%{y:,} of %{customdata} tokens",
    }
    return {
        "title": "Examples by length",
        "traces": [bars],
        "x": {"title": {"text": "tokens"}},
        "y": {"type": "linear"},
    }

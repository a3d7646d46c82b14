"""The HTML report, rendered from run directories that the tests write without training."""

import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from burnish.recipe import load_recipe
from burnish.reporting.report import render_report
from burnish.run.directory import Run
from burnish.utils.errors import UserError

MARKUP = "<script>document.title = 'ran'</script><img src=x.png><b>&amp;"


def create_step_records(step_count, first_step=1, seed=0):
    """Return metric records for steps of 1,000 tokens and 0.5 s, after a 30 s startup."""
    generator = random.Random(seed)
    return [
        {
            "step": first_step + index,
            "loss": 1 + 2 * math.exp(-5 * index / step_count) + generator.gauss(0, 0.1),
            "lr": 2e-4 * (1 - index / step_count),
            "grad_norm": generator.lognormvariate(0, 0.2),
            "tokens": 1000,
            "trained_tokens": 400,
            "memory_gb": 1.5,
            "seconds": 30 + index / 2,
        }
        for index in range(step_count)
    ]


def create_run(path, records, notes=None, is_finished=False, **settings):
    run = Run(Path(path))
    (run.path / "notes").mkdir(parents=True)
    recipe = load_recipe({"model": "base", "data": "rows.jsonl", "out": str(path)} | settings)
    (run.path / "recipe.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    (run.path / "metrics.jsonl").write_text(
        "".join(json.dumps(record) + "\n" for record in records)
    )
    for name, note in (notes or {}).items():
        (run.path / "notes" / f"{name}.json").write_text(json.dumps(note))
    if is_finished:
        (run.path / "model").mkdir()
        run.update_state(format=2, digests={}, finished=True)
    return run


def create_notes(text):
    """Return notes with `text` in each of their 12 text fields."""
    row = {"place": text, "pieces": [[text, False], [text, True]]}
    lengths = {"start": 10, "width": 5, "counts": [3, 7, 1]}
    return {
        "data": {"summary": {text: text}, "lengths": lengths, "example": row},
        "answers": [dict.fromkeys(["prompt", "reference", "before", "after"], text)],
        "hardest": [row | {"loss": 7.25}],
    }


class ParsedReport(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.texts, self.plots, self.tags, self.element_type = [], {}, [], None
        self.feed(source.encode().decode())

    def handle_starttag(self, tag, attrs):
        self.element_type = dict(attrs).get("type", tag)
        self.tags.append(tag)

    def handle_data(self, data):
        if not data.strip():
            return
        if self.element_type == "application/json":
            plot = json.loads(data, parse_constant=pytest.fail)
            self.plots[plot["title"]] = plot
        elif self.element_type not in ("script", "style"):
            self.texts.append(data.strip())

    def get_texts_after(self, label, count=1):
        return self.texts[self.texts.index(label) + 1 :][:count]


def test_header_shows_status_and_totals():
    records = [*create_step_records(10), {"step": 10, "eval_loss": 1.25, "seconds": 65}]
    page = ParsedReport(render_report([create_run("done", records, is_finished=True, steps=10)]))
    assert page.get_texts_after("done") == ["Finished"]
    expected = {"Steps": "10", "Evaluation loss": "1.250", "Tokens": "10,000", "Time": "0:01:05"}
    assert {label: page.get_texts_after(label)[0] for label in expected} == expected
    assert len(page.plots) == 6


@pytest.mark.parametrize("step_count", [0, 1, 2])
@pytest.mark.filterwarnings("error")
def test_unfinished_run_renders_without_notes_or_memory_metrics(step_count):
    records = [
        {key: value for key, value in record.items() if key != "memory_gb"}
        for record in create_step_records(step_count)
    ]
    page = ParsedReport(render_report([create_run("young", records, steps=50)]))
    assert page.get_texts_after("young") == ["Not finished"]
    assert page.get_texts_after("Steps") == [f"{step_count} of 50"]
    assert ("Loss" in page.plots, "Tokens per second" in page.plots) == (
        step_count > 0,
        step_count > 1,
    )
    assert "Memory, GB" not in page.plots


def test_missing_run_directory_is_rejected():
    with pytest.raises(UserError, match="not a run directory"):
        render_report([Run(Path("nowhere"))])


def test_throughput_excludes_evaluation_and_restart_time():
    records = create_step_records(20)
    for record in records[10:]:
        record["seconds"] += 100
    records.insert(10, {"step": 10, "eval_loss": 1, "seconds": records[9]["seconds"] + 100})
    page = ParsedReport(
        render_report([create_run("resumed", records + create_step_records(10, first_step=21))])
    )
    raw_trace, _ = page.plots["Tokens per second"]["traces"]
    assert raw_trace["x"] == [step for step in range(2, 31) if step != 21]
    assert set(raw_trace["y"]) == {2000}
    assert page.get_texts_after("Tokens per second") == ["2,000"]
    assert page.get_texts_after("Time") == ["0:02:54"]


def test_downsampling_keeps_outliers_and_skipped_steps():
    records = create_step_records(20_000)
    records[7776]["loss"], records[12_344]["loss"] = 1e30, 0.001
    records[4320] |= {"loss": None, "grad_norm": None, "skipped": True}
    page = ParsedReport(render_report([create_run("long", records)]))
    raw_trace, smoothed_trace, skipped_trace = page.plots["Loss"]["traces"]
    points = dict(zip(raw_trace["x"], raw_trace["y"], strict=True))
    assert len(points) <= 1002 and {1, 20_000} <= points.keys()
    assert (points[7777], points[12_345]) == (1e30, 0.001)
    assert smoothed_trace["y"][-1] == pytest.approx(1.014, abs=0.02)
    assert page.plots["Loss"]["y"]["type"] == "log"
    assert skipped_trace["x"] == [4321]
    assert any(text.startswith("1 step skipped") for text in page.texts)


def test_non_finite_losses_are_rendered():
    records = [
        record | {"loss": None, "grad_norm": None, "skipped": True}
        for record in create_step_records(5)
    ]
    records.insert(1, {"step": 1, "eval_loss": 2, "seconds": 30.1})
    records.append({"step": 5, "eval_loss": None, "seconds": 40})
    page = ParsedReport(render_report([create_run("broken", records)]))
    assert [trace["x"] for trace in page.plots["Loss"]["traces"]] == [[1, 2, 3, 4, 5]]
    assert [trace["x"] for trace in page.plots["Evaluation loss"]["traces"]] == [[1], [5]]
    assert page.get_texts_after("Evaluation loss") == ["not finite"]


def test_multiple_runs_show_differing_settings():
    runs = [
        create_run("a/run", create_step_records(5), lr=0.1),
        create_run("b/run", create_step_records(9), lr=0.2, lora={"rank": 4}),
        create_run("b/other", [], lr=0.1, data={"path": "more.csv", "split": "[:9]"}),
    ]
    page = ParsedReport(render_report([*runs, Run(Path("b/../a/run"))]))
    assert [trace["name"] for trace in page.plots["Learning rate"]["traces"]] == ["a/run", "b/run"]
    assert page.get_texts_after("Settings that differ", 16) == [
        *["a/run", "b/run", "other"],
        *["data", "rows.jsonl", "rows.jsonl", "more.csv, split: [:9]"],
        *["lr", "0.1", "0.2", "0.1"],
        *["lora.rank", "16", "4", "16"],
        "Training",
    ]


def test_user_text_is_escaped():
    baseline_page = ParsedReport(
        render_report([create_run("plain", create_step_records(3), create_notes("plain"))])
    )
    notes = create_notes(MARKUP + "\ud800\0\x1b")
    page = ParsedReport(
        render_report(
            [create_run("<i>\x1b", create_step_records(3), notes, model=MARKUP, system=MARKUP)]
        )
    )
    assert page.texts.count(MARKUP + r"\ud800\x00\x1b") == 12
    assert r"<i>\x1b" in page.texts
    assert page.tags == baseline_page.tags


def test_report_does_not_import_torch():
    create_run("run", create_step_records(3))
    code = (
        "import sys; from burnish.reporting.report import Run, render_report; "
        "render_report([Run('run')]); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


PROBE_SCRIPT = """
const lossPlot = document.querySelector(".plot");
const countElements = selector => lossPlot.querySelectorAll(selector).length;
const result = {lines: [...document.querySelectorAll(".plot")].map(
  plot => [...plot.querySelectorAll(".js-line")].filter(line => line.getTotalLength() > 50).length
)};
Plotly.Fx.hover(lossPlot, [{curveNumber: 0, pointNumber: 3}]);
result.hover = lossPlot.querySelector(".hovertext .name").textContent;
result.skipMarkers = countElements(".xy2 .point");
document.querySelector(".legend input").click();
result.remainingLines = countElements(".js-line");
document.querySelector("details").open = true;
setTimeout(() => {
  result.bars = document.querySelectorAll(".bars .point").length;
  result.requests = blockedUris.concat(performance.getEntriesByType("resource"));
  result.trained = document.querySelector(".text mark").textContent;
  result.title = document.title;
  document.documentElement.textContent = JSON.stringify(result);
}, 500);
"""
CSP_LISTENER_SCRIPT = """
const blockedUris = [];
document.addEventListener("securitypolicyviolation", event => blockedUris.push(event.blockedURI));
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_renders_in_chromium_without_network_requests(tmp_path):
    run_name = "<b>x&amp;%{y}<a href='y'>"
    records = create_step_records(50)
    records[20] |= {"grad_norm": None, "skipped": True}
    html = render_report(
        [
            create_run(run_name, records, create_notes(MARKUP)),
            create_run("other", create_step_records(60, seed=1)),
        ]
    )
    script_tag = re.search(r"<script nonce=\S+?>", html)[0]
    html = html.replace("<title>", f"{script_tag}{CSP_LISTENER_SCRIPT}</script><title>", 1)
    Path("page.html").write_text(f"{html}{script_tag}{PROBE_SCRIPT}</script>", encoding="utf-8")
    flags = [
        *["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"],
        *["--disable-background-networking", "--disable-component-update"],
        *["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"],
        *["--virtual-time-budget=5000", "--dump-dom", (tmp_path / "page.html").as_uri()],
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.insert(0, "--no-sandbox")
    dom = subprocess.run(["chromium", *flags], capture_output=True, check=True, timeout=120).stdout
    assert json.loads(ParsedReport(dom.decode()).texts[0]) == {
        "lines": [4, 2, 4, 4, 2, 0],
        "hover": run_name,
        "skipMarkers": 1,
        "remainingLines": 2,
        "bars": 3,
        "requests": [],
        "trained": MARKUP,
        "title": f"{run_name}, other · Burnish",
    }

"""Put ranked runs into tables and sentences, for both the terminal and the page of `runs`."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import TYPE_CHECKING

from cachepipe.results.wording import METRIC_LABELS, number_text

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.comparing import RankedRun, RunGroup


def metric_label(metric: str) -> str:
    return METRIC_LABELS.get(metric, metric.replace("_", " ").replace("answers.", "answer "))


def title(group: RunGroup) -> str:
    if not group.metric:
        return "Runs without a held-out evaluation"
    direction = "higher" if group.higher_is_better else "lower"
    return f"Runs of {group.runs[0].command}, by held-out {metric_label(group.metric)} ({direction} is better)"


def note(group: RunGroup) -> str:
    """Say why a group is not ranked together with the first."""
    if not group.differs_in:
        return ""
    cure = " --metric ranks them together." if set(group.differs_in) <= {"metric", "loss"} else ""
    return f"Not comparable with the first group: the runs differ in their {', '.join(group.differs_in)}.{cure}"


def run_lines(group: RunGroup) -> list[list[str]]:
    """Return a header and a line for each run, with a column for each setting that differs."""
    rows = [_cells(run, group.metric) for run in group.runs]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _cells(run: RankedRun, metric: str | None) -> dict[str, str]:
    cells = {"run": f"{run.rank}. {run.name}" if run.rank else run.name, "status": run.status}
    if metric and run.score is not None:
        so_far = "" if run.status == "finished" else " so far"
        cells |= {
            metric_label(metric): number_text(run.score),
            "at step": f"{run.score_step:,} of {run.steps:,}{so_far}",
        }
        cells["last"] = number_text(run.curve[-1].value)
    time = f"{run.seconds:.1f} s" if run.seconds < 60 else str(timedelta(seconds=round(run.seconds)))
    cells |= {"tokens": f"{run.tokens:,}", "time": time}
    return cells | {key: _setting_text(value) for key, value in run.settings.items()}


def _setting_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_setting_text, value)) or "-"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

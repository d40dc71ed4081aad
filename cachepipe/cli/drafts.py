"""Format what `draft` and `eval` say about drafts for a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cachepipe.cli.tables import columns, table
from cachepipe.cli.terminal import SHOWN_GROUPS, describe_run
from cachepipe.report import comparison, drafts
from cachepipe.runtime.logs import printable

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.models import Comparison, EvalResult
    from cachepipe.results.training import DraftResult


def describe_draft(result: DraftResult) -> str:
    parts = [describe_run(result)]
    if payoff := result.payoff:
        parts += [columns(drafts.payoff_lines(payoff)), "\n".join(drafts.run_notes(result))]
        parts.append(drafts.payoff_verdict(payoff))
    if result.serve:
        parts.append("\n  ".join(["Serve it with one of:", *map(printable, result.serve.values())]))
    return "\n\n".join(parts)


def describe_draft_evaluation(result: EvalResult | Comparison) -> str:
    rows = {
        f"draft {letter}".strip(): f"{each.student} ({drafts.facts_text(each.draft)})"
        for letter, each in comparison.students_of(result).items()
        if each.draft
    }
    parts = [
        table(rows | {"cache": result.cache, "measured on": comparison.measured_on(result), "report": result.report}),
        f"Accepted length:\n{columns(drafts.length_lines(result))}",
    ]
    if speedups := drafts.speedup_lines(result):
        parts.append(f"Estimated speed-up:\n{columns(speedups)}")
    if groups := drafts.draft_group_lines(result, SHOWN_GROUPS):
        parts.append(f"{groups[0]}:\n{columns(groups[1])}")
    notes = [comparison.error_note(result), *drafts.eval_notes(result)]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes), "\n".join(drafts.draft_verdicts(result))]))

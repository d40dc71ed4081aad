"""The page of `eval --html`: the students' answers and their per-token metrics, side by side."""

from pathlib import Path

from markupsafe import Markup

from cachepipe.cache.sharing import without_folders
from cachepipe.report import drafts
from cachepipe.report.answers import answer_tables, disagreement_sections
from cachepipe.report.comparison import (
    PAGE_GROUPS,
    answers_of,
    error_note,
    group_lines,
    is_about_drafts,
    measured_on,
    metric_lines,
    students_of,
    verdicts,
)
from cachepipe.report.page import columns, page, table, tag
from cachepipe.report.worst import worst_sections
from cachepipe.results.models import Comparison, EvalResult
from cachepipe.results.wording import METRIC_LABELS, PER_TOKEN_NOTE
from cachepipe.runtime.durable import replace_text


def with_eval_page(result: EvalResult | Comparison, path: Path) -> EvalResult | Comparison:
    """Write an evaluation's page, and return the result with the page's path as its `report`."""
    students, answers = students_of(result), answers_of(result)
    facts = {}
    for letter, each in students.items():
        kind, details = ("draft", f" ({drafts.facts_text(each.draft)})") if each.draft else ("student", "")
        facts[f"{kind} {letter}".strip()] = without_folders(each.student) + details
    if result.cache:
        facts |= {"cache": without_folders(result.cache), "measured on": measured_on(result)}
    parts = [table(facts)]
    if answers:
        parts += [tag("h2", "Answers"), *answer_tables(answers)]
    if result.cache:
        parts += _draft_tables(result) if is_about_drafts(result) else _per_token_tables(result)
    for name, own in reversed(answers.items()):  # the first student is usually the baseline
        parts += disagreement_sections(name, own)
    for letter, student in students.items():
        if (documents := student.worst_documents) and student.ranked_by:
            parts += [tag("h2", f"The worst documents{letter and f' for {letter}'}")]
            parts += worst_sections(documents, METRIC_LABELS[student.ranked_by])
    title = result.cache.rpartition("/")[2] if result.cache else ", ".join(next(iter(answers.values())).sources)
    replace_text(path, page("evaluation", title, parts))
    return result.model_copy(update={"report": str(path.resolve())})


def _draft_tables(result: EvalResult | Comparison) -> list[Markup]:
    parts = [tag("p", tag("strong", sentence)) for sentence in drafts.draft_verdicts(result)]
    parts += [tag("p", note, class_="note") for note in (*drafts.eval_notes(result), error_note(result))]
    parts += [tag("h2", "Accepted length"), columns(drafts.length_lines(result))]
    if speedups := drafts.speedup_lines(result):
        parts += [tag("h2", "Estimated speed-up"), columns(speedups)]
    if groups := drafts.draft_group_lines(result, PAGE_GROUPS):
        parts += [tag("h2", groups[0]), columns(groups[1])]
    return parts


def _per_token_tables(result: EvalResult | Comparison) -> list[Markup]:
    parts = [
        tag("h2", "Per-token metrics"),
        *(tag("p", tag("strong", sentence)) for sentence in verdicts(result)),
        columns(metric_lines(result)),
        tag("p", f"{error_note(result)} {PER_TOKEN_NOTE}", class_="note"),
    ]
    if groups := group_lines(result, PAGE_GROUPS):
        title, lines = groups
        parts += [tag("h2", title), columns(lines)]
    return parts

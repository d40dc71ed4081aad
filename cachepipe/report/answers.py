"""Put judged answers into tables and sentences, for the terminal and the pages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from markupsafe import Markup

from cachepipe.report.page import columns, pictures, tag
from cachepipe.results.wording import answer_lines, answers_note, verdict_text

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.answers import Answers, Disagreement


def answer_verdicts(students: Mapping[str, Answers]) -> list[str]:
    """Say how each student compares with the first and with the teacher. `students` maps names to their answers."""
    first = next(iter(students))
    pairs = [(name, first, each.against_first) for name, each in students.items()]
    pairs += [(name, "the teacher", each.against_teacher) for name, each in students.items()]
    return [verdict_text(verdict, name, other) for name, other, verdict in pairs if verdict]


def answer_tables(students: Mapping[str, Answers]) -> list[Markup]:
    """Render the verdicts, and a table with a column for the teacher and for each named student."""
    return [
        *(tag("p", tag("strong", sentence)) for sentence in answer_verdicts(students)),
        columns(answer_lines(students)),
        tag("p", answers_note(list(students.values())[-1]), class_="note"),
    ]


def disagreement_sections(name: str, answers: Answers) -> list[Markup]:
    """Render a student's listed disagreements: each prompt, and under it the answers side by side."""
    if not answers.disagreements:
        return []
    sections = (part for each in answers.disagreements for part in _disagreement(name, each))
    return [tag("h2", f"Where {name} disagrees or is wrong"), *sections]


def _disagreement(name: str, item: Disagreement) -> list[Markup]:
    answers = [
        ("gold", item.gold, None),
        ("the teacher", item.teacher, item.teacher_right),
        (name if item.finished else f"{name}, which did not stop", item.reply, item.right),
    ]
    cells = (
        tag("div", tag("h3", title, _mark(right)), tag("div", text, class_="text"))
        for title, text, right in answers
        if text is not None
    )
    prompt = tag("div", item.prompt, class_="text unlearned")
    return [tag("h3", item.source), *pictures(item.images), prompt, tag("div", *cells, class_="grid")]


def _mark(right: bool | None) -> Markup:
    if right is None:
        return Markup()
    return tag("span", " (right)" if right else " (wrong)", class_="good" if right else "bad")

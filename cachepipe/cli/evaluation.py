"""The command that measures students."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cachepipe.cli.options import Outcome, setting, table, typed_keys, with_recipe
from cachepipe.cli.runs import micro_batch_flag
from cachepipe.cli.students import as_typed
from cachepipe.logs import printable
from cachepipe.report.comparison import Lines, error_note, figure_lines, group_lines, measured_on, students_of, verdicts

if TYPE_CHECKING:
    from cachepipe.config.recipe import Recipe
    from cachepipe.student.breakdown import GroupBy
    from cachepipe.student.evaluate import EvalSplit

log = logging.getLogger(__name__)
_TERMINAL_GROUPS = 20


def _further_students(context: click.Context, _: click.Parameter, students: tuple[str, ...]) -> tuple[str, ...]:
    """Let the first `--student` set `student.model`, as a `setting` would, and return the others."""
    context.params["student__model"] = students[0] if students else None
    return students[1:]


@click.command("eval")
@click.option("--manifest", "manifests", multiple=True, metavar="MANIFEST", help="A cache's manifest, folder or URL.")
@click.option(
    "--student",
    "further_students",
    multiple=True,
    callback=_further_students,
    metavar="MODEL",
    help="A Hub id or a folder: a model, an adapter or a quantised export. Repeat it to compare others with the first.",
)
@click.option("--teacher", metavar="MODEL", help="Run this teacher too, and measure against its whole distribution.")
@click.option("--split", type=click.Choice(["eval", "train", "all"]), default="eval", show_default=True)
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Stop at this many loss tokens.")
@click.option("--by", type=click.Choice(["source", "document"]), help="Also give the figures of each, the worst first.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write a self-contained page, which also shows the worst documents token by token.",
)
@setting("--temperature", "loss.temperature", "The temperature of the divergences. [the cache's]", type=float)
@micro_batch_flag
@with_recipe
def evaluate(
    recipe: "Recipe",
    manifests: tuple[str, ...],
    further_students: tuple[str, ...],
    teacher: str | None,
    split: "EvalSplit",
    max_tokens: int | None,
    by: "GroupBy | None",
    html: Path | None,
) -> Outcome:
    """Measure students against a cache, in nats for each loss token, and say which is better and where.

    \b
    Examples:
      cachepipe eval --manifest caches/chats --student runs/chats/final
      cachepipe eval --manifest caches/chats --student runs/a/final --student runs/b/final --by source --html eval.html
      cachepipe eval --manifest caches/chats --student runs/chats/final --teacher HuggingFaceTB/SmolLM2-360M-Instruct
    """
    from cachepipe.report.eval_page import PAGE_GROUPS, prepare_page, write_eval_page
    from cachepipe.student.evaluate import evaluate_students
    from cachepipe.training.worst import SHOWN_DOCUMENTS

    if teacher:
        recipe = recipe.updated({"teacher": {"model": teacher}})
    elif keys := typed_keys("teacher"):
        log.warning("teacher.%s has no effect on `cachepipe eval` without --teacher.", keys[0])
    if html:
        prepare_page(html)
    result = evaluate_students(
        as_typed(recipe),
        manifests,
        [recipe.student.model or "", *further_students] if further_students else (),
        split=split,
        live_teacher=bool(teacher),
        max_tokens=max_tokens,
        by=by or ("source" if html else None),
        most_groups=None if click.get_current_context().params["as_json"] else PAGE_GROUPS,
        worst_documents=SHOWN_DOCUMENTS if html else 0,
    )
    if html:
        result["report"] = write_eval_page(result, html)
    return Outcome(result, describe_evaluation(result))


def describe_evaluation(result: dict[str, Any]) -> str:
    """Format what `evaluate_students` returns for a terminal."""
    students = students_of(result)
    rows: dict[str, object] = {f"student {letter}".strip(): each["student"] for letter, each in students.items()}
    rows |= {"cache": result["cache"]}
    figures, several = figure_lines(result), len(students) > 1
    if not several:
        rows |= {label: " ".join(cells).strip() for label, *cells in figures[1:]}
    parts = [table(rows | {"measured on": measured_on(result), "report": result.get("report")})]
    parts += [_columns(figures)] if several else []
    if "groups" in next(iter(students.values())):
        title, lines = group_lines(result, _TERMINAL_GROUPS)
        parts.append(f"{title}:\n{_columns(lines)}")
    return "\n\n".join([*parts, "\n".join([error_note(result), *verdicts(result)])])


def _columns(lines: Lines) -> str:
    """Align a table's cells. A name from the user's data stays on its line."""
    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)

"""The command that measures students."""

import logging
from typing import TYPE_CHECKING

import click

from cachepipe.cli.options import Outcome, setting, table, typed_keys, with_recipe
from cachepipe.cli.runs import micro_batch_flag
from cachepipe.cli.students import as_typed
from cachepipe.report.wording import METRIC_LABELS, metric_text

if TYPE_CHECKING:
    from cachepipe.config.recipe import Recipe
    from cachepipe.student.evaluate import EvalSplit

log = logging.getLogger(__name__)


@click.command("eval")
@click.option("--manifest", "manifests", multiple=True, metavar="MANIFEST", help="A cache's manifest, folder or URL.")
@setting(
    "--student", "student.model", "A Hub id or a folder: a model, an adapter or a quantised export.", metavar="MODEL"
)
@click.option("--teacher", metavar="MODEL", help="Run this teacher too, and measure against its whole distribution.")
@click.option("--split", type=click.Choice(["eval", "train", "all"]), default="eval", show_default=True)
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Stop at this many loss tokens.")
@setting("--temperature", "loss.temperature", "The temperature of the divergences. [the cache's]", type=float)
@micro_batch_flag
@with_recipe
def evaluate(
    recipe: "Recipe", manifests: tuple[str, ...], teacher: str | None, split: "EvalSplit", max_tokens: int | None
) -> Outcome:
    """Measure a student against a cache, in nats for each loss token.

    \b
    Examples:
      cachepipe eval --manifest caches/chats --student runs/chats/final
      cachepipe eval --manifest caches/chats --student runs/chats/final --teacher HuggingFaceTB/SmolLM2-360M-Instruct
    """
    from cachepipe.student.evaluate import evaluate_student

    if teacher:
        recipe = recipe.model_copy(update={"teacher": recipe.teacher.model_copy(update={"model": teacher})})
    elif keys := typed_keys("teacher"):
        log.warning("teacher.%s has no effect on `cachepipe eval` without --teacher.", keys[0])
    result = evaluate_student(
        as_typed(recipe), manifests, split=split, live_teacher=bool(teacher), max_tokens=max_tokens
    )
    rows: dict[str, object] = {"student": result["student"], "cache": result["cache"]}
    rows |= {label: metric_text(result, name) for name, label in METRIC_LABELS.items()}
    if result.get("from_cache"):
        rows["forward KL from the cache"] = metric_text(result["from_cache"], "forward_kl")
    against = "the live teacher" if teacher else "the cache"
    rows["measured on"] = f"{result['loss_tokens']:,} loss tokens (--split {split}), against {against}"
    return Outcome(result, table(rows))

"""`eval --generate`: each student answers the prompts, and its answers are judged. One model is loaded at a time."""

import gc
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from cachepipe.cache.ledger import Ledger
from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import TeacherSettings
from cachepipe.config.training import SampleSettings
from cachepipe.core.prefixes import Ids
from cachepipe.data import Renderer, teacher_renderer
from cachepipe.evaluation.live_teacher import cache_teacher
from cachepipe.models.introspection import position_limit
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.results.answers import Answers
from cachepipe.runtime.logs import progress
from cachepipe.sampling.repliers import Question, start_replier
from cachepipe.student.answers.figures import judge
from cachepipe.student.answers.marking import Marker
from cachepipe.student.answers.prompts import UNGUIDED_TOKENS, PromptSet, prompts_from_caches, prompts_from_data
from cachepipe.student.answers.replies import Reply, ReplyReader
from cachepipe.student.build import StudentSpec

log = logging.getLogger(__name__)
_BATCHES_PER_REQUEST = 4


@dataclass(frozen=True)
class _Answerer:
    """A model that is not loaded yet."""

    source: ModelSource
    reader: ReplyReader

    @property
    def positions(self) -> int | None:
        return position_limit(self.source.meta_model)[0]


def judge_students(
    recipe: Recipe, options: EvalOptions, students: Sequence[StudentSpec], ledger: Ledger | None
) -> list[Answers]:
    """Judge each student's greedy answers, and compare each further student with the first."""
    settings, marker = recipe.answers, Marker(recipe.answers)
    settings.require_gold_source()
    models = [
        _Answerer(each.source, ReplyReader(each.tokenizer, Renderer(each.tokenizer, recipe.data))) for each in students
    ]
    if settings.data:
        prompts, ledger = prompts_from_data(recipe, models[0].reader, options.split, settings.prompts), None
    else:
        assert ledger
        prompts = prompts_from_caches([ledger], students[0].tokenizer, options.split, settings.prompts)
    teacher = [_teacher(recipe, ledger)] if options.teacher else []
    prompts, input_ids = prompts.rendered([(each.reader.renderer, each.positions) for each in (*models, *teacher)])

    if teacher:
        asked = [
            ids if each.teacher_ids is None else each.teacher_ids
            for each, ids in zip(prompts.items, input_ids[-1], strict=True)
        ]
        replies = _replies(recipe, teacher[0], prompts, asked, settings.max_new_tokens or UNGUIDED_TOKENS)
        prompts = replace(
            prompts, items=[replace(each, teacher=reply) for each, reply in zip(prompts.items, replies, strict=True)]
        )
        recipe = recipe.model_copy(update={"teacher": TeacherSettings()})  # its engine does not run the students
    limit = settings.max_new_tokens or prompts.reply_limit()
    first, *others = (
        judge(prompts, _replies(recipe, model, prompts, ids, limit), marker, limit)
        for model, ids in zip(models, input_ids, strict=False)
    )
    return [first.answers, *(each.compared_with(first) for each in others)]


def _teacher(recipe: Recipe, ledger: Ledger | None) -> _Answerer:
    """Describe the live teacher. For the prompts of a cache, its context is the one that the cache holds."""
    source = cache_teacher(recipe, ledger) if ledger else teacher_source(recipe.teacher, recipe.storage)
    tokenizer = source.tokenizer()
    positions = position_limit(source.meta_model)[0]
    renderer = Renderer(tokenizer, recipe.data) if ledger else teacher_renderer(recipe, tokenizer, positions)
    return _Answerer(source, ReplyReader(tokenizer, renderer))


def _replies(recipe: Recipe, model: _Answerer, prompts: PromptSet, input_ids: Sequence[Ids], limit: int) -> list[Reply]:
    """Load a model, and return its greedy reply to each prompt. The model is freed afterwards."""
    greedy = recipe.model_copy(update={"sample": SampleSettings(temperature=0, batch_size=recipe.sample.batch_size)})
    positions = model.positions
    questions = [
        Question(ids, min(len(ids) + limit, positions or len(ids) + limit), (0,), prompt.source)
        for prompt, ids in zip(prompts.items, input_ids, strict=True)
    ]
    written, eos_ids = _generate(greedy, model, questions)
    gc.collect()  # the model's modules form reference cycles
    torch.cuda.empty_cache()
    rows = zip(prompts.items, input_ids, written, strict=True)
    replies = [model.reader.generated(prompt.row, ids, reply, eos_ids) for prompt, ids, reply in rows]
    if cut := sum(not each.is_finished for each in replies):
        log.warning(
            "%s did not end %d of %d replies within %d tokens. If they need more room, raise --max-new-tokens.",
            *(model.source.name, cut, len(replies), limit),
        )
    return replies


def _generate(recipe: Recipe, model: _Answerer, questions: Sequence[Question]) -> tuple[list[Ids], Sequence[int]]:
    """Return the ids of the replies, and the ids that end a reply of this model."""
    written: list[Ids] = []
    with (
        closing(start_replier(recipe, model.source, model.reader.tokenizer)) as replier,
        progress(f"the {model.source.role} answers", total=len(questions), unit="row") as bar,
    ):
        size = _BATCHES_PER_REQUEST * replier.batch_size + replier.ahead
        for start in range(0, len(questions), size):
            written += [reply.ids for reply in replier.start(questions[start : start + size])()]
            bar.update(len(written) - start)
        return written, replier.eos_ids

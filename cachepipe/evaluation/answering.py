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
from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import Ids
from cachepipe.data import Renderer, fitted, teacher_renderer
from cachepipe.evaluation.live_teacher import cache_teacher
from cachepipe.models.introspection import position_limit
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.models.processor import Processor, processor_for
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
    processor: Processor | None

    @property
    def positions(self) -> int | None:
        return position_limit(self.source.meta_model)[0]


def judge_students(
    recipe: Recipe, options: EvalOptions, students: Sequence[StudentSpec], ledger: Ledger | None
) -> list[Answers]:
    """Judge each student's greedy answers, and compare each further student with the first."""
    settings, marker = recipe.answers, Marker(recipe.answers)
    settings.require_gold_source()
    first_reader = ReplyReader(students[0].tokenizer, Renderer(students[0].tokenizer, recipe.data))
    if settings.data:
        prompts, ledger = prompts_from_data(recipe, first_reader, options.split, settings.prompts), None
    else:
        assert ledger
        prompts = prompts_from_caches([ledger], students[0].tokenizer, options.split, settings.prompts)
    models = [_student(recipe, each, has_images=prompts.has_images) for each in students]
    teacher = [_teacher(recipe, ledger, has_images=prompts.has_images)] if options.teacher else []
    prompts, inputs = prompts.rendered([(each.reader.renderer, each.positions) for each in (*models, *teacher)])
    if teacher:
        asked = [each.teacher_view or own for each, own in zip(prompts.items, inputs[-1], strict=True)]
        if processor := teacher[0].processor:
            asked = [fitted(each, processor) for each in asked]
        replies = _replies(recipe, teacher[0], prompts, asked, settings.max_new_tokens or UNGUIDED_TOKENS)
        prompts = replace(
            prompts, items=[replace(each, teacher=reply) for each, reply in zip(prompts.items, replies, strict=True)]
        )
        recipe = recipe.model_copy(update={"teacher": TeacherSettings()})  # its engine does not run the students
    limit = settings.max_new_tokens or prompts.reply_limit()
    first, *others = (
        judge(prompts, _replies(recipe, model, prompts, own, limit), marker, limit)
        for model, own in zip(models, inputs, strict=False)
    )
    return [first.answers, *(each.compared_with(first) for each in others)]


def _student(recipe: Recipe, spec: StudentSpec, *, has_images: bool) -> _Answerer:
    processor = spec.processor or processor_for(spec.source, spec.tokenizer, has_images=has_images)
    reader = ReplyReader(spec.tokenizer, Renderer(spec.tokenizer, recipe.data, processor))
    return _Answerer(spec.source, reader, processor)


def _teacher(recipe: Recipe, ledger: Ledger | None, *, has_images: bool) -> _Answerer:
    """Describe the live teacher. For the prompts of a cache, its context is the one that the cache holds."""
    source = cache_teacher(recipe, ledger) if ledger else teacher_source(recipe.teacher, recipe.storage)
    tokenizer = source.tokenizer()
    positions = position_limit(source.meta_model)[0]
    processor = processor_for(source, tokenizer, has_images=has_images)
    if ledger:
        renderer = Renderer(tokenizer, recipe.data, processor)
    else:
        renderer = teacher_renderer(recipe, tokenizer, positions, processor=processor)
    return _Answerer(source, ReplyReader(tokenizer, renderer), processor)


def _replies(
    recipe: Recipe, model: _Answerer, prompts: PromptSet, inputs: Sequence[Tokenized], limit: int
) -> list[Reply]:
    """Load a model, and return its greedy reply to each prompt. The model is freed afterwards."""
    greedy = recipe.model_copy(update={"sample": SampleSettings(temperature=0, batch_size=recipe.sample.batch_size)})
    positions, input_ids = model.positions, [each.input_ids for each in inputs]
    questions = [
        Question(ids, min(len(ids) + limit, positions or len(ids) + limit), (0,), prompt.source, images=own.images)
        for prompt, ids, own in zip(prompts.items, input_ids, inputs, strict=True)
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
        closing(start_replier(recipe, model.source, model.reader.tokenizer, model.processor)) as replier,
        progress(f"the {model.source.role} answers", total=len(questions), unit="row") as bar,
    ):
        size = _BATCHES_PER_REQUEST * replier.batch_size + replier.ahead
        for start in range(0, len(questions), size):
            written += [reply.ids for reply in replier.start(questions[start : start + size])()]
            bar.update(len(written) - start)
        return written, replier.eos_ids

"""Judge the answers of a student while it trains."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.distributed.fsdp import FSDPModule

from cachepipe.config.recipe import Recipe
from cachepipe.core.documents import Tokenized
from cachepipe.data import Renderer
from cachepipe.errors import InputError
from cachepipe.models.introspection import position_limit
from cachepipe.models.processor import Processor
from cachepipe.results.answers import Answers
from cachepipe.student.answers.figures import judge
from cachepipe.student.answers.marking import Marker, scorer_record
from cachepipe.student.answers.prompts import PromptSet, prompts_from_caches, prompts_from_data
from cachepipe.student.answers.replies import ReplyReader
from cachepipe.student.build import StudentSpec
from cachepipe.student.objective import DistillObjective
from cachepipe.training.data.caches import TrainingData
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective
from cachepipe.training.parallel import reshard

log = logging.getLogger(__name__)
_PROMPTS = 256  # unless `answers.prompts` is set


@dataclass(frozen=True)
class AnswerTest:
    """The prompts that a run's student answers. It is pickled to reach each rank."""

    recipe: Recipe
    prompts: PromptSet
    inputs: Sequence[Tokenized]  # the prompts, as the student reads them
    tokenizer: Any  # a copy of the student's

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same for the figures of a resumed run to be comparable. It holds no path."""
        settings = self.recipe.answers
        named = settings.model_dump(include={"max_new_tokens", "answer_pattern", "best"})
        return named | {
            "scorer": settings.scorer and scorer_record(settings.scorer),
            "prompts": self.prompts.fingerprint(),
        }

    def documents(self) -> list[Tokenized]:
        """Return each prompt with a placeholder for its reply, by which the loader keeps it out of training."""
        return [each.followed_by(np.zeros(1, np.int64)) for each in self.inputs]

    def __call__(self, objective: Objective, dist: DistContext) -> Answers:
        """Generate and judge the answers. All ranks must call this, and get the same result."""
        assert isinstance(objective, DistillObjective)
        settings, tokenizer = self.recipe.answers, objective.student.spec.tokenizer
        limit, eos_ids = settings.max_new_tokens or self.prompts.reply_limit(), objective.eos_ids(tokenizer)
        if isinstance(objective, FSDPModule):  # every rank must take part in every forward pass
            written = objective.greedy_replies(self.inputs, limit, in_lockstep=True)
            reshard(objective)
        else:
            own = self.inputs[dist.rank :: dist.world_size]
            shares = dist.gather(dist.together(partial(objective.greedy_replies, own, limit, in_lockstep=False)))
            written = [shares[n % dist.world_size][n // dist.world_size] for n in range(len(self.inputs))]

        def judged() -> Answers:
            reader = _reader(self.recipe, tokenizer)
            rows = zip(self.prompts.items, self.inputs, written, strict=True)
            replies = [reader.generated(prompt.row, own.input_ids, reply, eos_ids) for prompt, own, reply in rows]
            return judge(self.prompts, replies, Marker(settings), limit).answers

        return dist.on_main(judged)


def answer_test(recipe: Recipe, data: TrainingData, student: StudentSpec) -> AnswerTest:
    """Read the prompts that `[answers]` names, and check its settings before any weights load."""
    settings, reader = recipe.answers, _reader(recipe, student.tokenizer, student.processor)
    settings.require_gold_source()
    most = settings.prompts or _PROMPTS
    if settings.data:
        prompts = prompts_from_data(recipe, reader, "eval", most)
    elif data.eval_ledger:
        prompts = prompts_from_caches([data.eval_ledger], student.tokenizer, "all", most)
    elif recipe.train.follow:
        raise InputError("The held-out prompts of a growing cache are not known yet. Set answers.data.")
    else:
        ledgers = data.ledgers if recipe.train.combine == "mix" else data.ledgers[:1]
        prompts = prompts_from_caches(ledgers, student.tokenizer, "eval", most)
    if prompts.has_images and not student.processor:
        raise InputError(
            "The prompts of answers.data have images, and the caches have none.", "Judge them with `eval`."
        )
    prompts, (inputs,) = prompts.rendered([(reader.renderer, position_limit(student.source.meta_model)[0])])
    check_judging(recipe, has_teacher=any(each.teacher for each in prompts.items))
    log.info("The student's answers are judged on %s prompts.", f"{len(inputs):,}")
    return AnswerTest(recipe, prompts, inputs, reader.tokenizer)


def check_judging(recipe: Recipe, *, has_teacher: bool) -> None:
    """Refuse settings with which a run cannot judge answers. `has_teacher` is whether prompts have its replies."""
    settings = recipe.answers
    if not recipe.eval.max_tokens:
        raise InputError("eval.max_tokens = 0 turns evaluation off, so no answers can be judged. Leave one out.")
    Marker(settings)  # refuses a scorer that does not load
    needs = {
        "accuracy": (settings.gold_field, "answers.gold_field"),
        "score": (settings.scorer, "answers.scorer"),
        "agreement": (has_teacher, "prompts that have the teacher's replies"),
    }
    if settings.best and not needs[settings.best][0]:
        raise InputError(f'answers.best = "{settings.best}" needs {needs[settings.best][1]}.')


def _reader(recipe: Recipe, tokenizer: Any, processor: Processor | None = None) -> ReplyReader:
    own = copy.deepcopy(tokenizer)  # a renderer may install `data.chat_template` on it
    return ReplyReader(own, Renderer(own, recipe.data, processor))

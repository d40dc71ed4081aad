"""The data loader of `rounds`. The student writes each round's documents, and the teacher scores them."""

import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from cachepipe.config.training import TrainSettings
from cachepipe.core.documents import Policy, Reply, Split, Tokenized
from cachepipe.core.shuffling import permutation
from cachepipe.on_policy.prompts import PickedRow, Prompts, RoundsSpec
from cachepipe.on_policy.scoring import RoundScorer
from cachepipe.on_policy.student_engine import StudentEngine
from cachepipe.results.training import CacheUse
from cachepipe.sampling.prompt_checks import warn_of_cut_replies
from cachepipe.sampling.repliers import Question, TransformersReplier
from cachepipe.student.objective import DistillObjective
from cachepipe.training.data.collate import Collator
from cachepipe.training.data.held_out import SAMPLED_DOCUMENTS
from cachepipe.training.data.loader import Batch, capped
from cachepipe.training.data.sampler import Example
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective

log = logging.getLogger(__name__)


class OnPolicyLoader:
    """A `DataLoader` that makes each round's documents on demand, with the student's current weights."""

    same_eval_examples = False

    def __init__(
        self, spec: RoundsSpec, objective: Objective, collator: Collator, dist: DistContext, _: TrainSettings
    ) -> None:
        assert isinstance(objective, DistillObjective)
        recipe = spec.recipe
        self._spec, self._objective, self._collator, self._dist = spec, objective, collator, dist
        self._settings, self._prompts, self._position = recipe.rounds, Prompts(spec), 0
        self.expected_steps = self._settings.rounds * self._settings.steps
        dist.on_main(partial(shutil.rmtree, spec.scratch, ignore_errors=True))
        self._scorers = [RoundScorer(spec, number, dist) for number in range(len(spec.teachers))]
        has_engine = self._settings.student_engine == "vllm" and self._settings.fixed_share < 1
        self._engine = StudentEngine(recipe, objective, dist, spec.scratch) if has_engine else None
        self._teacher_tokens = [0] * len(spec.teachers)  # that each teacher has scored for training
        self._replies = self._cut_replies = self._cut_at_warning = 0  # on this rank, since the start or the resume

    def state_dict(self) -> dict[str, Any]:
        return {"place": self._position, "teacher_tokens": [*self._teacher_tokens]}  # stored checkpoints have "place"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state.get("place", 0)
        self._teacher_tokens = [*state.get("teacher_tokens", self._teacher_tokens)]

    def length_used(self, steps_done: int) -> int:
        return math.ceil(steps_done / self._settings.steps)

    def batches(self, steps_done: int) -> Iterator[Batch]:
        settings, rows = self._settings, self._spec.corpus.rows or 1
        position = self._position
        for number in range(steps_done // settings.steps, settings.rounds):
            epoch, already_dropped = position // rows, self._prompts.dropped.total()
            picked = list(
                islice(self._prompts.of("train", start=position, taken=number * settings.prompts), settings.prompts)
            )
            position = self._position = picked[-1].position
            if self._prompts.dropped.total() > already_dropped:
                log.info("Rows dropped so far: %s", dict(self._prompts.dropped))
            examples = list(chain.from_iterable(self._produce("train", picked)))
            for example in examples:
                self._teacher_tokens[example.caches[0]] += example.tokens
            examples = [examples[index] for index in permutation(len(examples), self._spec.recipe.train.seed, number)]
            for step in range(settings.steps):
                own, last = examples[step :: settings.steps], step == settings.steps - 1
                progress = (number * settings.steps + step) / self.expected_steps
                tokens = sum(example.tokens for example in own)
                # A run cannot resume inside a round, since the weights that wrote its replies would be gone.
                yield Batch(self._collator(own), tokens, progress, epoch, ends_epoch=False, resumable=last)

    def eval_examples(self) -> Iterator[Example]:
        picked = list(islice(self._prompts.of("eval", start=0, taken=0), self._settings.eval_prompts))
        loss_tokens = self._spec.recipe.eval.max_tokens / len(self._scorers)
        return chain.from_iterable(capped(iter(examples), loss_tokens) for examples in self._produce("eval", picked))

    def prompt_documents(self) -> Iterator[Tokenized]:
        for split in ("eval", "train"):
            yield from (row.documents[0] for row in Prompts(self._spec).of(split, start=0, taken=0))

    def training_documents(self) -> Iterator[Tokenized]:
        rows = islice(Prompts(self._spec).of("train", start=0, taken=0), SAMPLED_DOCUMENTS)
        return (row.documents[0] for row in rows)

    def probe_document(self) -> Tokenized:
        return next(self.prompt_documents())

    def mixed_caches(self) -> list[CacheUse]:
        if not self._spec.recipe.teachers:
            return []
        total, passes = sum(self._teacher_tokens) or 1, self._position / (self._spec.corpus.rows or 1)
        pairs = zip(self._spec.teachers, self._teacher_tokens, strict=True)
        return [CacheUse(location=teacher.name, share=tokens / total, passes=passes) for teacher, tokens in pairs]

    def close(self) -> None:
        for scorer in self._scorers:
            scorer.close()
        if self._engine:
            self._engine.close()

    def _produce(self, split: Split, picked: Sequence[PickedRow]) -> list[list[Example]]:
        """Answer and score this rank's share of the rows. Returns, for each teacher, the documents of all ranks."""
        dist, by_teacher = self._dist, []
        share = picked[len(picked) * dist.rank // dist.world_size : len(picked) * (dist.rank + 1) // dist.world_size]
        if self._engine and picked:
            self._engine.update(picked[0].documents[0].input_ids)
        answered = iter(dist.together(partial(self._answer, [row for row in share if not row.fixed])))
        share = [row if row.fixed else replace(row, documents=[next(answered)]) for row in share]
        for number, scorer in enumerate(self._scorers):
            examples = scorer.score(split, [each for row in share if row.teacher == number for each in row.documents])
            on_policy = [not row.fixed for row in picked if row.teacher == number for _ in row.documents]
            by_teacher.append([each._replace(on_policy=flag) for each, flag in zip(examples, on_policy, strict=True)])
        return by_teacher

    def _answer(self, rows: Sequence[PickedRow]) -> list[Tokenized]:
        """Have the student answer each row's prompt."""
        spec, eos_ids = self._spec, self._objective.eos_ids(self._spec.teachers[0].tokenizer)
        replies = self._sample(list(map(self._question, rows)), eos_ids) if rows else []
        self._replies += len(replies)
        self._cut_replies += sum(not len(ids) or ids[-1] not in eos_ids for ids, _ in replies)
        if self._cut_replies > 10 * self._cut_at_warning:  # warn at the first, and then at each tenfold increase
            self._cut_at_warning = cut = self._cut_replies
            warn_of_cut_replies(
                cut, self._replies, spec.recipe.sample, spec.data.max_length, by_engine=bool(self._engine)
            )
        documents = []
        for row, (ids, logprobs) in zip(rows, replies, strict=True):
            document = row.documents[0].followed_by(ids)
            if logprobs is not None and spec.recipe.sample.is_unaltered:
                document = replace(document, policy=Policy(self._objective.student.spec.id, logprobs))
            documents.append(document)
        return documents

    def _sample(self, questions: Sequence[Question], eos_ids: Sequence[int]) -> list[Reply]:
        vocab_size = min(each.identity.targets.vocab_size for each in self._spec.teachers)
        if self._engine:
            return self._engine.answer(questions, eos_ids, vocab_size)
        replier = TransformersReplier(
            self._objective.backbone, self._spec.recipe.sample, eos_ids, vocab_size, kept=None
        )
        with self._objective.generating():
            return replier.start(questions)()

    def _question(self, row: PickedRow) -> Question:
        """Ask for a reply that fits within the limits of the data and of a scoring engine."""
        (prompt,), settings = row.documents, self._spec.recipe.sample
        room = self._prompts.renderers[row.teacher].reply_room(prompt)
        if longest := self._scorers[row.teacher].longest_text:
            room = min(room, max(1, longest - len(prompt.for_teacher.input_ids)))
        max_length, seed = len(prompt.input_ids) + room, (settings.seed, row.position)
        return Question(prompt.input_ids, max_length, seed, prompt.source, needs_logprobs=settings.is_unaltered)

"""`cachepipe eval`: measure one or more students against a cache or a live teacher."""

import gc
from array import array
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cachepipe.cache.ledger import Ledger
from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.recipe import Recipe
from cachepipe.config.training import LossSettings
from cachepipe.errors import InputError
from cachepipe.evaluation.answering import judge_students
from cachepipe.evaluation.documents import Clustering, EvalDocuments, open_eval_cache
from cachepipe.evaluation.live_teacher import LiveTeacher, open_live_teacher
from cachepipe.evaluation.statistics import DocumentSums, breakdown, column, side_by_side
from cachepipe.models.devices import available_devices, explain_out_of_memory
from cachepipe.results.models import Comparison, EvalResult
from cachepipe.student.build import Student, StudentSpec, load_for_inference, student_source
from cachepipe.student.calibration import calibration_documents
from cachepipe.student.clusters import Clusters
from cachepipe.student.loss_spec import LossSpec, resolve_cached_loss
from cachepipe.student.metrics import (
    SUMS,
    approximation,
    has_moved_too_far,
    kinds_for_student,
    warn_of_moved_student,
    withheld,
)
from cachepipe.student.objective import DistillObjective
from cachepipe.student.tokenizer import checked_processor, checked_tokenizer
from cachepipe.training.data.collate import default_micro_batch_tokens, out_of_memory_message
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import eval_chunks, make_collator
from cachepipe.training.run_folder.metrics import estimated_progress
from cachepipe.training.worst import SHOWN_DOCUMENTS, WorstDocuments


@dataclass(frozen=True)
class _EvalJob(EvalDocuments):
    """What every student is measured on, and how."""

    recipe: Recipe

    @property
    def is_live(self) -> bool:
        """Whether the metrics are against a live teacher."""
        return bool(self.options.teacher)

    @property
    def temperature(self) -> float:
        return self.recipe.loss.temperature or self.ledger.plan.identity.targets.temperature

    @property
    def metric(self) -> str:
        """The metric by which documents and groups are ranked."""
        return "forward_kl" if self.is_live or self.ledger.plan.identity.targets.kind != "none" else "cross_entropy"

    @property
    def loss(self) -> LossSettings:
        return self.recipe.loss.model_copy(update={"hidden": [], "ce_weight": None, "divergence": "forward_kl"})

    def cached_losses(self) -> list[LossSpec]:
        """Return the loss against the cached targets. It is empty if only the live teacher suits this temperature."""
        targets = self.ledger.plan.identity.targets
        suits = targets.kind == "exact" or (targets.sparse and self.temperature == targets.temperature)
        return resolve_cached_loss([self.ledger], self.loss) if suits or not self.is_live else []


@dataclass(frozen=True)
class _Scores:
    """What is kept of a student once it is unloaded. It covers the documents that have loss tokens, in order."""

    student: str
    sums: DocumentSums
    from_cache: DocumentSums | None  # against the cached targets, if `sums` are against a live teacher
    clusters: Clusters
    sources: list[str]  # each document's source, if requested
    worst: WorstDocuments
    target_kinds: list[str]  # of the cache, as they count for this student


def evaluate_students(recipe: Recipe, options: EvalOptions) -> EvalResult | Comparison:
    """Measure students per token on one split of a cache and, with `options.generate`, by their answers.

    By default the cache and the student are the recipe's. Each student is pruned, grown or quantised as
    `recipe.student` says, and one is loaded at a time.
    """
    # The cache is optional only if the students answer the prompts of `answers.data`.
    has_prompts = options.generate and recipe.answers.data
    is_named = options.caches(recipe.eval.manifest, recipe.train.manifests)
    ledger = open_eval_cache(recipe, options) if is_named or not has_prompts else None
    if ledger and (options.manifest or not recipe.train.manifests):  # a quantised student is calibrated on this cache
        recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"manifests": is_named})})
    job = _EvalJob(options, ledger, recipe) if ledger else None
    losses = job.cached_losses() if job else []
    if job:
        job.require_some()
    # Every student is checked before the first one runs.
    students = [_student_spec(recipe, name, ledger) for name in options.models(recipe.student.model)]

    answers = judge_students(recipe, options, students, ledger) if options.generate else []
    results = _per_token(students, job, losses) if job else [_without_metrics(each, options) for each in students]
    if answers:
        results = [each.model_copy(update={"answers": own}) for each, own in zip(results, answers, strict=True)]
    first, *others = results
    if not others:
        return first
    return Comparison(
        students=results, cache=first.cache, split=first.split, temperature=first.temperature, dense=first.dense
    )


def _without_metrics(student: StudentSpec, options: EvalOptions) -> EvalResult:
    return EvalResult(
        student=student.source.name,
        cache=None,
        split=options.split,
        temperature=None,
        dense=False,
        ranked_by=None,
        standard_errors={},
    )


def _per_token(students: Sequence[StudentSpec], job: _EvalJob, losses: list[LossSpec]) -> list[EvalResult]:
    """Measure each student against the cache's targets or, if the options name a teacher, against that teacher."""
    kept_tokens = job.loss_tokens if len(students) > 1 else 0
    scores: list[_Scores] = []
    with (
        open_live_teacher(job.recipe, job.ledger, job.temperature, kept_tokens=kept_tokens)
        if job.is_live
        else nullcontext()
    ) as teacher:
        for number, spec in enumerate(students):
            if number:
                gc.collect()  # the previous student's modules form reference cycles
            title = f"eval {number + 1} of {len(students)}" if len(students) > 1 else "eval"
            scores.append(_score(spec, job, losses, teacher, title, with_sources=bool(job.group_by) and not number))
        if teacher:
            teacher.counts.log("The teacher")
    return list(_results(scores, job))


def _student_spec(recipe: Recipe, name: str, ledger: Ledger | None) -> StudentSpec:
    settings = recipe.student.model_copy(update={"model": name})
    has_images = bool(ledger and ledger.plan.identity.has_images)
    source = student_source(settings, recipe.storage).with_images(has_images)
    tokenizer = checked_tokenizer(source, [ledger], may_borrow=settings.random_init) if ledger else source.tokenizer()
    processor = checked_processor(source, tokenizer, [ledger]) if has_images and ledger else None
    return StudentSpec(source, tokenizer, settings, recipe.lora, recipe.train.seed, processor=processor)


def _score(
    spec: StudentSpec,
    job: _EvalJob,
    losses: list[LossSpec],
    teacher: LiveTeacher | None,
    title: str,
    *,
    with_sources: bool,
) -> _Scores:
    """Load a student, and add up each document's losses."""
    dist = DistContext(available_devices(spec.settings.devices, role="student")[0])
    calibration = calibration_documents(job.recipe, dist.device)
    student = Student(spec, load_for_inference(spec, torch.float32, dist.device, calibration))
    objective = DistillObjective(student, losses, job.loss, dist.device, job.metric)
    objective.prepare()
    with_views = bool(teacher) and job.ledger.plan.identity.has_context
    budget = job.recipe.train.micro_batch_tokens or default_micro_batch_tokens(dist.device)
    collator = replace(make_collator(objective, budget, dist), reads_teacher_views=with_views)
    worst = WorstDocuments(SHOWN_DOCUMENTS if job.options.html else 0)
    numbers, sums, from_cache = array("q"), array("d"), array("d")
    sources: list[str] = []
    clustering = Clustering()
    with estimated_progress(title, total=job.loss_tokens) as bar:
        for chunk in eval_chunks(job.examples(clustering), collator, dist):
            for batch in chunk.micro_batches:
                with explain_out_of_memory(out_of_memory_message(batch)):
                    own = objective.document_sums(teacher.rescore(batch, budget) if teacher else batch, worst)
                    sums.extend(own.flatten().tolist())
                    if teacher and losses:
                        from_cache.extend(objective.document_sums(batch, WorstDocuments(0)).flatten().tolist())
                numbers.extend(batch.numbers)
                sources += batch.sources if with_sources else []
                bar.update(batch.loss_tokens)
    objective.backbone.counts.log(spec.source.name)

    # Students may pack the documents in different orders.
    table, order = np.frombuffer(sums).reshape(-1, len(SUMS)), np.argsort(numbers)
    order = order[column(table, "loss_tokens")[order] > 0]
    if not len(order):
        raise InputError("loss.skip_first leaves no token to evaluate. Lower it.")
    cached = np.frombuffer(from_cache).reshape(table.shape) if from_cache else None
    kinds = [job.ledger.plan.identity.target_kind]
    if (of_cache := cached if teacher else table) is not None:
        totals = dict(zip(SUMS, of_cache.sum(0), strict=True))
        kinds = kinds_for_student(kinds, totals)
        if not (teacher or totals["others_tokens"]) and has_moved_too_far(totals["unseen_mass"], totals["loss_tokens"]):
            warn_of_moved_student(f"the reverse KL of {spec.source.name} needs --teacher")
        of_cache[:, [SUMS.index(name) for name in withheld(kinds)]] = np.nan
    return _Scores(
        spec.source.name,
        table[order],
        None if cached is None else cached[order],
        clustering.clusters()[np.array(numbers)[order]],
        [sources[index] for index in order] if with_sources else [],
        worst,
        kinds,
    )


def _results(scores: Sequence[_Scores], job: _EvalJob) -> Iterator[EvalResult]:
    """Yield each student's result. The parts that were not requested stay unset, so `--json` leaves them out."""
    sums, clusters = [each.sums for each in scores], scores[0].clusters
    cached = [each.from_cache for each in scores if each.from_cache is not None]
    from_cache = side_by_side(cached, clusters) if cached else []
    by = job.group_by
    groups = breakdown(sums, clusters, scores[0].sources, by, job.metric, job.options.max_groups) if by else None
    for number, metrics in enumerate(side_by_side(sums, clusters)):
        optional: dict[str, Any] = {}
        kinds = scores[number].target_kinds
        if job.is_live:
            optional["from_cache"] = from_cache[number].model_copy(update=approximation(kinds)) if cached else None
        if groups:
            optional |= groups.fields(number)
        if job.options.html:
            optional["worst_documents"] = scores[number].worst.as_json()
        yield EvalResult(
            student=scores[number].student,
            cache=job.ledger.store.location,
            split=job.options.split,
            temperature=job.temperature,
            dense=job.is_live,
            ranked_by=job.metric,
            **metrics.to_dict(),
            **approximation([] if job.is_live else kinds),
            **optional,
        )

"""`cachepipe train`: check a student against its caches, and hand it to the training loop."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import SeveralCachesError
from cachepipe.config.models import WEIGHT_CHANGES
from cachepipe.config.recipe import Recipe
from cachepipe.config.training import LossSettings, TrainSettings
from cachepipe.errors import InputError
from cachepipe.models.introspection import layer_widths
from cachepipe.models.lazy import Weights
from cachepipe.models.loading import ModelSource
from cachepipe.results.training import TrainPlan, TrainResult
from cachepipe.student.answers.in_training import answer_test
from cachepipe.student.answers.overlap import prompt_keys
from cachepipe.student.build import StudentSpec, build_student, refuse_random_frozen_tower, student_id, student_source
from cachepipe.student.calibration import refuse_calibration_with_images
from cachepipe.student.chat import ChatFormat, adopt_chat_format, cached_chat_format
from cachepipe.student.loss_spec import (
    LossSpec,
    is_control_variate_unset,
    refuse_loose_bounds,
    resolve_cached_loss,
    trained_metric,
    warn_of_no_control_variate,
    warn_of_repeated_samples,
    with_tail_defaults,
)
from cachepipe.student.objective import DistillObjective
from cachepipe.student.provenance import FOLDER, Origins, with_lineage, write_provenance
from cachepipe.student.tokenizer import checked_processor, checked_tokenizer
from cachepipe.training.data.caches import TrainingData, check_combination, with_teachers_caches
from cachepipe.training.data.loader import CacheLoader, DataLoader
from cachepipe.training.data.sampler import ZippedCaches
from cachepipe.training.job import RunSetup, Trainee, TrainJob, prepare_run, with_defaults
from cachepipe.training.planning.dry_run import dry_run as plan_job
from cachepipe.training.run_folder.folder import RunKind, settings_identity
from cachepipe.training.trainer import run_job

log = logging.getLogger(__name__)
STUDENT_TABLES = ("student", "lora", "loss")
TRAIN = RunKind(
    command="train",
    tables=(*STUDENT_TABLES, "optimizer", "train", "eval", "answers", "log"),
    model_table="student",
    start_flag="--student",
    smaller_model="--lora-rank",
    files=(FOLDER,),
    late_settings=("student.chat_template",),
)


def train_student(recipe: Recipe) -> TrainResult | None:
    """Train a student from caches. Under torchrun, ranks other than 0 return None."""
    return run_job(prepare(recipe))


def plan_student(recipe: Recipe, gpus: int | None) -> TrainPlan:
    """Estimate what the run would need, on this machine or on `gpus` GPUs, without loading any weights."""
    return plan_job(prepare(recipe, dry_run=True), gpus)


def prepare(recipe: Recipe, *, dry_run: bool = False) -> TrainJob:
    """Open the caches, and run every check that does not need the student's weights.

    For a `dry_run` the student needs only its config, and a growing cache only its first unit.
    """
    check_combination(recipe.train)
    source = student_source(recipe.student, recipe.storage)
    _ = source.config  # report a mistyped student before waiting for a cache
    try:
        run = prepare_run(TRAIN, recipe, loss_defaults, dry_run=dry_run)
    except SeveralCachesError as several:
        return prepare(with_teachers_caches(recipe, several), dry_run=dry_run)
    teachers = [ledger.plan.identity.teacher for ledger in run.data.ledgers]
    run = with_own_teacher_lr(run, source, [each.fingerprint if each else None for each in teachers])
    recipe, data = run.recipe, run.data
    source = source.with_images(data.has_images)
    _check_image_settings(recipe, source, data)

    needs_id = not dry_run or any(ledger.plan.identity.has_policies for ledger in data.all_ledgers)  # it hashes weights
    own_id = student_id(source, recipe.student, recipe.train.seed) if needs_id else None
    specs = _loss_specs(run, own_id)
    if recipe.train.combine == "join" and not (recipe.train.follow or dry_run):
        ZippedCaches(dict(enumerate(data.ledgers))).check_upfront()
    tokenizer = checked_tokenizer(source, data.all_ledgers, may_borrow=recipe.student.random_init or dry_run)
    processor = checked_processor(source, tokenizer, data.all_ledgers)
    formats = [cached_chat_format(ledger, tokenizer) for ledger in data.ledgers]
    student = replace(student_spec(recipe, source, tokenizer, formats), processor=processor)
    student = with_lineage(student, Origins.of_caches(data.ledgers), own_id)

    test = answer_test(recipe, data, student) if recipe.answers.in_training and not dry_run else None
    if test:
        data = replace(data, answered=test.documents(), text_keys=partial(prompt_keys, test.tokenizer))
    trainee = replace(
        student_trainee(student, specs, recipe.loss, _best_metric(run, specs), partial(CacheLoader, data)),
        check_schedule=partial(warn_of_repeated_samples, data.ledgers, recipe.loss),
        judge_answers=test,
    )
    fingerprints = {"student_weights": run.recorded.get("student_weights") if dry_run else source.fingerprint}
    if processor:
        fingerprints["processor"] = processor.fingerprint
    if test or "answers" in run.recorded:  # a run that never judged answers keeps the identity that it has
        fingerprints["answers"] = run.recorded["answers"] if dry_run else test and test.identity()
    return run.job(trainee, fingerprints | settings_identity(recipe, STUDENT_TABLES))


def _check_image_settings(recipe: Recipe, source: ModelSource, data: TrainingData) -> None:
    student = recipe.student
    if student.train_image_tower and not any(ledger.plan.identity.has_images for ledger in data.ledgers):
        raise InputError("student.train_image_tower has no effect, since the data has no images. Leave it out.")
    if data.has_images:
        refuse_random_frozen_tower(student)
        _ = source.meta_model  # this refuses a model that reads only text
        refuse_calibration_with_images(student)


def loss_defaults(run: RunSetup) -> Recipe:
    """Fill in `loss.control_variate` and `loss.tail_weight`: as the run began, or else as suits its data and epochs."""
    if not (run.has_weights and run.recipe.loss.control_variate):
        return with_tail_defaults(run.recipe, run.data.ledgers, run.recipe.train.epochs)
    began = run.recorded["loss"]
    if is_control_variate_unset(run.recipe.loss) and not began["control_variate"]:
        return with_defaults(run.recipe, {"loss": {"control_variate": False}})
    return with_defaults(run.recipe, {"loss": {"tail_weight": began["tail_weight"]}})


def with_own_teacher_lr(run: RunSetup, student: ModelSource, teachers: Sequence[str | None]) -> RunSetup:
    """Lower the default learning rate of a quantised copy of its teacher. `teachers` are their fingerprints."""
    settings = run.recipe.student
    if not settings.scheme or "lr" in run.recipe.optimizer.model_fields_set:
        return run
    if run.has_weights:
        lr = run.recorded["optimizer"]["lr"]
    elif run.recipe.lora.rank or settings.changes().keys() & WEIGHT_CHANGES or set(teachers) != {student.fingerprint}:
        return run
    else:
        lr = settings.scheme.own_teacher_lr
        log.info("The student is a quantised copy of its teacher, so the learning rate is %g.", lr)
    return replace(run, recipe=with_defaults(run.recipe, {"optimizer": {"lr": lr}}))


def student_spec(recipe: Recipe, source: ModelSource, tokenizer: Any, formats: Sequence[ChatFormat]) -> StudentSpec:
    """Describe the recipe's student, and give its tokenizer the chat format of the data."""
    turn_end_ids = adopt_chat_format(tokenizer, formats, keep_own=recipe.student.chat_template == "own")
    return StudentSpec(
        source, tokenizer, recipe.student, recipe.lora, recipe.train.seed, turn_end_ids, compiled=recipe.train.compile
    )


def student_trainee(
    student: StudentSpec,
    specs: list[LossSpec],
    loss: LossSettings,
    best_metric: str,
    build_loader: Callable[..., DataLoader],
) -> Trainee:
    """Describe a student to the training loop, for `train` and `rounds`."""
    if not (student.settings.keep_layers or student.settings.grow_to):  # else its depth is known only once it is built
        matched = [pair.student for spec in specs for pair in spec.layer_pairs]
        layer_widths(student.source.meta_model, matched, role="student")
    return Trainee(
        name=student.source.name,
        build_objective=partial(_build_objective, student, specs, loss, best_metric),
        build_loader=build_loader,
        write_provenance=partial(write_provenance, student),
    )


def _build_objective(
    student: StudentSpec,
    specs: list[LossSpec],
    loss: LossSettings,
    best_metric: str,
    device: torch.device,
    weights: Weights,
) -> DistillObjective:
    return DistillObjective(build_student(student, device, weights), specs, loss, device, best_metric)


def _loss_specs(run: RunSetup, own_id: str | None) -> list[LossSpec]:
    """Work out the loss on each training cache, and refuse a loss that the caches do not support."""
    data, loss = run.data, run.recipe.loss
    own = [ledger.store.location for ledger in data.all_ledgers if own_id and ledger.is_sampled_by(own_id)]
    if data.eval_ledger and data.eval_ledger.plan.identity.targets.kind != "none":
        resolve_cached_loss([data.eval_ledger], LossSettings(temperature=loss.temperature))  # only that must fit
    if run.may_start_over:
        for ledger in data.all_ledgers:  # the trained divergence also chooses best/
            refuse_loose_bounds([ledger.plan.identity], [ledger.store.location], loss, own)
    warn_of_no_control_variate([ledger.plan.identity for ledger in data.ledgers], loss)
    return resolve_cached_loss(data.ledgers, loss, _join_weights(data.ledgers, run.recipe.train), own)


def _best_metric(run: RunSetup, specs: Sequence[LossSpec]) -> str:
    evaluated = [run.data.eval_ledger] if run.data.eval_ledger else run.data.ledgers
    if all(ledger.plan.identity.targets.kind == "none" for ledger in evaluated):
        return "cross_entropy"
    return trained_metric([spec.ce_weight for spec in specs], run.recipe.loss)


def _join_weights(ledgers: Sequence[Ledger], settings: TrainSettings) -> list[float] | None:
    """Return the teachers' weights if the caches are joined, and otherwise None."""
    if len(ledgers) == 1 or settings.combine != "join":
        return None
    if len({ledger.plan.unit_rows for ledger in ledgers}) > 1:
        raise InputError(
            "The caches cannot be joined, because their units differ in size. Make the others with `cachepipe cache "
            "--like`, or use --combine mix."
        )
    return settings.weights or [1.0] * len(ledgers)

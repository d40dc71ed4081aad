"""`cachepipe train`: check a recipe against its caches, and hand the training loop a student and a data loader."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.config.recipe import Changes, Recipe, required
from cachepipe.config.student import LossSettings, TrainSettings
from cachepipe.errors import InputError
from cachepipe.models.introspection import layer_widths
from cachepipe.models.lazy import Weights
from cachepipe.models.loading import ModelSource
from cachepipe.student.build import StudentSpec, build_student, student_source
from cachepipe.student.chat import ChatFormat, adopt_chat_format, cached_chat_format
from cachepipe.student.loss_spec import (
    LossSpec,
    resolve_cached_loss,
    trained_metric,
    warn_of_no_control_variate,
    with_tail_weight,
)
from cachepipe.student.objective import DistillObjective
from cachepipe.student.provenance import Origins, write_provenance
from cachepipe.student.tokenizer import checked_tokenizer
from cachepipe.training.data import TrainingData
from cachepipe.training.folder import RunFolder, out_folder, recorded_identity, with_kept_defaults
from cachepipe.training.job import BuildLoader, TrainJob
from cachepipe.training.loader import CacheLoader
from cachepipe.training.sampler import ZippedCaches
from cachepipe.training.trainer import run_job

TRAINING_SECTIONS = ("student", "lora", "loss", "optimizer", "train", "eval", "log")


def train_student(recipe: Recipe) -> dict[str, Any] | None:
    """Train a student from caches. Returns the run's summary on rank 0, and None on other ranks under torchrun."""
    return run_job(prepare(recipe))


def prepare(recipe: Recipe, *, dry_run: bool = False) -> TrainJob:
    """Open the caches, and refuse all that can be refused before the student's weights load.

    For a `dry_run` the student needs only its config, and a growing cache only its first unit.
    """
    names, out = required(recipe.train.manifests, "--manifest", "train.manifests"), out_folder(recipe.train)
    recipe = with_kept_defaults(recipe)
    settings = recipe.train
    _check_combination(settings)
    source = student_source(recipe.student, recipe.storage)
    _ = source.config  # a mistyped student should not wait for a cache
    timeout = settings.follow_timeout if settings.follow and not dry_run else 0
    ledgers = [open_ledger(name, recipe.storage, timeout=timeout) for name in names]
    eval_ledger = open_ledger(recipe.eval.manifest, recipe.storage) if recipe.eval.manifest else None
    if not (settings.follow or dry_run):
        for ledger in ledgers:
            ledger.require_manifest()
    if eval_ledger:
        eval_ledger.require_manifest()
        if eval_ledger.plan.identity.targets.kind != "none":  # all that it has to allow is the run's temperature
            resolve_cached_loss([eval_ledger], LossSettings(temperature=recipe.loss.temperature))
    recipe = with_tail_weight(recipe, ledgers)
    warn_of_no_control_variate([ledger.plan.identity for ledger in ledgers], recipe.loss)
    specs = resolve_cached_loss(ledgers, recipe.loss, _join_weights(ledgers, settings))
    if settings.combine == "join" and not (settings.follow or dry_run):
        ZippedCaches(dict(enumerate(ledgers))).check_upfront()
    eval_ledgers = [eval_ledger] if eval_ledger else []
    tokenizer = checked_tokenizer(source, ledgers + eval_ledgers, may_borrow=recipe.student.random_init or dry_run)
    student = student_spec(recipe, source, tokenizer, [cached_chat_format(ledger, tokenizer) for ledger in ledgers])

    fingerprints = {
        "caches": [ledger.plan.id for ledger in ledgers],
        "eval_cache": eval_ledger and eval_ledger.plan.id,
        "student_weights": recorded_identity(out).get("student_weights") if dry_run else source.fingerprint,
    }
    # Record the caches' locations, since the names that the user typed may hold credentials.
    located: Changes = {
        "train": {"manifests": [ledger.store.location for ledger in ledgers]},
        "eval": {"manifest": eval_ledger and eval_ledger.store.location},
    }
    folder = RunFolder(out, recipe.updated(located), TRAINING_SECTIONS, fingerprints, settings.length)
    has_teacher = any(ledger.plan.identity.targets.kind != "none" for ledger in eval_ledgers or ledgers)
    best_metric = trained_metric([spec.ce_weight for spec in specs], recipe.loss) if has_teacher else "cross_entropy"
    origins = Origins.of([ledger.plan.identity for ledger in ledgers])
    data = TrainingData(ledgers, eval_ledger, recipe.eval.max_tokens, out, learns_targets=recipe.loss.ce_weight != 1)
    return replace(
        distillation_job(folder, student, origins, specs, partial(CacheLoader, data), best_metric), data=data
    )


def student_spec(recipe: Recipe, source: ModelSource, tokenizer: Any, formats: Sequence[ChatFormat]) -> StudentSpec:
    """Describe the recipe's student, whose tokenizer takes on the chat format of the data."""
    turn_end_ids = adopt_chat_format(tokenizer, formats, keep_own=recipe.student.chat_template == "own")
    return StudentSpec(source, tokenizer, recipe.student, recipe.lora, recipe.train.seed, turn_end_ids)


def distillation_job(
    folder: RunFolder,
    student: StudentSpec,
    origins: Origins,
    specs: list[LossSpec],
    build_loader: BuildLoader,
    best_metric: str,
) -> TrainJob:
    """The job that trains `student` on what `build_loader` yields. `rounds` uses it too."""
    if not (student.settings.keep_layers or student.settings.grow_to):  # else its depth is known only once it is built
        matched = [pair.student for spec in specs for pair in spec.layer_pairs]
        layer_widths(student.source.meta_model, matched, role="student")
    return TrainJob(
        name=student.source.name,
        folder=folder,
        build_objective=partial(_build_objective, student, specs, folder.recipe.loss, best_metric),
        build_loader=build_loader,
        write_provenance=partial(write_provenance, student, origins),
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


def _check_combination(settings: TrainSettings) -> None:
    caches = len(settings.manifests)
    if caches > 1 and settings.combine is None:
        raise InputError(
            "With several caches, say --combine join (teachers of the same documents) or --combine mix (other data)."
        )
    if settings.weights and caches == 1:
        raise InputError("A weight has no effect on a single cache. Leave it out.")
    if settings.weights and len(settings.weights) != caches:
        raise InputError(f"There are {caches} caches and {len(settings.weights)} weights. Give one for each.")
    if settings.follow and settings.combine == "mix" and caches > 1:
        raise InputError("--combine mix needs the caches' sizes, so it cannot --follow. Wait until they are finished.")


def _join_weights(ledgers: Sequence[Ledger], settings: TrainSettings) -> list[float] | None:
    """The teachers' weights if the caches are joined, and otherwise None."""
    if len(ledgers) == 1 or settings.combine != "join":
        return None
    if len({ledger.plan.unit_rows for ledger in ledgers}) > 1:
        raise InputError(
            "The caches cannot be joined, because their units differ in size. Make the others with `cachepipe cache "
            "--like`, or use --combine mix."
        )
    return settings.weights or [1.0] * len(ledgers)

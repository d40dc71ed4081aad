"""`cachepipe draft`: hand the training loop a draft and a data loader, and say how to serve the result."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cachepipe.cache.format.records import TeacherRecord, file_checksum
from cachepipe.config.recipe import Recipe
from cachepipe.config.training import TrainSettings
from cachepipe.draft.architecture import Architecture
from cachepipe.draft.payoff import estimate_payoff
from cachepipe.draft.spec import DraftSpec, build_objective, draft_spec, served_teacher, warn_if_trained_on
from cachepipe.draft.vocabulary import choose_vocabulary
from cachepipe.engines.drafting import require_drafting_engine, serve_commands
from cachepipe.errors import InputError
from cachepipe.models.devices import available_devices
from cachepipe.results.drafts import Payoff
from cachepipe.results.training import DraftResult, TrainPlan
from cachepipe.training.data.caches import TrainingData, check_combination
from cachepipe.training.data.loader import CacheLoader
from cachepipe.training.job import Trainee, TrainJob, prepare_run, with_defaults
from cachepipe.training.planning.dry_run import dry_run as plan_job
from cachepipe.training.run_folder.folder import RunKind
from cachepipe.training.run_folder.metrics import read_metrics
from cachepipe.training.run_folder.saved_models import read_best
from cachepipe.training.trainer import run_job

log = logging.getLogger(__name__)
DRAFT = RunKind(
    command="draft",
    tables=("draft", "optimizer", "train", "eval", "log"),
    model_table="draft",
    start_flag="--init",
    smaller_model="a lower --vocab-size",
)
_LR_TIMES_WIDTH = 0.6  # 1e-3 at a width of 576, and 1.5e-4 at 4,096


def train_draft(recipe: Recipe) -> DraftResult | None:
    """Train a draft from caches. Under torchrun, ranks other than 0 return None."""
    job, spec = _prepared(recipe)
    if (result := run_job(job)) is None:
        return None
    if (best := read_best(job.folder.path)) and not best["step"]:
        log.warning("Training never raised the accepted length, so best/ is the draft from before the first step.")
    elif best:
        log.info("best/ is the draft of step %d, with an accepted length of %.4f.", best["step"], best["score"])
    teacher = served_teacher(spec.ledgers[0])
    serve = _serve(teacher, spec.architecture, result.best or result.model)
    payoff = _payoff(spec, teacher, job.folder.path, best["step"]) if best else None
    return DraftResult(**result.to_dict(), serve=serve, best_step=best["step"] if best else None, payoff=payoff)


def plan_draft(recipe: Recipe, gpus: int | None) -> TrainPlan:
    """Estimate what the run would need, on this machine or on `gpus` GPUs, without loading any weights."""
    return plan_job(prepare(recipe, dry_run=True), gpus)


def prepare(recipe: Recipe, *, dry_run: bool = False) -> TrainJob:
    """Open the caches, and run every check that does not need any weights."""
    return _prepared(recipe, dry_run=dry_run)[0]


def _prepared(recipe: Recipe, *, dry_run: bool = False) -> tuple[TrainJob, DraftSpec]:
    available_devices(recipe.draft.devices, role="draft")
    run = prepare_run(DRAFT, _as_mix(recipe), lambda run: run.recipe, dry_run=dry_run)
    ledgers, began = run.data.ledgers, run.recorded if run.has_weights else {}
    for ledger in run.data.all_ledgers:
        ledger.refuse_images("`draft`")
    settings = run.recipe.draft
    if began and settings.init and not settings.layers:  # the initial draft may not name its blocks
        settings = settings.model_copy(update={"layers": began["draft"]["layers"]})
    spec = draft_spec(settings, ledgers, run.data.all_ledgers[len(ledgers) :])
    spec = replace(spec, keeps_embeddings=began["draft"]["keeps_embeddings"]) if began else spec
    architecture, teacher = spec.architecture, served_teacher(ledgers[0])
    if teacher.build and run.may_start_over:
        cure = "The cache still trains students, with `cachepipe train`."
        require_drafting_engine(teacher.name, teacher.build, architecture.method, architecture.layers, cure=cure)
    if settings.init and run.data.eval_ledger:
        warn_if_trained_on(settings.init, run.data.eval_ledger)
    log.info("The draft's method is %s, and its depth is %d.", architecture.method, architecture.depth)
    name = began["optimizer"]["name"] if began else architecture.optimizer
    optimizer = {"name": name, "lr": _LR_TIMES_WIDTH / architecture.hidden_size}
    defaults = {"draft": spec.settings.model_dump(include={"method", *architecture.defaults}), "optimizer": optimizer}
    run = replace(run, recipe=with_defaults(run.recipe, defaults))
    trainee = Trainee(
        name="the draft",
        build_objective=partial(build_objective, spec, run.recipe.train),
        build_loader=partial(CacheLoader, run.data),
        survey=partial(_survey, spec, run.data, run.recipe.train),
    )
    # The architecture holds the sizes as they were resolved.
    elsewhere = {"layers", "init", *architecture.sized_by, *spec.settings.changeable()}
    identity = architecture.model_dump(mode="json") | spec.settings.model_dump(exclude=elsewhere, exclude_none=True)
    identity["init"] = spec.init and [file_checksum(path) for path in spec.init.files]
    identity["keeps_embeddings"] = spec.keeps_embeddings
    return run.job(trainee, {"draft": identity}), spec


def _as_mix(recipe: Recipe) -> Recipe:
    """Check how the caches are combined. Several are always mixed, so the user need not say so."""
    if len(recipe.train.manifests) > 1:
        recipe = with_defaults(recipe, {"train": {"combine": "mix"}})
        if recipe.train.combine == "join":
            raise InputError(
                "A draft serves one teacher, so its caches cannot be joined.", "For other data, use --combine mix."
            )
    check_combination(recipe.train)
    return recipe


def _payoff(spec: DraftSpec, teacher: TeacherRecord, run: Path, step: int) -> Payoff | None:
    """Estimate the speed-up from this step's evaluation. An older run has the length only at its own depth."""
    metrics = {line["step"]: line for line in read_metrics(run) if "accepted_length" in line}.get(step, {})
    depth = spec.architecture.depth
    names = {tokens: f"tokens_per_pass_{tokens}" for tokens in range(1, depth + 1)}
    names = names if names[depth] in metrics else {depth: "accepted_length"}
    if not (lengths := {tokens: metrics[name] for tokens, name in names.items() if name in metrics}):
        return None
    if not (payoff := estimate_payoff(lengths, spec.architecture, teacher, spec.ledgers[0].assets().teacher_shape)):
        log.info("No speed-up is estimated, since the cache does not record the teacher's size.")
    return payoff


def _serve(teacher: TeacherRecord, architecture: Architecture, draft: str) -> dict[str, str]:
    """Return the commands that serve the draft. If there are none, log why."""
    served = architecture.method, architecture.layers, draft, architecture.depth
    if teacher.build and teacher.build.adapter:
        merged = teacher.model_copy(update={"name": "MERGED", "revision": None})
        log.warning(
            "An engine serves a draft only with a whole model. Merge the adapter %s with peft's merge_and_unload, save "
            "it as MERGED, and run: %s",
            *(teacher.name, " or ".join(serve_commands(merged, *served).values())),
        )
        return {}
    if not teacher.build:
        log.warning(
            "The cache does not record its teacher's architecture, and %s cannot be read, so nothing has checked that "
            "the engines serve it with a draft.",
            teacher.name,
        )
    if teacher.name.startswith(".../"):
        log.info("In the command below, replace %s with the path to the teacher's folder.", teacher.name)
    commands = serve_commands(teacher, *served)
    if architecture.needs_vllm:
        commands.pop("sglang", None)
    if not commands:
        log.warning("No known engine can serve %s with this draft and the settings that made the cache.", teacher.name)
    return commands


def _survey(spec: DraftSpec, data: TrainingData, train: TrainSettings, device: torch.device) -> dict[str, Tensor]:
    """Choose a new draft's vocabulary. When a run resumes, the checkpoint's vocabulary replaces it."""
    ledgers, size = spec.ledgers, spec.architecture.draft_vocab_size
    if spec.init or size == ledgers[0].plan.identity.targets.vocab_size:
        return {"token_ids": torch.arange(size)}
    log.info("Choosing the %s tokens with the most teacher mass.", f"{size:,}")
    shares = data.schedule(train, sized=not train.follow).weights
    return {"token_ids": choose_vocabulary(ledgers, list(map(float, shares)), size, device)}

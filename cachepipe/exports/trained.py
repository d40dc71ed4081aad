"""Read a run's folder, and get one of its models as a folder in fp32, whether or not the run has finished."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cachepipe.cache.assets import cached_tokenizer
from cachepipe.cache.locate import open_ledger
from cachepipe.config.models import ModelSettings
from cachepipe.config.recipe import Recipe, load_recipe
from cachepipe.data import Renderer
from cachepipe.errors import CachepipeError, InputError
from cachepipe.models.comparing import TOLERANCES, plain_logits, portable_attention
from cachepipe.models.lazy import lazy_copy, materialize
from cachepipe.models.loading import ModelSource, load_tokenizer, teacher_source
from cachepipe.models.processor import Processor, has_processor
from cachepipe.student.build import StudentSpec, build_student, student_source
from cachepipe.student.calibration import calibrated_state
from cachepipe.student.chat import ChatFormat, cached_chat_format
from cachepipe.student.export import check_student, write_student
from cachepipe.student.provenance import (
    FOLDER,
    ModelName,
    Origins,
    Provenance,
    provenance_of,
    read_provenance,
    with_lineage,
)
from cachepipe.student.train import student_spec
from cachepipe.training.distributed import DistContext
from cachepipe.training.run_folder.checkpoints import Checkpoints, TrainState
from cachepipe.training.run_folder.folder import RUN, RunRecord, read_run
from cachepipe.training.run_folder.metrics import diverged_at
from cachepipe.training.run_folder.saved_models import PROBE_TOKENS, read_best, read_probe

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
_PROBE_TEXT = (
    "A model is exported so that somebody can serve it. It must then give the answers that it gave in training."
)


@dataclass(frozen=True)
class Run:
    """A training run, as read from its folder."""

    path: Path
    recipe: Recipe
    record: RunRecord
    provenance: Provenance
    tokenizer: Any  # with the template that was trained
    probe: Tensor  # the token ids on which an export is checked
    processor: Processor | None = None  # if the student has an image tower

    def model_source(self, folder: Path) -> ModelSource:
        """Describe a model that this run saved in `folder`."""
        settings = self.recipe.student.model_copy(update={"revision": None})
        return ModelSource(str(folder), "student", settings, sees_images=bool(self.processor))


@dataclass(frozen=True)
class TrainedModel:
    """One model of a run."""

    checkpoint: str  # final, best or latest
    step: int | None  # None for the `final/` of a run that has since been extended
    folder: Path


def open_run(name: str, export_recipe: Recipe) -> Run:
    """Read a run. `export_recipe` may say where the student's files have moved to."""
    path = Path(name).expanduser().resolve()
    if not (path / RUN).is_file():
        above = next((each for each in Path(name).expanduser().absolute().parents[:2] if (each / RUN).is_file()), None)
        advice = f"Give {above}, and choose its model with --checkpoint." if above else "Give the --out of `train`."
        raise InputError(f"{name} is not a run's folder: it has no {RUN}. {advice}")
    record = read_run(path)
    if record.command == "draft":
        raise InputError(f"{name} holds a draft, which needs no export: an engine loads its best/ or final/ as it is.")
    if not (path / "recipe.toml").exists():
        raise _no_model(path, "It ended before it began to train")
    recipe, provenance = load_recipe(path / "recipe.toml"), read_provenance(path)
    located: dict[str, Any] = {"attention": portable_attention(recipe.student.attention)}
    located["quantize_experts"] = record.identity["student"].get("quantize_experts", True)
    if provenance:
        located |= {"model": provenance.student.name, "revision": provenance.student.revision}
    elif (weights := record.identity["student_weights"]).startswith("revision "):
        located["revision"] = weights.removeprefix("revision ")
    if export_recipe.student.model:
        located |= {"model": export_recipe.student.model} | (
            {"revision": None} if Path(export_recipe.student.model).exists() else {}
        )
    located["trust_remote_code"] = recipe.student.trust_remote_code or export_recipe.student.trust_remote_code
    recipe = recipe.model_copy(
        update={"student": recipe.student.model_copy(update=located), "storage": export_recipe.storage}
    )
    if provenance:
        trust = recipe.student.trust_remote_code
        tokenizer = load_tokenizer(str(path / FOLDER), role="student", trust_remote_code=trust)
    else:
        provenance, tokenizer = _derive_provenance(recipe, record)
    probe = read_probe(path)
    if probe is None:
        probe = torch.tensor(tokenizer(_PROBE_TEXT)["input_ids"][:PROBE_TOKENS])
    processor = None
    if has_processor(path / FOLDER):
        processor = Processor.stored(ModelSource(str(path / FOLDER), "student", ModelSettings()), tokenizer)
    return Run(path, recipe, record, provenance, tokenizer, probe, processor)


def trained_model(run: Run, checkpoint: str | None, scratch: Path) -> TrainedModel:
    """Find the model that `checkpoint` names. The latest checkpoint is first converted to a model in `scratch`."""
    result, final, best = run.record.result, run.path / "final", read_best(run.path)
    was_asked_for = checkpoint is not None
    checkpoint = checkpoint or ("final" if result and final.is_dir() else "latest")
    if checkpoint == "final":
        if not final.is_dir():
            raise InputError(f"{run.path} has no final model, since it is not finished. Give --checkpoint latest.")
        if not result:
            log.warning(
                "The run has been extended since final/ was written. --checkpoint latest gives its newest model."
            )
        return TrainedModel("final", result["steps"] if result else None, final)
    if checkpoint == "best":
        if not best:
            raise InputError(f"{run.path} has no best model, since it has no held-out result. Leave --checkpoint out.")
        if not best["step"]:
            log.warning("The best model is that of step 0, which is not trained at all.")
        return TrainedModel("best", best["step"], (run.path / "best").resolve())
    return TrainedModel("latest", _write_latest(run, scratch, even_if_diverged=was_asked_for), scratch)


def _write_latest(run: Run, folder: Path, *, even_if_diverged: bool) -> int:
    """Write the model of the latest checkpoint that is complete and gives finite logits. Returns its step."""
    checkpoints = Checkpoints(run.path, run.record.identity, DistContext(CPU))
    student = None
    for path, state in _healthy_first(run, checkpoints, even_if_diverged=even_if_diverged):
        if student is None:
            student = build_student(_student_spec(run), CPU)
            materialize(student.model, CPU)
        model = student.model
        trainable = {
            f"weight/model.{name}": each.detach() for name, each in model.named_parameters() if each.requires_grad
        }
        checkpoints.load(trainable | calibrated_state(model), path)
        half = any(weight.dtype == torch.bfloat16 for weight in model.parameters())
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            expected = plain_logits(model, run.probe)
        if not expected.isfinite().all():
            log.warning("%s gives logits that are not finite, so it is skipped.", path)
            continue
        folder.mkdir()
        write_student(student, {name: lazy_copy(weight) for name, weight in model.state_dict().items()}, folder)
        spec = student.spec
        del student, model, trainable  # the check must not hold the model a second time
        check_student(spec, folder, run.probe, expected, TOLERANCES["bf16" if half else "fp32"])
        return state.step
    raise _no_model(run.path, "It has no good checkpoint")


def _healthy_first(run: Run, checkpoints: Checkpoints, *, even_if_diverged: bool) -> Iterator[tuple[Path, TrainState]]:
    """Yield the complete checkpoints, newest first. Checkpoints from after a divergence come last, or are refused."""
    failed_step, diverged = run.record.not_finite_at, []
    start = failed_step and diverged_at(run.path, failed_step)
    for path, state in checkpoints.whole():
        if start and start != failed_step and state.step >= start - 1:
            diverged.append((path, state))
        else:
            yield path, state
    if not (start and diverged):
        return
    problem = (
        f"The loss was already large at step {start}, and no good checkpoint is older, so the model of step "
        f"{diverged[0][1].step} is probably of no use."
    )
    cure = "Run the training again with a lower --lr"
    if (best := read_best(run.path)) and 0 < best["step"] < start - 1:
        cure += f", or give --checkpoint best for the model of step {best['step']}"
    if (run.path / "final").is_dir():
        cure += ", or give --checkpoint final for the model from before the run was extended"
    if not even_if_diverged:
        raise InputError(f"{problem} {cure}. To export it all the same, give --checkpoint latest.")
    log.warning("%s %s.", problem, cure)
    yield from diverged


def _student_spec(run: Run) -> StudentSpec:
    """Describe the original student. A checkpoint holds only trainable weights, so the original must be unchanged."""
    settings = run.recipe.student.model_copy(update={"dtype": run.provenance.compute_dtype})
    advice = "A checkpoint needs the student that it began with. Say where that is with --set student.model=PATH."
    try:
        source = student_source(settings, run.recipe.storage).with_images(bool(run.processor))
        unchanged = source.fingerprint == run.record.identity["student_weights"]
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    if not unchanged:
        raise InputError(f"{source.name} is not the student that {run.path} was trained from. {advice}")
    return StudentSpec(source, run.tokenizer, settings, run.recipe.lora, run.recipe.train.seed, processor=run.processor)


def _derive_provenance(recipe: Recipe, record: RunRecord) -> tuple[Provenance, Any]:
    """Reconstruct the provenance of a run that recorded none, from its student and its caches or its teacher."""
    try:
        source = student_source(recipe.student, recipe.storage)
        if record.command == "rounds":
            teacher = teacher_source(recipe.teacher, recipe.storage)
            borrowed, tokenizer = teacher.tokenizer(), (source if source.has_tokenizer() else teacher).tokenizer()
            Renderer(borrowed, recipe.data)  # this gives the tokenizer the user's own template
            formats = [ChatFormat(borrowed, recipe.data.template_kwargs, [], may_hold_chats=True)]
            teachers = [ModelName(name=teacher.name, revision=teacher.revision)]
            origins = Origins(teachers=teachers, sources=[each.path for each in recipe.data.sources])
        else:
            ledgers = [open_ledger(name, recipe.storage) for name in recipe.train.manifests]
            tokenizer = source.tokenizer() if source.has_tokenizer() else cached_tokenizer(ledgers[0])
            formats = [cached_chat_format(ledger, tokenizer) for ledger in ledgers]
            origins = Origins.of_caches(ledgers)
        spec = student_spec(recipe, source, tokenizer, formats)
        return provenance_of(with_lineage(spec, origins), CPU), tokenizer
    except CachepipeError as error:
        raise InputError(
            f"{error} This run has no provenance folder, so its student and its caches or its teacher must be where "
            "its recipe.toml says. Correct that file if they have moved."
        ) from None


def _no_model(run: Path, reason: str) -> InputError:
    others = [name for name in ("final", "best") if (run / name).is_dir()]
    advice = f"Give --checkpoint {others[0]}." if others else "Run its training command again."
    return InputError(f"There is no model to export in {run}. {reason}. {advice}")

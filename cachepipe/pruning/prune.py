"""`cachepipe prune`: choose blocks, then widths or experts, refit what is left, and write the model."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cachepipe.cache.format.records import json_checksum
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.config.models import DEFAULT_CPU_TOKENS, DEFAULT_GPU_TOKENS
from cachepipe.config.recipe import Recipe, required
from cachepipe.errors import CachepipeError, InputError
from cachepipe.models.cards import lineage_of, with_licences, write_card
from cachepipe.models.comparing import TOLERANCES, plain_logits
from cachepipe.models.devices import available_devices, compute_dtype, explain_out_of_memory
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.processor import carried_processor
from cachepipe.models.saving import BadExportError, check_logits, complete_folder, convert_weights_, published_dtype
from cachepipe.models.transforms import surgery
from cachepipe.models.transforms.experts import Routing, keep_experts
from cachepipe.models.transforms.portability import make_portable
from cachepipe.models.transforms.width import FAMILIES, KeptParts, Widths, is_llama_like, narrow
from cachepipe.models.weight_files import save_model
from cachepipe.pruning.depth import choose_blocks, depth_passes
from cachepipe.pruning.experts import CORRECTION_SHARES, choose_experts, correct_routers_
from cachepipe.pruning.gates import choose_parts
from cachepipe.pruning.refit import REFIT_PASSES, refit_
from cachepipe.pruning.runner import (
    Excerpt,
    Runner,
    RunOptions,
    TrainingSample,
    count_tokens,
    held_out_documents,
    training_sample,
)
from cachepipe.pruning.sizes import Cut, plan_cut
from cachepipe.results.base import Metrics
from cachepipe.results.models import PruneResult, Refit
from cachepipe.runtime.local_output import StagedOutput, local_out, read_record, write_record
from cachepipe.runtime.logs import progress
from cachepipe.runtime.output import Earlier, Identity, model_damage
from cachepipe.student.build import student_source
from cachepipe.student.metrics import approximation
from cachepipe.student.provenance import Origins
from cachepipe.student.tokenizer import checked_tokenizer
from cachepipe.version import VERSION

log = logging.getLogger(__name__)
_BATCH_TOKENS = {"cpu": 1024, "cuda": 2048}
_PROBE_TOKENS = 64
_HASHED = "hash:"
_OUT_OF_MEMORY = (
    "Out of memory while pruning, which holds the whole model and its pruned copy on one device. Lower "
    "train.micro_batch_tokens or --tokens, or set train.gradient_checkpointing = true."
)


class PruneOutput(StagedOutput[PruneResult]):
    """A model's folder, with `prune.json`. The work folder keeps the chosen blocks and widths for resuming."""

    noun = "a pruned model"
    work_suffix = "pruning"

    def __init__(self, path: Path, identity: Identity, *, student: str, cache: str) -> None:
        super().__init__(path, path / "prune.json")
        self.identity = identity
        # The result has these, but the record does not, because it is shared along with the model.
        self._locations = {"model": str(path), "student": student, "cache": cache}

    def parse(self, record: Any) -> Earlier[PruneResult]:
        return Earlier(_stored_identity(record), PruneResult.model_validate(record["result"] | self._locations))

    def damage(self, result: PruneResult) -> str | None:
        return model_damage(self.path)

    def stage_record(self, result: PruneResult) -> None:
        stored = {key: value for key, value in result.to_dict().items() if key not in self._locations}
        write_record(self.staged(self.record_path), {"identity": self.identity, "result": stored})

    def remembered(self, name: str, choose: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the choice that an interrupted call stored under `name`, or else make the choice and store it."""
        path = self.work_folder / f"{name}.json"
        stored = read_record(path, lambda record: (_stored_identity(record), dict(record["result"])))
        if stored and stored[0] == self.identity:
            log.info("Resuming: the %s are already chosen.", name)
            return stored[1]
        choice = choose()
        write_record(path, {"identity": self.identity, "result": choice})
        return choice


@dataclass(frozen=True)
class _Kept:
    """The parts of the whole model that stay. None means all of that kind."""

    layers: list[int]
    parts: KeptParts | None = None
    experts: list[list[int]] | None = None


@dataclass(frozen=True)
class PruneJob:
    """Everything that is decided before the model loads."""

    source: ModelSource
    tokenizer: Any
    ledger: Ledger
    cut: Cut
    refits: bool
    seed: int
    sample: TrainingSample
    held_out: list[Excerpt]
    output: PruneOutput


def prune_model(recipe: Recipe) -> PruneResult:
    """Prune the recipe's student to the sizes under `[prune]`, and save it."""
    settings, student = recipe.prune, recipe.student
    path = local_out(required(settings.out, "--out", "prune.out"), "folder").resolve()
    name, *others = required(recipe.train.manifests, "--manifest", "train.manifests")
    if others:
        raise InputError("prune is guided by one cache.", "Give one --manifest.")
    source = student_source(student, recipe.storage)
    cut = plan_cut(source, settings)
    device = available_devices(student.devices, role="student")[0]
    ledger = open_ledger(name, recipe.storage)
    ledger.require_manifest()
    ledger.refuse_images("`prune`", "Use a cache of text alone, or give `train` --keep-layers.")
    tokenizer = checked_tokenizer(source, [ledger])
    identity = {
        "student": {"weights": source.fingerprint, "tokenizer": _hashed(student.tokenizer), "dtype": student.dtype},
        "cache": ledger.plan.id,
        "prune": settings.model_dump(exclude={"out"} if cut.heeds_engines else {"out", "portable"}),
        "train": {"seed": recipe.train.seed},
    }
    output = PruneOutput(path, identity, student=source.name, cache=ledger.store.location)
    with output.locked():
        if result := output.finished(identity):
            return result

        budget = settings.tokens or (DEFAULT_CPU_TOKENS if device.type == "cpu" else DEFAULT_GPU_TOKENS)
        sample = training_sample(ledger, budget, recipe.train.seed)
        held_out = held_out_documents(ledger, recipe.eval.max_tokens)
        refits = settings.refit and bool(cut.experts or is_llama_like(source.meta_model))
        if settings.refit and not refits:
            log.info("Skipping the refit, which works only after --experts, and for %s.", FAMILIES)
        job = PruneJob(source, tokenizer, ledger, cut, refits, recipe.train.seed, sample, held_out, output)
        batch_tokens = recipe.train.micro_batch_tokens or _BATCH_TOKENS[device.type]
        dtype = compute_dtype(student.dtype, device)
        options = RunOptions(
            device, dtype, student.layout, batch_tokens, recipe.train.gradient_checkpointing, student.share_prefixes
        )
        with explain_out_of_memory(_OUT_OF_MEMORY):
            return _run(job, options)


def _run(job: PruneJob, options: RunOptions) -> PruneResult:
    """Prune the model, then reload the saved copy to check and evaluate it, and publish it."""
    _log_limits(job)
    cost = _log_cost(job)
    with progress("prune", total=cost) as bar, job.output.staging():
        options, folder = replace(options, advance=bar.update), job.output.staged(job.output.path)
        result, probe, logits = _prune_into(folder, job, options, cost)  # both models are freed when this returns
        settings = job.source.settings.model_copy(update={"revision": None, "tokenizer": None})
        saved = _load(ModelSource(str(folder), "student", settings), options)
        try:
            is_exact = options.device.type == "cpu" and options.dtype == torch.float32 and result.dtype == "float32"
            check_logits(_logits(saved, probe), logits, TOLERANCES["fp32" if is_exact else "bf16"])
        except BadExportError as error:
            raise CachepipeError(f"Nothing was written, because the saved model failed its check: {error}.") from None
        result = result.model_copy(update={"eval_after": _evaluate(saved, job)})
        bar.update(cost - bar.n)  # the passes that a resumed run skipped
        job.output.stage_record(result)
    return result


def _prune_into(folder: Path, job: PruneJob, options: RunOptions, cost: int) -> tuple[PruneResult, Tensor, Tensor]:
    """Prune the model, and save it in `folder`.

    Returns the result without `eval_after`, a few token ids, and the pruned model's logits for them.
    """
    whole, cut, sample = _load(job.source, options), job.cut, job.sample
    eval_before = _evaluate(whole, job)
    kept = _choose(whole, job)
    if kept.experts:  # the kept experts are copied, and a GPU that fits the model may not fit both
        whole.model.to("cpu")
    pruned, refit = _refitted(whole, kept, sample) if job.refits else (_cut(whole, kept), None)

    probe = sample.trial[0].input_ids[:_PROBE_TOKENS]
    logits = _logits(pruned, probe)  # taken before `make_portable`, so that the check covers that too
    with pruned.backbone.plain():  # keeps cachepipe's attention implementation out of the saved config
        model = make_portable(pruned.model) if cut.saved_config else pruned.model
        convert_weights_(model, published_dtype(job.source))
        save_model(model, folder)
        complete_folder(folder, model, job.tokenizer, (), carried_processor(job.source, job.tokenizer))
    lineage = Origins.of_caches([job.ledger]).taught(lineage_of(job.source), "pruned")
    sizes = f"{cut.layers} blocks" + (f" of {cut.experts} experts" if cut.experts else "")
    summary = f"Pruned with cachepipe {VERSION}, to {sizes} and {_count_parameters(model):,} parameters."
    routing = Routing.of(whole.model) if cut.experts else None
    write_card(with_licences(lineage), folder, "A pruned model", summary, tags=["pruning", "cachepipe"])

    result = PruneResult(
        model=job.output.location,
        student=job.source.name,
        cache=job.ledger.store.location,
        parameters_before=_count_parameters(whole.model),
        parameters=_count_parameters(model),
        layers_before=cut.depth,
        kept_layers=kept.layers,
        widths_before=asdict(Widths.of(whole.model)) if cut.widths else None,
        widths=asdict(cut.widths) if cut.widths else None,
        experts_before=routing.experts if routing else None,
        kept_experts=kept.experts,
        refit=refit,
        dtype=str(published_dtype(job.source)).removeprefix("torch."),
        tokens=sample.tokens,
        processed_tokens=cost,
        eval_before=eval_before,
        eval_after=None,
    )
    return result, probe, logits


def _choose(whole: Runner, job: PruneJob) -> _Kept:
    """Choose the blocks to keep, and then their experts, or their neurons, heads and channels."""
    cut, excerpts = job.cut, job.sample.calibration
    kept = _Kept(list(range(cut.depth)))
    if cut.layers < cut.depth:
        chosen = job.output.remembered(
            "blocks", lambda: {"layers": choose_blocks(whole, cut.layers, job.sample.trial, cut.pattern)}
        )
        kept = _Kept(chosen["layers"])
    if count := cut.experts:
        chosen = job.output.remembered(
            "experts", lambda: {"experts": choose_experts(_cut(whole, kept), count, excerpts, job.seed)}
        )
        return replace(kept, experts=chosen["experts"])
    if widths := cut.widths:
        chosen = job.output.remembered(
            "widths", lambda: asdict(choose_parts(_cut(whole, kept), widths, excerpts, job.seed))
        )
        return replace(kept, parts=KeptParts(**chosen))
    return kept


def _refitted(whole: Runner, kept: _Kept, sample: TrainingSample) -> tuple[Runner, Refit]:
    """Cut the model and refit it. If the refit does not lower the loss, return the plain cut instead."""
    pruned = _cut(whole, kept)
    plain_loss = pruned.mean_loss(sample.trial)
    if kept.experts:
        refit_loss = correct_routers_(pruned, sample)
    else:
        channels = kept.parts.channels if kept.parts else list(range(Widths.of(whole.model).hidden_size))
        refit_(whole, pruned, kept.layers, channels, sample.calibration)
        refit_loss = pruned.mean_loss(sample.trial)
    refit = Refit(kept=refit_loss < plain_loss, loss_without=_finite(plain_loss), loss_with=_finite(refit_loss))
    if not refit.kept:
        del pruned  # free it before cutting again
        pruned = _cut(whole, kept)
    return pruned, refit


def _load(source: ModelSource, options: RunOptions) -> Runner:
    """Load a model without rounding: in bf16 if it is both stored and run in bf16, and otherwise in fp32."""
    dtype = torch.bfloat16 if published_dtype(source) == options.dtype == torch.bfloat16 else torch.float32
    return Runner(source.load(dtype, device_map=options.device), options)


def _cut(whole: Runner, kept: _Kept) -> Runner:
    with whole.backbone.plain():
        model = surgery.keep_layers(whole.model, kept.layers, device=whole.model.device)
    if kept.experts:
        model = keep_experts(model, kept.experts)
    return Runner(narrow(model, kept.parts) if kept.parts else model, whole.options)


def _logits(runner: Runner, input_ids: Tensor) -> Tensor:
    with runner.backbone.plain():
        return plain_logits(runner.model, input_ids)


def _evaluate(runner: Runner, job: PruneJob) -> Metrics | None:
    """Measure the held-out loss, and name it as `eval` does."""
    if not job.held_out:
        return None
    kind = job.ledger.plan.identity.target_kind
    name = "cross_entropy" if kind == "none" else "forward_kl"
    metrics = Metrics(loss_tokens=sum(len(each.positions) for each in job.held_out), **approximation([kind]))
    approximate = [name] if name in metrics.approximate else []
    return metrics.model_copy(update={name: _finite(runner.mean_loss(job.held_out)), "approximate": approximate})


def _log_limits(job: PruneJob) -> None:
    cut = job.cut
    if cut.pattern:
        fitting = [count for count, kind in enumerate(cut.pattern[:-1], 1) if kind == cut.pattern[-1]]
        advice = ""
        if fitting and cut.layers not in fitting:
            nearest = min(fitting, key=lambda count: abs(count - cut.layers))
            advice = f" So the last block must go, which is often costly. With --layers {nearest} it could stay."
        log.info("The blocks that stay will follow the model's pattern of kinds, which engines assume.%s", advice)
    if cut.saved_config and cut.saved_config.model_type != job.source.config.model_type:
        log.info("The model will be saved as an equivalent Llama, since no engine loads a Qwen2 of these widths.")
    if job.ledger.plan.identity.targets.kind == "none":
        log.info("The cache holds tokens only, so parts are chosen by the cross-entropy on its text, and not by KL.")
    if not job.ledger.require_manifest().counts.eval_documents:
        log.warning("The cache has no held-out documents, so the pruned model is not evaluated.")


def _log_cost(job: PruneJob) -> int:
    """Log the passes that the job will make. Returns the total number of tokens in those passes."""
    cut, sample = job.cut, job.sample
    checks = 1 + len(CORRECTION_SHARES) if cut.experts else 2
    steps = [  # purpose, number of passes, kind of pass, documents
        ("choosing blocks", depth_passes(cut.depth, cut.layers), "forward", sample.trial),
        ("choosing widths", int(cut.widths is not None), "forward and backward", sample.calibration),
        ("choosing experts", int(cut.experts is not None), "forward and backward", sample.calibration),
        ("correcting the routers", int(job.refits and bool(cut.experts)), "forward and backward", sample.calibration),
        ("the refit", REFIT_PASSES * (job.refits and not cut.experts), "forward", sample.calibration),
        ("checking the refit", checks * job.refits, "forward", sample.trial),
        ("evaluating", 2, "forward", job.held_out),
    ]
    lines, total = [], 0
    for purpose, passes, kind, excerpts in steps:
        if passes and (tokens := count_tokens(excerpts)):
            split = "held-out" if excerpts is job.held_out else "training"
            lines.append(
                f"  {purpose}: {passes} {kind} pass{'es' if passes > 1 else ''} over {tokens:,} {split} tokens"
            )
            total += passes * tokens
    log.info("Pruning %s will run it on %s tokens in all:\n%s", job.source.name, f"{total:,}", "\n".join(lines))
    return total


def _hashed(name: str | None) -> str | None:
    """Replace a name with its hash, since it may be a local path and the record is shared along with the model."""
    return name if name is None or name.startswith(_HASHED) else _HASHED + json_checksum(name)


def _stored_identity(record: Any) -> Identity:
    """Return a record's identity. Some stored records lack `experts`, or have the tokenizer's name and not its hash."""
    student, sizes = record["identity"]["student"], {"experts": None} | record["identity"]["prune"]
    return {**record["identity"], "student": student | {"tokenizer": _hashed(student["tokenizer"])}, "prune": sizes}


def _count_parameters(model: Model) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None

"""`cachepipe eval`: a student's metrics on a cache, and against a live teacher."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.records import SYSTEM_PROMPT_KEY
from cachepipe.config.recipe import Recipe, required
from cachepipe.errors import InputError
from cachepipe.logs import progress
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import available_devices
from cachepipe.models.loading import teacher_source
from cachepipe.models.placement import load_teacher_backbone
from cachepipe.student.build import Student, StudentSpec, load_for_inference, student_source
from cachepipe.student.loss_spec import resolve_cached_loss
from cachepipe.student.objective import DistillObjective
from cachepipe.student.tokenizer import checked_tokenizer
from cachepipe.targets import ExactTargets, LMHead
from cachepipe.tensors import move
from cachepipe.training.collate import MicroBatch, TeacherOutputs
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import eval_chunks, evaluate, make_collator
from cachepipe.training.loader import capped
from cachepipe.training.metrics import finite_or_none
from cachepipe.training.sampler import Example, ZippedCaches

log = logging.getLogger(__name__)
EvalSplit = Literal["eval", "train", "all"]


def evaluate_student(
    recipe: Recipe, manifests: Sequence[str], *, split: EvalSplit, live_teacher: bool, max_tokens: int | None
) -> dict[str, Any]:
    """Measure a student on one split of a cache and, with `live_teacher`, against the teacher itself.

    The student is pruned, grown or quantised first, if its settings say so.
    """
    named = manifests or ([recipe.eval.manifest] if recipe.eval.manifest else recipe.train.manifests)
    name, *others = required(named, "--manifest", "train.manifests")
    if others:
        raise InputError("eval measures against one cache at a time. Give one --manifest.")
    ledger = open_ledger(name, recipe.storage)
    counts, targets = ledger.require_manifest().counts, ledger.plan.identity.targets
    tokens = {"eval": counts.eval_tokens, "train": counts.tokens - counts.eval_tokens, "all": counts.tokens}[split]
    if not tokens:
        raise InputError(f"The {split} split of {ledger.store.location} is empty. Give --split all.")
    loss = recipe.loss.model_copy(update={"hidden": [], "ce_weight": None, "divergence": "forward_kl"})
    # Where the cache cannot give metrics at this temperature, a live teacher still can.
    from_cache = (
        not live_teacher
        or targets.kind == "exact"
        or (targets.sparse and loss.temperature in (None, targets.temperature))
    )
    specs = resolve_cached_loss([ledger], loss) if from_cache else []
    source = student_source(recipe.student, recipe.storage)
    tokenizer = checked_tokenizer(source, [ledger], may_borrow=recipe.student.random_init)

    dist = DistContext(available_devices(recipe.student.devices, role="student")[0])
    spec = StudentSpec(source, tokenizer, recipe.student, recipe.lora, recipe.train.seed)
    student = Student(spec, load_for_inference(spec, torch.float32, dist.device))
    objective = DistillObjective(student, specs, loss, dist.device, "forward_kl")
    objective.prepare()
    collator = make_collator(objective, recipe.train.micro_batch_tokens, dist)

    def examples() -> Iterator[Example]:
        held_out = {"eval": True, "train": False, "all": None}[split]
        found = ZippedCaches.of(ledger, by_ranges=split == "eval").in_production_order(held_out=held_out)
        with progress("eval", total=None if max_tokens else tokens) as bar:
            for example in capped(found, max_tokens) if max_tokens else found:
                yield example
                bar.update(example.tokens)

    temperature = loss.temperature or targets.temperature
    metrics = evaluate(objective, eval_chunks(examples(), collator, dist), dist) if from_cache else None
    if live_teacher:
        rescore = partial(_rescore, *_load_teacher(recipe, ledger), temperature)
        with_views = replace(collator, reads_teacher_views=ledger.plan.identity.has_context)
        dense = evaluate(objective, eval_chunks(examples(), with_views, dist), dist, rescore)
        metrics = dense and {**dense, "approximate": [], "from_cache": metrics and finite_or_none(metrics)}
    if metrics is None:
        raise InputError("loss.skip_first leaves no token to evaluate. Lower it.")
    return {
        **finite_or_none(metrics),
        "student": source.name,
        "cache": ledger.store.location,
        "split": split,
        "temperature": temperature,
        "dense": live_teacher,
    }


def _load_teacher(recipe: Recipe, ledger: Ledger) -> tuple[Backbone, LMHead]:
    settings = recipe.teacher
    source = teacher_source(settings, recipe.storage)
    checked_tokenizer(source, [ledger])
    if (cached := ledger.plan.identity.teacher) and cached.fingerprint != source.fingerprint:
        log.warning("%s is not the teacher that wrote this cache, %s.", source.name, cached.name)
    if settings.system_prompt not in (None, ledger.plan.identity.data.get(SYSTEM_PROMPT_KEY)):
        log.warning("teacher.system_prompt has no effect on `cachepipe eval`: the teacher reads what the cache holds.")
    devices = available_devices(settings.devices, role="teacher")[: settings.devices_per_worker]
    backbone = load_teacher_backbone(source, settings, devices)
    return backbone, backbone.lm_head().cut(ledger.plan.identity.targets.vocab_size)


@torch.no_grad()
def _rescore(backbone: Backbone, lm_head: LMHead, temperature: float, batch: MicroBatch) -> MicroBatch:
    """The batch with the live teacher's whole distribution in place of the cache's targets."""
    views = batch.teacher_views or [None] * len(batch.input_ids)
    texts = [
        torch.from_numpy(view.input_ids) if view else ids for ids, view in zip(batch.input_ids, views, strict=True)
    ]
    lengths = [len(ids) for ids in texts]
    states: dict[int, torch.Tensor] = {}
    for indices in backbone.batches(lengths, sum(map(len, batch.input_ids))):
        final = backbone.run([texts[index] for index in indices])["final"]
        states |= dict(zip(indices, final.split([lengths[index] for index in indices]), strict=True))
    (group,) = batch.groups
    rows, start = [], 0
    for index, (ids, view) in enumerate(zip(batch.input_ids, views, strict=True)):
        positions = group.positions[(group.positions >= start) & (group.positions < start + len(ids))] - start
        if view:  # the same learned tokens lie elsewhere in it, and only the first ones can have been skipped
            learned = torch.from_numpy(view.loss_mask.nonzero()[0] - 1)
            positions = learned[len(learned) - len(positions) :]
        rows.append(states[index][move(positions, states[index].device)])
        start += len(ids)
    targets = ExactTargets(torch.cat(rows), lm_head, temperature, len(lm_head.weight))
    return replace(batch, groups=[replace(group, teachers=[TeacherOutputs(0, targets, {})])])

"""Distillation as an `Objective`: the student runs up to its lm_head, and the fused loss takes it from there."""

import logging
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from cachepipe.cache.format.states import StoredTargets
from cachepipe.config.training import LossSettings, SampleSettings
from cachepipe.core.divergences import DIVERGENCES, OWN_SAMPLE
from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import Ids
from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets, Targets
from cachepipe.core.tensors import block_rows, chunk_rows, move
from cachepipe.data import fitted
from cachepipe.errors import InputError
from cachepipe.kernels.blocks import expects_fused
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import evaluate_terms, fused_loss
from cachepipe.losses.hidden import HiddenMatch
from cachepipe.losses.sampled import OwnTokens
from cachepipe.models.backbone import Backbone
from cachepipe.models.comparing import plain_logits
from cachepipe.models.costs import FlopCounter, rough_activations, traced_activations
from cachepipe.models.devices import compute_dtype
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.generation import CPU_BATCH_SIZE, eos_token_ids, generate
from cachepipe.models.image_backbone import ImageBackbone, probed_for_images
from cachepipe.models.introspection import blocks, layer_widths, lm_head_layer, position_limit, text_parameters
from cachepipe.models.loading import Model
from cachepipe.models.quantization.layers import rounded_once
from cachepipe.models.transforms.lora import has_lora_dropout, set_lora_dropout
from cachepipe.student.build import Student, build_student
from cachepipe.student.calibration import calibrate_, calibrated_state, calibration_tokens
from cachepipe.student.export import StudentExporter
from cachepipe.student.guesses import ScoredTokens, add_worst
from cachepipe.student.loss_spec import LossSpec, distillation_term
from cachepipe.student.metrics import (
    SUMS,
    approximation,
    has_moved_too_far,
    kinds_for_student,
    means,
    warn_of_moved_student,
    withheld,
)
from cachepipe.training.data.collate import ImageGrouping, LossGroup, MicroBatch, PrefixGrouping
from cachepipe.training.objective import TOKENS, Costs, Footprint, Objective
from cachepipe.training.run_folder.metrics import add_up
from cachepipe.training.worst import WorstDocuments

log = logging.getLogger(__name__)
_TEXT_PROMPT_TOKENS, _LONGEST_PROMPT = 12, 512


class DistillObjective(Objective):
    """Trains a student to match cached teachers. `loss_specs` has an item for each cache. For each loss token,

        loss = (1 - ce_weight) T^2 divergence + ce_weight cross-entropy + hidden_weight hidden-state loss

    The factor T^2 keeps the gradient's size the same at any temperature T (Hinton et al. 2015, arXiv:1503.02531).
    Checkpoints name their tensors after the attributes `model` and `matches`, so those names must stay.
    """

    model: Model
    generates_text = True
    _has_warned = False
    _for_images: ImageBackbone | None = None  # set by `prepare`

    def __init__(
        self,
        student: Student,
        loss_specs: Sequence[LossSpec],
        settings: LossSettings,
        device: torch.device,
        best_metric: str,
    ) -> None:
        super().__init__(student.model, device, compute_dtype(student.spec.settings.dtype, device))
        self.student, self.loss_specs, self.settings = student, loss_specs, settings
        if (shares := student.spec.settings.share_prefixes) and has_lora_dropout(student.model):
            log.info("Prefixes are not shared, since LoRA's dropout gives each copy different states.")
            shares = False
        self.backbone = Backbone(student.model, device, student.spec.settings.layout, share_prefixes=shares)
        self.may_share_prefixes = shares and student.spec.settings.layout != "padded"
        matched = {pair.student for spec in loss_specs for pair in spec.layer_pairs}
        self.widths = layer_widths(self.model, matched, role="student")
        self.matches = nn.ModuleDict(
            {
                pair.name(cache): HiddenMatch(self.widths[pair.student], pair.teacher_width, settings.hidden_loss)
                for cache, spec in enumerate(loss_specs)
                for pair in spec.layer_pairs
            }
        )
        self.hidden_layers = [{pair.teacher for pair in spec.layer_pairs} for spec in loss_specs]
        self.skip_first, self.best_metric = settings.skip_first, best_metric
        bounds = approximation({spec.target_kind for spec in loss_specs})["approximate"]
        self.approximate = [settings.divergence] if settings.divergence in bounds else []
        self.new_parameters = {f"model.{name}" for name in student.new_parameters}
        if student.spec.settings.quantize:  # fake quantisation must round the fp32 weights, as the export will
            self.gather_dtype = None
        self.calibration_tokens = calibration_tokens(student.spec.settings, device)
        self._tower_names: list[str] = []  # of the image tower's weights that train
        if student.spec.settings.train_image_tower:
            text, named = text_parameters(self.model), self.model.named_parameters()
            self._tower_names = [name for name, weight in named if weight.requires_grad and weight not in text]

    def forward(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        with self.autocast():
            by_group = zip(batch.groups, self._states(batch, self.widths), strict=True)
            sums = add_up([self._group_sums(states, group) for group, states in by_group])
        # Under FSDP all ranks must have gradients for the same weights, whichever caches their documents came from, and
        # whether or not they have images.
        optional = [*self.matches.parameters(), *map(self.model.get_parameter, self._tower_names)]
        loss = sums["loss"] + sum(0 * weight.sum() for weight in optional)
        return loss, {name: value.detach() for name, value in sums.items()}

    def _states(self, batch: MicroBatch, layers: Collection[str]) -> list[dict[str, Tensor]]:
        """Return, for each group, the states [N, H] of `final` and the `layers` that predict its loss tokens."""
        positions = [group.positions for group in batch.groups]
        if batch.images:
            assert self._for_images
            states = self._for_images.run(batch.input_ids, batch.images, layers, positions=torch.cat(positions))
        else:
            states = self.backbone.run(batch.input_ids, layers, positions=torch.cat(positions))
        if len(positions) == 1:
            return [states]
        parts = [values.split([len(each) for each in positions]) for values in states.values()]
        return [dict(zip(states, own, strict=True)) for own in zip(*parts, strict=True)]

    def _group_sums(self, states: dict[str, Tensor], group: LossGroup) -> dict[str, Tensor]:
        """Return the summed loss of one group of loss tokens, and its parts."""
        settings, ce_weight, own = self.settings, self._ce_weight(group), self._own_tokens(group)
        terms, teacher_weights = [], []
        for teacher in group.teachers:
            spec = self.loss_specs[teacher.cache]
            if teacher.targets is not None and ce_weight < 1:
                weight = (1 - ce_weight) * spec.weight * spec.temperature**2
                targets = self._on_device(teacher.targets)
                terms.append(distillation_term(targets, self.settings, settings.divergence, weight, own))
                teacher_weights.append(spec.weight)
                if spec.target_kind == OWN_SAMPLE and settings.divergence == "reverse_kl" and not own:
                    raise InputError(
                        "The growing cache now has replies that this student did not sample, so reverse KL would be "
                        "greatly underestimated.",
                        "Cache only this student's replies, or use --exact.",
                    )
        checks = _checks(own, [term.targets for term in terms if term.divergence == "reverse_kl"])
        terms += checks.values()
        if ce_weight:
            terms.append(Term(move(group.labels, self.device), ce_weight))
        loss, term_sums = fused_loss(states["final"], self.backbone.lm_head(), terms)

        hidden_loss = zero = term_sums.new_zeros(())
        for teacher in group.teachers:
            spec = self.loss_specs[teacher.cache]
            for pair in spec.layer_pairs:
                teacher_states = teacher.hidden[pair.teacher].decode(self.device)
                distance = self.matches[pair.name(teacher.cache)](states[pair.student], teacher_states)
                hidden_loss = hidden_loss + distance * spec.weight / len(spec.layer_pairs)
        divergence = sum((weight * term_sums[index] for index, weight in enumerate(teacher_weights)), zero)
        parts = {  # name -> its sum, and whether these tokens have it
            settings.divergence: (divergence, bool(teacher_weights)),
            "cross_entropy": (term_sums[-1] if ce_weight else zero, bool(ce_weight)),
            **dict.fromkeys(("policy_gap", "unseen_mass"), (zero, False)),
            **{name: (term_sums[index], True) for index, name in enumerate(checks, len(teacher_weights))},
            "hidden_loss": (hidden_loss, any(self.loss_specs[each.cache].layer_pairs for each in group.teachers)),
        }
        sums = {"loss": loss + settings.hidden_weight * hidden_loss}
        for name, (total, applies) in parts.items():
            sums |= {name: total, name + TOKENS: zero + applies * len(group.labels)}
        return sums

    def _own_tokens(self, group: LossGroup) -> OwnTokens | None:
        """Return the group's loss tokens with their recorded log-probabilities, if this student sampled them all."""
        if not (group.policy and group.policy.student_id == self.student.spec.id):
            return None
        return OwnTokens(move(group.labels, self.device), move(torch.from_numpy(group.policy.logprobs), self.device))

    def _ce_weight(self, group: LossGroup) -> float:
        """Return the share of cross-entropy. The student's own replies get none, which would only reinforce them."""
        if not any(teacher.targets is not None for teacher in group.teachers):
            return 1.0
        return 0.0 if group.on_policy else self.loss_specs[group.teachers[0].cache].ce_weight

    def eval_step(self, batch: MicroBatch, worst: WorstDocuments) -> dict[str, Tensor]:
        return dict(zip(SUMS, self.document_sums(batch, worst).sum(0), strict=True))

    @torch.no_grad()
    def document_sums(self, batch: MicroBatch, worst: WorstDocuments) -> Tensor:
        """Return each document's `SUMS` as [documents, sums], and add the worst by `best_metric` to `worst`."""
        sums = torch.zeros(len(batch.input_ids), len(SUMS), dtype=torch.float64, device=self.device)
        with self.autocast():
            by_group, lm_head = self._states(batch, ()), self.backbone.lm_head()
            for group, states in zip(batch.groups, by_group, strict=True):
                targets = {
                    each.cache: self._on_device(each.targets) for each in group.teachers if each.targets is not None
                }
                hidden = states["final"]
                values = self._token_values(hidden, lm_head, targets, group)
                sums.index_add_(0, move(batch.documents_of(group), self.device), torch.stack([*values.values()], 1))
                if worst.count:
                    teacher = next(iter(targets.values()), None)
                    if isinstance(teacher, ExactTargets):
                        teacher = replace(teacher, lm_head=teacher.lm_head.to(self.device, self.dtype))
                    scored = ScoredTokens(values[self.best_metric].cpu(), hidden, lm_head, teacher)
                    add_worst(worst, batch, group, scored, self.student.spec.tokenizer)
        return sums

    def _token_values(
        self, hidden: Tensor, lm_head: LMHead, targets: dict[int, Targets], group: LossGroup
    ) -> dict[str, Tensor]:
        """Return each of `SUMS` per loss token [N]. Several teachers are averaged by their weights."""
        values = {name: torch.zeros(len(hidden), dtype=torch.float64, device=self.device) for name in SUMS}
        pairs = [(cache, name) for cache in targets for name in DIVERGENCES]
        own = self._own_tokens(group)
        terms = [distillation_term(targets[cache], self.settings, name, own=own) for cache, name in pairs]
        if unseen := _checks(own, [*targets.values()]).get("unseen_mass"):
            terms.append(unseen)
        terms.append(Term(labels := move(group.labels, self.device)))
        losses, agreements = evaluate_terms(hidden, lm_head, terms)
        ce_weight = self._ce_weight(group) if self.best_metric == "loss" else 1.0
        values["loss"] += ce_weight * losses[-1]
        for index, (cache, name) in enumerate(pairs):
            weight = self.loss_specs[cache].weight if len(targets) > 1 else 1.0
            values[name] += weight * losses[index]
            if name == self.settings.divergence:
                values["loss"] += (1 - ce_weight) * weight * targets[cache].temperature ** 2 * losses[index]
            if name == "forward_kl":  # a teacher's terms all count the same agreement
                values["top1_agreement"] += weight * agreements[index]
                values["teacher_cross_entropy"] += weight * self._teacher_cross_entropy(targets[cache], labels)
        values["distill_tokens"] += bool(targets)
        values["others_tokens"] += not own and any(isinstance(each, SparseTargets) for each in targets.values())
        values["unseen_mass"] += losses[-2] if unseen else 0
        values["cross_entropy"] += losses[-1]
        values["accuracy"] += agreements[-1]
        values["loss_tokens"] += 1
        return values

    def _teacher_cross_entropy(self, targets: Targets, labels: Tensor) -> Tensor | float:
        """Return the teacher's loss [N] on the text at temperature 1, or NaN if the targets do not hold it."""
        if isinstance(targets, ExactTargets):
            lm_head = targets.lm_head.to(self.device, self.dtype)
            return evaluate_terms(targets.states.to(self.dtype), lm_head, [Term(labels)])[0][0]
        assert isinstance(targets, SparseTargets)
        return -targets.label_logprobs if targets.label_logprobs is not None and targets.temperature == 1 else math.nan

    def eval_metrics(self, sums: dict[str, float], target_kinds: Collection[str]) -> dict[str, Any]:
        """Return means per loss token, in nats. `approximate` lists the metrics that the targets only approximate."""
        target_kinds = kinds_for_student(target_kinds, sums)
        unknown = set(withheld(target_kinds))
        if sums["others_tokens"]:  # a run that was begun on such a bound still ranks its models by it
            unknown.discard(self.settings.divergence)
        elif self.settings.divergence in unknown:
            self._warn_of_moving()
        loss = None if self.settings.divergence in unknown else sums["loss"] / sums["loss_tokens"]
        return {
            **means(sums),
            **dict.fromkeys(unknown),
            **({"loss": loss} if self.best_metric == "loss" else {}),
            "loss_tokens": round(sums["loss_tokens"]),
            **approximation(target_kinds),
        }

    def review_step(self, metrics: Mapping[str, Any]) -> None:
        if has_moved_too_far(metrics.get("unseen_mass", 0) * metrics["loss_tokens"], metrics["loss_tokens"]):
            self._warn_of_moving()

    def _warn_of_moving(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_of_moved_student("reverse KL is underestimated in training, and left out of evaluations")

    def generate_replies(self, documents: Sequence[Tokenized], max_new_tokens: int) -> list[tuple[str, str]]:
        tokenizer, limit = self.student.spec.tokenizer, position_limit(self.model)[0] or sys.maxsize
        documents = [fitted(each, self.processor) for each in documents] if self.processor else documents
        prompts = [document.first(min(_prompt_length(document), limit - 1)) for document in documents]
        pairs = zip(prompts, self._greedy(prompts, max_new_tokens, in_lockstep=True), strict=True)
        return [(prompt.shown(tokenizer.decode), tokenizer.decode(reply.tolist())) for prompt, reply in pairs]

    def greedy_replies(self, prompts: Sequence[Tokenized], max_new_tokens: int, *, in_lockstep: bool) -> list[Ids]:
        return self._greedy(prompts, max_new_tokens, in_lockstep=in_lockstep)  # FSDP's entry points must not nest

    def _greedy(self, prompts: Sequence[Tokenized], max_new_tokens: int, *, in_lockstep: bool) -> list[Ids]:
        """Generate greedy replies.

        `in_lockstep`, generation does not stop at an end token and the batch size is fixed, so that all ranks make the
        same number of forward passes. The replies are truncated afterwards.
        """
        if not prompts:
            return []
        tokenizer = self.student.spec.tokenizer
        eos_ids, size = self.eos_ids(tokenizer), CPU_BATCH_SIZE if in_lockstep else None
        with self.generating(), torch.compiler.set_stance("force_eager"):
            replies = generate(
                self.backbone,
                [each.input_ids for each in prompts],
                [[0]] * len(prompts),
                SampleSettings(temperature=0, max_new_tokens=max_new_tokens, batch_size=size),
                max_length=position_limit(self.model)[0] or sys.maxsize,
                eos_ids=() if in_lockstep else eos_ids,
                vocab_size=len(tokenizer),
                images=[each.images for each in prompts],
                processor=self.processor,
            )
        return [ids[: np.append(np.isin(ids, eos_ids), True).argmax() + 1] for ids, _ in replies]

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Prepare for many forward passes with the same weights. A sharded student cannot keep its rounded weights."""
        with self.autocast(), nullcontext() if isinstance(self, FSDPModule) else rounded_once(self.model):
            yield

    def eos_ids(self, tokenizer: Any) -> list[int]:
        """Return the ids that end a reply: the student's own, this tokenizer's, and those that end a learned turn."""
        return eos_token_ids(self.model.generation_config, tokenizer, self.student.spec.turn_end_ids)

    def blocks(self) -> Sequence[nn.Module]:
        return list(blocks(self.model))

    def prepare(self) -> None:
        with self.autocast(), explain_model_errors(self.student.spec.source.name, "run with these settings"):
            self.backbone.probe(list(self.widths))
            if self.student.spec.fuses_blocks:
                self.backbone.fuse()
            if for_images := probed_for_images(self.backbone, self.student.spec.processor):
                self._for_images, self.processor = for_images, for_images.processor
                self.shares_images = for_images.own.shares_prefixes

    def calibrate(self, documents: Sequence[Tensor], budget: int) -> None:
        with self.autocast(), torch.compiler.set_stance("force_eager"):
            calibrate_(self.backbone, documents, budget)

    def fixed_state(self) -> dict[str, Tensor]:
        return calibrated_state(self.model)

    def micro_batches(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        return self.backbone.batches(lengths, budget)

    def prefix_grouping(self, budget: int) -> PrefixGrouping | None:
        return partial(self.backbone.prefix_batches, budget=budget) if self.backbone.shares_prefixes else None

    def image_grouping(self, budget: int) -> ImageGrouping | None:
        return partial(self._for_images.batches, budget=budget) if self._for_images else None

    def set_dropout(self, *, active: bool) -> None:
        set_lora_dropout(self.model, active=active)

    def plain_outputs(self, input_ids: Tensor) -> Tensor:
        """Return the student's logits [T, V]."""
        self.backbone.reset_rope()
        with self.backbone.plain():
            return plain_logits(self.model, input_ids)

    def exporter(self) -> StudentExporter:
        return StudentExporter(self.student, self.backbone)

    def costs(self) -> "StudentCosts":
        return StudentCosts(self)

    def _on_device(self, targets: Targets | StoredTargets) -> Targets:
        """Move targets to the device. Exact ones take the run's temperature."""
        if isinstance(targets, ExactTargets | StoredTargets) and self.settings.temperature:
            targets = replace(targets, temperature=self.settings.temperature)
        return targets.to(self.device)


class StudentCosts(Costs):
    def __init__(self, objective: DistillObjective) -> None:
        super().__init__(objective.model)
        self._objective, self._flops = objective, FlopCounter.of(objective.model)

    def flops(self, batch: MicroBatch) -> float:
        return self._flops([len(ids) for ids in batch.input_ids], batch.loss_tokens) - self._flops(batch.shared, 0)

    def footprint(self, *, sharded: bool, traced: bool) -> Footprint:
        objective = self._objective
        spec, device, dtype = objective.student.spec, objective.device, objective.dtype
        weight_dtype = objective.gather_dtype if sharded else None
        activations = None
        if traced:
            fused = spec.fuses_blocks and expects_fused(device, dtype)
            activations = traced_activations(
                build_student(spec, device, "none").model, dtype, weight_dtype, fused=fused
            )
        head, size = lm_head_layer(objective.model).weight, dtype.itemsize
        vocab_size, width = head.shape
        # The fused loss holds the lm_head's gradient in fp32, the lm_head in the dtype of the products, and a chunk of
        # logits. An exact teacher adds its own lm_head and chunk. Without Triton, blocks of the chunk are copied.
        fixed = head.numel() * (4 * head.requires_grad + size * ((weight_dtype or head.dtype) != dtype))
        exact = [each.exact_width for each in objective.loss_specs if each.exact_width]
        fixed += sum(vocab_size * size * each for each in exact)
        if device.type == "cpu":
            fixed += 4 * vocab_size * block_rows(vocab_size, device) * (8 if exact else 1)
        pairs = [pair for each in objective.loss_specs for pair in each.layer_pairs]
        matched = sum(pair.teacher_width + objective.widths[pair.student] for pair in pairs)
        return Footprint(
            activations or rough_activations(objective.model, dtype, weight_dtype),
            loss_fixed=fixed,
            loss_per_token=12 * width + 4 * sum(exact) + 20 * matched,
            logits_per_token=vocab_size * size * (1 + len(exact)),
            logits_rows=chunk_rows(vocab_size, dtype, device),
        )


def _checks(own: OwnTokens | None, targets: Sequence[Targets | Tensor]) -> dict[str, Term]:
    """Return the terms that measure how far the student has moved since it sampled its `own` tokens."""
    checked: dict[str, Targets | Tensor] = {"policy_gap": own.ids} if own else {}
    for each in targets[:1] if own else ():
        if isinstance(each, SparseTargets) and each.log_counts is not None:
            checked["unseen_mass"] = each
    return {name: Term(each, 0.0, own=own, checks_own=True) for name, each in checked.items()}


def _prompt_length(document: Tokenized) -> int:
    """Return the number of tokens before the first loss token. For plain text, the first few are the prompt."""
    first_learned = int(document.loss_mask.argmax()) if document.loss_mask.any() else len(document.input_ids)
    longest = _LONGEST_PROMPT + sum(span.stop - span.start for span in document.images)
    return min(first_learned if first_learned > 1 else _TEXT_PROMPT_TOKENS, longest)

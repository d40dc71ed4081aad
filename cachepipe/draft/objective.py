"""A draft as an `Objective`: its steps are paired with the cached targets in the fused loss."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cachepipe.config.models import DraftSettings
from cachepipe.core.lineage import Lineage
from cachepipe.core.tensors import at_least_fp32, move
from cachepipe.draft.costs import DraftCosts
from cachepipe.draft.files import DraftExporter
from cachepipe.draft.model import DraftModel, Rows, probe_logits
from cachepipe.draft.pairing import Links, Pairing, from_anchors, from_every_row, serving_rows
from cachepipe.draft.verification import Guesses
from cachepipe.kernels.blocks import DEVICE_TYPES
from cachepipe.losses.draft import DraftHead, DraftTargets, DraftVocabulary, RowScores, draft_loss, score_draft
from cachepipe.models.devices import compute_dtype
from cachepipe.models.fused_blocks import switch_on_checked
from cachepipe.training.data.collate import MicroBatch
from cachepipe.training.objective import TOKENS, Objective
from cachepipe.training.worst import WorstDocuments

log = logging.getLogger(__name__)
_HYBRID_SHARPNESS = 3.0
_FIXED_SHARES = {"kl": (1.0, 0.0), "tv": (0.1, 1.8)}  # of the KL and of 1 - a
_KNOWS_TAIL = {"sample", "exact"}  # the other kinds lack the probabilities of the teacher's tail


@dataclass(frozen=True)
class _Part:
    """The M outputs that predict the loss tokens of one cache."""

    hidden: Tensor  # [M, width]
    targets: DraftTargets
    target_rows: Tensor  # [M]
    steps: Tensor  # [M]
    links: Links  # the same on the CPU


class DraftObjective(Objective):
    """Trains a draft on the teacher's states. With a for the acceptance, step j adds `step_decay`^j times

        kl:      KL
        tv:      0.1 KL + 1.8 (1 - a),   where 2 (1 - a) is the L1 distance between the two distributions
        hybrid:  c KL + (1 - c)(1 - a),  where c = exp(-3 x the micro-batch's mean a at that step), without a gradient

    A confidence head adds, with the same weight, its binary cross-entropy against a, which there has no gradient.
    `exact_width` is the width of the caches' exact targets, or 0 if they have none. `seed` seeds the choice of anchors.
    """

    model: DraftModel
    best_metric, higher_is_better, reads_all_states = "accepted_length", True, True

    def __init__(
        self,
        model: DraftModel,
        settings: DraftSettings,
        device: torch.device,
        *,
        caches: int,
        exact_width: int,
        seed: int = 0,
        lineage: Lineage | None = None,
        compiled: bool = False,
    ) -> None:
        super().__init__(model, device, compute_dtype(settings.dtype, device))
        self.settings, self.exact_width, self._lineage, self._seed = settings, exact_width, lineage, seed
        self.depth, self._layers = model.architecture.depth, [str(layer) for layer in model.architecture.layers]
        self.hidden_layers = [self._layers] * caches
        self._may_fuse = settings.fused_blocks and not compiled  # torch.compile does its own fusing
        self._is_fused = False

    def forward(self, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        pairing = self._pairing(batch, sampled=True)
        decay = self.model.step_decay ** torch.arange(self.depth, device=self.device)
        losses, row_scores = [], []
        with self.autocast():
            (outputs, parts), head = self._draft(batch, pairing), self.model.head()
            shares = self._shares(parts, head)
            for part in parts:
                weights = decay[part.steps] * move(pairing.weights[part.links.rows], self.device)
                by_term = weights * shares[:, part.steps]
                total, scores = draft_loss(part.hidden, head, part.targets, part.target_rows, by_term)
                if (logits := self.model.confidence(part.hidden)) is not None:
                    logits = at_least_fp32(logits)
                    total = total + binary_cross_entropy_with_logits(
                        logits, scores.acceptance, weights, reduction="sum"
                    )
                losses.append(total)
                row_scores.append(scores)
            loss = torch.stack(losses).sum() if losses else self._zero_loss(outputs, head)
        scores, counts = self._by_step(parts, row_scores)
        sums = {"loss": loss.detach()}
        for step, name in enumerate(self._names("sampled_acceptance")):
            sums |= {name: scores.acceptance[step], name + TOKENS: counts[step]}
        return loss, sums

    def _zero_loss(self, outputs: Tensor, head: DraftHead) -> Tensor:
        """A rank without documents must still have a gradient for every weight."""
        used = outputs, head.trained, self.model.confidence(outputs)
        return 0 * torch.stack([each.sum().float() for each in used if each is not None]).sum()

    def _pairing(self, batch: MicroBatch, *, sampled: bool) -> Pairing:
        if not self.settings.anchors:
            return from_every_row(batch, self.depth)
        return from_anchors(batch, self.depth, self.settings.anchors if sampled else None, (self._seed, self.step))

    def _draft(self, batch: MicroBatch, pairing: Pairing) -> tuple[Tensor, list[_Part]]:
        """Run the draft. Returns all its outputs [depth x A, width], and those that have targets."""
        lengths, drafting = [len(ids) for ids in batch.input_ids], pairing.drafting
        states = [
            torch.cat(
                [each.group.teachers[0].hidden[layer].decode(self.device).float() for each in pairing.links]
                or [torch.zeros(sum(lengths), self.model.architecture.hidden_size, device=self.device)]
            )
            for layer in self._layers
        ]
        input_ids, rows = move(torch.cat(batch.input_ids), self.device), Rows.of(lengths, drafting, self.device)
        outputs = self.model(input_ids, states, rows, self.depth).flatten(0, 1)
        vocabulary, parts = DraftVocabulary(self.model.token_ids, self.model.architecture.vocab_size, self.dtype), []
        for links in pairing.links:
            targets = links.group.teachers[0].targets
            assert targets is not None
            indices = move(links.steps * len(drafting) + torch.searchsorted(drafting, links.rows), self.device)
            on_device = move(links.target_rows, self.device), move(links.steps, self.device)
            restricted = vocabulary.restrict(targets.to(self.device))
            parts.append(_Part(outputs.index_select(0, indices), restricted, *on_device, links))
        return outputs, parts

    def _shares(self, parts: list[_Part], head: DraftHead) -> Tensor:
        """Return each step's weights of the KL and of 1 - a, as [2, depth].

        In the hybrid loss, a row's own acceptance would make c depend on its draws, and bias the gradient.
        """
        if fixed := _FIXED_SHARES.get(self.settings.loss):
            return move(torch.tensor(fixed), self.device)[:, None].expand(2, self.depth)
        scores, counts = self._by_step(parts, _scored(parts, head))
        kl_share = torch.exp(-_HYBRID_SHARPNESS * scores.acceptance / counts.clamp(min=1)).float()
        return torch.stack([kl_share, 1 - kl_share])

    def _by_step(self, parts: list[_Part], scores: list[RowScores]) -> tuple[RowScores, Tensor]:
        """Sum each score over the rows of each step, and count those rows."""
        sums = torch.zeros(len(RowScores._fields) + 1, self.depth, dtype=torch.float64, device=self.device)
        for part, each in zip(parts, scores, strict=True):
            in_step = part.steps == torch.arange(self.depth, device=self.device)[:, None]
            sums += torch.stack([*each, torch.ones_like(each.kl)]).double() @ in_step.T.double()
        return RowScores(*sums[:-1]), sums[-1]

    def _names(self, metric: str) -> list[str]:
        return [f"{metric}_{step + 1}" for step in range(self.depth)]

    @torch.no_grad()
    def eval_step(self, batch: MicroBatch, worst: WorstDocuments) -> dict[str, Tensor]:
        parts, row_scores = self._evaluate(batch)
        scores, counts = self._by_step(parts, row_scores)
        guesses, sums = self._guesses(batch, parts, row_scores), {"kl": scores.kl[0], "coverage": scores.coverage[0]}
        sums["produced"] = counts.new_tensor(len(guesses.rows))
        accepted = [[kept for _, kept in guesses.verifications(tokens + 1)] for tokens in range(self.depth)]
        by_depth = {"rows": counts, "greedy": scores.is_best, "sampled": scores.acceptance}
        by_depth["drafts"] = counts.new_tensor(list(map(len, accepted)))
        by_depth["accepted"] = counts.new_tensor(list(map(sum, accepted)))
        for name, values in by_depth.items():
            sums |= dict(zip(self._names(name), values, strict=True))
        return sums

    @torch.no_grad()
    def guesses(self, batch: MicroBatch) -> Guesses:
        """Draft greedily from every row from which an engine could."""
        return self._guesses(batch, *self._evaluate(batch))

    def _evaluate(self, batch: MicroBatch) -> tuple[list[_Part], list[RowScores]]:
        with self.autocast():
            parts = self._draft(batch, self._pairing(batch, sampled=False))[1]
            return parts, _scored(parts, self.model.head())

    def _guesses(self, batch: MicroBatch, parts: list[_Part], scores: list[RowScores]) -> Guesses:
        hits = torch.zeros(sum(map(len, batch.input_ids)), self.depth)
        for part, each in zip(parts, scores, strict=True):
            hits[part.links.rows, part.links.steps] = each.is_best.float().cpu()
        rows = serving_rows(batch).nonzero()[:, 0]
        return Guesses(rows.tolist(), hits[rows].cumprod(1).sum(1).long().tolist())

    def eval_metrics(self, sums: dict[str, float], target_kinds: Collection[str]) -> dict[str, Any]:
        """Compute the acceptance metrics.

        `accepted_length` includes the token that the teacher adds, and `accepted_length_k` verifies only the first k
        guesses. `tokens_per_pass_k` leaves out the teacher's token where an accepted guess has ended the reply. The
        acceptance at each step assumes that the earlier steps proposed the text's own tokens.
        """

        def mean(total: str, count: str) -> float | None:
            return sums[total] / sums[count] if sums[count] else None

        knows_tail = _KNOWS_TAIL.issuperset(target_kinds)
        bounds = [] if knows_tail else self._names("sampled_acceptance")
        lengths = {
            name: 1 + sums[accepted] / max(1, sums[drafts])
            for name, accepted, drafts in zip(*map(self._names, ("accepted_length", "accepted", "drafts")), strict=True)
        }
        lengths |= {
            name: sums["produced"] / sums[drafts] if sums[drafts] else 1.0
            for name, drafts in zip(*map(self._names, ("tokens_per_pass", "drafts")), strict=True)
        }
        by_step = {
            name: mean(total, rows)
            for kind in ("greedy", "sampled")
            for name, total, rows in zip(*map(self._names, (f"{kind}_acceptance", kind, "rows")), strict=True)
        }
        return {
            "accepted_length": lengths[f"accepted_length_{self.depth}"],
            **lengths,
            **by_step,
            "vocabulary_coverage": mean("coverage", "rows_1"),
            "draft_kl": mean("kl", "rows_1") if knows_tail else None,
            "loss_tokens": round(sums["loss_tokens"]),
            "approximate": [*bounds, "vocabulary_coverage"] if "bucket" in target_kinds else bounds,
        }

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def prepare(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
        if self._may_fuse and self.device.type in DEVICE_TYPES:
            input_ids = torch.arange(32) % self.model.architecture.vocab_size
            with self.autocast():
                run = partial(probe_logits, self.model, input_ids, self.device)
                self._is_fused = switch_on_checked(self.model.fuse, run, "the draft", self.device, self.dtype)
        if self._is_fused:
            log.info("The draft runs with fused kernels.")

    def fixed_state(self) -> dict[str, Tensor]:
        return self.model.fixed_state()

    def plain_outputs(self, input_ids: Tensor) -> Tensor:
        self.model.fuse(False)
        try:
            return probe_logits(self.model, input_ids, self.device)
        finally:
            self.model.fuse(self._is_fused)

    def exporter(self) -> DraftExporter:
        return DraftExporter(self.model, self._lineage)

    def costs(self) -> DraftCosts:
        return DraftCosts(self.model, self.settings, self.device, self.dtype, self.exact_width)


def _scored(parts: list[_Part], head: DraftHead) -> list[RowScores]:
    return [score_draft(part.hidden, head, part.targets, part.target_rows) for part in parts]

"""A draft's loss, fused with its lm_head. The draft's distribution q covers only a part D of the vocabulary.

    KL         = sum over D of p log(p / q)
    acceptance = sum over D of min(p, q)     how often speculative sampling keeps a token drawn from q

The teacher's p is not renormalised over D, so a sample with weights w estimates both without bias: they are
sum(w log(p / q)) and sum(w min(1, q / p)). As in `sampled.py`, each gradient is q * sum(w') - w', with w' = w for KL,
and w' = w q / p where q < p for one minus the acceptance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets, Targets
from cachepipe.core.tensors import at_least_fp32, block_rows, chunk_rows
from cachepipe.losses import gradients
from cachepipe.losses.chunked import ByTeacher, ChunkedLoss
from cachepipe.losses.chunked_triton import kernel_works
from cachepipe.losses.fused import with_gradients


class _Listed(NamedTuple):
    """Rows of the teacher's distribution over D. Each tensor is [N, W]."""

    ids: Tensor | None  # ids in the draft's vocabulary; None means every token, in order
    weights: Tensor
    logprobs: Tensor
    # False where `logprobs` holds only the tail's mean, which suffices for KL but not acceptance. None means all true.
    has_own_logprob: Tensor | None = None


@dataclass(frozen=True)
class _Exact:
    states: Tensor  # [N, H]
    lm_head: LMHead  # the teacher's rows of D
    log_totals: Tensor  # [N]: the log-sum-exp of the teacher's logits over the whole vocabulary
    is_padding: Tensor  # [Vd]: the ids that only pad the teacher's vocabulary


@dataclass(frozen=True)
class DraftTargets:
    """Targets over a draft's vocabulary. All draft steps that predict the same token share a row."""

    source: _Listed | _Exact
    best: Tensor  # [N]: the draft's id of the teacher's best token, or -1

    def rows(self, indices: Tensor) -> _Listed:
        if isinstance(source := self.source, _Listed):
            return _Listed(*(None if each is None else each[indices] for each in source))  # type: ignore[arg-type]
        logprobs = source.lm_head.logits(source.states[indices]).sub_(source.log_totals[indices, None])
        return _Listed(None, logprobs.exp().masked_fill_(source.is_padding, 0), logprobs)


class DraftVocabulary:
    """Restricts targets to the tokens `token_ids` [Vd], on their device. `vocab_size` includes any padding."""

    def __init__(self, token_ids: Tensor, vocab_size: int, dtype: torch.dtype) -> None:
        self._ids, self._dtype = token_ids, dtype
        self._index = token_ids.new_full((vocab_size,), -1)
        self._index[token_ids] = torch.arange(len(token_ids), device=token_ids.device)

    @torch.no_grad()
    def restrict(self, targets: Targets) -> DraftTargets:
        with torch.autocast(self._ids.device.type, enabled=False):
            return self._exact(targets) if isinstance(targets, ExactTargets) else self._sparse(targets)

    def _sparse(self, targets: Targets) -> DraftTargets:
        assert isinstance(targets, SparseTargets)
        ids, weights, has_own = self._index[targets.ids], targets.log_weights.exp(), None
        if targets.tail == "sample":  # the codec's rounding leaves the sum a little off
            weights /= weights.sum(1, keepdim=True)
        if targets.log_counts is None:
            has_own = targets.in_top()
            logprobs = targets.log_weights.where(has_own, (targets.log_tail_mass - targets.tail_entropy)[:, None])
        else:
            logprobs = targets.log_weights + targets.log_counts
        weights *= ids >= 0
        return DraftTargets(_Listed(ids.clamp(min=0), weights, logprobs, has_own), ids[:, 0])

    def _exact(self, targets: ExactTargets) -> DraftTargets:
        """Restrict exact targets. The teacher's full lm_head runs once per token, rather than once per draft step."""
        device, whole = self._ids.device, targets.lm_head.to(self._ids.device, self._dtype)
        states, log_totals, best = targets.states.to(self._dtype), [], []
        for chunk in states.split(chunk_rows(targets.vocab_size, self._dtype, device)):
            for block in (chunk @ whole.weight.T).split(block_rows(targets.vocab_size, device)):
                largest, ids = (logits := whole.to_logits_(at_least_fp32(block))).max(1)
                log_totals.append(logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest)
                best.append(ids)
        real = self._ids.clamp(max=targets.vocab_size - 1)
        lm_head = replace(whole, weight=whole.weight[real], bias=None if whole.bias is None else whole.bias[real])
        source = _Exact(states, lm_head, torch.cat(log_totals), self._ids >= targets.vocab_size)
        return DraftTargets(source, self._index[torch.cat(best)])


class DraftHead(NamedTuple):
    """The matrix [Vd, width] that turns a draft's outputs into logits."""

    weight: Tensor
    trained: Tensor | None  # the parameter that holds its last columns, or all of them. The rest are frozen.


class RowScores(NamedTuple):
    """The metrics of each row of a draft's outputs. Each tensor is [M], and has no gradient."""

    kl: Tensor
    acceptance: Tensor
    coverage: Tensor  # the teacher's mass on the draft's vocabulary
    is_best: Tensor  # 1 where the two models' best tokens agree; filled only by `score_draft`


def draft_loss(
    hidden: Tensor, head: DraftHead, targets: DraftTargets, target_rows: Tensor, weights: Tensor
) -> tuple[Tensor, RowScores]:
    """Sum weights[0] * KL + weights[1] * (1 - acceptance) over the rows of `hidden` [M, width].

    `target_rows` [M] holds each row's index into `targets`, and `weights` is [2, M].
    """
    trained = head.weight.detach() if head.trained is None else head.trained
    build = partial(
        DraftLoss, hidden, LMHead(head.weight), targets, target_rows, weights, trained_width=trained.shape[1]
    )
    total, scores = with_gradients(hidden, LMHead(trained), build)
    return total, RowScores(*scores)


def score_draft(hidden: Tensor, head: DraftHead, targets: DraftTargets, target_rows: Tensor) -> RowScores:
    """Return the metrics of each row of `hidden`, without gradients. The arguments are those of `draft_loss`."""
    return RowScores(*DraftLoss(hidden, LMHead(head.weight), targets, target_rows, None).run())


class DraftLoss(ChunkedLoss):
    """The chunked loss of a draft. `sums` holds the `RowScores`. On a GPU, sparse targets use the Triton kernel."""

    def __init__(
        self,
        hidden: Tensor,
        lm_head: LMHead,
        targets: DraftTargets,
        target_rows: Tensor,
        weights: Tensor | None,
        *,
        needs: Sequence[bool] = (False, False, False),
        trained_width: int | None = None,
    ) -> None:
        super().__init__(hidden, lm_head, [], needs=needs, trained_width=trained_width, count_agreement=weights is None)
        self._targets, self._target_rows, self._weights = targets, target_rows, weights
        self.sums = self.sums.new_zeros(len(RowScores._fields), len(hidden))
        may_fuse = hidden.is_cuda and self.dtype != torch.float64
        self.uses_kernel = may_fuse and kernel_works(self.device, self.dtype, "sample", "forward_kl")

    def total(self) -> Tensor:
        assert self._weights is not None
        scores = RowScores(*self.sums)
        return (self._weights[0] * scores.kl + self._weights[1] * (1 - scores.acceptance)).sum()

    def _chunk_(self, raw_logits: Tensor, rows: slice, _: ByTeacher) -> None:
        if self.count_agreement:
            RowScores(*self.sums).is_best[rows] = raw_logits.argmax(1) == self._targets.best[self._target_rows[rows]]
        size = block_rows(raw_logits.shape[1], self.device)
        for start in range(rows.start, rows.stop, size):
            block = slice(start, min(start + size, rows.stop))
            raw, listed = raw_logits[start - rows.start :][:size], self._targets.rows(self._target_rows[block])
            weigh = partial(self._weigh, listed, block)
            if listed.ids is None:
                logprobs = at_least_fp32(raw).log_softmax(1)
                if (signed := weigh(logprobs)) is not None:
                    raw.copy_(logprobs.exp_().mul_(signed.sum(1, keepdim=True)).sub_(signed))
            elif self.uses_kernel:
                from cachepipe.kernels.logits import Logits
                from cachepipe.kernels.losses import cross_entropy_

                cross_entropy_(Logits.of(raw, self.lm_head, 1.0), listed.ids, weigh)
            else:
                gradients.cross_entropy_(logits := at_least_fp32(raw), listed.ids, weigh)
                raw.copy_(logits)

    def _weigh(self, listed: _Listed, rows: slice, draft_logprobs: Tensor) -> Tensor | None:
        """Record the rows' scores, and return w' if a gradient is wanted."""
        weights, scores = listed.weights.to(draft_logprobs.dtype), RowScores(*self.sums)
        log_ratios = (draft_logprobs - listed.logprobs).where(weights > 0, 0)
        accepted = weights * log_ratios.clamp(max=0).exp()
        if listed.has_own_logprob is not None:
            accepted *= listed.has_own_logprob
        scores.kl[rows] = -(weights * log_ratios).sum(1)
        scores.acceptance[rows], scores.coverage[rows] = accepted.sum(1), weights.sum(1)
        if not self.wants_gradient:
            return None
        assert self._weights is not None
        return weights * self._weights[0, rows, None] + accepted * (log_ratios < 0) * self._weights[1, rows, None]

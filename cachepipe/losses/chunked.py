"""Compute the lm_head and the loss together, one chunk of rows at a time. For each chunk:

    raw_logits       = hidden @ weight.T
    raw_logits      <- the loss's gradient on them, in place
    hidden_gradient  = raw_logits @ weight
    weight_gradient += raw_logits.T @ hidden

Plain fine-tuning needs the same three matrix products. Exact targets add a fourth, for the teacher's logits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from cachepipe.core.divergences import DIVERGENCES, OWN_SAMPLE
from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets, Targets
from cachepipe.core.tensors import at_least_fp32, autocast_dtype, block_rows, chunk_rows, logits_buffer
from cachepipe.errors import InputError
from cachepipe.losses import gradients, sampled

ByTeacher = dict[ExactTargets, Tensor]


@dataclass(frozen=True)
class Term:
    """One term of a loss: a divergence from targets at their temperature, or cross-entropy on token ids [N].

    With `own`, reverse KL is unbiased on sampled targets. A term that `checks_own` has no gradient, and measures how
    far the student has moved. On token ids, that is the absolute difference from the log-probabilities that it
    sampled with. On sampled targets, it is `sampled.unseen_mass`.
    """

    targets: Targets | Tensor
    weight: float = 1.0
    divergence: str = "forward_kl"
    beta: float = 0.5  # the teacher's share of the mixture, in JSD and skew KL
    control_variate: bool = False  # for forward KL on a sample: see `sampled.py`
    tail_weight: float = 1.0  # needs the control variate; changes the gradient but not the loss value
    own: sampled.OwnTokens | None = None
    checks_own: bool = False

    def __post_init__(self) -> None:
        if self.divergence not in DIVERGENCES:
            raise InputError(f"There is no divergence {self.divergence!r}. Choose from: {', '.join(DIVERGENCES)}.")

    @property
    def temperature(self) -> float:
        return 1.0 if isinstance(self.targets, Tensor) else self.targets.temperature

    @property
    def is_cross_entropy(self) -> bool:
        """Whether the gradient is that of a weighted cross-entropy, as for token ids and sampled estimates."""
        if isinstance(self.targets, SparseTargets) and self.targets.tail == "sample":
            content = "bare sample" if self.targets.log_counts is None else OWN_SAMPLE if self.own else "sample"
            return content in DIVERGENCES[self.divergence].unbiased_on
        return isinstance(self.targets, Tensor)


def matmul_dtype(hidden: Tensor, lm_head: LMHead) -> torch.dtype:
    """Return the dtype in which the lm_head's matrix products run."""
    return autocast_dtype(hidden.device, torch.promote_types(hidden.dtype, lm_head.weight.dtype))


class ChunkedLoss:
    """Computes each term's sum over the rows of `hidden` [N, H] and, in the same pass, the weighted total's gradients.

    `needs` selects the gradients to compute: for the hidden states, the lm_head's weight and its bias. With
    `count_agreement`, `row_losses` records each row's loss, and `row_agreement` records whether the student's top token
    matches the target's. Both are [terms, N]. With `trained_width`, only the weight's last columns get a gradient.
    """

    def __init__(
        self,
        hidden: Tensor,
        lm_head: LMHead,
        terms: Sequence[Term],
        *,
        needs: Sequence[bool] = (False, False, False),
        trained_width: int | None = None,
        count_agreement: bool = False,
    ) -> None:
        self.device, self.dtype = hidden.device, matmul_dtype(hidden, lm_head)
        self.hidden = hidden.detach().to(self.dtype)
        self.lm_head = replace(lm_head, weight=lm_head.weight.detach().to(self.dtype))
        self.terms, self.passes = terms, _passes(terms)
        self.count_agreement, self.wants_gradient = count_agreement, any(needs)
        self.sums = torch.zeros(len(terms), dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)
        self.row_losses = self.sums.new_zeros(len(terms), len(hidden)) if count_agreement else None
        self.row_agreement = self.sums.new_zeros(len(terms), len(hidden)) if count_agreement else None
        self._trained_width = trained_width or hidden.shape[1]
        self.hidden_gradient = torch.empty_like(self.hidden) if needs[0] else None
        self.weight_gradient = self.sums.new_empty(len(lm_head.weight), self._trained_width) if needs[1] else None
        self.bias_gradient = self.sums.new_zeros(len(lm_head.weight)) if needs[2] else None

    def run(self) -> Tensor:
        """Compute the losses and the gradient attributes, and return the sum of each term."""
        weight, num_rows = self.lm_head.weight, len(self.hidden)
        chunks = -(-num_rows // chunk_rows(len(weight), self.dtype, self.device))
        size = -(-num_rows // chunks) if chunks else 1  # equal sizes, since a short last chunk costs a full pass
        buffer = logits_buffer(size, len(weight), self.hidden)
        exact = dict.fromkeys(term.targets for term in self.terms if isinstance(term.targets, ExactTargets))
        teacher_buffers = {targets: logits_buffer(size, targets.vocab_size, self.hidden) for targets in exact}
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for start in range(0, num_rows, size):
                rows = slice(start, min(start + size, num_rows))
                hidden = self.hidden[rows]
                raw_logits = torch.mm(hidden, weight.T, out=buffer[: len(hidden)])
                teachers = {}
                for targets, out in teacher_buffers.items():
                    states, teacher_weight = targets.states[rows].to(self.dtype), self._teacher_lm_head(targets).weight
                    teachers[targets] = torch.mm(states, teacher_weight.T, out=out[: len(hidden)])
                self._chunk_(raw_logits, rows, teachers)
                if self.hidden_gradient is not None:
                    torch.mm(raw_logits, weight, out=self.hidden_gradient[rows])
                if self.weight_gradient is not None:
                    _accumulate(self.weight_gradient, raw_logits.T, hidden[:, -self._trained_width :], first=start == 0)
            if not num_rows and self.weight_gradient is not None:
                self.weight_gradient.zero_()
        return self.sums

    def total(self) -> Tensor:
        """Return the weighted total of the sums. The gradients from `run` are those of this total."""
        return torch.stack([part * term.weight for part, term in zip(self.sums, self.terms, strict=True)]).sum()

    def _chunk_(self, raw_logits: Tensor, rows: slice, teacher_raw_logits: ByTeacher) -> None:
        """Add a chunk's losses to the sums, and overwrite its raw logits with their gradient."""
        size = block_rows(raw_logits.shape[1], self.device)
        for start in range(0, len(raw_logits), size):
            block = slice(start, min(start + size, len(raw_logits)))
            teachers = {each: self._teacher_logprobs(each, raw[block]) for each, raw in teacher_raw_logits.items()}
            self._block_(raw_logits[block], slice(rows.start + block.start, rows.start + block.stop), teachers)

    def _block_(self, raw_logits: Tensor, rows: slice, teacher_logprobs: ByTeacher) -> None:
        """Add a block's losses to the sums, and overwrite its raw logits with their gradient, working in fp32.

        Every pass but the last works on a copy, and their gradients are added.
        """
        logits = self.lm_head.to_logits_(at_least_fp32(raw_logits))
        if self.count_agreement:
            self._count_agreement(logits.argmax(1), rows, teacher_logprobs)
        softcap_slope = None
        if self.wants_gradient and self.lm_head.softcap is not None:
            softcap_slope = (logits / self.lm_head.softcap).square_().neg_().add_(1)  # 1 - tanh^2
        *earlier, last = self.passes
        others = None
        for indices in earlier:
            copy = logits / self.terms[indices[0]].temperature
            self._pass_(copy, indices, rows, teacher_logprobs)
            others = copy if others is None else others.add_(copy)
        temperature = self.terms[last[0]].temperature
        self._pass_(logits if temperature == 1 else logits.div_(temperature), last, rows, teacher_logprobs)
        if not self.wants_gradient:
            return
        if others is not None:
            logits.add_(others)
        if softcap_slope is not None:
            logits.mul_(softcap_slope)
        self._add_bias_gradient(logits)
        if logits is not raw_logits:
            raw_logits.copy_(logits)

    def _pass_(self, logits: Tensor, indices: list[int], rows: slice, teachers: ByTeacher) -> None:
        """Add the losses of these terms to their sums, and overwrite the logits with their gradient."""
        term = self.terms[indices[0]]
        if term.is_cross_entropy:
            self._cross_entropy_pass_(logits, indices, rows)
        elif isinstance(term.targets, SparseTargets):
            self._add_losses(indices[0], rows, self._bucket_(logits, term.targets[rows], term))
        else:
            assert isinstance(term.targets, ExactTargets)
            self._add_losses(indices[0], rows, self._dense_(logits, teachers[term.targets], term))

    def _add_losses(self, index: int, rows: slice, losses: Tensor) -> None:
        self.sums[index] += losses.sum()
        if self.row_losses is not None:
            self.row_losses[index, rows] = losses.flatten()

    def _cross_entropy_pass_(self, logits: Tensor, indices: list[int], rows: slice) -> None:
        """Compute several cross-entropy terms with one softmax."""
        terms = [self.terms[index] for index in indices]
        parts = [_on_listed_tokens(term, rows) for term in terms]
        ids = [each for each, _ in parts]

        def weigh(logprobs: Tensor) -> Tensor | None:
            by_term, weights = logprobs.split([each.shape[1] for each in ids], 1), []
            for index, term, (_, estimate), picked in zip(indices, terms, parts, by_term, strict=True):
                losses, signed = estimate(picked)
                self._add_losses(index, rows, losses)
                weights.append(signed * (self._gradient_weight(term) or 0.0))
            return torch.cat(weights, 1) if self.wants_gradient else None

        self._cross_entropy_(logits, torch.cat(ids, 1), weigh, terms[0].temperature)

    # These three methods take logits divided by the temperature, and the teacher's log-probabilities. `TritonLoss`
    # overrides them and `_chunk_`, and passes raw logits for both models, because its kernels do that arithmetic.

    def _cross_entropy_(self, logits: Tensor, ids: Tensor, weigh: gradients.Weigh, temperature: float) -> None:
        gradients.cross_entropy_(logits, ids, weigh)

    def _bucket_(self, logits: Tensor, targets: SparseTargets, term: Term) -> Tensor:
        return gradients.bucket_(logits, targets, term.divergence, term.beta, self._gradient_weight(term))

    def _dense_(self, logits: Tensor, teacher: Tensor, term: Term) -> Tensor:
        return gradients.dense_(logits, teacher, term.divergence, term.beta, self._gradient_weight(term))

    def _gradient_weight(self, term: Term) -> float | None:
        """Return the term's weight times the chain-rule factors of the logit scale and the temperature."""
        return term.weight * self.lm_head.scale / term.temperature if self.wants_gradient else None

    def _add_bias_gradient(self, gradient: Tensor) -> None:
        if self.bias_gradient is not None:
            self.bias_gradient += gradient.sum(0, dtype=self.sums.dtype)

    def _teacher_lm_head(self, targets: ExactTargets) -> LMHead:
        return targets.lm_head.to(self.device, self.dtype)

    def _teacher_logprobs(self, targets: ExactTargets, raw_logits: Tensor) -> Tensor:
        logits = self._teacher_lm_head(targets).to_logits_(at_least_fp32(raw_logits))
        return (logits if targets.temperature == 1 else logits.div_(targets.temperature)).log_softmax(1)

    def _count_agreement(self, best: Tensor, rows: slice, teacher_scores: ByTeacher) -> None:
        assert self.row_agreement is not None
        for index, term in enumerate(self.terms):
            if isinstance(term.targets, ExactTargets):
                wanted = teacher_scores[term.targets].argmax(1)
            elif isinstance(term.targets, SparseTargets):
                wanted = term.targets.ids[rows, 0]
            else:
                assert isinstance(term.targets, Tensor)
                wanted = term.targets[rows]
            self.row_agreement[index, rows] = best == wanted


def _on_listed_tokens(term: Term, rows: slice) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Return the ids [N, W] that a cross-entropy term reads, and a function of the student's log-probabilities there.

    The function returns each row's loss, and the signed weights [N, W] of the gradient.
    """
    targets, own = term.targets[rows], term.own and term.own.of_rows(rows)
    if isinstance(targets, Tensor):
        if own and term.checks_own:
            return targets[:, None], lambda picked: ((picked - own.logprobs[:, None]).abs(), torch.zeros_like(picked))
        return targets[:, None], lambda picked: (-picked, torch.ones_like(picked))
    assert isinstance(targets, SparseTargets)
    if own and (term.checks_own or term.divergence == "reverse_kl"):
        ids = torch.cat([targets.ids, own.ids[:, None]], 1)
        if term.checks_own:
            return ids, lambda picked: (sampled.unseen_mass(targets, own, picked), torch.zeros_like(picked))
        return ids, partial(sampled.estimate_reverse_kl, targets, own)
    return targets.ids.long(), lambda picked: sampled.estimate(
        targets, picked, term.divergence, term.beta, control_variate=term.control_variate, tail_weight=term.tail_weight
    )


def _passes(terms: Sequence[Term]) -> list[list[int]]:
    """Group the terms' indices into passes over the logits. Cross-entropies at the same temperature share a pass."""
    alone, by_temperature = [], defaultdict(list)
    for index, term in enumerate(terms):
        if term.is_cross_entropy:
            by_temperature[term.temperature].append(index)
        else:
            alone.append([index])
    return [*alone, *by_temperature.values()]


def _accumulate(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Add left @ right to `total`, which is fp32 even if the factors are not. With `first`, overwrite `total`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(not first))
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not first), out=total)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right

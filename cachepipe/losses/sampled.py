"""Unbiased estimates of divergences from the few weighted tokens of a sampled target row.

Below, p is the teacher's distribution, q the student's, r = q / p, and w the stored weights, whose expectation is p.
Each estimate comes with signed weights w' on the same tokens, such that its gradient on the logits is q * sum(w') - w'.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cachepipe.core.divergences import DIVERGENCES
from cachepipe.core.targets import SparseTargets

RATIO_CAP = 12.0  # with a cap of 4, a student improves less over five epochs
IMPORTANCE_CAP = 10.0
_LARGEST_BASELINE = 20.0  # nats; it keeps a row without a tail finite


class OwnTokens(NamedTuple):
    """The token [N] that the student sampled in each row, and the log-probability [N] that it had at the time."""

    ids: Tensor
    logprobs: Tensor

    def of_rows(self, rows: slice) -> "OwnTokens":
        return OwnTokens(self.ids[rows], self.logprobs[rows])


def estimate(
    targets: SparseTargets,
    student_logprobs: Tensor,
    divergence: str,
    beta: float,
    *,
    control_variate: bool,
    tail_weight: float,
) -> tuple[Tensor, Tensor]:
    """Return each row's divergence [N] and its w' [N, W], from the student's log-probabilities at `targets.ids`."""
    log_weights = targets.log_weights.to(student_logprobs.dtype)
    weights = log_weights.exp()
    weights /= weights.sum(1, keepdim=True)
    is_listed = weights > 0
    if divergence == "forward_kl":  # needs only the draws' mean log-probability, which every codec stores
        losses = -(weights * student_logprobs).where(is_listed, 0).sum(1) - targets.entropy()
        if not control_variate or targets.log_counts is None:
            return losses, weights
    assert targets.log_counts is not None
    log_ratios = (student_logprobs - log_weights - targets.log_counts).where(is_listed, 0)
    if divergence == "forward_kl":
        return losses, _with_control_variate(weights, student_logprobs.exp(), log_ratios, targets.in_top(), tail_weight)
    per_weight = DIVERGENCES[divergence].per_weight
    assert per_weight
    parts, logprob_grads = per_weight(log_ratios, beta)
    return (weights * parts).sum(1), -weights * logprob_grads


def estimate_reverse_kl(targets: SparseTargets, own: OwnTokens, student_logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's KL(q, p) [N] and its w' [N, W + 1]. `student_logprobs` are at `targets.ids`, then `own.ids`.

    For any baseline b, and with f = log r - b:

        KL(q, p) = b + sum(q f),    and its gradient is sum(q f grad log q)

    The sum over the top tokens is exact. The baseline log(Q / m), for the student's and the teacher's tail masses,
    centres f on the tail. Two samples estimate the tail's sum, weighted by the balance heuristic of multiple importance
    sampling (Veach and Guibas 1995). Let c be a token's expected count among the teacher's draws, and h = q / (q + c).

        each of the teacher's draws adds   h f,              whose expectation is sum(q (1 - h) f)
        the student's own token adds       h f q / q_old,    whose expectation is sum(q h f)

    So the draws cover the tokens that the teacher finds plausible, and the student's token covers those that only the
    student does. The ratio corrects for a student that has changed since it sampled with probability q_old. The only
    bias comes from clipping h q / q_old at `IMPORTANCE_CAP`.
    """
    assert targets.log_counts is not None and targets.label_logprobs is not None
    shares = _student_shares(targets, own, student_logprobs)
    top_mass = (shares[:, :-1] * targets.in_top()).sum(1, keepdim=True)
    student_mass = (1 - top_mass).clamp(min=1e-6)  # smaller values are rounding error
    baseline = (student_mass.log() - targets.log_tail_mass[:, None]).clamp(-_LARGEST_BASELINE, _LARGEST_BASELINE)
    teacher_logprobs = torch.cat([targets.log_weights + targets.log_counts, targets.label_logprobs[:, None]], 1)
    parts = (shares * (student_logprobs - teacher_logprobs - baseline)).where(shares != 0, 0)
    return baseline[:, 0] + parts.sum(1), -parts


def unseen_mass(targets: SparseTargets, own: OwnTokens, student_logprobs: Tensor) -> Tensor:
    """Return how much of the student's probability [N] `estimate_reverse_kl` misses. Its mean is 0 if that is unbiased.

    It grows when the student moves to tokens that neither the teacher nor the earlier student would draw.
    """
    return 1 - _student_shares(targets, own, student_logprobs).sum(1)


def _student_shares(targets: SparseTargets, own: OwnTokens, student_logprobs: Tensor) -> Tensor:
    """Return the weight [N, W + 1] with which each listed token, and the student's own, stands for the student's q."""
    assert targets.log_counts is not None and targets.label_logprobs is not None
    listed_logprobs, own_logprobs = student_logprobs.split([targets.ids.shape[1], 1], 1)
    in_top = targets.in_top()
    is_draw = ~in_top & targets.log_weights.isfinite()
    listed_shares = listed_logprobs.exp() * in_top + (listed_logprobs - targets.log_counts).sigmoid() * is_draw

    draws, log_tail_share = is_draw.sum(1, keepdim=True), (targets.label_logprobs - targets.log_tail_mass)[:, None]
    own_log_counts = (log_tail_share + draws.log()).where(draws > 0, -math.inf)
    own_log_shares = torch.nn.functional.logsigmoid(own_logprobs - own_log_counts)
    importance = (own_log_shares + own_logprobs - own.logprobs[:, None]).clamp(max=math.log(IMPORTANCE_CAP)).exp()
    is_own_in_top = ((targets.ids == own.ids[:, None]) & in_top).any(1, keepdim=True)
    return torch.cat([listed_shares, importance * ~is_own_in_top], 1)


def _with_control_variate(
    weights: Tensor, student_probs: Tensor, log_ratios: Tensor, in_top: Tensor, tail_weight: float
) -> Tensor:
    """Return w' for forward KL, using the student's own tail as a control variate to reduce variance.

    A cache holds a single sample, so with w' = w a student that trains for several epochs fits the sampling noise. This
    estimator uses the student's tail, rescaled to the teacher's tail mass, as a baseline, and uses the draws only to
    correct the baseline. Let m and Q be the teacher's and the student's tail mass. The baseline explains the part k of
    a draw's weight:

        c = min(m / Q, cap),   k = w * min(c * r, cap)

    Each draw keeps the weight w - k, and sum(k) is spread over the whole tail in proportion to q. The term q * sum(w')
    does the spreading, provided that q * sum(k) / Q is subtracted from each top token's weight. The gradient on the top
    tokens is then exactly q - p. If the student equals the teacher, the whole gradient is zero for any sample.

    The cap bounds the variance. It biases the tail's gradient by sum(e) * q / Q - e, where e = max(c q - cap p, 0). The
    bias vanishes as the student approaches the teacher.

    Forward KL is the sum of two terms: the KL with the tail as a single outcome, and m times the KL between the two
    normalised tails. The weights w - k give the gradient of the second term, which `tail_weight` multiplies. When m / Q
    exceeds the cap, the effect of `tail_weight` is scaled by cap * Q / m. Otherwise w' would grow as 1 / Q, and its
    terms would no longer cancel in fp32.
    """
    draw_weights, top_probs = weights * ~in_top, student_probs * in_top
    student_mass = (1 - top_probs.sum(1, keepdim=True)).clamp(min=1e-6)  # smaller values are rounding error
    mass_ratio = draw_weights.sum(1, keepdim=True) / student_mass
    scale, fade = mass_ratio.clamp(max=RATIO_CAP), RATIO_CAP / mass_ratio.clamp(min=RATIO_CAP)
    explained = draw_weights * (log_ratios + scale.log()).clamp(max=math.log(RATIO_CAP)).exp()
    explained -= (tail_weight - 1) * fade * (draw_weights - explained)
    return weights - explained - top_probs * (explained.sum(1, keepdim=True) / student_mass)

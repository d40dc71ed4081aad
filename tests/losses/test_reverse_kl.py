"""Reverse KL from sampled targets and the student's own token, against the dense definition."""

import pytest
import torch

from cachepipe.core.targets import LMHead, SparseTargets
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import evaluate_terms, fused_loss
from cachepipe.losses.sampled import OwnTokens
from tests import tiny

VOCAB, REPEATS = 150, 12_000


def estimates(teacher, student, sampler, *, top_k=8, temperature=1.0, repeats=REPEATS):
    """Return independent estimates of one row's value [repeats] and of its gradient on the logits [repeats, V]."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.multinomial(sampler.softmax(0), repeats, replacement=True, generator=generator)
    offsets = torch.rand(repeats, generator=generator)
    targets = SparseTargets.from_logits_(
        teacher.float().repeat(repeats, 1), offsets, ids, top_k=top_k, tail="sample", temperature=temperature
    )
    terms = [Term(targets, divergence="reverse_kl", own=OwnTokens(ids, sampler.log_softmax(0)[ids]))]
    logits, identity = student.repeat(repeats, 1).requires_grad_(), LMHead(torch.eye(VOCAB, dtype=torch.float64))
    fused_loss(logits, identity, terms)[0].backward()
    return evaluate_terms(logits, identity, terms)[0][0], logits.grad


def dense(teacher, student, temperature=1.0):
    student = student.clone().requires_grad_()
    value = tiny.divergence(*((each / temperature).log_softmax(0) for each in (teacher, student)), "reverse_kl")
    return value.detach(), torch.autograd.grad(value, student)[0]


def models(moved):
    teacher, error, change = torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    sampler = 1.2 * teacher + error
    return 1.5 * teacher, sampler + moved * (change - error), sampler


@pytest.mark.parametrize(("moved", "temperature"), [(0, 1.0), (0.4, 1.0), (0.2, 1.3)])
def test_the_mean_value_and_gradient_are_the_dense_ones(moved, temperature):
    teacher, student, sampler = models(moved)
    found, expected = (
        estimates(teacher, student, sampler, temperature=temperature),
        dense(teacher, student, temperature),
    )
    value, gradient = ((x.mean(0) - y) / (x.std(0) / REPEATS**0.5) for x, y in zip(found, expected, strict=True))
    assert value.abs() < 3
    is_met = (sampler.softmax(0) + teacher.softmax(0)) * REPEATS > 10  # a standard error needs some occurrences
    assert gradient[is_met].square().mean() < 1.5
    assert (found[1].mean(0) - expected[1]).norm() < 0.04 * expected[1].norm()


def test_a_student_that_has_moved_needs_the_probabilities_that_it_sampled_with():
    teacher, student, sampler = models(0.7)
    ids = torch.multinomial(sampler.softmax(0), REPEATS, replacement=True, generator=torch.Generator().manual_seed(0))
    logits = teacher.float().repeat(REPEATS, 1)
    targets = SparseTargets.from_logits_(
        logits, torch.linspace(0, 0.9999, REPEATS), ids, top_k=8, tail="sample", temperature=1
    )
    terms = [
        Term(targets, divergence="reverse_kl", own=OwnTokens(ids, each.log_softmax(0)[ids]))
        for each in (sampler, student)
    ]
    values = evaluate_terms(student.repeat(REPEATS, 1), LMHead(torch.eye(VOCAB, dtype=torch.float64)), terms)[0]
    corrected, uncorrected = (values.mean(1) - dense(teacher, student)[0]).abs() / (values.std(1) / REPEATS**0.5)
    assert corrected < 3 < 6 < uncorrected


def test_a_student_that_equals_the_teacher_gets_no_gradient_from_any_sample():
    teacher, _, sampler = models(0)
    values, gradients = estimates(teacher, teacher, sampler, repeats=50)
    assert max(values.abs().max(), gradients.abs().max()) < 1e-5


@pytest.mark.parametrize(("teacher_scale", "student_scale"), [(200, 1), (1, 200), (200, 200)])
def test_models_without_a_tail_give_finite_estimates(teacher_scale, student_scale):
    teacher, student, _ = models(0)
    values, gradients = estimates(teacher * teacher_scale, student * student_scale, student, repeats=50)
    assert values.isfinite().all()
    assert gradients.isfinite().all()


def test_the_gap_to_the_recorded_probabilities_has_no_gradient():
    _, student, sampler = models(0.5)
    ids, logits = torch.arange(20), student.repeat(20, 1).requires_grad_()
    term = Term(ids, 0.0, own=OwnTokens(ids, sampler.log_softmax(0)[ids]), checks_own=True)
    total, (gap,) = fused_loss(logits, LMHead(torch.eye(VOCAB, dtype=torch.float64)), [term])
    total.backward()
    torch.testing.assert_close(gap, (student.log_softmax(0) - sampler.log_softmax(0))[ids].abs().sum())
    assert not logits.grad.any()

"""What the loss's kernels must do, on a GPU or in an interpreter."""

import math

import pytest
import torch

from cachepipe import Targets
from cachepipe.core.divergences import DIVERGENCES
from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets
from cachepipe.losses.chunked import ChunkedLoss, Term
from cachepipe.losses.chunked_triton import TritonLoss, kernel_works
from cachepipe.losses.draft import DraftLoss, DraftVocabulary
from cachepipe.losses.sampled import OwnTokens

KERNELS = [("sample", name) for name, each in DIVERGENCES.items() if "sample" in each.unbiased_on]
KERNELS += [("own sample", "reverse_kl")]
KERNELS += [(kind, name) for kind in ("bucket", "exact") for name in DIVERGENCES]


def assert_implementations_agree(hidden, head, terms, tolerance):
    needs = [True, True, head.bias is not None]
    losses = [kind(hidden, head, terms, needs=needs, count_agreement=True) for kind in (TritonLoss, ChunkedLoss)]
    results = [[each.run(), each.hidden_gradient, each.weight_gradient, each.bias_gradient] for each in losses]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert torch.equal(losses[0].row_agreement, losses[1].row_agreement)
    torch.testing.assert_close(TritonLoss(hidden, head, terms).run(), results[0][0])


def assert_kernel_matches_torch(device, dtype, tolerance, kind, divergence):
    assert kernel_works(device, dtype, *(KERNELS[0] if kind == "own sample" else (kind, divergence)))
    for seed, (vocab, top_k, temperature) in enumerate(
        [(7, 64, 1.0), (4096, 1, 2.0), (9001, 300, 1.0), (300, 16, 0.5)]
    ):
        torch.manual_seed(seed)
        bias = torch.randn(vocab + 3).index_fill(0, torch.tensor(vocab + 1), -torch.inf).to(device)
        own = None
        if kind == "own sample":
            ids, options = torch.randint(vocab, (3,)), {"top_k": top_k, "tail": "sample", "temperature": temperature}
            targets = SparseTargets.from_logits_(2 * torch.randn(3, vocab), torch.rand(3), ids, **options)
            own = OwnTokens(ids.to(device), (torch.randn(3) - math.log(vocab)).to(device))
        elif kind == "exact":
            teacher = LMHead(
                torch.randn(vocab, 16) / 2, torch.randn(vocab) if seed % 2 else None, 1.2, seed // 2 or None
            )
            targets = ExactTargets(torch.randn(3, 16), teacher, temperature, vocab)
        else:
            targets = Targets.from_logits(2 * torch.randn(3, vocab), top_k, kind, temperature)
        terms = [Term(targets.to(device), 0.6, divergence, 0.3, control_variate=seed > 1, own=own)]
        terms += [Term(torch.randint(vocab, (3,)).to(device), 0.4)] * (seed != 1)
        hidden, weight = (torch.randn(rows, 8).to(device, dtype) for rows in (3, vocab + 3))
        assert_implementations_agree(
            hidden, LMHead(weight, bias if seed > 1 else None, 0.7, 5.0 if seed % 2 else None), terms, tolerance
        )


def assert_a_drafts_loss_matches_torch(device, dtype, tolerance):
    torch.manual_seed(0)
    vocabulary = DraftVocabulary(torch.arange(0, 900, 3, device=device), 900, dtype)
    targets = vocabulary.restrict(Targets.from_logits(2 * torch.randn(3, 900), 16).to(device))
    hidden, weight = (torch.randn(rows, 8).to(device, dtype) for rows in (5, 300))
    rows, weights, results = torch.tensor([0, 1, 2, 1, 2], device=device), torch.rand(2, 5, device=device), []
    for uses_kernel in (True, False):
        loss = DraftLoss(hidden, LMHead(weight), targets, rows, weights, needs=[True, True, False])
        loss.uses_kernel = uses_kernel
        results.append([loss.run(), loss.hidden_gradient, loss.weight_gradient])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def assert_kernels_take_extremes(device):
    """Certain teachers, masked tokens, empty tails, students that are sure of another token, and NaN."""
    never = -math.inf
    teacher = torch.tensor([[200.0, 0, 0, 0], [0, never, never, never], [1, 1, never, 0], [0, 0, 0, 0], [9, 9, 9, 9]])
    student = torch.tensor([[0.0, 0, 0, 0], [0, 1, 2, 3], [300, 300, 0, 0], [500, 0, 0, 0], [0, 0, 0, 1000]])
    identity = LMHead(torch.eye(4, device=device))
    every = [Targets.from_logits(teacher, top_k, tail) for top_k in (1, 4) for tail in ("sample", "bucket")]
    every.append(ExactTargets(teacher.clamp(min=-999), LMHead(torch.eye(4), torch.tensor([0, 0, never, 0])), 1.0, 4))
    for targets in every:
        terms = [Term(targets.to(device), divergence=name) for name in DIVERGENCES]
        assert_implementations_agree(student.to(device), identity, terms, 2e-3)
        broken = LMHead(identity.weight, torch.tensor([0, 0, 0, math.nan], device=device))
        assert TritonLoss(student.to(device), broken, terms).run().isnan().all()


@pytest.mark.parametrize(
    ("kind", "function"), [("sample", "cross_entropy_"), ("bucket", "bucket_"), ("exact", "dense_")]
)
def test_a_kernel_that_disagrees_is_not_used(kind, function, monkeypatch, caplog):
    monkeypatch.setattr("cachepipe.kernels.guard._reported", set())
    monkeypatch.setattr(f"cachepipe.kernels.losses.{function}", lambda *_: torch.zeros(3, 65))
    assert not kernel_works.__wrapped__(torch.device("cpu"), torch.float32, kind, "forward_kl")
    assert "not close" in caplog.text

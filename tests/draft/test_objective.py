"""The draft's loss, gradients and metrics against the dense reference."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cachepipe
from cachepipe import Targets
from cachepipe.cache.format.records import TeacherShape
from cachepipe.config.recipe import load_recipe
from cachepipe.core.targets import ExactTargets, LMHead
from cachepipe.draft.methods import METHODS
from cachepipe.draft.model import Rows
from cachepipe.draft.train import prepare
from cachepipe.losses.draft import DraftHead, DraftVocabulary, draft_loss
from cachepipe.models.lazy import materialize
from cachepipe.training.data.sampler import ZippedCaches
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import make_collator
from tests import tiny
from tests.commands import run
from tests.draft import reference
from tests.draft.block_reference import BlockDraft

CPU = torch.device("cpu")
EXACT = {"exact": True, "set": {"cache.exact_dtype": "fp32", "cache.hidden_dtype": "fp32"}}


def built(caches, tmp_path, **settings):
    """A draft with random norms, its export as the reference, and all documents as one micro-batch."""
    flags = {"train.manifests": list(map(str, caches)), "train.out": str(tmp_path / "run")}
    job = prepare(load_recipe(flags=flags | {f"draft.{key}": value for key, value in settings.items()}))
    materialize(objective := job.trainee.build_objective(CPU, "checked", **job.trainee.survey(CPU)), CPU)
    with torch.no_grad():
        for name, weight in objective.named_parameters():
            is_constant = weight.ndim == 1 or not weight.any()
            weight.add_(0.2 * torch.randn_like(weight)) if is_constant else weight.mul_(1 + 2 * ("proj" in name))
    tmp_path.mkdir(exist_ok=True)
    objective.exporter().write(objective.model.state_dict(), tmp_path)
    datasets = [ZippedCaches({number: ledger}) for number, ledger in enumerate(job.data.ledgers)]
    examples = [example for dataset in datasets for example in dataset.in_production_order(held_out=None)]
    (batch,) = make_collator(objective, 10**6, DistContext(CPU))(examples)
    return objective, batch, (BlockDraft if objective.settings.anchors else reference.Draft)(tmp_path)


def reference_scores(draft, caches, teacher, depth):
    live = tiny.load(teacher).requires_grad_(False)
    documents = [document for cache in caches for document in cachepipe.open_cache(cache)]
    return [(document, draft.scores(document, depth, tiny.logprobs(live, document))) for document in documents]


@pytest.mark.parametrize(
    ("kind", "loss", "depth", "vocab_size"),
    [("llama", "kl", 4, 40), ("llama", "hybrid", 3, tiny.VOCAB), ("gemma2", "hybrid", 2, 100), ("phi", "kl", 1, 40)],
)
def test_the_loss_and_its_gradients_are_the_dense_ones(
    kind, loss, depth, vocab_size, saved, cached, short_rows, tmp_path
):
    teacher = saved(kind, num_hidden_layers=4)
    caches = [cached(teacher, data=short_rows, for_draft=True, **EXACT)]
    caches.append(cached(teacher, data=short_rows, for_draft=True, max_rows=3, **EXACT))
    objective, batch, draft = built(caches, tmp_path, loss=loss, depth=depth, vocab_size=vocab_size)
    scores, expected = reference_scores(draft, caches, teacher, depth), 0
    found, sums = objective(batch)
    for step in range(depth):
        rows = [each for _, by_row in scores for key, each in by_row.items() if key[1] == step]
        kl, acceptance = (torch.stack([row[column] for row in rows]) for column in (0, 1))
        share = torch.exp(-3 * acceptance.mean()).item() if loss == "hybrid" else 1
        expected += 0.8**step * (share * kl + (1 - share) * (1 - acceptance)).sum()
        assert sums[f"sampled_acceptance_{step + 1}"].item() == pytest.approx(acceptance.sum().item(), rel=1e-4)
        assert sums[f"sampled_acceptance_{step + 1}/tokens"] == len(rows)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (found + expected).backward()
    gradients = {name: weight.grad.double() for name, weight in objective.model.named_parameters()}
    torch.testing.assert_close(
        gradients, {name: each.grad for name, each in draft.weights.items()}, rtol=1e-3, atol=2e-4
    )


def test_bf16_gives_nearly_the_same_gradients(cached, teacher, short_rows, tmp_path):
    gradients = []
    for dtype in ("fp32", "bf16"):
        objective, batch, _ = built([cached(teacher, data=short_rows, for_draft=True)], tmp_path, dtype=dtype)
        objective(batch)[0].backward()
        gradients.append([weight.grad for weight in objective.parameters()])
    assert all(0 < (rough - exact).norm() < 0.06 * exact.norm() for exact, rough in zip(*gradients, strict=True))


def test_the_metrics_are_those_of_a_plain_greedy_engine(cached, teacher, tmp_path):
    """The draft has learned the teacher's own greedy replies, so that some tokens are kept at every depth."""
    live, rows = tiny.load(teacher), []
    for prompt in torch.randint(3, tiny.VOCAB, (5, 1, 4), generator=torch.Generator().manual_seed(0)):
        ids = live.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False)[0].tolist()
        rows.append({"input_ids": ids, "loss_mask": [0] * 4 + [1] * 16})
    # Other prompts with nearly the same tokens, so that the draft soon has some of the held-out ones right.
    alike = [{"input_ids": row["input_ids"][:-1], "loss_mask": [0] * 3 + [1] * 16} for row in rows]
    cache, train = (
        cached(teacher, data=tiny.write_rows(tmp_path / name, part), for_draft=True, eval_fraction=0, **EXACT)
        for name, part in (("eval.jsonl", rows), ("train.jsonl", alike))
    )
    ran = run(
        "draft",
        manifest=train,
        out=tmp_path / "run",
        steps=12,
        lr=0.01,
        vocab_size=100,
        set={"eval.manifest": cache},
    )
    scores, kept = reference_scores(reference.Draft(tmp_path / "run/final"), [cache], teacher, 3), []
    for document, by_row in scores:
        known = 5  # the prompt, and the teacher's first token
        while known < len(document.input_ids):
            hits = [(known - 2, step) in by_row and by_row[known - 2, step][2] for step in range(3)]
            kept.append([*hits, False].index(False))
            known += kept[-1] + 1
    assert set(kept) == {0, 1, 2, 3}
    assert ran["eval_after"]["accepted_length"] == pytest.approx(1 + sum(kept) / len(kept))
    for step in range(3):
        at_step = torch.tensor(
            [(0, each[1].item(), each[2]) for _, by_row in scores for key, each in by_row.items() if key[1] == step]
        )
        assert ran["eval_after"][f"sampled_acceptance_{step + 1}"] == pytest.approx(
            at_step[:, 1].mean().item(), rel=1e-4
        )
        assert ran["eval_after"][f"greedy_acceptance_{step + 1}"] == pytest.approx(
            at_step[:, 2].mean().item(), rel=1e-6
        )


def test_sampled_targets_give_the_dense_loss_and_gradient_on_average():
    torch.manual_seed(0)
    samples, ids, head = 20000, torch.arange(1, 60, 2), LMHead(torch.randn(60, 8) / 2)
    states, weight, vocabulary = torch.randn(1, 8), torch.randn(30, 8) / 2, DraftVocabulary(ids, 60, torch.float32)
    hidden, teacher = torch.randn(8).double().requires_grad_(), head.logits(states)[0].double().softmax(0)[ids]
    student = (weight.double() @ hidden).softmax(0)
    expected = 0.3 * (teacher * (teacher / student).log()).sum() + 0.7 * (1 - teacher.minimum(student).sum())
    expected.backward()
    for targets in (Targets.from_logits(head.logits(states).expand(samples, -1), 6), ExactTargets(states, head, 1, 60)):
        rows = hidden.detach().float().repeat(len(targets), 1).requires_grad_()
        weights = torch.tensor([[0.3], [0.7]]).expand(2, len(rows))
        loss, scores = draft_loss(
            rows, DraftHead(weight, None), vocabulary.restrict(targets), torch.arange(len(rows)), weights
        )
        loss.backward()
        assert loss.item() / len(rows) == pytest.approx(expected.item(), abs=5e-3)
        assert scores.coverage.mean().item() == pytest.approx(teacher.sum().item(), abs=5e-3)
        torch.testing.assert_close(rows.grad.mean(0).double(), hidden.grad, rtol=0, atol=4e-3)


@pytest.mark.parametrize("flags", [{"tail": "bucket"}, {"set": {"cache.codec": "sparse/1"}}])
def test_without_the_draws_probabilities_acceptance_is_a_marked_lower_bound(flags, cached, teacher, job):
    def evaluated(name, **more):
        cache = cached(teacher, for_draft=True, top_k=None if "exact" in more else 4, **more)
        ran = run("draft", **job | {"manifest": cache, "out": job["out"] / name, "steps": 1, "vocab_size": tiny.VOCAB})
        return ran["eval_before"], ran.err

    (exact, _), (bound, warnings) = evaluated("exact", exact=True), evaluated("bound", **flags)
    assert "counts only the top tokens" in warnings
    marked = [f"sampled_acceptance_{depth}" for depth in (1, 2, 3)] + ["vocabulary_coverage"] * ("tail" in flags)
    assert (exact["approximate"], bound["approximate"]) == ([], marked)
    assert exact["draft_kl"] > 0 and bound["draft_kl"] is None
    assert (bound["vocabulary_coverage"] == pytest.approx(1)) == ("vocabulary_coverage" not in marked)
    assert 0 < bound["sampled_acceptance_1"] < exact["sampled_acceptance_1"]


@pytest.mark.parametrize("flags", [{}, EXACT])
def test_the_vocabulary_has_the_most_teacher_mass_and_the_lm_head_starts_as_the_teachers(flags, cached, teacher, job):
    cache = cached(teacher, for_draft=True, **flags)
    run("draft", **job | {"manifest": cache, "lr": 0, "steps": 1})
    draft = reference.Draft(job["out"] / "final")
    mass = sum(each.targets.dense().sum(0) for each in cachepipe.open_cache(cache) if each.split == "train")
    assert draft.ids.tolist() == sorted(mass.topk(96).indices.tolist())
    assert draft.weights["lm_head.weight"].equal(tiny.load(teacher).lm_head.weight[draft.ids].double())


@pytest.mark.parametrize(("method", "per_token"), [("eagle3", 96), ("dspark", 3 * 96)])
@pytest.mark.parametrize("lengths", [[1531], [509, 1022]])
def test_no_tensor_grows_with_the_square_of_the_tokens(lengths, method, per_token):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.elements = max(
                [self.elements, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))]
            )
            return result

    sizes = {"draft_vocab_size": 9, "num_hidden_layers": 1, "mask_token_id": 0, "markov_rank": 4}
    kind = METHODS[method]
    shape = kind.architecture_type.for_teacher(TeacherShape(heads=4, kv_heads=2), [0], width=32, vocab_size=9, **sizes)
    model, tokens = kind(shape, torch.randn(9, 32), torch.arange(9)), sum(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths])
    rows = Rows.of(lengths, positions[1:].nonzero()[:, 0], CPU)
    with Largest() as seen:
        model(torch.randint(9, (tokens,)), [torch.randn(tokens, 32)], rows, 3).sum().backward()
    assert seen.elements <= per_token * tokens

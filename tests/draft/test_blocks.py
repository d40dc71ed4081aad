"""DFlash and DSpark against the dense reference, and as a user runs them."""

import json
import math
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import cachepipe
from cachepipe.cache.format.records import TeacherShape
from cachepipe.draft import train as drafts
from cachepipe.draft.dflash import attention
from cachepipe.draft.methods import METHODS
from cachepipe.draft.model import Rows
from cachepipe.draft.pairing import from_anchors
from tests import tiny
from tests.commands import run, weights
from tests.draft.block_reference import BlockDraft
from tests.draft.test_objective import CPU, EXACT, built
from tests.training.runs import Crash, before_step, crash, timeless

SMALL = {"draft.blocks": 2, "draft.depth": 3}
BLOCK_METHODS = pytest.mark.parametrize("method", ["dspark", "dflash"])


def dense_scores(draft, caches, teacher):
    live = tiny.load(teacher).requires_grad_(False)
    documents = [document for cache in caches for document in cachepipe.open_cache(cache)]
    return [(document, draft.scores(document, tiny.logprobs(live, document))) for document in documents]


def with_changes(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("method", "loss", "vocab_size", "changes"),
    [
        ("dspark", "tv", 40, {}),
        ("dspark", "hybrid", tiny.VOCAB, {"sample_from_anchor": False}),
        ("dflash", "kl", 100, {}),
        ("dflash", "tv", 40, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}),
    ],
)
def test_the_loss_and_its_gradients_are_the_dense_ones(
    method, loss, vocab_size, changes, teacher, cached, short_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(attention, "_CPU_TILE_SLOTS", 12)
    caches = [cached(teacher, data=short_rows, for_draft=True, **rows, **EXACT) for rows in ({}, {"max_rows": 3})]
    settings = {"method": method, "loss": loss, "vocab_size": vocab_size, "blocks": 2}
    objective, batch, draft = built(caches, tmp_path, depth=4, **settings)
    if changes:
        objective, batch, draft = built(
            caches, tmp_path / "changed", init=with_changes(tmp_path, **changes), **settings
        )
    scores, expected = dense_scores(draft, caches, teacher), 0
    found, sums = objective(batch)
    for step in range(draft.depth):
        rows = [each for _, by_anchor in scores for key, each in by_anchor.items() if key[1] == step]
        kl, acceptance = (torch.stack([row[column] for row in rows]) for column in (0, 1))
        share = torch.exp(-3 * acceptance.mean()).item()
        shares = {"kl": (1, 0), "tv": (0.1, 0.9 * 2), "hybrid": (share, 1 - share)}[loss]
        total = shares[0] * kl + shares[1] * (1 - acceptance)
        if method == "dspark":
            confidence, label = torch.stack([row[3] for row in rows]), acceptance.detach()
            total = total - label * confidence.log() - (1 - label) * (1 - confidence).log()
        expected += math.exp(-step / 4) * total.sum()
        assert sums[f"sampled_acceptance_{step + 1}"].item() == pytest.approx(acceptance.sum().item(), rel=1e-4)
        assert sums[f"sampled_acceptance_{step + 1}/tokens"] == len(rows)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (found + expected).backward()
    gradients = {name: weight.grad.double() for name, weight in objective.model.named_parameters()}
    torch.testing.assert_close(
        gradients, {name: each.grad for name, each in draft.weights.items()}, rtol=1e-3, atol=2e-4
    )


@pytest.mark.parametrize("method", list(METHODS))
def test_no_step_can_see_its_own_answer(method):
    """Step j of row t may depend on the tokens up to t + 1 + j, and on the teacher's states up to t."""
    torch.manual_seed(0)
    kind, sizes = (
        METHODS[method],
        {"draft_vocab_size": 20, "num_hidden_layers": 2, "mask_token_id": 0, "markov_rank": 4},
    )
    shape = kind.architecture_type.for_teacher(TeacherShape(heads=4, kv_heads=2), [0], width=32, vocab_size=20, **sizes)
    model, ids, states = (
        kind(shape, torch.randn(20, 32), torch.arange(20)),
        torch.randint(20, (14,)),
        torch.randn(14, 32),
    )
    rows, steps = Rows.of([9, 5], torch.tensor([0, 2, 3, 7, 9, 11]), CPU), torch.arange(3)[:, None]
    start, end = torch.tensor([0] * 4 + [9] * 2), torch.tensor([9] * 4 + [14] * 2)
    has_answer, outputs = rows.drafting + 2 + steps < end, model(ids, [states], rows, 3)
    for at in range(14):
        here = torch.arange(14) == at
        by_state = (model(ids, [states + here[:, None]], rows, 3) != outputs).any(2)
        by_token = (model((ids + here) % 20, [states], rows, 3) != outputs).any(2)
        assert (by_state == (start <= at) & (at <= rows.drafting))[has_answer].all()
        assert not by_token[has_answer & ((at > rows.drafting + 1 + steps) | (at < start))].any()
        assert by_token[:, rows.drafting + 1 == at].all()


def test_a_sample_of_anchors_follows_the_step_and_the_document_and_has_no_bias(teacher, cached, short_rows, tmp_path):
    cache = cached(teacher, data=short_rows, for_draft=True, **EXACT)
    _, batch, _ = built([cache], tmp_path, method="dflash", blocks=1)
    every, lengths = from_anchors(batch, 3), [len(ids) for ids in batch.input_ids]
    samples = torch.stack([from_anchors(batch, 3, 2, (0, step)).weights for step in range(400)])
    most = [min(2, int(each.sum())) for each in every.weights.split(lengths)]
    assert [set((each > 0).sum(1).tolist()) for each in samples.split(lengths, 1)] == [{count} for count in most]
    assert samples.max() > 2
    torch.testing.assert_close(samples.mean(0), every.weights, rtol=0.3, atol=0)
    later = replace(batch, input_ids=[torch.zeros(5, dtype=torch.int64), *batch.input_ids])
    later = replace(later, groups=[replace(group, positions=group.positions + 5) for group in batch.groups])
    assert from_anchors(later, 3, 2, (0, 7)).weights[5:].equal(samples[7])


def test_the_loss_of_a_sample_is_that_of_its_anchors(teacher, cached, short_rows, tmp_path):
    cache = cached(teacher, data=short_rows, for_draft=True, **EXACT)
    objective, batch, draft = built([cache], tmp_path, method="dflash", blocks=1, anchors=2)
    chosen = from_anchors(batch, 7, 2, (0, 0)).weights.split([len(ids) for ids in batch.input_ids])
    by_tokens = {tuple(ids.tolist()): each for ids, each in zip(batch.input_ids, chosen, strict=True)}
    expected = sum(
        by_tokens[tuple(document.input_ids.tolist())][anchor - 1] * math.exp(-step / 4) * each[0]
        for document, by_anchor in dense_scores(draft, [cache], teacher)
        for (anchor, step), each in by_anchor.items()
    )
    assert objective(batch)[0].item() == pytest.approx(expected.item(), rel=1e-5)


@BLOCK_METHODS
def test_the_accepted_lengths_are_those_of_a_plain_greedy_engine(method, cached, teacher, tmp_path):
    live, rows = tiny.load(teacher), []
    for prompt in torch.randint(3, tiny.VOCAB, (4, 1, 4), generator=torch.Generator().manual_seed(0)):
        ids = live.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False)[0].tolist()
        rows.append({"input_ids": ids, "loss_mask": [0] * 4 + [1] * 16})
    alike = [{"input_ids": row["input_ids"][:-1], "loss_mask": [0] * 3 + [1] * 16} for row in rows]
    cache, train = (
        cached(teacher, data=tiny.write_rows(tmp_path / name, part), for_draft=method, eval_fraction=0, **EXACT)
        for name, part in (("eval.jsonl", rows), ("train.jsonl", alike))
    )
    settings = SMALL | {"eval.manifest": cache, "eval.every": 0}
    ran = run("draft", manifest=train, out=tmp_path / "run", steps=16, lr=0.01, loss="kl", set=settings)
    draft = BlockDraft(tmp_path / "run/final")
    for tokens in (1, 2, 3):
        kept = []
        for document in cachepipe.open_cache(cache):
            ids, anchor = document.input_ids.tolist(), 4
            while anchor < len(ids) - 1:
                guesses = [ids[anchor]]
                for state in draft.states(document, anchor)[:tokens]:  # each guess follows the draft's own last one
                    guesses.append(int(draft.ids[draft.guess(state, guesses[-1])[0].argmax()]))
                kept.append([*map(int.__eq__, guesses[1:], ids[anchor + 1 :]), False].index(False))
                anchor += kept[-1] + 1
        assert ran["eval_after"][f"accepted_length_{tokens}"] == pytest.approx(1 + sum(kept) / len(kept))
        assert ran["eval_after"][f"tokens_per_pass_{tokens}"] == pytest.approx(4 * 15 / len(kept))
    assert {0, 2} <= set(kept) and ran["eval_after"]["accepted_length"] == ran["eval_after"]["accepted_length_3"]
    speculation = json.loads(shlex.split(ran["serve"]["vllm"])[-1])
    assert (speculation["method"], speculation["num_speculative_tokens"], list(ran["serve"])) == (method, 3, ["vllm"])


def test_a_resumed_run_equals_an_unbroken_one_and_keeps_its_lm_head(job, teacher, tmp_path, monkeypatch):
    job |= {"save_every": 2, "method": "dspark", "set": SMALL | {"draft.anchors": 4, "draft.markov_rank": 8}}
    run("draft", **job | {"out": tmp_path / "unbroken"})
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_step(patch, 3, crash)
        run("draft", **job)
    assert 'draft.method was "dspark"' in run("draft", code=2, **job | {"method": "eagle3", "set": {}}).err
    monkeypatch.setattr(drafts, "choose_vocabulary", lambda *_: torch.arange(96))
    assert "Resuming after step 2" in run("draft", recipe=job["out"] / "recipe.toml").err
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert timeless(job["out"]) == timeless(tmp_path / "unbroken")
    draft = BlockDraft(job["out"] / "final")
    assert draft.lm_head.equal(tiny.load(teacher).lm_head.weight[draft.ids].double())


def test_each_step_draws_other_anchors(job, monkeypatch):
    seeds = []

    def recording(batch, depth, most, seed):
        seeds.extend([seed] if most else [])
        return from_anchors(batch, depth, most, seed)

    monkeypatch.setattr("cachepipe.draft.objective.from_anchors", recording)
    run("draft", method="dflash", seed=5, set=SMALL, **job)
    assert sorted(set(seeds)) == [(5, step) for step in (1, 2, 3, 4)]


def test_the_method_comes_from_the_flag_or_the_first_draft_or_the_cache(job, saved, cached, tmp_path):
    cache = cached(saved(num_hidden_layers=12), for_draft="dspark")
    assert list(cachepipe.open_cache(cache)[0].hidden) == ["1", "3", "5", "7", "9"]
    selected = run("select", cache, out=tmp_path / "selected", max_tokens=10**6)["location"]

    def trained(name, **flags):
        ran = run("draft", **job | {"manifest": selected, "out": tmp_path / name, "steps": 1, "depth": 2} | flags)
        return json.loads((tmp_path / name / "final/config.json").read_text())["architectures"], ran

    assert trained("cache", blocks=1)[0] == ["Qwen3DSparkModel"]
    assert trained("eagle", method="eagle3")[0] == ["LlamaForCausalLMEagle3"]
    (names, first), again = trained("flag", method="dflash", blocks=1), {"init": tmp_path / "flag/final", "depth": None}
    assert names == ["DFlashDraftModel"] and trained("init", **again)[1]["eval_before"] == first["eval_after"] | {
        "step": 0
    }
    for flags, words in [
        (again | {"method": "dspark"}, "uses dflash. Remove draft.method"),
        (again | {"blocks": 2}, "uses 1. Remove draft.blocks"),
        ({"method": "eagle3", "blocks": 2}, "draft.blocks has no effect with --method eagle3"),
        ({"method": "dflash", "set": {"draft.markov_rank": 2}}, "draft.markov_rank has no effect"),
    ]:
        assert words in run("draft", code=2, **job | {"manifest": cache} | flags).err


def test_eval_refuses_a_draft_that_would_share_a_scaling_embedding_layer(saved, cached, job):
    job |= {"manifest": cached(saved("gemma2", num_hidden_layers=4), for_draft="dflash"), "steps": 1, "set": SMALL}
    folder, tensors = run("draft", **job)["model"], weights(job["out"])
    assert run("eval", manifest=job["manifest"], student=folder)["accepted_length"] >= 1
    save_file({name: each for name, each in tensors.items() if "embed" not in name}, f"{folder}/model.safetensors")
    assert "may scale its output" in run("eval", manifest=job["manifest"], student=folder, code=2).err


def test_replies_of_one_token_are_refused(teacher, cached, job, tmp_path):
    rows = tiny.write_rows(tmp_path / "labels.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}])
    job["manifest"] = cached(teacher, data=rows, for_draft="dspark", eval_fraction=0)
    assert "nothing to draft" in run("draft", code=2, **job).err


@BLOCK_METHODS
def test_a_dry_run_counts_the_parameters_of_the_real_one(method, job):
    job |= {"method": method, "steps": 1, "set": SMALL}
    planned, ran = run("draft", dry_run=True, gpus=2, **job), run("draft", **job)
    stored = sum(each.numel() for each in weights(job["out"]).values() if each.is_floating_point())
    assert planned["parameters"] == ran["parameters"] == stored
    assert planned["trainable_parameters"] == ran["trainable_parameters"] == stored - (tiny.VOCAB + 96) * 32

"""Offline on-policy training: `sample` records its policy, a cache keeps it, and reverse KL uses it."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

import cachepipe
from cachepipe.cache.format.token_cells import TokenCell, decode_policy, encode_policies
from cachepipe.core.documents import Policy
from tests import tiny
from tests.commands import metrics, run

STUDENT = {"seed": 1, "initializer_range": 0.2}


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def policies(cache):
    return [
        each.policy and (each.policy.student_id, each.policy.logprobs.tolist()) for each in cachepipe.open_cache(cache)
    ]


@pytest.fixture(scope="module")
def work(saved, tmp_path_factory):
    """A folder with prompts, the student's replies to them, their default cache, and a run on that cache."""
    folder, rng = tmp_path_factory.mktemp("offline"), random.Random(0)
    prompts = tiny.write_rows(folder / "prompts.jsonl", [{"prompt": tiny.sentence(rng, 1, 2)} for _ in range(96)])
    run("sample", student=saved(**STUDENT), data=prompts, max_new_tokens=24, batch_size=96, out=folder / "own.jsonl")
    run("cache", teacher=saved(), data=folder / "own.jsonl", top_k=16, eval_fraction=0.5, out=folder / "cache")
    flags = {"loss": "reverse_kl", "batch_tokens": 300, "lr": 2e-3, "out": folder / "run"}
    run("train", manifest=folder / "cache", student=saved(**STUDENT), **flags)
    return folder


@torch.no_grad()
def test_the_file_and_the_cache_hold_the_probabilities_that_the_student_sampled_with(work, saved):
    student = tiny.load(saved(**STUDENT))
    for line, document in zip(lines(work / "own.jsonl")[:8], cachepipe.open_cache(work / "cache"), strict=False):
        expected = tiny.logprobs(student, document).gather(1, document.input_ids[document.loss_mask, None])[:, 0]
        np.testing.assert_allclose(line["reply_policy"]["logprobs"], expected, atol=6e-4)
        np.testing.assert_allclose(document.policy.logprobs, expected, atol=3e-3)
        assert document.policy.student_id == line["reply_policy"]["student_id"]


def test_eval_gives_the_dense_reverse_kl_before_and_after_training_and_only_for_that_student(work, saved):
    students = [saved(**STUDENT), work / "run/final", saved(seed=2)]
    before, after, stranger = run("eval", manifest=work / "cache", student=students)["students"]
    teacher, held_out = (
        tiny.load(saved()),
        [each for each in cachepipe.open_cache(work / "cache") if each.split == "eval"],
    )
    for found, student in ((before, tiny.load(students[0])), (after, tiny.load(students[1]))):
        with torch.no_grad():
            pairs = ([tiny.logprobs(model, each) for each in held_out] for model in (teacher, student))
            expected = tiny.divergence(*map(torch.cat, pairs), "reverse_kl") / found["loss_tokens"]
        assert abs(found["reverse_kl"] - expected) < 3 * found["standard_errors"]["reverse_kl"] < 0.1 * expected
        assert "reverse_kl" not in found["approximate"]
    assert stranger["reverse_kl"] is None
    assert after["reverse_kl"] < before["reverse_kl"]
    assert metrics(work / "run", "eval")[-1]["reverse_kl"] == pytest.approx(after["reverse_kl"], rel=1e-4)


def test_the_gap_to_the_policy_is_logged_and_grows_as_the_student_moves(work):
    first, *_, last = metrics(work / "run")
    assert first["policy_gap"] < 2e-3 < 0.05 < last["policy_gap"]
    assert "approximate" not in first


def test_an_export_samples_as_the_same_student_and_a_pruned_copy_does_not(work, tmp_path):
    run("export", work / "run", dtype="bf16", out=tmp_path / "export")
    run("prune", manifest=work / "cache", student=work / "run/final", layers=1, tokens=256, out=tmp_path / "pruned")
    flags, ids = {"data": work / "prompts.jsonl", "max_rows": 1, "max_new_tokens": 2}, []
    for name, settings in (("export", {}), ("pruned", {}), ("export", {"student.keep_layers": [0]})):
        run("sample", student=tmp_path / name, out=tmp_path / f"{len(ids)}.jsonl", set=settings, **flags)
        ids.append(lines(tmp_path / f"{len(ids)}.jsonl")[0]["reply_policy"]["student_id"])
    assert ids[0] == lines(work / "own.jsonl")[0]["reply_policy"]["student_id"]
    assert len(set(ids)) == 3


@pytest.mark.parametrize("how", [{"temperature": 0}, {"temperature": 0.7}, {"top_p": 0.9}, {"choices": "a,b"}, {}])
def test_replies_that_the_student_did_not_sample_unaltered_are_refused(work, saved, tmp_path, how):
    model = {"student" if how else "teacher": saved(**STUDENT)}
    run("sample", data=work / "prompts.jsonl", max_rows=4, max_new_tokens=3, out=tmp_path / "a.jsonl", **model, **how)
    run("cache", teacher=saved(), data=tmp_path / "a.jsonl", out=tmp_path / "cache")
    flags = {"manifest": tmp_path / "cache", "student": saved(**STUDENT), "loss": "reverse_kl", "out": tmp_path / "run"}
    assert "the student's own replies" in run("train", code=2, **flags).err


def test_another_student_or_a_mixed_cache_is_refused_until_the_own_replies_are_selected(work, saved, data, tmp_path):
    flags = {"loss": "reverse_kl", "out": tmp_path / "run", "steps": 1}
    for dry_run in (False, True):
        refused = run("train", manifest=work / "cache", student=saved(seed=2), dry_run=dry_run, code=2, **flags)
        assert "not sampled by this" in refused.err
    run("cache", teacher=saved(), data=[work / "own.jsonl", data], out=tmp_path / "mixed")
    flags["student"] = saved(**STUDENT)
    assert "not sampled by this" in run("train", manifest=tmp_path / "mixed", code=2, **flags).err
    assert run("eval", manifest=tmp_path / "mixed", split="train", student=saved(**STUDENT))["reverse_kl"] is None
    run("select", tmp_path / "mixed", source="*own.jsonl", out=tmp_path / "own")
    run("train", manifest=tmp_path / "own", set={"loss.skip_first": 30}, **flags)
    assert metrics(tmp_path / "run")[0]["policy_gap"] < 2e-3


def test_derived_caches_keep_the_policies(work, saved, tmp_path):
    expected, own = policies(work / "cache"), {"teacher": saved(), "data": work / "own.jsonl", "top_k": 16}
    run("cache", teacher=saved(seed=3), like=work / "cache", out=tmp_path / "like")
    run("cache", out=tmp_path / "context", set={"teacher.system_prompt": "Be brief."}, **own)
    run("select", tmp_path / "context", drop_context=True, out=tmp_path / "dropped")
    for name in ("like", "context", "dropped"):
        assert policies(tmp_path / name) == expected
        run("inspect", tmp_path / name)

    run("select", work / "cache", max_length=40, out=tmp_path / "selected")
    run("cache", max_length=40, out=tmp_path / "cut", **own)
    assert policies(tmp_path / "selected") == policies(tmp_path / "cut") != expected
    assert policies(tmp_path / "cut")[0][1] == expected[0][1][: len(policies(tmp_path / "cut")[0][1])]


def test_reused_documents_take_the_policy_of_their_new_rows(work, saved, tmp_path):
    bare = tiny.write_rows(tmp_path / "bare.jsonl", [row | {"reply_policy": None} for row in lines(work / "own.jsonl")])
    flags = {"teacher": saved(), "top_k": 16, "eval_fraction": 0.5}
    assert run("cache", data=bare, reuse=work / "cache", out=tmp_path / "bare", **flags)["reused_documents"] == 96
    assert policies(tmp_path / "bare") == [None] * 96
    again = run("cache", data=work / "own.jsonl", reuse=tmp_path / "bare", out=tmp_path / "again", **flags)
    assert again["reused_documents"] == 96
    assert policies(tmp_path / "again") == policies(work / "cache")


def test_a_stored_policy_round_trips_and_damage_is_a_value_error():
    rng = np.random.default_rng(0)
    for _ in range(30):
        counts = rng.integers(1, 40, rng.integers(1, 5)).tolist()
        given = [Policy("0123456789abcdef", -rng.exponential(3, count).astype(np.float32)) for count in counts]
        cells = [TokenCell(b"", policy=each) for each in encode_policies(given)]
        found = decode_policy(cells, counts)
        np.testing.assert_allclose(found.logprobs, np.concatenate([each.logprobs for each in given]), atol=1 / 511)
        assert decode_policy([*cells, TokenCell(b"")], [*counts, 1]) is None
        with pytest.raises(ValueError, match="its policy"):
            decode_policy(cells, [count + 1 for count in counts])


@pytest.mark.parametrize(
    "policy", ["x", {"student_id": "me", "logprobs": [-1]}, {"student_id": "0" * 16, "logprobs": [1]}]
)
def test_a_malformed_policy_is_a_bad_row(work, saved, tmp_path, policy):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [lines(work / "own.jsonl")[0] | {"reply_policy": policy}])
    assert "rows.jsonl:1" in run("cache", teacher=saved(), data=rows, out=tmp_path / "cache", code=2).err


def test_rounds_trains_reverse_kl_on_sparse_targets_unless_some_replies_are_not_the_students(
    work, saved, data, tmp_path
):
    flags = {"teacher": saved(), "student": saved(**STUDENT), "loss": "reverse_kl", "rounds": 1, "prompts": 48}
    flags |= {"data": work / "prompts.jsonl", "max_new_tokens": 16}
    for name in ("sparse", "exact"):
        run("rounds", out=tmp_path / name, set={"rounds.sparse": name == "sparse", "eval.max_tokens": 0}, **flags)
    (sparse,), (exact,) = (metrics(tmp_path / name) for name in ("sparse", "exact"))
    assert sparse["reverse_kl"] == pytest.approx(exact["reverse_kl"], rel=0.05)
    assert max(sparse["policy_gap"], exact["policy_gap"]) < 2e-3
    for other in ({"rounds.fixed_share": 0.5}, {"sample.top_p": 0.9}):
        refused = run(
            "rounds", out=tmp_path / "other", set={"rounds.sparse": True} | other, code=2, **flags | {"data": data}
        )
        assert "the student's own replies" in refused.err


def test_a_student_that_has_moved_out_of_reach_gets_no_reverse_kl(work, saved, tmp_path):
    moved = shutil.copytree(work / "run/final", tmp_path / "moved")
    model = tiny.model(seed=5)
    model.lm_head.weight.data *= 4
    model.save_pretrained(moved)
    found = run("eval", manifest=work / "cache", student=moved)
    assert (found["reverse_kl"], "moved too far" in found.err) == (None, True)
    trained = run("train", manifest=work / "cache", student=moved, loss="reverse_kl", steps=1, out=tmp_path / "run")
    assert (trained["eval_after"]["reverse_kl"], trained.err.count("moved too far")) == (None, 1)
    assert metrics(tmp_path / "run")[0]["unseen_mass"] > 0.2 > 0.03 > abs(metrics(work / "run")[0]["unseen_mass"])

import json
import random
import shutil

import numpy as np
import pytest
import torch

import cachepipe
from cachepipe.config.data import FieldNames
from cachepipe.config.training import SampleSettings
from cachepipe.data import chat_fields
from cachepipe.data.reading.shapes import read_content
from cachepipe.models.backbone import Backbone
from cachepipe.models.generation import generate
from cachepipe.on_policy.loader import OnPolicyLoader
from cachepipe.sampling import sample as sampling
from tests import tiny
from tests.cache.second_codec import make_a_second_codec_the_default
from tests.commands import metrics, run
from tests.student.reference import PLAIN, assert_same_weights, train_reference
from tests.training.runs import Crash, before_step, crash, saved_steps, timeless


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rng = random.Random(0)
    rows = [{"prompt": tiny.sentence(rng, 1, 6), "completion": tiny.sentence(rng, 1, 3)} for _ in range(24)]
    return tiny.write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


def replies(model, prompts, eos_ids=(2,), max_length=512, **settings):
    seeds = [(0, index) for index in range(len(prompts))]
    options = {"max_length": max_length, "eos_ids": eos_ids, "vocab_size": tiny.VOCAB}
    found = generate(
        Backbone(model, torch.device("cpu")), list(map(np.array, prompts)), seeds, SampleSettings(**settings), **options
    )
    return [reply.ids.tolist() for reply in found]


@pytest.mark.parametrize("kind", [*tiny.CORE, "wrapper"])
@torch.no_grad()
def test_greedy_replies_to_unequal_prompts_are_those_of_each_alone(kind):
    model, prompts = tiny.model(kind), [[5, 6, 7, 8, 9, 10, 11], [40], [9, 1, 3]]
    model.generation_config.update(repetition_penalty=5.0, no_repeat_ngram_size=1)
    for prompt, reply in zip(
        prompts, replies(model, prompts, eos_ids=(), temperature=0, max_new_tokens=8), strict=True
    ):
        ids = list(prompt)
        for _ in range(8):
            ids.append(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax().item())
        assert reply == ids[len(prompt) :]


def test_a_row_ends_at_its_end_token_and_keeps_id_zero():
    model = tiny.model("phi")
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-50).index_put_((torch.tensor([0, 2]),), torch.tensor([0.0, -1.5]))
    found = replies(model, [[5] * (1 + index) for index in range(16)], max_new_tokens=8, max_length=22)
    assert all(set(reply[:-1]) <= {0} for reply in found) and len({len(reply) for reply in found}) > 3
    assert all(reply[-1] == 2 or len(reply) == min(8, 21 - index) for index, reply in enumerate(found))


@torch.no_grad()
def test_draws_follow_the_tempered_distribution_whatever_the_batch():
    model = tiny.model(vocab_size=300)
    drawn = replies(model, [[5, 6]] * 6000, max_new_tokens=1, temperature=0.7, batch_size=3000)
    expected = (model(input_ids=torch.tensor([[5, 6]])).logits[0, -1, : tiny.VOCAB] / 0.7).softmax(0)
    assert (torch.tensor(drawn).flatten().bincount(minlength=tiny.VOCAB) / 6000 - expected).abs().max() < 0.02
    assert replies(model, [[5, 6]] * 5, max_new_tokens=1, temperature=0.7, batch_size=2) == drawn[:5]


def test_the_teacher_scores_the_very_ids_that_were_sampled(saved, prompts, tmp_path):
    job = {"student": saved(seed=1), "data": prompts, "out": tmp_path / "answers.jsonl", "max_new_tokens": 12}
    sampled = run("sample", **job)
    rows = [json.loads(line) for line in job["out"].read_text().splitlines()]
    run("cache", teacher=saved(), data=job["out"], out=tmp_path / "cache")
    documents, tokenizer = list(cachepipe.open_cache(tmp_path / "cache")), tiny.tokenizer()
    assert [(doc.input_ids.tolist(), doc.loss_mask.tolist()) for doc in documents] == [
        (row["input_ids"], row["loss_mask"]) for row in rows
    ]
    assert any(tokenizer.encode(tokenizer.decode(row["input_ids"])) != row["input_ids"] for row in rows)
    assert tokenizer.decode(documents[0].input_ids[~documents[0].loss_mask]).endswith("<|im_start|>assistant\n")
    assert (sampled["documents"], sampled["loss_tokens"]) == (24, sum(len(doc.targets) for doc in documents))
    assert "already done" in run("sample", **job).err
    assert "sample.seed was 0" in run("sample", seed=1, code=2, **job).err
    assert "both read and written" in run("sample", code=2, **job | {"out": prompts}).err
    assert "exists already" in run("sample", code=2, **job | {"out": shutil.copy(prompts, tmp_path / "other")}).err


def test_sampling_resumes(saved, prompts, tmp_path, monkeypatch):
    job = {"student": saved(), "data": prompts, "max_new_tokens": 5, "batch_size": 2, "max_length": 45}
    whole = run("sample", out=tmp_path / "whole.jsonl", **job)
    assert 0 < whole["dropped"]["prompt_too_long"] == 24 - whole["documents"]
    original, calls = sampling.write_record, []
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(sampling, "write_record", lambda *args: crash() if calls else calls.append(original(*args)))
        run("sample", out=tmp_path / "resumed.jsonl", **job)
    assert not (tmp_path / "resumed.jsonl").exists()
    assert run("sample", out=tmp_path / "resumed.jsonl", **job)["dropped"] == whole["dropped"]
    assert (tmp_path / "resumed.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()


@pytest.fixture
def job(saved, prompts, tmp_path):
    flags = {
        "teacher": saved(),
        "student": saved(seed=1),
        "data": prompts,
        "out": tmp_path / "run",
        "eval_fraction": 0.25,
    }
    return flags | {"rounds": 4, "prompts": 6, "max_new_tokens": 6, "lr": 0.01, "loss": "reverse_kl"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [{}, {"lora_rank": 4, "quantize": "int8", "lr": 0.03}, {"set": {"rounds.sparse": True, "cache.tail": "bucket"}}],
)
def test_rounds_lower_the_reverse_kl_on_the_students_own_answers(flags, job):
    ran = run("rounds", **job | {"rounds": 10} | flags)
    assert ran["steps"] == 10 and ran["eval_after"]["reverse_kl"] < 0.9 * ran["eval_before"]["reverse_kl"]
    assert not (job["out"] / "rounds-cache").exists()
    assert "already done" in run("rounds", recipe=job["out"] / "recipe.toml").err


@pytest.mark.slow
def test_rounds_keep_only_the_current_cache_and_resume_exactly(job, tmp_path, monkeypatch):
    job |= {"steps_per_round": 2, "fixed_share": 0.5, "save_every": 3, "eval_every": 3}
    run("rounds", **job | {"out": tmp_path / "unbroken"})
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_step(patch, 8, crash)
        run("rounds", **job)
    assert saved_steps(job["out"]) == [4, 6]  # at the ends of rounds
    assert len(list(job["out"].glob("rounds-cache/shards/*.arrow"))) == 2  # this round's and the last evaluation's
    run("rounds", **job)
    assert_same_weights(job["out"], tmp_path / "unbroken")
    assert timeless(job["out"]) == timeless(tmp_path / "unbroken")
    assert "rounds.prompts was 6" in run("rounds", code=2, **job | {"prompts": 7}).err


def test_with_only_fixed_replies_rounds_are_live_teacher_training(job, cached, prompts):
    flags = {
        "fixed_share": 1,
        "prompts": 24,
        "eval_fraction": 0,
        "rounds": 3,
        "set": PLAIN | {"cache.exact_dtype": "fp32"},
    }
    run("rounds", **job | flags)
    teacher, student = tiny.load(job["teacher"]).requires_grad_(False), tiny.load(job["student"])
    documents = list(cachepipe.open_cache(cached(data=prompts, tokens_only=True)))

    def summed(doc):
        return tiny.divergence(tiny.logprobs(teacher, doc), tiny.logprobs(student, doc), "reverse_kl")

    losses = train_reference(student, documents, summed, steps=3, lr=0.01)
    assert [line["loss"] for line in metrics(job["out"])] == pytest.approx(losses, rel=1e-4)


def test_sparse_rounds_resume_when_the_default_codec_changes(job, monkeypatch):
    job |= {"rounds": 1, "loss": "forward_kl", "set": {"rounds.sparse": True}}
    run("rounds", **job)
    make_a_second_codec_the_default(monkeypatch)
    assert run("rounds", **job | {"rounds": 2})["steps"] == 2


def test_rounds_refuse_what_cannot_work(job, saved, tmp_path):
    bare = tiny.write_rows(tmp_path / "bare.jsonl", [{"prompt": f"question {n}"} for n in range(9)])
    assert "a prompt and a reply" in run("rounds", code=2, **job | {"data": bare, "fixed_share": 0.5}).err
    assert "train.epochs has no effect" in run("rounds", code=2, set={"train.epochs": 2}, **job).err
    assert "another tokenizer" in run("rounds", code=2, **job | {"student": saved(swap="ab")}).err


@pytest.mark.slow
def test_two_ranks_run_the_rounds_of_one(job, tmp_path):
    job |= {"prompts": 5, "set": PLAIN | {"eval.max_tokens": 999, "cache.exact_dtype": "fp32"}}
    run("rounds", **job | {"out": tmp_path / "one"})
    run("rounds", workers=2, **job)
    assert_same_weights(job["out"], tmp_path / "one", 1e-5)


def test_a_held_out_prompt_is_never_trained_on(job, saved, tmp_path, monkeypatch):
    rows = [{"prompt": f"question {n % 8}", "completion": f"answer {n}"} for n in range(40)]
    data = tiny.write_rows(tmp_path / "repeats.jsonl", rows)
    run("sample", student=saved(), data=data, out=tmp_path / "answers.jsonl", max_new_tokens=3)
    run(
        "cache",
        teacher=saved(),
        data=tmp_path / "answers.jsonl",
        out=tmp_path / "cache",
        eval_fraction=0.5,
        tokens_only=True,
    )
    placed = {
        (tuple(doc.input_ids[~doc.loss_mask].tolist()), doc.split) for doc in cachepipe.open_cache(tmp_path / "cache")
    }
    assert len(placed) == 8 and len({split for _, split in placed}) == 2
    placed, produce = set(), OnPolicyLoader._produce

    def noting(self, split, picked):
        placed.update((row.documents[0].input_ids.tobytes(), split) for row in picked)
        return produce(self, split, picked)

    monkeypatch.setattr(OnPolicyLoader, "_produce", noting)
    run("rounds", **job | {"data": data, "eval_fraction": 0.5, "rounds": 1, "prompts": 40})
    assert len(placed) == 8 and len({split for _, split in placed}) == 2


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    model, prompt = tiny.model(), [5, 6, 7]
    probs, ids = model(torch.tensor([prompt])).logits[0, -1].detach().softmax(0).sort(descending=True)
    top_p = float(probs[:2].sum() + probs[2] / 2)
    drawn = [reply[0] for reply in replies(model, [prompt] * 2000, max_new_tokens=1, top_p=top_p, batch_size=2000)]
    shares = [drawn.count(id_) / 2000 for id_ in ids[:3].tolist()]
    assert set(drawn) == set(ids[:3].tolist()) and shares == pytest.approx(
        (probs[:3] / probs[:3].sum()).tolist(), abs=0.04
    )


def test_a_teacher_writes_several_replies_that_keep_their_messages(saved, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": 1}}, "id": "call00001"}
    asked = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "weight": 0},
        {"role": "user", "content": "Sure?", "name": "Ann"},
    ]
    data = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"messages": [*asked, {"role": "assistant", "content": "Old."}]}] * 2
    )
    job = {"data": data, "max_new_tokens": 60}
    ran = run("sample", teacher=saved(initializer_range=0.02), out=tmp_path / "many", samples=20, **job)
    run("sample", student=saved(initializer_range=0.02), out=tmp_path / "one", **job)
    many, one = ([json.loads(line) for line in (tmp_path / name).read_text().splitlines()] for name in ("many", "one"))
    assert all(row.pop("reply_policy") for row in one)
    assert many[::20] == one and len({str(row["input_ids"]) for row in many}) == 40
    assert 0 < ran["unfinished"] == sum(row["finish_reason"] == "length" for row in many) < 40
    for row in many:
        is_cut = row["input_ids"][-1] != 2
        assert row["finish_reason"] == ("length" if is_cut else "stop")
        said = row["decoded"] if is_cut else row["decoded"].removesuffix("<|im_end|>")
        reply = {"role": "assistant", "content": said} | ({"weight": 0} if is_cut else {})
        assert row["messages"] == [
            *asked,
            *[reply] * (min(row["input_ids"][row["loss_mask"].index(1) :][: None if is_cut else -1], default=3) > 2),
        ]
    assert 0 < ran["unparsed"] == sum(len(row["messages"]) == len(asked) for row in many) < 40
    cache = run("cache", teacher=saved(), data=tmp_path / "many", out=tmp_path / "cache", tokens_only=True)
    assert cache["altered"] == {"unfinished_reply": ran["unfinished"]}
    assert "not both" in run("sample", teacher=saved(), student=saved(), out=tmp_path / "x", code=2, **job).err
    row = {
        "messages": [asked[1], {"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "a"}],
    }
    assert chat_fields(read_content(row, FieldNames())) == row

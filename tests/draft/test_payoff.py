"""The estimated speed-up, against counts of the tensors in the models' files."""

import itertools
import json
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cachepipe.cache.format.records import TeacherBuild, TeacherRecord, TeacherShape
from cachepipe.draft.methods import METHODS
from cachepipe.draft.payoff import estimate_payoff
from cachepipe.models.costs import BlockWeights
from cachepipe.report.drafts import payoff_verdict
from tests import tiny
from tests.commands import metrics, run, weights

BUILD = TeacherBuild(architecture="Llama", blocks=4, plain_attention=True, remote_code=False, adapter=False)
TEACHER = TeacherRecord(name="teacher", fingerprint="0", build=BUILD)
SIZES = TeacherShape(heads=4, kv_heads=2, mlp_size=64)
EAGLE = METHODS["eagle3"].architecture_type.for_teacher(SIZES, [0], width=32, vocab_size=100, draft_vocab_size=10)


def count(tensors, *words):
    return sum(each.numel() for name, each in tensors.items() if each.ndim > 1 and any(word in name for word in words))


@pytest.mark.parametrize(("method", "depth"), [("eagle3", 3), ("dflash", 16), ("dspark", 7)])
def test_a_run_estimates_the_speed_up_of_its_best_draft(method, depth, job, teacher):
    job |= {"method": method, "depth": depth, "steps": 2, "lr": 0.02, "blocks": None if method == "eagle3" else 1}
    ran, out = run("draft", **job), job["out"]
    payoff, step = ran["payoff"], json.loads((out / "best/best.json").read_text())["step"]
    (best,) = [line for line in metrics(out, "eval") if line["step"] == step]
    whole = count(load_file(teacher / "model.safetensors"), "layers.", "lm_head")
    fc, blocks, head, markov = (count(weights(out), word) for word in ("fc.", "layers.", "lm_head", "markov_w2"))
    assert [each["tokens"] for each in payoff["by_tokens"]] == list(range(1, depth + 1))
    for k, found in enumerate(payoff["by_tokens"], 1):
        read = {"eagle3": k * (blocks + head), "dflash": blocks + head, "dspark": blocks + head + k * markov}[method]
        multiplied = (k + 1) * fc + (k + (method == "dflash")) * blocks + k * (head + markov)
        length = best[f"tokens_per_pass_{k}"]
        assert found["speedup"] == pytest.approx(length / (1 + (fc + read) / whole))
        assert found["busy_speedup"] == pytest.approx(length / (k + 1 + multiplied / whole))
    speedups = [each["speedup"] for each in payoff["by_tokens"]]
    assert (payoff["speedup"], payoff["best_tokens"]) == (max(speedups), speedups.index(max(speedups)) + 1)
    assert not payoff["pays"] and payoff["teacher_bytes"] == 2 * whole and payoff["teacher_size_recorded"]
    assert json.loads(shlex.split(ran["serve"]["vllm"])[-1])["num_speculative_tokens"] == depth
    text = run("draft", json=False, **job).out
    assert len(text.splitlines()) <= 26 + depth and text.count("acceptance at depth") == 6
    for shown in (text, Path(ran["report"]).read_text()):
        assert "would slow serving down" in shown and f"{max(speedups):.2f}x (best)" in shown
        assert ("slots see each other" in shown) == (method != "eagle3")


def test_the_estimate_is_for_the_step_of_best_and_an_older_run_has_only_its_depth(job):
    run("draft", **job | {"steps": 1, "lr": 0})
    lines = [json.loads(line) for line in (job["out"] / "metrics.jsonl").read_text().splitlines()]
    for line in (line for line in lines if line["kind"] == "eval"):
        for name in itertools.product(("accepted_length_", "tokens_per_pass_"), "123"):
            del line["".join(name)]
        line["accepted_length"] = 3 - line["step"]
    (job["out"] / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (only,) = run("draft", **job | {"steps": 1, "lr": 0})["payoff"]["by_tokens"]
    assert (only["tokens"], only["tokens_per_pass"]) == (3, 3)


def test_a_guess_that_ends_the_reply_saves_no_pass(cached, saved, tmp_path):
    teacher = saved(num_hidden_layers=24)
    prompts = torch.randint(3, tiny.VOCAB, (4, 5), generator=torch.Generator().manual_seed(0))
    replies = tiny.load(teacher).generate(prompts, max_new_tokens=2, min_new_tokens=2, do_sample=False).tolist()
    rows = [{"input_ids": ids, "loss_mask": [0] * 5 + [1] * 2} for ids in replies]
    cache = cached(teacher, data=tiny.write_rows(tmp_path / "a.jsonl", rows), for_draft="dflash", eval_fraction=0)
    ran = run("draft", manifest=cache, out=tmp_path / "run", blocks=1, depth=1, steps=12, lr=0.02)
    measured = run("eval", manifest=cache, student=ran["model"], split="all")
    assert measured["accepted_length"] >= 1.5 and measured["payoff"]["by_tokens"][0]["tokens_per_pass"] == 1
    assert measured["speedup"] < 1 and "overstate how it does on new text" in measured.err


def test_verifying_reads_every_expert_that_some_token_chooses(saved):
    stored = load_file(saved("qwen3_moe") / "model.safetensors")
    experts, sizes = count(stored, ".experts."), BlockWeights.of(tiny.model("qwen3_moe"))
    dense, head = count(stored, "layers.") - experts, 100 * 32
    assert sizes == (dense, experts, 0.5, None)
    payoff = estimate_payoff({1: 1.5, 2: 2}, EAGLE, TEACHER, TeacherShape(**sizes._asdict()))
    assert payoff.teacher_size_recorded and payoff.teacher_bytes == 2 * (dense + experts / 2 + head)
    for each in payoff.by_tokens:
        routings = list(itertools.product(itertools.combinations(range(4), 2), repeat=each.tokens + 1))
        chosen = sum(len(set(itertools.chain(*routing))) for routing in routings) / len(routings)
        assert each.teacher_bytes == pytest.approx(2 * (dense + experts * chosen / 4 + head))


def test_a_quantised_teacher_reads_fewer_bytes():
    model = tiny.model()
    model.config.quantization_config = {"quant_method": "awq", "bits": 4}
    sizes, head = BlockWeights.of(model), 2 * 100 * 32
    payoff = estimate_payoff({1: 2}, EAGLE, TEACHER, TeacherShape(**sizes._asdict()))
    assert payoff.teacher_bytes == count(model.state_dict(), "layers.") / 2 + head
    in_fp8 = TEACHER.model_copy(update={"engine_changes": {"quantization": "fp8"}})
    assert estimate_payoff({1: 2}, EAGLE, in_fp8, TeacherShape(dense_weights=1000)).teacher_bytes == 1000 + head


def test_an_older_cache_gives_the_size_of_a_llama_or_no_estimate():
    payoff = estimate_payoff({1: 2}, EAGLE, TEACHER, SIZES)
    blocks = count(tiny.model(num_hidden_layers=4).state_dict(), "layers.")
    assert not payoff.teacher_size_recorded and payoff.teacher_bytes == 2 * (blocks + 100 * 32)
    assert estimate_payoff({1: 2}, EAGLE, TEACHER.model_copy(update={"build": None}), SIZES) is None


@pytest.mark.parametrize(
    ("lengths", "best", "words"),
    [
        ([1.2, 1.3, 1.3], 1, "would slow serving down"),
        ([1.5, 1.6, 1.6], 1, "may not pay"),
        ([1.9, 2.7, 2.8], 2, "should"),
    ],
)
def test_the_verdict_follows_the_best_speed_up(lengths, best, words):
    payoff = estimate_payoff(dict(enumerate(lengths, 1)), EAGLE, TEACHER, SIZES)
    assert payoff.best_tokens == best and words in payoff_verdict(payoff) and payoff.pays == ("slow" not in words)

"""`cachepipe bench` in the real vLLM, with and without a draft."""

import pytest
from safetensors.torch import load_file

from tests import tiny
from tests.commands import finish, run
from tests.engines.engines import start_with_vllm
from tests.engines.teachers import PROMPTS, TEACHERS

pytestmark = pytest.mark.engines
REPLY = 8


def test_a_model_is_timed_with_and_without_its_drafts(saved, cached, tmp_path):
    teacher = saved(**TEACHERS["llama"], num_hidden_layers=4)
    prompts, replies = tiny.write_rows(tmp_path / "prompts.jsonl", PROMPTS[:4]), tmp_path / "replies.jsonl"
    sampled = run("sample", teacher=teacher, data=prompts, temperature=0, max_new_tokens=REPLY, out=replies)
    cache = cached(teacher, data=replies, for_draft=True, eval_fraction=0)
    job = {"manifest": cache, "steps": 30, "lr": 0.003}
    eagle = run("draft", out=tmp_path / "eagle3", **job)["model"]
    dspark = run("draft", out=tmp_path / "dspark", method="dspark", blocks=2, depth=3, vocab_size=150, **job)["model"]
    flags = {"manifest": cache, "max_new_tokens": REPLY, "concurrency": 2, "repeats": 1}
    ran = finish(start_with_vllm("bench", model=teacher, draft=[eagle, dspark], **flags))
    plain, *drafted = ran["models"]

    assert ran.err.count("bench has corrected that") == 1
    assert plain["parameters"] == tiny.load(teacher).num_parameters() and plain["timings"][0]["accepted_length"] is None
    for draft, model in zip((eagle, dspark), drafted, strict=True):
        own, (timing,) = load_file(f"{draft}/model.safetensors"), model["timings"]
        added = sum(each.numel() for name, each in own.items() if name not in ("embed_tokens.weight", "d2t", "t2d"))
        assert model["parameters"] == plain["parameters"] + added and 1.5 < timing["accepted_length"] <= 4
        assert timing["same_replies"] == 1 and timing["speedup"]["ratio"] > 0
    for model in (plain, *drafted):
        (timing,) = model["timings"]
        assert model["weight_bytes"] == pytest.approx(4 * model["parameters"], rel=0.05)
        assert model["peak_memory_bytes"] is None and timing["reply_tokens"] == sampled["loss_tokens"] / 4
        assert 0 < timing["first_token"]["mean"] < timing["latency"]["mean"]
        in_flight = timing["latency"]["mean"] * timing["tokens_per_second"] / timing["reply_tokens"]  # Little's law
        assert 1.3 < in_flight <= 2.01

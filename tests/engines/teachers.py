"""Tiny teachers that vLLM can run on a CPU, and checks of what it makes of them."""

import json

import torch

import cachepipe
from tests import tiny
from tests.commands import run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.15}  # its heads must be 32, 64 or 128 wide
TEACHERS = {
    "llama": _WIDE,
    "qwen3_moe": _WIDE | {"moe_intermediate_size": 32},
    "gemma2": _WIDE | {"sliding_window": 32},  # soft-capped logits
    "granite": {"hidden_size": 128, "initializer_range": 0.15},  # a scaled lm_head
}
PROMPTS = [{"prompt": f"Question {number} " + "why " * number} for number in range(10)]


def assert_is_the_teachers(cache, teacher, name):
    """The teacher in transformers is at no distance from the cache."""
    kl = run("eval", manifest=cache, student=teacher, split="all")["forward_kl"]
    print(f"KL of {name} to its cache: {kl:.2g}")
    assert abs(kl) < 0.002


@torch.no_grad()
def assert_greedy(answers, teacher, tmp_path):
    """Each reply is the teacher's likeliest, and reaches a cache with the same ids."""
    rows, model = [json.loads(line) for line in answers.read_text().splitlines()], tiny.load(teacher)
    assert [row["messages"][0]["content"] for row in rows] == [row["prompt"] for row in PROMPTS]
    run("cache", teacher=teacher, data=answers, out=tmp_path / "cache")
    for row, document in zip(rows, cachepipe.open_cache(tmp_path / "cache"), strict=True):
        assert document.input_ids.tolist() == row["input_ids"]
        assert torch.equal(tiny.logprobs(model, document).argmax(1), document.input_ids[document.loss_mask])
        assert row["finish_reason"] == ("stop" if row["input_ids"][-1] == 2 else "length")

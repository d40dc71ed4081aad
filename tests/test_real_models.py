from pydoc_data.topics import topics

import pytest

from tests import tiny
from tests.commands import run

pytestmark = pytest.mark.slow


def test_a_real_teacher_is_aligned_compact_and_its_own_best_student(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [{"question": f"Explain {name}.", "answer": topics[name][:500]} for name in ("if", "while", "assert")]
    fields = {"prompt_field": "question", "reply_field": "answer"}
    run(
        "cache",
        teacher=model,
        data=tiny.write_rows(tmp_path / "qa.jsonl", rows),
        out=tmp_path / "cache",
        unit_rows=3,
        **fields,
    )
    inspected = run("inspect", tmp_path / "cache")
    assert inspected["alignment"]["verdict"] == "aligned" and inspected["bytes_per_token"] < 64
    assert abs(run("eval", manifest=tmp_path / "cache", student=model, split="all")["forward_kl"]) < 0.002
    refused = run("train", code=2, manifest=tmp_path / "cache", student="distilbert/distilgpt2", out=tmp_path / "run")
    assert "another tokenizer" in refused.err

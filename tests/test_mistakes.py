"""Ordinary slips on the command line each get a message with the next step."""

from tests import tiny
from tests.commands import run


def test_swapped_and_misplaced_arguments(saved, data, cached, tmp_path):
    out = tmp_path / "out"
    assert "is a file" in run("cache", teacher=data, data=saved(), out=out, code=2).err
    assert "already holds config.json" in run("cache", teacher=saved(), data=data, out=saved(), code=2).err
    assert "goes to --manifest" in run("train", manifest=cached(), student=cached(), out=out, code=2).err
    assert "needs its flag" in run("train", cached(), student=saved(), out=out, code=2).err
    assert "ends in .html" in run("inspect", cached(), "--html", "--quick", code=2).err
    assert "Give --out" in run("train", manifest=cached(), student=saved(), code=2).err
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "why?"}])
    assert "cachepipe sample" in run("cache", teacher=saved(), data=prompts, out=out, code=2).err


def test_settings_that_run_but_cannot_be_meant(saved, data, cached, tmp_path):
    assert "512MB" in run("cache", teacher=saved(), data=data, out=tmp_path / "cache", shard_size=512).err
    assert "lower --lr" in run("train", manifest=cached(), student=saved(seed=1), out=tmp_path / "run", lr=5).err
    refused = run("rounds", teacher=saved(), student=saved(seed=1), data=data, out=tmp_path / "run", code=2)
    assert "holds a run of `cachepipe train`" in refused.err

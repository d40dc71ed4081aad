"""A draft is made only for a teacher that an engine serves with one, and only commands that work are printed."""

import shlex

import pytest

from cachepipe.cache.format.records import TeacherBuild, TeacherRecord
from cachepipe.engines.drafting import serve_commands
from tests import tiny
from tests.commands import run, weights


def commands(architecture="LlamaForCausalLM", layers=(1, 3, 4), changes=None, **build):
    build = {"blocks": 8, "plain_attention": True, "remote_code": False, "adapter": False} | build
    build = TeacherBuild(architecture=architecture, **build)
    teacher = TeacherRecord(name="org/big", fingerprint="", build=build, engine_changes=changes or {})
    return serve_commands(teacher, "eagle3", layers, "draft", 3)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "lfm2"])
def test_a_teacher_without_an_engine_is_refused_before_its_pass(kind, dry_run, saved, data, tmp_path):
    job = {"teacher": saved(kind), "data": data, "out": tmp_path / "cache", "hidden": "0"}
    assert "Neither vLLM nor SGLang" in run("cache", for_draft=True, dry_run=dry_run, code=2, **job).err
    assert not (tmp_path / "cache/plan.json").exists()


@pytest.mark.slow
def test_work_that_was_begun_for_such_a_teacher_goes_on(saved, data, tmp_path, monkeypatch):
    cache = {"teacher": saved("gpt2"), "data": data, "out": tmp_path / "cache", "hidden": "0", "for_draft": True}
    job = {"manifest": tmp_path / "cache", "out": tmp_path / "run"}
    with monkeypatch.context() as patch:  # a cache that does not record how its teacher is built
        patch.setattr("cachepipe.producers.teacher.for_draft.require_drafting_engine", lambda *_, **__: None)
        patch.setattr("cachepipe.producers.teacher.base.teacher_build", lambda _: None)
        run("cache", **cache)
    run("cache", **cache)
    assert "Neither vLLM nor SGLang" in run("draft", steps=1, code=2, **job).err
    with monkeypatch.context() as patch:
        patch.setattr("cachepipe.draft.train.require_drafting_engine", lambda *_, **__: None)
        run("draft", steps=1, **job)
    ran = run("draft", steps=2, **job)
    assert ran["steps"] == 2 and ran["serve"] == {} and "No known engine can serve" in ran.err
    assert "Serve it" not in run("draft", steps=2, json=False, **job).out


def test_gemma_2_is_served_by_vllms_transformers_backend(saved, cached, tmp_path):
    cache = cached(saved("gemma2"), for_draft=True, hidden="0", set={"teacher.trust_remote_code": True})
    serve = run("draft", manifest=cache, out=tmp_path / "run", steps=1)["serve"]
    assert list(serve) == ["vllm"] and "--trust-remote-code --model-impl transformers" in serve["vllm"]


@pytest.mark.parametrize(("kind", "changed"), [("gemma2", 1), ("llama", 0)])
def test_vllm_cannot_give_a_block_draft_a_layer_that_scales_its_embeddings(kind, changed, saved, cached, tmp_path):
    job = {"manifest": cached(saved(kind), for_draft=True, hidden="0"), "steps": 1, "depth": 2}
    first = run("draft", out=tmp_path / "first", method="dflash", blocks=1, **job)
    run("draft", out=tmp_path / "again", init=first["model"], **job)
    own, again = (weights(tmp_path / name)["embed_tokens.weight"] for name in ("first", "again"))
    teachers = tiny.load(saved(kind)).get_input_embeddings().weight
    assert (own.bfloat16() != teachers.bfloat16()).sum() == changed and again.equal(own)


def test_the_commands_repeat_how_the_teacher_ran():
    both = commands(changes={"quantization": "fp8", "longrope_factors": "short"}, remote_code=True)
    assert all("--trust-remote-code --quantization fp8" in both[engine] for engine in ("vllm", "sglang"))
    assert "--speculative-draft-model-quantization unquant" in both["sglang"] and "longrope" not in both["vllm"]
    (line,) = commands(changes={"hf_overrides": {"a": "b c"}, "disable_sliding_window": True}).values()
    assert shlex.split(line)[3:6] == ["--hf-overrides", '{"a": "b c"}', "--disable-sliding-window"]


@pytest.mark.parametrize(
    ("architecture", "layers", "is_served"),
    [
        ("LlamaForCausalLM", (0, 2), True),
        ("LlamaForCausalLM", (3,), False),
        ("LlamaForCausalLM", (1, 3, 7), False),
        ("DeepseekV3ForCausalLM", (1, 3, 4), True),
        ("DeepseekV3ForCausalLM", (2, 3, 4), False),
    ],
)
def test_sglang_gets_no_command_for_blocks_that_it_misreads(architecture, layers, is_served):
    assert list(commands(architecture, layers)) == ["vllm", "sglang"][: 1 + is_served]

"""`cachepipe draft` as a user runs it."""

import json
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cachepipe.config.recipe import load_recipe
from cachepipe.draft import train as drafts
from cachepipe.training.distributed import launch
from cachepipe.training.trainer import train
from tests import tiny
from tests.commands import metrics, run, weights
from tests.student.reference import PLAIN, assert_same_weights
from tests.training.runs import Crash, before_step, crash, timeless

RELEASED = Path(__file__).parents[1] / "formats/1"


def config_of(out):
    return json.loads((out / "final/config.json").read_text())


def test_a_draft_learns_and_the_best_has_the_longest_accepted_length(job, teacher):
    job |= {"out": job["out"].with_name("it's a $(run)"), "steps": 12, "eval_every": 2, "lr": 0.02}
    ran = run("draft", **job)
    lengths = {line["step"]: line["accepted_length"] for line in metrics(job["out"], "eval")}
    best = json.loads((job["out"] / "best/best.json").read_text())
    assert best["score"] == lengths[best["step"]] == max(lengths.values()) > lengths[0]
    assert f"best/ is the draft of step {best['step']}," in ran.err
    assert ran["eval_after"]["sampled_acceptance_3"] > ran["eval_before"]["sampled_acceptance_3"]
    *words, speculation = shlex.split(ran["serve"]["vllm"])
    assert words == ["vllm", "serve", str(teacher), "--host", "127.0.0.1", "--speculative-config"]
    assert json.loads(speculation) == {"method": "eagle3", "model": ran["best"], "num_speculative_tokens": 3}
    assert ran["best"] in shlex.split(ran["serve"]["sglang"])
    text = run("draft", json=False, **job).out
    assert ran["serve"]["vllm"] in text and "held-out greedy acceptance at depth 2" in text
    assert "held-out accepted length" in Path(ran["report"]).read_text()
    assert "needs no export" in run("export", job["out"], out=job["out"].with_name("model"), code=2).err
    other = run("train", manifest=job["manifest"], student=teacher, out=job["out"], code=2)
    assert "a run of `cachepipe draft`" in other.err


def test_the_export_has_the_names_and_numbers_that_engines_expect(saved, cached, job):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    teacher = saved(num_hidden_layers=4, vocab_size=320, rope_parameters=rope)
    cache = cached(teacher, for_draft=True, hidden="3,0,final,1")
    run("draft", **job | {"manifest": cache, "steps": 1}, set={"draft.layers": "3,0", "draft.mlp_size": 24})
    config, tensors = config_of(job["out"]), weights(job["out"])
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 4] and config["num_aux_hidden_states"] == 2
    assert config["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": [0, 3], "use_aux_hidden_state": True}
    assert config["rope_theta"] == 500 and config["rope_parameters"] == rope
    block = {"self_attn.q_proj": (32, 64), "self_attn.k_proj": (16, 64), "self_attn.v_proj": (16, 64)}
    block |= {"self_attn.o_proj": (32, 32), "mlp.gate_proj": (24, 32), "mlp.up_proj": (24, 32)}
    block |= {"mlp.down_proj": (32, 24), **dict.fromkeys(("input_layernorm", "hidden_norm"), (32,))}
    shapes = {f"layers.0.{name}": shape for name, shape in block.items()}
    shapes |= dict.fromkeys(("layers.0.post_attention_layernorm", "fc_norm.0", "fc_norm.1", "norm"), (32,))
    shapes |= {"fc": (32, 64), "lm_head": (96, 32), "embed_tokens": (320, 32)}
    expected = {f"{name}.weight": shape for name, shape in shapes.items()} | {"d2t": (96,), "t2d": (320,)}
    assert {name: each.shape for name, each in tensors.items()} == expected
    assert tensors["t2d"].nonzero()[:, 0].equal(tensors["d2t"] + torch.arange(96))


def test_an_export_that_is_not_the_trained_draft_is_not_published(job, monkeypatch):
    from cachepipe.draft import files

    write = files.write_draft
    monkeypatch.setattr(
        files, "write_draft", lambda model, held, out: write(model, held | {"fc.weight": -held["fc.weight"]}, out)
    )
    assert "logits are not the trained model's" in run("draft", code=2, **job).err
    assert not (job["out"] / "best").exists()


def test_a_resumed_run_equals_an_unbroken_one_and_keeps_its_vocabulary(job, tmp_path, monkeypatch):
    job |= {"save_every": 2, "loss": "hybrid"}
    run("draft", **job | {"out": tmp_path / "unbroken"})
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_step(patch, 3, crash)
        run("draft", **job)
    assert "draft.depth was 3, and is now 4" in run("draft", depth=4, code=2, **job).err
    monkeypatch.setattr(drafts, "choose_vocabulary", lambda *_: torch.arange(96))
    assert "Resuming after step 2" in run("draft", recipe=job["out"] / "recipe.toml").err
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert timeless(job["out"]) == timeless(tmp_path / "unbroken")


def test_following_a_teacher_and_recomputing_give_the_same_draft(job, tmp_path):
    job |= {"manifest": shutil.copytree(job["manifest"], tmp_path / "cache"), "set": PLAIN}
    run("draft", **job)
    (tmp_path / "cache/manifest.json").unlink()
    job["set"] = PLAIN | {"train.gradient_checkpointing": True, "train.micro_batch_tokens": 40}
    run("draft", follow=True, **job | {"out": tmp_path / "following"})
    assert_same_weights(job["out"], tmp_path / "following", 2e-6)


def test_a_mix_may_hold_any_codecs_and_targets(job, cached, teacher, tmp_path):
    rows = tiny.write_rows(tmp_path / "more.jsonl", tiny.rows(8, seed=1))
    other = cached(teacher, data=rows, hidden="0,1,2,3", exact=True, set={"cache.hidden_dtype": "int4"})
    job |= {"manifest": [job["manifest"], other], "weight": [1, 2]}
    planned, ran = run("draft", dry_run=True, gpus=2, **job), run("draft", **job)
    assert ran["steps"] == planned["steps"] == 4 and len(planned["caches"]) == 2
    assert ran["trainable_parameters"] == planned["trainable_parameters"]
    assert "cannot be joined" in run("draft", combine="join", code=2, **job).err


@pytest.mark.parametrize("kind", ["bucket", "exact"])  # with int8 states, and with fp32
def test_a_released_cache_trains_a_draft(kind, tmp_path):
    ran = run(
        "draft", manifest=shutil.copytree(RELEASED / kind, tmp_path / kind), out=tmp_path / "run", steps=6, lr=0.02
    )
    assert ran["eval_after"]["sampled_acceptance_1"] > ran["eval_before"]["sampled_acceptance_1"]
    if kind == "exact":  # a bucket cache cannot give the KL
        assert ran["eval_after"]["draft_kl"] < ran["eval_before"]["draft_kl"]
    assert "d2t" not in weights(tmp_path / "run")


def test_what_cannot_make_a_draft_is_refused_by_name(job, cached, saved, teacher):
    another = cached(saved(seed=1, num_hidden_layers=4), for_draft=True)
    for flags, words in [
        ({"manifest": cached()}, "cache --for-draft"),
        ({"manifest": cached(hidden="final")}, "no outputs of the teacher's blocks"),
        ({"manifest": RELEASED / "sample"}, "temperature 2"),
        ({"manifest": [job["manifest"], another]}, "serves one teacher"),
        ({"set": {"eval.manifest": another}}, "serves one teacher"),
        ({"set": {"draft.layers": "0,3"}}, "reads block 3"),
        ({"set": {"draft.layers": "0,0"}}, "names a block twice"),
        ({"set": {"draft.devices": "tpu"}}, "draft.devices"),
        ({"vocab_size": 1000}, "the teacher has 259 tokens"),
        ({"init": teacher}, "not an EAGLE 3, DSpark or DFlash draft"),
        ({"init": job["out"] / "nowhere"}, "no folder"),
        ({"init": "runs/draft/bset"}, "no folder of that name"),
    ]:
        assert words in run("draft", code=2, **job | flags).err
        assert not job["out"].exists()
    assert "loss.ce_weight has no effect" in run("draft", dry_run=True, set={"loss.ce_weight": 0.5}, **job).err


def test_a_run_can_start_from_a_draft_and_keeps_its_vocabulary(job, cached, saved, teacher, tmp_path):
    first = run("draft", **job)
    again = job | {"out": tmp_path / "again", "init": first["model"], "lr": 0, "steps": 1, "vocab_size": None}
    ran = run("draft", **again)
    assert ran["eval_before"] == first["eval_after"] | {"step": 0}
    assert "best/ is the draft from before the first step" in ran.err and "another teacher" not in ran.err
    another = {"manifest": cached(saved(seed=1, num_hidden_layers=4), for_draft=True), "out": tmp_path / "another"}
    assert "made for another teacher" in run("draft", **again | another).err
    torch.testing.assert_close(weights(tmp_path / "again"), weights(job["out"]), rtol=0, atol=0)
    measured = run("eval", manifest=job["manifest"], student=again["init"])
    assert measured["accepted_length"] == pytest.approx(first["eval_after"]["accepted_length"])
    assert "uses 96. Remove draft.vocab_size" in run("draft", code=2, **again | {"vocab_size": 50}).err
    assert "reads block 0" in run("draft", code=2, **again | {"manifest": cached(teacher, hidden="1,2,3")}).err
    assert "Give the draft in it" in run("draft", code=2, **again | {"init": job["out"]}).err


def test_a_stored_run_resumes_with_the_embeddings_that_it_began_with(job, cached, saved, tmp_path, monkeypatch):
    first, other = run("draft", **job | {"steps": 1}), saved(seed=1, num_hidden_layers=4)
    job |= {"manifest": cached(other, for_draft=True), "out": tmp_path / "again", "init": first["model"], "steps": 1}
    run("draft", **job)
    assert weights(job["out"])["embed_tokens.weight"].equal(weights(tmp_path / "run")["embed_tokens.weight"])
    job["out"], real = tmp_path / "stored", drafts.draft_spec
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "draft_spec", lambda *args: replace(real(*args), keeps_embeddings=False))
        run("draft", **job)
    assert "Resuming after step 1" in run("draft", **job | {"steps": 2}).err
    assert weights(job["out"])["embed_tokens.weight"].equal(tiny.load(other).get_input_embeddings().weight)


def test_a_run_can_start_from_an_eagle_3_draft_as_its_authors_publish_them(job, tmp_path):
    run("draft", **job)
    (folder := tmp_path / "eagle-3").mkdir()
    tensors = {name: each for name, each in weights(job["out"]).items() if not name.startswith(("fc_norm", "embed"))}
    torch.save(
        {name.replace("layers.0", "midlayer"): each for name, each in tensors.items()}, folder / "pytorch_model.bin"
    )
    config = {key: value for key, value in config_of(job["out"]).items() if "size" in key or "heads" in key}
    (folder / "config.json").write_text(
        json.dumps(config | {"architectures": ["LlamaForCausalLM"], "rope_scaling": None})
    )
    job |= {"init": folder, "lr": 0, "steps": 1, "out": tmp_path / "again"}
    assert "does not say which blocks it reads" in run("draft", **job).err
    torch.testing.assert_close({name: weights(job["out"])[name] for name in tensors}, tensors, rtol=0, atol=0)
    assert not config_of(job["out"])["fc_norm"] and not config_of(job["out"])["norm_output"]
    for change, words in [
        ({"num_hidden_layers": 1.5}, "several blocks"),
        ({"norm_before_fc": True}, "input_norm.weight is missing"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic RoPE"),
        ({"fc_norm": True}, "fc_norm.0.weight is missing"),
        ({"intermediate_size": -1}, "intermediate_size in its config"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert words in run("draft", code=2, **job).err
    (folder / "config.json").write_text("// mine\n" + json.dumps(config))
    assert "not valid JSON" in run("draft", code=2, **job).err
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": "1"}))
    save_file(tensors | {"d2t": -torch.arange(96)}, folder / "model.safetensors")
    assert "distinct ids" in run("draft", code=2, **job).err
    assert load_file(folder / "model.safetensors")["d2t"][1] == -1


def test_a_drafts_identity_has_no_settings_of_a_student(job):
    flags = {"train.manifests": str(job["manifest"]), "train.out": str(job["out"]), "lora.rank": 4}
    identity = drafts.prepare(load_recipe(flags=flags)).folder.identity
    assert set(identity) == {"caches", "eval_cache", "draft", "optimizer", "eval", "train"}


def each_draft(recipes, dist):
    for recipe in recipes:
        job = drafts.prepare(recipe)
        assert job.folder.finished_result() is None
        dist.barrier()
        train(job, dist)


@pytest.mark.slow
def test_two_ranks_reach_the_weights_and_metrics_of_one(job, tmp_path):
    def recipe(name, parallel, **settings):
        flags = {"train.manifests": str(job["manifest"]), "train.out": str(tmp_path / f"{name}-{parallel}")}
        flags |= {"train.steps": 4, "train.batch_tokens": 400, "train.micro_batch_tokens": 130, "draft.vocab_size": 96}
        return load_recipe(flags=PLAIN | flags | {"train.parallel": parallel.replace("one", "ddp")} | settings)

    cases = {
        "plain": {},
        "idle_rank": {"train.batch_tokens": 1},
        "recomputed": {"train.gradient_checkpointing": True},
        "bf16": {"draft.dtype": "bf16"},
    }
    for name, settings in cases.items():
        drafts.train_draft(recipe(name, "one", **settings))
    shared = [recipe(name, parallel, **settings) for name, settings in cases.items() for parallel in ("ddp", "fsdp")]
    shared += [recipe("resumed", "fsdp", **{"train.steps": 2}), recipe("resumed", "fsdp")]
    launch(partial(each_draft, shared), devices=["cpu"], workers=2)
    assert_same_weights(tmp_path / "plain-one", tmp_path / "resumed-fsdp", 2e-6)
    for name in cases:
        for parallel in ("ddp", "fsdp"):
            one, two = tmp_path / f"{name}-one", tmp_path / f"{name}-{parallel}"
            if name != "bf16":
                assert_same_weights(one, two, 2e-6)
            for kind, key in (("train", "loss"), ("train", "grad_norm"), ("eval", "sampled_acceptance_2")):
                found, expected = ([line[key] for line in metrics(out, kind)] for out in (two, one))
                assert found == pytest.approx(expected, rel=0.02 if name == "bf16" else 1e-4)

"""`cachepipe export`: which model it takes, what it writes, and what it refuses."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cachepipe.models import saving
from tests import tiny
from tests.commands import run
from tests.quantization.reference import MOE
from tests.training.runs import before_step

IDS = torch.arange(20, 40)[None]


@pytest.fixture
def job(saved, cached, tmp_path):
    return {"manifest": cached(), "student": saved(seed=1), "out": tmp_path / "run", "lr": 0.01, "steps": 3}


@pytest.fixture(scope="module")
def finished(saved, cached, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    run("train", manifest=cached(), student=saved(seed=1), out=out, lr=0.01, steps=2)
    return out


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.float()


def stopped(monkeypatch, step, **flags):
    with monkeypatch.context() as patch:
        before_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
        run("train", code=1, **flags)


def test_the_default_dtype_is_the_published_one_and_final_keeps_fp32(job, tmp_path):
    job["student"] = shutil.copytree(job["student"], tmp_path / "student")
    tiny.model(tie_word_embeddings=True).bfloat16().save_pretrained(job["student"])
    run("train", **job)
    shutil.rmtree(job["student"])
    final = load_file(job["out"] / "final/model.safetensors")
    assert {weight.dtype for weight in final.values()} == {torch.float32}
    for name, dtype in ((None, torch.bfloat16), ("f16", torch.float16), ("fp32", torch.float32)):
        folder = Path(run("export", job["out"], out=tmp_path / str(name), dtype=name)["model"])
        expected = {key: weight.to(dtype) for key, weight in final.items()}
        torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype and "lm_head.weight" not in expected
        assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"lora_rank": 2, "keep_layers": 1}, marks=pytest.mark.slow),
        pytest.param({"quantize": "int4"}, marks=pytest.mark.slow),
        pytest.param({"quantize": "int8", "lora_rank": 2}, marks=pytest.mark.slow),
        pytest.param({"set": {"student.random_init": True, "student.frozen": "embed"}}, marks=pytest.mark.slow),
        pytest.param({"lora_rank": 2, "set": {"student.dtype": "bf16"}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_stopped_run_exports_the_model_of_its_checkpoint(flags, job, tmp_path, monkeypatch):
    job |= flags | {"set": {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0} | flags.get("set", {})}
    run("train", **job | {"out": tmp_path / "short"})
    job["manifest"] = shutil.copytree(job["manifest"], tmp_path / "cache")
    stopped(monkeypatch, 3, **job | {"steps": 400})
    shutil.rmtree(job["manifest"])
    exported = run("export", job["out"], out=tmp_path / "model")
    assert (exported["checkpoint"], exported["step"]) == ("latest", 3)
    torch.testing.assert_close(logits(exported["model"]), logits(tmp_path / "short/final"))
    assert "was not finished" in Path(exported["card"]).read_text()
    assert "not finished" in run("export", job["out"], out=tmp_path / "final", checkpoint="final", code=2).err
    assert "not trained at all" in run("export", job["out"], out=tmp_path / "best", checkpoint="best").err


def test_a_checkpoint_needs_the_student_that_it_began_with(job, tmp_path, monkeypatch):
    original, job["student"] = job["student"], shutil.copytree(job["student"], tmp_path / "student")
    stopped(monkeypatch, 2, lora_rank=2, **job)
    tiny.model(seed=7).save_pretrained(job["student"])
    assert "--set student.model=PATH" in run("export", job["out"], out=tmp_path / "model", code=2).err
    assert run("export", job["out"], out=tmp_path / "model", set={"student.model": original})["step"] == 2


@pytest.mark.parametrize("command", ["train", "rounds"])
def test_a_stopped_run_of_the_first_release_exports(command, tmp_path, monkeypatch):
    formats = Path(__file__).parents[1] / "formats"
    monkeypatch.chdir(shutil.copytree(formats / "1-stopped", tmp_path / "stored"))
    for model in ("teacher", "student"):
        shutil.copytree(formats / "1" / model, model)
    recipe = Path(command, "recipe.toml")
    recipe.write_text(re.sub(r"manifests = .*", 'manifests = ["cache"]', recipe.read_text()))
    exported = run("export", command, out="model")
    assert exported["step"] == 3 and not torch.allclose(logits("model"), logits("student"), atol=0.01)
    assert AutoTokenizer.from_pretrained("model").chat_template == tiny.TEMPLATE


def test_running_it_again_is_done_and_nothing_else_is_replaced(finished, tmp_path):
    first = run("export", finished, out=tmp_path / "model")
    again = run("export", finished, out=tmp_path / "model")
    assert "already done" in again.err and json.loads(again.out) == json.loads(first.out)
    assert "format or dtype" in run("export", finished, out=tmp_path / "model", dtype="bf16", code=2).err
    assert "exists already" in run("export", finished, out=tmp_path, code=2).err
    assert "its own files" in run("export", finished, out=finished / "best", code=2).err
    assert f"Give {finished}," in run("export", finished / "final", out=tmp_path / "other", code=2).err
    assert "add --format gguf" in run("export", finished, out=tmp_path / "other", dtype="q4_0", code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    (tmp_path / "a.gguf.md").write_text("mine")
    assert "would replace it" in run("export", finished, out=tmp_path / "a.gguf", code=2).err


def test_an_export_that_is_another_model_is_not_published(finished, tmp_path, monkeypatch):
    def spoil(folder):
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] = 3.0
        (folder / "config.json").write_text(json.dumps(config))

    monkeypatch.setattr(saving, "_add_older_config_keys", spoil)
    assert "not the trained model's" in run("export", finished, out=tmp_path / "model", code=1).err
    assert not list(tmp_path.iterdir())


def test_the_card_says_where_the_model_came_from_and_keeps_users_text_as_text(saved, tmp_path):
    teacher = shutil.copytree(saved(), tmp_path / "big <img src=x>")
    (teacher / "README.md").write_text("\ufeff---\r\nlicense: other\r\nlicense_name: a|b\r\n---\r\n# Teacher")
    student = shutil.copytree(saved(seed=1), tmp_path / "small")
    data = tiny.write_rows(tmp_path / "my_`rows` *1*.jsonl", tiny.rows())
    run("cache", teacher=teacher, data=data, out=tmp_path / "cache", eval_fraction=0.25)
    ran = run("train", manifest=tmp_path / "cache", student=student, out=tmp_path / "run", steps=2, ce_weight=0.25)
    card = Path(run("export", tmp_path / "run", out=tmp_path / "model")["card"]).read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "| teacher | big &lt;img src=x&gt; |  | a\\|b |" in card and "| student | small |  | none stated |" in card
    assert "- my\\_\\`rows\\` \\*1\\*.jsonl" in card and "| loss.ce_weight | 0.25 |" in card
    assert f"| forward KL | {ran['eval_before']['forward_kl']:.4f} | {ran['eval_after']['forward_kl']:.4f} |" in card
    assert str(tmp_path) not in card


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "bits"), [("int4", 4), ("int8", 8)])
def test_a_quantised_student_keeps_its_codes_in_both_folder_formats(quantize, bits, job, tmp_path):
    trained = AutoModelForCausalLM.from_pretrained(run("train", quantize=quantize, **job)["model"])
    name = "model.layers.1.mlp.down_proj"
    weight = trained.get_submodule(name).weight
    plain = AutoModelForCausalLM.from_pretrained(run("export", job["out"], out=tmp_path / "hf", dtype="bf16")["model"])
    assert torch.equal(plain.get_submodule(name).weight.qdata, weight.qdata) and plain.dtype == torch.bfloat16

    run("export", job["out"], out=tmp_path / "packed", format="compressed-tensors", dtype="bf16")
    stored = load_file(tmp_path / "packed/model.safetensors")
    words = stored[f"{name}.weight_packed"].long()[..., None]
    codes = (words >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(1) - 2 ** (bits - 1)
    assert torch.equal(codes, weight.qdata.long())
    assert torch.equal(stored[f"{name}.weight_scale"], weight.scale.bfloat16())


@pytest.mark.parametrize(
    ("kind", "flags", "export", "message"),
    [
        ("gpt2", {}, {"format": "gguf"}, "convert_hf_to_gguf.py"),
        ("llama", {"quantize": "int4", "lora_rank": 2}, {"format": "gguf"}, "round it away"),
        ("llama", {"quantize": "int8", "lora_rank": 2}, {"format": "compressed-tensors"}, "round it away"),
        ("llama", {"quantize": "int8"}, {"format": "gguf", "dtype": "q4_0"}, "a second time"),
        ("llama", {"quantize": "int4", "set": {"student.group_size": 16}}, {"format": "gguf"}, "groups of 16"),
        ("llama", {"quantize": "int4", "set": {"student.group_size": 16}}, {"format": "compressed-tensors"}, "Marlin"),
        ("gpt_oss", {"quantize": "int8"}, {"format": "compressed-tensors"}, "fused experts"),
        ("llama", {}, {"format": "compressed-tensors"}, "trained with --quantize"),
    ],
)
@pytest.mark.slow
def test_a_format_that_cannot_hold_the_student_is_refused_before_step_1(kind, flags, export, message, job, saved):
    job |= flags | {"student": saved(kind, **MOE.get(kind, {})), "steps": 1}
    assert message in run("train", code=2, **job | {"set": job.get("set", {}) | {"export": export}}).err
    assert not job["out"].exists()
    run("train", **job)
    assert message in run("export", job["out"], out=job["out"].with_name("model"), code=2, **export).err


@pytest.mark.parametrize("name", ["model", "model.gguf"])
@pytest.mark.parametrize(
    ("limit", "value"), [("export._LARGE_KL", 1e-7), ("formats._TOLERANCES", {"bf16": 1e-4, "fp32": 1e-4})]
)
def test_the_default_is_fp32_if_the_published_dtype_loses_too_much(name, limit, value, cached, tmp_path, monkeypatch):
    tiny.model(seed=1).bfloat16().save_pretrained(tmp_path / "student")
    tiny.tokenizer().save_pretrained(tmp_path / "student")
    run("train", manifest=cached(), student=tmp_path / "student", steps=1, out=tmp_path / "run")
    monkeypatch.setattr(f"cachepipe.exports.{limit}", value)
    for _ in range(2):
        exported = run("export", tmp_path / "run", out=tmp_path / name)
        assert exported["dtype"] == "fp32" and exported["kl"] < 1e-7
    given = run(
        "export", tmp_path / "run", out=tmp_path / f"b-{name}", dtype="bf16", code=int(limit == "formats._TOLERANCES")
    )
    assert "--dtype" in given.err

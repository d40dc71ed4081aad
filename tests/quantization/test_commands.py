"""Quantised students through `train`, `eval` and `export`, against transformers and compressed-tensors."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from cachepipe.config.models import ModelSettings
from cachepipe.config.recipe import load_recipe
from cachepipe.config.teacher import TeacherSettings
from cachepipe.engines.vllm_engine import engine_arguments
from cachepipe.errors import InputError
from cachepipe.exports import folders
from cachepipe.models.loading import ModelSource
from cachepipe.training.distributed import launch
from tests import tiny
from tests.commands import metrics, run
from tests.quantization import reference
from tests.training.runs import before_step, each_recipe

slow = pytest.mark.slow
IDS = torch.arange(30, 70)[None]
CONSTANT = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0}


@pytest.fixture
def job(saved, cached, tmp_path):
    """A model that teaches its own copy."""

    def of(kind="llama", **flags):
        model = saved(kind, **reference.MOE.get(kind, reference.SIZES))
        return {"manifest": cached(model, tail="bucket"), "student": model, "out": tmp_path / "run", "steps": 2} | flags

    return of


def own(folder):
    return ModelSource(str(folder), "student", ModelSettings()).load(torch.float32)


def stored(folder):
    """The bytes of each tensor of a saved model."""
    paths = [Path(folder, name) for name in ("model.safetensors", "expert_codes.tensors")]
    return {key: each.view(torch.uint8) for path in filter(Path.exists, paths) for key, each in load_file(path).items()}


def assert_same_tensors(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["nvfp4", *(pytest.param(name, marks=slow) for name in ("fp8", "mxfp4"))])
@torch.no_grad()
def test_transformers_reloads_the_trained_student(scheme, job, tmp_path):
    with torch.enable_grad():
        trained = run("train", **(flags := job(quantize=scheme, lr=1e-3)))
    evaluated = run("eval", manifest=flags["manifest"], student=trained["model"])
    assert evaluated["forward_kl"] == pytest.approx(trained["eval_after"]["forward_kl"], rel=1e-4)

    exported = run("export", flags["out"], out=tmp_path / "model", format="compressed-tensors")
    assert exported.err == "" and "weights and activations" in Path(exported["card"]).read_text()
    codes = {key: each for key, each in stored(exported["model"]).items() if "_proj" in key}
    assert_same_tensors(codes, {key: stored(trained["model"])[key] for key in codes})

    # transformers unpacks 4-bit floats to bf16. With the same weights in fp32, every logit is the same.
    reloaded, expected = AutoModelForCausalLM.from_pretrained(exported["model"]), own(exported["model"])
    reloaded(IDS)
    for weight in expected.parameters():
        weight.copy_(weight.to(reloaded.dtype))
    torch.nn.Module.float(reloaded).model.rotary_emb = expected.model.rotary_emb
    torch.testing.assert_close(reloaded(IDS).logits, expected(IDS).logits, rtol=1e-5, atol=1e-5)


@slow
def test_fused_layers_share_their_scales_and_calibrated_ones_stay_fixed(job, tmp_path):
    flags = job(quantize="nvfp4")
    rounded = load_file(Path(run("train", **flags | {"lr": 0, "out": tmp_path / "zero"})["model"], "model.safetensors"))
    trained = load_file(Path(run("train", **flags | {"lr": 0.01})["model"], "model.safetensors"))
    original = load_file(flags["student"] / "model.safetensors")
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        layers = [f"model.layers.1.{name}_proj" for name in group]
        expected = reference.global_scale(*(original[f"{layer}.weight"] for layer in layers))
        for layer in layers:
            assert rounded[f"{layer}.weight_global_scale"] == expected != trained[f"{layer}.weight_global_scale"]
            assert trained[f"{layer}.weight_global_scale"] == trained[f"{layers[0]}.weight_global_scale"]
            assert trained[f"{layer}.input_global_scale"] == rounded[f"{layers[0]}.input_global_scale"]


@slow
@pytest.mark.parametrize(
    ("kind", "scheme", "in_transformers"),
    [
        *(("qwen3_moe", scheme, scheme != "nvfp4") for scheme in reference.SCHEMES),
        ("mixtral", "fp8", True),
        ("granitemoe", "int4", False),
        ("gpt_oss", "mxfp4", None),
    ],
)
def test_fused_experts_train_and_export(kind, scheme, in_transformers, job, tmp_path):
    trained = run("train", **(flags := job(kind, quantize=scheme, lr=1e-3)))
    evaluated = run("eval", manifest=flags["manifest"], student=trained["model"])
    assert evaluated["forward_kl"] == pytest.approx(trained["eval_after"]["forward_kl"], rel=1e-4)
    final, original = own(trained["model"]), tiny.load(flags["student"])
    experts = {name: weight for name, weight in final.named_parameters() if weight.ndim == 3}
    router = next(name for name, _ in final.named_parameters() if name.endswith(("gate.weight", "router.weight")))
    assert final.get_parameter(router).unique().numel() == original.get_parameter(router).numel()
    for weight in experts.values():
        group = (weight.mT if kind == "gpt_oss" else weight)[1, 3, :16]
        assert "8" in scheme or group.abs().unique().numel() <= 9

    def assert_has_the_experts(model):
        for name, weight in experts.items():
            found = model.get_parameter(name)
            assert torch.equal(found, weight.to(found.dtype))

    assert_has_the_experts(AutoModelForCausalLM.from_pretrained(trained["model"]))
    assert_has_the_experts(
        AutoModelForCausalLM.from_pretrained(run("export", flags["out"], out=tmp_path / "hf")["model"])
    )
    packing = {"out": tmp_path / "packed", "format": "compressed-tensors"}
    if in_transformers is None:
        assert "no layout" in run("export", flags["out"], code=2, **packing).err
        return
    exported = run("export", flags["out"], **packing)
    assert all(weight.ndim < 3 for weight in load_file(tmp_path / "packed/model.safetensors").values())
    assert_has_the_experts(own(tmp_path / "packed"))
    assert ("misreads" in exported.err) == ("vllm serve" in Path(exported["card"]).read_text()) == (not in_transformers)
    if in_transformers:
        assert_has_the_experts(AutoModelForCausalLM.from_pretrained(tmp_path / "packed"))


@slow
def test_a_stopped_run_resumes_and_exports_with_its_calibrated_scales(job, tmp_path, monkeypatch):
    flags = job("qwen3_moe", quantize="nvfp4", lr=0.01, steps=4, set=CONSTANT)
    for steps in (2, 4):
        run("train", **flags | {"steps": steps, "out": tmp_path / str(steps)})
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
        run("train", code=1, **flags)
    exports = [run("export", tmp_path / name, out=tmp_path / f"{name}-export")["model"] for name in ("run", "2")]
    assert_same_tensors(*map(stored, exports))
    assert "Calibrating" not in run("train", **flags).err
    assert_same_tensors(stored(flags["out"] / "final"), stored(tmp_path / "4/final"))


@slow
def test_ranks_calibrate_and_round_as_one_process_does(job, tmp_path):
    flags = job("qwen3_moe")
    settings = {"train.manifests": str(flags["manifest"]), "student.model": str(flags["student"]), "train.steps": 2}
    settings |= {"student.quantize": "nvfp4", "optimizer.lr": 0, "student.devices": "cpu", "log.example_tokens": 2}
    recipes = [
        load_recipe(flags=settings | {"train.parallel": name, "train.out": str(tmp_path / name)})
        for name in ("ddp", "fsdp")
    ]
    launch(partial(each_recipe, recipes), devices=["cpu"], workers=2)
    run("train", quantize="nvfp4", lr=0, **flags)
    for name in ("ddp", "fsdp"):
        assert_same_tensors(stored(tmp_path / name / "final"), stored(flags["out"] / "final"))
        for key in ("loss", "grad_norm"):
            found, expected = ([line[key] for line in metrics(out)] for out in (tmp_path / name, flags["out"]))
            assert found == pytest.approx(expected, rel=0.02)


@slow
@pytest.mark.parametrize("weight_only", [False, True])
def test_eval_measures_rounding_alone_as_training_does(weight_only, job):
    trained = run("train", **(flags := job(quantize="nvfp4", weight_only=weight_only, lr=0, steps=1)))
    settings = {"student.quantize": "nvfp4", "student.weight_only": weight_only}
    rounded = run("eval", manifest=flags["manifest"], student=flags["student"], set=settings)
    assert rounded["forward_kl"] == pytest.approx(trained["eval_before"]["forward_kl"], rel=1e-3)
    assert any("input_global_scale" in key for key in stored(trained["model"])) != weight_only


@slow
def test_a_copy_of_the_teacher_gets_a_small_rate_and_a_resumed_run_keeps_its_own(job, cached, tmp_path):
    def rate(name, **flags):
        run("train", **job(out=tmp_path / name, steps=1) | flags)
        return json.loads((tmp_path / name / "run.json").read_bytes())["identity"]["optimizer"]["lr"]

    assert [rate(scheme, quantize=scheme) for scheme in ("mxfp4", "fp8")] == [1e-5, 2e-6]
    assert rate("other teacher", quantize="fp8", manifest=cached()) == rate("plain") == 1e-4
    assert rate("given", quantize="fp8", lr=1e-4) == rate("given", quantize="fp8", steps=2) == 1e-4


@slow
@pytest.mark.parametrize("key", ["weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"])
def test_the_check_notices_one_wrong_code_or_scale(key, job, tmp_path, monkeypatch):
    run("train", **(flags := job(quantize="nvfp4", steps=1)))

    def spoiled(model, matrices, folder, save=folders.save_packed):
        save(model, matrices, folder)
        weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        weights[f"model.layers.1.mlp.up_proj.{key}"].view(torch.uint8).view(-1)[0] ^= 1
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(folders, "save_packed", spoiled)
    failed = run("export", flags["out"], out=tmp_path / "model", format="compressed-tensors", code=1)
    assert "model.layers.1.mlp.up_proj" in failed.err and not (tmp_path / "model").exists()


@slow
def test_what_cannot_work_is_refused(job, data, tmp_path):
    flags = job("qwen3_moe", quantize="nvfp4")
    assert "LoRA does not work" in run("train", code=2, lora_rank=2, **flags).err
    assert "cannot hold nvfp4" in run("train", code=2, set={"export.format": "gguf"}, **flags).err
    assert not flags["out"].exists()
    sampling = {"student": flags["student"], "data": data, "out": tmp_path / "replies.jsonl", "skip_bad_rows": True}
    assert "needs a cache" in run("sample", code=2, set={"student.quantize": "nvfp4"}, **sampling).err
    final = run("train", **flags)["model"]
    with pytest.raises(InputError, match="vLLM may misread"):
        engine_arguments(ModelSource(final, "teacher", ModelSettings()), TeacherSettings(), [torch.device("cpu")], None)
    assert "only in bf16" in run("export", flags["out"], out=tmp_path / "model", dtype="fp16", code=2).err
    exporting = {"out": tmp_path / "model", "format": "compressed-tensors"}
    Path(run("export", flags["out"], **exporting)["model"], "quantized_layers.json").unlink()
    assert "quantized_layers.json is missing" in run("export", flags["out"], code=2, **exporting).err
    config = json.loads((tmp_path / "model/config.json").read_bytes())
    del config["loads_in_transformers"]  # as another tool would write it
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    caching = {"teacher": tmp_path / "model", "data": data, "out": tmp_path / "cache", "set": {"teacher.dtype": "bf16"}}
    assert "would misread" in run("cache", code=2, **caching).err
    (shutil.copytree(final, tmp_path / "partial") / "expert_codes.tensors").unlink()
    assert "Copy all the files" in run("eval", manifest=flags["manifest"], student=tmp_path / "partial", code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"set": {"student.keep_fp8": "self_atn"}}, "matches no parameter"),
        ({"set": {"student.keep_fp8": "layers"}}, "nothing to quantise to nvfp4"),
        ({"set": {"export.dtype": "fp16"}}, "only in bf16"),
        ({"mlp_size": 40}, "a multiple of 16"),
    ],
)
def test_distill_refuses_before_the_teacher_runs(flags, message, saved, data, tmp_path):
    job = {"teacher": saved(), "student": saved(), "data": data, "out": tmp_path / "job", "quantize": "nvfp4"}
    assert message in run("distill", code=2, dry_run=True, **job, **flags).err

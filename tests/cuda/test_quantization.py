"""Quantised students and expert pruning on one GPU."""

import pytest
import torch

from cachepipe.config.schemes import SCHEMES
from cachepipe.models.quantization.layers import weight_codes
from tests import tiny
from tests.commands import run
from tests.cuda.gpu import GPU, NEEDS_GPU

pytestmark = NEEDS_GPU
SIZES = {"hidden_size": 64, "initializer_range": 0.1}
MOE = SIZES | {"moe_intermediate_size": 32, "num_experts": 8}


@pytest.mark.parametrize("name", SCHEMES)
def test_a_gpu_rounds_to_the_codes_that_an_export_gets_on_the_cpu(name):
    weight = torch.randn(4, 256, 512, generator=torch.Generator().manual_seed(0))
    weight[0, 0] = 0
    found, expected = (weight_codes(each, SCHEMES[name]).dequantized() for each in (weight.to(GPU), weight))
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize(
    ("kind", "scheme", "settings"),
    [
        ("llama", "nvfp4", {"student.keep_fp8": "self_attn", "train.gradient_checkpointing": True}),
        ("llama", "mxfp4", {}),
        ("qwen3_moe", "nvfp4", {}),
        ("qwen3_moe", "fp8", {}),
        ("qwen3_moe", "int4", {}),
    ],
    ids=str,
)
def test_a_quantised_student_trains_answers_and_exports(kind, scheme, settings, saved, cached, tmp_path):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("torchao")
    student = saved(kind, seed=1, **(MOE if "moe" in kind else SIZES))
    job = {"manifest": cached(), "student": student, "steps": 3, "lr": 0.01, "workers": 1, "set": settings}
    trained = run("train", out=tmp_path / "run", quantize=scheme, **job)
    assert trained["eval_after"]["forward_kl"] < trained["eval_before"]["forward_kl"]
    exported = run("export", tmp_path / "run", out=tmp_path / "model", format="compressed-tensors")["model"]
    judged = run("eval", manifest=cached(), student=exported, generate=True, max_new_tokens=2)
    assert judged["forward_kl"] == pytest.approx(trained["eval_after"]["forward_kl"], rel=0.02)


def test_eval_calibrates_and_rounds_on_the_gpu(saved, cached):
    job = {"manifest": cached(), "student": saved(seed=1, **SIZES)}
    found, expected = (
        run("eval", set={"student.quantize": "nvfp4", "student.devices": device}, **job)["forward_kl"]
        for device in ("cuda:0", "cpu")
    )
    assert found == pytest.approx(expected, rel=0.02)


def test_prune_removes_experts_and_corrects_the_routers(saved, cached, tmp_path):
    model = saved("qwen3_moe", **MOE)
    pruned = run("prune", manifest=cached(model), student=model, experts=4, tokens=400, out=tmp_path / "pruned")
    assert tiny.load(tmp_path / "pruned").config.num_experts == 4
    assert pruned["refit"]["loss_with"] != pruned["refit"]["loss_without"]

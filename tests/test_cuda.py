"""All that only a GPU can show. Nothing is downloaded."""

import pytest
import torch

import cachepipe
from cachepipe.models.decoder import Decoder
from cachepipe.student.objective import Objective
from tests import tiny
from tests.commands import metrics, run
from tests.losses.test_kernel import assert_kernel_matches_torch
from tests.student.reference import PLAIN, assert_same_weights

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
GPU = torch.device("cuda", 0)
several = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def test_the_kernel_matches_the_torch_path():
    assert_kernel_matches_torch(GPU, {torch.float32: 2e-3, torch.bfloat16: 5e-2})


def test_half_precision_takes_variable_length_attention():
    decoder = Decoder(tiny.model(initializer_range=0.05).to(GPU, torch.bfloat16), GPU)
    decoder.probe()
    assert decoder.layout == "varlen"
    documents, gradients = [torch.randint(tiny.VOCAB, (length,)) for length in (40, 3, 17)], []
    for layout in ("varlen", "per_document"):
        decoder._use(layout)
        loss = decoder.run(documents)["final"][:, 0].float().sum()
        gradients += torch.autograd.grad(loss, decoder.model.get_input_embeddings().weight)
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


def test_the_heads_gradient_adds_up_over_chunks():
    hidden, weight = torch.randn(10_000, 16), torch.randn(300, 16)
    targets, gradients = cachepipe.Targets.from_logits(torch.randn(10_000, 300)), []
    for device in ("cpu", GPU):
        head = weight.to(device, copy=True).requires_grad_()
        with torch.autocast("cuda", torch.bfloat16):
            cachepipe.sparse_kl(hidden.to(device), head, targets).backward()
        gradients.append(head.grad.cpu())
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize("flags", [{}, {"tail": "bucket"}, {"exact": True}])
@pytest.mark.parametrize("kind", tiny.CORE)
def test_both_stages_in_bf16(kind, flags, saved, data, tmp_path):
    model = saved(kind, initializer_range=0.1)
    run("cache", teacher=model, data=data, out=tmp_path / "cache", hidden="0", eval_fraction=0.25, workers=1, **flags)
    assert cachepipe.open_cache(tmp_path / "cache")[0].hidden["0"].isfinite().all()
    assert abs(run("eval", manifest=tmp_path / "cache", student=model)["forward_kl"]) < 0.01
    job = {"student": saved(seed=1), "steps": 5, "lr": 0.01, "workers": 1, "set": {"loss.hidden": "0"}}
    trained = run("train", manifest=tmp_path / "cache", out=tmp_path / "run", **job)
    assert trained["eval_after"]["forward_kl"] < trained["eval_before"]["forward_kl"]


def test_fp32_training_matches_the_cpu(saved, cached, tmp_path):
    for device in ("cpu", "cuda:0"):
        settings = PLAIN | {"student.devices": device, "student.dtype": "fp32", "train.tf32": False}
        run("train", manifest=cached(), student=saved(seed=1), out=tmp_path / device, steps=3, lr=0.02, set=settings)
    assert_same_weights(tmp_path / "cpu", tmp_path / "cuda:0", 1e-4)


def test_a_step_never_waits_for_the_device(saved, cached, tmp_path, monkeypatch):
    forward, calls = Objective.forward, []

    def strict(self, batch):
        calls.append(batch)
        torch.cuda.set_sync_debug_mode("error" if len(calls) > 1 else "default")  # the first call checks the kernel
        return forward(self, batch)

    def lenient(optimizer, zero_grad=torch.optim.AdamW.zero_grad):
        zero_grad(optimizer)
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Objective, "forward", strict)
    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", lenient)
    try:
        run("train", manifest=cached(), student=saved(), out=tmp_path / "run", steps=3, workers=1, ce_weight=0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(calls) == 3


def test_rounds_with_lora(saved, data, tmp_path):
    flags = {"rounds": 3, "prompts": 4, "max_new_tokens": 4, "lora_rank": 2, "workers": 1}
    assert run("rounds", teacher=saved(), student=saved(seed=1), data=data, out=tmp_path / "run", **flags)["steps"] == 3


@several
def test_a_teacher_spans_two_gpus(saved, data, tmp_path):
    settings = {"teacher.devices": "0,1", "teacher.devices_per_worker": 2, "teacher.device_memory": "60kB"}
    run("cache", teacher=saved(), data=data, out=tmp_path / "cache", set=settings | {"teacher.cpu_memory": "1GB"})
    assert abs(run("eval", manifest=tmp_path / "cache", student=saved(), split="all")["forward_kl"]) < 0.01


@several
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_on_nccl(parallel, saved, cached, tmp_path):
    job = {
        "manifest": cached(),
        "student": saved(seed=1),
        "steps": 3,
        "lr": 0.02,
        "set": PLAIN | {"train.parallel": parallel},
    }
    for workers in (1, 2):
        run("train", out=tmp_path / str(workers), workers=workers, **job)
    one, two = ([line["loss"] for line in metrics(tmp_path / name)] for name in "12")
    assert two == pytest.approx(one, rel=0.02)

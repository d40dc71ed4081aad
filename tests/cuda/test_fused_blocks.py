"""Fused blocks against the model's own code."""

import pytest
import torch

from cachepipe.config.models import LoraSettings, StudentSettings
from cachepipe.kernels import blocks
from cachepipe.models.backbone import Backbone
from cachepipe.models.quantization.choosing import choose_schemes
from cachepipe.models.quantization.layers import add_rounding_
from cachepipe.models.transforms.lora import add_lora
from cachepipe.training.parallel import checkpointed
from tests import tiny
from tests.commands import metrics, run
from tests.cuda.gpu import FUSED, GPU, NEEDS_GPU, needs_simulator, relative_error

pytestmark = NEEDS_GPU
DOCUMENTS = [torch.randint(3, tiny.VOCAB, (n,), generator=torch.Generator().manual_seed(n)) for n in (70, 3, 17)]


def outputs_and_gradients(backbone, dtype):
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        final = backbone.run(DOCUMENTS)["final"]
    direction = torch.randn(final.shape, generator=torch.Generator().manual_seed(0)).to(GPU)
    weights = [weight for weight in backbone.model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad((final * direction).sum(), weights, allow_unused=True)
    return [final.detach(), *(each for each in gradients if each is not None)]


def fused_backbone(model, dtype, layout="auto"):
    backbone = Backbone(model.to(GPU), GPU, layout)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        backbone.probe()
        backbone.fuse()
    return backbone


@pytest.mark.parametrize("layout", ["auto", "padded"])
@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, "wrapper"])
def test_in_fp32_every_gradient_is_the_plain_models(kind, layout):
    backbone = fused_backbone(tiny.model(kind, initializer_range=0.1), torch.float32, layout)
    assert bool(backbone.fused) == (kind != "gpt2")
    found = outputs_and_gradients(backbone, torch.float32)
    with backbone.plain():
        expected = outputs_and_gradients(backbone, torch.float32)
    floor = 1e-6 * max(each.norm() for each in expected)  # a bias on the keys may have no gradient but rounding
    assert all(
        (fused - plain).norm() < 1e-4 * plain.norm() + floor for fused, plain in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("method", ["full", "LoRA", "QAT", "QAT and LoRA"])
def test_in_bf16_the_gradients_are_as_precise_as_the_plain_models(method, recomputed):
    """The reference is the plain model in fp32. A bf16 stream rounds more often than an fp32 one under autocast."""

    def student():
        model = tiny.model("qwen3", num_hidden_layers=4, initializer_range=0.1)
        if "QAT" in method:
            add_rounding_(model, choose_schemes(model, StudentSettings(quantize="int4")))
        if "LoRA" in method:
            add_lora(model, LoraSettings(rank=4))
            for name, weight in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(weight, std=0.05)
        return model

    plain, fused = Backbone(student().to(GPU), GPU), fused_backbone(student(), torch.bfloat16)
    for block in fused.model.model.layers if recomputed else ():
        block.forward = lambda *args, own=block.forward, **kwargs: checkpointed(own, *args, **kwargs)
    precise, rounded, found = (
        torch.cat([each.flatten().float() for each in outputs_and_gradients(backbone, dtype)[1:]])
        for backbone, dtype in ((plain, torch.float32), (plain, torch.bfloat16), (fused, torch.bfloat16))
    )
    assert fused.fused.counts == {"norms": 17, "rotations": 4, "MLPs": 4}
    assert relative_error(found, precise) < 1.5 * relative_error(rounded, precise) < 0.05


def test_the_stream_is_bf16_and_the_weights_and_their_gradients_are_fp32():
    backbone = fused_backbone(tiny.model("qwen3"), torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        states = backbone.run(DOCUMENTS, ["embed", "0", "1"])
    assert {each.dtype for each in states.values()} == {torch.bfloat16}
    assert {each.dtype for each in outputs_and_gradients(backbone, torch.bfloat16)[1:]} == {torch.float32}


@needs_simulator
def test_a_run_launches_every_kernel_and_its_exports_launch_none(model, data, tmp_path, monkeypatch):
    from cachepipe.training.run_folder.saved_models import Exports
    from tests.simulated_cuda.install import launches

    def save_final(self, step, own=Exports.save_final):
        before = launches.total()
        own(self, step)
        during_export.append(launches.total() - before)

    during_export = []
    monkeypatch.setattr(Exports, "save_final", save_final)
    for name in ("checked", "counted"):
        launches.clear()
        run("cache", teacher=model, data=data, out=tmp_path / name, max_rows=4, unit_rows=4, eval_fraction=0)
        run("train", manifest=tmp_path / name, student=model, out=tmp_path / f"{name}-run", steps=1)
    backward = {"_rms_norm_backward_kernel": 17, "_swiglu_backward_kernel": 4, "cross_entropy_kernel": 1}
    assert {name: launches[name] for name in backward} == backward
    assert launches["summary_kernel"] == 1 and launches["_triton_rope_strided"] and during_export == [0, 0]


@pytest.mark.faulty
@pytest.mark.parametrize("fault", ["no compiler", "a wrong gradient", "a wrong model"])
def test_a_fault_gives_one_message_and_the_plain_models_run(fault, model, cached, tmp_path, monkeypatch, request):
    def gated(self, gate, up, activation="silu"):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler.")
        right = blocks.BlockOps.gated(self, gate, up, activation)
        if fault == "a wrong gradient":
            return 2 * right - right.detach()
        return right if gate.ndim == 2 else -right  # only the kernels' own check gets the right values

    job = {"manifest": cached(model), "student": model, "steps": 2, "lr": 0.01, "workers": 1}
    assert FUSED not in run("train", out=tmp_path / "plain", set={"student.fused_blocks": False}, **job).err
    monkeypatch.setattr(blocks.LigerOps, "gated", gated)
    blocks.liger_works.cache_clear()
    request.addfinalizer(blocks.liger_works.cache_clear)
    ran = run("train", out=tmp_path / "fallback", **job)
    assert ran.err.count("Warning: The blocks run without fused kernels") == 1 and FUSED not in ran.err
    plain, fallback = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("plain", "fallback"))
    assert fallback == pytest.approx(plain, rel=1e-2, abs=1e-4)


def test_a_run_resumes_with_or_without_fused_blocks(model, cached, tmp_path):
    job = {"manifest": cached(), "student": model, "out": tmp_path / "run", "workers": 1}
    run("train", steps=1, set={"student.fused_blocks": False}, **job)
    ran = run("train", steps=2, **job)
    assert "Resuming after step 1" in ran.err and FUSED in ran.err


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_a_fused_draft_follows_the_plain_one(dtype, tolerance, model, cached, tmp_path):
    job = {"manifest": cached(model, for_draft=True), "steps": 3, "vocab_size": 96, "workers": 1}
    for fused in (False, True):
        settings = {"draft.fused_blocks": fused, "draft.dtype": dtype} | {"train.tf32": dtype != "fp32"}
        assert (FUSED in run("draft", out=tmp_path / str(fused), set=settings, **job).err) == fused
    for key in ("loss", "grad_norm"):
        plain, fused = ([line[key] for line in metrics(tmp_path / name)] for name in ("False", "True"))
        assert fused == pytest.approx(plain, rel=tolerance)


@pytest.mark.parametrize("fused", [False, True])
def test_the_estimate_of_memory_is_what_the_blocks_keep(fused):
    from cachepipe.models.costs import traced_activations

    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4}
    with torch.device("meta"):
        stand_in = tiny.model("qwen3", **sizes)
    per_token = sum(block.per_token for block in traced_activations(stand_in, torch.bfloat16, None, fused=fused).blocks)
    backbone, kept = fused_backbone(tiny.model("qwen3", initializer_range=0.1, **sizes), torch.bfloat16), []
    backbone.fused.switch(fused)
    for count in (1, 3):
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            states = backbone.run([torch.arange(256).roll(shift) for shift in range(count)])
        kept.append(torch.cuda.memory_allocated() - before)
        del states
    assert (kept[1] - kept[0]) / 512 == pytest.approx(per_token, rel=0.08)


def test_tf32_is_only_for_a_student_in_fp32(model, cached, tmp_path, monkeypatch):
    def run_blocks(self, *args, own=Backbone.run, **options):
        precisions.add(torch.get_float32_matmul_precision())
        return own(self, *args, **options)

    manifest, precisions = cached(), set()
    monkeypatch.setattr(Backbone, "run", run_blocks)
    for dtype, precision in (("fp32", "high"), ("bf16", "highest")):
        precisions.clear()
        job = {"manifest": manifest, "student": model, "steps": 1, "workers": 1}
        run("train", out=tmp_path / dtype, set={"student.dtype": dtype}, **job)
        assert precisions == {precision}

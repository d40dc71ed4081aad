"""Compact states and drafts on a GPU."""

import pytest
import torch

import cachepipe
from cachepipe.draft.dflash.architecture import Visibility
from cachepipe.draft.dflash.attention import Slots
from cachepipe.draft.model import Rows
from tests.commands import metrics, run
from tests.cuda.gpu import FUSED, GPU, NEEDS_GPU, needs_real_gpu, relative_error
from tests.kernels.test_losses import assert_a_drafts_loss_matches_torch

pytestmark = NEEDS_GPU


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 5e-2)])
def test_the_kernel_gives_a_draft_the_loss_of_the_torch_path(dtype, tolerance):
    assert_a_drafts_loss_matches_torch(GPU, dtype, tolerance)


def test_compact_states_are_near_the_true_ones(saved, cached):
    teacher = saved(num_hidden_layers=4)
    true, compact = (
        cachepipe.open_cache(cached(teacher, hidden="1", workers=1, set={"cache.hidden_dtype": dtype}))[0].hidden["1"]
        for dtype in ("fp32", "int4")
    )
    assert relative_error(compact, true) < 0.15


@pytest.mark.parametrize("loss", ["kl", "hybrid"])
@pytest.mark.parametrize("flags", [{}, {"exact": True}])
def test_a_draft_in_bf16_follows_one_on_the_cpu(flags, loss, saved, cached, tmp_path):
    job = {"manifest": cached(saved(num_hidden_layers=4), for_draft=True, workers=1, **flags), "loss": loss}
    for device in ("cpu", "cuda:0"):
        run("draft", out=tmp_path / device, steps=3, vocab_size=96, set={"draft.devices": device}, **job)
    on_cpu, on_gpu = ([line["loss"] for line in metrics(tmp_path / device)] for device in ("cpu", "cuda:0"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)


@pytest.mark.parametrize(
    ("method", "flags", "settings", "tolerance"),
    [
        ("dspark", {}, {"draft.dtype": "fp32", "train.tf32": False}, 2e-4),
        ("dspark", {}, {"train.gradient_checkpointing": True, "optimizer.name": "muon"}, 0.03),
        ("dflash", {"exact": True}, {}, 0.03),
        pytest.param("dspark", {}, {"train.compile": True}, 0.03, marks=needs_real_gpu),
    ],
    ids=["dspark in fp32", "dspark, recomputed, with Muon", "dflash, exact", "dspark, compiled"],
)
def test_a_block_draft_follows_one_on_the_cpu(method, flags, settings, tolerance, model, cached, tmp_path):
    job = {"manifest": cached(model, for_draft=True, **flags), "method": method, "steps": 3, "batch_tokens": 150}
    settings = settings | {"draft.blocks": 2, "draft.depth": 3, "draft.anchors": 8}
    settings |= {"eval.max_tokens": 100, "eval.every": 0}
    for device, own in (("cpu", {"train.compile": False}), ("cuda:0", {})):
        ran = run("draft", out=tmp_path / device, vocab_size=96, set=settings | own | {"draft.devices": device}, **job)
    assert (FUSED in ran.err) != ("train.compile" in settings)
    for kind, key in (("train", "loss"), ("train", "grad_norm"), ("eval", "sampled_acceptance_3")):
        on_cpu, on_gpu = ([line[key] for line in metrics(tmp_path / device, kind)] for device in ("cpu", "cuda:0"))
        assert on_gpu == pytest.approx(on_cpu, rel=tolerance), key


@pytest.mark.parametrize("visibility", [Visibility(None, is_causal=False), Visibility(40, is_causal=True)], ids=str)
def test_the_attention_of_slots_in_bf16_is_that_of_the_cpu_in_every_row(visibility):
    """The first document's tile has 64 n + 1 slots, which sdpa treats apart. The second has two tiles."""
    torch.manual_seed(0)
    drafting, found = torch.cat([torch.arange(20, 75), torch.arange(90, 250)]), []
    shapes = (7 * len(drafting), 4, 64), (7 * len(drafting), 2, 2, 64), (260, 2, 2, 64)
    *inputs, upstream = (torch.randn(shape).bfloat16() for shape in (*shapes, shapes[0]))
    for device, dtype in ((torch.device("cpu"), torch.float32), (GPU, torch.bfloat16)):
        slots = Slots(Rows.of([80, 180], drafting, device), 7)
        leaves = [each.to(device, dtype).requires_grad_() for each in inputs]
        with torch.no_grad():
            evaluated = slots.attend(*leaves, visibility)
        output = slots.attend(*leaves, visibility)
        found.append([evaluated, output.detach(), *torch.autograd.grad(output, leaves, upstream.to(device, dtype))])
    for expected, on_gpu in zip(*found, strict=True):
        errors = (on_gpu.float().cpu() - expected).flatten(1).norm(dim=1)
        assert (errors <= 0.03 * expected.flatten(1).norm(dim=1)).all()

"""Running models on a GPU: attention, stage one and sampling."""

import gc
import json

import pytest
import torch

import cachepipe
from cachepipe.cache.store.local import LocalStore
from cachepipe.models.backbone import Backbone
from cachepipe.models.decoding import Decoder
from cachepipe.runtime.processes import run_workers
from tests import tiny
from tests.commands import contents, run
from tests.cuda.gpu import GPU, NEEDS_GPU, needs_real_gpu, needs_two_gpus, relative_error

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text"])
def test_half_precision_takes_variable_length_attention(kind):
    backbone = Backbone(tiny.model(kind, initializer_range=0.1).to(GPU, torch.bfloat16), GPU)
    backbone.probe()
    assert backbone.layout == "varlen"
    documents, gradients = [torch.randint(tiny.VOCAB, (length,)) for length in (300, 3, 17)], []
    for layout in ("varlen", "per_document"):
        backbone._use(layout)
        loss = backbone.run(documents)["final"][:, 0].float().sum()
        gradients += torch.autograd.grad(loss, backbone.model.get_input_embeddings().weight)
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, "wrapper"])
@torch.no_grad()
def test_packed_documents_in_bf16_give_the_models_own_logits(kind):
    reference = tiny.model(kind, initializer_range=0.1)
    backbone = Backbone(tiny.model(kind, initializer_range=0.1).to(GPU, torch.bfloat16), GPU)
    backbone.probe()
    documents = [torch.randint(3, tiny.VOCAB, (length,)) for length in (200, 3, 17, 17)]
    expected = torch.cat([reference(input_ids=ids[None]).logits[0] for ids in documents])
    assert relative_error(backbone.lm_head().logits(backbone.run(documents)["final"]), expected) < 0.03


@pytest.mark.parametrize("flags", [{"tail": "bucket"}, {"exact": True, "set": {"cache.exact_dtype": "int8"}}])
def test_fp32_targets_and_states_match_the_cpus(flags, saved, data, tmp_path):
    for device in ("cpu", "cuda:0"):
        settings = {"teacher.devices": device, "teacher.dtype": "fp32", "cache.hidden_dtype": "int8"}
        own = flags | {"set": settings | flags.get("set", {})}
        run("cache", teacher=saved(), data=data, out=tmp_path / device, hidden="0", **own)
    for on_cpu, on_gpu in zip(*(cachepipe.open_cache(tmp_path / name) for name in ("cpu", "cuda:0")), strict=True):
        assert relative_error(on_gpu.targets.dense(), on_cpu.targets.dense()) < 0.02
        assert relative_error(on_gpu.hidden["0"], on_cpu.hidden["0"]) < 0.01


@pytest.mark.slow
def test_two_workers_on_one_gpu_write_what_one_does(saved, data, tmp_path):
    for workers in (1, 2):
        run("cache", teacher=saved(), data=data, out=tmp_path / str(workers), workers=workers, unit_rows=6)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize("spill", [{"teacher.cpu_memory": "1GB"}, {}], ids=["to the CPU", "to disk"])
@pytest.mark.parametrize("flags", [{}, {"exact": True, "hidden": "embed,1"}], ids=["sampled", "exact"])
def test_a_teacher_that_spills_gives_the_same_targets(spill, flags, saved, data, tmp_path):
    teacher, settings = saved(num_hidden_layers=4), {"teacher.devices": "0", "teacher.device_memory": "60kB"}
    run("cache", teacher=teacher, data=data, out=tmp_path / "whole", workers=1, **flags)
    run("cache", teacher=teacher, data=data, out=tmp_path / "spilled", set=settings | spill, **flags)
    assert contents(tmp_path / "spilled") == contents(tmp_path / "whole")


@needs_real_gpu
def test_the_check_for_disk_space_gives_the_gpus_memory_back(saved, data, tmp_path, monkeypatch):
    reserved = []

    def workers(*arguments):
        reserved.append(torch.cuda.memory_reserved())
        return run_workers(*arguments)

    teacher = saved(intermediate_size=2**19)  # 200 MB in bf16
    job = {"teacher": teacher, "data": data, "max_rows": 4, "exact": True, "workers": 1}
    size = run("cache", out=tmp_path / "cache", dry_run=True, **job)["shard_bytes"]
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    monkeypatch.setattr(LocalStore, "free_bytes", lambda _: 1.1 * size)
    monkeypatch.setattr("cachepipe.cache.writing.driver.run_workers", workers)
    assert run("cache", out=tmp_path / "cache", **job)["complete"]
    assert reserved[0] - before < 50e6


@needs_real_gpu
def test_a_batch_that_runs_out_of_memory_is_tried_again_smaller(saved, data, tmp_path):
    job = {"teacher": saved(intermediate_size=2**19), "data": data, "unit_rows": 24, "tail": "bucket", "workers": 1}
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 1.2e9  # a token's activations take 3 MB, and there are over 1,000
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        ran = run("cache", out=tmp_path / "cache", **job)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "going on with batches of" in ran.err and ran["documents"] == 24


@needs_two_gpus
def test_a_teacher_spans_two_gpus(saved, data, tmp_path):
    settings = {"teacher.devices": "0,1", "teacher.devices_per_worker": 2, "teacher.device_memory": "60kB"}
    run("cache", teacher=saved(), data=data, out=tmp_path / "cache", set=settings | {"teacher.cpu_memory": "1GB"})
    assert abs(run("eval", manifest=tmp_path / "cache", student=saved(), split="all")["forward_kl"]) < 0.01


@pytest.mark.parametrize("temperature", [0, 1])
def test_fp32_replies_match_the_cpus(temperature, saved, data, tmp_path):
    replies = []
    for device in ("cpu", "cuda:0"):
        out, settings = tmp_path / f"{device}.jsonl", {"student.devices": device, "student.dtype": "fp32"}
        run("sample", student=saved(), data=data, out=out, max_new_tokens=4, temperature=temperature, set=settings)
        replies.append([json.loads(line)["input_ids"] for line in out.read_text().splitlines()])
    assert replies[0] == replies[1]


@pytest.mark.parametrize(("kind", "attention"), [("mistral", "sdpa"), ("gemma2", "eager")])
@torch.no_grad()
def test_a_long_document_in_fp32_attends_in_blocks(kind, attention):
    changes = {"sliding_window": 100, "max_position_embeddings": 2048, "attn_implementation": attention}
    backbone, document = Backbone(tiny.model(kind, **changes).to(GPU), GPU), torch.randint(tiny.VOCAB, (1500,))
    backbone.probe()
    expected = tiny.model(kind, **changes)(input_ids=document[None]).logits[0]
    assert backbone.layout == "per_document"
    assert relative_error(backbone.lm_head().logits(backbone.run([document])["final"]), expected) < 0.01


def test_flash_attention_gets_packed_documents():
    pytest.importorskip("flash_attn")
    model = tiny.model(initializer_range=0.1).to(GPU, torch.bfloat16)
    model.set_attn_implementation("flash_attention_2")
    backbone = Backbone(model, GPU)
    backbone.probe()
    assert backbone.layout == "flash"


def test_the_dry_runs_placement_is_the_real_one(saved, data, tmp_path):
    job = {"teacher": saved(num_hidden_layers=4), "data": data, "out": tmp_path / "cache"}
    for memory, spills in (("60kB", True), ("1MB", False)):
        ran = run("cache", dry_run=True, set={"teacher.devices": "0", "teacher.device_memory": memory}, **job)
        assert (ran["placement"]["disk_bytes"] > 0) == ("read from the disk" in ran.err) == spills


def test_a_state_that_is_not_finite_is_found_on_the_gpu(saved, data, tmp_path, monkeypatch):
    original = Backbone.run

    def poisoned(self, documents, layers=(), **options):
        states = original(self, documents, layers, **options)
        return states | ({"0": states["0"] * torch.nan} if len(documents) > 3 else {})

    monkeypatch.setattr(Backbone, "run", poisoned)
    job = {"teacher": saved(), "data": data, "hidden": "0", "unit_rows": 24, "workers": 1}
    assert "NaN or Inf" in run("cache", out=tmp_path / "cache", code=1, **job).err


def test_sampling_takes_large_batches_and_halves_those_that_do_not_fit(saved, tmp_path, monkeypatch):
    prompts, sizes = tiny.write_rows(tmp_path / "prompts.jsonl", tiny.rows(150)), []
    job = {"student": saved(), "data": prompts, "max_new_tokens": 2, "set": {"student.dtype": "fp32"}}
    run("sample", out=tmp_path / "small", batch_size=16, **job)
    own = Decoder.__init__

    def start(self, backbone, prompts, *others):
        sizes.append(len(prompts))
        if len(prompts) > 40:
            raise torch.OutOfMemoryError
        own(self, backbone, prompts, *others)

    monkeypatch.setattr(Decoder, "__init__", start)
    run("sample", out=tmp_path / "default", **job)
    assert sizes == [128, 64, 32]
    assert (tmp_path / "default").read_text() == (tmp_path / "small").read_text()
    sizes.clear()
    run("sample", out=tmp_path / "many", **job | {"samples": 4, "max_new_tokens": 1})
    assert 88 in sizes  # the 600 replies are saved in two parts, and the second starts with a large batch again
    assert "Lower sample.batch_size" in run("sample", out=tmp_path / "given", batch_size=64, code=1, **job).err

"""Shared prefixes on a GPU, where one variable-length kernel gets more keys than queries."""

import random

import numpy as np
import pytest
import torch

import cachepipe
from cachepipe.config.training import SampleSettings
from cachepipe.models.backbone import Backbone
from cachepipe.models.decoding import Decoder
from cachepipe.models.generation import generate
from cachepipe.models.sampler import Sampler
from tests import tiny
from tests.commands import metrics, run
from tests.cuda.gpu import GPU, NEEDS_GPU, SIMULATED, relative_error

pytestmark = NEEDS_GPU


@pytest.mark.parametrize(
    ("kind", "dtype", "layout"),
    [
        ("llama", torch.bfloat16, "varlen"),
        ("gemma3_text", torch.bfloat16, "varlen"),
        ("gemma2", torch.bfloat16, "per_document"),
        ("mistral", torch.float32, "per_document"),
    ],
)
def test_a_tree_gives_the_states_and_gradients_of_separate_documents(kind, dtype, layout):
    reference = tiny.model(kind, initializer_range=0.1)
    backbone = Backbone(tiny.model(kind, initializer_range=0.1).to(GPU, dtype), GPU)
    backbone.probe()
    assert backbone.layout == layout and backbone.shares_prefixes
    documents = [torch.tensor(ids) for ids in tiny.prefix_tree(random.Random(0), 10)]
    alone = [reference(input_ids=ids[None]).logits[0] for ids in documents]
    found, expected = (
        backbone.run(documents)["final"],
        torch.cat([reference.model(ids[None])[0][0] for ids in documents]),
    )
    assert relative_error(found, expected) < 0.03
    gradients = [
        torch.autograd.grad(states[:, 0].float().sum(), model.get_input_embeddings().weight)[0]
        for states, model in ((found, backbone.model), (expected, reference))
    ]
    assert relative_error(*gradients) < 0.05
    with torch.no_grad():
        kept = backbone.prefix_cache()
        for _ in range(3):
            assert relative_error(backbone.run(documents, kept=kept)["final"], expected) < 0.03
        decoder = Decoder(backbone, [ids[:-1] for ids in documents], kept)
        decoder.append(torch.stack([ids[-1] for ids in documents]).to(GPU))
        assert relative_error(decoder.logits, torch.stack([logits[-1] for logits in alone])) < 0.03


@pytest.mark.skipif(not SIMULATED, reason="only the simulator counts waits")
def test_reusing_slots_makes_the_host_wait_once_per_step(monkeypatch):
    from tests.simulated_cuda.memory import waits

    backbone, steps, draw = Backbone(tiny.model("gemma3_text").to(GPU), GPU), [], Sampler.draw
    prompts, limits = [np.arange(5, 5 + length) for length in range(3, 9)], [2, 9, 3, 1, 6, 2]
    monkeypatch.setattr(Sampler, "draw", lambda *args: steps.append(1) or draw(*args))
    options = {"max_length": np.add(limits, range(3, 9)), "eos_ids": (), "vocab_size": tiny.VOCAB}
    with torch.autocast("cuda", torch.bfloat16):
        backbone.probe()
        before = waits.total()
        replies = generate(backbone, prompts, [[0]] * 6, SampleSettings(batch_size=3), **options)
    assert [len(reply.ids) for reply in replies] == limits
    assert waits.total() - before == len(steps) < 9 + 6


def test_both_stages_share_prefixes_with_fused_blocks_and_without_waiting(model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.tree_rows(0, 16))
    for name, shares in (("on", True), ("off", False)):
        settings = {"teacher.share_prefixes": shares, "teacher.batch_tokens": 100}
        run("cache", teacher=model, data=data, out=tmp_path / name, hidden="1", unit_rows=8, workers=1, set=settings)
        settings = {"student.share_prefixes": shares, "train.gradient_checkpointing": True, "loss.hidden": "1:1"}
        job = {"student": model, "steps": 2, "ce_weight": 0.5, "workers": 1, "set": settings | {"eval.max_tokens": 0}}
        run("train", manifest=tmp_path / "on", out=tmp_path / f"run-{name}", **job)
    for on, off in zip(*(cachepipe.open_cache(tmp_path / name) for name in ("on", "off")), strict=True):
        assert relative_error(on.hidden["1"], off.hidden["1"]) < 0.03
    on, off = (metrics(tmp_path / f"run-{name}")[-1] for name in ("on", "off"))
    assert on["computed_tokens"] < 0.6 * off["computed_tokens"]
    assert (on["loss"], on["grad_norm"]) == pytest.approx((off["loss"], off["grad_norm"]), rel=0.03)

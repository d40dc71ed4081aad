"""On a GPU, reading a value on the host stalls the queue. These tests find such reads on a CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from cachepipe.producers.teacher.transformers_teacher import TransformersScorer
from cachepipe.training.trainer import Trainer
from tests.commands import run

READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}


class Reads(TorchFunctionMode):
    """Follows what would be on the device: parameters, what is moved there, and all that is computed from them."""

    def __init__(self):
        super().__init__()
        self.on_device, self.events = WeakIdKeyDictionary(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        inputs = [each for each in tree_leaves((args, kwargs)) if self.holds(each)]
        if name == "to" and isinstance(args[-1], torch.device) and not inputs:
            inputs = [result := result.clone()]
        by_mask = name == "__getitem__" and any(
            self.holds(index) and index.dtype == torch.bool for index in tree_leaves(args[1])
        )
        if (inputs and name in READS) or by_mask or name == "_fused_adamw_":
            self.events.append(name)
        written = args[0] if name == "__setitem__" else result
        for each in tree_leaves(written) if inputs else []:
            if torch.is_tensor(each):
                self.on_device[each] = True
        return result

    def holds(self, value):
        return isinstance(value, torch.nn.Parameter) or (torch.is_tensor(value) and value in self.on_device)


def watch(monkeypatch, owner, name):
    """The events of each call of a method."""
    method, calls = getattr(owner, name), []

    def watched(*args, **kwargs):
        with Reads() as reads:
            calls.append(reads.events)
            return method(*args, **kwargs)

    monkeypatch.setattr(owner, name, watched)
    return calls


@pytest.mark.parametrize("flags", [{}, {"tail": "bucket"}, {"exact": True}])
def test_neither_stage_reads_a_value_before_its_work_is_queued(flags, saved, data, tmp_path, monkeypatch):
    batches, steps = watch(monkeypatch, TransformersScorer, "_score_batch"), watch(monkeypatch, Trainer, "train_step")
    run("cache", teacher=saved(), data=data, out=tmp_path / "cache", hidden="0", unit_rows=12, **flags)
    assert batches[1:] == [[]]  # the first also checks the head
    settings = {"loss.hidden": "0", "loss.skip_first": 3, "train.micro_batch_tokens": 200}
    job = {"student": saved(seed=1), "steps": 1, "ce_weight": 0.1, "set": settings}
    run("train", manifest=tmp_path / "cache", out=tmp_path / "run", **job)
    assert steps == [["_fused_adamw_", "_fused_adamw_", "tolist"]]  # weights that decay, the others, and the metrics


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "kl"},
        {"loss": "hybrid"},
        {"method": "dspark", "blocks": 1, "depth": 2, "set": {"draft.anchors": 4}},
    ],
    ids=["kl", "hybrid", "dspark"],
)
@pytest.mark.parametrize("flags", [{}, {"exact": True}])
def test_a_drafts_step_reads_no_value_before_its_work_is_queued(flags, settings, saved, cached, tmp_path, monkeypatch):
    cache, steps = (
        cached(saved(num_hidden_layers=4), for_draft=True, **flags),
        watch(monkeypatch, Trainer, "train_step"),
    )
    run("draft", manifest=cache, out=tmp_path / "run", steps=1, vocab_size=96, **settings)
    assert steps == [["_fused_adamw_", "_fused_adamw_", "tolist"]]

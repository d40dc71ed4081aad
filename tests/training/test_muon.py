import copy
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from cachepipe.config.recipe import load_recipe
from cachepipe.config.training import OptimizerSettings
from cachepipe.student.train import prepare, train_student
from cachepipe.training.distributed import DistContext, launch
from cachepipe.training.muon import Muon, muon_matrices
from cachepipe.training.optimizer import build_optimizer, checkpoint_tensors, optimizer_step
from cachepipe.training.parallel import full_tensor
from cachepipe.training.trainer import Trainer
from tests import tiny
from tests.commands import metrics, run, weights
from tests.student.reference import PLAIN, assert_same_weights
from tests.test_no_waiting import watch
from tests.training.runs import each_recipe

MUON = {"optimizer.name": "muon"}
ALONE = DistContext(torch.device("cpu"))
LR, DECAY, NEW_RATIO = 0.1, 0.5, 3


class Toy(nn.Module):
    """An odd number of matrices, of which one is too short to give each of two ranks a row."""

    new_parameters = ("layers.1.weight",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(40, 9), nn.Linear(9, 24), nn.Linear(24, 1), nn.Embedding(5, 4)])
        self.lm_head = nn.Linear(4, 5)

    def blocks(self):
        return list(self.layers)


def optimizer_of(model, dist=ALONE):
    settings = OptimizerSettings(name="muon", weight_decay=DECAY, new_layer_lr_ratio=NEW_RATIO)
    return build_optimizer(model, settings, model.new_parameters, Muon(model, settings, dist))


def step(model, optimizer, seed, *, clip=1.0, scale=1.0):
    """Update from random gradients, and return them as clipped."""
    torch.manual_seed(seed)
    gradients = {name: scale * torch.randn(weight.shape) for name, weight in model.named_parameters()}
    norm = torch.cat([each.flatten() for each in gradients.values()]).norm()
    for name, weight in model.named_parameters():
        mesh, gradient = getattr(weight, "device_mesh", None), gradients[name].clone()
        weight.grad = distribute_tensor(gradient, mesh, weight.placements) if mesh else gradient
    optimizer_step(optimizer, finite=norm.isfinite(), lr=LR, norm=norm, clip=clip)
    assert all(weight.grad is None for weight in model.parameters())
    return {name: each / max(1, norm / clip) if clip else each for name, each in gradients.items()}


def orthogonalised(matrix):
    """Five Newton-Schulz steps act on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("clip", [0, 1.0])
def test_updates_match_a_plain_reference_and_torch(clip):
    ours, theirs = Toy(), Toy()
    optimizer, rates = optimizer_of(ours), {f"layers.{i}.weight": LR * (NEW_RATIO if i == 1 else 1) for i in range(3)}
    groups = [{"params": [theirs.get_parameter(name)], "lr": rate} for name, rate in rates.items()]
    plain, sums = torch.optim.Muon(groups, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"), dict.fromkeys(rates, 0)
    for seed, scale in enumerate([30, 1, 0.01]):  # clipping changes how much the first gradient counts later
        before = copy.deepcopy(ours.state_dict())
        gradients = step(ours, optimizer, seed, clip=clip, scale=scale)
        for name, rate in rates.items():
            sums[name] = 0.95 * sums[name] + gradients[name]
            expected = 0.2 * max(before[name].shape) ** 0.5 * orthogonalised(gradients[name] + 0.95 * sums[name])
            found = ((1 - rate * DECAY) * before[name] - ours.state_dict()[name]) / rate
            assert (found - expected).norm() < 0.06 * expected.norm()  # torch iterates in bf16
            theirs.get_parameter(name).grad = gradients[name]
        plain.step()
        for name in rates:
            torch.testing.assert_close(ours.get_parameter(name), theirs.get_parameter(name))
        assert not any(torch.equal(before[name], weight) for name, weight in ours.named_parameters())


@pytest.mark.parametrize("scale", [torch.nan, torch.inf])
def test_a_step_that_is_not_finite_changes_nothing(scale):
    optimizer = optimizer_of(model := Toy())
    step(model, optimizer, 0)
    before = copy.deepcopy(checkpoint_tensors(model, optimizer))
    step(model, optimizer, 1, scale=scale)
    torch.testing.assert_close(checkpoint_tensors(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "layers"),
    [
        ("llama", {"loss.hidden": "0:0"}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("llama", {"student.quantize": "int8"}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("llama", {"lora.rank": 2}, "lora_A lora_B"),
        ("gpt2", {}, "c_attn c_proj c_fc"),
        ("qwen3_moe", {}, "q_proj k_proj v_proj o_proj gate"),
    ],
)
def test_muon_takes_the_matrices_of_the_blocks(kind, settings, layers, saved, cached, tmp_path):
    flags = {"train.manifests": str(cached(hidden="0,final")), "student.model": str(saved(kind))}
    job = prepare(load_recipe(flags=flags | MUON | settings | {"train.out": str(tmp_path / "run")}), dry_run=True)
    names = muon_matrices(job.trainee.build_objective(ALONE.device, "none"), job.recipe.optimizer)
    assert {name.replace(".default", "").split(".")[-2] for name in names} == set(layers.split())


def test_a_run_resumes_exactly_and_never_waits_for_the_device(saved, cached, tmp_path, monkeypatch):
    job = {"manifest": cached(), "student": saved(seed=1), "lr": 0.01, "batch_tokens": 300}
    run("train", out=tmp_path / "unbroken", steps=3, set=PLAIN | MUON, **job)
    run("train", out=tmp_path / "run", steps=2, set=PLAIN | MUON, **job)
    assert "optimizer.name was" in run("train", out=tmp_path / "run", steps=3, set=PLAIN, code=2, **job).err
    steps = watch(monkeypatch, Trainer, "train_step")
    run("train", out=tmp_path / "run", steps=3, set=PLAIN | MUON, **job)
    assert steps == [["_fused_adamw_", "_fused_adamw_", "tolist"]]
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_that_does_not_name_its_optimiser_resumes_with_adamw(saved, cached, tmp_path):
    job = {"manifest": cached(), "student": saved(seed=1), "out": tmp_path / "run", "batch_tokens": 300}
    run("train", steps=1, set=PLAIN, **job)
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    del record["identity"]["optimizer"]["name"]
    path.write_text(json.dumps(record))
    assert "optimizer.name was" in run("train", steps=2, set=PLAIN | MUON, code=2, **job).err
    assert "Resuming after step 1" in run("train", steps=2, set=PLAIN, **job).err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"student.trainable": "*norm"}, "no matrix in the blocks trains"),
        ({"lora.rank": 2, "optimizer.eps": 1e-6}, "optimizer.eps has no effect"),
    ],
)
def test_settings_without_an_effect_are_refused(settings, message, saved, cached, tmp_path):
    job = {"manifest": cached(), "student": saved(), "out": tmp_path / "run", "set": MUON | settings}
    assert message in run("train", code=2, **job).err


def test_the_dry_run_counts_one_state_for_each_matrix(saved, cached, tmp_path):
    job = {"manifest": cached(), "student": saved(), "out": tmp_path / "run", "dry_run": True}
    adamw, muon = run("train", **job), run("train", set=MUON, **job)
    blocks = tiny.load(saved()).model.layers
    saving = 4 * sum(weight.numel() for weight in blocks.parameters() if weight.ndim == 2)
    assert adamw["checkpoint_bytes"] - muon["checkpoint_bytes"] == saving
    assert adamw["memory_parts"]["optimizer"] - muon["memory_parts"]["optimizer"] == saving


@pytest.mark.slow
def test_a_draft_and_rounds_with_lora_train_with_muon(saved, cached, data, tmp_path):
    cache = cached(saved(num_hidden_layers=4), for_draft=True)
    run("draft", manifest=cache, out=tmp_path / "draft", steps=4, vocab_size=96, set=MUON)
    first, *_, last = metrics(tmp_path / "draft")
    assert last["loss"] < first["loss"]
    job = {"teacher": saved(), "student": saved(seed=1), "data": data, "lora_rank": 2, "lr": 0.01, "set": MUON}
    run("rounds", out=tmp_path / "rounds", rounds=2, prompts=4, max_new_tokens=4, **job)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights(tmp_path / "rounds")[name], tiny.load(saved(seed=1)).state_dict()[name])


def on_two_ranks(recipes, dist):
    """Given the same gradients, replicas and shards must equal one process. Then train the recipes."""
    for sharded in (False, True):
        one, two = Toy(), fully_shard(Toy()) if sharded else Toy()
        alone, together = optimizer_of(one), optimizer_of(two, dist)
        for seed, scale in enumerate([1, torch.nan, 1]):
            step(one, alone, seed, scale=scale)
            step(two, together, seed, scale=scale)
        found = {name: full_tensor(each) for name, each in checkpoint_tensors(two, together).items()}
        torch.testing.assert_close(found, checkpoint_tensors(one, alone))
    each_recipe(recipes, dist)


@pytest.mark.slow
def test_two_ranks_follow_one_and_resume_on_any_number(saved, cached, tmp_path):
    def recipe(name, parallel, steps=4):
        flags = {"train.manifests": str(cached()), "student.model": str(saved(seed=1)), "student.devices": "cpu"}
        flags |= {"train.out": str(tmp_path / name), "train.parallel": parallel, "train.steps": steps}
        flags |= {"train.batch_tokens": 400, "train.micro_batch_tokens": 130, "log.example_tokens": 0}
        return load_recipe(flags=PLAIN | MUON | flags | {"optimizer.lr": 0.002})

    train_student(recipe("one", "ddp"))
    train_student(recipe("widened", "fsdp", 2))
    shared = [recipe("ddp", "ddp"), recipe("fsdp", "fsdp"), recipe("widened", "fsdp"), recipe("narrowed", "fsdp", 2)]
    shared += [recipe("resumed", "fsdp", 2), recipe("resumed", "fsdp")]
    launch(partial(on_two_ranks, shared), devices=["cpu"], workers=2)
    train_student(recipe("narrowed", "fsdp"))

    assert_same_weights(tmp_path / "resumed", tmp_path / "fsdp")
    start, expected = tiny.load(saved(seed=1)).state_dict(), weights(tmp_path / "one")
    for name in ("ddp", "fsdp", "widened", "narrowed"):
        for key, found in weights(tmp_path / name).items():  # a last bit of a gradient can change a rounding to bf16
            assert (found - expected[key]).norm() < 0.05 * (expected[key] - start[key]).norm(), (name, key)

"""Fused blocks under DDP and FSDP. NCCL cannot be simulated, so Liger's kernels run on the tensors of CPU ranks."""

from functools import partial

import pytest

from cachepipe.config.recipe import load_recipe
from cachepipe.draft import train as drafts
from cachepipe.kernels import blocks
from cachepipe.student import train as students
from cachepipe.training.distributed import launch
from cachepipe.training.trainer import run_job, train
from tests.commands import metrics
from tests.student.reference import PLAIN, assert_same_weights

pytestmark = pytest.mark.slow
DSPARK = {"draft.method": "dspark", "draft.vocab_size": 96, "draft.blocks": 2, "draft.depth": 2, "draft.anchors": 3}
DSPARK |= {"optimizer.name": "adamw"}  # it does not round its updates, so the ranks must agree closely
UNFUSED = {"draft.fused_blocks": False}  # which takes a fraction of the time
CASES = {
    "tied": {},
    "lora": {"lora.rank": 2, "train.gradient_checkpointing": True},
    "bf16": {"student.dtype": "bf16"},
    "draft": {"draft.vocab_size": 96, "train.gradient_checkpointing": True},
    "draft_idle_rank": {"draft.vocab_size": 96, "train.batch_tokens": 1},
    "draft_bf16": {"draft.vocab_size": 96, "draft.dtype": "bf16"},
    "dspark": DSPARK | UNFUSED | {"train.gradient_checkpointing": True, "train.micro_batch_tokens": 60},
    "dspark_idle_rank": DSPARK | {"train.batch_tokens": 1, "draft.blocks": 1},
    "dspark_bf16": DSPARK | {"draft.dtype": "bf16", "draft.blocks": 1},
    "dflash_muon": DSPARK | UNFUSED | {"draft.method": "dflash", "optimizer.name": "muon"},
    "one_rank_falls_back": {},
}
RUNS = [
    *((name, "ddp") for name in ("tied", "draft", "dspark", "dspark_idle_rank")),
    *((name, "fsdp") for name in CASES),
]


def prepare(recipe):
    return (drafts if recipe.draft.vocab_size else students).prepare(recipe)


def each_fused(recipes, dist):
    """Returns how many kernels each rank has launched in each run."""
    from triton import JITFunction

    from tests.simulated_cuda import lockstep

    def run_kernel(kernel, *args, grid, warmup, **kwargs):
        if "falls_back" in recipe.train.out and dist.rank == 1:
            raise RuntimeError("Failed to find C compiler.")
        lockstep.launch(kernel, grid, lockstep.by_name(kernel, args, kwargs))
        launches[-1] += 1

    JITFunction.run, launches = run_kernel, []
    blocks.DEVICE_TYPES.add("cpu")
    for recipe in recipes:
        if "falls_back" in recipe.train.out:
            blocks.liger_works.cache_clear()
        job = prepare(recipe)
        launches.append(0)
        dist.barrier()
        train(job, dist)
    return dist.gather(launches)


def test_two_fused_ranks_reach_the_weights_of_one_plain_rank(saved, cached, tmp_path):
    def recipe(name, label):
        flags = {"train.manifests": str(cached(saved(num_hidden_layers=4), for_draft=True)), "optimizer.lr": 0.02}
        flags |= {"student.model": str(saved("qwen3", seed=1, initializer_range=0.1, tie_word_embeddings=True))}
        flags |= {"train.steps": 2, "train.batch_tokens": 200, "eval.max_tokens": 100, "log.example_tokens": 2}
        flags |= {"eval.every": 0}
        flags |= {"train.out": str(tmp_path / f"{name}-{label}"), "train.parallel": label.replace("one", "ddp")}
        return load_recipe(flags=PLAIN | flags | CASES[name])

    for name in CASES:
        run_job(prepare(recipe(name, "one")))
    shared = [recipe(*each) for each in RUNS]
    first, second = launch(partial(each_fused, shared), devices=["cpu"], workers=2)
    fused = [index for index, each in enumerate(shared) if each.draft.fused_blocks]
    assert min(first[index] for index in fused) > 50 < min(second[index] for index in fused[:-1]) and second[-1] == 0
    for name, parallel in RUNS:
        one, two = tmp_path / f"{name}-one", tmp_path / f"{name}-{parallel}"
        if "bf16" not in name:
            assert_same_weights(one, two, 5e-4 if "muon" in name else 2e-6)  # Muon orthogonalises in bf16
        tolerance = 0.02 if "bf16" in name else 2e-3 if "muon" in name else 1e-4
        held_out = [("eval", "sampled_acceptance_2")] if "draft.method" in CASES[name] else []
        for kind, key in [("train", "loss"), ("train", "grad_norm"), *held_out]:
            found, expected = ([line[key] for line in metrics(out, kind)] for out in (two, one))
            assert found == pytest.approx(expected, rel=tolerance), (name, parallel)

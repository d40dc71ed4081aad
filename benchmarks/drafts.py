"""Compare drafts on SmolLM2-135M-Instruct: by their cache, by their method, and by their optimiser and loss.

Each is scored on the true states of the teacher's greedy replies to held-out questions, which is what vLLM meets.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

import cachepipe
from benchmarks.harness import report
from benchmarks.methods import SMALL
from cachepipe.config.recipe import load_recipe
from cachepipe.draft.methods import METHODS
from cachepipe.draft.train import prepare
from cachepipe.training.data.sampler import ZippedCaches
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import make_collator
from tests.commands import metrics
from tests.tiny import write_rows

HELD_OUT_ROWS, REPLY_TOKENS, SEEDS, EPOCHS = 96, 160, 2, 2
SHARED = {"draft.vocab_size": 2048, "train.batch_tokens": 2048}
SIZES = {
    "eagle3": {"draft.layers": "1,14,27"},
    **{method: {"draft.blocks": 2, "draft.anchors": 32} for method in ("dspark", "dflash")},
}
# The final states are for `draft_peer`. Training reads them only as exact targets.
KINDS = {
    "true": {"cache.hidden_dtype": "bf16", "cache.exact": True, "cache.hidden": "1,8,14,20,27,final"},
    "compact": {},
}


class Work:
    """The caches and the runs of the benchmarks, which are made once in `folder`."""

    def __init__(self, options, folder):
        rows = [json.loads(line) for line in Path(options.chats).read_text(encoding="utf-8").splitlines()]
        if len(rows) < options.rows + HELD_OUT_ROWS:
            raise SystemExit(f"{options.chats} has too few rows to keep the held-out ones apart.")
        chats = [{"prompt": row["question"], "completion": row["answer"]} for row in rows]
        self.folder, self.dtype, self.chats, self._others = (
            folder,
            options.dtype,
            chats[: options.rows],
            chats[-HELD_OUT_ROWS:],
        )
        self._data = write_rows(folder / "chats.jsonl", self.chats)

    def cache(self, name, data=None, **flags):
        settings = KINDS[name.split("-")[0]] | {"teacher.dtype": self.dtype}
        flags |= {"teacher": SMALL, "for_draft": "dspark", "eval_fraction": 0, "out": self.folder / name}
        return cachepipe.build_cache(data=data or self._data, settings=settings, **flags)

    @cached_property
    def held_out(self):
        prompts = write_rows(self.folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in self._others])
        flags = {"temperature": 0, "max_new_tokens": REPLY_TOKENS, "settings": {"teacher.dtype": self.dtype}}
        replies = cachepipe.sample(teacher=SMALL, data=prompts, out=self.folder / "replies.jsonl", **flags)
        return self.cache("true-held-out", replies.out)

    def settings(self, method, cache, out="unused"):
        located = {"train.manifests": cache.location, "train.out": str(self.folder / out)}
        own = {"draft.method": method, "draft.dtype": self.dtype, "eval.manifest": self.held_out.location}
        return SHARED | SIZES[method] | located | own | {"eval.every": 0}

    def flops(self, method):
        """Count the FLOPs of an epoch, on a sample of the documents."""
        job, device = prepare(load_recipe(flags=self.settings(method, self.cache("compact")))), torch.device("cpu")
        objective = job.trainee.build_objective(device, "none")
        examples = list(ZippedCaches.of(job.data.ledgers[0]).in_production_order(held_out=None))[::8]
        return sum(map(objective.costs().flops, make_collator(objective, None, DistContext(device))(examples)))

    def train(self, method, kind="compact", seed=0, optimizer=None, loss="kl"):
        """Train with the FLOPs of DSpark's `EPOCHS`. Returns the last evaluation, and the seconds of the steps."""
        architecture, cache = METHODS[method].architecture_type, self.cache(kind)
        optimizer = optimizer or architecture.optimizer
        settings = self.settings(method, cache, out := f"{method}-{kind}-{optimizer}-{loss}-{seed}")
        tokens = round(EPOCHS * cache.tokens * self.flops("dspark") / self.flops(method))
        run = cachepipe.train_draft(
            loss=loss, seed=seed, max_tokens=tokens, settings=settings | {"optimizer.name": optimizer}
        )
        seconds = run.tokens / statistics.median(line["tokens_per_second"] for line in metrics(self.folder / out))
        return run.eval_after.to_dict() | {"epochs": run.tokens / cache.tokens, "seconds": seconds}


def show(name, runs):
    note = f"{runs[0]['epochs']:.2f} epochs in {runs[0]['seconds']:.0f} s, on {runs[0]['loss_tokens']} held-out tokens"
    report(f"{name}: accepted length", [run["accepted_length"] for run in runs], note=note)
    for metric in ("accepted_length_3", "greedy_acceptance_1", "greedy_acceptance_3", "vocabulary_coverage"):
        report(f"{name}: {metric}", [run[metric] for run in runs])
    return statistics.mean(run["accepted_length"] for run in runs)


def caches(work):
    """DSpark from the default compact cache, against DSpark from bf16 states and exact targets."""
    lengths = {}
    for kind in KINDS:
        made = work.cache(kind)
        note = f"{made.tokens} tokens, of which {made.loss_tokens} are learned"
        report(f"{kind}: bytes a token", made.shard_bytes / made.tokens, note=note)
        lengths[kind] = show(kind, [work.train("dspark", kind, seed) for seed in range(SEEDS)])
    report("accepted length, compact over true", lengths["compact"] / lengths["true"], at_least=0.97)


def methods(work):
    """Each method with its defaults, from the same compact cache, with the same FLOPs."""
    for method in METHODS:
        show(method, [work.train(method, seed=seed) for seed in range(SEEDS)])


def choices(work):
    """The optimisers for each method, and the losses for DSpark, with one seed."""
    for loss in ("tv", "kl"):
        show(f"dspark, adamw, {loss}", [work.train("dspark", optimizer="adamw", loss=loss)])
    for method in METHODS:
        for optimizer in ("adamw", "muon"):
            show(f"{method}, {optimizer}", [work.train(method, optimizer=optimizer)])


def add_arguments(parser):
    parser.add_argument("chats", help="JSON Lines with `question` and `answer`")
    parser.add_argument("--rows", type=int, default=700, help="how many of them to train on")
    parser.add_argument("--dtype", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--work", type=Path, help="a folder to keep and resume the work in")


@contextmanager
def opened(options):
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.work or Path(temporary)).mkdir(exist_ok=True)
        yield Work(options, folder)


def main():
    parts, parser = (
        {part.__name__: part for part in (caches, methods, choices)},
        argparse.ArgumentParser(description=__doc__),
    )
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with opened(options) as work:
        for name in options.only:
            parts[name](work)


if __name__ == "__main__":
    main()

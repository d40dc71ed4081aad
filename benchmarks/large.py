"""The commands from end to end on one GPU, on models with Qwen3's shapes, random weights and random tokens.

It writes about 50 GB in TMPDIR. The commands run in this process, so their times leave out Python's imports.
"""

import gc
import io
import json
import shutil
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

from benchmarks import harness
from benchmarks.workload import QWEN3_VOCAB, save_qwen3
from cachepipe.cache.format.records import commit_name
from cachepipe.cache.locate import open_ledger
from cachepipe.cli.main import main as cachepipe
from cachepipe.config.storage import StorageSettings
from tests.tiny import write_rows

CACHES = {  # name -> rows in each of four units, and flags
    "default": (160, []),
    "bucket": (80, ["--tail", "bucket"]),
    "exact": (80, ["--exact"]),
    "for a draft": (80, ["--for-draft"]),
    "for a block draft": (80, ["--for-draft", "dspark"]),
    "four layers in int8": (40, ["--hidden", "1,17,32,final", "--set", "cache.hidden_dtype=int8"]),
}
RUNS = {  # name -> student, cache and flags
    "0.6B": ("0.6B", "default", []),
    "0.6B, bucket": ("0.6B", "bucket", []),
    "0.6B, exact": ("0.6B", "exact", []),
    "0.6B, compiled": ("0.6B", "default", ["--set", "train.compile=true"]),
    "1.7B": ("1.7B", "default", []),
    "8B, LoRA, recomputed": ("8B", "default", ["--lora-rank", 16, "--set", "train.gradient_checkpointing=true"]),
}


class Workload:
    """Models and caches in one folder, each made when it is first needed."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(6.1, 0.8, 640).clip(16, 2048).astype(int)  # a mean of about 600
        rows = [{"input_ids": rng.integers(2, QWEN3_VOCAB, n).tolist(), "loss_mask": [1] * n} for n in lengths]
        self.data = write_rows(folder / "text.jsonl", rows)
        self.prompts = write_rows(
            folder / "prompts.jsonl", [{"text": " ".join(map(str, row["input_ids"][:100]))} for row in rows[:128]]
        )

    def model(self, size):
        if not (folder := self.folder / size).exists():
            save_qwen3(folder, size, self.device)
        return folder

    def cache(self, name):
        if not (out := self.folder / name).exists():
            rows, flags = CACHES[name]
            data = ["--data", self.data, "--max-rows", 4 * rows, "--unit-rows", rows, "--eval-fraction", 0.05]
            result, cost = self.command("cache", "--teacher", self.model("8B"), *data, "--out", out, *flags)
            note = f"{result['shard_bytes'] / result['tokens']:.0f} bytes a token; {cost}"
            harness.report(f"cache, 8B, {name}, tokens/s", steady_pace(out), note=note)
        return out

    def command(self, *words):
        """Run a command. Returns its JSON, and its time and peak memory as text."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with redirect_stdout(io.StringIO()) as output:
            if code := cachepipe([*map(str, words), "--json"], standalone_mode=False):
                raise SystemExit(code)
        cost = f"{time.perf_counter() - start:.0f} s in all, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
        return json.loads(output.getvalue()), cost


def steady_pace(cache):
    """Tokens a second between the first commit and the last."""
    ledger = open_ledger(str(cache), StorageSettings())
    commits = sorted(
        ((cache / commit_name(unit)).stat().st_mtime, ledger.wait_for_commit(unit).counts.tokens)
        for unit in ledger.committed_units()
    )
    return sum(tokens for _, tokens in commits[1:]) / (commits[-1][0] - commits[0][0])


def caches(work):
    for name in CACHES:
        work.command("inspect", work.cache(name))


def training(work, names=RUNS):
    for name in names:
        student, cache, flags = RUNS[name]
        out = work.folder / "run"
        job = ["--manifest", work.cache(cache), "--student", work.model(student), "--out", out, "--steps", 8]
        _, cost = work.command("train", *job, *flags, "--set", "log.example_tokens=0", "--set", "eval.max_tokens=0")
        lines = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
        waited = statistics.mean(line["data_wait_seconds"] for line in lines[2:])
        note = f"loss {lines[0]['loss']:.3f} to {lines[-1]['loss']:.3f}; waits {1e3 * waited:.1f} ms a step; {cost}"
        harness.report(f"train, {name}, tokens/s", [line["tokens_per_second"] for line in lines[2:]], note=note)
        shutil.rmtree(out)


def evaluation(work):
    """The teacher's KL to its own cache shows what bf16 and the codec lose together."""
    cache, teacher = work.cache("default"), work.model("8B")
    result, cost = work.command("eval", "--manifest", cache, "--student", teacher)
    harness.report("eval, the teacher's KL to its cache", result["forward_kl"], note=cost)
    result, cost = work.command("eval", "--manifest", cache, "--student", work.model("0.6B"), "--teacher", teacher)
    harness.report(
        "eval, KL from the cache / dense", result["from_cache"]["forward_kl"] / result["forward_kl"], note=cost
    )


def on_policy(work):
    job = ["--student", work.model("0.6B"), "--data", work.prompts, "--max-new-tokens", 32]
    result, cost = work.command("sample", *job, "--out", work.folder / "replies.jsonl")
    harness.report("sample, 0.6B, new tokens", result["loss_tokens"], note=cost)
    flags = ["--teacher", work.model("8B"), "--loss", "reverse_kl", "--rounds", 2, "--out", work.folder / "rounds"]
    result, cost = work.command("rounds", *job, *flags)
    harness.report("rounds, 8B teaches 0.6B, steps", result["steps"], note=cost)


def drafts(work):
    for method, cache in (("eagle3", "for a draft"), ("dspark", "for a block draft"), ("dflash", "for a block draft")):
        job = ["--manifest", work.cache(cache), "--method", method, "--out", work.folder / method, "--steps", 8]
        _, cost = work.command("draft", *job, "--set", "eval.max_tokens=0")
        lines = list(map(json.loads, (work.folder / method / "metrics.jsonl").read_text().splitlines()))
        harness.report(f"{method} draft for 8B, tokens/s", [line["tokens_per_second"] for line in lines[2:]], note=cost)
        shutil.rmtree(work.folder / method)


def main():
    parts = {part.__name__: part for part in (caches, training, evaluation, on_policy, drafts)}
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    harness.describe(options.device)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder), options.device)
        for name in options.only:
            parts[name](work)


if __name__ == "__main__":
    main()

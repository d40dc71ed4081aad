"""Compare drafts from the default compact cache with drafts from bf16 states and exact targets, after equal training.

Both are scored on the true states of the teacher's greedy replies to held-out questions, which is what vLLM meets.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import command, report
from benchmarks.methods import SMALL

ROWS, HELD_OUT_ROWS, REPLY_TOKENS, SEEDS, EPOCHS = 1400, 96, 160, 2, 2
DEPTH, VOCAB_SIZE = 3, 2048
TEACHER = ("--teacher", SMALL)
TRUE_STATES = ("--for-draft", "--set", "cache.hidden_dtype=bf16", "--exact")
KINDS = {"bf16 + exact": TRUE_STATES, "compact": ("--for-draft",)}


def write_rows(path, rows):
    """Write the rows. If they differ from those of a kept cache, cachepipe refuses to resume it."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_chats(source):
    rows = [json.loads(line) for line in Path(source).read_text(encoding="utf-8").splitlines()]
    if len(rows) < ROWS + HELD_OUT_ROWS:
        raise SystemExit(f"{source} has too few rows to keep the held-out ones apart.")
    return [{"prompt": row["question"], "completion": row["answer"]} for row in rows]


def cache(folder, name, data, flags):
    return command("cache", *TEACHER, "--data", data, "--eval-fraction", 0, "--out", folder / name, *flags)


def held_out_cache(folder, chats):
    prompts = write_rows(folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in chats[-HELD_OUT_ROWS:]])
    options = ("--temperature", 0, "--max-new-tokens", REPLY_TOKENS, "--batch-size", 48)
    command("sample", *TEACHER, "--data", prompts, "--out", folder / "replies.jsonl", *options)
    return cache(folder, "held-out", folder / "replies.jsonl", TRUE_STATES)


def train(folder, kind, manifest, held_out, seed):
    """Train a draft, and return its last evaluation."""
    options = ("--depth", DEPTH, "--vocab-size", VOCAB_SIZE, "--epochs", EPOCHS, "--batch-tokens", 2048, "--seed", seed)
    settings = ("--set", f"eval.manifest={held_out}", "--eval-every", 0)
    return command("draft", "--manifest", manifest, "--out", folder / f"{kind}-{seed}", *options, *settings)[
        "eval_after"
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help=f"JSON Lines with `question` and `answer`: {ROWS + HELD_OUT_ROWS} rows or more")
    parser.add_argument("--work", type=Path, help="a folder to keep and resume the work in")
    options = parser.parse_args()
    chats = read_chats(options.chats)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.work or Path(temporary)).mkdir(exist_ok=True)
        data, held_out, lengths = write_rows(folder / "chats.jsonl", chats[:ROWS]), held_out_cache(folder, chats), {}
        for kind, flags in KINDS.items():
            made = cache(folder, kind, data, flags)
            report(f"tokens, {kind}", made["tokens"], at_least=300_000, note=f"{made['loss_tokens']} are learned")
            report(f"bytes a token, {kind}", made["shard_bytes"] / made["tokens"])
            runs = [train(folder, kind, made["location"], held_out["location"], seed) for seed in range(SEEDS)]
            lengths[kind] = [run["accepted_length"] for run in runs]
            report(f"accepted length, {kind}", lengths[kind], note=f"on {runs[0]['loss_tokens']} held-out tokens")
            for metric in ("greedy_acceptance_1", "vocabulary_coverage"):
                report(f"{metric}, {kind}", [run[metric] for run in runs])
        true, compact = map(statistics.mean, lengths.values())
        report("accepted length, compact over bf16 + exact", compact / true, at_least=0.97)


if __name__ == "__main__":
    main()

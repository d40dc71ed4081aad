"""Writes the stored examples of a new format: `python -m tests.formats.make FOLDER`."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import cachepipe
from tests import tiny
from tests.commands import metrics, run

KINDS = {
    "sample": {"top_k": 8, "temperature": 2, "hidden": "embed,0,final"},
    "bucket": {"top_k": 4, "tail": "bucket", "hidden": "0", "set": {"cache.hidden_dtype": "int8"}},
    "exact": {"exact": True, "hidden": "0", "set": {"cache.hidden_dtype": "fp32"}},
    "exact-int8": {"exact": True, "set": {"cache.exact_dtype": "int8"}},
    "tokens": {"tokens_only": True},
}
DATA = {"teacher": "teacher", "data": "rows.jsonl", "eval_fraction": 0.3, "unit_rows": 3}
JOB = {"manifest": "sample", "student": "student", "lr": 0.01, "batch_tokens": 40}
JOB["set"] = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 1, "train.keep_checkpoints": 1}


def known_values(folder):
    """Of each document: its text exactly, and a fixed weighting of all its other numbers."""

    def digest(values):
        return (values.double().flatten() * torch.arange(values.numel()).sin()).sum().item()

    return [
        {
            "text": [doc.source, doc.split, doc.input_ids.tolist(), doc.loss_mask.nonzero()[:, 0].tolist()],
            "numbers": [
                digest(each) for each in (*([doc.targets.dense()] if doc.targets else []), *doc.hidden.values())
            ],
        }
        for doc in cachepipe.open_cache(folder)
    ]


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    small = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    for name, model in (
        ("teacher", tiny.model("gemma2", **small)),
        ("student", tiny.model(tie_word_embeddings=True, **small)),
    ):
        model.save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    tiny.write_rows(Path("rows.jsonl"), tiny.rows(6))
    known = {}
    for kind, flags in KINDS.items():
        run("cache", out=kind, **DATA, **flags)
        forward_kl = run("eval", manifest=kind, student="student", split="all")["forward_kl"]
        known[kind] = {"documents": known_values(kind), "forward_kl": forward_kl}
    run("train", out="unbroken", steps=4, **JOB)
    known["losses"] = [line["loss"] for line in metrics(Path("unbroken"))]
    run("train", out="run", steps=2, **JOB)
    Path("run/best").unlink()
    for path in (Path("unbroken"), Path("run/final"), *Path("run").glob("best-*")):
        shutil.rmtree(path)
    for name in ("experiments.jsonl", "run/train.log", "run/report.html"):
        Path(name).unlink()
    Path("known.json").write_text(json.dumps(known) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""Writes the stored examples of the codec "sparse/2": `python -m tests.formats.make_sparse_2 FOLDER`.

It uses the models and rows of format 1's examples.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import cachepipe
from tests.commands import run
from tests.formats.make import DATA, known_values

FIRST = Path(__file__).resolve().parent / "1"
KINDS = {"sample": {"top_k": 24}, "bucket": {"top_k": 4, "tail": "bucket"}}
METRICS = ("forward_kl", "jsd", "tvd", "skew_kl", "teacher_cross_entropy")


def known(kind):
    measured = run("eval", manifest=kind, student=FIRST / "student", split="all")
    labels = [doc.targets.label_logprobs[:3].tolist() for doc in cachepipe.open_cache(kind)]
    return {"documents": known_values(kind), "labels": labels, "metrics": [measured[name] for name in METRICS]}


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    shutil.copytree(FIRST / "teacher", "teacher")
    shutil.copy(FIRST / "rows.jsonl", ".")
    for kind, flags in KINDS.items():
        run("cache", out=kind, **DATA, **flags, set={"cache.codec": "sparse/2"})
    Path("known.json").write_text(json.dumps({kind: known(kind) for kind in KINDS}) + "\n")
    shutil.rmtree("teacher")
    Path("rows.jsonl").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

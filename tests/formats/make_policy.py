"""Writes the stored examples of the codecs with a policy: `python -m tests.formats.make_policy FOLDER`.

It uses the models and rows of format 1's examples.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import cachepipe
from tests.commands import run
from tests.formats.make_sparse_2 import FIRST

CODECS = {"planes+policy/1": {}, "planes+context+policy/1": {"system_prompt": "Be brief."}}


def known(cache):
    documents = [
        [
            each.input_ids.tolist(),
            each.teacher_view and each.teacher_view.input_ids.tolist(),
            each.policy.student_id,
            each.policy.logprobs.tolist(),
        ]
        for each in cachepipe.open_cache(cache)
    ]
    return documents, run("eval", manifest=cache, student=FIRST / "student", split="all")["reverse_kl"]


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    shutil.copytree(FIRST / "teacher", "teacher")
    for name in ("plain", "context"):
        Path(f"{name}.jsonl").write_text(json.dumps({"prompt": name}) + "\n")
    run("sample", student=FIRST / "student", data=["plain.jsonl", "context.jsonl"], max_new_tokens=6, out="own.jsonl")
    teachers = [
        {"model": "teacher", "source": f"{name}.jsonl"} | own
        for name, own in zip(("plain", "context"), CODECS.values(), strict=True)
    ]
    cachepipe.build_cache(data="own.jsonl", eval_fraction=0, top_k=8, out="routed", settings={"teachers": teachers})
    Path("known.json").write_text(json.dumps({name: known(f"routed/{name}") for name in ("plain", "context")}) + "\n")
    shutil.rmtree("teacher")
    for path in Path().glob("*.jsonl*"):
        path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

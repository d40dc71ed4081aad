"""Writes the stored examples of the codecs with images: `python -m tests.formats.make_images FOLDER`."""

import json
import os
import shutil
import sys
from pathlib import Path

import cachepipe
from tests import tiny
from tests.commands import run
from tests.formats.make import known_values
from tests.formats.make_first_rules import make_relative
from tests.images import families

CODECS = ["planes+images/1", "planes+context+images/1", "planes+policy+images/1", "planes+context+policy+images/1"]
NAMES = ["plain", "context", "policy", "both"]


def known(cache):
    def spans(document):
        return document and [[each.image.key, each.image.width, each.start, each.stop] for each in document.images]

    beside = [
        {"images": spans(each), "view": spans(each.teacher_view), "policy": each.policy and each.policy.student_id}
        for each in cachepipe.open_cache(cache)
    ]
    return [own | more for own, more in zip(known_values(cache), beside, strict=True)]


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    families.save("idefics3", Path("teacher"))
    tiny.write_rows(Path("rows.jsonl"), families.rows(Path(), 3))
    run("sample", student="teacher", data="rows.jsonl", max_new_tokens=4, out="own.jsonl")
    for name, codec in zip(NAMES, CODECS, strict=True):
        flags = {"set": {"teacher.system_prompt": "Be brief."}} if "context" in codec else {}
        data = "own.jsonl" if "policy" in codec else "rows.jsonl"
        run("cache", teacher="teacher", data=data, eval_fraction=0, top_k=4, out=name, **flags)
    Path("known.json").write_text(json.dumps({name: known(name) for name in NAMES}) + "\n")
    for path in Path().rglob("*.json"):
        make_relative(path)
    shutil.rmtree("teacher")
    for path in (*Path().glob("*.jsonl*"), *Path().glob("*.png")):
        path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

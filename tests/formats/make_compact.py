"""Writes the stored examples of the codecs "int4/1" and "int2/1": `python -m tests.formats.make_compact FOLDER`.

It uses the teacher and the rows of format 1's examples.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.commands import run
from tests.formats.make import DATA, known_values

FIRST = Path(__file__).resolve().parent / "1"
KINDS = ("int4", "int2")


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    shutil.copytree(FIRST / "teacher", "teacher")
    shutil.copy(FIRST / "rows.jsonl", ".")
    for kind in KINDS:
        run("cache", out=kind, **DATA, top_k=4, for_draft=True, hidden="0", set={"cache.hidden_dtype": kind})
    Path("known.json").write_text(json.dumps({kind: known_values(kind) for kind in KINDS}) + "\n")
    shutil.rmtree("teacher")
    Path("rows.jsonl").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

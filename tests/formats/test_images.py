"""Caches with images must open in every later release. Never rewrite the files in `images/`.

`images/skipped` is from 11cb0c5, which took rows with images for bad ones.
"""

import json
import shutil
from pathlib import Path

import pytest

import cachepipe
from tests.commands import run
from tests.formats.make_images import CODECS, NAMES, known
from tests.images import families

STORED = Path(__file__).parent / "images"


@pytest.mark.parametrize(("name", "codec"), list(zip(NAMES, CODECS, strict=True)))
def test_a_stored_cache_gives_its_known_values_and_its_images(name, codec, tmp_path):
    cache = shutil.copytree(STORED / name, tmp_path / name)
    assert json.loads((cache / "plan.json").read_text())["identity"]["tokens_codec"] == codec
    assert run("inspect", cache)["ok"]
    for found, stored in zip(known(cache), json.loads((STORED / "known.json").read_text())[name], strict=True):
        assert found == stored | {"numbers": pytest.approx(stored["numbers"], abs=1e-4)}
    assert cachepipe.open_cache(cache)[1].images[0].image.decode().size == (80, 32)
    student = families.save("idefics3", tmp_path / "student", seed=1)
    assert run("eval", manifest=cache, student=student, split="all")["forward_kl"] > 0


def test_a_cache_that_skipped_rows_with_images_as_bad_resumes_without_them(tmp_path, monkeypatch):
    shutil.copytree(STORED / "skipped", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED.parent / "1" / "teacher", tmp_path / "teacher")
    monkeypatch.chdir(tmp_path)
    flags = {"teacher": "teacher", "data": "rows.jsonl", "skip_bad_rows": True, "unit_rows": 5, "top_k": 2}
    resumed = run("cache", out="half-written", **flags)
    assert resumed["documents"] == 2 and resumed["dropped"] == {"bad_row": 8} and "Resuming" in resumed.err

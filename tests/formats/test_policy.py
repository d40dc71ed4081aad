"""Caches with policies, and folders of several teachers' caches, must open in every later release.

Never rewrite the files in `policy/`.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.commands import run
from tests.formats.make_policy import CODECS, FIRST, known

STORED = Path(__file__).parent / "policy"


def test_the_stored_caches_give_their_known_values_and_train_their_student(tmp_path):
    routed = shutil.copytree(STORED / "routed", tmp_path / "routed")
    stored = json.loads((STORED / "known.json").read_text())
    for (name, (documents, reverse_kl)), codec in zip(stored.items(), CODECS, strict=True):
        assert json.loads((routed / name / "plan.json").read_text())["identity"]["tokens_codec"] == codec
        assert run("inspect", routed / name)["ok"]
        assert known(routed / name) == (documents, pytest.approx(reverse_kl, abs=1e-4))
    assert (
        len(run("train", manifest=routed, student=FIRST / "student", loss="reverse_kl", out=tmp_path / "run")["caches"])
        == 2
    )

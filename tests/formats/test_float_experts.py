"""An int4 run that 11cb0c5 stopped keeps its experts in floats. Never rewrite `float-experts/`."""

import json
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.commands import metrics, run
from tests.formats.make_float_experts import CACHE, RUN


@pytest.mark.slow
def test_a_stopped_run_exports_and_resumes_with_the_same_model(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "float-experts", tmp_path / "stored"))
    shutil.copytree(CACHE, "cache")
    run("export", "run", out="stopped", dtype="fp32", set={"student.model": "student"})
    assert "Resuming after step 2" in run("train", out="run", **RUN).err
    known = json.loads(Path("known.json").read_text())
    assert [line["loss"] for line in metrics(Path("run"))] == pytest.approx(known, rel=1e-4)
    original = tiny.load(Path("student")).model.layers[0].mlp.experts.gate_up_proj
    for folder in ("stopped", "run/final"):
        assert tiny.load(Path(folder)).model.layers[0].mlp.experts.gate_up_proj.equal(original.float())

"""Work that was begun under the first row rules ends as it would have then. Never rewrite `first-rules/`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.commands import run
from tests.formats.make_first_rules import CACHE, MODELS, ROUNDS, SAMPLE, documents, losses

NOTICE = "would read more"


@pytest.fixture(autouse=True, params=["5b02d63", pytest.param("e36bb2c", marks=pytest.mark.slow)])
def known(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "first-rules" / request.param, tmp_path / "stored"))
    for model in MODELS:
        shutil.copytree(model, model.name)
    return json.loads(Path("known.json").read_text())


def test_a_half_written_cache_gets_the_documents_of_the_unbroken_one(known):
    err = run("cache", out="half-written", **CACHE).err
    assert "Resuming" in err and NOTICE in err
    assert sorted(documents("half-written")) == sorted(known["documents"])


def test_a_finished_cache_is_done_and_a_new_one_reads_more_unless_it_asks_for_the_first_rules(known):
    flags = CACHE | {"unit_rows": 64}
    err = run("cache", out="finished", **flags).err
    assert "already done" in err and NOTICE in err
    assert "row_rules" in run("cache", out="finished", code=2, set={"data.row_rules": 2}, **flags).err
    run("cache", out="same", set={"data.row_rules": 1}, **flags)
    assert documents("same") == known["documents"]
    ran = run("cache", out="new", **flags)
    assert NOTICE not in ran.err
    assert ran["dropped"]["rejected_label"] == 4 and "bad_row" not in ran["dropped"]
    unchanged = [each for each in known["documents"] if each[0].endswith(":11")]  # a row whose label is true
    assert len(unchanged) == 2 and all(each in documents("new") for each in unchanged)


def test_a_half_written_sample_gets_the_lines_of_the_unbroken_one():
    assert NOTICE in run("sample", out="answers.jsonl", **SAMPLE).err
    resumed, unbroken = (Path(name).read_text().splitlines() for name in ("answers.jsonl", "unbroken.jsonl"))
    for line, expected in zip(map(json.loads, resumed), map(json.loads, unbroken), strict=True):
        assert expected.items() <= line.items()  # the first release wrote fewer fields
    assert "already done" in run("sample", out="answers.jsonl", **SAMPLE).err


def test_stopped_rounds_have_the_losses_of_the_unbroken_ones(known):
    err = run("rounds", out="rounds", **ROUNDS).err
    assert "Resuming after step 1" in err and NOTICE in err
    assert losses("rounds") == pytest.approx(known["losses"], rel=1e-4)

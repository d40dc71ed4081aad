"""A run judges its student's answers, and its page and its card lead with them."""

import json
import re

import pytest

import cachepipe
from tests import tiny
from tests.answers.scripted import plain_replies
from tests.commands import finish, metrics, run, start

LABELS = [{"prompt": f"{word} {n}", "completion": "ok", "gold": "ok"} for n, word in enumerate(tiny.WORDS * 2)]


@pytest.fixture(scope="module")
def job(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    data, context = tiny.write_rows(folder / "train.jsonl", LABELS[5:]), {"teacher.system_prompt": "A secret."}
    run("cache", teacher=saved(), data=data, eval_fraction=0.25, out=folder / "cache", set=context)
    answers = {"data": tiny.write_rows(folder / "test.jsonl", LABELS[:5]), "gold_field": "gold", "max_new_tokens": 4}
    flags = {"manifest": folder / "cache", "student": saved(seed=1), "ce_weight": 1, "lr": 0.02, "batch_tokens": 200}
    return flags, answers


def judged(out):
    return [line["answers"] | {"step": line["step"]} for line in metrics(out, "eval") if "answers" in line]


def accuracy(model):
    return sum(text == "ok" for text, *_ in plain_replies(model, [row["prompt"] for row in LABELS[:5]], 4)) / 5


def test_the_figures_reach_the_result_the_page_and_the_card(job, saved, tmp_path, capsys):
    (flags, answers), out = job, tmp_path / "run"
    result = run("train", **flags, steps=12, eval_every=4, out=out, set={"answers": answers})
    before, after = result["eval_before"]["answers"], result["eval_after"]["answers"]
    assert before["accuracy"] == accuracy(saved(seed=1)) < after["accuracy"] == accuracy(out / "final")
    lines = judged(out)
    assert [(line["step"], line["accuracy"]) for line in lines] == [(0, 0), (12, after["accuracy"])]
    assert [line["step"] for line in metrics(out, "eval")] == [0, 4, 8, 12]
    assert before["disagreements"] and "disagreements" not in (tmp_path / "experiments.jsonl").read_text() + str(lines)
    page = (out / "report.html").read_text()
    assert page.index("agreement with the teacher") < page.index("per token") and "from the text alone" in page
    assert str(answers["data"].parent) not in page

    run("export", out, out=tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert card.index("## Answers") < card.index("## Models") < card.index("## Held-out results, per token")
    assert re.search(rf"\| accuracy \| 100.0%.* \| 0.0%.* \| {after['accuracy']:.1%}", card)
    assert f"{tiny.load(tmp_path / 'model').num_parameters():,} parameters" in card
    assert "A prompt is baked in" in card and "secret" not in card and str(tmp_path) not in card
    example = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    exec(example.replace("path/to/model", str(tmp_path / "model")).replace("Your request", LABELS[0]["prompt"]), {})
    assert capsys.readouterr().out == "ok\n"

    assert "answers" in run("train", **flags, steps=13, out=out, code=2).err, "a run keeps its prompts"
    run("train", **flags, steps=13, out=out, set={"answers": answers})
    assert [line["step"] for line in judged(out)] == [0, 12, 13]


def test_best_is_chosen_by_the_answers_to_held_out_prompts(job, tmp_path):
    settings = {"answers.best": "agreement", "answers.max_new_tokens": 4}
    run("train", **job[0], steps=9, eval_every=3, out=tmp_path, set=settings)
    lines = judged(tmp_path)
    score, step = max((line["agreement"], line["step"]) for line in lines)
    assert [line["step"] for line in lines] == [0, 3, 6, 9] and score > 0
    best = json.loads((tmp_path / "best/best.json").read_text())
    assert best == {"step": step, "metric": "answers.agreement", "score": score}
    again = cachepipe.evaluate(generate=True, manifest=job[0]["manifest"], student=tmp_path / "best", max_new_tokens=4)
    assert (again.answers.agreement, again.answers.prompts) == (score, lines[0]["prompts"])
    assert not cachepipe.runs(tmp_path).unreadable and "Answers: agreement" in (tmp_path / "report.html").read_text()


def test_a_plain_run_judges_nothing_and_keeps_its_identity(saved, cached, tmp_path):
    result = run("train", manifest=cached(), student=saved(seed=1), steps=1, out=tmp_path / "run")
    assert "answers" not in result["eval_after"] and not judged(tmp_path / "run")
    assert "answers" not in json.loads((tmp_path / "run/run.json").read_text())["identity"]
    run("export", tmp_path / "run", out=tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert "were not judged" in card and "baked" not in card and "text alone" not in card
    run("export", tmp_path / "run", out=tmp_path / "baked", set={"export.baked_prompt": True})
    assert "A prompt is baked in" in (tmp_path / "baked/README.md").read_text()


def test_a_run_without_held_out_documents_still_judges(job, saved, tmp_path):
    data = tiny.write_rows(tmp_path / "train.jsonl", LABELS[5:])
    run("cache", teacher=saved(), data=data, eval_fraction=0, out=tmp_path / "cache")
    flags = job[0] | {"manifest": tmp_path / "cache", "steps": 1, "out": tmp_path / "run"}
    assert "answers: accuracy" in run("train", **flags, set={"answers": job[1]}, json=False).out
    run("export", flags["out"], out=tmp_path / "model")
    assert "## Answers" in (tmp_path / "model/README.md").read_text()
    flags["out"] = tmp_path / "leak"
    assert "answers.data" in run("train", **flags, set={"answers": job[1] | {"data": data}}, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_ranks_give_the_answers_of_one(parallel, job, saved, tmp_path):
    settings = {"answers": job[1] | {"best": "accuracy"}, "train.parallel": parallel}
    result = finish(start("train", **job[0], steps=8, workers=2, out=tmp_path, json=True, set=settings))
    assert result["eval_after"]["answers"]["accuracy"] == accuracy(tmp_path / "final")
    expected = plain_replies(saved(seed=1), [row["prompt"] for row in LABELS[:5]], 4)
    replies = [each["reply"].strip() for each in result["eval_before"]["answers"]["disagreements"]]
    assert replies == [text.strip() for text, *_ in expected]


def test_a_judged_prompt_is_not_learned_in_another_case_or_spacing(job, saved, tmp_path):
    variants = [row | {"prompt": f" {row['prompt'].upper().replace(' ', '  ')} "} for row in LABELS[:5]]
    data = tiny.write_rows(tmp_path / "train.jsonl", [*variants, *[LABELS[0]] * 8, *LABELS[5:]])  # one is common
    cache = run("cache", teacher=saved(), data=data, eval_fraction=0, out=tmp_path / "cache")
    flags = job[0] | {"manifest": tmp_path / "cache", "epochs": 1, "out": tmp_path / "run"}
    ran = run("train", **flags, set={"answers": job[1], "log.every": 1})
    assert "13 training documents were left out" in ran.err
    assert sum(line["loss_tokens"] for line in metrics(flags["out"])) == cache["loss_tokens"] // cache[
        "documents"
    ] * len(LABELS[5:])

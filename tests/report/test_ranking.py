"""`cachepipe runs`, on real runs and on those that earlier releases stored."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import cachepipe
from cachepipe.errors import CachepipeError
from tests import tiny
from tests.commands import metrics, run
from tests.training.runs import before_step

STORED = Path(__file__).parents[1] / "formats"
RATES = {"slow": 1e-4, "fast": 1e-2, "wild": 3.0}


@pytest.fixture(scope="module")
def train(cached, saved):
    def train(out, set=None, **flags):
        job = {"manifest": cached(), "student": saved(seed=1), "steps": 3, "batch_tokens": 100, "eval_every": 1}
        return run("train", out=out, set={"log.example_tokens": 0} | (set or {}), **job | flags)

    return train


@pytest.fixture(scope="module")
def sweep(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for name, lr in RATES.items():
        train(folder / name, lr=lr)
    return folder


def names(result):
    return [[each.name for each in group.runs] for group in result.groups]


def edited(sweep, out, edit):
    """Copy a run, and edit the identity in its record."""
    record = json.loads((path := shutil.copytree(sweep / "fast", out) / "run.json").read_text())
    edit(record["identity"])
    path.write_text(json.dumps(record))


def test_a_sweep_is_ranked_by_each_runs_best_model(sweep):
    (group,) = cachepipe.runs(sweep).groups
    assert [(each.rank, each.name) for each in group.runs] == [(1, "fast"), (2, "slow"), (3, "wild")]
    for each in group.runs:
        values, steps = [line["forward_kl"] for line in metrics(sweep / each.name, "eval")], metrics(sweep / each.name)
        assert [point.value for point in each.curve] == values and each.score == min(values)
        assert (each.score_step, each.model) == (values.index(min(values)), str(sweep / each.name / "best"))
        assert [point.tokens for point in each.curve] == [0, *(line["tokens"] for line in steps)]
        sizes = [after.tokens - before.tokens for before, after in zip(each.curve, each.curve[1:], strict=False)]
        seconds = sum(size / line["tokens_per_second"] for size, line in zip(sizes, steps, strict=True))
        assert each.seconds == pytest.approx(seconds) and each.status == "finished"
        assert each.settings == {"optimizer.lr": RATES[each.name]}


def test_other_losses_are_ranked_apart_unless_a_metric_is_named(sweep, train, tmp_path):
    (tmp_path / "kl").symlink_to(sweep / "fast")
    for weight in (0.2, 0.8):
        train(tmp_path / "mixed" / str(weight), ce_weight=weight, lr=0.01, steps=1)
    apart = cachepipe.runs(tmp_path)
    assert names(apart) == [["kl"], ["mixed/0.2"], ["mixed/0.8"]] and apart.groups[1].differs_in == ["metric", "loss"]
    assert "--metric ranks them together" in run("runs", tmp_path, json=False).out
    for metric, sign in (("forward_kl", 1), ("top1_agreement", -1)):
        (group,) = cachepipe.runs(tmp_path, metric=metric).groups
        scores = [sign * each.score for each in group.runs]
        assert len(scores) == 3 and scores == sorted(scores)
        assert all(each.score == metrics(tmp_path / each.name, "eval")[each.score_step][metric] for each in group.runs)


@pytest.mark.parametrize(
    ("edit", "differs_in"),
    [
        (lambda identity: identity.update(caches=["another"]), ["held-out data"]),
        (lambda identity: identity.update(eval_cache=identity["caches"][0]), ["held-out data"]),
        (lambda identity: identity["train"].update(combine="join", weights=[1, 3]), ["held-out data"]),
        (lambda identity: identity["loss"].update(temperature=2), ["temperature"]),
    ],
)
def test_scores_that_measure_different_things_are_never_ranked_together(edit, differs_in, sweep, tmp_path):
    edited(sweep, tmp_path / "a", lambda _: None)
    edited(sweep, tmp_path / "b", edit)
    assert [group.differs_in for group in cachepipe.runs(tmp_path, metric="forward_kl").groups] == [[], differs_in]


@pytest.mark.slow
def test_one_held_out_cache_joins_runs_on_different_data_and_fewer_tokens_part_them(train, cached, tmp_path):
    held_out = {"eval.manifest": str(cached(max_rows=4, eval_fraction=0))}
    train(tmp_path / "a", held_out, steps=1)
    train(tmp_path / "b", held_out, steps=1, manifest=cached(tail="bucket"))
    train(tmp_path / "c", held_out | {"eval.max_tokens": 1}, steps=1)
    train(tmp_path / "d", {"eval.max_tokens": 0}, steps=1)
    result = cachepipe.runs(tmp_path)
    assert list(map(sorted, names(result))) == [["a", "b"], ["c"], ["d"]]
    assert result.groups[-1].metric is result.groups[-1].runs[0].rank is None
    assert "without a held-out evaluation" in run("runs", tmp_path, json=False, html=tmp_path / "runs.html").out


def test_runs_are_ranked_by_their_answers_to_the_same_prompts(train, cached, tmp_path):
    rows = [{"prompt": word, "completion": "ok", "gold": "ok"} for word in tiny.WORDS]
    cache = cached(data=tiny.write_rows(tmp_path / "train.jsonl", rows[3:]), eval_fraction=0)

    def judged(name, prompts, best, **flags):
        data = tiny.write_rows(tmp_path / f"{name}.jsonl", prompts)
        answers = {"data": data, "gold_field": "gold", "max_new_tokens": 3} | ({"best": best} if best else {})
        result = train(tmp_path / name, {"answers": answers}, manifest=cache, eval_every=0, **flags)
        return result["eval_after"]["answers"]["accuracy"]

    wrong = judged("kl", rows[:3], None, steps=1)
    right = judged("text", rows[:3], "accuracy", steps=12, ce_weight=1, lr=0.02)
    judged("other", rows[:2], "accuracy", steps=1)
    for metric in (None, "answers.accuracy"):
        same, other = cachepipe.runs(tmp_path, metric=metric).groups
        assert [(each.name, each.score) for each in same.runs] == [("text", right), ("kl", wrong)] and right > wrong
        assert same.metric == other.metric == "answers.accuracy" and other.differs_in == ["held-out data"]
    # The default limit of a reply follows from the teacher's replies, so only the evaluation's line records it.
    log = shutil.copytree(tmp_path / "text", tmp_path / "wider") / "metrics.jsonl"
    log.write_text(log.read_text().replace('"max_new_tokens": 3', '"max_new_tokens": 6'))
    assert names(cachepipe.runs(tmp_path)) == [["text", "kl"], ["other"], ["wider"]]


def test_running_stopped_failed_and_damaged_runs(train, sweep, tmp_path, monkeypatch):
    seen = []

    def stop():
        seen.append(cachepipe.runs(tmp_path).groups[0].runs[0].status)
        os.kill(os.getpid(), signal.SIGTERM)

    def fail():
        raise CachepipeError("The disk is gone.")

    for name, action in (("stopped", stop), ("failed", fail)):
        with monkeypatch.context() as patch:
            before_step(patch, 2, action)
            train(tmp_path / name, lr=0.01, code=1)
    with (shutil.copytree(tmp_path / "stopped", tmp_path / "killed") / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "step": 3, "tokens": 999, "tokens_per_second": 9}\n{"kind": "ev')
    (shutil.copytree(sweep / "fast", tmp_path / "damaged") / "run.json").write_text("[]")
    result = cachepipe.runs(tmp_path)
    (group,) = result.groups
    assert seen == ["running"] and list(result.unreadable) == ["damaged"]
    found = {each.name: (each.status, each.steps) for each in group.runs}
    assert found == {"stopped": ("stopped", 2), "failed": ("failed", 1), "killed": ("failed", 3)}


def test_stored_runs_of_every_command_are_read_without_torch_and_leak_nothing(tmp_path):
    script = "import sys; from cachepipe.cli.main import main; main(standalone_mode=False); print(*sys.modules)"
    words = [sys.executable, "-c", script, "runs", STORED, "--json", "--html", tmp_path / "runs.html"]
    printed, modules = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    result, page = json.loads(printed), (tmp_path / "runs.html").read_text()
    assert "torch" not in modules.split() and not result["unreadable"]
    assert sum(len(group["runs"]) for group in result["groups"]) == len(list(STORED.rglob("run.json")))
    kinds = [{each["command"] for each in group["runs"]} for group in result["groups"] if group["metric"]]
    assert set(map(frozenset, kinds)) == {frozenset([name]) for name in ("train", "rounds", "draft")}
    assert all(group["higher_is_better"] == (group["metric"] == "accepted_length") for group in result["groups"])
    assert "swordfish" not in printed + page and "/tmp/" not in page


def test_the_page_draws_every_run_and_shows_no_folder_secret_or_markup(sweep, tmp_path):
    folder = shutil.copytree(sweep, tmp_path / "private" / "sweep")
    (folder / "slow").rename(folder / "<b>\x1b[31m")
    for number, recipe in enumerate(folder.glob("*/recipe.toml")):
        teacher = f'[teacher]\nmodel = "/private/t{number}"\nsystem_prompt = "swordfish {number}"\n'
        teacher += f'tokenizer = "https://me:swordfish@example.com/{number}?key=swordfish"\n'
        recipe.write_text(recipe.read_text() + teacher)
    text = run("runs", folder, html=tmp_path / "runs.html", json=False).out
    page = (tmp_path / "runs.html").read_text()
    assert page.count("<polyline") == 2 * len(RATES) and ".../t1" in page and "teacher.system_prompt" in page
    assert not any(word in page for word in ("swordfish", "private", "<b>", "\x1b")) and "\x1b" not in text


def test_mistakes_are_named(sweep, tmp_path):
    assert "holds no run" in run("runs", tmp_path, code=2).err
    assert "not a folder" in run("runs", tmp_path / "missing", code=2).err
    assert "ends in .html" in run("runs", sweep, html=sweep / "fast/run.json", code=2).err
    assert "can be ranked by jsd" in run("runs", STORED / "11cb0c5/draft", metric="jsd", code=2).err

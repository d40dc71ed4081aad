"""`distill` and the demo, with tiny models."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import datasets
import pytest
import torch

import cachepipe
from cachepipe.api import demo
from cachepipe.config.recipe import load_recipe
from cachepipe.models.loading import ModelSource
from tests import tiny
from tests.commands import metrics, run, weights
from tests.http_server import serving

LABELS = ["cache", "token"]
BRIEF = {"log.example_tokens": 0, "answers.max_new_tokens": 8, "distill.timing": False}


@pytest.fixture
def job(saved, tmp_path):
    rows = [{"question": f"{word} {n}", "label": LABELS[n % 2]} for word in tiny.WORDS for n in range(2)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    flags = {"teacher": saved(), "student": saved(seed=1), "data": data, "prompt_field": "question"}
    return flags | {"out": tmp_path / "job", "choices": ",".join(LABELS), "steps": 2, "set": BRIEF}


def plain_answers(folder, prompts):
    model, tokenizer = tiny.load(Path(folder)).float(), tiny.tokenizer()
    for prompt in prompts:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        reply = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=8, do_sample=False)
        yield tokenizer.decode(reply[0, len(ids["input_ids"]) :], skip_special_tokens=True)


@pytest.mark.slow
def test_the_student_learns_the_task_and_plain_transformers_gives_the_reported_figures(job, tmp_path, monkeypatch):
    load, loaded, most = ModelSource.load, weakref.WeakSet(), []

    def noting(self, *args, **kwargs):
        most.append({each.name_or_path for each in loaded} | {self.name})
        loaded.add(model := load(self, *args, **kwargs))
        return model

    monkeypatch.setattr(ModelSource, "load", noting)
    (task := tmp_path / "task.txt").write_text("A secret instruction.")
    rows = [{"question": f"{word}?", "label": LABELS[n % 2]} for n, word in enumerate(tiny.WORDS)]
    job |= {"test": tiny.write_rows(tmp_path / "test.jsonl", rows), "gold_field": "label", "system_prompt": task}
    job |= {"steps": 40, "lr": 0.01, "set": BRIEF | {"distill.timing": True, "eval.every": 0}}
    gc.collect()
    made = run("distill", **job)
    assert not any(str(job["teacher"]) in names and len(names) > 1 for names in most)

    own = list(plain_answers(made["model"], [row["question"] for row in rows]))
    lines = map(json.loads, (tmp_path / "job/test-replies.jsonl").read_text().splitlines())
    of_teacher, gold = [line["messages"][-1]["content"] for line in lines], [row["label"] for row in rows]
    for name, pair in {
        "accuracy": (own, gold),
        "agreement": (own, of_teacher),
        "teacher_accuracy": (of_teacher, gold),
    }.items():
        assert made["answers"][name] == pytest.approx(sum(map(str.__eq__, *pair)) / 12)
    assert made["answers_before"]["agreement"] == 0 and made["answers"]["agreement"] > 0.4
    assert [each["reads_context"] for each in made["speed"]["models"]] == [True, False]
    page, card = Path(made["report"]).read_text(), Path(made["model"], "README.md").read_text()
    assert "the untrained student" in page and "seconds per reply" in page and "secret" not in page + card
    loads = len(most)
    assert run("distill", **job).out == made.out and len(most) == loads


def test_a_dry_run_writes_nothing_and_mistakes_are_refused_before_the_teacher_runs(job, saved, tmp_path):
    planned = run("distill", dry_run=True, layers=1, **job | {"student": saved(swap=("a", "b"))})
    assert planned["steps"] == ["sample", "cache", "retokenize", "prune", "train", "export", "eval"]
    assert planned["rows"] == 24 and planned["student_parameters"] == tiny.model().num_parameters()
    shouted = tiny.write_rows(
        tmp_path / "up.jsonl", [{"question": f"{w.upper()}  {n} "} for w in tiny.WORDS for n in "01"]
    )
    mistakes = [
        ({"test": shouted}, "Most prompts"),
        ({"test": tiny.write_rows(tmp_path / "train.jsonl", [{"question": "a", "split": "train"}])}, "split is empty"),
        ({"gold_field": "lable"}, "lable"),
        ({"eval_fraction": 0}, "--test"),
        ({"layers": 9}, "--layers"),
        ({"test": tmp_path / "missing.jsonl"}, "missing.jsonl"),
        ({"scorer": "missing.py:score"}, "missing.py"),
        ({"keep_replies": True}, "sample.choices"),
        ({"student": tmp_path / "missing"}, "missing"),
        ({"eval_fraction": 1}, "nothing to train on"),
        ({"eval_fraction": 1e-6}, "--test"),
        ({"test": job["data"]}, "Most prompts"),
        ({"learn": "each"}, "--learn"),
        ({"set": {"loss.divergence": "reverse_kl"}}, "--exact"),
        ({"set": {"cache.exact": True}}, "cache.exact"),
        ({"set": {"answers.best": "accuracy"}}, "gold_field"),
        ({"set": {"eval.max_tokens": 0}}, "eval.max_tokens"),
        ({"teacher": None, "choices": None, "keep_replies": True, "ce_weight": 0.5}, "cross-entropy alone"),
    ]
    for flags, cause in mistakes:
        assert cause in run("distill", code=2, **job | flags).err
    assert not job["out"].exists()


def test_little_data_gets_more_epochs_and_smaller_steps_unless_they_are_set(job, tmp_path):
    run("distill", **job | {"steps": None, "max_rows": 8, "eval_fraction": 0.3})
    recipe = load_recipe(tmp_path / "job/run/recipe.toml")
    assert (recipe.train.epochs, recipe.train.batch_tokens, recipe.loss.ce_weight) == (5, 256, 0.5)


@pytest.mark.slow
def test_a_student_is_pruned_and_may_have_another_tokenizer(job, saved, tmp_path):
    (template := tmp_path / "teacher.jinja").write_text(
        tiny.TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}\n\n").replace("assistant\n", "assistant\n\n")
    )
    made = run("distill", layers=1, chat_template=template, **job | {"student": saved(seed=1, swap=("a", "b"))})
    assert load_recipe(tmp_path / "job/run/recipe.toml").data.chat_template is None  # it is judged with its own
    assert tiny.load(Path(made["model"])).config.num_hidden_layers == 1
    assert made["cache"].endswith("cache-student") and made["parameters"] < made["teacher_parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("has_teacher", [True, False])
def test_logs_keep_their_own_replies(has_teacher, saved, tmp_path):
    data = tiny.write_rows(tmp_path / "logs.jsonl", [{"prompt": word, "completion": "logged"} for word in tiny.WORDS])
    job = {"student": saved(seed=1), "data": data, "out": tmp_path / "job", "steps": 2, "eval_fraction": 0.3}
    made = run("distill", teacher=saved() if has_teacher else None, keep_replies=True, set=BRIEF, **job)
    assert made["learned_from"] == ("logits" if has_teacher else "text") and made["answers"]["agreement"] == 0
    assert all("logged" in tiny.tokenizer().decode(each.input_ids) for each in cachepipe.open_cache(made["cache"]))


@pytest.mark.slow
def test_other_judging_trains_nothing_and_gives_the_figures_of_a_new_job(job, tmp_path):
    (scorer := tmp_path / "checks.py").write_text("def score(reply, example):\n    return 0.25\n")
    left_out, learned = f"{tiny.WORDS[0]} 0", f"{tiny.WORDS[1]} 0"
    rows = [{"question": word, "decoded": "cache", "other": "token"} for word in (left_out, *tiny.WORDS[:3])]
    test = tiny.write_rows(tmp_path / "test.jsonl", rows[:3])
    job |= {"scorer": f"{scorer}:score", "test": test, "gold_field": "decoded", "eval_fraction": 0, "layers": 1}
    made = run("distill", **job)
    assert made["answers"]["score"] == 0.25 and made["answers"]["teacher_accuracy"] is not None
    kept = [tmp_path / "job" / name for name in ("run/metrics.jsonl", "replies.jsonl", "test-replies.jsonl")]
    times = [path.stat().st_mtime_ns for path in kept]

    scorer.write_text("def score(reply, example):\n    return len(reply)\n")
    assert run("distill", **job)["answers"]["score"] != 0.25
    job |= {"gold_field": "other", "answer_pattern": r"\w+", "test": tiny.write_rows(test, rows)}
    again, new = run("distill", **job), run("distill", **job | {"out": tmp_path / "new"})
    assert again["answers"]["prompts"] == 4
    for name in ("answers", "answers_before"):
        assert {**again[name], "sources": 0, "disagreements": 0} == {**new[name], "sources": 0, "disagreements": 0}

    leaky = tiny.write_rows(tmp_path / "leaky.jsonl", [*rows, {"question": f" {learned.upper()}", "other": "token"}])
    assert "1 of the 5 prompts" in run("distill", code=2, **job | {"test": leaky}).err
    assert "optimizer.lr" in run("distill", code=2, lr=0.5, **job).err
    assert "answers.best" in run("distill", code=2, **job | {"set": BRIEF | {"answers.best": "accuracy"}}).err
    assert times == [path.stat().st_mtime_ns for path in kept]


@pytest.mark.slow
def test_a_base_student_takes_the_teachers_template_and_logs_are_judged_against_the_teacher(job, tmp_path):
    (student := shutil.copytree(job["student"], tmp_path / "base")).joinpath("chat_template.jinja").unlink()
    data = tiny.write_rows(tmp_path / "logs.jsonl", [{"question": word, "completion": "logged"} for word in tiny.WORDS])
    job |= {"student": student, "data": data, "choices": None, "keep_replies": True, "max_length": 48}
    made = run("distill", test=tiny.write_rows(tmp_path / "test.jsonl", [{"question": "new"}]), **job)
    assert made["answers"]["agreement"] is not None and made["answers"]["prompts"] == 1
    again = run("distill", test=tmp_path / "test.jsonl", answer_pattern="(?s).+", **job)
    assert again["answers_before"]["disagreements"] == made["answers_before"]["disagreements"]
    assert run("distill", **job)["answers"]["sources"] == ["logs.jsonl"]


@pytest.mark.slow
def test_a_chat_endpoint_teaches_by_its_text_and_the_page_says_so(job):
    def answer(route, body, _):
        reply = {"message": {"role": "assistant", "content": "token"}, "finish_reason": "stop", "index": 0}
        return 200, {}, {"choices": [reply]} if body else {"data": [{"id": "remote", "owned_by": "someone"}]}

    with serving(answer) as url:
        made = run("distill", server=url, **job | {"teacher": "remote", "set": BRIEF | {"distill.timing": True}})
    assert made["learned_from"] == "text" and len(made["speed"]["models"]) == 1
    assert "text alone" in Path(made["report"]).read_text()


@pytest.mark.slow
def test_the_demo_leaves_an_older_demos_work_alone(saved, tmp_path, monkeypatch):
    sizes = {"EXAMPLES": 1, "TRAINING_PROMPTS": 8, "TEST_PROMPTS": 4}
    for name, value in (sizes | {"TEACHER": str(saved()), "STUDENT": str(saved(seed=1))}).items():
        monkeypatch.setattr(demo, name, value)
    older = [tmp_path / name for name in ("cache/plan.json", "run/run.json", "pruned/config.json", "cache.html")]
    for path in older:
        path.parent.mkdir(exist_ok=True)
        path.write_text("older")
    ran = run("demo", out=tmp_path)
    assert ran["answers"]["prompts"] == 4 and all(Path(ran[key]).exists() for key in ("model", "report"))
    again = run("demo", out=tmp_path, json=False)
    assert "the untrained student" in again.out and "topics is already done" in again.err
    assert [path.read_text() for path in older] == ["older"] * 4


@pytest.mark.slow
def test_datasets_last_through_every_step_and_rows_marked_train_are_not_judged(job, tmp_path):
    rows = [json.loads(line) for line in job["data"].read_text().splitlines()]
    rows = [row | {"split": "test" if n % 6 == 5 else "train"} for n, row in enumerate(rows)]
    job |= {"data": datasets.Dataset.from_list(rows), "test": datasets.Dataset.from_list(rows), "gold_field": "label"}
    settings = job.pop("set") | {"distill.timing": True, "answers.prompts": 3, "storage.local_dir": tmp_path / "local"}
    made = cachepipe.distill(**job, settings=settings)
    lines = [json.loads(line) for line in (tmp_path / "job/test-replies.jsonl").read_text().splitlines()]
    assert [line["messages"][0]["content"] for line in lines] == [row["question"] for row in rows[5:18:6]]
    right = sum(line["messages"][1]["content"] == "token" for line in lines)
    assert made.answers.prompts == 3 and made.answers.teacher_accuracy == pytest.approx(right / 3) and made.speed
    again = cachepipe.evaluate(
        generate=True, student=made.model, data=job["test"], prompt_field="question", max_new_tokens=2
    )
    assert again.answers.prompts == 4 and not list(tmp_path.rglob("*.dataset.jsonl"))


def test_an_export_in_fp32_is_judged_in_fp32(job, monkeypatch):
    from cachepipe.api import distill

    dtypes = []

    def noting(**keywords):
        dtypes.append(keywords["settings"]["student.dtype"])
        return cachepipe.evaluate(**keywords)

    monkeypatch.setattr(distill, "evaluate", noting)
    made = run("distill", **job | {"steps": 1, "set": BRIEF | {"student.dtype": "bf16", "export.dtype": "fp32"}})
    assert dtypes == ["fp32"] and "in bf16, before" in Path(made["model"], "README.md").read_text()
    assert "so the figures are rough" in Path(made["report"]).read_text()


@pytest.mark.slow
def test_on_policy_rounds_continue_the_student_and_never_learn_the_test(job, tmp_path):
    assert "without --choices" in run("distill", on_policy=1, code=2, **job).err
    test = tiny.write_rows(tmp_path / "test.jsonl", [{"question": "The  0"}, {"question": "new"}])
    (task := tmp_path / "task.txt").write_text("A secret instruction.")
    job |= {"choices": None, "max_new_tokens": 3, "on_policy": 2, "test": test, "system_prompt": task, "lr": 0.01}
    job["set"] = BRIEF | {"student.frozen": "embed_tokens"}
    made, last = run("distill", **job), job["out"] / "on-policy-2"
    name = "model.embed_tokens.weight"
    assert torch.equal(weights(last / "run")[name], tiny.load(job["student"]).state_dict()[name])
    assert "before this run" in (job["out"] / "model/README.md").read_text()
    assert (made["on_policy"], made["run"]) == (2, str(last / "run"))
    assert load_recipe(last / "run/recipe.toml").student.model == str(job["out"] / "on-policy-1/run/final")
    assert metrics(last / "run")[0]["policy_gap"] < 2e-3
    assert "cross_entropy" not in metrics(last / "run")[0]
    assert all(document.teacher_view and document.policy for document in cachepipe.open_cache(last / "cache"))
    assert (last / "run/judged-prompts.json").read_text() == (job["out"] / "run/judged-prompts.json").read_text()
    assert "2 rounds of training on its own replies" in Path(made["report"]).read_text()
    assert run("distill", **job).out == made.out

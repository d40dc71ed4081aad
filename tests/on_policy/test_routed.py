"""`[[teachers]]`: each source has its own teacher, in `cache` and in `rounds`."""

import gc
import json
import random
import weakref

import pytest
import torch

import cachepipe
from cachepipe.config.recipe import load_recipe
from cachepipe.producers.teacher.transformers_teacher import TransformersTeacher
from tests import tiny
from tests.commands import contents, metrics, run, weights

SKILLS = {"letters": dict(zip("abcdef", "ABCDEF", strict=True)), "digits": dict(zip("123456", "234567", strict=True))}


def recipe_of(path, teachers, shared=""):
    tables = (
        "\n".join(["[[teachers]]", *(f"{k} = {json.dumps(v, default=str)}" for k, v in each.items())])
        for each in teachers
    )
    path.write_text("\n".join([shared, *tables]))
    return path


@pytest.fixture
def job(saved, tmp_path):
    files = [
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.rows(10, seed)) for seed, name in enumerate(("math", "code"))
    ]
    teachers = [
        {"model": saved(), "source": "math.jsonl"},
        {"model": saved(seed=2), "source": "code*", "system_prompt": "Secret."},
    ]
    return {"recipe": recipe_of(tmp_path / "recipe.toml", teachers), "data": files, "eval_fraction": 0.4}


def test_each_teacher_writes_the_cache_that_it_would_alone_and_one_is_loaded_at_a_time(
    job, saved, tmp_path, monkeypatch
):
    loaded, load = [], TransformersTeacher.load

    def noting(self, *arguments):
        assert not any(each() for each in loaded)
        loaded.append(weakref.ref((scorer := load(self, *arguments)).backbone.model))
        return scorer

    monkeypatch.setattr(TransformersTeacher, "load", noting)
    made = run("cache", out=tmp_path / "both", **job)
    assert (len(loaded), made["documents"], made["rows"], made["dropped"]) == (2, 20, 20, {})
    assert "dropped" not in made.err
    assert run("cache", out=tmp_path / "both", **job).out == made.out
    assert len(loaded) == 2
    monkeypatch.undo()
    gc.collect()

    alone = {
        "math": {"teacher": saved()},
        "code": {"teacher": saved(seed=2), "set": {"teacher.system_prompt": "Secret."}},
    }
    for (name, flags), file in zip(alone.items(), job["data"], strict=True):
        run("cache", data=file, eval_fraction=0.4, out=tmp_path / name, **flags)
        assert contents(made["teachers"][name]["location"]) == contents(tmp_path / name)
    assert run("cache", out=tmp_path / "other", dry_run=True, **job)["tokens"] == made["tokens"]
    assert run("cache", out=tmp_path / "again", reuse=tmp_path / "both/math", **job)["reused_documents"] == 20
    assert "both/math" in run("inspect", tmp_path / "both", code=2).err
    assert "teachers.json" in run("cache", teacher=saved(), data=job["data"], out=tmp_path / "both", code=2).err
    assert "single teacher" in run("cache", out=tmp_path / "math", code=2, **job).err
    recipe_of(job["recipe"], [{"model": saved(), "source": "*", "name": "all"}])
    assert "begun with the teacher code" in run("cache", out=tmp_path / "both", code=2, **job).err


@pytest.mark.parametrize("command", ["cache", "rounds"])
@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["math.jsonl"], "code.jsonl:1 has no teacher"),
        (["math.jsonl", ["code.jsonl", "m*"]], "math.jsonl:1 has two teachers, math and code"),
        (["math.jsonl", "code.jsonl", "law.jsonl"], "No row is from law.jsonl"),
        (["math.jsonl", "math.csv"], "two are called math"),
    ],
)
def test_a_source_needs_exactly_one_teacher(job, saved, tmp_path, command, sources, message):
    recipe_of(job["recipe"], [{"model": saved(), "source": source} for source in sources])
    student = {"student": saved()} if command == "rounds" else {}
    assert message in run(command, out=tmp_path / "out", code=2, **job, **student).err
    assert not (tmp_path / "out").exists()


def test_a_sampled_file_whose_name_suggests_another_teacher_is_refused(job, saved, tmp_path):
    run("sample", student=saved(), data=job["data"], max_new_tokens=1, out=tmp_path / "code-2.jsonl")
    refused = run("cache", out=tmp_path / "out", code=2, **job | {"data": tmp_path / "code-2.jsonl"})
    assert "which answers math.jsonl:1, has two teachers" in refused.err


def test_teachers_take_their_defaults_from_the_teacher_table(tmp_path):
    own = [
        {"model": "a", "source": "x", "dtype": "fp32", "system_prompt_file": "f"},
        {"model": "b", "source": "y", "name": "z"},
    ]
    recipe = load_recipe(recipe_of(tmp_path / "recipe.toml", own, '[teacher]\ndtype = "bf16"\nsystem_prompt = "p"'))
    found = {name: (each.teacher.dtype, each.teacher.system_prompt) for name, each in recipe.by_teacher().items()}
    assert found == {"x": ("fp32", None), "z": ("bf16", "p")}
    assert (
        "both a --teacher" in run("cache", recipe=tmp_path / "recipe.toml", teacher="c", out=tmp_path / "c", code=2).err
    )


def test_settings_that_no_teacher_uses_are_named_and_no_token_is_recorded(job, saved, tmp_path):
    recipe_of(job["recipe"], [{"model": saved(), "source": "*", "name": "a", "served_name": "b", "dtype": "fp32"}])
    warned = run(
        "cache", out=tmp_path / "c", dry_run=True, gpus=1, set={"teacher.requests": 3, "teacher.dtype": "bf16"}, **job
    ).err
    assert all(
        f"{key} has no effect" in warned
        for key in ("served_name of the teacher a", "teacher.requests", "teacher.dtype")
    )
    assert "secret" not in run("rounds", set={"rounds.vllm.hf_token": "secret"}, code=2, **job).err


def test_a_routed_run_resumes_exactly_and_keeps_its_teachers_prompts_private(job, saved, tmp_path):
    job |= {
        "student": saved(seed=1),
        "prompts": 4,
        "max_new_tokens": 3,
        "set": {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0},
    }
    run("rounds", rounds=2, out=tmp_path / "runs/whole", **job)
    run("rounds", rounds=1, out=tmp_path / "runs/parts", **job)
    resumed = run("rounds", recipe=tmp_path / "runs/parts/recipe.toml", rounds=2, data=job["data"])
    torch.testing.assert_close(weights(tmp_path / "runs/parts"), weights(tmp_path / "runs/whole"), rtol=0, atol=0)
    assert [each["location"] for each in resumed["eval_after"]["caches"]] == ["math", "code"]
    assert sum(each["share"] for each in resumed["caches"]) == pytest.approx(1)
    run("export", tmp_path / "runs/parts", out=tmp_path / "model")
    shown = [
        run("runs", tmp_path / "runs").out,
        *((tmp_path / name).read_text() for name in ("runs/parts/report.html", "model/README.md")),
    ]
    assert not any("Secret" in text for text in shown)
    recipe_of(job["recipe"], [{"model": saved(), "source": "math.jsonl"}, {"model": saved(seed=3), "source": "code*"}])
    assert "teachers.code" in run("rounds", rounds=3, out=tmp_path / "runs/parts", code=2, **job).err


def chats(pairs):
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
    return tiny.tokenizer().apply_chat_template(turns, return_tensors="pt")["input_ids"][:, :-1]


def taught(model, known, steps):
    """Teach the `known` skill, and to answer the prompts of any other at random."""
    rng, optimizer = random.Random(0), torch.optim.Adam(model.parameters(), 5e-3)
    answers = [answer for skill in SKILLS.values() for answer in skill.values()]
    for _ in range(steps):
        ids = chats(
            (a, b if name == known else rng.choice(answers)) for name, skill in SKILLS.items() for a, b in skill.items()
        )
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - 2, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="module")
def specialists(tmp_path_factory):
    """A folder with a student that guesses, and for each skill a teacher and a file of prompts."""
    folder = tmp_path_factory.mktemp("specialists")
    for name in ("student", *SKILLS):
        taught(tiny.model(), name, 20 if name == "student" else 80).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    for name, skill in SKILLS.items():
        tiny.write_rows(folder / f"{name}.jsonl", [{"prompt": prompt} for prompt in skill] * 16)
    recipe_of(folder / "recipe.toml", [{"model": folder / name, "source": f"{name}.jsonl"} for name in SKILLS])
    return folder


@torch.no_grad()
def assert_has_both_skills(student, specialists):
    for name, skill in SKILLS.items():
        ids = chats(skill.items())
        own, *teachers = (
            tiny.load(each)(ids).logits[:, -3].log_softmax(1) for each in (student, *(specialists / n for n in SKILLS))
        )
        distances = dict(zip(SKILLS, (tiny.divergence(each, own) for each in teachers), strict=True))
        assert torch.equal(own.argmax(1), ids[:, -2])
        assert distances[name] < 0.2 * max(distances.values())


@pytest.mark.slow
def test_rounds_with_two_specialists_give_a_student_with_both_skills(specialists, tmp_path):
    flags = {
        "recipe": specialists / "recipe.toml",
        "data": [specialists / f"{name}.jsonl" for name in SKILLS],
        "eval_fraction": 0,
    }
    run(
        "rounds",
        student=specialists / "student",
        rounds=70,
        prompts=16,
        max_new_tokens=2,
        lr=8e-3,
        out=tmp_path,
        **flags,
    )
    assert_has_both_skills(tmp_path / "final", specialists)


@pytest.mark.slow
def test_offline_rounds_with_two_specialists_give_a_student_with_both_skills(specialists, tmp_path):
    student, data = specialists / "student", [specialists / f"{name}.jsonl" for name in SKILLS]
    for number, loss in enumerate(("forward_kl", "reverse_kl")):  # reverse KL is slow to raise an unlikely answer
        replies = cachepipe.sample(
            student=student, data=data, max_new_tokens=2, seed=number, out=tmp_path / f"{number}.jsonl"
        )
        cache = cachepipe.build_cache(
            recipe=specialists / "recipe.toml", data=replies, eval_fraction=0, out=tmp_path / f"cache-{number}"
        )
        student = cachepipe.train(
            manifest=cache,
            student=student,
            loss=loss,
            lr=4e-3,
            batch_tokens=400,
            epochs=5 - 3 * number,
            out=tmp_path / f"run-{number}",
        )
    assert [each.location for each in student.caches] == [f"{cache.location}/{name}" for name in SKILLS]
    assert metrics(tmp_path / "run-1")[0]["policy_gap"] < 2e-3
    assert_has_both_skills(tmp_path / "run-1/final", specialists)

"""Context for the teacher alone, against a dense pass on the longer text."""

import json
import random

import numpy as np
import pytest
import torch

import cachepipe
from cachepipe.cache.format import codec
from cachepipe.cache.format.records import Identity
from cachepipe.cache.format.token_cells import TokenCell
from tests import tiny
from tests.commands import contents, metrics, run

PROMPT = {"teacher.system_prompt": "Be brief."}
BOTH = PROMPT | {"data.teacher_context_field": "hint"}
EXACT = {"cache.exact_dtype": "fp32"}


def turns(*texts, system=None):
    chat = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + chat


def chat_ids(messages):
    return tiny.tokenizer().apply_chat_template(messages)["input_ids"]


@pytest.fixture
def build(saved, tmp_path):
    def build(rows, settings, name="cache", teacher=None, **flags):
        data = tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
        return run("cache", teacher=teacher or saved(), data=data, out=tmp_path / name, set=settings, **flags)

    return build


@torch.no_grad()
def assert_scored_on(document, longer, model):
    """The document's targets are the model's, on a text that ends as the document does."""
    assert document.teacher_view.input_ids.tolist() == longer[: len(document.teacher_view.input_ids)]
    first, cut = int(document.loss_mask.nonzero()[0]), len(longer) - len(document.teacher_view.input_ids)
    count = int(document.loss_mask.nonzero()[-1]) + 1 - first
    probs = model(torch.tensor([longer[: len(longer) - cut]])).logits[0, -count - 1 : -1].softmax(1)
    torch.testing.assert_close(
        document.targets.dense(), probs[document.loss_mask[first : first + count]], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_student_gets_its_own_tokens_with_targets_from_the_longer_text(kind, build, saved, tmp_path):
    rows = [
        {"messages": turns("Why?", "So."), "hint": "It rains."},
        {"messages": turns("One?", "Yes.", "Two?", "No.", system="Count."), "hint": 42},
        {"prompt": "How?", "completion": "Thus."},
        {"text": "Plain words.", "Hint": "A title"},
    ]
    longer = [
        chat_ids(turns("Why?", "So.", system="Be brief.\n\nIt rains.")),
        chat_ids(turns("One?", "Yes.", "Two?", "No.", system="Be brief.\n\nCount.\n\n42")),
        chat_ids(turns("How?", "Thus.", system="Be brief.")),
        tiny.tokenizer()("Be brief.\n\nA title\n\nPlain words.")["input_ids"],
    ]
    assert build(rows, BOTH | EXACT, teacher=saved(kind), exact=True)["altered"] == {"no_teacher_context": 1}
    build(rows, {}, "plain", tokens_only=True)
    assert [each[1:4] for each in contents(tmp_path / "cache")] == [each[1:4] for each in contents(tmp_path / "plain")]
    for document, ids in zip(cachepipe.open_cache(tmp_path / "cache"), longer, strict=True):
        assert_scored_on(document, ids, tiny.model(kind))


def test_each_turn_gets_its_own_view(build, tmp_path):
    texts = ["One?", "Yes.", "Two?", "Yes.", "Three?", "No."]
    build([{"messages": turns(*texts)}], PROMPT | EXACT, exact=True, learn="each")
    for document, stop in zip(cachepipe.open_cache(tmp_path / "cache"), (2, 4, 6), strict=True):
        assert_scored_on(document, chat_ids(turns(*texts[:stop], system="Be brief.")), tiny.model())


def test_a_template_without_a_system_role_shows_it_in_the_first_question(build, tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    (template := tmp_path / "template.jinja").write_text(refusal + tiny.TEMPLATE)
    build([{"messages": turns("Why?", "So.")}], PROMPT | EXACT, exact=True, chat_template=template)
    assert_scored_on(
        cachepipe.open_cache(tmp_path / "cache")[0], chat_ids(turns("Be brief.\n\nWhy?", "So.")), tiny.model()
    )


def test_what_does_not_fit_the_teacher_is_cut_or_dropped_and_counted_and_no_text_is_lost(build, saved, tmp_path):
    rows = [{"messages": turns("Why?", "b" * 300), "hint": "a" * size} for size in (300, 600)]
    ran = build([*rows, {"text": "c" * 900, "hint": "a" * 100}], BOTH | EXACT, teacher=saved("gpt2"), exact=True)
    assert ran["dropped"] == {"teacher_context_too_long": 1}
    assert ran["altered"] == {"cut_for_teacher_context": 1, "windowed": 1}
    chat, *windows = cachepipe.open_cache(tmp_path / "cache")
    assert len(chat.teacher_view.input_ids) == 512 and sum(int(each.loss_mask.sum()) for each in windows) == 899
    assert_scored_on(chat, chat_ids(turns("Why?", "b" * 300, system="Be brief.\n\n" + "a" * 300)), tiny.model("gpt2"))


def test_a_field_that_a_shape_would_read_is_hidden_from_the_student(build, tmp_path):
    build([{"messages": turns("Why?", "So."), "system": "Secret."}], {"data.teacher_context_field": "system"})
    (document,) = cachepipe.open_cache(tmp_path / "cache")
    assert document.input_ids.tolist() == chat_ids(turns("Why?", "So."))
    assert "Secret." in run("inspect", tmp_path / "cache", show=0)["document"]["teacher_text"]


@pytest.mark.parametrize("skip_first", [0, 30])
def test_like_eval_and_train_use_what_the_cache_kept(skip_first, build, saved, tmp_path):
    rows = [row | {"hint": f"hint {number}" if number % 3 else None} for number, row in enumerate(tiny.rows(12))]
    settings = {"data.teacher_context_field": "hint"}
    build(rows, settings, "tokens", tokens_only=True)
    build(rows, settings | EXACT, exact=True)
    run("cache", teacher=saved(), like=tmp_path / "tokens", out=tmp_path / "like", exact=True, set=EXACT)
    assert [each[1:] for each in contents(tmp_path / "like")] == [each[1:] for each in contents(tmp_path / "cache")]
    job = {"manifest": tmp_path / "cache", "student": saved(), "set": {"loss.skip_first": skip_first}}
    dense = run("eval", teacher=saved(), split="all", **job)
    assert (
        dense["forward_kl"] == pytest.approx(dense["from_cache"]["forward_kl"], rel=1e-4) and dense["forward_kl"] > 0.1
    )
    run("train", out=tmp_path / "run", steps=1, **job)
    assert run("inspect", tmp_path / "cache")["teacher_context"]


def test_the_teacher_writes_with_its_context_and_a_cache_scores_the_same_ids_with_it(saved, tmp_path):
    data = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "Why?", "hint": "It rains."}, {"text": "Once", "hint": "A tale"}]
    )
    answers, job = tmp_path / "answers.jsonl", {"teacher": saved(), "set": BOTH}
    run("sample", data=data, out=answers, temperature=0, max_new_tokens=8, **job)
    run("cache", data=answers, out=tmp_path / "cache", **job)
    for line, document in zip(answers.read_text().splitlines(), cachepipe.open_cache(tmp_path / "cache"), strict=True):
        assert document.input_ids.tolist() == json.loads(line)["input_ids"]
        assert "Be brief" not in tiny.tokenizer().decode(document.input_ids)
        assert torch.equal(document.targets.ids[:, 0].long(), document.input_ids[document.loss_mask])


def test_replies_that_are_cached_otherwise_than_they_were_written_are_noticed(build, saved, tmp_path):
    data, answers = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Why?"}]), tmp_path / "answers.jsonl"
    run("sample", teacher=saved(), data=data, out=answers, temperature=0, max_new_tokens=8, set=PROMPT)
    line = json.loads(answers.read_text())
    assert build([line], PROMPT, "same")["altered"] == {"unfinished_reply": 1}
    without = build([line], {}, "without")
    assert (
        without["altered"]["written_with_context"] == 1 and "context that the teacher does not get now" in without.err
    )
    edited = build([line | {"decoded": "Other words."}], PROMPT, "edited", code=2)
    assert "ids_are_other_text" in edited.err and "remove their `input_ids`" in edited.err
    (template := tmp_path / "template.jinja").write_text("Think. " + tiny.TEMPLATE)
    assert "do not give the prompt" in build([line], PROMPT, chat_template=template, code=2).err


def test_a_list_of_passages_is_joined(build, tmp_path):
    build([{"messages": turns("Why?", "So."), "hint": ["One.", "Two."]}], BOTH | EXACT, exact=True)
    longer = chat_ids(turns("Why?", "So.", system="Be brief.\n\nOne.\n\nTwo."))
    assert_scored_on(cachepipe.open_cache(tmp_path / "cache")[0], longer, tiny.model())


def test_a_model_has_something_to_learn_from_itself_only_with_context(saved, data, tmp_path):
    job = {"teacher": saved(), "student": saved(), "data": data, "rounds": 1, "prompts": 4, "max_new_tokens": 4}
    for name, settings in {"plain": {}, "told": PROMPT}.items():
        run("rounds", out=tmp_path / name, set=settings | EXACT, **job)
    assert metrics(tmp_path / "plain")[0]["loss"] < 1e-5 and metrics(tmp_path / "told")[0]["loss"] > 0.1
    assert "teacher_system_prompt" in run("rounds", out=tmp_path / "told", set=EXACT, code=2, **job).err


@pytest.mark.parametrize(
    ("row", "settings", "flags", "words"),
    [
        ({"text": "Some words."}, BOTH, {}, "no row has the field 'hint'"),
        ({"text": "Some words.", "hint": {"a": 1}}, BOTH, {}, "cache.jsonl:1: `hint` must be text"),
        ({"input_ids": [5, 6], "loss_mask": [0, 1]}, PROMPT, {}, "has only token ids"),
        ({"text": "Some words."}, PROMPT, {"hidden": "final"}, "--hidden stores a state"),
        ({"text": "Some words."}, PROMPT, {"learn": "everything"}, "would learn the teacher's context"),
    ],
)
def test_context_that_has_no_place_is_refused(row, settings, flags, words, build):
    assert words in build([row], settings, code=2, **flags).err


def test_a_cache_does_not_resume_with_another_prompt(build):
    build(tiny.rows(2), PROMPT)
    assert "teacher_system_prompt.sha256 was" in build(tiny.rows(2), {"teacher.system_prompt": "No."}, code=2).err


@pytest.mark.parametrize("seed", range(20))
def test_the_codec_returns_both_frames_and_refuses_a_cut_one(seed):
    rng = random.Random(seed)
    length = rng.choice([0, 2, 50, 700])
    input_ids = np.array([rng.randrange(200_000) for _ in range(length)])
    loss_mask = np.array([index > 0 and rng.random() < 0.5 for index in range(length)])
    own = rng.randbytes(rng.randint(1, 40))
    view = codec.encode_tokens([input_ids], [loss_mask])[0] if length else b""
    identity = Identity.model_construct().storing(context=True, policies=bool(seed % 2))
    cell = TokenCell(own, view, length, rng.randbytes(rng.choice([0, 9, 30])) if seed % 2 else b"")
    data, frame = cell.join(identity), cell.view
    assert TokenCell.split(data, identity) == cell
    if length:
        assert [each.tolist() for each in codec.decode_tokens([frame], [length])] == [
            input_ids.tolist(),
            loss_mask.tolist(),
        ]
    with pytest.raises(ValueError):
        _, frame, found_length, _ = TokenCell.split(data[: rng.randrange(len(data))], identity)
        codec.decode_tokens([frame], [found_length])


@pytest.mark.slow
def test_the_prompt_is_in_nothing_that_is_made_for_sharing(saved, data, tmp_path):
    secret, shared = {"teacher.system_prompt": "One line,\nand a Hush\u2028Hush."}, tmp_path / "shared"
    run("cache", teacher=saved(), data=data, out=shared / "cache", publish=shared / "manifests", set=secret)
    run("cache", teacher=saved(seed=1), like=shared / "cache", out=shared / "like", set=secret)
    run("train", manifest=shared / "cache", student=saved(), steps=1, out=shared / "run")
    job = {"teacher": saved(), "student": saved(), "data": data, "rounds": 1, "prompts": 4, "max_new_tokens": 4}
    run("rounds", out=shared / "rounds", set=secret, **job)
    run("export", shared / "rounds", out=shared / "model")
    files = [path for path in shared.rglob("*") if path.is_file() and b"Hush" in path.read_bytes()]
    assert files == [shared / "rounds/recipe.toml"] and (shared / "rounds/report.html").exists()

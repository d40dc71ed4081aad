"""How long a sampled reply may be, what decides it, and what a student with another tokenizer learns from it."""

import json

import numpy as np
import pytest
import torch
from transformers import GenerationMixin

import cachepipe
from cachepipe.config.training import SampleSettings
from cachepipe.models.backbone import Backbone
from cachepipe.models.generation import generate
from cachepipe.sampling import sample as sampling
from tests import tiny
from tests.commands import metrics, run
from tests.producers.teacher.stand_ins import sglang
from tests.producers.teacher.test_servers import LONG_ROPE
from tests.training.runs import Crash, crash

TEACHERS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.thinking %}<muse>{{ m.thinking }}<say>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<use>{{ call.function.name }}<with>"
    "{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STUDENTS_TAGS = {"<muse>": "<think>", "<say>": "</think>", "<use>": "<call>", "<with>": "<args>"}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def interrupted(monkeypatch, **job):
    """Run `sample` until it has saved once."""
    original, calls = sampling.write_record, []
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(sampling, "write_record", lambda *args: crash() if calls else calls.append(original(*args)))
        run("sample", **job)


@pytest.mark.parametrize(
    ("sizes", "most_batches"),
    [({"kind": "llama"}, 1), ({"kind": "gpt2", "max_position_embeddings": 70}, 4), (LONG_ROPE, 7)],
    ids=["llama", "a table of positions", "longrope"],
)
def test_prompts_of_unequal_length_share_a_batch_and_fill_their_room(sizes, most_batches, monkeypatch):
    backbone = Backbone(tiny.model(**sizes), torch.device("cpu"))
    prompts, seeds = [np.arange(5, 5 + length) for length in (50, 61, 42, 53)], [(0, index) for index in range(4)]

    def replies(**settings):
        options = {"max_length": 70, "eos_ids": (), "vocab_size": tiny.VOCAB}
        return [each.ids.tolist() for each in generate(backbone, prompts, seeds, SampleSettings(**settings), **options)]

    alone, own, batches = replies(batch_size=1), GenerationMixin.generate, []
    monkeypatch.setattr(
        GenerationMixin, "generate", lambda model, **given: batches.append(given["input_ids"]) or own(model, **given)
    )
    assert replies() == alone and list(map(len, alone)) == [20, 9, 28, 17]
    assert len(batches[0]) == 4 and len(batches) <= most_batches


@pytest.fixture
def endless(tmp_path):
    """A model that never writes its end token."""
    model = tiny.model("phi")
    model.lm_head.bias.data[:3] = -100
    model.save_pretrained(tmp_path / "endless")
    tiny.tokenizer().save_pretrained(tmp_path / "endless")
    return tmp_path / "endless"


@pytest.mark.slow
def test_a_reply_may_fill_max_length_and_is_reported_if_that_cuts_it(endless, tmp_path):
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Why?"}, {"text": "Ab"}]), tmp_path / "out.jsonl"
    for _ in range(2):  # also when it is already done
        ran = run("sample", student=endless, data=data, out=out, max_length=300)
        assert "2 of 2 replies (100%) were cut off" in ran.err and "--max-length (now 300)" in ran.err
    assert [len(line["input_ids"]) for line in lines(out)] == [300, 300]
    job = {"teacher": endless, "tokens_only": True}
    assert "replies that `sample` cut off" in run("cache", data=out, out=tmp_path / "ids", **job).err
    assert not any(2 in each.input_ids[each.loss_mask] for each in cachepipe.open_cache(tmp_path / "ids"))
    chats = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": lines(out)[0]["messages"]}])
    assert "no_turn_to_learn" in run("cache", data=chats, out=tmp_path / "messages", code=2, **job).err


@pytest.mark.slow
def test_the_teachers_context_shortens_a_reply_where_its_positions_end(endless, tmp_path):
    positions = tiny.load(endless).config.max_position_embeddings
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "abc"}]), tmp_path / "out.jsonl"
    context = {"teacher.system_prompt": "x" * (positions - 12)}
    assert run("sample", teacher=endless, data=data, out=out, set=context)["loss_tokens"] == 7
    ran = run(
        "rounds",
        teacher=endless,
        student=endless,
        data=data,
        out=tmp_path / "run",
        rounds=1,
        prompts=1,
        eval_fraction=0,
        set=context,
    )
    assert "1 of 1 replies (100%) were cut off" in ran.err
    assert [each["tokens"] for each in metrics(tmp_path / "run") if "tokens" in each] == [10]


@pytest.mark.parametrize(("max_length", "asked"), [(50, 47), (400, 95)])  # one position is left, to score the text
def test_an_engine_is_asked_for_all_the_room_that_it_has(max_length, asked, saved, tmp_path):
    data, limits = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "abc"}]), []

    def note(route, body, answer):
        limits.extend([body["sampling_params"]["max_new_tokens"]] if route == "/generate" else [])
        return answer

    with sglang(saved(), spoil=note) as url:
        run("sample", teacher=saved(), data=data, out=tmp_path / "out.jsonl", server=url, max_length=max_length)
    assert limits == [asked]


@pytest.mark.parametrize(("begun_with", "code"), [(256, 0), (7, 2)])
def test_output_that_was_begun_with_256_tokens_keeps_that_limit(begun_with, code, saved, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "abc"}] * 6)
    job = {"student": saved(), "data": data, "out": tmp_path / "out.jsonl", "batch_size": 1, "max_length": 6}
    interrupted(monkeypatch, max_new_tokens=begun_with, **job)
    assert ("keeps that limit" if code == 0 else "max_new_tokens was 7") in run("sample", code=code, **job).err


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_sample_resumes_only_with_the_longrope_factors_that_it_began_with(is_recorded, saved, tmp_path, monkeypatch):
    data, card = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "abc"}] * 6), {"max_model_len": 64}
    teacher = saved(**LONG_ROPE)

    def as_vllm(route, body, answer):
        if route == "/v1/models":
            return 200, {}, {"data": [{"id": "teacher", "root": str(teacher), "owned_by": "vllm"} | card]}
        choice = {"index": 0, "prompt_token_ids": body["prompt"][0], "token_ids": [70, 2], "finish_reason": "stop"}
        return 200, {}, {"choices": [choice]}

    with sglang(teacher, spoil=as_vllm) as url:
        job = {"teacher": teacher, "data": data, "out": tmp_path / "out.jsonl", "batch_size": 1, "server": url}
        with monkeypatch.context() as patch:
            if not is_recorded:
                patch.setattr(sampling, "_rope_record", lambda *_, **__: {})
            interrupted(monkeypatch, **job)
        if is_recorded:
            card["max_model_len"] = 65
            assert 'longrope_factors was "short", and is now "long"' in run("sample", code=2, **job).err
            assert 'is now "chosen for each text"' in run("sample", code=2, **job | {"server": None}).err
        card["max_model_len"] = 60
        ran = run("sample", **job)
    assert ran["documents"] == 6 and ("do not record which LongRoPE factors" in ran.err) != is_recorded
    assert "already done" in run("sample", **job).err


def with_template(folder, template, tags):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(tags)})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("holds_raw_text", [False, True])
def test_a_student_learns_a_sampled_reply_in_its_own_control_tokens(holds_raw_text, tmp_path):
    template = TEACHERS_TEMPLATE
    for old, new in STUDENTS_TAGS.items():
        template = template.replace(old, new)
    teacher, student, out = tmp_path / "teacher", tmp_path / "student", tmp_path / "out.jsonl"
    teachers = with_template(teacher, TEACHERS_TEMPLATE, STUDENTS_TAGS)
    students = with_template(student, template, STUDENTS_TAGS.values())
    learned = {
        "<muse>Add up<say>Seven.<|im_end|>": "<think>Add up</think>Seven.<|im_end|>",
        '<muse>Ask<say><use>add<with>{"a": 3}<|im_end|>': '<think>Ask</think><call>add<args>{"a": 3}<|im_end|>',
        "<muse>Add u": "<think>Add u",
        "<muse>Add up<say>Sev": "<think>Add up</think>Sev",
        "Seven.<say><muse><|im_end|>": None,
        "<muse>Ask<say><use>add<with>{": None,
        "continues<muse>a text<|im_end|>": None,
    }
    rows = [*[{"prompt": "Sum?"}] * 6, {"text": "It"}]
    replies = iter(teachers(list(learned))["input_ids"])
    with sglang(teacher, reply=lambda _: next(replies)) as url:
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        ran = run("sample", teacher=teacher, data=data, out=out, server=url, set={"teacher.requests": 1})
    said = {"role": "assistant", "content": "Seven.", "reasoning_content": "Add up"}
    assert ran["unparsed"] == 2 and lines(out)[0]["messages"][-1] == said
    if holds_raw_text:  # such files are stored
        raw = [
            line
            | {"messages": [line["messages"][0], {"role": "assistant", "content": text.removesuffix("<|im_end|>")}]}
            for line, text in zip(lines(out)[:6], learned, strict=False)
        ]
        out = tiny.write_rows(tmp_path / "raw.jsonl", [*raw, lines(out)[6]])
    run("cache", teacher=teacher, data=out, out=tmp_path / "old")
    ran = run("retokenize", tmp_path / "old", tokenizer=student, data=out, out=tmp_path / "new")
    found = [students.decode(each.input_ids[each.loss_mask]) for each in cachepipe.open_cache(tmp_path / "new")]
    assert found == [text for text in learned.values() if text] and ran["dropped"] == {"unparsed_reply": 3}
    assert "ids_are_other_text" in run("cache", teacher=student, data=out, out=tmp_path / "other", code=2).err

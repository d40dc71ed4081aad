"""A teacher behind a chat endpoint, which a stand-in plays. tests/engines has the real servers."""

import json

import pytest

import cachepipe
from cachepipe.sampling.sample import SampleOutput
from tests import tiny
from tests.commands import run
from tests.http_server import serving
from tests.on_policy.test_sampled_replies import lines
from tests.producers.teacher.test_context import chat_ids, turns

KEY = "key-51d0"


def endpoint(reply, asked=None, *, prefix="/v1", owner="acme"):
    """`reply(last message)` gives the text, or the text and the finish reason, or an HTTP status."""

    def answer(route, body, headers):
        if route == f"{prefix}/models":
            return 200, {}, {"data": [{"id": "big", "owned_by": owner}]}
        if route != f"{prefix}/chat/completions":
            return 404, {}, b""
        if asked is not None:
            asked.append(body | {"key": headers["Authorization"]})
        if isinstance(said := reply(body["messages"][-1]["content"]), int):
            return said, {}, b"Too long."
        text, reason = said if isinstance(said, tuple) else (said, "stop")
        choice = {"message": {"role": "assistant", "content": text, "refusal": None}, "finish_reason": reason}
        return 200, {}, {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}

    return serving(answer)


@pytest.fixture
def job(tmp_path):
    data = tiny.write_rows(tmp_path / "in.jsonl", [{"prompt": str(n), "id": n} for n in range(20)])
    return {"teacher": "big", "data": data, "out": tmp_path / "out.jsonl"}


@pytest.mark.parametrize("prefix", ["/v1", "/v1beta/openai"])
def test_a_student_learns_the_text_without_the_teachers_context(prefix, job, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEPIPE_API_KEY", KEY)
    tiny.write_rows(job["data"], [{"messages": turns("A?", "B.", "C?", "Old.", system="Be brief."), "id": 7}])
    job |= {"examples": tiny.write_rows(tmp_path / "shown.jsonl", [{"prompt": "Up?", "completion": "Yes."}])}
    job |= {"set": {"data.teacher_only_system": True}, "eval_fraction": 1, "max_new_tokens": 9}
    with endpoint(lambda _: "New.", asked := [], prefix=prefix) as url:
        assert run("sample", server=url + prefix, **job)["loss_tokens"] == 2
    assert "already done" in run("sample", server=url + prefix, **job).err
    assert "chat_endpoint_model" in SampleOutput(job["out"]).state().identity
    (body,), (line,) = asked, lines(job["out"])
    assert body["messages"] == turns("Up?", "Yes.", "A?", "B.", "C?", system="Be brief.")
    assert (body["model"], body["max_tokens"], body["key"], line["id"]) == ("big", 9, f"Bearer {KEY}", 7)
    assert not any(KEY in path.read_text() for path in tmp_path.glob("out.*"))

    assert not run("cache", teacher=saved(), data=job["out"], out=tmp_path / "cache", tokens_only=True)["unread"]
    (document,) = cachepipe.open_cache(tmp_path / "cache")
    assert document.input_ids.tolist() == chat_ids(turns("A?", "B.", "C?", "New.")) and document.split == "eval"
    assert tiny.tokenizer().decode(document.input_ids[document.loss_mask]) == "New.<|im_end|>"


def test_failed_and_truncated_replies_are_not_learned(job, saved, tmp_path):
    faults = {"0": ("Half", "length"), "1": ("", "content_filter"), "2": None}
    with endpoint(lambda prompt: faults.get(prompt, "Whole.")) as url:
        ran = run("sample", server=url, **job)
    assert (ran["documents"], ran["unfinished"], ran["dropped"]) == (18, 1, {"failed_response": 1, "no_reply": 1})
    ran = run("cache", teacher=saved(), data=job["out"], out=tmp_path / "cache", tokens_only=True)
    assert (ran["documents"], ran["dropped"]) == (17, {"unfinished_response": 1})


def test_a_refused_row_stops_the_run_which_then_resumes(job):
    with endpoint(lambda prompt: 400 if prompt == "17" else "First.") as url:
        assert "in.jsonl:18" in run("sample", server=url, code=2, **job).err
    with endpoint(lambda _: "Second.") as url:
        run("sample", server=url, **job)
    assert [line["messages"][-1]["content"] for line in lines(job["out"])] == ["First."] * 16 + ["Second."] * 4


def test_constraints_are_sent_and_verified(job, tmp_path):
    replies = {"0": '{"answer": "never"}', "1": "no", "2": '{"answer": "no"'}
    with endpoint(lambda prompt: replies.get(prompt, '{"answer": "yes"}'), asked := []) as url:
        assert run("sample", server=url, choices="yes,no", **job)["dropped"] == {"breaks_constraint": 2}
        assert [line["messages"][-1]["content"] for line in lines(job["out"])] == ["no"] + ["yes"] * 17
        schema = asked[0]["response_format"]["json_schema"]["schema"]
        assert schema["properties"]["answer"]["enum"] == ["yes", "no"]
        (tmp_path / "schema.json").write_text(json.dumps(schema))
        ran = run("sample", server=url, json_schema=tmp_path / "schema.json", **job | {"out": tmp_path / "json.jsonl"})
        assert ran["dropped"] == {"breaks_constraint": 3}
        ignored = run("sample", server=url, choices="a,b", code=2, **job | {"out": tmp_path / "none.jsonl"})
    assert "enforces the constraint" in ignored.err and not list(tmp_path.glob("none*"))


def test_another_models_name_is_refused(job):
    with endpoint(lambda _: "So.") as url:
        assert "serves 'big', and not 'small'" in run("sample", server=url, code=2, **job | {"teacher": "small"}).err


def test_vllm_gives_text_if_the_models_files_are_missing(job, tmp_path):
    (tmp_path / "empty").mkdir()
    with endpoint(lambda _: "So.", owner="vllm") as url:
        ran = run("sample", server=url, set={"teacher.served_name": "big"}, **job | {"teacher": tmp_path / "empty"})
    assert "written as text" in ran.err and ran["documents"] == 20

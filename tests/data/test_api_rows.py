"""Rows in the forms of model APIs: tool calls as parts, logs and batches, and exchanges with a history."""

import csv
import json
from dataclasses import replace

import pyarrow as pa
import pytest
from pyarrow import parquet

from cachepipe.config.data import DataSettings
from cachepipe.data import Splitter, make_renderer, open_corpus
from cachepipe.data.rows import Message, as_context
from cachepipe.errors import InputError
from tests import tiny
from tests.data import api_rows as api
from tests.data.test_real_rows import ASK, INPUTS, METAL, QWEN3, SAY, render

CHOICE = {"message": SAY, "finish_reason": "stop"}


def write_table(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in rows
            )
    else:
        tiny.write_rows(path, rows)
    return str(path)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", [*api.CHATS, *api.LOGS])
def test_each_form_gives_the_chat_of_its_openai_twin(name, suffix, tmp_path, read_rows):
    raw_row, twin = (api.CHATS | api.LOGS)[name]
    expected = read_rows([api.ending(twin, "messages", api.OPENAI_REPLY)])[0].content
    assert len(expected.messages[2].tool_calls) == 2 and expected.tools
    if name in api.LOGS:
        expected = replace(expected, messages=(*as_context(expected.messages[:-1]), expected.messages[-1]))
    (row,) = open_corpus(DataSettings(sources=write_table(tmp_path / f"a.{suffix}", [raw_row]))).read(0, 1)
    assert (row.content, row.unread) == (expected, ())


def test_langchains_messages_have_a_type_for_a_role(read_rows):
    row, twin = read_rows([api.LANGCHAIN, api.openai()])
    assert (row.content, row.unread) == (twin.content, ())


@pytest.mark.parametrize("name", ["tool-call-part.jsonl", "tool-use-blocks.jsonl"])
def test_a_call_that_is_a_part_is_learned_and_its_result_is_not(name):
    (text,), rendered = render(INPUTS / name, chat_template=QWEN3)
    assert '[<tool_call>\n{"name": "tide", "arguments": {"at": "noon"}}\n</tool_call>|]' in text
    assert "user:<tool_response>\nlow\n</tool_response>|" in text and rendered.unread == {}


def test_text_after_a_result_is_the_users_and_a_flag_of_error_is_named(read_rows):
    parts = [{"type": "tool_result", "tool_use_id": "k", "content": "no", "is_error": True}, {"text": "Again."}]
    (row,) = read_rows([{"messages": [{"role": "user", "content": parts}]}])
    assert row.content.messages == (Message("tool", "no", extras={"tool_call_id": "k"}), Message("user", "Again."))
    assert row.unread == ("messages[].content[].is_error",)


def test_a_preference_file_teaches_the_preferred_reply_or_the_one_that_is_named():
    texts, rendered = render(INPUTS / "nested-preference.jsonl")
    assert (texts, rendered.unread) == (["user:Q|assistant:[A|]"], {"non_preferred_output": 1})
    assert render(INPUTS / "nested-preference.jsonl", reply_field="non_preferred_output")[0] == [
        "user:Q|assistant:[Z|]"
    ]


@pytest.mark.parametrize("raw_row", [api.OPENAI_BATCH, api.ANTHROPIC_BATCH, {"request": api.RESPONSES}])
def test_a_batchs_input_is_a_prompt(raw_row, read_rows):
    row, twin = read_rows([raw_row, api.openai()])
    assert (row.content, row.unread) == (replace(twin.content, messages=tuple(as_context(twin.content.messages))), ())


def test_the_role_of_a_responses_item_may_be_in_any_case(read_rows):
    shouted = json.loads(json.dumps(api.RESPONSES).replace('"assistant"', '"ASSISTANT"'))
    assert read_rows([shouted])[0].content == read_rows([api.RESPONSES])[0].content


@pytest.mark.parametrize(
    ("raw_row", "unread"),
    [
        ({"request": {"input": "Name a metal."}, "response": {"output": [api.output_message("Copper.")]}}, []),
        ({"body": {"prompt": "Name a metal."}, "choices": [{"text": "Copper.", "finish_reason": "stop"}]}, []),
        ({"messages": [ASK, SAY], "response": {"choices": [CHOICE]}}, []),
        ({"inputs": {"messages": [ASK]}, "outputs": {"messages": [ASK, SAY]}}, []),
        ({"question": "Name a metal.", "response": {"choices": [CHOICE]}}, []),
        (
            {
                "messages": [ASK, SAY | {"content": "Cop"}],
                "response": SAY | {"content": "per.", "stop_reason": "end_turn"},
            },
            [],
        ),
        (
            {"request": {"messages": [ASK], "tool_choice": "none"}, "response": {"choices": [CHOICE, CHOICE]}},
            ["request.tool_choice", "response.choices[]"],
        ),
        ({"question": "Name a metal.", "response": "Copper.", "params": {"prompt": "{question}"}}, ["params"]),
        ({"input": "Name a metal.", "output": "Copper.", "error": "KeyError", "choices": ["a"]}, ["error", "choices"]),
        ({"prompt": "Name a metal.", "completion": "Copper.", "finish_reason": "stop"}, []),
    ],
)
def test_other_logs_and_rows_that_resemble_them(raw_row, unread, write_rows):
    texts, rendered = render(write_rows([raw_row]))
    assert (texts, list(rendered.unread)) == ([METAL], sorted(unread))


def test_an_exchange_about_json_stays_text(read_rows):
    raw_row = {"input": json.dumps({"messages": [ASK]}), "output": "Valid."}
    assert [message.content for message in read_rows([raw_row])[0].content.messages] == list(raw_row.values())


CUT_OFF = [
    {"request": api.openai(), "response": api.completion("length")},
    api.openai() | {"response": api.completion("length")},
    {"request": api.RESPONSES, "response": api.response("incomplete")},
    {"request": api.RESPONSES, "response": api.response("incomplete") | {"output": []}},
    api.RESPONSES | {"output": [api.output_message("Lo", "incomplete")]},
    api.ANTHROPIC_BATCH | {"result": {"type": "succeeded", "message": api.message("max_tokens")}},
    api.ending(api.ANTHROPIC, "messages", api.message("max_tokens")),
    {"request": api.GEMINI, "response": api.candidates("MAX_TOKENS")},
    {"request": api.BEDROCK, "response": api.converse("max_tokens")},
    {"prompt": "Name a metal.", "completion": "Cop", "finish_reason": "length"},
]
FAILED = [
    api.OPENAI_BATCH | {"response": None, "error": {"code": "batch_expired"}},
    api.OPENAI_BATCH | {"response": {"status_code": 500, "body": "Internal error"}},
    api.OPENAI_BATCH | {"response": api.completion(), "error": "timeout"},
    api.OPENAI_BATCH | {"response": api.completion("content_filter")},
    api.openai() | {"response": None, "error": "timeout"},
    api.openai() | {"response": {"error": {"message": "Overloaded"}}},
    {"request": api.RESPONSES, "response": api.response("failed")},
    api.ANTHROPIC_BATCH | {"result": {"type": "expired"}},
    api.ANTHROPIC_BATCH | {"result": {"type": "succeeded", "message": api.message("refusal")}},
    {"request": api.GEMINI, "response": api.candidates("RECITATION")},
    {"request": api.GEMINI, "response": {"promptFeedback": {"blockReason": "SAFETY"}}},
    {"request": api.GEMINI, "response": {}, "status": "Bad Request"},
]


@pytest.mark.parametrize("learn", ["assistant", "everything"])
def test_a_reply_that_is_not_whole_is_dropped_and_its_prompt_can_be_answered(learn, read_rows):
    rows, tokenizer = read_rows([*CUT_OFF, *FAILED]), tiny.tokenizer()
    assert [row.content.rejected for row in rows] == ["unfinished_response"] * len(CUT_OFF) + ["failed_response"] * len(
        FAILED
    )
    renderer = make_renderer(tokenizer, DataSettings(learn=learn, chat_template=QWEN3), None, None, Splitter(0))
    rendered = renderer.render(rows)
    assert rendered.dropped == {"unfinished_response": len(CUT_OFF), "failed_response": len(FAILED)}
    assert rendered.documents == []
    assert not any(isinstance(renderer.prompt(row), str) for row in rows)


@pytest.mark.parametrize("reply", ["response", "response.choices.0.message", "response.choices[0].message.content"])
def test_a_named_reply_is_judged_by_the_response_around_it(reply, read_rows):
    raw_rows = [{"request": api.openai(), "response": api.completion(reason)} for reason in ("stop", "length")]
    named = read_rows(raw_rows, prompt_field="request.messages", reply_field=reply)
    assert [row.content for row in named] == [row.content for row in read_rows(raw_rows)]
    ignoring = read_rows(raw_rows, ignore_fields="response.choices.0.finish_reason")
    assert [row.content.rejected for row in (*named, *ignoring)] == ["", "unfinished_response", "", ""]


@pytest.mark.parametrize(
    ("raw_row", "cause"),
    [
        ({"custom_id": "1", "response": {"status_code": 200, "body": api.completion()}}, "but not its request"),
        ({"custom_id": "1", "response": None, "error": {"code": "expired"}}, "but not its request"),
        ({"custom_id": "1", "result": {"type": "succeeded", "message": api.message()}}, "but not its request"),
        ({"key": "1", "response": api.candidates()}, "but not its request"),
        (api.completion(), "but not its request"),
        ({"request": api.openai(), "response": 'data: {"choices": []}'}, "no reply is recognised in `response`"),
        ({"request": api.openai(), "response": [{"choices": [{"delta": SAY}]}]}, "stream's chunks"),
        ({"request": api.RESPONSES | {"previous_response_id": "r0"}}, "`request.previous_response_id` refers to"),
        ({"input": [ASK, {"type": "web_search_call"}]}, r"`input\[1\]` is an item of type 'web_search_call'"),
        ({"messages": [ASK | {"content": [{"type": "tool_use", "name": "f"}]}]}, "is not the assistant's"),
        ({"messages": [SAY | {"content": [{"type": "tool_call", "value": "f(1)"}]}]}, "must be like"),
        ({"messages": [ASK | {"content": [{"type": "tool_result", "content": [{"type": "image"}]}]}]}, "it lists 0"),
        ({"query": "R", "response": "B", "history": "[['Q', 'A']]"}, "`history` must be .* in JSON"),
        ({"query": "R", "response": "B", "history": [["Q", "A", "?"]]}, "`history` must be"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(raw_row, cause, read_rows):
    with pytest.raises(InputError, match=cause):
        read_rows([raw_row])


@pytest.mark.parametrize(
    "history",
    [
        [["Q", "A"]],
        '[["Q", "A"]]',
        [{"prompt": "Q", "response": "A"}],
        [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],
    ],
)
@pytest.mark.parametrize(
    ("prompt", "reply", "settings"),
    [
        ("query", "response", {}),
        ("instruction", "output", {}),
        ("prompt", "completion", {}),
        ("input", "output", {}),
        ("q", "a", {"prompt_field": "q", "reply_field": "a"}),
    ],
)
def test_every_exchange_keeps_its_history(history, prompt, reply, settings, read_rows):
    (row,) = read_rows([{"system": "S", prompt: "R", reply: "B", "history": history}], **settings)
    assert row.content.messages == tuple(map(Message, ["system", *["user", "assistant"] * 2], "SQARB"))
    assert row.unread == ()


def test_a_history_that_is_no_chat_or_is_the_teachers_stays_out(read_rows):
    assert read_rows([{"query": "R", "response": "B", "history": "Asthma."}])[0].unread == ("history",)
    (row,) = read_rows([{"instruction": "R", "output": "B", "history": "Asthma."}], teacher_context_field="history")
    assert (row.context, len(row.content.messages)) == ("Asthma.", 2)


def test_a_conversation_may_be_a_list_of_exchanges(write_rows):
    rows = [
        {"conversation": [{"human": "Name a metal.", "assistant": "Copper."}]},
        {"history": [["Name a metal.", "Copper."]]},
    ]
    assert render(write_rows(rows))[0] == [METAL] * 2


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("beside", "is_revised"),
    [
        ({"history": [["Q", "A"]]}, True),
        ({"finish_reason": "length"}, True),
        ({"tools": api.ANTHROPIC["tools"]}, True),
        ({"history": [], "finish_reason": "stop", "tools": api.openai()["tools"]}, False),
    ],
)
def test_stored_work_reads_its_rows_as_it_did_at_its_start(beside, is_revised, suffix, tmp_path):
    settings = DataSettings(sources=write_table(tmp_path / f"a.{suffix}", [{"query": "R", "response": "B", **beside}]))
    today = open_corpus(settings)
    marked = today.sources[0].fingerprint
    stored = open_corpus(settings, pinned=[marked.removesuffix("+2")])
    assert stored.sources[0].fingerprint + "+2" * is_revised == marked
    chat = stored.read(0, 1)[0].content
    assert (len(chat.messages), chat.rejected, chat.tools) == (2, "", beside.get("tools"))
    assert (today.read(0, 1)[0].content != chat) == is_revised
    assert open_corpus(settings, pinned=[marked]).read(0, 1) == today.read(0, 1)


def test_the_sample_with_a_history_learns_both_replies():
    assert render(INPUTS / "query-with-history.jsonl")[0] == ["user:Q|assistant:[A|]user:R|assistant:[B|]"]

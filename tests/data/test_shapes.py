import json

import pyarrow as pa
import pytest
from pydantic import ValidationError

from cachepipe.config.data import FieldNames
from cachepipe.data.reading.raw_rows import BadRowError
from cachepipe.data.reading.shapes import read_content
from cachepipe.data.rows import Chat, Message, Skipped, Text, ToolCall

EXCHANGE = Chat((Message("user", "Add.\n\n1 2"), Message("assistant", "3")))
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def read(raw_row, **names):
    return read_content(raw_row, FieldNames(**names))


def sharegpt(*turns, **fields):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns], **fields}


def calling(arguments, **parameters):
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


@pytest.mark.parametrize(
    "raw_row",
    [
        sharegpt(("human", "Add.\n\n1 2"), ("gpt", "3")),
        {"Conversations": [{"From": "Human", "Value": "Add.\n\n1 2"}, {"FROM": "GPT", "VALUE": "3"}]},
        {"MESSAGES": [{"Role": "User", "Content": "Add.\n\n1 2"}, {"role": "ASSISTANT", "content": "3"}]},
        {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Below is an instruction"},
        {"Instruction": "Add.\n\n1 2", "Input": "", "Output": "3", "images": []},
        {"Prompt": "Add.\n\n1 2", "prompt": None, "Completion": "3"},
        {"prompt": [{"role": "user", "content": "Add.\n\n1 2"}], "completion": [{"role": "assistant", "content": "3"}]},
    ],
)
def test_every_shape_of_one_exchange_is_one_chat(raw_row):
    assert read(raw_row) == EXCHANGE


def test_named_fields_match_in_any_case_and_exactly_first():
    assert read({"Q": "Add.\n\n1 2", "a": "3"}, prompt_field="q", reply_field="A") == EXCHANGE
    assert [read({"Body": "a", "body": "b"}, text_field=name) for name in ("Body", "body")] == [Text("a"), Text("b")]


def test_the_shape_may_be_named():
    raw_row = {"instruction": "a", "output": "b", "text": "c"}
    assert read(raw_row, shape="text") == Text("c")
    with pytest.raises(BadRowError, match="no field 'messages'; fields found: 'instruction'"):
        read(raw_row, shape="messages")
    with pytest.raises(ValidationError, match="different shapes"):
        FieldNames(shape="alpaca", text_field="body")


def test_alpaca_has_a_system_turn_and_a_history():
    chat = read({"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"})
    assert [message.role for message in chat.messages] == ["system", *["user", "assistant"] * 2]
    assert "".join(message.content for message in chat.messages) == "sabcd"


def test_replies_within_a_prompt_are_not_learned():
    prompt = sharegpt(("human", "a"), ("gpt", "b"), ("human", "c"))["conversations"]
    assert [message.learn for message in read({"prompt": prompt, "completion": "d"}).messages[1::2]] == [False, True]


@pytest.mark.parametrize("value", [json.dumps(CALL), json.dumps([CALL]), f"<tool_call>{json.dumps(CALL)}</tool_call>"])
def test_function_calls_become_tool_calls(value):
    turns = [("human", "a"), ("gpt", "Looking."), ("function_call", value), ("observation", "cold")]
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "Looking.", "function_call": CALL},
        {"role": "function", "name": "weather", "content": "cold"},
    ]
    expected = Chat(
        (
            Message("user", "a"),
            Message("assistant", "Looking.", tool_calls=(ToolCall("weather", {"city": "Oslo"}),)),
            Message("tool", "cold", extras={"name": "weather"}),
        ),
        [{"type": "function", "function": FUNCTION}],
    )
    assert read(sharegpt(*turns, tools=json.dumps([FUNCTION]))) == expected
    assert read({"messages": messages, "functions": [FUNCTION]}) == expected


def test_reasoning_before_a_function_call_is_kept():
    (message,) = read(sharegpt(("function_call", f"<think>Hm.</think>\n{json.dumps(CALL)}"))).messages
    assert (message.content, message.tool_calls[0].name) == ("<think>Hm.</think>", "weather")


def test_tables_give_the_same_content_as_json():
    raw_rows = [
        calling({"city": "Oslo"}, city={"type": "string"}),
        calling({"days": 3}, days={"type": "integer"}),
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0}]},
        sharegpt(("human", "a"), ("gpt", "b"), system="s"),
        {"instruction": "a", "output": "b", "history": [["c", "d"]]},
        {"prompt": "", "completion": "[1, 2]"},
        {"text": "42"},
        {},
    ]
    expected = [read(raw_row) for raw_row in raw_rows]
    assert expected[-2:] == [Text("42"), Skipped("blank_content")]
    assert [read(raw_row) for raw_row in pa.array(raw_rows).to_pylist()] == expected
    empty = {key: "" for raw_row in raw_rows for key in raw_row}
    cells = [
        {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in raw_rows
    ]
    assert [read_content(empty | row, FieldNames(), cells_are_text=True) for row in cells] == expected


def test_a_null_argument_survives_as_json_text():
    assert read(calling('{"city": null}')).messages[0].tool_calls[0].arguments == {"city": None}


@pytest.mark.parametrize(
    ("raw_row", "cause"),
    [
        (sharegpt(("human", "<video>"), ("gpt", "A cat."), video="cat.mp4"), "`video` is not empty, but only text"),
        ({"audio": {"path": "a.wav"}, "text": "Hello"}, "`audio` is not empty"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, r"`messages\[0\].images`"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio', but only text"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "the `weight` 0.5"),
        (sharegpt(("function_call", "weather(Oslo)")), r"conversations\[0\].value` must be like"),
        (sharegpt(("narrator", "a")), "the role 'narrator'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "`history` must be"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(raw_row, cause):
    with pytest.raises(BadRowError, match=cause):
        read(raw_row)


def test_text_beside_an_image_is_read_when_asked_for():
    assert read({"image": "cat.jpg", "text": "A cat."}, shape="text") == Text("A cat.")


def test_an_exchange_with_an_empty_reply_is_not_read_as_the_text_beside_it(render_rows):
    raw_rows = [
        {"instruction": "a", "input": "", "output": "", "text": "b"},
        {"prompt": "a", "completion": "", "text": "b"},
    ]
    assert render_rows(raw_rows).dropped == {"blank_content": 2}
    assert read({"prompt": "a", "text": "b"}) == read({"prompt": None, "completion": None, "text": "b"}) == Text("b")


@pytest.mark.parametrize("names", [{}, {"prompt_field": "instruction"}])
def test_alpaca_keeps_its_input_under_another_name_for_the_reply(names):
    assert read({"instruction": "Add.", "input": "1 2", "response": "3"}, reply_field="response", **names) == EXCHANGE
    assert read({"instruction": "Add.\n\n1 2", "input": "3"}, reply_field="input", **names) == EXCHANGE


def test_messages_may_be_json_text():
    turns = sharegpt(("human", "Add.\n\n1 2"), ("gpt", "3"))["conversations"]
    assert read({"messages": json.dumps(turns)}) == read({"m": json.dumps(turns)}, messages_field="m") == EXCHANGE
    with pytest.raises(BadRowError, match="half of a character"):
        read({"messages": json.dumps([{"role": "user", "content": "\ud83d"}])})


@pytest.mark.parametrize("cell", ['[{"from":"Paris","to":"Rome"}]', '[{"role":"user"}]', "[{'from': 'Paris'}]"])
def test_a_cell_that_only_resembles_messages_is_text(cell):
    raw_row = {"prompt": "a", "completion": cell, "ignored": str([{"role": "user", "content": "a"}])}
    assert read_content(raw_row, FieldNames(), cells_are_text=True).messages[1] == Message("assistant", cell)


@pytest.mark.parametrize("name", ["prompt", "completion", "messages"])
def test_messages_as_python_prints_them_are_refused(name):
    raw_row = {"prompt": "a", "completion": "b", name: str([{"content": "it's", "role": "user"}])}
    with pytest.raises(BadRowError, match=f"`{name}` holds messages as Python prints them"):
        read_content(raw_row, FieldNames(), cells_are_text=True)


def test_padding_is_removed_and_other_attention_masks_are_refused():
    raw_row = {"input_ids": [0, 7, 8, 9, 0], "labels": [0, 7, 8, 9, 0]}
    tokens = read(raw_row | {"attention_mask": [0, 1, 1, 1, 0]})
    assert (tokens.input_ids.tolist(), tokens.loss_mask.tolist()) == ([7, 8, 9], [False, True, True])
    for mask in ([1, 1, 0, 1, 1], [1, 1, 2, 2, 0], [1, 1]):
        with pytest.raises(BadRowError, match="`attention_mask`"):
            read(raw_row | {"attention_mask": mask})


def test_a_row_of_only_padding_is_counted(render_rows):
    rendered = render_rows([{"input_ids": [0, 0], "labels": [0, 0], "attention_mask": [0, 0]}])
    assert (rendered.documents, rendered.dropped) == ([], {"too_few_loss_tokens": 1})

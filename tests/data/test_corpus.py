import pickle

import pytest

from cachepipe.config.data import DataSettings
from cachepipe.data.reading import block_index
from cachepipe.data.reading.corpus import open_corpus
from cachepipe.errors import InputError


def numbered(start, stop):
    return [{"text": f"row {number}"} for number in range(start, stop)]


def texts(rows):
    return [row.content.text for row in rows]


def opened(*sources, **settings):
    return open_corpus(DataSettings(sources=list(sources), **settings))


@pytest.mark.parametrize("max_rows", [None, 7, 20, 23, 99])
def test_any_run_of_rows_is_read_across_blocks_and_sources(write_rows, monkeypatch, max_rows):
    monkeypatch.setattr(block_index, "BLOCK_BYTES", 50)
    paths = write_rows(numbered(0, 20), "a.jsonl"), write_rows(numbered(20, 30), "b.jsonl")
    corpus = pickle.loads(pickle.dumps(opened(*paths, max_rows=max_rows)))
    expected = [f"row {number}" for number in range(30)][:max_rows]
    assert corpus.rows == len(expected)
    for start in range(33):
        for stop in (start, start + 1, start + 8, 100):
            assert texts(corpus.read(start, stop)) == expected[start:stop]


def test_rows_know_their_line_past_blocks_of_blank_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(block_index, "BLOCK_BYTES", 10)
    path = tmp_path / "gaps.jsonl"
    path.write_text('{"text": "a"}\n' + "\n" * 50 + '{"text": "b"}\n')
    assert [row.location for row in opened(path).read(1, 2)] == ["gaps.jsonl:52"]


@pytest.mark.parametrize(
    "layout", ["\ufeff{0}\n{1}\n", "{0}\r\n{1}\r\n", "\ufeff\n{0}\n \t\n\r\n{1}\n\n", "{0}\n{1}", "{0}\n\ufeff{1}\n"]
)
def test_the_way_a_file_was_saved_changes_no_row(tmp_path, layout):
    path = tmp_path / "saved.jsonl"
    path.write_bytes(layout.format('{"text": "one\u2028line\x85"}', '{"text": "42"}').encode())
    corpus = opened(path)
    assert (corpus.rows, texts(corpus.read(0, 9))) == (2, ["one\u2028line\x85", "42"])


def test_the_fingerprint_follows_the_content_alone(write_rows):
    paths = [write_rows(numbered(0, rows), name) for rows, name in [(3, "a/x"), (3, "b/x"), (4, "c")]]
    first, moved, longer = opened(*paths, max_rows=1).sources
    assert first.fingerprint == moved.fingerprint != longer.fingerprint
    assert [first.name, moved.name, longer.name] == ["a/x", "b/x", "c"]


@pytest.mark.parametrize("rows", [numbered(1, 4), numbered(0, 4), []], ids=["same size", "longer", "emptied"])
def test_a_file_that_changes_after_the_scan_is_an_error(write_rows, rows):
    path = write_rows(numbered(0, 3))
    corpus = opened(path)
    write_rows(rows)
    with pytest.raises(InputError, match=r"rows\.jsonl changed"):
        corpus.read(0, 3)


def test_the_index_is_far_smaller_than_the_rows(write_rows):
    one, many = (len(pickle.dumps(opened(write_rows(numbered(0, count))))) for count in (1, 30_000))
    assert many - one < 500


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut off', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b"[" * 100_000, "nested too deeply"),
        (b'["text"]', "must be a JSON object"),
        (b'{"txet": "a", "id": 1}', "fields found: 'txet', 'id'"),
        (b'{"text": 42}', "`text` must be text"),
        (b'{"messages": "hello"}', "must be a list of messages"),
        (b'{"messages": [{"role": "bot", "content": "a"}]}', "the role 'bot'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "it lists 0"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}', "tool_calls` must be like"),
        (b'{"messages": [], "tools": "search"}', "`tools` must be"),
        (b'{"input_ids": [1, 2]}', "Add `loss_mask` or `labels`"),
        (b'{"input_ids": [1, 2], "loss_mask": [1]}', "1 entries for 2 tokens"),
        (b'{"input_ids": [1, 2], "loss_mask": [0, 2]}', "only 0 and 1"),
        (b'{"input_ids": [1, 2], "loss_mask": [0, NaN]}', "whole numbers"),
        (b'{"input_ids": [1, 2.5], "loss_mask": [0, 1]}', "whole numbers"),
        (b'{"input_ids": [1, 1e30], "loss_mask": [0, 1]}', "too large"),
        (b'{"input_ids": [1, -2], "loss_mask": [0, 1]}', "holds -2"),
        (b'{"input_ids": [1, 2], "labels": [2, -100]}', "Do not shift"),
        (b'{"input_ids": [1, 2], "labels": [1, 2], "split": "test"}', "`split` is 'test'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_stops_the_scan_with_file_line_and_cause(tmp_path, line, cause):
    path = tmp_path / "broken.jsonl"
    path.write_bytes(b'{"text": "fine \\ud83d\\ude00"}\n\n' + line + b"\n")
    with pytest.raises(InputError, match=r"broken\.jsonl:3: .*" + cause):
        opened(path)


@pytest.mark.parametrize(
    "names", [{"text_field": "body"}, {"prompt_field": "qestion"}, {"prompt_field": "question", "reply_field": "anser"}]
)
def test_a_misspelt_field_is_an_error_with_the_fields_found(write_rows, names):
    with pytest.raises(InputError, match="fields found: 'question', 'answer'"):
        opened(write_rows([{"question": "a", "answer": "b"}]), **names)


def test_no_file_and_no_rows_are_errors(tmp_path, write_rows):
    for sources, cause in [
        ([], "No data"),
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path], "has no data files|has no rows"),
        ([write_rows([])], "has no rows"),
    ]:
        with pytest.raises(InputError, match=cause):
            opened(*sources)

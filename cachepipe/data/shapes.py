"""Recognise the shape of a record from its fields, and check it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.config.rendering import FieldNames
from cachepipe.data.content import BadRowError, Chat, Content, Message, Skipped, Text, Tokens
from cachepipe.data.messages import read_chat, read_text

IGNORED_LABEL = -100


def read_record(record: Mapping[str, Any], names: FieldNames, *, cells_are_text: bool = False) -> Content:
    """The content of one record. Named fields decide its shape; otherwise the first shape whose fields it has."""
    if cells_are_text:
        lists = {"messages", "input_ids", "loss_mask", "labels", names.messages_field}
        record = {key: _from_json(cell, key) if cell and key in lists else cell or None for key, cell in record.items()}
    if all(value is None for value in record.values()):
        return Skipped("blank_content")
    if names.text_field is not None:
        return _text(record, names.text_field)
    if names.messages_field is not None:
        return _chat(record, names.messages_field)
    if names.names_exchange:
        return _exchange(record, names.prompt_field or "prompt", names.reply_field or "completion")

    # Tables of mixed shapes are exported with nulls in the columns that a row does not use.
    filled = {key for key, value in record.items() if value is not None}
    for present in (filled, record):
        if "input_ids" in present:
            return _tokens(record)
        if "messages" in present:
            return _chat(record, "messages")
        if "prompt" in present and ("completion" in present or "text" not in present):
            return _exchange(record, "prompt", "completion")
        if "text" in present:
            return _text(record, "text")
    raise BadRowError(
        f"no field to read; fields found: {list_fields(record)}. A row needs `text`, `messages`, `prompt` and "
        "`completion`, or `input_ids`. For other names, set data.text_field, data.messages_field, or "
        "data.prompt_field and data.reply_field"
    )


def list_fields(record: Mapping[str, Any] | tuple[str, ...]) -> str:
    return ", ".join(map(repr, record))[:300] or "none"


def _from_json(cell: str, name: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        raise BadRowError(f"`{name}` must hold a list written as JSON, not {cell!r:.40}") from None


def _field(record: Mapping[str, Any], name: str) -> Any:
    if name not in record:
        raise BadRowError(f"no field {name!r}; fields found: {list_fields(record)}. Correct the name or the row")
    return record[name]


def _text(record: Mapping[str, Any], name: str) -> Text:
    return Text(read_text(_field(record, name), name))


def _chat(record: Mapping[str, Any], name: str) -> Chat:
    return read_chat(_field(record, name), record.get("tools"), name=name)


def _exchange(record: Mapping[str, Any], prompt: str, reply: str) -> Chat:
    question = Message("user", read_text(_field(record, prompt), prompt))
    if record.get(reply) is None:
        return Chat((question,))
    return Chat((question, Message("assistant", read_text(record[reply], reply))))


def _tokens(record: Mapping[str, Any]) -> Tokens:
    input_ids = _integers(record, "input_ids", {int, float})
    if (input_ids < 0).any():
        raise BadRowError(f"`input_ids` holds {input_ids.min()}. Token ids start at 0")
    split = record.get("split")
    if split not in (None, "train", "eval"):
        raise BadRowError(f"`split` is {split!r:.40}. Use 'train' or 'eval', or leave it out")
    return Tokens(input_ids, _loss_mask(record, input_ids), split)


def _loss_mask(record: Mapping[str, Any], input_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    name = next((name for name in ("loss_mask", "labels") if record.get(name) is not None), None)
    if name is None:
        raise BadRowError(
            f"nothing says which of `input_ids` to learn; fields found: {list_fields(record)}. "
            "Add `loss_mask` or `labels`"
        )
    values = _integers(record, name, {int, float, bool})
    if len(values) != len(input_ids):
        raise BadRowError(f"`{name}` has {len(values)} entries for {len(input_ids)} tokens. Give one for each token")
    loss_mask = np.asarray(values != (0 if name == "loss_mask" else IGNORED_LABEL), dtype=np.bool_)
    if name == "loss_mask" and (values[loss_mask] != 1).any():
        raise BadRowError("`loss_mask` may hold only 0 and 1, or false and true")
    if name == "labels" and (values != input_ids)[loss_mask].any():
        raise BadRowError(f"each of `labels` must be {IGNORED_LABEL} or the token at its place. Do not shift them")
    loss_mask[:1] = False  # nothing predicts the first token
    return loss_mask


def _integers(record: Mapping[str, Any], name: str, types: set[type]) -> NDArray[np.int64]:
    values = record[name]
    found = set(map(type, values)) if isinstance(values, list) else {object}
    if not found <= types or (float in found and any(value % 1 for value in values)):  # masks are often saved as 1.0
        raise BadRowError(f"`{name}` must be a flat list of whole numbers")
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError:
        raise BadRowError(f"`{name}` holds a number too large to be a token id") from None

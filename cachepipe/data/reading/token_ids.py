"""Read and check a row that is already tokenised."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.documents import Policy, Split
from cachepipe.core.grammar import Constraint
from cachepipe.core.images import ImageSpan, Spans, check_spans
from cachepipe.data.reading.fields import RowState
from cachepipe.data.reading.messages import read_messages, read_template_kwargs, read_tools
from cachepipe.data.reading.raw_rows import BadRowError, decode_json, decode_json_list
from cachepipe.data.reading.row_images import images_in, read_row_images, with_images
from cachepipe.data.rows import TEMPLATE_KWARGS, Chat, Text, Tokens, list_fields

IGNORED_LABEL = -100
CARRIED, TEACHER_SYSTEM, CONSTRAINT, POLICY = "carried_fields", "teacher_system", "reply_constraint", "reply_policy"
IMAGE_SPANS = "image_spans"
# What `sample` writes beside the ids.
SAMPLED_FIELDS = (
    *("origin", "decoded", "finish_reason", "written_with_context", CARRIED, TEACHER_SYSTEM, CONSTRAINT, POLICY),
    *("messages", "tools", TEMPLATE_KWARGS, "text", "images", IMAGE_SPANS),
)


def read_tokens(raw_row: Mapping[str, Any], state: RowState) -> Tokens:
    """Read `input_ids` with its `loss_mask` or `labels`, and remove the padding that `attention_mask` marks."""
    input_ids = _integers(raw_row, "input_ids", {int, float})
    unpadded = _unpadded_slice(raw_row, len(input_ids))
    if (input_ids[unpadded] < 0).any():
        raise BadRowError(f"`input_ids` holds {input_ids[unpadded].min()}. Token ids start at 0")
    tokens = Tokens(input_ids[unpadded], _loss_mask(raw_row, input_ids, unpadded), read_split(raw_row))
    state.used.update(["input_ids", "attention_mask", "split", "loss_mask"])
    state.used.update(["labels"] if raw_row.get("loss_mask") is None else [])
    listed = read_row_images(raw_row, state)
    tokens = replace(tokens, images=_spans(raw_row, listed, tokens, state))
    if "origin" not in raw_row:
        return tokens
    state.used.update(SAMPLED_FIELDS)
    is_prompt_and_reply = (
        len(tokens.prompt_ids()) + tokens.loss_mask.sum() == len(tokens.input_ids) and tokens.loss_mask[-1:].all()
    )
    original = _original(raw_row, listed, RowState(images=state.images)) if is_prompt_and_reply else None
    return replace(
        tokens,
        sampled=True,
        original=original,
        unfinished=raw_row.get("finish_reason") == "length",
        decoded=decoded if isinstance(decoded := raw_row.get("decoded"), str) and is_prompt_and_reply else None,
        written_with_context=str(raw_row.get("written_with_context")).lower() == "true",
        constraint=_constraint(raw_row.get(CONSTRAINT)),
        policy=_policy(raw_row.get(POLICY), int(tokens.loss_mask.sum())) if is_prompt_and_reply else None,
    )


def read_split(raw_row: Mapping[str, Any]) -> Split | None:
    """Read the split that a row names for itself."""
    split: Split | None = raw_row.get("split")
    if split not in (None, "train", "eval"):
        raise BadRowError(f"`split` is {split!r:.40}. Use 'train' or 'eval', or leave it out")
    return split


def image_fields(spans: Spans) -> dict[str, Any]:
    """Return the fields that hold a document's images beside its ids, so that a line needs no other file."""
    images = [span.image.data_url() for span in spans]
    return {"images": images, IMAGE_SPANS: [[span.start, span.stop] for span in spans]} if spans else {}


def _spans(raw_row: Mapping[str, Any], listed: list[str], tokens: Tokens, state: RowState) -> Spans:
    """Pair the row's `listed` images with the tokens that stand for each."""
    pairs = decode_json(raw_row.get(IMAGE_SPANS)) or []
    state.used.add(IMAGE_SPANS)
    try:
        paired = zip(images_in("".join(listed), state), pairs, strict=True)
        spans = tuple(ImageSpan(image, int(start), int(stop)) for image, (start, stop) in paired)
        check_spans(spans, tokens.loss_mask)
    except (ValueError, TypeError, OverflowError):
        raise BadRowError(
            f"beside `input_ids`, images need `{IMAGE_SPANS}` as `sample` wrote them. Give `messages` and no ids"
        ) from None
    return spans


def _constraint(value: object) -> Constraint | None:
    try:
        return None if value is None else Constraint.from_json(decode_json(value))
    except ValueError as error:
        raise BadRowError(f"`{CONSTRAINT}` is not as `sample` wrote it: {error}") from None


def policy_field(policy: Policy) -> dict[str, Any]:
    """Return a policy as the value of a row's field."""
    return {"student_id": policy.student_id, "logprobs": [round(each, 3) + 0 for each in policy.logprobs.tolist()]}


def _policy(value: object, reply_tokens: int) -> Policy | None:
    """Undo `policy_field`. A reply whose length was edited is no longer what the student sampled, so it has none."""
    if value is None:
        return None
    fields = decode_json(value)
    student_id, logprobs = map(fields.get, ("student_id", "logprobs")) if isinstance(fields, dict) else (None, None)
    has_id = isinstance(student_id, str) and re.fullmatch("[0-9a-f]{16}", student_id)
    if not (has_id and isinstance(logprobs, list) and all(type(x) in (int, float) and -1e9 < x <= 0 for x in logprobs)):
        raise BadRowError(f"`{POLICY}` is not as `sample` wrote it. It needs a `student_id` and a list of `logprobs`")
    return Policy(str(student_id), np.array(logprobs, np.float32)) if len(logprobs) == reply_tokens else None


def _original(raw_row: Mapping[str, Any], listed: list[str], state: RowState) -> Text | Chat | None:
    """Read the chat or text that `sample` stores beside the ids. Returns None if neither is valid."""
    with suppress(BadRowError):
        if messages := read_messages(decode_json_list(raw_row.get("messages"), "messages"), "messages", state):
            tools = read_tools(raw_row.get("tools"), state, bare_functions=False)
            return Chat(tuple(with_images(messages, listed, state)), tools, read_template_kwargs(raw_row, state))
    return Text(text) if isinstance(text := raw_row.get("text"), str) else None


def _unpadded_slice(raw_row: Mapping[str, Any], length: int) -> slice:
    """Return the positions that are not padding. Padding may lie only at the two ends."""
    if raw_row.get("attention_mask") is None:
        return slice(0, length)
    values = _per_token_values(raw_row, "attention_mask", length)
    attended = np.flatnonzero(values)
    unpadded = slice(attended[0], attended[-1] + 1) if len(attended) else slice(0, 0)
    if (values[unpadded] != 1).any():
        raise BadRowError(
            "`attention_mask` may hold only 1, with 0 for padding at either end. Give each packed sequence its own row"
        )
    return unpadded


def _per_token_values(raw_row: Mapping[str, Any], name: str, length: int) -> NDArray[np.int64]:
    """Read a field that has one integer or boolean per token."""
    values = _integers(raw_row, name, {int, float, bool})
    if len(values) != length:
        raise BadRowError(f"`{name}` has {len(values)} entries for {length} tokens. Give one per token")
    return values


def _loss_mask(raw_row: Mapping[str, Any], input_ids: NDArray[np.int64], unpadded: slice) -> NDArray[np.bool_]:
    """Build the loss mask of the unpadded tokens, from `loss_mask` or else from `labels`."""
    name = next((name for name in ("loss_mask", "labels") if raw_row.get(name) is not None), None)
    if name is None:
        raise BadRowError(
            f"nothing says which of `input_ids` to learn; fields found: {list_fields(raw_row)}. "
            "Add `loss_mask` or `labels`"
        )
    values = _per_token_values(raw_row, name, len(input_ids))[unpadded]
    loss_mask = np.asarray(values != (0 if name == "loss_mask" else IGNORED_LABEL), dtype=np.bool_)
    if name == "loss_mask" and (values[loss_mask] != 1).any():
        raise BadRowError("`loss_mask` may hold only 0 and 1, or false and true")
    if name == "labels" and (values != input_ids[unpadded])[loss_mask].any():
        raise BadRowError(
            f"each of `labels` must be {IGNORED_LABEL} or the token at the same position. Do not shift them"
        )
    loss_mask[:1] = False  # nothing predicts the first token
    return loss_mask


def _integers(raw_row: Mapping[str, Any], name: str, types: set[type]) -> NDArray[np.int64]:
    """Read a flat list of whole numbers. `types` are the Python types that its items may have."""
    values = decode_json_list(raw_row[name], name)
    found = set(map(type, values)) if isinstance(values, list) else {object}
    if not found <= types or (float in found and any(value % 1 for value in values)):  # masks are often saved as 1.0
        raise BadRowError(f"`{name}` must be a flat list of whole numbers")
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError:
        raise BadRowError(f"`{name}` holds a number too large to be a token id") from None

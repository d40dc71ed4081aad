"""Saved vLLM responses with `prompt_logprobs`: entry t is the distribution that prompt token t came from."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from cachepipe.errors import InputError
from cachepipe.importers.captures import Capture, Row, existing_file, from_mappings, json_lines, parse, token_ids

_MINUS_INFINITY = -9999.0
_CHECKED_POSITIONS = 9


class VllmReader:
    expected = "a vLLM response"

    def __init__(self, source: str, tokenizer: Any) -> None:
        self.files, self._tokenizer = [existing_file(source)], tokenizer

    def rows(self) -> Iterator[Row]:
        for place, line in json_lines(self.files[0]):
            yield place, partial(self._captures, place, line)

    def _captures(self, place: str, line: bytes) -> list[Capture]:
        response = parse(place, line)
        # A chat response has its one prompt at the top; a completion has one in each choice.
        holders = [response] if response.get("prompt_logprobs") else response["choices"]
        captures = [_capture(holder) for holder in holders]
        for holder in holders[:1]:
            self._check_tokenizer(holder["prompt_logprobs"][1:_CHECKED_POSITIONS])
        # Several completions of one prompt each repeat it.
        return list({capture.input_ids.tobytes(): capture for capture in captures}.values())

    def _check_tokenizer(self, entries: list[dict[str, Any]]) -> None:
        """Only words are compared, since versions of vLLM write spaces and parts of characters differently."""
        named = {
            int(id_): (item.get("decoded_token") or "").strip(" Ġ▁") for entry in entries for id_, item in entry.items()
        }
        words = {id_: text for id_, text in named.items() if text.isascii() and text.isalpha()}
        wrong = [id_ for id_, text in words.items() if self._tokenizer.decode([id_]).strip() != text]
        if len(wrong) > max(2, len(words) / 2):
            raise InputError(
                f"token {wrong[0]} is {words[wrong[0]]!r} here, and {self._tokenizer.decode(wrong[:1])!r} in the "
                "tokenizer. Give the teacher's own as --tokenizer."
            )


def _capture(holder: dict[str, Any]) -> Capture:
    if not holder.get("prompt_logprobs") or not holder.get("prompt_token_ids"):
        raise InputError("the prompt's values or ids are absent. Request with prompt_logprobs and return_token_ids.")
    input_ids, entries = token_ids(holder["prompt_token_ids"]), holder["prompt_logprobs"]
    if (
        len(entries) != len(input_ids)
        or entries[0] is not None
        or any(str(id_) not in (entry or ()) for id_, entry in zip(input_ids[1:], entries[1:], strict=True))
    ):
        raise InputError(
            "prompt_logprobs is shifted or cut: it needs an entry for each prompt token that lists that token, and "
            "null for the first. Give the responses as vLLM sent them."
        )
    rows = [
        {id_: item["logprob"] for id_, item in entry.items() if item["logprob"] != _MINUS_INFINITY}
        for entry in entries[1:]
    ]
    return Capture(input_ids, *from_mappings(rows))

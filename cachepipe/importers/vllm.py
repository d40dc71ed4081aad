"""Saved vLLM responses with `prompt_logprobs`: entry t is the distribution that prompt token t came from."""

from collections.abc import Iterator
from typing import Any

from cachepipe.errors import InputError
from cachepipe.importers.captures import Capture, at, existing_file, from_mappings, json_lines, token_ids

_MINUS_INFINITY = -9999.0


class VllmReader:
    def __init__(self, source: str) -> None:
        self.files = [existing_file(source)]

    def rows(self) -> Iterator[tuple[str, list[Capture]]]:
        for place, response in json_lines(self.files[0]):
            with at(place, "a vLLM response"):
                # A chat response has its one prompt at the top; a completion has one in each choice.
                holders = [response] if response.get("prompt_logprobs") else response["choices"]
                captures = [_capture(holder) for holder in holders]
            # Several completions of one prompt each repeat it.
            yield place, list({capture.input_ids.tobytes(): capture for capture in captures}.values())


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

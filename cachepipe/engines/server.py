"""A vLLM or SGLang server as an `Engine`. Both take token ids, so nothing is tokenised twice."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.documents import Reply
from cachepipe.core.images import Spans
from cachepipe.core.prefixes import Ids
from cachepipe.engines.base import TOKEN_SERVERS, EngineError, Sampling, States, checked_reply, require_echo
from cachepipe.engines.connection import Answer, Connection, RefusedError, wait_for_answer
from cachepipe.engines.logprobs import Capture, sglang_capture, vllm_capture
from cachepipe.engines.long_rope import cure_for_length, original_length, vllm_rope_factors
from cachepipe.errors import CachepipeError, InputError, first_line
from cachepipe.models.loading import ModelSource
from cachepipe.runtime.background import DaemonPool

Result = TypeVar("Result")
POOLING_FLAGS = """--runner pooling --convert embed --pooler-config '{"task": "token_embed"}'"""
SHARING_FLAG = "--middleware cachepipe.engines.vllm_middleware.share_prefixes"
_MOST_MASS = 1.02  # of the listed tokens at one position, after rounding
# A server fills in what a request leaves out from the model's own defaults.
_NO_OTHER_RULES = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/(\w+)/?$")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ServedModel:
    """One of a server's models."""

    kind: str  # "vllm" or "sglang"
    name: str  # by which a request asks for it
    paths: tuple[str, ...]  # from which it was loaded: its own, and then its base model's if it is a LoRA adapter
    max_length: int | None

    @property
    def is_adapter(self) -> bool:
        return len(self.paths) > 1


def find_model(cards: list[dict[str, Any]], source: ModelSource, served_name: str | None, server: str) -> ServedModel:
    """Find the model of `source` among the entries of `/v1/models`. An adapter must be served as one, on its base."""
    candidates = cards
    if source.adapter_base:
        candidates = [card for card in cards if card.get("parent")]
        if not candidates:
            raise InputError(
                f"{source.name} is a LoRA adapter, and {server} has loaded none. Start it with the adapter, or merge "
                "the adapter with peft's merge_and_unload and use that model on both sides."
            )
    card = find_card(candidates, source, served_name, server)
    chain = [card]
    if card.get("parent"):
        bases = [each for each in cards if not each.get("parent")]
        chain.append(next((each for each in bases if each["id"] == card["parent"]), bases[0]))
        if source.adapter_base and not served_name:
            settings = source.settings.model_copy(update={"revision": None})
            find_card(chain[1:], replace(source, name=source.adapter_base, settings=settings), None, server)
    paths = tuple(str(each.get("root") or each["id"]) for each in chain)
    max_length = chain[-1].get("max_model_len")
    return ServedModel(card["owned_by"], card["id"], paths, None if max_length is None else int(max_length))


def find_card(cards: list[dict[str, Any]], source: ModelSource, served_name: str | None, server: str) -> dict[str, Any]:
    """Return the model's entry of `/v1/models`. An entry's `id` is an alias, and counts only as `served_name`."""
    for card in cards:
        if card["id"] == served_name if served_name else _is_source(str(card.get("root") or card["id"]), source):
            return card
    listed = ", ".join(f"{card['id']!r} from {card.get('root') or card['id']!r}" for card in cards[:5]) or "no model"
    if served_name:
        raise InputError(f"{server} has no model called {served_name!r}. It serves {listed}.")
    raise InputError(
        f"{server} serves {listed}, and not {source.name}. Start it with that model. If it is the same model under "
        "another name, set teacher.served_name to the name that it is served as."
    )


def _is_source(root: str, source: ModelSource) -> bool:
    path = Path(root)
    is_here = any((path / name).is_file() for name in ("config.json", "adapter_config.json"))
    if source.folder and is_here:  # both are on this machine, so look inside
        return path.resolve() == source.folder or replace(source, name=root).fingerprint == source.fingerprint
    if not source.folder and (snapshot := _SNAPSHOT.search(root)) and snapshot[2] != source.revision:
        return False
    theirs, ours = _hub_id(root), _hub_id(str(source.folder)) if source.folder else source.name
    if theirs and ours:
        return theirs.casefold() == ours.casefold()
    if ours:  # the server's folder is taken for the Hub model after which it is named
        return root == source.name or path.name.casefold() == Path(ours).name.casefold()
    return root in (source.name, str(source.folder))


def _hub_id(name: str) -> str | None:
    """Return the Hub id that `name` is, or that the snapshot at the path `name` was downloaded from."""
    if snapshot := _SNAPSHOT.search(name):
        return snapshot[1].replace("--", "/")
    return name if _HUB_ID.fullmatch(name) else None


class Server:
    """A connection to a server, which is checked to serve the model of `source`. `kind` is "vllm" or "sglang".

    Up to `requests` are in flight at once. States travel in `dtype`.
    """

    def __init__(
        self, source: ModelSource, settings: TeacherSettings, requests: int = 1, dtype: torch.dtype = torch.float32
    ) -> None:
        self._connection = connection = Connection(str(settings.server), settings.server_timeout)
        self.name, self._dtype, self._source = connection.name, dtype, source
        self._served_name = settings.served_name
        self._shares_prefixes = settings.share_prefixes and source.settings.share_prefixes
        self.block_size: int | None = None  # reported only by a server with our middleware
        self._vocab_size: int = source.config.get_text_config(decoder=True).vocab_size
        served = self._look_up(connection.request)
        self.kind, self.max_length, self._model = served.kind, served.max_length, served.name
        self.rope_factors = self._rope_factors(served)
        if self.kind == "sglang" and (original := original_length(source.config)):
            # One longer text would switch the factors of all the texts in its batch.
            self.max_length = min(self.max_length or original, original)
        self.cure_for_length = cure_for_length(source.config, self.max_length or 0)
        # SGLang's own route ignores a model's name, and runs the base model unless it is given this.
        self._adapter = {"lora_path": served.name} if served.is_adapter else {}

        def require_same() -> None:
            now = self._look_up(connection.request_once)
            if now.paths != served.paths:
                raise EngineError(f"{self.name} came back with another model than {source.name}. Start it with that.")
            if self._rope_factors(now) != self.rope_factors:
                raise EngineError(
                    f"{self.name} came back with a max_model_len of {now.max_length}, which changes this teacher's "
                    f"LongRoPE factors. Start it with {served.max_length}."
                )

        connection.after_gap = require_same
        self._pool = DaemonPool(requests)

    def version(self) -> str | None:
        """Ask the server for its version. A gateway in front of it may not pass that on."""
        with suppress(RefusedError), self._readable():
            return str(self._json("/version" if self.kind == "vllm" else "/server_info")["version"])
        return None

    def gives_states(self) -> bool:
        """Whether this is a pooling server. Any other server gives replies and log-probabilities."""
        try:
            return self.kind == "vllm" and bool(self._states([np.zeros(2, np.int64)]))
        except RefusedError as error:
            if error.status == 404:
                return False
            raise InputError(f"{error}\nStart it with {POOLING_FLAGS}.") from None

    def states(
        self, texts: Sequence[Ids], salt: str | None = None, images: Sequence[Spans] = ()
    ) -> Callable[[], list[States]]:
        if any(images):
            raise _no_images_error()
        return self._start(partial(self._states, texts, salt))

    def logprobs(self, texts: Sequence[Ids], top_k: int) -> Callable[[], list[Capture]]:
        """Request the `top_k` likeliest tokens after each token but the last. A row may also list the actual token."""
        return self._start(partial(self._vllm_logprobs if self.kind == "vllm" else self._sglang_logprobs, texts, top_k))

    def reply(self, prompt: Ids, sampling: Sampling, images: Spans = ()) -> Callable[[], Reply]:
        if images:
            raise _no_images_error()
        return self._start(partial(self._vllm_reply if self.kind == "vllm" else self._sglang_reply, prompt, sampling))

    def close(self) -> None:
        self._connection.closed = True
        self._pool.close()

    def _look_up(self, request: Callable[[str], Answer]) -> ServedModel:
        with self._readable():
            cards = json.loads(request("/v1/models")[1])["data"]
            if other := {str(card.get("owned_by")) for card in cards} - TOKEN_SERVERS:
                raise InputError(
                    f"{self.name} is run by {min(other)!r:.40}. Give one of vLLM or SGLang.",
                    "Other servers give only text, which `cachepipe sample --teacher` can write.",
                )
            # SGLang lists its base model's alias as the `root`, where vLLM lists the path.
            if any(card["owned_by"] == "sglang" for card in cards) and (path := self._sglang_path(request)):
                cards = [card if card.get("parent") else card | {"root": path} for card in cards]
            return find_model(cards, self._source, self._served_name, self.name)

    def _sglang_path(self, request: Callable[[str], Answer]) -> str | None:
        """Ask SGLang for its model's path. An answer is required unless `teacher.served_name` is set."""
        for route in ("/model_info", "/get_model_info"):  # the second is the route's earlier name
            with suppress(RefusedError):
                return str(json.loads(request(route)[1])["model_path"])
        if not self._served_name:
            raise InputError(
                f"{self.name} does not answer /model_info, so its model cannot be checked. If it is "
                f"{self._source.name}, set teacher.served_name to the name that it is served as."
            )
        return None

    def _rope_factors(self, served: ServedModel) -> str | None:
        """Which LongRoPE factors the server uses for our texts. None without LongRoPE, or if it does not say."""
        if served.kind == "sglang":
            return "short" if original_length(self._source.config) else None
        return vllm_rope_factors(self._source.config, served.max_length) if served.max_length else None

    def _states(self, texts: Sequence[Ids], salt: str | None = None) -> list[States]:
        body = {"model": self._model, "input": [text.tolist() for text in texts], "add_special_tokens": False}
        body |= {"task": "token_embed", "use_activation": False, "encoding_format": "bytes", "endianness": "little"}
        body |= {"cache_salt": salt} if salt else {}
        headers, data = self._connection.request("/pooling", body | {"embed_dtype": str(self._dtype).split(".")[1]})
        with self._readable():
            metadata = json.loads(headers["metadata"])
            values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            items = _in_order(metadata["data"])
            if any(first["end"] > second["start"] for first, second in pairwise(items)):
                raise ValueError("the states of two texts overlap")
            if (ran := metadata["usage"]["prompt_tokens"]) != sum(map(len, texts)):
                raise EngineError(
                    f"{self.name} was sent {sum(map(len, texts))} tokens, and ran {ran}. Check its flags."
                )
            rows = [values[item["start"] : item["end"]].view(self._dtype).view(item["shape"]) for item in items]
            self.block_size = max(0, int(metadata.get("block_size", 0))) or None
            counts = metadata.get("cached_tokens", [0] * len(rows))
            return [States(each, int(cached)) for each, cached in zip(rows, counts, strict=True)]

    def _vllm_logprobs(self, texts: Sequence[Ids], top_k: int) -> list[Capture]:
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k}  # it must write one token
        choices = self._completions([text.tolist() for text in texts], **options | _NO_OTHER_RULES)
        for text, choice in zip(texts, self._one_each(choices, texts), strict=True):
            require_echo(self.name, text, choice["prompt_token_ids"])
        try:
            captures = [vllm_capture(choice) for choice in choices]
        except InputError as error:
            raise ValueError(error.problem) from None
        for choice, capture in zip(choices, captures, strict=True):
            self._require_top_k(capture, choice["prompt_logprobs"][1:], top_k)
        return captures

    def _vllm_reply(self, prompt: Ids, sampling: Sampling) -> Reply:
        rules = _rules(sampling) | {"max_tokens": sampling.max_new_tokens, "seed": sampling.seed}
        if sampling.constraint:
            rules["structured_outputs"] = sampling.structured_outputs()
        if sampling.logprobs:
            rules["logprobs"] = 0
        if not self._shares_prefixes:
            rules["cache_salt"] = secrets.token_hex(16)
        try:
            (choice,) = self._completions([prompt.tolist()], **rules)
        except RefusedError as error:
            if error.status == 404 and self.gives_states():
                raise InputError(f"{self.name} is a pooling server, and cannot sample. Start a plain one.") from None
            raise
        require_echo(self.name, prompt, choice["prompt_token_ids"])
        logprobs, reason = (choice.get("logprobs") or {}).get("token_logprobs"), choice["finish_reason"]
        return checked_reply(self.name, choice["token_ids"], logprobs, reason, sampling, self._vocab_size)

    def _completions(self, prompts: list[list[int]], **options: Any) -> list[dict[str, Any]]:
        body = {"model": self._model, "prompt": prompts, "add_special_tokens": False, "return_token_ids": True}
        return _in_order(self._json("/v1/completions", body | options)["choices"])

    def _sglang_logprobs(self, texts: Sequence[Ids], top_k: int) -> list[Capture]:
        body = {"input_ids": [text.tolist() for text in texts], "sampling_params": {"max_new_tokens": 0}}
        answers = self._json(
            "/generate",
            body | {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": top_k} | self._adapter,
        )
        last_id = self._vocab_size - 1
        captures = []
        for text, answer in zip(texts, self._one_each(answers, texts), strict=True):
            echoed = [item[1] for item in answer["meta_info"]["input_token_logprobs"]]
            require_echo(self.name, np.where(text < last_id, text, 0), echoed)  # it writes the very last id as 0
            captures.append(sglang_capture(text, answer["meta_info"]))
            rows = answer["meta_info"]["input_top_logprobs"][1:]
            self._require_top_k(captures[-1], [{item[1] for item in row} for row in rows], top_k)
        return captures

    def _sglang_reply(self, prompt: Ids, sampling: Sampling) -> Reply:
        if sampling.constraint:
            raise InputError(f"{self.name} is SGLang. For constrained replies from it, set teacher.text_only = true.")
        rules = _rules(sampling) | {"max_new_tokens": sampling.max_new_tokens, "sampling_seed": sampling.seed}
        answer = self._json("/generate", {"input_ids": prompt.tolist(), "sampling_params": rules} | self._adapter)
        if (ran := answer["meta_info"]["prompt_tokens"]) != len(prompt):
            raise EngineError(f"{self.name} was sent {len(prompt)} tokens, and ran {ran}. Check its flags.")
        reason = answer["meta_info"]["finish_reason"]["type"]
        return checked_reply(self.name, answer["output_ids"], None, reason, sampling, self._vocab_size)

    def _require_top_k(self, capture: Capture, listed: Sequence[Sized], top_k: int) -> None:
        """Require that each position lists `top_k` different tokens of this model, with at most all of the mass."""
        if (fewest := min(map(len, listed), default=top_k)) < min(top_k, self._vocab_size):
            raise EngineError(f"{self.name} lists only {fewest} tokens at a position, and not {top_k}. Lower --top-k.")
        if ((capture.ids < 0) | (capture.ids >= self._vocab_size)).any():
            raise EngineError(f"{self.name} lists a token that is not one of the model's {self._vocab_size}.")
        if (np.exp(np.minimum(capture.logprobs, 1)).sum(1) > _MOST_MASS).any():
            raise EngineError(f"{self.name} gives values that are not log-probabilities. Check its --logprobs-mode.")

    def _one_each(self, answers: list[Any], texts: Sequence[Ids]) -> list[Any]:
        if len(answers) != len(texts):
            raise EngineError(f"{self.name} was sent {len(texts)} texts, and answered {len(answers)}. Check its log.")
        return answers

    def _json(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return json.loads(self._connection.request(route, body)[1])

    def _start(self, work: Callable[[], Result]) -> Callable[[], Result]:
        future = self._pool.submit(work)

        def result() -> Result:
            with self._readable():
                return wait_for_answer(future)

        return result

    @contextmanager
    def _readable(self) -> Iterator[None]:
        """Turn an error from parsing an answer into an `EngineError` that names the server."""
        try:
            yield
        except CachepipeError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
            raise EngineError(
                f"{self.name} sent an answer that is short or malformed ({self._connection.without_key(cause)}). "
                "Check that the URL is that of vLLM or SGLang itself."
            ) from None


def _in_order(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort the parts of an answer by their `index`, which must number the texts of the request."""
    items = sorted(items, key=lambda item: item["index"])
    if [item["index"] for item in items] != list(range(len(items))):
        raise ValueError("it repeats or skips a text")
    return items


def _rules(sampling: Sampling) -> dict[str, Any]:
    own = {"temperature": sampling.temperature, "top_p": sampling.top_p, "stop_token_ids": list(sampling.eos_ids)}
    return own | _NO_OTHER_RULES


def refuse_images_on_server(settings: TeacherSettings) -> None:
    if settings.server:
        raise _no_images_error()


def _no_images_error() -> InputError:
    return InputError(
        "The data has images, which cannot be sent to a server with token ids.",
        "Use --engine vllm. For a server's replies alone, run `sample` with teacher.text_only = true.",
    )

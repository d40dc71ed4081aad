"""Choose the `Teacher` for a recipe, and implement those that an engine runs: vLLM in this process, or a server."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import JsonValue

from cachepipe.cache.format.records import (
    Identity,
)
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import CacheSettings, TeacherSettings
from cachepipe.engines.base import Engine
from cachepipe.engines.connection import RefusedError
from cachepipe.engines.long_rope import vllm_rope_factors
from cachepipe.engines.server import POOLING_FLAGS, SHARING_FLAG, Server
from cachepipe.engines.vllm_engine import VllmEngine, precision, vllm_version
from cachepipe.errors import InputError
from cachepipe.models.devices import compute_dtype
from cachepipe.models.head import read_head
from cachepipe.models.loading import ModelSource
from cachepipe.models.processor import Processor
from cachepipe.producers.teacher.base import Scorer, Teacher, TokensOnly, model_identity
from cachepipe.producers.teacher.engine_scorer import REQUESTS, LogprobsScorer, StatesScorer, tapped_layers
from cachepipe.producers.teacher.transformers_teacher import TransformersTeacher

log = logging.getLogger(__name__)
_VLLM_MAX_LOGPROBS = 20  # unless the server was started with --max-logprobs
_ROPE_KEY = "longrope_factors"  # in a teacher's `engine_changes`
Begun = dict[str, Any]  # the `Identity.comparable()` fields of a resumed or reused cache


@dataclass(frozen=True)
class VllmTeacher:
    """A `Teacher` with one vLLM engine for each worker. It can store all that transformers can."""

    source: ModelSource
    settings: TeacherSettings
    begun: Begun = field(default_factory=dict)

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        ran = {"dtype": precision(self.settings, device), "engine": "vllm", "engine_version": vllm_version()}
        if set(cache.hidden) - {"final"} and self.settings.vllm.get("pipeline_parallel_size", 1) != 1:
            raise InputError("With pipeline_parallel_size, vLLM gives only the final states. Use tensor_parallel_size.")
        factors = vllm_rope_factors(self.source.config, self.settings.vllm.get("max_model_len"))
        changes = self.settings.engine_changes() | _rope_changes(factors, self.begun)
        return model_identity(self.source, tokenizer, cache, sparse_codec, engine_changes=changes, **ran)

    def placement(self, devices: list[torch.device], *, planned: bool) -> None:
        return None

    def load(self, identity: Identity, devices: list[torch.device], processor: Processor | None = None) -> Scorer:
        start = partial(
            VllmEngine, self.source, self.settings, devices, list(tapped_layers(identity)), processor=processor
        )
        return _states_scorer(self, identity, devices[0], start)


@dataclass(frozen=True)
class ServerTeacher:
    """A `Teacher` behind a URL. `connect` makes one."""

    source: ModelSource
    settings: TeacherSettings
    kind: str
    version: str | None
    top_k: int | None  # of its log-probabilities, or None if it gives states
    changes: dict[str, JsonValue]  # for the identity's `engine_changes`
    block_size: int | None = None  # of its prefix cache, if our requests can read that

    @classmethod
    def connect(
        cls,
        source: ModelSource,
        settings: TeacherSettings,
        cache: CacheSettings,
        finished: Identity | None,
        begun: Begun,
    ) -> "ServerTeacher":
        """Ask the server what it can give. A `finished` cache records the answer, so the server is then not needed."""
        if finished and (teacher := finished.teacher) and teacher.engine and not teacher.dtype:
            top_k = None if _needs_states(cache) or finished.targets.kind != "bucket" else finished.targets.top_k
            top_k = top_k and (cache.top_k if "top_k" in cache.model_fields_set else top_k)
            return cls(source, settings, teacher.engine, teacher.engine_version, top_k, teacher.engine_changes)
        if layers := [layer for layer in cache.hidden if layer != "final"]:
            raise InputError(f"A server gives only the final states, and not layer {layers[0]}. Use --engine vllm.")
        with closing(Server(source, settings)) as server:
            top_k = None if server.gives_states() else _logprobs_top_k(server, cache, begun)
            changes = _rope_changes(server.rope_factors, begun)
            if settings.share_prefixes and not (top_k or cache.hidden or server.block_size):
                log.info(
                    "%s computes shared prefixes again. To avoid that, start it with %s", server.name, SHARING_FLAG
                )
            return cls(source, settings, server.kind, server.version(), top_k, changes, server.block_size)

    def identity(self, tokenizer: Any, cache: CacheSettings, device: torch.device, sparse_codec: str) -> Identity:
        cache = cache.model_copy(update={"tail": "bucket", "top_k": self.top_k}) if self.top_k else cache
        ran = {"dtype": None, "engine": self.kind, "engine_version": self.version}  # a server does not tell its dtype
        return model_identity(self.source, tokenizer, cache, sparse_codec, engine_changes=self.changes, **ran)

    def placement(self, devices: list[torch.device], *, planned: bool) -> None:
        return None

    def load(self, identity: Identity, devices: list[torch.device], processor: Processor | None = None) -> Scorer:
        def connect() -> Server:
            dtype = compute_dtype(self.settings.dtype, devices[0])
            server = Server(self.source, self.settings, self.settings.requests or REQUESTS, dtype)
            if self.changes.get(_ROPE_KEY, server.rope_factors) != server.rope_factors:
                raise InputError(
                    f"{server.name} has changed its max_model_len, and so its LongRoPE factors. Run again."
                )
            return server

        if self.top_k:
            return LogprobsScorer(connect(), identity, self.settings)
        return _states_scorer(self, identity, devices[0], connect)


def _states_scorer(
    teacher: VllmTeacher | ServerTeacher, identity: Identity, device: torch.device, start: Callable[[], Engine]
) -> Scorer:
    """Put the lm_head on its device, and only then start the engine, which takes the memory that is left."""
    head = read_head(teacher.source, identity.targets.vocab_size, with_embeddings=bool(identity.hidden))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    lm_head = head.lm_head.to(device, compute_dtype(teacher.settings.dtype, device))
    is_tied = head.embeddings is head.lm_head.weight  # a cache then stores one file for both
    head = replace(head, lm_head=lm_head, embeddings=lm_head.weight if is_tied else head.embeddings)
    engine = start()
    try:
        return StatesScorer(engine, identity, teacher.settings, head)
    except BaseException:
        engine.close()
        raise


def _rope_changes(factors: str | None, begun: Begun) -> dict[str, JsonValue]:
    """Return the identity's entry for the LongRoPE `factors`. A cache that was begun without the entry gets none."""
    if factors is None:
        return {}
    teacher = begun.get("teacher") or {}
    if (engine := teacher.get("engine")) and _ROPE_KEY not in teacher.get(engine, {}):
        log.warning(
            "The stored cache does not record which LongRoPE factors its teacher used. The engine now uses the %s "
            "factors. If its max_model_len has changed since, start again with a new --out.",
            factors,
        )
        return {}
    return {_ROPE_KEY: factors}


def _needs_states(cache: CacheSettings) -> str | None:
    """Name a requested output that needs hidden states, or return None if log-probabilities are enough."""
    asked = {
        "exact targets (--exact, or rounds without rounds.sparse)": cache.exact,
        "hidden states": cache.hidden,
        "a temperature other than 1": cache.temperature != 1,
        "a sample of the tail": cache.tail == "sample" and "tail" in cache.model_fields_set,
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


def _logprobs_top_k(server: Server, cache: CacheSettings, begun: Begun) -> int:
    """Return how many log-probabilities to request. Raises unless the cache uses bucket targets."""
    better = f"A vLLM server that is started with {POOLING_FLAGS} gives states, and so every kind of target."
    if wanted := _needs_states(cache):
        raise InputError(f"{server.name} gives only log-probabilities, which cannot make {wanted}. {better}")
    stored = begun.get("targets", {})
    if "bucket" not in (cache.tail, stored.get("kind")):
        raise InputError(
            f"{server.name} gives only log-probabilities, which cannot make the default, unbiased targets. {better} "
            "Or add --tail bucket (in rounds, --set cache.tail=bucket) to store the likeliest tokens and the rest's "
            "mass. Such targets are biased, and cost quality: in our benchmark a student improves about a quarter less."
        )
    top_k, text = cache.top_k, np.arange(2)
    try:
        server.logprobs([text], top_k)()
    except RefusedError as error:
        if error.status != 400 or "top_k" in cache.model_fields_set or server.kind != "vllm":
            raise InputError(f"{error}\nStart it with --max-logprobs {top_k}, or give a lower --top-k.") from None
        server.logprobs([text], top_k := _VLLM_MAX_LOGPROBS)()
        log.warning("%s lists at most %d tokens. For more, start it with --max-logprobs 64.", server.name, top_k)
    if cache.tail != "bucket":
        log.warning(
            "The stored cache has bucket targets, which are biased and cost quality. The run goes on with them."
        )
    return top_k


def choose_teacher(
    model: ModelSource | None, recipe: Recipe, finished: Identity | None = None, begun: Begun | None = None
) -> Teacher:
    """Return the kind of teacher that the recipe asks for. Both `cache` and `rounds` use this.

    `finished` is the cache's identity, if the cache is finished. `begun` is the comparable identity of a resumed cache,
    or only the "teacher" entry of a reused cache.
    """
    if model is None or recipe.cache.tokens_only:
        return TokensOnly()
    if recipe.teacher.server:
        return ServerTeacher.connect(model, recipe.teacher, recipe.cache, finished, begun or {})
    if recipe.teacher.engine == "vllm":
        return VllmTeacher(model, recipe.teacher, begun or {})
    return TransformersTeacher(model, recipe.teacher)

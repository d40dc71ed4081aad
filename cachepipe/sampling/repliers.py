"""Generate the replies of `sample`, with a model in transformers or with an inference engine."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from transformers import GenerationConfig

from cachepipe.cache.format.records import json_checksum
from cachepipe.config.models import ModelSettings
from cachepipe.config.recipe import Recipe
from cachepipe.config.training import SampleSettings
from cachepipe.core.documents import Reply
from cachepipe.core.grammar import Grammar
from cachepipe.core.images import Spans
from cachepipe.core.prefixes import Ids
from cachepipe.engines.base import Engine, Sampling
from cachepipe.engines.long_rope import original_length, vllm_rope_factors
from cachepipe.engines.server import Server, refuse_images_on_server
from cachepipe.engines.vllm_engine import VllmEngine
from cachepipe.errors import InputError
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import available_devices, compute_dtype
from cachepipe.models.generation import CPU_BATCH_SIZE, batch_size, eos_token_ids, generate
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.placement import load_teacher_backbone
from cachepipe.models.prefix_cache import PrefixCache
from cachepipe.models.processor import Processor
from cachepipe.models.vocabulary import id_range
from cachepipe.student.build import StudentSpec, load_for_inference
from cachepipe.student.calibration import calibration_documents

log = logging.getLogger(__name__)
_REQUESTS = 256


class Question(NamedTuple):
    """The request for one reply."""

    prompt: Ids
    max_length: int  # of the prompt and the reply together
    seed: tuple[int, ...]
    source: str
    grammar: Grammar | None = None
    needs_logprobs: bool = False
    images: Spans = ()


class Replier(Protocol):
    """A loaded model that samples replies."""

    @property
    def eos_ids(self) -> Sequence[int]: ...

    @property
    def batch_size(self) -> int:
        """The number of replies to request together."""

    @property
    def ahead(self) -> int:
        """The number of further replies to queue while waiting for the current ones."""

    def start(self, questions: Sequence[Question]) -> Callable[[], list[Reply]]:
        """Request replies. Returns a function that waits for them, and returns them in order."""

    def close(self) -> None: ...


def rope_factors(recipe: Recipe, source: ModelSource) -> str | None:
    """Name the LongRoPE factors that the recipe's engine uses. None without LongRoPE, or if a server does not say."""
    engines = recipe.teacher
    if original_length(source.config) is None:
        return None
    if engines.runs_in == "transformers":
        return "chosen for each text"
    if not engines.server:
        return vllm_rope_factors(source.config, engines.vllm.get("max_model_len"))
    with closing(Server(source, engines)) as server:
        return server.rope_factors


def start_replier(recipe: Recipe, source: ModelSource, tokenizer: Any, processor: Processor | None = None) -> Replier:
    """Load the teacher or the student that `source` names, in the engine that `recipe.teacher` chooses."""
    engines, vocab_size = recipe.teacher, id_range(tokenizer.get_vocab())
    source = source.with_images(bool(processor))
    devices = available_devices(source.settings.devices, role=source.role)
    if engines.runs_in == "transformers":
        if source.role == "teacher":
            backbone = load_teacher_backbone(source, engines, devices[: engines.span], fuse=False)
        else:
            student = StudentSpec(source, tokenizer, recipe.student, recipe.lora, recipe.train.seed)
            dtype = compute_dtype(recipe.student.dtype, devices[0])
            model = load_for_inference(student, dtype, devices[0], calibration_documents(recipe, devices[0]))
            backbone = _student_backbone(model, recipe.student, devices[0])
        eos_ids = eos_token_ids(backbone.model.generation_config, tokenizer)
        return TransformersReplier(backbone, recipe.sample, eos_ids, vocab_size, backbone.prefix_cache(), processor)
    if source.role == "student" and (changes := recipe.student.changes()):
        raise InputError(f"An engine runs the student as it is stored, so leave student.{min(changes)} out.")
    eos_ids = eos_token_ids(source.generation_config(GenerationConfig.from_model_config(source.config)), tokenizer)
    requests = engines.requests or _REQUESTS
    engine: Engine
    if engines.server:
        if processor:
            refuse_images_on_server(engines)
        engine = Server(source, engines, requests)
    else:
        settings = engines.model_copy(update={"dtype": source.settings.dtype})
        engine = VllmEngine(source, settings, devices[: engines.span], None, processor=processor)
    # Replies are saved in order, so queue more than can run at once. Otherwise one long reply would idle the engine.
    return EngineReplier(engine, recipe.sample, eos_ids, vocab_size, 4 * requests)


def _student_backbone(model: Model, settings: ModelSettings, device: torch.device) -> Backbone:
    """Probe a student for sharing prefixes. One that fails the probe cannot be trained, but can still be sampled."""
    backbone = Backbone(model, device, settings.layout, share_prefixes=settings.share_prefixes)
    if settings.share_prefixes:
        try:
            backbone.probe()
        except InputError as error:
            log.info("Prefixes are not shared. %s", error.problem)
    return backbone


@dataclass(frozen=True)
class TransformersReplier:
    backbone: Backbone
    settings: SampleSettings
    eos_ids: Sequence[int]
    vocab_size: int
    kept: PrefixCache | None
    processor: Processor | None = None
    ahead: int = 0

    @property
    def batch_size(self) -> int:
        return batch_size(self.backbone, self.settings)

    def start(self, questions: Sequence[Question]) -> Callable[[], list[Reply]]:
        return partial(
            generate,
            self.backbone,
            [each.prompt for each in questions],
            [each.seed for each in questions],
            self.settings,
            max_length=[each.max_length for each in questions],
            eos_ids=self.eos_ids,
            vocab_size=self.vocab_size,
            kept=self.kept,
            grammars=[each.grammar for each in questions],
            images=[each.images for each in questions],
            processor=self.processor,
        )

    def close(self) -> None:
        self.backbone.counts.log("The prompts")


@dataclass(frozen=True)
class EngineReplier:
    engine: Engine
    settings: SampleSettings
    eos_ids: Sequence[int]
    vocab_size: int
    ahead: int

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size or CPU_BATCH_SIZE

    def start(self, questions: Sequence[Question]) -> Callable[[], list[Reply]]:
        try:
            pending = [self.engine.reply(each.prompt, self._sampling(each), each.images) for each in questions]
        except InputError as error:  # raised later, so that the earlier replies are saved first
            return partial(_raise, error)
        return lambda: [self._known(wait()) for wait in pending]

    def close(self) -> None:
        self.engine.close()

    def _sampling(self, question: Question) -> Sampling:
        settings, length = self.settings, len(question.prompt)
        tokens = settings.longest_reply(question.max_length - length)
        if not settings.max_new_tokens and length < (self.engine.max_length or 0):
            # An engine that scores this text may need one more position after it.
            tokens = min(tokens, max(1, (self.engine.max_length or 0) - length - 1))
        if length + tokens > (self.engine.max_length or length + tokens):
            raise InputError(
                f"{question.source} and its reply may take {length + tokens} tokens, and the engine takes only "
                f"{self.engine.max_length}. {self.engine.cure_for_length}"
            )
        seed, grammar = int(json_checksum(question.seed)[:15], 16), question.grammar
        constraint = grammar.constraint if grammar else None
        return Sampling(
            settings.temperature, settings.top_p, tokens, self.eos_ids, seed, constraint, question.needs_logprobs
        )

    def _known(self, reply: Reply) -> Reply:
        """Truncate a reply at the first id beyond the vocabulary. An engine may sample the lm_head's padding rows."""
        return reply.first(int(np.append(reply.ids >= self.vocab_size, True).argmax()))


def _raise(error: Exception) -> list[Reply]:
    raise error

"""Sample replies from a model, reproducibly and without the model's own sampling defaults."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from cachepipe.config.training import SampleSettings
from cachepipe.core.documents import Reply, Tokenized
from cachepipe.core.grammar import Cursor, Grammar
from cachepipe.core.images import Spans
from cachepipe.core.prefixes import Ids
from cachepipe.errors import CachepipeError
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import is_out_of_memory
from cachepipe.models.image_backbone import padded_image_inputs
from cachepipe.models.introspection import config_setting, text_config
from cachepipe.models.loading import Model
from cachepipe.models.prefix_cache import PrefixCache
from cachepipe.models.processor import Processor
from cachepipe.models.sampler import Sampler, Text
from cachepipe.models.slots import continue_in_slots

log = logging.getLogger(__name__)
CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 128


def eos_token_ids(generation_config: Any, tokenizer: Any, more: Sequence[int] = ()) -> list[int]:
    """Return the sorted ids that end a reply: those of the generation config, the tokenizer's EOS, and `more`."""
    configured = generation_config.eos_token_id
    eos_ids = configured if isinstance(configured, list) else [configured]
    return sorted({*eos_ids, tokenizer.eos_token_id, *more} - {None})


@torch.no_grad()
def generate(
    backbone: Backbone,
    prompts: Sequence[Ids],
    seeds: Sequence[Sequence[int]],
    settings: SampleSettings,
    *,
    max_length: int | Sequence[int],
    eos_ids: Sequence[int],
    vocab_size: int,
    kept: PrefixCache | None = None,
    grammars: Sequence[Grammar | None] = (),
    images: Sequence[Spans] = (),
    processor: Processor | None = None,
) -> list[Reply]:
    """Sample a reply to each prompt, and return the replies in the order of `prompts`.

    A reply ends after one of `eos_ids`, after `settings.max_new_tokens` tokens if that is set, or when the prompt and
    reply together reach `max_length`, which may be given per prompt. The EOS token is included. Only ids below
    `vocab_size` are sampled. Each prompt has its own seed, so its reply does not depend on the rest of the batch.
    Pass `kept` to keep frequent prefixes from one call to the next. `grammars` may have one for each prompt, which
    its reply then follows. `images` may have each prompt's, with the spans that the model's `processor` writes.

    If the backbone shares prefixes, a waiting prompt takes over the batch slot of a finished text, so pass several
    batches of prompts at once. Other models, texts with images and texts longer than `backbone.widest_batch()` run in
    padded batches.
    """
    kept = kept or backbone.prefix_cache()
    sampler = Sampler(
        settings, vocab_size, eos_ids, backbone.model.name_or_path, processor.reserved_ids if processor else ()
    )
    rooms = np.subtract(max_length, [len(prompt) for prompt in prompts]).tolist()
    texts = [
        Text(prompt, len(prompt), len(prompt) + settings.longest_reply(room), seed, grammar)
        for prompt, room, seed, grammar in zip(prompts, rooms, seeds, grammars or [None] * len(prompts), strict=True)
    ]
    for text, spans in zip(texts, images, strict=False):
        text.images = spans
    # With latent attention, transformers may cache a latent that is far smaller than the keys and values.
    has_slots = kept is not None and not config_setting(text_config(backbone.model), "kv_lora_rank")
    widest = backbone.widest_batch()
    size = batch_size(backbone, settings)  # halved after running out of memory, for this call only
    by_length = sorted(texts, key=lambda text: text.start)
    # A stack. A batch is always taken from a single group.
    groups = [[text for text in by_length if bool(text.images) == has_images] for has_images in (True, False)]
    with _without_generation_defaults(backbone.model):
        while groups:
            if not (waiting := [text for text in groups.pop() if text.room()]):
                continue
            if has_slots and not waiting[0].images and (batch := [text for text in waiting if text.room(widest)]):
                run = partial(continue_in_slots, backbone, batch, sampler, size, kept)
            else:
                batch = [text for text in waiting[:size] if text.room(widest)] or waiting[:1]
                run = partial(_continue_padded, backbone, batch, sampler, processor)
            if _fits_in_memory(run):
                taken = set(batch)
                groups += [[text for text in waiting if text not in taken], batch]
            else:
                if not (kept and kept.give_up_half()):
                    unfinished = sum(text.room(widest) > 0 for text in batch) or 1
                    size = _halved(settings, min(size, unfinished))
                groups.append(waiting)
    return [text.reply() for text in texts]


def batch_size(backbone: Backbone, settings: SampleSettings) -> int:
    """Return the number of prompts per batch. GPU decoding is bound by the host, so a large batch is almost free."""
    default = _GPU_BATCH_SIZE if backbone.device.type == "cuda" else CPU_BATCH_SIZE
    return settings.batch_size or default


def _halved(settings: SampleSettings, failed: int) -> int:
    """Return the next batch size after `failed` prompts ran out of memory. Raises if the user set the size."""
    if settings.batch_size or failed == 1:
        cure = "sample.batch_size" if failed > 1 else "--max-length or --max-new-tokens"
        raise CachepipeError(f"Out of memory answering {failed} prompts. Lower {cure}.")
    torch.cuda.empty_cache()
    log.info("Out of memory answering %d prompts; trying %d at a time.", failed, failed // 2)
    return failed // 2


def _fits_in_memory(run: Callable[[], None]) -> bool:
    """Call `run`, and return False if it ran out of memory."""
    try:
        run()
    except Exception as error:
        if is_out_of_memory(error):
            return False
        raise
    return True


class _SeededTokens(LogitsProcessor):
    """Leave a finite score only for the token that the sampler draws, so that transformers' greedy search picks it.

    `uniforms` is [batch, max_new_tokens], and each step uses one column. With cursors, the host must read each token.
    """

    def __init__(self, sampler: Sampler, uniforms: Tensor, cursors: Sequence[Cursor | None]) -> None:
        self._sampler, self._uniforms = sampler, iter(uniforms.T)
        self._cursors = cursors if any(cursors) else ()
        self.logprobs: list[Tensor] = []  # for each step, those of the chosen tokens [batch]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        tokens, logprobs = self._sampler.draw(scores, next(self._uniforms), self._cursors)
        self.logprobs.append(logprobs)
        for cursor, token in zip(self._cursors, tokens.tolist() if self._cursors else (), strict=True):
            if cursor:
                cursor.advance(token)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)


class _OwnLimits(StoppingCriteria):
    """End each sequence of a batch at its own length, padding included. `ends` is [batch]."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        return self._ends <= input_ids.shape[1]


def _continue_padded(backbone: Backbone, texts: Sequence[Text], sampler: Sampler, processor: Processor | None) -> None:
    """Continue the texts as one batch in transformers.

    A finished text keeps running with its batch. A batch of several texts therefore pauses before its longest text
    passes `backbone.widest_batch()`, which may leave texts unfinished.
    """
    room = backbone.widest_batch() - max(len(text.ids) for text in texts) if len(texts) > 1 else np.inf
    limits = [int(min(text.room(), room)) for text in texts]
    uniforms = torch.stack([text.uniforms(max(limits)) for text in texts]).to(backbone.device)
    seeded = _SeededTokens(sampler, uniforms, [text.cursor() for text in texts])
    prompts, inputs = [text.ids for text in texts], {}
    if texts[0].images:
        assert processor
        shown = processor.with_pixels([Tokenized.prompt(each.ids, each.images) for each in texts])
        prompts, spans = [each.input_ids for each in shown], [each.images for each in shown]
        inputs = padded_image_inputs(list(map(len, prompts)), spans, backbone.model.dtype, "left")
    padded = _generate_padded(backbone, prompts, inputs, seeded, limits, sampler.eos_ids).cpu().numpy()
    logprobs = torch.stack(seeded.logprobs, 1).cpu().numpy()
    sampler.require_finite(logprobs)
    for text, row, row_logprobs, limit in zip(texts, padded, logprobs, limits, strict=True):
        text.extend(row[:limit], row_logprobs[:limit], sampler.eos_ids)


def _generate_padded(
    backbone: Backbone,
    prompts: list[Ids],
    image_inputs: dict[str, Tensor],
    seeded: _SeededTokens,
    limits: list[int],
    eos_ids: Sequence[int],
) -> Tensor:
    """Run transformers' `generate` on left-padded prompts. Returns the new ids, with padding after each end."""
    pad_left = partial(pad_sequence, batch_first=True, padding_side="left")
    input_ids = pad_left([torch.from_numpy(prompt) for prompt in prompts])
    attention_mask = pad_left([torch.ones(len(prompt), dtype=torch.long) for prompt in prompts])
    config = GenerationConfig(
        max_new_tokens=max(limits), eos_token_id=list(eos_ids) or None, pad_token_id=0, use_cache=True
    )
    ends = torch.tensor(limits) + input_ids.shape[1]
    backbone.reset_rope()
    with backbone.plain():
        output: Tensor = backbone.model.generate(
            input_ids=input_ids.to(backbone.device),
            attention_mask=attention_mask.to(backbone.device),
            **{name: tensor.to(backbone.device) for name, tensor in image_inputs.items()},
            generation_config=config,
            logits_processor=LogitsProcessorList([seeded]),
            stopping_criteria=StoppingCriteriaList([_OwnLimits(ends.to(backbone.device))]),
        )
    backbone.counts.add(sum(map(len, prompts)), sum(map(len, prompts)))
    return output[:, input_ids.shape[1] :]


@contextmanager
def _without_generation_defaults(model: Model) -> Iterator[None]:
    """Temporarily replace the model's generation config with an empty one.

    The defaults that a model ships with, such as top-k or a repetition penalty, would make the replies off-policy.
    """
    saved, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = saved

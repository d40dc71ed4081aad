"""Sample replies from a model, reproducibly and without the model's own sampling defaults."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from cachepipe.config.training import SampleSettings
from cachepipe.core.documents import Reply
from cachepipe.core.grammar import Cursor, Grammar, apply_masks_
from cachepipe.core.prefixes import Ids
from cachepipe.core.tensors import move, seeded_uniforms
from cachepipe.errors import CachepipeError
from cachepipe.models.backbone import Backbone
from cachepipe.models.decoding import Decoder
from cachepipe.models.devices import is_out_of_memory
from cachepipe.models.introspection import config_setting, text_config
from cachepipe.models.loading import Model
from cachepipe.models.prefix_cache import PrefixCache
from cachepipe.runtime.liveness import note_progress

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
) -> list[Reply]:
    """Sample a reply to each prompt, and return the replies in the order of `prompts`.

    A reply ends after one of `eos_ids`, after `settings.max_new_tokens` tokens if that is set, or when the prompt and
    reply together reach `max_length`, which may be given per prompt. The EOS token is included. Only ids below
    `vocab_size` are sampled. Each prompt has its own seed, so its reply does not depend on the rest of the batch.
    Pass `kept` to keep frequent prefixes from one call to the next. `grammars` may have one for each prompt, which
    its reply then follows.
    """
    kept = kept or backbone.prefix_cache()
    starts = [len(prompt) for prompt in prompts]
    rooms = np.subtract(max_length, starts).tolist()
    ends = [start + settings.longest_reply(room) for start, room in zip(starts, rooms, strict=True)]
    texts, widest = list(prompts), backbone.widest_batch()
    logprobs = [np.zeros(0, np.float32) for _ in prompts]
    size = batch_size(backbone, settings)  # halved after running out of memory, for this call only
    # A stack of groups of unfinished texts. A batch is always taken from a single group.
    groups = [sorted((index for index, room in enumerate(rooms) if room > 0), key=starts.__getitem__)]
    with _without_generation_defaults(backbone.model):
        while groups:
            if not (waiting := groups.pop()):
                continue
            batch = [index for index in waiting[:size] if len(texts[index]) < widest] or waiting[:1]
            limits = [ends[index] - len(texts[index]) for index in batch]
            if len(batch) > 1:
                # A finished text keeps running with its batch. The batch therefore pauses before its longest text
                # passes the model's last position, and the unfinished texts continue in a new batch.
                room = widest - max(len(texts[index]) for index in batch)
                limits = [int(min(limit, room)) for limit in limits]
            drawn = {index: len(texts[index]) - starts[index] for index in batch}
            uniforms = torch.stack([seeded_uniforms(seeds[i], done + max(limits))[done:] for i, done in drawn.items()])
            cursors = [
                each.cursor(texts[index][starts[index] :].tolist()) if grammars and (each := grammars[index]) else None
                for index in batch
            ]
            sampler = _SeededSampler(uniforms.to(backbone.device), settings, vocab_size, cursors)
            padded = _generate_batch(backbone, [texts[index] for index in batch], sampler, limits, eos_ids, kept)
            if padded is None:
                size = size if kept and kept.give_up_half() else _halved(settings, len(batch))
                groups.append(waiting)
                continue
            paused = []
            for index, row, row_logprobs, limit in zip(batch, padded, sampler.logprobs(), limits, strict=True):
                # Truncate after the first EOS. Padding cannot be stripped by its id, which may also be a real token.
                eos_positions = np.flatnonzero(np.isin(row[:limit], eos_ids))
                new = slice(eos_positions[0] + 1 if len(eos_positions) else limit)
                texts[index] = np.append(texts[index], row[new])
                logprobs[index] = np.append(logprobs[index], row_logprobs[new])
                if not len(eos_positions) and len(texts[index]) < ends[index]:
                    paused.append(index)
            groups += [[index for index in waiting if index not in drawn], paused]
    return [Reply(text[start:], own) for text, start, own in zip(texts, starts, logprobs, strict=True)]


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


class _SeededSampler(LogitsProcessor):
    """Sample each sequence's next token with that sequence's own random numbers, by inverting the CDF.

    `uniforms` is [batch, max_new_tokens], and each step uses one column. Only the sampled token keeps a finite score,
    so transformers' greedy search picks it. A temperature of 0 selects the most likely token. After generation,
    `finite` tells whether the logits were finite at every step. A sequence with a cursor draws only the tokens that its
    grammar allows, for which the host must read each token.
    """

    def __init__(
        self, uniforms: Tensor, settings: SampleSettings, vocab_size: int, cursors: Sequence[Cursor | None] = ()
    ) -> None:
        self._cursors = cursors if any(cursors) else ()
        self._uniforms, self._vocab_size = iter(uniforms.T), vocab_size
        self._temperature, self._top_p = settings.temperature, settings.top_p
        self.finite = torch.ones((), dtype=torch.bool, device=uniforms.device)
        self._probs: list[Tensor] = []  # for each step, those of the chosen tokens [batch, 1]

    def logprobs(self) -> NDArray[np.float32]:
        """Return the log-probability [batch, steps] with which each token was drawn."""
        return torch.cat(self._probs, 1).log().float().cpu().numpy()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        return torch.full_like(scores, -torch.inf).scatter_(1, self.draw(scores), 0)

    def draw(self, scores: Tensor) -> Tensor:
        """Return the next tokens [batch, 1]."""
        note_progress()
        logits = scores[:, : self._vocab_size]
        self.finite &= logits.amax(1).isfinite().all()
        if self._cursors:
            logits = apply_masks_(logits.clone(), [cursor.mask() if cursor else None for cursor in self._cursors])
        if self._temperature:
            probs = (logits.double() / self._temperature).softmax(1)
            if self._top_p < 1:  # keep the smallest set of top tokens whose mass reaches top_p
                falling, ids = probs.sort(dim=1, descending=True, stable=True)
                probs = probs.scatter(1, ids, falling * (falling.cumsum(1) - falling < self._top_p))
            cdf = probs.cumsum(1)
            chosen = torch.searchsorted(cdf, next(self._uniforms)[:, None] * cdf[:, -1:], right=True)
            self._probs.append(probs.gather(1, chosen.clamp_(max=logits.shape[1] - 1)) / cdf[:, -1:])
        else:
            chosen = logits.argmax(1, keepdim=True)
            self._probs.append(torch.ones_like(chosen, dtype=torch.float32))
        for cursor, token in zip(self._cursors, chosen[:, 0].tolist() if self._cursors else (), strict=True):
            if cursor:
                cursor.advance(token)
        return chosen


class _OwnLimits(StoppingCriteria):
    """End each sequence of a batch at its own length, padding included. `ends` is [batch]."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        return self._ends <= input_ids.shape[1]


def _generate_batch(
    backbone: Backbone,
    prompts: list[Ids],
    sampler: _SeededSampler,
    limits: list[int],
    eos_ids: Sequence[int],
    kept: PrefixCache | None,
) -> Ids | None:
    """Continue the prompts, with a separate limit of new tokens for each.

    Returns the new ids [batch, steps], or None if memory ran out. Entries after an EOS or a limit are arbitrary.
    """
    fits = max(map(len, prompts)) + max(limits) <= backbone.widest_batch()
    # With latent attention, transformers may cache a latent that is far smaller than the keys and values.
    is_latent = config_setting(text_config(backbone.model), "kv_lora_rank")
    try:
        if kept and fits and not is_latent:
            replies = _decode(backbone, prompts, sampler, limits, eos_ids, kept)
        else:
            replies = _generate_padded(backbone, prompts, sampler, limits, eos_ids)
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    if not sampler.finite:
        raise CachepipeError(f"{backbone.model.name_or_path} gave NaN or Inf while sampling. Check its weights.")
    return replies.cpu().numpy()


def _decode(
    backbone: Backbone,
    prompts: list[Ids],
    sampler: _SeededSampler,
    limits: list[int],
    eos_ids: Sequence[int],
    kept: PrefixCache,
) -> Tensor:
    """Compute the prompts' shared prefixes once, and then sample until every text has ended."""
    decoder = Decoder(backbone, [torch.from_numpy(prompt) for prompt in prompts], kept)
    stops, ends = (move(torch.tensor(each, dtype=torch.int64), backbone.device) for each in (list(eos_ids), limits))
    tokens: list[Tensor] = []
    ended = torch.zeros_like(ends, dtype=torch.bool)
    while True:
        tokens.append(sampler.draw(decoder.logits)[:, 0])
        ended |= (tokens[-1][:, None] == stops).any(1) | (ends <= len(tokens))
        if ended.all():
            return torch.stack(tokens, 1)
        decoder.append(tokens[-1])


def _generate_padded(
    backbone: Backbone, prompts: list[Ids], sampler: _SeededSampler, limits: list[int], eos_ids: Sequence[int]
) -> Tensor:
    """Run transformers' `generate` on left-padded prompts."""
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
            generation_config=config,
            logits_processor=LogitsProcessorList([sampler]),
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

"""Time a model in transformers, which answers prompts in batches."""

import copy
import time
from collections.abc import Sequence

import torch

from cachepipe.config.training import SampleSettings
from cachepipe.core.prefixes import Ids
from cachepipe.models.generation import generate
from cachepipe.models.placement import load_teacher_backbone
from cachepipe.models.prefix_cache import PrefixCache
from cachepipe.models.vocabulary import id_range
from cachepipe.timing.contenders import Contender
from cachepipe.timing.memory import MemoryMeter, weight_bytes
from cachepipe.timing.timer import Measurement, Memory, Workload


class TransformersTimer:
    """A `Timer`. A batch's replies are returned together, so they all have the batch's latency."""

    def __init__(
        self, contender: Contender, workload: Workload, temperature: float, devices: list[torch.device]
    ) -> None:
        self._workload, self._temperature = workload, temperature
        self._eos_ids, self._vocab_size = contender.eos_ids, id_range(contender.tokenizer.get_vocab())
        self._meter = MemoryMeter(devices)
        self._backbone = load_teacher_backbone(contender.source, contender.settings, devices, fuse=False)
        self._meter.reset_peak()
        self._primed = self._backbone.prefix_cache()
        if self._primed:  # it keeps a prefix that several prompts of a batch share
            self._generate([workload.primer] * 2, [1, 1], range(2), self._primed)

    def measure(self, count: int, concurrency: int) -> Measurement:
        first_tokens, _, _ = self._answer([1] * count, concurrency)
        latencies, replies, seconds = self._answer(self._workload.limits[:count], concurrency)
        return Measurement(seconds, latencies, first_tokens, replies)

    def memory(self) -> Memory:
        weights = weight_bytes([self._backbone.model])
        return Memory(weights, self._meter.peak(weights))

    def close(self) -> None:
        del self._backbone, self._primed

    def _answer(self, limits: Sequence[int], concurrency: int) -> tuple[list[float], list[Ids], float]:
        """Answer a prompt for each limit. Returns each reply's seconds, the replies, and the seconds in all."""
        kept, prompts = copy.deepcopy(self._primed), self._workload.prompts
        latencies, replies, total = list[float](), list[Ids](), 0.0
        for start in range(0, len(limits), concurrency):
            batch = range(start, min(start + concurrency, len(limits)))
            started = time.perf_counter()
            replies += self._generate([prompts[each] for each in batch], [limits[each] for each in batch], batch, kept)
            seconds = time.perf_counter() - started  # the replies are on the host, so a GPU has finished too
            latencies += [seconds] * len(batch)
            total += seconds
        return latencies, replies, total

    def _generate(self, prompts: list[Ids], limits: list[int], seeds: range, kept: PrefixCache | None) -> list[Ids]:
        replies = generate(
            self._backbone,
            prompts,
            [[seed] for seed in seeds],
            SampleSettings(temperature=self._temperature, batch_size=len(prompts)),
            max_length=[len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)],
            eos_ids=self._eos_ids,
            vocab_size=self._vocab_size,
            kept=kept,
        )
        return [reply.ids for reply in replies]

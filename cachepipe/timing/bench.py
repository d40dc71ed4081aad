"""`cachepipe bench`: load, warm up and time each model in turn, several times over."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from cachepipe.cache.locate import open_ledger
from cachepipe.cache.sharing import local_teacher
from cachepipe.config.comparing import BenchOptions
from cachepipe.config.recipe import Recipe
from cachepipe.errors import InputError
from cachepipe.models.devices import available_devices
from cachepipe.results.comparing import BenchResult, TimedModel, Timing
from cachepipe.runtime.logs import progress
from cachepipe.timing.contenders import Contender, open_contenders
from cachepipe.timing.memory import release_memory
from cachepipe.timing.prompts import workloads_from_cache, workloads_from_data
from cachepipe.timing.statistics import Speed, speedup, spread
from cachepipe.timing.timer import Measurement, Memory, Timer, Workload
from cachepipe.timing.transformers_timer import TransformersTimer
from cachepipe.timing.vllm_timer import VllmTimer


@dataclass(frozen=True)
class _Record:
    """A contender, and what has been measured of it. Each list has an entry for each repeat."""

    contender: Contender
    workload: Workload
    by_concurrency: dict[int, list[Measurement]] = field(default_factory=dict)
    memories: list[Memory] = field(default_factory=list)


def bench_models(recipe: Recipe, options: BenchOptions) -> BenchResult:
    """Time models on the same prompts, and compare each with the first.

    Only one model is loaded at a time, so the machine's speed may drift between them. The models therefore take turns,
    in an order that reverses with each repeat, and the spread between the repeats enters every interval.
    """
    records = _plan(recipe, options)
    devices = available_devices(recipe.teacher.devices, role="teacher")[: recipe.teacher.span]
    turns = [record for repeat in range(options.repeats) for record in records[:: -1 if repeat % 2 else 1]]
    with progress("bench", total=len(turns), unit="step") as bar:
        for record in turns:
            _take_turn(record, options, devices)
            release_memory()
            bar.update()
    return BenchResult(
        engine=recipe.teacher.engine,
        device=_describe(devices),
        prompts=len(records[0].workload.prompts),
        repeats=options.repeats,
        max_new_tokens=options.max_new_tokens,
        models=[_summary(record, records[0], options) for record in records],
    )


def _plan(recipe: Recipe, options: BenchOptions) -> list[_Record]:
    """Check the models, and choose their prompts."""
    if not options.model:
        raise InputError("Give --model, once for each model to time.")
    if options.manifest:
        (ledger := open_ledger(options.manifest, recipe.storage)).require_manifest()
        ledger.refuse_images("`bench`")
        cached = local_teacher(ledger.plan)
        contenders = open_contenders(recipe, options, recipe.teacher.model or (cached.name if cached else None))
        workloads = workloads_from_cache(ledger, recipe, options, contenders)
    elif recipe.data.sources:
        contenders = open_contenders(recipe, options, recipe.teacher.model)
        workloads = workloads_from_data(recipe, options, contenders)
    else:
        raise InputError("Give the prompts, as --data or --manifest.")
    return list(map(_Record, contenders, workloads))


def _take_turn(record: _Record, options: BenchOptions, devices: list[torch.device]) -> None:
    """Load one model, add its measurements to its record, and unload it."""
    start = VllmTimer if record.contender.settings.engine == "vllm" else TransformersTimer
    timer: Timer = start(record.contender, record.workload, options.temperature, devices)
    with closing(timer):
        for concurrency in options.concurrencies:
            timer.measure(concurrency, concurrency)  # the warm-up: kernels load, and the allocator grows
            measurement = timer.measure(len(record.workload.prompts), concurrency)
            record.by_concurrency.setdefault(concurrency, []).append(measurement)
        record.memories.append(timer.memory())


def _describe(devices: Sequence[torch.device]) -> str:
    if devices[0].type == "cpu":
        return f"CPU, {torch.get_num_threads()} thread(s)"
    return f"{len(devices)} x {torch.cuda.get_device_name(devices[0])}"


def _summary(record: _Record, baseline: _Record, options: BenchOptions) -> TimedModel:
    contender = record.contender
    return TimedModel(
        model=contender.source.name,
        draft=contender.draft,
        reads_context=record.workload.reads_context,
        prompt_tokens=fmean(map(len, record.workload.prompts)),
        parameters=contender.parameters,
        weight_bytes=record.memories[0].weights,
        # A process's first load also takes memory for libraries, so the lowest peak is the model's own.
        peak_memory_bytes=min((each.peak for each in record.memories if each.peak is not None), default=None),
        timings=[_timing(record, baseline, concurrency, options) for concurrency in options.concurrencies],
    )


def _timing(record: _Record, baseline: _Record, concurrency: int, options: BenchOptions) -> Timing:
    contender, own, first = record.contender, record.by_concurrency[concurrency], baseline.by_concurrency[concurrency]
    replies, first_replies = ([reply for each in repeats for reply in each.replies] for repeats in (own, first))
    is_other = record is not baseline
    has_same_tokens = is_other and contender.tokenizer.get_vocab() == baseline.contender.tokenizer.get_vocab()
    drafts, is_greedy_draft = sum(each.drafts for each in own), contender.draft and not options.temperature
    return Timing(
        concurrency=concurrency,
        latency=spread([each.latencies for each in own]),
        first_token=spread([each.first_tokens for each in own]),
        tokens_per_second=Speed.of_tokens(own).value,
        tokens_per_second_by_repeat=[Speed.of_tokens([each]).value for each in own],
        reply_tokens=fmean(map(len, replies)),
        unfinished=fmean(reply[-1] not in contender.eos_ids for reply in replies),
        speedup=speedup(Speed.of_replies(own), Speed.of_replies(first), concurrency) if is_other else None,
        token_speedup=speedup(Speed.of_tokens(own), Speed.of_tokens(first), concurrency) if has_same_tokens else None,
        accepted_length=1 + sum(each.accepted for each in own) / drafts if drafts else None,
        same_replies=fmean(map(np.array_equal, replies, first_replies)) if is_greedy_draft else None,
    )

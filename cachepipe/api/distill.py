"""`cachepipe distill`, as a list of calls to the other commands' functions.

Each call resumes its own work in the output folder, and has unloaded its model before the next one starts.
"""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cachepipe.api.distill_job import JUDGED_PROMPTS, DistillJob
from cachepipe.api.distill_judging import ignored_fields, replies_to_test, train_once, write_prompts
from cachepipe.api.functions import bench, build_cache, evaluate, export, prune, retokenize, sample
from cachepipe.cache.format.records import json_checksum
from cachepipe.config.models import MODEL_CHANGES
from cachepipe.config.recipe import merge_recipe
from cachepipe.config.training import LENGTHS, TrainSettings
from cachepipe.report.distill_page import with_distill_page
from cachepipe.results.answers import Answers
from cachepipe.results.caching import CacheResult
from cachepipe.results.comparing import BenchResult
from cachepipe.results.distill import DistillResult
from cachepipe.results.training import TrainResult
from cachepipe.runtime.local_output import claimed, read_record, write_record
from cachepipe.sampling.lines import carried_name

log = logging.getLogger(__name__)
CE_WEIGHT = 0.5  # `benchmarks.tasks` compares this with 0 and 1
# A small data set is repeated until the student has seen this many documents, in this many steps.
_ENOUGH_DOCUMENTS, _MOST_EPOCHS, _ENOUGH_STEPS, _SMALLEST_BATCH = 768, 5, 64, 256
_TIMED_PROMPTS, _TIMED_TOKENS = 6, 128
_SPEED_ONLY = ("teacher.batch_tokens", "teacher.fused_blocks")  # that not every step has
_RENDERING = ("data.chat_template", "data.template_kwargs", "data.max_length")
_CONTEXT = ("data.teacher_context_field", "data.teacher_only_system")
_FILTERS = ("data.min_loss_tokens", "data.when_too_long")
_ANY_LOSS = ("temperature", "skip_first", "hidden", "hidden_loss", "hidden_weight")
_LOADING = (
    *("dtype", "attention", "layout", "share_prefixes", "processor_kwargs"),
    *("trust_remote_code", "hub_kernels", "devices"),
)


def run_distill(job: DistillJob) -> DistillResult:
    """Run the job's steps, or those that are left."""
    with claimed(job.folder):
        job.start()
        replies, judged = _sample(job)
        cache = _cache(job, replies)
        student: dict[str, Any] = {}
        if "prune" in job.steps:
            with _step(job, "prune"):
                loading = [f"student.{name}" for name in ("model", "revision", "tokenizer", *_LOADING)]
                settings = job.settings("prune", "train.seed", *loading)
                pruned = prune(manifest=cache, out=job.folder / "pruned", settings=settings)
                student = {"student.model": pruned.model, "student.revision": None, "student.tokenizer": None}

        judging = _judging(job, judged)
        with _step(job, "train"):
            settings = job.settings("student", "lora", "loss", "optimizer", "train", "eval", "log", "export")
            settings = training_defaults(job, cache) | settings | student | judging
            keywords = {"manifest": cache, "out": job.folder / "run", "settings": settings}
            run = train_once(keywords, has_test=bool(job.recipe.answers.data))
            trained = run.result
            before = trained.eval_before
            assert before and before.answers
        for number in range(1, job.recipe.distill.on_policy + 1):
            with _step(job, f"on-policy {number}"):
                trained = _on_policy_round(job, trained, number, judging)
        with _step(job, "export"):
            settings = {"export.baked_prompt": True} if job.has_context else {}
            settings |= job.settings("export", "student.trust_remote_code")
            exported = export(trained, out=job.folder / "model", settings=settings)

        parts = [exported.to_dict(), before.to_dict(), judging, job.steps]
        identity = json_checksum([*parts, run.new_judging] if run.new_judging else parts)
        stored = read_record(job.record, lambda record: DistillResult.model_validate(record[identity]))
        if stored:
            log.info("%s is already done.", job.folder)
            return with_distill_page(stored, job.folder)
        with _step(job, "eval"):
            manifest, answers_before = None if judged else cache, before.answers
            # An export that is in fp32 is loaded in fp32, and bf16 may have changed its answers too much.
            as_loaded = {"student.dtype": "fp32"} if exported.dtype == "fp32" else {}
            answers = _judge(job, manifest, judging | as_loaded | {"student.model": exported.model})
            if run.new_judging:  # the export's tokenizer has the chat template and the end token that training used
                made = (f"student.{name}" for name in ("model", "revision", *MODEL_CHANGES))
                untrained = job.settings("train.seed", *made) | student | {"student.tokenizer": exported.model}
                answers_before = _judge(job, manifest, judging | untrained)
        result = DistillResult(
            model=exported.model,
            answers=answers,
            answers_before=answers_before,
            speed=_bench(job, exported.model, min(answers.max_new_tokens, _TIMED_TOKENS)),
            teacher=job.recipe.teacher.model,
            student=str(job.recipe.student.model),
            teacher_parameters=job.plan.teacher_parameters,
            parameters=exported.parameters or trained.parameters,
            bytes=exported.bytes,
            learned_from=job.plan.learned_from,
            training_documents=cache.documents - cache.eval_documents,
            on_policy=job.recipe.distill.on_policy,
            cache=cache.location,
            run=trained.run,
        )
        write_record(job.record, {identity: result.to_dict()})
        return with_distill_page(result, job.folder)


def training_defaults(job: DistillJob, cache: CacheResult, most_epochs: int = _MOST_EPOCHS) -> dict[str, Any]:
    """Choose the loss, and for little data the epochs and a small batch. The user's own settings override these."""
    settings, chosen = job.recipe.train, dict[str, Any]()
    if job.plan.learned_from == "logits":
        chosen["loss.ce_weight"] = CE_WEIGHT
    epochs = settings.epochs or min(
        most_epochs, math.ceil(_ENOUGH_DOCUMENTS / (cache.documents - cache.eval_documents))
    )
    if not any(getattr(settings, length) for length in LENGTHS):
        chosen["train.epochs"] = epochs
    tokens = cache.tokens - cache.eval_tokens
    batch_tokens = max(_SMALLEST_BATCH, (settings.max_tokens or epochs * tokens) // _ENOUGH_STEPS)
    return chosen | ({"train.batch_tokens": batch_tokens} if batch_tokens < TrainSettings().batch_tokens else {})


def _on_policy_round(job: DistillJob, student: TrainResult, number: int, judging: dict[str, Any]) -> TrainResult:
    """Have the trained student answer the prompts, cache the teacher's targets for its replies, and train on those."""
    folder, teacher = job.folder / f"on-policy-{number}", job.recipe.teacher
    loading = job.settings(*(f"student.{name}" for name in _LOADING)) | {"student.model": student.model}
    settings = job.settings("data", "sample.max_new_tokens", "sample.samples", "sample.batch_size", without=_FILTERS)
    settings |= {"data.eval_fraction": job.plan.eval_fraction, "sample.seed": job.recipe.sample.seed + number}
    settings["data.ignore_fields"] = [*job.recipe.data.ignore_fields, *filter(None, [job.recipe.answers.gold_field])]
    if teacher.engine == "vllm":
        settings |= {"teacher.engine": "vllm", "teacher.vllm": teacher.vllm_for_any_model()}
    replies = sample(out=folder / "replies.jsonl", settings=settings | loading)
    gc.collect()
    settings = job.settings(
        *_RENDERING, *_CONTEXT, *_FILTERS, "teacher", "cache", without=("cache.reuse", "cache.publish")
    )
    cache = build_cache(data=replies.out, out=folder / "cache", settings=settings)
    gc.collect()
    settings = training_defaults(job, cache, most_epochs=1)
    tables = ("student", "lora", "optimizer", "train", "eval", "log")
    applied = [f"student.{name}" for name in ("revision", "tokenizer", *MODEL_CHANGES)]  # by the first run
    settings |= job.settings(*tables, *(f"loss.{name}" for name in _ANY_LOSS), without=applied)
    settings |= loading | judging | {"loss.divergence": "reverse_kl", "loss.ce_weight": 0}
    keywords = {"manifest": cache, "out": folder / "run", "settings": settings}
    return train_once(keywords, has_test=bool(job.recipe.answers.data)).result


def _sample(job: DistillJob) -> tuple[str | None, list[str]]:
    """Have the teacher answer. Returns its file of replies to learn, if any, and the files of the prompts to judge."""
    recipe, replies = job.recipe, None
    settings: dict[str, Any] = {"sample.temperature": 0, "teacher.text_only": bool(recipe.teacher.server)}
    settings |= job.settings("teacher", "data", "sample", without=(*_SPEED_ONLY, *_FILTERS))

    def answered(out: Path, own: dict[str, Any]) -> str:
        ignored = ignored_fields(out, own.get("data.ignore_fields", []), recipe.answers.gold_field)
        own = own | ({"data.ignore_fields": ignored} if ignored else {})
        return sample(teacher=recipe.teacher.model, out=out, settings=own).out

    if "sample" in job.steps:
        with _step(job, "sample"):
            replies = answered(job.folder / "replies.jsonl", settings | {"data.eval_fraction": job.plan.eval_fraction})
    if "sample --test" not in job.steps:
        return replies, recipe.answers.data or ([replies] if replies else [])
    with _step(job, "sample --test"):
        data = job.settings("data", without=("data.when_exhausted", "data.seed", *_FILTERS))
        data["data.sources"] = recipe.answers.data
        if job.test_rows:
            write_prompts(job.test_rows, path := job.folder / "test-prompts.jsonl", recipe.data.teacher_context_field)
            data = job.settings(*_RENDERING, *_CONTEXT) | {"data.sources": [str(path)]}
        data |= {"data.max_rows": recipe.answers.prompts or JUDGED_PROMPTS, "data.eval_fraction": 1}
        own = {key: value for key, value in settings.items() if not key.startswith("data.")} | data
        own |= {"sample.temperature": 0, "sample.top_p": 1, "sample.samples": 1}
        return replies, [answered(replies_to_test(job.folder, merge_recipe(None, {}, data)), own)]


def _judge(job: DistillJob, manifest: CacheResult | None, settings: dict[str, Any]) -> Answers:
    """Judge the answers of the student that the `settings` name."""
    settings = job.settings(*(f"student.{name}" for name in _LOADING)) | settings
    settings = {key: value for key, value in settings.items() if key not in ("answers.held_out", "answers.best")}
    measured = evaluate(generate=True, manifest=manifest, settings=settings)
    assert measured.answers
    return measured.answers


def _judging(job: DistillJob, judged: list[str]) -> dict[str, Any]:
    """Return the settings with which `train` and `eval` judge the student on these files, or else on the cache."""
    settings = {"answers.prompts": JUDGED_PROMPTS} | job.settings("answers")
    if not judged:
        return settings | {"answers.held_out": True}
    if judged == job.recipe.answers.data:
        settings |= job.settings("data", without=("data.sources",))
    else:  # `sample` wrote the file, with its own field names
        gold_field = job.recipe.answers.gold_field
        settings |= job.settings(*_RENDERING) | {"answers.gold_field": gold_field and carried_name(gold_field)}
    return settings | {"answers.data": judged, "data.chat_template": job.student_template}


def _cache(job: DistillJob, replies: str | None) -> CacheResult:
    """Cache the teacher's `replies`, or the data's own, for the student's tokenizer."""
    student, out = job.recipe.student, job.folder / "cache"
    settings = (
        job.settings(*_RENDERING, *_CONTEXT, *_FILTERS) | {"data.sources": replies} if replies else job.settings("data")
    )
    with _step(job, "cache"):
        if job.plan.learned_from == "logits":
            cache = build_cache(out=out, settings=settings | job.settings("teacher", "cache"))
        else:
            settings |= {f"teacher.{key}": getattr(student, key) for key in ("model", "revision", "tokenizer")}
            settings |= {"teacher.trust_remote_code": student.trust_remote_code} | job.settings("cache")
            settings |= {"teacher.processor_kwargs": student.processor_kwargs} if student.processor_kwargs else {}
            cache = build_cache(out=out, tokens_only=True, settings=settings)
    if "retokenize" not in job.steps:
        return cache
    with _step(job, "retokenize"):
        settings = job.settings("student.trust_remote_code") | {"retokenize.chat_template": job.student_template}
        return retokenize(cache, tokenizer=student.tokenizer or student.model, out=f"{out}-student", settings=settings)


def _bench(job: DistillJob, model: str, max_new_tokens: int) -> BenchResult | None:
    if "bench" not in job.steps:
        return None
    with _step(job, "bench"):
        models, settings = [model], {f"teacher.{name}": getattr(job.recipe.student, name) for name in _LOADING}
        if job.plan.teacher_parameters:
            models, settings = [str(job.recipe.teacher.model), model], job.settings("teacher", without=_SPEED_ONLY)
            settings["teacher.trust_remote_code"] = (
                job.recipe.teacher.trust_remote_code or job.recipe.student.trust_remote_code
            )
        settings |= job.settings("data", without=("data.eval_fraction",)) | {"data.chat_template": job.student_template}
        return bench(model=models, max_prompts=_TIMED_PROMPTS, max_new_tokens=max_new_tokens, settings=settings)


@contextmanager
def _step(job: DistillJob, name: str) -> Iterator[None]:
    log.info("Step %d of %d: %s", job.steps.index(name) + 1, len(job.steps), name)
    yield
    gc.collect()  # a model's modules form reference cycles

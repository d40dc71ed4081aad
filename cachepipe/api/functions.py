"""One function for each command. Each resolves its keywords, and only then imports and calls its stage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Unpack, overload

from cachepipe.api import keywords as kw
from cachepipe.api.calls import calling, listing, location
from cachepipe.api.flags import Location, Manifest
from cachepipe.config import commands
from cachepipe.errors import InputError, import_extra
from cachepipe.results.caching import CacheEstimate, CacheResult, ImportResult
from cachepipe.results.comparing import BenchResult, RunsResult
from cachepipe.results.distill import DistillPlan, DistillResult
from cachepipe.results.inspection import InspectResult, RepairResult, Server
from cachepipe.results.models import Comparison, EvalResult, ExportResult, PruneResult, SampleResult
from cachepipe.results.training import DraftResult, TrainPlan, TrainResult


@overload
def build_cache(*, dry_run: Literal[False] = False, **keywords: Unpack[kw.CacheKeywords]) -> CacheResult: ...
@overload
def build_cache(*, dry_run: Literal[True], **keywords: Unpack[kw.CacheKeywords]) -> CacheEstimate: ...
@listing(kw.CacheKeywords)
def build_cache(*, dry_run: bool = False, **keywords: Unpack[kw.CacheKeywords]) -> CacheResult | CacheEstimate:
    """Run the teacher over the data and write a cache, as `cachepipe cache` does. Calling it again resumes.

    The keywords are the command's flags. `data` also takes a `datasets.Dataset`, alone or in a list.

        built = cachepipe.build_cache(teacher="Qwen/Qwen3-8B", data="chats.jsonl", out="caches/chats")
    """
    with calling(commands.CACHE, {**keywords, "dry_run": dry_run}) as call:
        from cachepipe.producers.teacher.build_cache import build_cache, estimate_cache
        from cachepipe.producers.teacher.routed import build_routed_caches, estimate_routed_caches

        if dry_run:
            return (estimate_routed_caches if call.recipe.teachers else estimate_cache)(call.recipe, call.options.gpus)
        return (build_routed_caches if call.recipe.teachers else build_cache)(call.recipe)


@listing(kw.SelectKeywords)
def select(manifest: Manifest, **keywords: Unpack[kw.SelectKeywords]) -> CacheResult:
    """Copy part of a cache into a new cache, as `cachepipe select` does. Calling it again resumes.

    For example:

        clean = cachepipe.select("caches/chats", without="benchmark.jsonl", out="caches/clean")
    """
    with calling(commands.SELECT, keywords) as call:
        from cachepipe.producers.select.select import select

        return select(call.recipe, location(manifest, "manifest"))


@listing(kw.RetokenizeKeywords)
def retokenize(manifest: Manifest, **keywords: Unpack[kw.RetokenizeKeywords]) -> CacheResult:
    """Convert a cache for a student with another tokenizer, as `cachepipe retokenize` does.

    For example:

        converted = cachepipe.retokenize("caches/web", tokenizer="openai-community/gpt2", out="caches/web-gpt2")
    """
    with calling(commands.RETOKENIZE, keywords) as call:
        from cachepipe.producers.retokenize.retokenize import retokenize_cache

        return retokenize_cache(call.recipe, location(manifest, "manifest"))


@listing(kw.ImportKeywords)
def import_cache(tool: kw.Tool, source: Location, **keywords: Unpack[kw.ImportKeywords]) -> ImportResult:
    """Convert another tool's teacher outputs into a cache, as `cachepipe import` does.

    For example:

        imported = cachepipe.import_cache("vllm", "responses.jsonl", tokenizer="Qwen/Qwen3-8B", out="caches/responses")
    """
    if tool not in commands.TOOLS:
        raise InputError(f"tool must be one of {', '.join(commands.TOOLS)}, and not {tool!r}.")
    with calling(commands.IMPORT, keywords) as call:
        from cachepipe.producers.imports.import_cache import import_cache

        return import_cache(call.recipe, tool, location(source, "source"))


@listing(kw.InspectKeywords)
def inspect(manifest: Manifest, **keywords: Unpack[kw.InspectKeywords]) -> InspectResult:
    """Check a cache and describe it, as `cachepipe inspect` does. Damage is reported in `problems`, and not raised.

    For example:

        assert cachepipe.inspect("caches/chats").ok
    """
    with calling(commands.INSPECT, keywords, uses_torch=False) as call:
        from cachepipe.report.inspection import inspect_cache

        return inspect_cache(location(manifest, "manifest"), call.recipe.storage, call.options)


@listing(kw.RepairKeywords)
def repair(manifest: Manifest, **keywords: Unpack[kw.RepairKeywords]) -> RepairResult:
    """Remove a cache's damaged units and leftover files, as `cachepipe repair` does.

    For example:

        print(cachepipe.repair("caches/chats", dry_run=True).problems)
    """
    with calling(commands.REPAIR, keywords, uses_torch=False) as call:
        from cachepipe.cache.repair import repair_cache

        return repair_cache(location(manifest, "manifest"), call.recipe.storage, call.options)


@listing(kw.ServeKeywords)
def serve(manifest: Manifest, **keywords: Unpack[kw.ServeKeywords]) -> Server:
    """Serve a cache over HTTP from a background thread, as `cachepipe serve` does, until the result is closed.

    For example:

        with cachepipe.serve("caches/chats", port=0) as server:
            print(len(cachepipe.open_cache(server.url)))
    """
    with calling(commands.SERVE, keywords, uses_torch=False) as call:
        for module in ("starlette", "uvicorn"):
            import_extra(module, extra="serve")
        from cachepipe.serving import start_server

        return start_server(location(manifest, "manifest"), call.recipe.storage, call.options)


@overload
def train(*, dry_run: Literal[False] = False, **keywords: Unpack[kw.TrainKeywords]) -> TrainResult | None: ...
@overload
def train(*, dry_run: Literal[True], **keywords: Unpack[kw.TrainKeywords]) -> TrainPlan: ...
@listing(kw.TrainKeywords)
def train(*, dry_run: bool = False, **keywords: Unpack[kw.TrainKeywords]) -> TrainResult | TrainPlan | None:
    """Train a student from a cache, as `cachepipe train` does. Calling it again resumes.

    Under torchrun, rank 0 returns the result and the other ranks return None.

        trained = cachepipe.train(manifest="caches/chats", student="Qwen/Qwen3-0.6B", out="runs/chats")
    """
    with calling(commands.TRAIN, {**keywords, "dry_run": dry_run}) as call:
        from cachepipe.exports.before_training import require_exportable
        from cachepipe.report.run_page import with_run_page
        from cachepipe.student.train import plan_student, train_student

        require_exportable(call.recipe)
        if dry_run:
            return plan_student(call.recipe, call.options.gpus)
        result = train_student(call.recipe)
        return with_run_page(result) if result else None


@overload
def train_draft(*, dry_run: Literal[False] = False, **keywords: Unpack[kw.DraftKeywords]) -> DraftResult | None: ...
@overload
def train_draft(*, dry_run: Literal[True], **keywords: Unpack[kw.DraftKeywords]) -> TrainPlan: ...
@listing(kw.DraftKeywords)
def train_draft(*, dry_run: bool = False, **keywords: Unpack[kw.DraftKeywords]) -> DraftResult | TrainPlan | None:
    """Train a draft model for speculative decoding, as `cachepipe draft` does. Calling it again resumes.

    Under torchrun, rank 0 returns the result and the other ranks return None.

        draft = cachepipe.train_draft(manifest="caches/answers", epochs=5, out="runs/draft")
    """
    with calling(commands.DRAFT, {**keywords, "dry_run": dry_run}) as call:
        from cachepipe.draft.train import plan_draft, train_draft
        from cachepipe.report.run_page import with_run_page

        if dry_run:
            return plan_draft(call.recipe, call.options.gpus)
        result = train_draft(call.recipe)
        return with_run_page(result) if result else None


@listing(kw.RoundsKeywords)
def rounds(**keywords: Unpack[kw.RoundsKeywords]) -> TrainResult | None:
    """Train a student on its own replies, as `cachepipe rounds` does. Calling it again resumes.

    Under torchrun, rank 0 returns the result and the other ranks return None.

        trained = cachepipe.rounds(teacher="Qwen/Qwen3-8B", student="runs/a/final", data="prompts.jsonl", out="runs/b")
    """
    with calling(commands.ROUNDS, keywords) as call:
        from cachepipe.exports.before_training import require_exportable
        from cachepipe.on_policy.rounds import run_rounds
        from cachepipe.report.run_page import with_run_page

        require_exportable(call.recipe, on_policy=True)
        result = run_rounds(call.recipe)
        return with_run_page(result) if result else None


@listing(kw.SampleKeywords)
def sample(**keywords: Unpack[kw.SampleKeywords]) -> SampleResult:
    """Have a teacher or a student answer prompts, as `cachepipe sample` does. Calling it again resumes.

    For example:

        answers = cachepipe.sample(teacher="Qwen/Qwen3-8B", data="prompts.jsonl", out="answers.jsonl")
    """
    with calling(commands.SAMPLE, keywords) as call:
        from cachepipe.sampling.sample import sample

        return sample(call.recipe, "teacher" if call.teacher_samples else "student")


@listing(kw.PruneKeywords)
def prune(**keywords: Unpack[kw.PruneKeywords]) -> PruneResult:
    """Prune a model to a smaller size, guided by a cache, as `cachepipe prune` does.

    For example:

        pruned = cachepipe.prune(manifest="caches/chats", student="Qwen/Qwen3-4B", layers=28, out="students/short")
    """
    with calling(commands.PRUNE, keywords) as call:
        from cachepipe.pruning.prune import prune_model

        return prune_model(call.recipe)


@overload
def evaluate(*, student: Location | None = None, **keywords: Unpack[kw.EvalKeywords]) -> EvalResult: ...
@overload
def evaluate(*, student: Sequence[Location], **keywords: Unpack[kw.EvalKeywords]) -> EvalResult | Comparison: ...
@listing(kw.EvalKeywords)
def evaluate(
    *, student: Location | Sequence[Location] | None = None, **keywords: Unpack[kw.EvalKeywords]
) -> EvalResult | Comparison:
    """Measure a student or a draft against a cache, as `cachepipe eval` does. A list of several gives a `Comparison`.

    For example:

        measured = cachepipe.evaluate(manifest="caches/chats", student="runs/chats/final", by="source")
    """
    with calling(commands.EVAL, {**keywords, "student": student}) as call:
        from cachepipe.evaluation.drafts import evaluate_drafts, names_drafts
        from cachepipe.evaluation.evaluate import evaluate_students
        from cachepipe.report.eval_page import with_eval_page
        from cachepipe.report.page import page_path

        page = call.options.html and page_path(call.options.html)
        if names_drafts(call.recipe, call.options):
            result = evaluate_drafts(call.recipe, call.options, call.typed)
        else:
            result = evaluate_students(call.recipe, call.options)
        return with_eval_page(result, page) if page else result


@listing(kw.ExportKeywords)
def export(run: Location | TrainResult, **keywords: Unpack[kw.ExportKeywords]) -> ExportResult:
    """Export a model for serving from the folder of a `run`, as `cachepipe export` does.

    For example:

        exported = cachepipe.export("runs/chats", out="models/chats.gguf", dtype="q8_0")
    """
    with calling(commands.EXPORT, keywords) as call:
        from cachepipe.exports.export import export_run

        return export_run(run.run if isinstance(run, TrainResult) else location(run, "run"), call.recipe)


@listing(kw.BenchKeywords)
def bench(**keywords: Unpack[kw.BenchKeywords]) -> BenchResult:
    """Measure the latency, throughput and memory of models on your prompts, as `cachepipe bench` does.

    For example:

        timed = cachepipe.bench(model=["Qwen/Qwen3-8B", "models/chats"], data="prompts.jsonl")
    """
    with calling(commands.BENCH, keywords) as call:
        from cachepipe.timing.bench import bench_models

        return bench_models(call.recipe, call.options)


@listing(kw.RunsKeywords)
def runs(folder: Location, **keywords: Unpack[kw.RunsKeywords]) -> RunsResult:
    """Rank the runs in a `folder`, as `cachepipe runs` does.

    For example:

        ranked = cachepipe.runs("runs", html="runs.html")
    """
    with calling(commands.RUNS, keywords, uses_torch=False) as call:
        from cachepipe.report.ranking import rank_runs

        return rank_runs(Path(location(folder, "folder")).expanduser(), call.options)


@overload
def distill(*, dry_run: Literal[False] = False, **keywords: Unpack[kw.DistillKeywords]) -> DistillResult: ...
@overload
def distill(*, dry_run: Literal[True], **keywords: Unpack[kw.DistillKeywords]) -> DistillPlan: ...
@listing(kw.DistillKeywords)
def distill(*, dry_run: bool = False, **keywords: Unpack[kw.DistillKeywords]) -> DistillResult | DistillPlan:
    """Turn prompts into a small model whose answers are judged, as `cachepipe distill` does. Calling it again resumes.

    For example:

        made = cachepipe.distill(teacher="Qwen/Qwen3-8B", student="Qwen/Qwen3-0.6B", data="prompts.jsonl", out="job")
    """
    with calling(commands.DISTILL, {**keywords, "dry_run": dry_run}) as call:
        from cachepipe.api.distill import run_distill
        from cachepipe.api.distill_job import plan_job

        job = plan_job(call.recipe)
        return job.plan if dry_run else run_distill(job)


@listing(kw.DemoKeywords)
def demo(**keywords: Unpack[kw.DemoKeywords]) -> DistillResult:
    """Distil a small real model for a generated task, as `cachepipe demo` does."""
    with calling(commands.DEMO, keywords) as call:
        from cachepipe.api.demo import run_demo

        return run_demo(Path(call.options.out).expanduser())

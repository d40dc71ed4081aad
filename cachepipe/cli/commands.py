"""The commands. Each calls its function, and chooses the text to print. Their docstrings are their help."""

from contextlib import suppress
from typing import Any, get_args

import click

import cachepipe
from cachepipe.api import keywords as kw
from cachepipe.cli import comparing, terminal
from cachepipe.cli.distill import describe_distill_plan, describe_distilled
from cachepipe.cli.drafts import describe_draft, describe_draft_evaluation
from cachepipe.cli.parsing import Printout, command
from cachepipe.report.comparison import PAGE_GROUPS, is_about_drafts

_MANIFEST = click.Argument(["manifest"])


@command("demo", kw.DemoKeywords)
def demo(**keywords: Any) -> Printout:
    """Distil a small model that names the topic of a request, from generated data.

    \b
    Example:
      cachepipe demo --out runs/demo
    """
    result = cachepipe.demo(**keywords)
    return Printout(result, describe_distilled(result))


@command("distill", kw.AllDistillKeywords)
def distill(dry_run: bool = False, **keywords: Any) -> Printout:
    """Turn prompts into a small model, and report how well it does the teacher's job. Running it again resumes.

    \b
    Examples:
      cachepipe distill --teacher Qwen/Qwen3-8B --student Qwen/Qwen3-0.6B --data prompts.jsonl --out jobs/answers
      cachepipe distill --teacher Qwen/Qwen3-8B --student Qwen/Qwen3-0.6B --data prompts.jsonl --out jobs/labels \\
        --system-prompt task.txt --examples examples.jsonl --choices billing,shipping,other --gold-field label
    """
    if dry_run:
        plan = cachepipe.distill(dry_run=True, **keywords)
        return Printout(plan, describe_distill_plan(plan))
    result = cachepipe.distill(dry_run=False, **keywords)
    return Printout(result, describe_distilled(result))


@command("cache", kw.AllCacheKeywords)
def cache(dry_run: bool = False, **keywords: Any) -> Printout:
    """Run the teacher over the data and write a cache. Running it again resumes.

    \b
    Examples:
      cachepipe cache --teacher HuggingFaceTB/SmolLM2-360M-Instruct --data chats.jsonl --out caches/chats
      cachepipe cache --teacher Qwen/Qwen3-32B --engine vllm --data chats.jsonl --out caches/chats
      cachepipe cache --teacher Qwen/Qwen3-8B --data old.jsonl --data new.jsonl --reuse caches/old --out caches/both
      cachepipe cache --recipe pipelines/quickstart.toml --data chats.jsonl --dry-run
    """
    if dry_run:
        estimate = cachepipe.build_cache(dry_run=True, **keywords)
        return Printout(estimate, terminal.describe_estimate(estimate))
    result = cachepipe.build_cache(dry_run=False, **keywords)
    return Printout(result, terminal.describe_cache(result))


@command("inspect", kw.InspectKeywords, _MANIFEST)
def inspect(manifest: str, **keywords: Any) -> Printout:
    """Check a cache and describe what it holds. Exits with 1 if the cache is damaged.

    \b
    Examples:
      cachepipe inspect caches/chats --html chats.html
      cachepipe inspect manifests/chats.json --quick --show 0
    """
    result = cachepipe.inspect(manifest, **keywords)
    return Printout(result, terminal.describe_inspection(result, keywords.get("show")), exit_code=int(not result.ok))


@command("select", kw.SelectKeywords, _MANIFEST)
def select(manifest: str, **keywords: Any) -> Printout:
    """Copy part of a cache into a new cache, without a model. Running it again resumes.

    \b
    Examples:
      cachepipe select caches/chats --without benchmark.jsonl --out caches/clean
      cachepipe select caches/mix --source 'web-*' --max-length 512 --max-tokens 1B --out caches/web
    """
    result = cachepipe.select(manifest, **keywords)
    return Printout(result, terminal.describe_cache(result))


@command("train", kw.AllTrainKeywords)
def train(dry_run: bool = False, **keywords: Any) -> Printout | None:
    """Train a student from a cache, without the teacher or the source data. Running it again resumes.

    \b
    Examples:
      cachepipe train --manifest caches/chats --student HuggingFaceTB/SmolLM2-135M-Instruct --out runs/chats
      cachepipe train --manifest caches/chats --student ./teacher --keep-layers 0,2,4,6 --steps 500 --out runs/pruned
      cachepipe train --recipe pipelines/one-node.toml --dry-run --gpus 8
    """
    if dry_run:
        plan = cachepipe.train(dry_run=True, **keywords)
        return Printout(plan, terminal.describe_plan(plan, "student"))
    result = cachepipe.train(dry_run=False, **keywords)
    return Printout(result, terminal.describe_run(result)) if result else None


@command("eval", kw.AllEvalKeywords)
def evaluate(**keywords: Any) -> Printout:
    """Measure and compare students or drafts against a cache, or judge students' answers with --generate.

    \b
    Examples:
      cachepipe eval --manifest caches/chats --student runs/chats/final
      cachepipe eval --generate --data test.jsonl --gold-field label --student models/labels
      cachepipe eval --manifest caches/chats --student runs/a/final --student runs/b/final --by source --html eval.html
      cachepipe eval --manifest caches/chats --student runs/chats/final --teacher HuggingFaceTB/SmolLM2-360M-Instruct
      cachepipe eval --manifest caches/greedy --student runs/eagle/best --student runs/dspark/best --by source
    """
    if "by" in keywords and not click.get_current_context().params["as_json"]:
        keywords.setdefault("max_groups", PAGE_GROUPS)  # nothing shows more, and each group takes time
    result = cachepipe.evaluate(**keywords)
    describe = describe_draft_evaluation if is_about_drafts(result) else terminal.describe_evaluation
    return Printout(result, describe(result))


@command("export", kw.ExportKeywords, click.Argument(["run"]))
def export(run: str, **keywords: Any) -> Printout:
    """Export a model for serving from a run, even if the run was stopped or failed.

    \b
    Examples:
      cachepipe export runs/chats --out models/chats
      cachepipe export runs/chats --checkpoint best --format gguf --dtype q8_0 --out models/chats.gguf
    """
    result = cachepipe.export(run, **keywords)
    return Printout(result, terminal.describe_export(result))


@command("sample", kw.SampleKeywords)
def sample(**keywords: Any) -> Printout:
    """Have a model answer prompts, and write the replies for `cache` to score. Running it again resumes.

    \b
    Examples:
      cachepipe sample --teacher Qwen/Qwen3-32B --engine vllm --data prompts.jsonl --samples 4 --out answers.jsonl
      cachepipe sample --student runs/chats/final --data prompts.jsonl --out answers.jsonl
      cachepipe cache --teacher HuggingFaceTB/SmolLM2-360M-Instruct --data answers.jsonl --exact --out caches/answers
    """
    result = cachepipe.sample(**keywords)
    return Printout(result, terminal.describe_samples(result))


@command("rounds", kw.RoundsKeywords)
def rounds(**keywords: Any) -> Printout | None:
    """Train on-policy: the student samples, the teacher scores, and the student learns. Running it again resumes.

    \b
    Example:
      cachepipe rounds --teacher HuggingFaceTB/SmolLM2-360M-Instruct --student HuggingFaceTB/SmolLM2-135M-Instruct \\
        --data prompts.jsonl --loss reverse_kl --rounds 200 --out runs/on-policy
    """
    result = cachepipe.rounds(**keywords)
    return Printout(result, terminal.describe_rounds(result)) if result else None


@command("prune", kw.PruneKeywords)
def prune(**keywords: Any) -> Printout:
    """Prune a model to a smaller size, guided by a cache. No teacher runs.

    \b
    Examples:
      cachepipe prune --manifest caches/chats --student Qwen/Qwen3-4B --mlp-size 6144 --out students/narrow
      cachepipe train --manifest caches/chats --student students/narrow --out runs/narrow
    """
    result = cachepipe.prune(**keywords)
    return Printout(result, terminal.describe_pruning(result))


@command("draft", kw.AllDraftKeywords)
def draft(dry_run: bool = False, **keywords: Any) -> Printout | None:
    """Train a DSpark, DFlash or EAGLE 3.1 draft for speculative decoding. Running it again resumes.

    \b
    Examples:
      cachepipe cache --teacher Qwen/Qwen3-8B --data answers.jsonl --for-draft dspark --out caches/answers
      cachepipe draft --manifest caches/answers --epochs 5 --out runs/draft
    """
    if dry_run:
        plan = cachepipe.train_draft(dry_run=True, **keywords)
        return Printout(plan, terminal.describe_plan(plan, "draft"))
    result = cachepipe.train_draft(dry_run=False, **keywords)
    return Printout(result, describe_draft(result)) if result else None


@command("retokenize", kw.RetokenizeKeywords, _MANIFEST)
def retokenize(manifest: str, **keywords: Any) -> Printout:
    """Convert a cache for a student with another tokenizer. No teacher runs. Running it again resumes.

    \b
    Examples:
      cachepipe retokenize caches/web --tokenizer openai-community/gpt2 --out caches/web-gpt2
      cachepipe retokenize caches/chats --tokenizer meta-llama/Llama-3.2-1B-Instruct --out caches/llama --workers 8
    """
    result = cachepipe.retokenize(manifest, **keywords)
    return Printout(result, terminal.describe_cache(result))


@command("serve", kw.ServeKeywords, _MANIFEST)
def serve(manifest: str, **keywords: Any) -> Printout:
    """Serve a finished or growing cache over HTTP, read-only. Pass its URL to `train` as the manifest.

    Readers need a token. If CACHEPIPE_TOKEN is not set, the server makes a new token, which your commands on this
    machine find automatically. On other machines, set CACHEPIPE_TOKEN, and set CACHEPIPE_TOKEN_ORIGIN to the URL.

    \b
    Examples:
      cachepipe serve caches/chats
      CACHEPIPE_TOKEN=$(cat token) cachepipe serve caches/chats --host 0.0.0.0 --port 8000
    """
    server = click.get_current_context().with_resource(cachepipe.serve(manifest, **keywords))

    def wait() -> None:
        with suppress(KeyboardInterrupt):  # Ctrl-C or SIGTERM is the normal way to stop a server
            server.wait()

    return Printout(server, terminal.describe_server(server), then=wait)


@command(
    "import",
    kw.ImportKeywords,
    click.Argument(["tool"], type=click.Choice(get_args(kw.Tool))),
    click.Argument(["source"]),
)
def import_(tool: kw.Tool, source: str, **keywords: Any) -> Printout:
    """Convert another tool's teacher outputs into a cache. Targets that are shifted against the text are refused.

    \b
    Examples:
      cachepipe import distillkit captures/ --tokenizer Qwen/Qwen3-8B --out caches/captured
      cachepipe import vllm responses.jsonl --tokenizer Qwen/Qwen3-8B --out caches/responses
    """
    result = cachepipe.import_cache(tool, source, **keywords)
    return Printout(result, terminal.describe_import(result))


@command("repair", kw.RepairKeywords, _MANIFEST)
def repair(manifest: str, **keywords: Any) -> Printout:
    """Remove damaged units and leftover files. The command that wrote the cache then rebuilds what is missing.

    \b
    Examples:
      cachepipe repair caches/chats
      cachepipe repair s3://bucket/chats --min-age 0 --dry-run
    """
    result = cachepipe.repair(manifest, **keywords)
    return Printout(result, terminal.describe_repair(result))


@command("bench", kw.BenchKeywords)
def bench(**keywords: Any) -> Printout:
    """Measure the latency, tokens per second and memory of models on your prompts.

    \b
    Examples:
      cachepipe bench --model HuggingFaceTB/SmolLM2-360M-Instruct --model models/chats --data prompts.jsonl
      cachepipe bench --model Qwen/Qwen3-8B --draft runs/draft/final --manifest caches/answers --engine vllm
    """
    result = cachepipe.bench(**keywords)
    return Printout(result, comparing.describe_bench(result))


@command("runs", kw.RunsKeywords, click.Argument(["folder"]))
def runs(folder: str, **keywords: Any) -> Printout:
    """Rank the runs in a folder, and show the settings in which they differ.

    \b
    Example:
      cachepipe runs runs/sweep --html sweep.html
    """
    result = cachepipe.runs(folder, **keywords)
    return Printout(result, comparing.describe_runs(result))

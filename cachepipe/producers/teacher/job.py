"""Turn a recipe into a checked `CacheJob`. Wrong settings are refused here, before the teacher's weights load."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from cachepipe.cache.assets import read_tokenizer
from cachepipe.cache.format.records import (
    CONTEXT_DROPPED_KEY,
    FOR_DRAFT_KEY,
    ROUTE_KEY,
    Identity,
    Origin,
    Plan,
    ProcessorRecord,
    TeacherShape,
)
from cachepipe.cache.format.sparse_codecs import MAX_ENTRIES
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger, published_name
from cachepipe.cache.lookup import DocumentIndex
from cachepipe.cache.writing.output import CacheOutput
from cachepipe.cache.writing.plan import choose_unit_rows, new_plan, sparse_codec_for, typical_bytes, with_parent
from cachepipe.config.data import DataSettings
from cachepipe.config.migrate import PROMPT_ONCE_KEY
from cachepipe.config.recipe import Recipe, required
from cachepipe.config.teacher import CacheSettings, TeacherSettings
from cachepipe.config.training import FEWEST_SHUFFLE_UNITS, MOST_SHUFFLE_UNITS
from cachepipe.core.documents import Rendered
from cachepipe.data import choose_split, open_corpus, read_teacher_context, source_paths
from cachepipe.engines.server import refuse_images_on_server
from cachepipe.errors import InputError
from cachepipe.models.devices import available_devices
from cachepipe.models.introspection import fit_length, teacher_positions
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.models.processor import Processor, processor_for
from cachepipe.models.vocabulary import require_same_ids
from cachepipe.producers.teacher.base import Teacher
from cachepipe.producers.teacher.for_draft import teacher_shape, with_draft_states
from cachepipe.producers.teacher.reuse import open_reused, report_reuse, require_reusable, with_codecs_of
from cachepipe.producers.teacher.target_builder import refuse_exact_with_grammars
from cachepipe.producers.teacher.teachers import choose_teacher
from cachepipe.producers.teacher.units import (
    CachedUnits,
    CorpusUnits,
    Route,
    UnitSource,
    distinct_images,
    kept_sample,
    looks_sorted,
    rows_for_tokens,
    warn_of_sample,
)
from cachepipe.runtime.output import local_paths
from cachepipe.runtime.processes import Launch, slurm_gpus_per_task, slurm_launch, torchrun_launch
from cachepipe.version import VERSION

log = logging.getLogger(__name__)
_SAMPLE_ROWS = 256
_SMALLEST_USEFUL_SHARD = 4097
_ProcessorOf = Callable[[bool], Processor | None]  # the teacher's processor, given whether the data has images


@dataclass(frozen=True)
class Placement:
    """This node's number and each worker's devices. Under a launcher, each launched process counts as a node."""

    node: int
    nodes: int
    workers: list[list[torch.device]]


def assign_devices(teacher: TeacherSettings, cache: CacheSettings, gpus: int | None = None) -> Placement:
    """Take this process's share of the machine's devices, and divide it among workers.

    A dry run may give a number of `gpus` to plan for, in place of the devices that are here.
    """
    node, nodes, local_rank, local_count = astuple(torchrun_launch() or slurm_launch() or Launch())
    if cache.nodes is not None and cache.node_rank is not None:
        node, nodes = cache.node_rank * local_count + local_rank, cache.nodes * local_count
    devices = [torch.device("cuda", index) for index in range(gpus or 0)]
    devices = devices or available_devices(teacher.devices, role="teacher")
    if devices[0].type == "cpu":
        for key in ("devices_per_worker", "device_memory", "cpu_memory"):
            if key in teacher.changed() and not teacher.server:
                raise InputError(f"teacher.{key} spreads a teacher over GPUs, and this run has none. Leave it out.")
    is_own = not torchrun_launch() and slurm_gpus_per_task() == len(devices)  # Slurm has already divided them
    share = len(devices) if is_own else max(1, len(devices) // local_count)
    devices = devices[local_rank * share % len(devices) :][:share]
    span = 1 if teacher.server or devices[0].type == "cpu" else teacher.span
    if span > len(devices):
        said = "teacher.devices_per_worker is" if span == teacher.devices_per_worker else "vLLM's parallel sizes make"
        raise InputError(f"{said} {span}, and this process has {len(devices)} devices.")
    groups = [devices[start : start + span] for start in range(0, len(devices) - span + 1, span)]
    if idle := len(devices) % span:
        log.warning("%d of the %d GPUs stay idle, since each worker spans %d.", idle, len(devices), span)
    workers = cache.workers or (1 if teacher.server else len(groups))  # for a server, a worker runs only the lm_head
    return Placement(node, nodes, [groups[index % len(groups)] for index in range(workers)])


@dataclass(frozen=True)
class CacheJob:
    """Everything that a worker needs. It has been checked, and no weights have loaded yet."""

    recipe: Recipe
    output: CacheOutput
    plan: Plan  # the existing cache's plan, or else the one that a worker will store
    teacher: Teacher
    tokenizer: Any
    data: UnitSource
    placement: Placement
    tokens_per_row: float
    bytes_per_row: float  # a typical size, estimated without running the teacher
    teacher_shape: TeacherShape | None  # for a cache with hidden states
    warned_rows: int = 0  # how many rows the warnings so far have covered
    reused: DocumentIndex | None = None  # of the older cache whose documents are copied


@dataclass(frozen=True)
class _Data:
    """A cache's documents, and their part of its identity and plan."""

    units: UnitSource
    identity: Identity  # the teacher's, with the fields that describe the data
    unit_rows: int | None  # None if it is still to be chosen
    order_seed: int | None
    provenance: dict[str, str]
    like: Ledger | None = None


def prepare(recipe: Recipe, gpus: int | None = None, route: Route | None = None) -> CacheJob:
    """Check the recipe against the data, the teacher's config and any cache at --out, and make the plan.

    A dry run may give a number of `gpus` to plan for. With a `route`, the cache has only that teacher's rows.
    """
    output = CacheOutput.open(recipe.cache, "cache", recipe.storage)
    output.require_apart([recipe.teacher.model, recipe.teacher.tokenizer])
    placement = assign_devices(recipe.teacher, recipe.cache, gpus)
    output = replace(output, can_reuse=True, node=placement.node)
    existing, reused = output.existing, open_reused(recipe, output)
    model = _model_source(recipe, existing or reused)
    recipe = recipe.model_copy(update={"cache": _resolved_settings(recipe.cache, model, existing, reused)})
    files = model or ModelSource(str(recipe.teacher.tokenizer), "teacher", recipe.teacher)
    tokenizer = files.tokenizer()
    processor_of = lru_cache(lambda has_images: processor_for(files, tokenizer, has_images=has_images))
    teacher = _teacher_for(model, recipe, existing, reused)
    codec = sparse_codec_for(existing, recipe.cache)
    identity = teacher.identity(tokenizer, recipe.cache, placement.workers[0][0], codec)

    if recipe.cache.like:
        data = _data_of_cache(recipe, output, identity, tokenizer, processor_of)
    else:
        data = _data_of_sources(recipe, model, identity, tokenizer, existing, reused, route, processor_of)
    identity = data.identity
    refuse_hidden_with_context(recipe.cache, identity.has_context)
    if identity.has_images:
        _require_image_teacher(recipe, model)
    if reused:
        require_reusable(reused, identity, existing)
    replace(output, unit_rows=data.unit_rows).require_same(identity)
    if existing and not existing.manifest:
        _require_same_rows(existing, data.units)
        _log_engine_change(existing.plan.identity, identity)

    sample = kept_sample(data.units, _SAMPLE_ROWS, data.unit_rows or _SAMPLE_ROWS)
    refuse_exact_with_grammars(sample.documents, identity.targets)
    warned_rows = warn_of_sample(data.units, sample, existing)
    tokens_per_row, bytes_per_row = _row_size(sample, identity)
    plan = existing.plan if existing else _new_plan(recipe, data, sample, reused)
    index = DocumentIndex.of(reused, user=output.location) if reused else None
    if index:
        report_reuse(index, identity, sample.documents)
    return CacheJob(
        recipe=recipe,
        output=output,
        plan=plan,
        teacher=teacher,
        tokenizer=tokenizer,
        data=data.units,
        placement=placement,
        tokens_per_row=tokens_per_row,
        bytes_per_row=bytes_per_row,
        teacher_shape=teacher_shape(model) if model and identity.hidden else None,
        warned_rows=warned_rows,
        reused=index,
    )


def _resolved_settings(
    cache: CacheSettings, model: ModelSource | None, existing: Ledger | None, reused: Ledger | None
) -> CacheSettings:
    """Fill in the settings that follow from --reuse and --for-draft."""
    if cache.shard_size < _SMALLEST_USEFUL_SHARD:
        log.warning(
            "--shard-size is %d bytes, so each document gets a shard. Add a suffix, as in 512MB.", cache.shard_size
        )
    if (older := existing or reused) and (cache.reuse or older.plan.parents):
        cache = with_codecs_of(cache, older.plan.identity)
    return with_draft_states(cache, model, is_begun=bool(existing)) if model else cache


def _teacher_for(model: ModelSource | None, recipe: Recipe, existing: Ledger | None, reused: Ledger | None) -> Teacher:
    """Choose the teacher, and tell it what an existing or reused cache has already decided."""
    if existing:
        identity = existing.plan.identity
        return choose_teacher(model, recipe, identity if existing.manifest else None, identity.comparable())
    begun = {"teacher": reused.plan.identity.comparable()["teacher"]} if reused else {}
    return choose_teacher(model, recipe, None, begun)


def _data_of_cache(
    recipe: Recipe, output: CacheOutput, identity: Identity, tokenizer: Any, processor_of: _ProcessorOf
) -> _Data:
    """Take the documents from the cache that --like names."""
    like = _open_like(recipe, identity, tokenizer)
    output.require_apart([like.store.location])
    plan = like.plan
    shared = {key: getattr(plan.identity, key) for key in ("template", "sources", "data", "tokens_codec")}
    if plan.identity.context_dropped:
        log.info("The teacher's context was dropped from %s, so this teacher reads none.", like.store.location)
        shared["data"] = {key: value for key, value in shared["data"].items() if key != CONTEXT_DROPPED_KEY}
    provenance = {key: value for key, value in plan.provenance.items() if key.startswith(("source.", "row_order"))}
    # Joined caches are read together, so they have the same units and the same order of production.
    processor = processor_of(plan.identity.has_images)
    identity = _with_processor(identity, processor, recipe.teacher).model_copy(update=shared)
    return _Data(CachedUnits(like, processor), identity, plan.unit_rows, plan.order_seed, provenance, like)


def _data_of_sources(
    recipe: Recipe,
    model: ModelSource | None,
    identity: Identity,
    tokenizer: Any,
    existing: Ledger | None,
    reused: Ledger | None,
    route: Route | None,
    processor_of: _ProcessorOf,
) -> _Data:
    """Take the documents from the recipe's data sources."""
    cache, settings = recipe.cache, fit_length(recipe.data, model) if model else recipe.data
    if identity.targets.sparse and settings.max_length * (cache.top_k + 1) > MAX_ENTRIES:
        raise InputError(f"--max-length x --top-k may be at most {MAX_ENTRIES}. Lower one, or use --exact.")
    units = _open_sources(recipe, settings, tokenizer, existing, reused, teacher_positions(model), processor_of)
    identity = _with_processor(identity, units.processor, recipe.teacher)
    described = units.settings.identity() | ({"max_tokens": cache.max_tokens} if cache.max_tokens else {})
    if route:
        route.router.check(units.corpus)
        units = replace(units, route=route)
        (own,) = (each for each in recipe.teachers if each.label == route.teacher)
        described[ROUTE_KEY] = [*own.source]
    fields = {
        "template": units.renderer.template_fingerprint,
        "sources": [Origin(name=each.name, fingerprint=each.fingerprint) for each in units.corpus.sources],
        "data": described | (units.context.record() if units.context else {}),
    }
    has_policies = bool(existing and existing.plan.identity.has_policies)  # `_new_plan` decides this for a new cache
    identity = identity.storing(context=bool(units.context or settings.has_teacher_context), policies=has_policies)
    order_seed, provenance = None if units.rows is None else cache.seed, source_paths(settings) | {"split": "prompt"}
    return _Data(units, identity.model_copy(update=fields), cache.unit_rows, order_seed, provenance)


def _with_processor(identity: Identity, processor: Processor | None, settings: TeacherSettings) -> Identity:
    if processor is None:
        return identity
    named = {"name": processor.class_name, "fingerprint": processor.fingerprint, "changes": settings.processor_kwargs}
    return identity.model_copy(
        update={"processor": ProcessorRecord.model_validate(named | {"marker": processor.marker})}
    )


def _require_image_teacher(recipe: Recipe, model: ModelSource | None) -> None:
    if recipe.cache.for_draft:
        raise InputError("The data has images, which drafts do not support.", "Give --for-draft only text.")
    if model and not recipe.cache.tokens_only:
        refuse_images_on_server(recipe.teacher)
        _ = model.with_images(True).meta_model


def _row_size(sample: Rendered, identity: Identity) -> tuple[float, float]:
    """Return the mean tokens per row of a sample, and the typical bytes per row."""
    tokens = sum(len(document.input_ids) for document in sample.documents) / sample.rows
    loss_tokens = sum(int(document.loss_mask.sum()) for document in sample.documents) / sample.rows
    views = sum(len(each.teacher_view.input_ids) for each in sample.documents if each.teacher_view) / sample.rows
    _, image_bytes = distinct_images(sample.documents)
    return tokens, typical_bytes(identity, tokens, loss_tokens) + 2 * views + image_bytes / sample.rows


def _new_plan(recipe: Recipe, data: _Data, sample: Rendered, reused: Ledger | None) -> Plan:
    """Choose the size of the units, note whether the rows look sorted or have policies, and make the plan."""
    rows, names = data.units.rows, recipe.cache.names() | data.provenance
    if recipe.cache.for_draft:
        names[FOR_DRAFT_KEY] = recipe.cache.for_draft
    max_rows = data.units.settings.max_rows if isinstance(data.units, CorpusUnits) else None
    unit_rows = data.unit_rows or choose_unit_rows(
        rows, *_row_size(sample, data.identity), max_rows=max_rows, has_states=bool(data.identity.states())
    )
    units = None if rows is None else -(-rows // unit_rows)
    if data.like:
        units = data.like.units()
    elif units and units > FEWEST_SHUFFLE_UNITS and not recipe.data.shuffle and looks_sorted(sample.documents):
        names["row_order"] = "sorted"
        if units > MOST_SHUFFLE_UNITS:
            log.warning(
                "Neighbouring rows are alike, as in data that is sorted by topic or source, and training will shuffle "
                "only %s of them at a time. Add --shuffle.",
                f"{MOST_SHUFFLE_UNITS * unit_rows:,}",
            )
    identity = data.identity
    if any(document.policy for document in sample.documents):
        identity = identity.storing(context=identity.has_context, policies=True)
    plan = new_plan(identity, unit_rows=unit_rows, units=units, order_seed=data.order_seed, **names)
    return with_parent(plan, reused) if reused else plan


def _log_engine_change(stored: Identity, identity: Identity) -> None:
    began, now = stored.teacher, identity.teacher
    if began and now and began.engine_version not in (None, now.engine_version):
        log.info(
            "The cache was begun with %s %s, and goes on with %s.", now.engine, began.engine_version, now.engine_version
        )


def _require_same_rows(existing: Ledger, unit_source: UnitSource) -> None:
    """Refuse to resume if this release counts another number of rows in the data, since a unit is a range of rows."""
    plan, rows = existing.plan, unit_source.rows
    if (release := plan.provenance.get("cachepipe")) == VERSION:
        return
    if isinstance(unit_source, CorpusUnits) and rows is not None and plan.units != -(-rows // plan.unit_rows):
        raise InputError(
            f"{existing.store.location} was begun by cachepipe {release}, which found another number of rows in its "
            f"data. Choose another --out, with --reuse {shlex.quote(existing.store.location)} to copy what is scored."
        )
    log.info("The cache was begun by cachepipe %s. Its units stay, and the rest follow today's rules.", release)


def refuse_hidden_with_context(cache: CacheSettings, has_context: bool) -> None:
    if cache.hidden and has_context:
        raise InputError(
            f"{'--for-draft' if cache.for_draft else '--hidden'} stores a state for each of the student's tokens, and "
            "a teacher with its own context reads other tokens. Leave one of them out. To remove the context from a "
            "cache that you pass to --like, use `cachepipe select --drop-context`."
        )


def _model_source(recipe: Recipe, older: Ledger | None) -> ModelSource | None:
    """Return the teacher's files at an `older` cache's revision, or None if only a tokenizer is named."""
    settings = recipe.teacher
    if recipe.cache.tokens_only and settings.tokenizer and not settings.model:
        return None
    name = required(settings.model, "--teacher", "teacher.model")
    pinned = older.plan.identity.teacher if older else None
    if pinned and pinned.name == name and not settings.revision and not Path(name).exists():
        settings = settings.model_copy(update={"revision": pinned.revision})
    return teacher_source(settings, recipe.storage)


def _open_sources(
    recipe: Recipe,
    data: DataSettings,
    tokenizer: Any,
    existing: Ledger | None,
    reused: Ledger | None,
    positions: int | None,
    processor_of: _ProcessorOf,
) -> CorpusUnits:
    """Open the sources, and turn a budget of tokens into a limit on rows. A resumed cache keeps its limit."""
    pinned = [each.fingerprint for each in existing.plan.identity.sources] if existing else []
    began = existing.plan.identity.data if existing else {}
    older = reused.plan.identity.data if reused else None
    out, publish = str(recipe.cache.out), recipe.cache.publish
    outputs = local_paths(out, publish and published_name(publish, out))
    context = read_teacher_context(recipe, began)

    def open_rows(rows: int | None) -> CorpusUnits:
        limited = data.model_copy(update={"max_rows": min(filter(None, (rows, data.max_rows)), default=None)})
        corpus = open_corpus(limited, recipe.storage, pinned=pinned, outputs=outputs)
        by_row = existing is not None and existing.plan.provenance.get("split") != "prompt"
        splitter, limited = choose_split(corpus, limited, began, "row" if by_row else "prompt", older)
        of_teacher = context, positions, not recipe.cache.tokens_only
        return CorpusUnits(corpus, tokenizer, limited, splitter, *of_teacher, processor=processor_of(corpus.has_images))

    if not (max_tokens := recipe.cache.max_tokens):
        return open_rows(None)
    rows = (
        int(str(began["max_rows"])) if began.get("max_tokens") == max_tokens else rows_for_tokens(open_rows, max_tokens)
    )
    units = open_rows(rows)
    log.info(
        "--max-tokens is approximate: by a sample, it takes %s rows.", f"{units.rows or units.settings.max_rows:,}"
    )
    return units


def _open_like(recipe: Recipe, identity: Identity, tokenizer: Any) -> Ledger:
    """Open the cache that --like names, and check that its token ids mean the same to this teacher."""
    if changed := recipe.data.changed():
        raise InputError(f"--like takes its documents from that cache, so data.{changed[0]} has no effect. Drop one.")
    like = open_ledger(str(recipe.cache.like), recipe.storage)
    like.require_manifest()
    for key, value in read_teacher_context(recipe).record().items():
        if key != PROMPT_ONCE_KEY and like.plan.identity.data.get(key) != value:
            setting = key.replace("_", ".", 1)
            raise InputError(f"--like takes the teacher's context from that cache, so leave {setting} out.")
    if identity.teacher:
        like.refuse_constrained("--like", "Give the file that `sample` wrote as --data.")
    vocab_size = min(like.plan.identity.targets.vocab_size, identity.targets.vocab_size)
    cached = read_tokenizer(like).get_vocab()
    require_same_ids(cached, tokenizer.get_vocab(), vocab_size=vocab_size, name=identity.tokenizer.name, role="teacher")
    return like

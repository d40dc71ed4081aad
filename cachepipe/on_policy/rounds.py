"""`cachepipe rounds`: check the teacher, the student and the prompts, and hand them to the training loop."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from cachepipe.cache.format import records
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import CacheSettings
from cachepipe.data import Renderer, Router, choose_split, open_corpus, public_name, read_teacher_context
from cachepipe.engines.vllm_engine import vllm_version
from cachepipe.errors import InputError
from cachepipe.models.devices import available_devices
from cachepipe.models.introspection import fit_length, teacher_positions
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.on_policy.loader import OnPolicyLoader
from cachepipe.on_policy.prompts import Prompts, RoundsSpec, RoundsTeacher
from cachepipe.producers.teacher.job import refuse_hidden_with_context
from cachepipe.producers.teacher.teachers import choose_teacher
from cachepipe.results.training import TrainResult
from cachepipe.runtime.output import local_paths
from cachepipe.sampling.prompt_checks import warn_of_prompts, with_begun_reply_limit
from cachepipe.student.build import student_source
from cachepipe.student.chat import ChatFormat
from cachepipe.student.loss_spec import refuse_loose_bounds, resolve_loss, trained_metric, warn_of_no_control_variate
from cachepipe.student.provenance import Origins, with_lineage
from cachepipe.student.tokenizer import check_vocabulary
from cachepipe.student.train import (
    STUDENT_TABLES,
    TRAIN,
    loss_defaults,
    student_spec,
    student_trainee,
    with_own_teacher_lr,
)
from cachepipe.training.job import RunSetup, Trainee, prepare_run
from cachepipe.training.run_folder.folder import settings_identity
from cachepipe.training.run_folder.metrics import experiments_path
from cachepipe.training.trainer import run_job

SCRATCH_CACHE = "rounds-cache"  # in the run's folder
ROUNDS = replace(
    TRAIN,
    command="rounds",
    tables=("teacher", "teachers", "data", "cache", *TRAIN.tables, "sample", "rounds"),
    files=(*TRAIN.files, SCRATCH_CACHE),
)


def run_rounds(recipe: Recipe) -> TrainResult | None:
    """Train a student on its own replies, as the teacher scores them. Under torchrun, other ranks return None."""
    _check_settings(recipe)
    run = prepare_run(ROUNDS, recipe, _own_defaults)
    recipe, by_teacher = run.recipe, run.recipe.by_teacher() or {"": run.recipe}
    student = student_source(recipe.student, recipe.storage)
    files = [teacher_source(each.teacher, recipe.storage) for each in by_teacher.values()]
    teachers = [_teacher(run, *each, source) for each, source in zip(by_teacher.items(), files, strict=True)]
    run = with_own_teacher_lr(run, student, [each.fingerprint for each in files])
    spec = _rounds_spec(run, teachers, [*files, student])
    renderers = list(map(spec.renderer, teachers))  # this also gives each teacher's tokenizer the user's template
    warn_of_prompts(
        spec.corpus, renderers[0], max_new_tokens=recipe.sample.max_new_tokens, fixed_share=recipe.rounds.fixed_share
    )
    trainee = _trainee(run, spec, files[0], student)

    public_sources = [source.model_copy(update={"path": public_name(source.path)}) for source in spec.data.sources]
    job = run.job(
        trainee,
        _fingerprints(spec, student, renderers),
        length=("rounds", recipe.rounds.rounds),
        recorded_as={"data": dict(spec.data) | {"sources": public_sources}},
    )
    result = run_job(job)
    spec.corpus.remove_copies()
    if result:
        shutil.rmtree(spec.scratch, ignore_errors=True)
    return result


def _check_settings(recipe: Recipe) -> None:
    samples, has_engine = recipe.rounds.fixed_share < 1, recipe.rounds.student_engine == "vllm"
    if samples and recipe.train.parallel == "fsdp" and not has_engine:
        raise InputError('A sharded student cannot sample. Add --student-engine vllm, or use train.parallel = "ddp".')
    if samples and has_engine:
        if recipe.student.quantize:
            raise InputError(
                "vLLM cannot take a quantised student's updates. Leave out --student-engine or --quantize."
            )
        vllm_version()
    if recipe.sample.choices or recipe.sample.json_schema is not None:
        raise InputError(
            "`cachepipe rounds` cannot constrain replies. Leave out sample.choices and sample.json_schema."
        )


def _own_defaults(run: RunSetup) -> Recipe:
    return with_begun_reply_limit(loss_defaults(run), run.recorded)


def _teacher(run: RunSetup, name: str, recipe: Recipe, files: ModelSource) -> RoundsTeacher:
    """Check the teacher of `recipe`, and choose its targets."""
    begun: Mapping[str, Any] = {} if run.may_start_over else run.recorded
    begun, cache = begun.get("teachers", {}).get(name, {}) if name else begun, _cache_settings(recipe)
    context = read_teacher_context(recipe, begun.get("data"))
    refuse_hidden_with_context(cache, bool(context or recipe.data.has_teacher_context))
    teacher = choose_teacher(files, recipe.model_copy(update={"cache": cache}), begun=begun.get("caches"))
    tokenizer, device = files.tokenizer(), available_devices(recipe.teacher.devices, role="teacher")[0]
    identity = teacher.identity(tokenizer, cache, device, cache.codec or records.SPARSE_CODEC)
    return RoundsTeacher(name, recipe.teacher, teacher, tokenizer, identity, teacher_positions(files), context)


def _rounds_spec(run: RunSetup, teachers: Sequence[RoundsTeacher], models: Sequence[ModelSource]) -> RoundsSpec:
    """Open the prompts, with a length that fits all the `models`."""
    recipe, begun = run.recipe, {} if run.may_start_over else run.recorded
    data, outputs = fit_length(recipe.data, *models), local_paths(run.out, experiments_path(recipe.log, run.out))
    corpus = open_corpus(data, recipe.storage, pinned=run.recorded.get("sources", []), outputs=outputs)
    if corpus.rows is None:
        raise InputError("rounds goes through its prompts in a shuffled order, so it needs files. Download them.")
    if recipe.teachers:
        Router(recipe.teachers).check(corpus)
    splitter, data = choose_split(corpus, data, begun.get("data"), begun.get("split", "prompt"))
    return RoundsSpec(recipe, run.out / SCRATCH_CACHE, teachers, data, corpus, splitter)


def _trainee(run: RunSetup, spec: RoundsSpec, first_teacher: ModelSource, student: ModelSource) -> Trainee:
    """Check the student and the loss against the teachers' targets, and describe the student to the loop."""
    recipe, identities, settings = run.recipe, [each.identity for each in spec.teachers], run.recipe.rounds
    borrows_tokenizer = recipe.student.random_init and not student.has_tokenizer()
    tokenizer = (first_teacher if borrows_tokenizer else student).tokenizer()
    for teacher in spec.teachers:
        check_vocabulary(student, tokenizer, teacher.tokenizer.get_vocab(), teacher.identity.targets.vocab_size)
    names = [f"The cache of {each.name}" if each.name else "The rounds' cache" for each in spec.teachers]
    own = names if recipe.sample.is_unaltered and not settings.fixed_share else []
    if run.may_start_over:
        refuse_loose_bounds(identities, names, recipe.loss, own)
    loss_specs = resolve_loss(identities, names, recipe.loss, own=own)
    warn_of_no_control_variate(identities, recipe.loss)
    # The student's own replies get no cross-entropy.
    ce_weights = [0.0] * (settings.fixed_share < 1) + [loss_specs[0].ce_weight] * (settings.fixed_share > 0)

    # Taking these also refuses data without a usable row.
    first_rows = list(islice(Prompts(spec).of("train", start=0, taken=0), 8 * len(spec.teachers)))
    chats = []
    for number, teacher in enumerate(spec.teachers):
        documents = [row.documents[0] for row in first_rows if row.teacher == number]
        chats.append(ChatFormat(teacher.tokenizer, spec.data.template_kwargs, documents, may_hold_chats=False))
    origins = Origins(teachers=Origins.of(identities).teachers, sources=[source.name for source in spec.corpus.sources])
    trained = student_spec(recipe, student, tokenizer, chats)
    trained = with_lineage(trained, origins, trained.id)
    best_metric, build_loader = trained_metric(ce_weights, recipe.loss), partial(OnPolicyLoader, spec)
    trainee = student_trainee(trained, loss_specs, recipe.loss, best_metric, build_loader)
    return replace(trainee, eval_steps=settings.steps * settings.eval_prompts / settings.prompts)


def _fingerprints(spec: RoundsSpec, student: ModelSource, renderers: Sequence[Renderer]) -> dict[str, Any]:
    """Return the part of the run's identity that describes its models and its data."""
    recipe, of_teachers = spec.recipe, []
    for teacher, renderer in zip(spec.teachers, renderers, strict=True):
        scratch, data = teacher.identity.comparable(), spec.data.identity() | teacher.context.record()
        if teacher.identity.targets.sparse:  # each start makes a new scratch cache, so its codec may change
            scratch["targets"]["codec"] = None
        of_teachers.append({"caches": scratch, "template": renderer.template_fingerprint, "data": data})
    routed = {
        each.label: own | {"source": each.source} for each, own in zip(recipe.teachers, of_teachers, strict=False)
    }
    return {
        "student_weights": student.fingerprint,
        **of_teachers[0],
        **({"teachers": routed} if routed else {}),
        "sources": [source.fingerprint for source in spec.corpus.sources],
        "sample": recipe.sample.identity(),
        "split": spec.splitter.rule,
        "rounds": recipe.rounds.model_dump(exclude={"rounds", *recipe.rounds.changeable()}),
        **settings_identity(recipe, STUDENT_TABLES),
    }


def _cache_settings(recipe: Recipe) -> CacheSettings:
    """Return the settings of the scratch cache, which holds exact targets unless `rounds.sparse` is set."""
    if f"{recipe.cache.hidden_dtype}/1" in records.COMPACT_BITS:
        raise InputError("`cachepipe rounds` does not support int4 or int2 hidden states. Use int8 or bf16.")
    if recipe.rounds.sparse:
        if recipe.cache.exact:
            raise InputError("rounds.sparse and cache.exact contradict each other. Leave one out.")
        return recipe.cache.model_copy(update={"temperature": recipe.loss.temperature or recipe.cache.temperature})
    if sparse_only := {"top_k", "tail", "codec"} & set(recipe.cache.changed()):
        raise InputError(f"cache.{min(sparse_only)} has no effect on exact targets. Set rounds.sparse = true.")
    return recipe.cache.model_copy(update={"exact": True})

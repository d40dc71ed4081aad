"""`cachepipe rounds`: check the teacher, the student and the prompts, and hand them to the training loop."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from cachepipe.cache.format import records
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import CacheSettings
from cachepipe.data import Renderer, choose_split, open_corpus, public_name, read_teacher_context
from cachepipe.errors import InputError
from cachepipe.models.devices import available_devices
from cachepipe.models.introspection import fit_length, teacher_positions
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.on_policy.loader import SCRATCH_CACHE, OnPolicyLoader, Prompts, RoundsSpec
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
from cachepipe.student.train import STUDENT_TABLES, TRAIN, loss_defaults, student_spec, student_trainee
from cachepipe.training.job import RunSetup, Trainee, prepare_run
from cachepipe.training.run_folder.folder import settings_identity
from cachepipe.training.run_folder.metrics import experiments_path
from cachepipe.training.trainer import run_job

ROUNDS = replace(
    TRAIN,
    command="rounds",
    tables=("teacher", "data", "cache", *TRAIN.tables, "sample", "rounds"),
    files=(*TRAIN.files, SCRATCH_CACHE),
)
_CACHE_NAME = "The rounds' cache"


def run_rounds(recipe: Recipe) -> TrainResult | None:
    """Train a student on its own replies, as the teacher scores them. Under torchrun, other ranks return None."""
    if recipe.train.parallel == "fsdp" and recipe.rounds.fixed_share < 1:
        raise InputError('A sharded student cannot sample. Use train.parallel = "ddp", with LoRA if memory is short.')
    if recipe.sample.choices or recipe.sample.json_schema is not None:
        raise InputError(
            "`cachepipe rounds` cannot constrain replies. Leave out sample.choices and sample.json_schema."
        )
    run = prepare_run(ROUNDS, recipe, _own_defaults)
    recipe = run.recipe
    student, teacher = student_source(recipe.student, recipe.storage), teacher_source(recipe.teacher, recipe.storage)
    spec = _rounds_spec(run, teacher, student)
    renderer = spec.renderer()  # this also gives the teacher's tokenizer the user's template
    warn_of_prompts(
        spec.corpus, renderer, max_new_tokens=recipe.sample.max_new_tokens, fixed_share=recipe.rounds.fixed_share
    )
    trainee = _trainee(run, spec, teacher, student)

    public_sources = [source.model_copy(update={"path": public_name(source.path)}) for source in spec.data.sources]
    job = run.job(
        trainee,
        _fingerprints(spec, student, renderer),
        length=("rounds", recipe.rounds.rounds),
        recorded_as={"data": dict(spec.data) | {"sources": public_sources}},
    )
    result = run_job(job)
    spec.corpus.remove_copies()
    if result:
        shutil.rmtree(spec.scratch, ignore_errors=True)
    return result


def _own_defaults(run: RunSetup) -> Recipe:
    return with_begun_reply_limit(loss_defaults(run), run.recorded)


def _rounds_spec(run: RunSetup, teacher_files: ModelSource, student: ModelSource) -> RoundsSpec:
    """Choose the teacher and its targets, and open the prompts."""
    recipe, begun = run.recipe, {} if run.may_start_over else run.recorded
    cache = _cache_settings(recipe)
    context = read_teacher_context(recipe, begun.get("data"))
    refuse_hidden_with_context(cache, bool(context or recipe.data.has_teacher_context))
    teacher = choose_teacher(teacher_files, recipe.model_copy(update={"cache": cache}), begun=begun.get("caches"))
    tokenizer = teacher_files.tokenizer()
    device = available_devices(recipe.teacher.devices, role="teacher")[0]
    identity = teacher.identity(tokenizer, cache, device, cache.codec or records.SPARSE_CODEC)

    data, positions = fit_length(recipe.data, teacher_files, student), teacher_positions(teacher_files)
    outputs = local_paths(run.out, experiments_path(recipe.log, run.out))
    corpus = open_corpus(data, recipe.storage, pinned=run.recorded.get("sources", []), outputs=outputs)
    if corpus.rows is None:
        raise InputError("rounds goes through its prompts in a shuffled order, so it needs files. Download them.")
    splitter, data = choose_split(corpus, data, begun.get("data"), begun.get("split", "prompt"))
    return RoundsSpec(
        recipe, run.out / SCRATCH_CACHE, teacher, tokenizer, identity, data, corpus, positions, splitter, context
    )


def _trainee(run: RunSetup, spec: RoundsSpec, teacher_files: ModelSource, student: ModelSource) -> Trainee:
    """Check the student and the loss against the teacher's targets, and describe the student to the loop."""
    recipe, identity, settings = run.recipe, spec.identity, run.recipe.rounds
    borrows_tokenizer = recipe.student.random_init and not student.has_tokenizer()
    tokenizer = (teacher_files if borrows_tokenizer else student).tokenizer()
    check_vocabulary(student, tokenizer, spec.tokenizer.get_vocab(), identity.targets.vocab_size)
    own = [_CACHE_NAME] if recipe.sample.is_unaltered and not settings.fixed_share else []
    if run.may_start_over:
        refuse_loose_bounds([identity], [_CACHE_NAME], recipe.loss, own)
    (loss_spec,) = resolve_loss([identity], [_CACHE_NAME], recipe.loss, own=own)
    warn_of_no_control_variate([identity], recipe.loss)
    # The student's own replies get no cross-entropy.
    ce_weights = [0.0] * (settings.fixed_share < 1) + [loss_spec.ce_weight] * (settings.fixed_share > 0)

    first_rows = islice(Prompts(spec).of("train", start=0, taken=0), 8)  # this also refuses data without a usable row
    documents = [row.documents[0] for row in first_rows]
    chats = ChatFormat(spec.tokenizer, spec.data.template_kwargs, documents, may_hold_chats=False)
    origins = Origins(teachers=Origins.of([identity]).teachers, sources=[source.name for source in spec.corpus.sources])
    trained = student_spec(recipe, student, tokenizer, [chats])
    trained = with_lineage(trained, origins, trained.id)
    best_metric, build_loader = trained_metric(ce_weights, recipe.loss), partial(OnPolicyLoader, spec)
    trainee = student_trainee(trained, [loss_spec], recipe.loss, best_metric, build_loader)
    return replace(trainee, eval_steps=settings.steps * settings.eval_prompts / settings.prompts)


def _fingerprints(spec: RoundsSpec, student: ModelSource, renderer: Renderer) -> dict[str, Any]:
    """Return the part of the run's identity that describes its models and its data."""
    recipe, scratch = spec.recipe, spec.identity.comparable()
    if spec.identity.targets.sparse:  # each start makes a new scratch cache, so its codec may change
        scratch["targets"]["codec"] = None
    return {
        "student_weights": student.fingerprint,
        "caches": scratch,
        "template": renderer.template_fingerprint,
        "sources": [source.fingerprint for source in spec.corpus.sources],
        "data": spec.data.identity() | spec.context.record(),
        "sample": recipe.sample.identity(),
        "split": spec.splitter.rule,
        "rounds": recipe.rounds.model_dump(exclude={"rounds"}),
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

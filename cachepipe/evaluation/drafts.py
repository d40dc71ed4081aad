"""`cachepipe eval` for drafts: simulate a greedy engine on a cache's documents, one draft at a time."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers.utils.hub import cached_file

from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.models import DraftSettings
from cachepipe.config.recipe import Recipe
from cachepipe.draft.methods import method_of
from cachepipe.draft.pairing import serving_rows
from cachepipe.draft.payoff import estimate_payoff
from cachepipe.draft.spec import DraftSpec, build_objective, draft_spec, served_teacher, warn_if_trained_on
from cachepipe.draft.verification import Guesses
from cachepipe.errors import InputError
from cachepipe.evaluation.documents import Clustering, EvalDocuments, open_eval_cache
from cachepipe.evaluation.draft_statistics import DraftCounts, Numbers, draft_breakdown, drafts_side_by_side, winner
from cachepipe.losses.draft import DraftVocabulary
from cachepipe.models.devices import available_devices, explain_out_of_memory
from cachepipe.models.failures import explain_loading_errors
from cachepipe.models.lazy import materialize
from cachepipe.models.loading import ModelSource
from cachepipe.results.drafts import DraftFacts
from cachepipe.results.models import Comparison, EvalResult
from cachepipe.student.build import student_source
from cachepipe.student.clusters import Clusters
from cachepipe.training.data.collate import MicroBatch
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import eval_chunks, make_collator
from cachepipe.training.run_folder.metrics import estimated_progress

_SHARED_SETTINGS = {"dtype", "devices", "fused_blocks"}  # of `[student]`, which also apply to a draft
_READ_KEYS = {"train.manifests", "train.micro_batch_tokens", "eval.manifest", "student.model"} | {
    f"student.{name}" for name in _SHARED_SETTINGS
}
_UNROUNDED = ("bf16/1", "fp32/1")
_OUT_OF_MEMORY = "The draft ran out of memory. Lower --micro-batch-tokens, or cache with a lower --max-length."


@dataclass(frozen=True)
class _Scores:
    """A draft's counts on the documents from which an engine would draft, in order."""

    counts: DraftCounts
    clusters: Clusters
    sources: list[str]


def names_drafts(recipe: Recipe, options: EvalOptions) -> bool:
    """Return whether the models to evaluate are drafts. Refuses a mix of drafts and students."""
    if not recipe.student.model:
        return False
    settings = (recipe.student.model_copy(update={"model": name}) for name in options.models(recipe.student.model))
    sources = [student_source(each, recipe.storage) for each in settings]
    drafts = [source.name for source in sources if _is_draft(source)]
    if not drafts and options.depth:
        raise InputError("--depth is for drafts. Leave it out for a student.")
    for source in (source for source in sources if drafts and source.name not in drafts):
        _ = source.config  # raises if there is no such model
        raise InputError(f"{drafts[0]} is a draft, and {source.name} is not. Evaluate them in separate commands.")
    return bool(drafts)


def _is_draft(source: ModelSource) -> bool:
    """Read the config as plain JSON, since transformers cannot load that of every draft."""
    if source.adapter_base:
        return False
    with explain_loading_errors("the student", source.name, source.role):
        path = cached_file(
            str(source.folder or source.name),
            "config.json",
            revision=source.settings.revision,
            _raise_exceptions_for_missing_entries=False,
        )
        return bool(path and method_of(json.loads(Path(path).read_bytes())))


def evaluate_drafts(recipe: Recipe, options: EvalOptions, typed: Collection[str]) -> EvalResult | Comparison:
    """Measure drafts on one split of a cache. `typed` has the recipe's keys that the command line gave."""
    _refuse_student_flags(options, typed)
    documents = EvalDocuments(options, ledger := open_eval_cache(recipe, options))
    ledger.refuse_images("the evaluation of drafts")
    documents.require_some()
    shared = recipe.student.model_dump(include=_SHARED_SETTINGS)
    names = options.models(recipe.student.model)
    # Every draft is checked before the first one runs.
    specs = [draft_spec(DraftSettings(init=name, depth=options.depth, **shared), [ledger]) for name in names]
    for name in names if options.split != "eval" else ():
        warn_if_trained_on(name, ledger)
    titles = [f"eval {number + 1} of {len(specs)}" if len(specs) > 1 else "eval" for number in range(len(specs))]
    scores = [_score(spec, recipe, documents, title) for spec, title in zip(specs, titles, strict=True)]

    teacher, shape = served_teacher(ledger), ledger.assets().teacher_shape
    drafts = [
        replace(each.counts, payoff=estimate_payoff(each.counts.lengths(), spec.architecture, teacher, shape))
        for spec, each in zip(specs, scores, strict=True)
    ]
    results = _results(specs, drafts, scores[0], documents)
    if len(results) == 1:
        return results[0]
    best = winner(drafts, scores[0].clusters)
    measured_on = results[0].model_dump(include={"cache", "split", "temperature", "dense"})
    return Comparison(students=results, winner=None if best is None else names[best], **measured_on)


def _refuse_student_flags(options: EvalOptions, typed: Collection[str]) -> None:
    given = [flag for flag, value in {"--teacher": options.teacher, "--generate": options.generate}.items() if value]
    given += [key for key in typed if key not in _READ_KEYS and not key.startswith("storage.")]
    if given:
        raise InputError(f"{given[0]} has no effect when `cachepipe eval` measures a draft. Leave it out.")


def _score(spec: DraftSpec, recipe: Recipe, documents: EvalDocuments, title: str) -> _Scores:
    """Load a draft, and count each document's rounds and accepted tokens."""
    dist = DistContext(available_devices(spec.settings.devices, role="student")[0])
    train = recipe.train.model_copy(update={"compile": False})
    objective = build_objective(spec, train, dist.device, "checked", as_stored=True)
    materialize(objective, dist.device)
    objective.prepare()
    collator = make_collator(objective, recipe.train.micro_batch_tokens, dist)
    size = documents.ledger.plan.identity.targets.vocab_size
    vocabulary = DraftVocabulary(torch.arange(size, device=dist.device), size, objective.dtype)
    clustering, tokens, rounds = Clustering(), [], []
    numbers: list[int] = []
    sources: list[str] = []
    with estimated_progress(title, total=documents.loss_tokens) as bar:
        for chunk in eval_chunks(documents.examples(clustering), collator, dist):
            for batch in chunk.micro_batches:
                with explain_out_of_memory(_OUT_OF_MEMORY):
                    tokens.append(_count_tokens(batch, vocabulary, dist.device))
                    rounds.append(_count_rounds(batch, objective.guesses(batch), objective.depth))
                numbers += batch.numbers
                sources += batch.sources
                bar.update(batch.loss_tokens)

    counts, order = DraftCounts(*np.concatenate(tokens, 1), *np.concatenate(rounds, 1)), np.argsort(numbers)
    order = order[counts.rounds[order, 0] > 0]
    if not len(order):
        raise InputError("No reply has two tokens, so an engine would never use a draft. Give a cache of longer ones.")
    return _Scores(counts[order], clustering.clusters()[np.array(numbers)[order]], [sources[index] for index in order])


def _count_tokens(batch: MicroBatch, vocabulary: DraftVocabulary, device: torch.device) -> Numbers:
    """Count each document's loss tokens, the teacher's best among them, and those after another, as [3, documents]."""
    (group,), count = batch.groups, len(batch.input_ids)
    targets, owners = group.teachers[0].targets, batch.documents_of(group).numpy()
    assert targets is not None
    is_best = vocabulary.restrict(targets.to(device)).best.cpu() == group.labels
    follows = serving_rows(batch)[group.positions - 1] & (group.positions > 0)
    return np.stack([np.bincount(owners, each, minlength=count) for each in (None, is_best.numpy(), follows.numpy())])


def _count_rounds(batch: MicroBatch, guesses: Guesses, depth: int) -> Numbers:
    """Count each document's rounds and the tokens that they yield, as [2, documents, speculative tokens]."""
    ends = np.cumsum([len(ids) for ids in batch.input_ids])
    counts = np.zeros((2, len(ends), depth))
    for index in range(depth):
        rows, kept = np.array(list(guesses.verifications(index + 1)), np.int64).reshape(-1, 2).T
        owners = ends.searchsorted(rows, side="right")
        counts[:, :, index] = [np.bincount(owners, weights, minlength=len(ends)) for weights in (None, kept + 1)]
    return counts


def _results(
    specs: Sequence[DraftSpec], drafts: Sequence[DraftCounts], first: _Scores, documents: EvalDocuments
) -> list[EvalResult]:
    """Return each draft's result. Groups are ranked at the most speculative tokens that all the drafts have."""
    by, options, hidden = documents.group_by, documents.options, documents.ledger.plan.identity.hidden
    metric = f"accepted_length_{min(spec.architecture.depth for spec in specs)}"
    groups = draft_breakdown(drafts, first.clusters, first.sources, by, metric, options.max_groups) if by else None
    results = []
    for number, metrics in enumerate(drafts_side_by_side(drafts, first.clusters)):
        own = specs[number].architecture
        is_rounded = any(hidden[str(layer)].codec not in _UNROUNDED for layer in own.layers)
        results.append(
            EvalResult(
                student=str(specs[number].settings.init),
                cache=documents.ledger.store.location,
                split=options.split,
                temperature=None,
                dense=False,
                ranked_by=metric,
                draft=DraftFacts(method=own.method, depth=own.depth, layers=[*own.layers], rounded_states=is_rounded),
                payoff=drafts[number].payoff,
                **metrics.to_dict(),
                **(groups.fields(number) if groups else {}),
            )
        )
    return results

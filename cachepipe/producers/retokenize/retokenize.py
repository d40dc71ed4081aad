"""`cachepipe retokenize`. Every error that a sample can reveal is raised before anything is written."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from cachepipe.cache.assets import cached_tokenizer, read_tokenizer, write_assets
from cachepipe.cache.format.codec import MAX_DOCUMENT_TOKENS
from cachepipe.cache.format.records import RETOKENIZED_KEY, Counts, Identity, TargetsRecord
from cachepipe.cache.format.sparse_codecs import MAX_ENTRIES
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.reader import Entry, UnitReader
from cachepipe.cache.row_warnings import cure_of, warn_of_rows
from cachepipe.cache.writing.builder import require_known_ids
from cachepipe.cache.writing.driver import write_cache
from cachepipe.cache.writing.output import CacheOutput
from cachepipe.cache.writing.plan import derived_plan, tokens_identity
from cachepipe.cache.writing.producer import Batch, Producer, Workers
from cachepipe.config.data import DataSettings, RenderSettings
from cachepipe.config.derived import RetokenizeSettings
from cachepipe.config.migrate import CONTEXT_KEYS
from cachepipe.config.models import ModelSettings
from cachepipe.config.recipe import Recipe, required
from cachepipe.config.teacher import CacheSettings
from cachepipe.core.documents import Document
from cachepipe.core.targets import ExactTargets, SparseTargets
from cachepipe.data import Renderer, template_fingerprint
from cachepipe.errors import InputError
from cachepipe.models.introspection import fit_length, lm_head_layer, position_limit
from cachepipe.models.loading import ModelSource, load_tokenizer
from cachepipe.models.vocabulary import save_tokenizer
from cachepipe.producers.retokenize.documents import (
    CONTROL_AS_TEXT,
    NO_MESSAGES,
    Aligned,
    ChangedRowError,
    Converter,
    Side,
)
from cachepipe.producers.retokenize.projection import TokenMap, project, sampled
from cachepipe.producers.retokenize.source_rows import SourceRows, data_settings
from cachepipe.producers.retokenize.spelling import Spelling
from cachepipe.results.caching import CacheResult

log = logging.getLogger(__name__)
RENDERS_DIFFERENTLY = "renders_differently"
_COUNTED_TOKENS = 2**20  # of the sample on which the token map is counted
_BATCH_BYTES = 2**22


def retokenize_cache(recipe: Recipe, manifest: str) -> CacheResult:
    """Write a cache's documents and targets in another tokenizer's tokens, or resume that. Returns its summary."""
    settings, parent = recipe.retokenize, open_ledger(manifest, recipe.storage)
    name = required(settings.tokenizer, "--tokenizer", "retokenize.tokenizer")
    before = parent.require_manifest().counts
    parent.refuse_images("`retokenize`", "Cache the teacher's replies for the student with --tokens-only.")
    output = CacheOutput.open(settings, "retokenize", recipe.storage)
    output.require_apart([parent.store.location, name])
    source = ModelSource(name, "student", ModelSettings(trust_remote_code=recipe.student.trust_remote_code))
    converter = _converter(parent, source, settings)
    identity = _identity(parent, source, converter.student, settings)
    producer: Retokenizer | None = None  # stays None if the cache is finished, since the sources may then be gone

    def make_producer() -> Retokenizer:
        nonlocal producer
        _say_what_is_lost(parent.plan.identity)
        producer = Retokenizer(parent, identity, converter, settings)
        return producer

    result = write_cache(output, identity, make_producer)
    if producer:
        if producer.source_rows:
            producer.source_rows.corpus.remove_copies()
        _warn_of_teachers_markup(result)
        _warn_of_lost_text(result, before)
    return result


class Retokenizer(Producer[int]):
    """Converts each of the parent's units into the new unit of the same number."""

    command = "retokenize"

    def __init__(self, parent: Ledger, identity: Identity, converter: Converter, settings: RetokenizeSettings) -> None:
        self.parent, self.identity, self.converter = parent, identity, converter
        self.source_rows = _source_rows(parent, converter, settings)
        manifest = parent.require_manifest()
        units = len(manifest.unit_documents)
        super().__init__(
            derived_plan(parent, identity, units),
            Workers(settings.workers or 1),
            tokens=manifest.counts.tokens,
            in_order=bool(self.source_rows and self.source_rows.is_stream),
        )
        spellings = converter.teacher.spelling, converter.student.spelling
        self.token_map = TokenMap(*spellings, converter.controls, identity.targets.vocab_size)
        self._count_token_map(range(units) if self.in_order else parent.plan.production_order(units))

    def expected_bytes(self, limit: float) -> float:
        counts = self.parent.require_manifest().counts
        return min(counts.shard_bytes, 2 * counts.tokens + (self.identity.targets.top_k or 0) * counts.loss_tokens)

    def write_assets(self, ledger: Ledger) -> None:
        write_assets(ledger, partial(save_tokenizer, self.converter.student.tokenizer))

    def _count_token_map(self, order: Sequence[int]) -> None:
        """Count the token map on the first units. Also try the first unit with prompts, which is likeliest to fail."""
        pairs, dropped, tokens = [np.zeros((2, 0), np.int32)], Counter[str](), 0
        for documents, counts in chain.from_iterable(map(self._aligned, order)):
            dropped.update(counts.dropped)
            for _, document in documents:
                is_counted = (document.rows >= 0) & (document.spaces == 0) & (document.tokens.split == "train")
                pairs.append(
                    np.stack([document.teacher_ids, document.tokens.input_ids])[:, is_counted].astype(np.int32)
                )
                tokens += len(is_counted)
            if tokens >= _COUNTED_TOKENS:
                break
        if not tokens:
            raise self._nothing_left(dropped)
        if not self.converter.renumbers:
            self.token_map.count(*np.concatenate(pairs, 1))
        if tokens >= _COUNTED_TOKENS and self.source_rows:
            commits = filter(None, map(self.parent.wait_for_commit, order))
            if first := next((commit for commit in commits if commit.counts.has_prompts), None):
                list(self._aligned(first.unit))

    def load(self, unit: int, unit_rows: int) -> int:
        return unit

    def batches(self, loaded: int, upcoming: Callable[[], int | None]) -> Iterator[Batch]:
        commit = self.parent.wait_for_commit(loaded)
        carried = {"rows", "dropped", "altered", "source_rows"}
        counts = [Counts(**commit.counts.model_dump(include=carried))] if commit else []
        made: list[Document] = []
        size = aligned = 0
        for documents, of_row in self._aligned(loaded):
            counts += [of_row] if of_row.dropped or of_row.altered else []
            for entry, document in documents:
                targets, own_aligned = self._targets(entry, document)
                made.append(Document.of(document.tokens, targets))
                size += document.tokens.input_ids.nbytes + (0 if targets is None else 2 * targets.ids.nbytes)
                aligned += own_aligned
                if size >= _BATCH_BYTES:
                    yield Batch(made, size)
                    made, size = [], 0
        yield Batch(made, size, counts=Counts.total([*counts, Counts(aligned_tokens=aligned)]))

    def _aligned(self, unit: int) -> Iterator[tuple[list[tuple[Entry, Aligned]], Counts]]:
        """For each row of a unit, yield pairs of a cached and a converted document, and the row's counts."""
        max_length, learn = _own_length(self.identity), self.converter.teacher.settings.learn
        entries = self._reader.entries(unit) or []
        cached = [entry.tokenized() for entry in entries]
        may_be_chats = {each.source for each in cached if learn == "everything" or not each.loss_mask[1:].all()}
        rows = self.source_rows.find(unit, may_be_chats) if self.source_rows else {}
        for source, numbers in groupby(range(len(cached)), lambda number: cached[number].source):
            documents, dropped, altered = [], Counter[str](), Counter[str]()
            group = list(numbers)
            try:
                outcomes = self.converter.convert([cached[number] for number in group], rows.get(source), altered)
            except ChangedRowError:
                self._require_same_data(source)
                outcomes = [RENDERS_DIFFERENTLY] * len(group)
            for number, outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, str):
                    dropped[outcome] += 1
                elif not outcome.tokens.loss_mask[:max_length].any():
                    dropped["prompt_too_long" if outcome.tokens.loss_mask.any() else "too_few_loss_tokens"] += 1
                else:
                    altered.update(["cut"] * (len(outcome.rows) > max_length))
                    documents.append((entries[number], outcome.cut(max_length)))
            require_known_ids([document.tokens for _, document in documents], self.identity.targets.vocab_size)
            yield documents, Counts(dropped=dropped, altered=altered)

    def _targets(self, entry: Entry, document: Aligned) -> tuple[SparseTargets | None, int]:
        targets = entry.load(()).targets
        if isinstance(targets, ExactTargets):
            targets = sampled(targets, document.tokens, self.identity.targets.top_k or 0)
        return project(targets, document, self.token_map) if isinstance(targets, SparseTargets) else (None, 0)

    @cached_property
    def _reader(self) -> UnitReader:
        return UnitReader(self.parent)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_reader"}

    def _require_same_data(self, source: str) -> None:
        """Refuse a chat that no longer renders to its cached tokens, unless its data and template are unchanged."""
        location, teacher = self.parent.store.location, self.converter.teacher.tokenizer
        if template_fingerprint(teacher) != self.parent.plan.identity.template:
            raise InputError(
                f"{location} was made with --like, and lacks the chat template that wrote its tokens, so {source} "
                "cannot be checked against them. Make it from the data instead."
            )
        if not (self.source_rows and self.source_rows.is_unchanged):
            advice = self.source_rows.advice if self.source_rows else ""
            raise InputError(f"{source} does not give the tokens that {location} holds for it. {advice}")

    def _nothing_left(self, dropped: Counter[str]) -> InputError:
        if NO_MESSAGES in dropped:
            return InputError(
                f"{self.parent.store.location} holds chats as token ids in the teacher's template, without their "
                "messages, so they cannot be rendered for the student. Make the cache from `messages`, or from the "
                "output of `cachepipe sample`."
            )
        reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.items())
        return InputError(f"Every document was dropped ({reasons}). Check --max-length and the student's template.")


def _converter(parent: Ledger, source: ModelSource, settings: RetokenizeSettings) -> Converter:
    """Load both tokenizers, and refuse one whose tokens cannot be compared with another's."""
    identity, trust = parent.plan.identity, source.settings.trust_remote_code
    data = data_settings(identity, [each.name for each in identity.sources])
    own = source.tokenizer() if source.folder else load_tokenizer(source.name, role="student", trust_remote_code=trust)
    if not hasattr(own, "backend_tokenizer"):
        raise _cannot_spell(source.name)
    # This puts any template on the tokenizer, and checks the variables that were given for it.
    Renderer(own, RenderSettings(chat_template=settings.chat_template, template_kwargs=settings.template_kwargs))
    teacher = _side(cached_tokenizer(parent), Spelling(read_tokenizer(parent)), data, {})
    student = _side(own, Spelling(own.backend_tokenizer), data, settings.template_kwargs)
    # The windows of a cache that was retokenized before have no fixed length, and may have been cut.
    converter = Converter(teacher, student, None if RETOKENIZED_KEY in identity.data else data.max_length)
    for side, name in ((teacher, identity.tokenizer.name), (student, source.name)):
        if not (side.spelling.spells_text or _only_renumbers(parent, converter)):
            raise _cannot_spell(name)
    return converter


def _side(tokenizer: Any, spelling: Spelling, data: DataSettings, given: dict[str, Any]) -> Side:
    """Make a `Side`. Its template gets the `given` variables, and those of the cache's variables that it mentions."""
    words = set(re.findall(r"\w+", str(tokenizer.chat_template).replace("\\n", " ")))
    variables = {name: value for name, value in data.template_kwargs.items() if name in words} | given
    return Side(tokenizer, spelling, data.model_copy(update={"template_kwargs": variables}))


def _only_renumbers(parent: Ledger, converter: Converter) -> bool:
    """Whether the student has the teacher's tokens and chat template, so that only the ids differ."""
    student = converter.student
    same_template = template_fingerprint(student.tokenizer) == parent.plan.identity.template
    same_variables = student.settings.template_kwargs == parent.plan.identity.data.get("template_kwargs", {})
    return converter.renumbers and same_template and same_variables


def _identity(parent: Ledger, source: ModelSource, student: Side, settings: RetokenizeSettings) -> Identity:
    """Return an identity with the parent's teacher and data, the student's tokenizer and template, and no states."""
    old, new = parent.plan.identity, tokens_identity(student.tokenizer, parent.plan.identity.seed)
    top_k = CacheSettings().top_k if old.targets.kind == "exact" else old.targets.top_k
    vocab_size, longest = new.targets.vocab_size, min(MAX_DOCUMENT_TOKENS, MAX_ENTRIES // ((top_k or 0) + 1))
    model = None
    with suppress(InputError):  # a tokenizer may come without a model
        model = source.meta_model
    if model is not None:
        vocab_size = min(vocab_size, lm_head_layer(model).out_features)
        if settings.max_length:
            fit_length(DataSettings(max_length=settings.max_length), source)
        else:
            longest = min(longest, position_limit(model)[0] or longest)
    targets = TargetsRecord(kind="none", vocab_size=vocab_size)
    if top_k:  # Several tokens may map to one, whose whole probability is then unknown. "sparse/1" claims none.
        kind = "bucket" if old.targets.kind == "bucket" else "sample"
        fields = {"kind": kind, "top_k": top_k, "codec": "sparse/1", "temperature": old.targets.temperature}
        targets = TargetsRecord.model_validate(fields | {"vocab_size": vocab_size})
    data = {key: value for key, value in old.data.items() if key not in CONTEXT_KEYS}
    data["template_kwargs"] = student.settings.template_kwargs
    data[RETOKENIZED_KEY] = {
        "parent": parent.plan.id,
        "teacher": old.teacher.fingerprint if old.teacher else None,  # --like copies `data`, for another teacher
        "max_length": min(longest, settings.max_length or longest),
    }
    fields = {"teacher": old.teacher, "sources": old.sources, "data": data, "targets": targets}
    return new.model_copy(update=fields | {"template": template_fingerprint(student.tokenizer)})


def _own_length(identity: Identity) -> int:
    retokenized: Any = identity.data[RETOKENIZED_KEY]
    return int(retokenized["max_length"])


def _source_rows(parent: Ledger, converter: Converter, settings: RetokenizeSettings) -> SourceRows | None:
    """Open the cache's sources, if it may hold chats that have to be rendered again."""
    identity = parent.plan.identity
    has_prompts = parent.require_manifest().counts.has_prompts or converter.teacher.settings.learn == "everything"
    if has_prompts and (identity.template or settings.data) and not _only_renumbers(parent, converter):
        return SourceRows(parent, settings.data)
    if settings.data:
        log.info("--data is not read, since the cache has no chats that must be rendered again.")
    return None


def _say_what_is_lost(parent: Identity) -> None:
    if parent.hidden:
        log.info("Hidden states are left out: they belong to the teacher's tokens.")
    if parent.targets.kind == "exact":
        log.info("Exact targets become sampled ones, which takes a pass through the stored lm_head.")
    if parent.has_context:
        log.info("The targets keep the effect of the teacher's context. The context itself is left out.")


def _warn_of_teachers_markup(result: CacheResult) -> None:
    """Warn about chats that were cached as bare token ids, which cannot be rendered in the student's template."""
    advice = "To put chats in the student's template, cache them from `messages`."
    if count := result.dropped.get(NO_MESSAGES):
        log.warning("%d document(s) are chats that have only token ids, and were dropped. %s", count, advice)
    if count := result.altered.get(CONTROL_AS_TEXT):
        log.warning("%d text(s) have control tokens that the student lacks, and reads as plain text. %s", count, advice)


def _warn_of_lost_text(result: CacheResult, before: Counts) -> None:
    """Warn about documents and text that the parent has and the new cache lacks."""
    altered, documents = Counter(result.altered) - Counter(before.altered), before.documents
    dropped = Counter(result.dropped) - Counter(before.dropped) - Counter({NO_MESSAGES: documents})
    if reasons := ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items()):
        log.warning("Of %s documents, some were dropped (%s). %s", f"{documents:,}", reasons, cure_of(dropped))
    if altered["cut"]:
        log.warning(
            "%s of %s documents were cut to the student's length, and their ends are not learned. Raise any "
            "--max-length here, or make the teacher's cache with a lower one.",
            *(f"{altered['cut']:,}", f"{documents:,}"),
        )
    left_out = {reason: count for reason, count in altered.items() if reason.startswith("template_drops_")}
    warn_of_rows(Counts(rows=result.rows, altered=left_out))


def _cannot_spell(name: str) -> InputError:
    return InputError(
        f"The tokenizer of {name} is neither byte-level BPE nor SentencePiece in a tokenizer.json, so its tokens "
        "cannot be compared with another's. Choose another model."
    )

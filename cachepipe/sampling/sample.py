"""`cachepipe sample`: a model answers prompts, and the sampled token ids are written for `cache` to score."""

import json
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal, Self

from cachepipe.cache.format.records import Counts
from cachepipe.cache.row_warnings import cure_of, warn_of_rows
from cachepipe.config.data import DataSettings
from cachepipe.config.migrate import migrate_identity
from cachepipe.config.recipe import Recipe, required
from cachepipe.core.documents import Policy, Reply, Tokenized
from cachepipe.data import (
    BROKEN_REPLY,
    CONSTRAINT,
    OWN_FIELDS,
    POLICY,
    Chat,
    Content,
    Corpus,
    Renderer,
    Row,
    Splitter,
    TeacherContext,
    Tokens,
    chat_fields,
    image_fields,
    make_renderer,
    open_corpus,
    policy_field,
    read_teacher_context,
)
from cachepipe.engines.chat_server import ChatServer
from cachepipe.errors import InputError
from cachepipe.models.introspection import fit_length, teacher_positions
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.models.processor import processor_for
from cachepipe.results.models import SampleResult
from cachepipe.runtime.local_output import LocalOutput, local_out, read_record, write_record
from cachepipe.runtime.logs import progress
from cachepipe.runtime.output import Earlier, Identity, local_paths
from cachepipe.runtime.signals import StoppedError, deferring_signals, stop_requested
from cachepipe.sampling.constraints import PromptGrammars, ReplyRule, read_rule
from cachepipe.sampling.lines import Chunk, Line, fields_of_row
from cachepipe.sampling.prompt_checks import warn_of_cut_replies, warn_of_prompts, with_begun_reply_limit
from cachepipe.sampling.repliers import Question, Replier, rope_factors, start_replier
from cachepipe.sampling.text_replies import REQUESTS, TextJob, gives_only_text
from cachepipe.student.build import student_id, student_source

log = logging.getLogger(__name__)
_BATCHES_PER_SAVE = 4
_ROPE_KEY = "longrope_factors"
_POLICY_KEY = "records_policy"
_TEXT_KEY = "chat_endpoint_model"
_MOST_BROKEN = 16  # with this many replies that break the constraint and no good one, the server is ignoring it
_REPLY_FAULTS = {BROKEN_REPLY, "failed_response", "no_reply"}


@dataclass
class _State:
    """The content of `NAME.state`: what the file was started with, and how much of it is safely on disk."""

    identity: Identity
    counts: Counter[str] = field(default_factory=Counter)  # `bytes`, and the totals of `SampleResult`
    dropped: Counter[str] = field(default_factory=Counter)
    unread: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, record: Any) -> Self:
        counts, dropped = Counter[str](record["counts"]), Counter[str](record.get("dropped"))
        return cls(migrate_identity(record["identity"]), counts, dropped, record.get("unread", {}))

    def result(self, out: Path) -> SampleResult:
        names = ("rows", "documents", "tokens", "loss_tokens", "unfinished", "unparsed")
        totals = {name: self.counts[name] for name in names}
        return SampleResult(out=str(out), dropped=self.dropped, unread=self.unread, **totals)


class SampleOutput(LocalOutput[SampleResult]):
    """A JSON Lines file. Replies are appended to `NAME.partial`, which is renamed when all rows are answered."""

    noun = "a set of replies"

    def __init__(self, path: Path) -> None:
        state_path, self.partial = (path.with_name(path.name + suffix) for suffix in (".state", ".partial"))
        super().__init__(path, state_path, companions=[state_path])

    def parse(self, record: Any) -> Earlier[SampleResult]:
        state = _State.parse(record)
        return Earlier(state.identity, state.result(self.path))

    def state(self) -> _State | None:
        """Read the saved state, unless the replies that it describes have been removed."""
        return read_record(self.record_path, _State.parse) if self.path.exists() or self.partial.exists() else None

    def earlier(self) -> Earlier[SampleResult] | None:
        if self.path.exists() or not self.partial.exists():
            return super().earlier()
        return Earlier(state.identity, None) if (state := self.state()) else None

    def damage(self, result: SampleResult) -> str | None:
        is_intact = (state := self.state()) and state.counts["bytes"] == self.path.stat().st_size
        return None if is_intact else "it has changed since it was written"

    @contextmanager
    def appending(self, identity: Identity) -> Iterator[tuple[IO[bytes], _State]]:
        """Open the partial file at its last save. If it is shorter than that, start again from the first row."""
        state = self.state()
        if state is None or self.partial.stat().st_size < state.counts["bytes"]:
            self.record_path.unlink(missing_ok=True)
            state = _State(identity)
        with self.partial.open("ab") as file:
            file.truncate(state.counts["bytes"])
            yield file, state

    def save(self, file: IO[bytes], state: _State) -> None:
        """Flush the replies to disk, and only then record them in the state."""
        file.flush()
        os.fsync(file.fileno())
        write_record(self.record_path, vars(state))


@dataclass(frozen=True)
class _Plan:
    """What is decided before any model answers, whether it gives token ids or only text."""

    recipe: Recipe
    corpus: Corpus
    context: TeacherContext
    rule: ReplyRule
    splitter: Splitter
    identity: Identity

    @property
    def own_splitter(self) -> Splitter | None:
        """A split in the file would override the --eval-fraction of `cache`, so it is written only on request."""
        return self.splitter if "eval_fraction" in self.recipe.data.model_fields_set else None


@dataclass(frozen=True)
class _TokenJob:
    """A plan for a model whose tokenizer is at hand."""

    plan: _Plan
    tokenizer: Any
    renderer: Renderer
    data: DataSettings  # with a `max_length` that fits the model
    student_id: str | None  # if each line records its policy


def sample(recipe: Recipe, role: Literal["student", "teacher"] = "student") -> SampleResult:
    """Have a model answer each prompt, and write the documents as JSON Lines.

    `recipe.teacher` chooses the engine that runs the model, whatever its `role`. Only a teacher sees the teacher's
    context.
    """
    path = local_out(required(recipe.sample.out, "--out", "sample.out"), "file")
    if (context_field := recipe.data.teacher_context_field) and context_field.lower() in OWN_FIELDS:
        raise InputError(f"sample writes a field {context_field!r} of its own.", "Rename the teacher's context.")
    output = SampleOutput(path)
    with output.locked():
        begun = state.identity if (state := output.state()) else {}
        recipe = with_begun_reply_limit(recipe, begun)
        if role == "student":
            return _sample_tokens(recipe, student_source(recipe.student, recipe.storage), output, begun)
        # Earlier work says how the server was asked, so a finished file needs no server.
        is_text = (_TEXT_KEY in begun or recipe.teacher.text_only) if begun else gives_only_text(recipe)
        if is_text and recipe.teacher.server:
            return _sample_text(recipe, output, begun)
        return _sample_tokens(recipe, teacher_source(recipe.teacher, recipe.storage), output, begun)


def _plan(recipe: Recipe, data: DataSettings, output: SampleOutput, begun: Identity, *, is_teacher: bool) -> _Plan:
    """Open the data, and work out its part of the identity. Earlier work keeps the rules it was started with."""
    rule = read_rule(recipe.sample)
    context = read_teacher_context(recipe, begun.get("teacher")) if is_teacher else TeacherContext()
    outputs = local_paths(output.path, output.partial, output.record_path)
    corpus = open_corpus(data, recipe.storage, pinned=begun.get("sources", []), outputs=outputs, keeps_others=True)
    with_split = "eval_fraction" in recipe.data.model_fields_set
    splitter = Splitter.fitted(data.eval_fraction * with_split, corpus.sample, begun.get("split", "prompt"))
    identity = {
        "sources": [each.fingerprint for each in corpus.sources],
        "data": data.identity(),
        "sample": recipe.sample.identity() | rule.record(),
        "split": splitter.rule,
        "student": {},
    }
    if is_teacher and (context or data.has_teacher_context):
        identity["teacher"] = {"sees_context": True} | context.record()
    return _Plan(recipe, corpus, context, rule, splitter, identity)


def _sample_tokens(recipe: Recipe, source: ModelSource, output: SampleOutput, begun: Identity) -> SampleResult:
    """Sample token ids from a model in transformers, in vLLM, or on a server that takes them."""
    data, tokenizer = fit_length(recipe.data, source), source.tokenizer()
    plan = _plan(recipe, data, output, begun, is_teacher=source.role == "teacher")
    processor = processor_for(source, tokenizer, has_images=plan.corpus.has_images)
    if source.role == "teacher":
        renderer = make_renderer(tokenizer, data, plan.context, teacher_positions(source), plan.splitter, processor)
    else:
        renderer = Renderer(tokenizer, data, processor)
    identity = {
        "model": source.fingerprint,
        "template": renderer.template_fingerprint,
        **plan.identity,
        **_model_record(recipe, source),
        **_rope_record(recipe, source, begun, is_done=output.path.exists()),
        **({"processor": processor.fingerprint} if processor else {}),
    }
    own_id = None
    # A file that was begun without policies goes on without them.
    if source.role == "student" and recipe.sample.is_unaltered and (_POLICY_KEY in begun or not begun):
        identity[_POLICY_KEY], own_id = True, student_id(source, recipe.student, recipe.train.seed)
    job = _TokenJob(replace(plan, identity=identity), tokenizer, renderer, data, own_id)
    warn = partial(_warn_of_truncation, job)
    result = output.finished(identity)
    checked_rows = warn_of_prompts(plan.corpus, renderer, max_new_tokens=recipe.sample.max_new_tokens)
    if result is None:
        with closing(start_replier(recipe, source, tokenizer, processor)) as replier:
            result = _write_all(job.plan, output, lambda start: _ahead(_ask(job, replier, start), replier.ahead), warn)
        if result.rows > checked_rows or BROKEN_REPLY in result.dropped:
            _warn_of_rows(result, recipe)
    plan.corpus.remove_copies()
    warn(result)
    return result


def _sample_text(recipe: Recipe, output: SampleOutput, begun: Identity) -> SampleResult:
    """Have a teacher answer through its server's chat endpoint."""
    teacher = recipe.teacher
    if recipe.data.chat_template:
        raise InputError("A chat endpoint applies its own template. Leave out --chat-template.")
    if teacher.processor_kwargs:
        raise InputError("A chat endpoint processes images itself. Leave out teacher.processor_kwargs.")
    plan = _plan(recipe, recipe.data, output, begun, is_teacher=True)
    name = required(teacher.model, "--teacher", "teacher.model")
    plan = replace(plan, identity={**plan.identity, "model": name, _TEXT_KEY: teacher.served_name or name})
    if (result := output.finished(plan.identity)) is None:
        job = TextJob(recipe, plan.corpus, plan.context, plan.rule, plan.own_splitter)
        requests = teacher.requests or REQUESTS
        with closing(ChatServer(teacher, requests)) as server:
            result = _write_all(plan, output, lambda start: _ahead(job.ask(server, start), requests), _warn_of_cut_text)
    plan.corpus.remove_copies()
    _warn_of_rows(result, recipe)
    _warn_of_cut_text(result)
    log.info("The lines are plain chats. To learn from them, cache them with --tokens-only --teacher STUDENT.")
    return result


def _write_all(
    plan: _Plan,
    output: SampleOutput,
    chunks_from: Callable[[int], Iterator[Chunk]],
    warn_of_truncation: Callable[[SampleResult], None],
) -> SampleResult:
    """Answer the rows that are not yet saved, and publish the file."""
    output.path.parent.mkdir(parents=True, exist_ok=True)
    with (
        deferring_signals(),
        output.appending(plan.identity) as (file, state),
        progress("sample", total=plan.corpus.rows, initial=state.counts["rows"], unit="row") as bar,
    ):
        for chunk in chunks_from(state.counts["rows"]):
            has_warned = state.counts["unfinished"] > 0
            _write_chunk(chunk, file, state)
            if not state.counts["documents"] and state.dropped[BROKEN_REPLY] >= _MOST_BROKEN:
                break
            output.save(file, state)
            bar.update(chunk.rows)
            if not has_warned and state.counts["rows"] != plan.corpus.rows:  # while there is time to start again
                warn_of_truncation(state.result(output.path))
            if stop_requested():
                raise StoppedError
    result = state.result(output.path)
    if not result.documents:
        output.partial.unlink()
        output.record_path.unlink(missing_ok=True)
        lacking = "a usable reply" if result.dropped.keys() & _REPLY_FAULTS else "a prompt that fits"
        raise InputError(f"None of the {result.rows} rows has {lacking} ({result.dropped}).", cure_of(state.dropped))
    output.publish(output.partial)
    return result


def _write_chunk(chunk: Chunk, file: IO[bytes], state: _State) -> None:
    """Wait for a chunk's replies, append them to the file, and count them in `state`."""
    for line in chunk.lines():
        if isinstance(line, str):
            state.dropped[line] += 1
            continue
        state.counts.update(
            documents=1,
            bytes=file.write(json.dumps(line.fields, default=str).encode() + b"\n"),
            unparsed=int("messages" in line.fields and line.fields["messages"][-1]["role"] != "assistant"),
            tokens=line.tokens,
            loss_tokens=line.loss_tokens,
            unfinished=int(not line.is_finished),
        )
    state.counts.update(rows=chunk.rows, bytes=0)
    state.dropped.update(chunk.dropped)
    state.unread = Counts.total([Counts(unread=state.unread), Counts(unread=chunk.unread)]).unread


def _warn_of_rows(result: SampleResult, recipe: Recipe) -> None:
    answered = result.documents // recipe.sample.samples
    warn_of_rows(Counts(rows=result.rows, documents=answered, dropped=result.dropped, unread=result.unread))


def _warn_of_cut_text(result: SampleResult) -> None:
    if result.unfinished:
        log.warning(
            "%s of %s replies were cut off before they ended, and `cache` will drop them. For whole replies, use a new "
            "--out, with a higher --max-new-tokens or more context on the server.",
            *(f"{result.unfinished:,}", f"{result.documents:,}"),
        )


def _warn_of_truncation(job: _TokenJob, result: SampleResult) -> None:
    if result.unfinished:
        recipe = job.plan.recipe
        by_engine = recipe.teacher.runs_in != "transformers"
        warn_of_cut_replies(
            result.unfinished, result.documents, recipe.sample, job.data.max_length, by_engine=by_engine
        )


def _ask(job: _TokenJob, replier: Replier, start: int) -> Iterator[Chunk]:
    """Request the replies to the rows from `start` on. Each reply has its own seed, so batching does not affect it."""
    settings, renderer = job.plan.recipe.sample, job.renderer
    grammars = PromptGrammars(job.plan.rule, job.tokenizer, job.data, replier.eos_ids)
    size = max(1, _BATCHES_PER_SAVE * replier.batch_size // settings.samples)

    def lines(asked: list[tuple[Row, Tokenized]], replies: Callable[[], list[Reply]]) -> list[Line | str]:
        return [_line(job, *each, reply, replier.eos_ids) for each, reply in zip(asked, replies(), strict=True)]

    while rows := job.plan.corpus.read(start, start + size):
        asked, questions, dropped = [], [], []
        for number, row in enumerate(rows, start):
            prompt = renderer.prompt_to_answer(row, settings.max_new_tokens)
            if isinstance(prompt, str):
                dropped.append(prompt)
                continue
            shown, grammar = prompt.for_teacher.input_ids, grammars.of(row)
            max_length = len(shown) + renderer.reply_room(prompt)
            for repeat in range(settings.samples):
                asked.append((row, replace(prompt, grammar=grammar)))
                seed = settings.seed, number, repeat
                beside = grammar, bool(job.student_id), prompt.for_teacher.images
                questions.append(Question(shown, max_length, seed, prompt.source, *beside))
        yield Chunk(
            len(rows), dropped, renderer.unread(rows), len(asked), partial(lines, asked, replier.start(questions))
        )
        start += len(rows)


def _line(job: _TokenJob, row: Row, prompt: Tokenized, written: Reply, eos_ids: Sequence[int]) -> Line | str:
    """Return a reply's line, or the reason to drop the reply."""
    if not len(reply := written.ids):
        return "no_reply"
    if prompt.grammar and not prompt.grammar.admits(reply):
        return BROKEN_REPLY
    document, is_finished = prompt.followed_by(reply), reply[-1] in eos_ids
    fields = _reply_fields(job, row, document, is_finished=is_finished)
    if splitter := job.plan.own_splitter:
        fields["split"] = splitter(_answered(row, document) if splitter.rule == "prompt" else row.content)
    if prompt.teacher_view:
        fields["written_with_context"] = True
    if prompt.grammar:
        fields[CONSTRAINT] = prompt.grammar.constraint.to_json()
    if job.student_id and written.logprobs is not None:
        fields[POLICY] = policy_field(Policy(job.student_id, written.logprobs))
    fields |= fields_of_row(row, job.data.teacher_context_field)
    return Line(fields, len(document.input_ids), len(reply), is_finished)


def _ahead(chunks: Iterator[Chunk], replies: int) -> Iterator[Chunk]:
    """Hold each chunk back until `replies` later replies have been requested, so that an engine stays busy."""
    waiting: deque[Chunk] = deque()
    for chunk in chunks:
        waiting.append(chunk)
        while waiting and sum(each.asked or 1 for each in islice(waiting, 1, None)) >= replies:
            yield waiting.popleft()
    yield from waiting


def _model_record(recipe: Recipe, source: ModelSource) -> Identity:
    """Return the identity's entries for the settings that change what the model computes."""
    record: dict[str, Any] = {}
    if source.role == "student":
        seed = {"seed": recipe.train.seed} if recipe.student.random_init else {}
        record["student"] = recipe.student.changes() | seed
    if engine_changes := recipe.teacher.engine_changes():
        record["vllm"] = engine_changes
    return record


def _rope_record(recipe: Recipe, source: ModelSource, begun: Identity, *, is_done: bool) -> Identity:
    """Return the identity's entry for the LongRoPE factors, unless earlier work was started without that entry."""
    factors = begun.get(_ROPE_KEY) if is_done else rope_factors(recipe, source)  # a finished file needs no server
    if factors and begun and _ROPE_KEY not in begun:
        if recipe.teacher.runs_in != "transformers":
            log.warning(
                "The stored replies do not record which LongRoPE factors wrote them. The engine now uses the %s "
                "factors. If its max_model_len has changed since, start again with a new --out.",
                factors,
            )
        return {}
    return {_ROPE_KEY: factors} if factors else {}


def _answered(row: Row, document: Tokenized) -> Content:
    """Return a row's content with its new reply, as `cache` will read it. Plain text is split by its prompt."""
    if isinstance(row.content, Chat):
        return Tokens(document.input_ids, document.loss_mask, row.content.split, sampled=True, original=row.content)
    if isinstance(row.content, Tokens):
        own = {name: getattr(document, name) for name in ("input_ids", "loss_mask", "images")}
        return replace(row.content, **own, sampled=True)
    return row.content


def _reply_fields(job: _TokenJob, row: Row, document: Tokenized, *, is_finished: bool) -> dict[str, Any]:
    """Build one output row. `cache` reads the ids, because the decoded text may tokenize differently."""
    renderer, tokenizer = job.renderer, job.tokenizer
    reply = document.input_ids[document.loss_mask].tolist()
    fields = {
        "input_ids": document.input_ids.tolist(),
        "loss_mask": document.loss_mask.astype(int).tolist(),
        "origin": row.origin or document.source,
        "decoded": tokenizer.decode(reply),
        "finish_reason": "stop" if is_finished else "length",
        **image_fields(document.images),
    }
    original = row.content.original if isinstance(row.content, Tokens) else row.content
    if isinstance(original, Chat):
        chat = original.without_last_reply()
        written = Tokens(document.input_ids, document.loss_mask, unfinished=not is_finished)
        if said := renderer.read_reply(row, chat, written):
            # Rendering a message appends an end-of-turn token, so a truncated reply is marked as not learned.
            chat = replace(chat, messages=(*chat.messages, replace(said, learn=is_finished)))
        return fields | chat_fields(chat)
    return fields | ({"text": tokenizer.decode(fields["input_ids"], skip_special_tokens=True)} if original else {})

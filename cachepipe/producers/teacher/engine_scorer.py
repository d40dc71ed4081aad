"""Scorers that keep an engine's queue full, check each of its answers, and turn the answers into targets."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachepipe.cache.assets import Padding
from cachepipe.cache.format.records import Identity
from cachepipe.cache.writing.builder import require_known_ids
from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.prefixes import SHARED_COST, Ids
from cachepipe.core.tensors import move
from cachepipe.engines.base import Engine, EngineError, States
from cachepipe.engines.logprobs import Capture, bucket_targets
from cachepipe.engines.prefix_cache import Lookup, PrefixCachePlanner
from cachepipe.engines.server import Server
from cachepipe.errors import InputError
from cachepipe.models.head import Head
from cachepipe.producers.teacher.base import ScoredBatch, TeacherAssets, Upcoming
from cachepipe.producers.teacher.target_builder import build_targets, first_predicting_position, token_masks

_Floats = NDArray[np.float64]
REQUESTS, _REQUEST_TOKENS = 32, 2048
_REQUEST_DOCUMENTS = 128  # a server describes each in one header, whose length HTTP limits
# For the median row, and for any row. A norm's epsilon makes a small state come out a little too small.
_NORM_TOLERANCE, _ROW_TOLERANCE = 0.03, 0.15


@dataclass
class _Group:
    """The documents of one request."""

    documents: list[Tokenized] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    tokens: float = 0  # that the engine should have to compute, plus a little for each cached token


class _Request(NamedTuple):
    tokens: float
    finish: Callable[[], ScoredBatch]


class EngineScorer(ABC):
    """A `Scorer` that keeps several requests in flight, including the first requests of the next unit."""

    _spare_positions = 0  # that the engine needs after a text

    def __init__(self, engine: Engine, identity: Identity, settings: TeacherSettings) -> None:
        self.engine, self.identity = engine, identity
        self._request_tokens = settings.batch_tokens or _REQUEST_TOKENS
        self._tokens_in_flight = (settings.requests or REQUESTS) * self._request_tokens
        self.planner = PrefixCachePlanner(None)
        self._ahead: deque[_Request] = deque()  # the first requests of the next unit
        self._ahead_unsent: deque[_Group] = deque()  # the rest of that unit
        self._ahead_of: Sequence[Tokenized] = ()

    def score(self, documents: Sequence[Tokenized], upcoming: Upcoming = tuple) -> Iterator[ScoredBatch]:
        started, unsent = self._ahead, self._ahead_unsent
        if documents is not self._ahead_of:
            started, unsent = deque(), self._groups(documents)
        self._ahead, self._ahead_unsent, self._ahead_of = deque(), deque(), ()

        def send(groups: deque[_Group], requests: deque[_Request]) -> None:
            while groups and (len(flying := started + self._ahead) < 2 or _tokens(flying) < self._tokens_in_flight):
                requests.append(self._send(groups[0]))
                groups.popleft()

        while started or unsent:
            send(unsent, started)
            if not unsent and not self._ahead_of:
                self._ahead_of = upcoming()
                self._ahead_unsent = self._groups(self._ahead_of)
            with suppress(InputError):  # a bad document of the next unit is refused in its turn, after this commit
                send(self._ahead_unsent, self._ahead)
            yield started.popleft().finish()

    @property
    def longest_text(self) -> int | None:
        """The most tokens that the engine scores, if it says."""
        return self.engine.max_length and self.engine.max_length - self._spare_positions

    def close(self) -> None:
        self.engine.close()

    @abstractmethod
    def _start(self, group: _Group, texts: list[Ids]) -> Callable[[], ScoredBatch]:
        """Send one request for the `texts` that the teacher reads, and return the function that waits for it."""

    def _send(self, group: _Group) -> _Request:
        documents = group.documents
        texts = [document.for_teacher.input_ids for document in documents]
        require_known_ids(documents, self.identity.targets.vocab_size)
        for document, text in zip(documents, texts, strict=True):
            if (limit := self.longest_text) and len(text) > limit:
                raise InputError(
                    f"{document.source} has {len(text)} tokens for the teacher, and the engine takes only "
                    f"{limit}. {self.engine.cure_for_length}"
                )
        return _Request(group.tokens, self._start(group, texts))

    def _groups(self, documents: Sequence[Tokenized]) -> deque[_Group]:
        """Divide documents among requests, in order. A shared context counts for little, so the engine stays busy."""
        groups: deque[_Group] = deque()
        for document in documents:
            text = document.for_teacher.input_ids
            lookup = self.planner.plan(document.for_teacher.keyed_ids, first_predicting_position(document))
            tokens = len(text) - lookup.cached * (1 - SHARED_COST)
            last = groups[-1] if groups else None
            if not last or last.tokens + tokens > self._request_tokens or len(last.documents) == _REQUEST_DOCUMENTS:
                groups.append(last := _Group())
            last.documents.append(document)
            last.lookups.append(lookup)
            last.tokens += tokens
        return groups


def _tokens(requests: deque[_Request]) -> float:
    return sum(request.tokens for request in requests)


class StatesScorer(EngineScorer):
    """Makes every kind of target from an engine's states and the model's own `head`, whose lm_head is on its device.

    A row from the engine holds the layers of `identity.hidden` from the first to the last, and then the final state.
    """

    def __init__(self, engine: Engine, identity: Identity, settings: TeacherSettings, head: Head) -> None:
        super().__init__(engine, identity, settings)
        self._head = head
        self._widths = {layer: identity.hidden[layer].width for layer in tapped_layers(identity).values()}
        self._widths["final"] = head.lm_head.weight.shape[1]
        self._already_scaled = False  # whether the engine applies `head.input_scale` itself
        self._probe()
        if settings.share_prefixes and not identity.hidden:  # a stored layer needs every token's state
            self.planner = PrefixCachePlanner(engine.block_size)

    def assets(self) -> TeacherAssets:
        head = self._head
        padding = head.padding and Padding(*head.padding)
        return TeacherAssets(head.lm_head if self.identity.states() else None, head.embeddings, padding=padding)

    def _probe(self) -> None:
        """Check on two random texts with a common prefix that the engine's states are this teacher's, and causal."""
        texts = np.random.default_rng(0).integers(self.identity.targets.vocab_size, size=(2, 16))
        texts[1, :8] = texts[0, :8]
        final = self._checked(self._ask([Tokenized.prompt(text) for text in texts])(), [16, 16])[
            :, -self._widths["final"] :
        ].float()
        norm, scale = self._head.norm, self._head.input_scale
        if scale != 1:
            if norm is None:
                raise InputError("This teacher scales its states in a way that cannot be checked. Use transformers.")
            self._already_scaled = norm.error(final / scale) < norm.error(final)
        self._require_teachers(final)
        if ((final[:8] - final[16:24]).norm(dim=1) / final[:8].norm(dim=1)).median() > 0.1:
            raise EngineError(f"{self.engine.name} lets the model look ahead in the text. Start it as a causal model.")

    def _start(self, group: _Group, texts: list[Ids]) -> Callable[[], ScoredBatch]:
        documents, salts, lm_head = group.documents, [each.salt for each in group.lookups], self._head.lm_head
        shown = [each.for_teacher for each in documents]
        wait = self._ask(shown, salts)

        def finish() -> ScoredBatch:
            answers = wait()
            again = [at for at, salt in enumerate(salts) if salt and not _covers(answers[at], documents[at])]
            wasted = sum(answers[at].rows.numel() for at in again) // sum(self._widths.values())
            skipped = [each.cached if salts[at] and at not in again else 0 for at, each in enumerate(answers)]
            for at, answer in zip(again, self._ask([shown[at] for at in again])(), strict=True):
                answers[at] = answer
            masks = [each.for_teacher.loss_mask[start:] for each, start in zip(documents, skipped, strict=True)]
            rows = self._checked(answers, list(map(len, masks)))
            self._require_teachers(rows[:, -self._widths["final"] :].float())
            parts = move(rows, lm_head.weight.device).split(list(self._widths.values()), 1)
            states = {layer: part.contiguous() for layer, part in zip(self._widths, parts, strict=True)}
            if self._head.input_scale != 1 and not self._already_scaled:
                states["final"] = states["final"] * self._head.input_scale
            positions = torch.from_numpy(np.flatnonzero(np.concatenate(masks)) - 1)
            final = states["final"][move(positions, lm_head.weight.device)]
            scored = build_targets(documents, final, states, lm_head, self.identity)
            return replace(scored, teacher_tokens=sum(map(len, texts)), computed_tokens=len(rows) + wasted)

        return finish

    def _ask(self, texts: list[Tokenized], salts: Sequence[str | None] = ()) -> Callable[[], list[States]]:
        """Request the texts of each salt together, and return the function that waits for all answers, in order."""
        salts = salts or [None] * len(texts)
        by_salt = {salt: list(compress(texts, (each == salt for each in salts))) for salt in dict.fromkeys(salts)}
        pending = {
            salt: self.engine.states([each.input_ids for each in sent], salt, [each.images for each in sent])
            for salt, sent in by_salt.items()
        }

        def wait() -> list[States]:
            answers = {salt: deque(each()) for salt, each in pending.items()}
            for salt, sent in by_salt.items():
                if len(answers[salt]) != len(sent):
                    raise EngineError(
                        f"{self.engine.name} was sent {len(sent)} texts, and answered {len(answers[salt])}. "
                        "Check its log."
                    )
            return [answers[salt].popleft() for salt in salts]

        return wait

    def _checked(self, answers: list[States], lengths: list[int]) -> Tensor:
        """Require that many rows of the right width in each answer, and join them: [rows, width]."""
        name, width, states = self.engine.name, sum(self._widths.values()), [each.rows for each in answers]
        for rows, length in zip(states, lengths, strict=True):
            if rows.ndim != 2 or len(rows) != length:
                raise EngineError(
                    f"{name} gave a short reply: {len(rows) if rows.ndim == 2 else 1} rows of states for {length} "
                    "tokens. It must pool with the task token_embed, and read its prefix cache only when asked to."
                )
            if rows.shape[1] == self._widths["final"] != width:
                raise InputError(f"{name} does not offer this model's layers. Leave them out, or use transformers.")
            if rows.shape[1] != width:
                raise EngineError(f"{name} gives states of width {rows.shape[1]}, not {width}: it has another model.")
        return torch.cat(states)

    def _require_teachers(self, final: Tensor) -> None:
        """Refuse final states [N, H] that the teacher's last norm cannot have made. NaN is reported later."""
        name, norm, lengths = self.engine.name, self._head.norm, final.norm(dim=1)
        if zeros := int((lengths == 0).sum()):
            raise EngineError(
                f"{name} gave states that are all zeros for {zeros} of {len(final)} tokens. Check its log."
            )
        if ((lengths - 1).abs() < 0.01).all():
            raise EngineError(
                f"{name} gives normalised states, from which the teacher's probabilities cannot be made. It must "
                'honour "use_activation": false.'
            )
        if norm is None:
            return
        errors = norm.errors(final / self._head.input_scale if self._already_scaled else final)
        if errors.nanmedian() > _NORM_TOLERANCE:
            raise EngineError(
                f"{name} gives states that do not come out of this teacher's last norm. It has another model, or it "
                "changes the states, as a sentence-transformers projector in the model's folder does."
            )
        if spoiled := int((errors > _ROW_TOLERANCE).sum()):
            raise EngineError(
                f"{name} gave states that do not come out of this teacher's last norm for {spoiled} of {len(final)} "
                "tokens. Check its log, and that nothing changes an answer on its way."
            )


def _covers(answer: States, document: Tokenized) -> bool:
    """Whether the rows are the text's last ones, and include every state that predicts a loss token.

    If vLLM preempts a text, its rows may no longer start after the cached tokens that it reports.
    """
    is_rest = answer.rows.shape[:-1] == (len(document.for_teacher.input_ids) - answer.cached,)
    return is_rest and 0 <= answer.cached <= first_predicting_position(document)


def tapped_layers(identity: Identity) -> dict[int, str]:
    """Map vLLM's number for each stored layer to our name, in order. vLLM's layer n is the input of block n."""
    return dict(sorted((0 if name == "embed" else int(name) + 1, name) for name in identity.hidden if name != "final"))


class LogprobsScorer(EngineScorer):
    """Makes bucket targets from a server's prompt log-probabilities."""

    engine: Server
    _spare_positions = 1  # for the token that a server would write

    def assets(self) -> TeacherAssets:
        return TeacherAssets()

    def _start(self, group: _Group, texts: list[Ids]) -> Callable[[], ScoredBatch]:
        documents, tokens = group.documents, sum(map(len, texts))
        wait = self.engine.logprobs(texts, self.identity.targets.top_k or 1)

        def finish() -> ScoredBatch:
            scored = [self._document(*pair) for pair in zip(documents, wait(), strict=True)]
            entries = sum(int(each.loss_mask.sum()) for each in documents) * (self.identity.targets.top_k or 1)
            return ScoredBatch(scored, 8 * entries, teacher_tokens=tokens, computed_tokens=tokens)

        return finish

    def _document(self, document: Tokenized, capture: Capture) -> Document:
        record, learned = self.identity.targets, document.for_teacher.loss_mask[1:]
        logprobs = capture.logprobs[learned]
        if not np.isfinite(logprobs.max(1)).all():
            raise EngineError(f"{self.engine.name} gave NaN or Inf on {document.source}. Check its weights and dtype.")
        ids, labels = capture.ids[learned], capture.label_logprobs()[learned]  # from all that was listed
        if document.grammar:
            ids, logprobs, labels = _among_allowed(document, ids, logprobs)
        best = np.argsort(-logprobs, 1, kind="stable")[:, : record.top_k]  # the text's own token may be one more
        ids, logprobs = np.take_along_axis(ids, best, 1), np.take_along_axis(logprobs, best, 1)
        try:
            kept = replace(capture, ids=ids, logprobs=logprobs)
            targets = bucket_targets(kept, vocab_size=record.vocab_size, temperature=1.0, altered=Counter())
        except InputError as error:
            problem = error.problem.removesuffix(".")
            raise EngineError(f"{self.engine.name} gave a bad answer on {document.source}: {problem}.") from None
        return Document.of(document, replace(targets, label_logprobs=torch.from_numpy(labels).float()))


def _among_allowed(document: Tokenized, ids: Ids, logprobs: _Floats) -> tuple[Ids, _Floats, _Floats]:
    """Renormalise listed `ids` and `logprobs` [N, k] over those that the grammar allowed. Also returns the labels'.

    A server does not say how much of the rest was allowed, so the rest gets no mass. If it does not list the reply's
    own token, that token gets all of the mass.
    """
    reply, ids, logprobs = document.input_ids[document.loss_mask], ids.copy(), logprobs.copy()
    for row, mask in enumerate(token_masks(document)):
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask or b"", np.uint8), bitorder="little"))
        logprobs[row, ~np.isin(ids[row], allowed)] = -np.inf
        if not np.isfinite(logprobs[row, ids[row] == reply[row]]).any():
            logprobs[row], ids[row, 0] = -np.inf, reply[row]
            logprobs[row, 0] = 0
    logprobs -= np.logaddexp.reduce(logprobs, 1, keepdims=True)
    return ids, logprobs, np.where(ids == reply[:, None], logprobs, -np.inf).max(1)

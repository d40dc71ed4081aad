"""Decode a student's worst documents, with each token's loss and what the teacher and the student expected there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cachepipe.core.images import inside_spans
from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets, Targets
from cachepipe.training.data.collate import LossGroup, MicroBatch
from cachepipe.training.worst import Guesses, ShownDocument, ShownToken, WorstDocuments, badness

SHOWN_TOKENS = 400
_GUESSES = 3
_LONGEST_CHARACTER = 16  # in tokens: more than 4, since a token may end one character and begin the next
_CHUNK_ROWS = 64  # of logits [rows, V] at once


@dataclass(frozen=True)
class ScoredTokens:
    """The results of evaluating N loss tokens."""

    losses: Tensor  # [N], on the CPU
    hidden: Tensor  # [N, H]: the states that enter the student's `lm_head`
    lm_head: LMHead
    teacher: Targets | None

    def __getitem__(self, rows: slice) -> "ScoredTokens":
        teacher = None if self.teacher is None else self.teacher[rows]
        return ScoredTokens(self.losses[rows], self.hidden[rows], self.lm_head, teacher)


def add_worst(worst: WorstDocuments, batch: MicroBatch, group: LossGroup, scored: ScoredTokens, tokenizer: Any) -> None:
    """Add the group's documents to `worst`. Only those that it would keep are decoded."""
    documents, counts = batch.documents_of(group).unique_consecutive(return_counts=True)
    candidates = []
    for index, count, end in zip(documents.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
        rows = slice(end - count, end)
        candidates.append((_finite(scored.losses[rows].mean().item()), index, rows))
    for loss, index, rows in sorted(candidates, key=lambda each: -badness(each[0])):
        if not worst.would_keep(loss):
            break
        places = group.positions[rows] + 1 - sum(map(len, batch.input_ids[:index]))
        input_ids, spans = batch.input_ids[index], batch.images[index] if batch.images else ()
        if spans:  # each is shown as its first token
            inside = torch.from_numpy(inside_spans(len(input_ids), spans))
            input_ids, places = input_ids[~inside], places - inside.cumsum(0)[places]
        start, stop = _worst_stretch(len(input_ids), places, scored.losses[rows])
        shown = slice(int((places < start).sum()), int((places < stop).sum()))
        tokens = _decode(input_ids[start:stop], places[shown] - start, scored[rows][shown], tokenizer)
        cuts, images = (start > 0, stop < len(input_ids)), [span.image.thumbnail() for span in spans]
        worst.add(ShownDocument(batch.sources[index], loss, len(places), tokens, *cuts, images))


def _worst_stretch(length: int, places: Tensor, losses: Tensor) -> tuple[int, int]:
    """Find the `SHOWN_TOKENS` consecutive tokens with the highest loss. `places` has the loss tokens' positions."""
    if length <= SHOWN_TOKENS:
        return 0, length
    by_place = losses.new_zeros(length + 1)
    by_place[places + 1] = losses.nan_to_num(1e6, 1e6).clamp(min=1e-6)  # any loss token counts for more than none
    before = by_place.cumsum(0)
    start = int((before[SHOWN_TOKENS:] - before[:-SHOWN_TOKENS]).argmax())
    return start, start + SHOWN_TOKENS


def _decode(input_ids: Tensor, places: Tensor, scored: ScoredTokens, tokenizer: Any) -> list[ShownToken]:
    def named(probs: Tensor, ids: Tensor) -> list[Guesses]:
        texts = {id_: _text(tokenizer, [id_]) for id_ in ids.unique().tolist()}
        rows = (zip(*row, strict=True) for row in zip(ids.tolist(), probs.tolist(), strict=True))
        return [[(texts[id_], round(prob, 4)) for id_, prob in row if prob > 0] for row in rows]

    teacher = scored.teacher
    students = named(*_likeliest(scored.hidden, scored.lm_head, 1.0 if teacher is None else teacher.temperature))
    teachers: list[Guesses] = [[] for _ in students]
    if isinstance(teacher, ExactTargets):
        teachers = named(*_likeliest(teacher.states, teacher.lm_head, teacher.temperature))
    elif isinstance(teacher, SparseTargets):  # only its top tokens: a draw's weight is not its probability
        teachers = named((teacher.log_weights.exp() * teacher.in_top())[:, :_GUESSES], teacher.ids[:, :_GUESSES])
    losses = map(_finite, scored.losses.tolist())
    known = dict(zip(places.tolist(), zip(losses, teachers, students, strict=True), strict=True))
    return [
        ShownToken(text, place in known, *known.get(place, (None, [], [])))
        for place, text in enumerate(_token_texts(tokenizer, input_ids.tolist()))
    ]


def _token_texts(tokenizer: Any, ids: list[int]) -> Iterator[str]:
    """Yield the text that each token adds. A character that spans several tokens belongs to the last of them.

    Each token is decoded together with the previous one, since some tokenizers drop a text's first space. Unlike
    `DecodeStream`, this works with any tokenizer, and with ids that are not valid text.
    """
    context, start = 0, 0
    for stop in range(1, len(ids) + 1):
        text = _text(tokenizer, ids[context:stop])
        if text.endswith("\N{REPLACEMENT CHARACTER}") and stop - start < _LONGEST_CHARACTER and stop < len(ids):
            yield ""
        else:
            yield text[len(_text(tokenizer, ids[context:start])) :]
            context, start = start, stop


def _text(tokenizer: Any, ids: list[int]) -> str:
    """Decode ids, leaving out those that only pad an lm_head."""
    tokens = [token for token in tokenizer.convert_ids_to_tokens(ids) if token is not None]
    return str(tokenizer.convert_tokens_to_string(tokens)) if tokens else ""


def _likeliest(states: Tensor, lm_head: LMHead, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the probabilities and the ids [N, guesses] of a model's likeliest tokens."""
    count = min(_GUESSES, len(lm_head.weight))
    tops = [lm_head.logits(chunk).div_(temperature).softmax(1).topk(count) for chunk in states.split(_CHUNK_ROWS)]
    return torch.cat([top.values for top in tops]), torch.cat([top.indices for top in tops])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None

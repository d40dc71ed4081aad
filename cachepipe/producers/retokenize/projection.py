"""Move a document's targets from the teacher's positions and tokens to the student's."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import Ids
from cachepipe.core.targets import ExactTargets, SparseTargets, cat_sparse
from cachepipe.core.tensors import chunk_rows, seeded_uniforms
from cachepipe.producers.retokenize.documents import Aligned
from cachepipe.producers.retokenize.spelling import Spelling

_NOT_LOOKED_UP = -2


class TokenMap:
    """Maps the teacher's ids to the student's, or to -1 where the student has no token for one.

    A token's own string does not always decide. A teacher that writes numbers digit by digit says "1" where the student
    would say "1", "19" or "1984". So the map is drawn from the pairs that were counted in the text, among which the
    string's own first token counts once. `controls` has the tokens that stand for no text, such as the end of a turn.
    """

    def __init__(self, teacher: Spelling, student: Spelling, controls: Mapping[int, int], vocab_size: int) -> None:
        self._teacher, self._student, self._controls, self.vocab_size = teacher, student, controls, vocab_size
        self._by_string = np.full((3, len(teacher.pieces)), _NOT_LOOKED_UP)  # a row for each value of `spaces`
        self._counts = np.zeros(len(teacher.pieces), np.int64)  # of each teacher token, in the text
        self._starts = self._counts  # where its pairs start in `_counted`
        self._counted = np.zeros(0, np.int32)  # the student's token of each pair, in the order of the teacher's

    def count(self, teacher_ids: Ids, student_ids: Ids) -> None:
        """Count the pairs of tokens that start at the same byte in a sample of the text."""
        is_text = ~self._teacher.is_control[teacher_ids] & ~np.isin(teacher_ids, list(self._controls))
        kept = is_text & (self._teacher.first_bytes[teacher_ids] == self._student.first_bytes[student_ids])
        teacher_ids, student_ids = teacher_ids[kept], student_ids[kept]
        self._counts = np.bincount(teacher_ids, minlength=len(self._counts))
        self._starts = self._counts.cumsum() - self._counts
        self._counted = student_ids[np.lexsort((student_ids, teacher_ids))].astype(np.int32)

    def __call__(self, teacher_ids: Ids, spaces: Ids, uniforms: NDArray[np.float64]) -> Ids:
        """Map each id. `spaces` is as in a `Pairing`, and `uniforms` in [0, 1) draw among the counted pairs."""
        is_new = self._by_string[spaces, teacher_ids] == _NOT_LOOKED_UP
        for space, id_ in set(zip(spaces[is_new].tolist(), teacher_ids[is_new].tolist(), strict=True)):
            found = self._look_up(id_, space)
            self._by_string[space, id_] = found if found < self.vocab_size else -1
        mapped, counts = self._by_string[spaces, teacher_ids], self._counts[teacher_ids] * (spaces == 0)
        draws = (uniforms * (counts + (mapped >= 0))).astype(np.int64)
        is_counted = draws < counts
        mapped[is_counted] = self._counted[(self._starts[teacher_ids] + draws)[is_counted]]
        return mapped

    def _look_up(self, id_: int, space: int) -> int:
        teacher, student = self._teacher, self._student
        if id_ in self._controls or teacher.is_control[id_]:
            return self._controls.get(id_, -1)
        piece, namesake = teacher.pieces[id_], student.vocabulary.get(teacher.names.get(id_, ""), -1)
        if namesake >= 0 and student.pieces[namesake] == piece and (not space or student.is_added[namesake]):
            return namesake
        return student.first_token(b" " + piece if space > 0 else piece.removeprefix(b" ") if space else piece)


def project(targets: SparseTargets, document: Aligned, token_map: TokenMap) -> tuple[SparseTargets, int]:
    """Return a row for each of the student's loss tokens, and how many of them come from the teacher's `targets`.

    In an aligned row, each token's weight goes where the map says. For the text's own token the answer is known: its
    weight goes to the student's own token. Top tokens that map to one token are summed, with any draws of it.
    Tokens that the student lacks are left out, and the rest is scaled to sum to 1.
    A row that is not aligned puts all its weight on the text's token.
    """
    mask, vocab_size = document.tokens.loss_mask, token_map.vocab_size
    labels, spaces, teacher_rows = document.tokens.input_ids[mask], document.spaces[mask], document.rows[mask]
    count, aligned = len(labels), np.flatnonzero(teacher_rows >= 0)
    targets = targets[torch.from_numpy(teacher_rows[aligned])]

    # From here on, the entries of all rows lie in flat arrays.
    weights = np.exp(targets.log_weights.numpy(), dtype=np.float64)
    listed = weights > 0
    rows, weights, in_top = aligned[listed.nonzero()[0]], weights[listed], targets.in_top().numpy()[listed]
    teacher_ids = targets.ids.numpy()[listed].astype(np.int64)
    ids = token_map(teacher_ids, spaces[rows], _uniforms(document.tokens, len(rows)).numpy())
    ids = np.where(teacher_ids == document.teacher_ids[mask][rows], labels[rows], ids)

    has_top = np.bincount(rows[in_top & (ids >= 0)], minlength=count) > 0
    keys, is_kept = rows * vocab_size + ids, (ids >= 0) & has_top[rows]
    own_keys = np.flatnonzero(~has_top) * vocab_size + labels[~has_top]
    top_keys = np.sort(np.concatenate([keys[in_top & is_kept], own_keys]))
    top_keys = top_keys[np.diff(top_keys, prepend=-1) > 0]  # `np.unique` is slower
    places = top_keys.searchsorted(keys).clip(max=len(top_keys) - 1)
    joins_top = is_kept & (top_keys[places] == keys)
    top_rows, is_draw = top_keys // vocab_size, is_kept & ~joins_top
    top_weights = np.bincount(places[joins_top], weights[joins_top], len(top_keys)) + ~has_top[top_rows]

    draws, earlier_draws = (np.bincount(rows[each], minlength=count) for each in (is_draw, ~in_top))
    share_left = np.divide(draws, earlier_draws, out=np.ones(count), where=earlier_draws > 0)
    tail_mass, tail_entropy = np.zeros(count), np.zeros(count)
    tail_mass[aligned], tail_entropy[aligned] = targets.log_tail_mass.double().exp(), targets.tail_entropy
    tail_mass *= share_left * has_top
    totals = np.bincount(top_rows, top_weights, count) + tail_mass
    tail_mass /= totals

    best_first, top_sizes = np.lexsort((-top_weights, top_rows)), np.bincount(top_rows, minlength=count)
    top = top_sizes, top_keys[best_first] % vocab_size, (top_weights / totals[top_rows])[best_first]
    new_ids, new_weights = _as_rows(top, (draws, ids[is_draw], (weights / totals[rows])[is_draw]))
    # The draws that are left are taken to be as likely as before, in a smaller tail.
    tail_entropy = (tail_entropy + np.log(np.where(draws > 0, share_left, 1))).clip(min=0) * (draws > 0)
    projected = replace(
        targets,
        ids=torch.from_numpy(new_ids),
        log_weights=torch.from_numpy(new_weights).log().float(),
        top_sizes=torch.from_numpy(top_sizes).int(),
        log_tail_mass=torch.from_numpy(tail_mass).log().float(),
        tail_entropy=torch.from_numpy(tail_entropy).float(),
        vocab_size=vocab_size,
        log_counts=None,
        label_logprobs=None,
    )
    return projected, int(has_top.sum())


def sampled(targets: ExactTargets, document: Tokenized, top_k: int) -> SparseTargets:
    """Reduce a document's exact targets to their top tokens and a sample of the tail, as `cache` does by default."""
    lm_head = targets.lm_head.to(torch.device("cpu"), torch.float32)
    size = chunk_rows(targets.vocab_size, torch.float32, lm_head.weight.device)
    chunks = zip(targets.states.split(size), _uniforms(document, len(targets), stream=1).split(size), strict=True)
    return cat_sparse(
        [
            SparseTargets.from_logits_(
                lm_head.logits(states), offsets, top_k=top_k, tail="sample", temperature=targets.temperature
            )
            for states, offsets in chunks
        ]
    )


def _uniforms(document: Tokenized, count: int, stream: int = 0) -> torch.Tensor:
    """Return random numbers that depend only on the document, so that every worker gets the same."""
    return seeded_uniforms([xxhash.xxh3_64_intdigest(document.input_ids.astype("<u4").tobytes()), stream], count)


def _as_rows(*parts: tuple[Ids, Ids, NDArray[np.float64]]) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Lay out parts side by side, as ids and weights [N, W]. Each has its rows' sizes [N], and its flat entries."""
    ends = np.cumsum([sizes for sizes, _, _ in parts], 0)[..., None]
    columns = np.arange(ends.max())
    ids = np.zeros((ends.shape[1], len(columns)), np.int32)
    weights = np.zeros(ids.shape)
    for end, (sizes, part_ids, part_weights) in zip(ends, parts, strict=True):
        filled = (columns >= end - sizes[:, None]) & (columns < end)
        ids[filled], weights[filled] = part_ids, part_weights
    return ids, weights

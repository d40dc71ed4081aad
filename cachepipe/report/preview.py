"""Decode a cached document for display, with its loss mask and the teacher's likeliest tokens."""

from collections.abc import Iterator
from itertools import groupby

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from cachepipe.cache.assets import read_tokenizer
from cachepipe.cache.format.records import image_name
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import Cache
from cachepipe.core.documents import Document
from cachepipe.core.images import SHOWN_AS
from cachepipe.core.targets import SparseTargets, Targets
from cachepipe.errors import InputError
from cachepipe.results.inspection import Preview, ShownImage, Token

_GUESSES = 3
_CHUNK_ROWS = 64  # exact targets expand to [rows, V], so only this many are taken at once


def preview_number(ledger: Ledger, number: int) -> Preview:
    """Decode the cache's document `number`, counted from 0."""
    cache = Cache(ledger)
    if number >= len(cache):
        raise InputError(f"--show {number}: this cache has the documents 0 to {len(cache) - 1}.")
    return preview(cache[number], read_tokenizer(ledger))


def preview(document: Document, tokenizer: Tokenizer, *, limit: int | None = None) -> Preview:
    """Decode a document, or only its first `limit` tokens."""

    def decode(*ids: int) -> str:
        runs = groupby(ids, lambda id_: id_ < 0)  # a negative id is an image
        return "".join(
            SHOWN_AS * len(list(run)) if is_image else tokenizer.decode(list(run), skip_special_tokens=False)
            for is_image, run in runs
        )

    whole = document.tokenized().collapsed()

    pairs = list(zip(whole.input_ids.tolist(), whole.loss_mask.tolist(), strict=True))[:limit]
    runs = [(decode(*(id_ for id_, _ in run)), learned) for learned, run in groupby(pairs, key=lambda pair: pair[1])]
    # The targets have one row for each learned token, in order.
    loss_tokens = sum(learned for _, learned in pairs)
    likeliest = iter(()) if document.targets is None else _likeliest_tokens(document.targets[:loss_tokens])
    stream = DecodeStream(skip_special_tokens=False)  # a character that spans several tokens is shown at the last
    tokens = []
    for id_, learned in pairs:
        guesses = [(decode(guess), prob) for guess, prob in next(likeliest, [])] if learned else []
        text = SHOWN_AS if id_ < 0 else stream.step(tokenizer, id_) or ""
        tokens.append(Token(text=text, learned=learned, guesses=guesses))
    read = decode(*document.teacher_view.collapsed().input_ids.tolist()) if document.teacher_view else None
    cut = len(pairs) < len(whole.input_ids)
    images = [
        ShownImage(
            file=image_name(each.key), width=each.width, height=each.height, bytes=each.size, tokens=stop - start
        )
        for each, start, stop, _ in document.images
    ]
    return Preview(
        source=document.source,
        split=document.split,
        runs=runs,
        tokens=tokens,
        cut=cut,
        teacher_text=read,
        images=images,
    )


def _likeliest_tokens(targets: Targets) -> Iterator[list[tuple[int, float]]]:
    """Yield up to `_GUESSES` pairs of (id, probability) for each row of `targets`, the likeliest first.

    A sparse row gives only its top tokens, since the weight of a draw from the tail is not its probability.
    """
    for start in range(0, len(targets), _CHUNK_ROWS):
        chunk = targets[start : start + _CHUNK_ROWS]
        if isinstance(chunk, SparseTargets):
            probs, slots = (chunk.log_weights.exp() * chunk.in_top()).topk(min(_GUESSES, chunk.ids.shape[1]))
            ids = chunk.ids.gather(1, slots)
        else:
            probs, ids = chunk.dense().topk(min(_GUESSES, chunk.vocab_size))
        for row_ids, row_probs in zip(ids.tolist(), probs.tolist(), strict=True):
            yield [(id_, prob) for id_, prob in zip(row_ids, row_probs, strict=True) if prob > 0]

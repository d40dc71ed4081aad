"""Expand the markers that a chat template writes for images into the tokens of one model's processor."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.documents import Tokenized
from cachepipe.core.images import BadImageError, Expansion, Image, ImageSpan, ImageTokens, Spans
from cachepipe.data.rendering.template import UnusableChatError
from cachepipe.data.rendering.turns import MaskedChat, Span

STRAY_TOKEN = "image_token_in_text"


def expanded(chat: MaskedChat, tokens: ImageTokens) -> MaskedChat:
    """Replace each marker in a chat's text. As in the processor, this comes before the text is tokenised."""
    pieces, expansions = chat.text.split(tokens.marker), _expansions(chat.images, tokens)
    if len(pieces) <= len(expansions):
        raise UnusableChatError("template_drops_image", "the template leaves out an image")
    if len(pieces) > len(expansions) + 1:
        raise _stray_token(tokens)
    ends = list(accumulate(len(piece) + len(tokens.marker) for piece in pieces[:-1]))
    growth = [0, *accumulate(len(each.text) - len(tokens.marker) for each in expansions)]

    def moved(spans: list[Span]) -> list[Span]:
        return [(start + (by := growth[bisect_right(ends, start)]), end + by) for start, end in spans]

    text = "".join(piece + each.text for piece, each in zip(pieces, expansions, strict=False)) + pieces[-1]
    return replace(chat, text=text, spans=moved(chat.spans), not_learned=moved(chat.not_learned))


def find_spans(input_ids: NDArray[np.int64], images: Sequence[Image], tokens: ImageTokens) -> Spans:
    """Find each image's tokens in an `expanded` text's ids."""
    spans: list[ImageSpan] = []
    for image, (_, ids) in zip(images, _expansions(images, tokens), strict=True):
        end = spans[-1].stop if spans else 0
        starts = (end + np.flatnonzero(input_ids[end:] == ids[0])).tolist()
        if (start := next((at for at in starts if np.array_equal(input_ids[at : at + len(ids)], ids)), None)) is None:
            raise _stray_token(tokens)
        spans.append(ImageSpan(image, start, start + len(ids)))
    return tuple(spans)


def fitted(document: Tokenized, tokens: ImageTokens) -> Tokenized:
    """Give a document that another model's processor may have written the spans of this one."""
    if not document.images:
        return document
    own = document.with_spans([each.ids for each in _expansions([span.image for span in document.images], tokens)])
    return replace(own, teacher_view=document.teacher_view and fitted(document.teacher_view, tokens))


def refuse_stray_tokens(input_ids: NDArray[np.int64], spans: Spans, tokens: ImageTokens) -> None:
    """Raise UnusableChatError if a text holds an image's token. A model would take it for part of an image."""
    is_stray = np.isin(input_ids, tokens.reserved_ids)
    for span in spans:
        is_stray[span.start : span.stop] = False
    if is_stray.any():
        raise _stray_token(tokens)


def _expansions(images: Sequence[Image], tokens: ImageTokens) -> list[Expansion]:
    try:
        return [tokens.expansion(image) for image in images]
    except BadImageError as error:
        raise UnusableChatError("image_rejected", f"its image {error}") from None


def _stray_token(tokens: ImageTokens) -> UnusableChatError:
    return UnusableChatError(STRAY_TOKEN, f"its text holds {tokens.marker} or another image token without an image")

"""Seeded properties of the bytes that hold a document's images, and of its identity."""

import random

import numpy as np
import pytest

from cachepipe.cache.format.table import content_hash
from cachepipe.cache.format.token_cells import StoredImage, TokenCell
from cachepipe.cache.locate import open_ledger
from cachepipe.config.storage import StorageSettings
from cachepipe.core.documents import Tokenized
from cachepipe.core.images import Image, ImageSpan


@pytest.mark.parametrize("policies", [False, True])
@pytest.mark.parametrize("context", [False, True])
def test_a_cell_round_trips_and_a_cut_one_raises_only_value_errors(context, policies, exact):
    identity = open_ledger(exact().location, StorageSettings()).plan.identity.storing(
        context=context, policies=policies
    )
    rng = random.Random(0)
    for _ in range(100):
        numbers = ([rng.getrandbits(32) for _ in range(5)] for _ in range(rng.randrange(4)))
        images = tuple(StoredImage(rng.randbytes(16), *each, rng.getrandbits(32) * context) for each in numbers)
        view, policy = rng.randbytes(rng.randrange(3) * context), rng.randbytes(rng.choice([0, 20]) * policies)
        cell = TokenCell(rng.randbytes(rng.randint(1, 9)), view, 7 * bool(view), policy, images)
        data = cell.join(identity)
        assert TokenCell.split(data, identity) == cell
        with pytest.raises(ValueError, match="impossible"):
            TokenCell.split(data[: rng.randrange(4 + 40 * len(images))], identity)


def random_document(rng):
    ids, mask, spans = [], [], []
    for _ in range(rng.randint(1, 3)):
        length = rng.randint(1, 5)
        spans.append(ImageSpan(Image(rng.randbytes(16).hex(), 1, 1, 1, bytes), len(ids), len(ids) + length))
        text = [rng.randrange(50) for _ in range(rng.randrange(4))]
        ids, mask = [*ids, *[99] * length, *text], [*mask, *[False] * length, *(rng.random() < 0.5 for _ in text)]
    return Tokenized(np.array(ids), np.array(mask), "train", "", images=tuple(spans))


def hashed(document):
    return content_hash(document.input_ids, document.loss_mask, document.images)


def test_a_document_is_known_by_its_images_and_not_by_their_spans():
    rng = random.Random(0)
    for _ in range(200):
        document = random_document(rng)
        other = document.with_spans([np.full(rng.randint(1, 9), 98) for _ in document.images])
        assert hashed(other) == hashed(document)
        assert np.array_equal(other.input_ids[other.loss_mask], document.input_ids[document.loss_mask])
        back = other.with_spans([document.input_ids[span.start : span.stop] for span in document.images])
        assert np.array_equal(back.input_ids, document.input_ids) and back.images == document.images
        *kept, last = document.images
        changed = (*kept, last._replace(image=random_document(rng).images[0].image))
        assert content_hash(document.input_ids, document.loss_mask, changed) != hashed(document)
        cut = document.first(rng.randrange(len(document.input_ids) + 1))
        assert (cut.input_ids == 99).sum() == sum(span.stop - span.start for span in cut.images)

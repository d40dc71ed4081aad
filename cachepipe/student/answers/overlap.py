"""Recognise a judged prompt in the training data, whatever its letter case and spacing."""

from collections.abc import Collection
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachepipe.cache.ledger import Ledger
from cachepipe.core.documents import Tokenized
from cachepipe.core.prefixes import Ids
from cachepipe.data import Tokens, normalised
from cachepipe.training.data.sampler import ZippedCaches


def prompt_keys(tokenizer: Any, input_ids: Ids, loss_mask: NDArray[np.bool_] | None = None) -> list[int]:
    """Hash the normalised text before each reply of a document, or the whole text if nothing is learned.

    All spaces are removed, because one at the edge of a message lies between the message and the template's markup.
    A document with images must be `collapsed`.
    """
    ends = [len(input_ids)] if loss_mask is None else Tokens(input_ids, loss_mask).prompt_ends()
    digest, keys = xxhash.xxh3_64(), []
    for start, stop in pairwise([0, *ends]):
        for is_image, ids in groupby(input_ids[start:stop].tolist(), lambda id_: id_ < 0):
            text = (str if is_image else tokenizer.decode)(list(ids))
            digest.update(normalised(text).replace(b" ", b""))
        keys.append(digest.intdigest())
    return keys


def prompt_key(tokenizer: Any, prompt: Tokenized) -> int:
    """Hash a prompt as `prompt_keys` does."""
    return prompt_keys(tokenizer, prompt.collapsed().input_ids)[0]


def keys_in_training(keys: Collection[int], ledger: Ledger, tokenizer: Any) -> set[int]:
    """Return those of the `keys` to which a training document of the cache replies. This reads all of its tokens."""
    wanted, found = set(keys), set[int]()
    for example in ZippedCaches.of(ledger, by_ranges=True).in_production_order(held_out=False) if wanted else ():
        document = example.entries[0].tokenized().collapsed()
        found |= wanted.intersection(prompt_keys(tokenizer, document.input_ids, document.loss_mask))
    return found

"""Group related documents into clusters, which a standard error treats as independent."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cachepipe.data import FEWEST_COMMON_ROWS

Clusters = NDArray[np.uint64]  # [documents]: equal for the documents of one cluster


def clusters_of(rows: Clusters, prompt_hashes: Sequence[Sequence[int]]) -> Clusters:
    """Assign documents to clusters, given the hash of each document's source row and the hashes of its prompts.

    A document is clustered by the shortest of its prompts that is the final prompt of some document. This joins the
    replies to one prompt, and also the growing prefixes of one conversation. All documents of a row follow the row's
    last document. If many rows all share one prompt, such as "Write a story", only the replies vary, so each row is
    its own cluster.
    """
    answered = {hashes[-1] for hashes in prompt_hashes if hashes}
    prompts = np.array([next(filter(answered.__contains__, hashes), 0) for hashes in prompt_hashes], np.uint64)
    distinct, row_of = np.unique(rows, return_inverse=True)
    last = np.zeros(len(distinct), np.int64)
    np.maximum.at(last, row_of, np.arange(len(rows)))
    own = prompts[last]
    if len(own) >= FEWEST_COMMON_ROWS and (own == own[0]).all():
        return rows
    return np.where(own, own, distinct)[row_of]

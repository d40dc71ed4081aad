"""Documents as tokens, before any teacher has seen them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "eval"]


@dataclass(frozen=True)
class Tokenized:
    """One document. `loss_mask[t]` is true where token t is to be learned, and is false at t = 0."""

    input_ids: NDArray[np.int64]  # [T]
    loss_mask: NDArray[np.bool_]  # [T]
    split: Split
    source: str  # where it came from, such as "chats.jsonl:12"


@dataclass(frozen=True)
class Rendered:
    """The documents made from a run of source rows, and an account of what became of those rows."""

    documents: list[Tokenized]
    rows: int
    dropped: dict[str, int] = field(default_factory=dict)  # reason -> count
    altered: dict[str, int] = field(default_factory=dict)  # kept but changed, such as "cut" -> count
    source_rows: dict[str, int] = field(default_factory=dict)  # source name -> rows read from it

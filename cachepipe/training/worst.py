"""The documents with the highest loss, token by token, for the reports."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cachepipe.runtime.durable import replace_text

WORST_DOCUMENTS = "worst-documents.json"
SHOWN_DOCUMENTS = 5
Guesses = list[tuple[str, float]]  # a model's likeliest tokens with their probabilities, the likeliest first


@dataclass(frozen=True)
class ShownToken:
    """One decoded token. Only one that is `scored` has a loss and guesses. A loss that is not finite is None."""

    text: str
    scored: bool
    loss: float | None
    teacher: Guesses
    student: Guesses


@dataclass(frozen=True)
class ShownDocument:
    """A document or, if it is long, its excerpt with the highest loss."""

    source: str
    loss: float | None  # the mean over all of its loss tokens; None if that is not finite
    loss_tokens: int
    tokens: list[ShownToken]
    cut_before: bool
    cut_after: bool
    images: Sequence[str] = ()  # thumbnails, as `data:` URLs


class WorstDocuments:
    """Keeps the `count` documents with the highest mean loss, the worst first."""

    def __init__(self, count: int = SHOWN_DOCUMENTS) -> None:
        self.count = count
        self.documents: list[ShownDocument] = []

    @classmethod
    def merged(cls, parts: Sequence["WorstDocuments"]) -> "WorstDocuments":
        worst = cls(parts[0].count)
        for part in parts:
            for document in part.documents:
                worst.add(document)
        return worst

    def would_keep(self, loss: float | None) -> bool:
        """Return whether a document with this mean loss is among the worst so far, and so is worth decoding."""
        return len(self.documents) < self.count or any(badness(loss) > badness(each.loss) for each in self.documents)

    def add(self, document: ShownDocument) -> None:
        self.documents = sorted([*self.documents, document], key=lambda each: -badness(each.loss))[: self.count]

    def as_json(self) -> list[dict[str, Any]]:
        return [asdict(document) for document in self.documents]

    def save(self, folder: Path, *, step: int, metric: str) -> None:
        """Write the documents, if there are any, into a run's folder. `metric` names their loss."""
        if self.documents:
            record = {"step": step, "metric": metric, "documents": self.documents}
            replace_text(folder / WORST_DOCUMENTS, json.dumps(record, default=vars) + "\n")


def badness(loss: float | None) -> float:
    """Return a sort key for a loss. None, which stands for a loss that is not finite, is the worst."""
    return math.inf if loss is None else loss

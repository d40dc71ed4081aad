"""The results of the commands that write a cache."""

from typing import Literal

from cachepipe.results.base import Result


class DocumentCounts(Result):
    """What a cache holds, or is expected to hold. `dropped`, `altered` and `unread` are counts by reason."""

    complete: bool
    documents: int
    reused_documents: int
    tokens: int
    loss_tokens: int
    shard_bytes: int
    images: int = 0  # distinct ones
    image_bytes: int = 0
    hidden: list[str]
    dropped: dict[str, int]
    altered: dict[str, int]
    unread: dict[str, int]


class CacheResult(DocumentCounts):
    """A cache and its counts. Pass it, or its `location`, to `train` or `open_cache`."""

    location: str
    rows: int
    eval_documents: int
    eval_tokens: int
    eval_loss_tokens: int
    longest_document: int
    source_rows: dict[str, int]
    bytes_per_token: float | None
    head_mass: float | None
    aligned_tokens: int
    teachers: dict[str, "CacheResult"] | None = None  # with `[[teachers]]`. The other fields are then totals.


class Alignment(Result):
    """Whether the targets line up with the tokens. `scores` is the text's mean probability at each offset."""

    verdict: Literal["aligned", "inconclusive", "shifted"]
    best_offset: int
    scores: dict[str, float]
    rows: int

    def describe(self) -> str:
        """Return the verdict and its scores, as a phrase that follows "Alignment is"."""
        verdict = {
            "aligned": "aligned",
            "inconclusive": "inconclusive, since there is too little text, or the teacher predicts too little of it",
            "shifted": f"SUSPECT: the targets fit the text best at offset {self.best_offset:+d}",
        }[self.verdict]
        scores = ", ".join(f"{offset}: {score:.3f}" for offset, score in self.scores.items())
        return f"{verdict} (the text's mean probability at offset {scores})"


class ImportResult(CacheResult):
    """An imported cache."""

    alignment: Alignment | None


class TeacherPlacement(Result):
    """Where one copy of the teacher's weights would go. `advice` is None if they fit."""

    weight_bytes: int
    gpus: int
    gpu_bytes: int
    cpu_bytes: int
    disk_bytes: int
    gpus_needed: int
    advice: str | None


class CacheEstimate(DocumentCounts):
    """What a cache would hold and cost, estimated from a sample of the rows.

    The teacher would read `teacher_tokens`, including its own context, and compute only `computed_tokens` of them,
    because it shares prefixes.
    """

    dry_run: bool
    rows: int | None
    sampled_rows: int
    teacher_tokens: int
    computed_tokens: int
    free_bytes: int | None
    fits: bool | None
    seconds: float | None
    workers: int
    placement: TeacherPlacement | None
    teachers: dict[str, "CacheEstimate"] | None = None  # as in `CacheResult`

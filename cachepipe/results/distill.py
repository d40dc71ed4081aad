"""The results of `distill`."""

from typing import Literal

from cachepipe.results.answers import Answers
from cachepipe.results.base import Result
from cachepipe.results.comparing import BenchResult

LearnedFrom = Literal["logits", "text"]


class DistillPlan(Result):
    """What `distill` would do. The counts of tokens are means over a sample of the prompts."""

    dry_run: bool
    steps: list[str]
    rows: int | None  # None for a stream
    eval_fraction: float
    learned_from: LearnedFrom
    prompt_tokens: float
    teacher_prompt_tokens: float | None  # with the teacher's context. None if the teacher does not run here
    teacher_parameters: int | None
    student_parameters: int  # before any pruning


class DistillResult(Result):
    """A distilled model. `model` is the export's folder, and `report` the HTML page.

    `answers` judges the export, and `answers_before` the student before training, on the same prompts. `speed` lists
    the teacher first, if it ran on this machine.
    """

    model: str
    report: str | None = None
    answers: Answers
    answers_before: Answers
    speed: BenchResult | None
    teacher: str | None
    student: str
    teacher_parameters: int | None
    parameters: int
    bytes: int
    learned_from: LearnedFrom
    training_documents: int
    on_policy: int = 0  # rounds
    cache: str  # of the teacher's replies
    run: str  # the last one

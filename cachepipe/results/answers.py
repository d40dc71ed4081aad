"""How good a student's generated answers are, in `eval --generate` and in training."""

from typing import Literal

from cachepipe.results.base import Result, Thumbnails


class Estimate(Result):
    value: float
    standard_error: float | None


class AnswerFigures(Result):
    """Means over prompts. A figure is None if no prompt has what it needs, such as a gold answer."""

    accuracy: float | None
    agreement: float | None
    score: float | None
    right_to_wrong: float | None  # the teacher is right, and the student is wrong
    wrong_to_right: float | None
    answer_found: float | None
    valid_json: float | None
    valid_tool_calls: float | None
    unfinished: float | None
    repetition: float | None
    length: float | None  # in tokens
    standard_errors: dict[str, float | None]

    def value(self, name: str) -> float | None:
        """Return a figure by its name, or None if it was not measured."""
        value: float | None = getattr(self, name, None)
        return value


class Verdict(Result):
    """A paired comparison of a student with another model, on the prompts for which both have this `figure`."""

    figure: str
    outcome: Literal["better", "worse", "noise"]
    difference: float  # the student's figure minus the other model's
    standard_error: float | None
    better_on: int  # prompts
    worse_on: int


class Disagreement(Result):
    """A prompt to which the student's answer is not the teacher's, or is wrong. Long texts are shortened."""

    source: str
    prompt: str
    images: Thumbnails = ()
    reply: str
    finished: bool
    teacher: str | None
    gold: str | None
    right: bool | None
    teacher_right: bool | None


class Answers(AnswerFigures):
    """A student's greedy answers, judged against the teacher's answers and the gold answers."""

    prompts: int
    sources: list[str]  # the names of the files or data sets that the prompts came from
    skipped: dict[str, int]  # rows that could not be answered, by reason
    max_new_tokens: int
    teacher_accuracy: float | None
    teacher_score: float | None
    teacher_unfinished: float | None
    teacher_length: float | None
    field_agreement: dict[str, Estimate]  # for each field of the teacher's JSON or tool calls
    field_accuracy: dict[str, Estimate]  # for each field of the gold JSON
    against_teacher: Verdict | None
    against_first: Verdict | None = None  # for each student after the first
    difference: AnswerFigures | None = None  # this student's figures minus the first student's
    disagreements: list[Disagreement] = []  # noqa: RUF012

"""The results of the commands that measure, prune, sample from and export a model."""

from cachepipe.results.answers import Answers
from cachepipe.results.base import Metrics, Result, Thumbnails
from cachepipe.results.drafts import DraftFacts, Payoff


class MetricsWithErrors(Metrics):
    """Metrics with their standard errors. `difference` holds this student's metrics minus the first student's."""

    documents: int | None = None
    clusters: int | None = None  # the number of distinct texts and prompts among the documents
    standard_errors: dict[str, float | None]
    difference: "MetricsWithErrors | None" = None


class Group(MetricsWithErrors):
    """The metrics on one source or one document."""

    name: str


class DocumentToken(Result):
    """One token of a `WorstDocument`. Only a `scored` token has a loss and predictions."""

    text: str
    scored: bool
    loss: float | None
    teacher: list[tuple[str, float]]  # the most likely tokens at this position, with their probabilities
    student: list[tuple[str, float]]


class WorstDocument(Result):
    """A document with a high mean loss, token by token. A long one is cut to the passage with the most loss."""

    source: str
    loss: float | None
    loss_tokens: int
    tokens: list[DocumentToken]
    cut_before: bool
    cut_after: bool
    images: Thumbnails = ()


class EvalResult(MetricsWithErrors):
    """A student's per-token metrics on a cache, and with `--generate` its `answers`. Without a cache it has only those.

    With a live teacher, `dense` is true and the metrics are against the teacher's full distribution. `from_cache` then
    holds the metrics against the cached targets.

    A draft has `draft` and `payoff`. Its metrics are `accepted_length`, `accepted_length_k` for each number of
    speculative tokens, the best estimated `speedup`, and the `greedy_share` of the tokens that are the teacher's best.
    """

    student: str
    cache: str | None
    split: str
    temperature: float | None
    dense: bool
    ranked_by: str | None
    draft: DraftFacts | None = None
    payoff: Payoff | None = None
    answers: Answers | None = None
    from_cache: MetricsWithErrors | None = None
    by: str | None = None
    group_count: int | None = None
    groups: list[Group] | None = None
    worst_documents: list[WorstDocument] | None = None
    report: str | None = None


class Comparison(Result):
    """Several students' metrics on the same documents."""

    students: list[EvalResult]
    cache: str | None
    split: str
    temperature: float | None
    dense: bool
    winner: str | None = None  # of drafts, the one whose estimated speed-up is clearly the highest
    report: str | None = None


class ExportResult(Result):
    """An exported model. `kl` is its divergence from the trained model, measured on `checked_tokens` tokens."""

    model: str
    card: str
    format: str
    dtype: str
    checkpoint: str
    step: int | None
    bytes: int
    parameters: int | None = None
    kl: float
    checked_tokens: int


class Refit(Result):
    """The refit of a pruned model's projections or routers. It is `kept` only if it lowered the loss."""

    kept: bool
    loss_without: float | None  # on training documents; None if it is not finite
    loss_with: float | None


class PruneResult(Result):
    """A pruned model, with its size and its held-out metrics before and after pruning."""

    model: str
    student: str  # the model that was pruned
    cache: str
    parameters_before: int
    parameters: int
    layers_before: int
    kept_layers: list[int]
    widths_before: dict[str, int] | None
    widths: dict[str, int] | None
    experts_before: int | None = None
    kept_experts: list[list[int]] | None = None  # of each kept block. A dense block has none
    refit: Refit | None
    dtype: str
    tokens: int  # the training tokens that were read
    processed_tokens: int  # the tokens of all forward passes
    eval_before: Metrics | None
    eval_after: Metrics | None


class SampleResult(Result):
    """A file of replies. Pass its `out` to `build_cache` as `data`."""

    out: str
    rows: int
    documents: int
    tokens: int
    loss_tokens: int
    unfinished: int  # replies that the length limit truncated
    unparsed: int  # replies that do not follow the chat template
    dropped: dict[str, int]
    unread: dict[str, int]

"""The results of the commands that train: `train`, `draft` and `rounds`."""

from pathlib import Path

from pydantic import JsonValue

from cachepipe.results.answers import Answers
from cachepipe.results.base import Metrics, Result
from cachepipe.results.drafts import Payoff


class CacheUse(Result):
    """One cache of a mix: its `share` of the tokens, and the `passes` that the run has made over it."""

    location: str
    share: float
    passes: float


class PlannedCacheUse(Result):
    """How much of one cache a run would read. If the cache is not `complete`, its size is estimated."""

    location: str
    complete: bool
    passes: float
    bytes_to_read: int


class CacheMetrics(Metrics):
    """The held-out metrics on one cache of a mix."""

    location: str
    share: float
    passes: float


class HeldOutMetrics(Metrics):
    """A run's metrics on its held-out documents, after `step` updates."""

    step: int
    answers: Answers | None = None  # if `[answers]` asks for them
    caches: list[CacheMetrics] | None = None  # in a mix


class TrainResult(Result):
    """A finished run. `model` is the folder of the trained model, and `report` the run's HTML page."""

    model: str
    adapter: str | None = None
    best: str | None = None
    report: str | None = None
    steps: int
    tokens: int
    computed_tokens: int  # without the repeats of shared prefixes
    parameters: int
    trainable_parameters: int
    eval_before: HeldOutMetrics | None
    eval_after: HeldOutMetrics | None
    caches: list[CacheUse] | None = None  # in a mix

    @property
    def run(self) -> str:
        """The run's folder, which `export` takes."""
        return str(Path(self.model).parent)


class DraftResult(TrainResult):
    """A trained draft. `serve` maps each engine to the command that serves the teacher with the draft."""

    serve: dict[str, str]
    best_step: int | None = None
    payoff: Payoff | None = None  # of `best`. It needs held-out documents, and the teacher's size


class TrainPlan(Result):
    """What a run would need, from a dry run."""

    dry_run: bool
    parameters: int
    trainable_parameters: int
    device: str
    world_size: int
    parallel: str | None
    steps: int
    tokens: int
    computed_tokens: int  # estimated from one step, if the model turns out to allow shared prefixes
    batch_tokens: int
    micro_batch_tokens: int
    micro_batches: int
    gradient_checkpointing: bool
    shuffle_units: int
    caches: list[PlannedCacheUse]
    bytes_to_read: int
    checkpoint_bytes: int
    disk_bytes: int
    free_bytes: int
    disk_advice: str | None
    peak_memory_bytes: int
    memory_parts: dict[str, int]
    memory_traced: bool
    device_memory_bytes: int
    fits: bool
    settings_to_fit: dict[str, JsonValue] | None
    ranks_to_fit: int | None
    advice: str | None

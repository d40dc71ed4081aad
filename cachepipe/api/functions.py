"""`build_cache`, `train`, `evaluate` and `export`. Each checks its keywords before it imports torch."""

from typing import Any, Literal, Unpack, overload

from cachepipe.api.flags import CacheFlags, ExportFlags, Location, TrainFlags
from cachepipe.api.keywords import listing, location, recipe_of
from cachepipe.api.results import CacheEstimate, CacheResult, ExportResult, TrainPlan, TrainResult
from cachepipe.errors import InputError

MAX_GPUS = 2**16


@overload
def build_cache(*, dry_run: Literal[False] = False, **flags: Unpack[CacheFlags]) -> CacheResult: ...
@overload
def build_cache(*, dry_run: Literal[True], gpus: int | None = None, **flags: Unpack[CacheFlags]) -> CacheEstimate: ...
@listing(CacheFlags)
def build_cache(
    *, dry_run: bool = False, gpus: int | None = None, **flags: Unpack[CacheFlags]
) -> CacheResult | CacheEstimate:
    """Run the teacher over the data and write a cache, as `cachepipe cache` does. Calling it again resumes.

    The keywords are that command's flags. `data` also takes a `datasets.Dataset`, alone or in a list.

        built = cachepipe.build_cache(teacher="Qwen/Qwen3-8B", data="chats.jsonl", out="caches/chats")
    """
    recipe, _ = recipe_of("cache", CacheFlags, flags)
    require_dry_run(dry_run, gpus)
    from cachepipe.api.process import as_guest
    from cachepipe.teacher import estimate, job, run

    with as_guest():
        if dry_run:
            return CacheEstimate(**estimate.estimate(job.prepare(recipe, gpus), gpus))
        return CacheResult(**run.build_cache(recipe))


@overload
def train(*, dry_run: Literal[False] = False, **flags: Unpack[TrainFlags]) -> TrainResult | None: ...
@overload
def train(*, dry_run: Literal[True], gpus: int | None = None, **flags: Unpack[TrainFlags]) -> TrainPlan: ...
@listing(TrainFlags)
def train(
    *, dry_run: bool = False, gpus: int | None = None, **flags: Unpack[TrainFlags]
) -> TrainResult | TrainPlan | None:
    """Train a student from a cache, as `cachepipe train` does. Calling it again resumes.

    The keywords are that command's flags. Under torchrun, ranks above 0 return None.

        trained = cachepipe.train(manifest="caches/chats", student="Qwen/Qwen3-0.6B", out="runs/chats")
    """
    recipe, _ = recipe_of("train", TrainFlags, flags)
    require_dry_run(dry_run, gpus)
    from cachepipe.api.process import as_guest
    from cachepipe.exports.formats import require_exportable
    from cachepipe.report.run_page import write_run_page
    from cachepipe.student.run import prepare, train_student
    from cachepipe.training.dry_run import dry_run as plan

    with as_guest():
        require_exportable(recipe)
        if dry_run:
            return TrainPlan(**plan(prepare(recipe, dry_run=True), gpus))
        result = train_student(recipe)
        return None if result is None else TrainResult(**result | {"report": write_run_page(result)})


@listing(ExportFlags)
def export(run: Location, **flags: Unpack[ExportFlags]) -> ExportResult:
    """Make a model to serve from the folder of a `run`, as `cachepipe export` does. The keywords are its flags.

    For example:

        exported = cachepipe.export("runs/chats", out="models/chats.gguf", dtype="q8_0")
    """
    recipe, _ = recipe_of("export", ExportFlags, flags)
    from cachepipe.api.process import as_guest
    from cachepipe.exports.run import export_run

    with as_guest():
        return ExportResult(**export_run(location(run, "run") or "", recipe))


def require_dry_run(dry_run: bool, gpus: Any) -> None:
    if gpus is not None and not (type(gpus) is int and 1 <= gpus <= MAX_GPUS):
        raise InputError(f"--gpus must be a whole number from 1 to {MAX_GPUS}, and not {gpus!r}.")
    if gpus and not dry_run:
        raise InputError("--gpus is only for --dry-run. A run uses every GPU that it sees; --workers N uses fewer.")

"""The set-up that all training commands share, and the `TrainJob` that they hand to the loop.

A command calls `prepare_run`, which resolves the recipe and opens the caches. It then checks its own model against
the data, and calls `RunSetup.job`. No weights are loaded until the loop runs the job.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cachepipe.config.recipe import Changes, Recipe, load_recipe, required
from cachepipe.config.training import TrainSettings
from cachepipe.errors import InputError
from cachepipe.results.answers import Answers
from cachepipe.runtime.local_output import local_out
from cachepipe.training.data.caches import Schedule, TrainingData, open_caches
from cachepipe.training.data.collate import Collator
from cachepipe.training.data.loader import DataLoader
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective
from cachepipe.training.optimizer import warmup_steps
from cachepipe.training.run_folder.folder import RUN, RunFolder, RunKind, may_start_over, read_run, record_bytes

# The settings of `[train]` whose defaults depend on the model and the devices. `planning/defaults.py` chooses them.
SIZES = ("batch_tokens", "shuffle_units", "micro_batch_tokens", "gradient_checkpointing")


@dataclass(frozen=True)
class Trainee:
    """What a command trains, and how it gets its batches. It is pickled to reach each rank."""

    name: str  # of the model, for messages
    build_objective: Callable[..., Objective]  # from a device, `Weights`, and the keywords that `survey` returns
    build_loader: Callable[[Objective, Collator, DistContext, TrainSettings], DataLoader]
    survey: Callable[[torch.device], Mapping[str, Any]] | None = None  # runs once, on rank 0, to look at the data
    check_schedule: Callable[[Schedule], None] | None = None  # may warn, once the passes over each cache are known
    write_provenance: Callable[[Path, torch.device], None] | None = None  # into the run's folder, at each start
    eval_steps: float = 0  # in a run without caches: the cost of one evaluation, in training steps
    judge_answers: Callable[[Objective, DistContext], Answers] | None = None  # runs on all ranks


@dataclass(frozen=True)
class TrainJob:
    """Everything that a rank needs to run the loop."""

    folder: RunFolder
    trainee: Trainee
    data: TrainingData  # it has no caches if the trainee's loader makes its own documents
    open_sizes: frozenset[str]  # those of `SIZES` that neither the user nor an earlier start has fixed

    @property
    def recipe(self) -> Recipe:
        return self.folder.recipe

    @property
    def kind(self) -> RunKind:
        return self.folder.kind

    @property
    def devices(self) -> list[str]:
        return list(getattr(self.recipe, self.kind.model_table).devices)

    def with_sizes(self, settings: TrainSettings, steps: int) -> "TrainJob":
        """Complete the recipe with the sizes that were chosen for the loaded model, for a run of this many steps."""
        changes: dict[str, dict[str, Any]] = {"train": {key: getattr(settings, key) for key in self.open_sizes}}
        if self.recipe.optimizer.schedule == "wsd":  # its warm-up must stay the same if the run is made longer
            changes["optimizer"] = {"warmup_steps": warmup_steps(self.recipe.optimizer, steps)}
        return replace(self, folder=replace(self.folder, recipe=self.recipe.updated(changes)), open_sizes=frozenset())


@dataclass(frozen=True)
class RunSetup:
    """A run's resolved recipe and open caches, and what its folder holds from an earlier start."""

    kind: RunKind
    recipe: Recipe
    out: Path
    data: TrainingData
    recorded: Mapping[str, Any]  # the identity from an earlier start of this command, or empty
    has_weights: bool  # whether that start left a checkpoint or a final model, and so fixed the run's defaults
    may_start_over: bool

    def job(
        self,
        trainee: Trainee,
        fingerprints: dict[str, Any],
        *,
        length: tuple[str, int] | None = None,
        recorded_as: Changes | None = None,
    ) -> TrainJob:
        """Make the job.

        `fingerprints` has everything that must stay the same on resume, besides the caches and the loop's own settings.
        `length` overrides the length in `[train]`. `recorded_as` overrides settings in the saved `recipe.toml`.
        """
        settings, identity = self.recipe.train, self.data.fingerprints() | fingerprints
        recorded = self.recipe.updated(recorded_as or {})
        folder = RunFolder(self.out, self.kind, recorded, identity, length or settings.length, record_bytes(self.out))
        return TrainJob(folder, trainee, self.data, frozenset(SIZES) - settings.model_fields_set)


def prepare_run(
    kind: RunKind, recipe: Recipe, own_defaults: Callable[[RunSetup], Recipe], *, dry_run: bool = False
) -> RunSetup:
    """Open a run's folder and its caches, and resolve its recipe. Nothing is written.

    When a run resumes, unset settings keep their original values. `own_defaults` then adds the command's defaults
    that depend on the data.
    """
    out = local_out(required(recipe.train.out, "--out", "train.out"), "folder").resolve()
    recorded, is_free = {}, may_start_over(out)
    if (out / RUN).exists():
        record = read_run(out)
        if record.command == kind.command:
            recorded = record.identity
        elif not is_free:
            raise InputError(f"{out} holds a run of `cachepipe {record.command}`.", "Choose another --out.")
    has_weights = bool(recorded) and (any(out.glob("checkpoints/step-*")) or (out / "final").exists())
    if has_weights:
        recipe = with_defaults(recipe, _kept_defaults(recipe, out, recorded, may_start_over=is_free))
    data = open_caches(recipe, out, dry_run=dry_run)
    setup = RunSetup(kind, recipe.updated(data.locations()), out, data, recorded, has_weights, is_free)
    return replace(setup, recipe=own_defaults(setup))


def with_defaults(recipe: Recipe, defaults: Changes) -> Recipe:
    """Return the recipe with these values for the settings that it leaves out. They then count as set."""

    def is_set(table: str, key: str) -> bool:
        section = getattr(recipe, table)
        return key in section.model_fields_set and getattr(section, key) is not None

    return recipe.updated(
        {
            table: {key: value for key, value in values.items() if not is_set(table, key)}
            for table, values in defaults.items()
        }
    )


def _kept_defaults(recipe: Recipe, out: Path, recorded: Mapping[str, Any], *, may_start_over: bool) -> Changes:
    """Return the defaults that held at the first start, such as the sizes, so that resuming does not change them."""
    sizes = {key: recorded["train"][key] for key in SIZES if key in recorded["train"]}
    # The other sizes affect only memory. A run that starts over may have another model, so it chooses them again.
    if not may_start_over:
        with suppress(InputError):
            used = load_recipe(out / "recipe.toml").train
            sizes = {key: getattr(used, key) for key in SIZES} | sizes
    warmup = {"warmup_steps": recorded["optimizer"]["warmup_steps"]} if recipe.optimizer.schedule == "wsd" else {}
    has_float_experts = recipe.student.quantize and not recorded["student"].get("quantize_experts", True)
    return {"train": sizes, "optimizer": warmup, "student": {"quantize_experts": False} if has_float_experts else {}}

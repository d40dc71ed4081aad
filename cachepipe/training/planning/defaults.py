"""Choose the sizes that a recipe leaves open, from the model and the ranks, and find settings with which a run fits."""

import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from cachepipe.config.training import FEWEST_SHUFFLE_UNITS, LONG_RUN_EVAL_EVERY, MOST_SHUFFLE_UNITS, TrainSettings
from cachepipe.runtime.logs import size_text
from cachepipe.training.data.caches import TrainingData
from cachepipe.training.data.collate import default_micro_batch_tokens
from cachepipe.training.distributed import DistContext
from cachepipe.training.job import TrainJob
from cachepipe.training.objective import Objective
from cachepipe.training.optimizer import state_bytes
from cachepipe.training.planning.hardware import Hardware
from cachepipe.training.planning.memory import MemoryModel
from cachepipe.training.planning.sharing import StepSample

log = logging.getLogger(__name__)
_SMALL_MODEL = 10**9  # parameters
_SMALLEST_MICRO_BATCH = 2048  # below this, kernel launches cost more time than gradient checkpointing
_TOKENS_PER_SHUFFLE_UNIT = 8192  # a unit has about 32 times as many, so a window lasts about 32 steps
_MOST_RANKS = 1024
_NEARLY_AS_FEW = 1.25  # times the tokens that the largest micro-batches would compute
# Adam's first steps move every weight by the whole learning rate, so a run of one or two only harms a model.
_ENOUGH_STEPS, _SMALLEST_BATCH = 16, 256
_EVALUATIONS = 10  # after the one at step 0: enough for a curve
# The tokens that a GPU could train on while `best/` is written:
# 4 bytes a weight at 1 GB/s, against 6 FLOPs a token at 400 TFLOP/s.
_EXPORT_TOKENS_PER_GPU = 2**18


@dataclass(frozen=True)
class DiskUse:
    """In bytes: one checkpoint, the most that a run's folder holds at once, and the free space on its disk."""

    checkpoint: int
    total: int
    free: int
    held: int  # by the folder already

    @classmethod
    def of(cls, job: TrainJob, objective: Objective) -> "DiskUse":
        # A checkpoint holds the trainable weights in fp32, and the optimiser's state. One more exists during a save,
        # and wsd keeps the one from before its decay. There are also two exports: best/, and one being written.
        checkpoint = sum(weight.nbytes for weight in objective.parameters() if weight.requires_grad)
        checkpoint += state_bytes(objective, job.recipe.optimizer)
        checkpoints = job.recipe.train.keep_checkpoints + 1 + (job.recipe.optimizer.schedule == "wsd")
        total = checkpoints * checkpoint + 2 * 4 * objective.costs().parameters
        folder = job.folder.path
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        held = sum(path.lstat().st_size for path in folder.glob("checkpoints/step-*/*"))
        return cls(checkpoint, total, shutil.disk_usage(existing).free, held)

    def advice(self) -> str | None:
        """Say how much space is lacking, or return None if there is enough."""
        if (lacking := self.total - self.held - self.free) <= 0:
            return None
        return f"The disk lacks {size_text(lacking)}. Make room, choose another --out, or lower train.keep_checkpoints."


@dataclass(frozen=True)
class Remedy:
    """A way to make a run fit in memory."""

    settings: dict[str, Any]  # the keys of `[train]` to change
    ranks: int


def choose_sizes(job: TrainJob, objective: Objective, dist: DistContext) -> TrainSettings:
    """Return the job's `[train]` with its open sizes chosen for these ranks. Warns if the run is unlikely to fit."""
    if not job.data.ledgers:
        return job.recipe.train
    hardware = Hardware.of(dist, job.recipe.train.device_memory)
    memory = MemoryModel(objective, job.data, job.recipe.optimizer)
    settings = sized_settings(job, objective, memory, hardware)
    micro_batch = settings.micro_batch_tokens or default_micro_batch_tokens(dist.device)
    log.info(
        "A step takes %s tokens, in micro-batches of up to %s%s.",
        *(f"{settings.batch_tokens:,}", f"{micro_batch:,}"),
        ", with gradient checkpointing" * settings.gradient_checkpointing,
    )
    if not (estimate := memory.estimate(settings, hardware)).fits:
        log.warning(
            "The run may not fit: it needs about %s on each device, of %s. %s",
            *(size_text(estimate.total), size_text(estimate.available)),
            advice_to_fit(find_remedy(settings, memory, hardware), hardware, job.kind.smaller_model),
        )
    if advice := DiskUse.of(job, objective).advice():
        log.warning("The run's checkpoints may not fit. %s", advice)
    if job.trainee.check_schedule:
        job.trainee.check_schedule(job.data.schedule(settings, sized=not settings.follow))
    return settings


def after_probe(job: TrainJob, objective: Objective, settings: TrainSettings, dist: DistContext) -> TrainSettings:
    """Take back a micro-batch size that was chosen for shared prefixes, if the loaded model cannot share them."""
    usual = default_micro_batch_tokens(dist.device)
    is_raised = dist.device.type == "cpu" and (settings.micro_batch_tokens or 0) > usual
    if is_raised and "micro_batch_tokens" in job.open_sizes and not objective.prefix_grouping(usual):
        log.info("Micro-batches therefore have up to %s tokens.", f"{usual:,}")
        return settings.model_copy(update={"micro_batch_tokens": usual})
    return settings


def sized_settings(job: TrainJob, objective: Objective, memory: MemoryModel, hardware: Hardware) -> TrainSettings:
    """Choose the open ones of the batch size, the shuffle window, the micro-batch size and gradient checkpointing."""
    settings = job.recipe.train
    # The tokens in a forward pass that keep a device busy. A small model needs more.
    is_small = hardware.device.type == "cuda" and objective.costs().parameters < _SMALL_MODEL
    busy = default_micro_batch_tokens(hardware.device) * (2 if is_small else 1)
    batch_tokens, shuffle_units = settings.batch_tokens, settings.shuffle_units
    if "batch_tokens" in job.open_sizes:
        batch_tokens = _batch_tokens(settings, job.data, busy, hardware.world_size)
    if "shuffle_units" in job.open_sizes:
        wanted = MOST_SHUFFLE_UNITS if job.data.is_sorted() else batch_tokens // _TOKENS_PER_SHUFFLE_UNIT
        shuffle_units = max(FEWEST_SHUFFLE_UNITS, min(wanted, MOST_SHUFFLE_UNITS))
    settings = settings.model_copy(update={"batch_tokens": batch_tokens, "shuffle_units": shuffle_units})

    checkpointing = [False, True] if "gradient_checkpointing" in job.open_sizes else [settings.gradient_checkpointing]
    sizes = [settings.micro_batch_tokens]
    if "micro_batch_tokens" in job.open_sizes:
        sizes = list(_micro_batch_sizes(settings, memory.longest_document, busy, hardware))
        if hardware.device.type == "cpu" and objective.may_share_prefixes:
            sizes = _sizes_for_sharing(StepSample.read(job.data, settings, hardware.world_size), busy)
    candidates = [  # the fastest first
        settings.model_copy(update={"gradient_checkpointing": active, "micro_batch_tokens": size})
        for active, size in product(checkpointing, sizes)
    ]
    return next((each for each in candidates if memory.estimate(each, hardware).fits), candidates[-1])


def _batch_tokens(settings: TrainSettings, data: TrainingData, busy: int, ranks: int) -> int:
    """Grow the default batch with the ranks, and shrink it so that a short run still has enough steps."""
    largest, smallest = settings.batch_tokens, _SMALLEST_BATCH
    if ranks > 1:
        per_rank = 2 ** math.ceil(math.log2(2 * data.mean_length()))  # or some ranks would get no document
        largest, smallest = max(largest, ranks * max(busy, per_rank)), max(smallest, ranks * per_rank)
    if settings.steps or (settings.follow and not settings.max_tokens):
        return largest
    tokens = settings.max_tokens or data.schedule(settings).tokens
    return min(largest, max(smallest, tokens // _ENOUGH_STEPS))


def choose_eval_every(job: TrainJob, steps: int, dist: DistContext) -> int:
    """Return `eval.every`. By default it is a tenth of the run's `steps`, up to `LONG_RUN_EVAL_EVERY`.

    The default is raised so that evaluation takes less time than training. Between two evaluations, the run trains on
    at least as many tokens as one evaluation reads, plus the time that it takes to write `best/`.
    """
    recipe = job.recipe
    if recipe.eval.every is not None:
        return recipe.eval.every
    if job.data.ledgers:
        schedule = job.data.schedule(recipe.train, sized=not recipe.train.follow)
        step_tokens = min(schedule.tokens / schedule.steps, schedule.epoch_tokens or math.inf)
        export_tokens = _EXPORT_TOKENS_PER_GPU * dist.world_size if dist.device.type == "cuda" else 0
        eval_steps = (job.data.evaluated_tokens(recipe.train) + export_tokens) / step_tokens
    else:
        eval_steps = job.trainee.eval_steps
    return min(LONG_RUN_EVAL_EVERY, math.ceil(max(steps / _EVALUATIONS, eval_steps + 1)))


def _micro_batch_sizes(settings: TrainSettings, longest: int, busy: int, hardware: Hardware) -> Iterator[int]:
    """Yield sizes that divide a rank's share of a step into equal parts, the largest first.

    Each size has room for one more document. A step overshoots `batch_tokens`, and the excess would otherwise need a
    forward pass of its own.
    """
    if hardware.device.type == "cpu":
        yield busy
        return
    share = settings.batch_tokens / hardware.world_size
    passes = math.ceil(share / busy)
    while True:
        size = math.ceil(share / passes)
        yield size + min(longest, size)
        passes = max(passes + 1, passes * 5 // 4)
        if share / passes < _SMALLEST_MICRO_BATCH:
            yield min(size, _SMALLEST_MICRO_BATCH)
            return


def _sizes_for_sharing(step: StepSample, smallest: int) -> list[int | None]:
    """List a CPU's sizes, the largest first. A larger micro-batch is faster there only if it repeats fewer prefixes."""
    sizes = [smallest << doublings for doublings in range(4)]
    enough = _NEARLY_AS_FEW * step.computed_share(sizes[-1])
    largest = next(size for size in sizes if step.computed_share(size) <= enough)
    return [size for size in reversed(sizes) if size <= largest]


def find_remedy(settings: TrainSettings, memory: MemoryModel, hardware: Hardware) -> Remedy | None:
    """Find the cheapest change that makes a run fit without changing what it learns, or None if there is none."""
    size = settings.micro_batch_tokens or default_micro_batch_tokens(hardware.device)
    smallest = min(size, max(memory.longest_document, _SMALLEST_MICRO_BATCH if hardware.device.type == "cuda" else 1))
    ranks = hardware.world_size
    while ranks <= (_MOST_RANKS if hardware.device.type == "cuda" else hardware.world_size):
        kinds = dict.fromkeys([settings.parallel, "fsdp" if ranks > 1 else settings.parallel])
        for recompute, parallel in product(dict.fromkeys([settings.gradient_checkpointing, True]), kinds):
            for tokens in (max(size >> halvings, smallest) for halvings in range((size // smallest).bit_length() + 1)):
                values = {"parallel": parallel, "gradient_checkpointing": recompute, "micro_batch_tokens": tokens}
                if memory.estimate(settings.model_copy(update=values), replace(hardware, world_size=ranks)).fits:
                    current = dict(settings) | {"micro_batch_tokens": size}
                    return Remedy({key: value for key, value in values.items() if value != current[key]}, ranks)
        ranks *= 2
    return None


def advice_to_fit(remedy: Remedy | None, hardware: Hardware, smaller_model: str) -> str:
    """Describe the result of `find_remedy` in a sentence."""
    if remedy is None:
        return f"No size of micro-batch would fit. Train less with {smaller_model}, or cache with a lower --max-length."
    flags = " ".join(f"--set train.{key}={str(value).lower()}" for key, value in remedy.settings.items())
    if remedy.ranks == hardware.world_size:
        return f"It would fit with {flags}"
    return f"Without {smaller_model} it needs {remedy.ranks} GPUs" + (f", and {flags}" if flags else ".")

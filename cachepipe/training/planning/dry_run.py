"""`--dry-run`: estimate what a run will need, from configs, counts and the tokens of one step."""

import math

import torch

from cachepipe.core.prefixes import SHARED_COST
from cachepipe.core.tensors import PLANNED_GPU_BYTES
from cachepipe.models.devices import available_devices
from cachepipe.results.training import PlannedCacheUse, TrainPlan
from cachepipe.runtime.processes import torchrun_launch
from cachepipe.training.data.caches import Schedule, TrainingData
from cachepipe.training.data.collate import default_micro_batch_tokens
from cachepipe.training.distributed import DistContext, local_world_size
from cachepipe.training.job import TrainJob
from cachepipe.training.objective import Objective
from cachepipe.training.planning.defaults import DiskUse, advice_to_fit, find_remedy, sized_settings
from cachepipe.training.planning.hardware import Hardware
from cachepipe.training.planning.memory import MemoryModel
from cachepipe.training.planning.sharing import StepSample


def dry_run(job: TrainJob, gpus: int | None) -> TrainPlan:
    """Plan the job for this machine's devices, or for a number of `gpus` that need not exist here."""
    job.folder.finished_result()  # refuses a folder that holds another run
    data, hardware = job.data, _hardware(job, gpus)
    objective = job.trainee.build_objective(hardware.device, "none")
    costs, memory = objective.costs(), MemoryModel(objective, data, job.recipe.optimizer, always_trace=True)
    settings = sized_settings(job, objective, memory, hardware)
    estimate, schedule = memory.estimate(settings, hardware), data.schedule(settings)
    schedule.log(data.ledgers, settings)
    if job.trainee.check_schedule:
        job.trainee.check_schedule(schedule)
    remedy = None if estimate.fits else find_remedy(settings, memory, hardware)

    caches, disk = _cache_uses(data, schedule, objective), DiskUse.of(job, objective)
    micro_batch = settings.micro_batch_tokens or default_micro_batch_tokens(hardware.device)
    # A step ends with the epoch or the run, and a document is never split.
    step_tokens = min(settings.batch_tokens + 1, schedule.epoch_tokens, settings.max_tokens or math.inf)
    step = StepSample.read(data, settings, hardware.world_size) if objective.may_share_prefixes else StepSample()
    step.log_if_limited(micro_batch)
    computed = step.computed_share(micro_batch)
    step_tokens *= max(computed + (1 - computed) * SHARED_COST, step.loss_share())
    fewest_micro_batches = math.ceil(step_tokens / hardware.world_size / max(micro_batch, data.longest_document()))
    return TrainPlan(
        dry_run=True,
        parameters=costs.parameters,
        trainable_parameters=costs.trainable_parameters,
        device=hardware.device.type,
        world_size=hardware.world_size,
        parallel=settings.parallel if hardware.world_size > 1 else None,
        steps=schedule.steps,
        tokens=schedule.tokens,
        computed_tokens=round(computed * schedule.tokens),
        batch_tokens=settings.batch_tokens,
        micro_batch_tokens=micro_batch,
        micro_batches=fewest_micro_batches,
        gradient_checkpointing=settings.gradient_checkpointing,
        shuffle_units=settings.shuffle_units,
        caches=caches,
        bytes_to_read=sum(cache.bytes_to_read for cache in caches),
        checkpoint_bytes=disk.checkpoint,
        disk_bytes=disk.total,
        free_bytes=disk.free,
        disk_advice=disk.advice(),
        peak_memory_bytes=estimate.total,
        memory_parts={name: round(size) for name, size in estimate.parts.items()},
        memory_traced=estimate.traced,
        device_memory_bytes=hardware.memory,
        fits=estimate.fits and not disk.advice(),
        settings_to_fit={f"train.{key}": value for key, value in remedy.settings.items()} if remedy else None,
        ranks_to_fit=remedy.ranks if remedy else None,
        advice=None if estimate.fits else advice_to_fit(remedy, hardware, job.kind.smaller_model),
    )


def _cache_uses(data: TrainingData, schedule: Schedule, objective: Objective) -> list[PlannedCacheUse]:
    passes = schedule.passes() * (len(data.ledgers) // len(schedule.sizes))  # a join's caches are read together
    return [
        PlannedCacheUse(
            location=ledger.store.location,
            complete=bool(ledger.manifest),
            passes=times,
            bytes_to_read=round(times * sum(sizes)),
        )
        for ledger, times, sizes in zip(data.ledgers, passes, data.bytes_per_pass(objective.hidden_layers), strict=True)
    ]


def _hardware(job: TrainJob, gpus: int | None) -> Hardware:
    settings = job.recipe.train
    if gpus:
        return Hardware(torch.device("cuda", 0), gpus, settings.device_memory or PLANNED_GPU_BYTES)
    devices = available_devices(job.devices, role=job.kind.model_table)
    if (place := torchrun_launch()) and place.world_size > 1:
        ranks, here = place.world_size, place.local_world_size
    else:
        ranks = here = local_world_size(devices, settings.workers)
    return Hardware.of(DistContext(devices[0], world_size=ranks, local_world_size=here), settings.device_memory)

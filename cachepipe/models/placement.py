"""Load a teacher onto its devices, and predict from its config whether the weights will fit."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.integrations.accelerate import infer_auto_device_map

from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.tensors import PLANNED_GPU_BYTES
from cachepipe.errors import CachepipeError, InputError, first_line
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import compute_dtype, is_out_of_memory
from cachepipe.models.introspection import blocks
from cachepipe.models.loading import Model, ModelSource
from cachepipe.runtime.logs import size_text

log = logging.getLogger(__name__)
Limits = dict[int | str, int]  # a GPU's index, or "cpu" -> the bytes that weights may take there
_WEIGHTS_SHARE = 0.85  # of a GPU's free memory; the rest is for the batch
_DISK_BYTES_PER_SECOND = 2e9


@dataclass(frozen=True)
class WeightPlacement:
    """The size of one replica of a teacher, and how it is divided among GPUs, host memory and disk."""

    weight_bytes: int
    gpus: int
    gpu_bytes: int
    cpu_bytes: int
    disk_bytes: int
    gpus_needed: int  # to hold all weights

    def advice(self) -> str | None:
        """Return a warning if some weights would be offloaded to disk, and otherwise None."""
        if not self.disk_bytes:
            return None
        return (
            f"{size_text(self.disk_bytes)} of the teacher's {size_text(self.weight_bytes)} do not fit in memory. They "
            f"would be read from the disk for each batch, which takes {self.disk_bytes / _DISK_BYTES_PER_SECOND:.1f} s "
            f"at 2 GB/s, and a mixture of experts cannot run that way. Set teacher.devices_per_worker = "
            f"{self.gpus_needed} or more, or raise teacher.device_memory or teacher.cpu_memory."
        )


def memory_limits(settings: TeacherSettings, devices: list[torch.device], *, planned: bool = False) -> Limits:
    """Return the bytes available for weights on each GPU and the host. With `planned`, assume 80 GB GPUs."""

    def free(device: torch.device) -> int:
        return PLANNED_GPU_BYTES if planned else torch.cuda.mem_get_info(device)[0]

    limits: Limits = {device.index: settings.device_memory or int(_WEIGHTS_SHARE * free(device)) for device in devices}
    return limits | ({"cpu": settings.cpu_memory} if settings.cpu_memory else {})


def place_weights(source: ModelSource, dtype: torch.dtype, limits: Limits) -> WeightPlacement:
    """Predict where transformers will place the weights under these limits, using a model on the meta device."""
    model = source.without_weights(dtype)
    is_in_floats = source.is_expanded or source.is_packed
    if not is_in_floats and (bits := quantized_bits(getattr(source.config, "quantization_config", None) or {})):
        for owner in blocks(model).modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                if weight.ndim > 1:
                    packed = torch.empty(weight.numel() * bits // 8, dtype=torch.uint8, device="meta")
                    setattr(owner, name, nn.Parameter(packed, requires_grad=False))
    gpu_limits = [limit for place, limit in limits.items() if place != "cpu"]
    placed = _bytes_by_place(model, gpu_limits, limits.get("cpu"))
    needed = max(1, math.ceil(placed.total() / max(gpu_limits)))
    while needed < len(blocks(model)) and _bytes_by_place(model, [max(gpu_limits)] * needed, None)["disk"]:
        needed += 1
    return WeightPlacement(placed.total(), len(gpu_limits), placed["gpu"], placed["cpu"], placed["disk"], needed)


def _bytes_by_place(model: Model, gpu_limits: list[int], cpu_limit: int | None) -> Counter[str]:
    limits: dict[Any, Any] = {**dict(enumerate(gpu_limits)), **({"cpu": cpu_limit} if cpu_limit else {})}
    # accelerate would warn about each GPU that a dry run assumes but this machine lacks.
    logging.getLogger("accelerate.utils.modeling").addFilter(_is_not_about_absent_gpu)
    places = infer_auto_device_map(model, limits, no_split_module_classes=model._no_split_modules)
    placed: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        place = next(place for module, place in places.items() if f"{name}.".startswith(f"{module}.") or not module)
        placed[place if place in ("cpu", "disk") else "gpu"] += weight.nbytes
    return placed


def _is_not_about_absent_gpu(record: logging.LogRecord) -> bool:
    return "is not available, available devices are" not in record.getMessage()


def quantized_bits(config: dict[str, Any]) -> int | None:
    """Return the bits per weight of a quantised checkpoint. Each method stores the number under a different key."""
    groups = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    by_method = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4, "bitsandbytes": 4 if config.get("load_in_4bit") else 8}
    stated = [config.get("bits"), *(group.get("num_bits") for group in groups)]
    return next(filter(None, stated), by_method.get(config.get("quant_method", "")))


def load_teacher_backbone(
    source: ModelSource,
    settings: TeacherSettings,
    devices: list[torch.device],
    hidden_layers: Iterable[str] = (),
    *,
    fuse: bool = True,
) -> Backbone:
    """Load a frozen teacher onto its devices and probe it. Pass `fuse=False` if the teacher only generates."""
    dtype = compute_dtype(settings.dtype, devices[0])
    options: dict[str, Any] = {"device_map": devices[0]}
    advice = None
    has_limits = settings.device_memory or settings.cpu_memory
    if has_limits and devices[0].type == "cpu":
        log.warning("teacher.device_memory and teacher.cpu_memory have no effect on a CPU.")
    elif len(devices) > 1 or has_limits:
        options = {"device_map": "auto", "max_memory": memory_limits(settings, devices)}
        if advice := place_weights(source, dtype, options["max_memory"]).advice():
            log.warning("%s", advice)
    model = source.load(dtype, **options)
    on_disk = [name for name, place in getattr(model, "hf_device_map", {}).items() if place == "disk"]
    if on_disk and not advice:  # transformers balances the GPUs, which can offload a block that would just fit
        log.warning(
            "%s did not fit, and is read from the disk for each batch. Raise teacher.device_memory.", on_disk[0]
        )
    backbone = Backbone(
        model.requires_grad_(False), devices[0], settings.layout, share_prefixes=settings.share_prefixes
    )
    try:
        backbone.probe(hidden_layers)
    except Exception as error:
        is_quantized = getattr(source.config, "quantization_config", None)
        if isinstance(error, CachepipeError) or is_out_of_memory(error) or not is_quantized:
            raise
        raise InputError(
            f"{source.name} is quantised, and its first forward pass failed ({first_line(error)}). With "
            "teacher.hub_kernels, it may fetch a kernel at that point, which needs a network once."
        ) from error
    if fuse and settings.fused_blocks:
        backbone.fuse()
    return backbone

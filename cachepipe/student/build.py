"""Build the student, applying each change to the model in a fixed order."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cachepipe.cache.format.records import json_checksum
from cachepipe.config.models import WEIGHT_CHANGES, LoraSettings, ModelSettings, StudentSettings
from cachepipe.config.recipe import required
from cachepipe.config.storage import StorageSettings
from cachepipe.core.lineage import Lineage
from cachepipe.errors import InputError
from cachepipe.models.backbone import Backbone
from cachepipe.models.cards import lineage_of
from cachepipe.models.devices import compute_dtype
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.introspection import blocks, text_parameters
from cachepipe.models.lazy import Weights, materialize, releasing_memory
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.processor import Processor, carried_processor
from cachepipe.models.quantization.choosing import choose_schemes, unsupported_share
from cachepipe.models.quantization.layers import add_rounding_, round_weights_
from cachepipe.models.quantization.saving import require_library
from cachepipe.models.transforms import surgery
from cachepipe.models.transforms.lora import add_lora, base_weights, loaded_lora, merged_weights
from cachepipe.student.calibration import calibrate_
from cachepipe.student.chat import drop_inner_stops_

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudentSpec:
    """Everything that is needed to build the student."""

    source: ModelSource
    tokenizer: Any
    settings: StudentSettings
    lora: LoraSettings
    seed: int
    turn_end_ids: Sequence[int] = ()
    lineage: Lineage | None = None  # of the model that training makes
    compiled: bool = False
    learns_context: bool = False  # whether a teacher saw text that the student does not
    processor: Processor | None = None  # if the data has images

    @property
    def saved_processor(self) -> Processor | None:
        return self.processor or carried_processor(self.source, self.tokenizer)

    @property
    def fuses_blocks(self) -> bool:
        """Whether to use our fused kernels. `torch.compile` does its own fusing."""
        return self.settings.fused_blocks and not self.compiled

    @cached_property
    def id(self) -> str:
        """The `student_id`. That of a student in training is fixed when the run is prepared."""
        return (self.lineage and self.lineage.student_id) or student_id(self.source, self.settings, self.seed)


@dataclass(frozen=True)
class Adapter:
    """A student's LoRA adapter."""

    config: Any  # peft's
    base: ModelSource | None  # the model that it applies to, or None if no files hold that model
    base_stamps: object = None  # the base's `file_stamps` when it was loaded


@dataclass(frozen=True)
class Student:
    spec: StudentSpec
    model: Model
    adapter: Adapter | None = None
    new_parameters: frozenset[str] = frozenset()  # the names of the weights in grown and reset blocks


def student_source(settings: StudentSettings, storage: StorageSettings) -> ModelSource:
    return ModelSource(
        required(settings.model, "--student", "student.model"), "student", settings, storage.index_folder
    )


def student_id(source: ModelSource, settings: StudentSettings, seed: int) -> str:
    """Identify a student by the weights from which its training began. Its trained and exported models share the id."""
    changes = {key: value for key, value in settings.changes().items() if key in WEIGHT_CHANGES}
    if not changes and (inherited := lineage_of(source).student_id):
        return inherited
    return json_checksum([source.fingerprint, changes, seed if settings.random_init else None])[:16]


def require_plain_weights(source: ModelSource) -> None:
    if getattr(source.config, "quantization_config", None):
        raise InputError(
            f"{source.name} is quantised, so it cannot be trained or changed.",
            "Start from the model with plain weights. To train a quantised run further, raise its --epochs or --steps.",
        )


@releasing_memory()
def build_student(spec: StudentSpec, device: torch.device, weights: Weights = "checked") -> Student:
    """Open the student and change it as the recipe says, in the same way on every rank.

    Its weights are lazy, and stay in their files until `parallelize` or `materialize` reads them. `device` is where the
    student will run. If it computes in bf16 there, a LoRA student's frozen weights are kept in bf16.
    """
    source, settings, check = spec.source, spec.settings, weights == "checked"
    require_plain_weights(source)
    torch.manual_seed(spec.seed)
    dtype = compute_dtype(settings.dtype, device) if spec.lora.rank and not settings.quantize else torch.float32
    if weights == "none":
        model = source.without_weights(dtype)
    else:
        model = source.random_lazily(dtype) if settings.random_init else source.load_lazily(dtype)
    with explain_model_errors(source.name, "be changed as these settings ask"):
        model, adapter = _take_adapter(model, spec, on_meta=weights == "none")
        if settings.keep_layers:
            model = surgery.keep_layers(model, settings.keep_layers, check=check)
        depth = len(blocks(model))
        if settings.grow_to:
            model = surgery.grow(model, settings.grow_to, check=check)
        if settings.reset_layers:
            model = surgery.reset_layers(model, settings.reset_layers, check=check)
        if settings.scheme:
            require_library(settings.scheme)
            add_rounding_(model, choose_schemes(model, settings))
            if check and (share := unsupported_share(model)) >= 0.01:
                log.warning("%.0f%% of the blocks' matrices are not linear layers, and stay unquantised.", 100 * share)
        if spec.lora.rank and not adapter:
            own_base = settings.changes() or settings.trains_base or source.adapter_base
            adapter = Adapter(add_lora(model, spec.lora), None if own_base else source, source.file_stamps())
    drop_inner_stops_(model.generation_config, spec.tokenizer, spec.turn_end_ids)
    _choose_trainable(model, spec, adapted=adapter is not None)
    new_blocks = [blocks(model)[index] for index in (*range(depth, len(blocks(model))), *settings.reset_layers)]
    new_weights = {weight for block in new_blocks for weight in block.parameters()}
    return Student(
        spec, model, adapter, frozenset(name for name, each in model.named_parameters() if each in new_weights)
    )


def load_for_inference(
    spec: StudentSpec, dtype: torch.dtype, device: torch.device, calibration: Sequence[Tensor] = ()
) -> Model:
    """Load a student for `eval` or `sample`: as it is stored, or with the changes that its settings ask for.

    `calibration` is from `calibration_documents`.
    """
    if not spec.settings.changes():
        return spec.source.load(dtype, device_map=device)
    settings = spec.settings.model_copy(update={"trainable": [], "frozen": [], "train_image_tower": False})
    model = build_student(replace(spec, settings=settings, lora=LoraSettings()), device).model
    if settings.quantize:  # the fp32 weights are rounded, as in an export
        materialize(model, device)
        round_weights_(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if not settings.quantize:
        materialize(model, device)
    if calibration:
        products = compute_dtype(settings.dtype, device)
        with torch.autocast(device.type, products, enabled=products != torch.float32):
            calibrate_(Backbone(model, device), calibration, max(map(len, calibration)))
    return model


def _take_adapter(model: Model, spec: StudentSpec, *, on_meta: bool) -> tuple[Model, Adapter | None]:
    """If the student is a LoRA adapter, continue training it, or merge it first if the settings change the model."""
    source, settings = spec.source, spec.settings
    if not source.adapter_base or settings.random_init:
        return model, None
    config = loaded_lora(model, source.name)
    is_kept = config.target_modules and spec.lora in (LoraSettings(), LoraSettings(rank=config.r))
    if settings.changes() or settings.trains_base or not is_kept:
        log.info("The adapter %s is merged into its base, since the settings change the model.", source.name)
        weights = base_weights(model.state_dict()) if on_meta else merged_weights(model, model.state_dict())
        return surgery.rebuild(model, model.config, weights), None
    log.info("%s is a LoRA adapter of rank %d, which is trained further.", source.name, config.r)
    if source.adapter_base == str(source.folder) or source.adapter_vocab_size:  # its base exists nowhere else
        return model, Adapter(config, None)
    base = ModelSource(source.adapter_base, "student", ModelSettings(trust_remote_code=settings.trust_remote_code))
    return model, Adapter(config, base, base.file_stamps())


def refuse_random_frozen_tower(settings: StudentSettings) -> None:
    if settings.random_init and not settings.train_image_tower:
        raise InputError("With student.random_init, the image tower is random too.", "Set student.train_image_tower.")


def _choose_trainable(model: Model, spec: StudentSpec, *, adapted: bool) -> None:
    """Set `requires_grad` from the recipe's patterns, and convert the trainable weights to fp32."""
    settings = spec.settings
    chosen = surgery.matching(model, settings.trainable, key="student.trainable")
    text = text_parameters(model)
    if spec.processor and not settings.train_image_tower:
        for pattern in settings.trainable:
            if text.isdisjoint(surgery.matching(model, [pattern], key="student.trainable")):
                raise InputError(f"{pattern!r} is in the image tower.", "To train it, set student.train_image_tower.")
    if adapted or not settings.trainable:
        chosen |= {parameter for parameter in text if parameter.requires_grad}
    if not settings.train_image_tower:
        chosen &= text
    elif not settings.trainable:
        chosen |= set(model.parameters()) - text
    elif chosen <= text:
        raise InputError("student.train_image_tower has no effect, since student.trainable names no part of the tower.")
    chosen -= surgery.matching(model, settings.frozen, key="student.frozen")
    if not chosen:
        raise InputError("student.trainable and student.frozen leave nothing to train.")
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in chosen)
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # small updates vanish in bf16

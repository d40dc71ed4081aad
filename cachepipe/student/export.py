"""Write the student in training as a folder that `from_pretrained` loads, and check that folder.

All weights come from the live model. The student's original files may have changed since the run began.
"""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cachepipe.errors import first_line
from cachepipe.models.backbone import Backbone
from cachepipe.models.quantization.choosing import choose_schemes
from cachepipe.models.quantization.layers import without_input_scales
from cachepipe.models.quantization.saving import save_for_transformers, trained_matrices
from cachepipe.models.saving import (
    BadExportError,
    check_folder,
    complete_folder,
    convert_weights_,
    save_tokenizer_files,
)
from cachepipe.models.transforms.lora import base_weights, merged_weights, save_adapter
from cachepipe.models.transforms.surgery import rebuild
from cachepipe.models.weight_files import save_model
from cachepipe.student.build import Student, StudentSpec
from cachepipe.training.objective import Exporter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudentExporter(Exporter):
    student: Student
    backbone: Backbone

    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        with self.backbone.plain():  # the name of our attention must not enter the saved config
            write_student(self.student, weights, folder)

    def check(self, folder: Path, input_ids: Tensor, expected: Tensor, tolerance: float) -> None:
        check_student(self.student.spec, folder, input_ids, expected, tolerance)


def write_student(student: Student, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the student in fp32, with its tokenizer and any adapter.

    `weights` is its full state dict. If the tensors are lazy, only one at a time is converted, merged or copied to the
    host.
    """
    spec, adapter = student.spec, student.adapter
    if spec.lineage:
        spec.lineage.write(folder)
    if adapter is None:
        _write_model(student, weights, folder)
        return
    base = adapter.base
    if base and base.file_stamps() != adapter.base_stamps:
        log.warning("%s has changed since the run began, so the adapter is saved with the base that it had.", base.name)
        base = None
    # Merging into quantised weights would round the adapter away, so there the two stay apart, in one folder.
    adapter_folder = folder if spec.settings.quantize else folder / "adapter"
    if base is None:
        _write_model(student, base_weights(weights), adapter_folder)
    # With a base of its own beside it, the adapter names none: peft would silently load the original.
    name, revision = (str(base.folder or base.name), base.revision) if base else (None, None)
    save_adapter(adapter.config, weights, adapter_folder, name, revision)
    save_tokenizer_files(spec.tokenizer, adapter_folder, spec.saved_processor)
    if adapter_folder != folder:
        if spec.lineage:
            spec.lineage.write(adapter_folder)
        _write_model(student, merged_weights(student.model, weights), folder)


def write_for_engine(student: Student, weights: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    """Write the student as a plain model in `dtype`, with any adapter merged."""
    _write_model(student, merged_weights(student.model, weights) if student.adapter else weights, folder, dtype)


def check_student(spec: StudentSpec, folder: Path, input_ids: Tensor, expected: Tensor, tolerance: float) -> None:
    """Require each model that `write_student` has put in the folder to give the trained model's logits."""
    for each in (folder, folder / "adapter"):
        if (each / "config.json").exists():
            check_folder(each, input_ids, expected, tolerance, spec.settings)


def _write_model(
    student: Student, weights: dict[str, Tensor], folder: Path, dtype: torch.dtype = torch.float32
) -> None:
    """Write a plain model with these weights. It is rebuilt, so it lacks the modules that training has added."""
    spec, config = student.spec, copy.deepcopy(student.model.config)
    for part in (config, config.get_text_config(decoder=True)):
        part.dtype = torch.float32
    try:
        widened = {name: weight.float() if weight.is_floating_point() else weight for name, weight in weights.items()}
        model = rebuild(student.model, config, without_input_scales(widened))
        if dtype != torch.float32:
            convert_weights_(model, dtype)
        if spec.settings.quantize:
            save_for_transformers(model, trained_matrices(model, choose_schemes(model, spec.settings), weights), folder)
        else:
            save_model(model, folder)
    except (ValueError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise BadExportError(f"transformers cannot write it ({first_line(error)})") from error
    complete_folder(folder, model, spec.tokenizer, spec.turn_end_ids, spec.saved_processor)

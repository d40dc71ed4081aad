"""The export formats: which students each can hold, how it is written and checked, and what loading it needs.

To add a format, subclass `ExportFormat`, list it in `FORMATS`, and add its name to `ExportSettings.format`.
A quantisation scheme is described by `Scheme`, in `config/schemes.py`.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from cachepipe.config.models import StudentSettings
from cachepipe.config.recipe import Recipe
from cachepipe.config.schemes import E4M3, Scheme, scheme_names
from cachepipe.core.lineage import Lineage
from cachepipe.errors import CachepipeError, InputError, import_extra
from cachepipe.exports.folders import saved_matrices, write_quantized, write_transformers
from cachepipe.exports.packed_check import (
    UnloadableError,
    check_in_transformers,
    check_layers,
    is_engine_only,
    mark_engine_only,
    stored_config,
)
from cachepipe.exports.trained import Run
from cachepipe.models.comparing import TOLERANCES, plain_logits
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.generation import eos_token_ids
from cachepipe.models.introspection import fused_experts
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.processor import has_processor
from cachepipe.models.quantization.choosing import choose_schemes, has_other_experts
from cachepipe.models.quantization.packed import LAYERS_FILE, PackedFolder
from cachepipe.models.saving import BadExportError, check_folder, check_logits, complete_folder
from cachepipe.models.transforms import surgery
from cachepipe.models.transforms.portability import engine_fault
from cachepipe.student.chat import drop_inner_stops_

log = logging.getLogger(__name__)
# Rounding an ordinary model to 4 bits moves its logits far. For scale, an unrelated model has an error of 1.4.
_TOLERANCES = TOLERANCES | {"q8_0": TOLERANCES["bf16"], "q4_0": 1.0}
_GGUF_QUANTIZED = ("q4_0", "q8_0")
_ENGINE_ONLY = f"transformers {transformers.__version__} fails on this model or misreads it, so run it in vLLM."
_FLOAT_EXPERTS = "Its experts are stored as floats, for transformers and not for vLLM."
_NO_KERNEL = "vLLM has no kernel for FP8 experts with unrounded activations, so it does not load this model."
_PYTHON_EXAMPLE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

path = "path/to/model"
tokenizer, model = AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path)
{inputs}
output = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=256)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""
_IMAGE_EXAMPLE = """```python
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor  # most processors also need torchvision

path = "path/to/model"
processor, model = AutoProcessor.from_pretrained(path), AutoModelForImageTextToText.from_pretrained(path)
image = ImageOps.exif_transpose(Image.open("path/to/image.png"))
if image.mode.startswith("I;16"):  # as in training, an image has 8 bits and a white background
    image = image.point(lambda value: value / 256).convert("L")
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
content = [{"type": "image", "image": image}, {"type": "text", "text": "Your request"}]
messages = [{"role": "user", "content": content}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=256)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""
_CHAT_INPUTS = """messages = [{"role": "user", "content": "Your request"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_TEXT_INPUTS = 'inputs = tokenizer("Your text", return_tensors="pt", return_token_type_ids=False)'


@dataclass(frozen=True)
class Conversion:
    """The trained model to export."""

    run: Run
    folder: Path  # holds the model in transformers' format
    lineage: Lineage
    name: str

    @contextmanager
    def loaded(self, format_name: str, dtype: str) -> Iterator[tuple[Model, list[int], Tensor]]:
        """Yield the model, the ids that end its turn, and its logits on the run's probe."""
        run = self.run
        source = run.model_source(self.folder)
        # fp32 is the stored dtype, so plain weights are not copied.
        model = (source.load_lazily if source.is_packed else source.load)(torch.float32)
        turn_ends = drop_inner_stops_(model.generation_config, run.tokenizer, run.provenance.turn_end_ids)
        with explain_model_errors(str(self.folder), f"be written as {format_name} in {dtype}"):
            logits = plain_logits(model, run.probe)
            if not logits.isfinite().all():
                raise CachepipeError(f"{self.folder} gives logits that are not finite.", "Choose another --checkpoint.")
            yield model, turn_ends, logits


class ExportFormat(ABC):
    """One value of `--format`."""

    name: ClassVar[str]
    suffix: ClassVar[str | None] = None  # of the model's file, if the format is a single file
    holds_any_student: ClassVar[bool] = False  # if so, `require` is never called

    def default_dtype(self, student: StudentSettings, published: str) -> str:
        """Choose the dtype when `--dtype` is not given. `published` is the dtype of the original student."""
        return published

    def require(
        self, student: StudentSettings, source: ModelSource, tokenizer: Any, dtype: str | None, *, has_lora: bool
    ) -> None:
        """Raise `InputError` if the format cannot hold this student. Reads no weights. The tokenizer may be None."""
        if student.quantize and has_lora:
            raise InputError(
                f"A student that has both --quantize and LoRA cannot be written as {self.name}: merging the adapter "
                "into the quantised weights would round it away.",
                "Give --format hf, which keeps the adapter separate, or train without --lora-rank.",
            )

    @abstractmethod
    def convert(self, conversion: Conversion, dtype: str, path: Path) -> float:
        """Write the model at `path`, and read it back. Returns its KL from the trained model.

        Raises `BadExportError` if the logits differ by more than rounding to `dtype` explains.
        """

    @abstractmethod
    def usage(self, recipe: Recipe, dtype: str, path: Path) -> str:
        """Say, for the model card, what is needed to load the export at `path`."""

    @abstractmethod
    def example(self, path: Path, *, is_chat: bool) -> str:
        """Return a Markdown block of code that generates greedily with the export at `path`."""


class Transformers(ExportFormat):
    """A folder that `from_pretrained` loads."""

    name = "hf"
    holds_any_student = True
    packs_experts = False

    def default_dtype(self, student: StudentSettings, published: str) -> str:
        return "bf16" if student.scheme and student.scheme.needs_bf16 else published

    def convert(self, conversion: Conversion, dtype: str, path: Path) -> float:
        run, student = conversion.run, conversion.run.recipe.student
        scheme = student.scheme if student.scheme and (student.scheme.grid or self.packs_experts) else None
        if scheme:
            import_extra("compressed_tensors", extra="compressed-tensors")
            require_dtype(scheme, dtype)
        with conversion.loaded(self.name, dtype) as (model, turn_ends, expected):
            if fault := engine_fault(model.config):
                log.warning(
                    "transformers runs this model correctly, but %s. `cachepipe prune` makes portable cuts.", fault
                )
            if scheme:
                matrices = saved_matrices(model, conversion.folder, scheme)
                write_quantized(model, matrices, dtype, path, packed=self.packs_experts)
                check_layers(path, matrices)
                rounded = plain_logits(model, run.probe, rounds_inputs=True)
                del matrices
            else:
                write_transformers(model, dtype, path)
        complete_folder(path, model, run.tokenizer, turn_ends, run.processor)
        conversion.lineage.write(path)
        has_experts = bool(fused_experts(model))
        del model  # the check loads a second copy
        kl = check_folder(path, run.probe, expected, _TOLERANCES[dtype], student)
        if scheme:
            try:
                check_in_transformers(path, run.probe, expected, rounded, student)
            except BadExportError as error:
                if not (has_experts or isinstance(error, UnloadableError)):
                    raise
                self._leave_to_engines(path, has_experts=has_experts)
        if not stored_config(path).get("loads_in_vllm", True):
            log.warning("%s For vLLM, export as compressed-tensors, which is also smaller.", _FLOAT_EXPERTS)
        return kl

    def _leave_to_engines(self, path: Path, *, has_experts: bool) -> None:
        """Mark a folder whose codes are right, but which transformers does not load correctly."""
        if not self.packs_experts:
            raise InputError(_ENGINE_ONLY, "Give --format compressed-tensors.")
        log.warning("%s%s", _ENGINE_ONLY, " `--format hf` writes one that it loads." * has_experts)
        mark_engine_only(path)

    def usage(self, recipe: Recipe, dtype: str, path: Path) -> str:
        loads = f"It was written, and loaded again with `from_pretrained`, by transformers {transformers.__version__}."
        loads = _ENGINE_ONLY if is_engine_only(path) else loads
        sentences = [f"Its floats are in {dtype}.", loads, self._needs(recipe)]
        if recipe.student.keep_fp8 or recipe.student.keep_float:
            sentences.append("The layers that the settings name have a higher precision.")
        if (path / LAYERS_FILE).exists():
            experts = [each.scheme for each in PackedFolder(str(path)).matrices.values() if len(each.shape) == 3]
            sentences += [] if stored_config(path).get("loads_in_vllm", True) else [_FLOAT_EXPERTS]
            sentences += [_NO_KERNEL] if self.packs_experts and _lacks_kernel(experts) else []
            sentences.append(f"To run it, cachepipe needs `{LAYERS_FILE}`.")
        return " ".join(sentences)

    def example(self, path: Path, *, is_chat: bool) -> str:
        if is_engine_only(path):
            return "```sh\nvllm serve path/to/model --host 127.0.0.1\n```"
        if has_processor(path):
            return _IMAGE_EXAMPLE
        return _PYTHON_EXAMPLE.format(inputs=_CHAT_INPUTS if is_chat else _TEXT_INPUTS)

    def _needs(self, recipe: Recipe) -> str:
        if not (scheme := recipe.student.scheme):
            return "It also has the older config keys that transformers 4.57 reads, where that has the architecture."
        if scheme.grid or self.packs_experts:
            parts = "weights and activations" if scheme.rounds_inputs else "weights"
            return f"Its {scheme.name} {parts} need compressed-tensors."
        adapter = ", and its adapter needs peft" if recipe.lora.rank else ""
        return f"Its {scheme.name} weights need torchao{adapter}."


class CompressedTensors(Transformers):
    """A transformers folder in which all of a QAT student's codes are packed for vLLM."""

    name = "compressed-tensors"
    holds_any_student = False
    packs_experts = True

    def require(
        self, student: StudentSettings, source: ModelSource, tokenizer: Any, dtype: str | None, *, has_lora: bool
    ) -> None:
        super().require(student, source, tokenizer, dtype, has_lora=has_lora)
        import_extra("compressed_tensors", extra="compressed-tensors")
        if not student.quantize:
            raise InputError(
                "compressed-tensors is only for a student that was trained with --quantize.",
                "Give --format hf, which vLLM also serves.",
            )
        if marlin_refuses(student):
            raise InputError(
                f"Marlin, vLLM's int4 kernel, cannot run codes in groups of {student.group_size}.",
                "Train with a student.group_size of 32, 64 or 128, or give --format hf.",
            )
        model = with_its_blocks(source, student)
        schemes, experts = choose_schemes(model, student), fused_experts(model)
        if has_other_experts(model) or any(layer.has_bias for layer in experts.values()):
            raise InputError(
                f"The fused experts of a {model.config.model_type} model have no layout in compressed-tensors.",
                "Give --format hf.",
            )
        if _lacks_kernel(schemes[key] for name in experts if (key := f"{name}.down_proj") in schemes):
            log.warning("%s", _NO_KERNEL)


class Gguf(ExportFormat):
    """One file for llama.cpp. The `gguf` package is optional, so the modules that use it are imported on demand."""

    name = "gguf"
    suffix = ".gguf"

    def default_dtype(self, student: StudentSettings, published: str) -> str:
        return student.scheme.gguf_dtypes[0] if student.scheme and student.scheme.gguf_dtypes else published

    def require(
        self, student: StudentSettings, source: ModelSource, tokenizer: Any, dtype: str | None, *, has_lora: bool
    ) -> None:
        super().require(student, source, tokenizer, dtype, has_lora=has_lora)
        if source.sees_images:
            raise InputError("The GGUF export has no image tower.", "Give --format hf.")
        import_extra("gguf", extra="gguf")
        from cachepipe.exports.gguf_file import BLOCK, require_architecture
        from cachepipe.exports.gguf_vocabulary import tokenizer_kind

        if (scheme := student.scheme) and not scheme.gguf_dtypes:
            raise InputError(
                f"The GGUF export cannot hold {scheme.name} codes, and would quantise this student a second time.",
                f"Give --format compressed-tensors, or train with --quantize {scheme_names(grid=None)}.",
            )
        require_architecture(with_its_blocks(source, student))
        if tokenizer is not None:
            tokenizer_kind(tokenizer)
        if not scheme or (dtype and dtype not in _GGUF_QUANTIZED):
            return
        if dtype and dtype not in scheme.gguf_dtypes:
            raise InputError(
                f"{dtype.upper()} would quantise this {student.quantize} student a second time.",
                f"Give --dtype {scheme.gguf_dtypes[0]}, which holds its codes.",
            )
        if scheme.group_size and scheme.group_size % BLOCK:
            raise InputError(
                f"GGUF has one scale per {BLOCK} weights, so it cannot hold codes in groups of {student.group_size}.",
                f"Give --dtype fp16, or train with a student.group_size that is a multiple of {BLOCK}.",
            )

    def convert(self, conversion: Conversion, dtype: str, path: Path) -> float:
        from cachepipe.exports.gguf_file import logits_from_file, write_gguf

        run, tokenizer = conversion.run, conversion.run.tokenizer
        with conversion.loaded(self.name, dtype) as (model, turn_ends, expected):
            stop_ids = [tokenizer.eos_token_id, *turn_ends, *eos_token_ids(model.generation_config, tokenizer)]
            stop_ids = [id_ for id_ in dict.fromkeys(stop_ids) if id_ is not None]
            write_gguf(model, tokenizer, stop_ids, dtype, path, name=conversion.name, lineage=conversion.lineage)
            keeps_codes = run.recipe.student.quantize and dtype in _GGUF_QUANTIZED  # only the scales are rounded
            tolerance = _TOLERANCES["fp16" if keeps_codes else dtype]
            return check_logits(logits_from_file(model, path, run.probe), expected, tolerance)

    def usage(self, recipe: Recipe, dtype: str, path: Path) -> str:
        return f"It is a GGUF file in {dtype}, for llama.cpp."

    def example(self, path: Path, *, is_chat: bool) -> str:
        return (
            "```sh\nllama-server --model path/to/model.gguf --host 127.0.0.1 --temp 0" + " --jinja" * is_chat + "\n```"
        )


FORMATS: dict[str, ExportFormat] = {each.name: each for each in (Transformers(), CompressedTensors(), Gguf())}


def require_dtype(scheme: Scheme, dtype: str | None) -> None:
    if scheme.needs_bf16 and dtype not in (None, "bf16"):
        raise InputError(f"transformers runs {scheme.name} only in bf16.", "Leave out the export's dtype.")


def _lacks_kernel(of_experts: Iterable[Scheme]) -> bool:
    return any(each.grid == E4M3 and not each.rounds_inputs for each in of_experts)


def marlin_refuses(student: StudentSettings) -> bool:
    """Marlin is vLLM's kernel for int4 on most NVIDIA GPUs."""
    sizes = student.scheme.served_group_sizes if student.scheme else ()
    return bool(sizes) and student.group_size not in sizes


def with_its_blocks(source: ModelSource, student: StudentSettings) -> Model:
    """Return the student on the meta device, with the blocks that its settings keep and add."""
    model = source.meta_model
    with explain_model_errors(source.name, "be changed as these settings ask"):
        if student.keep_layers:
            model = surgery.keep_layers(model, student.keep_layers, check=False)
        return surgery.grow(model, student.grow_to, check=False) if student.grow_to else model

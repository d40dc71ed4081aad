"""Refuse, before any training, a student that could not be exported. No weights are read."""

import logging
from pathlib import Path
from typing import Any

from cachepipe.cache.assets import cached_tokenizer
from cachepipe.cache.locate import open_ledger
from cachepipe.config.recipe import Recipe
from cachepipe.config.schemes import Scheme, scheme_names
from cachepipe.errors import InputError
from cachepipe.exports.formats import FORMATS, Gguf, marlin_refuses, require_dtype, with_its_blocks
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.models.quantization.choosing import choose_schemes, describe_schemes
from cachepipe.student.build import require_plain_weights, student_source
from cachepipe.training.run_folder.folder import may_start_over

log = logging.getLogger(__name__)


def require_exportable(recipe: Recipe, *, on_policy: bool = False) -> None:
    """Refuse to train a student that the format in the recipe's `[export]` could not hold."""
    format_, student = FORMATS[recipe.export.resolved_format], recipe.student
    if student.scheme:
        _check_quantization(recipe, student.scheme)
    if not format_.holds_any_student:
        source = student_source(student, recipe.storage)
        tokenizer = _tokenizer(recipe, source, on_policy=on_policy) if isinstance(format_, Gguf) else None
        format_.require(student, source, tokenizer, recipe.export.dtype, has_lora=bool(recipe.lora.rank))
    elif student.quantize and recipe.lora.rank:
        log.info("With both --quantize and --lora-rank, the student can be exported only in transformers' format.")
    elif marlin_refuses(student):
        log.warning(
            "vLLM's int4 kernel takes groups of 32, 64 or 128 weights. With student.group_size = %d, the student "
            "cannot be exported as compressed-tensors.",
            student.group_size,
        )


def _check_quantization(recipe: Recipe, scheme: Scheme) -> None:
    """Refuse what no format could hold, and log which share of the student gets each precision."""
    if scheme.grid and recipe.lora.rank:
        raise InputError(
            f"LoRA does not work with {scheme.name}: merging the adapter into the quantised weights would round it "
            "away.",
            f"Leave out --lora-rank, or give --quantize {scheme_names(grid=None)}. student.frozen also saves memory.",
        )
    require_dtype(scheme, recipe.export.dtype)
    require_plain_weights(source := student_source(recipe.student, recipe.storage))
    run = Path(recipe.distill.out, "run") if recipe.distill.out else recipe.train.out
    if not run or may_start_over(Path(run).expanduser()):  # a run that resumes keeps the layers that it began with
        model = with_its_blocks(source, recipe.student)
        log.info("The blocks' matrices: %s.", describe_schemes(model, choose_schemes(model, recipe.student)))


def _tokenizer(recipe: Recipe, student: ModelSource, *, on_policy: bool) -> Any:
    """Return the tokenizer that the student will be saved with: its own, or else its cache's or its teacher's."""
    if student.has_tokenizer():
        return student.tokenizer()
    if on_policy:
        return teacher_source(next(iter(recipe.by_teacher().values()), recipe).teacher, recipe.storage).tokenizer()
    names = recipe.train.manifests  # if this is empty, training reports it
    return cached_tokenizer(open_ledger(names[0], recipe.storage)) if names else None

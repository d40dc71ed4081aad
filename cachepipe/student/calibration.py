"""Measure the range of a quantised student's activations on training documents, for the scales that are stored."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from cachepipe.cache.locate import open_ledger
from cachepipe.config.models import DEFAULT_CPU_TOKENS, DEFAULT_GPU_TOKENS, StudentSettings
from cachepipe.config.recipe import Recipe
from cachepipe.errors import InputError
from cachepipe.models.backbone import Backbone
from cachepipe.models.loading import Model
from cachepipe.models.quantization.layers import calibrating, input_scales
from cachepipe.training.data.loader import beginnings, training_sample
from cachepipe.training.data.sampler import ZippedCaches

log = logging.getLogger(__name__)


def calibration_tokens(settings: StudentSettings, device: torch.device) -> int:
    """Return how many tokens calibrate this student, or 0 if it has no scales to calibrate."""
    if not (settings.scheme and settings.scheme.is_calibrated):
        return 0
    return DEFAULT_CPU_TOKENS if device.type == "cpu" else DEFAULT_GPU_TOKENS


def refuse_calibration_with_images(settings: StudentSettings) -> None:
    if settings.scheme and settings.scheme.is_calibrated:
        raise InputError(
            f"{settings.quantize} calibrates its activations' scales on text, and the data has images.",
            "Set student.weight_only = true, or choose another --quantize.",
        )


def calibration_documents(recipe: Recipe, device: torch.device) -> list[Tensor]:
    """Return the documents that `train` would calibrate the recipe's student on, from the recipe's first cache."""
    if not (tokens := calibration_tokens(recipe.student, device)):
        return []
    ledgers = [open_ledger(name, recipe.storage) for name in recipe.train.manifests[:1]]
    if any(ledger.plan.identity.has_images for ledger in ledgers):
        refuse_calibration_with_images(recipe.student)
    examples = [example for ledger in ledgers for example in training_sample(ZippedCaches.of(ledger))]
    if not examples:
        raise InputError(
            f"{recipe.student.quantize} needs a cache with training documents, on which to calibrate its scales.",
            "Give one, or give as --student the final/ of `cachepipe train --steps 1 --lr 0`, which only rounds.",
        )
    return beginnings((example.entries[0].tokenized() for example in examples), tokens)


@torch.no_grad()
def calibrate_(backbone: Backbone, documents: Sequence[Tensor], budget: int) -> None:
    """Set the model's input scales, in batches of at most `budget` tokens."""
    log.info("Calibrating the activations' scales on %s tokens.", f"{sum(map(len, documents)):,}")
    with calibrating(backbone.model, backbone.device):
        for batch in backbone.batches([len(each) for each in documents], budget):
            backbone.run([documents[index] for index in batch])


def calibrated_state(model: Model) -> dict[str, Tensor]:
    """Return the model's input scales, by their names in a checkpoint."""
    return {f"calibrated/{name}": scale for name, scale in input_scales(model).items()}

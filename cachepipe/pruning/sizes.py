"""Turn the sizes that were asked for into a cut, and refuse those that cannot be had. This reads no weight."""

import logging
from dataclasses import dataclass

from cachepipe.config.prune import PruneSettings
from cachepipe.errors import InputError
from cachepipe.models.introspection import blocks, text_config
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.width import FAMILIES, Widths, is_llama_like, narrow_config

log = logging.getLogger(__name__)
_FLAGS = {"layers": "--layers", "mlp_size": "--mlp-size", "heads": "--heads", "hidden_size": "--hidden-size"}


@dataclass(frozen=True)
class Cut:
    """The sizes of the pruned model."""

    depth: int  # of the whole model
    layers: int
    widths: Widths | None  # None if they all stay


def plan_cut(source: ModelSource, settings: PruneSettings) -> Cut:
    """Check the settings against the model's config."""
    if source.adapter_base or getattr(source.config, "quantization_config", None):
        what = "a LoRA adapter" if source.adapter_base else "quantised"
        raise InputError(f"{source.name} is {what}. Prune the model with plain, merged weights.")
    model = source.meta_model
    asked = settings.model_dump(include=set(_FLAGS), exclude_none=True)
    present = {"layers": len(blocks(model))}
    if width_flags := [_FLAGS[name] for name in asked if name != "layers"]:
        if not is_llama_like(model):
            raise InputError(
                f"{width_flags[0]} works for {FAMILIES}, and {source.name} is a {text_config(model).model_type} model. "
                "Cut it with --layers alone."
            )
        present |= vars(Widths.of(model))
    for name, size in asked.items():
        if size > present[name]:
            raise InputError(f"{_FLAGS[name]} is {size}, and {source.name} has only {present[name]}. Give less.")
    if all(size == present[name] for name, size in asked.items()):
        raise InputError(
            f"Nothing would be cut from {source.name}. Give --layers, --mlp-size, --heads or --hidden-size, below the "
            "model's own."
        )
    widths = _widths(model, settings) if width_flags else None
    return Cut(present["layers"], settings.layers or present["layers"], widths)


def _widths(model: Model, settings: PruneSettings) -> Widths | None:
    whole = Widths.of(model)
    heads, hidden_size = settings.heads or whole.heads, settings.hidden_size or whole.hidden_size
    widths = Widths(settings.mlp_size or whole.mlp_size, heads, _kv_heads(whole, heads), hidden_size)
    if hidden_size < whole.hidden_size and text_config(model) is not model.config:
        raise InputError("--hidden-size cannot be cut in a model that also reads images. Give the other sizes.")
    config = narrow_config(model, widths)
    if config.model_type == "qwen2" and getattr(config, "head_dim", hidden_size // heads) * heads != hidden_size:
        log.warning(
            "This Qwen2 will need head_dim in its config. transformers reads that, and other engines may not. "
            "With --hidden-size at %d times --heads, it needs none.",
            config.head_dim,
        )
    return None if widths == whole else widths


def _kv_heads(whole: Widths, heads: int) -> int:
    """Return the most key-value heads that can share this many query heads equally, with none gaining any."""
    choices = {kv * group: kv for kv in range(1, whole.kv_heads + 1) for group in range(1, whole.group_size + 1)}
    if heads not in choices:
        below, above = max(n for n in choices if n < heads), min(n for n in choices if n > heads)
        raise InputError(
            f"The model's {whole.heads} heads are in {whole.kv_heads} groups, and those that stay must be equally "
            f"large. So --heads cannot be {heads}. Give {below} or {above}."
        )
    return choices[heads]

"""Turn the requested sizes into a `Cut`, and refuse sizes that are impossible. No weights are read."""

from dataclasses import dataclass
from typing import Any

from cachepipe.config.models import PRUNED_SIZES, PruneSettings, StudentSettings
from cachepipe.errors import InputError
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.introspection import blocks, text_config
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.transforms.experts import Routing, expert_dimensions
from cachepipe.models.transforms.portability import (
    could_be_llama,
    engine_fault,
    has_unusual_qwen2_heads,
    lacks_full_attention,
    pattern_to_keep,
    portable_config,
)
from cachepipe.models.transforms.surgery import restacked_config
from cachepipe.models.transforms.width import FAMILIES, Widths, is_llama_like, narrow_config

_WIDTHS = ("mlp_size", "heads", "hidden_size")
_FLAGS = {name: "--" + name.replace("_", "-") for name in PRUNED_SIZES}


@dataclass(frozen=True)
class Cut:
    """The sizes of the pruned model."""

    depth: int  # of the whole model
    layers: int
    widths: Widths | None  # None if they all stay
    experts: int | None  # per block. None if they all stay
    pattern: list[object] | None = None  # each whole block's kind, if the blocks that stay must follow that pattern
    saved_config: Any = None  # of the equivalent model that is saved, if the engines need one

    @property
    def heeds_engines(self) -> bool:
        """Whether `prune.portable` makes a difference to this cut."""
        return self.pattern is not None or self.saved_config is not None


def plan_cut(source: ModelSource, settings: PruneSettings) -> Cut:
    """Check the settings against the model's config."""
    if source.adapter_base or getattr(source.config, "quantization_config", None):
        what = "a LoRA adapter" if source.adapter_base else "quantised"
        raise InputError(f"{source.name} is {what}. Prune the model with plain, merged weights.")
    model = source.meta_model
    asked = settings.model_dump(include=set(_FLAGS), exclude_none=True)
    present, routing = {"layers": len(blocks(model))}, Routing.of(model)
    if width_flags := [_FLAGS[name] for name in asked if name in _WIDTHS]:
        if not is_llama_like(model):
            raise InputError(
                f"{width_flags[0]} works for {FAMILIES}, and {source.name} is a {text_config(model).model_type} model. "
                f"Cut it with --layers{' and --experts' if routing else ' alone'}."
            )
        present |= vars(Widths.of(model))
    if settings.experts:
        if not routing:
            raise InputError(f"--experts needs a mixture of experts with fused weights, which {source.name} is not.")
        present["experts"] = routing.experts
    for name, size in asked.items():
        if size > present[name]:
            raise InputError(f"{_FLAGS[name]} is {size}, and {source.name} has only {present[name]}. Give less.")
    if all(size == present[name] for name, size in asked.items()):
        raise InputError(
            f"Nothing would be cut from {source.name}. Give --layers, --mlp-size, --heads, --hidden-size or --experts, "
            "below the model's own."
        )
    experts = _experts(source, routing, settings.experts) if routing and settings.experts else None
    widths = _widths(model, settings) if width_flags else None
    depth, layers = present["layers"], settings.layers or present["layers"]
    # The kept blocks will be of the same kinds as the first `layers` blocks, so the config is already known.
    with explain_model_errors(source.name, "lose blocks"):
        config = restacked_config(model, list(range(layers))) if layers < depth else model.config
    if widths:
        config = narrow_config(config, widths)
    if not settings.portable:
        return Cut(depth, layers, widths, experts)
    saved = portable_config(config)
    if fault := engine_fault(saved):
        raise InputError(
            f"This cut of {source.name} would not be portable: {fault}. {_cure(model, saved)} If only transformers is "
            "to run the model, add --set prune.portable=false."
        )
    pattern = pattern_to_keep(model) if layers < depth else None
    return Cut(depth, layers, widths, experts, pattern, None if saved is config else saved)


def require_whole_groups(settings: PruneSettings, student: StudentSettings) -> None:
    """Refuse, before anything is pruned, a width that the student's quantisation could not divide into groups."""
    group_size = student.scheme.group_size if student.scheme and not (student.keep_float or student.keep_fp8) else None
    for name in ("mlp_size", "hidden_size"):
        if group_size and (getattr(settings, name) or 0) % group_size:
            raise InputError(f"With {student.quantize}, {_FLAGS[name]} must be a multiple of {group_size}.")


def _experts(source: ModelSource, routing: Routing, count: int) -> int | None:
    if count == routing.experts:
        return None
    if count < routing.fewest or count % routing.groups:
        groups = f", in {routing.groups} equal groups" if routing.groups > 1 else ""
        raise InputError(
            f"{source.name} chooses {routing.per_token} of its {routing.experts} experts for each token{groups}.",
            f"Give --experts {routing.fewest} or more{f', in steps of {routing.groups}' if groups else ''}.",
        )
    with explain_model_errors(source.name, "lose experts"):
        expert_dimensions(source.meta_model, count)
    return count


def _cure(model: Model, config: Any) -> str:
    """Say how to get a portable model, given the config of a cut that is not."""
    text = config.get_text_config(decoder=True)
    if has_unusual_qwen2_heads(text) and could_be_llama(config):
        heads, hidden_size = text.num_attention_heads, text.hidden_size
        fitting = [each for each in _head_choices(Widths.of(model)) if hidden_size % each == 0]
        nearest = min(fitting, key=lambda each: (abs(each - heads), -each))
        return (
            "It can be saved as an equivalent Llama if its hidden size is a multiple of its heads. Give "
            f"--heads {nearest}, or a --hidden-size such as {max(1, hidden_size // heads) * heads}."
        )
    if engine_fault(portable_config(model.config)):
        return "The whole model is not portable either, so prune the model that it was made from."
    if lacks_full_attention(text):
        return f"Give --layers {text_config(model).layer_types.index('full_attention') + 1} or more."
    if has_unusual_qwen2_heads(text):
        return "No other architecture is equivalent to this Qwen2, so cut it with --layers and --mlp-size."
    return "Keep all of its blocks."


def _widths(model: Model, settings: PruneSettings) -> Widths | None:
    whole = Widths.of(model)
    heads, hidden_size = settings.heads or whole.heads, settings.hidden_size or whole.hidden_size
    widths = Widths(settings.mlp_size or whole.mlp_size, heads, _kv_heads(whole, heads), hidden_size)
    if hidden_size < whole.hidden_size and text_config(model) is not model.config:
        raise InputError("--hidden-size cannot be cut in a model that also reads images. Give the other sizes.")
    return None if widths == whole else widths


def _head_choices(whole: Widths) -> dict[int, int]:
    """Map each possible number of query heads to the most key-value heads that divide it. No group may grow."""
    return {kv * group: kv for kv in range(1, whole.kv_heads + 1) for group in range(1, whole.group_size + 1)}


def _kv_heads(whole: Widths, heads: int) -> int:
    choices = _head_choices(whole)
    if heads not in choices:
        below, above = max(n for n in choices if n < heads), min(n for n in choices if n > heads)
        raise InputError(
            f"The model's {whole.heads} heads form {whole.kv_heads} groups, and all kept groups must be equally "
            f"large. So --heads cannot be {heads}. Give {below} or {above}."
        )
    return choices[heads]

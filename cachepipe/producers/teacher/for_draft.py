"""What a cache needs for a speculative-decoding draft: the right layers, and the teacher's shape."""

from contextlib import suppress

from cachepipe.cache.format.records import TeacherShape
from cachepipe.config.teacher import CacheSettings
from cachepipe.engines.drafting import require_drafting_engine, teacher_build
from cachepipe.errors import InputError
from cachepipe.models.costs import BlockWeights
from cachepipe.models.introspection import config_setting, position_limit, text_config
from cachepipe.models.loading import ModelSource


def with_draft_states(cache: CacheSettings, source: ModelSource, *, is_begun: bool) -> CacheSettings:
    """Apply the defaults of `for_draft`: store the states of the blocks that its method reads, in 2 bits.

    Refuses a new cache if no engine could serve its draft. A cache that `is_begun` is not checked.
    """
    if not cache.for_draft:
        return cache
    if cache.hidden and not any(layer.isdecimal() for layer in cache.hidden):
        raise InputError("A draft reads the outputs of blocks. Name some in --hidden, or leave it out.")
    if cache.temperature != 1 and not cache.exact:
        raise InputError("A draft learns the teacher's own distribution, so leave --temperature out.")
    dtype = cache.hidden_dtype if "hidden_dtype" in cache.model_fields_set else "int2"
    choose = _eagle_blocks if cache.for_draft == "eagle3" else _spread_blocks
    hidden = cache.hidden or [str(block) for block in choose(text_config(source.meta_model).num_hidden_layers)]
    if not is_begun:
        layers = sorted(int(layer) for layer in hidden if layer.isdecimal())
        cure = "Choose another teacher, or leave --for-draft out to make a cache for students."
        require_drafting_engine(source.name, teacher_build(source), cache.for_draft, layers, cure=cure)
    return cache.model_copy(update={"hidden": hidden, "hidden_dtype": dtype})


def _eagle_blocks(depth: int) -> tuple[int, ...]:
    """Return an early, a middle and a late block (Li et al. 2025, arXiv:2503.01840)."""
    if depth < 4:
        raise InputError(f"The teacher has only {depth} blocks, too few to choose three. Name some with --hidden.")
    return (1, depth // 2 - 1, depth - 4) if depth >= 7 else (0, depth // 2 - 1, depth - 2)


def _spread_blocks(depth: int) -> tuple[int, ...]:
    """Return five blocks that are evenly spaced from 1 to `depth` - 3 (arXiv:2602.06036), if there are as many."""
    return tuple(round(1 + index * (depth - 4) / 4) for index in range(5)) if depth >= 8 else _eagle_blocks(depth)


def teacher_shape(source: ModelSource) -> TeacherShape:
    """Read the sizes from the teacher's config. A size that is missing, or differs between blocks, is None."""
    config = text_config(source.meta_model)
    rope = getattr(config, "rope_parameters", None) or {}
    weights = {}
    with suppress(InputError):  # a teacher whose blocks cannot be found may still have its final states cached
        weights = BlockWeights.of(source.meta_model)._asdict()
    return TeacherShape(
        **weights,
        vocab_size=config_setting(config, "vocab_size"),
        heads=config_setting(config, "num_attention_heads"),
        kv_heads=config_setting(config, "num_key_value_heads"),
        head_dim=config_setting(config, "head_dim"),
        mlp_size=config_setting(config, "intermediate_size"),
        rope_theta=rope.get("full_attention", rope).get("rope_theta") or None,
        positions=max(0, position_limit(source.meta_model)[0] or 0) or None,
    )

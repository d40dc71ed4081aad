"""Find the parts and the limits of a transformers model, whatever its architecture."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cachepipe.config.data import DataSettings
from cachepipe.errors import InputError
from cachepipe.models.loading import Model, ModelSource

log = logging.getLogger(__name__)
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")  # in configs


def text_config(model: Model) -> Any:
    """Return the config of the text decoder. For a text-only model, that is the model's own config."""
    return model.config.get_text_config(decoder=True)


def config_setting(config: Any, *names: str) -> Any:
    """Return the first of the named settings that the config defines for the whole model, or None."""
    values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
    return next((value for value in values if value and (isinstance(value, int) or names == ("layer_types",))), None)


def blocks_name(model: Model) -> str:
    """Return the dotted name of the text decoder's list of blocks, such as `model.layers`.

    The name varies by architecture, so this finds the first `ModuleList` with `num_hidden_layers` items. A vision tower
    may have the same depth, so submodels with a different config class are skipped.
    """
    depth, own = text_config(model).num_hidden_layers, (type(model.config), type(text_config(model)))
    towers = [part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) not in own]
    in_towers = {module for tower in towers if tower is not model.get_decoder() for module in tower.modules()}
    for root in (model.get_decoder(), model):
        for module in root.modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth and module not in in_towers:
                return str(next(name for name, other in model.named_modules() if other is module))
    raise InputError(f"Cannot find the {depth} blocks of this {model.config.model_type} model.")


def blocks(model: Model) -> nn.ModuleList:
    """Return the text decoder's transformer blocks."""
    found: nn.ModuleList = model.get_submodule(blocks_name(model))
    return found


def block_input(args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the hidden states among the arguments of a block, as a forward hook receives them."""
    return args[0] if args else kwargs["hidden_states"]


def block_output(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the hidden states in the output of a block, which is a tuple in some architectures."""
    return output if isinstance(output, Tensor) else output[0]


def lm_head_layer(model: Model) -> nn.Linear:
    """Return the model's output layer, which must be a plain `nn.Linear`."""
    layer = model.get_output_embeddings()
    if not isinstance(layer, nn.Linear):
        raise InputError(
            f"The output layer of this {model.config.model_type} model is not a plain linear layer. "
            "If it is adapted, merge the adapter first, with peft's merge_and_unload."
        )
    return layer


def text_parameters(model: Model) -> set[nn.Parameter]:
    """Return the parameters that are used for text, excluding those of a vision tower."""
    is_text_only = text_config(model) is model.config
    decoder = model if is_text_only else model.get_decoder()
    parts = (decoder, blocks(model), model.get_input_embeddings(), lm_head_layer(model))
    return {parameter for part in parts for parameter in part.parameters()}


def layer_widths(model: Model, hidden_layers: Iterable[str], *, role: str) -> dict[str, int]:
    """Return the width of the hidden states at each named layer. Raises InputError for an unknown layer.

    A name is `embed`, `final` or a block's number. `role` names the model in the error, such as "teacher".
    """
    config, widths = text_config(model), {}
    for layer in hidden_layers:
        if layer not in ("embed", "final") and not (layer.isdecimal() and int(layer) < config.num_hidden_layers):
            raise InputError(
                f"The {role} has no layer {layer}. "
                f"Give embed, final, or a block from 0 to {config.num_hidden_layers - 1}."
            )
        widths[layer] = lm_head_layer(model).in_features if layer == "final" else config.hidden_size
    return widths


def position_limit(model: Model) -> tuple[int | None, bool]:
    """Return `(limit, is_hard)`: the model's context length, and whether a longer document makes the model fail.

    The limit is None if the config gives none. It is hard if the model looks positions up in a table, as GPT-2 does. A
    model that computes them, as Llama does, can run past its limit.
    """
    config = text_config(model)
    if limit := getattr(config, "max_seq_len", None):  # the size of MPT's table of attention biases
        return limit, True
    limit = getattr(config, "max_position_embeddings", None)
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    table_sizes = [table.num_embeddings for table in embeddings if table is not model.get_input_embeddings()]
    table_sizes += [len(buffer) for name, buffer in model.named_buffers() if name.endswith("embed_positions")]
    # Some position tables, such as OPT's, have up to two extra rows.
    return limit, any(limit and limit <= size <= limit + 2 for size in table_sizes)


def linear_layers(model: Model, kinds: tuple[type[nn.Module], ...] = (nn.Linear,)) -> dict[str, Any]:
    """Return the layers of these classes inside the blocks, by their full names in the model.

    Subclasses that do not act as a linear map, such as some MoE routers, are excluded.
    """
    modules = blocks(model).named_modules(prefix=blocks_name(model))
    return {name: module for name, module in modules if isinstance(module, kinds) and _maps_vectors(module)}


def fused_experts(model: Model) -> dict[str, Any]:
    """Return the modules that hold a block's experts as 3-D weights, with transformers' interface for experts."""
    modules = blocks(model).named_modules(prefix=blocks_name(model))
    return {name: module for name, module in modules if hasattr(module, "has_gate") and hasattr(module, "down_proj")}


@torch.no_grad()
def _maps_vectors(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    try:
        output = layer(layer.weight.new_ones(3, layer.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return torch.is_tensor(output) and output.shape == (3, layer.out_features)


def teacher_positions(source: ModelSource | None) -> int | None:
    """Return the teacher's context length, or None if there is no teacher or its config gives no length."""
    return position_limit(source.meta_model)[0] if source else None


def require_positions(limit: tuple[int | None, bool], longest: int, name: str) -> None:
    """Raise InputError if `longest` tokens exceed a hard position limit. `limit` comes from `position_limit`."""
    positions, is_hard = limit
    if positions and is_hard and longest > positions:
        raise InputError(
            f"A document has {longest} tokens, and {name} has only {positions} positions. "
            f"Make the cache with --max-length {positions}."
        )


def fit_length(data: DataSettings, *sources: ModelSource) -> DataSettings:
    """Return `data` with a `max_length` that suits the position limits of all these models.

    The default length is lowered to the smallest limit. A length that the user set is never changed: exceeding a hard
    limit is an error, and exceeding a soft limit gives a warning.
    """
    set_by_user = "max_length" in data.model_fields_set
    for source in sources:
        limit, is_hard = position_limit(source.meta_model)
        if limit is None or data.max_length <= limit:
            continue
        if not set_by_user:
            log.info("%s has %d positions, so --max-length is lowered to that.", source.name, limit)
            data = data.model_copy(update={"max_length": limit})
        elif is_hard:
            raise InputError(
                f"--max-length is {data.max_length}, and {source.name} has only {limit} positions. Lower it."
            )
        else:
            log.warning("--max-length is %d, and %s was made for %d tokens.", data.max_length, source.name, limit)
    return data

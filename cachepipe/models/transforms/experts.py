"""Remove routed experts from a mixture of experts, with their rows of the routers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cachepipe.errors import InputError
from cachepipe.models.hub_kernels import no_new_kernels
from cachepipe.models.introspection import EXPERT_COUNT_KEYS, blocks_name, config_setting, fused_experts, text_config
from cachepipe.models.loading import Model
from cachepipe.models.transforms.surgery import rebuild

_CHOSEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class Routing:
    """How a model routes. Some routers first choose among equal groups of consecutive experts."""

    experts: int
    per_token: int
    groups: int
    groups_per_token: int

    @classmethod
    def of(cls, model: Model) -> "Routing | None":
        """Return None unless the model has fused experts, the same number in every block that has any."""
        config, counts = text_config(model), {len(layer.down_proj) for layer in fused_experts(model).values()}
        if counts != {config_setting(config, *EXPERT_COUNT_KEYS)}:
            return None
        groups = config_setting(config, "n_group", "num_expert_group", "num_expert_groups") or 1
        per_token = config_setting(config, *_CHOSEN_KEYS) or 1
        return cls(counts.pop(), per_token, groups, config_setting(config, "topk_group") or groups)

    @property
    def fewest(self) -> int:
        """The fewest experts with which the routers work. A group's score is the sum of its best two."""
        return self.groups * max(-(-self.per_token // self.groups_per_token), 2)


def block_experts(model: Model) -> dict[int, Any]:
    """Map the index of each block that has fused experts to those."""
    prefix = blocks_name(model)
    return {_block_index(name, prefix): layer for name, layer in fused_experts(model).items()}


def _block_index(name: str, prefix: str) -> int:
    """Return the block of a module or tensor. `prefix` is the model's `blocks_name`."""
    return int(name.removeprefix(f"{prefix}.").partition(".")[0])


def with_expert_count(config: Any, count: int) -> Any:
    """Return the config of a model that has this many experts in each block."""
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    for key in EXPERT_COUNT_KEYS:
        if config_setting(text, key):
            setattr(text, key, count)
    return config


def expert_dimensions(model: Model, count: int) -> dict[str, int]:
    """Map each tensor that has an entry for every expert, such as a router's weight or bias, to that dimension.

    They are found by comparing shapes with a model that has `count` experts, so no family needs a rule. Raises
    InputError if the shapes differ in any other way, or if a table of integers assigns tokens to experts.
    """
    routing = Routing.of(model)
    assert routing
    with torch.device("meta"), no_new_kernels(model):
        smaller = type(model)(with_expert_count(model.config, count)).state_dict()
    weights, dimensions = model.state_dict(), {}
    owners = tuple(name.rpartition(".")[0] + "." for name in fused_experts(model))
    is_plain = smaller.keys() == weights.keys() and len(owners) == len(block_experts(model))
    for name, weight in weights.items() if is_plain else ():
        sizes = list(zip(weight.shape, smaller[name].shape, strict=True))
        if changed := [dimension for dimension, (old, new) in enumerate(sizes) if old != new]:
            dimensions[name] = changed[0]
            is_plain &= [sizes[each] for each in changed] == [(routing.experts, count)] and name.startswith(owners)
        is_plain &= weight.is_floating_point() or not name.startswith(owners)
    if not is_plain:
        raise InputError(f"The routers of a {model.config.model_type} model cannot lose experts. Leave out --experts.")
    return dimensions


def keep_experts(model: Model, kept: Sequence[Sequence[int]], *, routers_only: bool = False) -> Model:
    """Return a model with only these experts of each block. It shares all other weights with `model`.

    It computes what `model` does if the routers give the other experts a logit of minus infinity. With
    `routers_only`, no expert is copied: the blocks keep `model`'s, and the caller maps the routers' choices to them.
    """
    count, weights = max(map(len, kept)), dict[str, Tensor](model.state_dict())
    if not count:
        raise InputError("None of the blocks that stay has experts. Raise --layers, or leave out --experts.")
    shared, prefix = fused_experts(model) if routers_only else {}, blocks_name(model)
    for name, dimension in expert_dimensions(model, count).items():
        block = _block_index(name, prefix)
        if name.rpartition(".")[0] in shared:
            weights[name] = weights[name].narrow(dimension, 0, count)  # only a placeholder
        else:
            weights[name] = weights[name].index_select(dimension, torch.tensor(kept[block]).to(weights[name].device))
    pruned = rebuild(model, with_expert_count(model.config, count), weights)
    for name, layer in shared.items():
        pruned.set_submodule(name, layer)
    return pruned

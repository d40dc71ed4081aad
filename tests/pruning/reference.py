"""A whole model with some parts masked, made without any of cachepipe."""

import copy

import torch

IDS = torch.arange(5, 45)[None]


def block_list(model):
    depth = model.config.get_text_config().num_hidden_layers
    lists = (each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
    return next(each for each in lists if len(each) == depth)


def mask(size, kept):
    return torch.zeros(size).index_fill_(0, torch.tensor(kept), 1)


@torch.no_grad()
def masked(model, layers, parts=None):
    """Other blocks pass their input on. Other neurons and heads write nothing, and nothing writes to other channels."""
    model = copy.deepcopy(model)
    config = model.config.get_text_config()
    for index, block in enumerate(block_list(model)):
        if index not in layers:
            block.register_forward_hook(lambda _, args, out: args[0] if torch.is_tensor(out) else (args[0], *out[1:]))
        elif parts:
            place, attention, mlp = layers.index(index), block.self_attn, block.mlp
            heads = mask(config.num_attention_heads, parts.heads[place])
            attention.o_proj.weight *= heads.repeat_interleave(attention.head_dim)
            mlp.down_proj.weight *= mask(config.intermediate_size, parts.neurons[place])
    if parts:
        channels = mask(config.hidden_size, parts.channels)
        writers = [module for name, module in model.named_modules() if name.endswith(("o_proj", "down_proj"))]
        for module in (model.get_input_embeddings(), *writers):
            module.register_forward_hook(lambda _, __, out: out * channels)
    return model


@torch.no_grad()
def assert_same_logits(found, expected):
    torch.testing.assert_close(found(input_ids=IDS).logits, expected(input_ids=IDS).logits, rtol=1e-4, atol=2e-4)

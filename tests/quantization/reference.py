"""Quantised layers from the libraries' own functions, with plain straight-through gradients. None of cachepipe."""

import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp, generate_gparam
from torchao.quantization import IntxUnpackedToInt8Tensor

PRESETS = {"fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4", "mxfp4": "MXFP4"}
SCHEMES = ["int4", "int8", *PRESETS]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
MOE = {
    "qwen3_moe": SIZES | {"moe_intermediate_size": 32},
    "mixtral": SIZES | {"num_key_value_heads": 2, "num_local_experts": 4},
    "granitemoe": SIZES | {"num_key_value_heads": 2, "num_local_experts": 4},
    "gpt_oss": SIZES | {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}


def preset(name):
    return preset_name_to_scheme(PRESETS[name], ["Linear"])


def global_scale(*tensors):
    every = torch.cat([each.detach().flatten() for each in tensors])
    return generate_gparam(every.min(), every.max())


def weight_scales(name, weight, divisor):
    arguments = preset(name).weights
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    return calculate_qparams(groups.amin(2), groups.amax(2), arguments, divisor)[0]


def rounded_weight(name, weight, fused=()):
    weight = weight.detach()
    if name not in PRESETS:
        block = (1, 32 if name == "int4" else weight.shape[1])
        return IntxUnpackedToInt8Tensor.from_hp(weight, block, getattr(torch, name)).dequantize()
    divisor = global_scale(weight, *fused) if name == "nvfp4" else None
    scales = weight_scales(name, weight, divisor)
    return fake_quantize(weight, scales, None, preset(name).weights, global_scale=divisor)


def rounded_inputs(name, inputs, divisor=None):
    if name not in PRESETS:
        return inputs.detach()
    arguments, batch = preset(name).input_activations, inputs.detach().reshape(1, -1, inputs.shape[-1])
    scales, _ = compute_dynamic_scales_and_zp(batch, arguments, None, divisor)
    return fake_quantize(batch, scales, None, arguments, global_scale=divisor).view(inputs.shape)


def linear(name, inputs, weight, divisor=None, fused=()):
    inputs = rounded_inputs(name, inputs, divisor) + (inputs - inputs.detach())
    return inputs @ (rounded_weight(name, weight, fused) + (weight - weight.detach())).T


def experts(name, layer, states, indices, gates, divisors):
    """One token and one expert at a time."""
    rows = []
    for state, chosen, weights in zip(states, indices, gates, strict=True):
        outputs = []
        for expert in chosen:
            gate, up = linear(name, state[None], layer.gate_up_proj[expert], divisors[0]).chunk(2, 1)
            outputs.append(linear(name, torch.nn.functional.silu(gate) * up, layer.down_proj[expert], divisors[1]))
        rows.append(weights @ torch.cat(outputs))
    return torch.stack(rows)

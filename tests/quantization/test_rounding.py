"""Rounding, packing and the rounded layers, against the libraries."""

from typing import get_args

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationScheme

from benchmarks.architectures import tiny_model
from cachepipe.config.models import StudentSettings
from cachepipe.config.schemes import SCHEMES, SchemeName
from cachepipe.errors import InputError
from cachepipe.models.quantization.choosing import choose_schemes
from cachepipe.models.quantization.layers import add_rounding_, calibrating, rounded_once, weight_codes
from cachepipe.models.quantization.rounding import pack, quantize, unpack
from cachepipe.models.quantization.saving import group_config
from tests import tiny
from tests.quantization import reference

IDS = torch.arange(40, 60)[None]


def awkward(seed):
    """A matrix with rows of very different sizes, outliers, zeros, and values that lie halfway between two codes."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(24, 96, generator=generator) * 10 ** (8 * torch.rand(24, 1, generator=generator) - 6)
    values[3, :32], values[4], values[5, 7] = 0, 0, 1000 * values[5, 7]
    for row, largest in ((6, 6.0), (7, 448.0), (8, 7.5), (9, 7.0)):
        values[row] = torch.randint(-24, 25, (96,), generator=generator) / 4
        values[row, ::16] = largest
    return values.bfloat16().float() if seed % 2 else values


def test_the_setting_offers_every_scheme_of_the_table():
    assert list(get_args(SchemeName)) == list(SCHEMES) == reference.SCHEMES


@pytest.mark.parametrize("name", reference.SCHEMES)
def test_weights_are_rounded_and_packed_bit_for_bit_as_by_the_libraries(name):
    scheme = SCHEMES[name]
    for seed in range(20):
        codes = weight_codes(weight := awkward(seed), scheme)
        assert torch.equal(codes.dequantized(), reference.rounded_weight(name, weight))
        packed = pack(codes, scheme)
        assert torch.equal(unpack(packed, scheme).dequantized(), codes.dequantized())
        if name in reference.PRESETS:
            divisor = reference.global_scale(weight) if name == "nvfp4" else None
            state = {"weight": weight, "weight_scale": reference.weight_scales(name, weight, divisor)}
            state |= {} if divisor is None else {"weight_global_scale": divisor}
            compressor = BaseCompressor.get_value_from_registry(scheme.packed_format)
            expected = compressor.compress(state, reference.preset(name))
            assert packed.keys() == expected.keys()
            for key, tensor in expected.items():
                assert packed[key].dtype == tensor.dtype
                assert torch.equal(packed[key].view(torch.uint8), tensor.view(torch.uint8)), key
        else:
            assert torch.equal(packed["weight_packed"], pack_to_int32(codes.values.to(torch.int8), scheme.bits))


def test_a_row_that_does_not_fill_its_last_word_is_packed_whole():
    codes = weight_codes(awkward(0)[:, :13], SCHEMES["int8"])
    packed = pack(codes, SCHEMES["int8"])
    assert torch.equal(packed["weight_packed"], pack_to_int32(codes.values.to(torch.int8), 8))
    assert torch.equal(unpack(packed, SCHEMES["int8"]).values, codes.values)


@pytest.mark.parametrize("name", reference.PRESETS)
def test_activations_are_rounded_bit_for_bit_as_by_compressed_tensors(name):
    for seed in range(20):
        inputs = awkward(seed)
        divisor = reference.global_scale(inputs) * 4 ** (seed % 3) if name == "nvfp4" else None  # some are clipped
        found = quantize(inputs, SCHEMES[name], divisor).dequantized()
        assert torch.equal(found, reference.rounded_inputs(name, inputs, divisor))


@pytest.mark.parametrize("name", reference.PRESETS)
def test_the_config_describes_the_librarys_preset(name):
    own, preset = QuantizationScheme(targets=["Linear"], **group_config(SCHEMES[name])), reference.preset(name)
    for part in ("weights", "input_activations"):
        dumps = [getattr(each, part).model_dump(exclude={"observer", "zp_dtype"}) for each in (own, preset)]
        assert dumps[0] == dumps[1]


def quantized(kind, **settings):
    model = tiny.model(kind, **reference.MOE.get(kind, reference.SIZES))
    add_rounding_(model, choose_schemes(model, StudentSettings(**settings)))
    with torch.no_grad(), calibrating(model, torch.device("cpu")):
        model(IDS)
    return model


def assert_same_outputs_and_gradients(found, expected, leaves):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    direction = torch.randn_like(found)
    own, theirs = (torch.autograd.grad((each * direction).sum(), leaves) for each in (found, expected))
    torch.testing.assert_close(own, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", reference.SCHEMES)
def test_layers_and_their_gradients_equal_the_reference(name):
    block = quantized("qwen3_moe", quantize=name).model.layers[0]
    attention, experts, states = block.self_attn, block.mlp.experts, torch.randn(6, 64, requires_grad=True)
    key, fused = attention.k_proj, [attention.q_proj.weight, attention.v_proj.weight]
    expected = reference.linear(name, states, key.weight, key.weight_rounding.input_scale, fused)
    assert_same_outputs_and_gradients(key(states), expected, [states, key.weight])

    indices, gates = torch.rand(6, 4).topk(2).indices, torch.rand(6, 2, requires_grad=True)
    divisors = [experts.gate_up_proj_rounding.input_scale, experts.down_proj_rounding.input_scale]
    expected = reference.experts(name, experts, states, indices, gates, divisors)
    assert_same_outputs_and_gradients(experts(states, indices, gates), expected, [states, gates, *experts.parameters()])


def test_calibration_takes_each_layers_largest_input_with_rounded_weights():
    model, plain, largest = quantized("llama", quantize="nvfp4"), tiny.model(**reference.SIZES), {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_rounding"):
            own = plain.get_submodule(name)
            own.weight.data = layer.weight_rounding.rounded_weight(layer.weight)
            own.register_forward_pre_hook(lambda _, args, name=name: largest.update({name: args[0]}))
    plain(IDS)
    assert len(largest) == 14
    for name, inputs in largest.items():
        assert torch.equal(model.get_submodule(name).weight_rounding.input_scale, reference.global_scale(inputs))


@torch.no_grad()
def test_rounded_weights_are_kept_only_within_the_block():
    model = quantized("qwen3_moe", quantize="mxfp4")
    before = model(IDS).logits
    with rounded_once(model):
        assert all(torch.equal(model(IDS).logits, before) for _ in range(2))
    model.model.layers[0].mlp.experts.down_proj.mul_(2)
    assert not torch.equal(model(IDS).logits, before)


def test_routers_stay_in_floats_and_patterns_raise_the_precision():
    model = tiny.model(
        "qwen2_moe",
        **reference.MOE["qwen3_moe"],
        num_experts=4,
        num_key_value_heads=2,
        shared_expert_intermediate_size=32,
    )
    settings = StudentSettings(quantize="nvfp4", keep_fp8="self_attn", keep_float="layers.0,o_proj")
    chosen = {name.removeprefix("model.layers."): each.name for name, each in choose_schemes(model, settings).items()}
    shared = [f"1.mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")]
    expected = dict.fromkeys(["1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj", *shared], "nvfp4")
    assert chosen == expected | {f"1.self_attn.{part}_proj.weight": "fp8" for part in "qkv"}


@pytest.mark.parametrize(
    ("kind", "name", "left_out"),
    [
        ("deepseek_v3", "nvfp4", {"kv_b_proj"}),
        ("deepseek_v3", "int8", set()),
        ("jamba", "fp8", {"in_proj", "x_proj", "dt_proj", "out_proj"}),
        ("jamba", "int8", {"dt_proj"}),
    ],
)
def test_layers_that_would_not_be_served_as_trained_stay_in_floats(kind, name, left_out):
    model = tiny_model(kind)
    linear = {f"{key}.weight" for key, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    floats = linear - choose_schemes(model, StudentSettings(quantize=name)).keys()
    assert {key.split(".")[-2] for key in floats} == {"lm_head", *left_out}


def test_experts_that_cannot_be_quantised_are_refused_beside_floats():
    with pytest.raises(InputError, match="--quantize int4 or int8"):
        choose_schemes(tiny_model("llama4_text"), StudentSettings(quantize="fp8"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_float": "k_proj"}, "need the same precision"),
        ({"keep_fp8": "experts.down_proj"}, "need the same precision"),
        ({"keep_float": "lm_head"}, "never quantised"),
        ({"keep_fp8": "attn_q"}, "matches no parameter"),
        ({"keep_float": "layers"}, "nothing to quantise"),
        ({"quantize": "mxfp4"}, "32, must divide the 16 inputs"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        choose_schemes(tiny.model("qwen3_moe"), StudentSettings(**{"quantize": "nvfp4"} | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_only": True},
        {"keep_float": "mlp"},
        {"quantize": "int4", "keep_fp8": "mlp"},
        {"quantize": "fp8", "keep_fp8": "mlp"},
        {"quantize": "nvfp4", "group_size": 64},
        {"quantize": "nvfp4", "random_init": True},
    ],
)
def test_settings_without_an_effect_are_refused(settings):
    with pytest.raises(ValueError, match=r"no effect|random weights"):
        StudentSettings(**settings)

"""Runs in vLLM's environment: `vllm_layers.py INPUT_IDS MODEL...` runs quantised models, and prints one line of JSON.

For each model it gives the error, or None after saving each quantised layer's inputs and output as `layers.pt` beside
the model's folder.

FP8 linear layers run as shipped, and NVFP4 ones through vLLM's emulation kernel. vLLM has no kernel for quantised
experts on a CPU, so `PlainExperts` multiplies for it. Choosing the scheme, and loading and placing each expert's codes
and scales, are still vLLM's work, and so is rounding the activations.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from vllm import SamplingParams
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.platforms import PlatformEnum
from vllm_forks import in_fork, small_engine

SEEN = {}


class PlainExperts:
    supports_eplb = is_monolithic = False

    def process_weights_after_loading(self, layer):
        self.by_token = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)

    def get_fused_moe_quant_config(self, layer):
        return None

    def multiply(self, layer, name, expert, inputs):
        """As vLLM's kernels do, take the first of two global scales for weights, and the widest range for inputs."""
        scales = getattr(layer, f"{name}_weight_scale")[expert]
        if not hasattr(layer, "w2_weight_packed"):
            codes, input_scales = self.by_token.forward_native(inputs)
            return (codes.float() * input_scales) @ (getattr(layer, f"{name}_weight")[expert].float() * scales).T
        divisor = getattr(layer, f"{name}_weight_global_scale")[expert].flatten()[0]
        packed, input_divisor = getattr(layer, f"{name}_weight_packed"), getattr(layer, f"{name}_input_global_scale")
        return emulation.run_nvfp4_emulations(inputs, input_divisor.min(), packed[expert], scales, 1 / divisor, False)

    def apply(self, layer, x, topk_weights, topk_ids, **_):
        output = torch.zeros_like(x)
        for expert in topk_ids.unique().tolist():
            rows, slots = torch.where(topk_ids == expert)
            gate, up = self.multiply(layer, "w13", expert, x[rows]).chunk(2, 1)
            own = self.multiply(layer, "w2", expert, torch.nn.functional.silu(gate) * up)
            output[rows] += topk_weights[rows, slots, None] * own
        SEEN[layer.layer_name] = (x.clone(), topk_ids.long(), topk_weights.clone()), output.clone()
        return output


def replace_kernels(module, method, selector):
    setattr(module, selector, lambda **_: (None, None))
    setattr(module, method, type(method, (PlainExperts, getattr(module, method)), {}))


linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
replace_kernels(nvfp4_experts, "CompressedTensorsW4A4Nvfp4MoEMethod", "select_nvfp4_moe_backend")
replace_kernels(fp8_experts, "CompressedTensorsW8A8Fp8MoEMethod", "select_fp8_moe_backend")


def watch(model):
    def keep(name, _, inputs, outputs):
        SEEN[name] = (inputs[0].clone(),), (outputs[0] if isinstance(outputs, tuple) else outputs).clone()

    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and not name.endswith(".gate"):
            layer.register_forward_hook(partial(keep, name))


def record(model):
    engine = small_engine(model, max_num_seqs=1)
    engine.apply_model(watch)
    engine.generate({"prompt_token_ids": json.loads(sys.argv[1])}, SamplingParams(max_tokens=1, detokenize=False))
    torch.save(SEEN, Path(model).with_name("layers.pt"))


print(json.dumps({model: in_fork(record, model) for model in sys.argv[2:]}))

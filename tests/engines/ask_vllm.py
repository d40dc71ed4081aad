"""Runs in vLLM's environment: `ask_vllm.py MODEL REQUEST` prints one line of JSON.

With `chats`, it gives each reply and why it ended. With `input_ids`, it gives the distribution after each token but
the last.
"""

import json
import sys

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum


class PlainProduct(linear.MPLinearKernel):
    """Multiplies with packed weights in plain torch. vLLM's own kernels for that need a GPU or AVX-512.

    Reading the config, and loading, fusing and unpacking the codes and the scales, are still vLLM's work.
    """

    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return not config.zero_points, None

    def process_weights_after_loading(self, layer):
        kind, scales = self.config.weight_type, getattr(layer, self.w_s_name).data
        codes = unpack_quantized_values_into_int32(getattr(layer, self.w_q_name).data, kind, 1) - kind.bias
        self.weight = codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, self.weight, bias)


linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [PlainProduct]

request, answer = json.loads(sys.argv[2]), {}
options = {"max_model_len": 256, "kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.2}
options |= request.get("options", {})
engine = LLM(sys.argv[1], dtype=request.get("dtype", "float32"), enforce_eager=True, max_logprobs=-1, **options)
if "chats" in request:
    outputs = engine.chat(request["chats"], SamplingParams(temperature=0, max_tokens=request["max_tokens"]))
    answer["replies"] = [[list(each.outputs[0].token_ids), each.outputs[0].finish_reason] for each in outputs]
if "input_ids" in request:
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (output,) = engine.generate({"prompt_token_ids": request["input_ids"]}, sampling)
    answer["logprobs"] = [[row[id_].logprob for id_ in range(len(row))] for row in output.prompt_logprobs[1:]]
print(json.dumps(answer))

"""Write a Llama, Qwen2 or Qwen3 model as GGUF, for llama.cpp, and run the model on the file's tensors to check it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFReader, GGUFWriter, LlamaFileType
from numpy.typing import NDArray
from torch import Tensor, nn

from cachepipe.core.lineage import Lineage
from cachepipe.errors import InputError
from cachepipe.exports.gguf_vocabulary import CONVERTER, add_vocabulary
from cachepipe.models.comparing import plain_logits
from cachepipe.models.loading import Model
from cachepipe.models.quantization.rounding import Codes
from cachepipe.models.transforms.portability import engine_fault, has_unusual_qwen2_heads
from cachepipe.runtime.logs import progress

BLOCK = 32  # the weights that share a scale in Q4_0 and Q8_0
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_TYPES = {
    "fp32": (TensorType.F32, LlamaFileType.ALL_F32),
    "fp16": (TensorType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (TensorType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (TensorType.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
_QUANTIZED = (TensorType.Q8_0, TensorType.Q4_0)
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def require_architecture(model: Model) -> None:
    """Refuse a model that llama.cpp would run incorrectly from the metadata that `write_gguf` can write."""
    config, kind = model.config, model.config.model_type
    if kind not in _ARCHITECTURES:
        if fault := engine_fault(config):  # llama.cpp's converter would accept it without a warning
            raise InputError(
                f"llama.cpp would not run this model correctly, whatever wrote the GGUF: {fault}. Give --format hf for "
                "transformers, or cut the student with `cachepipe prune`, which makes models that llama.cpp runs."
            )
        raise InputError(f"cachepipe writes GGUF for Llama, Qwen2 and Qwen3, and this is a {kind} model. {CONVERTER}")
    if not type(model).__module__.startswith("transformers.") or config.to_dict().get("per_layer_config"):
        raise InputError(
            f"This {kind} model has custom code or per-block settings, and llama.cpp would run it as a "
            f"plain {kind}. Give --format hf."
        )
    rope = config.rope_parameters
    known_rope = rope["rope_type"] in ("default", "linear") or (rope["rope_type"], kind) == ("llama3", "llama")
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "sliding windows": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        "biases in its attention": kind == "qwen3" and config.attention_bias,
        f"{rope['rope_type']} rotary embeddings with these settings": rope.get("partial_rotary_factor", 1) != 1
        or not (known_rope or (rope["rope_type"] == "yarn" and set(rope) <= _YARN_KEYS)),
    }
    if found := [what for what, applies in unsupported.items() if applies]:
        raise InputError(f"cachepipe cannot write GGUF for a {kind} model with {found[0]}. {CONVERTER}")


def write_gguf(
    model: Model,
    tokenizer: Any,
    stop_ids: Sequence[int],
    dtype: str,
    path: Path,
    *,
    name: str,
    lineage: Lineage | None = None,
) -> None:
    """Write the model one tensor at a time. The weights of a QAT student keep the codes that it trained."""
    config = model.config
    writer = GGUFWriter(path, _architecture(config))
    writer.add_name(name)
    if lineage and lineage.hub_base:
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, lineage.hub_base)
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{lineage.hub_base}")
    writer.add_file_type(_TYPES[dtype][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_hyperparameters(writer, model)
    add_vocabulary(writer, tokenizer, config.vocab_size, stop_ids)

    names, is_qat = _tensor_names(model), any(Codes.of(weight) for weight in model.parameters())
    tensors = {names[key]: weight for key, weight in model.named_parameters()}  # a tied lm_head is not among them
    if config.rope_parameters["rope_type"] == "llama3":  # llama.cpp divides each frequency by a factor
        frequencies = model.model.rotary_emb.inv_freq
        unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        tensors["rope_freqs.weight"] = unscaled / frequencies
    types = {key: _tensor_type(key, weight, _TYPES[dtype][0], is_qat=is_qat) for key, weight in tensors.items()}
    for key, weight in tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[types[key]]
        size = weight.numel() // block * block_bytes
        writer.add_tensor_info(key, weight.shape, np.dtype(np.float32), size, raw_dtype=types[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("export", total=len(tensors), unit="tensor") as bar:
            for key, weight in tensors.items():
                writer.write_tensor_data(_encode(weight, types[key])[_row_order(key, len(weight), config)])
                bar.update()
    finally:
        writer.close()


def logits_from_file(model: Model, path: Path, input_ids: Tensor) -> Tensor:
    """Run `model` with the weights in the GGUF file. Each tensor is decoded only while its layer runs."""
    stored, names = {tensor.name: tensor for tensor in GGUFReader(path).tensors}, _tensor_names(model)
    kept: dict[str, nn.Parameter] = {}

    def swap_in(prefix: str, module: nn.Module, _: object) -> None:
        for key, own in list(module.named_parameters(recurse=False)):
            name = names[f"{prefix}.{key}"]
            tensor = stored[name if name in stored or name != "output.weight" else "token_embd.weight"]
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            kept[key] = own
            in_our_order = values[_row_order(name, len(values), model.config).argsort()]
            setattr(module, key, nn.Parameter(torch.from_numpy(in_our_order), requires_grad=False))

    def swap_out(module: nn.Module, *_: object) -> None:
        while kept:
            setattr(module, *kept.popitem())

    with ExitStack() as hooks:
        for prefix, module in model.named_modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(partial(swap_in, prefix)))
                hooks.enter_context(module.register_forward_hook(swap_out))
        return plain_logits(model, input_ids)


def _architecture(config: Any) -> str:
    """Return the file's architecture. In llama.cpp, Llama computes the same as Qwen2 but allows any head width."""
    return "llama" if has_unusual_qwen2_heads(config) else str(config.model_type)


def _add_hyperparameters(writer: GGUFWriter, model: Model) -> None:
    config, head_dim = model.config, model.model.layers[0].self_attn.head_dim
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _tensor_names(model: Model) -> dict[str, str]:
    """Map the names of the model's parameters to GGUF's."""
    table = gguf.get_tensor_name_map(_ARCHITECTURES[_architecture(model.config)], model.config.num_hidden_layers)
    keys = (key for key, _ in model.named_parameters(remove_duplicate=False))
    return {key: str(table.get_name(key, try_suffixes=(".weight", ".bias"))) for key in keys}


def _tensor_type(name: str, weight: Tensor, wanted: TensorType, *, is_qat: bool) -> TensorType:
    """Choose one tensor's type. Norms and biases stay in fp32, and what QAT did not quantise stays in floats."""
    if weight.ndim == 1:
        return TensorType.F32
    if wanted in _QUANTIZED and (weight.shape[1] % BLOCK or (is_qat and not Codes.of(weight))):
        return TensorType.F16
    is_vocabulary = name in ("token_embd.weight", "output.weight")  # these lose the most at 4 bits
    return TensorType.Q8_0 if wanted == TensorType.Q4_0 and is_vocabulary else wanted


def _row_order(name: str, rows: int, config: Any) -> NDArray[np.int64]:
    """For each row of a tensor in the file, return the index of that row in transformers' weight.

    transformers rotates channel i of a head with channel i + d/2. llama.cpp's Llama rotates neighbours, so there the
    rows of the queries and the keys are interleaved.
    """
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name.split(".")[-2])
    order = np.arange(rows)
    return order.reshape(heads, 2, -1).swapaxes(1, 2).flatten() if heads and _architecture(config) == "llama" else order


def _encode(weight: Tensor, tensor_type: TensorType) -> NDArray[Any]:
    """Encode a tensor, with one row of the result for each of its rows."""
    codes = Codes.of(weight)
    if codes and tensor_type in _QUANTIZED:
        return pack_codes(codes, tensor_type)
    return gguf.quantize((codes.dequantized() if codes else weight.detach().float()).numpy(), tensor_type)


def pack_codes(codes: Codes, tensor_type: TensorType) -> NDArray[np.uint8]:
    """Lay trained codes out as GGUF's blocks. The usual quantiser would choose new scales, and so add new error.

    A block is an fp16 scale and 32 codes. Q8_0 gives each code a byte. Q4_0 adds 8 to each, and puts code i in the low
    half of byte i and code i + 16 in its high half.
    """
    rows = len(codes.values)
    blocks = codes.values.numpy().reshape(rows, -1, BLOCK)
    if tensor_type == TensorType.Q4_0:
        unsigned = (blocks + 8).astype(np.uint8)
        blocks = unsigned[..., : BLOCK // 2] | unsigned[..., BLOCK // 2 :] << 4
    scales = codes.scale_of_every(BLOCK).half().numpy()[..., None]
    return np.concatenate([scales.view(np.uint8), blocks.view(np.uint8)], axis=2).reshape(rows, -1)

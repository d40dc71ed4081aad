"""The configs of large published models, as far as they decide sizes. Dry runs need no more of them."""

from transformers import AutoConfig

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 40_960}
_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
SHAPES = {
    "Qwen3-0.6B": ((1024, 3072, 28, 16, 8), _QWEN | {"tie_word_embeddings": True}),
    "Qwen3-1.7B": ((2048, 6144, 28, 16, 8), _QWEN | {"tie_word_embeddings": True}),
    "Qwen3-4B": ((2560, 9728, 36, 32, 8), _QWEN | {"tie_word_embeddings": True}),
    "Qwen3-8B": ((4096, 12288, 36, 32, 8), _QWEN),
    "Qwen3-32B": ((5120, 25600, 64, 64, 8), _QWEN),
    "Qwen3-235B": ((4096, 12288, 94, 64, 4), _QWEN | _EXPERTS),
    "Llama-3.1-8B": ((4096, 14336, 32, 32, 8), _LLAMA),
    "Llama-3.3-70B": ((8192, 28672, 80, 64, 8), _LLAMA),
}


def config(name, **changes):
    sizes, others = SHAPES[name]
    return AutoConfig.for_model(**dict(zip(_KEYS, sizes, strict=True)) | others | changes)


def save_config(name, parent, **changes):
    """Write the config alone, and return its folder."""
    config(name, **changes).save_pretrained(parent / name)
    return parent / name

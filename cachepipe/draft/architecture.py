"""The sizes that all drafts have, and their part of the `config.json` that engines read."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator
from torch import Tensor

from cachepipe.cache.format.records import TeacherShape, VocabSize, Width
from cachepipe.config.models import MAX_DRAFT_DEPTH, DraftMethod

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
FULL, SLIDING = "full_attention", "sliding_attention"
_UNKNOWN_POSITIONS = 2**17  # an engine serves no longer text than the draft's config allows
_ORIGINAL_POSITIONS = "original_max_position_embeddings"
_YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate")
# The parameters that vLLM reads for each kind of RoPE. The other kinds depend on the length of the text.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL_POSITIONS, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL_POSITIONS, *_YARN_OPTIONS),
}
# Variants of the methods, by a word in the name of their class. Some have the same tensors, and compute otherwise.
_VARIANTS = {
    "dflash2": "the convolutions of DFlash 2",
    "xpress": "the refiner of XPress",
    "peagle": "the parallel drafting of P-EAGLE",
    "gemma": "Gemma's blocks",
    "ministral": "Ministral's blocks",
    "deepseek": "DeepSeek's blocks",
}


class Architecture(BaseModel):
    """The base of each method's sizes. Most fields have the names of a Llama config."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    method: ClassVar[DraftMethod]
    title: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]]  # of the settings of `[draft]` that depend on the method; it takes no others
    optimizer: ClassVar[str] = "adamw"
    # The settings of `[draft]` that an existing draft has fixed, and the field that holds each.
    sized_by: ClassVar[Mapping[str, str]] = {"vocab_size": "draft_vocab_size", "mlp_size": "intermediate_size"}

    layers: tuple[Annotated[int, Field(ge=-1)], ...] = Field(min_length=1)  # the teacher's blocks, in rising order
    depth: int = Field(ge=1, le=MAX_DRAFT_DEPTH)  # how many tokens it was trained to propose
    hidden_size: Width
    intermediate_size: Width
    num_attention_heads: Width
    num_key_value_heads: Width
    head_dim: Width = Field(multiple_of=2)
    vocab_size: VocabSize  # the teacher's, with any padding
    draft_vocab_size: VocabSize
    max_position_embeddings: int = Field(ge=1)
    rope_theta: float = Field(gt=0)
    rope_scaling: dict[str, JsonValue] | None = None  # `rope_type` and its parameters, unless that is "default"
    rms_norm_eps: float = Field(default=1e-6, gt=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.draft_vocab_size > self.vocab_size:
            raise ValueError("its heads or its vocabularies do not fit together")
        if len(set(self.layers)) < len(self.layers):
            raise ValueError("it names a block of the teacher twice")
        return self

    @classmethod
    def for_teacher(cls, teacher: TeacherShape, layers: list[int], *, width: int, vocab_size: int, **own: Any) -> Self:
        """Take the sizes of the teacher's blocks, so that the draft splits over the same GPUs. `own` overrides them.

        Those that the cache does not know, or that a Llama config could not hold, follow from the width.
        """
        heads, head_dim = teacher.heads or 0, teacher.head_dim or width // (teacher.heads or 1)
        kv_heads = teacher.kv_heads or heads
        if not heads or width % heads or heads % kv_heads or head_dim % 2:
            head_dim = next((size for size in (128, 64, 32) if width % size == 0), 64)
            heads = kv_heads = width // head_dim if width % head_dim == 0 else 1
        sizes = {
            "layers": layers,
            "depth": cls.defaults["depth"],
            "hidden_size": width,
            "intermediate_size": teacher.mlp_size or 3 * width,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "vocab_size": max(vocab_size, teacher.vocab_size or 0),
            "max_position_embeddings": teacher.positions or _UNKNOWN_POSITIONS,
            "rope_theta": teacher.rope_theta or 10000.0,
        }
        return cls.model_validate(sizes | own)

    @classmethod
    def from_config(cls, config: dict[str, Any], default_layers: list[int]) -> Self:
        """Read a draft's `config.json` as vLLM does. Raises ValueError if it has a feature that this class lacks."""
        config = flattened(config)
        rope = _rope_of(config)
        kind = rope["rope_type"]
        unsupported = {
            **{variant: word in class_names(config) for word, variant in _VARIANTS.items()},
            f"{kind} RoPE": kind not in _ROPE_PARAMETERS,
            "RoPE that differs between blocks": FULL in rope or SLIDING in rope,
            "Fourier position embeddings": bool(rope.get("use_fope")),
            "dual chunk attention": "dual_chunk_attention_config" in config,
            "no hidden states as its input": not config.get("use_aux_hidden_state", True),
            "another width than its teacher's": config.get("target_hidden_size") not in (None, config["hidden_size"]),
            "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
            "RoPE on only some channels": float(rope.get("partial_rotary_factor", 1)) != 1 or "rope_dim" in rope,
            "scaled logits": float(config.get("logit_scale", 1)) != 1,
            "quantised weights": "quantization_config" in config,
            **cls._unsupported(config),
        }
        if found := [name for name, is_used in unsupported.items() if is_used]:
            raise ValueError(f"it has {' and '.join(found)}, which cachepipe's drafts do not")
        defaults = {
            "num_key_value_heads": config["num_attention_heads"],
            "head_dim": config["hidden_size"] // config["num_attention_heads"],
            "draft_vocab_size": config["vocab_size"],
            "max_position_embeddings": _UNKNOWN_POSITIONS,
        }
        scaling = {key: rope[key] for key in ("rope_type", *_ROPE_PARAMETERS[kind]) if key in rope}
        config |= {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
        config |= {"rope_scaling": None if kind == "default" else scaling}
        return cls.model_validate(defaults | config | cls._own_fields(config, default_layers))

    def for_weights(self, names: Collection[str]) -> Self:
        """Leave out the optional parts that a draft with these tensors lacks."""
        return self

    def new_weights(self, config: dict[str, Any]) -> dict[str, Tensor]:
        """Return the weights of the parts that the model has and a flattened config lacks. They change no output."""
        return {}

    def caution(self, config: dict[str, Any]) -> str | None:
        """Say how vLLM, and so this class, reads a flattened config differently from the tool that wrote it."""
        return None

    @property
    def needs_vllm(self) -> bool:
        """Whether this is a variant of its method that only vLLM is known to compute."""
        return False

    def config(self, dtype: str) -> dict[str, Any]:
        """Return `config.json`."""
        shared = Architecture.model_fields.keys() - {"layers", "depth"}
        return {
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            "dtype": dtype,
            "torch_dtype": dtype,
            **self.model_dump(include=shared, exclude_none=True),
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta} | (self.rope_scaling or {}),
            **self._own_config(),
        }

    @classmethod
    @abstractmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        """Name the variants of the method that the model lacks, and say whether a flattened config uses each."""

    @classmethod
    @abstractmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        """Return the fields that a flattened config leaves out, or holds under other names."""

    @abstractmethod
    def _own_config(self) -> dict[str, Any]:
        """Return the method's own keys of `config.json`."""


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a config's null values, and lift those that speculators and z-lab keep in tables of their own."""
    blocks = config.get("transformer_layer_config") or {}
    family = {"model_type": blocks.get("model_type")}  # the outer one is speculators' own
    flat = _without_nulls(blocks, config, config.get("dflash_config") or {}, family)
    if blocks:
        return flat
    # vLLM passes the other layouts through a config class of transformers, which has defaults of its own.
    defaults: dict[str, Any] = {"rope_theta": 10000.0}
    if flat.get("model_type") == "qwen3":
        defaults["head_dim"] = 128
        if flat.get("use_sliding_window") and config.get("sliding_window", True):
            first, count = flat.get("max_window_layers", 28), flat["num_hidden_layers"]
            defaults |= {
                "sliding_window": 4096,
                "layer_types": [FULL] * min(first, count) + [SLIDING] * (count - first),
            }
    return defaults | flat


def is_speculators(config: Mapping[str, Any]) -> bool:
    """Return whether a flattened config has the layout of speculators."""
    return "speculators_model_type" in config


def class_names(config: Mapping[str, Any]) -> str:
    """Join the names that a flattened config gives its class, in lower case."""
    return " ".join([config.get("speculators_model_type", ""), *config.get("architectures", ())]).lower()


def named_layers(config: Mapping[str, Any]) -> list[int]:
    """List the teacher's blocks that a flattened config names, trying the keys in vLLM's order."""
    keys = {AUX_LAYERS_KEY: -1, "aux_hidden_state_layer_ids": -1, "target_layer_ids": 0, "dspark_target_layer_ids": 0}
    for key, offset in (keys | {"layer_ids": -1}).items():  # -1 where a state is numbered by the block that it enters
        if config.get(key):
            return sorted(number + offset for number in config[key])
    return []


def _rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the parameters of RoPE from all the places where a flattened config may hold them."""
    table = config.get("rope_scaling") or config.get("rope_parameters", {})
    if is_speculators(config):  # of a table for each type of block, it trains all blocks with this one
        table = table.get(SLIDING, table)
    defaults = {
        "rope_type": table.get("type", "default"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        _ORIGINAL_POSITIONS: config.get("max_position_embeddings"),
    }
    return _without_nulls(defaults, table, {_ORIGINAL_POSITIONS: config.get(_ORIGINAL_POSITIONS)})


def _without_nulls(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables. The last value that is not null wins."""
    return {key: value for table in tables for key, value in table.items() if value is not None}

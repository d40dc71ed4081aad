"""The sizes that all drafts have, and their part of the `config.json` that engines read."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from cachepipe.cache.format.records import TeacherShape, VocabSize, Width
from cachepipe.config.models import MAX_DRAFT_DEPTH, DraftMethod

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_UNKNOWN_POSITIONS = 2**17  # an engine serves no longer text than the draft's config allows
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the other kinds depend on the length of the text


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
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters", {}))
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        unsupported = {
            f"{kind} RoPE": kind not in _STATIC_ROPE,
            "no hidden states as its input": not config.get("use_aux_hidden_state", True),
            "another width than its teacher's": config.get("target_hidden_size") not in (None, config["hidden_size"]),
            "an activation other than SiLU": config.get("hidden_act", "silu") != "silu",
            "RoPE on only some channels": float((config | rope).get("partial_rotary_factor", 1)) != 1,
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
        config |= {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
        config |= {"rope_scaling": None if kind == "default" else {"rope_type": kind, **rope}}
        return cls.model_validate(defaults | config | cls._own_fields(config, default_layers))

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
    tables = config.get("transformer_layer_config") or {}, config, config.get("dflash_config") or {}
    return {key: value for table in tables for key, value in table.items() if value is not None}

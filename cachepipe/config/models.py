"""The tables that describe a model: how it is loaded, changed, pruned and exported, and the draft."""

from collections.abc import Collection
from dataclasses import replace
from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from cachepipe.config.base import Changeable, Names, Numbers, Section, TokenCount
from cachepipe.config.schemes import SCHEMES, Scheme, SchemeName, scheme_names

DraftMethod = Literal["eagle3", "dspark", "dflash"]
MAX_DRAFT_DEPTH = 32
Dtype = Literal["auto", "fp32", "bf16"]
WEIGHT_CHANGES = ("random_init", "keep_layers", "grow_to", "reset_layers")  # already applied to a trained model
QUANTIZATION = ("quantize", "weight_only", "group_size", "keep_fp8", "keep_float", "quantize_experts")
MODEL_CHANGES = (*WEIGHT_CHANGES, *QUANTIZATION)
PRUNED_SIZES = ("layers", "mlp_size", "heads", "hidden_size", "experts")
DEFAULT_CPU_TOKENS, DEFAULT_GPU_TOKENS = 2**14, 2**17
DEFAULT_VOCAB_SIZE = 32000


class ModelSettings(Section):
    """Where a model is and how it is loaded. `[teacher]` and `[student]` both have these keys."""

    model: Changeable[str | None] = None
    """The model: a Hub id or a local folder."""
    revision: Changeable[str | None] = None
    """A branch, tag or commit on the Hub."""
    tokenizer: Changeable[str | None] = None
    """The tokenizer's Hub id or folder, if it is not stored with the model."""
    dtype: Dtype = "auto"
    """The compute dtype. `auto` is fp32 on a CPU and bf16 on a GPU."""
    attention: Changeable[str | None] = None
    """A transformers attention implementation, such as `sdpa`, `eager` or `flash_attention_2`."""
    layout: Changeable[Literal["auto", "packed", "padded"]] = "auto"
    """Whether the documents of a batch are `packed` into one sequence or `padded`. `auto` tests the model at load."""
    fused_blocks: Changeable[bool] = True
    """On a GPU, run the norms, RoPE and gated MLPs as fused kernels, with the residual stream in `dtype`."""
    share_prefixes: Changeable[bool] = True
    """Compute the tokens that several documents start with only once. Turning this off changes only the speed."""
    processor_kwargs: dict[str, JsonValue] = Field(default={}, exclude_if=not_)
    """Settings of the model's image processor, such as `{ size = { longest_edge = 1024 } }`. An export keeps them."""
    trust_remote_code: Changeable[bool] = False
    """Allow transformers to run the Python code that comes with the model."""
    hub_kernels: Changeable[bool] = False
    """Allow transformers to download and run compiled kernels from the Hub, such as for FP8 and MXFP4 weights."""
    devices: Changeable[Names] = Field(default=[])
    """The devices to use, such as `cuda:0,cuda:1` or `cpu`. By default every GPU, or the CPU if there is none."""


class StudentSettings(ModelSettings):
    """The student. Changes to the model are applied in the order of this table, and then `[lora]` is applied."""

    random_init: bool = False
    """Use only the model's config, and start from random weights."""
    keep_layers: Numbers = Field(default=[])
    """Keep only these transformer blocks, counted from 0, such as `0,2,4`."""
    grow_to: int | None = Field(default=None, ge=1)
    """Append blocks until the model has this many. New blocks start as the identity function."""
    reset_layers: Numbers = Field(default=[])
    """Reset these blocks to the identity function. They are counted after `keep_layers` and `grow_to`."""
    trainable: Names = Field(default=[])
    """Train only the parameters whose names contain one of these patterns; `*` stands for any text."""
    frozen: Names = Field(default=[])
    """Freeze the parameters whose names contain one of these patterns."""
    train_image_tower: bool = Field(default=False, exclude_if=not_)
    """Train the image tower and its projector too. By default they are frozen."""
    quantize: SchemeName | None = Field(
        default=None,
        description="Use quantisation-aware training for the blocks' linear layers and experts, and export them "
        f"quantised. With {scheme_names(rounds_inputs=True)}, their activations are quantised too.",
    )
    weight_only: bool = False
    """Quantise only the weights, and leave the activations in floats."""
    group_size: int = Field(default=32, ge=1)
    """The number of weights that share a scale in int4."""
    keep_fp8: Names = Field(default=[])
    """Quantise the layers whose names contain one of these patterns to FP8, and not to 4-bit floats."""
    keep_float: Names = Field(default=[])
    """Do not quantise the layers whose names contain one of these patterns. This overrides `keep_fp8`."""
    quantize_experts: bool = True
    """Quantise fused experts. If false, only linear layers are quantised."""
    chat_template: Changeable[Literal["trained", "own"]] = "trained"
    """The chat template to save with the student: the one it was `trained` on, or its `own` original."""

    @property
    def scheme(self) -> Scheme | None:
        """The scheme that `quantize` names, as the other settings adjust it."""
        if self.quantize is None:
            return None
        scheme = SCHEMES[self.quantize]
        group_size = self.group_size if scheme.served_group_sizes else scheme.group_size
        return replace(scheme, group_size=group_size, rounds_inputs=scheme.rounds_inputs and not self.weight_only)

    @property
    def trains_base(self) -> bool:
        """Whether weights of the model itself train, even beside a LoRA adapter."""
        return bool(self.trainable or self.train_image_tower)

    def changes(self) -> dict[str, Any]:
        """Return the non-default settings that modify the model after it is loaded."""
        return self.model_dump(include=set(MODEL_CHANGES), exclude_defaults=True)

    def unchanged(self, except_for: Collection[str] = ()) -> Self:
        """Return a copy in which the `changes` are reset to their defaults, apart from `except_for`."""
        fields = type(self).model_fields
        return self.model_copy(update={key: fields[key].default for key in MODEL_CHANGES if key not in except_for})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        scheme = self.scheme
        if not (scheme and scheme.served_group_sizes):
            self.refuse_changed("group_size", because='without quantize = "int4"')
        if not (scheme and scheme.grid and scheme.bits < SCHEMES["fp8"].bits):
            self.refuse_changed("keep_fp8", because=f"unless quantize is {scheme_names(needs_bf16=True)}")
        if not scheme:
            self.refuse_changed(*QUANTIZATION, because="without quantize")
        elif scheme.is_calibrated and self.random_init:
            raise ValueError(
                f"{scheme.name} fixes the range of the activations before training, which random weights cannot tell; "
                "train the model first, or add weight_only"
            )
        return self


class LoraSettings(Section):
    """Low-rank adapters (LoRA). Setting `rank` turns them on."""

    rank: int | None = Field(default=None, ge=1)
    """Train LoRA adapters of this rank, in place of the full weights."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapters are scaled by alpha / rank. By default alpha is twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    targets: Names = Field(default=[])
    """The layers to adapt, such as `q_proj,v_proj`. By default every linear layer in the blocks."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.rank is None:
            self.refuse_changed("alpha", "dropout", "targets", because="without rank")
        return self


class PruneSettings(Section):
    """The sizes to which `prune` reduces `student.model`. A size that is not given stays unchanged."""

    out: str | None = None
    """A new folder for the pruned model."""
    layers: int | None = Field(default=None, ge=1)
    """The number of transformer blocks to keep."""
    mlp_size: int | None = Field(default=None, ge=1)
    """The number of neurons to keep in each MLP."""
    heads: int | None = Field(default=None, ge=1)
    """The number of query heads to keep per block. The key-value heads are reduced to a divisor of that number."""
    hidden_size: int | None = Field(default=None, ge=1)
    """The number of residual-stream channels to keep."""
    experts: int | None = Field(default=None, ge=1)
    """The number of routed experts to keep in each block of a mixture of experts."""
    tokens: TokenCount | None = None
    """The number of calibration tokens: by default 16,384 on a CPU and 131,072 on a GPU."""
    refit: bool = True
    """Refit the blocks' output projections, or after `experts` the routers, and keep that if it lowers the loss."""
    portable: bool = True
    """Allow only models that llama.cpp and vLLM run correctly. If false, allow any that transformers runs."""


class DraftSettings(Section):
    """A draft model for speculative decoding. Its transformer blocks have the teacher's sizes."""

    method: DraftMethod | None = None
    """The kind of draft. By default that of `init`, or the one that the cache was made for, or else `eagle3`."""
    depth: int | None = Field(default=None, ge=1, le=MAX_DRAFT_DEPTH)
    """The number of tokens ahead that the draft learns to predict: by default 3 for `eagle3`, and otherwise 7."""
    vocab_size: int | None = Field(default=None, ge=2)
    """The draft proposes only this many tokens, the teacher's most probable: by default up to 32,000."""
    loss: Literal["kl", "hybrid", "tv"] = "kl"
    """`kl` is forward KL, `tv` is mostly the total variation, and `hybrid` shifts from the first to the second as the
    draft improves."""
    blocks: int | None = Field(default=None, ge=1, le=64)
    """The number of transformer blocks of a `dspark` or `dflash` draft: by default 5."""
    anchors: int | None = Field(default=None, ge=1)
    """The most positions of a document from which `dspark` or `dflash` drafts in one step: by default 512."""
    markov_rank: int | None = Field(default=None, ge=1, le=4096)
    """The rank of the Markov head of a `dspark` draft: by default 256."""
    layers: Numbers = Field(default=[])
    """The teacher's blocks whose outputs the draft reads. By default all that the cache stores."""
    init: str | None = None
    """A draft to start from, as a folder or a Hub id. Its sizes and its vocabulary are kept."""
    mlp_size: int | None = Field(default=None, ge=1, le=2**20)
    """The width of the draft's MLP. By default the same as the teacher's."""
    dtype: Dtype = "auto"
    """The compute dtype. `auto` is fp32 on a CPU and bf16 on a GPU."""
    fused_blocks: Changeable[bool] = True
    """On a GPU, run the norms, RoPE and the gated MLP as fused kernels, with the residual stream in `dtype`."""
    devices: Changeable[Names] = Field(default=[])
    """The devices to use, such as `cuda:0,cuda:1` or `cpu`. By default every GPU."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.layers)) < len(self.layers):
            raise ValueError("layers names a block twice")
        return self


def _dtype_name(value: object) -> object:
    """Also take the spellings of llama.cpp and torch, such as `F16`, `Q4_0` and `bfloat16`."""
    others = {"f16": "fp16", "f32": "fp32", "float16": "fp16", "float32": "fp32", "bfloat16": "bf16"}
    return others.get(value.lower(), value.lower()) if isinstance(value, str) else value


ExportDtype = Literal["bf16", "fp16", "fp32", "q8_0", "q4_0"]


class ExportSettings(Section):
    """How `export` converts a run. `train` and `rounds` refuse to start if this format cannot hold their student."""

    out: str | None = None
    """A new folder or, for GGUF, a file whose name ends in `.gguf`."""
    checkpoint: Literal["final", "best", "latest"] | None = None
    """The model to export. By default `final` for a finished run, and otherwise the `latest` good checkpoint."""
    format: Literal["hf", "gguf", "compressed-tensors"] | None = None
    """By default `gguf` if `out` ends in `.gguf`, and otherwise `hf`. `compressed-tensors` needs `--quantize`."""
    dtype: Annotated[ExportDtype | None, BeforeValidator(_dtype_name)] = None
    """By default the student's published dtype, or fp32 if that loses too much. `q8_0` and `q4_0` are for GGUF,
    where a quantised student defaults to the type that it was trained for."""
    baked_prompt: bool = False
    """Say on the card that a prompt is baked in. Needed only if the caches do not record the teacher's context."""

    @property
    def resolved_format(self) -> str:
        return self.format or ("gguf" if (self.out or "").lower().endswith(".gguf") else "hf")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dtype in ("q8_0", "q4_0") and self.resolved_format != "gguf":
            raise ValueError(f"{self.dtype} is a type of GGUF; add --format gguf")
        return self

"""The tables that stage one reads to make a cache: `[teacher]`, `[[teachers]]`, `[cache]` and `[imports]`."""

import math
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, ByteSize, Field, JsonValue, field_validator, model_validator

from cachepipe.config.base import OneOrMany, Section, Seed, TokenCount
from cachepipe.config.models import DraftMethod, ModelSettings

StateDtype = Literal["bf16", "int8", "fp32"]
HiddenDtype = Literal["bf16", "int8", "int4", "int2", "fp32"]
SparseCodecName = Literal["sparse/1", "sparse/2"]
MAX_TOP_K = 4096
ENGINE_KEYS = ("engine", "vllm", "server", "served_name", "server_timeout", "requests")
VLLM_SIZES = ("tensor_parallel_size", "pipeline_parallel_size")
# Those of vLLM's arguments, beside the dtype, that change what the model computes.
_VLLM_MODEL_CHANGES = (
    *("hf_overrides", "hf_config_path", "model_weights", "code_revision", "load_format", "disable_sliding_window"),
    *("quantization", "quantization_config", "kv_cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
    *("logits_processors", "override_generation_config"),
)
OURS_IN_VLLM = {
    **{key: f"set teacher.{key}" for key in ("model", "revision", "tokenizer")},
    **dict.fromkeys(("runner", "convert", "pooler_config"), "the command chooses it"),
    "hf_token": "put it in HF_TOKEN, so that no file records it",
    "device_ids": "set teacher.devices",
}


class TeacherSettings(ModelSettings):
    """The teacher and where it runs."""

    devices_per_worker: int = Field(default=1, ge=1)
    """The number of devices across which one copy of the teacher is split."""
    device_memory: ByteSize | None = Field(default=None, gt=0)
    """The maximum memory for weights on each GPU, such as `"70GiB"`."""
    cpu_memory: ByteSize | None = Field(default=None, gt=0)
    """The maximum CPU memory for weights that do not fit on the GPUs. The rest are read from disk."""
    batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens per forward pass: by default 16,384 on a GPU, and 2,048 on a CPU or in a request to an engine."""
    engine: Literal["transformers", "vllm"] = "transformers"
    """The library that runs the model on this machine."""
    vllm: dict[str, JsonValue] = Field(default={})
    """Arguments for vLLM's engine, such as `{ tensor_parallel_size = 4, quantization = "fp8" }`."""
    server: str | None = None
    """The URL of a vLLM or SGLang server, or for `sample` of any chat endpoint. Put its key in `CACHEPIPE_API_KEY`."""
    text_only: bool = False
    """In `sample`, ask the server for text through its chat endpoint, even if it could give token ids."""
    served_name: str | None = Field(default=None, min_length=1)
    """The teacher's name on the server. Needed if the server's path to the model does not identify it."""
    server_timeout: float = Field(default=900, gt=0, le=10**6)
    """Stop if the server is down, busy or still answering one request after this many seconds."""
    requests: int | None = Field(default=None, ge=1, le=4096)
    """Concurrent requests per worker to an engine or a server: by default 32, 256 in `sample`, 16 for text only."""
    system_prompt: str | None = Field(default=None, pattern=r"\S")
    """Text that the teacher sees before every row, and the student does not."""
    system_prompt_file: str | None = None
    """A text file that holds the teacher's `system_prompt`."""
    examples: str | None = Field(default=None, min_length=1)
    """A file of chats that the teacher sees as earlier turns, and the student does not."""

    @property
    def span(self) -> int:
        """How many devices one copy of the teacher takes. vLLM's own arguments may say it."""
        sizes = [self.vllm.get(key, 1) for key in VLLM_SIZES] if self.runs_in == "vllm" else []
        return max(self.devices_per_worker, math.prod(map(int, map(str, sizes))))

    @property
    def runs_in(self) -> Literal["transformers", "vllm", "server"]:
        return "server" if self.server else self.engine

    def engine_changes(self) -> dict[str, JsonValue]:
        """Return the vLLM arguments that change the model's outputs. They must match on resume."""
        given = {key: self.vllm[key] for key in _VLLM_MODEL_CHANGES if key in self.vllm and self.runs_in == "vllm"}
        return {key: value for key, value in given.items() if key != "load_format" or value == "dummy"}

    def vllm_for_any_model(self) -> dict[str, JsonValue]:
        """Return the vLLM arguments that also suit a student: those that neither change nor split the model."""
        return {key: value for key, value in self.vllm.items() if key not in (*_VLLM_MODEL_CHANGES, *VLLM_SIZES)}

    @field_validator("server")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        """Refuse a URL that could hold a secret, without repeating it."""
        if url is not None and not re.fullmatch(
            r"https?://(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", url, re.ASCII
        ):
            raise ValueError("give a URL such as http://localhost:8000, and put any key in CACHEPIPE_API_KEY")
        if url is not None:
            _ = urlsplit(url).port  # raises for a port above 65535, and for a malformed IPv6 address
        return url

    @model_validator(mode="after")
    def _one_system_prompt(self) -> Self:
        if self.system_prompt and self.system_prompt_file is not None:
            raise ValueError("system_prompt and --system-prompt (system_prompt_file) are both set; leave one out")
        return self

    @model_validator(mode="after")
    def _check_vllm(self) -> Self:
        for key in self.vllm.keys() & OURS_IN_VLLM.keys():
            raise ValueError(f"vllm.{key} cannot be set; {OURS_IN_VLLM[key]}")
        sizes = [self.vllm.get(key, 1) for key in VLLM_SIZES]
        if not all(type(size) is int and size >= 1 for size in sizes):
            raise ValueError(f"vllm.{' and vllm.'.join(VLLM_SIZES)} must be whole numbers from 1")
        if not all(isinstance(self.vllm.get(key, {}), dict) for key in ("hf_overrides", "additional_config")):
            raise ValueError("vllm.hf_overrides and vllm.additional_config must be tables, as in { key = 1 }")
        stated = math.prod(map(int, map(str, sizes))) if VLLM_SIZES[0] in self.vllm else None
        if stated and self.devices_per_worker not in (1, stated):
            raise ValueError(
                f"devices_per_worker is {self.devices_per_worker}, and vLLM's sizes make {stated}; set one"
            )
        return self


class RoutedTeacher(TeacherSettings):
    """One of several teachers, for `cache` and `rounds`. It takes any key of `[teacher]`, which gives its defaults."""

    source: OneOrMany = Field(min_length=1)
    """The rows that this teacher scores: one or more patterns, as in `select --source`."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")
    """The name of its cache and its metrics: by default from the first pattern, such as `math` for `math.jsonl`."""

    @property
    def label(self) -> str:
        return self.name or re.sub("[^A-Za-z0-9]+", "-", re.sub(r"\.[a-z.]*$", "", self.source[0])).strip("-")[:64]

    @property
    def replaced_keys(self) -> set[str]:
        """The keys of `[teacher]` that this teacher does not inherit."""
        prompts = {"system_prompt", "system_prompt_file"}
        return self.model_fields_set | (prompts if prompts & self.model_fields_set else set())

    def over(self, shared: TeacherSettings) -> dict[str, Any]:
        """Return this teacher's keys of `[teacher]`, with those of `shared` for the ones that it leaves out."""
        own = self.model_dump(exclude_unset=True, exclude={"source", "name"})
        return shared.model_dump(exclude_unset=True, exclude=self.replaced_keys) | own

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.model and self.label):
            raise ValueError(f"the teacher of {self.source[0]} needs a {'name' if self.model else 'model'}")
        return self


def _layer_names(value: object) -> object:
    """Turn a list, one layer, or text such as "embed,1,final" into lower-case layer names without repeats."""
    items = ",".join(map(str, value if isinstance(value, list) else [value])).split(",")
    names = [name for item in items if (name := item.strip().lower())]
    for name in names:
        if name not in ("embed", "final") and not (name.isascii() and name.isdigit()):
            raise ValueError(f"{name!r} is not a layer; give embed, final or a block's number, counted from 0")
    return list(dict.fromkeys(str(int(name)) if name.isdigit() else name for name in names))


HiddenLayers = Annotated[list[str], BeforeValidator(_layer_names)]


def _draft_method(value: object) -> object:
    return {True: "eagle3", False: None}[value] if isinstance(value, bool) else value


class CacheSettings(Section):
    """What stage one stores, and where."""

    out: str | None = None
    """The cache's folder or URL."""
    top_k: int = Field(default=64, ge=1, le=MAX_TOP_K)
    """K, the budget of stored entries per token, shared by the top tokens and any samples from the tail."""
    tail: Literal["sample", "bucket"] = "sample"
    """How the tail is stored: `sample` draws from it without bias, and `bucket` keeps only its total mass."""
    codec: SparseCodecName | None = None
    """The encoding of sparse targets: by default `sparse/2`. A resumed cache keeps its codec."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature at which the targets are captured."""
    exact: bool = False
    """Store the teacher's final hidden states and `lm_head`, which give the full distribution."""
    exact_dtype: StateDtype = "bf16"
    """How an exact cache stores its states."""
    tokens_only: bool = False
    """Store the documents without running a teacher."""
    like: str | None = None
    """Score the documents of this cache, with their masks and splits, in place of `--data`."""
    reuse: str | None = None
    """An older cache of the same teacher and targets. Its documents are copied, and only the rest are scored."""
    hidden: HiddenLayers = Field(default=[])
    """Layers whose hidden states to store: `embed`, a block's number or `final`, such as `embed,1,9,final`."""
    hidden_dtype: HiddenDtype = "bf16"
    """How hidden states are stored. With `for_draft` it is `int2` by default."""
    for_draft: Annotated[DraftMethod | None, BeforeValidator(_draft_method)] = None
    """Also store the hidden states that this method of `cachepipe draft` reads, in 2 bits. Alone it means `eagle3`."""
    seed: Seed = 0
    """Seeds the tail samples and the order in which units are produced."""
    max_tokens: TokenCount | None = None
    """Cache about this many tokens, such as `"10B"`. The number of rows is estimated from a sample."""
    unit_rows: int | None = Field(default=None, ge=1)
    """Source rows per unit, which is the piece of work that is committed at once. By default from a sample."""
    shard_size: ByteSize = Field(default=ByteSize(2**29), gt=0)
    """The maximum size of a shard, such as `"500MB"`. A larger document gets its own shard."""
    workers: int | None = Field(default=None, ge=1)
    """Worker processes on this node: by default one per GPU, or one on a CPU."""
    nodes: int | None = Field(default=None, ge=1)
    """The number of nodes that write the cache. By default taken from torchrun or Slurm."""
    node_rank: int | None = Field(default=None, ge=0)
    """This node's rank, counted from 0."""
    publish: str | None = None
    """Copy the finished manifest to this `.json` file, or into this folder."""
    project: str | None = None
    """A name recorded with the cache's provenance."""
    experiment: str | None = None
    """A name recorded with the cache's provenance."""

    def names(self) -> dict[str, str]:
        """Return the project's and the experiment's names, where set, for the cache's provenance."""
        return self.model_dump(include={"project", "experiment"}, exclude_none=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tokens_only:
            of_teachers = ("exact", "hidden", "for_draft", "top_k", "tail", "codec", "temperature")
            self.refuse_changed(*of_teachers, because="with tokens_only")
        if self.exact:
            self.refuse_changed("top_k", "tail", "codec", because="with exact, which keeps the whole distribution")
        if not (self.hidden or self.for_draft):
            self.refuse_changed("hidden_dtype", because="without hidden")
        if self.like:
            self.refuse_changed("unit_rows", "max_tokens", because="with like, which keeps that cache's units")
        if (self.nodes is None) != (self.node_rank is None):
            raise ValueError("give both nodes and node_rank, or neither")
        if self.nodes is not None and self.node_rank is not None and self.node_rank >= self.nodes:
            raise ValueError(f"node_rank counts from 0, so it must be below {self.nodes}")
        return self


class ImportSettings(Section):
    """The extra files that `import` needs to read another tool's output."""

    config: str | None = None
    """DistillKit's compression config, if it is not `compression_config.yaml` in the capture's folder."""
    prompts: str | None = None
    """EasyDistill's JSON array of instructions."""
    template: str | None = None
    """The Jinja template with which EasyDistill rendered its instructions."""

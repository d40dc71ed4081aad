"""The JSON records of a cache, and how they are serialised with a checksum.

The fields are part of the stored format. The docstrings of the classes that a manifest holds enter
manifests/manifest.schema.json.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import xxhash
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cachepipe.config.migrate import engine_record, migrate_data
from cachepipe.config.teacher import SparseCodecName
from cachepipe.core.lineage import Lineage
from cachepipe.core.shuffling import permutation
from cachepipe.errors import DamagedCacheError, InputError

FORMAT = 1
PLAN = "plan.json"
MANIFEST = "manifest.json"
ASSETS = "assets/index.json"
END = "commits/end.json"
TEACHERS = "teachers.json"
MAX_RECORD_BYTES = 2**26
MAX_UNITS = 2**22
MAX_UNREAD_NAMES, MAX_UNREAD_NAME_LENGTH, OTHER_UNREAD = 32, 80, "(other fields)"

SPARSE_CODEC = "sparse/2"  # the default, which a new cache gets
# The keys of `codec.SPARSE_CODECS`. That module imports torch, and this one must not.
SPARSE_CODEC_NAMES = list(get_args(SparseCodecName))
TokensCodec = Literal[
    "planes/1",
    "planes+context/1",
    "planes+policy/1",
    "planes+context+policy/1",
    "planes+images/1",
    "planes+context+images/1",
    "planes+policy+images/1",
    "planes+context+policy+images/1",
]
FOR_DRAFT_KEY = "for_draft"  # in a plan's provenance: the draft method that the cache was made for
RETOKENIZED_KEY = "retokenized"  # this key and the next two are in an identity's `data`
ROUTE_KEY = "teacher_source"
CONTEXT_DROPPED_KEY = "teacher_context_dropped"
StateCodec = Literal["bf16/1", "fp32/1", "int8/1", "int4/1", "int2/1"]
COMPACT_BITS = {"int4/1": 4, "int2/1": 2}
Count = Annotated[int, Field(ge=0, lt=2**62)]
Width = Annotated[int, Field(ge=1, le=2**20)]
VocabSize = Annotated[int, Field(ge=1, lt=2**31)]


class Record(BaseModel):
    """The base of all records: immutable, and without NaN or infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class FileRecord(Record):
    """The name, size and checksum of a file. No part of the name may start with a dot, so it stays in the cache."""

    name: str = Field(pattern=r"^(shards|assets|images)(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+$", max_length=300)
    size: Count
    checksum: str = Field(pattern=r"^[0-9a-f]{32}$")

    @classmethod
    def of(cls, path: Path, name: str) -> Self:
        """Describe the local file at `path`, which the cache will hold as `name`."""
        return cls(name=name, size=path.stat().st_size, checksum=file_checksum(path))


class Origin(Record):
    """A model, tokenizer or data source. Only the fingerprint identifies it, so it may be moved or renamed."""

    name: str
    fingerprint: str


class TeacherBuild(Record):
    """What decides how an engine serves a teacher with a draft."""

    architecture: str  # its class in transformers
    blocks: Count
    plain_attention: bool  # whether every block attends through transformers' own interface
    remote_code: bool
    adapter: bool


class TeacherRecord(Origin):
    """The teacher model, with its revision on the Hub, and the dtype and the engine in which it ran."""

    dtype: str | None = None
    revision: str | None = None
    lineage: Lineage | None = None  # its licence, and the models that it descends from
    build: TeacherBuild | None = None
    engine: str | None = None
    engine_version: str | None = None  # when the cache was begun
    engine_changes: dict[str, JsonValue] = {}  # the engine's arguments that change what the model computes

    @field_validator("engine_changes")
    @classmethod
    def _paths_hashed(cls, changes: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return engine_record(changes)


class TargetsRecord(Record):
    """Which kind of target the cache holds for each loss token, and the codec that stores it."""

    kind: Literal["sample", "bucket", "exact", "none"]
    vocab_size: VocabSize
    temperature: float = Field(default=1.0, gt=0)
    top_k: int | None = Field(default=None, ge=1, le=4096)
    width: Width | None = None  # of the states of an exact cache
    codec: str | None = Field(None, json_schema_extra={"enum": [*SPARSE_CODEC_NAMES, *get_args(StateCodec), None]})

    @field_validator("codec")
    @classmethod
    def _known_codec(cls, codec: str | None) -> str | None:
        """Refuse a codec that this release lacks. `load_record` turns that into advice to upgrade."""
        if codec not in (*SPARSE_CODEC_NAMES, *get_args(StateCodec), None):
            raise ValueError("unknown codec")
        return codec

    @model_validator(mode="after")
    def _complete(self) -> Self:
        """Require the fields that this kind of target needs."""
        if self.sparse != (self.codec in SPARSE_CODEC_NAMES) or self.sparse != (self.top_k is not None):
            raise ValueError("sparse targets, and only they, have top_k and a sparse codec")
        if self.kind == "exact" and not (self.width and self.codec):
            raise ValueError("exact targets need a width and a codec")
        return self

    @property
    def sparse(self) -> bool:
        return self.kind in ("sample", "bucket")

    @property
    def content(self) -> str:
        """The kind of targets, or "bare sample" for a tail sample stored without its draws' probabilities."""
        return "bare sample" if (self.kind, self.codec) == ("sample", "sparse/1") else self.kind


class StatesRecord(Record):
    """The width and codec of one stored hidden state."""

    width: Width
    codec: StateCodec


class ProcessorRecord(Record):
    """The processor that wrote the images' tokens, and made the pixels that the teacher saw."""

    name: str  # its class in transformers
    fingerprint: str  # of its settings
    marker: str  # the token that the chat template writes for an image
    changes: dict[str, JsonValue] = {}  # the user's `processor_kwargs`


class Identity(Record):
    """Everything that decides what a cache holds. A run may resume a cache only if it has the same identity."""

    teacher: TeacherRecord | None
    tokenizer: Origin
    template: str | None
    sources: list[Origin]
    data: dict[str, JsonValue]  # the settings by which rows became documents
    seed: Count
    tokens_codec: TokensCodec = "planes/1"
    targets: TargetsRecord
    hidden: dict[str, StatesRecord] = {}
    processor: ProcessorRecord | None = Field(default=None, exclude_if=not_)  # only with images

    @field_validator("data")
    @classmethod
    def _migrated(cls, data: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        """Bring stored data settings up to date. The plan's id is unchanged, since commits and runs refer to it."""
        sources = info.data.get("sources")
        return migrate_data(data, len(sources)) if sources else data

    def comparable(self) -> dict[str, Any]:
        """Return the fields by which two identities are compared. Names are left out, since they may change."""
        fields = self.model_dump()
        fields["teacher"] = self.teacher and {"weights": self.teacher.fingerprint, "dtype": self.teacher.dtype}
        if self.teacher and self.teacher.engine not in (None, "transformers"):  # older plans name no engine
            fields["teacher"]["engine"] = self.teacher.engine
        if self.teacher and self.teacher.engine_changes:
            fields["teacher"][str(self.teacher.engine)] = self.teacher.engine_changes
        fields["tokenizer"] = self.tokenizer.fingerprint
        fields["sources"] = {f"{index}.content": source.fingerprint for index, source in enumerate(self.sources)}
        fields["hidden"] = {layer: states.codec for layer, states in self.hidden.items()}
        return fields

    @property
    def has_context(self) -> bool:
        """Whether documents may have a `teacher_view`."""
        return "+context" in self.tokens_codec

    @property
    def has_policies(self) -> bool:
        """Whether documents may have a `policy`."""
        return "+policy" in self.tokens_codec

    @property
    def has_images(self) -> bool:
        """Whether documents may have `images`."""
        return "+images" in self.tokens_codec

    def storing(self, *, context: bool, policies: bool) -> Self:
        """Return this identity with the codec that stores these things beside each document's tokens."""
        parts = "+context" * context + "+policy" * policies + "+images" * bool(self.processor)
        return self.model_copy(update={"tokens_codec": f"planes{parts}/1"})

    @property
    def context_dropped(self) -> bool:
        """Whether the targets depend on a teacher's context that `select --drop-context` has removed."""
        return bool(self.data.get(CONTEXT_DROPPED_KEY))

    @property
    def is_projected(self) -> bool:
        """Whether `retokenize` moved the targets from another tokenizer's tokens."""
        origin = self.data.get(RETOKENIZED_KEY)
        return bool(self.teacher and isinstance(origin, dict) and origin.get("teacher") == self.teacher.fingerprint)

    @property
    def target_kind(self) -> str:
        """The kind of targets, which decides the valid losses: `targets.content`, or "projected" if retokenized."""
        return "projected" if self.is_projected else self.targets.content

    def compact_layers(self) -> list[str]:
        """Return the hidden layers whose codec needs the cache's channel statistics."""
        return [layer for layer, record in self.hidden.items() if record.codec in COMPACT_BITS]

    def states(self) -> dict[str, StatesRecord]:
        """Return the states in a shard's safetensors file, by name: "hidden.<layer>", and "targets" if exact."""
        states = {f"hidden.{layer}": record for layer, record in self.hidden.items()}
        if self.targets.kind == "exact":
            states["targets"] = StatesRecord.model_validate(self.targets.model_dump())
        return states


class Plan(Record):
    """What a cache holds, and how its source rows are divided into units. It is written first and never changes."""

    id: str
    identity: Identity
    unit_rows: int = Field(ge=1)  # source rows in each unit
    units: int | None = Field(ge=0, le=MAX_UNITS)  # None for a stream
    order_seed: Count | None  # None for stream order
    provenance: dict[str, str] = {}
    parents: list[Origin] = []  # the caches that it was made from, each with its plan's id as its fingerprint

    def production_order(self, units: int) -> list[int]:
        """Return the units' numbers in the order in which they are written: shuffled, except in a stream."""
        return list(range(units)) if self.order_seed is None else permutation(units, self.order_seed)


class Counts(Record):
    """The totals of a shard, a unit or a whole cache."""

    rows: Count = 0  # of the source data
    documents: Count = 0
    tokens: Count = 0
    loss_tokens: Count = 0
    reused_documents: Count = 0  # copied from another cache, with their targets
    eval_documents: Count = 0
    eval_tokens: Count = 0
    eval_loss_tokens: Count = 0
    longest_document: Count = 0
    shard_bytes: Count = 0
    head_mass_millionths: Count = 0  # the mass of the top tokens, summed over the loss tokens
    aligned_tokens: Count = 0  # in a retokenized cache, the loss tokens whose target comes from the teacher
    dropped: dict[str, Count] = {}  # reason -> count
    altered: dict[str, Count] = {}  # kept but changed: reason -> count
    source_rows: dict[str, Count] = {}  # source name -> rows read from it
    unread: dict[str, Count] = {}  # field or key of a message -> rows in which it is filled and not read
    sampled_by: dict[str, Count] = {}  # a student's id -> the documents whose policy names it
    images: Count = Field(default=0, exclude_if=not_)  # distinct ones
    image_bytes: Count = Field(default=0, exclude_if=not_)

    @field_validator("unread")
    @classmethod
    def _few_short_names(cls, unread: dict[str, int]) -> dict[str, int]:
        """Keep the most common names, and sum the others. Data may have any number of names, of any length."""
        counts: Counter[str] = Counter()
        for name, rows in unread.items():
            counts[name[:MAX_UNREAD_NAME_LENGTH].encode(errors="replace").decode()] += rows
        others = counts.pop(OTHER_UNREAD, 0)
        ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
        others += sum(rows for _, rows in ranked[MAX_UNREAD_NAMES:])
        return dict(ranked[:MAX_UNREAD_NAMES]) | ({OTHER_UNREAD: others} if others else {})

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> Self:
        """Add up counts, the dictionaries key by key. `longest_document` takes the maximum."""
        sums: dict[str, Any] = {name: Counter() if isinstance(value, dict) else 0 for name, value in cls()}
        for part in parts:
            for name, value in part:
                if name == "longest_document":
                    sums[name] = max(sums[name], value)
                elif isinstance(value, dict):
                    sums[name].update({key: count for key, count in value.items() if count})
                else:
                    sums[name] += value
        return cls.model_validate(sums)

    @property
    def constrained(self) -> int:
        """How many documents were sampled under a constraint. After `select`, this is an upper bound."""
        return self.altered.get("constrained_reply", 0)  # `core.documents.CONSTRAINED`, whose module imports torch

    @property
    def has_prompts(self) -> bool:
        """Whether some document leaves more than its first token unlearned."""
        return self.tokens - self.loss_tokens > self.documents

    def summary(self) -> dict[str, Any]:
        """Return the counts and the means derived from them, as the commands report them."""
        fields = self.model_dump(exclude={"head_mass_millionths", "sampled_by"})
        fields["bytes_per_token"] = self.shard_bytes / self.loss_tokens if self.loss_tokens else None
        fields["head_mass"] = self.head_mass_millionths / 1e6 / self.loss_tokens if self.head_mass_millionths else None
        return fields


class ShardRecord(Record):
    """The files of one shard: its Arrow table and, if there are any, its states."""

    documents: Count
    table: FileRecord
    states: FileRecord | None = None


class Commit(Record):
    """A finished unit's shards and counts. The unit is part of the cache once this record exists."""

    plan: str
    unit: Count
    shards: list[ShardRecord]
    counts: Counts
    images: list[FileRecord] = Field(default=[], exclude_if=not_)  # that its documents have. Other units may too.

    @model_validator(mode="after")
    def _own_files(self) -> Self:
        """Refuse a commit that lists a file twice, or lists another unit's file."""
        names = [file.name for file in self.files()]
        if len(set(names)) < len(names) or not all(name.startswith(f"shards/{self.unit:08d}-") for name in names):
            raise ValueError("it lists a file twice, or one that is not its unit's")
        if any(file.name != image_name(file.checksum) for file in self.images):
            raise ValueError("it lists an image under another name than its checksum")
        return self

    def files(self) -> list[FileRecord]:
        return [file for shard in self.shards for file in (shard.table, shard.states) if file]


class End(Record):
    """How many units a cache has. It is stored only for a stream, whose plan cannot say."""

    plan: str
    units: int = Field(ge=0, le=MAX_UNITS)


class Teachers(Record):
    """Marks a folder that holds one cache for each of several teachers, in the subfolders with these names."""

    names: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]] = Field(min_length=1)


class TeacherShape(Record):
    """The teacher's sizes, which a draft inherits, and which decide whether it pays. An unknown size is None."""

    vocab_size: VocabSize | None = None  # with any padding
    heads: Width | None = None
    kv_heads: Width | None = None
    head_dim: Width | None = None
    mlp_size: Width | None = None
    rope_theta: float | None = Field(default=None, gt=0)
    positions: Count | None = None
    dense_weights: Count | None = None  # in the blocks' matrices that every token uses
    expert_weights: Count | None = None  # in all routed experts
    expert_share: float | None = Field(default=None, gt=0, le=1)  # of those, what one token uses
    weight_bits: Width | None = None  # if the blocks are stored quantised


class Assets(Record):
    """The files that a cache holds once: the tokenizer, the teacher's output layer and embeddings, and statistics."""

    plan: str
    plan_copy: Plan  # so that a cache without a manifest can get its plan back
    tokenizer: list[FileRecord]
    head: FileRecord | None = None  # the teacher's output layer
    embeddings: FileRecord | None = None  # the same file as `head` when the two are tied
    padding: FileRecord | None = None  # the rows of those two that only pad the vocabulary
    head_scale: float = 1.0
    head_softcap: float | None = Field(default=None, gt=0)
    statistics: FileRecord | None = None  # of the channels of compact states
    teacher_shape: TeacherShape = TeacherShape()

    def files(self) -> list[FileRecord]:
        """Return every listed file once."""
        listed = (*self.tokenizer, self.head, self.embeddings, self.padding, self.statistics)
        return list(dict.fromkeys(file for file in listed if file))


class Manifest(Record):
    """The summary of a finished cache. It names the cache's location, so a copy of it is enough to find the cache."""

    location: str
    plan: Plan
    counts: Counts
    unit_documents: list[Count] = Field(max_length=MAX_UNITS)

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        """Require the units' documents to agree with the counts and the plan."""
        units = len(self.unit_documents)
        if sum(self.unit_documents) != self.counts.documents or self.plan.units not in (None, units):
            raise ValueError("its units do not add up to its counts and its plan")
        return self


Kind = TypeVar("Kind", bound=Record)


def commit_name(unit: int) -> str:
    return f"commits/{unit:08d}.json"


def image_name(key: str) -> str:
    return f"images/{key[:2]}/{key}"


def file_checksum(path: Path) -> str:
    """Return the 128-bit XXH3 hash of a file, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def json_checksum(fields: object) -> str:
    """Hash JSON values in a canonical form, so that a record survives new line ends or indentation."""
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def dump_record(record: Record) -> bytes:
    """Serialise a record as JSON, with the format's version and a checksum."""
    fields = {"format": FORMAT, **record.model_dump(mode="json")}
    return json.dumps({"checksum": json_checksum(fields), **fields}, indent=1, ensure_ascii=False).encode() + b"\n"


def load_record(kind: type[Kind], data: bytes, url: str) -> Kind:
    """Parse and check what `dump_record` wrote. `url` names the file in messages.

    A newer format or an unknown codec raises InputError, with advice to upgrade. Any other fault raises
    DamagedCacheError.
    """
    try:
        fields = json.loads(data)
        checksum = fields.pop("checksum", None)
        intact = checksum == json_checksum(fields)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise damaged(url, "is not a JSON record") from None
    version = fields.get("format")
    if isinstance(version, int) and version > FORMAT:
        newer = f"has format {version}, newer than the format {FORMAT} that this cachepipe reads"
        if intact:
            raise InputError(f"{url} {newer}. Upgrade cachepipe.")
        raise damaged(url, f"{newer} (upgrade cachepipe), or is damaged: it fails its checksum")
    if not intact:
        raise damaged(url, "fails its checksum")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        if key.endswith("codec") or ".codec." in key:
            raise InputError(f"{url} uses the unknown codec {detail['input']!r}. Upgrade cachepipe.") from None
        raise damaged(url, f"is not a valid {kind.__name__.lower()} ({key}: {detail['msg']})") from None


def damaged(url: str, problem: str) -> DamagedCacheError:
    """Return the error for a damaged file. `problem` continues the sentence that `url` starts."""
    advice = "Restore it from a copy, or run `cachepipe repair` on the cache and then the command that wrote it."
    return DamagedCacheError(f"{url} {problem}.", advice)

"""The table of commands: which settings each command reads, and which of those have a flag.

A setting is declared once, as a field of a recipe's table or of a command's options. Its flag, its keyword, its help
and its entry in the manual follow from that field. After a change here or to a field, run `python -m docs.generate`.

A new command needs an entry here, a result in `results/`, a function in `api/functions.py` that `cachepipe/__init__.py`
exports, and its help and positional arguments in `cli/commands.py`. If it writes, it uses an `Output` from `runtime/`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Generic, Literal, Self, TypeVar, get_args

from pydantic import Field, StrictInt, model_validator

from cachepipe.config.base import Count, Options
from cachepipe.config.comparing import BenchOptions, RunsOptions
from cachepipe.config.data import DataSettings
from cachepipe.config.distill import DistillOptions
from cachepipe.config.evaluation import EvalOptions
from cachepipe.config.models import MODEL_CHANGES, PRUNED_SIZES, ModelSettings
from cachepipe.config.teacher import ENGINE_KEYS, CacheSettings
from cachepipe.config.training import LENGTHS, LogSettings

Tool = Literal["distillkit", "easydistill", "vllm"]  # whose outputs `import` reads
TOOLS: tuple[Tool, ...] = get_args(Tool)


class DryRunOptions(Options):
    dry_run: bool = False
    """Report the steps, disk space and memory that the run needs, without loading any weights."""
    gpus: Annotated[Count, Field(le=2**16)] | None = None
    """With `--dry-run`, plan for this many GPUs of 80 GB. This machine does not need to have them."""

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus and not self.dry_run:
            raise ValueError("--gpus is only for --dry-run. A run uses every GPU, or as many as --workers")
        return self


class InspectOptions(Options):
    quick: bool = False
    """Check only the records, and the presence and size of each file."""
    show: Annotated[StrictInt, Field(ge=0)] | None = None
    """Print this document, counted from 0, with the teacher's likeliest tokens."""
    html: str | None = None
    """Write a self-contained HTML report to this file."""


class RepairOptions(Options):
    min_age: float = Field(default=24, ge=0)
    """Keep uncommitted files younger than this many hours, since a running worker may be about to commit them."""
    dry_run: bool = False
    """List what would be removed, and remove nothing."""
    force: bool = False
    """Continue even if most of the cache would be removed."""


class ServeOptions(Options):
    host: str = "127.0.0.1"
    """The address to listen on. Any address other than loopback needs `CACHEPIPE_TOKEN`."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. 0 picks a free port."""
    no_token: bool = False
    """Let every user of this machine read the cache. Only for a loopback address."""


class DemoOptions(Options):
    out: str = "runs/demo"
    """The folder for everything that the demo writes."""


OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)


@dataclass(frozen=True)
class Command(Generic[OptionsT]):
    """One command, and the Python function that does the same."""

    name: str
    function: str  # its name in the `cachepipe` package
    options: type[OptionsT]
    flags: Mapping[str, str] = field(default_factory=dict)  # keyword -> the recipe key that it sets
    reads: tuple[str, ...] = ("storage",)  # the recipe's tables and keys. With none, it has no --recipe or --set.
    refuses: tuple[str, ...] = ()  # keys in those tables that raise an error if they differ from their defaults
    help: Mapping[str, str] = field(default_factory=dict)  # for flags that mean something else in this command

    def reads_key(self, key: str) -> bool:
        """Whether the command reads this table or key, or a part of it."""
        return any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in self.reads)


def _keys(table: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{table}.{name}" for name in names)


def _flags(table: str, *names: str, **renamed: str) -> dict[str, str]:
    """Map keywords to the keys of one table. A keyword has the name of its key, unless it is `renamed`."""
    return {keyword: f"{table}.{name}" for keyword, name in (renamed | {name: name for name in names}).items()}


_TEACHER = _flags("teacher", "engine", "server", teacher="model")
_CONTEXT = _flags("teacher", "examples", system_prompt="system_prompt_file")
_CONSTRAINT = _flags("sample", "choices", "json_schema")
_ANSWERS = _flags("answers", "gold_field", "answer_pattern", "scorer")
_STUDENT = _flags("student", student="model")
_MANIFEST = _flags("train", manifest="manifests")
_DATA = {
    **_flags("data", "text_field", "prompt_field", "reply_field", "chat_template", "learn", data="sources"),
    **_flags("data", "shuffle", "skip_bad_rows", "max_length", "max_rows", "eval_fraction"),
}
_LENGTH = _flags("train", *LENGTHS, "batch_tokens")
_DISTILLATION = {
    **_flags("loss", "temperature", "ce_weight", loss="divergence"),
    **_flags("student", "keep_layers", "quantize", "weight_only"),
    **_flags("lora", lora_rank="rank"),
}
_RUN = {
    **_flags("optimizer", "lr"),
    **_flags("train", "micro_batch_tokens", "seed", "workers", "save_every"),
    **_flags("eval", eval_every="every"),
    **_flags("train", skip_document="skip_documents"),
}
_SEVERAL_CACHES = _flags("train", "combine") | _flags("train", "follow", weight="weights")
_LOADING = _keys("student", *ModelSettings.model_fields)
_TRAINING = ("student", "lora", "loss", "optimizer", "train", "eval", "log", "export.format", "export.dtype", "storage")

DEMO = Command("demo", "demo", DemoOptions, reads=())
DISTILL = Command(
    "distill",
    "distill",
    DistillOptions,
    flags={
        **_TEACHER,
        **_STUDENT,
        **_DATA,
        **_flags("distill", "out", "keep_replies", "on_policy"),
        **_CONTEXT,
        **_CONSTRAINT,
        **_flags("sample", "max_new_tokens", "temperature"),
        **_flags("answers", test="data"),
        **_ANSWERS,
        **_flags("prune", *PRUNED_SIZES),
        **_LENGTH,
        **_flags("optimizer", "lr"),
        **_flags("loss", "ce_weight"),
        **_flags("student", "quantize", "weight_only"),
        **_flags("lora", lora_rank="rank"),
        **_flags("train", "seed", "workers"),
    },
    reads=(*_TRAINING, "distill", "teacher", "data", "sample", "cache", "prune", "answers", "export"),
    refuses=(
        *(f"{table}.out" for table in ("sample", "cache", "prune", "train", "export")),
        *_keys("train", "manifests", "combine", "weights", "follow"),
        *_keys("cache", "tokens_only", "for_draft", "like", "nodes"),
        *("teacher.text_only", "answers.held_out"),
    ),
    help={
        "teacher": "The teacher: a Hub id, a local folder, or a model's name on --server.",
        "student": "The model to train: a Hub id or a local folder.",
        "server": "The URL of a chat endpoint that writes the replies. The student then learns from the text alone.",
        "temperature": "The temperature at which the teacher writes its replies: by default 0, which is greedy.",
        "test": "A file of prompts on which to judge the student, in place of held-out rows of --data.",
        "ce_weight": "The weight of cross-entropy on the teacher's replies, beside forward KL: by default 0.5.",
        "epochs": "Passes over the data: by default 1, and up to 5 for little data.",
        "batch_tokens": "Tokens per step: by default as in `train`, and for little data enough for about 64 steps.",
    },
)
CACHE = Command(
    "cache",
    "build_cache",
    DryRunOptions,
    flags={
        **_TEACHER,
        **_CONTEXT,
        **_DATA,
        **_flags("cache", "out", "max_tokens", "top_k", "tail", "temperature", "exact", "tokens_only", "like", "reuse"),
        **_flags("cache", "hidden", "for_draft", "workers", "unit_rows", "shard_size", "nodes", "node_rank", "publish"),
        **_flags("teacher", "batch_tokens"),
    },
    reads=("teacher", "teachers", "data", "cache", "storage"),
    help={"dry_run": "Estimate the cache's tokens, size and time from a sample, and write nothing."},
)
INSPECT = Command("inspect", "inspect", InspectOptions)
SELECT = Command(
    "select",
    "select",
    Options,
    flags={
        **_flags("select", "out"),
        **_flags("select", "without", "max_length", "max_tokens", "seed", "drop_context", source="sources"),
        **_flags("select", "workers", "publish"),
    },
    reads=("select", "storage"),
)
TRAIN = Command(
    "train",
    "train",
    DryRunOptions,
    flags=_MANIFEST | _STUDENT | _flags("train", "out") | _LENGTH | _DISTILLATION | _RUN | _SEVERAL_CACHES,
    reads=(*_TRAINING, "answers", "data"),
)
EVAL = Command(
    "eval",
    "evaluate",
    EvalOptions,
    flags={
        **_flags("loss", "temperature"),
        **_flags("train", "micro_batch_tokens"),
        **_flags("answers", "data", "max_new_tokens", max_prompts="prompts"),
        **_ANSWERS,
        **_flags("data", "prompt_field", "reply_field"),
        **_flags("teacher", "engine", "server"),
        **_CONTEXT,
    },
    reads=(
        *_LOADING,
        *_keys("student", *MODEL_CHANGES),
        *_keys("loss", "temperature", "beta", "skew", "skip_first"),
        *_keys("train", "manifests", "micro_batch_tokens", "seed"),
        *("teacher", "eval.manifest", "answers", "data", "sample.batch_size", "storage"),
    ),
)
EXPORT = Command(
    "export",
    "export",
    Options,
    flags=_flags("export", "out", "checkpoint", "format", "dtype"),
    reads=("export", "student.model", "student.trust_remote_code", "storage"),
)
SAMPLE = Command(
    "sample",
    "sample",
    Options,
    flags={
        **_STUDENT,
        **_TEACHER,
        **_CONTEXT,
        **_CONSTRAINT,
        **_DATA,
        **_flags("sample", "out", "max_new_tokens", "temperature", "top_p", "samples", "batch_size", "seed"),
    },
    reads=(
        *_LOADING,
        *_keys("student", *MODEL_CHANGES),
        *_keys("teacher", *ENGINE_KEYS),
        *("data", "sample", "train.seed", "storage"),
    ),
    help={
        "student": "The student that answers: a Hub id or a folder.",
        "teacher": "The teacher that answers, in place of a student: a Hub id or a folder.",
    },
)
SAMPLE_TEACHER = Command("sample --teacher", "sample", Options, reads=("teacher", "data", "sample", "storage"))
ROUNDS = Command(
    "rounds",
    "rounds",
    Options,
    flags={
        **_STUDENT,
        **_TEACHER,
        **_CONTEXT,
        **_DATA,
        **_flags("train", "out"),
        **_flags("rounds", "rounds", "prompts", "fixed_share", "student_engine", steps_per_round="steps"),
        **_flags("sample", "max_new_tokens"),
        **_DISTILLATION,
        **_RUN,
    },
    reads=(*_TRAINING, "teacher", "teachers", "data", "cache", "sample", "rounds"),
    refuses=(
        *_keys("train", "manifests", "combine", "weights", *LENGTHS, "batch_tokens", "shuffle_units", "follow"),
        *_keys("cache", "out", "tokens_only", "for_draft", "like", "reuse", "unit_rows", "workers", "nodes", "publish"),
        *("eval.manifest", "sample.out", "sample.samples"),
    ),
    help={"temperature": "The temperature of the divergence: by default 1. Sampling uses `sample.temperature`."},
)
PRUNE = Command(
    "prune",
    "prune",
    Options,
    flags={
        **_MANIFEST,
        **_STUDENT,
        **_flags("prune", "out", *PRUNED_SIZES, "tokens"),
        **_flags("train", "seed"),
    },
    reads=(
        *_LOADING,
        *_keys("train", "manifests", "micro_batch_tokens", "gradient_checkpointing", "seed"),
        *("prune", "eval.max_tokens", "storage"),
    ),
    help={
        "manifest": "The cache that guides the pruning: a manifest file, a folder or a URL.",
        "student": "The model to prune: a Hub id or a folder.",
        "seed": "Seeds the choice of calibration tokens.",
    },
)
DRAFT = Command(
    "draft",
    "train_draft",
    DryRunOptions,
    flags={
        **_MANIFEST,
        **_flags("train", "out"),
        **_flags("draft", "method", "depth", "blocks", "vocab_size", "loss", "init"),
        **_LENGTH,
        **_RUN,
        **_SEVERAL_CACHES,
    },
    reads=(
        *("draft", "optimizer", "train", "eval", "storage"),
        *_keys("log", *(name for name in LogSettings.model_fields if name != "example_tokens")),
    ),
    help={"lr": "The peak learning rate. By default it is 0.6 divided by the teacher's hidden size."},
)
RETOKENIZE = Command(
    "retokenize",
    "retokenize",
    Options,
    flags=_flags("retokenize", "tokenizer", "out", "data", "chat_template", "max_length", "workers", "publish"),
    reads=("retokenize", "student.trust_remote_code", "storage"),
)
SERVE = Command("serve", "serve", ServeOptions)
_IMPORTED = {
    "data": ("eval_fraction", "max_rows", "skip_bad_rows"),
    "cache": ("out", "temperature", "seed", "unit_rows", "shard_size", "codec", "publish", "project", "experiment"),
}
IMPORT = Command(
    "import",
    "import_cache",
    Options,
    flags={
        **_flags("teacher", "tokenizer", teacher="model"),
        **_flags("cache", "out", "temperature", "unit_rows"),
        **_flags("imports", "config", "prompts", "template"),
        **_flags("data", *_IMPORTED["data"]),
    },
    reads=("imports", "teacher", "data", "cache", "storage"),
    refuses=tuple(
        f"{table}.{name}"
        for table, settings in (("data", DataSettings), ("cache", CacheSettings))
        for name in settings.model_fields
        if name not in _IMPORTED[table]
    ),
    help={
        "teacher": "The teacher's name, to record in the cache.",
        "tokenizer": "The teacher's tokenizer: a Hub id or a folder.",
        "temperature": "The temperature at which the imported values were captured.",
    },
)
BENCH = Command(
    "bench",
    "bench",
    BenchOptions,
    flags=_flags("data", "prompt_field", data="sources") | _flags("teacher", "engine") | _CONTEXT,
    reads=("teacher", "data", "storage"),
)
RUNS = Command("runs", "runs", RunsOptions, reads=())
REPAIR = Command("repair", "repair", RepairOptions)

COMMANDS = (
    *(DEMO, DISTILL, CACHE, INSPECT, SELECT, TRAIN, EVAL, EXPORT, SAMPLE),
    *(ROUNDS, PRUNE, DRAFT, RETOKENIZE, SERVE, IMPORT, REPAIR, BENCH, RUNS),
)

"""The tables that describe a run: its loss, optimiser, length, evaluation and logging, and on-policy sampling."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, JsonValue, model_validator

from cachepipe.config.base import Changeable, Names, Numbers, Section, Seed, TokenCount, one_or_many
from cachepipe.config.teacher import OURS_IN_VLLM, VLLM_SIZES
from cachepipe.core.divergences import DivergenceName

FEWEST_SHUFFLE_UNITS, MOST_SHUFFLE_UNITS = 8, 64  # the range of train.shuffle_units where it is not set
LONG_RUN_EVAL_EVERY = 500  # the most that eval.every is where it is not set
LENGTHS = ("steps", "epochs", "max_tokens")  # the ways to give a run's length


class LossSettings(Section):
    """The loss: (1 - ce_weight) x T^2 x divergence + ce_weight x cross-entropy + hidden_weight x hidden-state loss."""

    divergence: DivergenceName = "forward_kl"
    """The divergence to minimise. `forward_kl` is KL(teacher, student)."""
    beta: float = Field(default=0.5, gt=0, lt=1)
    """The teacher's weight in the mixture of `jsd`. Near 0 it acts like forward KL, and near 1 like reverse KL."""
    skew: float = Field(default=0.1, gt=0, lt=1)
    """The teacher's weight in the mixture of `skew_kl`. Near 0 it acts like forward KL."""
    control_variate: bool = True
    """Reduce the variance of forward KL's gradient on sampled targets. Needs the `sparse/2` codec."""
    tail_weight: float = Field(default=1.0, gt=0, le=4)
    """The weight of the tail's term in that gradient. The default is 1, or 1.5 with `--epochs` of 3 or more."""
    temperature: float | None = Field(default=None, gt=0)
    """The temperature of the divergence: by default the cache's. Only an exact cache allows a different one."""
    ce_weight: float | None = Field(default=None, ge=0, le=1)
    """The weight of cross-entropy on the text, from 0 to 1: by default 0, or 1 for a cache without targets."""
    skip_first: int = Field(default=0, ge=0)
    """Compute no loss at this many positions at the start of each document."""
    hidden: Names = Field(default=[])
    """Pairs of a stored teacher layer and the student layer that should match it, such as `9:4,final:final`."""
    hidden_loss: Literal["mse", "cosine"] = "mse"
    """How hidden states are compared, after normalisation and a learned projection."""
    hidden_weight: float = Field(default=1.0, gt=0)
    """The weight of the hidden-state loss, which is the mean over the pairs."""

    def teacher_share(self, divergence: str) -> float:
        """The teacher's share of the mixture in this divergence, if it has one."""
        return self.skew if divergence == "skew_kl" else self.beta

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if pair := next((pair for pair in self.hidden if pair.count(":") > 1), None):
            raise ValueError(f"hidden has {pair!r}. Write each pair as the teacher's layer, a colon, and the student's")
        if not self.control_variate:
            self.refuse_changed("tail_weight", because="without control_variate")
        if not self.hidden:
            self.refuse_changed("hidden_loss", "hidden_weight", because="without hidden")
        return self


class OptimizerSettings(Section):
    """The optimiser and its learning-rate schedule."""

    name: Literal["adamw", "muon"] = "adamw"
    """The optimiser. `muon` trains the matrices in the blocks with Muon, and the other weights with AdamW."""
    lr: float = Field(default=1e-4, ge=0)
    """The peak learning rate. For a quantised copy of its teacher, the default is 1e-5 at 4 bits, and 2e-6 at 8."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.95)
    """AdamW's decay rates. They do not apply to the matrices that Muon trains."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon. It does not apply to the matrices that Muon trains."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Weight decay for matrices. Norms and biases have none."""
    clip: float = Field(default=1.0, ge=0)
    """The maximum gradient norm. 0 turns clipping off."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The schedule after warm-up. `wsd` holds the peak rate, and decays it linearly at the end."""
    decay_ratio: float = Field(default=0.2, gt=0, lt=1)
    """The final fraction of the run over which `wsd` decays the learning rate."""
    warmup_steps: int | None = Field(default=None, ge=0)
    """The length of the linear warm-up: by default 5% of the run."""
    final_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """The final learning rate, as a fraction of the peak."""
    new_layer_lr_ratio: float = Field(default=1.0, gt=0)
    """Multiplies the learning rate of grown and reset blocks."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.schedule == "constant":
            self.refuse_changed("final_lr_ratio", because="with a constant schedule")
        if self.schedule != "wsd":
            self.refuse_changed("decay_ratio", because='without schedule = "wsd"')
        return self


def _split_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value


class TrainSettings(Section):
    """The data, length and resources of a training run."""

    manifests: Changeable[Annotated[list[str], BeforeValidator(one_or_many)]] = Field(default=[])
    """A cache to train from: a manifest file, a folder or a URL."""
    combine: Literal["join", "mix"] | None = None
    """How to use several caches: `join` several teachers of the same documents, or `mix` different data."""
    weights: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_split_commas)] = Field(default=[])
    """One weight per cache, in order. By default equal for `join`, and proportional to size for `mix`."""
    out: Changeable[str | None] = None
    """The run's folder."""
    steps: Changeable[int | None] = Field(default=None, ge=1)
    """The number of optimiser steps."""
    epochs: Changeable[int | None] = Field(default=None, ge=1)
    """The number of passes over the cache: by default 1, unless the length is given in steps or tokens."""
    max_tokens: Changeable[TokenCount | None] = None
    """Stop after this many tokens, such as `"10B"`. Prompt tokens count too."""
    batch_tokens: int = Field(default=16384, ge=1)
    """A step takes documents until it has this many tokens: by default 16,384, more on many GPUs, and less for a short
    run unless `--steps` is given."""
    micro_batch_tokens: Changeable[int | None] = Field(default=None, ge=1)
    """Tokens per forward pass, where a token of a shared prefix counts as 1/8. By default 1,024 to 8,192 on a CPU, and
    chosen from the memory on a GPU."""
    seed: Seed = 0
    """Seeds the data order, new weights and dropout."""
    shuffle_units: int = Field(default=FEWEST_SHUFFLE_UNITS, ge=1)
    """Documents are shuffled within a window of this many units. The default is from 8 to 64."""
    workers: Changeable[int | None] = Field(default=None, ge=1)
    """Processes on this node: by default one per GPU, or one on a CPU."""
    parallel: Changeable[Literal["ddp", "fsdp"]] = "ddp"
    """With several processes, `ddp` copies the student and `fsdp` shards it."""
    gradient_checkpointing: Changeable[bool] = False
    """Recompute each block in the backward pass to save memory. By default only if memory is short."""
    device_memory: Changeable[ByteSize | None] = Field(default=None, gt=0)
    """The memory per device that defaults and `--dry-run` plan for. By default all of it."""
    rank_timeout: Changeable[float] = Field(default=120, gt=0)
    """End the job if a rank is silent for this many seconds, or if no rank progresses for three times as long."""
    compile: Changeable[bool] = False
    """Run the blocks through `torch.compile`, in place of the fused kernels."""
    tf32: Changeable[bool] = True
    """Allow TF32 on a GPU, for a student that computes in fp32."""
    save_every: Changeable[int] = Field(default=500, ge=0)
    """Steps between checkpoints. With 0, save only at the end of each epoch and when stopped."""
    keep_checkpoints: Changeable[int] = Field(default=2, ge=1)
    """The number of checkpoints to keep on disk."""
    follow: Changeable[bool] = False
    """Start training while the cache is still being written. Needs a length in steps or tokens."""
    follow_timeout: Changeable[float] = Field(default=3600, gt=0)
    """With `follow`, the seconds to wait for the next unit."""
    skip_documents: Changeable[Annotated[list[str], BeforeValidator(one_or_many)]] = Field(default=[])
    """A document to leave out of training, by its name in messages, such as `chats.jsonl:12`."""
    skip_steps: Changeable[Numbers] = Field(default=[])
    """Steps, counted from 1, whose batches are skipped without an update."""

    @property
    def length(self) -> tuple[str, int]:
        """How long the run is, such as ("steps", 100)."""
        if self.max_tokens:
            return "tokens", self.max_tokens
        return ("steps", self.steps) if self.steps else ("epochs", self.epochs or 1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(given := [key for key in LENGTHS if getattr(self, key)]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        if self.follow and not (self.steps or self.max_tokens):
            raise ValueError("follow needs --steps or --max-tokens, since the size of a growing cache is not known")
        return self


class EvalSettings(Section):
    """Held-out evaluation during training."""

    every: Changeable[int | None] = Field(default=None, ge=0)
    """Steps between evaluations: by default 500, and fewer in a short run. With 0, only at the start and the end."""
    max_tokens: int = Field(default=65536, ge=0)
    """Evaluate on whole documents up to this many loss tokens. 0 turns evaluation off."""
    manifest: Changeable[str | None] = None
    """Evaluate on all documents of this cache, in place of the eval split."""


class LogSettings(Section):
    """What a run records."""

    every: int = Field(default=1, ge=1)
    """Steps between lines of `metrics.jsonl`."""
    experiments: str | None = None
    """A file that gains one summary line for each run. By default `experiments.jsonl` beside the run's folder."""
    tensorboard: bool = False
    """Write TensorBoard events in the run's folder."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project."""
    example_tokens: int = Field(default=32, ge=0)
    """The length of the sample texts in `report.html`, from before and after training. 0 leaves them out."""
    profile_steps: Numbers = Field(default=[])
    """Write a torch.profiler trace of each of these steps, counted from 1."""


def _as_choices(value: object) -> object:
    """Split a single text at its commas. The items of a longer list are kept whole, so they may hold commas."""
    items = one_or_many(value)
    if not (isinstance(items, list) and items):
        return items
    texts = str(items[0]).split(",") if len(items) == 1 else map(str, items)
    if len(choices := list(dict.fromkeys(filter(None, map(str.strip, texts))))) < 2:
        raise ValueError("give at least two different choices, such as yes,no")
    return choices


class SampleSettings(Section):
    """How a model answers prompts, in `sample` and `rounds`."""

    out: str | None = None
    """The JSON Lines file for the replies."""
    temperature: float = Field(default=1.0, ge=0)
    """The sampling temperature. 0 is greedy decoding."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling: draw only from the likeliest tokens whose probabilities sum to this."""
    samples: int = Field(default=1, ge=1, le=1024)
    """Replies per prompt. Only `sample` reads this."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """The maximum tokens in a reply. By default all the room that the prompt leaves in `--max-length`."""
    batch_size: int | None = Field(default=None, ge=1)
    """Prompts per generation batch: by default 16 on a CPU, and up to 128 on a GPU."""
    seed: Seed = 0
    """Seeds the replies."""
    choices: Annotated[list[str], BeforeValidator(_as_choices)] = Field(default=[])
    """Allow only these replies, such as `yes,no`."""
    json_schema: str | None = None
    """A file with the JSON Schema that every reply must follow."""

    def identity(self) -> dict[str, Any]:
        """Return the settings that decide the replies. `sample` adds any constraint, by its content."""
        return self.model_dump(exclude={"out", "batch_size", "choices", "json_schema"})

    @property
    def is_unaltered(self) -> bool:
        """Whether each token is drawn from the model's own distribution."""
        return self.temperature == self.top_p == 1 and not self.choices and self.json_schema is None

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        if self.choices and self.json_schema is not None:
            raise ValueError("choices and json_schema are both set; leave one out")
        return self

    def longest_reply(self, room: int) -> int:
        """Return the most tokens that a reply may have, if its prompt leaves this much room."""
        return min(self.max_new_tokens or room, room)


class RoundsSettings(Section):
    """On-policy training. In each round the student samples, the teacher scores, and the student trains."""

    rounds: int = Field(default=100, ge=1)
    """The number of rounds."""
    prompts: int = Field(default=32, ge=1)
    """Prompts per round."""
    steps: int = Field(default=1, ge=1)
    """Optimiser steps per round. 1 is fully on-policy."""
    fixed_share: float = Field(default=0.0, ge=0, le=1)
    """The fraction of rows that keep the data's own reply, in place of the student's."""
    eval_prompts: int = Field(default=32, ge=0)
    """The maximum number of held-out prompts that the student answers in an evaluation."""
    sparse: bool = False
    """Use the sparse targets that `[cache]` describes, in place of exact ones."""
    student_engine: Changeable[Literal["transformers", "vllm"]] = "transformers"
    """The library in which the student samples. `vllm` takes the new weights after each round."""
    vllm: Changeable[dict[str, JsonValue]] = Field(default={})
    """Arguments for the student's vLLM, such as `{ gpu_memory_utilization = 0.5 }`. That share is 0.3 by default."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps > self.prompts:
            raise ValueError("a round needs at least as many prompts as steps")
        if "hf_token" in self.vllm:
            raise ValueError(
                "vllm.hf_token cannot be set, since files would record it. vLLM needs none for the student"
            )
        if fixed := self.vllm.keys() & {
            *OURS_IN_VLLM,
            *VLLM_SIZES,
            "worker_extension_cls",
            "model_weights",
            "hf_config_path",
        }:
            raise ValueError(f"vllm.{min(fixed)} cannot be set, since each rank serves its own copy of the student")
        return self

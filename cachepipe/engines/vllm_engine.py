"""vLLM as a library. It is imported only here, and only when an engine starts."""

import atexit
import dataclasses
import difflib
import gc
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from itertools import count, zip_longest
from multiprocessing import active_children
from pathlib import Path
from typing import Any

import torch

from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.documents import Reply, Tokenized
from cachepipe.core.images import Spans
from cachepipe.core.prefixes import Ids
from cachepipe.engines import vllm_taps
from cachepipe.engines.base import EngineError, Sampling, States, checked_reply, require_echo
from cachepipe.engines.long_rope import cure_for_length
from cachepipe.engines.prefix_cache import readable_block_size
from cachepipe.errors import InputError, first_line, missing_extra
from cachepipe.models.devices import compute_dtype
from cachepipe.models.loading import ModelSource
from cachepipe.models.processor import Processor
from cachepipe.runtime.liveness import note_progress
from cachepipe.runtime.signals import StoppedError, stop_requested

log = logging.getLogger(__name__)
TESTED_VERSIONS = (0, 33), (0, 36)  # the oldest and the newest. The extra in pyproject.toml allows the same range.
_TESTED = "{}.{} to {}.{}".format(*TESTED_VERSIONS[0], *TESTED_VERSIONS[1])
_DTYPE_NAMES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_NEVER = -100.0  # vLLM's lowest bias for a token
_MOST_GPU_SHARE = 0.92  # vLLM's own default
_WORKING_BYTES = 3 * 2**30  # on the first GPU, for our logits and for vLLM's own CUDA context
# With these, vLLM's processes would try to join the launcher's group instead of forming their own.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
_DEFAULT_VARIABLES = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
}


def vllm_version() -> str:
    """Return vLLM's version, or raise an error that says how to install it."""
    try:
        return version("vllm")
    except PackageNotFoundError:
        raise missing_extra("vllm", extra="vllm") from None


def precision(settings: TeacherSettings, device: torch.device) -> str:
    """Name what the engine will compute in, such as "bf16", or "bf16 with fp8" if it quantises while it loads."""
    dtype = str(settings.vllm.get("dtype") or _vllm_dtype(settings, device))
    quantized = [f"{settings.vllm['quantization']}"] if settings.vllm.get("quantization") else []
    return " with ".join([_DTYPE_NAMES.get(dtype, dtype), *quantized])


class VllmEngine:
    """An `Engine` on one or more of this machine's devices.

    With `taps`, it is a pooling engine, and gives the states that enter those blocks beside the final ones. With None
    it generates. Requests join the engine's queue at once. By default vLLM works through that in a process of its own,
    so it goes on while we use an earlier result. `table` is the recipe's table that has its `vllm` arguments.
    With a `processor`, texts may have images. vLLM expands their markers itself, and its tokens must then be ours.
    """

    name = "vLLM"

    def __init__(
        self,
        source: ModelSource,
        settings: TeacherSettings,
        devices: list[torch.device],
        taps: Sequence[int] | None,
        table: str = "teacher",
        processor: Processor | None = None,
    ) -> None:
        others = active_children()
        with _starting():
            arguments = engine_arguments(source, settings, devices, taps)
            arguments |= _image_arguments(source, settings, table) if processor else {}
            vllm = _import_vllm(needed=arguments.keys() - settings.vllm.keys())
            _require_known(settings, table, [field.name for field in dataclasses.fields(vllm.EngineArgs)])
            if taps is not None:
                arguments["pooler_config"] = vllm.config.PoolerConfig(task="token_embed", use_activation=False)
            try:
                self._engine = vllm.LLM(**arguments).llm_engine
            except Exception as error:
                cause = " ".join(str(error).split())[:600].rstrip(".") or type(error).__name__
                raise EngineError(
                    f"vLLM cannot start {source.name}: {cause}. See its log above. "
                    f"--set {table}.vllm.KEY=VALUE passes it any argument."
                ) from error
        self._vllm, self._processor = vllm, processor
        self._reaper = _reaper([child.pid for child in active_children() if child not in others and child.pid])
        self._numbers = count()
        self._waiting: dict[str, list[Any]] = {}  # a request's id -> the place for its output
        self.max_length: int = self._engine.model_config.max_model_len
        self._vocab_size: int = self._engine.model_config.get_vocab_size()
        self.cure_for_length = cure_for_length(source.config, self.max_length)
        self.block_size = readable_block_size(self._engine.vllm_config)
        atexit.register(self.close)
        if processor and devices[0].type == "cpu" and self._engine.model_config.is_mm_prefix_lm:
            self.close()
            raise InputError(
                f"{source.name} attends in both directions within an image, and vLLM does not do so on a CPU.",
                "Use --engine transformers.",
            )

    def states(
        self, texts: Sequence[Ids], salt: str | None = None, images: Sequence[Spans] = ()
    ) -> Callable[[], list[States]]:
        options = self._vllm.PoolingParams(task="token_embed", use_activation=False, skip_reading_prefix_cache=not salt)
        pending = [self._submit(text, options, salt, spans or ()) for text, spans in zip_longest(texts, images)]
        return lambda: [States(each.outputs.data, each.num_cached_tokens) for each in (wait() for wait in pending)]

    def reply(self, prompt: Ids, sampling: Sampling, images: Spans = ()) -> Callable[[], Reply]:
        structured = sampling.structured_outputs()
        options = self._vllm.SamplingParams(
            structured_outputs=self._vllm.sampling_params.StructuredOutputsParams(**structured) if structured else None,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            max_tokens=sampling.max_new_tokens,
            stop_token_ids=list(sampling.eos_ids),
            seed=sampling.seed,
            logprobs=0 if sampling.logprobs else None,
            logit_bias=dict.fromkeys(self._processor.reserved_ids, _NEVER) if self._processor else None,
            detokenize=False,
            output_kind=self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )
        wait = self._submit(prompt, options, images=images)

        def result() -> Reply:
            (output,) = wait().outputs
            ids, logprobs = output.token_ids, None
            if sampling.logprobs:
                logprobs = [listed[id_].logprob for listed, id_ in zip(output.logprobs, ids, strict=True)]
            return checked_reply(self.name, ids, logprobs, output.finish_reason, sampling, self._vocab_size)

        return result

    def reload(self, folder: Path) -> None:
        """Replace the weights with those in a folder, and forget the prefixes that the old ones computed."""
        with _explained():
            self._engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
            is_reset = self._engine.reset_prefix_cache()
        if not is_reset:
            raise EngineError("vLLM has kept prefixes that were computed with earlier weights. Run again to resume.")

    def weights_checksum(self) -> int:
        """Return the checksum of the weights that it serves. It must have the `vllm_checksum.Checksum` extension."""
        with _explained():
            return sum(self._engine.collective_rpc("weights_checksum"))

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._engine is not None:
            self._engine.engine_core.shutdown()
            self._reaper.kill()
            self._reaper.communicate()
            self._engine = None
            gc.collect()

    def _submit(self, input_ids: Ids, options: Any, salt: str | None = None, images: Spans = ()) -> Callable[[], Any]:
        request_id = str(next(self._numbers))
        place = self._waiting[request_id] = []
        prompt = self._prompt(input_ids, images, salt)
        with _explained():
            self._engine.add_request(request_id, prompt, options)

        def wait() -> Any:
            while not place:
                self._step()
            require_echo(self.name, input_ids, place[0].prompt_token_ids)
            return place[0]

        return wait

    def _prompt(self, input_ids: Ids, images: Spans, salt: str | None) -> Any:
        if not images:
            return self._vllm.inputs.tokens_input(input_ids.tolist(), cache_salt=salt)
        assert self._processor
        return {
            "prompt_token_ids": self._processor.with_markers(Tokenized.prompt(input_ids, images)),
            "multi_modal_data": {"image": [span.image.decode() for span in images]},
            "multi_modal_uuids": {"image": [span.image.key for span in images]},
        } | ({"cache_salt": salt} if salt else {})

    def _step(self) -> None:
        """Wait for the engine's next outputs, and put each in its request's place."""
        if stop_requested():
            raise StoppedError
        with _explained():
            outputs = self._engine.step()
        note_progress()
        for output in outputs:
            if output.finished:
                self._waiting.pop(output.request_id).append(output)


def engine_arguments(
    source: ModelSource, settings: TeacherSettings, devices: list[torch.device], taps: Sequence[int] | None
) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`. The user's override ours. Call this after our lm_head is on its GPU."""
    given: dict[str, Any] = dict(settings.vllm)
    if source.adapter_base:
        raise InputError(f"{source.name} is an adapter. For an engine, merge it with peft's merge_and_unload first.")
    if not getattr(source.config, "loads_in_vllm", True):
        raise InputError(
            f"{source.name} holds its experts in a form that vLLM may misread.",
            "Export its run with --format compressed-tensors, and give that folder.",
        )
    ours: dict[str, Any] = {
        "model": str(source.folder or source.name),
        "revision": source.revision,
        "tokenizer": source.settings.tokenizer,
        "trust_remote_code": source.settings.trust_remote_code,
        "dtype": _vllm_dtype(settings, devices[0]),
        "max_model_len": -1,  # the most that fits
        "generation_config": "vllm",  # and not the model's own sampling defaults
        "use_tqdm_on_load": False,
    }
    if devices[0].type == "cuda":
        if len(set(devices)) < settings.span:
            raise InputError(f"vLLM is to span {settings.span} GPUs, and this process has {len(set(devices))}.")
        free, total = torch.cuda.mem_get_info(devices[0])
        ours["gpu_memory_utilization"] = round(min(_MOST_GPU_SHARE, (free - _WORKING_BYTES) / total), 3)
        ours["device_ids"] = [device.index for device in devices]
        ours["tensor_parallel_size"] = len(devices) // given.get("pipeline_parallel_size", 1)
    if taps or not (settings.share_prefixes and source.settings.share_prefixes):
        ours["enable_prefix_caching"] = False  # otherwise vLLM turns it on for the models that support it
    if taps is not None:
        ours |= {"runner": "pooling", "convert": "embed"}
        given["hf_overrides"] = {"head_dtype": "model"} | given.get("hf_overrides", {})  # or states come in fp32
    if taps:
        if "worker_extension_cls" in given:
            raise InputError("--hidden needs teacher.vllm.worker_extension_cls for itself. Leave one of them out.")
        ours |= {"worker_extension_cls": f"{vllm_taps.__name__}.Taps", "enforce_eager": True}
        given["additional_config"] = given.get("additional_config", {}) | {vllm_taps.SETTING: list(taps)}
    return ours | given


def _image_arguments(source: ModelSource, settings: TeacherSettings, table: str) -> dict[str, Any]:
    """Return the arguments with which vLLM makes the same pixels as our processor.

    By default vLLM normalises pixels on the device, with a mean and a deviation that need not be the processor's.
    """
    ours = {"mm_processor_kwargs": source.settings.processor_kwargs or None, "mm_device_do_normalize": False}
    for key in ours.keys() & settings.vllm.keys():
        raise InputError(f"{table}.vllm.{key} would change the images unrecorded. Use {source.role}.processor_kwargs.")
    return ours


def _vllm_dtype(settings: TeacherSettings, device: torch.device) -> str:
    return str(compute_dtype(settings.dtype, device)).removeprefix("torch.")


def _import_vllm(*, needed: Set[str]) -> Any:
    """Import vLLM. Refuses a release that lacks one of the `needed` engine arguments, or a function that we call."""
    installed = vllm_version()
    cure = f"cachepipe is tested with vLLM {_TESTED}. In your copy of cachepipe, run: pip install '.[vllm]'"
    try:
        import vllm
        from vllm.inputs import tokens_input  # noqa: F401

        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    except ImportError as error:
        raise InputError(f"vLLM {installed} cannot be used: {first_line(error).rstrip('.')}. {cure}") from None
    if missing := needed - known:
        raise InputError(f"vLLM {installed} cannot be used: its engine has no argument {min(missing)}. {cure}")
    if not TESTED_VERSIONS[0] <= tuple(map(int, re.findall(r"\d+", installed)[:2])) <= TESTED_VERSIONS[1]:
        log.warning("vLLM %s is installed, and %s", installed, cure)
    return vllm


def _require_known(settings: TeacherSettings, table: str, known: list[str]) -> None:
    for key in settings.vllm.keys() - known:
        (nearest,) = difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise InputError(f"{table}.vllm.{key} is not an argument of vLLM's engine. Did you mean {nearest}?")


def _reaper(pids: list[int]) -> subprocess.Popen[bytes]:
    """Start a watcher that kills vLLM's processes when this one ends. They would otherwise keep the GPUs."""
    words = ["sh", "-c", 'read -r _; kill -9 "$@"', "reaper", *map(str, pids)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)


@contextmanager
def _starting() -> Iterator[None]:
    """Keep vLLM's processes from inheriting a launcher's variables, and from printing into the command's output."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_LAUNCHER_VARIABLES)}
    os.environ.update(_DEFAULT_VARIABLES | dict(os.environ))
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        os.environ.update(hidden)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if stop_requested():  # the signal has reached vLLM's own process too
            raise StoppedError from None
        raise EngineError(f"vLLM failed: {first_line(error).rstrip('.')}. Run again to resume.") from error

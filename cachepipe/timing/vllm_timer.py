"""Time a model in vLLM, which starts a new request as soon as an earlier one ends."""

import logging
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch

from cachepipe.core.prefixes import Ids
from cachepipe.engines.vllm_cpu_drafts import correct_key_norm
from cachepipe.engines.vllm_engine import VllmEngine
from cachepipe.errors import InputError
from cachepipe.timing.contenders import Contender
from cachepipe.timing.memory import weight_bytes
from cachepipe.timing.timer import Measurement, Memory, Workload

log = logging.getLogger(__name__)
_DRAFT_COUNTERS = ("vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens")


class BenchWorker:
    """A worker extension: vLLM adds it to the bases of its worker's class."""

    def cachepipe_weight_bytes(self: Any) -> int:
        return weight_bytes(model for model in (self.get_model(), self.get_draft_model()) if model is not None)

    def cachepipe_correct_key_norm(self: Any) -> bool:
        return correct_key_norm(self)


class VllmTimer(VllmEngine):
    """A `Timer`. Each reply's times are vLLM's own, which a `vllm serve` also records."""

    def __init__(
        self, contender: Contender, workload: Workload, temperature: float, devices: list[torch.device]
    ) -> None:
        measuring = {"disable_log_stats": False, "worker_extension_cls": f"{__name__}.{BenchWorker.__name__}"}
        if taken := contender.settings.vllm.keys() & measuring.keys():
            raise InputError(f"bench needs teacher.vllm.{min(taken)} for itself. Leave it out.")
        settings = contender.settings.model_copy(update={"vllm": contender.settings.vllm | measuring})
        super().__init__(contender.source, settings, devices, None)
        self._workload, self._temperature, self._eos_ids = workload, temperature, contender.eos_ids
        self._salts = map(str, count(1))
        if contender.has_block_draft and devices[0].type == "cpu":
            corrected = all(self._engine.collective_rpc(BenchWorker.cachepipe_correct_key_norm.__name__))
            log.warning(
                "On a CPU, vLLM can normalise a block draft's keys with the wrong gains. %s",
                "bench has corrected that, so `vllm serve` on a CPU may accept fewer tokens than it reports."
                if corrected
                else "bench cannot correct that in this release of vLLM, so the accepted length may be too low.",
            )

    def measure(self, count: int, concurrency: int) -> Measurement:
        workload, salt = self._workload, next(self._salts)  # only requests with the same salt share prefixes
        self._request(workload.primer, 1, 0, salt)()
        before, pending = self._draft_counts(), list[Callable[[], Any]]()
        started = time.perf_counter()
        for number in range(count):
            while len(self._waiting) >= concurrency:
                self._step()
            pending.append(self._request(workload.prompts[number], workload.limits[number], number, salt))
        outputs = [wait() for wait in pending]
        seconds = time.perf_counter() - started
        times = [output.metrics for output in outputs]
        drafts, accepted = (now - earlier for now, earlier in zip(self._draft_counts(), before, strict=True))
        return Measurement(
            seconds,
            latencies=[each.first_token_latency + each.last_token_ts - each.first_token_ts for each in times],
            first_tokens=[each.first_token_latency for each in times],
            replies=[np.array(output.outputs[0].token_ids, np.int64) for output in outputs],
            drafts=drafts,
            accepted=accepted,
        )

    def memory(self) -> Memory:
        """Count only the weights. vLLM fills the rest of the device with its KV cache, whatever the model's size."""
        return Memory(sum(self._engine.collective_rpc(BenchWorker.cachepipe_weight_bytes.__name__)), None)

    def _request(self, prompt: Ids, limit: int, seed: int, salt: str) -> Callable[[], Any]:
        if len(prompt) + limit > self.max_length:
            raise InputError(
                f"A prompt and its reply may take {len(prompt) + limit} tokens, and the engine takes only "
                f"{self.max_length}. {self.cure_for_length}"
            )
        options = self._vllm.SamplingParams(
            temperature=self._temperature,
            max_tokens=limit,
            stop_token_ids=self._eos_ids,
            seed=seed,
            detokenize=False,
            output_kind=self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )
        return self._submit(prompt, options, salt)

    def _draft_counts(self) -> list[int]:
        metrics = self._engine.get_metrics()
        return [sum(each.value for each in metrics if each.name == name) for name in _DRAFT_COUNTERS]

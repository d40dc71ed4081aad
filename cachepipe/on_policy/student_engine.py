"""The student's copy in vLLM, which samples for `rounds` and takes the trainer's weights whenever they change."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.documents import Reply
from cachepipe.core.prefixes import Ids
from cachepipe.engines import vllm_checksum
from cachepipe.engines.base import EngineError, Sampling
from cachepipe.engines.vllm_engine import VllmEngine
from cachepipe.models.lazy import read, releasing_memory
from cachepipe.models.loading import ModelSource
from cachepipe.models.weight_files import open_weights
from cachepipe.runtime.durable import writing_folder
from cachepipe.sampling.repliers import EngineReplier, Question
from cachepipe.student.export import write_for_engine
from cachepipe.student.objective import DistillObjective
from cachepipe.training.distributed import DistContext
from cachepipe.training.parallel import reshard, with_whole_tensors

_GPU_SHARE = 0.3  # the trainer, and perhaps a teacher, need the rest
_PROBE_TOKENS = 16  # of the probe's prompt, and of its reply
_FP32_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.25  # nats per token, between the engine's and the trainer's probabilities


class StudentEngine:
    """Each rank has its own engine on its own device. Rank 0 writes the weights under `scratch`, and all load them.

    Two checks follow each update. The engine's log-probabilities must be the trainer's, which shows that it computes
    the same model. One step may change them by less than rounding does, so a checksum shows that they arrived.
    """

    def __init__(self, recipe: Recipe, objective: DistillObjective, dist: DistContext, scratch: Path) -> None:
        self._recipe, self._objective, self._dist, self._scratch = recipe, objective, dist, scratch
        self._engine: VllmEngine | None = None
        self._step: int | None = None  # after which its weights were written
        self._written = self._served = 0  # the checksums of those files, and of the engine's weights

    def update(self, probe: Ids) -> None:
        """Give the engine the trainer's weights, unless it has them. All ranks must call this."""
        if self._step == (step := self._objective.step):
            return
        folder = self._scratch / f"student-{step}"
        self._write(folder)
        written = self._dist.on_main(partial(_checksum_of_files, folder))
        self._dist.together(partial(self._load, folder, written))
        self._check_outputs(probe[:_PROBE_TOKENS])
        self._dist.on_main(partial(shutil.rmtree, self._scratch / f"student-{self._step}", ignore_errors=True))
        self._step = step

    def answer(self, questions: Sequence[Question], eos_ids: Sequence[int], vocab_size: int) -> list[Reply]:
        assert self._engine
        return EngineReplier(self._engine, self._recipe.sample, eos_ids, vocab_size, ahead=0).start(questions)()

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    @releasing_memory()
    def _write(self, folder: Path) -> None:
        objective = self._objective

        def write(weights: dict[str, Tensor]) -> None:
            with writing_folder(folder), objective.backbone.plain():
                write_for_engine(objective.student, weights, folder, objective.dtype)

        with_whole_tensors(dict(objective.model.state_dict()), write, self._dist)

    def _load(self, folder: Path, written: int) -> None:
        if self._engine is None:
            self._engine = self._start(folder)
            self._written, self._served = written, self._engine.weights_checksum()
            return
        self._engine.reload(folder)
        served = self._engine.weights_checksum()
        # The checksums are equal if vLLM keeps this architecture's weights as they are. Otherwise they change together.
        is_current = (
            served == written
            if self._served == self._written
            else (served == self._served) == (written == self._written)
        )
        if not is_current:
            raise EngineError(
                f"vLLM is stale: it does not hold the student's weights of step {self._objective.step}.",
                "Run again to resume, or use --student-engine transformers.",
            )
        self._written, self._served = written, served

    def _start(self, folder: Path) -> VllmEngine:
        student, device = self._recipe.student, self._dist.device
        arguments = {"gpu_memory_utilization": _GPU_SHARE} if device.type == "cuda" else {}
        extension = {"worker_extension_cls": f"{vllm_checksum.__name__}.Checksum"}
        settings = TeacherSettings(
            engine="vllm",
            dtype=student.dtype,
            trust_remote_code=student.trust_remote_code,
            share_prefixes=student.share_prefixes,
        ).model_copy(update={"vllm": arguments | self._recipe.rounds.vllm | extension})
        return VllmEngine(ModelSource(str(folder), "student", settings), settings, [device], None, table="rounds")

    def _check_outputs(self, prompt: Ids) -> None:
        """Have the engine sample a short reply, and compare its log-probabilities with the trainer's."""
        engine, objective = self._engine, self._objective
        assert engine
        sampling = Sampling(temperature=1, top_p=1, max_new_tokens=_PROBE_TOKENS, eos_ids=(), seed=0, logprobs=True)
        ids, logprobs = self._dist.together(lambda: engine.reply(prompt, sampling)())
        logits = objective.outputs(torch.from_numpy(np.append(prompt, ids)))[len(prompt) - 1 : -1]
        reshard(objective)
        expected = logits.float().cpu().log_softmax(1).numpy()[np.arange(len(ids)), ids]
        gap = self._dist.max(float(np.abs(expected - logprobs).mean()))
        if not gap <= (_FP32_TOLERANCE if objective.dtype == torch.float32 else _HALF_TOLERANCE):
            error = EngineError(
                f"vLLM does not serve the student in training: their log-probabilities differ by {gap:.2g} nats.",
                "Check rounds.vllm, or use --student-engine transformers.",
            )
            error.on_all_ranks = True
            raise error


def _checksum_of_files(folder: Path) -> int:
    weights = (weight for path in folder.glob("*.safetensors") for weight in open_weights(path).values())
    return vllm_checksum.checksum(map(read, weights))

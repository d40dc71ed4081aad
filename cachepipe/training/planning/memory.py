"""Estimate the peak memory of one rank, from the objective's shapes and the run's settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import nn

from cachepipe.config.training import OptimizerSettings, TrainSettings
from cachepipe.training.data.caches import TrainingData, expected_counts
from cachepipe.training.data.collate import default_micro_batch_tokens
from cachepipe.training.muon import WORKING_COPIES, muon_matrices
from cachepipe.training.objective import Objective
from cachepipe.training.optimizer import state_bytes
from cachepipe.training.planning.hardware import Hardware, resident_memory

_GPU_RUNTIME_BYTES = 2 * 10**9  # the CUDA context, and the workspaces of cuBLAS and NCCL
_CPU_RUNTIME_BYTES = 100 * 10**6  # what the libraries add to this process once they compute
_USABLE = 0.9  # the rest is left for fragmentation, and for the error of the estimate


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]  # what is in memory at the peak -> bytes
    available: int
    traced: bool  # false if the activations follow from a rule of thumb

    @property
    def total(self) -> int:
        return round(sum(self.parts.values()))

    @property
    def fits(self) -> bool:
        return self.total <= _USABLE * self.available


class MemoryModel:
    """Estimates a run's memory for any settings. The objective may be on the meta device.

    The activations are traced if `always_trace`, or if a rule of thumb does not leave ample room.
    """

    def __init__(
        self, objective: Objective, data: TrainingData, optimizer: OptimizerSettings, *, always_trace: bool = False
    ) -> None:
        self._objective, self._always_trace = objective, always_trace
        self._optimizer_bytes, matrices = state_bytes(objective, optimizer), muon_matrices(objective, optimizer)
        self._update_bytes = WORKING_COPIES * max((weight.nbytes for weight in matrices.values()), default=0)
        self._footprint = cache(objective.costs().footprint)
        self._resident = resident_memory()  # before tracing adds to it
        self.longest_document, self._mean_length = data.longest_document(), data.mean_length()
        self._state_bytes = self._unit_bytes = 0.0  # for a token, and for a unit's tables
        for ledger, (tables, states) in zip(data.ledgers, data.bytes_per_pass(objective.hidden_layers), strict=True):
            counts = expected_counts(ledger)
            self._state_bytes += states / (counts.tokens - counts.eval_tokens)
            self._unit_bytes += 0 if states else tables / (ledger.units() or 1)
        self._units = max(ledger.units() or 1 for ledger in data.ledgers)

    def estimate(self, settings: TrainSettings, hardware: Hardware) -> Estimate:
        rough = self._estimate(settings, hardware, traced=False)
        if not self._always_trace and rough.total + 3 * rough.parts["activations"] < _USABLE * hardware.memory:
            return rough
        return self._estimate(settings, hardware, traced=True)

    def _estimate(self, settings: TrainSettings, hardware: Hardware, *, traced: bool) -> Estimate:
        """Take the larger of two moments: when the loss is computed, and from the last gradient to the update."""
        objective, ranks = self._objective, hardware.world_size
        sharded = ranks > 1 and settings.parallel == "fsdp"
        shards, footprint = ranks if sharded else 1, self._footprint(sharded=sharded, traced=traced)
        share = settings.batch_tokens / ranks + self._mean_length
        budget = settings.micro_batch_tokens or default_micro_batch_tokens(hardware.device)
        tokens = max(self.longest_document, round(min(budget, share)))

        in_blocks = {weight for block in objective.blocks() for weight in block.parameters()}
        outside = [weight for weight in objective.parameters() if weight not in in_blocks]
        gradients = _gradient_bytes(objective.parameters()) / shards
        static = {
            "weights": sum(weight.nbytes for weight in objective.parameters()) / shards
            + sum(buffer.nbytes for buffer in objective.buffers()),
            "optimizer": self._optimizer_bytes / shards,
            "runtime": _GPU_RUNTIME_BYTES,
        }
        if hardware.device.type == "cpu":  # two steps' states and two windows' tables, besides the process itself
            data = 2 * share * self._state_bytes + min(2 * settings.shuffle_units, self._units) * self._unit_bytes
            static["runtime"] = self._resident + _CPU_RUNTIME_BYTES + data
        # At the end of the backward pass, the gradients of the embeddings and the lm_head are new and whole.
        fresh = _gradient_bytes(outside)
        if sharded:  # FSDP holds the root's weights, a block's, and the next block's twice, as it fetches them
            gathered = partial(_bytes_in, objective.gather_dtype)
            block = max(gathered(each.parameters()) for each in objective.blocks())
            static["gathered weights"] = gathered(outside) + 3 * block
            fresh += gathered(weight for weight in outside if weight.requires_grad)

        computed = max(min(self.longest_document, footprint.most_per_document or tokens), round(min(budget, share)))
        saved = [block.bytes(computed, self.longest_document) for block in footprint.activations.blocks]
        kept = sum(saved)
        if settings.gradient_checkpointing:
            kept = len(saved) * computed * footprint.activations.block_input_bytes + max(saved)
        loss = footprint.loss_fixed + tokens * footprint.loss_per_token
        loss += min(tokens, footprint.logits_rows) * footprint.logits_per_token
        accumulates = share > tokens + self._mean_length or (ranks > 1 and not sharded)  # DDP keeps its buckets
        at_loss = {"gradients": gradients * accumulates, "activations": kept + max(saved) / 2, "loss": loss}
        at_end = {"gradients": gradients + max(fresh, self._update_bytes), "activations": 0.0, "loss": 0.0}
        peak = max(at_loss, at_end, key=lambda parts: sum(parts.values()))
        return Estimate(static | peak, hardware.memory, footprint.activations.traced)


def _gradient_bytes(weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.nbytes for weight in weights if weight.requires_grad)


def _bytes_in(dtype: torch.dtype | None, weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() * (dtype or weight.dtype).itemsize for weight in weights)

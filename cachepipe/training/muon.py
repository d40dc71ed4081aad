"""Muon for the matrices in a model's blocks (Jordan et al. 2024), scaled as by Liu et al. 2025, arXiv:2502.16982.

    momentum  = 0.95 momentum + 0.05 gradient
    direction = 0.95 momentum + 0.05 gradient
    weight    = (1 - lr weight_decay) weight - 0.2 sqrt(max(rows, columns)) lr orthogonalise(direction)

`torch.optim.Muon` orthogonalises and scales each direction. The momentum is kept here, because torch's optimiser
cannot skip an update unless the host reads a flag, and because each rank keeps only its shard of the momentum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from cachepipe.config.training import OptimizerSettings
from cachepipe.errors import InputError
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective
from cachepipe.training.parallel import full_tensor

_MOMENTUM = 0.95
WORKING_COPIES = 5  # an update's temporary memory, in whole copies of the largest matrix


def muon_matrices(objective: Objective, settings: OptimizerSettings) -> dict[str, nn.Parameter]:
    """Return the weights that Muon trains, by name: the blocks' trainable 2-D weights, except embeddings and norms."""
    if settings.name != "muon":
        return {}
    trainable = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
    hidden = {weight for block in objective.blocks() for weight in block.parameters()}
    hidden -= {module.weight for module in objective.modules() if isinstance(module, nn.Embedding)}
    matrices = {
        name: weight
        for name, weight in trainable.items()
        if weight in hidden and weight.ndim == 2 and name.endswith(".weight") and "norm" not in name.lower()
    }
    if not matrices:
        raise InputError('optimizer.name = "muon" has no effect, since no matrix in the blocks trains. Use "adamw".')
    if len(matrices) == len(trainable) and (unused := [key for key in settings.changed() if key in ("betas", "eps")]):
        raise InputError(f"optimizer.{unused[0]} has no effect, since Muon trains every weight. Leave it out.")
    return matrices


class Muon:
    """Trains the objective's `muon_matrices`. Each matrix is orthogonalised whole, by one rank for all ranks."""

    def __init__(self, objective: Objective, settings: OptimizerSettings, dist: DistContext) -> None:
        matrices = muon_matrices(objective, settings)
        self._dist, self._weight_decay = dist, settings.weight_decay
        self._lr_ratios = {
            weight: settings.new_layer_lr_ratio if name in objective.new_parameters else 1.0
            for name, weight in matrices.items()
        }
        by_size = sorted(matrices.values(), key=Tensor.numel)  # so that the ranks get equal work at each turn
        self.momentum = {weight: torch.zeros_like(weight) for weight in by_size}

    @torch.no_grad()
    def step(self, *, finite: Tensor, lr: float, divisor: Tensor | None) -> None:
        """Update from the gradients over `divisor`, unless `finite` is false, and free them. All ranks call this."""
        gradients = [(weight, weight.grad) for weight in self.momentum if weight.grad is not None]
        for weight, gradient in gradients:
            direction, momentum = _local(gradient), _local(self.momentum[weight])
            if divisor is not None:
                direction.div_(divisor)
            momentum.copy_(momentum.lerp(direction, 1 - _MOMENTUM).where(finite, momentum))
            direction.lerp_(momentum, _MOMENTUM)  # from here on, each gradient holds its direction
        for start in range(0, len(gradients), self._dist.world_size):
            self._update(gradients[start : start + self._dist.world_size], finite, lr)

    def _update(self, directions: Sequence[tuple[nn.Parameter, Tensor]], finite: Tensor, lr: float) -> None:
        """Update up to one matrix per rank. Rank i orthogonalises direction i, and sends the result to the others."""
        own = self._own_change([direction for _, direction in directions])
        for rank, (weight, _) in enumerate(directions):
            local, rate = _local(weight), lr * self._lr_ratios[weight]
            change = own if own is not None and rank == self._dist.rank else local.new_empty(weight.shape)
            if self._dist.world_size > 1:
                distributed.broadcast(change, rank)
            if isinstance(weight, DTensor):
                change = _local(distribute_tensor(change, weight.device_mesh, weight.placements, src_data_rank=None))
            updated = (local * (1 - rate * self._weight_decay)).add_(change, alpha=rate)
            local.copy_(updated.where(finite, local))
            weight.grad = None

    def _own_change(self, directions: Sequence[Tensor]) -> Tensor | None:
        """Gather each direction in turn. Returns Muon's change at a rate of 1 for this rank's, if it has one."""
        own = None
        for rank, direction in enumerate(directions):
            whole = full_tensor(direction)
            if rank == self._dist.rank:
                own = whole
        if own is None:
            return None
        change = own.new_zeros(own.shape)
        change.grad = own
        torch.optim.Muon(
            [change], lr=1, weight_decay=0, momentum=0, nesterov=False, adjust_lr_fn="match_rms_adamw"
        ).step()
        change.grad = None
        return change


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor. Any other tensor is returned as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

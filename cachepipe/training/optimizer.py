"""The optimiser, which is AdamW with or without Muon, and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cachepipe.config.training import OptimizerSettings
from cachepipe.errors import InputError
from cachepipe.training.muon import Muon, muon_matrices
from cachepipe.training.objective import Objective


@dataclass(frozen=True)
class Optimizer:
    """Each trainable weight belongs to one of the two parts. A part without weights is None."""

    adamw: torch.optim.AdamW | None
    muon: Muon | None

    def state(self, weight: nn.Parameter) -> dict[str, Tensor]:
        if self.muon and weight in self.muon.momentum:
            return {"momentum_buffer": self.muon.momentum[weight]}
        assert self.adamw
        return dict(self.adamw.state[weight])


def build_optimizer(
    module: nn.Module, settings: OptimizerSettings, new_names: Collection[str], muon: Muon | None = None
) -> Optimizer:
    """Build fused AdamW over the trainable weights that `muon` does not train.

    Only matrices decay, and `new_names` have their own rate.
    """
    if settings.new_layer_lr_ratio != 1 and not new_names:
        raise InputError("optimizer.new_layer_lr_ratio has no effect, since the model has no grown or reset blocks.")
    groups = defaultdict(list)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not (muon and parameter in muon.momentum):
            decays = parameter.ndim > 1 and not name.endswith("bias") and "norm" not in name.lower()
            groups[decays, name in new_names].append(parameter)
    if not groups:
        return Optimizer(None, muon)
    adamw = torch.optim.AdamW(
        [
            {
                "params": parameters,
                "weight_decay": settings.weight_decay * decays,
                "lr_ratio": settings.new_layer_lr_ratio if is_new else 1.0,
            }
            for (decays, is_new), parameters in groups.items()
        ],
        betas=settings.betas,
        eps=settings.eps,
        fused=True,
    )
    # Made now and not at the first update, so that a checkpoint has the same tensors to save as to load into.
    for parameters in groups.values():
        for parameter in parameters:
            adamw.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return Optimizer(adamw, muon)


def state_bytes(objective: Objective, settings: OptimizerSettings) -> int:
    """Return the size of the optimiser's state: AdamW's two moments or Muon's one, for each trainable weight."""
    trainable = sum(weight.nbytes for weight in objective.parameters() if weight.requires_grad)
    return 2 * trainable - sum(weight.nbytes for weight in muon_matrices(objective, settings).values())


def optimizer_step(optimizer: Optimizer, *, finite: Tensor, lr: float, norm: Tensor, clip: float) -> None:
    """Clip the gradients and update the weights, unless `finite` is false. The host does not read `finite`."""
    divisor = (norm / clip).clamp(min=1).float() if clip else None
    if adamw := optimizer.adamw:
        for group in adamw.param_groups:
            group["lr"] = lr * group["lr_ratio"]
        # These are the two attributes through which torch's GradScaler steers a fused optimiser.
        vars(adamw).update(found_inf=(~finite).float(), grad_scale=divisor)
        adamw.step()
        adamw.zero_grad()
    if optimizer.muon:
        optimizer.muon.step(finite=finite, lr=lr, divisor=divisor)


def checkpoint_tensors(module: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the trainable weights and their optimiser state, by name. Frozen weights stay in the model's files."""
    state: dict[str, Tensor] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            state[f"weight/{name}"] = parameter.detach()
            state |= {f"{key}/{name}": value for key, value in optimizer.state(parameter).items()}
    return state


def learning_rate(settings: OptimizerSettings, *, step: int, progress: float, num_steps: int) -> float:
    """Return the rate for `step`, counted from 1: a linear warm-up, then a decay as `progress` goes from 0 to 1."""
    warmup = warmup_steps(settings, num_steps)
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.schedule == "constant":
        return settings.lr
    start = max(warmup / num_steps, 1 - settings.decay_ratio if settings.schedule == "wsd" else 0)
    decayed = min(1.0, max(0.0, (progress - start) / (1 - start))) if start < 1 else 0.0
    factor = (1 + math.cos(math.pi * decayed)) / 2 if settings.schedule == "cosine" else 1 - decayed
    return settings.lr * (settings.final_lr_ratio + (1 - settings.final_lr_ratio) * factor)


def is_decaying(settings: OptimizerSettings, *, step: int, progress: float, num_steps: int) -> bool:
    """Return whether a warmup-stable-decay schedule has begun its decay (Hu et al. 2024, arXiv:2404.06395)."""
    return (
        settings.schedule == "wsd" and step > warmup_steps(settings, num_steps) and progress > 1 - settings.decay_ratio
    )


def rewarmed(
    settings: OptimizerSettings, scheduled: float, *, previous: float | None, ramp: int, step: int, num_steps: int
) -> tuple[float, int]:
    """Warm up again if the `scheduled` rate is a jump up, as it is after a run's length has changed.

    The rate rises linearly from that of the `previous` step, over the length of a warm-up. `ramp` is the number of
    steps that are left of this rise. Returns the rate and the new `ramp`. An unchanged schedule is never affected.
    """
    if previous is None or scheduled <= previous:
        return scheduled, 0
    warmup = warmup_steps(settings, num_steps)
    usual_rise = settings.lr / warmup if step <= warmup else 0
    if not ramp and scheduled <= (previous + usual_rise) * (1 + 1e-9):
        return scheduled, 0
    length = max(warmup, math.ceil(num_steps / 20))
    ramp = min(ramp or length, length)
    return previous + (scheduled - previous) / ramp, ramp - 1


def warmup_steps(settings: OptimizerSettings, num_steps: int) -> int:
    return math.ceil(num_steps / 20) if settings.warmup_steps is None else settings.warmup_steps

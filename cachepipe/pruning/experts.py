"""Choose which experts to keep, and correct the routers for those that are gone.

Removing an expert takes its weighted output o from each token that is routed to it. With g the gradient of log q(y) at
the block's output, as in `gates.py`, that adds about

    KL = 1/2 sum over tokens of (g . o)^2

The score also has the value that this would take if o pointed in a random direction, |g|^2 |o|^2 / width. For most
experts the two are about equal. But a few write the huge activations of attention sinks (Su et al. 2025,
arXiv:2507.23279). The next norm cancels a small change in their size, so g . o is near zero although the model breaks
without them.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cachepipe.core.tensors import move
from cachepipe.models.introspection import blocks, fused_experts
from cachepipe.models.transforms.experts import Routing, block_experts, expert_dimensions, keep_experts
from cachepipe.pruning.gates import Gates, backward_on_drawn_tokens
from cachepipe.pruning.runner import Excerpt, Runner, TrainingSample, count_tokens

CORRECTION_SHARES = (1.0, 0.5, 0.25)
_ROUNDS = 4
_RELATIVE_LR = 0.15  # of a router's root mean square weight, divided by the root of the number of steps


def choose_experts(whole: Runner, count: int, excerpts: Sequence[Excerpt], seed: int) -> list[list[int]]:
    """Return the `count` experts that each block keeps, in one forward and backward pass. A dense block has none.

    The documents are read in rounds, and some experts go after each. Later scores therefore count the tokens that an
    expert takes over from the removed ones.
    """
    routing, device = Routing.of(whole.model), whole.options.device
    assert routing
    gates = {index: Gates(routing.experts, device) for index in block_experts(whole.model)}
    runner, rounds = whole, min(_ROUNDS, len(excerpts))
    for number in range(1, rounds + 1):
        with runner.backbone.unshared(), runner.recomputing(), ExitStack() as stack:
            for index, layer in block_experts(runner.model).items():
                numbers = move(torch.tensor(gates[index].kept()), device)
                layer.forward = partial(_scored, layer.forward, gates[index].fisher, numbers)
                stack.callback(delattr, layer, "forward")
            backward_on_drawn_tokens(runner, excerpts[number - 1 :: rounds], [seed, number])
        removed = (routing.experts - count) // routing.groups * number // rounds
        for each in gates.values():
            each.keep_best(routing.experts // routing.groups - removed, routing.groups, routing.groups)
        kept = [gates[index].kept() if index in gates else [] for index in range(len(blocks(whole.model)))]
        if removed and number < rounds:
            with whole.backbone.plain():
                runner = Runner(keep_experts(whole.model, kept, routers_only=True), whole.options)
    return kept


def _scored(
    forward: Callable[..., Tensor],
    scores: Tensor,
    numbers: Tensor,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Run the whole model's experts so that the backward pass adds to `scores`. The router knows only `numbers`."""
    chosen = numbers[top_k_index]
    each_once = chosen.reshape(-1, 1), top_k_weights.reshape(-1, 1)
    outputs = forward(hidden_states.repeat_interleave(top_k_index.shape[1], 0), *each_once)
    outputs = outputs.unflatten(0, top_k_index.shape)  # [tokens, chosen, width]
    summed: Tensor = _SumAndScore.apply(outputs.requires_grad_(), chosen, scores)  # type: ignore[no-untyped-call]
    return summed


class _SumAndScore(torch.autograd.Function):
    """Sums each token's expert outputs [tokens, chosen, width], and scores the experts in the backward pass."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
        ctx.save_for_backward(outputs, experts)
        ctx.scores = scores
        return outputs.sum(1).to(outputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        outputs, experts = ctx.saved_tensors
        wide, direction = outputs.float(), gradient.float()[:, None]
        costs = (wide * direction).sum(2).square() + wide.square().sum(2) * direction.square().mean(2)
        ctx.scores.index_add_(0, experts.flatten(), costs.flatten())
        return gradient[:, None].expand_as(outputs), None, None


def correct_routers_(pruned: Runner, sample: TrainingSample) -> float:
    """Distil the routers alone, and keep the share of that change which does best on the trial documents.

    Returns the loss on those. A short run's noise outweighs its gain where few experts are gone, and a share of the
    change has less of the noise.
    """
    model, routing = pruned.model, Routing.of(pruned.model)
    assert routing
    of_experts = tuple(f"{name}." for name in fused_experts(model))
    by_expert = expert_dimensions(model, 2 * routing.experts)
    routers = [each for name, each in model.named_parameters() if name in by_expert and not name.startswith(of_experts)]
    before = [each.data for each in routers]
    for each in routers:
        each.data = each.data.to(torch.float32, copy=True)
    _distil_(pruned, routers, sample.calibration)
    after = [each.data for each in routers]

    def move_by(share: float) -> None:
        for router, old, new in zip(routers, before, after, strict=True):
            router.data = old.float().lerp(new, share).to(old.dtype)

    losses = {}
    for share in CORRECTION_SHARES:
        move_by(share)
        losses[share] = pruned.mean_loss(sample.trial)
    move_by(best := min(losses, key=losses.__getitem__))
    return losses[best]


def _distil_(runner: Runner, weights: Sequence[Tensor], excerpts: Sequence[Excerpt]) -> None:
    """Train these weights for one pass, with Adam and a linear decay."""
    total, done = count_tokens(excerpts), 0
    steps = math.ceil(total / runner.options.batch_tokens)
    peaks = [_RELATIVE_LR / math.sqrt(steps) * float(each.square().mean().sqrt()) for each in weights]
    optimizer = torch.optim.Adam([{"params": [each.requires_grad_()]} for each in weights])
    with runner.recomputing():
        for batch in runner.batches(excerpts):
            runner.summed_loss(batch).backward()
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * (1 - done / total)
            optimizer.step()
            optimizer.zero_grad()
            done += count_tokens(batch)
    for each in weights:
        each.requires_grad_(False)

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
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import fused_loss
from cachepipe.models.introspection import blocks, fused_experts
from cachepipe.models.transforms.experts import Routing, block_experts, expert_dimensions, keep_experts
from cachepipe.pruning.gates import Gates, backward_on_drawn_tokens
from cachepipe.pruning.runner import Excerpt, Runner, count_tokens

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


def correct_routers_(pruned: Runner, excerpts: Sequence[Excerpt]) -> None:
    """Distil the routers, and nothing else, for one pass over the excerpts."""
    model, routing = pruned.model, Routing.of(pruned.model)
    assert routing
    of_experts = tuple(f"{name}." for name in fused_experts(model))
    by_expert = expert_dimensions(model, 2 * routing.experts)
    routers = [each for name, each in model.named_parameters() if name in by_expert and not name.startswith(of_experts)]
    dtypes = [each.dtype for each in routers]
    for each in routers:
        each.data = each.data.float()
    steps = math.ceil(count_tokens(excerpts) / pruned.options.batch_tokens)
    peaks = [_RELATIVE_LR / math.sqrt(steps) * float(each.square().mean().sqrt()) for each in routers]
    optimizer = torch.optim.Adam([{"params": [each.requires_grad_()]} for each in routers])
    total, done = sum(len(each.positions) for each in excerpts), 0
    with pruned.recomputing():
        for batch in pruned.batches(excerpts):
            with pruned.autocast():
                loss = fused_loss(pruned.final_states(batch), pruned.backbone.lm_head(), [Term(pruned.targets(batch))])
            loss[0].backward()
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * (1 - done / total)
            optimizer.step()
            optimizer.zero_grad()
            done += sum(len(each.positions) for each in batch)
    for each, dtype in zip(routers, dtypes, strict=True):
        each.requires_grad_(False).data = each.data.to(dtype)

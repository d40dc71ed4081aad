"""Choose which neurons, heads and channels to keep, by the gradients of a gate on each.

A gate multiplies a part's activation, and is 1 until the part is removed. To second order, closing it adds

    KL = 1/2 sum over tokens of (d log q(y) / d gate)^2

where q is the model's prediction, and y is drawn from the teacher's. That is the gate's Fisher information (Theis et
al. 2018, arXiv:1801.05787), here with a gate for each token. One backward pass gives it for all parts at once.
The documents are read in rounds, and some parts are removed after each, so later scores reflect earlier removals.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from cachepipe.core.targets import Targets
from cachepipe.core.tensors import block_rows, move, seeded_uniforms
from cachepipe.errors import CachepipeError
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import fused_loss
from cachepipe.models.introspection import blocks
from cachepipe.models.transforms.width import KeptParts, Widths, stream_norms, sublayers
from cachepipe.pruning.runner import Excerpt, Runner

_ROUNDS = 8


class Gates:
    """The gates of a set of parts, such as one MLP's neurons, with each gate's sum of squared gradients."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.is_open = torch.ones(count, dtype=torch.bool, device=device)
        self.fisher = torch.zeros(count, device=device)

    def for_tokens(self, like: Tensor) -> Tensor:
        """Return gates [..., count] for activations [..., width]. The backward pass adds to `fisher` through them."""
        gates = self.is_open.to(like.dtype).requires_grad_().expand(*like.shape[:-1], -1)
        gates.register_hook(self._add_gradient)
        return gates

    def _add_gradient(self, gradient: Tensor) -> None:
        self.fisher += gradient.flatten(0, -2).float().square().sum(0)

    def keep_best(self, per_group: int, groups: int = 1, of_groups: int = 1) -> None:
        """Split the parts into `of_groups` groups. Keep the best `per_group` parts in each of the best `groups`."""
        if not self.fisher.isfinite().all():
            raise CachepipeError("The model's gradients are not finite. Check its weights, or set student.dtype=fp32.")
        best = self.fisher.masked_fill(~self.is_open, -math.inf).view(of_groups, -1).topk(per_group)
        best_groups = best.values.sum(1).topk(groups).indices
        self.is_open = torch.zeros_like(self.is_open)
        self.is_open.view(of_groups, -1)[best_groups[:, None], best.indices[best_groups]] = True

    def kept(self) -> list[int]:
        return self.is_open.nonzero()[:, 0].tolist()


class GatedModel:
    """Gates on all of a Llama-like model's neurons, heads and channels."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.whole = runner, Widths.of(runner.model)
        device, depth = runner.options.device, len(blocks(runner.model))
        self.neurons = [Gates(self.whole.mlp_size, device) for _ in range(depth)]
        self.heads = [Gates(self.whole.heads, device) for _ in range(depth)]
        self.channels = Gates(self.whole.hidden_size, device)

    def score(self, excerpts: Sequence[Excerpt], target: Widths, seed: Sequence[int]) -> None:
        """Accumulate scores on these excerpts, for each kind of part that `target` reduces."""
        runner = self.runner
        # A shared row would sum the gradients of several documents before they are squared.
        with runner.backbone.unshared(), runner.recomputing(), ExitStack() as hooks:
            self._attach(hooks, target)
            backward_on_drawn_tokens(runner, excerpts, seed)

    def shrink(self, target: Widths, share: float) -> None:
        """Close the lowest-scoring gates, until the widths have gone this share of the way to `target`."""
        whole = self.whole

        def on_the_way(name: str) -> int:
            start, end = getattr(whole, name), getattr(target, name)
            return int(start - math.floor(share * (start - end)))

        for neurons, heads in zip(self.neurons, self.heads, strict=True):
            neurons.keep_best(on_the_way("mlp_size"))
            heads.keep_best(on_the_way("group_size"), on_the_way("kv_heads"), whole.kv_heads)
        self.channels.keep_best(on_the_way("hidden_size"))

    def kept(self) -> KeptParts:
        neurons, heads = ([gates.kept() for gates in kind] for kind in (self.neurons, self.heads))
        return KeptParts(neurons, heads, self.channels.kept())

    def _attach(self, hooks: ExitStack, target: Widths) -> None:
        model = self.runner.model
        for block, neurons, heads in zip(blocks(model), self.neurons, self.heads, strict=True):
            attention, mlp = sublayers(block)
            if target.heads < self.whole.heads:
                hooks.enter_context(attention.projection.register_forward_pre_hook(partial(_gate, heads.for_tokens)))
            if target.mlp_size < self.whole.mlp_size:
                hooks.enter_context(mlp.projection.register_forward_pre_hook(partial(_gate, neurons.for_tokens)))
        if target.hidden_size < self.whole.hidden_size:
            # All norms share a token's gates, so that its gradients at each of them are summed before they are squared.
            shared: dict[str, Tensor] = {}
            hooks.enter_context(
                model.get_input_embeddings().register_forward_hook(
                    lambda _, __, output: shared.update(gates=self.channels.for_tokens(output))
                )
            )
            for norm in stream_norms(model):
                hooks.enter_context(norm.register_forward_pre_hook(partial(_gate, lambda _: shared["gates"])))


def choose_parts(runner: Runner, target: Widths, excerpts: Sequence[Excerpt], seed: int) -> KeptParts:
    """Choose the parts of a Llama-like model that stay at these widths, in one forward and backward pass."""
    gated = GatedModel(runner)
    rounds = min(_ROUNDS, len(excerpts))
    for number in range(rounds):
        gated.score(excerpts[number::rounds], target, [seed, number])
        gated.shrink(target, (number + 1) / rounds)
    return gated.kept()


def backward_on_drawn_tokens(runner: Runner, excerpts: Sequence[Excerpt], seed: Sequence[int]) -> None:
    """Backpropagate -log q(y) for each batch, with y drawn from the teacher's prediction."""
    for number, batch in enumerate(runner.batches(excerpts)):
        targets, lm_head = runner.targets(batch), runner.backbone.lm_head()
        if isinstance(targets, Targets):
            cooling = 1 / targets.temperature  # q is to be at the teacher's temperature
            softcap = lm_head.softcap and lm_head.softcap * cooling
            lm_head = replace(lm_head, scale=lm_head.scale * cooling, softcap=softcap)
            targets = draw_tokens(targets, [*seed, number], runner.options.device)
        with runner.autocast():
            loss = fused_loss(runner.final_states(batch), lm_head, [Term(targets)])[0]
        loss.backward()


def draw_tokens(targets: Targets, seed: Sequence[int], device: torch.device) -> Tensor:
    """Draw a token [N] from each row of the targets. Bucket targets store no tail, so only top tokens are drawn."""
    uniforms = move(seeded_uniforms(seed, len(targets)).float(), device)
    size, drawn = block_rows(targets.vocab_size, device), []
    for start in range(0, len(targets), size):
        cumulative = targets[start : start + size].dense().cumsum(1)
        drawn.append(torch.searchsorted(cumulative, uniforms[start : start + size, None] * cumulative[:, -1:])[:, 0])
    return torch.cat(drawn)


def _gate(gates_for: Callable[[Tensor], Tensor], _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
    """Multiply a module's input [..., count x size] by gates [..., count]. Only a head has a size above 1."""
    gates = gates_for(args[0]).to(args[0].dtype)
    return ((args[0].unflatten(-1, (gates.shape[-1], -1)) * gates[..., None]).flatten(-2),)

"""The head and the loss in one pass, so that [tokens, vocabulary] never exists.

Each chunk of logits becomes its own gradient in place, and both backward products run at once: three matrix products,
as in plain fine-tuning, and one more for each exact teacher.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cachepipe.errors import InputError
from cachepipe.losses.divergences import Divergence, bucket_, dense_, weighted_cross_entropies_
from cachepipe.targets import ExactTargets, Head, SparseTargets, Targets, at_least_fp32, block_rows

# One buffer of logits. Larger chunks only save passes over the head, which matters more on a GPU.
_CHUNK_BYTES = {"cpu": 2**27, "cuda": 2**30}
_MIN_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Term:
    """One part of a loss: a divergence from targets at their temperature, or cross-entropy on token ids [N]."""

    targets: Targets | Tensor
    weight: float = 1.0
    divergence: Divergence = "forward_kl"
    beta: float = 0.5

    @property
    def temperature(self) -> float:
        return 1.0 if isinstance(self.targets, Tensor) else self.targets.temperature


def sparse_kl(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Targets,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """T^2 x KL(teacher, student), summed over rows, where T is the temperature of `targets`.

    `hidden` [N, H] holds the states that enter the student's head, `head_weight` [V, H], one for each row of `targets`.
    The student's logits are softcap * tanh(scale * (hidden @ head_weight.T + bias) / softcap).
    """
    term = Term(targets.to(hidden.device), weight=targets.temperature**2)
    return fused_loss(hidden, Head(head_weight, bias, scale, softcap), [term])[0]


def fused_loss(hidden: Tensor, head: Head, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    """The weighted sum of the terms over all rows, and, without a gradient, each term's own sum [terms]."""
    _check_shapes(hidden, head, terms)
    if not torch.is_grad_enabled():
        sums = _Pass(hidden, head, terms).run()
        return _weighted(sums, terms), sums
    total, sums = _FusedLoss.apply(hidden, head.weight, head.bias, head, terms)  # type: ignore[no-untyped-call]
    return total, sums


def measure(hidden: Tensor, head: Head, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    """Each term's sum [terms], and how often the student's best token is that of each term's targets [terms]."""
    _check_shapes(hidden, head, terms)
    sweep = _Pass(hidden, head, terms, count_agreement=True)
    return sweep.run(), sweep.agreement


def chunk_rows(columns: int, dtype: torch.dtype, device: torch.device) -> int:
    rows = _CHUNK_BYTES.get(device.type, _CHUNK_BYTES["cpu"]) // (columns * dtype.itemsize)
    return min(4096, max(_MIN_CHUNK_ROWS, 1 << rows.bit_length() >> 1))  # a power of two


def logits_buffer(rows: int, columns: int, like: Tensor) -> Tensor:
    """Rows are aligned, and an odd number of cache lines apart: a round stride makes the products 10% slower."""
    line = 64 // like.dtype.itemsize
    return like.new_empty(rows, (-(-columns // line) | 1) * line)[:, :columns]


def _check_shapes(hidden: Tensor, head: Head, terms: Sequence[Term]) -> None:
    if hidden.ndim != 2 or head.weight.ndim != 2 or hidden.shape[1] != head.weight.shape[1]:
        raise InputError(f"Need states [N, H] and a head [V, H], not {[*hidden.shape]} and {[*head.weight.shape]}.")
    if head.softcap is not None and not head.softcap > 0:
        raise InputError("softcap must be above 0, or None for a head without one.")
    for term in terms:
        if len(term.targets) != len(hidden):
            raise InputError(
                f"There are {len(hidden)} states for {len(term.targets)} target rows. "
                "Pass the state at t - 1 for each t where loss_mask is true."
            )
        if isinstance(term.targets, Targets) and term.targets.vocab_size > len(head.weight):
            raise InputError(f"The targets have {term.targets.vocab_size} tokens, the head only {len(head.weight)}.")


def _weighted(sums: Tensor, terms: Sequence[Term]) -> Tensor:
    return torch.stack([part * term.weight for part, term in zip(sums, terms, strict=True)]).sum()


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, terms: Sequence[Term]
    ) -> tuple[Tensor, Tensor]:
        sweep = _Pass(hidden, head, terms, needs=ctx.needs_input_grad[:3])
        sums = sweep.run()
        ctx.gradients = [sweep.hidden_gradient, sweep.weight_gradient, sweep.bias_gradient]
        ctx.mark_non_differentiable(sums)
        return _weighted(sums, terms), sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Scaling in place spares a second copy of the head's gradient, but only if this is the graph's last use.
        if torch._C._autograd._get_current_graph_task_keep_graph():
            return *(None if part is None else part * outer for part in ctx.gradients), None, None
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if part is None else part.mul_(outer) for part in gradients), None, None


class _Pass:
    """One sweep over the rows, in chunks for the products and in smaller blocks for the elementwise work."""

    def __init__(
        self,
        hidden: Tensor,
        head: Head,
        terms: Sequence[Term],
        *,
        needs: Sequence[bool] = (False, False, False),
        count_agreement: bool = False,
    ) -> None:
        self.device = hidden.device
        self.dtype = torch.promote_types(hidden.dtype, head.weight.dtype)
        if torch.is_autocast_enabled(self.device.type):
            self.dtype = torch.get_autocast_dtype(self.device.type)
        precise = torch.promote_types(self.dtype, torch.float32)
        self.hidden = hidden.detach().to(self.dtype)
        self.head = replace(head, weight=head.weight.detach().to(self.dtype))
        self.terms = terms
        self.count_agreement = count_agreement
        self.wants_gradient = any(needs)
        self.sums = torch.zeros(len(terms), dtype=precise, device=self.device)
        self.agreement = torch.zeros_like(self.sums)
        self.hidden_gradient = torch.empty_like(self.hidden) if needs[0] else None
        self.weight_gradient = self.sums.new_empty(head.weight.shape) if needs[1] else None
        self.bias_gradient = self.sums.new_zeros(len(head.weight)) if needs[2] else None

    def run(self) -> Tensor:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            rows, columns = len(self.hidden), len(self.head.weight)
            chunks = -(-rows // chunk_rows(columns, self.dtype, self.device))
            size = -(-rows // chunks) if rows else 1  # equal chunks: a short last one would cost a pass over the head
            buffer = logits_buffer(size, columns, self.hidden)
            exact = {id(term.targets): term.targets for term in self.terms if isinstance(term.targets, ExactTargets)}
            teacher_buffers = {
                key: logits_buffer(size, targets.vocab_size, self.hidden) for key, targets in exact.items()
            }
            step = block_rows(columns, self.device)
            for start in range(0, rows, size):
                chunk = slice(start, start + size)
                states = self.hidden[chunk]
                products = torch.mm(states, self.head.weight.T, out=buffer[: len(states)])
                teachers = {
                    key: torch.mm(
                        targets.states[chunk].to(self.dtype),
                        targets.head.to(self.device, self.dtype).weight.T,
                        out=teacher_buffers[key][: len(states)],
                    )
                    for key, targets in exact.items()
                }
                for first in range(0, len(states), step):
                    block = slice(first, min(first + step, len(states)))
                    logprobs = {key: self._teacher_logprobs(exact[key], part[block]) for key, part in teachers.items()}
                    self._block(products[block], slice(start + block.start, start + block.stop), logprobs)
                if self.hidden_gradient is not None:
                    torch.mm(products, self.head.weight, out=self.hidden_gradient[chunk])
                if self.weight_gradient is not None:
                    _accumulate(self.weight_gradient, products.T, states, first=not start)
            if not rows and self.weight_gradient is not None:
                self.weight_gradient.zero_()
        return self.sums

    def _teacher_logprobs(self, targets: ExactTargets, products: Tensor) -> Tensor:
        logits = targets.head.to(self.device, self.dtype).finish_(at_least_fp32(products))
        return (logits if targets.temperature == 1 else logits.div_(targets.temperature)).log_softmax(1)

    def _block(self, products: Tensor, rows: slice, teacher_logprobs: dict[int, Tensor]) -> None:
        """Add the losses of `products` [n, V] to the sums, and overwrite them with their gradient."""
        logits = self.head.finish_(at_least_fp32(products))
        if self.count_agreement:
            self._count_agreement(logits.argmax(1), rows, teacher_logprobs)
        slope = None
        if self.wants_gradient and self.head.softcap is not None:
            slope = (logits / self.head.softcap).square_().neg_().add_(1)
        *earlier, (temperature, last) = self._sweeps(rows, teacher_logprobs)
        others = None
        for other_temperature, sweep in earlier:
            sweep(scratch := logits / other_temperature)
            others = scratch if others is None else others.add_(scratch)
        last(logits if temperature == 1 else logits.div_(temperature))
        if not self.wants_gradient:
            return
        if others is not None:
            logits.add_(others)
        if slope is not None:
            logits.mul_(slope)
        if self.bias_gradient is not None:
            self.bias_gradient += logits.sum(0)
        if logits is not products:
            products.copy_(logits)

    def _sweeps(self, rows: slice, teacher_logprobs: dict[int, Tensor]) -> list[tuple[float, Callable[[Tensor], None]]]:
        """The terms as functions that each overwrite one copy of the logits, divided by a temperature."""
        sweeps: list[tuple[float, Callable[[Tensor], None]]] = []
        sharing_softmax = defaultdict(list)
        for index, term in enumerate(self.terms):
            targets = term.targets
            if isinstance(targets, Tensor) or (
                isinstance(targets, SparseTargets) and targets.tail == "sample" and term.divergence == "forward_kl"
            ):
                sharing_softmax[term.temperature].append(index)
            else:
                sweeps.append((term.temperature, partial(self._divergence, index, rows, teacher_logprobs)))
        return sweeps + [(key, partial(self._entropies, indices, rows)) for key, indices in sharing_softmax.items()]

    def _gradient_weight(self, term: Term) -> float | None:
        return term.weight * self.head.scale / term.temperature if self.wants_gradient else None

    def _divergence(self, index: int, rows: slice, teacher_logprobs: dict[int, Tensor], logits: Tensor) -> None:
        term = self.terms[index]
        settings = term.divergence, term.beta, self._gradient_weight(term)
        if isinstance(term.targets, SparseTargets):
            self.sums[index] += bucket_(logits, term.targets[rows], *settings).sum()
        else:
            self.sums[index] += dense_(logits, teacher_logprobs[id(term.targets)], *settings).sum()

    def _entropies(self, indices: list[int], rows: slice, logits: Tensor) -> None:
        entries, floors = [], []
        for index in indices:
            targets = self.terms[index].targets[rows]
            if isinstance(targets, SparseTargets):
                ids, shares = targets.ids.long(), targets.log_weights.to(logits.dtype).exp()
                shares /= shares.sum(1, keepdim=True)  # rounding would otherwise leak into every column's gradient
                floors.append(targets.entropy())
            else:
                assert isinstance(targets, Tensor)
                ids, shares = targets[:, None], logits.new_ones(len(logits), 1)
                floors.append(logits.new_zeros(()))
            entries.append((ids, shares, self._gradient_weight(self.terms[index])))
        for index, entropies, floor in zip(indices, weighted_cross_entropies_(logits, entries), floors, strict=True):
            self.sums[index] += (entropies - floor).sum()

    def _count_agreement(self, best: Tensor, rows: slice, teacher_logprobs: dict[int, Tensor]) -> None:
        for index, term in enumerate(self.terms):
            if isinstance(term.targets, Tensor):
                wanted = term.targets[rows]
            elif isinstance(term.targets, SparseTargets):
                wanted = term.targets.ids[rows, 0]
            else:
                wanted = teacher_logprobs[id(term.targets)].argmax(1)
            self.agreement[index] += (best == wanted).sum()


def _accumulate(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """total += left @ right, where `total` is fp32 even if the factors are not. At `first` it holds nothing yet."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(not first))
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not first), out=total)
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right

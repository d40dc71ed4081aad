"""Estimate how much a draft speeds decoding up, from its accepted lengths and the two models' sizes.

A round drafts k tokens, has the teacher read k + 1, and adds L tokens to the reply on average. So

    speed-up = L x (the teacher's cost for one token) / (the teacher's cost for k + 1 tokens + the draft's for k)

For one request on a GPU, a cost is the bytes of the weights that are read. For a busy server, it is the number of
multiplications by weights. Attention, sampling and the launching of kernels are left out of both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from cachepipe.cache.format.records import TeacherRecord, TeacherShape
from cachepipe.draft.architecture import Architecture
from cachepipe.draft.dflash.architecture import DFlashArchitecture
from cachepipe.draft.methods import METHODS
from cachepipe.models.placement import quantized_bits
from cachepipe.results.drafts import Payoff, Speculation

_SERVED_BYTES = 2  # of a weight that is not quantised


@dataclass(frozen=True)
class _Cost:
    bytes: float
    products: float


def estimate_payoff(
    lengths: Mapping[int, float], draft: Architecture, teacher: TeacherRecord, shape: TeacherShape
) -> Payoff | None:
    """Estimate the speed-up for each k, given its L in `lengths`. Returns None if the teacher's size is unknown."""
    is_recorded = bool(shape.dense_weights)
    if not is_recorded:
        if not (teacher.build and teacher.build.blocks):
            return None
        dense_weights = teacher.build.blocks * _llama_block_weights(shape, draft.hidden_size)
        shape = shape.model_copy(update={"dense_weights": dense_weights})
    bits = shape.weight_bits or quantized_bits({"quant_method": str(teacher.engine_changes.get("quantization"))})
    shape, head = shape.model_copy(update={"weight_bits": bits}), draft.vocab_size * draft.hidden_size
    plain, by_tokens = _teacher_cost(shape, head, 1), []
    for (tokens, length), drafting in zip(lengths.items(), _draft_costs(draft, list(lengths)), strict=True):
        verifying = _teacher_cost(shape, head, tokens + 1)
        by_tokens.append(
            Speculation(
                tokens=tokens,
                tokens_per_pass=length,
                teacher_bytes=round(verifying.bytes),
                draft_bytes=round(drafting.bytes),
                speedup=length * plain.bytes / (verifying.bytes + drafting.bytes),
                busy_speedup=length * plain.products / (verifying.products + drafting.products),
            )
        )
    best = max(by_tokens, key=lambda each: (each.speedup, -each.tokens))
    return Payoff(
        pays=best.speedup > 1,
        best_tokens=best.tokens,
        speedup=best.speedup,
        teacher_bytes=round(plain.bytes),
        teacher_size_recorded=is_recorded,
        drafts_in_one_pass=isinstance(draft, DFlashArchitecture),
        by_tokens=by_tokens,
    )


def _llama_block_weights(shape: TeacherShape, width: int) -> int:
    heads = shape.heads or 1
    attention = 2 * (heads + (shape.kv_heads or heads)) * (shape.head_dim or width // heads)
    return width * (attention + 3 * (shape.mlp_size or 3 * width))


def _teacher_cost(shape: TeacherShape, head: int, tokens: int) -> _Cost:
    """Return the cost of one pass. It reads each expert that any token chooses, and tokens choose independently."""
    dense, experts, share = shape.dense_weights or 0, shape.expert_weights or 0, shape.expert_share or 1
    read = dense + experts * (1 - (1 - share) ** tokens)
    size = shape.weight_bits / 8 if shape.weight_bits else _SERVED_BYTES
    return _Cost(size * read + _SERVED_BYTES * head, tokens * (dense + experts * share + head))


def _draft_costs(draft: Architecture, numbers: list[int]) -> list[_Cost]:
    """Return the cost of drafting each of these numbers of tokens. `fc` takes the states of all verified tokens."""
    with torch.device("meta"):
        model = METHODS[draft.method](draft, torch.empty(draft.vocab_size, draft.hidden_size), torch.empty(0))
    blocks = sum(weight.numel() for weight in model.layers.parameters() if weight.ndim > 1)
    fc, head = len(draft.layers) * draft.hidden_size**2, draft.draft_vocab_size * draft.hidden_size
    markov = draft.draft_vocab_size * model.head_widths()[0] - head
    costs = []
    for tokens in numbers:
        passes, slots = (1, draft.slots(tokens)) if isinstance(draft, DFlashArchitecture) else (tokens, tokens)
        read = fc + passes * (blocks + head) + tokens * markov
        costs.append(_Cost(_SERVED_BYTES * read, (tokens + 1) * fc + slots * blocks + tokens * (head + markov)))
    return costs

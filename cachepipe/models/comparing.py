"""Compare two models by their logits on one document. Layer surgery and every export are checked this way."""

from contextlib import nullcontext

import torch
from torch import Tensor

from cachepipe.models.loading import Model
from cachepipe.models.quantization.layers import unrounded_inputs

# The largest `logit_error` that rounding can cause, for each precision in which a model is stored or run.
TOLERANCES = {"fp32": 1e-3, "tf32": 0.02, "fp16": 0.05, "bf16": 0.15}


@torch.no_grad()
def plain_logits(model: Model, input_ids: Tensor, *, rounds_inputs: bool = False) -> Tensor:
    """Call the model on token ids [T] as a user would. Returns its logits [T, V], in fp32 on the CPU.

    A quantised model rounds its activations only with `rounds_inputs`, since no tolerance holds for such logits.
    """
    config = model.config.get_text_config(decoder=True)
    own = config._attn_implementation
    config._attn_implementation = portable_attention(own)
    try:
        with nullcontext() if rounds_inputs else unrounded_inputs(model):
            logits: Tensor = model(input_ids=input_ids[None].to(model.device), use_cache=False).logits[0]
    finally:
        config._attn_implementation = own
    return logits.float().cpu()


def portable_attention(name: str | None) -> str | None:
    """Return an attention implementation that computes what this one does, on any device and in fp32.

    sdpa stays sdpa, and any other implementation becomes eager. The two are not interchangeable, because sdpa ignores a
    model's attention soft cap.
    """
    return name if name in (None, "sdpa") else "eager"


def logit_error(found: Tensor, expected: Tensor) -> float:
    """Return the relative error of logits [T, V] at the median position.

    Each row is centred first, since softmax is invariant to a shift. The median ignores the few positions where
    rounding routes a token to a different expert. Positions where `expected` is not finite are excluded, and the result
    is NaN if no position remains.
    """
    if found.shape != expected.shape:
        return torch.inf
    usable = expected.isfinite().all(1)
    found, expected = (logits[usable].double() - logits[usable].double().mean(1, True) for logits in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).median())


def mean_kl(expected: Tensor, found: Tensor) -> float:
    """Return the mean of KL(expected, found) over the positions of logits [T, V], in nats."""
    expected, found = expected.double().log_softmax(1), found.double().log_softmax(1)
    return max(0.0, (expected.exp() * (expected - found)).sum(1).nanmean().item())

"""Runs in vLLM's workers, and corrects how they run a block draft on a CPU.

vLLM normalises the context's keys for all of a draft's blocks in one call, with a row of gains for each block. Its CPU
kernel applies the first row to all of them. The replies stay right, but the draft's guesses get worse.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import rms_norm


def correct_key_norm(worker: Any) -> bool:
    """Make the worker's block draft use each block's own gains. Returns False if this vLLM has no such step."""
    model = getattr(worker.get_draft_model(), "model", None)
    if model is None or not hasattr(model, "_normalize_context_k"):
        return False

    def normalized(keys: Tensor) -> Tensor:
        """`keys` are [blocks, tokens, kv_heads, d]."""
        unit = rms_norm(keys.float(), keys.shape[-1:], eps=model._rms_norm_eps)
        gains: Tensor = model._k_norm_weights[:, None, None]
        return unit.to(keys.dtype) * gains

    model._normalize_context_k = normalized
    return True

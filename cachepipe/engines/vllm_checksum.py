"""A checksum of a model's weights, which is computed both from their files and in vLLM's worker."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK = 2**24  # values that are summed at a time, since the sum first widens them to 64 bits


def checksum(weights: Iterable[Tensor]) -> int:
    """Sum the weights' bits, read as integers. Fusing, transposing or padding with zeros does not change the sum."""
    values = (weight.detach().reshape(-1).view(_INTEGERS[weight.element_size()]) for weight in weights)
    return sum(int(torch.stack([block.sum() for block in each.split(_BLOCK)]).sum()) for each in values)


class Checksum:
    """A worker extension: vLLM adds it to the bases of its worker's class."""

    def weights_checksum(self: Any) -> int:
        return checksum(self.get_model().parameters())

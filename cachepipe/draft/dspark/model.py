"""The DSpark draft. With z for DFlash's output, and `previous` for the token before a guess:

    logits     = lm_head(z) + markov_w2(markov_w1[previous])
    confidence = sigmoid(proj(concat(z, markov_w1[previous])))

In training, `previous` is the text's token, and in serving the draft's own last guess. The outputs are that
concatenation, so the logits are one product with both matrices side by side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cachepipe.core.tensors import autocast_dtype
from cachepipe.draft.architecture import Architecture
from cachepipe.draft.dflash.model import DFlashModel
from cachepipe.draft.dspark.architecture import DSparkArchitecture
from cachepipe.draft.model import Rows
from cachepipe.losses.draft import DraftHead


class DSparkModel(DFlashModel):
    architecture_type = DSparkArchitecture
    architecture: DSparkArchitecture

    def __init__(self, architecture: Architecture, embeddings: Tensor, token_ids: Tensor) -> None:
        super().__init__(architecture, embeddings, token_ids)
        shape = self.architecture
        self.markov_head = _MarkovHead(shape)
        self.confidence_head = _ConfidenceHead(shape) if shape.enable_confidence_head else None

    def forward(self, input_ids: Tensor, states: Sequence[Tensor], rows: Rows, depth: int) -> Tensor:
        outputs = super().forward(input_ids, states, rows, depth)
        steps = torch.arange(depth, device=input_ids.device)[:, None]
        previous = input_ids[(rows.drafting + 1 + steps).clamp(max=len(input_ids) - 1)]
        return torch.cat([outputs, self.markov_head.markov_w1(previous).to(outputs.dtype)], 2)

    def head(self) -> DraftHead:
        trained = self.markov_head.markov_w2.weight
        dtype = autocast_dtype(trained.device, trained.dtype)
        return DraftHead(torch.cat([self.lm_head.weight.to(dtype), trained.detach().to(dtype)], 1), trained)

    def head_widths(self) -> tuple[int, int]:
        return self.architecture.hidden_size + self.architecture.markov_rank, self.architecture.markov_rank

    def confidence(self, outputs: Tensor) -> Tensor | None:
        if self.confidence_head is None:
            return None
        proj = self.confidence_head.proj
        logits: Tensor = proj(outputs[:, : proj.in_features])
        return logits[:, 0]


class _MarkovHead(nn.Module):
    """It starts by adding nothing."""

    def __init__(self, architecture: DSparkArchitecture) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(architecture.vocab_size, architecture.markov_rank)
        self.markov_w2 = nn.Linear(architecture.markov_rank, architecture.draft_vocab_size, bias=False)
        nn.init.zeros_(self.markov_w2.weight)


class _ConfidenceHead(nn.Module):
    def __init__(self, architecture: DSparkArchitecture) -> None:
        super().__init__()
        width = architecture.hidden_size + architecture.markov_rank * architecture.confidence_head_with_markov
        self.proj = nn.Linear(width, 1)
        nn.init.zeros_(self.proj.weight)

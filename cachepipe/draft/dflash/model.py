"""The DFlash draft.

    context = hidden_norm(fc(concat(the teacher's states)))          once, for all blocks
    hidden  = embed(the anchor, then copies of the mask token)       one slot each, at the positions from the anchor's

Each block is Qwen3's. Its queries are the slots, and its keys and values come from the context and from the slots. A
slot never sees the context at its anchor or later, which would give its answer away. The lm_head is the teacher's, and
stays frozen.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from cachepipe.draft.architecture import Architecture
from cachepipe.draft.dflash.architecture import DFlashArchitecture, Visibility
from cachepipe.draft.dflash.attention import Slots
from cachepipe.draft.layers import MLP, Norm, for_products, in_stream
from cachepipe.draft.model import DraftModel, Rows
from cachepipe.kernels.blocks import BlockOps
from cachepipe.losses.draft import DraftHead

Tables = tuple[Tensor, Tensor]  # RoPE's cosines and sines
_EVAL_MLP_ROWS = 2**15  # evaluation drafts from every row, however long its document is


class DFlashModel(DraftModel):
    architecture_type: ClassVar[type[Architecture]] = DFlashArchitecture
    step_decay = math.exp(-1 / 4)
    architecture: DFlashArchitecture

    def __init__(self, architecture: Architecture, embeddings: Tensor, token_ids: Tensor) -> None:
        super().__init__(architecture, embeddings, token_ids)
        shape, width = self.architecture, architecture.hidden_size
        self.fc = nn.Linear(len(shape.layers) * width, width, bias=False)
        self.hidden_norm = Norm(shape)
        self.layers = nn.ModuleList(_Block(shape, shape.visibility(block)) for block in range(shape.num_hidden_layers))
        self.norm = Norm(shape)
        self.lm_head = _Frozen(torch.empty(shape.draft_vocab_size, width, dtype=embeddings.dtype, device="meta"))

    def forward(self, input_ids: Tensor, states: Sequence[Tensor], rows: Rows, depth: int) -> Tensor:
        size = self.architecture.slots(depth)
        slots = Slots(rows, size)
        context = self.fc(torch.cat([for_products(each) for each in states], 1))
        context = for_products(self.hidden_norm(context, self.ops))
        tokens = input_ids.new_full((len(rows.drafting), size), self.architecture.mask_token_id)
        tokens[:, 0] = input_ids[rows.drafting + 1]
        hidden = in_stream(self.embeddings[tokens.flatten()], self.ops)
        tables = self.rope(slots.positions, context.dtype), self.rope(rows.positions, context.dtype)
        for block in self.layers:
            hidden = block(hidden, context, slots, *tables, self.ops)
        outputs = for_products(self.norm(hidden, self.ops))
        return outputs.unflatten(0, tokens.shape)[:, size - depth :].transpose(0, 1)  # type: ignore[no-any-return]

    def head(self) -> DraftHead:
        return DraftHead(self.lm_head.weight, trained=None)

    def head_widths(self) -> tuple[int, int]:
        return self.architecture.hidden_size, 0

    def set_lm_head(self, weight: Tensor) -> None:
        self.lm_head.weight = weight.to(self.embeddings.dtype)

    def fixed_state(self) -> dict[str, Tensor]:
        """A part of the teacher's lm_head depends on the vocabulary that the run's first start chose."""
        is_part = len(self.token_ids) < len(self.embeddings)
        return super().fixed_state() | ({"lm_head": self.lm_head.weight} if is_part else {})

    def products(self, lengths: Sequence[int], drafting: Sequence[int], depth: int) -> float:
        shape, size = self.architecture, self.architecture.slots(depth)
        matrices = {name: weight.numel() for name, weight in self.layers.named_parameters() if weight.ndim == 2}
        of_keys = sum(count for name, count in matrices.items() if "k_proj" in name or "v_proj" in name)
        pairs = size * sum(count * (length / 2 + size) for length, count in zip(lengths, drafting, strict=True))
        attention = 2 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim * pairs
        of_context = (self.fc.weight.numel() + of_keys) * sum(lengths)
        return of_context + sum(matrices.values()) * size * sum(drafting) + attention

    def saved_bytes(self, dtype: torch.dtype, depth: int) -> tuple[list[int], int]:
        shape, size = self.architecture, dtype.itemsize
        heads = shape.head_dim * (shape.num_attention_heads + shape.num_key_value_heads)
        per_slot = (16 + 2 * size) * shape.hidden_size + (8 + 3 * size) * heads + 4 * size * shape.intermediate_size
        return [shape.slots(depth) * per_slot] * shape.num_hidden_layers, shape.slots(depth) * 4 * shape.hidden_size


class _Frozen(nn.Module):
    """A weight that an export holds, and that neither trains nor is sharded."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)


class _Block(nn.Module):
    def __init__(self, architecture: Architecture, visibility: Visibility) -> None:
        super().__init__()
        self.input_layernorm = Norm(architecture)
        self.self_attn = _Attention(architecture, visibility)
        self.post_attention_layernorm = Norm(architecture)
        self.mlp = MLP(architecture)

    def forward(
        self, hidden: Tensor, context: Tensor, slots: Slots, of_slots: Tables, of_context: Tables, ops: BlockOps
    ) -> Tensor:
        """Update the slots' `hidden` [A x S, H], given the `context` [T, H]."""
        inputs = for_products(self.input_layernorm(hidden, ops))
        attended: Tensor = self.self_attn(inputs, context, slots, of_slots, of_context, ops)
        hidden = hidden + attended
        inputs = for_products(self.post_attention_layernorm(hidden, ops))
        if torch.is_grad_enabled():
            update: Tensor = self.mlp(inputs, ops)
        else:
            update = torch.cat([self.mlp(part, ops) for part in torch.split(inputs, _EVAL_MLP_ROWS)])
        return hidden + update


class _Attention(nn.Module):
    def __init__(self, architecture: Architecture, visibility: Visibility) -> None:
        super().__init__()
        width, self.head_dim, self.visibility = architecture.hidden_size, architecture.head_dim, visibility
        self.q_proj = nn.Linear(width, architecture.num_attention_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(width, architecture.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(width, architecture.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(architecture.num_attention_heads * self.head_dim, width, bias=False)
        self.q_norm, self.k_norm = Norm(architecture, self.head_dim), Norm(architecture, self.head_dim)

    def forward(
        self, inputs: Tensor, context: Tensor, slots: Slots, of_slots: Tables, of_context: Tables, ops: BlockOps
    ) -> Tensor:
        query = self.q_norm(self._heads(self.q_proj(inputs)), ops)
        query, key = ops.rope([query, self.k_norm(self._heads(self.k_proj(inputs)), ops)], *of_slots)
        (context_key,) = ops.rope([self.k_norm(self._heads(self.k_proj(context)), ops)], *of_context)
        own = torch.stack([for_products(key), self._heads(self.v_proj(inputs))], 1)
        earlier = torch.stack([for_products(context_key), self._heads(self.v_proj(context))], 1)
        output: Tensor = self.o_proj(slots.attend(for_products(query), own, earlier, self.visibility).flatten(1))
        return output

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(1, (-1, self.head_dim))  # type: ignore[no-any-return]

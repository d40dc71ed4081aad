"""The EAGLE 3 draft.

    hidden = fc(concat(fc_norm(state) for each of the teacher's states))   at step 0; later, the row's last output
    mixed  = hidden + attention(concat(input_layernorm(embed(token)), hidden_norm(hidden)))
    output = norm(mixed + mlp(post_attention_layernorm(mixed)))

At step j, row t reads token t + 1 + j at position t + j, and its output predicts token t + 2 + j. The variants of
published drafts are described in `Eagle3Architecture`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cachepipe.draft.architecture import Architecture
from cachepipe.draft.eagle3 import attention
from cachepipe.draft.eagle3.architecture import Eagle3Architecture
from cachepipe.draft.layers import MLP, Norm, Rope, for_products, in_stream
from cachepipe.draft.model import DraftModel, Rows
from cachepipe.kernels.blocks import BlockOps
from cachepipe.losses.draft import DraftHead
from cachepipe.models.lazy import lazy_copy


class Eagle3Model(DraftModel):
    architecture_type = Eagle3Architecture
    step_decay = 0.8
    architecture: Eagle3Architecture

    def __init__(self, architecture: Architecture, embeddings: Tensor, token_ids: Tensor) -> None:
        super().__init__(architecture, embeddings, token_ids)
        shape, width = self.architecture, architecture.hidden_size
        self.input_norm = Norm(architecture, len(architecture.layers) * width) if shape.norm_before_fc else None
        self.fc_norm = nn.ModuleList(Norm(architecture) for _ in architecture.layers if shape.fc_norm)
        self.fc = nn.Linear(len(architecture.layers) * width, width, bias=False)
        self.layers = nn.ModuleList([_Block(shape, self.rope)])
        self.norm = Norm(architecture)
        self.lm_head = nn.Linear(width, architecture.draft_vocab_size, bias=False)

    def forward(self, input_ids: Tensor, states: Sequence[Tensor], rows: Rows, depth: int) -> Tensor:
        if self.input_norm is not None:
            states = self.input_norm(torch.cat(list(states), 1), self.ops).chunk(len(states), 1)
        if self.architecture.fc_norm:
            states = [norm(each, self.ops) for norm, each in zip(self.fc_norm, states, strict=True)]
        hidden = self.fc(torch.cat([for_products(in_stream(each, self.ops)) for each in states], 1))
        outputs: list[Tensor] = []
        keys: list[Tensor] = []
        values: list[Tensor] = []
        for step in range(depth):
            running = rows.drafting if step else torch.arange(len(input_ids), device=input_ids.device)
            embedded = self.embeddings[input_ids[(running + 1 + step).clamp(max=len(input_ids) - 1)]]
            positions = rows.positions[running] + step
            hidden, key, value = self.layers[0](embedded, hidden, positions, rows, keys, values, self.ops)
            if step == 0:
                key, value = attention.with_sinks(key, value, rows, self.architecture.num_attention_heads)
            keys, values = [*keys, key], [*values, value]
            outputs.append(for_products(normed := self.norm(hidden, self.ops)))
            hidden = normed if self.architecture.norm_output else hidden
        return torch.stack(outputs)

    def head(self) -> DraftHead:
        return DraftHead(self.lm_head.weight, trained=self.lm_head.weight)

    def head_widths(self) -> tuple[int, int]:
        return self.architecture.hidden_size, self.architecture.hidden_size

    def set_lm_head(self, weight: Tensor) -> None:
        self.lm_head.weight = nn.Parameter(lazy_copy(weight.float()))

    def products(self, lengths: Sequence[int], drafting: Sequence[int], depth: int) -> float:
        matrices = {name: weight.numel() for name, weight in self.layers.named_parameters() if weight.ndim == 2}
        of_keys = sum(count for name, count in matrices.items() if "k_proj" in name or "v_proj" in name)
        pairs = depth * sum(length**2 for length in lengths) / 2
        attended = 2 * self.architecture.num_attention_heads * self.architecture.head_dim * pairs
        for_all = (self.fc.weight.numel() + of_keys) * sum(lengths)
        return for_all + (depth * sum(matrices.values()) - of_keys) * sum(drafting) + attended

    def saved_bytes(self, dtype: torch.dtype, depth: int) -> tuple[list[int], int]:
        shape, size = self.architecture, dtype.itemsize
        width, attended = shape.hidden_size, shape.num_attention_heads * shape.head_dim
        per_step = 32 * width + size * (4 * width + 4 * attended + 4 * shape.intermediate_size) + 8 * attended
        return [per_step] * depth, 12 * width


class _Block(nn.Module):
    def __init__(self, architecture: Eagle3Architecture, rope: Rope) -> None:
        super().__init__()
        self.norm_before_residual = architecture.norm_before_residual
        self.input_layernorm, self.hidden_norm = Norm(architecture), Norm(architecture)
        self.self_attn = _Attention(architecture, rope)
        self.post_attention_layernorm = Norm(architecture)
        self.mlp = MLP(architecture)

    def forward(
        self,
        embedded: Tensor,
        hidden: Tensor,
        positions: Tensor,
        rows: Rows,
        keys: list[Tensor],
        values: list[Tensor],
        ops: BlockOps,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one step, given the keys and values of those before. Returns its output [A, H], its key and its value.

        Step 0 takes all T rows, and later steps the A that draft.
        """
        normed = self.input_layernorm(embedded, ops), self.hidden_norm(hidden, ops)
        inputs = torch.cat([for_products(each) for each in normed], 1)
        attended, key, value = self.self_attn(inputs, positions, rows, keys, values, ops)
        hidden = normed[1] if self.norm_before_residual else hidden
        mixed = in_stream(hidden if keys else hidden.index_select(0, rows.drafting), ops) + attended
        return mixed + self.mlp(for_products(self.post_attention_layernorm(mixed, ops)), ops), key, value


class _Attention(nn.Module):
    def __init__(self, architecture: Eagle3Architecture, rope: Rope) -> None:
        super().__init__()
        width, self.head_dim, self.rope = architecture.hidden_size, architecture.head_dim, rope
        self.q_proj = nn.Linear(2 * width, architecture.num_attention_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * width, architecture.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * width, architecture.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(architecture.num_attention_heads * self.head_dim, width, bias=False)
        self.qk_norm, self.window = architecture.qk_norm, architecture.sliding_window
        if self.qk_norm:
            self.q_norm, self.k_norm = Norm(architecture, self.head_dim), Norm(architecture, self.head_dim)

    def forward(
        self, inputs: Tensor, positions: Tensor, rows: Rows, keys: list[Tensor], values: list[Tensor], ops: BlockOps
    ) -> tuple[Tensor, Tensor, Tensor]:
        projections = (
            self.q_proj(inputs if keys else inputs.index_select(0, rows.drafting)),
            self.k_proj(inputs),
            self.v_proj(inputs),
        )
        query, key, value = (each.unflatten(1, (-1, self.head_dim)) for each in projections)
        if self.qk_norm:
            query, key = for_products(self.q_norm(query, ops)), for_products(self.k_norm(key, ops))
        cos, sin = self.rope(positions, key.dtype)
        if keys:
            query, key = ops.rope([query, key], cos, sin)
            output = attention.attend_later_step(query, [*keys, key], [*values, value], rows, self.window)
        else:
            (query,), (key,) = ops.rope([query], cos[rows.drafting], sin[rows.drafting]), ops.rope([key], cos, sin)
            output = attention.attend_first_step(query, key, value, rows, self.window)
        return self.o_proj(output.flatten(1)), key, value

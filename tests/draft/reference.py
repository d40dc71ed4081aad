"""A dense draft in fp64, a row and a step at a time, from an export's files. It uses nothing of cachepipe."""

import json
import math

import torch
from safetensors.torch import load_file


def rope_frequencies(size, rope):
    """The angle per position of each pair of channels, and the gain. YaRN is from arXiv:2309.00071."""
    kind, theta, factor, found = rope["rope_type"], rope["rope_theta"], rope.get("factor", 1), []
    for pair in range(size // 2):
        frequency, slowed = theta ** (-2 * pair / size), 1
        if kind == "llama3":
            turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
            slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        if kind == "yarn":
            first, last = (
                size / 2 * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), theta)
                for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
            )
            first, last = (math.floor(first), math.ceil(last)) if rope.get("truncate", True) else (first, last)
            slowed = (pair - max(first, 0)) / (min(last, size - 1) - max(first, 0))
        slowed = min(1, max(0, slowed))
        found.append(frequency * (1 - slowed + slowed / factor))
    gains = [
        1 + 0.1 * rope.get(key, default) * math.log(factor) for key, default in (("mscale", 1), ("mscale_all_dim", 0))
    ]
    gain = rope.get("attention_factor", gains[0] / gains[1]) if kind == "yarn" else 1
    return torch.tensor(found, dtype=torch.float64), gain


class Draft:
    def __init__(self, folder):
        self.config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        size = self.config["draft_vocab_size"]
        self.ids = torch.arange(size) + stored.get("d2t", 0)
        self.embeddings = stored.pop("embed_tokens.weight").double()
        self.weights = {
            name: each.double().requires_grad_() for name, each in stored.items() if each.is_floating_point()
        }

    def _norm(self, name, vector):
        return vector / (vector.square().mean() + self.config["rms_norm_eps"]).sqrt() * self.weights[f"{name}.weight"]

    def _times(self, name, vector):
        return self.weights[f"layers.0.{name}.weight"] @ vector

    def _heads(self, name, vector, position=None):
        size = self.config["head_dim"]
        heads = self._times(f"self_attn.{name}", vector).view(-1, size)
        if position is not None:
            if self.config["model_type"] == "qwen3":
                heads = torch.stack([self._norm(f"layers.0.self_attn.{name[0]}_norm", head) for head in heads])
            frequencies, gain = rope_frequencies(size, self.config["rope_parameters"])
            turned = torch.complex(heads[:, : size // 2], heads[:, size // 2 :]) * torch.exp(
                1j * position * frequencies
            )
            turned = turned * gain
            heads = torch.cat([turned.real, turned.imag], 1)
        return heads.repeat_interleave(self.config["num_attention_heads"] // len(heads), 0)

    def logprobs(self, document, depth):
        """(row, step) -> the log-probabilities of token row + 2 + step, over the draft's vocabulary."""
        layers = self.config["eagle_config"]["eagle_aux_hidden_state_layer_ids"]
        tokens, first_steps, found = document.input_ids, [], {}
        for row in range(len(tokens) - 2):
            states = [document.hidden[str(layer)][row].double() for layer in layers]
            if self.config.get("norm_before_fc"):
                states = self._norm("input_norm", torch.cat(states)).chunk(len(layers))
            if self.config.get("fc_norm"):
                states = [self._norm(f"fc_norm.{index}", each) for index, each in enumerate(states)]
            hidden, own = self.weights["fc.weight"] @ torch.cat(states), []
            for step in range(min(depth, len(tokens) - 2 - row)):
                embedded = self._norm("layers.0.input_layernorm", self.embeddings[tokens[row + 1 + step]])
                both = torch.cat([embedded, self._norm("layers.0.hidden_norm", hidden)])
                (own if step else first_steps).append(
                    (self._heads("k_proj", both, row + step), self._heads("v_proj", both))
                )
                seen = [*first_steps, *own][-self.config.get("sliding_window", len(tokens)) :]
                keys, values = (torch.stack(each) for each in zip(*seen, strict=True))
                if self.config.get("norm_before_residual"):
                    hidden = both[len(embedded) :]
                scores = (keys * self._heads("q_proj", both, row + step)).sum(2) / self.config["head_dim"] ** 0.5
                mixed = hidden + self._times(
                    "self_attn.o_proj", (scores.softmax(0)[..., None] * values).sum(0).flatten()
                )
                normed = self._norm("layers.0.post_attention_layernorm", mixed)
                gate = self._times("mlp.gate_proj", normed)
                hidden = mixed + self._times(
                    "mlp.down_proj", gate * gate.sigmoid() * self._times("mlp.up_proj", normed)
                )
                output = self._norm("norm", hidden)
                found[row, step] = (self.weights["lm_head.weight"] @ output).log_softmax(0)
                hidden = output if self.config.get("norm_output") else hidden
        return found

    def scores(self, document, depth, teacher_logprobs):
        """(row, step) -> KL, acceptance, and whether the best tokens agree. The teacher's rows are the loss tokens'."""
        numbers, found = document.loss_mask.cumsum(0) - 1, {}
        for (row, step), logprobs in self.logprobs(document, depth).items():
            if document.loss_mask[row + 2 + step]:
                whole = teacher_logprobs[numbers[row + 2 + step]]
                teacher = whole[self.ids]
                kl, acceptance = (teacher.exp() * (teacher - logprobs)).sum(), teacher.minimum(logprobs).exp().sum()
                found[row, step] = kl, acceptance, bool(self.ids[logprobs.argmax()] == whole.argmax())
        return found

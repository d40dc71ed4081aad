"""A dense DFlash or DSpark draft in fp64, an anchor at a time, from an export's files. It uses nothing of cachepipe."""

import json

import torch
from safetensors.torch import load_file


class BlockDraft:
    def __init__(self, folder):
        self.config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        self.ids = torch.arange(self.config["draft_vocab_size"]) + stored.get("d2t", 0)
        self.embeddings, self.lm_head = (
            stored.pop("embed_tokens.weight").double(),
            stored.pop("lm_head.weight").double(),
        )
        self.weights = {
            name: each.double().requires_grad_() for name, each in stored.items() if each.is_floating_point()
        }
        self.idle_slots = int(not self.config.get("sample_from_anchor"))
        self.depth = self.config["block_size"] - self.idle_slots

    def _norm(self, name, rows):
        mean = rows.square().mean(-1, keepdim=True)
        return rows / (mean + self.config["rms_norm_eps"]).sqrt() * self.weights[f"{name}.weight"]

    def _times(self, name, rows):
        return rows @ self.weights[f"{name}.weight"].T

    def _heads(self, prefix, letter, rows, positions):
        size = self.config["head_dim"]
        heads = self._times(f"{prefix}.{letter}_proj", rows).view(len(rows), -1, size)
        if letter != "v":
            heads = self._norm(f"{prefix}.{letter}_norm", heads)
            angles = positions[:, None, None] / self.config["rope_theta"] ** (torch.arange(0, size, 2).double() / size)
            turned = torch.complex(heads[..., : size // 2], heads[..., size // 2 :]) * torch.exp(1j * angles)
            heads = torch.cat([turned.real, turned.imag], 2)
        return heads.repeat_interleave(self.config["num_attention_heads"] // heads.shape[1], 1)

    def states(self, document, anchor):
        """The final states [depth, H] of the guesses that follow the token at `anchor`."""
        inputs, size = self.config["dflash_config"], self.config["block_size"]
        taps = torch.cat([document.hidden[str(layer)][:anchor].double() for layer in inputs["target_layer_ids"]], 1)
        context, positions = self._norm("hidden_norm", self._times("fc", taps)), torch.arange(anchor + size)
        hidden = self.embeddings[[int(document.input_ids[anchor]), *[inputs["mask_token_id"]] * (size - 1)]]
        for block, kind in enumerate(self.config["layer_types"]):
            own, name = self._norm(f"layers.{block}.input_layernorm", hidden), f"layers.{block}.self_attn"
            keys, values = (self._heads(name, letter, torch.cat([context, own]), positions) for letter in "kv")
            scores = torch.einsum("qhd,khd->hqk", self._heads(name, "q", own, positions[anchor:]), keys)
            behind = positions[anchor:, None] - positions
            if inputs.get("causal", kind == "sliding_attention"):
                scores = scores.masked_fill(behind < 0, -torch.inf)
            if kind == "sliding_attention":
                scores = scores.masked_fill(behind.abs() >= self.config["sliding_window"], -torch.inf)
            shares = (scores / self.config["head_dim"] ** 0.5).softmax(2)
            hidden = hidden + self._times(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", shares, values).flatten(1))
            own, name = self._norm(f"layers.{block}.post_attention_layernorm", hidden), f"layers.{block}.mlp"
            gate = self._times(f"{name}.gate_proj", own)
            gated = gate * gate.sigmoid() * self._times(f"{name}.up_proj", own)
            hidden = hidden + self._times(f"{name}.down_proj", gated)
        return self._norm("norm", hidden)[self.idle_slots :]

    def guess(self, state, previous):
        """The log-probabilities over the draft's vocabulary, and the confidence, or None."""
        if "markov_rank" not in self.config:
            return (self.lm_head @ state).log_softmax(0), None
        embedded = self.weights["markov_head.markov_w1.weight"][previous]
        logits = self.lm_head @ state + self._times("markov_head.markov_w2", embedded)
        score = self._times("confidence_head.proj", torch.cat([state, embedded]))
        return logits.log_softmax(0), (score + self.weights["confidence_head.proj.bias"]).sigmoid()[0]

    def scores(self, document, teacher_logprobs):
        """(anchor, step) -> KL, acceptance, whether the best tokens agree, and the confidence."""
        learned, numbers, found = [*document.loss_mask.tolist(), False], document.loss_mask.cumsum(0) - 1, {}
        for anchor in (at for at in range(len(learned) - 1) if learned[at] and learned[at + 1]):
            for step, state in enumerate(self.states(document, anchor)):
                if not learned[anchor + 1 + step]:
                    break
                logprobs, confidence = self.guess(state, document.input_ids[anchor + step])
                whole = teacher_logprobs[numbers[anchor + 1 + step]]
                teacher = whole[self.ids]
                kl, acceptance = (teacher.exp() * (teacher - logprobs)).sum(), teacher.minimum(logprobs).exp().sum()
                found[anchor, step] = kl, acceptance, bool(self.ids[logprobs.argmax()] == whole.argmax()), confidence
        return found

"""The sizes and the `config.json` of an EAGLE 3 draft, for vLLM and SGLang."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from cachepipe.draft.architecture import AUX_LAYERS_KEY, SLIDING, Architecture, is_speculators, named_layers

_QWEN3_CLASSES = ("Eagle3Qwen3ForCausalLM", "Qwen3ForCausalLM", "Qwen3Eagle3Model")  # the last is DeepSpec's


class Eagle3Architecture(Architecture):
    """With `fc_norm` and `norm_output` it is EAGLE 3.1. Only published drafts use the fields after those."""

    method, title = "eagle3", "EAGLE 3"
    defaults: ClassVar[Mapping[str, Any]] = {"depth": 3}

    fc_norm: bool = True  # each of the teacher's states is normalised on its own
    norm_output: bool = True  # the next step reads the block's output after the final norm
    norm_before_fc: bool = False  # the teacher's states are normalised together
    norm_before_residual: bool = False  # the residual stream starts from the normalised input
    qk_norm: bool = False  # the block is Qwen3's, which normalises each head's query and key
    sliding_window: int | None = Field(default=None, ge=1)  # only keys that are fewer than this many positions away

    @property
    def needs_vllm(self) -> bool:
        return bool(self.norm_before_fc or self.norm_before_residual or self.qk_norm or self.sliding_window)

    @classmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        family = config.get("model_type", "llama")
        return {
            "several blocks": float(config.get("num_hidden_layers", 1)) != 1,
            f"a {family} block": is_speculators(config) and family not in ("llama", "qwen3"),
            "no hidden states as its input": not (config | _table(config)).get("use_aux_hidden_state", True),
            "attention to later tokens": not config.get("is_causal", True),
        }

    @classmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        table, is_qwen3 = _table(config), config.get("model_type") == "qwen3"
        slides = SLIDING in config.get("layer_types", ())[:1]
        layers = named_layers({"layer_ids": table.get("layer_ids")} | config)
        if is_speculators(config):
            proposal, *_ = config.get("speculators_config", {}).get("proposal_methods") or [{}]
            qk_norm, depth = is_qwen3, proposal.get("speculative_tokens")
        else:
            qk_norm = any(name in _QWEN3_CLASSES for name in config.get("architectures", ()))
            depth = config.get("ttt_length")
            slides &= not is_qwen3 or bool(config.get("use_sliding_window"))
        return {
            "layers": layers or sorted(table.get(AUX_LAYERS_KEY) or default_layers),
            "depth": depth or cls.defaults["depth"],
            "rope_theta": config.get("rope_theta", 1e6 if qk_norm else 10000.0),
            "fc_norm": config.get("fc_norm", False),
            "norm_output": config.get("norm_output", False),
            "norm_before_fc": (config | table).get("norm_before_fc") or False,
            "norm_before_residual": config.get("norm_before_residual", is_speculators(config)),
            "qk_norm": qk_norm,
            "sliding_window": config.get("sliding_window") if slides else None,
        }

    def _own_config(self) -> dict[str, Any]:
        """vLLM numbers a state by the block that it enters, and SGLang by the one that it leaves."""
        window = {"layer_types": [SLIDING], "use_sliding_window": True, "sliding_window": self.sliding_window}
        return {
            "architectures": [_QWEN3_CLASSES[0] if self.qk_norm else "LlamaForCausalLMEagle3"],
            "model_type": "qwen3" if self.qk_norm else "llama",
            "num_hidden_layers": 1,
            "ttt_length": self.depth,
            "fc_norm": self.fc_norm,
            "norm_output": self.norm_output,
            "norm_before_fc": self.norm_before_fc,
            "norm_before_residual": self.norm_before_residual,
            **(window if self.sliding_window else {}),
            "num_aux_hidden_states": len(self.layers),
            AUX_LAYERS_KEY: [layer + 1 for layer in self.layers],
            "eagle_config": {AUX_LAYERS_KEY: list(self.layers), "use_aux_hidden_state": True},
        }


def _table(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that SGLang's drafts keep apart. There, `AUX_LAYERS_KEY` holds the blocks' own numbers."""
    return dict(config.get("eagle_config", {}))

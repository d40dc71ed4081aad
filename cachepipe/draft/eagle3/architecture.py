"""The sizes and the `config.json` of an EAGLE 3 draft, for vLLM and SGLang."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cachepipe.draft.architecture import AUX_LAYERS_KEY, Architecture


class Eagle3Architecture(Architecture):
    """With both flags on it is EAGLE 3.1, and with both off EAGLE 3."""

    method, title = "eagle3", "EAGLE 3"
    defaults: ClassVar[Mapping[str, Any]] = {"depth": 3, "loss": "kl"}

    fc_norm: bool = True  # each of the teacher's states is normalised on its own
    norm_output: bool = True  # the next step reads the block's output after the final norm

    @classmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        eagle = config.get("eagle_config", {})
        return {
            "several blocks": float(config.get("num_hidden_layers", 1)) != 1,
            "no hidden states as its input": not (config | eagle).get("use_aux_hidden_state", True),
            **{key: bool((config | eagle).get(key)) for key in ("norm_before_residual", "norm_before_fc")},
        }

    @classmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        layers = [number - 1 for number in config.get(AUX_LAYERS_KEY, ())]
        return {
            "layers": sorted(layers or config.get("eagle_config", {}).get(AUX_LAYERS_KEY) or default_layers),
            "depth": config.get("ttt_length", cls.defaults["depth"]),
            "rope_theta": config.get("rope_theta", 10000.0),
            "fc_norm": config.get("fc_norm", False),
            "norm_output": config.get("norm_output", False),
        }

    def _own_config(self) -> dict[str, Any]:
        """vLLM numbers a state by the block that it enters, and SGLang by the one that it leaves."""
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "ttt_length": self.depth,
            "fc_norm": self.fc_norm,
            "norm_output": self.norm_output,
            "norm_before_residual": False,
            "num_aux_hidden_states": len(self.layers),
            AUX_LAYERS_KEY: [layer + 1 for layer in self.layers],
            "eagle_config": {AUX_LAYERS_KEY: list(self.layers), "use_aux_hidden_state": True},
        }

"""The sizes and the `config.json` of a DSpark draft."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cachepipe.cache.format.records import Width
from cachepipe.draft.dflash.architecture import DFlashArchitecture


class DSparkArchitecture(DFlashArchitecture):
    method, title = "dspark", "DSpark"
    defaults: ClassVar[Mapping[str, Any]] = {**DFlashArchitecture.defaults, "loss": "tv", "markov_rank": 256}
    sized_by: ClassVar[Mapping[str, str]] = {**DFlashArchitecture.sized_by, "markov_rank": "markov_rank"}

    sample_from_anchor: bool = True
    markov_rank: Width
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True

    @classmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        kind = config.get("markov_head_type", "vanilla")
        of_backbone = super()._unsupported(config | {"sample_from_anchor": False})
        return of_backbone | {f"a {kind} Markov head": kind != "vanilla"}

    @classmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        flags = {key: config.get(key, False) for key in ("enable_confidence_head", "confidence_head_with_markov")}
        return super()._own_fields(config, default_layers) | flags

    def _own_config(self) -> dict[str, Any]:
        own = {"sample_from_anchor", "markov_rank", "enable_confidence_head", "confidence_head_with_markov"}
        return super()._own_config() | {
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": list(self.layers),
            "mask_token_id": self.mask_token_id,
            "markov_head_type": "vanilla",
            "dspark_bonus_anchor": not self.sample_from_anchor,
            **self.model_dump(include=own),
        }

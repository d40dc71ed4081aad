"""The sizes and the `config.json` of a DSpark draft."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cachepipe.cache.format.records import Width
from cachepipe.draft.dflash.architecture import DFlashArchitecture
from cachepipe.models.lazy import lazy_tensor


class DSparkArchitecture(DFlashArchitecture):
    method, title = "dspark", "DSpark"
    defaults: ClassVar[Mapping[str, Any]] = {**DFlashArchitecture.defaults, "markov_rank": 256}
    sized_by: ClassVar[Mapping[str, str]] = {**DFlashArchitecture.sized_by, "markov_rank": "markov_rank"}

    sample_from_anchor: bool = True
    markov_rank: Width
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True

    def for_weights(self, names: Collection[str]) -> Self:
        has_head = self.enable_confidence_head and any(name.startswith("confidence_head.") for name in names)
        return self.model_copy(update={"enable_confidence_head": has_head})

    def new_weights(self, config: dict[str, Any]) -> dict[str, Tensor]:
        """DeepSpec saves DFlash as DSpark of rank 0. That gets a Markov head which starts by adding nothing."""
        if config["markov_rank"]:
            return {}
        first, second = (self.vocab_size, self.markov_rank), (self.draft_vocab_size, self.markov_rank)

        def random(rows: slice) -> Tensor:
            return torch.randn(first, generator=torch.Generator().manual_seed(0))[rows]

        return {
            "markov_head.markov_w1.weight": lazy_tensor(first, torch.float32, random),
            "markov_head.markov_w2.weight": lazy_tensor(second, torch.float32, lambda rows: torch.zeros(second)[rows]),
        }

    @classmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        kind = config.get("markov_head_type", "vanilla")
        # vLLM reads only `sample_from_anchor`, and would serve such a draft's guesses one slot off.
        is_unclear = bool(config.get("dspark_bonus_anchor")) and "sample_from_anchor" not in config
        return super()._unsupported(config | {"sample_from_anchor": False}) | {
            f"a {kind} Markov head": kind != "vanilla",
            "dspark_bonus_anchor without sample_from_anchor": is_unclear,
            "guesses that dspark_draft_topk restricts": "dspark_draft_topk" in config,
        }

    @classmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        rank = config["markov_rank"]
        return super()._own_fields(config, default_layers) | {
            "markov_rank": rank or cls.defaults["markov_rank"],
            "enable_confidence_head": config.get("enable_confidence_head", False),
            "confidence_head_with_markov": bool(rank) and config.get("confidence_head_with_markov", False),
        }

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

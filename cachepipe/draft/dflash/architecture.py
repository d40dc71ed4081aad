"""The sizes and the `config.json` of a DFlash draft. Its blocks are Qwen3's, whatever the teacher's family."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from cachepipe.config.models import DraftMethod
from cachepipe.draft.architecture import AUX_LAYERS_KEY, Architecture

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Visibility(NamedTuple):
    """What the slots see in one block."""

    window: int | None  # only keys that are fewer than this many positions away
    is_causal: bool  # of its anchor's slots, only itself and the earlier ones


class DFlashArchitecture(Architecture):
    method: ClassVar[DraftMethod] = "dflash"
    title = "DFlash"
    defaults: ClassVar[Mapping[str, Any]] = {"depth": 7, "loss": "kl", "blocks": 5, "anchors": 512}
    sized_by: ClassVar[Mapping[str, str]] = {**Architecture.sized_by, "blocks": "num_hidden_layers"}

    num_hidden_layers: int = Field(ge=1, le=256)
    mask_token_id: int = Field(ge=0)
    sample_from_anchor: bool = False  # whether the anchor's own slot makes the first guess
    sliding_window: int | None = Field(default=None, ge=1)
    sliding_blocks: tuple[int, ...] = ()
    causal: bool | None = None  # by default, the sliding blocks are

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("its mask token is not in its vocabulary")
        if self.sliding_blocks and not self.sliding_window:
            raise ValueError("it has sliding blocks, and no sliding_window")
        return self

    def slots(self, depth: int) -> int:
        """Return how many slots an anchor needs for this many guesses."""
        return depth + (not self.sample_from_anchor)

    def visibility(self, block: int) -> Visibility:
        slides = block in self.sliding_blocks
        return Visibility(self.sliding_window if slides else None, slides if self.causal is None else self.causal)

    @classmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        return {
            "the convolutions of DFlash 2": "conv_kernel_size" in config,
            "a guess from the anchor's slot": bool(config.get("sample_from_anchor")),  # vLLM refuses that for DFlash
            "interleaved RoPE": not config.get("is_neox_style", True),
            "scaled values": "attention_value_scale" in config,
            "Gemma's blocks": any("gemma" in name.lower() for name in config.get("architectures", ())),
        }

    @classmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        # The first two keys number a state by the block that it enters.
        entered = config.get(AUX_LAYERS_KEY) or config.get("aux_hidden_state_layer_ids") or ()
        sliding = [block for block, kind in enumerate(config.get("layer_types", ())) if kind == _SLIDING]
        causal = config.get("is_causal", config.get("causal"))
        if config.get("use_swa") and not sliding:
            sliding, causal = list(range(config["num_hidden_layers"])), bool(causal)
        if config.get("sliding_window_non_causal"):
            causal = False
        from_anchor = config.get("sample_from_anchor", cls.model_fields["sample_from_anchor"].default)
        return {
            "layers": sorted([number - 1 for number in entered] or config["target_layer_ids"]),
            "depth": config["block_size"] - (not from_anchor),
            "rope_theta": config.get("rope_theta", 1e6),
            "sliding_window": config.get("swa_window_size", config.get("sliding_window")) if sliding else None,
            "sliding_blocks": sliding,
            "causal": causal,
        }

    def _own_config(self) -> dict[str, Any]:
        blocks = range(self.num_hidden_layers)
        inputs = {"target_layer_ids": list(self.layers), "mask_token_id": self.mask_token_id}
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": self.num_hidden_layers,
            "layer_types": [_SLIDING if block in self.sliding_blocks else _FULL for block in blocks],
            "use_sliding_window": bool(self.sliding_blocks),
            "sliding_window": self.sliding_window,
            "block_size": self.slots(self.depth),
            "dflash_config": inputs | ({} if self.causal is None else {"causal": self.causal}),
        }

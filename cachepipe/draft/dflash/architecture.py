"""The sizes and the `config.json` of a DFlash draft. Its blocks are Qwen3's, whatever the teacher's family."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from cachepipe.config.models import DraftMethod
from cachepipe.draft.architecture import FULL, SLIDING, Architecture, is_speculators, named_layers

_CLASSES = ("DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel", "Qwen3OmniDSparkModel")  # with Qwen3's blocks


class Visibility(NamedTuple):
    """What the slots see in one block."""

    window: int | None  # only keys that are fewer than this many positions away
    is_causal: bool  # of its anchor's slots, only itself and the earlier ones


class DFlashArchitecture(Architecture):
    method: ClassVar[DraftMethod] = "dflash"
    title, optimizer = "DFlash", "muon"
    defaults: ClassVar[Mapping[str, Any]] = {"depth": 7, "blocks": 5, "anchors": 512}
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

    def caution(self, config: dict[str, Any]) -> str | None:
        if not is_speculators(config):
            return None
        is_causal = not config.get("sliding_window_non_causal", False)
        trained = [is_causal and block in self.sliding_blocks for block in range(self.num_hidden_layers)]
        if blocks := [block for block, each in enumerate(trained) if each != self.visibility(block).is_causal]:
            return (
                f"speculators and vLLM disagree on whether its blocks {blocks} are causal. It is read as vLLM serves "
                "it, so it may accept fewer tokens than it did in training."
            )
        return None

    @classmethod
    def _unsupported(cls, config: dict[str, Any]) -> dict[str, bool]:
        # vLLM ignores the class that a config of speculators names.
        others = [] if is_speculators(config) else [name for name in config["architectures"] if name not in _CLASSES]
        projector = config.get("projector_type", cls.method)
        return {
            f"the class {', '.join(others)}": bool(others),
            f"a {projector} projector": projector != cls.method,
            "a guess from the anchor's slot": bool(config.get("sample_from_anchor")),  # vLLM refuses that for DFlash
            "interleaved RoPE": not config.get("is_neox_style", True),
            "scaled values": "attention_value_scale" in config,
            "attention sinks": bool(config.get("attention_sink_bias", config.get("add_swa_attention_sink_bias"))),
        }

    @classmethod
    def _own_fields(cls, config: dict[str, Any], default_layers: list[int]) -> dict[str, Any]:
        table = config.get("dflash_config", {})  # vLLM reads some keys only from there
        sliding = [block for block, kind in enumerate(config.get("layer_types", ())) if kind == SLIDING]
        causal = table.get("causal") if "is_causal" in table else config.get("is_causal", table.get("causal"))
        if table.get("use_swa") and not sliding:
            sliding, causal = list(range(config["num_hidden_layers"])), bool(causal)
        if causal is None and config.get("speculators_model_type") == "dflash":  # for all blocks, and not for DSpark
            causal = not config.get("sliding_window_non_causal", True)
        from_anchor = config.get("sample_from_anchor", cls.method == "dspark" and not is_speculators(config))
        return {
            "layers": named_layers(config) or _spread_layers(config),
            "depth": config["block_size"] - (not from_anchor),
            "sample_from_anchor": from_anchor,
            "rope_theta": config.get("rope_theta", 1e6),
            "sliding_window": table.get("swa_window_size", config.get("sliding_window")) if sliding else None,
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
            "layer_types": [SLIDING if block in self.sliding_blocks else FULL for block in blocks],
            "use_sliding_window": bool(self.sliding_blocks),
            "sliding_window": self.sliding_window,
            "block_size": self.slots(self.depth),
            "dflash_config": inputs | ({} if self.causal is None else {"causal": self.causal}),
        }


def _spread_layers(config: dict[str, Any]) -> list[int]:
    """Apply z-lab's rule for a config that names no blocks of the teacher: one for each of its own, evenly spaced."""
    if "num_target_layers" not in config:
        raise KeyError("target_layer_ids")
    depth, count = config["num_target_layers"], config["num_hidden_layers"]
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]

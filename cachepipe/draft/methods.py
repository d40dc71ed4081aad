"""The draft methods."""

from typing import Any

from cachepipe.config.models import DraftMethod
from cachepipe.draft.architecture import flattened
from cachepipe.draft.dflash.model import DFlashModel
from cachepipe.draft.dspark.model import DSparkModel
from cachepipe.draft.eagle3.model import Eagle3Model
from cachepipe.draft.model import DraftModel

METHODS: dict[DraftMethod, type[DraftModel]] = {"eagle3": Eagle3Model, "dspark": DSparkModel, "dflash": DFlashModel}


def method_of(config: dict[str, Any]) -> DraftMethod | None:
    """Return the method of the draft with this `config.json`, or None if it is not a draft of these methods."""
    config = flattened(config)
    names = " ".join([config.get("speculators_model_type", ""), *config.get("architectures", ())]).lower()
    # The authors of EAGLE 3 name their drafts' class as that of a plain model.
    unnamed = "draft_vocab_size" in config and "speculators_model_type" not in config
    return next((method for method in METHODS if method in names), "eagle3" if unnamed else None)

"""The draft methods."""

from typing import Any

from cachepipe.config.models import DraftMethod
from cachepipe.draft.architecture import class_names, flattened, is_speculators
from cachepipe.draft.dflash.model import DFlashModel
from cachepipe.draft.dspark.model import DSparkModel
from cachepipe.draft.eagle3.model import Eagle3Model
from cachepipe.draft.model import DraftModel

METHODS: dict[DraftMethod, type[DraftModel]] = {"eagle3": Eagle3Model, "dspark": DSparkModel, "dflash": DFlashModel}


def method_of(config: dict[str, Any]) -> DraftMethod | None:
    """Return the method of the draft with this `config.json`, or None if it is not a draft of these methods.

    A variant counts as the method that it extends, whose `Architecture` then refuses it by name.
    """
    config = flattened(config)
    names = class_names(config).replace("xpress", "dflash").replace("peagle", "eagle3")
    # The authors of EAGLE 3 name their drafts' class as that of a plain model.
    unnamed = "draft_vocab_size" in config and not is_speculators(config)
    return next((method for method in METHODS if method in names), "eagle3" if unnamed else None)

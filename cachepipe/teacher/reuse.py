"""`cache --reuse`: open an older cache, and check that it holds what this teacher would give."""

import logging
from typing import Any

import torch

from cachepipe.cache.assets import read_statistics
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.plan import require_apart
from cachepipe.cache.records import Identity
from cachepipe.cache.store.base import Store
from cachepipe.config.recipe import Recipe, differences
from cachepipe.config.teacher import CacheSettings
from cachepipe.errors import InputError

log = logging.getLogger(__name__)


def open_reused(recipe: Recipe, store: Store, existing: Ledger | None) -> Ledger | None:
    """Open the cache that --reuse names, which need not be finished. It is None if the new cache is."""
    if existing and existing.manifest:
        return None
    if not recipe.cache.reuse:
        for parent in existing.plan.parents if existing else ():
            log.warning(
                "This cache was begun with --reuse %s. Without it, the teacher scores all that is left.", parent.name
            )
        return None
    reused = open_ledger(recipe.cache.reuse, recipe.storage)
    require_apart(store, reused)
    if not reused.committed_units():
        raise InputError(f"{reused.store.location} has no finished unit to reuse. Leave --reuse out.")
    return reused


def with_codecs_of(cache: CacheSettings, older: Identity) -> CacheSettings:
    """Fill in the codecs that the settings leave open with those of an older cache."""
    codecs = _hidden_dtype(older)
    if cache.exact and older.targets.kind == "exact":
        codecs["exact_dtype"] = str(older.targets.codec).removesuffix("/1")
    elif older.targets.sparse and not cache.exact:
        codecs["codec"] = str(older.targets.codec)
    return cache.model_copy(update={key: value for key, value in codecs.items() if key not in cache.model_fields_set})


def require_reusable(reused: Ledger, identity: Identity, existing: Ledger | None) -> None:
    """Refuse, and name each difference, unless the older cache holds what this teacher would give."""
    older = reused.plan.identity
    changes = differences(_what_decides_targets(older), _what_decides_targets(identity))
    if older.teacher and identity.teacher:
        names = f"the teacher was {older.teacher.name}, and is now {identity.teacher.name}, which has other weights"
        changes = [names if line.startswith("teacher.weights") else line for line in changes]
    names = f"the tokenizer was that of {older.tokenizer.name}, and is now another, that of {identity.tokenizer.name}"
    changes = [names if line.startswith("tokenizer") else line for line in changes]
    if not changes and existing and existing.find_assets() and not _same_statistics(reused, existing):
        changes = [f"its compact states have other statistics than those that {existing.store.location} began with"]
    if changes:
        raise InputError(
            f"{reused.store.location} cannot be reused, because it was made differently:\n  "
            + "\n  ".join(changes)
            + "\n"
            "Give the teacher and the settings that it was made with, or leave --reuse out."
        )


def _what_decides_targets(identity: Identity) -> dict[str, Any]:
    """Return that part of an identity, under the names of its settings."""
    fields, targets = identity.comparable(), identity.targets
    cache: dict[str, Any] = {"tokens_only": targets.kind == "none", "exact": targets.kind == "exact"}
    if targets.sparse:
        cache |= {"top_k": targets.top_k, "tail": targets.kind, "codec": targets.codec}
    cache |= {"seed": identity.seed} if targets.kind == "sample" else {}
    cache |= {"exact_dtype": str(targets.codec).removesuffix("/1")} if cache["exact"] else {}
    cache |= {"temperature": targets.temperature, "hidden": sorted(identity.hidden) or None}
    cache |= _hidden_dtype(identity)
    return {
        "teacher": fields["teacher"],
        "tokenizer": fields["tokenizer"],
        "cache": cache,
        "vocab_size": targets.vocab_size,
    }


def _hidden_dtype(identity: Identity) -> dict[str, str]:
    """Return that setting, if there are hidden states. All layers have one codec."""
    record = next(iter(identity.hidden.values()), None)
    return {"hidden_dtype": record.codec.removesuffix("/1")} if record else {}


def _same_statistics(one: Ledger, other: Ledger) -> bool:
    theirs = read_statistics(other)
    return all(
        torch.equal(each.mean, theirs[layer].mean) and torch.equal(each.spread, theirs[layer].spread)
        for layer, each in read_statistics(one).items()
    )

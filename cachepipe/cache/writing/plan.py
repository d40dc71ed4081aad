"""Make a cache's plan, and store it or join a cache that was started with the same plan."""

import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from cachepipe.cache.format import records
from cachepipe.cache.format.codec import sparse_codec
from cachepipe.cache.format.records import Identity, Origin, Plan, TargetsRecord, dump_record
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.sharing import shared_plan
from cachepipe.cache.store.base import Store
from cachepipe.cache.writing.builder import state_bytes
from cachepipe.cache.writing.output import CacheOutput
from cachepipe.config.teacher import CacheSettings
from cachepipe.errors import InputError
from cachepipe.models.vocabulary import id_range, vocabulary_fingerprint
from cachepipe.version import VERSION

_INHERITED = ("row_order", "project", records.FOR_DRAFT_KEY, "source.", "teacher.")  # keys of a parent's provenance
# Units are small, because a crash loses one and a reader holds one in memory. But each unit is also a file.
_UNIT_TOKENS, _UNIT_BYTES, _UNIT_ROWS = 2**18, 2**29, 4096
_FEWEST_UNITS, _MOST_UNITS = 16, 200_000
# A folder of the Hub holds 10,000 files. Units grow to stay below that, but only while each still fits in one shard.
_HUB_FILES, _GROWN_UNIT_TOKENS, _GROWN_UNIT_BYTES = 9_500, 2_500_000, 400_000_000


def tokens_identity(tokenizer: Any, seed: int) -> Identity:
    """Return the identity of a cache without targets or data. A producer adds its own fields."""
    vocabulary = tokenizer.get_vocab()
    return Identity(
        teacher=None,
        tokenizer=Origin(name=tokenizer.name_or_path, fingerprint=vocabulary_fingerprint(vocabulary)),
        template=None,
        sources=[],
        data={},
        seed=seed,
        targets=TargetsRecord(kind="none", vocab_size=id_range(vocabulary)),
    )


def sparse_codec_for(existing: Ledger | None, settings: CacheSettings) -> str:
    """Choose the codec for sparse targets: the setting, or else the `existing` cache's codec, or else the default.

    The codec is part of a cache's identity, so a half-written cache could not resume if it followed a new default.
    """
    if settings.codec:
        return settings.codec
    if existing and existing.plan.identity.targets.sparse:
        return str(existing.plan.identity.targets.codec)
    return records.SPARSE_CODEC


def typical_bytes(identity: Identity, tokens: float, loss_tokens: float) -> float:
    """Return the bytes that a document of this length usually takes in a shard."""
    targets = identity.targets
    target_bytes = sparse_codec(targets).typical_bytes(targets) if targets.sparse else 0
    return 150 + 2 * tokens + target_bytes * loss_tokens + state_bytes(identity.states(), 1, tokens, loss_tokens)


def choose_unit_rows(
    rows: int | None, tokens: float, size: float, *, max_rows: int | None = None, has_states: bool = False
) -> int:
    """Choose the rows per unit, given the mean `tokens` and bytes (`size`) per row. A stream has no `rows`."""
    files = 2 if has_states else 1  # of a shard
    for_hub = -(-(rows or max_rows or 0) * files // _HUB_FILES)
    chosen = max(
        min(_UNIT_TOKENS / tokens, _UNIT_BYTES / size, _UNIT_ROWS),
        min(for_hub, _GROWN_UNIT_TOKENS / tokens, _GROWN_UNIT_BYTES / size),
    )
    if rows is not None:
        chosen = max(min(chosen, -(-rows // _FEWEST_UNITS)), rows / _MOST_UNITS)
    return max(1, round(chosen))


def new_plan(identity: Identity, *, unit_rows: int, units: int | None, order_seed: int | None, **names: str) -> Plan:
    """Make a plan in memory. `names`, such as the project's, enter its provenance.

    The id depends only on the identity, `unit_rows` and `order_seed`, so nodes that start together agree on it.
    """
    if units is not None and units > records.MAX_UNITS:
        raise InputError(f"That makes {units} units, and a cache holds {records.MAX_UNITS}. Raise --unit-rows.")
    provenance = {"cachepipe": VERSION, "created": datetime.now(UTC).isoformat(timespec="seconds"), **names}
    provenance |= {package: version(package) for package in ("torch", "transformers")}
    with suppress(OSError, subprocess.CalledProcessError):
        git_commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL)
        provenance["git_commit"] = git_commit.strip()
    plan_id = records.json_checksum([identity.comparable(), unit_rows, order_seed])
    return Plan(
        id=plan_id, identity=identity, unit_rows=unit_rows, units=units, order_seed=order_seed, provenance=provenance
    )


def with_parent(plan: Plan, parent: Ledger) -> Plan:
    """Return the plan of a cache that is made from `parent`. The new cache does not need the parent's files."""
    return plan.model_copy(update={"parents": [Origin(name=parent.store.location, fingerprint=parent.plan.id)]})


def derived_plan(parent: Ledger, identity: Identity, units: int) -> Plan:
    """Make the plan of a cache that holds documents of `parent`.

    The identity must name the parent's plan, and every setting that decides the documents.
    """
    plan = parent.plan
    inherited = {key: value for key, value in plan.provenance.items() if key.startswith(_INHERITED)}
    order_seed = identity.seed if plan.order_seed is None else plan.order_seed
    derived = new_plan(identity, unit_rows=plan.unit_rows, units=units, order_seed=order_seed, **inherited)
    return with_parent(derived, parent)


def adopt_plan(store: Store, proposed: Plan, *, unit_rows: int | None = None) -> Ledger:
    """Store the proposed plan, without its local folders, unless there is one already. Then open the cache.

    The first plan wins. A later plan must have the same identity, and the first plan's unit size applies. If
    `unit_rows` is given, it must match too.
    """
    store.create(records.PLAN, dump_record(shared_plan(proposed)))
    output = CacheOutput(store, unit_rows=unit_rows)
    output.require_same(proposed.identity)
    assert output.existing
    return output.existing

"""The student's tokenizer, and the checks that a model can take a cache's targets."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from cachepipe.cache.assets import cached_tokenizer, read_tokenizer
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.store.base import HTTP
from cachepipe.errors import InputError
from cachepipe.models.introspection import lm_head_layer, position_limit, require_positions
from cachepipe.models.loading import ModelSource
from cachepipe.models.processor import Processor, processor_for
from cachepipe.models.vocabulary import require_same_ids


def checked_tokenizer(source: ModelSource, ledgers: Sequence[Ledger], *, may_borrow: bool = False) -> Any:
    """Return the model's tokenizer, after checking that the model can use these caches' targets.

    With `may_borrow`, a model that has no tokenizer gets the cache's.
    """
    tokenizer = cached_tokenizer(ledgers[0]) if may_borrow and not source.has_tokenizer() else source.tokenizer()
    for ledger in ledgers:
        cached = read_tokenizer(ledger).get_vocab()
        command = (
            retokenize_command(ledger, source)
            if source.role == "student" and not ledger.plan.identity.has_images
            else ""
        )
        check_vocabulary(source, tokenizer, cached, ledger.plan.identity.targets.vocab_size, command)
        if ledger.manifest:
            require_positions(position_limit(source.meta_model), ledger.manifest.counts.longest_document, source.name)
    return tokenizer


def checked_processor(source: ModelSource, tokenizer: Any, ledgers: Sequence[Ledger]) -> Processor | None:
    """Return the model's processor if a cache has images. It must mark them as the cache's own processor does."""
    records = {ledger.store.location: record for ledger in ledgers if (record := ledger.plan.identity.processor)}
    processor = processor_for(source, tokenizer, has_images=bool(records))
    for location, record in records.items():
        if processor and processor.marker != record.marker:
            raise InputError(
                f"{location} marks an image with {record.marker}, and {source.name} does so with {processor.marker}.",
                "Give a model of the teacher's family.",
            )
    return processor


def retokenize_command(ledger: Ledger, source: ModelSource) -> str:
    """Return the command that makes a cache for this student, ready for a shell. It writes beside the old cache."""
    tokenizer, store = source.settings.tokenizer or source.name, ledger.store
    beside = f"caches/{PurePath(store.location).name}" if store.protocol in HTTP else store.location  # it is read-only
    out = f"{beside}-{re.sub(r'[^A-Za-z0-9._]+', '-', PurePath(tokenizer).name).strip('-') or 'student'}"
    trust = ["--set", "student.trust_remote_code=true"] if source.settings.trust_remote_code else []
    return shlex.join(["cachepipe", "retokenize", store.location, "--tokenizer", tokenizer, "--out", out, *trust])


def check_vocabulary(
    source: ModelSource, tokenizer: Any, cached: dict[str, int], vocab_size: int, command: str = ""
) -> None:
    """Refuse a model whose token ids differ from the cache's, or whose lm_head is too small for them."""
    own = tokenizer.get_vocab()
    require_same_ids(cached, own, vocab_size=vocab_size, name=source.name, role=source.role, command=command)
    if (columns := lm_head_layer(source.meta_model).out_features) < vocab_size:
        raise InputError(
            f"{source.name} predicts {columns} tokens, and the cache has {vocab_size}. Resize its embeddings."
        )

"""The README.md of a finished cache, which says what the cache holds and what it reveals to whoever receives it."""

import logging

from cachepipe.cache.format.records import Counts, Identity, Plan, json_checksum
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.sharing import shared_plan
from cachepipe.errors import CachepipeError, first_line
from cachepipe.runtime.logs import printable, size_text

log = logging.getLogger(__name__)
README = "README.md"
_MARK = "<!-- written by cachepipe: "
_MOST_SOURCES = 20
_TARGETS = {
    "sample": "the teacher's likeliest tokens and draws from the rest, K = {top_k}, at temperature {temperature:g}",
    "bucket": "the teacher's {top_k} likeliest tokens and the mass of the rest, at temperature {temperature:g}",
    "exact": "the teacher's whole distribution, stored as its final hidden states",
    "none": "none (tokens only)",
}


def write_readme(ledger: Ledger) -> None:
    """Write a finished cache's README.md, unless the user has written or edited one.

    No record lists the file, so a cache is complete without it. A read-only cache is left as it is.
    """
    store = ledger.store
    try:
        store.require_writable_protocol()
        text = _marked(readme_text(shared_plan(ledger.plan), ledger.require_manifest().counts))
        if (present := store.read(README)) is None:
            store.create(README, text)
        elif present != text and present == _marked(present.decode(errors="replace").rpartition(_MARK)[0]):
            store.replace(README, text)  # ours, but of a cache that was in this folder before
    except (CachepipeError, OSError) as error:
        log.info("%s was not written: %s", store.url(README), first_line(error))


def readme_text(plan: Plan, counts: Counts) -> str:
    """Return the Markdown. Every name from a user stands on one line of an indented code block, so it stays text."""
    facts = (
        f"    {label:<15}{printable(' '.join(value.split()))}" for label, value in _facts(plan, counts).items() if value
    )
    lines = [
        "# A cachepipe cache",
        "",
        "This folder holds tokenized documents for training language models by distillation.",
        "Check it with `cachepipe inspect FOLDER`, and train from it with `cachepipe train --manifest FOLDER`.",
        "",
        "## What it holds",
        "",
        *facts,
        "",
        "## What it reveals",
        "",
        "Anyone who can read this folder can read the following.",
        "",
        *(f"- {sentence}" for sentence in _revealed(plan.identity)),
    ]
    return "\n".join(lines) + "\n\n"


def _facts(plan: Plan, counts: Counts) -> dict[str, str | None]:
    identity, teacher = plan.identity, plan.identity.teacher
    sources = [source.name for source in identity.sources]
    more = f", and {len(sources) - _MOST_SOURCES:,} more" if len(sources) > _MOST_SOURCES else ""
    return {
        "id": plan.id,
        "created": plan.provenance.get("created"),
        "teacher": teacher.name if teacher else None,
        "revision": teacher.revision if teacher else None,
        "dtype": teacher.dtype if teacher else None,
        "tokenizer": identity.tokenizer.name,
        "sources": ", ".join(sources[:_MOST_SOURCES]) + more,
        "made from": ", ".join(f"{parent.name} ({parent.fingerprint})" for parent in plan.parents),
        "targets": _TARGETS[identity.targets.kind].format(**dict(identity.targets)),
        "retokenized": "the targets were moved from another tokenizer's tokens" if identity.is_projected else None,
        "hidden states": ", ".join(identity.hidden),
        "documents": f"{counts.documents:,}, of which {counts.eval_documents:,} are held out",
        "tokens": f"{counts.tokens:,}, of which {counts.loss_tokens:,} are learned",
        "shards": size_text(counts.shard_bytes),
        "images": f"{counts.images:,}, in {size_text(counts.image_bytes)}" if counts.images else None,
    }


def _revealed(identity: Identity) -> list[str]:
    sentences = {
        "The whole text of every document, including prompts and held-out documents, with its row number and the name "
        "of the file or the folder that was its source.": True,
        "Every image, as its original file, with any metadata such as the place of a photo.": identity.has_images,
        "The context that only the teacher saw, including its system prompt. The shards hold it as tokens. "
        "`cachepipe select --drop-context` makes a cache without it.": identity.has_context,
        "The effect of context that only the teacher saw. The context itself was dropped, but the targets depend on it "
        "and can hint at it.": identity.context_dropped,
        "The probability with which a student sampled each token of its replies.": identity.has_policies,
        "The teacher's predictions for every learned token.": identity.targets.kind != "none",
        "The teacher's hidden states, and the weights of its `lm_head`.": identity.states(),
        "The weights of the teacher's input embeddings.": identity.hidden,
        "The tokenizer, with any chat template, and the settings by which rows became documents.": True,
        "The location at which the cache was written, which `manifest.json` records.": True,
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def _marked(text: str) -> bytes:
    """Append a comment with the text's checksum, which shows later that nobody has edited the file."""
    return f"{text}{_MARK}{json_checksum(text)} -->\n".encode()

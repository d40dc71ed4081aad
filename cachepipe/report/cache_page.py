"""Build the HTML page of a cache, for `inspect --html` and `serve`."""

import torch
from markupsafe import Markup
from tokenizers import Tokenizer

from cachepipe.cache.assets import read_tokenizer
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import Entry, UnitReader
from cachepipe.cache.sharing import without_folders
from cachepipe.core.documents import Document
from cachepipe.core.targets import SparseTargets
from cachepipe.errors import DamagedCacheError
from cachepipe.report.charts import histogram
from cachepipe.report.page import page, pictures, table, tag, tiles
from cachepipe.report.preview import preview
from cachepipe.results.inspection import InspectResult
from cachepipe.results.wording import cache_rows
from cachepipe.runtime.logs import size_text

SAMPLED_UNITS = 16
_CHARTED_DOCUMENTS = 256
_SPARSE_ROWS, _EXACT_ROWS = 2048, 8  # targets used per document; an exact one costs a pass over the lm_head
_SHOWN_DOCUMENTS, _SHOWN_TOKENS = 4, 400
_NAMES = ("location", "teacher", "tokenizer")  # the keys of a summary that may be local paths


def cache_page(summary: InspectResult, samples: list[Markup], *, refresh: bool = False) -> str:
    """Return the page: headline numbers, progress, problems, a table of details, and then `samples`.

    `summary` is what `inspect` reports, with `ok` set to None if nothing was checked. `samples` comes from
    `sample_sections`. With `refresh`, the page reloads itself. Local paths lose their folders.
    """
    problems = [_without_location(each, summary.location) for each in summary.problems]
    summary = summary.model_copy(update={key: without_folders(summary[key]) for key in _NAMES if summary[key]})
    health = {True: tag("span", "ok", class_="good"), False: tag("span", "damaged", class_="bad"), None: None}
    size = summary.bytes_per_token
    headline = {
        "health": health[summary.ok],
        "documents": f"{summary.documents:,}",
        "loss tokens": f"{summary.loss_tokens:,}",
        "size": size_text(summary.shard_bytes + summary.image_bytes),
        "bytes per token": size and f"{size:.1f}",
        "dropped": f"{sum(summary.dropped.values()):,}",
    }
    parts = [tiles(headline)]
    if not summary.complete:
        parts += [
            tag("h2", "Progress"),
            tag("progress", value=summary.units and summary.committed_units, max=summary.units),
        ]
    if problems:
        parts += [tag("h2", "Problems"), tag("ul", *(tag("li", each) for each in problems), class_="bad")]
    parts += [tag("h2", "What it is"), table(cache_rows(summary)), *samples]
    return page("cache", summary.location.rpartition("/")[2], parts, refresh=refresh)


def sample_sections(ledger: Ledger) -> list[Markup]:
    """Return charts and example documents from a sample of the cache, or a notice if those units are damaged.

    The sample is the first `SAMPLED_UNITS` committed units in production order. For data in files that order is
    shuffled, so they come from all over the source.
    """
    try:
        committed, reader = set(ledger.committed_units()), UnitReader(ledger)
        order = ledger.plan.production_order(ledger.units() or max(committed, default=-1) + 1)
        units = [unit for unit in order if unit in committed][:SAMPLED_UNITS]
        entries = [entry for unit in sorted(units) for entry in reader.entries(unit) or []]
        if not entries:
            return []
        tokenizer = read_tokenizer(ledger)
        documents = [entry.load(()) for entry in _spread(entries, _SHOWN_DOCUMENTS)]
        shown = [part for each in documents for part in _document_section(each, tokenizer)]
        charts = _charts(entries)
    except DamagedCacheError as error:
        problem = _without_location(str(error), ledger.store.location)
        return [tag("p", f"No samples can be shown: {problem}", class_="bad")]
    legend = "Underlined tokens are learned."
    if ledger.plan.identity.teacher:
        legend += " A darker shade means a more confident teacher. Hover to see its likeliest tokens."
    return [
        tag("h2", "Distributions"),
        tag("p", f"From {len(entries):,} documents in {len(units)} of the units.", class_="note"),
        tag("div", *charts, class_="grid"),
        tag("h2", "Documents"),
        tag("p", legend, class_="note"),
        *shown,
    ]


def _without_location(problem: str, location: str) -> str:
    """Shorten the paths in a message about a cache's files."""
    return problem.replace(location, without_folders(location))


def _spread(entries: list[Entry], count: int) -> list[Entry]:
    """Pick up to `count` evenly spaced entries."""
    stride = (len(entries) // count) | 1  # rounded up to an odd number, so at least 1
    return entries[::stride][:count]


def _charts(entries: list[Entry]) -> list[Markup]:
    """Draw histograms of document length and, where the targets give them, of the teacher's entropy and top mass."""
    entropies, top_masses = [], []
    for entry in _spread(entries, _CHARTED_DOCUMENTS):
        targets = entry.load(()).targets
        if isinstance(targets, SparseTargets):
            entropies.append(targets[:_SPARSE_ROWS].entropy())
            top_masses.append(1 - targets.log_tail_mass[:_SPARSE_ROWS].exp())
        elif targets is not None:
            rows = torch.linspace(0, len(targets) - 1, min(len(targets), _EXACT_ROWS)).long()
            entropies.append(torch.special.entr(targets[rows].dense()).sum(1))
    charts = [histogram("Tokens in a document", [entry.tokens for entry in entries])]
    if entropies:
        note = ", the tail as one outcome" if entries[0].shard.identity.targets.kind == "bucket" else ""
        charts.append(histogram(f"The teacher's entropy, in nats{note}", torch.cat(entropies).numpy()))
    if top_masses:
        charts.append(histogram("Probability mass of the top tokens", torch.cat(top_masses).numpy(), (0, 1)))
    return charts


def _document_section(document: Document, tokenizer: Tokenizer) -> list[Markup]:
    """Return a document's heading, images and text. A learned token is shaded by the teacher's highest probability."""
    shown = preview(document, tokenizer, limit=_SHOWN_TOKENS)
    spans = [
        tag(
            "span",
            token.text,
            class_="learned" if token.learned else "unlearned",
            style=f"--confidence:{token.guesses[0][1] if token.guesses else 0:.2f}" if token.learned else None,
            data_guesses="\n".join(f"{prob:4.0%}  {text!r}" for text, prob in token.guesses) or None,
        )
        for token in shown.tokens
    ]
    images = pictures([span.image.thumbnail() for span in document.images])
    return [
        tag("h3", f"{shown.source} · {shown.split}"),
        *images,
        tag("div", *spans, " …" if shown.cut else "", class_="text"),
    ]

"""Read the prompts that students answer, with the teacher's and the gold answers, from files or from caches."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, takewhile
from typing import Any, Self

import numpy as np
import xxhash

from cachepipe.cache.assets import cached_tokenizer
from cachepipe.cache.ledger import Ledger
from cachepipe.config.data import RenderSettings, SourceSettings
from cachepipe.config.recipe import Recipe
from cachepipe.core.documents import Tokenized
from cachepipe.core.lineage import short_name
from cachepipe.data import Chat, Corpus, Renderer, Row, Tokens, images_of, open_corpus
from cachepipe.data.reading.paths import Place, find
from cachepipe.data.rows import FAILED, UNFINISHED, is_filled, list_fields
from cachepipe.errors import InputError
from cachepipe.student.answers.replies import Reply, ReplyReader
from cachepipe.student.clusters import Clusters, clusters_of
from cachepipe.training.data.held_out import prompt_hashes
from cachepipe.training.data.sampler import ZippedCaches

log = logging.getLogger(__name__)
UNGUIDED_TOKENS, _FEWEST_TOKENS = 512, 32  # limits of a reply: without a teacher's to go by, and the lowest with one
_READ_ROWS = 256


@dataclass(frozen=True)
class Prompt:
    row: Row  # its content is a chat, or token ids where there are no messages
    source: str
    text: str  # the last message of a chat, or the decoded ids
    hashes: Sequence[int]  # of each prefix that ends where a reply starts
    teacher: Reply | None
    gold: Any = None
    teacher_view: Tokenized | None = None  # from a cache: the prompt with the teacher's context

    @property
    def chat(self) -> Chat | None:
        return self.row.content if isinstance(self.row.content, Chat) else None

    @property
    def gold_text(self) -> str | None:
        is_text = self.gold is None or isinstance(self.gold, str)
        return self.gold if is_text else json.dumps(self.gold, ensure_ascii=False, default=str)


@dataclass(frozen=True)
class PromptSet:
    items: Sequence[Prompt]
    sources: list[str]
    skipped: dict[str, int]
    other_split: int = 0  # rows that were passed over because of their `split`

    @property
    def has_images(self) -> bool:
        return any(images_of(each.row.content) for each in self.items)

    def clusters(self) -> Clusters:
        rows = np.array([xxhash.xxh3_64_intdigest(each.source.encode()) for each in self.items], np.uint64)
        return clusters_of(rows, [each.hashes for each in self.items])

    def fingerprint(self) -> str:
        """Hash the prompts and their answers, for a run's identity."""
        parts = [(each.hashes[-1:], each.teacher and each.teacher.answer, each.gold_text) for each in self.items]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    def reply_limit(self) -> int:
        """Return the default of `max_new_tokens`: twice the teacher's longest reply, or its limit if that was cut."""
        replies = [each.teacher for each in self.items if each.teacher]
        limits = [len(each.token_ids) * (2 if each.is_finished else 1) for each in replies]
        return max(_FEWEST_TOKENS if len(replies) == len(self.items) else UNGUIDED_TOKENS, *limits, 0)

    def rendered(self, models: Sequence[tuple[Renderer, int | None]]) -> tuple[Self, list[list[Tokenized]]]:
        """Render the prompts for models, each given by its renderer and its number of positions.

        Returns the prompts that all of the models can answer, and each model's tokens for those.
        """
        kept, rows, skipped = [], [], Counter(self.skipped)
        for prompt in self.items:
            outcomes = [_model_input(prompt, *model) for model in models]
            if reason := next((each for each in outcomes if isinstance(each, str)), None):
                skipped[reason] += 1
            else:
                kept.append(prompt)
                rows.append([each for each in outcomes if not isinstance(each, str)])
        _require_prompts(kept, self.sources, skipped)
        if skipped:
            log.warning("Some rows are not answered: %s.", _listed(skipped))
        return replace(self, items=kept, skipped=dict(skipped)), [list(each) for each in zip(*rows, strict=True)]


def _model_input(prompt: Prompt, renderer: Renderer, positions: int | None) -> Tokenized | str:
    """Return what a model reads of a prompt, or the reason that it cannot answer."""
    if isinstance(rendered := renderer.prompt(prompt.row), str):
        return rendered
    return rendered.for_teacher if len(rendered.for_teacher.input_ids) < (positions or math.inf) else "prompt_too_long"


def prompts_from_data(recipe: Recipe, reader: ReplyReader, split: str, most: int | None) -> PromptSet:
    """Read the first `most` prompts of `answers.data`. `split` applies only to the rows that have such a field."""
    gold_field, sources = recipe.answers.gold_field, [SourceSettings(path=path) for path in recipe.answers.data]
    settings = recipe.data.model_copy(update={"sources": sources, "max_rows": None})
    corpus = open_corpus(settings, recipe.storage, keeps_others=True)
    skipped = Counter[str]()
    found = (_prompt_of_row(row, reader, gold_field) if _is_in_split(row, split) else "split" for row in _rows(corpus))
    items = list(islice(_counting_skips(found, skipped), most))
    other_split = skipped.pop("split", 0)
    corpus.remove_copies()
    names = [short_name(each.name, each.fingerprint) for each in corpus.sources]
    _require_prompts(items, names, skipped)
    if gold_field and all(each.gold is None for each in items):
        fields = list_fields(items[0].row.fields)
        raise InputError(f"No prompt has the gold field {gold_field!r}; fields found: {fields}. Correct --gold-field.")
    if missing := sum(each.gold is None for each in items) if gold_field else 0:
        log.warning("%d of %d prompts have no %r, and do not count for accuracy.", missing, len(items), gold_field)
    if gold_field and all(_reply_is_gold(each, gold_field) for each in items):
        items = [replace(each, teacher=None) for each in items]
    return PromptSet(items, names, dict(skipped), other_split)


def _rows(corpus: Corpus) -> Iterator[Row]:
    for rows in takewhile(bool, (corpus.read(start, start + _READ_ROWS) for start in count(0, _READ_ROWS))):
        yield from rows


def field_of(row: Row, path: str) -> Any:
    """Return the value at a field or path of a row, or None if it is missing, null, NaN or blank."""
    value = (place := find(Place(dict(row.others)), path)) and place.value
    return value if isinstance(value, dict | list) or is_filled(value) else None


def _is_in_split(row: Row, split: str) -> bool:
    own = (isinstance(row.content, Chat | Tokens) and row.content.split) or field_of(row, "split")
    return own is None or split == "all" or str(own).strip().lower().startswith("train") == (split == "train")


def _reply_is_gold(prompt: Prompt, gold_field: str) -> bool:
    """Return whether the gold field was read as the row's reply, as `answer` is, so that no teacher wrote the reply."""
    row = prompt.row
    is_separate = "origin" in row.fields or gold_field.lower().startswith(tuple(map(str.lower, row.unread)))
    return not prompt.teacher or (prompt.teacher.answer == prompt.gold_text and not is_separate)


def _prompt_of_row(row: Row, reader: ReplyReader, gold_field: str | None) -> Prompt | str:
    """Read a row's prompt, or return the reason that it has none."""
    content, gold = row.content, field_of(row, gold_field) if gold_field else None
    tokens = content if isinstance(content, Tokens) else None
    if not isinstance(chat := (tokens and tokens.original) or content, Chat):
        if not (tokens and tokens.images) and isinstance(reason := reader.renderer.prompt(row), str):
            return reason
        assert tokens
        document = Tokenized(tokens.input_ids, tokens.loss_mask, "eval", row.location, images=tokens.images)
        prompt = _prompt_of_ids(document, reader)
        return prompt if isinstance(prompt, str) else replace(prompt, row=row, gold=gold)
    if not (asked := chat.without_last_reply().messages):
        return "no_prompt"
    said, teacher = chat.messages[len(asked) :], None
    is_finished = not (tokens and tokens.unfinished) and chat.rejected != UNFINISHED
    if any(not each.blank for each in said) and chat.rejected != FAILED:
        teacher = reader.of_messages(said, is_finished=is_finished)
    elif tokens and tokens.decoded is not None:  # a sampled reply that does not follow the template
        teacher = reader.of_text(tokens.decoded, is_finished=is_finished)
    ends = [end for end, each in enumerate(asked) if each.role == "assistant"] + [len(asked)]
    turns = [(each.role, each.content, each.tool_calls) for each in asked]
    hashes = [xxhash.xxh3_64_intdigest(ascii((chat.tools, turns[:end])).encode()) for end in ends]
    return Prompt(replace(row, content=chat), row.location, asked[-1].shown, hashes, teacher, gold)


def prompts_from_caches(ledgers: Sequence[Ledger], tokenizer: Any, split: str, most: int | None) -> PromptSet:
    """Read the prompt before the last reply of each document. Each cache gives an equal share of `most`."""
    items, skipped = list[Prompt](), Counter[str]()
    for number, ledger in enumerate(ledgers):
        own = cached_tokenizer(ledger) if ledger.plan.identity.template else tokenizer
        reader = ReplyReader(own, Renderer(own, RenderSettings()))
        held_out = {"eval": True, "train": False, "all": None}[split]
        examples = ZippedCaches.of(ledger, by_ranges=split == "eval").in_production_order(held_out=held_out)
        found = (_prompt_of_ids(example.entries[0].tokenized(), reader) for example in examples)
        share = None if most is None else (most - len(items)) // (len(ledgers) - number)
        items += islice(_counting_skips(found, skipped), share)
    sources = (short_name(each.name, each.fingerprint) for ledger in ledgers for each in ledger.plan.identity.sources)
    names = list(dict.fromkeys(sources))
    _require_prompts(items, names or ["the cache"], skipped)
    return PromptSet(items, names, dict(skipped))


def _prompt_of_ids(document: Tokenized, reader: ReplyReader) -> Prompt | str:
    """Split a document before its last span of loss tokens. The span is the teacher's reply."""
    tokens, view = Tokens(document.input_ids, document.loss_mask, images=document.images), document.teacher_view
    if len(prompt_ids := tokens.prompt_ids()) < 2:  # plain text
        return "no_prompt"
    row, teacher = Row(document.source, 0, (), tokens), None
    if len(reply_ids := document.input_ids[len(prompt_ids) :][document.loss_mask[len(prompt_ids) :]]):
        teacher = reader.stored(row, prompt_ids, reply_ids)
    text, hashes = document.first(len(prompt_ids)).shown(reader.tokenizer.decode), prompt_hashes(document)
    hashes = hashes or [xxhash.xxh3_64_intdigest(document.keyed_ids[: len(prompt_ids)].tobytes())]
    # The teacher's view has the same loss tokens, in the same order.
    view = view and view.first(int(np.flatnonzero(view.loss_mask)[-len(reply_ids)]))
    return Prompt(row, document.source, text, hashes, teacher, teacher_view=view)


def _counting_skips(found: Iterable[Prompt | str], skipped: Counter[str]) -> Iterator[Prompt]:
    for each in found:
        if isinstance(each, str):
            skipped[each] += 1
        else:
            yield each


def _require_prompts(items: Sequence[Prompt], sources: Sequence[str], skipped: Mapping[str, int]) -> None:
    if items:
        return
    problem = f"There is no prompt to answer in {', '.join(sources)}"
    if skipped:
        raise InputError(f"{problem} ({_listed(skipped)}).", "Give prompts that fit the model, with any images.")
    raise InputError(
        f"{problem}, since the split is empty.",
        "Hold some prompts out, change the rows' `split`, or give `eval` --split all.",
    )


def _listed(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {number:,}" for reason, number in skipped.items())

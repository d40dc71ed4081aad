"""Turn a step's examples into the micro-batches of one rank. This is where documents are decoded."""

import heapq
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, zip_longest
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from cachepipe.cache.format.states import StoredStates, StoredTargets
from cachepipe.cache.reader import Entry, Packed, load_packed, read_documents, read_tokens
from cachepipe.core.documents import Policy, Tokenized
from cachepipe.core.images import Spans, keyed_ids
from cachepipe.core.prefixes import Ids, PrefixTree
from cachepipe.core.targets import Targets
from cachepipe.data import fitted
from cachepipe.models.processor import Processor
from cachepipe.runtime.background import map_ahead
from cachepipe.training.data.held_out import EvaluatedPrompts
from cachepipe.training.data.sampler import Example

log = logging.getLogger(__name__)
Grouping = Callable[[Sequence[int]], list[list[int]]]  # lengths -> the indices in each micro-batch
PrefixGrouping = Callable[[Sequence[Ids], Sequence[int]], list[list[int]]]  # the same for tokens and loss tokens
ImageGrouping = Callable[[Sequence[Tokenized]], list[list[int]]]  # the same for documents with images


@dataclass(frozen=True)
class TeacherOutputs:
    """What one cache holds for N loss tokens. States are still encoded, and are decoded on the device."""

    cache: int  # its number within the run
    targets: Targets | StoredTargets | None
    hidden: dict[str, StoredStates]  # layer -> [N, H] at the group's positions, or [T, H] with `reads_all_states`


@dataclass(frozen=True)
class LossGroup:
    """The N loss tokens of the documents in a micro-batch that share the same teachers."""

    positions: Tensor  # [N]: the position in the micro-batch whose state predicts each loss token
    labels: Tensor  # [N]
    teachers: list[TeacherOutputs]
    on_policy: bool = False  # whether the trained model wrote these tokens
    policy: Policy | None = None  # if one student sampled them all


@dataclass(frozen=True)
class MicroBatch:
    """The documents of one forward pass, on the CPU."""

    input_ids: list[Tensor]
    groups: list[LossGroup]
    sources: list[str]  # each document's `Document.source`, for messages
    teacher_views: list[Tokenized | None] = field(default_factory=list)  # each document's, if the collator reads them
    numbers: list[int] = field(default_factory=list)  # each document's `Example.number`
    shared: list[int] = field(default_factory=list)  # the lengths of the prefixes that are not computed again
    images: list[Spans] = field(default_factory=list)  # with their pixels. Either every document has some, or none.

    @property
    def loss_tokens(self) -> int:
        return sum(len(group.labels) for group in self.groups)

    def documents_of(self, group: LossGroup) -> Tensor:
        """Return the index [N] of the document that each of the group's loss tokens belongs to."""
        ends = torch.tensor([len(ids) for ids in self.input_ids]).cumsum(0)
        return torch.bucketize(group.positions, ends, right=True)

    @classmethod
    def filler(cls) -> "MicroBatch":
        """Make a batch without loss tokens, for a rank that has less to do but must join the others' collectives."""
        nothing = torch.zeros(0, dtype=torch.int64)
        return cls([torch.zeros(2, dtype=torch.int64)], [LossGroup(nothing, nothing, [])], [])


@dataclass(frozen=True)
class Collator:
    """Divides examples among the ranks by the tokens to compute, and decodes this rank's share into micro-batches.

    Every rank computes the whole division, so all get the same number of micro-batches without communicating.
    """

    grouping: Grouping
    rank: int
    world_size: int
    skip_first: int = 0
    hidden_layers: Sequence[Collection[str]] = ()  # for each cache, the stored layers to read
    device: torch.device | None = None  # for a GPU, states are read into pinned memory
    skipped: Collection[str] = ()  # the names of documents to leave out
    met: set[str] = field(default_factory=set)  # the skipped documents that have come up
    reads_teacher_views: bool = False
    reads_all_states: bool = False  # read the states at every position, and not only before a loss token
    evaluated: EvaluatedPrompts = field(
        default_factory=EvaluatedPrompts
    )  # documents with these prompts are not learned
    prefix_grouping: PrefixGrouping | None = None  # replaces `grouping` if the model shares prefixes
    processor: Processor | None = None  # this and the next are needed for documents with images
    image_grouping: ImageGrouping | None = None
    shares_images: bool = False  # whether those documents share prefixes too

    def __call__(self, examples: Sequence[Example]) -> list[MicroBatch]:
        if self.skipped:
            examples = self._without_skipped(examples)
        groupings = self._divide_by_kind(examples) if self.processor else self._divide(examples)
        groups = [[examples[index] for index in indices] for indices in groupings[self.rank]]
        is_remote = any(entry.shard.is_remote for group in groups for entry in group[0].entries)
        own = list(map_ahead(self._pack, groups, 4 if is_remote else 1))
        return own + [MicroBatch.filler()] * (max(map(len, groupings)) - len(own))

    def _divide_by_kind(self, examples: Sequence[Example]) -> list[list[list[int]]]:
        """As `_divide`, with the documents that have images in micro-batches of their own. No image is read here."""
        assert self.processor and self.image_grouping
        entries = [example.entries[0] for example in examples]
        by_index = dict(enumerate(read_documents(entries, whole_columns=self.world_size > 1) if entries else ()))
        texts = [index for index, each in by_index.items() if not each.images]
        shown = {index: fitted(each, self.processor) for index, each in by_index.items() if each.images}
        indices, documents = list(shown), list(shown.values())
        shares = self._shares([each.keyed_ids for each in documents]) if documents else [[]] * self.world_size
        of_images = [_grouped(self.image_grouping, share, documents) for share in shares]
        # The ranks with the most work on images get the least text.
        of_texts = self._divide([examples[index] for index in texts])[::-1]
        return [
            [[indices[at] for at in group] for group in first] + [[texts[at] for at in group] for group in second]
            for first, second in zip(of_images, of_texts, strict=True)
        ]

    def _shares(self, documents: Sequence[Ids]) -> list[list[int]]:
        """Divide documents among the ranks, by their tokens."""
        shares = _by_length(list(map(len, documents)), self.world_size)
        if self.prefix_grouping and self.world_size > 1 and any((tree := PrefixTree.of(documents)).shared):
            # Keeping prefixes together computes fewer tokens, but a few long documents may balance better by length.
            return min(shares, tree.divide(self.world_size), key=partial(_most_computed, documents))
        return shares

    def _divide(self, examples: Sequence[Example]) -> list[list[list[int]]]:
        """Return each rank's micro-batches, as indices of the examples."""
        lengths = [example.tokens for example in examples]
        if not self.prefix_grouping or not examples:
            return [_grouped(self.grouping, share, lengths) for share in _by_length(lengths, self.world_size)]
        documents = read_tokens([example.entries[0] for example in examples], whole_columns=self.world_size > 1)
        loss_tokens = [example.entries[0].loss_tokens for example in examples]
        return [_grouped(self.prefix_grouping, share, documents, loss_tokens) for share in self._shares(documents)]

    def _without_skipped(self, examples: Sequence[Example]) -> list[Example]:
        for example in examples:
            if example.source in self.skipped:
                self.met.add(example.source)
                log.info("Skipping %s, as train.skip_documents asks.", example.source)
        return [example for example in examples if example.source not in self.skipped]

    def _pack(self, examples: list[Example]) -> MicroBatch:
        input_ids: list[Tensor] = []
        groups, sources, views, numbers, images, start = [], [], [], [], list[Spans](), 0
        kind = attrgetter("caches", "on_policy")
        for (caches, on_policy), run in groupby(sorted(examples, key=kind), key=kind):
            members = list(run)
            by_cache = {
                cache: self._load(cache, entries)
                for cache, entries in zip(caches, zip(*(each.entries for each in members), strict=True), strict=True)
            }
            packed = by_cache[caches[0]]  # they all have the same tokens, apart from those of images
            lengths = [example.tokens for example in members]
            kept = self._learned_rows(packed, lengths)
            teachers = [_teacher_outputs(cache, each, kept, self.reads_all_states) for cache, each in by_cache.items()]
            if (policy := packed.policy) and kept is not None:
                policy = policy._replace(logprobs=policy.logprobs[kept.numpy()])
            if any(packed.images):
                packed, lengths = self._with_pixels(packed, lengths)
                images += packed.images
            positions = _predicting_positions(packed, kept)
            groups.append(LossGroup(start + positions, packed.input_ids[positions + 1], teachers, on_policy, policy))
            input_ids += packed.input_ids.split(lengths)
            sources += packed.sources
            views += [each.entries[0].teacher_view() for each in members if self.reads_teacher_views]
            numbers += [each.number for each in members]
            start += len(packed.input_ids)
        shared = []
        if self.shares_images if images else self.prefix_grouping:
            keyed = (keyed_ids(ids.numpy(), spans or ()) for ids, spans in zip_longest(input_ids, images))
            shared = PrefixTree.of(list(keyed)).shared
        return MicroBatch(input_ids, groups, sources, views, numbers, shared, images)

    def _with_pixels(self, packed: Packed, lengths: list[int]) -> tuple[Packed, list[int]]:
        """Give the documents this model's own tokens and pixels for each image. Their loss tokens stay the same."""
        assert self.processor
        own = self.processor.with_pixels(packed.documents(lengths))
        input_ids = torch.from_numpy(np.concatenate([each.input_ids for each in own]))
        loss_mask = torch.from_numpy(np.concatenate([each.loss_mask for each in own]))
        packed = replace(packed, input_ids=input_ids, loss_mask=loss_mask, images=[each.images for each in own])
        return packed, [len(each.input_ids) for each in own]

    def _learned_rows(self, packed: Packed, lengths: list[int]) -> Tensor | None:
        """Return the indices of the loss tokens that may be learned, or None if all may."""
        firsts = [self.skip_first] * len(lengths)  # the first position of each document that may be learned
        for index, document in enumerate(packed.documents(lengths)) if self.evaluated else ():
            if self.evaluated.has(document):
                firsts[index] = lengths[index]
                self.evaluated.met.add(document.source)
        if not any(firsts):
            return None
        offsets = torch.cat([torch.arange(-first, n - first) for first, n in zip(firsts, lengths, strict=True)])
        return (offsets[packed.loss_mask] >= 0).nonzero()[:, 0]

    def _load(self, cache: int, entries: Sequence[Entry]) -> Packed:
        on_gpu = self.device is not None and self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else nullcontext():  # a new thread would start on GPU 0
            return load_packed(entries, self.hidden_layers[cache] if self.hidden_layers else (), pin=on_gpu)


def _by_length(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide documents among ranks: the longest first, each to the rank that has the fewest tokens."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]  # a heap
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        load, lightest = loads[0]
        shares[lightest].append(index)
        heapq.heapreplace(loads, (load + lengths[index], lightest))
    return shares


def _most_computed(documents: Sequence[Ids], shares: list[list[int]]) -> int:
    return max(PrefixTree.of([documents[index] for index in share]).computed_tokens for share in shares)


def _grouped(grouping: Callable[..., list[list[int]]], share: list[int], *columns: Sequence[object]) -> list[list[int]]:
    """Group a rank's share. `columns` are the arguments of `grouping`, for all of the step's documents."""
    groups = grouping(*([column[index] for index in share] for column in columns))
    return [[share[index] for index in group] for group in groups]


def _predicting_positions(packed: Packed, kept: Tensor | None) -> Tensor:
    """Return the position before each loss token, or before those that `kept` lists."""
    positions = torch.from_numpy(packed.loss_mask.numpy().nonzero()[0] - 1)
    return positions if kept is None else positions[kept]


def _teacher_outputs(cache: int, packed: Packed, kept: Tensor | None, all_states: bool) -> TeacherOutputs:
    """Take the rows of the targets that `kept` lists, or all, and the states that predict those tokens."""
    targets = packed.targets if packed.targets is None or kept is None else packed.targets[kept]
    positions = None if all_states or not packed.hidden else _predicting_positions(packed, kept)
    hidden = {layer: states if positions is None else states[positions] for layer, states in packed.hidden.items()}
    return TeacherOutputs(cache, targets, hidden)


def out_of_memory_message(batch: MicroBatch) -> str:
    """Say which settings to change when this micro-batch does not fit."""
    lengths = [len(ids) for ids in batch.input_ids]
    advice = "Lower --micro-batch-tokens" if len(lengths) > 1 else "It cannot be split: cache with a lower --max-length"
    return (
        f"Out of memory on a micro-batch of {len(lengths)} documents and {sum(lengths)} tokens (the longest has "
        f'{max(lengths)}). {advice}, or set train.gradient_checkpointing = true or train.parallel = "fsdp". '
        "--micro-batch-tokens and those two may change when you resume."
    )


def default_micro_batch_tokens(device: torch.device) -> int:
    """Return the size of a micro-batch for when neither the user nor `planning/defaults.py` has chosen one."""
    return 8192 if device.type == "cuda" else 1024

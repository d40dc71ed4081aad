"""Turn a teacher's hidden states into the targets that a cache stores, on the device that holds the states."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice, repeat

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from cachepipe.cache.format.records import Identity, TargetsRecord
from cachepipe.cache.format.states import narrowed
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.grammar import TokenMask, apply_masks_
from cachepipe.core.sparsify import SparseRows, sparsify
from cachepipe.core.targets import ExactTargets, LMHead, SparseTargets, cat_sparse
from cachepipe.core.tensors import at_least_fp32, block_rows, chunk_rows, logits_buffer, move, seeded_uniforms
from cachepipe.errors import InputError
from cachepipe.kernels import guard
from cachepipe.producers.teacher.base import ScoredBatch

_KERNEL_ENTRIES = 2**19  # rows x K in one launch. The work after the kernel takes about 1.3 kB for each.


def predicting_positions(documents: Sequence[Tokenized]) -> Tensor:
    """Return the positions [N] whose states predict the loss tokens, in the teacher's concatenated tokens."""
    loss_mask = np.concatenate([document.for_teacher.loss_mask for document in documents])
    return torch.from_numpy(np.flatnonzero(loss_mask) - 1)


def first_predicting_position(document: Tokenized) -> int:
    """Return the position in the teacher's tokens whose state predicts the first loss token."""
    return int(document.for_teacher.loss_mask.argmax()) - 1


@torch.no_grad()
def build_targets(
    documents: Sequence[Tokenized], final: Tensor, layers: dict[str, Tensor], lm_head: LMHead, identity: Identity
) -> ScoredBatch:
    """Make the documents' targets, and start copying them to the host. The host does not wait for the device.

    `final` [N, H] is the lm_head's input at the `predicting_positions`. `layers` maps each layer that the cache stores
    to [tokens, H], with the tokens of all documents concatenated.
    """
    lengths = [len(document.for_teacher.input_ids) for document in documents]
    positions, record = move(predicting_positions(documents), final.device), identity.targets
    finite = torch.ones(sum(lengths), dtype=torch.bool, device=final.device)
    stored = {layer: narrowed(layers[layer], codec) for layer, codec in identity.hidden.items()}
    for values in stored.values():
        finite &= values.isfinite().all(1).to(finite.device)

    refuse_exact_with_grammars(documents, record)
    targets: ExactTargets | SparseTargets
    if record.kind == "exact":
        final = narrowed(final, identity.states()["targets"])
        finite[positions] &= final.isfinite().all(1)
        targets, size = ExactTargets(_to_host(final), lm_head, record.temperature, record.vocab_size), final.nbytes
    else:
        offsets = torch.from_numpy(np.concatenate([_draw_offsets(each, identity.seed) for each in documents]))
        labels = torch.from_numpy(np.concatenate([each.input_ids[each.loss_mask] for each in documents]))
        masks = chain.from_iterable(map(token_masks, documents)) if any(each.grammar for each in documents) else None
        sparse = sparse_targets(final, offsets, labels, lm_head, record, masks)
        finite[positions] &= sparse.finite().to(finite.device)
        targets, size = sparse.map(_to_host), 3 * sparse.ids.nbytes
    hidden, finite = {layer: _to_host(values) for layer, values in stored.items()}, _to_host(finite)
    devices = {lm_head.weight.device, final.device, *(values.device for values in stored.values())}
    copied = [torch.cuda.current_stream(device).record_event() for device in devices if device.type == "cuda"]

    size += sum(values.nbytes for values in hidden.values())
    return ScoredBatch(_split(documents, targets, hidden), size, list(finite.split(lengths)), copied)


def refuse_exact_with_grammars(documents: Sequence[Tokenized], record: TargetsRecord) -> None:
    if record.kind == "exact" and (source := next((each.source for each in documents if each.grammar), None)):
        raise InputError(
            f"{source} was sampled with --choices or --json-schema, and exact targets cannot leave out the tokens that "
            "were ruled out.",
            "Leave out --exact or, in rounds, set rounds.sparse = true.",
        )


def token_masks(document: Tokenized) -> Iterator[TokenMask]:
    """For each loss token, yield the tokens that were allowed in its place."""
    reply = document.input_ids[document.loss_mask]
    return document.grammar.masks(reply) if document.grammar else repeat(None, len(reply))


def _draw_offsets(document: Tokenized, seed: int) -> NDArray[np.float64]:
    """Return the tail sample's offset in [0, 1) for each loss token.

    It depends only on the seed, the document's content and the position, so batches and workers do not affect it.
    """
    content = xxhash.xxh3_64_intdigest(document.keyed_ids.astype("<u4").tobytes())
    return seeded_uniforms([seed, content], len(document.input_ids)).numpy()[document.loss_mask]


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)  # from a GPU, into pinned memory


def _split(
    documents: Sequence[Tokenized], targets: ExactTargets | SparseTargets, hidden: dict[str, Tensor]
) -> list[Document]:
    """Give each document views of its own targets and states. This reads none of their values."""
    lengths = [len(document.input_ids) for document in documents]
    counts = [int(np.count_nonzero(document.loss_mask)) for document in documents]
    names = SparseRows._fields if isinstance(targets, SparseTargets) else ("states",)
    rows = {name: tensor.split(counts) for name in names if (tensor := getattr(targets, name)) is not None}
    layers = {layer: values.split(lengths) for layer, values in hidden.items()}
    return [
        Document.of(
            document,
            replace(targets, **{name: views[index] for name, views in rows.items()}),
            {layer: views[index] for layer, views in layers.items()},
        )
        for index, document in enumerate(documents)
    ]


def sparse_targets(
    final: Tensor,
    offsets: Tensor,
    labels: Tensor,
    lm_head: LMHead,
    record: TargetsRecord,
    masks: Iterator[TokenMask] | None = None,
) -> SparseTargets:
    """Make the targets of states `final` [N, H]. `offsets` [N] are uniform in [0, 1), and `labels` [N] the tokens.

    With `masks`, each row is renormalised over the tokens that its mask allows. That takes the torch path.
    """
    assert record.top_k
    weight = lm_head.weight
    reduce_: Callable[[Tensor, Tensor, Tensor, LMHead, TargetsRecord], SparseTargets]
    reduce_, block_size = partial(reduce_in_torch_, masks=masks), block_rows(len(weight), weight.device)
    if masks is None and weight.is_cuda and kernel_works(weight.device, weight.dtype):
        reduce_, block_size = reduce_in_triton_, _KERNEL_ENTRIES // record.top_k
    chunks = max(1, -(-len(final) // chunk_rows(len(weight), weight.dtype, weight.device)))
    buffer, parts = logits_buffer(-(-len(final) // chunks), len(weight), weight), []
    on_device = final.to(weight), move(offsets, weight.device), move(labels, weight.device)
    for hidden, *by_row in zip(*(tensor.tensor_split(chunks) for tensor in on_device), strict=True):
        raw_logits = torch.mm(hidden, weight.T, out=buffer[: len(hidden)])
        for block in zip(*(each.split(block_size) for each in (raw_logits, *by_row)), strict=True):
            parts.append(reduce_(block[0], block[1], block[2], lm_head, record))
    return cat_sparse(parts)


def reduce_in_torch_(
    raw_logits: Tensor,
    offsets: Tensor,
    labels: Tensor,
    lm_head: LMHead,
    record: TargetsRecord,
    masks: Iterator[TokenMask] | None = None,
) -> SparseTargets:
    """Reduce `raw_logits` [N, V], which may be overwritten. This takes the next N of any `masks`."""
    assert record.top_k and record.kind in ("sample", "bucket")
    logits = lm_head.to_logits_(at_least_fp32(raw_logits))
    if masks is not None:
        apply_masks_(logits, list(islice(masks, len(logits))))
    return SparseTargets.from_logits_(
        logits, offsets, labels, top_k=record.top_k, tail=record.kind, temperature=record.temperature
    )


def reduce_in_triton_(
    raw_logits: Tensor, offsets: Tensor, labels: Tensor, lm_head: LMHead, record: TargetsRecord
) -> SparseTargets:
    """As `reduce_in_torch_`, for rows of a `logits_buffer`."""
    from cachepipe.kernels.logits import Logits
    from cachepipe.kernels.sparsify import TritonDistribution

    assert record.top_k and record.kind in ("sample", "bucket")
    distribution = TritonDistribution(Logits.of(raw_logits, lm_head, record.temperature), labels, record.top_k)
    rows = sparsify(distribution, offsets, top_k=record.top_k, tail=record.kind)
    return SparseTargets(
        **rows._asdict(), tail=record.kind, temperature=record.temperature, vocab_size=raw_logits.shape[1]
    )


@cache
def kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Triton is installed, builds the kernels for the device, and gives the torch path's targets there.

    The logits are peaked, so that no draw lies within rounding of the border between two tokens.
    """
    generator, rows, vocab_size = torch.Generator().manual_seed(0), 3, 5003
    raw_logits, bias = (3 * torch.randn(shape, generator=generator) for shape in ((rows, vocab_size), (vocab_size,)))
    by_row = torch.rand(rows, generator=generator), torch.randint(vocab_size, (rows,), generator=generator)
    offsets, labels = (each.to(device) for each in by_row)
    lm_head = LMHead(bias.to(device, dtype), bias.to(device, dtype), 0.8, 30.0)
    record = TargetsRecord(kind="sample", top_k=16, codec="sparse/2", vocab_size=vocab_size, temperature=1.2)

    def check() -> None:
        results = []
        for reduce_ in (reduce_in_triton_, reduce_in_torch_):
            buffer = logits_buffer(rows, vocab_size, lm_head.weight).copy_(raw_logits)
            targets = reduce_(buffer, offsets, labels, lm_head, record)
            results.append([targets.dense(), targets.entropy(), targets.label_logprobs])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)

    return guard.passes(check, device, fallback="Targets are made without their Triton kernels")

"""The parts of `CacheTrainer`: its padded batches, and the fused loss inside a model that `Trainer` has wrapped."""

import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cachepipe.config.training import LossSettings
from cachepipe.core.documents import Document, Tokenized
from cachepipe.core.targets import ExactTargets, LMHead, Targets
from cachepipe.errors import InputError
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import fused_loss
from cachepipe.models.head import scale_and_softcap
from cachepipe.student.loss_spec import distillation_term
from cachepipe.training.data.held_out import SAMPLED_DOCUMENTS, EvaluatedPrompts

IGNORED = -100  # the label of a token that is not learned


class LMHeadLoss:
    """Runs a model with the fused loss in the place of its lm_head's `forward`.

    The loss is then made inside the model's own forward pass, where a wrapper such as DDP or FSDP has the weights
    ready and expects them to be used.
    """

    def __init__(self, settings: LossSettings) -> None:
        self._settings = settings
        self._scale_and_softcap: tuple[float, float | None] | None = None
        self._teacher_heads: dict[str | None, LMHead] = {}
        self._batch: tuple[nn.Linear, Mapping[str, Any], bool] | None = None
        self._losses: Tensor | None = None
        self._replacement = torch.compiler.disable(self._forward)

    def __call__(self, model: nn.Module, layer: nn.Linear, inputs: Mapping[str, Any], *, by_document: bool) -> Tensor:
        """Return the summed loss [1], or that of each document [B]. Padding on the right needs no attention mask."""
        self._scale_and_softcap = self._scale_and_softcap or _probe(model, layer, inputs["input_ids"][:1, :8])
        self._batch = layer, inputs, by_document
        with _replaced_forward(layer, self._replacement):
            stand_in: Tensor = model(input_ids=inputs["input_ids"], use_cache=False).logits
        losses, self._losses, self._batch = self._losses, None, None
        assert losses is not None
        return losses + 0 * stand_in.sum().to(losses.device)  # wrappers wait for a gradient of the model's output

    def _forward(self, states: Tensor) -> Tensor:
        """Make the loss from `states` [B, T, H], and return zeros that depend on it in the place of logits."""
        assert self._batch and self._scale_and_softcap
        layer, inputs, by_document = self._batch
        labels = inputs["labels"][:, 1:].to(layer.weight.device)
        is_learned = labels != IGNORED
        hidden, labels = states.to(labels.device)[:, :-1][is_learned], labels[is_learned]
        lm_head, targets = LMHead(layer.weight, layer.bias, *self._scale_and_softcap), self._targets(inputs, labels)
        ends = is_learned.sum(1).cumsum(0).tolist() if by_document else [len(labels)]
        parts = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        terms = [self._terms(None if targets is None else targets[rows], labels[rows]) for rows in parts]
        self._losses = torch.stack(
            [fused_loss(hidden[rows], lm_head, each)[0] for rows, each in zip(parts, terms, strict=True)]
        )
        return (0 * self._losses.sum()).to(states.dtype).expand(1, 1, layer.out_features).clone()

    def _targets(self, inputs: Mapping[str, Any], labels: Tensor) -> Targets | None:
        targets: Targets | None = inputs["targets"]
        temperature = self._settings.temperature
        if isinstance(targets, ExactTargets):  # a loader's workers send a new lm_head with each batch
            lm_head = targets.lm_head
            lm_head = self._teacher_heads.setdefault(lm_head.checksum, lm_head) if lm_head.checksum else lm_head
            targets = replace(targets, lm_head=lm_head, temperature=temperature or targets.temperature)
        if targets is not None and temperature not in (None, targets.temperature):
            raise InputError(f"Sparse targets hold only at their own temperature, {targets.temperature:g}.")
        return None if targets is None else targets.to(labels.device)

    def _terms(self, targets: Targets | None, labels: Tensor) -> list[Term]:
        settings = self._settings
        ce_weight = 1.0 if targets is None else settings.ce_weight or 0.0
        terms = [Term(labels, ce_weight)] if ce_weight else []
        if targets is not None and ce_weight < 1:
            terms.append(
                distillation_term(targets, settings, settings.divergence, (1 - ce_weight) * targets.temperature**2)
            )
        return terms


@torch.no_grad()
def _probe(model: nn.Module, layer: nn.Linear, input_ids: Tensor) -> tuple[float, float | None]:
    """Find the scale and the soft cap of the model's logits. Refuses a model that does anything else to them."""
    was_training, raw = model.training, list[Tensor]()
    model.eval()
    with torch.compiler.set_stance("force_eager"):
        with layer.register_forward_hook(lambda _, __, output: raw.append(output.float().clone())):
            logits = model(input_ids=input_ids, use_cache=False).logits.float()
        found = scale_and_softcap(layer, lambda: model(input_ids=input_ids, use_cache=False).logits) if raw else None
    model.train(was_training)
    rebuilt = found and LMHead(layer.weight, None, *found).to_logits_(raw[0])[..., : logits.shape[-1]]
    if not found or rebuilt is None or (rebuilt - logits).norm() > 0.02 * logits.norm():
        raise InputError(
            "This model changes its logits by more than a bias, a scale and a soft cap, which is not supported."
        )
    return found


@contextmanager
def _replaced_forward(layer: nn.Module, forward: Any) -> Iterator[None]:
    own = vars(layer).get("forward")  # accelerate may have put one there
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if own:
            layer.forward = own


def collate(documents: Sequence[Document]) -> dict[str, Any]:
    """Pad documents on the right into `input_ids` and `labels` [B, T]. `targets` has a row for each label, in order."""
    labels = [document.input_ids.where(document.loss_mask, IGNORED) for document in map(_checked, documents)]
    targets = [document.targets for document in documents if document.targets is not None]
    if 0 < len(targets) < len(documents):
        raise InputError("Documents with targets and without cannot share a batch. Mix them with `cachepipe train`.")
    return {
        "input_ids": pad_sequence([document.input_ids for document in documents], batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in labels], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "targets": Targets.cat(targets) if targets else None,
    }


def unevaluated_collator(train_dataset: Any, eval_dataset: Any) -> Any:
    """Return a `collate` that masks the evaluated documents and their prompts. It reads `eval_dataset` once."""
    whole: set[int] = set()

    def evaluated() -> Iterator[Tokenized]:
        for dataset in eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]:
            for document in map(_tokenized, dataset):
                whole.add(_content_hash(document))
                yield document

    size = len(train_dataset) if isinstance(train_dataset, Sized) and hasattr(train_dataset, "__getitem__") else 0
    chosen = sorted(random.Random(0).sample(range(size), min(size, SAMPLED_DOCUMENTS)))
    sample = [_tokenized(train_dataset[index]) for index in chosen]
    prompts = EvaluatedPrompts.of(evaluated(), [sample])
    cure = "Give an eval_dataset with other prompts, or split the cache again with `cachepipe cache --reuse`."
    prompts.check_what_is_left(sample, [_content_hash(each) in whole for each in sample], cure)
    return partial(_collate_unevaluated, whole, prompts)


def _collate_unevaluated(whole: set[int], prompts: EvaluatedPrompts, documents: Sequence[Document]) -> dict[str, Any]:
    def learned(document: Document) -> Document:
        tokens = _tokenized(document)
        if _content_hash(tokens) not in whole and not prompts.matches(tokens.input_ids, tokens.loss_mask):
            return document
        no_targets = None if document.targets is None else document.targets[:0]
        return replace(document, loss_mask=torch.zeros_like(document.loss_mask), targets=no_targets)

    return collate(list(map(learned, documents)))


def _tokenized(document: Document) -> Tokenized:
    return _checked(document).tokenized()


def _content_hash(document: Tokenized) -> int:
    return xxhash.xxh3_64_intdigest(document.input_ids.tobytes())


def _checked(document: object) -> Document:
    if not isinstance(document, Document):
        raise InputError("CacheTrainer's data must be a cache from cachepipe.open_cache, or documents of one.")
    if document.images:
        raise InputError(f"{document.source} has images, which CacheTrainer does not support. Use `cachepipe train`.")
    return document

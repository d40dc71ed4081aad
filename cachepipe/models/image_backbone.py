"""Run a model on documents that have images, in a layout that has been checked with images."""

import copy
import inspect
import io
import logging
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cachepipe.core.documents import Tokenized
from cachepipe.core.images import Image, ImageSpan, Pixels, Spans, keyed_ids
from cachepipe.core.prefixes import TokenCounts
from cachepipe.core.tensors import autocast_dtype
from cachepipe.errors import InputError, import_extra
from cachepipe.models.attention import PackedMask
from cachepipe.models.backbone import Backbone, Layout, is_close
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.packing import Packing
from cachepipe.models.processor import Processor
from cachepipe.models.quantization.layers import unrounded_inputs

log = logging.getLogger(__name__)
_PROBE_TEXTS = "One", "Look at this", " and say what it shows, in a few plain words, as well as you can."
_PROBE_SIZES = (192, 64), (64, 224)  # narrow, so that a processor makes few tiles of them


class ImageBackbone:
    """A probed `Backbone` for documents with images. Call `probe` once before use.

    Documents without images keep the backbone's own layout, so the two kinds never share a batch. `own` is a view of
    the backbone with the layout for images, whose methods group such documents into batches.
    """

    def __init__(self, backbone: Backbone, processor: Processor) -> None:
        self.own, self._text = copy.copy(backbone), backbone
        self.processor = replace(processor, dtype=autocast_dtype(backbone.device, backbone.model.dtype))
        self._looks_ahead = False  # whether an image's tokens attend to its later tokens
        self._rope_index = getattr(backbone.model.base_model, "get_rope_index", None)

    def run(
        self,
        documents: Sequence[Tensor],
        images: Sequence[Spans],
        hidden_layers: Iterable[str] = (),
        *,
        positions: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """As `Backbone.run`. `images` has each document's spans, from `Processor.with_pixels`."""
        with self._text.in_layout(self.own.layout):
            if self.own.layout == "padded":
                inputs = padded_image_inputs([len(ids) for ids in documents], images, self.own.model.dtype)
                return self.own.run_padded(documents, hidden_layers, positions=positions, more=inputs)
            keyed = [torch.from_numpy(keyed_ids(ids.numpy(), own)) for ids, own in zip(documents, images, strict=True)]
            return self._run_packed(self.own.pack(keyed), documents, images, hidden_layers, positions)

    def batches(self, documents: Sequence[Tokenized], budget: int) -> list[list[int]]:
        """As `Backbone.prefix_batches`."""
        loss_tokens = [int(each.loss_mask.sum()) for each in documents]
        return self.own.prefix_batches([each.keyed_ids for each in documents], loss_tokens, budget)

    def _run_packed(
        self,
        packing: Packing,
        documents: Sequence[Tensor],
        images: Sequence[Spans],
        hidden_layers: Iterable[str] = (),
        positions: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Run a packing of the documents' keyed ids. An image in a shared prefix goes through the tower once."""
        computed = [(index, len(documents[index]) - own) for index, own in zip(packing.order, packing.own, strict=True)]
        inputs = _joined([span for index, start in computed for span in images[index] if span.start >= start])
        inputs = _as_dtype(inputs, self.own.model.dtype)
        by_token = [self._token_inputs(documents[index], images[index]) for index, _ in computed]
        for name in by_token[0]:
            inputs[name] = torch.cat(
                [own[name][..., start:] for own, (_, start) in zip(by_token, computed, strict=True)], -1
            )
        packing = replace(packing, has_own_masks=self._looks_ahead)
        return self.own.run_packed(packing, hidden_layers, positions=positions, more=inputs)

    def _token_inputs(self, input_ids: Tensor, spans: Spans) -> dict[str, Tensor]:
        """Return one document's inputs that have a value for each token, as a batch of one.

        With multimodal RoPE the positions have four rows: the text's, which marks where documents begin, and then time,
        height and width. The model cannot work those out for packed documents.
        """
        inputs = {"input_ids": input_ids[None]} | _token_types([len(input_ids)], [spans], "right")
        if self._rope_index:
            known = inspect.signature(self._rope_index).parameters
            taken = {name: tensor for name, tensor in inputs.items() if name in known}
            rows = self._rope_index(**taken, **_joined(spans, only=known))[0]
            inputs["position_ids"] = torch.cat([torch.arange(len(input_ids))[None, None], rows])
        return inputs

    @torch.no_grad()
    def probe(self) -> None:
        """Choose the fastest layout that gives the states which transformers gives for a document alone.

        Raises InputError if not even a padded batch does.
        """
        name, own = self.own.model.name_or_path, self.own
        may_share, own.shares_prefixes = own.shares_prefixes, False
        with unrounded_inputs(own.model), explain_model_errors(name, "read images"):
            first, second, expected = self._probe_documents()
            layouts: list[Layout] = [own.layout, "per_document"] if own.layout == "varlen" else [own.layout]
            own.layout = next((each for each in layouts if self._packs(each, first, second, expected)), "padded")
            if own.layout == "padded":
                if own.forced_layout == "packed":
                    raise InputError(f'{name} cannot keep packed images apart. Remove layout = "packed".')
                if not self._gives([first, second], expected):
                    raise InputError(f"{name} takes images in a way that cachepipe cannot reproduce in a batch.")
                if own.forced_layout == "auto":
                    log.info("%s cannot keep packed images apart, so their batches are padded.", name)
            elif may_share and not self._looks_ahead:
                own.shares_prefixes = True
                own.shares_prefixes = self._shares(second, expected)
        own.counts = self._text.counts = TokenCounts()

    def _probe_documents(self) -> tuple[Tokenized, Tokenized, Tensor]:
        """Make two documents with an image each, and run the second as a user would. Also returns its states."""
        processor, (one, before, after) = self.processor, _PROBE_TEXTS
        images = [_noise(*size) for size in _PROBE_SIZES]
        texts = [one + processor.marker + after[:20], before + processor.marker + after]
        documents = processor.with_pixels(
            [self._document(text, [image]) for text, image in zip(texts, images, strict=True)]
        )
        inputs = _as_dtype(processor.whole_inputs(texts[1], [images[1].decode()]), self.own.model.dtype)
        both = self._document("".join(texts), images)
        together = processor.whole_inputs("".join(texts), [image.decode() for image in images])["input_ids"][0]
        if (
            together.tolist() != both.input_ids.tolist()
            or inputs["input_ids"][0].tolist() != documents[1].input_ids.tolist()
        ):
            raise InputError(f"The processor of {processor.name} writes tokens that cachepipe cannot reproduce.")
        del inputs["attention_mask"]
        with self._text.in_layout("padded"):
            return documents[0], documents[1], self.own.run_padded([inputs["input_ids"][0]], more=inputs)["final"]

    def _document(self, text: str, images: Sequence[Image]) -> Tokenized:
        expansions, spans = list(map(self.processor.expansion, images)), list[ImageSpan]()
        pieces = text.split(self.processor.marker)
        whole = "".join(piece + each.text for piece, each in zip(pieces, expansions, strict=False)) + pieces[-1]
        ids = np.array(self.processor.tokenizer(whole, add_special_tokens=False)["input_ids"])
        for image, (_, own) in zip(images, expansions, strict=True):
            end = spans[-1].stop if spans else 0
            start = end + int((ids[end:] == own[0]).argmax())
            spans.append(ImageSpan(image, start, start + len(own)))
        return Tokenized.prompt(ids, tuple(spans))

    def _packs(self, layout: Layout, first: Tokenized, second: Tokenized, expected: Tensor) -> bool:
        """Check a packed layout. As for text, NaN in the first document shows any leak into the second.

        Whether an image's tokens see their later ones is read from the model's masks, since in half precision the
        states alone might not show that.
        """
        if layout == "padded":
            return False
        documents, images = _columns([first, second])
        inside = (first.images[0].start + first.images[0].stop) // 2
        masks: list[PackedMask] = []
        packing = replace(Packing.separate(documents), on_mask=masks.append)

        def poison(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return torch.cat([output[:, :1] * math.nan, output[:, 1:]], 1)

        self.own.layout = layout
        with (
            self.own.trying(f"use the {layout} layout for images"),
            self._text.in_layout(layout),
            self.own.model.get_input_embeddings().register_forward_hook(poison),
        ):
            found = self._run_packed(packing, documents, images)["final"]
            if any(mask.allows(inside - 1, inside) for mask in masks) and not self._looks_ahead:
                self._looks_ahead = True
                found = self._run_packed(packing, documents, images)["final"]
            is_causal_kernel = layout == "varlen"
            return not (is_causal_kernel and self._looks_ahead) and self._ends_as(found, second, expected)
        return False

    def _shares(self, document: Tokenized, expected: Tensor) -> bool:
        """Check that a document which takes its image from another's prefix gets the same states."""
        with self.own.trying("share prefixes that have images"):
            return self._gives([document.first(document.images[0].stop + 2), document], expected)
        return False

    def _gives(self, documents: list[Tokenized], expected: Tensor) -> bool:
        return self._ends_as(self.run(*_columns(documents))["final"], documents[-1], expected)

    def _ends_as(self, states: Tensor, last: Tokenized, expected: Tensor) -> bool:
        """Compare the last document's states with the `expected` ones: over its image, and over the text after it."""
        found, (span,), tolerance = states[-len(expected) :], last.images, self.own.tolerance()
        parts = slice(span.start, span.stop), slice(span.stop, None)
        return bool(found.isfinite().all()) and all(is_close(found[part], expected[part], tolerance) for part in parts)


def probed_for_images(backbone: Backbone, processor: Processor | None) -> ImageBackbone | None:
    """Check a probed backbone with images too, if there is a processor."""
    if processor is None:
        return None
    for_images = ImageBackbone(backbone, processor)
    for_images.probe()
    return for_images


def padded_image_inputs(
    lengths: Sequence[int], images: Sequence[Spans], dtype: torch.dtype, side: str = "right"
) -> dict[str, Tensor]:
    """Return a model's inputs, besides the ids, for documents of these lengths that are padded on one `side`."""
    return _as_dtype(_joined([span for spans in images for span in spans]), dtype) | _token_types(lengths, images, side)


def _token_types(lengths: Sequence[int], images: Sequence[Spans], side: str) -> dict[str, Tensor]:
    types = {}
    for name in _pixels(images[0][0]).token_types:
        rows = [torch.zeros(length, dtype=torch.int64) for length in lengths]
        for row, spans in zip(rows, images, strict=True):
            for span in spans:
                row[span.start : span.stop] = _pixels(span).token_types[name]
        types[name] = pad_sequence(rows, batch_first=True, padding_side=side)
    return types


def _joined(spans: Sequence[ImageSpan], only: Container[str] | None = None) -> dict[str, Tensor]:
    """Join the images' tensors along dimension 0. As in a processor, any other dimension is padded with zeros."""
    joined = {}
    for name in (name for name in _pixels(spans[0]).tensors if only is None or name in only):
        tensors = [_pixels(span).tensors[name] for span in spans]
        widest = np.max([tensor.shape for tensor in tensors], 0)[1:]
        padding = ([side for gap in (widest - each.shape[1:])[::-1] for side in (0, int(gap))] for each in tensors)
        joined[name] = torch.cat(
            [pad(each, gaps) if any(gaps) else each for each, gaps in zip(tensors, padding, strict=True)]
        )
    return joined


def _pixels(span: ImageSpan) -> Pixels:
    assert span.pixels, "a model would read the placeholders of an image that was not processed, and not complain"
    return span.pixels


def _as_dtype(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}


def _columns(documents: Sequence[Tokenized]) -> tuple[list[Tensor], list[Spans]]:
    return [torch.from_numpy(each.input_ids) for each in documents], [each.images for each in documents]


def _noise(width: int, height: int) -> Image:
    colours = np.random.default_rng(width).integers(256, size=(height // 16, width // 16, 3), dtype=np.uint8)
    picture = import_extra("PIL.Image", extra="images").fromarray(colours.repeat(16, 0).repeat(16, 1))
    picture.save(file := io.BytesIO(), "PNG")
    return Image.of(file.getvalue())

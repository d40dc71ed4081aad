"""`Processor`: a model's own way of turning an image into tokens and pixels."""

import copy
import inspect
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
import transformers
import xxhash
from torch import Tensor
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from cachepipe.core.documents import Tokenized
from cachepipe.core.images import BadImageError, Expansion, Image, Pixels
from cachepipe.core.prefixes import Ids
from cachepipe.errors import InputError, first_line, import_extra
from cachepipe.models.failures import explain_loading_errors
from cachepipe.models.loading import ModelSource
from cachepipe.runtime.background import map_ahead

log = logging.getLogger(__name__)
_OWN, _IMAGE, _VIDEO = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_THREADS = 4  # Pillow and numpy release the interpreter's lock
_REMEMBERED_SIZES = 2**16

Processed = Mapping[str, tuple[Ids, Pixels]]  # an image's key -> the tokens of its span, and its pixels


@dataclass
class Processor:
    """A model's processor for images, with the user's `processor_kwargs` written into its configs.

    It always uses Pillow's back end, so that a model sees the same pixels on every machine. It holds only the configs
    and the tokenizer, so it can be pickled, and what it saves is exactly what it has used.
    """

    name: str  # of the model, for messages
    class_name: str
    configs: dict[str, dict[str, Any]]  # by the file's name
    tokenizer: Any
    dtype: torch.dtype = torch.float32  # of the pixels. A step's pixels wait in host memory, so bf16 halves that.
    _expansions: dict[object, Expansion] = field(default_factory=dict, repr=False)

    @classmethod
    def stored(cls, source: ModelSource, tokenizer: Any) -> Self | None:
        """Read the configs of a model's processor, if it has one. Saving them needs no image library."""
        configs = {name: config for name in (_OWN, _IMAGE, _VIDEO) if (config := source.json_file(name))}
        if not (image_config := configs.get(_OWN, {}).get("image_processor") or configs.get(_IMAGE)):
            return None
        configs.get(_OWN, {}).pop("chat_template", None)
        named = configs.get(_OWN, {}).get("processor_class") or image_config.get("processor_class")
        with explain_loading_errors("the processor of", source.name, source.role):
            class_name = named or cast(type, PROCESSOR_MAPPING[type(source.config)]).__name__
        return cls(source.name, class_name, configs, tokenizer)

    @classmethod
    def of(cls, source: ModelSource, tokenizer: Any) -> Self:
        """Load a model's processor. Older models keep their chat template with it, so `tokenizer` gets that."""
        import_extra("PIL", extra="images")
        if (stored := cls.stored(source, tokenizer)) is None:
            raise InputError(
                f"The data has images, and the {source.role} {source.name} has no image processor.",
                f"Give an image-text model, whose folder has {_IMAGE} or {_OWN}.",
            )
        if not (source.settings.tokenizer or source.has_file("chat_template.jinja")):
            legacy = source.json_file("chat_template.json") or source.json_file(_OWN)
            tokenizer.chat_template = legacy.get("chat_template") or tokenizer.chat_template
        plain = replace(stored, tokenizer=copy.deepcopy(tokenizer))
        with explain_loading_errors("the processor of", source.name, source.role):
            try:
                _ = plain.reserved_ids  # this processes an image
            except ImportError as error:
                need = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
                raise InputError(f"The processor of {source.name} lacks a package: {need}.", "Install it.") from None
        return plain._with_kwargs(source.settings.processor_kwargs, source.role)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    @property
    def fingerprint(self) -> str:
        """A hash of the settings that decide what a model sees of an image."""
        settings = [
            self.class_name,
            *(self.configs.get(name, {}) | {"processor_class": None} for name in (_OWN, _IMAGE)),
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())

    @property
    def marker(self) -> str:
        return str(self._loaded.image_token)

    @cached_property
    def reserved_ids(self) -> Sequence[int]:
        """The marker's id, and then that of the placeholder which the model replaces with an image's features."""
        ((placeholder, _),) = Counter(self._process(_blank(64, 64))[0].ids.tolist()).most_common(1)
        return self.tokenizer.convert_tokens_to_ids(self.marker), placeholder

    def save(self, folder: Path) -> None:
        """Write the files with which `AutoProcessor` and engines load this processor from a model's folder."""
        for name, config in self.configs.items():
            named = config | {"processor_class": self.class_name}
            (folder / name).write_text(json.dumps(named, indent=2, sort_keys=True) + "\n")

    def expansion(self, image: Image) -> Expansion:
        """Return an image's tokens. They depend only on its size, so a blank picture is processed for each layout."""
        if (layout := self._layout(image)) not in self._expansions:
            if len(self._expansions) == _REMEMBERED_SIZES:
                self._expansions.clear()
            self._expansions[layout] = self._process(_blank(image.width, image.height))[0]
        return self._expansions[layout]

    def process(self, documents: Iterable[Tokenized], known: Processed | None = None) -> Processed:
        """Read, decode and process each distinct image of the documents, unless it is among the `known`."""
        images = {span.image.key: (span.image, each.source) for each in documents for span in each.images}

        def process_one(key: str) -> tuple[Ids, Pixels]:
            if known and key in known:
                return known[key]
            image, source = images[key]
            try:
                expansion, pixels = self._process(image.decode())
            except BadImageError as error:
                raise InputError(f"An image of {source} {error}.") from None
            return expansion.ids, pixels

        return dict(zip(images, map_ahead(process_one, images, _THREADS if len(images) > 1 else 1), strict=True))

    def with_pixels(self, documents: Sequence[Tokenized], known: Processed | None = None) -> list[Tokenized]:
        """Return the documents as this model reads them: with its own tokens for each image, and with the pixels."""
        processed = self.process(documents, known)

        def own(document: Tokenized) -> Tokenized:
            found = [processed[span.image.key] for span in document.images]
            document = document.with_spans([ids for ids, _ in found])
            spans = (span._replace(pixels=pixels) for span, (_, pixels) in zip(document.images, found, strict=True))
            return replace(document, images=tuple(spans))

        return [own(document) if document.images else document for document in documents]

    def whole_inputs(self, text: str, pictures: Sequence[Any]) -> dict[str, Tensor]:
        """Call transformers' processor as a user would, on a text that has a marker for each picture."""
        return dict(self._loaded(text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="pt"))

    def with_markers(self, document: Tokenized) -> list[int]:
        """Return a document's ids as they were before its markers were expanded, for an engine that expands them."""
        ids: list[int] = []
        after, end = "", 0
        for span in document.images:
            text = self.expansion(span.image).text
            before = text[: len(text) - len(text.lstrip())]
            ids += [*self._trimmed(document.input_ids[end : span.start].tolist(), after, before), self.reserved_ids[0]]
            after, end = text[len(text.rstrip()) :], span.stop
        return ids + self._trimmed(document.input_ids[end:].tolist(), after, "")

    def _trimmed(self, ids: list[int], prefix: str, suffix: str) -> list[int]:
        """Remove the white space that an expansion has put at the start and at the end of these tokens."""
        if prefix:
            count = next(n for n in range(len(ids) + 1) if n == len(ids) or len(self._text(ids[:n])) >= len(prefix))
            ids = self._ids(self._text(ids[:count]).removeprefix(prefix)) + ids[count:]
        if suffix:
            start = next(n for n in range(len(ids), -1, -1) if n == 0 or len(self._text(ids[n:])) >= len(suffix))
            ids = ids[:start] + self._ids(self._text(ids[start:]).removesuffix(suffix))
        return ids

    def _process(self, picture: Any) -> tuple[Expansion, Pixels]:
        try:
            inputs = self.whole_inputs(self.marker, [picture])
        except ValueError as error:
            raise BadImageError(f"is refused by the processor of {self.name} ({first_line(error)})") from error
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        added = [at for at, id_ in enumerate(ids) if id_ in self._markup_ids]
        span = slice(added[0], added[-1] + 1) if added else slice(0)
        if self._text(ids[: span.start or 0] + ids[span.stop :]).strip():
            raise InputError(f"The processor of {self.name} writes words around an image, which is not supported.")
        types = {name: inputs.pop(name)[0, span] for name in list(inputs) if name.endswith("token_type_ids")}
        tensors = {name: self._narrowed(name, torch.as_tensor(value)) for name, value in inputs.items()}
        text = self._text(ids)
        return Expansion(text, np.array(ids[span], np.int64)), Pixels(tensors, types)

    def _narrowed(self, name: str, tensor: Tensor) -> Tensor:
        if name.endswith("mask"):
            return tensor.bool()
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _layout(self, image: Image) -> object:
        """Return a value that is equal only for images with the same tokens. Processing is far slower than this."""
        count_patches = getattr(self._loaded.image_processor, "get_number_of_image_patches", None)
        try:
            patches = count_patches and count_patches(image.height, image.width, {})
        except (ValueError, KeyError, TypeError):  # processing then says what is wrong, if anything is
            patches = None
        # The count says enough if it comes with rows and columns, or if a span is one token repeated.
        return (
            (patches,)
            if isinstance(patches, tuple) or (patches and self._has_plain_spans)
            else (image.width, image.height)
        )

    @cached_property
    def _has_plain_spans(self) -> bool:
        return len(set(self._process(_blank(256, 64))[0].ids.tolist())) == 1

    @cached_property
    def _markup_ids(self) -> frozenset[int]:
        return frozenset(id_ for token, id_ in self.tokenizer.get_added_vocab().items() if token.strip())

    def _text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _with_kwargs(self, kwargs: Mapping[str, Any], role: str) -> Self:
        """Write each of the user's settings into the config that has it."""
        configs, loaded = copy.deepcopy(self.configs), self._loaded
        of_images = {*vars(loaded.image_processor), *loaded.image_processor.valid_kwargs.__annotations__}
        defaults = getattr(loaded.valid_processor_kwargs, "_defaults", {})  # where older releases keep these
        fixed = getattr(loaded, "images_kwargs", None) or defaults.get("images_kwargs", {})
        for key, value in kwargs.items():
            if key in fixed:
                raise InputError(f"{role}.processor_kwargs.{key} has no effect, since {self.class_name} overrides it.")
            if key in inspect.signature(type(loaded)).parameters and key not in loaded.get_attributes():
                configs.setdefault(_OWN, {})[key] = value
            elif key in of_images:
                for config in filter(None, (configs.get(_OWN, {}).get("image_processor"), configs.get(_IMAGE))):
                    config[key] = value
                    for older in {"min_pixels", "max_pixels"} - kwargs.keys() if key == "size" else ():
                        config.pop(older, None)  # in Qwen's configs, they would override `size`
            else:
                known = ", ".join(sorted(name for name in of_images if not name.startswith("_")))
                raise InputError(
                    f"{role}.processor_kwargs.{key} is not a setting of {self.class_name}. It has {known}."
                )
        if not kwargs:
            return self
        changed = replace(self, configs=configs, _expansions={})
        try:
            _ = changed.reserved_ids
        except Exception as error:  # transformers raises errors of many kinds for a bad value
            own = {key: getattr(loaded.image_processor, key, getattr(loaded, key, None)) for key in kwargs}
            own = {key: dict(cast(Any, value)) if is_dataclass(value) else value for key, value in own.items()}
            raise InputError(
                f"{self.name} cannot use {role}.processor_kwargs ({first_line(error.__cause__ or error)}).",
                f"Give values of the same form as its own: {json.dumps(own, default=str)}.",
            ) from error
        return changed

    @cached_property
    def _loaded(self) -> Any:
        """Build transformers' processor without its parts for video and audio, which need further libraries."""
        if (base := getattr(transformers, self.class_name, None)) is None:
            raise InputError(f"{self.name} has a processor with code of its own, which is not supported.")
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            parts = dict.fromkeys(base.get_attributes()) | {
                "image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil"),
                "tokenizer": copy.deepcopy(self.tokenizer),  # some processors add tokens to it
            }
        accepted = inspect.signature(base).parameters
        settings = {key: value for key, value in self.configs.get(_OWN, {}).items() if key in accepted}
        without_parts = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
        return without_parts(**settings | parts)


def has_processor(folder: Path) -> bool:
    """Return whether `Processor.save` has written into a folder."""
    return (folder / _OWN).exists() or (folder / _IMAGE).exists()


def carried_processor(source: ModelSource, tokenizer: Any) -> Processor | None:
    """Return the processor to save with a model that keeps its image tower. vLLM needs it even to serve text."""
    whole: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(source.config), None)
    return Processor.stored(source, tokenizer) if whole is type(source.meta_model) else None


def processor_for(source: ModelSource, tokenizer: Any, *, has_images: bool) -> Processor | None:
    """Return the model's processor if the data has images, and otherwise None."""
    if has_images:
        return Processor.of(source, tokenizer)
    if source.settings.processor_kwargs:
        log.warning("%s.processor_kwargs has no effect, since the data has no images.", source.role)
    return None


def _blank(width: int, height: int) -> Any:
    return import_extra("PIL.Image", extra="images").new("RGB", (width, height))

"""An image as its encoded bytes, its place in a document, and the one way in which every command decodes it.

A document's tokens hold each image as a span of placeholders, as the processor of one model wrote them. Another model
may need a span of another length, so whatever identifies a document uses the image's key in place of the span.
"""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachepipe.errors import first_line, import_extra

if TYPE_CHECKING:
    from torch import Tensor

MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 2**25, 64_000_000
SHOWN_AS = "<image>"  # stands for an image in a text that people read
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)  # in EXIF
_THUMBNAIL_PIXELS = 256


class BadImageError(ValueError):
    """Bytes are not a usable image. The message continues a sentence that names the image."""


@dataclass(frozen=True)
class Image:
    """An encoded image. `key` is the hash of its bytes, and `width` and `height` are those of the upright picture."""

    key: str
    size: int
    width: int
    height: int
    read: Callable[[], bytes] = field(compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> Self:
        """Describe encoded bytes from their header. Raises BadImageError for an unknown format or an excessive size."""
        with _opened(data) as picture:
            # Pillow turns a TIFF itself, and would decode a PNG to look for EXIF after its pixels.
            has_exif = "exif" in picture.info or picture.format == "JPEG"
            is_turned = has_exif and picture.getexif().get(_ORIENTATION) in _QUARTER_TURNS
            width, height = picture.size[:: -1 if is_turned else 1]
        return cls(image_key(data), len(data), width, height, partial(bytes, data))

    def check(self) -> None:
        """Raise BadImageError unless the whole image decodes."""
        with _opened(self.read()) as picture:
            picture.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            picture.load()

    def decode(self) -> Any:
        """Return the picture as a `PIL.Image` in RGB: upright, with 8 bits, and on white where it is transparent."""
        from PIL import Image as Pillow
        from PIL import ImageOps

        with _opened(self.read()) as stored:
            has_exif = "exif" in stored.info or stored.format == "JPEG"
            picture = ImageOps.exif_transpose(stored) if has_exif else stored
            if picture.mode.startswith("I;16"):  # converting would clip these values, and not scale them
                picture = Pillow.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            return picture.convert("RGB")

    def data_url(self) -> str:
        """Return the encoded bytes as a `data:` URL."""
        with _opened(data := self.read()) as picture:
            return _data_url(data, "jpeg" if picture.format == "MPO" else picture.format.lower())

    def thumbnail(self) -> str:
        """Return a small copy for a report, as a `data:` URL. It has none of the original's metadata."""
        picture, file = self.decode(), io.BytesIO()
        picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
        picture.info.clear()
        picture.save(file, "JPEG", quality=80)
        return _data_url(file.getvalue(), "jpeg")


class Pixels(NamedTuple):
    """What a model's processor makes of one image, by the names of the model's arguments."""

    tensors: Mapping[str, "Tensor"]  # such as `pixel_values`. Those of several images are joined along dimension 0.
    token_types: Mapping[str, "Tensor"]  # [tokens of the span] each. Every other token has the type 0.


class ImageSpan(NamedTuple):
    """An image, and the tokens from `start` up to `stop` that stand for it in a document."""

    image: Image
    start: int
    stop: int
    pixels: Pixels | None = None  # set once a model's processor has seen the image

    def moved(self, offset: int) -> "ImageSpan":
        return self._replace(start=self.start + offset, stop=self.stop + offset)


Spans = tuple[ImageSpan, ...]


class Expansion(NamedTuple):
    """What a processor writes in place of a chat template's marker for one image."""

    text: str
    ids: NDArray[np.int64]  # the span: the tokens of `text`, without any white space around them


class ImageTokens(Protocol):
    """The part of a model's processor that rendering needs."""

    @property
    def marker(self) -> str:
        """The token that a chat template writes for an image."""

    @property
    def reserved_ids(self) -> Sequence[int]:
        """The tokens that may stand only in an image's span."""

    def expansion(self, image: Image) -> Expansion:
        """Return an image's tokens, from its size alone. Raises BadImageError if the model cannot take that size."""


def image_key(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def keyed_ids(input_ids: NDArray[np.int64], spans: Sequence[ImageSpan]) -> NDArray[np.int64]:
    """Return the ids with the first of each span replaced by a negative number that identifies its image.

    Documents then have equal prefixes only as far as their images are equal too.
    """
    if not spans:
        return input_ids
    keyed = input_ids.copy()
    keyed[[span.start for span in spans]] = [-1 - int(span.image.key[:15], 16) for span in spans]
    return keyed


def inside_spans(length: int, spans: Sequence[ImageSpan]) -> NDArray[np.bool_]:
    """Return a mask [length] that is true for the tokens of each span after its first."""
    inside = np.zeros(length, np.bool_)
    for span in spans:
        inside[span.start + 1 : span.stop] = True
    return inside


def check_spans(spans: Sequence[ImageSpan], loss_mask: NDArray[np.bool_]) -> None:
    """Raise ValueError unless the spans are in order, lie within a document with this mask, and are not learned."""
    end = 0
    for span in spans:
        if not end <= span.start < span.stop <= len(loss_mask) or loss_mask[span.start : span.stop].any():
            raise ValueError("its images do not match its tokens")
        end = span.stop


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    """Read an image's header, and check its size before anything is decoded."""
    pillow = import_extra("PIL.Image", extra="images")
    too_large = f"is larger than the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels. Scale it down"
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImageError(f"is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down")
    try:
        with pillow.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_IMAGE_PIXELS:
                raise BadImageError(too_large)
            yield picture
    except BadImageError:
        raise
    except pillow.DecompressionBombError:
        raise BadImageError(too_large) from None
    except pillow.UnidentifiedImageError:
        raise BadImageError(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImageError(f"is damaged ({first_line(error).rstrip('.')})") from None


def _data_url(data: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"

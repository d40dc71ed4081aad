"""The `tokens` cell of a document: its frame and, if the codec has room, its teacher's view, policy and images.

docs/format.md specifies the bytes.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cachepipe.cache.format.codec import MAX_DOCUMENT_TOKENS, encode_tokens
from cachepipe.cache.format.packing import pack, unpack
from cachepipe.cache.format.records import Identity
from cachepipe.core.documents import Document, Policy, Tokenized

POLICY_STEPS = 256  # steps per nat
_LARGEST_POLICY_CODE = 2**16 - 1
_ID_BYTES = 8
_COUNT, _CONTEXT_SIZES = struct.Struct("<I"), struct.Struct("<II")
_IMAGE = struct.Struct("<16sIIIIII")


class StoredImage(NamedTuple):
    """The entry of one image in a cell."""

    key: bytes
    size: int
    width: int
    height: int
    start: int
    stop: int
    view_start: int  # in the teacher's view, or 0 without one


class TokenCell(NamedTuple):
    """The parts of a cell. A part that the document lacks is empty."""

    frame: bytes
    view: bytes = b""
    view_length: int = 0
    policy: bytes = b""
    images: tuple[StoredImage, ...] = ()

    @classmethod
    def split(cls, data: bytes, identity: Identity) -> Self:
        """Undo `join`. Raises ValueError for invalid bytes."""
        policy, images = b"", tuple[StoredImage, ...]()
        if identity.has_images:
            (count,) = _COUNT.unpack(data[: _COUNT.size].ljust(_COUNT.size))
            if (end := _COUNT.size + count * _IMAGE.size) > len(data):
                raise ValueError("it has an impossible number of images")
            images, data = tuple(map(StoredImage._make, _IMAGE.iter_unpack(data[_COUNT.size : end]))), data[end:]
        if identity.has_policies:
            (size,) = _COUNT.unpack(data[: _COUNT.size].ljust(_COUNT.size))
            end = _COUNT.size + size
            if end > len(data) or 0 < size <= _ID_BYTES:
                raise ValueError("its policy has an impossible size")
            policy, data = data[_COUNT.size : end], data[end:]
        if not identity.has_context:
            return cls(data, policy=policy, images=images)
        size, length = _CONTEXT_SIZES.unpack(data[: _CONTEXT_SIZES.size].ljust(_CONTEXT_SIZES.size))
        end = _CONTEXT_SIZES.size + size
        if end > len(data) or length > MAX_DOCUMENT_TOKENS or bool(length) != (end < len(data)):
            raise ValueError("its teacher's context has an impossible size")
        return cls(data[_CONTEXT_SIZES.size : end], data[end:], length, policy, images)

    def join(self, identity: Identity) -> bytes:
        """Return the cell in the codec of `identity`, without the parts for which that codec has no room."""
        data, images = self.frame, [each._replace(view_start=0) for each in self.images]
        if identity.has_context:
            data, images = _CONTEXT_SIZES.pack(len(data), self.view_length) + data + self.view, list(self.images)
        if identity.has_policies:
            data = _COUNT.pack(len(self.policy)) + self.policy + data
        if identity.has_images:
            data = _COUNT.pack(len(images)) + b"".join(_IMAGE.pack(*each) for each in images) + data
        return data

    @property
    def student_id(self) -> str:
        """The id in the policy, or "" without a policy."""
        return self.policy[:_ID_BYTES].hex()


def encode_cells(documents: Sequence[Document], identity: Identity) -> list[bytes]:
    """Encode the `tokens` cell of each document."""
    views = [each.teacher_view for each in documents if each.teacher_view and identity.has_context]
    frames = encode_tokens(
        [each.input_ids.numpy() for each in documents], [each.loss_mask.numpy() for each in documents]
    )
    view_frames = iter(encode_tokens([view.input_ids for view in views], [view.loss_mask for view in views]))
    policies = encode_policies([each.policy if identity.has_policies else None for each in documents])
    cells = []
    for document, frame, policy in zip(documents, frames, policies, strict=True):
        view = document.teacher_view if views else None
        cell = TokenCell(frame, next(view_frames) if view else b"", len(view.input_ids) if view else 0, policy)
        cells.append(cell._replace(images=_stored_images(document, view)).join(identity))
    return cells


def _stored_images(document: Document, view: Tokenized | None) -> tuple[StoredImage, ...]:
    view_starts = [span.start for span in view.images] if view else [0] * len(document.images)
    return tuple(
        StoredImage(bytes.fromhex(image.key), image.size, image.width, image.height, start, stop, view_start)
        for (image, start, stop, _), view_start in zip(document.images, view_starts, strict=True)
    )


def encode_policies(policies: Sequence[Policy | None]) -> list[bytes]:
    """Encode each policy as its student's id and a frame of rounded log-probabilities. None becomes no bytes."""
    if not (present := [each.logprobs for each in policies if each]):
        return [b""] * len(policies)
    codes = np.rint(np.concatenate(present) * -POLICY_STEPS).clip(0, _LARGEST_POLICY_CODE)
    frames = iter(pack([codes], [list(map(len, present))], few_repeats=True))
    return [bytes.fromhex(each.student_id) + next(frames) if each else b"" for each in policies]


def decode_policy(cells: Sequence[TokenCell], loss_tokens: Sequence[int]) -> Policy | None:
    """Decode the policy of several documents together. Returns None unless one student sampled them all."""
    student_id, *others = {cell.student_id for cell in cells}
    if others or not student_id:
        return None
    (codes,), (lengths,) = unpack([cell.policy[_ID_BYTES:] for cell in cells], 1, longest=loss_tokens)
    if lengths.tolist() != list(loss_tokens):
        raise ValueError("its policy does not match its index")
    return Policy(student_id, (codes / -POLICY_STEPS).astype(np.float32))

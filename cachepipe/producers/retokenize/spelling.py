"""The bytes that a tokenizer's tokens stand for, in byte-level BPE and in SentencePiece."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cachepipe.core.prefixes import Ids

SPACE = ord(" ")
# Stands for any control token, such as BOS, when two sequences are compared. UTF-8 text never has this byte.
CONTROL = b"\xff"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE = "a Probe's 1234 words:\n\n  é ﬁ 字"

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted({*range(256)} - {*_PRINTABLE})
_CHARACTER_OF_BYTE = {byte: byte for byte in _PRINTABLE} | {byte: 256 + place for place, byte in enumerate(_OTHERS)}
_BYTE_OF_CHARACTER = {character: byte for byte, character in _CHARACTER_OF_BYTE.items()}


@dataclass(frozen=True)
class Spelled:
    """A sequence of tokens as bytes, with `CONTROL` for each control token."""

    data: bytes
    edges: Ids  # [T + 1]: where each token starts, and where the last one ends
    is_added: NDArray[np.bool_]  # [T]: the token was added to the vocabulary, as tags and control tokens are


class Spelling:
    """One tokenizer's vocabulary as bytes, and what the tokenizer adds to a text.

    `pieces[id]` is a token's bytes, which may be part of a character. A control token's bytes are its name.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = Tokenizer.from_str(description := tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        parts = json.loads(description)
        self._is_byte_level = '"ByteLevel"' in json.dumps([parts["pre_tokenizer"], parts["decoder"]])
        self._has_pieces = parts["model"]["type"] in ("BPE", "Unigram")
        self.vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.names = {id_: name for name, id_ in self.vocabulary.items()}
        added, size = tokenizer.get_added_tokens_decoder(), max(self.names) + 1
        self.pieces = [
            added[id_].content.encode() if id_ in added else self._bytes_of(self.names.get(id_, ""))
            for id_ in range(size)
        ]
        self.is_added, self.is_control = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        self.is_added[list(added)] = True
        self.is_control[[id_ for id_, token in added.items() if token.special]] = True
        self._compared = [CONTROL if self.is_control[id_] else piece for id_, piece in enumerate(self.pieces)]
        self._lengths = np.array(list(map(len, self._compared)))
        self.first_bytes = np.array([piece[0] if piece else -1 for piece in self._compared])

    def spell(self, ids: Ids) -> Spelled:
        data = b"".join(map(self._compared.__getitem__, ids.tolist()))
        return Spelled(data, np.concatenate([[0], self._lengths[ids].cumsum()]), self.is_added[ids])

    def text_bytes(self, ids: Ids) -> bytes:
        """Return the text that was encoded, without the spaces that the tokenizer has put in."""
        pieces = list(map(self.pieces.__getitem__, ids.tolist()))
        starts = [0] if self._adds_space("") else []
        starts += (np.flatnonzero(self.is_added[ids[:-1]]) + 1).tolist() if self._adds_space_after_tags else []
        for start in starts if pieces else ():
            pieces[start] = pieces[start].removeprefix(b" ")
        return b"".join(pieces)

    def first_token(self, data: bytes) -> int:
        """Return the token with which these bytes would begin in the middle of a text, or -1 if there is none."""
        if self._is_byte_level:
            word = data.decode("latin-1").translate(_CHARACTER_OF_BYTE)
        else:
            whole_characters = data.decode(errors="replace").partition("\ufffd")[0]
            if data and not whole_characters:
                return self.vocabulary.get(f"<0x{data[0]:02X}>", -1)
            word = whole_characters.replace(" ", "▁")
        tokens = self._tokenizer.model.tokenize(word) if word else []
        # An unknown character gives the token for those, or is left out. Neither spells it.
        return int(tokens[0].id) if tokens and data.startswith(self.pieces[tokens[0].id]) else -1

    def is_renumbering_of(self, other: "Spelling") -> bool:
        """Whether the two have the same tokens and split text alike, so that at most their ids differ."""
        mine, others = (each._tokenizer.encode(_PROBE).ids for each in (self, other))
        same_split = [self.names[id_] for id_ in mine] == [other.names[id_] for id_ in others]
        return same_split and self.vocabulary.keys() == other.vocabulary.keys()

    @property
    def spells_text(self) -> bool:
        """Whether the text can be recovered from its tokens. WordPiece, for example, loses the white space."""
        return self._has_pieces and self.text_bytes(self._encode("a a")) == b"a a"

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before every text, such as BOS, and those that it puts after."""
        encoding = self._tokenizer.encode("a")
        own = [place for place, is_put_in in enumerate(encoding.special_tokens_mask) if not is_put_in]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    @cached_property
    def _adds_space_after_tags(self) -> bool:
        return bool(self.is_added.any()) and self._adds_space(self.pieces[self.is_added.argmax()].decode())

    def _adds_space(self, before: str) -> bool:
        return b"".join(self.pieces[id_] for id_ in self._encode(f"{before}a")).endswith(b" a")

    def _encode(self, text: str) -> Ids:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

    def _bytes_of(self, name: str) -> bytes:
        if self._is_byte_level:
            return name.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()

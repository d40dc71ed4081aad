"""A tokenizer's token-to-id map, which is what a teacher and a student must share."""

import json
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer, models

from cachepipe.errors import InputError


def vocabulary_fingerprint(vocabulary: dict[str, int]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(vocabulary.items())).encode())


def id_range(vocabulary: dict[str, int]) -> int:
    return max(vocabulary.values()) + 1


def require_same_ids(cached: dict[str, int], vocabulary: dict[str, int], *, vocab_size: int, name: str) -> None:
    """`vocabulary` may add ids, but each of the first `vocab_size` must mean what it means in the cache."""
    changed = [(id_, token) for token, id_ in cached.items() if id_ < vocab_size and vocabulary.get(token) != id_]
    if changed:
        id_, token = min(changed)
        other = next((repr(other) for other, other_id in vocabulary.items() if other_id == id_), "unused")
        raise InputError(
            f"{name} has another tokenizer than the cache: id {id_} is {token!r} in the cache, and {other} in this one "
            f"({len(changed)} ids differ). Choose a model with the cache's tokenizer."
        )


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Always with a tokenizer.json: for a tokenizer written in Python, one that holds just the map."""
    tokenizer.save_pretrained(folder)
    if not (path := folder / "tokenizer.json").exists():
        Tokenizer(models.WordLevel(tokenizer.get_vocab(), unk_token="")).save(str(path))

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

import cachepipe
from tests import tiny
from tests.images import families


@dataclass
class Album:
    """A file of chats, in a folder with their pictures."""

    folder: Path
    rows: list
    file: Path

    @classmethod
    def made_in(cls, folder, count=10):
        folder.mkdir(exist_ok=True)
        rows = families.rows(folder, count)
        return cls(folder, rows, Path(tiny.write_rows(folder / "chats.jsonl", rows)))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Return the folder of a tiny model of a family."""
    return cache(lambda kind="idefics3", seed=0: str(families.save(kind, tmp_path_factory.mktemp(kind), seed)))


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    return Album.made_in(tmp_path_factory.mktemp("album"))


@pytest.fixture
def own_album(tmp_path):
    return Album.made_in(tmp_path / "album")


@pytest.fixture(scope="session")
def exact(seeing, album, tmp_path_factory):
    """Return a family's exact cache of the album, with no document held out."""

    @cache
    def build(kind="idefics3"):
        settings = {"cache.exact_dtype": "fp32", "data.eval_fraction": 0, "cache.unit_rows": 5}
        out = tmp_path_factory.mktemp("exact") / "cache"
        return cachepipe.build_cache(teacher=seeing(kind), data=album.file, out=out, exact=True, settings=settings)

    return build

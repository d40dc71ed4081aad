"""Caches in "sparse/2" must open in every later release. Never rewrite the files in `sparse-2/`."""

import json
import math
import shutil
import struct
from itertools import accumulate, islice
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import zstandard

import cachepipe
from tests.commands import run
from tests.formats.make_sparse_2 import KINDS, known

STORED = Path(__file__).parent / "sparse-2"
KNOWN = json.loads((STORED / "known.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_cache_gives_its_known_values(kind):
    assert run("inspect", kind)["ok"]
    found, expected = known(kind), KNOWN[kind]
    for ours, theirs in zip(found["documents"], expected["documents"], strict=True):
        assert ours["text"] == theirs["text"] and ours["numbers"] == pytest.approx(theirs["numbers"], abs=1e-4)
    for name in ("labels", "metrics"):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-4)


def rows_by_the_format_page(frame):
    """Yield each row's entries, as (id, weight, probability), and its label's probability."""
    data, arrays, at = zstandard.decompress(frame), [], 45
    for length, width in struct.iter_unpack("<IB", data[:45]):
        arrays.append([int.from_bytes(data[at + i : at + length * width : length], "little") for i in range(length)])
        at += length * width
    ids = list(accumulate(arrays[0]))
    _, all_others, all_draws, heads, lows, gaps, tails, levels, labels = map(iter, arrays)
    differences = (head if head < 128 else 256 * (head - 128) + next(lows) for head in heads)
    for others, draws, tail, label in zip(all_others, all_draws, tails, labels, strict=True):
        best, top, drawn = ([ids[place] for place in accumulate(islice(differences, n))] for n in (1, others, draws))
        masses = [1, *(math.exp(-next(gaps) / 32) for _ in top)]
        tail_mass = tail and math.exp((-(tail // 2) if tail % 2 else tail // 2) / 32)
        total = sum(masses) + tail_mass
        entries = [(id_, mass / total, mass / total) for id_, mass in zip(best + top, masses, strict=True)]
        for id_ in drawn:
            weight = tail_mass / total / draws
            entries.append((id_, weight, weight * math.exp(1 - (next(levels) + (id_ % 16 - 7.5) / 16) / 3)))
        yield entries, math.exp(-(label - 1) / 16) / total


@pytest.mark.parametrize("kind", KINDS)
def test_the_format_page_is_enough_to_read_it(kind):
    frames = [
        frame
        for path in sorted(Path(kind).glob("shards/*.arrow"))
        for frame in pa.ipc.open_file(path).read_all()["targets"].to_pylist()
    ]
    for frame, document in zip(frames, cachepipe.open_cache(kind), strict=True):
        for row, (entries, label) in enumerate(rows_by_the_format_page(frame)):
            read, (ids, weights, probs) = document.targets[row], zip(*entries, strict=True)
            logprobs = read.log_weights + (read.log_counts if kind == "sample" else 0)
            assert read.ids[0, : len(ids)].tolist() == list(ids)
            assert read.log_weights[0, : len(ids)].exp().tolist() == pytest.approx(weights, rel=1e-5)
            assert logprobs[0, : len(ids)].exp().tolist() == pytest.approx(probs, rel=1e-5)
            assert read.label_logprobs.exp().item() == pytest.approx(label, rel=1e-5)

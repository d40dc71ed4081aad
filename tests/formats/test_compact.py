"""Caches in "int4/1" and "int2/1" must open in every later release. Never rewrite the files in `compact/`."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cachepipe
from tests.commands import run
from tests.formats.make import known_values
from tests.formats.make_compact import KINDS

STORED = Path(__file__).parent / "compact"
LEVELS = {2: [0.4528, 1.5104], 4: [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_cache_gives_its_known_values(kind, tmp_path):
    cache = shutil.copytree(STORED / kind, tmp_path / kind)
    assert run("inspect", cache)["ok"]
    for ours, theirs in zip(known_values(cache), json.loads((STORED / "known.json").read_text())[kind], strict=True):
        assert ours["text"] == theirs["text"] and ours["numbers"] == pytest.approx(theirs["numbers"], abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_format_page_is_enough_to_read_it(kind):
    bits, rows = int(kind[-1]), []
    levels = sorted(sign * level for level in LEVELS[bits] for sign in (-1, 1))
    for path in sorted((STORED / kind).glob("shards/**/*.safetensors")):
        codes, scales, means, spreads = (
            load_file(path)[f"hidden.0{end}"] for end in ("", ".scale", ".mean", ".spread")
        )
        width = len(means)
        for row, scale in zip(codes.tolist(), scales, strict=True):
            values = [levels[int.from_bytes(row, "little") >> bits * k & 2**bits - 1] for k in range(width)]
            angles = [[2 * math.pi * j * k / width for k in range(width)] for j in range(width)]
            turned = [
                sum(v * (math.cos(a) + math.sin(a)) for v, a in zip(values, each, strict=True)) for each in angles
            ]
            rows.append(torch.tensor(turned) / math.sqrt(width) * scale * spreads + means)
    found = torch.cat([document.hidden["0"] for document in cachepipe.open_cache(STORED / kind)])
    torch.testing.assert_close(found, torch.stack(rows))

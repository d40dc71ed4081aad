import random

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def teacher(saved):
    return saved(num_hidden_layers=4)


@pytest.fixture(scope="session")
def short_rows(tmp_path_factory):
    """Documents from 2 tokens up, with masks of every shape."""
    rng, rows = random.Random(0), []
    for length in (2, 3, 9, 4, 14, 11, 5, 12):
        mask = [0, *(int(rng.random() < 0.65) for _ in range(length - 2)), 1]
        rows.append({"input_ids": [rng.randrange(3, tiny.VOCAB) for _ in range(length)], "loss_mask": mask})
    return tiny.write_rows(tmp_path_factory.mktemp("short") / "rows.jsonl", rows)


@pytest.fixture
def job(cached, teacher, tmp_path):
    cache = cached(teacher, for_draft=True)
    return {"manifest": cache, "out": tmp_path / "run", "steps": 4, "batch_tokens": 150, "vocab_size": 96}

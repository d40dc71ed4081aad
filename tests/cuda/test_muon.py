"""Muon on one GPU."""

import pytest

from tests.commands import metrics, run
from tests.cuda.gpu import NEEDS_GPU

pytestmark = NEEDS_GPU


def test_muon_follows_the_cpu(saved, cached, tmp_path):
    job = {"manifest": cached(), "student": saved(seed=1, initializer_range=0.1), "steps": 3, "lr": 0.01}
    for device in ("cpu", "cuda:0"):
        settings = {"optimizer.name": "muon", "student.devices": device, "eval.max_tokens": 0}
        run("train", out=tmp_path / device, batch_tokens=200, set=settings, **job)
    on_cpu, on_gpu = ([line["loss"] for line in metrics(tmp_path / device)] for device in ("cpu", "cuda:0"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)

"""`eval` of a draft on a GPU."""

import pytest

from tests.commands import run
from tests.cuda.gpu import FUSED, NEEDS_GPU

pytestmark = NEEDS_GPU


def test_a_draft_scores_on_a_gpu_as_on_the_cpu(model, cached, tmp_path):
    cache = cached(model, for_draft="dspark", max_rows=4, eval_fraction=0, workers=1)
    settings = {"draft.devices": "cpu", "draft.markov_rank": 8}
    draft = run("draft", manifest=cache, out=tmp_path / "run", steps=1, depth=2, blocks=1, set=settings)["model"]
    gpu, cpu = (
        run("eval", manifest=cache, student=draft, split="all", set={"student.devices": device})
        for device in ("cuda:0", "cpu")
    )
    assert FUSED in gpu.err and FUSED not in cpu.err and gpu["greedy_share"] == cpu["greedy_share"]
    assert gpu["accepted_length"] == pytest.approx(cpu["accepted_length"], abs=0.03)

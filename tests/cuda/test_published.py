"""The variants of published drafts on a GPU."""

import pytest

from tests.commands import metrics, run
from tests.cuda.gpu import NEEDS_GPU
from tests.draft.test_published import SLIDING, WIDTH, YARN, publish, random_weights, speculators

pytestmark = NEEDS_GPU


def test_a_windowed_qwen3_eagle_in_bf16_follows_one_on_the_cpu(saved, cached, tmp_path):
    blocks = {"layer_types": [SLIDING], "sliding_window": 5, "rope_scaling": YARN}
    tensors = random_weights(is_eagle=True, more={"input_norm": (3 * WIDTH,)})
    job = {"init": publish(tmp_path / "init", speculators("eagle3", blocks, norm_before_fc=True), tensors), "depth": 2}
    job["manifest"] = cached(saved(num_hidden_layers=4), for_draft=True, workers=1)
    for device in ("cpu", "cuda:0"):
        run("draft", out=tmp_path / device, steps=2, batch_tokens=60, set={"draft.devices": device}, **job)
    on_cpu, on_gpu = ([line["loss"] for line in metrics(tmp_path / device)] for device in ("cpu", "cuda:0"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)

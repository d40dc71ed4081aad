"""Writes a stopped int4 run of a mixture of experts: `python -m tests.formats.make_float_experts FOLDER`.

Run it with a release that left fused experts in floats. It uses the cache of `before-sharing/`.
"""

import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from tests import tiny
from tests.commands import metrics, run

CACHE = Path(__file__).parent / "before-sharing/cache"
RUN = {"manifest": "cache", "student": "student", "steps": 3, "batch_tokens": 150, "quantize": "int4"}
RUN |= {"set": {"eval.max_tokens": 0, "student.group_size": 16, "student.trainable": "o_proj,experts.down_proj"}}


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    shutil.copytree(CACHE, "cache")
    tiny.model("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True).bfloat16().save_pretrained("student")
    tiny.tokenizer().save_pretrained("student")
    run("train", out="unbroken", **RUN)
    Path("known.json").write_text(json.dumps([line["loss"] for line in metrics(Path("unbroken"))]) + "\n")
    steps = count(1)
    with register_optimizer_step_post_hook(
        lambda *_: (next(steps) == 2 and signal.raise_signal(signal.SIGTERM)) or None
    ):
        run("train", out="run", code=1, **RUN)
    for name in ("unbroken", "cache"):
        shutil.rmtree(name)
    for name in ("experiments.jsonl", "run/train.log"):
        Path(name).unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

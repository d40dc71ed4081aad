"""Writes stopped work on rows that later releases read differently: `python make_first_rules.py FOLDER`.

Run it with a release that has only the first row rules on PYTHONPATH. It uses the models of `1/`.
"""

import gzip
import json
import os
import shutil
import signal
import sys
import time
from itertools import count
from pathlib import Path

import xxhash
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import cachepipe
from tests import tiny
from tests.commands import metrics, run

HERE = Path(__file__).resolve().parent
MODELS = [HERE / "1" / name for name in ("teacher", "student")]
TEMPLATE = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ '!' if enable_thinking is false else '' }}")
DATA = {"data": ["rows.jsonl", "rows.jsonl.gz"], "skip_bad_rows": True, "chat_template": "template.jinja"}
CACHE = DATA | {"teacher": "teacher", "eval_fraction": 0.2, "unit_rows": 8, "top_k": 2}
SAMPLE = DATA | {"student": "student", "max_new_tokens": 2, "set": {"sample.batch_size": 1, "sample.temperature": 0}}
ROUNDS = DATA | {"teacher": "teacher", "student": "student", "eval_fraction": 0.2, "lr": 0.01, "rounds": 4}
ROUNDS |= {"prompts": 6, "fixed_share": 1, "set": {"optimizer.eps": 1e-3, "eval.max_tokens": 0}}


def documents(folder):
    return [
        [doc.source, doc.split, doc.input_ids.tolist(), doc.loss_mask.nonzero()[:, 0].tolist()]
        for doc in cachepipe.open_cache(folder)
    ]


def losses(out):
    return [line["loss"] for line in metrics(Path(out))]


def write_inputs():
    more = [
        {"instruction": "What colour?", "context": "It is green.", "output": "Green."},
        {"question": "Name a gas.", "answer": "Neon."},
        {"system_prompt": "Be brief.", "prompt": "Name a gas.", "completion": "Neon."},
    ]
    text = "".join(json.dumps(row) + "\n" for row in more)
    text += "".join(path.read_text() for path in sorted((HERE.parent / "data" / "inputs").glob("*.jsonl")))
    Path("rows.jsonl").write_text(text)
    Path("rows.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    Path("template.jinja").write_text(TEMPLATE)


def stop_when(pattern):
    stopped = []

    def hook(*_):
        time.sleep(0.01)  # the writer keeps up
        if not stopped and list(Path().glob(pattern)):
            stopped.append(True)
            signal.raise_signal(signal.SIGTERM)

    return register_module_forward_hook(hook)


def make_relative(path):
    """Take this machine's paths out of a JSON file, and renew its checksum if it has one."""
    if (folder := f"{Path.cwd()}/") in path.read_text():
        fields = json.loads(path.read_text().replace(folder, ""))
        if fields.pop("checksum", None):
            canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
            fields = {"checksum": xxhash.xxh3_128_hexdigest(canonical.encode()), **fields}
        path.write_text(json.dumps(fields, indent=1) + "\n")


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    for model in MODELS:
        shutil.copytree(model, model.name)
    write_inputs()
    with stop_when("half-written/commits/0*.json"):
        run("cache", out="half-written", code=1, **CACHE)
    run("cache", out="finished", **CACHE | {"unit_rows": 64})
    run("sample", out="unbroken.jsonl", **SAMPLE)
    with stop_when("answers.jsonl.state"):
        run("sample", out="answers.jsonl", code=1, **SAMPLE)
    run("rounds", out="unbroken", **ROUNDS)
    steps = count(1)
    with register_optimizer_step_post_hook(
        lambda *_: (next(steps) == 1 and signal.raise_signal(signal.SIGTERM)) or None
    ):
        run("rounds", out="rounds", code=1, **ROUNDS)
    Path("known.json").write_text(json.dumps({"documents": documents("finished"), "losses": losses("unbroken")}) + "\n")
    for name in ("rounds/best", "rounds/train.log", "rounds/.lock", "experiments.jsonl", "unbroken.jsonl.state"):
        Path(name).unlink(missing_ok=True)
    for path in ("unbroken", "teacher", "student", *Path("rounds").glob("best-*"), *Path().glob("rounds/rounds-cache")):
        shutil.rmtree(path)
    for path in Path().rglob("*.json"):
        make_relative(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

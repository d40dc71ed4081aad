"""Running the command line, in this process or in another, and reading what it left."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

from click.testing import CliRunner
from safetensors.torch import load_file

import cachepipe
from cachepipe.cli.main import main


@dataclass
class Ran:
    code: int
    out: str
    err: str

    def __getitem__(self, key):
        return json.loads(self.out)[key]


def arguments(command, *positional, set=None, **flags):
    words = [command, *map(str, positional)]
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            words += [flag] if item is True else [] if item in (None,) or item is False else [flag, str(item)]
    brief = {"log.example_tokens": 2} if command in ("train", "rounds") else {}  # 32 take a third of a tiny run
    return words + assignments(brief | (set or {}))


def assignments(settings, prefix=""):
    words = []
    for key, value in settings.items():
        nested = isinstance(value, dict)
        words += (
            assignments(value, f"{prefix}{key}.")
            if nested
            else ["--set", f"{prefix}{key}={json.dumps(value, default=str)}"]
        )
    return words


def run(command, *positional, code=0, json=True, **flags):
    result = CliRunner().invoke(main, arguments(command, *positional, json=json, **flags), catch_exceptions=False)
    assert result.exit_code == code, result.stderr + result.stdout
    assert "Traceback" not in result.stderr
    return Ran(result.exit_code, result.stdout, result.stderr)


def start(command, *positional, launcher=(), env=None, **flags):
    words = [sys.executable, *launcher, "-m", "cachepipe", *arguments(command, *positional, **flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, text=True, env=env, start_new_session=True, **pipes)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(count):
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def finish(process, code=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == code, err
    assert "Traceback" not in err, err
    return Ran(process.returncode, out, err)


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def weights(out):
    return load_file(out / "final" / "model.safetensors")


def metrics(out, kind="train"):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def contents(manifest, **options):
    """All that a cache says, in a form that `==` compares."""
    return [
        (
            doc.source,
            doc.split,
            doc.input_ids.tolist(),
            doc.loss_mask.tolist(),
            doc.targets and doc.targets.dense().tolist(),
        )
        for doc in cachepipe.open_cache(manifest, **options)
    ]

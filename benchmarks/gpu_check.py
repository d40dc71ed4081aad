"""Run the CUDA tests and benchmarks without a network, and write a report in Markdown to paste into an issue.

With no part named, the smoke test runs first, and the others only if it passes. Each part is stopped before 8 minutes.
Every result is appended to --out as soon as it is known. The report names no host, and has ~ for the home folder.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

PACKAGES = ("cachepipe", "torch", "triton", "transformers", "accelerate", "torchao", "peft", "liger-kernel")
LIMIT_SECONDS = 460
_SMOKE, _TWO_GPUS = "test_the_main_job", "test_ranks or other_gpus or spans_two"


def tests(*files, only=f"not ({_TWO_GPUS} or {_SMOKE})"):
    """This module's hooks print the results, in place of pytest's own output."""
    paths = [each if "/" in each else f"tests/cuda/test_{each}.py" for each in files]
    return [
        "pytest",
        "-p",
        "benchmarks.gpu_check",
        "-p",
        "no:terminal",
        "-o",
        "addopts=--import-mode=importlib",
        "-k",
        only,
        *paths,
    ]


PARTS = {  # name -> the arguments of `python -m`
    "smoke": tests("commands", only=_SMOKE),
    "step": ["benchmarks.gpu_step"],
    "commands": tests("commands", "downloads"),
    "blocks": tests("fused_blocks", "sparsify"),
    "losses": tests("loss"),
    "teachers": tests("teacher", "prefixes", "constraints"),
    "students": tests("training", "muon", "quantization", "images"),
    "drafts": tests("drafts", "published", "draft_eval"),
    "ranks": tests("ranks", "commands", "teacher", only=_TWO_GPUS),
    "loss-speed": ["benchmarks.loss", "--tokens", "8192"],
    "speed": ["benchmarks.speed", "--chats-a-step", "48"],
    "memory": ["benchmarks.memory", "--only", "window", "estimate"],
}
LARGE_PARTS = {
    f"large-{name}": ["benchmarks.large", "--only", name]
    for name in ("caches", "training", "evaluation", "on_policy", "drafts")
}
_outcomes = Counter()


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.outcome] += 1
        reason = f": {report.longrepr[2].removeprefix('Skipped: ')}" if report.skipped else ""
        lines = report.longreprtext.splitlines() if report.failed else []
        # The error's first lines say the most, and pytest's explanation can be of any length. The last line says where.
        error = [line for line in lines if line.startswith((">", "E "))][:12] or lines[-12:-1]
        name = report.nodeid.rpartition("/")[2]
        print(
            f"{report.outcome} {name} ({report.duration:.0f} s){reason}", *error, *lines[-1:], sep="\n    ", flush=True
        )


def pytest_collectreport(report):
    if report.failed:
        print(f"failed to load {report.nodeid}", *report.longreprtext.splitlines()[-12:], sep="\n    ", flush=True)


def pytest_sessionfinish():
    print(", ".join(f"{count} {outcome}" for outcome, count in _outcomes.items()), flush=True)


def machine():
    """Describe the GPUs and the packages."""
    import torch

    gpus = Counter(
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    )
    if not gpus:
        sys.exit(f"torch {torch.__version__} sees no GPU here. docs/install.md says how to install for one.")
    installed = {re.sub("_", "-", each.name): each.version for each in metadata.distributions()}
    failed, commit = subprocess.getstatusoutput("git describe --always --dirty")
    return [
        f"- GPUs: {', '.join(f'{count} x {name}' for name, count in gpus.items())}",
        f"- CUDA {torch.version.cuda}, Python {platform.python_version()}, commit {'unknown' if failed else commit}",
        "- " + ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES),
    ]


def run_part(name, words, write, limit=LIMIT_SECONDS):
    """Run one part in a process of its own, and `write` its lines as they come. Returns whether it passed."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: 2 if name == "ranks" else 1]
    env = {"CACHEPIPE_TEST_GPU": "real"} | os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    pipes, started, errors = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}, time.monotonic(), []
    write(f"### {name}", "")
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *words], env=env, text=True, start_new_session=True, **pipes
    ) as process:

        def stop():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer, reader = threading.Timer(limit, stop), threading.Thread(target=errors.extend, args=[process.stderr])
        timer.start()
        reader.start()
        try:
            for line in process.stdout:
                write(f"    {line.rstrip()}")  # indented, it is a block of code that no text can end
            code = process.wait()
        finally:
            timer.cancel()
            stop()
            reader.join()
    seconds = time.monotonic() - started
    shown = errors[-12:] if code else [line for line in errors if line.startswith("Warning:")]
    verdict = "passed" if not code else "FAILED" if seconds < limit else "STOPPED, unfinished,"
    write(*(f"    {line.rstrip()}" for line in shown), "", f"**{name} {verdict} after {seconds:.0f} s.**", "")
    return not code


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    every = PARTS | LARGE_PARTS
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"run only these: {', '.join(every)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="the report, which is appended to")
    parser.add_argument("--large", action="store_true", help="also run the commands on models of up to 8B")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in every]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(every)}")

    def write(*lines):
        text = "".join(f"{line}\n" for line in lines).replace(str(Path.home()), "~")
        with options.out.open("a") as report:
            report.write(text)
        print(text, end="", flush=True)

    if missing := [name for name in ("pytest", "peft") if not util.find_spec(name)]:
        sys.exit(f"The tests need {' and '.join(missing)}. Run: {sys.executable} -m pip install '.[dev]'")
    described, failed = machine(), []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    write("## gpu-check", "", *described, "")
    names = list(dict.fromkeys([*(options.parts or PARTS), *(LARGE_PARTS if options.large else ())]))
    for index, name in enumerate(names):
        try:
            passed = run_part(name, every[name], write)
        except KeyboardInterrupt:
            write("", f"**gpu-check was interrupted. These parts are left: {' '.join(names[index:])}.**", "")
            sys.exit(130)
        if not passed:
            failed.append(name)
            if name == "smoke" and not options.parts:
                break
    write(f"**gpu-check {'failed in ' + ', '.join(failed) if failed else 'passed'}.**", "")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

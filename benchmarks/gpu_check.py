"""Run the CUDA tests and benchmarks, and print a report in Markdown to paste into an issue.

The report goes to stdout and to --out, and all else to stderr. It names no host, and has ~ for the home folder.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import torch

PACKAGES = ("cachepipe", "torch", "triton", "transformers", "accelerate", "torchao", "peft", "liger-kernel")
BENCHMARKS = ("loss --tokens 8192", "speed --chats-a-step 48", "memory --only window estimate")
OFFLINE = {"HF_HUB_OFFLINE": "1", "CACHEPIPE_TEST_GPU": "1"}


def machine():
    gpus = Counter(
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    )
    installed = {each.name: each.version for each in metadata.distributions()}
    git = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True, check=False)
    return [
        f"- GPUs: {', '.join(f'{count} x {name}' for name, count in gpus.items())}",
        f"- CUDA {torch.version.cuda}, Python {platform.python_version()}, commit {git.stdout.strip() or 'unknown'}",
        "- " + ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES),
    ]


def quoted(text):
    """A block of code that the text cannot end early."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return [fence, text.strip().replace(str(Path.home()), "~"), fence, ""]


def outcomes(junit):
    """A table of outcomes for each file, the reasons for skips, and the end of each failure."""
    counts, skips, failures = defaultdict(Counter), Counter(), []
    for case in ElementTree.parse(junit).iter("testcase"):
        problem = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcome = "passed" if problem is None else "skipped" if problem.tag == "skipped" else "failed"
        counts[case.get("classname")][outcome] += 1
        if outcome == "skipped":
            skips[problem.get("message")] += 1
        elif outcome == "failed":
            failures.append("\n".join([case.get("name"), *(problem.text or "").splitlines()[-12:]]))
    lines = ["| file | passed | failed | skipped |", "|---|---|---|---|"]
    lines += [f"| {name} | {each['passed']} | {each['failed']} | {each['skipped']} |" for name, each in counts.items()]
    lines += ["", *(f"- {count} skipped: {reason}" for reason, count in skips.items()), ""]
    return lines + [line for failure in failures[:15] for line in quoted(failure)]


def run_tests(*selection):
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        command = [sys.executable, "-m", "pytest", *selection, "--tb=short", f"--junitxml={junit}"]
        code = subprocess.run(command, env=os.environ | OFFLINE, stdout=sys.stderr, check=False).returncode
        return code, outcomes(junit) if junit.exists() else [f"pytest ended with exit code {code}.", ""]


def run_benchmark(words):
    command = [sys.executable, "-m", *f"benchmarks.{words}".split()]
    print(f"Running the benchmark {words}", file=sys.stderr)
    ran = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True, check=False)
    failure = "\n".join(["FAILED", *ran.stderr.splitlines()[-12:]]) if ran.returncode else ""
    return ran.returncode, quoted(ran.stdout + failure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--large", action="store_true", help="also run every command on models of up to 8B")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here.")
    sections = {"Tests": run_tests("-m", "cuda", "tests/cuda")}
    sections |= {words: run_benchmark(words) for words in (*BENCHMARKS, *["large"] * options.large)}
    failed = [name for name, (code, _) in sections.items() if code]
    lines = [f"## gpu-check: {'failed in ' + ', '.join(failed) if failed else 'passed'}", "", *machine(), ""]
    for name, (_, section) in sections.items():
        lines += [f"### {name}", "", *section]
    options.out.write_text(report := "\n".join(lines))
    print(report)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

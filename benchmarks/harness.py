"""Timing contenders in turn within one run, and reporting ratios with their spread."""

import argparse
import ctypes
import gc
import importlib.util
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    made.add_argument("--repeats", type=int, default=5)
    return made


def command(*words):
    """Run a cachepipe command as a user would, and give its JSON."""
    return json.loads(subprocess.check_output([sys.executable, "-m", "cachepipe", *map(str, words), "--json"]))


def measured_command(*words):
    """Run a cachepipe command, and give its JSON and its peak resident bytes."""
    # A small process in between, since a child's peak would start at the size of this one.
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    arguments = [sys.executable, "-c", report, sys.executable, "-m", "cachepipe", *map(str, words), "--json"]
    result, peak = subprocess.check_output(arguments).splitlines()
    return json.loads(result), 1024 * int(peak)


def run_parts(description, parts):
    """Run the functions that --only names, each with the options and a temporary folder."""
    by_name, made = {part.__name__: part for part in parts}, parser(description)
    made.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    options = made.parse_args()
    describe(options.device)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            by_name[name](options, Path(folder))


def compute_dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def describe(device):
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    print(f"# {name}, {compute_dtype(device)}, torch {torch.__version__}", flush=True)


def has_liger(device):
    found = importlib.util.find_spec("liger_kernel")
    if device.type == "cuda" and not found:
        print("against Liger | NOT MEASURED | liger-kernel is not installed", flush=True)
    return device.type == "cuda" and bool(found)


def timed(function, device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def interleaved(contenders, device, repeats, warm_up=1):
    """name -> seconds of each repeat. They alternate, so that drift in the machine's speed hits all alike."""
    seconds = {name: [] for name in contenders}
    for repeat in range(warm_up + repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            seconds[name].append(timed(contenders[name], device))
    return {name: values[warm_up:] for name, values in seconds.items()}


def ratios(numerators, denominators):
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def report(name, values, *, at_most=None, at_least=None, note=""):
    """The median, the range of the repeats, and whether the median meets its target."""
    values = values if isinstance(values, list) else [values]
    median, verdict = statistics.median(values), ""
    if at_most is not None:
        verdict = f"target <= {at_most:g}: {'met' if median <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target >= {at_least:g}: {'met' if median >= at_least else 'MISSED'}"
    spread = f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
    print(" | ".join(part for part in (name, f"{median:.4g}{spread}", verdict, note) if part), flush=True)


def peak_bytes(function, device):
    """How far memory rises above its level before the call. On a CPU it is resident memory, and needs Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _status("VmRSS")
    function()
    return _status("VmHWM") - before


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

"""Stage one under seeded kills and failed writes, and `inspect` under flipped bits. Exits with 1 on any miss."""

import argparse
import errno
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import cachepipe
from cachepipe.cache.verify import verify_named
from cachepipe.config.recipe import load_recipe
from cachepipe.config.storage import StorageSettings
from cachepipe.teacher.run import build_cache
from tests import tiny

FAILED_WRITE = 3  # a worker's exit code


def documents(folder):
    return [
        (
            doc.source,
            doc.split,
            *(each.numpy().tobytes() for each in (doc.input_ids, doc.loss_mask, doc.targets.dense(), doc.hidden["0"])),
        )
        for doc in cachepipe.open_cache(folder)
    ]


def sabotage(fault, after):
    """Make this process's next file operation, after so many good ones, go wrong."""
    calls = iter(range(1, sys.maxsize))

    def wrapped(operation):
        def attempt(*args, **kwargs):
            if next(calls) == after:
                if fault == "kill at a file operation":
                    os.kill(os.getpid(), signal.SIGKILL)
                code = errno.ENOSPC if fault == "disk full" else errno.EIO
                raise OSError(code, os.strerror(code))
            return operation(*args, **kwargs)

        return attempt

    for name in ("fsync", "link", "replace"):
        setattr(os, name, wrapped(getattr(os, name)))


def start_worker(flags, fault, after):
    """Each worker is a forked process with its own node rank, which spares importing torch a few hundred times."""
    if pid := os.fork():
        return pid
    try:
        if fault != "kill at a random time":
            sabotage(fault, after)
        build_cache(load_recipe(flags=flags))
        os._exit(0)
    except (cachepipe.CachepipeError, OSError) as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EIO)):
            os._exit(FAILED_WRITE)
        print(error, file=sys.stderr)
    finally:
        os._exit(1)


def survive(flags, expected, rounds, rng):
    """A round is a run of 1 to 4 workers in which at least one is struck. A finished cache is checked and replaced."""
    out, struck, hit_rounds, finished = Path(flags["cache.out"]), Counter(), 0, 0
    while hit_rounds < rounds:
        count = rng.randint(1, 4)
        faults = rng.choices(["kill at a random time", "kill at a file operation", "disk full", "I/O error"], k=count)
        workers = [
            start_worker(flags | {"cache.nodes": count, "cache.node_rank": rank}, fault, rng.randint(1, 30))
            for rank, fault in enumerate(faults)
        ]
        for pid, fault in zip(workers, faults, strict=True):
            if fault == "kill at a random time":
                time.sleep(rng.uniform(0.05, 0.5))
                os.kill(pid, signal.SIGKILL)
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in workers]
        assert set(codes) <= {0, FAILED_WRITE, -signal.SIGKILL}, "a worker failed of its own accord"
        struck.update(fault for fault, code in zip(faults, codes, strict=True) if code)
        hit_rounds += any(codes)
        if hit_rounds == rounds:
            build_cache(load_recipe(flags=flags))
        if (out / "manifest.json").exists():
            assert documents(out) == expected and not verify_named(str(out), StorageSettings(), quick=False).problems
            finished += 1
            shutil.rmtree(out)
    print(f"{hit_rounds} runs struck, {struck.total()} workers in all: {dict(struck)}")
    print(f"{finished} caches finished, each with the documents of an unbroken run")


def detect(folder, flips, rng):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    groups = [[path for path in files if (path.suffix == ".json") == is_json] for is_json in (False, True)]
    named = 0
    for index in range(flips):
        path = rng.choice(groups[index % 2])
        original = path.read_bytes()
        damaged = bytearray(original)
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        named += any(
            str(path) in problem for problem in verify_named(str(folder), StorageSettings(), quick=False).problems
        )
        path.write_bytes(original)
    print(f"{named} of {flips} flipped bits detected with the file named, half in data and half in metadata")
    assert named == flips


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--flips", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny.model().save_pretrained(folder / "teacher")
        tiny.tokenizer().save_pretrained(folder / "teacher")
        flags = {
            "teacher.model": str(folder / "teacher"),
            "teacher.devices": "cpu",
            "data.sources": str(tiny.write_rows(folder / "rows.jsonl", tiny.rows(300))),
            "cache.hidden": "0",
            "cache.unit_rows": 4,
            "cache.shard_size": 30_000,
        }
        build_cache(load_recipe(flags=flags | {"cache.out": str(folder / "unbroken")}))
        survive(flags | {"cache.out": str(folder / "struck")}, documents(folder / "unbroken"), options.faults, rng)
        build_cache(load_recipe(flags=flags | {"cache.out": str(folder / "small"), "data.max_rows": 12}))
        detect(folder / "small", options.flips, rng)


if __name__ == "__main__":
    main()

"""Distil SmolLM2-135M-Instruct into its own quantised copy, against rounding alone and fine-tuning on the text.

Every figure is the forward KL from the fp32 model's whole distribution, on held-out replies. Students train in bf16
with the default learning rate, and are measured in fp32.
"""

import argparse
from pathlib import Path

import cachepipe
from benchmarks.harness import report
from benchmarks.methods import SMALL
from cachepipe.config.schemes import SCHEMES

CASES = {name: {"quantize": name} for name in SCHEMES} | {"nvfp4-weights": {"quantize": "nvfp4", "weight_only": True}}
TARGETS = {"bucket": {"tail": "bucket"}, "sampled": {}, "exact": {"exact": True}}
WITH_EVERY_TARGET = ("fp8", "nvfp4")


def cache(options, name):
    flags = {"prompt_field": "question", "reply_field": "answer", "max_rows": options.rows, "eval_fraction": 0.2}
    dtype = {"teacher.dtype": "fp32" if name == "exact" else "bf16"}
    out = options.work / f"cache-{name}"
    return cachepipe.build_cache(teacher=SMALL, data=options.data, out=out, settings=dtype, **flags, **TARGETS[name])


def train(options, case, name, target, **flags):
    settings = {"student.dtype": "bf16", "eval.max_tokens": 0, "log.example_tokens": 0}
    flags |= {"manifest": cache(options, target), "out": options.work / f"{case}-{name}", "batch_tokens": 512}
    return cachepipe.train(student=SMALL, settings=settings, **CASES[case], **flags)


def measure(options, case):
    runs = {
        "rounding alone": train(options, case, "rounded", "bucket", steps=1, lr=0),
        "the text alone": train(options, case, "text", "bucket", ce_weight=1),
    }
    for target in TARGETS if case in WITH_EVERY_TARGET else ["bucket"]:
        runs[f"{target} targets"] = train(options, case, target, target)
    students = cachepipe.evaluate(manifest=cache(options, "exact"), student=list(runs.values())).students
    run = runs["bucket targets"]
    print(f"# {case}: {run.steps} steps, {run.tokens:,} tokens, {students[0].loss_tokens:,} held-out tokens")
    for name, each in zip(runs, students, strict=True):
        note = ""
        if difference := each.difference:
            error = difference.standard_errors["forward_kl"]
            verdict = "lower" if difference.forward_kl < -error else "NOT lower"
            note = f"{difference.forward_kl:+.5f}, paired standard error {error:.5f}: {verdict}"
        report(f"{case}, {name}", each.forward_kl, note=note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep and resume the work in")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, default=100)
    options = parser.parse_args()
    for case in options.only:
        measure(options, case)


if __name__ == "__main__":
    main()

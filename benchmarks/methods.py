"""Measure the methods with real weights: cache size, exact targets, a MoE and on-policy rounds."""

import argparse
import tempfile
from pathlib import Path

import cachepipe
from benchmarks.harness import command, report
from cachepipe.cache.format.sparse_codecs import encode_sparse_1, encode_sparse_2

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FIELDS = ["--prompt-field", "question", "--reply-field", "answer"]


def size(data, folder):
    """Measure the default cache's bytes a token on web text, and how close `eval` from it comes to dense values."""
    cache = command("cache", "--teacher", LARGE, "--data", data, "--out", folder / "cache", "--eval-fraction", 0.05)
    report("bytes a token", cache["bytes_per_token"], at_most=52, note=f"{cache['loss_tokens']} tokens")
    # The same documents and draws in the older codec. Nothing else in a shard differs.
    targets = (document.targets for document in cachepipe.open_cache(folder / "cache"))
    added = sum(len(*encode_sparse_2(each, [len(each)])) - len(*encode_sparse_1(each, [len(each)])) for each in targets)
    older = cache["bytes_per_token"] - added / cache["loss_tokens"]
    report("bytes / those of sparse/1", cache["bytes_per_token"] / older, at_most=1.13, note=f"{older:.1f} a token")
    dense = command("eval", "--manifest", folder / "cache", "--student", SMALL, "--teacher", LARGE)
    for name in ("forward_kl", "jsd", "tvd", "skew_kl", "teacher_cross_entropy"):
        sparse, target = dense["from_cache"][name], 0.02 if name == "forward_kl" else 0.03
        note = f"{sparse:.4f} against {dense[name]:.4f}, on {dense['loss_tokens']} tokens"
        report(f"relative error of {name} from the cache", abs(sparse / dense[name] - 1), at_most=target, note=note)
    itself = command("eval", "--manifest", folder / "cache", "--student", LARGE, "--max-tokens", 4096)
    report("the teacher's KL to itself", itself["forward_kl"], at_most=0.002)
    report("the teacher's total variation to itself", itself["tvd"], at_most=0.02)


def exact(data, folder):
    """Measure the KL between an int8 exact cache and its live teacher."""
    for index, teacher in enumerate([LARGE, "openai-community/gpt2"]):
        flags = ["--exact", "--set", "cache.exact_dtype=int8", "--max-rows", 6, "--unit-rows", 6, "--max-length", 512]
        cache = command("cache", "--teacher", teacher, "--data", data, "--out", folder / str(index), *flags)
        itself = command("eval", "--manifest", folder / str(index), "--student", teacher, "--split", "all")
        note = f"{cache['bytes_per_token']:.0f} bytes a token, {itself['loss_tokens']} tokens"
        report(f"KL of an int8 exact cache, {teacher}", itself["forward_kl"], at_most=0.0005, note=note)


def moe(data, folder):
    """Measure a real mixture of experts' KL to its own default cache, in fp32 and in bf16."""
    for dtype in ("fp32", "bf16"):
        flags = ["--max-rows", 8, "--unit-rows", 4, "--max-length", 512, "--set", f"teacher.dtype={dtype}"]
        cache = command("cache", "--teacher", MOE, "--data", data, "--out", folder / dtype, *flags)
        itself = command("eval", "--manifest", folder / dtype, "--student", MOE, "--split", "all")
        note = f"{cache['bytes_per_token']:.0f} bytes a token, {itself['loss_tokens']} tokens"
        report(f"the fp32 teacher's KL to its {dtype} cache", itself["forward_kl"], note=note)


def rounds(data, folder, student=SMALL):
    """Train on-policy, and report reverse KL on the student's own answers to held-out prompts, before and after."""
    flags = ["--rounds", 12, "--prompts", 6, "--max-new-tokens", 48, "--loss", "reverse_kl", "--lr", 1e-4]
    flags += [*FIELDS, "--eval-fraction", 0.05, "--set", "rounds.eval_prompts=24"]
    run = command("rounds", "--teacher", LARGE, "--student", student, "--data", data, "--out", folder / "run", *flags)
    for metrics in (run["eval_before"], run["eval_after"]):
        report(f"reverse KL at step {metrics['step']}", metrics["reverse_kl"], note=f"{metrics['loss_tokens']} tokens")


def rounds_base(data, folder):
    """Run `rounds` with the base model as the student, which has not yet learned the teacher's way of answering."""
    rounds(data, folder, SMALL.removesuffix("-Instruct"))


def main():
    methods = {method.__name__: method for method in (size, exact, moe, rounds, rounds_base)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=methods)
    parser.add_argument("data", help="JSON Lines: `question` and `answer` for rounds, otherwise `text`")
    parser.add_argument("--work", type=Path, help="a folder to keep and resume the work in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        methods[options.method](options.data, options.work or Path(folder))


if __name__ == "__main__":
    main()

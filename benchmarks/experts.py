"""Compare `prune --experts` with REAP's criterion on a real mixture of experts, which is its own teacher.

REAP (Lasby et al. 2025, arXiv:2510.13999) keeps the experts with the highest mean, over their tokens, of the gate
weight times the norm of their output. Both methods read the same tokens. Every figure is held-out forward KL.
"""

import argparse
import json
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cachepipe
from benchmarks.harness import report
from benchmarks.methods import MOE
from benchmarks.pruning import CHARACTERS
from cachepipe.cache.locate import open_ledger
from cachepipe.config.storage import StorageSettings
from cachepipe.models.transforms.experts import keep_experts
from cachepipe.pruning.runner import training_sample
from tests.tiny import write_rows


@torch.no_grad()
def reap_scores(model, documents):
    """Return each expert's score, [blocks, experts]."""
    sums, counts = torch.zeros(2, model.config.num_hidden_layers, model.config.num_local_experts)

    def add(block, layer, inputs):
        states, chosen, gates = inputs
        each_once = states.repeat_interleave(chosen.shape[1], 0), chosen.reshape(-1, 1), gates.reshape(-1, 1)
        sums[block].index_add_(0, chosen.flatten(), layer.forward(*each_once).float().norm(dim=1))
        counts[block] += chosen.flatten().bincount(minlength=len(counts[block]))

    layers = [block.block_sparse_moe.experts for block in model.model.layers]
    hooks = [layer.register_forward_pre_hook(partial(add, block)) for block, layer in enumerate(layers)]
    for input_ids in documents:
        model.model(input_ids[None])
    for hook in hooks:
        hook.remove()
    return sums / counts.clamp(min=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with `text`")
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep and resume the work in")
    parser.add_argument("--pages", type=int, default=100)
    parser.add_argument("--experts", type=int, nargs="+", default=[24, 16])
    parser.add_argument("--tokens", type=int, default=8192, help="training tokens that guide each method")
    options = parser.parse_args()
    (work := options.work).mkdir(parents=True, exist_ok=True)
    with options.data.open(encoding="utf-8-sig") as file:
        rows = [{"text": json.loads(line)["text"][:CHARACTERS]} for line in islice(file, options.pages)]
    cache, settings = work / "cache", {"student.dtype": "bf16"}
    flags = {"data": write_rows(work / "pages.jsonl", rows), "eval_fraction": 0.2}
    cachepipe.build_cache(teacher=MOE, out=cache, settings={"teacher.dtype": "bf16"}, **flags)

    model = AutoModelForCausalLM.from_pretrained(MOE, dtype=torch.bfloat16)
    if not (work / "reap.pt").exists():
        sample = training_sample(open_ledger(str(cache), StorageSettings()), options.tokens, 0)
        excerpts = sample.trial + sample.calibration
        torch.save(reap_scores(model, [each.input_ids for each in excerpts]), work / "reap.pt")
    for count in options.experts:
        own = cachepipe.prune(
            manifest=cache, student=MOE, experts=count, tokens=options.tokens, out=work / str(count), settings=settings
        )
        by_reap = torch.load(work / "reap.pt").topk(count).indices.sort().values.tolist()
        for name, kept in (("reap", by_reap), ("uncorrected", own.kept_experts)):
            keep_experts(model, kept).save_pretrained(work / f"{name}-{count}")
            AutoTokenizer.from_pretrained(MOE).save_pretrained(work / f"{name}-{count}")
        students = [work / f"reap-{count}", work / f"uncorrected-{count}", own.model]
        reap, *others = cachepipe.evaluate(manifest=cache, student=students, settings=settings).students
        print(f"# {count} experts: {own.parameters:,} parameters, {reap.loss_tokens} held-out tokens")
        for name, each in zip(("without the correction", "prune"), others, strict=True):
            error = each.difference.standard_errors["forward_kl"]
            note = f"{each.forward_kl:.3f} against {reap.forward_kl:.3f}, paired standard error {error:.3f}"
            report(f"{name} / REAP's", each.forward_kl / reap.forward_kl, at_most=1, note=note)


if __name__ == "__main__":
    main()

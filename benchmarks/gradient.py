"""Measure the error of the gradient on the student's final states, against a dense teacher, on 2,048 tokens.

The error is relative, so it depends on the text: it is smaller where the student is further from the teacher. For
comparison, other kinds of target run on the same tokens, written in plain torch without cachepipe.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import cachepipe
from benchmarks.harness import command, report
from benchmarks.methods import LARGE, SMALL

TOKENS, REPEATS = 2048, 8


def sparse_mean(ids, weights, lm_head):
    """Return the weighted mean [N, H] of the rows of `lm_head` [V, H], for `ids` and `weights` [N, W].

    Forward KL's gradient on the final states is the student's mean of these rows minus the teacher's. So the error of
    the gradient is the error of the teacher's mean.
    """
    return (weights[..., None] * lm_head[ids]).sum(1)


def unrounded_rule(teacher_probs, lm_head, top_k=64):
    """Estimate the teacher's mean with cachepipe's default rule, but without the codec's rounding.

    Tokens with probability 1/K or more, and the likeliest one, keep their weight. The tail gets ceil(mass x K) draws of
    equal weight, at evenly spaced points of its CDF after one random offset.
    """
    top, ids = teacher_probs.topk(top_k)
    in_top = (top >= 1 / top_k).index_fill(1, torch.tensor(0), True)
    cdf = teacher_probs.scatter(1, ids, top * ~in_top).double().cumsum(1)
    tail_mass, slots = cdf[:, -1:], torch.arange(top_k)
    draws = (tail_mass * top_k).ceil().clamp(min=1)
    drawn = torch.searchsorted(cdf, (slots + torch.rand(len(cdf), 1)) / draws * tail_mass).clamp(max=len(lm_head) - 1)
    draw_weights = ((slots < draws) * tail_mass / draws).float()
    return sparse_mean(ids, top * in_top, lm_head) + sparse_mean(drawn, draw_weights, lm_head)


def baselines(teacher_probs, student_probs, lm_head):
    """Return, for each kind of target, a list of estimates [N, H] of the teacher's mean. Random kinds give several."""
    top, ids = teacher_probs.topk(32)
    rest, mass = student_probs.scatter(1, ids, 0), top.sum(1, keepdim=True)
    independent = torch.multinomial(teacher_probs, 50 * REPEATS, replacement=True).split(50, 1)
    return {
        "the default's rule, unrounded": [unrounded_rule(teacher_probs, lm_head) for _ in range(REPEATS)],
        "50 independent draws": [sparse_mean(drawn, torch.tensor(1 / 50), lm_head) for drawn in independent],
        # A bucket's gradient is that of a teacher whose tail has the student's shape.
        "top 32 + bucket": [sparse_mean(ids, top, lm_head) + (rest * (1 - mass) / rest.sum(1, keepdim=True)) @ lm_head],
        "top 32, renormalised": [sparse_mean(ids, top / mass, lm_head)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines with `text`")
    parser.add_argument("--top-k", type=int, nargs="+", default=[96], help="budgets to cache with, beside the default")
    options = parser.parse_args()
    torch.manual_seed(0)
    teacher, student = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (LARGE, SMALL))
    lm_head, squared_norms, tokens_left = student.lm_head.weight.detach(), Counter(), TOKENS
    with tempfile.TemporaryDirectory() as folder:
        caches, sizes = {}, {}
        for name, budget in {"default": [], **{f"--top-k {k}": ["--top-k", k] for k in options.top_k}}.items():
            out, flags = Path(folder) / str(len(caches)), ["--max-rows", 8, "--max-length", 257, "--unit-rows", 8]
            sizes[name] = command("cache", "--teacher", LARGE, "--data", options.data, "--out", out, *flags, *budget)
            caches[name] = cachepipe.open_cache(out)
        for versions in zip(*caches.values(), strict=True):
            input_ids = versions[0].input_ids[None, :-1][:, :tokens_left]
            with torch.no_grad():
                states = student.model(input_ids).last_hidden_state[0]
                teacher_probs = teacher(input_ids).logits[0].softmax(1)
            student_probs = (states @ lm_head.T).softmax(1)
            teacher_mean = teacher_probs @ lm_head
            dense = student_probs @ lm_head - teacher_mean
            squared_norms["dense"] += dense.square().sum().item()
            for name, doc in zip(caches, versions, strict=True):
                loss = cachepipe.sparse_kl(states.requires_grad_(), lm_head, doc.targets[:tokens_left])
                squared_norms[name] += (torch.autograd.grad(loss, states)[0] - dense).square().sum().item()
            loss = cachepipe.sparse_kl(states, lm_head, versions[0].targets[:tokens_left], control_variate=True)
            error = torch.autograd.grad(loss, states)[0] - dense
            squared_norms["default, with the control variate"] += error.square().sum().item()
            for name, estimates in baselines(teacher_probs, student_probs, lm_head).items():
                squared_norms[name] += (torch.stack(estimates) - teacher_mean).square().sum().item() / len(estimates)
            tokens_left -= len(states)
            if not tokens_left:
                break
    total = squared_norms.pop("dense")
    for name, error in squared_norms.items():
        note = f"{sizes[name]['bytes_per_token']:.1f} bytes a token" if name in sizes else ""
        target = 0.155 if name == "default" else None
        report(f"gradient error, {name}", (error / total) ** 0.5, at_most=target, note=note)


if __name__ == "__main__":
    main()

"""Without a GPU: the kernel in Triton's interpreter, which needs a process of its own, and through its compiler."""

import os
import subprocess
import sys

import pytest
import torch

from cachepipe import Targets
from cachepipe.losses.fused import checked_kernel
from cachepipe.losses.sweep import Sweep, Term, suits_kernel
from cachepipe.targets import Head


def assert_kernel_matches_torch(device, dtypes):
    kernel = checked_kernel(device)
    assert kernel
    for seed, (vocab, top_k, temperature) in enumerate(
        [(7, 64, 1.0), (4096, 1, 2.0), (9001, 200, 1.0), (300, 16, 0.5)]
    ):
        torch.manual_seed(seed)
        bias = (
            torch.randn(vocab + 3).index_fill(0, torch.tensor(vocab + 1), -torch.inf).to(device) if seed > 1 else None
        )
        terms = [Term(Targets.from_logits(2 * torch.randn(5, vocab), top_k, temperature=temperature).to(device), 0.6)]
        terms += [Term(torch.randint(vocab, (5,)).to(device), 0.4)] * (temperature == 1)
        for dtype, tolerance in dtypes.items():
            hidden, weight = (torch.randn(rows, 8).to(device, dtype) for rows in (5, vocab + 3))
            head = Head(weight, bias, 0.7, 5.0 if seed % 2 else None)
            sweeps = [Sweep(hidden, head, terms, needs=[True, True, seed > 1], kernel=each) for each in (kernel, None)]
            results = [[each.run(), each.hidden_gradient, each.weight_gradient, each.bias_gradient] for each in sweeps]
            torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_the_kernel_matches_the_torch_path_in_the_interpreter():
    subprocess.run(
        [sys.executable, "-m", "tests.losses.test_kernel"], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "extras"), [(80, "bf16", False), (90, "bf16", True), (90, "fp32", False)]
)
def test_the_kernel_compiles(capability, dtype, extras):
    import triton
    from triton.backends.compiler import GPUTarget

    from cachepipe.losses.kernel import BLOCK, softmax_gradient

    constants = {"HAS_BIAS": extras, "HAS_CAP": extras, "ENTRIES": 128, "BLOCK": BLOCK}
    types = [f"*{dtype}", "*fp32", "*i32", "*fp32", "*fp32", *["i32"] * 3, *["fp32"] * 4, *["constexpr"] * 4]
    source = triton.compiler.ASTSource(
        softmax_gradient, dict(zip(softmax_gradient.arg_names, types, strict=True)), constants
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": 16})
    assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]


def test_a_kernel_that_disagrees_is_not_used(monkeypatch):
    monkeypatch.setattr("cachepipe.losses.kernel.gradient_", lambda products, head, ids, weights, *_: -weights)
    assert checked_kernel.__wrapped__(torch.device("cpu")) is None


def test_the_kernel_takes_only_what_it_computes():
    sampled, labels = Targets.from_logits(torch.randn(2, 9)), torch.zeros(2, dtype=torch.int64)
    assert suits_kernel([Term(sampled), Term(labels)])
    assert not suits_kernel([Term(sampled, divergence="jsd")])
    for other in ({"tail": "bucket"}, {"temperature": 2.0}, {"top_k": 300}):
        assert not suits_kernel([Term(Targets.from_logits(torch.randn(2, 9), **other)), Term(labels)])


if __name__ == "__main__":
    assert_kernel_matches_torch(torch.device("cpu"), {torch.float32: 1e-4, torch.float16: 1e-2})

"""What the GPU paths cost at Qwen3's sizes, without a GPU. Kernels and bytes are counted, and times estimated."""

import argparse
from contextlib import nullcontext
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.counting import GPU, HALF, PEAK, backward, counting
from benchmarks.workload import QWEN3_HEAD_ROWS, QWEN3_VOCAB, qwen3_config
from cachepipe.cache.format.records import TargetsRecord
from cachepipe.cache.format.states import StoredStates
from cachepipe.config.models import DraftSettings
from cachepipe.core.targets import SparseTargets
from cachepipe.draft.eagle3.architecture import Eagle3Architecture
from cachepipe.draft.eagle3.model import Eagle3Model
from cachepipe.draft.objective import DraftObjective
from cachepipe.kernels.blocks import LigerOps
from cachepipe.losses.chunked import Term
from cachepipe.losses.fused import fused_loss
from cachepipe.models.backbone import Backbone
from cachepipe.models.costs import FlopCounter
from cachepipe.models.fused_blocks import FusedBlocks
from cachepipe.producers.teacher.target_builder import sparse_targets
from cachepipe.training.data.collate import LossGroup, MicroBatch, TeacherOutputs

DOCUMENTS, LENGTH = 16, 1024
TOKENS = DOCUMENTS * LENGTH
BLOCKS = {False: "plain", True: "fused"}


def qwen3(size, dtype, *, fused):
    with torch.device("meta"):
        backbone = Backbone(AutoModelForCausalLM.from_config(qwen3_config(size), dtype=dtype).eval(), GPU)
    backbone._use("varlen")
    FusedBlocks(backbone.model, LigerOps(), HALF).switch(fused)
    return backbone


def targets(rows):
    wide, narrow = torch.zeros(rows, 65), torch.zeros(rows)
    return SparseTargets(wide.int(), wide, narrow.int(), narrow, narrow, "sample", 1.0, QWEN3_VOCAB, wide, narrow)


def documents(count=DOCUMENTS, length=LENGTH):
    return [torch.zeros(length, dtype=torch.int64)] * count


def estimate(cost, tokens):
    return (
        f"{cost.kernels:,} kernels; an estimated {1e3 * cost.seconds:.0f} ms, or {tokens / cost.seconds:,.0f} tokens/s"
    )


def count_step(size, *, fused):
    """One step with fp32 weights and AdamW, in which every token is learned. Returns its counter and its MFU."""
    backbone = qwen3(size, torch.float32, fused=fused)
    with counting() as counter:
        with torch.autocast("cuda", HALF):
            final = backbone.run(documents())["final"]
            counter.phase = "loss"
            loss = fused_loss(final, backbone.lm_head(), [Term(targets(TOKENS).to(GPU), control_variate=True)])[0]
        counter.phase = "backward"
        backward(loss)
        # The norm reads the gradients, and the update reads and writes four fp32 values for each weight.
        counter.add("elementwise", 36 * sum(each.numel() for each in backbone.model.parameters()), kernels=30)
    return counter, FlopCounter.of(backbone.model)([LENGTH] * DOCUMENTS, TOKENS) / counter.total().seconds / PEAK


def count_teacher(size, *, fused):
    """One batch of a default cache. Returns its counter, and the bytes that `sparsify` moves over the logits'."""
    backbone = qwen3(size, HALF, fused=fused)
    record = TargetsRecord(kind="sample", top_k=64, codec="sparse/2", vocab_size=QWEN3_VOCAB)
    without_kernel = patch("cachepipe.producers.teacher.target_builder.kernel_works", lambda *_: False)
    with counting() as counter, torch.no_grad(), nullcontext() if fused else without_kernel:
        final = backbone.run(documents())["final"]
        counter.phase = "targets"
        offsets, labels = torch.zeros(TOKENS).double(), torch.zeros(TOKENS).long()
        sparse_targets(final, offsets, labels, backbone.lm_head().cut(QWEN3_VOCAB), record)
    return counter, counter.total(phase="targets", kind="elementwise").bytes / (TOKENS * QWEN3_VOCAB * HALF.itemsize)


def student():
    for size in ("0.6B", "1.7B"):
        for fused, blocks in BLOCKS.items():
            counter, mfu = count_step(size, fused=fused)
            name, moved = f"a step of Qwen3-{size}, {blocks}", counter.total(kind="elementwise").bytes
            most, least = (10 if size == "0.6B" else None, 0.45 if size == "1.7B" else None) if fused else (None, None)
            harness.report(f"{name}: elementwise MB per token", moved / TOKENS / 1e6, at_most=most)
            harness.report(f"{name}: estimated MFU", mfu, at_least=least, note=estimate(counter.total(), TOKENS))
        loss = counter.total(phase="loss").seconds / counter.total(phase="loss", kind="products").seconds
        harness.report(f"the loss of Qwen3-{size}: estimated time / its products", loss)


def teacher():
    for size in ("1.7B", "8B"):
        for fused, blocks in BLOCKS.items():
            counter, ratio = count_teacher(size, fused=fused)
            print(f"a batch of Qwen3-{size}, {blocks} | {estimate(counter.total(), TOKENS)}")
            if size == "8B":
                note = estimate(counter.total(phase="targets", kind="elementwise"), TOKENS)
                harness.report(
                    f"sparsify, {blocks}: bytes / bf16 logits", ratio, at_most=3 if fused else None, note=note
                )


def draft(count=16, length=512):
    """The passes of a draft for Qwen3-8B at depth 3, without AdamW. Three quarters of the tokens are learned."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"head_dim": 128, "vocab_size": QWEN3_HEAD_ROWS, "draft_vocab_size": 32_000}
    shape = Eagle3Architecture(layers=(1, 17, 32), depth=3, rope_theta=1e6, max_position_embeddings=40_960, **sizes)
    tokens, channels = count * length, torch.empty(count, 4096)
    stored = {"": torch.empty(tokens, 1024, dtype=torch.uint8), ".scale": torch.empty(tokens)}
    states = StoredStates(stored | {".mean": channels, ".spread": channels}, [length] * count, bits=2)
    positions = torch.arange(tokens).view(count, length)[:, length // 4 : -1].flatten()
    outputs = TeacherOutputs(0, targets(len(positions)), dict.fromkeys(("1", "17", "32"), states))
    batch = MicroBatch(documents(count, length), [LossGroup(positions, positions, [outputs])], [])
    for fused, blocks in BLOCKS.items():
        with torch.device("meta"):
            model = Eagle3Model(shape, torch.empty(QWEN3_HEAD_ROWS, 4096, dtype=HALF), torch.arange(32_000))
        model.fuse(fused)
        with counting() as counter:
            backward(DraftObjective(model, DraftSettings(), GPU, caches=1, exact_width=0)(batch)[0])
        moved, note = counter.total(kind="elementwise").bytes, estimate(counter.total(), tokens)
        harness.report(f"a draft for Qwen3-8B, {blocks}: elementwise MB per token", moved / tokens / 1e6, note=note)


def main():
    parts = {part.__name__: part for part in (student, teacher, draft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print("# Counted on meta tensors. Times and MFUs are estimates for an H100, and not measurements.", flush=True)
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()

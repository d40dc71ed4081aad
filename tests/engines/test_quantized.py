"""vLLM loads FP8 and NVFP4 exports, and each of its layers computes what the trained student's does."""

import pytest
import torch

from cachepipe.config.models import ModelSettings
from cachepipe.models.loading import ModelSource
from tests.commands import run
from tests.engines.engines import layers_in_vllm

pytestmark = [pytest.mark.engines, pytest.mark.slow]
IDS = list(range(40, 72))
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.1}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
CASES = {
    "fp8": ("llama", {}, "fp8", {}),
    "nvfp4": ("qwen2", {}, "nvfp4", {}),
    "mixed": ("llama", {}, "nvfp4", {"keep_fp8": "self_attn", "keep_float": "layers.0.mlp"}),
    "fp8 experts": ("mixtral", {"num_local_experts": 4}, "fp8", {}),
    "nvfp4 experts": ("qwen3_moe", {"head_dim": 32, "moe_intermediate_size": 64}, "nvfp4", {"keep_fp8": "layers.0"}),
    "fused checkpoint": ("granitemoe", {"num_local_experts": 4}, "nvfp4", {"keep_fp8": "self_attn"}),
}


@pytest.fixture(scope="module")
def served(saved, cached, tmp_path_factory):
    """Map each case to its folder, and to vLLM's error if there was one."""
    folders = {name: tmp_path_factory.mktemp("quantized") for name in CASES}
    for name, (kind, changes, scheme, settings) in CASES.items():
        job = {"manifest": cached(), "student": saved(kind, **SIZES | changes), "steps": 2, "lr": 1e-3}
        run("train", out=folders[name] / "run", quantize=scheme, set={"student": settings}, **job)
        run("export", folders[name] / "run", out=folders[name] / "model", format="compressed-tensors")
    errors = layers_in_vllm([folder / "model" for folder in folders.values()], IDS)
    return {name: (folder, errors[str(folder / "model")]) for name, folder in folders.items()}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_each_layer_in_vllm_gives_the_trained_output(case, served):
    folder, error = served[case]
    assert error is None, error
    trained = ModelSource(str(folder / "run/final"), "student", ModelSettings()).load(torch.float32)
    for name, weight in trained.named_parameters():
        if name.endswith("bias") and "nvfp4" in CASES[case]:  # the export has these in bf16
            weight.copy_(weight.bfloat16())
    layers = torch.load(folder / "layers.pt")
    assert len(layers) == (8 if CASES[case][0] in ("llama", "qwen2") else 6)
    for name, (inputs, output) in layers.items():
        parent, _, last = (name.replace("block_sparse_moe", "mlp") if "mixtral" in CASES[case] else name).rpartition(
            "."
        )
        expected = torch.cat(
            [trained.get_submodule(f"{parent}.{each}")(*inputs) for each in FUSED.get(last, [last])], 1
        )
        errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
        is_float = case == "mixed" and "layers.0.mlp" in name  # and so rounded to bf16 by the export
        # vLLM multiplies by a scale's reciprocal, so an input that lies almost on a tie may take the other code.
        assert len(errors) == len(IDS) and errors.max() < 0.05, name
        assert errors.sort().values[-2] < (5e-3 if is_float else 1e-5), name

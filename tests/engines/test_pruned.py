"""What `prune` makes by default gives transformers' distributions in llama.cpp and in vLLM."""

import functools

import pytest
import torch

from cachepipe.models.transforms.portability import engine_fault, make_portable
from cachepipe.models.transforms.surgery import keep_layers
from tests import tiny
from tests.commands import run
from tests.engines.converter import ARCHITECTURES, convert
from tests.engines.engines import llama_server, logprobs_in_vllm, mean_kl

pytestmark = [pytest.mark.engines, pytest.mark.slow]
IDS = list(range(40, 56))  # more than the sliding windows hold
LIMIT = 1e-4
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.1}
EVERY_CUT = {"layers": 2, "mlp_size": 72, "heads": 2, "hidden_size": 96}
THREE_BLOCKS = {"num_hidden_layers": 3, "head_dim": 32}
# As in the 27B models, the attention scale is not that of the heads' width.
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 12, "layer_types": None}
CUTS = {
    "llama": (THREE_BLOCKS, EVERY_CUT),
    "qwen2": ({"num_hidden_layers": 3, "tie_word_embeddings": True}, EVERY_CUT),
    "qwen3": (THREE_BLOCKS, EVERY_CUT),
    "mistral": (THREE_BLOCKS | {"sliding_window": None}, EVERY_CUT),
    "gemma": (THREE_BLOCKS, EVERY_CUT),
    "gemma2": (GEMMA | {"num_hidden_layers": 6}, EVERY_CUT | {"layers": 3}),
    "gemma3_text": (GEMMA | {"num_hidden_layers": 12}, EVERY_CUT | {"layers": 7}),
    "smollm3": ({"num_hidden_layers": 9}, {"layers": 5}),
}
EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
EXPERT_CUTS = {
    "mixtral": (EIGHT_EXPERTS, {"experts": 4}),
    "granitemoe": (EIGHT_EXPERTS, {"experts": 5}),
    "qwen3_moe": ({"num_experts": 8, "head_dim": 32, "moe_intermediate_size": 64}, {"experts": 4}),
}


@pytest.fixture(scope="module")
def pruned(saved, cached, tmp_path_factory):
    @functools.cache
    def prune(kind):
        (changes, cut), out = (CUTS | EXPERT_CUTS)[kind], tmp_path_factory.mktemp(kind) / "pruned"
        run("prune", manifest=cached(), student=saved(kind, **SIZES | changes), out=out, tokens=200, **cut)
        return out

    return prune


@pytest.fixture(scope="module")
def from_vllm(pruned):
    return logprobs_in_vllm([pruned(kind) for kind in CUTS | EXPERT_CUTS], IDS)


@torch.no_grad()
def logits(model):
    return model(torch.tensor([IDS])).logits[0]


def kl_in_llama_cpp(model, file):
    with llama_server(file) as server:
        return mean_kl(logits(model), server.logprobs(IDS, tiny.VOCAB))


def exported(student, manifest, folder):
    """The student after a step of training, and its GGUF file from `export`."""
    run("train", manifest=manifest, student=student, steps=1, out=folder / "run")
    return tiny.load(folder / "run/final"), run("export", folder / "run", out=folder / "model.gguf")["model"]


@pytest.mark.parametrize("kind", CUTS)
def test_in_llama_cpp(kind, pruned, cached, tmp_path):
    if kind in ARCHITECTURES:
        model = tiny.load(pruned(kind))
        assert kl_in_llama_cpp(model, convert(model, tmp_path / "model.gguf")) < LIMIT
    else:
        assert kl_in_llama_cpp(*exported(pruned(kind), cached(), tmp_path)) < LIMIT


@pytest.mark.parametrize("kind", CUTS | EXPERT_CUTS)
def test_in_vllm(kind, pruned, from_vllm):
    found = from_vllm[str(pruned(kind))]
    assert isinstance(found, list), found
    assert mean_kl(logits(tiny.load(pruned(kind)))[:-1], torch.tensor(found)) < LIMIT


def test_a_qwen2_that_no_llama_in_transformers_can_hold_still_exports_to_llama_cpp(saved, cached, tmp_path):
    student = saved("qwen2", **SIZES | {"hidden_size": 98, "head_dim": 32})
    assert kl_in_llama_cpp(*exported(student, cached(), tmp_path)) < LIMIT


@pytest.mark.parametrize(("kind", "depth"), [("gemma2", 46), ("gemma3_text", 62)])
def test_a_narrower_gemma_of_the_27bs_depth_keeps_its_attention_scale(kind, depth, tmp_path):
    sizes = {"num_hidden_layers": depth, "hidden_size": 32, "intermediate_size": 32}
    model = make_portable(tiny.model(kind, **SIZES | GEMMA | sizes))
    assert kl_in_llama_cpp(model, convert(model, tmp_path / "model.gguf")) < LIMIT


@pytest.mark.parametrize(
    ("kind", "changes", "layers"),
    [
        ("gemma2", {"query_pre_attn_scalar": 32}, [0, 2, 3]),
        ("gemma3_text", {"query_pre_attn_scalar": 32}, [0, 1, 5, 6, 7, 8]),
        ("gemma3_text", {}, [0, 1, 2, 3, 4, 5]),
        ("smollm3", {}, [0, 3, 4]),
    ],
)
def test_llama_cpp_is_wrong_about_the_models_that_are_not_portable(kind, changes, layers, tmp_path):
    model = keep_layers(tiny.model(kind, **SIZES | CUTS[kind][0] | changes), layers)
    assert engine_fault(model.config)
    assert kl_in_llama_cpp(model, convert(model, tmp_path / "model.gguf")) > 30 * LIMIT

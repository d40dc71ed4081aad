"""`prune --experts`, against the whole model with its routers masked."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

from cachepipe.pruning import experts
from cachepipe.pruning.runner import Excerpt, Runner, RunOptions
from tests import tiny
from tests.commands import run
from tests.pruning.reference import IDS, masked

slow = pytest.mark.slow
EIGHT = tiny.GATED | {"num_local_experts": 8, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8},
    "mixtral": EIGHT,
    "granitemoe": EIGHT,
    "gpt_oss": EIGHT | {"head_dim": 8},
    "deepseek_v3": tiny.GATED | LATENT | GROUPED | {"num_key_value_heads": 4, "moe_intermediate_size": 16},
}
NO_CORRECTION = {"prune.refit": False}


@pytest.fixture
def job(saved, cached, tmp_path):
    def of(kind, **changes):
        model = saved(kind, **FAMILIES[kind] | changes)
        return {"manifest": cached(model), "student": model, "out": tmp_path / "pruned", "tokens": 600, "experts": 4}

    return of


class MaskedRouters(TorchFunctionMode):
    """Gives the experts that are not kept a logit of minus infinity, wherever a router's weight is used."""

    def __init__(self, model, layers, kept):
        super().__init__()
        self.masks = {}
        for layer, own in zip(layers, kept, strict=True):
            for name, weight in model.model.layers[layer].named_parameters():
                if name.endswith(("gate.weight", "router.weight")):
                    self.masks[weight.data_ptr()] = torch.full([len(weight)], -torch.inf).index_fill(
                        0, torch.tensor(own), 0
                    )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result + self.masks.get(args[1].data_ptr(), 0) if func is torch.nn.functional.linear else result


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[slow] * (kind != "qwen3_moe")) for kind in FAMILIES])
def test_without_the_correction_it_equals_masking(kind, job):
    flags = job(kind, num_hidden_layers=3) | ({"layers": 2} if kind == "mixtral" else {})
    result = run("prune", set=NO_CORRECTION, **flags)
    pruned, whole = tiny.load(flags["out"]), masked(tiny.load(flags["student"]), result["kept_layers"])
    with MaskedRouters(whole, result["kept_layers"], result["kept_experts"]):
        expected = whole(IDS).logits
    torch.testing.assert_close(pruned(IDS).logits, expected, rtol=1e-4, atol=2e-4)
    assert result["experts_before"] == 8 and result["parameters"] == pruned.num_parameters() < whole.num_parameters()
    if kind == "deepseek_v3":  # its first block is dense, and each group keeps half
        assert [[expert // 4 for expert in own] for own in result["kept_experts"]] == [[], *[[0, 0, 1, 1]] * 2]


@slow
def test_the_correction_changes_only_the_routers_and_lowers_the_loss(job, tmp_path):
    flags = job("granitemoe") | {"tokens": 2000}
    corrected = run("prune", set={"train.micro_batch_tokens": 64, "train.gradient_checkpointing": True}, **flags)
    plain = run("prune", set=NO_CORRECTION | {"train.micro_batch_tokens": 64}, **flags | {"out": tmp_path / "plain"})
    assert corrected["refit"]["kept"] and corrected["kept_experts"] == plain["kept_experts"]
    own, other = (tiny.load(tmp_path / name).state_dict() for name in ("pruned", "plain"))
    assert {name.split(".", 3)[3] for name in own if not own[name].equal(other[name])} == {
        "block_sparse_moe.router.weight"
    }
    assert "8, then 4 in each block" in run("prune", json=False, **flags).out


def scores(model, documents, monkeypatch):
    """The scores of the last block's experts, for the documents' own next tokens."""
    made, gates = [], experts.Gates
    monkeypatch.setattr(experts, "Gates", lambda *arguments: made.append(gates(*arguments)) or made[-1])
    monkeypatch.setattr(experts, "_ROUNDS", 1)
    excerpts = [Excerpt(ids, torch.arange(len(ids) - 1), None) for ids in documents]
    runner = Runner(copy.deepcopy(model), RunOptions(torch.device("cpu"), torch.float32))
    return experts.choose_experts(runner, 4, excerpts, 0), made


def test_the_scores_equal_a_dense_reference(monkeypatch):
    model, documents = tiny.model("mixtral", **EIGHT), [IDS[0], IDS[0, 7:30].flip(0)]
    kept, gates = scores(model, documents, monkeypatch)
    for block, found, own in zip(model.model.layers, gates, kept, strict=True):
        expected, layer, seen = torch.zeros(8), block.mlp.experts, []
        with layer.register_forward_hook(lambda _, inputs, output, seen=seen: seen.append((inputs, output))):
            losses = [(len(ids) - 1) * model(ids[None], labels=ids[None]).loss for ids in documents]
        for loss, (inputs, output) in zip(losses, seen, strict=True):
            for state, chosen, weights, gradient in zip(*inputs, *torch.autograd.grad(loss, output), strict=True):
                for expert, weight in zip(chosen, weights, strict=True):
                    gate, up = (layer.gate_up_proj[expert] @ state).chunk(2)
                    removed = weight * layer.down_proj[expert] @ (torch.nn.functional.silu(gate) * up)
                    expected[expert] += (gradient @ removed) ** 2 + (gradient.norm() * removed.norm()) ** 2 / 32
        torch.testing.assert_close(found.fisher, expected, rtol=1e-3, atol=0)
        assert own == sorted(expected.topk(4).indices.tolist())


def test_an_expert_with_huge_outputs_scores_higher_although_the_next_norm_cancels_their_size(monkeypatch):
    model = tiny.model("mixtral", **EIGHT)
    before = scores(model, [IDS[0]], monkeypatch)[1][1].fisher
    expert = before.masked_fill(before == 0, torch.inf).argmin()
    model.model.layers[1].mlp.experts.down_proj.data[expert] *= 1e4
    assert scores(model, [IDS[0]], monkeypatch)[1][1].fisher[expert] > before[expert]


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("mixtral", {"experts": 9}, "has only 8"),
        ("mixtral", {"experts": 8}, "Nothing would be cut"),
        ("mixtral", {"experts": 1}, "Give --experts 2 or more"),
        ("mixtral", {"mlp_size": 8}, "--layers and --experts"),
        ("deepseek_v3", {"experts": 5}, "in steps of 2"),
        ("llama", {}, "needs a mixture of experts"),
    ],
)
def test_impossible_sizes_are_refused(kind, sizes, message, saved, cached, tmp_path):
    flags = {"manifest": cached(), "student": saved(kind, **FAMILIES.get(kind, {})), "out": tmp_path / "pruned"}
    assert message in run("prune", code=2, **flags | {"experts": 4} | sizes).err

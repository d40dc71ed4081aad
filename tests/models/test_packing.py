"""A batch that computes each prefix once gives what plain transformers gives for each document alone."""

import random

import numpy as np
import pytest
import torch

from cachepipe.config.training import SampleSettings
from cachepipe.core.prefixes import SHARED_COST, PrefixTree, running_sizes
from cachepipe.models.backbone import Backbone
from cachepipe.models.generation import generate
from cachepipe.models.packing import gather_rows
from cachepipe.models.prefix_cache import BLOCK, PrefixCache
from tests import tiny

CPU = torch.device("cpu")
SHARING = [kind for kind in [*tiny.ARCHITECTURES, "wrapper"] if kind != "lfm2"]


def probed(model, **options):
    backbone = Backbone(model, CPU, **options)
    backbone.probe()
    return backbone


def tree(seed, count=10):
    return [torch.tensor(ids) for ids in tiny.prefix_tree(random.Random(seed), count)]


def final_states(model, documents):
    return torch.cat([model(input_ids=ids[None], output_hidden_states=True).hidden_states[-1][0] for ids in documents])


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_computes_each_distinct_prefix_once_and_its_groups_keep_to_the_budget(seed):
    documents = [each.numpy() for each in tree(seed, 30)]
    found = PrefixTree.of(documents)
    distinct = len({tuple(each[:stop]) for each in documents for stop in range(1, len(each) + 1)})
    assert distinct <= found.computed_tokens < distinct + 8 * len(documents)  # under 8 tokens are not shared
    for budget in (1, 60, 200):
        groups = found.split(budget)
        assert sorted(index for group in groups for index in group) == list(range(30))
        for group in groups:
            part = PrefixTree.of([documents[index] for index in group])
            size = part.computed_tokens + SHARED_COST * sum(part.shared)
            assert len(group) == 1 or size <= budget
            shuffled = (documents[index] for index in random.Random(seed).sample(group, len(group)))
            assert list(running_sizes(shuffled, lambda _: 0))[-1] == pytest.approx(size)
    every_token = [len(each) - 1 for each in documents]
    assert all(sum(every_token[index] for index in group) <= 200 for group in found.split(200, every_token))
    for ranks in (1, 3, 40):
        shares = found.divide(ranks)
        assert len(shares) == ranks and sorted(index for share in shares for index in share) == list(range(30))
        loads = [PrefixTree.of([documents[index] for index in share]).computed_tokens for share in shares]
        assert max(loads) <= found.computed_tokens / ranks + 2 * max(found.lengths)


@pytest.mark.parametrize("kind", SHARING)
def test_random_trees_give_the_states_and_gradients_of_separate_documents(kind, monkeypatch):
    monkeypatch.setattr("cachepipe.models.attention.QUERY_BLOCK", 8)
    reference, backbone = tiny.model(kind), probed(tiny.model(kind))
    assert backbone.shares_prefixes
    for seed in range(3):
        documents = tree(seed)
        found, expected = backbone.run(documents)["final"], final_states(reference, documents)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(seed))
        ours, theirs = (
            torch.autograd.grad((states * weights).sum(), list(model.parameters()), materialize_grads=True)
            for states, model in ((found, backbone.model), (expected, reference))
        )
        ours, theirs = (torch.cat([each.flatten() for each in gradients]) for gradients in (ours, theirs))
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert backbone.counts.computed < 0.6 * backbone.counts.covered


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("capacity", [0, 3 * BLOCK, 1000])
@torch.no_grad()
def test_kept_prefixes_give_the_same_states_within_their_memory(kind, capacity):
    reference, backbone, kept = tiny.model(kind), probed(tiny.model(kind)), PrefixCache(capacity)
    rng, documents, within_batches = random.Random(0), tree(0, 24), 0
    for _ in range(25):
        batch = rng.choices(documents, k=rng.randint(1, 4))
        states = backbone.run(batch, ["0"], kept=kept)
        torch.testing.assert_close(states["final"], final_states(reference, batch), rtol=1e-4, atol=1e-4)
        first = torch.cat(
            [reference(input_ids=ids[None], output_hidden_states=True).hidden_states[1][0] for ids in batch]
        )
        torch.testing.assert_close(states["0"], first, rtol=1e-4, atol=1e-4)
        within_batches += PrefixTree.of([each.numpy() for each in batch]).computed_tokens
        assert all(len(pool) <= capacity for pool in kept._pools.values())
    assert backbone.counts.computed < within_batches if capacity else backbone.counts.computed == within_batches


@pytest.mark.parametrize("kind", SHARING)
@pytest.mark.parametrize("temperature", [0, 1])
def test_replies_are_those_of_transformers_own_generation(kind, temperature, monkeypatch):
    monkeypatch.setattr("cachepipe.models.decoding._SPARE_COLUMNS", 1)
    prompts = [*(each.numpy() for each in tree(1, 9)), np.array([7])]
    settings = SampleSettings(temperature=temperature, max_new_tokens=14, batch_size=4)
    options = {"max_length": 512, "eos_ids": range(0, tiny.VOCAB, 20), "vocab_size": tiny.VOCAB}
    backbones = [probed(tiny.model(kind), share_prefixes=shares) for shares in (True, False)]
    seeds = [[1, n] for n in range(10)]  # rounding decides a draw within 1e-7 of a step of the CDF, and these have none
    found, expected = (generate(each, prompts, seeds, settings, **options) for each in backbones)
    assert [each.ids.tolist() for each in found] == [each.ids.tolist() for each in expected]
    assert backbones[0].counts.computed < backbones[1].counts.computed == backbones[0].counts.covered


def reads_the_previous_row():
    """A model that mixes in the token before, and starts afresh only at position 0."""
    model = tiny.model()

    def mix(_, args, kwargs):
        earlier = args[0].roll(1, 1).where((kwargs["position_ids"] > 0)[..., None], 0)
        return (args[0] + 1e-5 * earlier, *args[1:]), kwargs

    model.model.layers[0].register_forward_pre_hook(mix, with_kwargs=True)
    return model


def forgets_at_a_branch():
    """A model that mixes in the token before, and starts afresh wherever the positions jump."""
    model = tiny.model()

    def mix(_, args, kwargs):
        follows = kwargs["position_ids"] == kwargs["position_ids"].roll(1, 1) + 1
        return (args[0] + args[0].roll(1, 1).where(follows[..., None], 0), *args[1:]), kwargs

    model.model.layers[0].register_forward_pre_hook(mix, with_kwargs=True)
    return model


@pytest.mark.parametrize("build", [reads_the_previous_row, forgets_at_a_branch, lambda: tiny.model("lfm2")])
@torch.no_grad()
def test_a_model_that_sharing_would_change_runs_without_it(build):
    backbone = probed(build())
    assert backbone.layout == ("padded" if backbone.model.config.model_type == "lfm2" else "per_document")
    assert not backbone.shares_prefixes and backbone.prefix_cache() is None
    torch.testing.assert_close(backbone.run(tree(0))["final"], final_states(build(), tree(0)), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_document_that_switches_rotary_frequencies_shares_nothing():
    changes = {
        "max_position_embeddings": 40,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    }
    backbone, long = probed(tiny.model(**changes)), torch.arange(3, 63)
    documents, kept = [long[:35], long, long[:38], long[:50]], backbone.prefix_cache()
    groups = backbone.prefix_batches([each.numpy() for each in documents], [1] * 4, 1000)
    assert groups == [[0, 2], [1], [3]]
    for batch in ([documents[index] for index in group] for group in groups):
        expected = final_states(tiny.model(**changes), batch)
        torch.testing.assert_close(backbone.run(batch, kept=kept)["final"], expected, rtol=1e-4, atol=1e-4)


def test_the_gradients_of_a_much_shared_row_are_not_summed_in_bf16():
    values = torch.zeros(2, 4, dtype=torch.bfloat16, requires_grad=True)
    gather_rows(values, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert values.grad[:, 0].tolist() == [1024, 0]

"""Sampling in reused batch slots gives each prompt the reply that it gets alone, with less work."""

import random

import numpy as np
import pytest
import torch

from cachepipe.config.training import SampleSettings
from cachepipe.core.grammar import Constraint, Grammars
from cachepipe.errors import CachepipeError
from cachepipe.models.backbone import Backbone
from cachepipe.models.decoding import Decoder
from cachepipe.models.generation import generate
from tests import tiny

EOS_IDS = range(0, tiny.VOCAB, 16)


def probed(model, **options):
    """Return a backbone, and a list that gets the number of tokens in each of its forward passes."""
    backbone, passes = Backbone(model, torch.device("cpu"), **options), []
    backbone.probe()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: passes.append(args[0].numel()))
    return backbone, passes


def random_prompts(count):
    rng = np.random.default_rng(0)
    return [rng.integers(3, tiny.VOCAB, length) for length in rng.integers(1, 15, count)]


def sample(backbone, prompts, limits, eos_ids=(), grammars=(), **settings):
    ends = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
    options = {"max_length": ends, "eos_ids": eos_ids, "vocab_size": tiny.VOCAB, "grammars": grammars}
    return generate(backbone, prompts, [[n] for n in range(len(prompts))], SampleSettings(**settings), **options)


def ids_of(replies):
    return [reply.ids.tolist() for reply in replies]


@torch.no_grad()
def assert_drawn_alone(model, prompt, seed, limit, reply):
    """Check each token against one dense pass over the whole text."""
    logits = model(input_ids=torch.tensor([[*prompt, *reply.ids]])).logits[0, len(prompt) - 1 : -1]
    probs = logits.double().softmax(1).numpy()
    uniforms = np.random.Generator(np.random.PCG64([seed])).random(len(probs))
    assert reply.ids.tolist() == (probs.cumsum(1) <= uniforms[:, None]).sum(1).tolist()
    np.testing.assert_allclose(reply.logprobs, np.log(probs[range(len(probs)), reply.ids]), atol=1e-3)
    assert not any(token in EOS_IDS for token in reply.ids[:-1])
    assert len(reply.ids) == limit or (len(reply.ids) < limit and reply.ids[-1] in EOS_IDS)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gemma3_text"])
def test_each_reply_is_that_of_its_prompt_alone(kind, monkeypatch):
    monkeypatch.setattr("cachepipe.models.decoding._SPARE_COLUMNS", 1)
    backbone, _ = probed(tiny.model(kind))
    prompts, limits = random_prompts(12), [20, 1, 3, 0, 9, 2, 25, 4, 1, 12, 5, 7]
    replies, reference = sample(backbone, prompts, limits, EOS_IDS, batch_size=4), tiny.model(kind)
    for seed, (prompt, limit, reply) in enumerate(zip(prompts, limits, replies, strict=True)):
        assert_drawn_alone(reference, prompt, seed, limit, reply)
    assert backbone.counts.covered == sum(len(prompt) for prompt, limit in zip(prompts, limits, strict=True) if limit)


def test_finished_texts_cost_nothing_and_their_slots_are_filled_together():
    backbone, passes = probed(tiny.model(num_hidden_layers=1))
    prompts, limits = random_prompts(64), random.Random(0).choices([2, 4, 8, 16, 64], [4, 4, 3, 2, 1], k=64)
    sample(backbone, prompts, limits, batch_size=16)
    assert sum(passes) - backbone.counts.computed == sum(limits) - 64
    by_length = [limit for _, limit in sorted(zip(map(len, prompts), limits, strict=True), key=lambda pair: pair[0])]
    assert len(passes) < 0.6 * sum(max(by_length[start : start + 16]) for start in range(0, 64, 16))


def test_without_end_tokens_the_passes_do_not_depend_on_the_weights():
    (first, first_passes), (second, second_passes) = (probed(tiny.model(seed=seed)) for seed in (0, 1))
    for backbone in (first, second):
        sample(backbone, random_prompts(10), [4] * 10, batch_size=4, temperature=0)
    assert first_passes == second_passes and len(first_passes) == 3 * 4


@pytest.mark.parametrize(("max_length", "columns"), [(30, 30), (10**6, 10 + 128)])
@torch.no_grad()
def test_keys_are_written_in_place_and_take_no_more_than_their_window(max_length, columns):
    decoder = Decoder(probed(tiny.model("gemma3_text"))[0], [torch.arange(10)] * 3, None, max_length)
    tensors = [layer.tensors[0] for layer in decoder._layers]
    for _ in range(8):
        assert decoder.drop({0}) == [2, 1]
        decoder.append(torch.tensor([5, 6]))
        decoder.add([torch.arange(4)])
    assert all(layer.tensors[0] is tensor for layer, tensor in zip(decoder._layers, tensors, strict=True))
    assert [tensor.shape[2] for tensor in tensors] == [6, columns]


def test_a_text_leaves_its_slot_before_the_rotary_frequencies_change():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    shared, padded = (
        probed(tiny.model(max_position_embeddings=16, rope_parameters=dict(rope)), share_prefixes=shares)[0]
        for shares in (True, False)
    )
    prompts, limits = [np.arange(5, 5 + length) for length in (14, 3, 18, 9, 11)], [6, 9, 2, 7, 8]
    assert shared.shares_prefixes
    assert ids_of(sample(shared, prompts, limits, batch_size=2)) == ids_of(
        sample(padded, prompts, limits, batch_size=1)
    )


def test_a_grammar_follows_its_text_from_slot_to_slot():
    grammars, choices = Grammars(tiny.tokenizer()), [tuple(range(10 * n, 11 * n)) for n in (1, 6, 2, 4, 3)]
    compiled = [None, *(grammars.compile(Constraint((2,), (choice,))) for choice in choices)]
    replies = sample(probed(tiny.model())[0], [np.array([5])] * 6, [2] + [9] * 5, [2], compiled, batch_size=3)
    assert ids_of(replies[1:]) == [[*choice, 2] for choice in choices]


def test_running_out_of_memory_halves_the_slots_and_keeps_the_finished_replies(monkeypatch):
    backbone, _ = probed(tiny.model())
    prompts, limits, sizes = random_prompts(20), [1, 2, 3, 5] * 5, []
    expected, append = sample(backbone, prompts, limits), Decoder.append

    def failing_once(self, tokens):
        sizes.append(len(tokens))
        if len(sizes) == 2:
            raise torch.OutOfMemoryError
        append(self, tokens)

    monkeypatch.setattr(Decoder, "append", failing_once)
    assert ids_of(sample(backbone, prompts, limits)) == ids_of(expected)
    assert sizes[0] > 8 >= max(sizes[2:]) and sum(sizes[2:]) < sum(limits) - 20


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_reported(shares, temperature):
    backbone, _ = probed(tiny.model(), share_prefixes=shares)
    backbone.model.get_input_embeddings().weight.data[9] = torch.nan
    prompts = [np.array([5]), np.array([6]), np.array([7, 9])]
    with pytest.raises(CachepipeError, match="NaN or Inf"):
        sample(backbone, prompts, [1, 4, 2], batch_size=2, temperature=temperature)

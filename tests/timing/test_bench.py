"""`cachepipe bench` in transformers. Most tests use a clock that counts computed tokens, so that times are exact."""

import json
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cachepipe
from cachepipe.config.comparing import BenchOptions
from cachepipe.config.recipe import load_recipe
from cachepipe.models.backbone import Backbone
from cachepipe.timing import transformers_timer
from cachepipe.timing.contenders import open_contenders
from tests import tiny
from tests.commands import run, weights

QUESTIONS = [f"{word} is " + "so " * (12 + number) for number, word in enumerate(["red", "blue", "green", "white"])]
SYSTEM, LIMIT = "Answer in few words. " * 8, 4
BRIEF = {"max_new_tokens": LIMIT, "repeats": 2}


@pytest.fixture
def prompts(tmp_path):
    return tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in QUESTIONS * 2])


@pytest.fixture
def clock(monkeypatch):
    """A second passes for each token in each block."""
    now, run_packed = SimpleNamespace(seconds=0), Backbone.run_packed

    def counted(self, packing, *arguments, **options):
        now.seconds += len(packing.input_ids) * self.model.config.num_hidden_layers
        return run_packed(self, packing, *arguments, **options)

    monkeypatch.setattr(Backbone, "run_packed", counted)
    monkeypatch.setattr(transformers_timer, "time", SimpleNamespace(perf_counter=lambda: now.seconds))


def rendered(system=None):
    start = [{"role": "system", "content": system}] if system else []
    chats = [[*start, {"role": "user", "content": text}] for text in QUESTIONS]
    return tiny.tokenizer().apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def reply_lengths(folder, prompts):
    model = tiny.load(folder)
    return np.array([model.generate(torch.tensor([ids]), max_new_tokens=LIMIT).shape[1] - len(ids) for ids in prompts])


def test_every_figure_equals_a_plain_reference(saved, prompts, clock):
    """The prompts repeat in the file, the warm-up and the passes, and each is still computed in full."""
    folders = {6: saved(num_hidden_layers=6), 2: saved()}
    result = cachepipe.bench(model=list(folders.values()), data=prompts, **BRIEF)
    assert result.prompts == len(QUESTIONS)
    lengths, means = np.array(list(map(len, rendered()))), []
    for (depth, folder), found in zip(folders.items(), result.models, strict=True):
        tokens, (timing,) = reply_lengths(folder, rendered()), found.timings
        seconds = depth * (lengths + tokens - 1)
        assert found.parameters == tiny.load(folder).num_parameters() == found.weight_bytes / 4
        assert (found.prompt_tokens, timing.reply_tokens) == (lengths.mean(), tokens.mean())
        assert timing.first_token.mean == depth * lengths.mean()
        assert (timing.latency.mean, timing.latency.median) == (seconds.mean(), np.median(seconds))
        assert timing.latency.p90 == pytest.approx(np.quantile(np.tile(seconds, 2), 0.9))
        assert timing.tokens_per_second_by_repeat == pytest.approx([tokens.sum() / seconds.sum()] * 2)
        means.append(seconds.mean())
    assert result.models[0].timings[0].speedup is None
    assert timing.speedup.ratio == pytest.approx(means[0] / means[1]) and timing.speedup.verdict == "faster"


def test_a_batch_has_one_latency_and_a_model_does_not_beat_itself(saved, prompts, clock):
    result = cachepipe.bench(model=[saved()] * 2, data=prompts, concurrency="2,1", **BRIEF)
    alone, paired = result.models[1].timings
    assert (alone.concurrency, paired.concurrency) == (1, 2) and paired.latency.mean > 1.7 * alone.latency.mean
    assert paired.tokens_per_second == pytest.approx(2 * paired.reply_tokens / paired.latency.mean)
    assert {alone.speedup.verdict, paired.speedup.verdict, paired.token_speedup.verdict} == {"noise"}


@pytest.mark.parametrize("named", [True, False])
def test_only_the_teacher_reads_its_context_which_is_cached_as_in_service(named, saved, prompts, clock):
    models, settings = [saved(seed=1), saved()], {"teacher.system_prompt": SYSTEM}
    settings |= {"teacher.model": f"{saved()}/"} if named else {}
    result = cachepipe.bench(model=models, data=prompts, max_new_tokens=1, repeats=1, settings=settings)
    student, teacher = result.models[:: 1 if named else -1]
    assert teacher.reads_context and not student.reads_context
    assert teacher.prompt_tokens == np.mean(list(map(len, rendered(SYSTEM))))
    assert student.prompt_tokens == np.mean(list(map(len, rendered())))
    assert teacher.timings[0].first_token.mean / 2 == pytest.approx(student.prompt_tokens, abs=16)
    assert result.models[1].timings[0].speedup.verdict == "unknown" and SYSTEM not in json.dumps(result.to_dict())


def test_the_first_model_reads_the_files_of_the_prompt_and_the_examples(saved, prompts, tmp_path):
    (system := tmp_path / "task.txt").write_text("Be brief.\n")
    examples = tiny.write_rows(tmp_path / "examples.jsonl", [{"prompt": "one", "completion": "two"}])
    flags = {"system_prompt": system, "examples": examples, "max_new_tokens": 1, "repeats": 1}
    teacher, student = run("bench", model=[saved(), saved(seed=1)], data=prompts, **flags)["models"]
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one"}]
    context = tiny.tokenizer().apply_chat_template([*turns, {"role": "assistant", "content": "two"}])["input_ids"]
    assert teacher["prompt_tokens"] - student["prompt_tokens"] == len(context)


def test_a_cache_gives_its_held_out_prompts_and_its_teachers_context(saved, cached, tmp_path):
    rows = tiny.write_rows(tmp_path / "chats.jsonl", tiny.rows(32)[1::2])
    cache = cached(data=rows, set={"teacher.system_prompt": SYSTEM})
    held_out = [each for each in cachepipe.open_cache(cache) if each.split == "eval"]
    flags = {"manifest": cache, "max_prompts": len(held_out), "max_new_tokens": 1, "repeats": 1}
    student, teacher = cachepipe.bench(model=[saved(seed=1), saved()], **flags).models
    assert student.prompt_tokens == pytest.approx(np.mean([int(each.loss_mask.int().argmax()) for each in held_out]))
    assert teacher.prompt_tokens == pytest.approx(np.mean([each.teacher_view.loss_mask.argmax() for each in held_out]))
    assert "token" in run("bench", model=saved(swap=("a", "b")), code=2, **flags).err


@pytest.mark.slow
def test_models_take_turns_alone_and_a_large_one_does_not_hide_a_small_one(saved, prompts, monkeypatch):
    large, small = (saved(intermediate_size=size) for size in (80_000, 20_000))
    order, weights, load = [], [], transformers_timer.load_teacher_backbone

    def watched(source, *arguments, **options):
        assert not any(each() is not None for each in weights), "the previous model is still in memory"
        backbone = load(source, *arguments, **options)
        order.append(source.folder)
        weights.append(weakref.ref(next(backbone.model.parameters())))
        return backbone

    monkeypatch.setattr(transformers_timer, "load_teacher_backbone", watched)
    flags = {"data": prompts, "max_prompts": 2, "max_new_tokens": 1, "repeats": 2}
    first, second = cachepipe.bench(model=[large, small], **flags).models
    assert order == [large, small, small, large]
    if sys.platform == "linux":
        assert second.weight_bytes < second.peak_memory_bytes < first.weight_bytes < first.peak_memory_bytes


def test_the_text_names_the_verdict_and_compares_no_tokens_across_vocabularies(saved, prompts, clock):
    models = [saved(num_hidden_layers=6), saved(swap=("a", "b")), saved(num_hidden_layers=6)]
    text = run("bench", model=models, data=prompts, json=False, **BRIEF).out
    assert "Per reply, B is faster" in text and "Per token, B" not in text and "B has another vocabulary" in text
    assert "Per token, C differs from A only by noise: 1.00x" in text


def test_a_model_that_cannot_share_prefixes_is_timed_on_plain_text_from_a_cache(saved, cached):
    (found,) = cachepipe.bench(model=saved("lfm2"), manifest=cached(), max_prompts=6, **BRIEF).models
    assert found.timings[0].latency.p10 > 0 and 1 <= found.timings[0].reply_tokens <= LIMIT


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": None}, "Give --model"),
        ({"data": None}, "--data or --manifest"),
        ({"draft": "draft"}, "--engine vllm"),
        ({"draft_tokens": 2}, "without --draft"),
        ({"draft": "draft", "draft_tokens": 33}, "32"),
        ({"concurrency": 0}, "1 or more"),
        ({"concurrency": 3}, "at least 6 distinct prompts, and there are 4"),
        ({"set": {"data.max_length": 8}}, "prompt_too_long"),
        ({"set": {"teacher.server": "http://127.0.0.1:1"}}, "teacher.server"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_a_model_loads(flags, message, saved, prompts, monkeypatch):
    monkeypatch.delattr(transformers_timer, "load_teacher_backbone")
    assert message in run("bench", code=2, **{"model": saved(), "data": prompts} | flags).err


@pytest.mark.parametrize(("method", "vocab_size"), [("eagle3", 96), ("dspark", 96), ("dflash", tiny.VOCAB)])
def test_a_draft_proposes_the_tokens_that_it_was_trained_for(method, vocab_size, saved, cached, prompts, tmp_path):
    teacher, is_eagle = saved(num_hidden_layers=4), method == "eagle3"
    job = {"method": method, "vocab_size": vocab_size, "depth": 2, "blocks": None if is_eagle else 1, "steps": 1}
    draft = run("draft", manifest=cached(teacher, for_draft=True), out=tmp_path / "run", **job)["model"]
    recipe = load_recipe(flags={"teacher.engine": "vllm"})
    for given, tokens in [(None, 2), (1, 1), *[(5, 5)] * is_eagle]:
        options = BenchOptions(model=[str(teacher)], draft=[draft], draft_tokens=given)
        plain, drafted = open_contenders(recipe, options, None)
        speculation = {"method": method, "model": draft, "num_speculative_tokens": tokens}
        assert drafted.settings.vllm == {"speculative_config": speculation}
    shared = ["embed_tokens.weight", "d2t", "t2d", *["lm_head.weight"] * (vocab_size == tiny.VOCAB)]
    added = sum(each.numel() for name, each in weights(tmp_path / "run").items() if name not in shared)
    assert drafted.parameters == plain.parameters + added
    assert "Give it as --draft" in run("bench", model=draft, data=prompts, code=2).err
    if not is_eagle:
        flags = {"model": teacher, "draft": draft, "draft_tokens": 3, "engine": "vllm"}
        assert "was trained for 2. Lower --draft-tokens" in run("bench", data=prompts, code=2, **flags).err

"""`cachepipe eval` on drafts, against a plain greedy engine that runs the dense references."""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest
import torch

import cachepipe
from cachepipe.cli.drafts import describe_draft_evaluation
from tests import tiny
from tests.commands import run
from tests.draft.block_reference import BlockDraft
from tests.draft.reference import Draft

PROMPT = 4
DRAFTS = {
    "eagle3": {"draft.depth": 2},
    "dspark": {"draft.depth": 3, "draft.blocks": 1, "draft.markov_rank": 8, "draft.layers": "0,2"},
    "dflash": {"draft.depth": 4, "draft.blocks": 2},
}


@pytest.fixture(scope="module")
def greedy(cached, teacher, tmp_path_factory):
    """Greedy replies in two files. Two share a prompt, and one is too short to draft in."""
    folder, rows = tmp_path_factory.mktemp("greedy"), []
    prompts = torch.randint(3, tiny.VOCAB, (5, PROMPT), generator=torch.Generator().manual_seed(0))
    replies = tiny.load(teacher).generate(prompts, max_new_tokens=14, min_new_tokens=14, do_sample=False).tolist()
    for number, length in ((0, 14), (1, 9), (1, 12), (2, 1), (3, 14), (4, 7)):
        rows.append({"input_ids": replies[number][: PROMPT + length], "loss_mask": [0] * PROMPT + [1] * length})
    files = [tiny.write_rows(folder / "a.jsonl", rows[:4]), tiny.write_rows(folder / "<b>.jsonl", rows[4:])]
    return cached(teacher, data=files, for_draft=True, eval_fraction=0, set={"cache.hidden_dtype": "fp32"})


@pytest.fixture(scope="module")
def drafts(greedy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    for method, sizes in DRAFTS.items():
        settings = sizes | {"optimizer.name": "adamw"}  # it learns more than Muon in so few steps
        run("draft", manifest=greedy, out=folder / method, method=method, steps=8, lr=0.01, loss="kl", set=settings)
    return [folder / method / "final" for method in DRAFTS]


@pytest.fixture(scope="module")
def compared(greedy, drafts, tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "eval.html"
    return cachepipe.evaluate(manifest=greedy, student=drafts, split="all", micro_batch_tokens=40, html=page)


def proposals(draft, document):
    """The draft's guesses after each anchor. EAGLE's follow the text, which they equal while they are right."""
    ids, found = document.input_ids.tolist(), defaultdict(list)
    if isinstance(draft, Draft):
        for (row, _), logprobs in draft.logprobs(document, draft.config["ttt_length"]).items():
            found[row + 1].append(int(draft.ids[logprobs.argmax()]))
        return found
    for anchor in range(PROMPT, len(ids) - 1):
        for state in draft.states(document, anchor):
            previous = [ids[anchor], *found[anchor]][-1]
            found[anchor].append(int(draft.ids[draft.guess(state, previous)[0].argmax()]))
    return found


@torch.no_grad()
def engine_rounds(draft, cache, past_the_end=True):
    """speculative tokens -> for each round: its file, its prompt, and how many tokens it yields."""
    rounds = defaultdict(list)
    for document in cachepipe.open_cache(cache):
        ids, guesses = document.input_ids.tolist(), proposals(draft, document)
        for tokens in range(1, 5):
            anchor = PROMPT
            while anchor < len(ids) - 1:
                kept = [*map(int.__eq__, guesses[anchor][:tokens], ids[anchor + 1 :]), False].index(False)
                count = kept + 1 if past_the_end else min(kept + 1, len(ids) - 1 - anchor)
                rounds[tokens].append((document.source.rpartition(":")[0], tuple(ids[:PROMPT]), count))
                anchor += kept + 1
    return rounds


def mean_and_error(*terms):
    """A weighted sum of mean lengths, and its standard error from each prompt's derivative of that sum."""

    def value(heavier=None):
        total = 0
        for factor, rounds in terms:
            weights = [1 + 1e-6 * (prompt == heavier) for _, prompt, _ in rounds]
            total += factor * sum(w * each[2] for w, each in zip(weights, rounds, strict=True)) / sum(weights)
        return total

    slopes = [(value(prompt) - value()) / 1e-6 for prompt in {each[1] for each in terms[0][1]}]
    error = math.sqrt(len(slopes) / (len(slopes) - 1) * sum(each**2 for each in slopes))
    return pytest.approx((value(), error), rel=1e-4, abs=1e-8)


def measured(metrics, name):
    return metrics[name], metrics.standard_errors[name]


def test_every_figure_is_that_of_a_plain_engine(compared, greedy, drafts):
    references = [kind(each) for kind, each in zip((Draft, BlockDraft, BlockDraft), drafts, strict=True)]
    rounds, real = ([engine_rounds(each, greedy, past) for each in references] for past in (True, False))
    speeds = []
    for result, own, gained, (method, settings) in zip(compared.students, rounds, real, DRAFTS.items(), strict=True):
        depth, best = settings["draft.depth"], result.payoff.by_tokens[result.payoff.best_tokens - 1]
        assert (result.draft.method, result.draft.depth, result.greedy_share) == (method, depth, 1)
        assert (result.documents, result.clusters, result.loss_tokens) == (5, 4, 56)
        assert len({each[2] for each in own[depth]}) > 2 and f"accepted_length_{depth + 1}" not in result
        assert measured(result, "accepted_length") == mean_and_error((1, own[depth]))
        for tokens in range(1, depth + 1):
            name = f"accepted_length_{tokens}"
            assert measured(result, name) == mean_and_error((1, own[tokens]))
            assert result.payoff.by_tokens[tokens - 1].tokens_per_pass == pytest.approx(
                fmean(r[2] for r in gained[tokens])
            )
            for group in result.groups:
                assert measured(group, name) == mean_and_error((1, [r for r in own[tokens] if r[0] == group.name]))
            if result.difference and tokens <= 2:
                assert measured(result.difference, name) == mean_and_error((1, own[tokens]), (-1, rounds[0][tokens]))
        speeds.append((result.payoff.teacher_bytes / (best.teacher_bytes + best.draft_bytes), gained[best.tokens]))
        assert measured(result, "speedup") == mean_and_error(speeds[-1])
        if result.difference:
            assert measured(result.difference, "speedup") == mean_and_error(speeds[-1], (-speeds[0][0], speeds[0][1]))
            assert "accepted_length_3" not in result.difference
    lowest = [min(each.groups[number].accepted_length_2 for each in compared.students) for number in range(2)]
    assert lowest == sorted(lowest) and compared.students[1].draft.layers == [0, 2]


def test_the_terminal_and_the_page_show_the_same_and_claim_no_estimate_of_the_lengths(compared, drafts):
    text, page = describe_draft_evaluation(compared), Path(compared.report).read_text()
    length, error = measured(compared.students[2], "accepted_length_4")
    for shown in (text, page):
        assert f"{length:.4f} ± {error:.4f}" in shown and "in accepted length with 2 speculative tokens, C - A" in shown
        assert "slots see each other" in shown and "bench --draft" in shown
        assert "lengths are estimates" not in shown and "rounded" not in shown
    assert "&lt;b&gt;.jsonl" in page and str(drafts[0].parent.parent) not in page


@pytest.mark.slow
def test_a_winner_is_named_only_if_its_lead_is_more_than_noise(greedy, drafts, tmp_path):
    settings = DRAFTS["dspark"]
    blank = run("draft", manifest=greedy, out=tmp_path / "run", method="dspark", steps=1, lr=0, set=settings)["model"]
    flags = {"manifest": greedy, "split": "all"}
    result = cachepipe.evaluate(student=[blank, drafts[1]], **flags)
    text = describe_draft_evaluation(result)
    assert result.winner == str(drafts[1]) and "B wins" in text and "B is better than A: in accepted length" in text
    assert "A would slow serving down" in text
    text = run("eval", student=[blank, drafts[1], drafts[1]], json=False, **flags).out
    assert "No draft is clearly the fastest" in text


def test_depth_runs_a_block_draft_with_fewer_slots(greedy, drafts):
    ran, draft = run("eval", manifest=greedy, student=drafts[2], split="all", depth=2), BlockDraft(drafts[2])
    draft.config["block_size"] = 3
    found = ran["accepted_length"], ran["standard_errors"]["accepted_length"]
    assert found == mean_and_error((1, engine_rounds(draft, greedy)[2])) and ran["draft"]["depth"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("targets", [{}, {"exact": True, "set": {"cache.exact_dtype": "fp32"}}])
def test_other_text_and_rounded_states_are_called_estimates(targets, cached, teacher, drafts):
    cache, live = cached(teacher, for_draft=True, **targets), tiny.load(teacher)
    result = cachepipe.evaluate(manifest=cache, student=drafts[1:], split="all")
    hits = [
        tiny.logprobs(live, each).argmax(1) == each.input_ids[each.loss_mask] for each in cachepipe.open_cache(cache)
    ]
    share, text = torch.cat(hits).double().mean().item(), describe_draft_evaluation(result)
    assert result.students[0].greedy_share == pytest.approx(share) and 0 < share < 1
    assert f"estimates: {share:.1%} of" in text and "states are rounded" in text and "handicaps DFlash" in text


def test_a_config_that_transformers_cannot_load_is_still_a_draft(greedy, drafts, compared, tmp_path):
    folder = shutil.copytree(drafts[0], tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config))
    ran = run("eval", manifest=greedy, student=folder, split="all")
    assert ran["accepted_length"] == compared.students[0].accepted_length


def test_what_means_nothing_for_drafts_is_refused(greedy, drafts, cached, teacher, tmp_path):
    rows = tiny.write_rows(tmp_path / "labels.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}])
    for flags, words in [
        ({"teacher": teacher}, "--teacher has no effect"),
        ({"generate": True}, "--generate has no effect"),
        ({"temperature": 2}, "loss.temperature has no effect"),
        ({"set": {"student.quantize": "int4"}}, "student.quantize has no effect"),
        ({"student": [teacher, drafts[0]]}, f"{drafts[0]} is a draft, and {teacher} is not"),
        ({"student": [drafts[0], tmp_path / "nowhere"]}, "no such folder"),
        ({"student": [drafts[0], drafts[1].parent]}, f"Give the model in it: {drafts[1]}"),
        ({"student": teacher, "depth": 2}, "--depth is for drafts"),
        ({"split": "eval"}, "is empty"),
        ({"manifest": cached()}, "holds no outputs of the teacher's blocks"),
        ({"manifest": cached(teacher, data=rows, for_draft=True, eval_fraction=0)}, "No reply has two tokens"),
    ]:
        assert words in run("eval", code=2, **{"manifest": greedy, "student": drafts[0], "split": "all"} | flags).err

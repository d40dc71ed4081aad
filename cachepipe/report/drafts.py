"""Put what is known of drafts into tables and sentences, for both the terminal and the pages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachepipe.report.comparison import Lines, cells, group_lines, header, students_of, verdict
from cachepipe.runtime.logs import size_text

if TYPE_CHECKING:  # `--help` imports this module, and must not load pydantic
    from cachepipe.results.drafts import DraftFacts, Payoff
    from cachepipe.results.models import Comparison, EvalResult
    from cachepipe.results.training import DraftResult

_SMALL_SPEEDUP, _FEW_TOKENS, _LOW_COVERAGE = 1.2, 5000, 0.9
_NEARLY_GREEDY = 0.97  # a teacher in bf16 breaks near ties differently when it generates and when it scores
_COST_MODEL = (
    "Speed-ups are estimates for greedy decoding, from the weights that are read (one request) or multiplied (a busy "
    "server). They leave out the prompt and all overheads, which matter most for small models, and have not been "
    "compared with a GPU. Measure with `cachepipe bench --draft`."
)
_UNKNOWN_SIZE = "No speed-up is estimated, since the cache does not record the teacher's size."
_GUESSED_SIZE = "The cache does not record the teacher's size, so the teacher is taken to be a dense Llama."


def facts_text(draft: DraftFacts) -> str:
    return f"{draft.method}, depth {draft.depth}, reads blocks {', '.join(map(str, draft.layers))}"


def payoff_lines(payoff: Payoff) -> Lines:
    """Return a line for each number of speculative tokens."""
    lines = [["speculative tokens", "tokens per pass", "speed-up, one request", "on a busy server"]]
    for each in payoff.by_tokens:
        speedup = f"{each.speedup:.2f}x" + " (best)" * (each.tokens == payoff.best_tokens)
        lines.append([str(each.tokens), f"{each.tokens_per_pass:.2f}", speedup, f"{each.busy_speedup:.2f}x"])
    return lines


def payoff_verdict(payoff: Payoff, name: str = "This draft") -> str:
    """Say whether a draft pays, and with how many speculative tokens."""
    best = next(each for each in payoff.by_tokens if each.tokens == payoff.best_tokens)
    speed = f"{best.speedup:.2f}x as fast as without a draft, with {_tokens(best.tokens)}"
    if not payoff.pays:
        return (
            f"{name} would slow serving down: at best, one request runs about {speed}. Each round reads "
            f"{size_text(best.draft_bytes)} of the draft and {size_text(best.teacher_bytes)} of the teacher."
        )
    if best.speedup < _SMALL_SPEEDUP:
        return f"{name} may not pay: at best, one request runs about {speed}, and overheads could cancel that."
    return f"{name} should pay for one request at a time, which at best runs about {speed}. A busy server gains less."


def run_notes(result: DraftResult) -> list[str]:
    """Say what the estimate of a run rests on."""
    assert result.payoff
    tokens = (result.eval_after and result.eval_after.loss_tokens) or 0
    step = f"the draft of step {result.best_step:,}" if result.best_step else "the draft from before training"
    notes = [
        f"These figures are for best/, which is {step}, on {tokens:,} held-out tokens"
        + ", so they are rough" * (tokens < _FEW_TOKENS)
        + ". They are exact only on the teacher's greedy replies with unrounded states. `cachepipe eval` checks that, "
        "and gives standard errors."
    ]
    coverage = result.eval_after and result.eval_after.value("vocabulary_coverage")
    if coverage and coverage < _LOW_COVERAGE:
        notes.append(
            f"The draft's vocabulary has only {coverage:.0%} of the teacher's probability. A new draft would accept "
            "more with a higher --vocab-size, or with more data to choose the vocabulary from."
        )
    if result.serve and result.payoff.pays and result.payoff.best_tokens < result.payoff.by_tokens[-1].tokens:
        notes.append(f"The serving command has the trained depth. Also try {_tokens(result.payoff.best_tokens)}.")
    return [*notes, *_payoff_notes([result.payoff])]


def length_lines(result: EvalResult | Comparison) -> Lines:
    """Return the accepted lengths by speculative tokens, with a column for each draft and for each difference."""
    drafts = students_of(result)
    lines = [["speculative tokens", *(each or "accepted length" for each in header(list(drafts)))]]
    depth = max(each.draft.depth for each in drafts.values() if each.draft)
    return lines + [[str(n), *cells(list(drafts.values()), f"accepted_length_{n}")] for n in range(1, depth + 1)]


def speedup_lines(result: EvalResult | Comparison) -> Lines | None:
    """Return the estimated speed-ups by speculative tokens, with two columns for each draft."""
    tables = {letter: payoff_lines(each.payoff) for letter, each in students_of(result).items() if each.payoff}
    if not tables:
        return None
    lines = [[line[0]] for line in max(tables.values(), key=len)]
    for letter, table in tables.items():
        lines[0] += [f"{letter}, {title}".removeprefix(", ") for title in ("one request", "busy server")]
        for number, line in enumerate(lines[1:], 1):
            line += table[number][2:] if number < len(table) else ["", ""]
    return lines


def draft_group_lines(result: EvalResult | Comparison, most: int) -> tuple[str, Lines] | None:
    """Return the table of `--by`, with each group's share of tokens that are the teacher's best."""
    first = next(iter(students_of(result).values()))
    if not (groups := group_lines(result, most, _length_label(first))):
        return None
    shares = ["teacher's best", *(_share(each["greedy_share"]) for each in (first.groups or [])[:most])]
    return groups[0], [[*line, share] for line, share in zip(groups[1], shares, strict=True)]


def draft_verdicts(result: EvalResult | Comparison) -> Iterator[str]:
    """Say whether each draft pays, how each further one compares with the first, and which one wins."""
    drafts = students_of(result)
    (first, baseline), *others = drafts.items()
    for letter, each in drafts.items():
        if each.payoff:
            yield payoff_verdict(each.payoff, letter or "This draft")
    labels = {str(baseline.ranked_by): _length_label(baseline)}
    labels |= {"speedup": "best estimated speed-up"} if baseline.payoff else {}
    for letter, each in others:
        yield from (verdict(letter, first, each, name, label, higher_is_better=True) for name, label in labels.items())
    if others and baseline.payoff:
        winners = [letter for letter, each in drafts.items() if each.student == result["winner"]]
        outcome = f"{winners[0]} wins, by its estimated speed-up" if winners else "No draft is clearly the fastest"
        yield outcome + ("." if any(each["payoff"].pays for each in drafts.values()) else ", and none of them pays.")


def eval_notes(result: EvalResult | Comparison) -> Iterator[str]:
    """Say why the figures may differ from an engine's."""
    drafts = list(students_of(result).values())
    facts, share = [each.draft for each in drafts if each.draft], drafts[0]["greedy_share"]
    if _NEARLY_GREEDY <= share < 1:
        yield f"The accepted lengths are close estimates: {_share(share)} of the learned tokens are the teacher's best."
    elif share < 1:
        yield (
            f"The accepted lengths are estimates: {_share(share)} of the learned tokens are the teacher's best, and in "
            "its greedy replies all are. On sampled text, and above all on text that the teacher did not write, they "
            "can be far from an engine's. Cache the replies of `cachepipe sample --temperature 0`."
        )
    if share < _NEARLY_GREEDY and "dflash" in (methods := {each.method for each in facts}) and len(methods) > 1:
        yield "Such text handicaps DFlash: only the other methods see where the text leaves the teacher's choice."
    if any(each.rounded_states for each in facts):
        yield (
            "The cache's states are rounded and an engine's are not, which makes the figures estimates, and may favour "
            "a draft that trained on rounded states. Cache with --set cache.hidden_dtype=bf16."
        )
    yield from _payoff_notes([each.payoff for each in drafts if each.payoff]) if drafts[0].payoff else [_UNKNOWN_SIZE]


def _payoff_notes(payoffs: list[Payoff]) -> Iterator[str]:
    if any(each.drafts_in_one_pass and len(each.by_tokens) > 1 for each in payoffs):
        yield (
            "A block draft's slots see each other, so its figures for fewer tokens than its depth are approximate. "
            "`cachepipe eval --depth N` runs it with N."
        )
    if not payoffs[0].teacher_size_recorded:
        yield _GUESSED_SIZE
    yield _COST_MODEL


def _length_label(result: EvalResult) -> str:
    return f"accepted length with {_tokens(int(str(result.ranked_by).rpartition('_')[2]))}"


def _tokens(count: int) -> str:
    return f"{count} speculative token{'s' * (count > 1)}"


def _share(share: float) -> str:
    """Format a share, but never round it up to 100%."""
    return f"{share if share == 1 else min(share, 0.999):.1%}"

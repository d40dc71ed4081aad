"""Render a student's worst documents, with each token coloured by its loss."""

from markupsafe import Markup

from cachepipe.report.page import columns, pictures, tag
from cachepipe.results.models import DocumentToken, WorstDocument
from cachepipe.results.wording import number_text
from cachepipe.training.worst import badness

_LEAST_DARKEST = (
    1.0  # the darkest shade stands for at least this many nats, so that a student near its teacher stays pale
)
_LISTED_TOKENS = 3
_CONTEXT_CHARACTERS = 24


def worst_sections(documents: list[WorstDocument], label: str) -> list[Markup]:
    """Return a legend, and then each document's heading, text and table. `label` names the loss."""
    losses = sorted(token.loss or 0 for each in documents for token in each.tokens if token.scored)
    darkest = max(_LEAST_DARKEST, losses[len(losses) * 99 // 100])
    parts = [_legend(label, darkest)]
    for document in documents:
        loss = f"{label} {_loss_text(document.loss)} on {document.loss_tokens:,} loss tokens"
        spans = [_span(token, label, darkest) for token in document.tokens]
        parts += [
            tag("h3", f"{document.source} · {loss}"),
            *pictures(document.images),
            tag("div", "… " * document.cut_before, *spans, " …" * document.cut_after, class_="text"),
            tag("div", _costliest(document.tokens, label), class_="guesses"),
        ]
    return parts


def _legend(label: str, darkest: float) -> Markup:
    return tag(
        "p",
        f"Ranked by mean {label}. A darker token has a higher loss, up to {darkest:.3g}. Grey tokens are not scored. "
        "Hover over a token to see the likeliest predictions there. Each table lists the tokens with the highest loss.",
        class_="note",
    )


def _span(token: DocumentToken, label: str, darkest: float) -> Markup:
    if not token.scored:
        return tag("span", token.text, class_="unlearned")
    lines = [f"{label} {_loss_text(token.loss)}"]
    lines += [f"{model}: {_guesses_text(token[model])}" for model in ("teacher", "student") if token[model]]
    shade = min(max(badness(token.loss), 0) / darkest, 1)
    return tag("span", token.text, class_="scored", style=f"--loss:{shade:.2f}", data_guesses="\n".join(lines))


def _costliest(tokens: list[DocumentToken], label: str) -> Markup:
    """Return a table of the tokens with the most loss, which can be read without hovering."""
    scored = [index for index, token in enumerate(tokens) if token.scored]
    models = [model for model in ("teacher", "student") if any(token[model] for token in tokens)]
    lines = [["after", "the text has", label, *(f"the {model} expected" for model in models)]]
    for index in sorted(scored, key=lambda index: -badness(tokens[index].loss))[:_LISTED_TOKENS]:
        token, before = tokens[index], "".join(each.text for each in tokens[:index])[-_CONTEXT_CHARACTERS:]
        guesses = (_guesses_text(token[model][:2]) for model in models)
        lines.append([repr(before), repr(token.text), _loss_text(token.loss), *guesses])
    return columns(lines)


def _guesses_text(guesses: list[tuple[str, float]]) -> str:
    return ", ".join(f"{text!r} {prob:.0%}" for text, prob in guesses)


def _loss_text(loss: float | None) -> str:
    return "not finite" if loss is None else number_text(loss)

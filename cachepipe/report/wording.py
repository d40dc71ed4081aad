"""A cache's properties in words."""

from typing import Any


def targets_text(targets: dict[str, Any]) -> str:
    if targets["kind"] == "none":
        return "none (tokens only)"
    kinds = {
        "sample": "head + tail sample, K = {top_k}",
        "bucket": "top {top_k} + tail mass",
        "exact": "exact, {codec}",
    }
    kind = kinds[targets["kind"]].format(**targets).removesuffix("/1")
    return f"{kind}, temperature {targets['temperature']:g}, vocabulary {targets['vocab_size']:,}"


def alignment_text(alignment: dict[str, Any]) -> str:
    verdict = {
        "aligned": "aligned",
        "inconclusive": "inconclusive, since the teacher predicts too little of this text",
        "shifted": f"SUSPECT: the targets fit the text best at offset {alignment['best_offset']:+d}",
    }[alignment["verdict"]]
    scores = ", ".join(f"{offset}: {score:.3f}" for offset, score in alignment["scores"].items())
    return f"{verdict} (the text's mean probability at offset {scores})"

"""Histograms and curves, as inline SVG."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from cachepipe.report.page import tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 190, 46, 324, 10, 166
_BARS, _MOST_POINTS = 24, 300
Scale = Callable[[float], float]


def histogram(title: str, values: ArrayLike, span: tuple[float, float] | None = None) -> Markup:
    counts, edges = np.histogram(np.asarray(values), _BARS, span)
    shares = 100 * counts / max(1, counts.sum())
    axes, x, y = _axes((edges[0], edges[-1]), (0, shares.max()), y_suffix="%")
    bars = (
        tag("rect", x=x(left), y=y(share), width=round(x(right) - x(left) - 1, 1), height=round(y(0) - y(share), 1))
        for left, right, share in zip(edges, edges[1:], shares, strict=False)
    )
    return _figure(title, [title], [*axes, *bars])


def curves(title: str, series: Mapping[str, Sequence[tuple[float, float]]]) -> Markup:
    """Up to two named series of (step, value). A long one is averaged over runs of steps."""
    thinned = {
        name: np.array([run.mean(0) for run in np.array_split(np.array(points), min(len(points), _MOST_POINTS))])
        for name, points in series.items()
        if points
    }
    if not thinned:
        return Markup()
    every = np.concatenate(list(thinned.values()))
    axes, x, y = _axes((0, every[:, 0].max()), (min(0, every[:, 1].min()), every[:, 1].max()))
    caption: list[object] = [title]
    for index, (name, points) in enumerate(thinned.items()):
        line = tag("polyline", points=" ".join(f"{x(step)},{y(value)}" for step, value in points))
        dots = [tag("circle", cx=x(step), cy=y(value), r=3) for step, value in points] if len(points) < 12 else []
        axes.append(tag("g", line, *dots, class_=f"series{index}"))
        caption += [" · ", tag("span", name, class_=f"series{index}")] if name else []
    return _figure(title, caption, axes)


def _figure(title: str, caption: Sequence[object], marks: Sequence[Markup]) -> Markup:
    picture = tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", *caption), picture)


def _axes(
    across: tuple[float, float], up: tuple[float, float], y_suffix: str = ""
) -> tuple[list[Markup], Scale, Scale]:
    x, y = _scale(*across, _LEFT, _RIGHT), _scale(*up, _BOTTOM, _TOP)
    marks = [tag("text", _short(tick), x=x(tick), y=_BOTTOM + 16, text_anchor="middle") for tick in _ticks(*across)]
    for tick in _ticks(*up):
        marks.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick), class_="rule"))
        marks.append(tag("text", _short(tick) + y_suffix, x=_LEFT - 6, y=y(tick) + 4, text_anchor="end"))
    return marks, x, y


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(float(start + (end - start) * (value - low) / (high - low or 1)), 1)


def _ticks(low: float, high: float) -> list[float]:
    if high <= low:
        return [low]
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * times for times in (1, 2, 5, 10) if (high - low) / (power * times) <= 5.5)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _short(number: float) -> str:
    return next(
        (f"{number / size:g}{name}" for size, name in ((1e6, "M"), (1e3, "k")) if number >= size), f"{number:g}"
    )

"""A requirement's curves as inline SVG, so that an audit's page needs no plotting library."""

import math
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from skeverywhere._core.verdict import COLOURS
from skeverywhere.inspection._displays.base import short_label, steady
from skeverywhere.inspection._displays.requirement import RequirementDisplay

WIDTH, HEIGHT = 420, 230
LEFT, RIGHT, TOP, BOTTOM = 58, 408, 26, 186  # Of the plot, within the figure.
MOST_TICKS, LETTER_WIDTH = 8, 6
CURVE = "#3b7dd8"


def svg(display: RequirementDisplay) -> str:
    """Draw what the display holds."""
    grid, curves, marks = display.grid, display.curves, display.marks
    across = _padded(np.r_[grid, marks[:, 0]])
    up = _padded(np.r_[curves.ravel(), marks[:, 1], display.limits])
    if display.multipliers is not None:  # As in the display, only a counterexample is magnified.
        up = steady(up, 1e-6)

    def x(values: np.ndarray | float) -> Any:
        return np.interp(values, across, (LEFT, RIGHT)).round(1)

    def y(values: np.ndarray | float) -> Any:
        return np.interp(values, up, (BOTTOM, TOP)).round(1)

    parts = [_text(4, 12, display.ylabel, "start")]
    parts += [_text((LEFT + RIGHT) / 2, HEIGHT - 6, display.xlabel, "middle")]
    for height, label in _ticks(*up):
        parts += [f'<path d="M{LEFT} {y(height)}H{RIGHT}" stroke="#8884"/>']
        parts += [_text(LEFT - 6, y(height) + 4, label, "end")]
    for place, label in _ticks_across(display):
        parts += [f'<path d="M{x(place)} {BOTTOM}v4" stroke="#888"/>']
        parts += [_text(x(place), BOTTOM + 17, label, "middle")]
    for limit in display.limits:
        parts += [f'<path d="M{LEFT} {y(limit)}H{RIGHT}" stroke="#888" stroke-dasharray="4"/>']
    for curve in curves:
        points = " ".join(map("{},{}".format, x(grid), y(curve)))
        parts += [f'<polyline points="{points}" fill="none" stroke="{CURVE}" stroke-width="1.5"/>']
    colour = COLOURS["refuted" if display.multipliers is None else "searched"]
    parts += [f'<circle cx="{x(a)}" cy="{y(b)}" r="4" fill="{colour}"/>' for a, b in marks]
    name = escape(f"{display.ylabel}, against {display.xlabel}")
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{name}" font-size="11" '
        f'fill="currentColor">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _padded(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    room = (high - low or abs(high) or 1.0) / 20
    return low - room, high + room


def _ticks(low: float, high: float) -> Iterator[tuple[float, str]]:
    """Yield a few round numbers, with as many digits as tell them apart."""
    if low == high:
        return
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(m * power for m in (1, 2, 5, 10) if (high - low) / (m * power) <= 6)
    digits = max(6, 1 + math.ceil(math.log10(max(abs(low), abs(high)) / step)))
    for k in range(math.ceil(low / step), math.floor(high / step) + 1):
        yield k * step, f"{k * step:,.{digits}g}"


def _ticks_across(display: RequirementDisplay) -> Iterator[tuple[float, str]]:
    grid, categories = display.grid, display.categories
    if display.missing_at is not None:
        yield display.missing_at, "missing"
    if categories is None:
        yield from _ticks(grid[0], grid[-1])
        return
    shown = list(zip(grid, categories, strict=True))[:: math.ceil(len(grid) / MOST_TICKS)]
    width = (RIGHT - LEFT) // (LETTER_WIDTH * (len(shown) + 1))
    for place, category in shown:
        label = short_label(category, 6)
        yield place, label if len(label) <= width else f"{label[: width - 1]}…"
